"""From a Qiskit circuit and a source of noise to what our simulator runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter
from qiskit.quantum_info import SuperOp

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.noisy.circuit import Action, NoisyCircuit, QubitReadout
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.decomposition import Decomposition
from qiskit_qnn.circuits.program import Channel, Gate, Rotation


class Noise(Protocol):
    """What a calibration says of each operation."""

    def after(self, operation: Instruction, qubits: tuple[int, ...]) -> SuperOp | None:
        """The channel that follows a gate, or a delay."""

    def misreads(self, qubit: int) -> tuple[float, float]:
        """The chances that a 0 and a 1 are misread."""


class NoNoise:
    """The ``Noise`` of an ideal device."""

    def after(self, operation: Instruction, qubits: tuple[int, ...]) -> SuperOp | None:
        return None

    def misreads(self, qubit: int) -> tuple[float, float]:
        return 0.0, 0.0


def read_circuit(
    circuit: QuantumCircuit, parameters: Sequence[Parameter], noise: Noise
) -> tuple[NoisyCircuit, Callable[[Floats], Floats]]:
    """The circuit with its noise, and a function from (rows, parameters) values to its angles.

    A measurement must be the last thing that happens to its qubit.
    """
    number = {qubit: index for index, qubit in enumerate(circuit.qubits)}
    parts = Decomposition()
    steps: list[Action] = []
    readouts = {}
    for instruction in circuit.data:
        qubits = tuple(number[qubit] for qubit in instruction.qubits)
        if instruction.name == "measure":
            bit = circuit.find_bit(instruction.clbits[0]).index
            readouts[qubits[0]] = QubitReadout(bit, noise.misreads(qubits[0]))
        else:
            known = len(parts.steps)
            parts.add_instruction(instruction, qubits)
            steps += [step for step in parts.steps[known:] if isinstance(step, Gate)]
        if (channel := noise.after(instruction.operation, qubits)) is not None:
            steps.append(Channel(qubits, channel.data))

    # A bare parameter is read where it is. Any other angle gets a column after the parameters'.
    column_of = {parameter: column for column, parameter in enumerate(parameters)}
    derived = list(dict.fromkeys(e for e in parts.expressions if e not in column_of))
    column_of.update({e: column for column, e in enumerate(derived, len(parameters))})
    columns = [column_of[expression] for expression in parts.expressions]
    steps = [replace(s, slot=columns[s.slot]) if isinstance(s, Rotation) else s for s in steps]
    noisy = NoisyCircuit(tuple(steps), readouts)
    if not derived:
        return noisy, lambda values: values
    # As weights, because each angle depends on few of the parameters, and that map is sparse.
    derive = AngleMap(derived, [], parameters)

    def to_angles(values: Floats) -> Floats:
        return np.hstack([values, derive(np.zeros((len(values), 1, 0)), values).angles[:, 0]])

    return noisy, to_angles
