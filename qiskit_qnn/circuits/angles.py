"""The vectorised map from features and weights to angles, and its chain rule."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression

from qiskit_qnn.arrays import Bools, Floats, Ints, product
from qiskit_qnn.circuits.expressions import ONE, ExpressionReader, Terms
from qiskit_qnn.errors import CircuitError, DataError

# The most numbers that ``as_products`` computes for all rows at once.
_MOST_NUMBERS = 1 << 23


class Trace(NamedTuple):
    """The gate angles of some rows, with the intermediate values that their derivatives need."""

    angles: Floats
    columns: Floats
    matrix: Floats
    tape_values: dict[int, Floats]
    #: Where each row has weights of its own: its (rows, products) factors, which ``matrix`` lacks.
    row_factors: Floats | None = None
    #: What a map that prepares a state needs to differentiate that too.
    loaded: Any = None


class AngleMap:
    """Computes gate angles from features and weights, and carries derivatives back to those.

    angles = columns @ matrix(weights), with columns = [1, features, anything nonlinear].
    Features are (rows, d) and weights (n,), or (rows, n) if each row has its own. Several models
    at once take a leading axis on both.
    """

    def __init__(
        self,
        expressions: Sequence[ParameterExpression],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        shorthands: Mapping[Parameter, Terms] | None = None,
    ) -> None:
        reader = ExpressionReader(inputs, weights, shorthands or {})
        terms = [
            (slot, node, weight, coefficient)
            for slot, expression in enumerate(expressions)
            for (node, weight), coefficient in reader.read(expression).items()
        ]
        self.n_features, self.n_weights, self.n_slots = len(inputs), len(weights), len(expressions)
        self._tape = tape = reader.tape
        #: How an error names each slot's gate.
        self.gate_names: Sequence[str] = ["A gate"] * len(expressions)
        self._expressions, self._slot_of_node = expressions, {t[1]: t[0] for t in reversed(terms)}
        self._nonlinear = sorted({node for _, node, _, _ in terms if node >= self.n_features})
        self._tape_order = tape.behind(self._nonlinear)
        nodes = [ONE, *range(self.n_features), *self._nonlinear]
        column_of = {node: column for column, node in enumerate(nodes)}

        #: The factors are the columns after the first: the features, and anything nonlinear.
        self.n_factors = len(nodes) - 1
        listed = [(slot, column_of[node] - 1, weight) for slot, node, weight, _ in terms]
        places = np.array(listed, np.int64).reshape(-1, 3)
        coefficients = np.array([term[3] for term in terms], dtype=float)
        #: Each term's (slot, factor, weight), with -1 for what it lacks, and its coefficient.
        self.terms = places, coefficients
        #: The same, if nothing is nonlinear.
        self.affine_terms: tuple[Ints, Floats] | None = None if self._nonlinear else self.terms

        slots, columns, plain = places[:, 0], places[:, 1] + 1, places[:, 2] == ONE
        self._constants = np.zeros((len(nodes), self.n_slots))
        self._constants[columns[plain], slots[plain]] = coefficients[plain]
        self._slot, self._column, self._weight = slots[~plain], columns[~plain], places[~plain, 2]
        self._cell = self._column * self.n_slots + self._slot
        self._coefficient = coefficients[~plain]

        def slots_fed_by(source: str) -> set[int]:
            return {s for s, node, _, _ in terms if node != ONE and source in tape.sources[node]}

        self.feature_slots = slots_fed_by("feature")
        self._weights_on_tape = bool(slots_fed_by("weight"))
        self.weight_slots = slots_fed_by("weight") | set(self._slot.tolist())

    def slots_moved_by(self, marked: Bools) -> set[int]:
        """The slots whose angles depend on any of the marked weights."""
        moved: dict[int, bool] = {}
        for node in self._tape_order:
            kind, operands, value = self._tape.nodes[node]
            moved[node] = marked[int(value)] if kind == "weight" else any(map(moved.get, operands))
        columns = np.array([False] * (1 + self.n_features) + [moved[n] for n in self._nonlinear])
        weighted = self._slot[marked[self._weight] | columns[self._column]]
        return {*weighted.tolist(), *self._constants[columns].nonzero()[1].tolist()}

    def of_slots(self, slots: Ints) -> "AngleMap":
        """A quicker map that computes and differentiates only these slots, which must be sorted."""
        part, kept = copy(self), np.isin(self._slot, slots)
        part.n_slots, part._constants = len(slots), self._constants[:, slots]
        part._slot = np.searchsorted(slots, self._slot[kept])
        part._column, part._weight = self._column[kept], self._weight[kept]
        part._cell = part._column * part.n_slots + part._slot
        part._coefficient = self._coefficient[kept]
        return part

    def __call__(self, features: Floats, weights: Floats) -> Trace:
        return self.of_gates(features, weights)

    def of_gates(self, features: Floats, weights: Floats) -> Trace:
        """Compute the gates' angles alone, without any state that a subclass writes after them."""
        if np.iscomplexobj(features) and features.imag.any():
            raise DataError(
                "The rows are complex, but a gate's angle must be real. Only amplitudes, as in "
                "encoding='amplitude' or raw_feature_vector, take complex features."
            )
        columns = np.empty((*features.shape[:-1], len(self._constants)))
        columns[..., 0] = 1.0
        columns[..., 1 : 1 + self.n_features] = features.real
        values: dict[int, Floats] = {}
        is_by_row = weights.ndim == features.ndim
        if self._nonlinear:
            own = weights if is_by_row else weights[..., None, :]
            # From copies: the trace must outlive changes to the caller's arrays.
            values = self.fill_nonlinear(columns[..., 1:], own.copy())
        factors = weights.take(self._weight, axis=-1) * self._coefficient
        if is_by_row:  # A matrix for each row would take far too much memory.
            matrix = self._constants
            angles = _scatter(columns[..., self._column] * factors, self._slot, matrix.shape[1])
            angles += product(columns, matrix)
        else:
            cells = _scatter(factors, self._cell, self._constants.size)
            matrix = cells.reshape(weights.shape[:-1] + self._constants.shape) + self._constants
            angles = product(columns, matrix)
        if not np.isfinite(angles).all():
            raise CircuitError(self._why_not_finite(columns, weights, values))
        return Trace(angles, columns, matrix, values, factors if is_by_row else None)

    def _why_not_finite(self, columns: Floats, weights: Floats, values: dict[int, Floats]) -> str:
        features = columns[..., 1 : 1 + self.n_features]
        undefined = [node for node in self._nonlinear if not np.isfinite(values[node]).all()]
        if not (undefined and np.isfinite(features).all() and np.isfinite(weights).all()):
            return "A gate's angle is not finite: the features or weights hold NaN or infinity."
        slot, sources = self._slot_of_node[undefined[0]], self._tape.sources[undefined[0]]
        cause = (
            f"{self.gate_names[slot]} has the angle {self._expressions[slot]}, which is not finite"
        )
        if "weight" in sources:
            return (
                f"{cause} at these weights. Training can move a weight anywhere, so write the "
                "angle with functions that are defined everywhere, such as arctan."
            )
        return (
            f"{cause} for some features between {features.min():.3g} and {features.max():.3g}. "
            "Scale them into its domain. An estimator does that with feature_range, which is "
            "(0, π) by default: arccos and arcsin need feature_range=(-1, 1)."
        )

    def weight_gradient(self, trace: Trace, d_angles: Floats) -> Floats:
        """The derivatives by the weights, summed over the rows that share them."""
        if trace.row_factors is not None:
            return self.weight_gradient_by_row(trace, d_angles)
        if self._weights_on_tape:
            summed: Floats = self.weight_gradient_by_row(trace, d_angles).sum(axis=-2)
            return summed
        d_matrix = product(trace.columns.mT, d_angles)
        d_cells = d_matrix.reshape((*d_matrix.shape[:-2], -1)).take(self._cell, axis=-1)
        return _scatter(d_cells * self._coefficient, self._weight, self.n_weights)

    def weight_gradient_by_row(self, trace: Trace, d_angles: Floats) -> Floats:
        """Return each row's derivatives by the weights, from those by its angles."""
        products = trace.columns[..., self._column] * d_angles[..., self._slot] * self._coefficient
        gradient = _scatter(products, self._weight, self.n_weights)
        if self._weights_on_tape:
            d_factors = self._d_columns(trace, d_angles)[..., 1:]
            self.add_nonlinear_gradient(gradient, "weight", trace.tape_values, d_factors)
        return gradient

    def feature_gradient_by_row(self, trace: Trace, d_angles: Floats) -> Floats:
        """Return each row's derivatives by its features, from those by its angles."""
        d_columns = self._d_columns(trace, d_angles)
        gradient = d_columns[..., 1 : 1 + self.n_features].copy()
        self.add_nonlinear_gradient(gradient, "feature", trace.tape_values, d_columns[..., 1:])
        return gradient

    def _d_columns(self, trace: Trace, d_angles: Floats) -> Floats:
        d_columns = product(d_angles, trace.matrix.mT)
        if trace.row_factors is not None:
            products = d_angles[..., self._slot] * trace.row_factors
            d_columns += _scatter(products, self._column, len(self._constants))
        return d_columns

    def fill_nonlinear(self, factors: Floats, weights: Floats) -> dict[int, Floats]:
        """Compute the factors that follow the features, and return the tape's values.

        This and the next method use only ufuncs and slices, so they take CuPy's arrays too.
        """
        values = self._tape.forward(self._tape_order, factors, weights)
        for column, node in enumerate(self._nonlinear, self.n_features):
            factors[..., column] = values[node]
        return values

    def add_nonlinear_gradient(
        self, gradient: Floats, source: str, tape_values: dict[int, Floats], d_factors: Floats
    ) -> None:
        """Add what those factors give each row's derivatives by every "feature" or "weight"."""
        seeds = {node: d_factors[..., i] for i, node in enumerate(self._nonlinear, self.n_features)}
        self._tape.backward_into(gradient, source, tape_values, seeds)


