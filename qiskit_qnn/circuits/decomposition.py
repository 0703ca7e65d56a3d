"""Taking any unitary circuit apart, exactly, into rotations, constant gates, CX and CZ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import (
    AnnotatedOperation,
    CircuitInstruction,
    ControlledGate,
    ControlModifier,
    InverseModifier,
    Operation,
    ParameterExpression,
)
from qiskit.circuit.library import PauliEvolutionGate, UnitaryGate
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Operator, SparseObservable, SparsePauliOp
from qiskit.synthesis import OneQubitEulerDecomposer

from qiskit_qnn.circuits.amplitudes import is_preparation, storable, with_preparations_as_gates
from qiskit_qnn.circuits.dynamic import MEASURED, as_unitary
from qiskit_qnn.circuits.program import Axis, Barrier, Delay, Entangler, Fixed, Gate, Rotation, Step
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import CircuitError

# Equal to these rotations up to a global phase. Each is (axis, index of the gate's parameter).
_ROTATIONS: dict[str, list[tuple[Axis, int]]] = {
    "rx": [("x", 0)],
    "ry": [("y", 0)],
    **{name: [("z", 0)] for name in ("rz", "p", "u1")},
    **{name: [("z", 2), ("y", 0), ("z", 1)] for name in ("u", "u3")},
}
_MAX_MATRIX_QUBITS = 6
_EULER = OneQubitEulerDecomposer("U")


@dataclass
class Decomposition:
    """Gates, barriers and delays, and each slot's expression. The global phase is dropped."""

    steps: list[Step] = field(default_factory=list)
    expressions: list[ParameterExpression] = field(default_factory=list)

    @property
    def gates(self) -> list[Gate]:
        return [step for step in self.steps if isinstance(step, Gate)]

    def add_circuit(self, circuit: QuantumCircuit, wires: Sequence[int]) -> None:
        wire_of = dict(zip(circuit.qubits, wires, strict=True))
        for instruction in circuit.data:
            self.add_instruction(instruction, [wire_of[qubit] for qubit in instruction.qubits])

    def add_instruction(self, instruction: CircuitInstruction, qubits: Sequence[int]) -> None:
        if is_basic(instruction):
            self._add_basic(instruction, qubits)
        elif not _is_pause(instruction):
            if qubits or not instruction.is_standard_gate():
                self.add_circuit(exact_definition(instruction.operation), qubits)
        elif instruction.name == "barrier":
            self.steps.append(Barrier(tuple(qubits)))
        else:
            self.steps.append(Delay(qubits[0], instruction.params[0], instruction.operation.unit))

    def _add_basic(self, instruction: CircuitInstruction, qubits: Sequence[int]) -> None:
        name = instruction.name
        if name in ("cx", "cz"):
            self.steps.append(Entangler(name, *qubits))
        elif name in _ROTATIONS:
            for axis, index in _ROTATIONS[name]:
                self.add_rotation(axis, qubits[0], instruction.params[index])
        else:
            self.steps.append(Fixed(qubits[0], *_EULER.angles(instruction.operation.to_matrix())))

    def add_rotation(self, axis: Axis, qubit: int, angle: ParameterExpression | float) -> None:
        if isinstance(angle, ParameterExpression) and angle.parameters:
            self.steps.append(Rotation(axis, qubit, len(self.expressions)))
            self.expressions.append(angle)
            return
        t = float(angle)
        if not np.isfinite(t):
            raise CircuitError(f"A rotation on qubit {qubit} has the angle {t}.")
        euler = {"x": (t, -np.pi / 2, np.pi / 2), "y": (t, 0.0, 0.0), "z": (0.0, 0.0, t)}
        self.steps.append(Fixed(qubit, *euler[axis]))


def is_basic(instruction: CircuitInstruction) -> bool:
    """Whether a gate is lowered as it is, not by its definition."""
    # By kind, not by name: a user's own gate may be called "rx" too.
    if not instruction.is_standard_gate():
        return False
    is_fixed = len(instruction.qubits) == 1 and not instruction.is_parameterized()
    return is_fixed or instruction.name in ("cx", "cz") or instruction.name in _ROTATIONS


def _is_pause(instruction: CircuitInstruction) -> bool:
    is_named_so = instruction.name in ("barrier", "delay")
    return is_named_so and getattr(instruction.operation, "definition", None) is None


def decompose(circuit: QuantumCircuit) -> Decomposition:
    """Take a unitary circuit apart into rotations, constant gates, CX and CZ."""
    decomposition = Decomposition()
    decomposition.add_circuit(circuit, range(circuit.num_qubits))
    return decomposition


def circuit_digest(circuit: QuantumCircuit) -> str:
    """Hash a circuit by its gates, so that a rebuilt or flattened copy has the same digest."""
    unitary, trees = with_preparations_as_gates(circuit)
    parts = decompose(unitary)
    expressions = [*parts.expressions, *(a for tree in trees for a in tree.amplitudes)]
    return digest(circuit.num_qubits, parts.gates, [str(e) for e in expressions])


