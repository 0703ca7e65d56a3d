"""A device's calibration as a plain value, and what it says of a circuit that runs there.

That is which qubits and couplers work, how long the circuit takes, and whether a later calibration
shows that a part of it has gone bad.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import NamedTuple, Self, TypeVar

from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Delay, Gate, Instruction, Parameter
from qiskit.transpiler import InstructionProperties, Target
from qiskit.utils import apply_prefix

from qiskit_qnn.errors import CircuitError

#: An operation that errs this often counts as dead. IBM marks dead couplers with an error of 1.
_DEAD = 0.5
#: Gates that a device does by bookkeeping or by waiting, whose figures say nothing of a qubit.
_FREE = frozenset({"rz", "u1", "p", "id"})
# An error is much worse once it has grown by this factor, and is past the floor for its kind.
# Readout has the higher floor, because its drift is corrected.
_GROWTH = 3.0
_GATE_FLOOR, _READOUT_FLOOR = 0.03, 0.1

_Place = TypeVar("_Place")


class OperationCalibration(NamedTuple):
    """One operation's calibration. ``qubits`` is None if it is offered on all of them."""

    name: str
    qubits: tuple[int, ...] | None
    error: float | None
    duration: float | None


@dataclass(frozen=True)
class Chip:
    """A device's qubits, couplers and error rates.

    Chips with equal calibrations are equal, so what is derived from one can be cached.
    """

    n_qubits: int
    figures: tuple[OperationCalibration, ...]
    operations: Mapping[str, Instruction] = field(compare=False)
    #: The seconds in one tick of the device's clock, in which it counts delays.
    dt: float | None = None
    #: Qubits that no circuit may use, although they may work.
    barred: frozenset[int] = frozenset()

    @classmethod
    def read(cls, target: Target, width: int) -> Self:
        """Read a ``Target``. ``width`` is the qubit count to use if the target states none."""
        operations = _usable_operations(target)
        figures = []
        for name in operations:
            for qubits, known in sorted(target[name].items(), key=lambda item: item[0] or ()):
                known = known or InstructionProperties()
                figures.append(OperationCalibration(name, qubits, known.error, known.duration))
        return cls(target.num_qubits or width, tuple(figures), operations, target.dt)

    def working_target(self) -> Target:
        """Build the target for the transpiler, without dead operations or fractional gates."""
        return self._target(figure for figure in self.figures if (figure.error or 0) < _DEAD)

    def whole_target(self) -> Target:
        """Build a target from which ``read`` gives this chip again, dead operations included."""
        return self._target(self.figures)

    def _target(self, figures: Iterable[OperationCalibration]) -> Target:
        known: dict[str, dict[tuple[int, ...] | None, InstructionProperties]] = defaultdict(dict)
        for name, qubits, error, duration in figures:
            known[name][qubits] = InstructionProperties(duration, error)
        target = Target(num_qubits=self.n_qubits, dt=self.dt)
        for name, places in known.items():
            target.add_instruction(self.operations[name], None if None in places else places, name)
        target.add_instruction(Delay(Parameter("t")), {(q,): None for q in range(self.n_qubits)})
        return target

    @cached_property
    def all_to_all(self) -> bool:
        """Whether the device has no coupling map."""
        return any(figure.qubits is None for figure in self._gates(2))

    @cached_property
    def readout_errors(self) -> dict[int, float]:
        """The readout error of each qubit that may be used, and whose gates and readout work."""
        figures = [figure for figure in self.figures if figure.name == "measure"]
        usable = self.gate_errors.keys() - self.barred
        return {q: e for q, e in self._by_qubit(figures).items() if q in usable}

    @cached_property
    def gate_errors(self) -> dict[int, float]:
        """The worst one-qubit gate error of each qubit whose gates work."""
        return self._by_qubit(f for f in self._gates(1) if f.name not in _FREE)

    @cached_property
    def directions(self) -> dict[tuple[int, ...], float]:
        """The error of each working two-qubit gate, by its qubits in order."""
        return _working((f.qubits, f.error) for f in self._gates(2) if f.qubits)

    @cached_property
    def coupler_errors(self) -> dict[int, dict[int, float]]:
        """For each working qubit, the two-qubit gate error to each working neighbour."""
        errors: dict[int, dict[int, float]] = {qubit: {} for qubit in self.readout_errors}
        for (a, b), error in self.directions.items():
            if a in errors and b in errors:
                errors[a][b] = errors[b][a] = max(error, errors[a].get(b, 0.0))
        return errors

    @cached_property
    def neighbours(self) -> list[set[int]]:
        """For each qubit, the qubits beside it, whether or not the coupler works."""
        beside: list[set[int]] = [set() for _ in range(self.n_qubits)]
        for a, b in (figure.qubits for figure in self._gates(2) if figure.qubits):
            beside[a].add(b)
            beside[b].add(a)
        return beside

    def _gates(self, width: int) -> list[OperationCalibration]:
        gates = (figure for figure in self.figures if figure.name != "measure")
        return [figure for figure in gates if self.operations[figure.name].num_qubits == width]

    def _by_qubit(self, figures: Iterable[OperationCalibration]) -> dict[int, float]:
        everywhere = range(self.n_qubits)
        return _working((q, f.error) for f in figures for q in f.qubits or everywhere)


