"""Bringing features to the range that an encoding expects, by the training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError
from qiskit_qnn.training.reach import Reach
from qiskit_qnn.training.tails import Compression

# No standardised feature goes past this. An outlier would otherwise wrap round the Bloch sphere.
_FARTHEST = 4.0


@dataclass(frozen=True)
class Scaler:
    """clip((x - origin) / unit + start, low, high). An infinite unit ignores its column.

    ``compression`` comes before that, and ``reach`` after it.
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
            scaled *= self.reach.factors(scaled)
        return scaled

    @classmethod
    def identity(cls, n_features: int) -> Self:
        """The scaler that leaves every feature as it is."""
        bound = np.full(n_features, np.inf)
        return cls(np.zeros(n_features), np.ones(n_features), 0.0, -bound, bound)

    def transform(self, X: ArrayLike) -> Floats:
        """Rows of features, (rows, features), as the circuit's parameters ``x`` take them."""
        rows = np.asarray(X, dtype=float)
        if rows.shape[1:] != self.origin.shape:
            raise DataError(f"X must have the shape (rows, {len(self.origin)}), not {rows.shape}.")
        return self(rows)

    def including(self, X: Floats) -> "Scaler":
        """The same scale, with its bounds widened for more training rows. A range stays fixed."""
        if self.reach is None:
            return self
        columns = self.compression.without_strays(X) if self.compression else X
        scaled = self._unclipped(columns).clip(-_FARTHEST, _FARTHEST)
        low, high = np.minimum(self.low, scaled.min(axis=0)), np.maximum(self.high, scaled.max(0))
        return replace(self, low=low, high=high, reach=self.reach.including(scaled))

    def takes(self, n_features: int) -> bool:
        """Whether all its parts are for that many features."""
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


@dataclass(frozen=True)
class TargetScale:
    """A regressor learns (y - mean) / deviation. Both have the shape of one row of y.

    With a ``compression``, they are those of the compressed targets.
    """

    mean: Floats
    deviation: Floats
    compression: Compression | None = None
    #: The lowest and highest compressed targets, (2, targets). Undoing the compression magnifies
    #: an overshoot, so predictions are held between them.
    bounds: Floats | None = None

    @classmethod
    def of(cls, y: Floats, weights: Floats, compression: Compression | None = None) -> Self:
        columns, bounds = y.reshape(len(y), -1), None
        if compression:
            columns = compression.without_strays(columns)
            bounds = np.array([columns.min(axis=0), columns.max(axis=0)])
        mean, deviation = mean_and_deviation(columns, weights)
        deviation = np.where(deviation > 0, deviation, np.where(mean, np.abs(mean), 1.0))
        return cls(mean.reshape(y.shape[1:]), deviation.reshape(y.shape[1:]), compression, bounds)

    def __call__(self, y: Floats) -> Floats:
        if self.compression and self.bounds is not None:
            y = self.compression(y.reshape(len(y), -1)).clip(*self.bounds)
        return (y.reshape(len(y), *self.mean.shape) - self.mean) / self.deviation

    def inverse(self, scores: Floats) -> Floats:
        """From (rows, targets) scores back to the targets' own units and shape."""
        y = scores.reshape(-1, *self.mean.shape) * self.deviation + self.mean
        if self.compression and self.bounds is not None:
            return self.compression.inverse(y.reshape(len(y), -1).clip(*self.bounds)).reshape(
                y.shape
            )
        return y

    def including(self, y: Floats) -> "TargetScale":
        """The same scale, with its bounds widened for more training rows, but not for strays."""
        if self.compression is None or self.bounds is None:
            return self
        known = np.vstack([self.bounds, self.compression.without_strays(y.reshape(len(y), -1))])
        return replace(self, bounds=np.array([known.min(axis=0), known.max(axis=0)]))


def mean_and_deviation(columns: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Weighted, at any magnitude. A column that is constant but for rounding gets 0."""
    means, deviations = np.zeros((2, columns.shape[1]))
    shares = weights / weights.sum()
    for index, column in enumerate(columns.T):
        size = np.abs(column).max() or 1.0
        relative = column / size
        mean = relative @ shares
        deviation = np.sqrt((relative - mean) ** 2 @ shares) if np.ptp(relative) > 1e-15 else 0.0
        means[index], deviations[index] = mean * size, deviation * size
    return means, deviations


def standardiser(
    X: Floats,
    targets: Floats,
    weights: Floats,
    constant_unit: float,
    compression: Compression | None = None,
) -> Scaler:
    """Scale each feature to a mean of 0 and a deviation of 1, and hold later rows within these.

    A feature that would then pass ±4 is scaled down further, so that no training row is clipped.
    ``targets`` are scaled values or one-hot classes, (rows, targets).
    """
    columns = compression.without_strays(X) if compression else X
    means, deviations = mean_and_deviation(columns, weights)
    farthest = np.maximum(columns.max(axis=0) - means, means - columns.min(axis=0))
    unit = np.where(deviations > 0, np.maximum(deviations, farthest / _FARTHEST), constant_unit)
    scaled = (columns - means) / unit
    low, high = scaled.min(axis=0), scaled.max(axis=0)
    return Scaler(means, unit, 0.0, low, high, compression, Reach.of(scaled, targets, weights))


def range_scaler(
    X: Floats,
    feature_range: tuple[float, float] | None,
    names: Sequence[str] | None,
    constant_unit: float,
    compression: Compression | None = None,
) -> Scaler:
    """Scale the training rows to the range, and clip later rows to it. None scales nothing."""
    if feature_range is None:
        return Scaler.identity(X.shape[1])
    low, high = feature_range
    X = compression.without_strays(X) if compression else X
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
