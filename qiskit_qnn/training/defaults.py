"""Choosing what the user left out, from the data's shape and from what a step costs.

Where circuits are cheap the schedule is long. Where they are costly it is short: few steps of few
shots, which is enough because the gradient is unbiased. docs/models.md tabulates these rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from qiskit import QuantumCircuit

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.training.data import Data, Shape
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.optimizers import optimizer_class
from qiskit_qnn.training.recipes import RECIPES, Recipe
from qiskit_qnn.training.settings import Settings

#: A new model, one that ``warm_start`` takes further, or a call of ``partial_fit``.
Stage = Literal["first", "further", "partial"]

_SOME_ROWS, _MANY_ROWS, _VERY_MANY_ROWS = 300, 1000, 4000
_MOST_QUBITS = 12
_FEWEST_STEPS = 30
# Below this, shot noise in the outputs would bias the loss's derivative.
_FEWEST_OUTPUT_SHOTS = 64
_MOST_VALIDATION_ROWS_ON_A_DEVICE = 64


@dataclass(frozen=True)
class Choice:
    """The user's settings, and ours for those that were left out."""

    recipe: Recipe
    n_qubits: int
    n_layers: int
    settings: Settings


#: ``choose``, or a function like it. The last argument counts all the rows that a model has seen.
Chooser = Callable[[Keywords, Data, Backend, Stage, int], Choice]


def choose(
    keywords: Keywords, data: Data, backend: Backend, stage: Stage, rows_seen: int
) -> Choice:
    """Fill in every setting that the keywords leave out."""
    recipe = RECIPES[keywords.protocol]
    n_qubits, n_layers = _size(keywords, data.shape, backend.is_costly)
    settings = _settings(keywords, recipe, data.shape, backend, stage, rows_seen)
    return Choice(recipe, keywords.n_qubits or n_qubits, keywords.n_layers or n_layers, settings)


def _size(keywords: Keywords, shape: Shape, is_costly: bool) -> tuple[int, int]:
    """Qubits and layers."""
    circuits = [c for c in (keywords.encoding, keywords.ansatz) if isinstance(c, QuantumCircuit)]
    if keywords.encoding == "angle":
        n_qubits = shape.features
    else:
        n_qubits = circuits[0].num_qubits if circuits else _width(shape, is_costly)
    if keywords.encoding == "reuploading":
        return n_qubits, _depth(shape, is_costly)
    return n_qubits, 1 if isinstance(keywords.ansatz, QuantumCircuit) else 3


def _width(shape: Shape, is_costly: bool) -> int:
    """More rows can pin more weights down, and the head needs outputs to tell classes apart."""
    for_rows = 8 if shape.rows >= _MANY_ROWS else 4 if is_costly or shape.rows < _SOME_ROWS else 6
    return max(for_rows, min(_MOST_QUBITS, math.ceil(0.75 * shape.targets)))


def _depth(shape: Shape, is_costly: bool) -> int:
    """Few features tend to need a wavier function of them."""
    deeper = shape.rows >= _MANY_ROWS or shape.features <= 3
    return 2 + deeper + (not is_costly or shape.rows >= _VERY_MANY_ROWS)


def _steps(shape: Shape, is_costly: bool) -> int:
    if not is_costly:
        return min(4000, 600 + shape.rows // 2)
    detail = shape.rows * max(2, shape.targets) * math.sqrt(shape.features) / 300
    steps = _FEWEST_STEPS + round(detail + max(0, shape.rows - _MANY_ROWS) / 6)
    # Getting a value right takes longer than getting its side of a boundary right.
    return min(2000, steps * (2 if shape.is_regression else 1))


def _settings(
    keywords: Keywords, recipe: Recipe, shape: Shape, backend: Backend, stage: Stage, rows_seen: int
) -> Settings:
    """The schedule. Nothing in it follows from its length, so two short fits equal a long one."""
    name, is_costly = keywords.optimizer or "adam", backend.is_costly
    optimizer, steps = optimizer_class(name), _steps(shape, is_costly)
    # A short schedule has to take long strides, and can't wait for momentum to build.
    is_short = is_costly and shape.rows < _MANY_ROWS
    rate = max(0.04, 0.15 * math.sqrt(_FEWEST_STEPS / steps)) if is_costly else 0.03
    rate, steps = rate * optimizer.rate_factor, math.ceil(steps * optimizer.steps_factor)
    if shape.is_regression or recipe.binary_head == "offset":
        rate = min(rate, optimizer.highest_rate_on_squared_error)
    if stage != "first":  # Gentle, so as to keep what has been learnt.
        rate, steps = rate / (8 if is_short else 3), steps // 3
    is_constant = keywords.learning_rate is not None or stage == "partial"
    epochs = 1 if stage == "partial" else keywords.epochs
    shots, output_shots = _shots(keywords, recipe, shape, backend)
    is_large = shape.rows >= (_VERY_MANY_ROWS if is_costly else _MANY_ROWS)
    # The rows that a last, short batch would hold are spread over the others.
    n_batches = max(1, shape.rows // (64 if is_large else 32))
    batch_size = keywords.batch_size or math.ceil(shape.rows / n_batches)
    if optimizer.needs_fixed_loss:
        _require_fixed_loss(name, backend, stage)
        batch_size = shape.rows
    is_noised = not (is_costly or optimizer.needs_fixed_loss) and keywords.encoding == "reuploading"
    noise = _feature_noise(replace(shape, rows=rows_seen)) if is_noised else 0.0
    # Where noise holds the weights back, the penalty has less to do.
    alpha = _given(keywords.alpha, min(6.0, shape.features / 2) / (1 + (noise / 0.35) ** 2))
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
        alpha=alpha,
        feature_noise=noise if alpha else 0.0,
    )


def _require_fixed_loss(name: str, backend: Backend, stage: Stage) -> None:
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


def _feature_noise(shape: Shape) -> float:
    """Noise on the standardised features, against learning a few wide rows by heart.

    A penalty strong enough for that would leave only a linear model. A short schedule ends too
    soon to need it, and in regression it would flatten the fitted function.
    """
    noise = min(0.6, 1.2 * float((shape.features / shape.rows) ** 0.75))
    return noise if noise > 0.05 and not shape.is_regression else 0.0


def _shots(keywords: Keywords, recipe: Recipe, shape: Shape, backend: Backend) -> tuple[int, int]:
    """Shots for each shifted circuit, and for each row's outputs."""
    if not backend.has_shot_noise:
        return 0, 0
    given = keywords.shots or backend.shots
    if recipe.shot_rule == "equal":
        return given or DEFAULT_SHOTS, given or DEFAULT_SHOTS
    ample = 1 if shape.rows < _MANY_ROWS else 2
    shots = given or 8 * ample
    return shots, shots * math.ceil(_FEWEST_OUTPUT_SHOTS * ample**2 / shots)


def _validation(keywords: Keywords, shape: Shape, backend: Backend) -> float:
    """All rows train, unless something has to be watched: the patience, or a device's drift."""
    if keywords.validation_fraction is not None:
        return keywords.validation_fraction
    if backend.is_device:
        return min(0.1, _MOST_VALIDATION_ROWS_ON_A_DEVICE / shape.rows)
    return 0.1 if keywords.patience else 0.0


def _given(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value