def with_qubits(circuit: QuantumCircuit) -> Iterator[tuple[CircuitInstruction, tuple[int, ...]]]:
    """Yield each instruction of a circuit, with the numbers of its qubits."""
    number = {qubit: index for index, qubit in enumerate(circuit.qubits)}
    return ((step, tuple(number[qubit] for qubit in step.qubits)) for step in circuit.data)


def scheduled_seconds(circuit: QuantumCircuit, target: Target) -> float:
    """Compute a circuit's duration. An operation with no stated duration takes no time."""
    busy_until: dict[int, float] = defaultdict(float)
    for instruction, qubits in with_qubits(circuit):
        start = max(busy_until[qubit] for qubit in qubits)
        end = start + duration_of(instruction.operation, qubits, target)
        busy_until.update(dict.fromkeys(qubits, end))
    return max(busy_until.values(), default=0.0)


def duration_of(operation: Instruction, qubits: tuple[int, ...], target: Target) -> float:
    """Give the seconds that a gate, a barrier or a delay takes on these qubits."""
    if operation.name != "delay":
        known = None if operation.name == "barrier" else target[operation.name].get(qubits)
        return (known and known.duration) or 0.0
    if operation.unit != "dt":
        return float(apply_prefix(operation.duration, operation.unit))
    if target.dt is None:
        raise CircuitError("A delay is in units of dt, and the device states none. Use seconds.")
    return float(operation.duration * target.dt)


def degraded_parts(circuit: QuantumCircuit, then: Chip, now: Chip) -> list[str]:
    """Name each qubit and coupler of the circuit that has died or become much worse."""
    steps = list(with_qubits(circuit))
    qubits = {qubit for _, place in steps for qubit in place}
    couplers = {place for step, place in steps if len(place) == 2 and step.name != "barrier"}
    bad_qubits = [
        f"qubit {qubit}"
        for qubit in sorted(qubits)
        if _is_worse(qubit, then.gate_errors, now.gate_errors, _GATE_FLOOR)
        or _is_worse(qubit, then.readout_errors, now.readout_errors, _READOUT_FLOOR)
    ]
    bad_couplers = [
        f"coupler {min(pair)}-{max(pair)}"
        for pair in sorted(couplers)
        if not now.all_to_all and _is_worse(pair, then.directions, now.directions, _GATE_FLOOR)
    ]
    return list(dict.fromkeys(bad_qubits + bad_couplers))


def _usable_operations(target: Target) -> dict[str, Instruction]:
    operations = {name: target.operation_from_name(name) for name in sorted(target.operation_names)}
    usable = {
        name: operation
        for name, operation in operations.items()
        if name == "measure" or (isinstance(operation, Gate) and 1 <= operation.num_qubits <= 2)
    }
    # IBM's fractional gates take only some angles. They stay where there is nothing else.
    if {"rz", "sx"} <= usable.keys():
        usable.pop("rx", None)
    if {"cz", "cx", "ecr"} & usable.keys():
        usable.pop("rzz", None)
    return usable


def _working(figures: Iterable[tuple[_Place, float | None]]) -> dict[_Place, float]:
    """Give each place's worst error, without dead places. An unknown error counts as the median."""
    figures = list(figures)
    typical = median(
        [error for _, error in figures if error is not None and error < _DEAD] or [0.0]
    )
    worst: dict[_Place, float] = {}
    for place, error in figures:
        worst[place] = max(worst.get(place, 0.0), typical if error is None else error)
    return {place: error for place, error in worst.items() if error < _DEAD}


def _is_worse(
    place: _Place, then: dict[_Place, float], now: dict[_Place, float], floor: float
) -> bool:
    """Whether a part has died or its error has grown much. The tables list only what works."""
    return place in then and (place not in now or now[place] > max(_GROWTH * then[place], floor))
