"""Training losses, and the scores that validation goes by.

Both take the head's scores and the targets as (models, rows, scores) arrays, and give a number for
each row. A classifier's targets are one-hot, perhaps smoothed, or -1 and +1 where a binary model
has a single score. A regressor's are standardised.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from qiskit_qnn.arrays import Floats

#: From scores and targets to each row's part in the validation score, where more is better.
Score = Callable[[Floats, Floats], Floats]


class Loss(ABC):
    """A training loss. It is immutable, and its one method is all that any optimizer needs."""

    @abstractmethod
    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """Each row's loss, (models, rows), and its derivatives by the row's scores."""


class CrossEntropy(Loss):
    """The cross-entropy of the scores' softmax against the targets."""

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        shifted = scores - scores.max(axis=-1, keepdims=True)
        odds = np.exp(shifted)
        total = odds.sum(axis=-1)
        return np.log(total) - np.vecdot(shifted, targets), odds / total[..., None] - targets


class ProbabilityCrossEntropy(Loss):
    """The cross-entropy of scores that are probabilities already.

    A measured probability can be 0, and a corrected or extrapolated one can be negative. So below
    ``FLOOR`` the logarithm gives way to the parabola that has its value, slope and curvature there.
    A negative probability of any class also costs its square over ``FLOOR``. Without that, an
    optimizer that extrapolates would count on raising the right class's probability past 1.
    """

    FLOOR = 0.01

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        held, negative = np.maximum(scores, self.FLOOR), np.minimum(scores, 0)
        below = (held - scores) / self.FLOOR
        losses = targets * (below + below**2 / 2 - np.log(held)) + negative**2 / self.FLOOR
        return losses.sum(axis=-1), 2 * negative / self.FLOOR - targets * (1 + below) / held


class SquaredError(Loss):
    """The squared error, averaged over the targets."""

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        errors = scores - targets
        return np.vecdot(errors, errors) / errors.shape[-1], errors * (2 / errors.shape[-1])


def accuracy(scores: Floats, targets: Floats) -> Floats:
    """1 for each row whose highest score is its class's, and 0 for the others."""
    hits: Floats = 1.0 * (scores.argmax(axis=-1) == targets.argmax(axis=-1))
    return hits


def sign_accuracy(scores: Floats, targets: Floats) -> Floats:
    """1 for each row whose single score has its target's sign, and 0 for the others."""
    hits: Floats = 1.0 * ((scores[..., 0] > 0) == (targets[..., 0] > 0))
    return hits


def r_squared(scores: Floats, targets: Floats) -> Floats:
    """1 less each row's squared error. The targets are standardised, so its mean is about R²."""
    return 1 - SquaredError().with_gradient(scores, targets)[0]
