"""How large a circuit's matrix product state can get, and an order of qubits that keeps it small.

Such a state holds its qubits in a line. A CX or a CZ at most doubles the bond dimension at each
cut between its two qubits, so qubits that share gates should be close.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from scipy.sparse import lil_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from qiskit_qnn.circuits.program import Entangler, Program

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


def best_order(n_qubits: int, links: Sequence[Link]) -> list[int]:
    """Order the qubits so that linked ones are close, unless that gives no smaller bonds."""
    graph = lil_array((n_qubits, n_qubits), dtype=bool)
    for first, second in set(links):
        graph[first, second] = graph[second, first] = True
    close: list[int] = reverse_cuthill_mckee(graph.tocsr(), symmetric_mode=True).tolist()
    return min(list(range(n_qubits)), close, key=lambda order: bond_bits(order, links))
