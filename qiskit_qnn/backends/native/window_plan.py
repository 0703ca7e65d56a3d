"""An order of a program's gates in which few qubits are in use at a time.

A qubit is measured as soon as its last gate is done, and joins the state only at its first. This
changes no probability. A chain of L layers then needs a window of L qubits, however long it is.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation


@dataclass(eq=False)
class WindowNode:
    """An entangler, a run of one-qubit gates, or with no gates the measurement of a qubit."""

    qubits: tuple[int, ...]
    entangler: Entangler | None = None
    run: list[Rotation | Fixed] = field(default_factory=list)
    #: The nodes that must come first.
    parents: list["WindowNode"] = field(default_factory=list)
    #: The qubits of this node and of all its ancestors, as bits.
    needs: int = 0


class Window(NamedTuple):
    """The nodes in their order, and the most qubits that are in use at once."""

    nodes: list[WindowNode]
    n_qubits: int


@lru_cache(maxsize=16)
def plan_window(program: Program) -> Window:
    """Order the gates greedily: the next qubit measured is the one that needs fewest new ones."""
    waiting = _measurements(program)
    order: list[WindowNode] = []
    placed: set[WindowNode] = set()
    started = widest = 0
    while waiting:
        new_qubits = [(node.needs & ~started).bit_count() for node in waiting]
        measurement = waiting.pop(new_qubits.index(min(new_qubits)))
        started |= measurement.needs
        measured = program.n_qubits - len(waiting) - 1
        widest = max(widest, started.bit_count() - measured)
        stack = [measurement]
        while stack:
            if missing := [node for node in stack[-1].parents if node not in placed]:
                stack += missing
            elif (node := stack.pop()) not in placed:
                placed.add(node)
                order.append(node)
    return Window(order, widest)


def _measurements(program: Program) -> list[WindowNode]:
    """Build the gates' dependency graph, and give the node of each qubit's measurement."""
    # On each qubit, the latest nodes that commute with one another there, and the ones before.
    latest: dict[int, list[WindowNode]] = defaultdict(list)
    earlier: dict[int, list[WindowNode]] = defaultdict(list)
    latest_axis: dict[int, str | None] = {}
    runs: dict[int, list[Rotation | Fixed]] = defaultdict(list)

    def add(node: WindowNode, *axes: str | None) -> WindowNode:
        for qubit, axis in zip(node.qubits, axes, strict=True):
            if axis is None or axis != latest_axis.get(qubit):
                earlier[qubit], latest[qubit], latest_axis[qubit] = latest[qubit], [], axis
            latest[qubit].append(node)
            node.parents += earlier[qubit]
            node.needs |= 1 << qubit
        for parent in node.parents:
            node.needs |= parent.needs
        return node

    def end_run(qubit: int) -> None:
        if run := runs.pop(qubit, None):
            is_diagonal = all(
                g.axis == "z" if isinstance(g, Rotation) else not g.theta for g in run
            )
            add(WindowNode((qubit,), run=run), "z" if is_diagonal else None)

    for gate in program.gates:
        if isinstance(gate, Entangler):
            end_run(gate.control)
            end_run(gate.target)
            target_axis = "x" if gate.name == "cx" else "z"
            add(WindowNode((gate.control, gate.target), gate), "z", target_axis)
        else:
            runs[gate.qubit].append(gate)
    for qubit in range(program.n_qubits):
        end_run(qubit)
    return [add(WindowNode((qubit,)), None) for qubit in range(program.n_qubits)]
