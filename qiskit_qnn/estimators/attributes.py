"""The public attributes of a fitted estimator."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.arrays import Floats
from qiskit_qnn.training.architecture import Architecture
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.multiclass import margins


class WeightCounts(NamedTuple):
    """How many of a model's weights are of each kind, over all its binary models.

    Attributes
    ----------
    circuit : int
        Plain gate angles, and all the weights of circuits that you wrote.
    classical : int
        The feature mixing of ``encoding="reuploading"``, and the head.

    Examples
    --------
    >>> from qiskit_qnn.estimators.attributes import WeightCounts
    >>> str(WeightCounts(circuit=24, classical=72))
    '96, of which 72 (75%) are classical'
    """

    circuit: int
    classical: int

    @classmethod
    def of(cls, architecture: Architecture) -> Self:
        """Count the weights of a model with this architecture."""
        classical = architecture.assembly.n_mixing_weights + architecture.head.n_weights
        n_models = architecture.n_models
        return cls(n_models * (architecture.n_weights - classical), n_models * classical)

    def __str__(self) -> str:
        total = self.circuit + self.classical
        return (
            f"{total:,}, of which {self.classical:,} ({self.classical / total:.0%}) are classical"
        )


@dataclass(frozen=True, eq=False)
class FittedHead:
    """The map from a circuit's outputs to scores: ``outputs @ coef.T + intercept``.

    Attributes
    ----------
    observables : list of SparsePauliOp, or None
        The outputs are their expectation values. With ``head="bitstrings"`` there are none, and
        output k is the probability of the outcomes whose number, modulo the outputs, is k.
    coef : array of shape (scores, outputs)
        A row for each class or target, or one for two classes. With ``ovr`` and ``ovo``, row m is
        for the outputs of binary model m.
    intercept : array of shape (scores,)

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from qiskit_qnn import QNNClassifier
    >>> model = QNNClassifier(encoding="amplitude", n_layers=1, max_steps=1, backend="exact")
    >>> model.fit(*load_iris(return_X_y=True)).head_.coef.shape
    (3, 2)
    """

    observables: list[SparsePauliOp] | None
    coef: Floats
    intercept: Floats

    @classmethod
    def of(cls, architecture: Architecture, weights: Floats) -> Self:
        """Read the coefficients and the intercepts off a model with these weights."""
        head = architecture.head
        # The head is affine, so its scores at 0 and at each unit vector say all about it.
        outputs = np.eye(head.n_outputs + 1, head.n_outputs, k=-1)
        scores = head.scores(
            weights[:, architecture.n_circuit_weights :], np.tile(outputs, (len(weights), 1, 1))
        )
        has_margins = architecture.multiclass in ("ovr", "ovo") or (
            architecture.multiclass and architecture.n_targets == 2
        )
        columns = margins(architecture, scores) if has_margins else scores[0]
        return cls(architecture.read_observables(), (columns[1:] - columns[0]).T, columns[0])


def fitted_attributes(fitted: Fitted) -> dict[str, Any]:
    """The public attributes of an estimator that holds this model."""
    setup, state = fitted.setup, fitted.state
    architecture, settings, steps = setup.architecture, setup.settings, int(state.planned.max())
    attributes = {
        "_fitted": fitted,
        "weights_": state.best_weights().copy(),
        "n_weights_": WeightCounts.of(architecture),
        "scaler_": setup.scaler,
        "history_": state.records,
        "usage_": state.usage,
        "n_iter_": state.step,
        "optimizer_": settings.optimizer,
        "n_features_in_": architecture.n_features,
        "n_qubits_": architecture.n_qubits,
        "n_layers_": architecture.n_layers,
        "learning_rate_": settings.learning_rate,
        "momentum_": settings.momentum,
        "batch_size_": settings.batch_size,
        "epochs_": math.ceil(steps / fitted.batches_per_epoch),
        "max_steps_": steps,
        "shots_": settings.shots or None,
        "validation_fraction_": settings.validation_fraction,
        "alpha_": settings.alpha,
        "feature_noise_": settings.feature_noise,
        "initial_slopes_": setup.initial_slopes,
        "trial_score_": setup.trial.score if setup.trial else None,
    }
    if setup.feature_names is not None:
        attributes["feature_names_in_"] = np.array(setup.feature_names, dtype=object)
    if setup.target_scale is not None:
        attributes["target_scaler_"] = setup.target_scale
    if setup.classes is not None:
        attributes["classes_"] = setup.classes
        attributes["label_smoothing_"] = architecture.recipe.label_smoothing
    return attributes
