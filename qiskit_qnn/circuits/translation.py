"""Writing one gate in a noise model's basis gates, with its angles still in their slots."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Instruction, Parameter, ParameterExpression
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.transpiler import TranspilerError

from qiskit_qnn.circuits.decomposition import Decomposition, decompose
from qiskit_qnn.circuits.program import Rotation, Step
from qiskit_qnn.errors import ConfigError

#: Each has a parameter, which we call a blank, in place of each of its angles.
STANDARD_GATES = get_standard_gate_name_mapping()


@lru_cache(maxsize=256)
def in_basis(name: str, basis: tuple[str, ...], *, backward: bool) -> QuantumCircuit:
    """A standard gate, translated. ``backward`` puts every two-qubit gate on qubits (1, 0)."""
    one_way = {"coupling_map": [[1, 0]], "initial_layout": [0, 1]} if backward else {}
    try:
        circuit = transpile(_alone(name), basis_gates=list(basis), optimization_level=0, **one_way)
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
    blank = decompose(_alone(gate.name).assign_parameters(constants))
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


def _alone(name: str) -> QuantumCircuit:
    circuit = QuantumCircuit(STANDARD_GATES[name].num_qubits)
    circuit.append(STANDARD_GATES[name], circuit.qubits)
    return circuit
