"""Gradient descent on mini-batches, in four variants.

In the equations, θ is the weights, g the gradient, η the learning rate and t the step's number.

Simultaneous perturbation stochastic approximation (Spall, 1992), which shifts no gate.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.training.optimizers.protocol import Measurement, Optimizer, Query, Update
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import NamedArrays, State

EPSILON = 1e-8
ADAM_BETA2 = 0.99


class Descent(Optimizer):
    """Base of the optimizers that measure the gradient on the next batch, and step against it."""

    #: The names of the state's arrays, each shaped like the weights and 0 at first.
    moments: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def init(cls, weights: Floats, seed: int) -> NamedArrays:
        return {name: np.zeros(weights.shape) for name in cls.moments}

    def query(self, state: State) -> Query:
        shots = self.settings.shots, self.settings.output_shots
        return Query([self.point(state)], state.positions, "pullback", *shots)

    def update(self, state: State, measurements: Sequence[Measurement]) -> Update:
        (measured,) = measurements
        assert measured.gradient is not None
        change, arrays = self.change(state, measured.gradient + self.penalty * measured.weights)
        return Update(state.weights - change, arrays, measured.gradient)

    def point(self, state: State) -> Floats:
        """The weights at which the gradient is taken."""
        return state.weights

    @abstractmethod
    def change(self, state: State, gradient: Floats) -> tuple[Floats, NamedArrays]:
        """What to subtract from the weights, and the new moments."""


class Sgd(Descent):
    """Plain stochastic gradient descent: θ ← θ - ηg"""

    rate_factor = 10.0
    highest_rate_on_squared_error = 0.15

    def change(self, state: State, gradient: Floats) -> tuple[Floats, NamedArrays]:
        return self.learning_rates(state) * gradient, {}


class Nesterov(Descent):
    """Nesterov's momentum m, with velocity a: a ← ma + η·g(θ - ma);  θ ← θ - a"""

    moments = ("velocity",)
    rate_factor = 2.0
    highest_rate_on_squared_error = 0.06

    def point(self, state: State) -> Floats:
        ahead: Floats = state.weights - self.settings.momentum * state.optimizer["velocity"]
        return ahead

    def change(self, state: State, gradient: Floats) -> tuple[Floats, NamedArrays]:
        velocity = self.settings.momentum * state.optimizer["velocity"]
        velocity += self.learning_rates(state) * gradient
        return velocity, {"velocity": velocity}


class Adam(Descent):
    """Adam (Kingma and Ba, 2015), with the momentum as β₁.

    m ← β₁m + (1 - β₁)g;  v ← β₂v + (1 - β₂)g²;  θ ← θ - η·√(1 - β₂ᵗ)/(1 - β₁ᵗ)·m/(√v + ε)
    """

    moments = ("mean", "square")

    def change(self, state: State, gradient: Floats) -> tuple[Floats, NamedArrays]:
        beta1, t = self.settings.momentum, state.updates[:, None] + 1
        mean = beta1 * state.optimizer["mean"] + (1 - beta1) * gradient
        square = ADAM_BETA2 * state.optimizer["square"] + (1 - ADAM_BETA2) * gradient**2
        rate = self.learning_rates(state) * np.sqrt(1 - ADAM_BETA2**t) / (1 - beta1**t)
        return rate * mean / (np.sqrt(square) + EPSILON), {"mean": mean, "square": square}


class Adagrad(Descent):
    """Adagrad (Duchi, Hazan and Singer, 2011): v ← v + g²;  θ ← θ - ηg/√(v + ε)"""

    moments = ("square",)
    rate_factor = 5.0

    def change(self, state: State, gradient: Floats) -> tuple[Floats, NamedArrays]:
        square = state.optimizer["square"] + gradient**2
        return self.learning_rates(state) * gradient / np.sqrt(square + EPSILON), {"square": square}


# How far each weight is moved. Under shot noise, the two losses must differ by more than it.
_PERTURBATION, _PERTURBATION_WITH_SHOTS = 0.01, 0.1


class Spsa(Adam):
    """Estimates the gradient from two losses on one batch, and takes Adam's step along it.

    With Δ a random ±1 for each weight, g = Δ·(L(θ + cΔ) - L(θ - cΔ))/2c. So a step runs two
    circuits a row whatever the number of weights, but many more steps are needed. Adam's scaling
    stands in for Spall's gains, which would have to be calibrated for each problem.
    """

    rate_factor = 0.4
    steps_factor = 8.0

    @classmethod
    def init(cls, weights: Floats, seed: int) -> NamedArrays:
        seeds = generator(seed, Stream.PERTURBATION).integers(2**62, size=len(weights))
        return {**super().init(weights, seed), "seeds": seeds}

    def query(self, state: State) -> Query:
        offset = self._perturbation * _directions(state)
        points = [state.weights + offset, state.weights - offset]
        return Query(points, state.positions, "values", 0, self.settings.output_shots)

    def update(self, state: State, measurements: Sequence[Measurement]) -> Update:
        above, below = measurements
        slope = (above.loss - below.loss) / (2 * self._perturbation)
        gradient = slope[:, None] * np.sign(above.weights - below.weights)
        change, moments = self.change(state, gradient + self.penalty * state.weights)
        return Update(state.weights - change, state.optimizer | moments, gradient)

    @property
    def _perturbation(self) -> float:
        return _PERTURBATION_WITH_SHOTS if self.settings.output_shots else _PERTURBATION


def _directions(state: State) -> Floats:
    """Draw Δ, a ±1 for each weight, from each model's own seed and its number of updates."""
    places = zip(state.optimizer["seeds"].tolist(), state.updates.tolist(), strict=True)
    draws = [
        generator(seed, Stream.PERTURBATION, updates).random(state.weights.shape[1])
        for seed, updates in places
    ]
    return np.where(np.array(draws) < 0.5, -1.0, 1.0)
