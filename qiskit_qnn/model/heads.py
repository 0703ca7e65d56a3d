"""The classical end of a model: from expectation values to scores, and on to a loss.

Arrays are (models, rows, …) throughout.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from qiskit_qnn.arrays import Floats


@dataclass(frozen=True)
class Head:
    """The linear map from a circuit's outputs to scores: scores = gain · outputs @ A + b.

    Its weights are A, flattened, and then b.
    The gain lets outputs within ±1 make confident scores in few steps. With ``bias_only``, the
    one output is the score but for b.
    """

    n_outputs: int
    n_scores: int
    gain: float = 1.0
    bias_only: bool = False

    @property
    def n_biases(self) -> int:
        return self.n_scores

    @property
    def n_weights(self) -> int:
        return self.n_biases * (1 if self.bias_only else self.n_outputs + 1)

    def _matrix(self, weights: Floats) -> Floats:
        return self.gain * weights[:, : -self.n_scores].reshape(-1, self.n_outputs, self.n_scores)

    def scores(self, weights: Floats, outputs: Floats) -> Floats:
        bias = weights[:, None, -self.n_scores :]
        return (outputs if self.bias_only else outputs @ self._matrix(weights)) + bias

    def pullback(self, weights: Floats, outputs: Floats, d_scores: Floats) -> tuple[Floats, Floats]:
        """The derivatives by the head's weights, and by the outputs."""
        d_bias = d_scores.sum(axis=1)
        if self.bias_only:
            return d_bias, d_scores
        d_matrix = self.gain * (outputs.mT @ d_scores).reshape(len(weights), -1)
        return np.concatenate([d_matrix, d_bias], axis=1), d_scores @ self._matrix(weights).mT


class NoHead(Head):
    """A head with no weights, whose scores are the circuit's outputs."""

    @property
    def n_biases(self) -> int:
        return 0

    def scores(self, weights: Floats, outputs: Floats) -> Floats:
        return outputs

    def pullback(self, weights: Floats, outputs: Floats, d_scores: Floats) -> tuple[Floats, Floats]:
        return np.zeros(weights.shape), d_scores


class Loss(ABC):
    """A training loss, with the score that validation goes by."""

    @abstractmethod
    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """Each row's loss, and its derivatives by the row's scores."""

    @abstractmethod
    def score(self, scores: Floats, targets: Floats) -> Floats:
        """Each row's part in the validation score, where more is better."""


class CrossEntropy(Loss):
    """The cross-entropy of the scores' softmax against the targets. Its score is the accuracy."""

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        shifted = scores - scores.max(axis=-1, keepdims=True)
        odds = np.exp(shifted)
        total = odds.sum(axis=-1)
        return np.log(total) - np.vecdot(shifted, targets), odds / total[..., None] - targets

    def score(self, scores: Floats, targets: Floats) -> Floats:
        hits: Floats = 1.0 * (scores.argmax(axis=-1) == targets.argmax(axis=-1))
        return hits


class ProbabilityCrossEntropy(CrossEntropy):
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
    """The squared error, averaged over the standardised targets. Its score approximates R²."""

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        errors = scores - targets
        return np.vecdot(errors, errors) / errors.shape[-1], errors * (2 / errors.shape[-1])

    def score(self, scores: Floats, targets: Floats) -> Floats:
        return 1 - self.with_gradient(scores, targets)[0]


class SignedSquaredError(SquaredError):
    """The squared error against a target of -1 or +1. Its score is the accuracy of the sign."""

    def score(self, scores: Floats, targets: Floats) -> Floats:
        hits: Floats = 1.0 * ((scores[..., 0] > 0) == (targets[..., 0] > 0))
        return hits
