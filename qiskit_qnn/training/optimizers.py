"""Update rules. An optimizer is immutable settings: its moments go in and come out.

Weights and gradients are (models, n), moments (2, models, n), and ``rate`` and ``count``, the
number of this update from 1, are (models, 1).
"""

from dataclasses import dataclass

import numpy as np

from qiskit_qnn.arrays import Floats, Ints

_EPSILON = 1e-8
_ADAM_BETA2 = 0.99


@dataclass(frozen=True)
class Sgd:
    """θ ← θ - ηg

    >>> Sgd().update(np.zeros((2, 1, 1)), np.array([[3.0]]), rate=0.1, count=1)[0].round(3)
    array([[0.3]])
    """

    momentum: float = 0.9

    def look_ahead(self, weights: Floats, moments: Floats) -> Floats:
        """Where the gradient is to be taken."""
        return weights

    def update(
        self, moments: Floats, gradient: Floats, rate: Floats, count: Ints
    ) -> tuple[Floats, Floats]:
        """What to subtract from the weights, and the new moments."""
        return rate * gradient, moments


class Nesterov(Sgd):
    """a ← ma + η·g(θ - ma);  θ ← θ - a"""

    def look_ahead(self, weights: Floats, moments: Floats) -> Floats:
        ahead: Floats = weights - self.momentum * moments[0]
        return ahead

    def update(
        self, moments: Floats, gradient: Floats, rate: Floats, count: Ints
    ) -> tuple[Floats, Floats]:
        velocity = self.momentum * moments[0] + rate * gradient
        return velocity, np.array([velocity, moments[1]])


class Adam(Sgd):
    """m ← β₁m + (1 - β₁)g;  v ← β₂v + (1 - β₂)g²;  θ ← θ - η·√(1 - β₂ᵗ)/(1 - β₁ᵗ)·m/(√v + ε)"""

    def update(
        self, moments: Floats, gradient: Floats, rate: Floats, count: Ints
    ) -> tuple[Floats, Floats]:
        mean = self.momentum * moments[0] + (1 - self.momentum) * gradient
        square = _ADAM_BETA2 * moments[1] + (1 - _ADAM_BETA2) * gradient**2
        corrected = rate * np.sqrt(1 - _ADAM_BETA2**count) / (1 - self.momentum**count)
        return corrected * mean / (np.sqrt(square) + _EPSILON), np.array([mean, square])


class Adagrad(Sgd):
    """v ← v + g²;  θ ← θ - ηg/√(v + ε)"""

    def update(
        self, moments: Floats, gradient: Floats, rate: Floats, count: Ints
    ) -> tuple[Floats, Floats]:
        square = moments[1] + gradient**2
        return rate * gradient / np.sqrt(square + _EPSILON), np.array([moments[0], square])


OPTIMIZERS: dict[str, type[Sgd]] = {
    "adam": Adam,
    "sgd": Sgd,
    "nesterov": Nesterov,
    "adagrad": Adagrad,
}
