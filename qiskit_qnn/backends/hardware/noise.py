"""A rehearsal's noise: from a circuit in a device's gates to the noisy circuit that is simulated.

A source of noise is given the whole packed circuit, on the chip's own qubits, and the job's number.
So it may depend on when a gate runs, on what its neighbours do, and on how long the work has run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction
from qiskit.quantum_info import SuperOp
from qiskit.transpiler import InstructionProperties, Target

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.hardware.chip import duration_of, with_qubits
from qiskit_qnn.backends.noise import Action, Engine, NoisyCircuit, QubitReadout, depolarizing
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.decomposition import Decomposition
from qiskit_qnn.circuits.program import Channel, Gate, Rotation


class Operation(NamedTuple):
    """One instruction of a device's circuit, which may be a barrier, a delay or a measurement."""

    instruction: Instruction
    qubits: tuple[int, ...]
    #: What it does on an ideal device.
    gates: tuple[Gate, ...] = ()
    #: The clbit that it writes, if it is a measurement.
    bit: int | None = None


class DeviceNoise(Protocol):
    """A source of noise for a rehearsal."""

    def engines(
        self, operations: Sequence[Operation], engine_for: Callable[[NoisyCircuit], Engine]
    ) -> Callable[[int], Engine]:
        """Add noise to a circuit's operations, and give the engine for each job's number."""


class CalibrationNoise:
    """The errors that a calibration lists, as ``AerSimulator.from_backend`` models them.

    Aer builds the same channels by composing circuits, which takes seconds for a device.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._of_gates: dict[tuple[str, tuple[int, ...]], SuperOp | None] = {}

    def engines(
        self, operations: Sequence[Operation], engine_for: Callable[[NoisyCircuit], Engine]
    ) -> Callable[[int], Engine]:
        steps: list[Action] = []
        readouts = {}
        for instruction, qubits, gates, bit in operations:
            steps += gates
            if bit is not None:
                rate = self.misread(qubits[0])
                readouts[qubits[0]] = QubitReadout(bit, (rate, rate))
            elif (channel := self.after(instruction, qubits)) is not None:
                steps.append(Channel(qubits, channel.data))
        engine = engine_for(NoisyCircuit(tuple(steps), readouts))
        return lambda job_number: engine

    def misread(self, qubit: int) -> float:
        """Give a qubit's readout error. A target has one figure for misreading a 0 and a 1."""
        known = self._target["measure"].get((qubit,))
        return float((known and known.error) or 0.0)

    def after(self, instruction: Instruction, qubits: tuple[int, ...]) -> SuperOp | None:
        """Give the noise channel that follows a gate or a delay, if there is one."""
        name, target = instruction.name, self._target
        if name == "barrier":
            return None
        if name == "delay":
            return relaxation(target, qubits[0], duration_of(instruction, qubits, target))
        if (name, qubits) not in self._of_gates:
            known = target[name].get(qubits)
            is_noisy = known and (known.error or known.duration)
            self._of_gates[name, qubits] = gate_noise(name, qubits, target) if is_noisy else None
        return self._of_gates[name, qubits]


def without_noise(operations: Sequence[Operation]) -> NoisyCircuit:
    """Build the circuit that an ideal device would run."""
    reads = {qubits[0]: bit for _, qubits, _, bit in operations if bit is not None}
    return NoisyCircuit(
        tuple(gate for operation in operations for gate in operation.gates),
        {qubit: QubitReadout(bit, (0.0, 0.0)) for qubit, bit in reads.items()},
    )


def read_operations(circuit: QuantumCircuit) -> tuple[list[Operation], Callable[[Floats], Floats]]:
    """List a circuit's operations, with a function from its parameters' values to their angles.

    The function takes (rows, parameters) to (rows, slots). A measurement must be the last thing
    that happens to its qubit.
    """
    parameters = list(circuit.parameters)
    # A bare parameter is read where it is. Any other angle gets a slot after the parameters'.
    slot_of = {parameter: slot for slot, parameter in enumerate(parameters)}
    operations = []
    for step, qubits in with_qubits(circuit):
        if step.name == "measure":
            bit = circuit.find_bit(step.clbits[0]).index
            operations.append(Operation(step.operation, qubits, bit=bit))
            continue
        parts = Decomposition()
        parts.add_instruction(step, qubits)
        slots = [slot_of.setdefault(angle, len(slot_of)) for angle in parts.expressions]
        gates = (
            replace(g, slot=slots[g.slot]) if isinstance(g, Rotation) else g for g in parts.gates
        )
        operations.append(Operation(step.operation, qubits, tuple(gates)))

    if not (derived := list(slot_of)[len(parameters) :]):
        return operations, lambda values: values
    # As weights, because each angle depends on few of the parameters, and that map is sparse.
    derive = AngleMap(derived, [], parameters)

    def to_angles(values: Floats) -> Floats:
        return np.hstack([values, derive(np.zeros((len(values), 1, 0)), values).angles[:, 0]])

    return operations, to_angles


def gate_noise(name: str, qubits: tuple[int, ...], target: Target) -> SuperOp:
    """Build a gate's noise channel: depolarising, then relaxation, which add up to its error."""
    known = target[name].get(qubits) or InstructionProperties()
    decay, *others = (relaxation(target, qubit, known.duration or 0.0) for qubit in qubits)
    for other in others:
        decay = decay.expand(other)

    size = 2 ** len(qubits)
    fidelity = (decay.data.trace().real / size + 1) / (size + 1)
    unexplained = min(known.error or 0.0, size / (size + 1)) - (1 - fidelity)
    rate = size * unexplained / (size * fidelity - 1) if unexplained > 0 else 0.0
    rate = min(rate, size**2 / (size**2 - 1))
    return SuperOp(decay.data @ depolarizing(rate, len(qubits)))


def relaxation(target: Target, qubit: int, seconds: float) -> SuperOp:
    """Build the channel by which a qubit relaxes in this time."""
    lifetimes = target.qubit_properties[qubit] if target.qubit_properties else None
    t1 = (lifetimes and lifetimes.t1) or math.inf
    t2 = min((lifetimes and lifetimes.t2) or math.inf, 2 * t1)
    excited, coherent = math.exp(-seconds / t1), math.exp(-seconds / t2)
    channel = np.diag([1, coherent, coherent, excited])
    channel[0, 3] = 1 - excited
    return SuperOp(channel)
