"""Simultaneous perturbation stochastic approximation (Spall, 1992), which shifts no gate."""

from collections.abc import Sequence

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.training.optimizers.descent import Adam
from qiskit_qnn.training.optimizers.protocol import Measurement, Query, Update
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import NamedArrays, State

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
