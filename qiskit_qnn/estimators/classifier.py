"""``QNNClassifier``."""

import math
from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.resolve import BackendLike
from qiskit_qnn.circuits.observables import Observable
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.labels import in_form, label_form, plain_labels
from qiskit_qnn.training.data import LabelForm
from qiskit_qnn.training.fitted import Setup
from qiskit_qnn.training.keywords import (
    Ansatz,
    Encoding,
    HeadKind,
    InputParams,
    Keywords,
    Multiclass,
    Protocol,
    Seed,
)
from qiskit_qnn.training.multiclass import decision, probabilities


class QNNClassifier(ClassifierMixin, BaseQNN):
    """A quantum neural network classifier.

    Features enter a small parameterized circuit, and a linear head turns its expectation values
    into class scores. A setting left as None is chosen at ``fit``, and can be read afterwards
    with a trailing underscore, as ``n_qubits_``. The size, ``alpha`` and ``initial_slopes`` are
    chosen by short simulated trials inside the training rows, the same on every backend.

    Parameters
    ----------
    encoding : "reuploading", "angle", "amplitude" or QuantumCircuit
        Trainable affine angles in every layer; one ``rx`` per feature; the row, padded and
        normalised, as the state; or your own circuit.
    ansatz : "linear", "strongly_entangling", "separable", QuantumCircuit or None
        One layer, which is repeated ``n_layers`` times on ``n_qubits`` qubits. Your own may
        upload the features again. With None, the encoding is the whole model.
    input_params : list of Parameter
        The parameters of your circuits that are features, in column order. All others are
        weights. By default they are all of the encoding's, by the numbers in their names.
    feature_range : (low, high) or None
        What "angle" and your own encoding scale features to. None leaves them as they are.
    observables : SparsePauliOp or a list of them
        What the head reads: by default, Z on each qubit.
    initial_weights : array
        The circuit's weights, or those and the head's; once, or for each binary model.
    head : "linear" or "bitstrings"
        The second is ``VQC``'s, and has no classical weights: class k's probability is that of
        the outcomes whose number, modulo the classes, is k.
    multiclass : "softmax", "ovr" or "ovo"
        One circuit for all classes, or a binary model per class or per pair.
    protocol : "default" or "textbook"
        The head, loss and starting weights. See ``textbook_classifier``.
    optimizer : "adam", "sgd", "nesterov", "adagrad", "spsa", "lbfgs" or "gauss_newton"
        By default the last where there are shots, and otherwise Adam.
        ``momentum`` is Nesterov's m or Adam's β₁. A ``learning_rate`` that you give stays
        constant; one that is chosen decays.
    batch_size, epochs, max_steps : int
        Training ends at whichever of the last two is given and comes first.
    shots, predict_shots : int
        Per shifted circuit in training, and per row in prediction, in each measurement basis.
    validation_fraction, patience
        The share of rows held out to pick the best weights, and the epochs without progress on
        them after which to stop.
    alpha : float
        The L2 penalty, divided by the number of rows.
    feature_noise : float
        The standard deviation of noise on the scaled features, in training only. By default 0.
    label_smoothing : float
        The part of each target that goes to all classes alike. By default 0.
    initial_slopes : float
        The standard deviation of the features' starting weights. Larger ones find wavier shapes.
    budget_seconds, budget_shots : float, int
        Plan this fit to spend at most so much; the entry's cap still holds above it.
    class_weight, warm_start, verbose, random_state
        As in scikit-learn. One ``random_state`` repeats a run, shots included.
    backend : None, str, dict or BackendV2
        The default in backends.toml, an entry's name, an entry's keys, or a Qiskit backend.
    checkpoint : path
        A folder to resume from and write to. Paid backends always have one.

    Attributes
    ----------
    weights_ : array of shape (models, weights)
        Each model's circuit weights, in the order of ``w`` in ``circuit_``, then its head's.
    n_weights_ : WeightCounts
        How many weights are gate angles (``.circuit``), and how many are ``.classical``.
    scaler_, head_
        What comes before and after the circuit: ``scaler_.transform(X)``, and a ``FittedHead``.
    history_ : list of dict
        Per step: loss, validation score and loss, gradient norm, shots and job id.
    trial_score_ : float or None
        The chosen model's accuracy in its short trials, or None if none was made.
    usage_ : Usage
        The jobs, circuits, shots and QPU seconds of the latest fit.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> QNNClassifier(backend="exact", random_state=0).fit(X, y).predict(X[[0, 100, 170]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        *,
        encoding: Encoding = "reuploading",
        ansatz: Ansatz = "linear",
        input_params: InputParams = None,
        feature_range: tuple[float, float] | None = (0.0, math.pi),
        n_qubits: int | None = None,
        n_layers: int | None = None,
        observables: Observable | Sequence[Observable] | None = None,
        initial_weights: ArrayLike | None = None,
        head: HeadKind = "linear",
        multiclass: Multiclass = "softmax",
        protocol: Protocol = "default",
        class_weight: Literal["balanced"] | dict[Any, float] | None = None,
        optimizer: str | None = None,
        learning_rate: float | None = None,
        momentum: float | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shots: int | None = None,
        predict_shots: int | None = None,
        validation_fraction: float | None = None,
        patience: int | None = None,
        alpha: float | None = None,
        feature_noise: float | None = None,
        label_smoothing: float | None = None,
        initial_slopes: float | None = None,
        budget_seconds: float | None = None,
        budget_shots: int | None = None,
        warm_start: bool = False,
        verbose: int = False,
        random_state: Seed = None,
        backend: BackendLike = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> None:
        super().__init__(
            encoding=encoding,
            ansatz=ansatz,
            input_params=input_params,
            feature_range=feature_range,
            n_qubits=n_qubits,
            n_layers=n_layers,
            observables=observables,
            initial_weights=initial_weights,
            optimizer=optimizer,
            learning_rate=learning_rate,
            momentum=momentum,
            batch_size=batch_size,
            epochs=epochs,
            max_steps=max_steps,
            shots=shots,
            predict_shots=predict_shots,
            validation_fraction=validation_fraction,
            patience=patience,
            alpha=alpha,
            feature_noise=feature_noise,
            initial_slopes=initial_slopes,
            budget_seconds=budget_seconds,
            budget_shots=budget_shots,
            warm_start=warm_start,
            verbose=verbose,
            random_state=random_state,
            backend=backend,
            checkpoint=checkpoint,
        )
        self.head = head
        self.multiclass = multiclass
        self.protocol = protocol
        self.class_weight = class_weight
        self.label_smoothing = label_smoothing

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """One more epoch, on these rows. The first call fixes the scaling and ``classes``."""
        if isinstance(self.class_weight, str):
            raise ConfigError("partial_fit sees too few rows to balance: give class_weight a dict.")
        fit = self.plan_fit(X, y, sample_weight, partial=True, classes=classes)
        return self.run_fit(fit, X, y, sample_weight)

    def decision_function(self, X: ArrayLike) -> Floats:
        """Scores whose largest wins, (rows, classes). With two classes, the second's margin."""
        return self._predict(X, lambda scores: decision(self._fitted.setup.architecture, scores))

    def predict_proba(self, X: ArrayLike) -> Floats:
        """(rows, classes), summing to 1, and largest for the class that ``predict`` gives."""
        return self._predict(
            X, lambda scores: probabilities(self._fitted.setup.architecture, scores)
        )

    def predict(self, X: ArrayLike) -> Any:
        """Each row's class, in the form that ``fit`` was given: plain, or one-hot."""

        def winners(scores: Floats) -> NDArray[Any]:
            decided = decision(self._fitted.setup.architecture, scores)
            index = 1 * (decided > 0) if decided.ndim == 1 else decided.argmax(axis=1)
            labels: NDArray[Any] = self.classes_[index]
            return labels

        labels = self._predict(X, winners)
        return in_form(labels, len(self.classes_), self._fitted.setup.label_form)

    def _plain_targets(self, y: Any, classes: Any) -> tuple[Any, Any, LabelForm]:
        labels = plain_labels(y)
        if labels is y or labels.ndim > 1:
            return labels, classes, "plain"
        return labels, np.arange(np.shape(y)[1]), label_form(y)

    def _read_targets(
        self,
        y: NDArray[Any],
        weights: Floats,
        keywords: Keywords,
        previous: Setup | None,
        classes: Any,
    ) -> tuple[NDArray[Any], Floats, NDArray[Any]]:
        check_classification_targets(y)
        found = np.unique(y if classes is None else classes)
        if previous is not None and previous.classes is not None:
            if classes is not None and not np.array_equal(found, previous.classes):
                raise DataError(f"classes={found} differs from the fitted {previous.classes}.")
            found = previous.classes
        if unknown := set(np.unique(y).tolist()) - set(found.tolist()):
            raise DataError(f"y holds the class {unknown.pop()!r}, which isn't among {found}.")
        labels = np.searchsorted(found, y)
        if keywords.class_weight is not None:
            weights = weights * _class_weights(keywords.class_weight, found, y, weights)[labels]
        is_whole = previous is None and classes is None
        if len(found) < 2 or (is_whole and len(np.unique(labels[weights > 0])) == 1):
            raise DataError(
                "y holds one class only, and a classifier needs at least two. If more come in "
                "later batches, list them all in partial_fit's classes."
            )
        return labels, weights, found


def _class_weights(setting: Any, classes: NDArray[Any], y: NDArray[Any], weights: Floats) -> Floats:
    if setting != "balanced":
        # Not compute_class_weight, which takes the label "1" for the number.
        names = classes.tolist()
        strays = [name for name in setting if name not in names]
        if strays and any(name not in setting for name in names):
            raise ConfigError(f"class_weight names {strays[0]!r}, which isn't among {names}.")
        return np.array([setting.get(name, 1.0) for name in names])
    totals = np.bincount(np.searchsorted(classes, y), weights, len(classes))
    balanced: Floats = weights.sum() / len(classes) / np.where(totals > 0, totals, np.inf)
    return balanced
