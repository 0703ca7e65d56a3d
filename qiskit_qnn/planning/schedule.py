"""Choosing what the user left out: the model by trials, and its schedule by what a step costs.

Where circuits are cheap the schedule is long. Where they are costly it is short: few steps of few
shots, which is enough because the gradient is unbiased. docs/models.md tabulates these rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from qiskit import QuantumCircuit

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend
from qiskit_qnn.circuits.amplitudes import qubits_for
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.architecture import RECIPES, Recipe
from qiskit_qnn.model.data import Data, TableShape
from qiskit_qnn.model.scaling import Scaler, TargetScale
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.size import given_width
from qiskit_qnn.training.fitted import Setup, TrialResult
from qiskit_qnn.training.optimizers import optimizer_class
from qiskit_qnn.training.state import Settings

#: A new model, one that ``warm_start`` takes further, or a call of ``partial_fit``.
Stage = Literal["first", "further", "partial"]

_MANY_ROWS, _VERY_MANY_ROWS = 1000, 4000
_STEADY_RATE = 0.03
# A trial takes this share of the steps of a whole fit on exact.
_TRIAL_SHARE = 0.4
_FEWEST_STEPS = 30
# On fewer rows, Gauss-Newton can't tell whether a step helped, and Adam does far better.
_FEWEST_ROWS_TO_SOLVE = 4
# Below this, shot noise in the outputs would bias the loss's derivative.
_FEWEST_OUTPUT_SHOTS = 64
_MOST_VALIDATION_ROWS_ON_A_DEVICE = 64


@dataclass(frozen=True)
class Choice:
    """A fit's resolved model and settings: the user's where given, and otherwise our choices."""

    recipe: Recipe
    n_qubits: int
    n_layers: int
    settings: Settings
    initial_slopes: float
    scaler: Scaler
    target_scale: TargetScale | None
    trial: TrialResult | None = None


#: ``choose``, or a function like it. The last argument is the model that trains on, if any.
Chooser = Callable[[Keywords, Data, Backend, Stage, Setup | None], Choice]


def choose(
    keywords: Keywords, data: Data, backend: Backend, stage: Stage, previous: Setup | None
) -> Choice:
    """Fill in every setting that the keywords leave out."""
    # The trials train problems, and a problem is prepared by this function.
    from qiskit_qnn.planning.race import select

    recipe = RECIPES[keywords.protocol]
    if previous and previous.architecture.recipe.name == recipe.name:
        recipe = previous.architecture.recipe
    if keywords.label_smoothing is not None:
        recipe = replace(recipe, label_smoothing=keywords.label_smoothing)
    settings = _settings(keywords, recipe, data.shape, backend, stage)
    keywords = _with_implied(keywords, data, is_new=previous is None)
    if previous:
        return _as_before(keywords, data, recipe, settings, previous)
    candidate, scaling, trial = select(keywords, data, recipe, more_to_come=stage == "partial")
    settings = replace(settings, alpha=candidate.alpha)
    # A deep, narrow circuit is slow to settle, and cheap to simulate.
    is_slow_to_settle = candidate.n_layers >= 4 and candidate.n_qubits <= 4
    if is_slow_to_settle and settings.max_steps and not (keywords.max_steps or backend.is_costly):
        settings = replace(settings, max_steps=2 * settings.max_steps)
    size = candidate.n_qubits, candidate.n_layers
    return Choice(recipe, *size, settings, candidate.initial_slopes, *scaling, trial)


def _with_implied(keywords: Keywords, data: Data, is_new: bool) -> Keywords:
    """Fill in the keywords that the encoding and ansatz imply, so that no trial chooses them."""
    implied: dict[str, Any] = {}
    if keywords.loads_amplitudes:
        implied["feature_range"] = None
    if keywords.ansatz is None and is_new:
        implied["n_layers"] = keywords.n_layers or 1
    if keywords.encoding == "amplitude" and not isinstance(keywords.ansatz, QuantumCircuit):
        implied["n_qubits"] = n_qubits = keywords.n_qubits or qubits_for(data.shape.features)
        if keywords.ansatz is None:
            implied["ansatz"] = QuantumCircuit(n_qubits)
    return replace(keywords, **implied)


def _as_before(
    keywords: Keywords, data: Data, recipe: Recipe, settings: Settings, previous: Setup
) -> Choice:
    """The choice for a warm start or ``partial_fit``: the fitted model's, with a new schedule."""
    noise = _given(keywords.feature_noise, previous.settings.feature_noise)
    settings = replace(
        settings,
        alpha=_given(keywords.alpha, previous.settings.alpha),
        feature_noise=0.0 if optimizer_class(settings.optimizer).needs_fixed_loss else noise,
    )
    return Choice(
        recipe,
        given_width(keywords, data) or previous.architecture.n_qubits,
        keywords.n_layers or previous.architecture.n_layers,
        settings,
        previous.initial_slopes,
        previous.scaler.including(data),
        previous.target_scale and previous.target_scale.including(data.y),
        previous.trial,
    )


