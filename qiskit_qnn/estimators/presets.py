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
    """Make a ``QNNClassifier`` with the settings of Piotr Gawron's textbook model.

    Each feature is scaled to [0, 2π] and turns a qubit of its own, and 3 strongly entangling
    layers follow. There is a binary model for each class, whose output is ⟨Z₀⟩ + b. It is trained
    on the squared error against ±1, by Nesterov's method, for 20 epochs in batches of 5. A fifth
    of the rows are held out, and are scored after every batch.

    Parameters
    ----------
    **keywords
        Any of ``QNNClassifier``'s keywords. They take the place of the textbook's settings.

    Returns
    -------
    QNNClassifier
        The estimator, not yet fitted.

    Examples
    --------
    >>> from qiskit_qnn import textbook_classifier
    >>> model = textbook_classifier(multiclass="ovo", optimizer="adam")
    >>> model.n_layers, model.optimizer
    (3, 'adam')
    """
    return QNNClassifier(**{**TEXTBOOK, **keywords})