def flatten(circuit: QuantumCircuit) -> QuantumCircuit:
    """The same function of the same parameters, in standard gates, pauses and preparations."""
    circuit = as_unitary(circuit)
    flat = QuantumCircuit(circuit.num_qubits, name=circuit.name)

    def add(part: QuantumCircuit, wires: Sequence[int]) -> None:
        for instruction in part.data:
            qubits = [wires[part.find_bit(qubit).index] for qubit in instruction.qubits]
            is_kept = _is_pause(instruction) or instruction.name == MEASURED
            if is_kept or instruction.is_standard_gate():
                flat.append(instruction.operation, qubits)
            elif is_preparation(instruction.operation):
                flat.append(storable(instruction.operation), qubits)
            else:
                add(exact_definition(instruction.operation), qubits)

    add(circuit, range(circuit.num_qubits))
    # A parameter that was only in a phase still has its place among the weights.
    flat.global_phase = sum(p for p in circuit.parameters if not flat.has_parameter(p))
    return flat


def exact_definition(operation: Operation) -> QuantumCircuit:
    """A circuit that does just what the operation does, or else a ``CircuitError``."""
    name = operation.name
    if name in ("measure", "reset", "initialize") or hasattr(operation, "blocks"):
        remedy = " It resets its qubits; prepare_state doesn't." * (name == "initialize")
        raise CircuitError(f"The circuit must be unitary, but holds {name!r}.{remedy}")
    if isinstance(operation, PauliEvolutionGate):
        return _evolution(operation)
    try:
        if isinstance(operation, AnnotatedOperation):
            return alone(_apply_modifiers(operation))
        if isinstance(operation, ControlledGate):
            _refuse_hidden_trotter(operation.base_gate)
        definition = getattr(operation, "definition", None)
        if definition is None:
            definition = _synthesise(operation)
    except (QiskitError, TypeError) as error:
        raise _inexact(operation) from error
    # Qiskit rounds a matrix that is close to a simpler one.
    checkable = isinstance(operation, UnitaryGate) and operation.num_qubits <= _MAX_MATRIX_QUBITS
    if checkable and not Operator(definition).equiv(Operator(operation), rtol=0, atol=1e-9):
        raise _inexact(operation)
    return definition


def alone(operation: Operation) -> QuantumCircuit:
    """Make a circuit that holds only this operation."""
    circuit = QuantumCircuit(operation.num_qubits, operation.num_clbits)
    circuit.append(operation, circuit.qubits, circuit.clbits)
    return circuit


def _synthesise(operation: Operation) -> QuantumCircuit:
    """For operations that only the transpiler knows, such as Cliffords and permutations."""
    return transpile(
        alone(operation),
        basis_gates=["u", "cx"],
        optimization_level=0,
        qubits_initially_zero=False,
    )


def _apply_modifiers(annotated: AnnotatedOperation) -> Operation:
    operation = annotated.base_op
    if isinstance(operation, AnnotatedOperation):
        operation = _apply_modifiers(operation)
    for modifier in annotated.modifiers:
        if isinstance(modifier, InverseModifier):
            operation = operation.inverse()
        elif isinstance(modifier, ControlModifier):
            operation = operation.control(
                modifier.num_ctrl_qubits, ctrl_state=modifier.ctrl_state, annotated=False
            )
        elif float(modifier.power).is_integer() and modifier.power:
            forward = operation if modifier.power > 0 else operation.inverse()
            operation = forward.repeat(int(abs(modifier.power)))
        else:
            operation = operation.power(modifier.power)
    return operation


def _evolution(gate: PauliEvolutionGate) -> QuantumCircuit:
    hamiltonian = _hamiltonian(gate)
    if _commutes(hamiltonian):  # One Trotter step is then exact.
        return PauliEvolutionGate(hamiltonian, gate.time).definition
    if gate.is_parameterized() or gate.num_qubits > _MAX_MATRIX_QUBITS:
        raise _inexact(gate)
    return alone(UnitaryGate(gate.to_matrix(), label=gate.label))


def _hamiltonian(gate: PauliEvolutionGate) -> SparsePauliOp:
    parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
    parts = [
        SparsePauliOp.from_sparse_observable(part) if isinstance(part, SparseObservable) else part
        for part in parts
    ]
    return SparsePauliOp.sum(parts).simplify(atol=0, rtol=0)


def _commutes(hamiltonian: SparsePauliOp) -> bool:
    return all(hamiltonian.paulis.commutes(pauli).all() for pauli in hamiltonian.paulis)


def _refuse_hidden_trotter(base: Operation) -> None:
    """Refuse a controlled gate that holds an evolution whose terms don't commute.

    Adding the control has already replaced the evolution by an inexact product formula.
    """
    for evolution in _evolutions_in(base):
        if not _commutes(_hamiltonian(evolution)):
            raise _inexact(evolution)


def _evolutions_in(operation: Operation) -> Iterator[PauliEvolutionGate]:
    if isinstance(operation, PauliEvolutionGate):
        yield operation
    elif inner := getattr(operation, "base_gate", getattr(operation, "base_op", None)):
        yield from _evolutions_in(inner)
    elif (definition := getattr(operation, "definition", None)) is not None:
        for instruction in definition.data:
            if not instruction.is_standard_gate():
                yield from _evolutions_in(instruction.operation)


def _inexact(operation: Operation) -> CircuitError:
    label = getattr(operation, "label", None)
    named = getattr(operation, "base_op", operation).name
    reason = (
        "Its terms don't commute. If a product formula will do, append gate.definition instead."
        if isinstance(operation, PauliEvolutionGate)
        else "Write it with Qiskit's standard gates."
    )
    return CircuitError(
        f"The gate {named!r}{f' ({label})' if label else ''} has no exact decomposition. {reason}"
    )
