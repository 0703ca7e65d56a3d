"""Choosing what the user left out, from the data's shape and from what a step costs.

Without shots the schedule is long. With them it is frugal: few steps of few shots, which is
enough because the gradient is unbiased. docs/models.md tabulates these rules.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend
from qiskit_qnn.training.architecture import Architecture
from qiskit_qnn.training.keywords import Encoding, Keywords, OptimizerName

#: A new model, one that ``warm_start`` takes further, or a call of ``partial_fit``.
Stage = Literal["first", "further", "partial"]

_SOME_ROWS, _MANY_ROWS, _VERY_MANY_ROWS = 300, 1000, 4000
_MOST_QUBITS = 12
_FEWEST_STEPS = 30
# Below this, shot noise in the outputs would bias the loss's derivative.
_FEWEST_OUTPUT_SHOTS = 64
_MOST_VALIDATION_ROWS_ON_A_DEVICE = 64
# Each rule's learning rate, as a multiple of Adam's.
_RATE_FACTORS = {"adam": 1.0, "sgd": 10.0, "nesterov": 2.0, "adagrad": 5.0}
# Its gradient has no bound, so a rule that doesn't rescale it diverges at higher rates.
_STABLE_ON_SQUARED_ERROR = {"sgd": 0.15, "nesterov": 0.06}


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    #: Classes, or targets.
    targets: int
    is_regression: bool


@dataclass(frozen=True)
class Settings:
    """A schedule with nothing left out. Shots are 0 on an exact backend."""

    optimizer: OptimizerName
    learning_rate: float
    #: The share of the rate that is left at the last step.
    final_share: float
    momentum: float
    batch_size: int
    epochs: int | None
    max_steps: int | None
    shots: int
    output_shots: int
    validation_fraction: float
    patience: int | None
    alpha: float


def choose_size(keywords: Keywords, shape: Shape, backend: Backend) -> tuple[int, int]:
    """Qubits and layers."""
    circuits = [c for c in (keywords.encoding, keywords.ansatz) if isinstance(c, QuantumCircuit)]
    if keywords.encoding == "angle":
        n_qubits = shape.features
    else:
        n_qubits = circuits[0].num_qubits if circuits else _width(shape, backend.has_shot_noise)
    if keywords.encoding == "reuploading":
        n_layers = _depth(shape, backend.has_shot_noise)
    else:
        n_layers = 1 if isinstance(keywords.ansatz, QuantumCircuit) else 3
    return keywords.n_qubits or n_qubits, keywords.n_layers or n_layers


def _width(shape: Shape, frugal: bool) -> int:
    """More rows can pin more weights down, and the head needs outputs to tell classes apart."""
    for_rows = 8 if shape.rows >= _MANY_ROWS else 4 if frugal or shape.rows < _SOME_ROWS else 6
    return max(for_rows, min(_MOST_QUBITS, math.ceil(0.75 * shape.targets)))


def _depth(shape: Shape, frugal: bool) -> int:
    """Few features tend to need a wavier function of them."""
    deeper = shape.rows >= _MANY_ROWS or shape.features <= 3
    return 2 + deeper + (not frugal or shape.rows >= _VERY_MANY_ROWS)


def _steps(shape: Shape, frugal: bool) -> int:
    if not frugal:
        return min(4000, 600 + shape.rows // 2)
    detail = shape.rows * max(2, shape.targets) * math.sqrt(shape.features) / 300
    steps = _FEWEST_STEPS + round(detail + max(0, shape.rows - _MANY_ROWS) / 6)
    # Getting a value right takes longer than getting its side of a boundary right.
    return min(2000, steps * (2 if shape.is_regression else 1))


def choose_settings(keywords: Keywords, shape: Shape, backend: Backend, stage: Stage) -> Settings:
    """Nothing else depends on ``epochs`` or ``max_steps``, so two short fits equal a long one."""
    frugal, steps = backend.has_shot_noise, _steps(shape, backend.has_shot_noise)
    # A short schedule has to take long strides, and can't wait for momentum to build.
    is_short = frugal and shape.rows < _MANY_ROWS
    rate = max(0.04, 0.15 * math.sqrt(_FEWEST_STEPS / steps)) if frugal else 0.03
    rate *= _RATE_FACTORS[keywords.optimizer]
    if shape.is_regression or keywords.protocol == "textbook":
        rate = min(rate, _STABLE_ON_SQUARED_ERROR.get(keywords.optimizer, rate))
    if stage != "first":  # Gentle, so as to keep what has been learnt.
        rate, steps = rate / (8 if is_short else 3), steps // 3
    is_constant = keywords.learning_rate is not None or stage == "partial"
    epochs = 1 if stage == "partial" else keywords.epochs
    shots, output_shots = _shots(keywords, shape, backend)
    is_large = shape.rows >= (_VERY_MANY_ROWS if frugal else _MANY_ROWS)
    # Where jitter holds the weights back, the penalty has less to do.
    jitter = choose_jitter(shape, keywords.encoding, frugal)
    return Settings(
        optimizer=keywords.optimizer,
        learning_rate=keywords.learning_rate or rate,
        final_share=1.0 if is_constant else 0.1 if is_short else 0.01,
        momentum=_given(keywords.momentum, 0.7 if is_short else 0.9),
        batch_size=keywords.batch_size or (64 if is_large else 32),
        epochs=epochs,
        max_steps=keywords.max_steps or (None if epochs else steps),
        shots=shots,
        output_shots=output_shots,
        validation_fraction=0 if stage == "partial" else _validation(keywords, shape, backend),
        patience=keywords.patience,
        alpha=_given(keywords.alpha, min(6.0, shape.features / 2) / (1 + (jitter / 0.35) ** 2)),
    )


def choose_jitter(shape: Shape, encoding: Encoding, frugal: bool) -> float:
    """Noise on the standardised features, against learning a few wide rows by heart.

    A penalty strong enough for that would leave only a linear model. A frugal schedule ends too
    soon to need it, and in regression it would flatten the fitted function.
    """
    if frugal or shape.is_regression or encoding != "reuploading":
        return 0.0
    jitter = min(0.6, 1.2 * float((shape.features / shape.rows) ** 0.75))
    return jitter if jitter > 0.05 else 0.0


def _shots(keywords: Keywords, shape: Shape, backend: Backend) -> tuple[int, int]:
    """Per shifted circuit, and per output."""
    if not backend.has_shot_noise:
        return 0, 0
    given = keywords.shots or backend.shots
    if keywords.protocol == "textbook":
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


def draw_weights(architecture: Architecture, rng: np.random.Generator) -> Floats:
    """Where training starts, (models, weights)."""
    n_models, head = architecture.n_models, architecture.head
    shape = (n_models, architecture.n_circuit_weights)
    if architecture.protocol == "textbook":
        circuit = rng.uniform(0, 1, shape)
    else:
        # Steep slopes find wavy boundaries in few features, but make noise of many.
        slopes, first_offsets = architecture.upload_weights()
        spread = np.where(slopes, max(0.15, 1.5 / architecture.n_features**0.75), 0.3)
        # On the equator, a qubit's Z responds most to its features.
        circuit = rng.normal(np.pi / 2 * first_offsets, spread, shape)
    matrix = rng.normal(0, 0.1, (n_models, head.n_weights - head.n_scores))
    return np.hstack([circuit, matrix, np.zeros((n_models, head.n_scores))])


def penalty_shares(architecture: Architecture) -> Floats:
    """How much of ``alpha`` each weight bears: the features' slopes most, the biases none."""
    head, (slopes, first_offsets) = architecture.head, architecture.upload_weights()
    circuit = np.where(slopes, 1.0, 0.3) * ~first_offsets
    matrix = np.full(head.n_weights - head.n_scores, 0.1)
    return np.concatenate([circuit, matrix, np.zeros(head.n_scores)])
