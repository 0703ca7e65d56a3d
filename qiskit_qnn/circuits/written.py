"""A circuit as it was written, for backends whose noise tells apart what an ideal one can't.

Lowering drops barriers, delays and every gate that does nothing to an ideal circuit. A noisy
backend gets them back from the program's ``source``, and runs its ``written`` steps. For a noise
model, each gate is first translated to the model's basis gates, with its angles in their slots.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

from qiskit import QuantumCircuit, transpile
from qiskit.circuit import CircuitInstruction, Instruction, Parameter, ParameterExpression
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.transpiler import TranspilerError

from qiskit_qnn.circuits.cones import in_light_cone
from qiskit_qnn.circuits.decomposition import Decomposition, alone, decompose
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
from qiskit_qnn.errors import CircuitError, ConfigError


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
    return as_written(program) if program.source and program.source.has_pauses else program


def as_written(program: Program) -> Program:
    """The program with the gates that lowering cancelled, fused or found to change no output."""
    if program.source is None:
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


#: Each has a parameter, which we call a blank, in place of each of its angles.
STANDARD_GATES = get_standard_gate_name_mapping()


@lru_cache(maxsize=256)
def in_basis(name: str, basis: tuple[str, ...], *, backward: bool) -> QuantumCircuit:
    """A standard gate, translated. ``backward`` puts every two-qubit gate on qubits (1, 0)."""
    one_way = {"coupling_map": [[1, 0]], "initial_layout": [0, 1]} if backward else {}
    gate = alone(STANDARD_GATES[name])
    try:
        circuit = transpile(gate, basis_gates=list(basis), optimization_level=0, **one_way)
    except TranspilerError as error:
        raise untranslatable() from error
    circuit.global_phase = 0
    return circuit


def translate(
    gate: Instruction, qubits: Sequence[int], lowered: Sequence[Step], translated: QuantumCircuit
) -> Iterator[tuple[Instruction, tuple[int, ...], list[Step]]]:
    """Each operation of a gate's translation, with its qubits and its steps.

    ``lowered`` holds the gate's own steps, and ``translated`` is what ``in_basis`` gave for it.
    """
    angles = zip(STANDARD_GATES[gate.name].params, gate.params, strict=True)
    constants = {blank: float(angle) for blank, angle in angles if not _is_free(angle)}
    blank = decompose(alone(STANDARD_GATES[gate.name]).assign_parameters(constants))
    slot_of = {
        blank.expressions[step.slot]: own.slot if isinstance(own, Rotation) else None
        for step, own in zip(blank.steps, lowered, strict=True)
        if isinstance(step, Rotation)
    }
    for instruction in translated.assign_parameters(constants, strict=False).data:
        own_qubits = tuple(qubits[translated.find_bit(q).index] for q in instruction.qubits)
        parts, steps = Decomposition(), list[Step]()
        parts.add_instruction(instruction, own_qubits)
        for step in parts.steps:
            if isinstance(step, Rotation):
                steps += _in_slot(step, parts.expressions[step.slot], slot_of)
            else:
                steps.append(step)
        yield instruction.operation, own_qubits, steps


def untranslatable() -> ConfigError:
    return ConfigError(
        "The circuit can't be written in the noise model's basis gates. Add the missing ones, as "
        "with noise_model.add_basis_gates(['u', 'cx'])."
    )


def _in_slot(
    turn: Rotation, angle: ParameterExpression, slot_of: dict[Parameter, int | None]
) -> list[Step]:
    """A rotation by a blank plus a constant, as a constant gate and a rotation by the slot."""
    blank, *others = angle.parameters
    if others or angle.gradient(blank) != 1:
        raise untranslatable()
    offset, slot = Decomposition(), slot_of[blank]
    offset.add_rotation(turn.axis, turn.qubit, angle.bind({blank: 0}))
    return offset.steps if slot is None else [*offset.steps, replace(turn, slot=slot)]


def _is_free(angle: object) -> bool:
    return isinstance(angle, ParameterExpression) and bool(angle.parameters)
