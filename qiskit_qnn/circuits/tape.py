"""Parameter expressions as a list of NumPy operations, differentiated in reverse."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats

_Rule = Callable[..., Any]

# Qiskit's name for an operation: the function, and its derivative by each operand.
OPERATIONS: dict[str, tuple[_Rule, tuple[_Rule, ...]]] = {
    "__add__": (np.add, (lambda a, b: 1.0, lambda a, b: 1.0)),
    "__sub__": (np.subtract, (lambda a, b: 1.0, lambda a, b: -1.0)),
    "__mul__": (np.multiply, (lambda a, b: b, lambda a, b: a)),
    "__truediv__": (np.divide, (lambda a, b: 1 / b, lambda a, b: -a / b**2)),
    "__pow__": (
        np.power,
        (lambda a, b: b * a ** (b - 1), lambda a, b: a**b * np.log(np.where(a == 0, 1, a))),
    ),
    "sin": (np.sin, (np.cos,)),
    "cos": (np.cos, (lambda a: -np.sin(a),)),
    "tan": (np.tan, (lambda a: 1 / np.cos(a) ** 2,)),
    "arcsin": (np.arcsin, (lambda a: 1 / np.sqrt(1 - a**2),)),
    "arccos": (np.arccos, (lambda a: -1 / np.sqrt(1 - a**2),)),
    "arctan": (np.arctan, (lambda a: 1 / (1 + a**2),)),
    "exp": (np.exp, (np.exp,)),
    "log": (np.log, (lambda a: 1 / a,)),
    "abs": (np.abs, (np.sign,)),
    "sign": (np.sign, (lambda a: 0.0,)),
    "conjugate": (np.positive, (lambda a: 1.0,)),
}


class TapeEntry(NamedTuple):
    """An operation on earlier nodes, or a leaf: "constant", "feature" or "weight"."""

    kind: str
    operands: tuple[int, ...] = ()
    value: float = 0.0


class ExpressionTape:
    """Nodes in an order that can be evaluated, each stored once."""

    def __init__(self) -> None:
        self.nodes: list[TapeEntry] = []
        #: For each node, which of "feature" and "weight" it depends on.
        self.sources: list[frozenset[str]] = []
        self._index: dict[TapeEntry, int] = {}

    def add(self, node: TapeEntry) -> int:
        """Return a node's index, and append the node if it is new."""
        if node not in self._index:
            self._index[node] = len(self.nodes)
            self.nodes.append(node)
            own = frozenset({node.kind} & {"feature", "weight"})
            self.sources.append(own.union(*(self.sources[i] for i in node.operands)))
        return self._index[node]

    def behind(self, outputs: Iterable[int]) -> list[int]:
        """The nodes that these depend on, themselves included, in order."""
        needed = set(outputs)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.nodes[index].operands)
        return sorted(needed)

    def forward(self, order: list[int], features: Floats, weights: Floats) -> dict[int, Floats]:
        """Values that broadcast to (..., rows), from (..., rows, d) and (..., weights)."""
        values: dict[int, Any] = {}
        with np.errstate(all="ignore"):  # The caller refuses angles that aren't finite.
            for index in order:
                kind, operands, value = self.nodes[index]
                if kind == "constant":
                    values[index] = np.float64(value)
                elif kind == "feature":
                    values[index] = features[..., int(value)]
                elif kind == "weight":
                    values[index] = weights[..., int(value), None]
                else:
                    values[index] = OPERATIONS[kind][0](*(values[i] for i in operands))
        return values

    def backward_into(
        self, gradient: Floats, source: str, values: dict[int, Floats], seeds: dict[int, Floats]
    ) -> None:
        """Add each row's derivatives by the ``source`` leaves to (..., rows, leaves)."""
        pending = {index: seed for index, seed in seeds.items() if source in self.sources[index]}
        for index in reversed(values):
            if index not in pending:
                continue
            adjoint = pending.pop(index)
            kind, operands, value = self.nodes[index]
            if kind == source:
                gradient[..., int(value)] += adjoint
                continue
            arguments = [values[i] for i in operands]
            for operand, derivative in zip(operands, OPERATIONS[kind][1], strict=True):
                if source in self.sources[operand]:
                    pending[operand] = pending.get(operand, 0) + adjoint * derivative(*arguments)
