"""How far the training rows reach in several features at once.

Clipping each feature to its range leaves the corners of a box, where no training row may have
been. An angle that sums many features would go round the Bloch sphere there.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qiskit_qnn.arrays import Floats

# So that rounding puts no training row outside.
_MARGIN = 1 + 1e-9
_RIDGE = 0.03
# Large tables are thinned until the ridge regression takes about this many multiplications.
_MOST_WORK = 10**9


@dataclass(frozen=True)
class Reach:
    """The region that holds the scaled training rows, into which later rows are drawn.

    It is a ball around the origin, cut off at both ends of each direction in which a linear model
    says that the targets grow. A row outside moves straight towards the origin until it is inside.
    """

    radius: float
    #: (features, targets)
    directions: Floats
    #: Along each direction, how far the rows go backwards and forwards. Both are 0 or more.
    backwards: Floats
    forwards: Floats

    @classmethod
    def of(cls, X: Floats, targets: Floats, weights: Floats) -> "Reach":
        """The reach of scaled rows, whose ``targets`` are scaled values or one-hot classes."""
        every = 1 + X.size * min(X.shape) // _MOST_WORK
        fractions = weights[::every] / weights[::every].sum()
        centred = targets[::every] - fractions @ targets[::every]
        root = np.sqrt(fractions)[:, None]
        directions = _ridge_regression(root * X[::every], root * centred)
        return cls(0.0, directions, *np.zeros((2, targets.shape[1]))).including(X)

    def including(self, X: Floats) -> Self:
        """This reach, widened to hold these rows too."""
        along = _MARGIN * (X @ self.directions)
        return type(self)(
            max(self.radius, _MARGIN * float(np.sqrt(np.vecdot(X, X).max()))),
            self.directions,
            np.maximum(self.backwards, -along.min(axis=0)),
            np.maximum(self.forwards, along.max(axis=0)),
        )

    def factors(self, X: Floats) -> Floats:
        """What to multiply each row by. It is exactly 1 for a row that is inside."""
        along = np.einsum("...f,ft->...t", X, self.directions)
        distances = np.concatenate([np.sqrt(np.vecdot(X, X))[..., None], -along, along], axis=-1)
        limits = np.concatenate([[self.radius], self.backwards, self.forwards])
        # A limit of 0 means that the training rows said nothing about that direction.
        is_past = (distances > limits) & (limits > 0)
        shrunk = np.divide(limits, distances, out=np.ones_like(distances), where=is_past)
        factors: Floats = shrunk.min(axis=-1, keepdims=True)
        return factors


def _ridge_regression(X: Floats, targets: Floats) -> Floats:
    """Solve for the slopes, over the features or over the rows, whichever are fewer."""
    n_rows, n_features = X.shape
    if n_features <= n_rows:
        slopes = np.linalg.solve(X.T @ X + _RIDGE * np.eye(n_features), X.T @ targets)
    else:
        slopes = X.T @ np.linalg.solve(X @ X.T + _RIDGE * np.eye(n_rows), targets)
    return slopes.astype(np.float64, copy=False)
