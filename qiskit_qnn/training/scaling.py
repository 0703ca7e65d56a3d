"""Scaling features for an encoding, and targets for a regressor, by the training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qiskit_qnn.arrays import Floats
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import DataError
from qiskit_qnn.training.data import Data
from qiskit_qnn.training.reach import Reach
from qiskit_qnn.training.tails import Compression

# No standardised feature goes past this. An outlier would otherwise wrap round the Bloch sphere.
_FARTHEST = 4.0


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
        mean, deviation = mean_and_deviation(columns, weights)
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


def mean_and_deviation(columns: Floats, weights: Floats) -> tuple[Floats, Floats]:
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
    means, deviations = mean_and_deviation(columns, data.weights)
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
