"""Gradient descent on mini-batches: four update rules, and SPSA, which estimates the gradient.

In the equations, θ is the weights, g the gradient, η the learning rate and t the step's number.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Optimizer, Query, Update
from qiskit_qnn.training.optimizers.schedules import (
    Outline,
    new_model_rate,
    usual_rate,
    usual_schedule,
    usual_steps,
)
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import NamedArrays, Settings, State

EPSILON = 1e-8
ADAM_BETA2 = 0.99
# How far SPSA moves each weight. Under shot noise, its two losses must differ by more than that.
_PERTURBATION, _PERTURBATION_WITH_SHOTS = 0.01, 0.1
# SPSA's rate times √steps. A head's weights and the features' slopes need shorter strides.
_STRIDE_OF_ANGLES, _STRIDE = 1.8, 0.8
# Its directions are random, so it gains little from momentum. Its rows are cheap, so it takes many.
_SPSA_MOMENTUM, _SPSA_ROWS = 0.5, 128
# Its steps are a multiple of Adam's, which are few where circuits are costly.
_SPSA_STEPS, _SPSA_STEPS_IF_COSTLY = 2.25, 8.0
# A fit that is shorter than this gets no longer strides.
_SHORT_FIT = 30


class Sgd(Optimizer):
    """Plain stochastic gradient descent: θ ← θ - ηg"""

    name = "sgd"

    def schedule(self, outline: Outline) -> Settings:
        return usual_schedule(self.name, outline, _unscaled_rate(outline, 10.0, highest=0.15))

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        (measured,) = measurements
        change = context.learning_rates(state) * context.penalised_gradient(measured)
        return Update(state.weights - change)


class Nesterov(Optimizer):
    """Nesterov's momentum m, with velocity a: a ← ma + η·g(θ - ma);  θ ← θ - a"""

    name = "nesterov"

    def schedule(self, outline: Outline) -> Settings:
        return usual_schedule(self.name, outline, _unscaled_rate(outline, 2.0, highest=0.06))

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        return {"velocity": np.zeros(weights.shape)}

    def query(self, state: State, context: Context) -> Query:
        ahead = state.weights - context.settings.momentum * state.optimizer["velocity"]
        return super().query(state, context)._replace(points=[ahead])

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        (measured,) = measurements
        velocity = context.settings.momentum * state.optimizer["velocity"]
        velocity += context.learning_rates(state) * context.penalised_gradient(measured)
        return Update(state.weights - velocity, {"velocity": velocity})


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011): v ← v + g²;  θ ← θ - ηg/√(v + ε)"""

    name = "adagrad"

    def schedule(self, outline: Outline) -> Settings:
        return usual_schedule(self.name, outline, 5.0 * usual_rate(outline))

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        return {"square": np.zeros(weights.shape)}

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        (measured,) = measurements
        gradient = context.penalised_gradient(measured)
        square = state.optimizer["square"] + gradient**2
        change = context.learning_rates(state) * gradient / np.sqrt(square + EPSILON)
        return Update(state.weights - change, {"square": square})


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with the momentum as β₁.

    m ← β₁m + (1 - β₁)g;  v ← β₂v + (1 - β₂)g²;  θ ← θ - η·√(1 - β₂ᵗ)/(1 - β₁ᵗ)·m/(√v + ε)
    """

    name = "adam"

    def schedule(self, outline: Outline) -> Settings:
        is_new_default = (outline.stage, outline.architecture.recipe.name) == ("first", "default")
        if is_new_default and not outline.backend.is_costly:
            return usual_schedule(self.name, outline, new_model_rate(outline.shape))
        return super().schedule(outline)

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        return {"mean": np.zeros(weights.shape), "square": np.zeros(weights.shape)}

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        (measured,) = measurements
        gradient = context.penalised_gradient(measured)
        beta1, t = context.settings.momentum, state.updates[:, None] + 1
        mean = beta1 * state.optimizer["mean"] + (1 - beta1) * gradient
        square = ADAM_BETA2 * state.optimizer["square"] + (1 - ADAM_BETA2) * gradient**2
        rate = context.learning_rates(state) * np.sqrt(1 - ADAM_BETA2**t) / (1 - beta1**t)
        change = rate * mean / (np.sqrt(square) + EPSILON)
        return Update(state.weights - change, {"mean": mean, "square": square})