def trial_settings(keywords: Keywords, shape: TableShape, alpha: float) -> Settings:
    """The settings of a trial: a shortened Adam fit on ``exact``, whatever the real fit uses."""
    return Settings(
        optimizer="adam",
        learning_rate=_new_model_rate(shape),
        final_rate_fraction=0.05,
        momentum=0.9,
        batch_size=_usual_batch(shape, is_costly=False),
        batch_rule="at most",
        epochs=None,
        max_steps=round(_TRIAL_SHARE * _steps(shape, is_costly=False)),
        shots=0,
        output_shots=0,
        validation_fraction=0.0,
        validates_every_step=False,
        patience=None,
        alpha=alpha,
        feature_noise=keywords.feature_noise or 0.0,
    )


def _new_model_rate(shape: TableShape) -> float:
    """Adam's rate for a new model on ``exact``. A step moves an angle by up to √features × it."""
    return min(0.1, max(_STEADY_RATE, 0.3 / math.sqrt(shape.features)))


def _usual_batch(shape: TableShape, is_costly: bool) -> int:
    return 64 if shape.rows >= (_VERY_MANY_ROWS if is_costly else _MANY_ROWS) else 32


def _optimizer(keywords: Keywords, recipe: Recipe, backend: Backend, stage: Stage) -> str:
    """The optimizer's name. With shots it is Gauss-Newton, unless the call implies descent."""
    expects_descent = (
        keywords.learning_rate is not None
        or keywords.momentum is not None
        or (keywords.batch_size or _FEWEST_ROWS_TO_SOLVE) < _FEWEST_ROWS_TO_SOLVE
        or recipe.name == "textbook"
        or stage == "partial"
    )
    wants_few_steps = backend.has_shot_noise and not expects_descent
    return keywords.optimizer or ("gauss_newton" if wants_few_steps else "adam")


