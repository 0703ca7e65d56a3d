"""A calibration's noise, as ``AerSimulator.from_backend`` models it, for one gate at a time.

Aer builds the same channels by composing circuits, which takes seconds for a device.

From a Qiskit circuit and a source of noise to what our simulator runs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter
from qiskit.providers import QubitProperties
from qiskit.quantum_info import SuperOp
from qiskit.transpiler import InstructionProperties, Target
from qiskit.utils import apply_prefix

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.noise import Action, NoisyCircuit, QubitReadout
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.decomposition import Decomposition
from qiskit_qnn.circuits.program import Channel, Gate, Rotation
from qiskit_qnn.errors import CircuitError


class CalibrationNoise:
    """The noise of each operation of a circuit that is in a device's own gates."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._of_gates: dict[tuple[str, tuple[int, ...]], SuperOp | None] = {}

    def after(self, operation: Instruction, qubits: tuple[int, ...]) -> SuperOp | None:
        """Give the noise channel that follows a gate or a delay, if there is one."""
        name, target = operation.name, self._target
        if name in ("barrier", "measure"):
            return None
        if name == "delay":
            lifetimes = target.qubit_properties[qubits[0]] if target.qubit_properties else None
            return _relaxation(lifetimes, delay_seconds(operation, target.dt))
        if (name, qubits) not in self._of_gates:
            known = target[name].get(qubits)
            is_noisy = known and (known.error or known.duration)
            self._of_gates[name, qubits] = gate_noise(name, qubits, target) if is_noisy else None
        return self._of_gates[name, qubits]

    def misreads(self, qubit: int) -> tuple[float, float]:
        """Give the chances that a 0 and a 1 are misread. A target has one figure for both."""
        known = self._target["measure"].get((qubit,))
        rate = float((known and known.error) or 0.0)
        return rate, rate


def delay_seconds(delay: Instruction, dt: float | None) -> float:
    """Convert a delay to seconds, on a device whose time step is ``dt``."""
    if delay.unit != "dt":
        return float(apply_prefix(delay.duration, delay.unit))
    if dt is None:
        raise CircuitError("A delay is in units of dt, and the device states none. Use seconds.")
    return float(delay.duration * dt)


def gate_noise(name: str, qubits: tuple[int, ...], target: Target) -> SuperOp:
    """Build a gate's noise channel: depolarising, then relaxation, which add up to its error."""
    known = target[name].get(qubits) or InstructionProperties()
    lifetimes = target.qubit_properties
    relaxation, *others = (
        _relaxation(lifetimes[qubit] if lifetimes else None, known.duration or 0.0)
        for qubit in qubits
    )
    for other in others:
        relaxation = relaxation.expand(other)

    size = 2 ** len(qubits)
    fidelity = (relaxation.data.trace().real / size + 1) / (size + 1)
    unexplained = min(known.error or 0.0, size / (size + 1)) - (1 - fidelity)
    rate = size * unexplained / (size * fidelity - 1) if unexplained > 0 else 0.0
    rate = min(rate, size**2 / (size**2 - 1))
    identity = np.eye(size).ravel()
    depolarising = (1 - rate) * np.eye(size**2) + rate * np.outer(identity, identity) / size
    return SuperOp(relaxation.data @ depolarising)


def _relaxation(lifetimes: QubitProperties | None, seconds: float) -> SuperOp:
    t1 = (lifetimes and lifetimes.t1) or math.inf
    t2 = min((lifetimes and lifetimes.t2) or math.inf, 2 * t1)
    excited, coherent = math.exp(-seconds / t1), math.exp(-seconds / t2)
    channel = np.diag([1, coherent, coherent, excited])
    channel[0, 3] = 1 - excited
    return SuperOp(channel)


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
