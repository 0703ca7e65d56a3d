"""What an optimizer knows when it chooses a fit's schedule, and the usual choice.

Where circuits are cheap the usual schedule is long. Where they are costly it is short: few steps
of few shots, which is enough because the gradient is unbiased.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.data import TableShape
from qiskit_qnn.training.state import Settings

#: A new model, one that ``warm_start`` takes further, or a call of ``partial_fit``.
Stage = Literal["first", "further", "partial"]

_MANY_ROWS, _VERY_MANY_ROWS = 1000, 4000
_STEADY_RATE = 0.03
_FEWEST_STEPS = 30
# Below this, shot noise in the outputs would bias the loss's derivative.
_FEWEST_OUTPUT_SHOTS = 64
_MOST_VALIDATION_ROWS_ON_A_DEVICE = 64
# A step's rows are capped, and so are the numbers in its Jacobian.
_MOST_ROWS, _MOST_JACOBIAN_NUMBERS = 4096, 2**24


class Asked(NamedTuple):
    """The parts of a schedule that the user, or a budget, has fixed. The others are None."""

    learning_rate: float | None = None
    momentum: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    max_steps: int | None = None
    shots: int | None = None
    validation_fraction: float | None = None
    patience: int | None = None


@dataclass(frozen=True)
class Outline:
    """A fit whose model is chosen, but not yet its schedule."""

    architecture: Architecture
    shape: TableShape
    #: The distinct rows that the model will have trained on, in this call and earlier ones.
    rows_seen: int
    backend: Backend
    stage: Stage
    asked: Asked
    alpha: float
    feature_noise: float
    #: Runs a simulated trial, and counts the Gauss-Newton steps that take its loss nearly to the
    #: end. It gives None if the model is too wide or too slow to simulate.
    difficulty: Callable[[], int | None]

    @property
    def most_rows(self) -> int:
        """The most rows that one step should take."""
        architecture = self.architecture
        per_row = architecture.head.n_outputs * architecture.model.lowered.angles.n_slots
        fitting = _MOST_JACOBIAN_NUMBERS // max(1, architecture.n_models * per_row)
        return min(self.shape.rows, _MOST_ROWS, max(64, fitting))


def usual_schedule(name: str, outline: Outline, rate: float, steps_factor: float = 1.0) -> Settings:
    """The schedule of many small steps, with a new model's ``rate`` and a multiple of Adam's steps.

    Whatever was asked for is obeyed. No other setting depends on a given length, so two short fits
    equal one long one.
    """
    shape, stage, asked = outline.shape, outline.stage, outline.asked
    architecture, is_costly = outline.architecture, outline.backend.is_costly
    # A short schedule has to take long strides, and can't wait for momentum to build.
    is_short = is_costly and shape.rows < _MANY_ROWS
    steps = math.ceil(usual_steps(shape, is_costly) * steps_factor)
    if stage != "first":  # Gentle, so as to keep what has been learnt.
        rate, steps = rate / (8 if is_short else 3), steps // 3
    elif architecture.n_layers >= 4 and architecture.n_qubits <= 4 and not is_costly:
        steps *= 2  # A deep, narrow circuit is slow to settle, and cheap to simulate.
    is_constant = asked.learning_rate is not None or stage == "partial"
    epochs = 1 if stage == "partial" else asked.epochs
    shots, output_shots = _shots(outline)
    # The rows that a last, short batch would hold are spread over the others.
    n_batches = max(1, shape.rows // usual_batch(shape, is_costly))
    return Settings(
        optimizer=name,
        learning_rate=rate if asked.learning_rate is None else asked.learning_rate,
        final_rate_fraction=1.0 if is_constant else 0.1 if is_short else 0.01,
        momentum=(0.7 if is_short else 0.9) if asked.momentum is None else asked.momentum,
        batch_size=asked.batch_size or math.ceil(shape.rows / n_batches),
        batch_rule=architecture.recipe.batch_rule,
        epochs=epochs,
        max_steps=asked.max_steps or (None if epochs else steps),
        shots=shots,
        output_shots=output_shots,
        validation_fraction=_validation_fraction(outline),
        validates_every_step=is_costly or architecture.recipe.always_validates_every_step,
        patience=asked.patience,
        alpha=outline.alpha,
        feature_noise=outline.feature_noise,
        groups_shifts=architecture.recipe.shot_rule == "few",
    )


def usual_rate(outline: Outline) -> float:
    """A rate that is safe for Adam. Other optimizers take a multiple of it."""
    if not outline.backend.is_costly:
        return _STEADY_RATE
    return max(0.04, 0.15 * math.sqrt(_FEWEST_STEPS / usual_steps(outline.shape, is_costly=True)))


def new_model_rate(shape: TableShape) -> float:
    """Adam's rate for a new model on ``exact``. A step moves an angle by up to √features × it."""
    return min(0.1, max(_STEADY_RATE, 0.3 / math.sqrt(shape.features)))


def usual_steps(shape: TableShape, is_costly: bool) -> int:
    """Adam's number of steps."""
    if not is_costly:
        return min(4000, 600 + shape.rows // 2)
    detail = shape.rows * max(2, shape.targets) * math.sqrt(shape.features) / 300
    steps = _FEWEST_STEPS + round(detail + max(0, shape.rows - _MANY_ROWS) / 6)
    # Getting a value right takes longer than getting its side of a boundary right.
    return min(2000, steps * (2 if shape.is_regression else 1))


def usual_batch(shape: TableShape, is_costly: bool) -> int:
    """About how many rows a batch holds."""
    return 64 if shape.rows >= (_VERY_MANY_ROWS if is_costly else _MANY_ROWS) else 32


def _shots(outline: Outline) -> tuple[int, int]:
    """Shots for each shifted circuit, and for each row's outputs."""
    if not outline.backend.has_shot_noise:
        return 0, 0
    if outline.architecture.recipe.shot_rule == "equal":
        shots = outline.asked.shots or DEFAULT_SHOTS
        return shots, shots
    ample = 1 if outline.shape.rows < _MANY_ROWS else 2
    shots = outline.asked.shots or 8 * ample
    return shots, shots * math.ceil(_FEWEST_OUTPUT_SHOTS * ample**2 / shots)


def _validation_fraction(outline: Outline) -> float:
    """Hold out rows only if that was asked for, or to watch patience or a device's drift."""
    if outline.stage == "partial":
        return 0
    if outline.asked.validation_fraction is not None:
        return outline.asked.validation_fraction
    if outline.backend.is_device:
        return min(0.1, _MOST_VALIDATION_ROWS_ON_A_DEVICE / outline.shape.rows)
    return 0.1 if outline.asked.patience else 0.0
