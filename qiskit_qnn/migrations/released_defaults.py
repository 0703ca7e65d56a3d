"""How release 0.1 filled in the settings that were left out. These rules never change.

Its checkpoints hold most of their settings. But a half-done grid holds only scores, and its other
fits must be trained as those were, or a row would mix two kinds of model.
"""

import math
from typing import Any

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.digests import stored_as
from qiskit_qnn.model.architecture import Recipe
from qiskit_qnn.model.data import Data, TableShape
from qiskit_qnn.model.scaling import Scaler, TargetScale, mean_and_deviation, range_scaler
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.schedule import Choice, Stage
from qiskit_qnn.training.fitted import Setup
from qiskit_qnn.training.state import Settings

_PENALTY = (1.0, 0.3, 0.1)
RECIPES = {
    "default": Recipe("default", "linear", 0.1, "normal", "few", "at least", False, _PENALTY),
    "textbook": Recipe("textbook", "offset", 0.1, "uniform", "equal", "at least", True, _PENALTY),
}
_RATE_FACTORS = {"adam": 1.0, "sgd": 10.0, "nesterov": 2.0, "adagrad": 5.0}
_HIGHEST_RATES_ON_SQUARED_ERROR = {"sgd": 0.15, "nesterov": 0.06}


@stored_as("storage.migrations.released_defaults")
def choose(
    keywords: Keywords, data: Data, backend: Backend, stage: Stage, previous: Setup | None
) -> Choice:
    """Fill in a first fit's settings as release 0.1 did. A grid makes no other kind of fit."""
    n_qubits, n_layers = _size(keywords, data.shape, backend.has_shot_noise)
    return Choice(
        RECIPES[keywords.protocol],
        keywords.n_qubits or n_qubits,
        keywords.n_layers or n_layers,
        _settings(keywords, data.shape, backend),
        initial_slopes(data.shape.features),
        _scaler(keywords, data),
        TargetScale.of(data.y, data.weights) if data.classes is None else None,
    )


def initial_slopes(features: int) -> float:
    """The spread of the starting slopes, which version 1 derived and didn't store."""
    return max(0.15, 1.5 / float(features**0.75))


def feature_noise(rows: int, features: int, encoding: object, is_off: bool) -> float:
    """The noise on the features, which version 1 derived and didn't store."""
    noise = min(0.6, 1.2 * float((features / rows) ** 0.75))
    return noise if noise > 0.05 and encoding == "reuploading" and not is_off else 0.0


def _scaler(keywords: Keywords, data: Data) -> Scaler:
    if keywords.encoding != "reuploading":
        return range_scaler(data.X, keywords.feature_range, data.feature_names, np.inf)
    means, deviations = mean_and_deviation(data.X, data.weights)
    bound = np.full(len(means), 4.0)
    return Scaler(means, np.where(deviations > 0, deviations, np.inf), 0.0, -bound, bound)


def _size(keywords: Keywords, shape: TableShape, has_shots: bool) -> tuple[int, int]:
    own = [
        part for part in (keywords.encoding, keywords.ansatz) if isinstance(part, QuantumCircuit)
    ]
    n_qubits = 8 if shape.rows >= 1000 else 4 if has_shots or shape.rows < 300 else 6
    n_qubits = own[0].num_qubits if own else max(n_qubits, min(12, math.ceil(0.75 * shape.targets)))
    if keywords.encoding != "reuploading":
        n_layers = 1 if isinstance(keywords.ansatz, QuantumCircuit) else 3
        return shape.features if keywords.encoding == "angle" else n_qubits, n_layers
    is_deeper = shape.rows >= 1000 or shape.features <= 3
    return n_qubits, 2 + is_deeper + (not has_shots or shape.rows >= 4000)


def _settings(keywords: Keywords, shape: TableShape, backend: Backend) -> Settings:
    optimizer, has_shots = keywords.optimizer or "adam", backend.has_shot_noise
    is_textbook, is_short = keywords.protocol == "textbook", has_shots and shape.rows < 1000
    steps, rate, shots, output_shots = min(4000, 600 + shape.rows // 2), 0.03, 0, 0
    if has_shots:
        detail = shape.rows * max(2, shape.targets) * math.sqrt(shape.features) / 300
        steps = 30 + round(detail + max(0, shape.rows - 1000) / 6)
        steps = min(2000, steps * (2 if shape.is_regression else 1))
        rate = max(0.04, 0.15 * math.sqrt(30 / steps))
        shots = keywords.shots or backend.shots or (1024 if is_textbook else 8 if is_short else 16)
        output_shots = (
            shots if is_textbook else shots * math.ceil((64 if is_short else 256) / shots)
        )
    rate *= _RATE_FACTORS[optimizer]
    if shape.is_regression or is_textbook:
        rate = min(rate, _HIGHEST_RATES_ON_SQUARED_ERROR.get(optimizer, rate))
    is_off = has_shots or shape.is_regression
    noise = feature_noise(shape.rows, shape.features, keywords.encoding, is_off)
    chosen: dict[str, Any] = {
        "momentum": 0.7 if is_short else 0.9,
        "batch_size": 64 if shape.rows >= (4000 if has_shots else 1000) else 32,
        "max_steps": None if keywords.epochs else steps,
        "validation_fraction": (
            min(0.1, 64 / shape.rows) if backend.is_device else 0.1 * bool(keywords.patience)
        ),
        "alpha": min(6.0, shape.features / 2) / (1 + (noise / 0.35) ** 2),
    }
    given = {name: value for name, value in keywords if name in chosen and value is not None}
    return Settings(
        optimizer=optimizer,
        learning_rate=keywords.learning_rate or rate,
        final_rate_fraction=1.0 if keywords.learning_rate else 0.1 if is_short else 0.01,
        batch_rule="at least",
        epochs=keywords.epochs,
        shots=shots,
        output_shots=output_shots,
        validates_every_step=has_shots or is_textbook,
        patience=keywords.patience,
        feature_noise=0.0 if keywords.alpha == 0 else noise,
        groups_shifts=False,
        **chosen | given,
    )
