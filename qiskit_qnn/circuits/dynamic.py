"""Making a circuit with loops, boxes and measurements into a unitary one with the same outcomes.

If nothing acts on a qubit after it is measured, the measurement can wait until the end. Gates that
depend on its outcome are then controlled by the qubit itself.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from qiskit import QuantumCircuit
from qiskit.circuit import (
    CASE_DEFAULT,
    CircuitInstruction,
    ClassicalRegister,
    Clbit,
    Gate,
    Instruction,
)
from qiskit.circuit.classical import expr
from qiskit.circuit.library import XGate
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.circuits.outputs import users_qubits
from qiskit_qnn.errors import CircuitError

#: The name of a gate that does nothing, and stands where a measurement was put off to.
MEASURED = "deferred_measurement"

_PAUSES = ("barrier", "delay")
_MOST_CONDITION_QUBITS = 10
_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["BIT_AND", "LOGIC_AND"], operator.and_),
    **dict.fromkeys(["BIT_OR", "LOGIC_OR"], operator.or_),
    "BIT_XOR": operator.xor,
    "BIT_NOT": operator.invert,
    "LOGIC_NOT": operator.not_,
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
}


def as_unitary(circuit: QuantumCircuit) -> QuantumCircuit:
    """Unroll loops and boxes, drop the resets of fresh qubits, and put measurements off.

    A circuit that has none of those is returned as it is.

    >>> circuit = QuantumCircuit(2, 1)
    >>> _ = circuit.measure(1, 0)
    >>> with circuit.if_test((circuit.clbits[0], 1)):
    ...     _ = circuit.ry(0.5, 0)
    >>> [step.name for step in as_unitary(circuit).data]
    ['cry', 'deferred_measurement']
    """
    if not _is_dynamic(circuit):
        return circuit
    unrolled = _Unrolled(circuit)
    if unrolled.read and not unrolled.has_conditions:
        raise CircuitError(
            "The circuit must be unitary, but holds 'measure', and no gate depends on its outcome. "
            "Remove it: the observables say what is measured."
        )
    unitary, mark = unrolled.circuit(), Gate(MEASURED, 1, [])
    mark.definition = QuantumCircuit(1)
    for qubit in sorted(unrolled.measured):
        unitary.append(mark, [qubit])
    return unitary


def measured_qubits(circuit: QuantumCircuit) -> list[int]:
    """List the qubits that the circuit measures for its conditions. No gate may follow on them."""
    marks = as_unitary(circuit).get_instructions(MEASURED)
    return [circuit.find_bit(mark.qubits[0]).index for mark in marks]


def require_readable(circuit: QuantumCircuit, observables: Sequence[SparsePauliOp]) -> None:
    """Refuse X or Y on a qubit that the circuit has measured, where only Z is left to read."""
    for qubit in measured_qubits(circuit):
        for number, observable in enumerate(observables):
            if observable.paulis.x[:, qubit : qubit + 1].any():
                raise CircuitError(
                    f"Observable {number} has X or Y on qubit {qubit}, which the circuit measures, "
                    "so that term is always 0. Use I or Z there."
                )


class Measured(NamedTuple):
    """A circuit without its measurements, and the qubit that gives each bit of an outcome."""

    circuit: QuantumCircuit
    qubit_of_bit: dict[int, int]


def split_measurements(circuit: QuantumCircuit) -> Measured:
    """Take the measurements out. A circuit that has none is read on all the user's qubits.

    Bits are numbered as the circuit's clbits are, without any register that is never written.

    >>> circuit = QuantumCircuit(3, 2)
    >>> _ = circuit.measure([2, 0], [0, 1])
    >>> split_measurements(circuit).qubit_of_bit
    {0: 2, 1: 0}
    """
    unrolled = _Unrolled(circuit)
    # measure_all's barrier would keep a noisy backend from cancelling gates anywhere.
    while unrolled.steps and unrolled.steps[-1][0].name == "barrier":
        unrolled.steps.pop()

    read = {circuit.clbits[bit]: qubit for bit, qubit in unrolled.read.items()}
    unused = {bit for bits in circuit.cregs if read.keys().isdisjoint(bits) for bit in bits}
    clbits = [bit for bit in circuit.clbits if bit not in unused]
    qubit_of_bit = {place: read[bit] for place, bit in enumerate(clbits) if bit in read}
    # After transpiling, measure_all reads the device's qubits, of which the user's are wanted.
    if not read or list(qubit_of_bit.items()) == list(enumerate(range(circuit.num_qubits))):
        qubit_of_bit = dict(enumerate(users_qubits(circuit)))
    return Measured(unrolled.circuit(), qubit_of_bit)


def subcircuit(step: CircuitInstruction) -> QuantumCircuit | None:
    """Give the circuit that was appended as this instruction, unless it was made a ``Gate``."""
    if step.is_standard_gate() or not (step.clbits or type(step.operation) is Instruction):
        return None
    return getattr(step.operation, "definition", None)


def _is_dynamic(circuit: QuantumCircuit) -> bool:
    return any(
        step.name in ("measure", "reset", MEASURED)
        or step.is_control_flow()
        or ((inner := subcircuit(step)) is not None and _is_dynamic(inner))
        for step in circuit.data
    )


class _Unrolled:
    """A circuit's unitary steps in order, and what it measures. Bits are known by their indices."""

    def __init__(self, circuit: QuantumCircuit) -> None:
        self.steps: list[tuple[Any, list[int]]] = []
        #: The qubit whose outcome each clbit holds.
        self.read: dict[int, int] = {}
        self.measured: set[int] = set()
        self.has_conditions = False
        self._whole, self._touched = circuit, set[int]()
        self._walk(circuit, range(circuit.num_qubits), range(circuit.num_clbits), {})

    def circuit(self) -> QuantumCircuit:
        unitary = self._whole.copy_empty_like()
        for operation, qubits in self.steps:
            unitary.append(operation, qubits, copy=False)
        return unitary

    def _walk(
        self,
        part: QuantumCircuit,
        wires: Sequence[int],
        bits: Sequence[int],
        outcomes: Mapping[int, int],
    ) -> None:
        """Add a part's steps. They apply only if the qubits in ``outcomes`` gave those values."""
        wire_of = dict(zip(part.qubits, wires, strict=True))
        bit_of = dict(zip(part.clbits, bits, strict=True))
        for step in part.data:
            operation, inner = step.operation, subcircuit(step)
            place = [wire_of[qubit] for qubit in step.qubits], [bit_of[bit] for bit in step.clbits]
            if step.name in ("if_else", "switch_case"):
                self.has_conditions = True
                for body, case in self._branches(operation, bit_of, outcomes):
                    self._walk(body, *place, case)
            elif step.name == "for_loop":
                values, counter, body = operation.params
                for value in values:
                    bound = {} if counter is None else {counter: value}
                    self._walk(body.assign_parameters(bound, strict=False), *place, outcomes)
            elif step.name == "box":
                self._walk(operation.body, *place, outcomes)
            elif inner is not None and (step.clbits or outcomes or _is_dynamic(inner)):
                self._walk(inner, *place, outcomes)
            else:
                self._add(operation, *place, outcomes)

    def _add(
        self, operation: Any, qubits: list[int], clbits: list[int], outcomes: Mapping[int, int]
    ) -> None:
        name, again = operation.name, self.measured.intersection(qubits)
        if name in _PAUSES:
            if name == "barrier" or not again:
                self.steps.append((operation, qubits))
        elif name in ("while_loop", "break_loop", "continue_loop", "store"):
            raise CircuitError(
                f"The circuit holds {name!r}, which can't be unrolled. Use a for_loop that runs "
                "to its end, and conditions on the clbits themselves."
            )
        elif outcomes and not isinstance(operation, Gate):
            raise CircuitError(f"Only gates can depend on a measurement, but {name!r} does.")
        elif name in ("measure", MEASURED):
            self.read |= dict.fromkeys(clbits, qubits[0])
            self.measured.add(qubits[0])
        elif again:
            raise CircuitError(
                f"Qubit {min(again)} is measured mid-circuit, before a {name!r} on it. "
                "A measurement must be the last thing that happens to its qubit."
            )
        elif name == "reset":
            if qubits[0] in self._touched:
                raise CircuitError(
                    f"The circuit must be unitary, but holds 'reset' after gates on qubit "
                    f"{qubits[0]}. Go on with a fresh qubit instead."
                )
        else:
            self._touched.update(qubits)
            flips = [(XGate(), [qubit]) for qubit, value in outcomes.items() if not value]
            if outcomes:
                operation = operation.control(len(outcomes), annotated=False)
            self.steps += [*flips, (operation, [*outcomes, *qubits]), *flips]

    def _branches(
        self, operation: Any, bit_of: Mapping[Clbit, int], outcomes: Mapping[int, int]
    ) -> list[tuple[QuantumCircuit, dict[int, int]]]:
        """List each outcome of the qubits that a condition reads, with the body that it selects."""
        if operation.name == "if_else":
            tested = operation.condition
            tested = expr.equal(*_as_numbers(*tested)) if isinstance(tested, tuple) else tested
            cases = list(zip([[True], [False]], operation.blocks, strict=False))
        else:
            tested, cases = expr.lift(operation.target), list(operation.cases_specifier())
        clbits = (bit for variable in expr.iter_vars(tested) for bit in _bits_of(variable))
        qubit_of = {bit: self.read[bit_of[bit]] for bit in clbits if bit_of[bit] in self.read}
        unknown = sorted(set(qubit_of.values()).difference(outcomes))
        if len(unknown) > _MOST_CONDITION_QUBITS:
            raise CircuitError(f"A condition may read at most {_MOST_CONDITION_QUBITS} outcomes.")
        branches = []
        for values in product((0, 1), repeat=len(unknown)):
            case = {**outcomes, **dict(zip(unknown, values, strict=True))}
            value = _evaluate(tested, {bit: case[qubit] for bit, qubit in qubit_of.items()})
            bodies = [body for labels, body in cases if value in labels or CASE_DEFAULT in labels]
            branches += [(body, case) for body in bodies[:1]]
        return branches


