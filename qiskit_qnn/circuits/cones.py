"""Light cones: the gates that each term can see, and the small programs that they make.

An observable carried backward through a circuit, or the state carried forward, stays a sum of
Pauli strings from some group. A gate that commutes with the whole group can't affect an output,
whatever the angles.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from qiskit.circuit.library import UGate

from qiskit_qnn.arrays import Bools
from qiskit_qnn.circuits.program import (
    Barrier,
    Delay,
    Entangler,
    Fixed,
    Gate,
    Program,
    Rotation,
    Step,
    qubits_of,
    renumber,
)

_Step = TypeVar("_Step", bound=Step)
_PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
_ROUNDING = 1e-14


class _PauliGroup:
    """A group of Pauli strings, held as its generators up to sign.

    Bit k of ``x[q]`` and ``z[q]`` is generator k's letter on qubit q.
    """

    def __init__(self, n_qubits: int, generators: Iterable[str] = ()) -> None:
        self.x = [0] * n_qubits
        self.z = [0] * n_qubits
        self._size = 0
        for generator in generators:
            self.add(enumerate(generator))

    def add(self, letters: Iterable[tuple[int, str]]) -> None:
        for qubit, letter in letters:
            self.x[qubit] |= (letter in "XY") << self._size
            self.z[qubit] |= (letter in "ZY") << self._size
        self._size += 1

    def pass_through(self, gate: Gate, *, backward: bool) -> bool:
        """Move the group to the gate's other side, and say whether the gate acted on it."""
        if isinstance(gate, Entangler):
            return self._entangle(gate)
        if isinstance(gate, Rotation):
            return self._rotate(gate.qubit, gate.axis.upper())
        return self._turn(gate, backward)

    def _entangle(self, gate: Entangler) -> bool:
        x, z, control, target = self.x, self.z, gate.control, gate.target
        carried = z if gate.name == "cx" else x
        changed = x if gate.name == "cx" else z
        acts = bool(x[control] or carried[target])
        changed[target] ^= x[control]
        z[control] ^= carried[target]
        return acts

    def _rotate(self, qubit: int, axis: str) -> bool:
        x, z = self.x[qubit], self.z[qubit]
        anticommuting = {"X": z, "Y": x ^ z, "Z": x}[axis]
        if anticommuting:
            self.add([(qubit, axis)])
        return bool(anticommuting)

    def _turn(self, gate: Fixed, backward: bool) -> bool:
        qubit, (x, z) = gate.qubit, (self.x[gate.qubit], self.z[gate.qubit])
        turn = _bloch_rotation(gate.theta, gate.phi, gate.lam)
        turn = turn.T if backward else turn
        stays = np.abs(turn - np.eye(3)).max(axis=0) < _ROUNDING
        holders = [x & ~z, x & z, z & ~x]
        if all(stay or not holder for stay, holder in zip(stays, holders, strict=True)):
            return False
        images = np.abs(turn) > _ROUNDING
        if images.sum() == 3:  # A Clifford gate only relabels X, Y and Z.
            moved = [holders[source] for source in images.argmax(axis=1)]
            self.x[qubit], self.z[qubit] = moved[0] | moved[1], moved[1] | moved[2]
        else:
            for letter in "XYZ"[stays.argmax()] if stays.any() else "XZ":
                self.add([(qubit, letter)])
        return True


@lru_cache(maxsize=1024)
def _bloch_rotation(theta: float, phi: float, lam: float) -> np.ndarray:
    """The gate's rotation of the Bloch sphere. Column j is the image of Pauli j."""
    u = UGate(theta, phi, lam).to_matrix()
    turn: np.ndarray = np.einsum("iab,jba->ij", _PAULIS, u @ _PAULIS @ u.conj().T).real / 2
    return turn


def seen_by(terms: Iterable[str], n_qubits: int, gates: Sequence[Gate]) -> list[Gate]:
    """The gates that can change the value of some term."""
    group = _PauliGroup(n_qubits, terms)
    return [gate for gate in reversed(gates) if group.pass_through(gate, backward=True)][::-1]


def live_gates(
    n_qubits: int, gates: Sequence[Gate], terms: Sequence[str], loaded: Iterable[int] = ()
) -> list[Gate]:
    """The gates that change the state and can be seen by some term.

    The ``loaded`` qubits may start in any state, and the others start in |0⟩.
    """
    state = _PauliGroup(n_qubits)
    for qubit in range(n_qubits):
        state.add([(qubit, "Z")])
    for qubit in loaded:
        state.add([(qubit, "X")])
    acting = [gate for gate in gates if state.pass_through(gate, backward=False)]
    return seen_by(terms, n_qubits, acting)


