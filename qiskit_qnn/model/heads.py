"""The head: the classical map from a circuit's outputs to scores.

Arrays are (models, rows, …) throughout.
"""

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
