"""Sparse sums of products on a GPU, for the linear steps on either side of the simulation."""

import numpy as np
from numpy.typing import ArrayLike

from qiskit_qnn.backends.native.cuda import sweeps
from qiskit_qnn.backends.native.cuda.card import Card, CardArray, Table

#: In place of a column, for a factor that a product lacks.
ABSENT = -1
# One thread makes each sum, so a longer one is made in pieces, which are then added up.
_LONGEST = 256


class Sums:
    """Makes ``count`` sums for each row.

    Product k adds ``coefficients[k]`` × column ``left[k]`` of one array × column ``right[k]`` of
    another to sum ``targets[k]``. A single number stands for the same in all products.
    """

    def __init__(
        self,
        count: int,
        targets: ArrayLike,
        left: ArrayLike,
        right: ArrayLike = ABSENT,
        coefficients: ArrayLike = 1.0,
    ) -> None:
        order = np.argsort(targets, kind="stable")
        targets, left, right, coefficients = (
            array[order] for array in np.broadcast_arrays(targets, left, right, coefficients)
        )
        ends, self._then = np.searchsorted(targets, np.arange(count + 1)), None
        if np.diff(ends).max(initial=0) > _LONGEST:
            ends = np.union1d(ends, np.arange(0, len(targets), _LONGEST))
            self._then = Sums(count, targets[ends[:-1]], np.arange(len(ends) - 1))
        self._count = len(ends) - 1
        factors = np.column_stack([left, right]).astype(np.int64)
        self._tables = [Table(t) for t in (ends, factors, coefficients.astype(np.float64))]

    def __call__(self, card: Card, left: CardArray, right: CardArray = None) -> CardArray:
        """Give the (rows, count) sums. ``right`` may be one vector for all rows."""
        right = left if right is None else right
        sums, stride = card.xp.empty((len(left), self._count)), right.shape[-1] * (right.ndim - 1)
        arrays = left, left.shape[1], right, stride, sums, self._count
        card.launch(sweeps.sum_products, sums.size, sums.size, *self._tables, *arrays)
        return self._then(card, sums) if self._then else sums
