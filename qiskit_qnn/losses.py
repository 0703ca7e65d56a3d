"""Training losses, and the scores that validation goes by.

Pass a loss as an estimator's ``loss``. To write your own, see ``Loss``.

Losses and scores take the head's scores and the targets as (models, rows, scores) arrays, and give
a number for each row. A classifier's targets are one-hot, perhaps smoothed, or -1 and +1 where a
binary model has a single score. A regressor's are standardised.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.code import IdentifiedByCode

__all__ = [
    "CrossEntropy",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "OnProbabilities",
    "ProbabilityCrossEntropy",
    "SquaredError",
]

#: From scores and targets to each row's part in the validation score, where more is better.
Score = Callable[[Floats, Floats], Floats]


class Loss(IdentifiedByCode, ABC):
    """The base class of losses. Write ``with_gradient``, which is all that any optimizer needs.

    A loss holds only its settings, which must not change while it is used.

    Examples
    --------
    >>> from qiskit_qnn import QNNRegressor
    >>> class AbsoluteError(Loss):
    ...     def with_gradient(self, scores, targets):
    ...         errors = scores - targets
    ...         return np.abs(errors).sum(axis=-1), np.sign(errors)
    >>> model = QNNRegressor(loss=AbsoluteError(), backend="exact", random_state=0)
    >>> model.fit([[0.0], [0.0], [0.0]], [1.0, 2.0, 9.0]).predict([[0.0]]).round()  # The median.
    array([2.])
    """

    @abstractmethod
    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """Compute each row's loss, and its derivatives by that row's scores.

        Parameters
        ----------
        scores : ndarray of shape (models, rows, scores)
            A classifier's logits, or with ``head="bitstrings"`` its probabilities. A regressor's
            standardised predictions.
        targets : ndarray of the same shape
            One-hot labels, or standardised values. The textbook's binary models have one score,
            and a target of -1 or +1.

        Returns
        -------
        losses : ndarray of shape (models, rows)
        derivatives : ndarray of shape (models, rows, scores)
        """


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


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to ``delta``, and linear beyond, averaged over the targets.

    A regressor's ``delta`` is in standard deviations of its targets.
    """

    delta: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.delta < np.inf:
            raise ConfigError(f"Huber's delta must be a positive number, not {self.delta!r}.")

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        errors = scores - targets
        slopes = errors.clip(-self.delta, self.delta)
        return (slopes * (errors - slopes / 2)).mean(axis=-1), slopes / errors.shape[-1]


class Hinge(Loss):
    """How far the right class falls short of leading each other class by 1, summed over those.

    This is Weston and Watkins's form. For a single score s, it is max(0, 1 - target·s).
    """

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        if scores.shape[-1] == 1:
            shortfalls = np.maximum(0, 1 - targets * scores)
            return shortfalls[..., 0], -targets * (shortfalls > 0)
        is_right = np.arange(scores.shape[-1]) == targets.argmax(axis=-1, keepdims=True)
        right = np.vecdot(scores, is_right)[..., None]
        shortfalls = np.maximum(0, 1 - right + scores) * ~is_right
        is_short = 1.0 * (shortfalls > 0)
        return shortfalls.sum(axis=-1), is_short - is_right * is_short.sum(axis=-1, keepdims=True)


class Logistic(Loss):
    """The log loss of a single score s, which stands for odds of exp(2s), against ±1."""

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        against = -2 * targets * scores
        return np.logaddexp(0, against)[..., 0], -2 * targets * expit(against)


@dataclass(frozen=True)
class OnProbabilities(Loss):
    """Another loss, applied to the softmax of a classifier's scores."""

    loss: Loss

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        probabilities = softmax(scores, axis=-1)
        losses, slopes = self.loss.with_gradient(probabilities.copy(), targets)
        return losses, probabilities * (slopes - np.vecdot(slopes, probabilities)[..., None])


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