def _scatter(values: Floats, index: Ints, size: int) -> Floats:
    """Add up values by index: result[..., i] is the sum of values[..., k] where index[k] == i."""
    if not values.size:
        return np.zeros((*values.shape[:-1], size))
    if values.ndim > 1:
        count = values.size // len(index)
        flat = np.arange(0, count * size, size)[:, None] + index
        return _scatter(values.ravel(), flat.ravel(), count * size).reshape(*values.shape[:-1], -1)
    return np.bincount(index, values, size)  # type: ignore[return-value]


class Products(NamedTuple):
    """Product k adds ``coefficients[k]`` × a column × a weight to a slot's angle."""

    #: (rows, columns): the features, and then any nonlinear functions of them.
    columns: Floats
    #: Each product's slot, column and weight, in the order of the slots. An absent factor is -1.
    places: Ints
    coefficients: Floats


def as_products(angle_map: AngleMap, features: Floats) -> Products | None:
    """Write the angles of these rows as sums of products.

    The result is None if an angle is nonlinear in a weight, or the columns would take much memory.
    """
    places, coefficients = angle_map.terms
    if angle_map.affine_terms is not None:
        return Products(features, places, coefficients)
    (n_columns, n_gates), n_slots = angle_map._constants.shape, angle_map.n_slots
    if angle_map._weights_on_tape or len(features) * (n_columns + n_slots) > _MOST_NUMBERS:
        return None
    # Each number of a loaded state is a column of its own, which is copied to its slot.
    state = np.arange(n_slots - n_gates)
    copied = np.column_stack([n_gates + state, n_columns - 1 + state, np.full_like(state, ONE)])
    trace = angle_map(features, np.zeros(angle_map.n_weights))
    columns = np.hstack([trace.columns[:, 1:], trace.angles[:, n_gates:]])
    return Products(
        columns, np.vstack([places, copied]), np.append(coefficients, np.ones(len(state)))
    )