def _as_numbers(target: Clbit | ClassicalRegister, value: int) -> tuple[Any, int]:
    return target, bool(value) if isinstance(target, Clbit) else int(value)


def _bits_of(variable: expr.Var) -> list[Clbit]:
    if not isinstance(variable.var, Clbit | ClassicalRegister):
        raise CircuitError(
            f"A condition reads the variable {variable.name!r}. Test clbits instead."
        )
    return [variable.var] if isinstance(variable.var, Clbit) else list(variable.var)


def _evaluate(node: Any, values: Mapping[Clbit, int]) -> int:
    """Work out a classical expression. A clbit that was never written is 0."""
    match node:
        case expr.Value():
            result = node.value
        case expr.Var():
            result = sum(values.get(bit, 0) << k for k, bit in enumerate(_bits_of(node)))
        case expr.Index():
            result = _evaluate(node.target, values) >> _evaluate(node.index, values) & 1
        case expr.Cast():
            result = _evaluate(node.operand, values)
            result = result if hasattr(node.type, "width") else bool(result)
        case expr.Unary() if node.op.name in _OPERATORS:
            result = _OPERATORS[node.op.name](_evaluate(node.operand, values))
        case expr.Binary() if node.op.name in _OPERATORS:
            sides = _evaluate(node.left, values), _evaluate(node.right, values)
            result = _OPERATORS[node.op.name](*sides)
        case _:
            raise CircuitError(f"A condition may only compare and combine bits, but holds {node}.")
    return int(result) % (1 << getattr(node.type, "width", 1))
