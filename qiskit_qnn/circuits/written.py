"""A circuit as it was written, for backends whose noise tells apart what an ideal one can't.

Lowering drops barriers, delays and every gate that does nothing to an ideal circuit. A noisy
backend gets them back from the program's ``source``, and runs its ``written`` steps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from qiskit.circuit import CircuitInstruction

from qiskit_qnn.circuits.decomposition import Decomposition
from qiskit_qnn.circuits.program import (
    Barrier,
    Delay,
    Entangler,
    Fixed,
    Gate,
    Program,
    Rotation,
    Source,
    Step,
    moved,
    qubits_of,
)
from qiskit_qnn.circuits.pruning import in_light_cone
from qiskit_qnn.errors import CircuitError


class SourceReader:
    """Turns a source's instructions into steps. It must be given all of them, in order."""

    def __init__(self, source: Source) -> None:
        self._slots = iter(source.slots)

    def steps(self, instruction: CircuitInstruction, qubits: Sequence[int]) -> list[Step]:
        parts = Decomposition()
        parts.add_instruction(instruction, qubits)
        return [self._checked(step) for step in parts.steps]

    def _checked(self, step: Step) -> Step:
        if isinstance(step, Delay) and not isinstance(step.duration, int | float):
            raise CircuitError(
                f"The delay on qubit {step.qubit} lasts {step.duration}. Under noise, a delay's "
                "duration must be a number."
            )
        if not isinstance(step, Rotation):
            return step
        slot = next(self._slots)
        # A rotation that lowering dropped has no angle. It keeps its place, and so its noise.
        return Fixed(step.qubit, 0.0, 0.0, 0.0) if slot is None else replace(step, slot=slot)


def with_pauses(program: Program) -> Program:
    """The program with nothing cancelled or fused, if its circuit has a barrier or a delay."""
    if program.source is None or not program.source.has_pauses:
        return program
    reader, circuit = SourceReader(program.source), program.source.circuit
    steps = [
        step
        for instruction in circuit.data
        for step in reader.steps(
            instruction, [circuit.find_bit(q).index for q in instruction.qubits]
        )
    ]
    return with_steps(program, steps)


def with_steps(program: Program, steps: Sequence[Step], noisy_ends: Iterable[int] = ()) -> Program:
    """The program, to be run as these steps, which are on the qubits of the user's circuit.

    Only what lies outside the terms' light cone is left out. Qubits that the program had dropped
    are numbered after its own. ``noisy_ends`` are the qubits that meet more noise as they are read.
    """
    wires = program.wires or range(program.n_qubits)
    kept = in_light_cone(steps, [wires[qubit] for qubit in program.measured])
    used = [qubit for step in kept if not isinstance(step, Barrier) for qubit in qubits_of(step)]
    number = {wire: index for index, wire in enumerate(dict.fromkeys([*wires, *used]))}
    narrowed = (
        Barrier(tuple(q for q in step.qubits if q in number)) if isinstance(step, Barrier) else step
        for step in kept
    )
    written = tuple(moved(step, number) for step in narrowed if qubits_of(step))
    gates = [gate for step in written for gate in _as_gates(step)]
    gates += [gate for wire in noisy_ends for gate in _cancelling_pair(number[wire])]
    return replace(
        program,
        n_qubits=len(number),
        gates=tuple(gates),
        terms=tuple(term.ljust(len(number), "I") for term in program.terms),
        wires=tuple(number),
        written=written,
    )


def _as_gates(step: Step) -> list[Gate]:
    """The step as ideal gates, from which the shift rule learns what each angle can change.

    Gates that cancel take the place of noise and of delays, so that no light cone is drawn too
    narrow. They also end a run of rotations, which the rule would take as one gate.
    """
    if isinstance(step, Gate):
        return [step]
    qubits = qubits_of(step)
    if isinstance(step, Barrier):
        return [Fixed(qubit, 0.0, 0.0, 0.0) for qubit in qubits]
    mixing = [gate for qubit in qubits for gate in _cancelling_pair(qubit)]
    links = [Entangler("cz", *pair) for pair in combinations(qubits, 2)]
    return [*mixing, *links, *mixing, *links, *mixing] if links else mixing


def _cancelling_pair(qubit: int) -> list[Gate]:
    """A gate that commutes with no Pauli, and its inverse."""
    return [Fixed(qubit, 1.0, 1.0, 1.0), Fixed(qubit, -1.0, -1.0, -1.0)]
