"""The classifier of Piotr Gawron's talk "Quantum neural networks: a practical approach"."""

import math
from typing import Any

from qiskit_qnn.estimators.classifier import QNNClassifier

TEXTBOOK: dict[str, Any] = {
    "protocol": "textbook",
    "encoding": "angle",
    "feature_range": (0.0, 2 * math.pi),
    "ansatz": "strongly_entangling",
    "n_layers": 3,
    "multiclass": "ovr",
    "optimizer": "nesterov",
    "learning_rate": 0.01,
    "momentum": 0.9,
    "batch_size": 5,
    "epochs": 20,
    "validation_fraction": 0.2,
    "alpha": 0.0,
}


def textbook_classifier(**keywords: Any) -> QNNClassifier:
    """A ``QNNClassifier`` with the textbook's settings, less those that you pass.

    It has one qubit per feature, and a binary model per class whose output is ⟨Z₀⟩ + b, trained
    on the squared error against ±1 and validated after every batch.

    >>> textbook_classifier(multiclass="ovo", optimizer="adam").n_layers
    3
    """
    return QNNClassifier(**{**TEXTBOOK, **keywords})