def _steps(shape: TableShape, is_costly: bool) -> int:
    """Adam's default number of steps."""
    if not is_costly:
        return min(4000, 600 + shape.rows // 2)
    detail = shape.rows * max(2, shape.targets) * math.sqrt(shape.features) / 300
    steps = _FEWEST_STEPS + round(detail + max(0, shape.rows - _MANY_ROWS) / 6)
    # Getting a value right takes longer than getting its side of a boundary right.
    return min(2000, steps * (2 if shape.is_regression else 1))


def _settings(
    keywords: Keywords, recipe: Recipe, shape: TableShape, backend: Backend, stage: Stage
) -> Settings:
    """Resolve the schedule.

    No other setting depends on a given length, so two short fits equal one long one.
    """
    name, is_costly = _optimizer(keywords, recipe, backend, stage), backend.is_costly
    optimizer, steps = optimizer_class(name), _steps(shape, is_costly)
    # A short schedule has to take long strides, and can't wait for momentum to build.
    is_short = is_costly and shape.rows < _MANY_ROWS
    rate = max(0.04, 0.15 * math.sqrt(_FEWEST_STEPS / steps)) if is_costly else _STEADY_RATE
    if (name, stage, recipe.name) == ("adam", "first", "default") and not is_costly:
        rate = _new_model_rate(shape)
    rate, steps = rate * optimizer.rate_factor, math.ceil(steps * optimizer.steps_factor)
    if shape.is_regression or recipe.binary_head == "offset":
        rate = min(rate, optimizer.highest_rate_on_squared_error)
    if stage != "first":  # Gentle, so as to keep what has been learnt.
        rate, steps = rate / (8 if is_short else 3), steps // 3
    is_constant = keywords.learning_rate is not None or stage == "partial"
    epochs = 1 if stage == "partial" else keywords.epochs
    shots, output_shots = _shots(keywords, recipe, shape, backend)
    # The rows that a last, short batch would hold are spread over the others.
    n_batches = max(1, shape.rows // _usual_batch(shape, is_costly))
    batch_size = keywords.batch_size or math.ceil(shape.rows / n_batches)
    if optimizer.needs_fixed_loss:
        _require_fixed_loss(name, backend, stage)
        batch_size = shape.rows
    return Settings(
        optimizer=name,
        learning_rate=keywords.learning_rate or rate,
        final_rate_fraction=1.0 if is_constant else 0.1 if is_short else 0.01,
        momentum=_given(keywords.momentum, 0.7 if is_short else 0.9),
        batch_size=batch_size,
        batch_rule=recipe.batch_rule,
        epochs=epochs,
        max_steps=keywords.max_steps or (None if epochs else steps),
        shots=shots,
        output_shots=output_shots,
        validation_fraction=0 if stage == "partial" else _validation(keywords, shape, backend),
        validates_every_step=is_costly or recipe.always_validates_every_step,
        patience=keywords.patience,
        alpha=keywords.alpha or 0.0,
        feature_noise=0.0 if optimizer.needs_fixed_loss else keywords.feature_noise or 0.0,
        groups_shifts=recipe.shot_rule == "few",
    )


def _require_fixed_loss(name: str, backend: Backend, stage: Stage) -> None:
    """Refuse shots and ``partial_fit`` for an optimizer that needs the same loss at every step."""
    if backend.has_shot_noise:
        raise ConfigError(
            f"optimizer={name!r} compares losses exactly, and {backend.name!r} has shot noise. "
            "Use backend='exact', or another optimizer."
        )
    if stage == "partial":
        raise ConfigError(
            f"optimizer={name!r} needs all the rows in every step, so it can't do partial_fit. "
            "Use fit, or another optimizer."
        )


def _shots(
    keywords: Keywords, recipe: Recipe, shape: TableShape, backend: Backend
) -> tuple[int, int]:
    """Shots for each shifted circuit, and for each row's outputs."""
    if not backend.has_shot_noise:
        return 0, 0
    given = keywords.shots or backend.shots
    if recipe.shot_rule == "equal":
        return given or DEFAULT_SHOTS, given or DEFAULT_SHOTS
    ample = 1 if shape.rows < _MANY_ROWS else 2
    shots = given or 8 * ample
    return shots, shots * math.ceil(_FEWEST_OUTPUT_SHOTS * ample**2 / shots)


def _validation(keywords: Keywords, shape: TableShape, backend: Backend) -> float:
    """The validation fraction. It is 0 unless given, or needed for patience or a device's drift."""
    if keywords.validation_fraction is not None:
        return keywords.validation_fraction
    if backend.is_device:
        return min(0.1, _MOST_VALIDATION_ROWS_ON_A_DEVICE / shape.rows)
    return 0.1 if keywords.patience else 0.0


def _given(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value
