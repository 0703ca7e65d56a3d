"""Reading a Qiskit parameter expression as a sum of coefficient × column × weight.

Nearly every angle in use is such a sum over plain features. Any other part becomes a column of its
own. A tape of NumPy operations computes that column, and differentiates it in reverse.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression
from qiskit.circuit.parameterexpression import op_code_to_method

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import CircuitError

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


class _TapeEntry(NamedTuple):
    """An operation on earlier nodes, or a leaf: "constant", "feature" or "weight"."""

    kind: str
    operands: tuple[int, ...] = ()
    value: float = 0.0


class _ExpressionTape:
    """Nodes in an order that can be evaluated, each stored once."""

    def __init__(self) -> None:
        self.nodes: list[_TapeEntry] = []
        #: For each node, which of "feature" and "weight" it depends on.
        self.sources: list[frozenset[str]] = []
        self._index: dict[_TapeEntry, int] = {}

    def add(self, node: _TapeEntry) -> int:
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
        """Values that broadcast to (..., rows), from (..., rows, d) and (..., rows or 1, n)."""
        values: dict[int, Any] = {}
        with np.errstate(all="ignore"):  # The caller refuses angles that aren't finite.
            for index in order:
                kind, operands, value = self.nodes[index]
                if kind == "constant":
                    values[index] = np.float64(value)
                elif kind == "feature":
                    values[index] = features[..., int(value)]
                elif kind == "weight":
                    values[index] = weights[..., int(value)]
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


#: Stands for the factor 1, in place of a column or a weight.
ONE = -1
#: (tape node or ONE, weight index or ONE) → coefficient
Terms = dict[tuple[int, int], float]

_REFLECTED = {"__rsub__": "__sub__", "__rtruediv__": "__truediv__", "__rpow__": "__pow__"}


class _Value(NamedTuple):
    node: int
    terms: Terms


class ExpressionReader:
    """Reads angle expressions as terms, and records their nonlinear parts on ``tape``.

    Parameters are looked up by identity, so their names and order don't matter. A parameter in
    ``shorthands`` is a whole angle, and stands for those terms. Qiskit takes seconds to build a sum
    over hundreds of features, so our own encoding is given this way.
    """

    def __init__(
        self,
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        shorthands: Mapping[Parameter, Terms],
    ) -> None:
        self._shorthands = shorthands
        self.tape = _ExpressionTape()
        # Added first, so that feature j is node j.
        self._features = {
            p: self.tape.add(_TapeEntry("feature", value=j)) for j, p in enumerate(inputs)
        }
        self._weights = {parameter: index for index, parameter in enumerate(weights)}

    def read(self, expression: ParameterExpression) -> Terms:
        if isinstance(expression, Parameter) and expression in self._shorthands:
            return self._shorthands[expression]
        # Qiskit's only public view of an expression's structure, sympify, evaluates strings.
        # This is the postfix form that it is built from, and that QPY stores.
        stack: list[_Value] = []
        for step in expression._qpy_replay:
            stack += [self._leaf(side) for side in (step.lhs, step.rhs) if side is not None]
            name = op_code_to_method(step.op)
            kind = _REFLECTED.get(name, name)
            if kind not in OPERATIONS:
                raise CircuitError(f"The angle {expression} uses {kind}, which isn't supported.")
            operands = [stack.pop() for _ in OPERATIONS[kind][1]]
            stack.append(self._apply(kind, operands if name in _REFLECTED else operands[::-1]))
        return {key: coefficient for key, coefficient in stack.pop().terms.items() if coefficient}

    def _leaf(self, leaf: Parameter | complex) -> _Value:
        if not isinstance(leaf, ParameterExpression):
            if leaf.imag:
                raise CircuitError(f"An angle holds the complex number {leaf}.")
            return _Value(
                self.tape.add(_TapeEntry("constant", value=leaf.real)), {(ONE, ONE): leaf.real}
            )
        if leaf in self._features:
            return _Value(self._features[leaf], {(self._features[leaf], ONE): 1.0})
        index = self._weights[leaf]
        return _Value(self.tape.add(_TapeEntry("weight", value=index)), {(ONE, index): 1.0})

    def _apply(self, kind: str, operands: list[_Value]) -> _Value:
        node = self.tape.add(_TapeEntry(kind, tuple(operand.node for operand in operands)))
        terms = _combine(kind, operands[0].terms, operands[-1].terms)
        return _Value(node, {(node, ONE): 1.0} if terms is None else terms)


def _combine(kind: str, left: Terms, right: Terms) -> Terms | None:
    """The result as terms, if it has that form. ``left`` is used up."""
    if kind in ("__add__", "__sub__"):
        sign = 1 if kind == "__add__" else -1
        for key, coefficient in right.items():
            left[key] = left.get(key, 0.0) + sign * coefficient
        return left
    if kind == "__truediv__" and right.keys() == {(ONE, ONE)} and right[ONE, ONE]:
        return {key: coefficient / right[ONE, ONE] for key, coefficient in left.items()}
    if kind != "__mul__":
        return None
    product: Terms = {}
    for (column, weight), a in left.items():
        for (other_column, other_weight), b in right.items():
            if ONE not in (column, other_column) or ONE not in (weight, other_weight):
                return None
            key = max(column, other_column), max(weight, other_weight)
            product[key] = product.get(key, 0.0) + a * b
    return product
