"""Scaling features for an encoding, and targets for a regressor, by the training rows alone.

A ``Scaler`` takes a row through up to four stages:

1. ``Compression`` shortens the long tails of skewed columns, so that a few rows don't set the
   scale for all.
2. Each feature is shifted, scaled and clipped to its range.
3. ``Whitening`` shrinks what correlated features share, where that drowns what tells rows apart.
4. ``Reach`` draws the row in to where the training rows are. Clipping leaves the corners of a box,
   where an angle that sums many features would go round the Bloch sphere.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.circuits.amplitudes import as_rows
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import DataError
from qiskit_qnn.model.data import Data
from qiskit_qnn.model.reach import Reach, likely_range

# No standardised feature goes past this. An outlier would otherwise wrap round the Bloch sphere.
_FARTHEST = 4.0
# Before whitening, features are clipped only at this multiple of their range.
_ROOM_TO_WHITEN = 3.0
# A target is wild if it lies this many times the others' range outside it. A feature can be
# clipped sooner, since it has no mean to keep.
_WILD_TARGET, _WILD_FEATURE = 100.0, 3.0
# A target's scale is kept until the root mean square of the standardised targets passes this.
_WIDEST_TARGETS = 1.5
# A large table is scaled this many numbers at a time, and a huge, wide one is kept as float32.
_NUMBERS_AT_ONCE, _MOST_DOUBLES, _WIDE_TABLE = 1 << 21, 1 << 24, 256

# A normal column has a kurtosis of 3, and an exponential one of 9.
_HEAVY_KURTOSIS, _LEAST_SPACINGS = 6.0, 20
# In terms of deciles, a normal column has a skewness of 0, and an exponential one of 0.46.
_ONE_SIDED_SKEWNESS = 0.25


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
            if _kurtosis(column) > _HEAVY_KURTOSIS and _has_tail(values := np.unique(column))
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


@stored_as("Whitening", "directions factors gain")
@dataclass(frozen=True)
class Whitening:
    """Shrinks a row along some orthonormal directions, each by its factor, then magnifies it."""

    #: (features, directions)
    directions: Floats
    factors: Floats
    gain: float

    def __call__(self, X: Floats) -> Floats:
        # A product for each row, so that a row has the same result in any batch.
        along = (X[..., None, :] @ self.directions) * (1 - self.factors)
        removed = (along @ self.directions.T)[..., 0, :]
        whitened: Floats = self.gain * (X - removed)
        return whitened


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
    whitening : Whitening or None
        The linear map that correlated features go through after they are clipped.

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
    whitening: Whitening | None = None

    def __call__(self, X: Floats) -> Floats:
        if np.iscomplexobj(X):  # Amplitudes are never scaled.
            return X
        scaled = self._unclipped(self.compression(X) if self.compression else X)
        scaled.clip(self.low, self.high, out=scaled)
        if self.whitening:
            scaled = self.whitening(scaled)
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
        rows = np.asarray(as_rows(X))
        if not np.iscomplexobj(rows):
            rows = rows.astype(float)
        elif self.origin.any() or (self.unit != 1).any() or np.isfinite(self.high).any():
            raise DataError("Complex data can't be scaled. Only amplitude encoding takes it.")
        if rows.shape[1:] != self.origin.shape:
            raise DataError(f"X must have the shape (rows, {len(self.origin)}), not {rows.shape}.")
        return self(rows)

    def whitened(self, whitening: Whitening | None) -> "Scaler":
        """This scaler with that whitening, and with wide bounds if there is one.

        Clipping some features of a row would leave a part of what they share, to be magnified.
        """
        room = _ROOM_TO_WHITEN if whitening else 1.0
        return replace(self, low=room * self.low, high=room * self.high, whitening=whitening)

    def for_training(self) -> "Scaler":
        """This scaler without its reach, so that a model learns from every row as it is."""
        return replace(self, reach=None)

    def whole_table(self, X: Floats) -> Floats:
        """Scale a table of any size, in little more memory than the result takes."""
        if X.size <= _NUMBERS_AT_ONCE or np.iscomplexobj(X):
            return self(X)
        is_huge = X.size > _MOST_DOUBLES and X.shape[1] > _WIDE_TABLE
        scaled = np.empty(X.shape, np.float32 if is_huge else float)
        for rows in _chunks(X):
            scaled[rows] = self(X[rows])
        return scaled

    def including(self, data: Data) -> "Scaler":
        """This scaler for more training rows, of which it clips none but a wild one.

        A standardised feature's bounds widen as far as ±4. Where that isn't enough, or under a
        ``feature_range``, its unit grows until the rows fit. The weights keep their meaning at the
        ends of the range, so no angle goes round the Bloch sphere.
        """
        if np.isinf(self.low).all():
            return self
        tame = [_tame_range(column, _WILD_FEATURE) for column in _columns(data.X, self.compression)]
        least, most = np.array(tame).T
        # A column that was ignored has only its one value to keep.
        is_new = np.isinf(self.unit) & ~np.isclose([least, most], self.origin, 1e-12, 0).all(axis=0)
        farthest = np.maximum(most - self.origin, self.origin - least)
        known = replace(self, unit=np.where(is_new, farthest / (_FARTHEST / 2), self.unit))
        low, high = known._unclipped(np.array([least, most]))
        low, high = np.minimum(self.low, low), np.maximum(self.high, high)
        spare = _FARTHEST if self.reach else 0.0
        new_low = low.clip(min=np.minimum(self.low, -spare) if spare else self.low)
        new_high = high.clip(max=np.maximum(self.high, spare) if spare else self.high)
        origin, unit = known.origin.copy(), known.unit.copy()
        for j in np.flatnonzero((low < new_low - 1e-9) | (high > new_high + 1e-9)):
            stretched = unit[j] * (high[j] - low[j]) / (new_high[j] - new_low[j])
            origin[j] += (low[j] - self.start) * unit[j] - (new_low[j] - self.start) * stretched
            unit[j] = stretched
        return replace(self, origin=origin, unit=unit, low=new_low, high=new_high).reaching(data)

    def reaching(self, data: Data) -> "Scaler":
        """This scaler with its reach, if it has one, widened to hold these rows."""
        if (reach := self.reach) is None:
            return self
        for rows in _chunks(data.X):
            labels = None if data.labels is None else data.labels[rows]
            reach = reach.including(self.for_training()(data.X[rows]), labels, data.shape.targets)
        return replace(self, reach=reach)

    def with_room(self, X: Floats, n_targets: int) -> "Scaler":
        """This scaler with room past its training rows, for a model that is linear out there."""
        assert self.reach is not None
        bare = replace(self, reach=None, whitening=None)(X)
        reach = self.reach.with_room(self.whitening(bare) if self.whitening else bare, n_targets)
        low, high = likely_range(bare)
        low, high = np.minimum(self.low, low), np.maximum(self.high, high)
        return replace(self, low=low, high=high, reach=reach)

    def takes(self, n_features: int) -> bool:
        """Whether all the scaler's parts are for that many features."""
        shapes = [part.shape for part in (self.origin, self.unit, self.low, self.high)]
        shapes += [self.reach.directions.shape[:1]] if self.reach else []
        if whitening := self.whitening:
            shapes.append(whitening.directions.shape[:1])
            if whitening.directions.shape[1:] != whitening.factors.shape:
                return False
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
        The mean and standard deviation of the training targets.
    compression : Compression or None
        The map that heavy-tailed targets go through first. Only a model from release 0.2 has one.
    bounds : ndarray of shape (2, n_targets) or None
        The range that training holds the targets in, if one of them was wild. With a compression,
        it is that of the compressed targets, and predictions are held in it too.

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
    def of(cls, y: Floats, weights: Floats) -> Self:
        """Fit the scale to weighted targets."""
        columns = y.reshape(len(y), -1)
        bounds = np.array([_tame_range(column, _WILD_TARGET) for column in columns.T]).T
        tame = columns.clip(*bounds)
        mean, deviation = np.array([_mean_and_deviation(each, weights) for each in tame.T]).T
        deviation = np.where(deviation > 0, deviation, np.where(mean, np.abs(mean), 1.0))
        shaped = mean.reshape(y.shape[1:]), deviation.reshape(y.shape[1:])
        return cls(*shaped, bounds=None if np.array_equal(tame, columns) else bounds)

    def __call__(self, y: Floats) -> Floats:
        columns = y.reshape(len(y), -1)
        columns = self.compression(columns) if self.compression else columns
        columns = columns if self.bounds is None else columns.clip(*self.bounds)
        return (columns.reshape(len(y), *self.mean.shape) - self.mean) / self.deviation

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

    def including(self, y: Floats, weights: Floats, rows_before: int) -> "TargetScale":
        """This scale for more training rows. It grows if they and those before have outgrown it."""
        columns = y.reshape(len(y), -1)
        columns = self.compression(columns) if self.compression else columns
        least, most = np.array([_tame_range(column, _WILD_TARGET) for column in columns.T]).T
        scaled = (columns.clip(least, most) - self.mean.ravel()) / self.deviation.ravel()
        squares = len(y) * np.average(np.square(scaled), axis=0, weights=weights)
        spread = np.sqrt((rows_before + squares) / (rows_before + len(y)))
        growth = np.maximum(1, spread / _WIDEST_TARGETS).reshape(self.deviation.shape)
        bounds = None
        if self.bounds is not None:
            bounds = np.array([np.minimum(self.bounds[0], least), np.maximum(self.bounds[1], most)])
        elif (columns < least).any() or (columns > most).any():
            bounds = np.array([least, most])
        return replace(self, deviation=np.asarray(self.deviation * growth), bounds=bounds)


