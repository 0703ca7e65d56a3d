"""Choosing what the user left out, from the data's shape and from whether there are shots."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend
from qiskit_qnn.estimators.architecture import Architecture
from qiskit_qnn.estimators.keywords import Keywords, OptimizerName

Stage = Literal["first", "further", "partial"]

T = dict(
    q=None,
    L=None,
    steps=None,
    batch=None,
    lr=None,
    alpha=None,
    W=0.3,
    rot=0.3,
    head=0.1,
    hp=0.1,
    rp=0.0,
    shots=8,
    out=64,
    mom=None,
    final=None,
    val=None,
)

# Each rule's learning rate, as a multiple of Adam's.
_RATE_FACTORS = {"adam": 1.0, "sgd": 10.0, "nesterov": 1.5, "adagrad": 6.0}


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    #: Classes, or targets.
    targets: int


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
    elif circuits:
        n_qubits = circuits[0].num_qubits
    else:
        n_qubits = T["q"] or 4
    if keywords.encoding == "reuploading":
        n_layers = T["L"] or 2
    else:
        n_layers = 1 if isinstance(keywords.ansatz, QuantumCircuit) else 3
    return keywords.n_qubits or n_qubits, keywords.n_layers or n_layers


def choose_settings(keywords: Keywords, shape: Shape, backend: Backend, stage: Stage) -> Settings:
    """Nothing else depends on ``epochs`` or ``max_steps``, so two short fits equal a long one."""
    frugal = backend.samples
    rate = T["lr"] or (0.12 if frugal else 0.03)
    steps = T["steps"] or (30 if frugal else 1200)
    if stage != "first":
        rate, steps = rate / 4, steps // 3
    shots = output_shots = 0
    if frugal and keywords.protocol == "textbook":
        shots = output_shots = keywords.shots or backend.shots or DEFAULT_SHOTS
    elif frugal:
        shots = keywords.shots or backend.shots or T["shots"]
        output_shots = shots * math.ceil(T["out"] / shots)
    validation = 0.1 if keywords.patience else (T["val"] or 0)
    constant = keywords.learning_rate is not None or stage == "partial"
    epochs, max_steps = keywords.epochs, keywords.max_steps
    if stage == "partial":
        epochs = 1
    return Settings(
        optimizer=keywords.optimizer,
        learning_rate=keywords.learning_rate or rate * _RATE_FACTORS[keywords.optimizer],
        final_share=1.0 if constant else T["final"] or (0.1 if frugal else 0.01),
        momentum=_given(
            keywords.momentum,
            T["mom"] or (0.7 if frugal and keywords.protocol != "textbook" else 0.9),
        ),
        batch_size=keywords.batch_size or T["batch"] or 32,
        epochs=epochs,
        max_steps=max_steps or (None if epochs else steps),
        shots=shots,
        output_shots=output_shots,
        validation_fraction=0
        if stage == "partial"
        else _given(keywords.validation_fraction, validation),
        patience=keywords.patience,
        alpha=_given(keywords.alpha, T["alpha"] or 3.0),
    )


def _given(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value


def draw_weights(architecture: Architecture, rng: np.random.Generator) -> Floats:
    """Where training starts, (models, weights)."""
    n_models, head = architecture.n_models, architecture.head
    shape = (n_models, architecture.n_circuit_weights)
    slopes, first_offsets = architecture.upload_weights()
    if architecture.protocol == "textbook":
        circuit = rng.uniform(0, 1, shape)
    else:
        # On the equator, a qubit's Z responds most to its features.
        circuit = rng.normal(np.pi / 2 * first_offsets, np.where(slopes, T["W"], T["rot"]), shape)
    matrix = rng.normal(0, T["head"], (n_models, head.n_weights - head.n_scores))
    return np.hstack([circuit, matrix, np.zeros((n_models, head.n_scores))])


def penalty_shares(architecture: Architecture) -> Floats:
    """How much of ``alpha`` each weight bears."""
    head, (slopes, _) = architecture.head, architecture.upload_weights()
    circuit = np.where(slopes, 1.0, 1.0 if head.bias_only else T["rp"])
    return np.concatenate(
        [circuit, np.full(head.n_weights - head.n_scores, T["hp"]), np.zeros(head.n_scores)]
    )
