"""Turning a program's gates into operations, in a Clifford frame where CX and CZ cost nothing.

The entanglers are never applied. With C the product of those seen so far, the simulator holds
C†|ψ⟩, and a later gate or term P acts on it as C†PC, which is another Pauli string.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation

#: The kinds of operation.
GATE, PHASE, TERM = range(3)
#: In place of the slot of a turn by a constant angle.
CONSTANT = -1

_X, _Y, _Z = range(3)


def parity(bits: int) -> int:
    return bits.bit_count() & 1


class Pauli(NamedTuple):
    """The Pauli string i^power · X^flips · Z^signs, with one bit per qubit in each mask."""

    flips: int = 0
    signs: int = 0
    power: int = 0

    def times(self, other: "Pauli") -> "Pauli":
        power = self.power + other.power + 2 * parity(self.signs & other.flips)
        return Pauli(self.flips ^ other.flips, self.signs ^ other.signs, power % 4)


class Turn(NamedTuple):
    """A rotation about axis 0, 1 or 2 (X, Y or Z), by a slot's angle or a constant ``angle``."""

    axis: int
    slot: int
    angle: float = 0.0


@dataclass(frozen=True)
class Operation:
    """One sweep over the state.

    A ``GATE`` is a run of turns on one wire, whose X is ``pauli`` and whose Z has the mask ``z``.
    A ``PHASE`` is such a run about Z alone, and ``pauli`` is that Z. A ``TERM`` measures ``pauli``
    into ``column``.
    """

    kind: int
    pauli: Pauli
    z: int = 0
    turns: tuple[Turn, ...] = ()
    column: int = 0

    def generators(self) -> list[Pauli]:
        """Whatever commutes with these commutes with the operation."""
        if self.kind != GATE:
            return [self.pauli]
        z = Pauli(signs=self.z)
        by_axis = self.pauli, self.pauli.times(z), z
        return [by_axis[axis] for axis in {turn.axis for turn in self.turns}]


@lru_cache(maxsize=4)
def fuse(program: Program) -> tuple[list[Operation], list[Operation]]:
    """Fuse a program into operations: its runs of one-qubit gates in order, and its terms."""
    frame = _Frame(program.n_qubits)
    for gate in program.gates:
        if isinstance(gate, Entangler):
            frame.entangle(gate)
        else:
            frame.runs[gate.qubit] += _turns(gate)
    for qubit in range(program.n_qubits):
        frame.end_run(qubit)
    terms = [Operation(TERM, frame.image(term), column=k) for k, term in enumerate(program.terms)]
    return frame.operations, terms


def _turns(gate: Rotation | Fixed) -> list[Turn]:
    """A one-qubit gate as rotations about X, Y and Z."""
    if isinstance(gate, Rotation):
        return [Turn("xyz".index(gate.axis), gate.slot)]
    euler = (_Z, gate.lam), (_Y, gate.theta), (_Z, gate.phi)
    return [Turn(axis, CONSTANT, angle) for axis, angle in euler if angle]


class _Frame:
    """Tracks what each qubit's X and Z have become, and its one-qubit gates not yet fused."""

    def __init__(self, n_qubits: int) -> None:
        self.x = [Pauli(flips=1 << qubit) for qubit in range(n_qubits)]
        self.z = [Pauli(signs=1 << qubit) for qubit in range(n_qubits)]
        self.runs: list[list[Turn]] = [[] for _ in range(n_qubits)]
        self.operations: list[Operation] = []

    def entangle(self, gate: Entangler) -> None:
        x, z, control, target = self.x, self.z, gate.control, gate.target
        # Turns about Z commute with a control and with CZ, so their run stays open.
        if not self._is_diagonal(control):
            self.end_run(control)
        if gate.name == "cx" or not self._is_diagonal(target):
            self.end_run(target)
        if gate.name == "cx":
            x[control], z[target] = x[control].times(x[target]), z[target].times(z[control])
        else:
            x[control], x[target] = x[control].times(z[target]), x[target].times(z[control])

    def end_run(self, qubit: int) -> None:
        if turns := tuple(self.runs[qubit]):
            x, z = self.x[qubit], self.z[qubit]
            kind, pauli = (PHASE, z) if self._is_diagonal(qubit) else (GATE, x)
            self.operations.append(Operation(kind, pauli, z.signs, turns))
            self.runs[qubit] = []

    def image(self, term: str) -> Pauli:
        """A term as a Pauli string in this frame."""
        product = Pauli(power=term.count("Y") % 4)  # Y = iXZ
        for letter, x, z in zip(term, self.x, self.z, strict=True):
            if letter in "XY":
                product = product.times(x)
            if letter in "ZY":
                product = product.times(z)
        return product

    def _is_diagonal(self, qubit: int) -> bool:
        return all(turn.axis == _Z for turn in self.runs[qubit])
