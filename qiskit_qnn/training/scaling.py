"""Bringing features to the range that an encoding expects, by the training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError

# In standard deviations. An outlier would otherwise wrap round the Bloch sphere.
_CLIP = 4.0


@dataclass(frozen=True)
class Scaler:
    """clip((x - origin) / unit + start, low, high). An infinite unit ignores its column."""

    origin: Floats
    unit: Floats
    start: float
    low: float
    high: float

    def __call__(self, X: Floats) -> Floats:
        scaled = X - self.origin
        scaled /= self.unit
        scaled += self.start
        return scaled.clip(self.low, self.high, out=scaled)


@dataclass(frozen=True)
class TargetScale:
    """A regressor learns (y - mean) / deviation. Both have the shape of one row of y."""

    mean: Floats
    deviation: Floats

    @classmethod
    def of(cls, y: Floats, weights: Floats) -> Self:
        mean, deviation = mean_and_deviation(y.reshape(len(y), -1), weights)
        deviation = np.where(deviation > 0, deviation, np.where(mean, np.abs(mean), 1.0))
        return cls(mean.reshape(y.shape[1:]), deviation.reshape(y.shape[1:]))

    def __call__(self, y: Floats) -> Floats:
        return (y.reshape(len(y), *self.mean.shape) - self.mean) / self.deviation

    def inverse(self, scores: Floats) -> Floats:
        """From (rows, targets) scores back to the targets' own units and shape."""
        return scores.reshape(-1, *self.mean.shape) * self.deviation + self.mean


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


def standardiser(X: Floats, weights: Floats, constant_unit: float) -> Scaler:
    means, deviations = mean_and_deviation(X, weights)
    return Scaler(means, np.where(deviations > 0, deviations, constant_unit), 0.0, -_CLIP, _CLIP)


def range_scaler(
    X: Floats, feature_range: tuple[float, float], names: Sequence[str] | None, constant_unit: float
) -> Scaler:
    low, high = feature_range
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
    return Scaler(least, unit, low, low, high)
