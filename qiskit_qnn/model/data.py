"""The rows that a fit is given, and a tally of the distinct rows that a model has seen."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Bools, Floats, Ints, as_reals
from qiskit_qnn.digests import digest, stored_as

# With this many hashes kept, a count of distinct rows is good to about 4%.
_KEPT_HASHES = 512
_HASH_BITS = 48
_MOSTLY_DISTINCT = 0.9
# A row whose weight is below this share of the mean has no say in the model's size or scaling.
_NEGLIGIBLE_WEIGHT = 0.01
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

#: Plain labels have one column. The others are one-hot.
LabelForm = Literal["plain", "dense", "sparse matrix", "sparse array"]


@dataclass(frozen=True)
class TableShape:
    """The size of a table."""

    rows: int
    features: int
    #: The number of classes, or of targets in regression.
    targets: int
    is_regression: bool


@dataclass(frozen=True)
class Data:
    """The rows of a fit, already checked. All have a positive weight.

    ``y`` indexes ``classes``, or without classes holds the targets in the shape they came in.
    """

    X: Floats
    y: NDArray[Any]
    weights: Floats
    classes: NDArray[Any] | None
    feature_names: list[str] | None
    label_form: LabelForm = "plain"

    @property
    def shape(self) -> TableShape:
        targets = self.y[0].size if self.classes is None else len(self.classes)
        return TableShape(len(self.X), self.X.shape[1], targets, self.classes is None)

    @property
    def labels(self) -> Ints | None:
        """Each row's class, as an index, or None in regression."""
        return None if self.classes is None else self.y

    @property
    def weighty(self) -> Self:
        """The rows whose weight isn't negligible. The others hold under 1% of it together."""
        counts = self.weights >= _NEGLIGIBLE_WEIGHT * self.weights.mean()
        return self if counts.all() else self.take(counts)

    def take(self, rows: Bools | Ints) -> Self:
        """The rows that a mask, or an array of row numbers, selects."""
        return replace(self, X=self.X[rows], y=self.y[rows], weights=self.weights[rows])

    @cached_property
    def digest(self) -> str:
        return digest(self.X, self.y, self.weights, self.classes, self.feature_names)


@stored_as("training.data.RowTally", "count lowest_hashes")
@dataclass(frozen=True)
class RowTally:
    """Counts the distinct rows that a model has trained on. Its penalty is divided by that count.

    ``partial_fit`` meets the same rows again in every epoch, perhaps in other batches. They are
    recognised in constant memory by keeping only the lowest of the rows' hashes: the more
    distinct rows there are, the lower those lie (Bar-Yossef et al., 2002).
    """

    count: int
    lowest_hashes: Ints

    @classmethod
    def of(cls, data: Data) -> Self:
        return cls(len(data.X), np.unique(_row_hashes(data))[:_KEPT_HASHES])

    def including(self, data: Data) -> "RowTally":
        """The tally once these rows have been seen too."""
        lowest = np.union1d(self.lowest_hashes, _row_hashes(data))[:_KEPT_HASHES]
        distinct = len(lowest)
        if np.array_equal(lowest, self.lowest_hashes):
            distinct = 0
        elif distinct == _KEPT_HASHES:
            distinct = round((_KEPT_HASHES - 1) * 2**_HASH_BITS / int(lowest[-1]))
        return RowTally(max(self.count, len(data.X), distinct), lowest)


def effective_count(weights: Floats) -> float:
    """How many rows of equal weight would give a mean as precise as these do (Kish, 1965)."""
    relative = weights / weights.max()
    return float(relative.sum() ** 2 / np.square(relative).sum())


def _row_hashes(data: Data) -> Ints:
    """A hash of each row's features and targets."""
    hashes = np.zeros(len(data.X), np.uint64)
    for column in [*as_reals(data.X).T, *data.y.reshape(len(data.y), -1).T]:
        hashes = _mixed(hashes ^ column.astype(float).view(np.uint64))
    if len(np.unique(hashes)) < _MOSTLY_DISTINCT * len(hashes):
        # Where equal rows are common, a row that was seen before may well be a new one. So only
        # the same batch as a whole is recognised.
        hashes = _mixed(_mixed(np.arange(len(hashes), dtype=np.uint64)) ^ hashes.sum())
    return (hashes >> 64 - _HASH_BITS).astype(np.intp)


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble 64-bit numbers, so that every bit of each depends on all its bits before."""
    for _ in range(2):
        bits = (bits ^ bits >> 32) * _ODD_MULTIPLIER
    return bits