def standardiser(data: Data, compression: Compression | None = None) -> Scaler:
    """Fit a scaler that standardises each feature, and clips later rows to the range of these.

    A feature that would then pass ±4 is scaled down further, so that no training row is clipped.
    Nothing can be learnt about a constant column, so it is ignored.
    """

    def fitted(column: Floats) -> tuple[float, float, float, float]:
        mean, deviation = _mean_and_deviation(column, data.weights)
        farthest = max(column.max() - mean, mean - column.min())
        unit = max(deviation, farthest / _FARTHEST) if deviation else np.inf
        return mean, unit, (column.min() - mean) / unit, (column.max() - mean) / unit

    origin, unit, low, high = np.array(list(map(fitted, _columns(data.X, compression)))).T.copy()
    return Scaler(origin, unit, 0.0, low, high, compression)


def range_scaler(
    X: Floats,
    feature_range: tuple[float, float],
    names: Sequence[str] | None,
    compression: Compression | None = None,
) -> Scaler:
    """Fit a scaler that maps these rows to the range, and clips later ones."""
    low, high = feature_range
    X = np.column_stack(list(_columns(X, compression))) if compression else X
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
    unit = np.where(most > least, (most - least) / (high - low), np.inf)
    return Scaler(least, unit, low, np.full(len(unit), low), np.full(len(unit), high), compression)


