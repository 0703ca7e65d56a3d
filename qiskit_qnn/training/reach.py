"""How far the training rows reach in several features at once.

Clipping each feature to its range leaves the corners of a box, where no training row may have
been. An angle that sums many features would go round the Bloch sphere there.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.digests import stored_as

# So that rounding puts no training row outside.
_MARGIN = 1 + 1e-9
_RIDGE = 0.03
# Large tables are thinned until the ridge regression takes about this many multiplications.
_MOST_WORK = 10**9
# The directions of curvature: how many, in a space of how many dimensions, and for which tables.
_N_CURVED, _CURVED_DIMENSIONS, _MOST_CURVED_FEATURES = 32, 3, 32
# Along those, the reach holds this fraction of every class, and is never shorter than this limit.
_HELD_FRACTION, _LEAST_CURVED_LIMIT = 0.99, 2.5
_MOST_ROWS_OF_A_CLASS, _ROWS_AT_ONCE = 5000, 1024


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
