"""Scaling features for an encoding, and targets for a regressor, by the training rows alone.

A ``Scaler`` takes a row through up to three stages:

1. ``Compression`` shortens the long tails of skewed columns, so that a few rows don't set the
   scale for all.
2. Each feature is shifted, scaled and clipped to its range.
3. ``Reach`` draws the row in to where the training rows are. Clipping leaves the corners of a box,
   where an angle that sums many features would go round the Bloch sphere.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import DataError
from qiskit_qnn.model.data import Data

# No standardised feature goes past this. An outlier would otherwise wrap round the Bloch sphere.
_FARTHEST = 4.0

# A normal column has a kurtosis of 3, and an exponential one of 9.
_HEAVY_KURTOSIS = 6.0
# In terms of deciles, a normal column has a skewness of 0, and an exponential one of 0.46.
_ONE_SIDED_SKEWNESS = 0.25

# The reach is widened by this factor, so that rounding puts no training row outside it.
_MARGIN = 1 + 1e-9
_RIDGE = 0.03
# Large tables are thinned until the ridge regression takes about this many multiplications.
_MOST_WORK = 10**9
# The directions of curvature: how many, in a space of how many dimensions, and for which tables.
_N_CURVED, _CURVED_DIMENSIONS, _MOST_CURVED_FEATURES = 32, 3, 32
# Along those, the reach holds this fraction of every class, and is never shorter than this limit.
_HELD_FRACTION, _LEAST_CURVED_LIMIT = 0.99, 2.5
_MOST_ROWS_OF_A_CLASS, _ROWS_AT_ONCE = 5000, 1024


@stored_as("training.tails.Compression", "columns centre width")
@dataclass(frozen=True)
class Compression:
    """Maps some columns by asinh((x - centre) / width): linear nearby, and logarithmic far off."""

    columns: Ints
    centre: Floats
    width: Floats

    @classmethod
    def of(cls, table: Floats) -> Self | None:
        """The compression of the table's heavy-tailed columns, or None if it has none."""
        shapes = {
            index: _centre_and_width(values)
            for index, column in enumerate(table.T)
            if _kurtosis(column) > _HEAVY_KURTOSIS and len(values := np.unique(column)) > 2
        }
        if not shapes:
            return None
        centre, width = np.array(list(shapes.values())).T.copy()
        return cls(np.array(list(shapes), dtype=np.intp), centre, width)

    def __call__(self, table: Floats) -> Floats:
        compressed = table.astype(float)
        with np.errstate(over="ignore"):
            relative = np.nan_to_num((compressed[..., self.columns] - self.centre) / self.width)
        compressed[..., self.columns] = np.arcsinh(relative)
        return compressed

    def inverse(self, compressed: Floats) -> Floats:
        table = compressed.copy()
        table[:, self.columns] = np.sinh(compressed[:, self.columns]) * self.width + self.centre
        return table

    def without_outliers(self, table: Floats) -> Floats:
        """Compress the table, and clip the values that still lie far from all the others."""
        compressed = self(table)
        for index in self.columns.tolist():
            values = np.unique(compressed[:, index])
            skipped = -(-len(values) // 100) if len(values) > 5 else 0
            low, high = values[skipped], values[-1 - skipped]
            compressed[:, index] = compressed[:, index].clip(2 * low - high, 2 * high - low)
        return compressed


@stored_as("training.reach.Reach", "radius directions backwards forwards")
@dataclass(frozen=True)
class Reach:
    """The region that the scaled training rows fill, into which later rows are drawn.

    It is a ball around the origin, cut off at both ends of some directions. A row outside moves
    straight towards the origin until it is inside.

    The first directions are those in which a linear model says that each target grows, and are cut
    at the farthest row. A classifier also has directions of curvature, in which one class spreads
    further than another, as a ring does round a disc. Its angles turn fastest along those, and a
    few distant rows don't stop it from wrapping round, so they are cut where the rows thin out.
    """

    radius: float
    #: (features, directions)
    directions: Floats
    #: The limit along each direction, backwards and forwards. Both are 0 or more.
    backwards: Floats
    forwards: Floats

    @classmethod
    def of(cls, X: Floats, targets: Floats, weights: Floats, labels: Ints | None) -> "Reach":
        """The reach of scaled rows, whose ``targets`` are scaled values or one-hot ``labels``."""
        directions = _linear_directions(X, targets, weights)
        limits = np.zeros(targets.shape[1])
        if labels is not None and X.shape[1] <= _MOST_CURVED_FEATURES:
            directions = np.hstack([directions, _curved_directions(X, labels, weights)])
            limits = np.append(limits, np.full(_N_CURVED, _LEAST_CURVED_LIMIT))
        return cls(0.0, directions, limits, limits).including(X, labels, targets.shape[1])

    def including(self, X: Floats, labels: Ints | None, n_targets: int) -> Self:
        """Widen the reach for more rows. ``n_targets`` counts the classes or the targets."""
        linear, curved = np.hsplit(self.directions, [n_targets])
        along = _MARGIN * (X @ linear)
        backwards, forwards = -along.min(axis=0), along.max(axis=0)
        if labels is not None and curved.size:
            backwards = np.append(backwards, _class_limits(X, labels, -curved))
            forwards = np.append(forwards, _class_limits(X, labels, curved))
        return type(self)(
            max(self.radius, _MARGIN * float(np.sqrt(np.vecdot(X, X).max()))),
            self.directions,
            np.maximum(self.backwards, backwards),
            np.maximum(self.forwards, forwards),
        )

    def draw_in(self, X: Floats) -> None:
        """Shrink, in place, the rows that lie outside. The others stay exactly as they are."""
        radius, backwards, forwards = (
            # A limit of 0 means that the training rows said nothing about that direction.
            np.where(limit, limit, np.inf)
            for limit in (self.radius, self.backwards, self.forwards)
        )
        # Most rows of a narrow table are too near the origin to pass any limit.
        steepest = np.linalg.norm(self.directions, axis=0) / np.minimum(backwards, forwards)
        radii = np.sqrt(np.vecdot(X, X))
        distant = np.flatnonzero(_MARGIN * radii * max(steepest.max(), 1 / radius) > 1)
        for start in range(0, len(distant), _ROWS_AT_ONCE):
            rows = distant[start : start + _ROWS_AT_ONCE]
            # Unlike a matrix product, this gives a row the same result in any batch.
            along = np.vecmat(X[rows], self.directions)
            overshoot = np.maximum(along / forwards, along / -backwards).max(axis=1, initial=1.0)
            X[rows] /= np.maximum(overshoot, radii[rows] / radius)[:, None]


@stored_as("training.scaling.Scaler", "origin unit start low high compression reach")
@dataclass(frozen=True)
class Scaler:
    """Turns rows of features into a circuit's inputs. A fitted estimator has one as ``scaler_``.

    Each feature x becomes ``clip((x - origin) / unit + start, low, high)``.

    Attributes
    ----------
    origin, unit : ndarray of shape (n_features,)
        Each feature's offset and scale. An infinite unit makes the model ignore its column.
    start : float
        The value that ``origin`` is mapped to.
    low, high : ndarray of shape (n_features,)
        The bounds of the scaled features.
    compression : Compression or None
        The map that heavy-tailed features go through first.
    reach : Reach or None
        The region of the training rows, into which a scaled row is drawn last.

    Examples
    --------
    >>> from qiskit_qnn import QNNClassifier
    >>> model = QNNClassifier(backend="exact", max_steps=1).fit([[10.0], [30.0]], [0, 1])
    >>> model.scaler_.transform([[10.0], [25.0], [500.0]]).ravel().round(6).tolist()
    [-1.0, 0.5, 1.0]
    """

    origin: Floats
    unit: Floats
    start: float
    low: Floats
    high: Floats
    compression: Compression | None = None
    reach: Reach | None = None

    def __call__(self, X: Floats) -> Floats:
        scaled = self._unclipped(self.compression(X) if self.compression else X)
        scaled.clip(self.low, self.high, out=scaled)
        if self.reach:
            self.reach.draw_in(np.atleast_2d(scaled))
        return scaled

    @classmethod
    def identity(cls, n_features: int) -> Self:
        """The scaler that leaves every feature as it is."""
        bound = np.full(n_features, np.inf)
        return cls(np.zeros(n_features), np.ones(n_features), 0.0, -bound, bound)

    def transform(self, X: ArrayLike) -> Floats:
        """Scale rows as the model does.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The features, in the columns and units that the model was fitted on.

        Returns
        -------
        ndarray of shape (n_rows, n_features)
            The values of the circuit's parameters ``x``.
        """
        rows = np.asarray(X, dtype=float)
        if rows.shape[1:] != self.origin.shape:
            raise DataError(f"X must have the shape (rows, {len(self.origin)}), not {rows.shape}.")
        return self(rows)

    def for_training(self) -> "Scaler":
        """This scaler without its reach, so that a model learns from every row as it is."""
        return replace(self, reach=None)

    def including(self, data: Data) -> "Scaler":
        """Widen the bounds to hold more training rows. A ``feature_range`` stays as it is."""
        if self.reach is None:
            return self
        columns = self.compression.without_outliers(data.X) if self.compression else data.X
        scaled = self._unclipped(columns).clip(-_FARTHEST, _FARTHEST)
        low, high = np.minimum(self.low, scaled.min(axis=0)), np.maximum(self.high, scaled.max(0))
        reach = self.reach.including(scaled, data.labels, data.shape.targets)
        return replace(self, low=low, high=high, reach=reach)

    def takes(self, n_features: int) -> bool:
        """Whether all the scaler's parts are for that many features."""
        shapes = [part.shape for part in (self.origin, self.unit, self.low, self.high)]
        shapes += [self.reach.directions.shape[:1]] if self.reach else []
        compressed = self.compression.columns.tolist() if self.compression else []
        return set(shapes) == {(n_features,)} and all(0 <= i < n_features for i in compressed)

    def _unclipped(self, columns: Floats) -> Floats:
        with np.errstate(over="ignore"):
            scaled = columns - self.origin
            scaled /= self.unit
        scaled += self.start
        return scaled


@stored_as("training.scaling.TargetScale", "mean deviation compression bounds")
@dataclass(frozen=True)
class TargetScale:
    """Standardises a regressor's targets. A fitted regressor has one as ``target_scaler_``.

    The model learns ``(y - mean) / deviation``, and ``inverse`` takes its scores back to y.

    Attributes
    ----------
    mean, deviation : ndarray, shaped like one row of y
        The mean and standard deviation of the training targets, after any compression.
    compression : Compression or None
        The map that heavy-tailed targets go through first.
    bounds : ndarray of shape (2, n_targets) or None
        The lowest and highest compressed targets. Undoing the compression magnifies an
        overshoot, so predictions are held between them.

    Examples
    --------
    >>> from qiskit_qnn import QNNRegressor
    >>> model = QNNRegressor(backend="exact", max_steps=1).fit([[0.0], [1.0]], [10.0, 30.0])
    >>> model.target_scaler_.inverse([[0.0], [1.0]]).round(6).tolist()
    [20.0, 30.0]
    """

    mean: Floats
    deviation: Floats
    compression: Compression | None = None
    bounds: Floats | None = None

    @classmethod
    def of(cls, y: Floats, weights: Floats, compression: Compression | None = None) -> Self:
        """Fit the scale to weighted targets."""
        columns, bounds = y.reshape(len(y), -1), None
        if compression:
            columns = compression.without_outliers(columns)
            bounds = np.array([columns.min(axis=0), columns.max(axis=0)])
        mean, deviation = _mean_and_deviation(columns, weights)
        deviation = np.where(deviation > 0, deviation, np.where(mean, np.abs(mean), 1.0))
        return cls(mean.reshape(y.shape[1:]), deviation.reshape(y.shape[1:]), compression, bounds)

    def __call__(self, y: Floats) -> Floats:
        if self.compression and self.bounds is not None:
            y = self.compression(y.reshape(len(y), -1)).clip(*self.bounds)
        return (y.reshape(len(y), *self.mean.shape) - self.mean) / self.deviation

    def inverse(self, scores: ArrayLike) -> Floats:
        """Turn the head's scores into predictions.

        Parameters
        ----------
        scores : array-like of shape (n_rows, n_targets)
            The head's results.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)
            The predictions, in the units and shape that y had in ``fit``.
        """
        rows = np.asarray(scores, float).reshape(-1, *self.mean.shape)
        y: Floats = rows * self.deviation + self.mean
        if self.compression and self.bounds is not None:
            columns = y.reshape(len(y), -1).clip(*self.bounds)
            return self.compression.inverse(columns).reshape(y.shape)
        return y

    def including(self, y: Floats) -> "TargetScale":
        """Widen the bounds to hold more training targets, apart from outliers."""
        if self.compression is None or self.bounds is None:
            return self
        known = np.vstack([self.bounds, self.compression.without_outliers(y.reshape(len(y), -1))])
        return replace(self, bounds=np.array([known.min(axis=0), known.max(axis=0)]))


def standardiser(
    data: Data,
    targets: Floats,
    constant_unit: float,
    compression: Compression | None = None,
) -> Scaler:
    """Fit a scaler that standardises each feature, and holds later rows within these rows' reach.

    A feature that would then pass ±4 is scaled down further, so that no training row is clipped.
    ``targets`` are scaled values or one-hot classes, (rows, targets).
    """
    columns = compression.without_outliers(data.X) if compression else data.X
    means, deviations = _mean_and_deviation(columns, data.weights)
    farthest = np.maximum(columns.max(axis=0) - means, means - columns.min(axis=0))
    unit = np.where(deviations > 0, np.maximum(deviations, farthest / _FARTHEST), constant_unit)
    scaled = (columns - means) / unit
    low, high = scaled.min(axis=0), scaled.max(axis=0)
    reach = Reach.of(scaled, targets, data.weights, data.labels)
    return Scaler(means, unit, 0.0, low, high, compression, reach)


def range_scaler(
    X: Floats,
    feature_range: tuple[float, float] | None,
    names: Sequence[str] | None,
    constant_unit: float,
    compression: Compression | None = None,
) -> Scaler:
    """Fit a scaler that maps these rows to the range, and clips later ones. None scales nothing."""
    if feature_range is None:
        return Scaler.identity(X.shape[1])
    low, high = feature_range
    X = compression.without_outliers(X) if compression else X
    least, most = X.min(axis=0), X.max(axis=0)
    turns = (high - low) / (2 * np.pi)
    if round(turns) and abs(turns - round(turns)) < 1e-3:
        two_valued = (least < most) & ((least == X) | (most == X)).all(axis=0)
        for column in np.flatnonzero(two_valued).tolist():
            raise DataError(
                f"Column {repr(names[column]) if names else column} has only two values, and "
                f"feature_range=({low:.4g}, {high:.4g}) is a full turn, so both would give the "
                "same state. Use feature_range=(0, 3.14159), or drop the column."
            )
    unit = np.where(most > least, (most - least) / (high - low), constant_unit)
    return Scaler(least, unit, low, np.full(len(unit), low), np.full(len(unit), high), compression)


def _mean_and_deviation(columns: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Each column's weighted mean and standard deviation, computed without overflow.

    A column that is constant but for rounding gets a deviation of 0.
    """
    means, deviations = np.zeros((2, columns.shape[1]))
    fractions = weights / weights.sum()
    for index, column in enumerate(columns.T):
        size = np.abs(column).max() or 1.0
        relative = column / size
        mean = relative @ fractions
        deviation = np.sqrt((relative - mean) ** 2 @ fractions) if np.ptp(relative) > 1e-15 else 0.0
        means[index], deviations[index] = mean * size, deviation * size
    return means, deviations


def _kurtosis(column: Floats) -> float:
    relative = column / (np.abs(column).max() or 1.0)
    squares = np.square(relative - relative.mean())
    return float(np.square(squares).mean() / squares.mean() ** 2) if squares.any() else 0.0


def _centre_and_width(values: Floats) -> tuple[float, float]:
    """Choose a column's centre and width from its sorted distinct values.

    A column with one long tail is centred on its other end, and any other on its median.
    """
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    skewness = ((high - median) - (median - low)) / (high - low)
    if skewness > _ONE_SIDED_SKEWNESS:
        return values[0], max(low, values[1]) - values[0]
    if skewness < -_ONE_SIDED_SKEWNESS:
        return values[-1], values[-1] - min(high, values[-2])
    return median, (high - low) / 2


def _linear_directions(X: Floats, targets: Floats, weights: Floats) -> Floats:
    """The slopes of a ridge regression of the targets on the rows, (features, targets)."""
    every = 1 + X.size * min(X.shape) // _MOST_WORK
    fractions = weights[::every] / weights[::every].sum()
    centred = targets[::every] - fractions @ targets[::every]
    root = np.sqrt(fractions)[:, None]
    return _ridge_regression(root * X[::every], root * centred)


def _ridge_regression(X: Floats, targets: Floats) -> Floats:
    """Solve for the slopes, over the features or over the rows, whichever are fewer."""
    n_rows, n_features = X.shape
    if n_features <= n_rows:
        slopes = np.linalg.solve(X.T @ X + _RIDGE * np.eye(n_features), X.T @ targets)
    else:
        slopes = X.T @ np.linalg.solve(X @ X.T + _RIDGE * np.eye(n_rows), targets)
    return slopes.astype(np.float64, copy=False)


def _curved_directions(X: Floats, labels: Ints, weights: Floats) -> Floats:
    """Unit vectors, spread over the few dimensions where the classes' second moments differ most.

    They are drawn with a fixed seed, so they depend on the data alone.
    """
    priors = np.bincount(labels, weights)[np.unique(labels), None, None] / weights.sum()
    moments = np.array(
        [(X[rows].T * weights[rows]) @ X[rows] / weights[rows].sum() for rows in _by_class(labels)]
    )
    contrasts = priors * (moments - (priors * moments).sum(axis=0))
    strengths, axes = np.linalg.eigh((contrasts @ contrasts).sum(axis=0))
    strongest = (axes * strengths)[:, ::-1][:, :_CURVED_DIMENSIONS]
    directions = strongest @ np.random.default_rng(0).normal(size=(strongest.shape[1], _N_CURVED))
    lengths = np.linalg.norm(directions, axis=0)
    units: Floats = directions / np.where(lengths > 0, lengths, 1.0)
    return units


def _class_limits(X: Floats, labels: Ints, directions: Floats) -> Floats:
    """How far along each direction one must go to hold nearly all the rows of every class."""
    by_class = [
        np.quantile(X[rows] @ directions, _HELD_FRACTION, axis=0, method="higher")
        for rows in _by_class(labels)
    ]
    limits: Floats = _MARGIN * np.max(by_class, axis=0)
    return limits


def _by_class(labels: Ints) -> list[Ints]:
    """The rows of each class that occurs, thinned evenly if there are many."""
    members = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return [rows[:: 1 + len(rows) // _MOST_ROWS_OF_A_CLASS] for rows in members]