def _chunks(X: Floats) -> Iterator[slice]:
    size = max(1, _NUMBERS_AT_ONCE // X.shape[1])
    return (slice(start, start + size) for start in range(0, len(X), size))


def _columns(X: Floats, compression: Compression | None) -> Iterator[Floats]:
    """Yield each column. A compressed one has any value that is still far out moved closer."""
    places = {} if compression is None else {j: i for i, j in enumerate(compression.columns)}
    for index, column in enumerate(X.T):
        if compression and (i := places.get(index)) is not None:
            own = Compression(np.zeros(1, np.intp), compression.centre[[i]], compression.width[[i]])
            values = np.unique(column := own(column[:, None])[:, 0])
            skipped = -(-len(values) // 100) if len(values) > 5 else 0
            low, high = values[skipped], values[-1 - skipped]
            column = column.clip(2 * low - high, 2 * high - low)
        yield np.ascontiguousarray(column)


def _tame_range(values: Floats, wild: float) -> tuple[float, float]:
    """The range of the values, but for up to three at each end that are plainly mistakes.

    Those lie further outside the others than ``wild`` times the others' range.
    """
    ordered = np.sort(values)
    core = ordered[3:-3]
    if np.count_nonzero(np.diff(core)) >= 10:
        reach = wild * (core[-1] - core[0])
        ordered = ordered[(ordered >= core[0] - reach) & (ordered <= core[-1] + reach)]
    return ordered[0], ordered[-1]


def _mean_and_deviation(column: Floats, weights: Floats) -> tuple[float, float]:
    """The weighted mean and standard deviation, computed without overflow.

    A column that is constant but for rounding gets a deviation of 0.
    """
    fractions, size = weights / weights.sum(), np.abs(column).max() or 1.0
    relative = column / size
    mean = relative @ fractions
    deviation = np.sqrt((relative - mean) ** 2 @ fractions) if np.ptp(relative) > 1e-12 else 0.0
    return mean * size, deviation * size


def _kurtosis(column: Floats) -> float:
    relative = column / (np.abs(column).max() or 1.0)
    squares = np.square(relative - relative.mean())
    return float(np.square(squares).mean() / squares.mean() ** 2) if squares.any() else 0.0


def _has_tail(values: Floats) -> bool:
    """Whether sorted distinct values reach far beside their spacing, as small counts don't."""
    spacings = np.sort(np.diff(values))
    return len(values) > 2 and spacings.sum() > _LEAST_SPACINGS * spacings[(len(values) - 2) // 2]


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
