"""Compressing the long tails of skewed columns, so that a few rows don't set the scale for all."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.digests import stored_as

# A normal column has a kurtosis of 3, and an exponential one of 9.
_HEAVY_KURTOSIS = 6.0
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