class Spsa(Adam):
    """Simultaneous perturbation stochastic approximation (Spall, 1992), which shifts no gate.

    It estimates the gradient from two losses on one batch, and takes Adam's step along it. With Δ
    a random ±1 for each weight, g = Δ·(L(θ + cΔ) - L(θ - cΔ))/2c. So a step runs two circuits a
    row whatever the number of weights, but many more steps are needed.

    Adam divides each step by the size of the recent estimates, which calibrates the gain with no
    job spent on that. The rate is then the distance that each weight moves. Those moves are mostly
    a random walk, so the chosen rate falls with the square root of the number of steps.
    """

    name = "spsa"

    def schedule(self, outline: Outline) -> Settings:
        asked, n_rows, architecture = outline.asked, outline.shape.rows, outline.architecture
        asked = asked._replace(
            batch_size=asked.batch_size or math.ceil(n_rows / max(1, n_rows // _SPSA_ROWS)),
            momentum=_SPSA_MOMENTUM if asked.momentum is None else asked.momentum,
        )
        stride = _STRIDE if architecture.head.n_weights else _STRIDE_OF_ANGLES
        factor = _SPSA_STEPS_IF_COSTLY if outline.backend.is_costly else _SPSA_STEPS
        settings = usual_schedule(self.name, replace(outline, asked=asked), stride, factor)
        if asked.learning_rate is not None:
            return settings
        # A fit that trains on is part of a longer one, so it goes by the usual length.
        steps: float = factor * usual_steps(outline.shape, outline.backend.is_costly)
        if outline.stage == "first":
            in_epochs = (settings.epochs or math.inf) * math.ceil(n_rows / settings.batch_size)
            steps = min(settings.max_steps or math.inf, in_epochs)
        rate = settings.learning_rate / math.sqrt(max(steps, _SHORT_FIT))
        return replace(settings, learning_rate=rate)

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        seeds = generator(seed, Stream.PERTURBATION).integers(2**62, size=len(weights))
        return {**super().init(weights, seed), "seeds": seeds}

    def query(self, state: State, context: Context) -> Query:
        offset = _perturbation(context.settings) * _directions(state)
        points = [state.weights + offset, state.weights - offset]
        return Query(points, state.positions, "values", 0, context.settings.output_shots)

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        above, below = measurements
        slope = (above.loss - below.loss) / (2 * _perturbation(context.settings))
        gradient = slope[:, None] * np.sign(above.weights - below.weights)
        estimated = above._replace(weights=state.weights, gradient=gradient)
        return super().update(state, [estimated], context)._replace(gradient=gradient)


def _unscaled_rate(outline: Outline, factor: float, highest: float) -> float:
    """A multiple of Adam's rate, for a rule whose step grows with the gradient.

    A squared error's gradient has no bound, so there the rule diverges above the ``highest`` rate.
    It also diverges if a step overshoots the minimum of a strong penalty.
    """
    steepest = outline.alpha / outline.rows_seen * outline.architecture.penalty_factors().max()
    rate = min(factor * usual_rate(outline), 1 / steepest if steepest else math.inf)
    is_squared = outline.shape.is_regression or outline.architecture.recipe.binary_head == "offset"
    return min(rate, highest) if is_squared else rate


def _perturbation(settings: Settings) -> float:
    return _PERTURBATION_WITH_SHOTS if settings.output_shots else _PERTURBATION


def _directions(state: State) -> Floats:
    """Draw SPSA's Δ, a ±1 for each weight, from each model's seed and its number of updates."""
    places = zip(state.optimizer["seeds"].tolist(), state.updates.tolist(), strict=True)
    draws = [
        generator(seed, Stream.PERTURBATION, updates).random(state.weights.shape[1])
        for seed, updates in places
    ]
    return np.where(np.array(draws) < 0.5, -1.0, 1.0)