def in_light_cone(steps: Sequence[_Step], read: Iterable[int]) -> list[_Step]:
    """The steps that a chain of steps links to these qubits' ends, and every barrier and delay.

    No other step can change their outcomes, whatever the noise.
    """
    cone, kept = set(read), list[_Step]()
    for step in reversed(steps):
        if isinstance(step, Barrier | Delay):
            kept.append(step)
        elif not cone.isdisjoint(qubits := qubits_of(step)):
            cone.update(qubits)
            kept.append(step)
    return kept[::-1]


class Cone(NamedTuple):
    """The indices of the gates that a term's value can depend on, and the qubits that it needs."""

    gates: frozenset[int]
    qubits: frozenset[int]


class ConeProgram(NamedTuple):
    """A program for some of another's ``terms``, whose angles are in that one's ``slots``."""

    program: Program
    terms: list[int]
    slots: list[int]


def letters_of(term: str) -> list[tuple[int, str]]:
    """The qubits that a term reads, each with its letter."""
    return [(match.start(), match.group()) for match in re.finditer("[XYZ]", term)]


@lru_cache(maxsize=16)
def light_cones(program: Program) -> list[Cone]:
    """Each term's cone. Gates that commute with all that the term has become are left out.

    Only the gates in and beside a cone are visited, so the time is linear in the width.
    """
    latest: dict[int, int] = {}
    predecessors = []
    for index, gate in enumerate(program.gates):
        predecessors.append(
            [(qubit, latest[qubit]) for qubit in qubits_of(gate) if qubit in latest]
        )
        latest.update(dict.fromkeys(qubits_of(gate), index))

    def cone_of(term: str) -> Cone:
        letters, group = letters_of(term), _PauliGroup(program.n_qubits)
        group.add(letters)
        gates, qubits = set(), {qubit for qubit, _ in letters}
        met = {latest[qubit] for qubit in qubits if qubit in latest}
        waiting = sorted(-index for index in met)  # A heap that gives the latest gate first.
        while waiting:
            index = -heapq.heappop(waiting)
            if group.pass_through(program.gates[index], backward=True):
                gates.add(index)
                qubits.update(qubits_of(program.gates[index]))
            for qubit, earlier in predecessors[index]:
                if qubit in qubits and earlier not in met:
                    met.add(earlier)
                    heapq.heappush(waiting, -earlier)
        return Cone(frozenset(gates), frozenset(qubits))

    return [cone_of(term) for term in program.terms]


def slots_in_cones(program: Program) -> Bools:
    """A (slots, terms) mask, False where the term's derivative by the slot is always zero."""
    seen = np.zeros((program.n_slots, len(program.terms)), dtype=bool)
    for column, cone in enumerate(light_cones(program)):
        gates = (program.gates[index] for index in cone.gates)
        seen[[gate.slot for gate in gates if isinstance(gate, Rotation)], column] = True
    return seen


@dataclass
class _Cluster:
    terms: list[int] = field(default_factory=list)
    gates: set[int] = field(default_factory=set)
    qubits: set[int] = field(default_factory=set)


def split_by_cones(program: Program, merged_qubits: int) -> list[ConeProgram]:
    """Programs that give every term's value between them, each on the qubits of a few cones.

    Cones that overlap are merged while that makes neither wider, or keeps to ``merged_qubits``.
    """
    if program.bins:
        raise ValueError("A bin reads all the terms together, so their cones can't be split.")
    cones = light_cones(program)
    clusters: list[_Cluster] = []
    clusters_on: dict[int, set[int]] = defaultdict(set)
    for term in sorted(range(len(cones)), key=lambda term: min(cones[term].qubits, default=0)):
        gates, qubits = cones[term]
        number = len(clusters)
        for neighbour in sorted(set().union(*(clusters_on[qubit] for qubit in qubits))):
            held = clusters[neighbour].qubits
            if len(held | qubits) <= max(len(held), len(qubits), merged_qubits):
                number = neighbour
                break
        else:
            clusters.append(_Cluster())
        clusters[number].terms.append(term)
        clusters[number].gates |= gates
        clusters[number].qubits |= qubits
        for qubit in qubits:
            clusters_on[qubit].add(number)
    trainable = set(program.trainable)
    return [_part(program, cluster, trainable) for cluster in clusters]


def _part(program: Program, cluster: _Cluster, trainable: set[int]) -> ConeProgram:
    qubits = sorted(cluster.qubits) or [0]
    gates = [program.gates[index] for index in sorted(cluster.gates)]
    slots = [gate.slot for gate in gates if isinstance(gate, Rotation)]
    small = Program(
        n_qubits=len(qubits),
        gates=tuple(renumber(gates, qubits)),
        terms=tuple("".join(program.terms[k][qubit] for qubit in qubits) for k in cluster.terms),
        trainable=tuple(own for own, slot in enumerate(slots) if slot in trainable),
    )
    return ConeProgram(small, cluster.terms, slots)
