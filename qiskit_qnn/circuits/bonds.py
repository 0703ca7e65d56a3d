"""How large a circuit's matrix product state can get, and an order of qubits that keeps it small.

Such a state holds its qubits in a line. A CX or a CZ at most doubles the bond dimension at each
cut between its two qubits, so qubits that share gates should be close.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from scipy.sparse import lil_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from qiskit_qnn.circuits.program import Entangler, Program, moved

#: The two qubits of a gate.
Link = tuple[int, int]


def links_of(program: Program) -> list[Link]:
    """Return the pair of qubits of each two-qubit gate."""
    return [(step.control, step.target) for step in program.steps if isinstance(step, Entangler)]


def bond_bits(order: Sequence[int], links: Iterable[Link]) -> int:
    """A bound on log₂ of the bond dimension, with the qubits in this order."""
    place = {qubit: index for index, qubit in enumerate(order)}
    changes = [0] * len(order)
    for link in links:
        left, right = sorted(place[qubit] for qubit in link)
        changes[left] += 1
        changes[right] -= 1
    crossing = enumerate(accumulate(changes), 1)
    return max((min(gates, left, len(order) - left) for left, gates in crossing), default=0)


def close_order(n_qubits: int, links: Iterable[Link]) -> list[int]:
    """An order of the qubits in which linked ones are close: reverse Cuthill-McKee."""
    graph = lil_array((n_qubits, n_qubits), dtype=bool)
    for first, second in set(links):
        graph[first, second] = graph[second, first] = True
    return [int(qubit) for qubit in reverse_cuthill_mckee(graph.tocsr(), symmetric_mode=True)]


def best_order(program: Program) -> list[int]:
    """The qubits in ``close_order`` if that gives smaller bonds, and otherwise as they are."""
    links, given = links_of(program), list(range(program.n_qubits))
    orders = given, close_order(program.n_qubits, links)
    return min(orders, key=lambda order: bond_bits(order, links))


def reordered(program: Program, order: Sequence[int]) -> Program:
    """The same program, with qubit ``order[k]`` renumbered as k."""
    number = {qubit: index for index, qubit in enumerate(order)}
    return replace(
        program,
        gates=tuple(moved(gate, number) for gate in program.gates),
        written=program.written and tuple(moved(step, number) for step in program.written),
        terms=tuple("".join(term[qubit] for qubit in order) for term in program.terms),
        wires=program.wires and tuple(program.wires[qubit] for qubit in order),
    )
