"""How far from its training rows a model is asked: the region that later rows are drawn into."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qiskit_qnn.arrays import Floats, Ints, vecmat
from qiskit_qnn.digests import stored_as

# The reach is widened by this factor, so that rounding puts no training row outside it.
_MARGIN = 1 + 1e-9
# The directions of curvature: how many, in a space of how many dimensions, and for which tables.
_N_CURVED, _CURVED_DIMENSIONS, _MOST_CURVED_FEATURES = 32, 3, 32
# Along those, the reach holds this fraction of every class, and is never shorter than this limit.
_HELD_FRACTION, _LEAST_CURVED_LIMIT = 0.99, 2.5
_MOST_ROWS_OF_A_CLASS, _ROWS_AT_ONCE = 5000, 1024
# A nearly linear model stays so for this many standard deviations of its scores, and out to this
# multiple of the farthest row's distance.
_FARTHEST_LINEAR, _ROOMY_RADIUS = 6.0, 3.0


@stored_as("training.reach.Reach", "radius directions backwards forwards")
@dataclass(frozen=True)
class Reach:
    """The region that the scaled training rows fill, into which later rows are drawn.

    It is a ball around the origin, cut off at both ends of some directions. A row outside moves
    straight towards the origin until it is inside.

    The first directions are those in which a linear model says that each target grows, and are cut
    at the farthest row. A classifier also has directions of curvature, in which one class
    spreads further than another, as a ring does round a disc. Its angles turn fastest along those,
    and a few distant rows don't stop it from wrapping round, so they are cut where rows thin out.
    """

    radius: float
    #: (features, directions)
    directions: Floats
    #: The limit along each direction, backwards and forwards. Both are 0 or more.
    backwards: Floats
    forwards: Floats

    @classmethod
    def of(cls, X: Floats, slopes: Floats, weights: Floats, labels: Ints | None) -> "Reach":
        """A reach that holds no rows yet. ``slopes`` are a linear model's, (features, targets)."""
        directions, limits = slopes, np.zeros(slopes.shape[1])
        if labels is not None and X.shape[1] <= _MOST_CURVED_FEATURES:
            directions = np.hstack([slopes, _curved_directions(X, labels, weights)])
            limits = np.append(limits, np.full(_N_CURVED, _LEAST_CURVED_LIMIT))
        return cls(0.0, directions, limits, limits)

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

    def with_room(self, X: Floats, n_targets: int) -> Self:
        """This reach with room past the rows ``X``, and without its directions of curvature."""
        linear = self.directions[:, :n_targets]
        back, forth = likely_range(along := X @ linear)
        farthest = _FARTHEST_LINEAR * along.std(axis=0)
        return type(self)(
            _ROOMY_RADIUS * self.radius,
            linear,
            np.maximum(self.backwards[:n_targets], np.minimum(-back, farthest)),
            np.maximum(self.forwards[:n_targets], np.minimum(forth, farthest)),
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
            along = vecmat(X[rows], self.directions)
            overshoot = np.maximum(along / forwards, along / -backwards).max(axis=1, initial=1.0)
            X[rows] /= np.maximum(overshoot, radii[rows] / radius)[:, None]


def likely_range(columns: Floats) -> tuple[Floats, Floats]:
    """For each column, a range that will hold nearly all later values.

    Each end goes further out by a multiple of what the last few values there span. That is next to
    nothing where many rows end at a hard limit, and much where rows are few or the tail is long.
    """
    least, low, high, most = np.sort(columns, axis=0)[[0, 3, -4, -1]]
    multiple = 1.5 + 100 / len(columns)
    unseen = (20 / len(columns)) ** 2 * (most - least)  # A few rows may show only one side.
    return least - multiple * (low - least) - unseen, most + multiple * (most - high) + unseen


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
