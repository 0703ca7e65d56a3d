"""Writing an Aer ``NoiseModel`` into a program, for Aer and for our own simulator alike.

A gate that is one of the model's basis gates, or that has an error under its name or label, stays
as it was written. Any other is first translated to the basis gates, as ``transpile`` would at
optimization level 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Instruction
from qiskit.quantum_info import SuperOp
from qiskit_aer.noise import NoiseModel

from qiskit_qnn.circuits.aer_noise import NoiseTables
from qiskit_qnn.circuits.decomposition import exact_definition, is_basic
from qiskit_qnn.circuits.program import Channel, Program, Rotation, Source, Step, moved
from qiskit_qnn.circuits.shifts import measure_in_z
from qiskit_qnn.circuits.written import (
    STANDARD_GATES,
    SourceReader,
    in_basis,
    translate,
    untranslatable,
    with_steps,
)
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.notices import notify


class ModelNoise:
    """Adds a noise model's errors to a program."""

    def __init__(self, model: NoiseModel) -> None:
        self._tables = NoiseTables(model)
        if joint := [qubits for qubits in self._tables.local_readout if len(qubits) > 1]:
            raise ConfigError(
                f"The noise model has a joint readout error on qubits {joint[0]}, which Aer never "
                "applies, since it reads qubits one by one. Give each qubit an error of its own."
            )
        self._noisy = set(model.noise_instructions)
        self._basis = tuple(name for name in model.basis_gates if name in STANDARD_GATES)
        self._superops: dict[str, Any] = {}
        self._missed: dict[tuple[int, ...], str] = {}

    def written_into(self, program: Program) -> Program:
        """Rebuild the program as its circuit was written, with each gate's error after it."""
        source = program.source or _source_of(program)
        circuit = source.circuit
        steps = list(self._steps(circuit, range(circuit.num_qubits), SourceReader(source)))
        self._tell_of_missed_errors()
        slots = [step.slot for step in steps if isinstance(step, Rotation)]
        if slots != list(range(program.n_slots)):
            raise untranslatable()

        wires, ending = program.wires or range(program.n_qubits), self._ending(program)
        noisy_ends = {step.qubits[0] for step in ending if isinstance(step, Channel)}
        # A lopsided readout error mixes a parity with those of fewer qubits.
        misreads = zip(program.measured, self.misreads(program), strict=True)
        noisy_ends |= {wires[qubit] for qubit, (up, down) in misreads if up != down}
        return with_steps(program, steps, sorted(noisy_ends))

    def with_readout(self, written: Program) -> Sequence[Step]:
        """List the steps of what ``written_into`` gave, then those of a noisy reading in Z."""
        number = {wire: qubit for qubit, wire in enumerate(written.wires)}
        return [*written.steps, *(moved(step, number) for step in self._ending(written))]

    def misreads(self, program: Program) -> list[tuple[float, float]]:
        """Give the chances that a 0 and a 1 are misread, for each qubit that is measured."""
        wires = program.wires or range(program.n_qubits)
        return [self._tables.misreads(wires[qubit]) for qubit in program.measured]

    def _ending(self, program: Program) -> list[Step]:
        """List the basis rotations with their errors, and the errors before each measurement."""
        wires, steps = program.wires or range(program.n_qubits), list[Step]()
        for turn in measure_in_z(program).program.gates[len(program.gates) :]:
            assert isinstance(turn, Rotation)
            gate, wire = STANDARD_GATES[f"r{turn.axis}"], wires[turn.qubit]
            steps += self._basic_steps(gate, (wire,), [replace(turn, qubit=wire)])
        for qubit in program.measured:
            steps += self._channels("measure", (wires[qubit],))
        return steps

    def _steps(
        self, circuit: QuantumCircuit, wires: Sequence[int], reader: SourceReader
    ) -> Iterator[Step]:
        for instruction in circuit.data:
            qubits = tuple(wires[circuit.find_bit(qubit).index] for qubit in instruction.qubits)
            operation = instruction.operation
            if not qubits:
                continue
            if is_basic(instruction):
                yield from self._basic_steps(operation, qubits, reader.steps(instruction, qubits))
            elif self._stays(instruction):
                yield from reader.steps(instruction, qubits)
                yield from self._errors_after(operation, qubits)
            else:
                yield from self._steps(exact_definition(operation), qubits, reader)

    def _stays(self, instruction: CircuitInstruction) -> bool:
        """Whether a gate is kept as it was written, and not translated to the basis gates."""
        name, noisy = instruction.name, self._noisy
        is_in_basis = instruction.is_standard_gate() and name in self._basis
        return is_in_basis or name in ("barrier", "delay") or _key(instruction.operation) in noisy

    def _basic_steps(
        self, gate: Instruction, qubits: tuple[int, ...], lowered: list[Step]
    ) -> list[Step]:
        """List the steps of a CX, CZ or one-qubit gate with noise. ``lowered`` is without it."""
        if self._stays(CircuitInstruction(gate)):
            return [*lowered, *self._errors_after(gate, qubits)]
        translated = in_basis(gate.name, self._basis, backward=False)
        pairs = [step.name for step in translated.data if len(step.qubits) == 2]
        error = self._tables.error
        if any(error(name, qubits[::-1]) and not error(name, qubits) for name in pairs):
            translated = in_basis(gate.name, self._basis, backward=True)

        steps: list[Step] = []
        for operation, own_qubits, own_steps in translate(gate, qubits, lowered, translated):
            steps += [*own_steps, *self._errors_after(operation, own_qubits)]
        return steps

    def _errors_after(self, operation: Instruction, qubits: tuple[int, ...]) -> list[Channel]:
        if operation.name == "barrier":
            return []
        channels = self._channels(_key(operation), qubits)
        if len(qubits) > 1 and not channels:
            self._missed.setdefault(qubits, _key(operation))
        if operation.name == "delay":
            relaxations = self._tables.relaxations(operation, *qubits)
            channels += [self._channel(error, qubits) for error in relaxations]
        return channels

    def _channels(self, key: str, qubits: tuple[int, ...]) -> list[Channel]:
        if (error := self._tables.error(key, qubits)) is None:
            return []
        if error.num_qubits != len(qubits):
            raise ConfigError(
                f"The noise model's error on {key!r} is for {error.num_qubits} qubits, and the "
                f"circuit's {key!r} is on {len(qubits)}."
            )
        return [self._channel(error, qubits)]

    def _channel(self, error: Any, qubits: tuple[int, ...]) -> Channel:
        if error.id not in self._superops:
            self._superops[error.id] = SuperOp(error.to_quantumchannel()).data
        return Channel(qubits, self._superops[error.id], error)

    def _tell_of_missed_errors(self) -> None:
        """Warn of a gate that has no error where another has one, which is often a mistake."""
        local, everywhere = self._tables.local, self._tables.everywhere
        for qubits, key in self._missed.items():
            others = {n for n, error in everywhere.items() if error.num_qubits == len(qubits)}
            others |= {f"{n} {q}" for n in local for q in local[n] if set(q) == set(qubits)}
            if others:
                notify(
                    f"The noise model's errors on {', '.join(sorted(others))} don't apply to the "
                    f"circuit's {key} {qubits}, which has none, as it has none on Aer."
                )
                return


def _key(operation: Instruction) -> str:
    """Give the key by which Aer looks up a gate's error: its label, or else its name."""
    return str(getattr(operation, "label", None) or operation.name)


def _source_of(program: Program) -> Source:
    """Build a source circuit for a program that wasn't lowered from one."""
    wires = program.wires or range(program.n_qubits)
    circuit = QuantumCircuit(max(wires) + 1).compose(program.to_circuit()[0], list(wires))
    return Source(circuit, tuple(range(program.n_slots)), has_pauses=False)
