"""Light cones: the gates that each term can see, and the small programs that they make."""

import heapq
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools
from qiskit_qnn.circuits.lowering import renumber
from qiskit_qnn.circuits.program import Program, Rotation, qubits_of
from qiskit_qnn.circuits.pruning import PauliGroup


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
        letters, group = letters_of(term), PauliGroup(program.n_qubits)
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
