"""Reading a Qiskit parameter expression as a sum of coefficient × column × weight.

Nearly every angle in use is such a sum over plain features. Whatever is not becomes a column
of its own, computed by the tape.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qiskit.circuit import Parameter, ParameterExpression
from qiskit.circuit.parameterexpression import op_code_to_method

from qiskit_qnn.circuits.tape import OPERATIONS, ExpressionTape, TapeEntry
from qiskit_qnn.errors import CircuitError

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
        self.tape = ExpressionTape()
        # Added first, so that feature j is node j.
        self._features = {
            p: self.tape.add(TapeEntry("feature", value=j)) for j, p in enumerate(inputs)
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
                self.tape.add(TapeEntry("constant", value=leaf.real)), {(ONE, ONE): leaf.real}
            )
        if leaf in self._features:
            return _Value(self._features[leaf], {(self._features[leaf], ONE): 1.0})
        index = self._weights[leaf]
        return _Value(self.tape.add(TapeEntry("weight", value=index)), {(ONE, index): 1.0})

    def _apply(self, kind: str, operands: list[_Value]) -> _Value:
        node = self.tape.add(TapeEntry(kind, tuple(operand.node for operand in operands)))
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
