"""The parts of ``help()`` that the classifier and the regressor share.

Each is indented to stand inside a class's docstring.

What the classifier and the regressor share: their keywords, checking input, and fitting.

A QNN estimator, alone or at the end of a ``Pipeline``.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_array, validate_data

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.circuits.outputs import Observable
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.fit import Fit, run_to_end
from qiskit_qnn.estimators.trained import TrainedModel
from qiskit_qnn.model.data import Data, LabelForm
from qiskit_qnn.model.roles import require_states
from qiskit_qnn.planning import schedule as defaults
from qiskit_qnn.planning.keywords import (
    Ansatz,
    Encoding,
    InputParams,
    Keywords,
    Seed,
    check_keywords,
)
from qiskit_qnn.planning.schedule import Stage
from qiskit_qnn.training.fitted import Fitted, Setup

SHARED_PARAMETERS = """\
encoding : {"reuploading", "angle", "amplitude"} or QuantumCircuit, default="reuploading"
        How features enter the circuit. "reuploading" gives each qubit, in each layer, an angle
        that is a trained sum of all the features. "angle" is one ``rx`` for each feature, on a
        qubit of its own. "amplitude" pads and normalises a row, and makes it the state.
    ansatz : {"linear", "strongly_entangling", "separable"}, QuantumCircuit or None
        One trainable layer, which is repeated ``n_layers`` times. The named ones are ``rz ry rz``
        on every qubit, followed by a chain of CZ (the default), a ring of CX, or nothing. Your
        own may upload the features again. With None, the encoding is the whole model.
    input_params : list of Parameter or str, optional
        The parameters of your circuits that are features, in column order. All others are
        weights. By default they are all of the encoding's, by the numbers in their names.
    feature_range : (float, float) or None, default=(0, π)
        The range that "angle" and your own encoding scale the features to. None leaves them as
        they are.
    n_qubits : int, optional
        The circuit's width. Your own circuits and "angle" fix it.
    n_layers : int, optional
        The number of layers. For your own ansatz, the default is 1.
    observables : SparsePauliOp or a list of them, optional
        What is measured and passed to the head. By default, Z on each qubit.
    initial_weights : array-like, optional
        Where training starts: the circuit's weights, or a whole row of ``weights_``, or all its
        rows. By default they are random.
    optimizer : {"gauss_newton", "adam", "sgd", "nesterov", "adagrad", "spsa", "lbfgs"}, optional
        The update rule. By default it is "gauss_newton", which needs few jobs, on a backend with
        shots. It is "adam" on "exact", or if you give ``learning_rate``, ``momentum`` or a
        ``batch_size`` under 4.
    learning_rate : float, optional
        The step size. One that you give stays constant, and a chosen one decays.
    momentum : float, optional
        Nesterov's momentum, or Adam's β₁.
    batch_size : int, optional
        The most rows in one step.
    epochs : int, optional
        The number of passes over the training rows.
    max_steps : int, optional
        The most steps to take. With ``epochs`` too, training ends at whichever comes first.
    shots : int, optional
        Shots for each shifted circuit in training, in each measurement basis.
    predict_shots : int, optional
        Shots for each row in prediction, in each measurement basis. By default, 1,024.
    validation_fraction : float, optional
        The fraction of rows that is held out. The model keeps the weights that score best on them.
    patience : int, optional
        Stop after this many epochs without progress on the validation rows.
    alpha : float, optional
        The strength of the L2 penalty on the weights. It is divided by the number of rows.
    feature_noise : float, optional
        The standard deviation of noise that is added to the scaled features in training. By
        default, 0.
    initial_slopes : float, optional
        With "reuploading", the standard deviation of the features' starting weights. Larger
        values find wavier shapes.
    budget_seconds : float, optional
        Plan the fit to spend at most this many QPU seconds, on an IBM device or its rehearsal.
        The spending cap in ``backends.toml`` still holds.
    budget_shots : int, optional
        Plan the fit to spend at most this many shots.
    warm_start : bool, default=False
        Whether ``fit`` goes on from the last fit's weights, which may be from another backend.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or Generator, optional
        Seeds the starting weights, the batches and a simulator's shots, so that a fit repeats.
    backend : str, dict or BackendV2, optional
        Where to run: the name of an entry in ``backends.toml``, such as "exact", "aer", "fake_fez"
        or "ibm", a dict of an entry's keys, or a Qiskit backend. By default, that file's default
        entry.
    checkpoint : str or path-like, optional
        A folder to save progress in, so that repeating an interrupted fit resumes it. Paid
        backends always have one."""

SHARED_ATTRIBUTES = """\
weights_ : ndarray of shape (models, weights)
        The circuit's weights, in the order of ``w`` in ``circuit_``, and then the head's. There is
        one row, unless a classifier has several binary models.
    n_weights_ : WeightCounts
        How many weights are gate angles (``.circuit``), and how many are ``.classical``.
    scaler_ : Scaler
        The scaling before the circuit: ``scaler_.transform(X)`` gives its parameters ``x``.
    circuit_ : QuantumCircuit
        The circuit, over the scaled features ``x`` and the weights ``w``.
    head_ : FittedHead
        The map from the circuit's outputs to the scores.
    history_ : list of dict
        For each step: ``step``, ``loss``, ``validation_score``, ``validation_loss``,
        ``gradient_norm``, ``shots`` and ``job_id``. What wasn't measured is None.
    usage_ : Usage
        The ``jobs``, ``circuits``, ``shots`` and ``qpu_seconds`` of the latest fit.
    n_iter_ : int
        The number of steps taken, those of earlier warm starts included.
    n_features_in_ : int
        The number of features that ``fit`` saw.
    feature_names_in_ : ndarray of str
        Their names. It exists only if ``X`` had names for its columns.
    trial_score_ : float or None
        The chosen model's accuracy or R² in the short trials, or None if none was made.
    n_qubits_, n_layers_, alpha_, initial_slopes_, feature_noise_
        The model's settings that were used, whether given or chosen.
    optimizer_, learning_rate_, momentum_, batch_size_, epochs_, max_steps_
        The schedule that was used.
    shots_, validation_fraction_
        The shots of a shifted circuit, and the fraction of rows that was held out."""


class BaseQNN(CallbackSupportMixin, TrainedModel, ABC):
    """The keywords and the fitting that the classifier and the regressor share."""

    #: Fills in the settings that are left out. A grid that an earlier release began has its own.
    _choose: defaults.Chooser | None = None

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
        initial_slopes: float | None = None,
        budget_seconds: float | None = None,
        budget_shots: int | None = None,
        warm_start: bool = False,
        verbose: int = False,
        random_state: Seed = None,
        backend: BackendLike = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> None:
        self.encoding = encoding
        self.ansatz = ansatz
        self.input_params: Any = input_params
        self.feature_range = feature_range
        self.n_qubits = n_qubits
        self.n_layers = n_layers
        self.observables = observables
        self.initial_weights = initial_weights
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.batch_size = batch_size
        self.epochs = epochs
        self.max_steps = max_steps
        self.shots = shots
        self.predict_shots = predict_shots
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.alpha = alpha
        self.feature_noise = feature_noise
        self.initial_slopes = initial_slopes
        self.budget_seconds = budget_seconds
        self.budget_shots = budget_shots
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state
        self.backend = backend
        self.checkpoint = checkpoint

    @abstractmethod
    def _read_targets(
        self,
        y: NDArray[Any],
        weights: Floats,
        keywords: Keywords,
        previous: Setup | None,
        classes: Any,
    ) -> tuple[NDArray[Any], Floats, NDArray[Any] | None]:
        """Check the targets, and return the y, the row weights and the classes to train with."""

    def _plain_targets(self, y: Any, classes: Any) -> tuple[Any, Any, LabelForm]:
        """Undo any one-hot encoding, and return the targets, any known classes, and y's form."""
        return y, classes, "plain"

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the model from the start or, with ``warm_start``, from where the last fit ended.

        With a ``checkpoint``, or on a paid backend, repeating an interrupted fit resumes it.

        Parameters
        ----------
        X : array-like or DataFrame of shape (rows, features)
            The training rows. They must be numbers, with none missing.
        y : array-like of shape (rows,) or (rows, columns)
            A classifier's labels, plain or one-hot (dense or sparse), or a regressor's targets.
        sample_weight : array-like of shape (rows,), optional
            How much each row counts in the loss. By default, all count alike.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        BudgetError
            If the backend's spending cap doesn't cover the fit.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> QNNClassifier(backend="exact", random_state=0).fit(X, y).score(X, y)
        1.0
        """
        return self._run_fit(self._plan_fit(X, y, sample_weight), X, y, sample_weight)

    def estimate(self, X: ArrayLike, y: ArrayLike | None = None, *, predict_rows: int = 0) -> Usage:
        """Work out what a fit or a prediction would spend, without submitting anything.

        Parameters
        ----------
        X : array-like or DataFrame of shape (rows, features)
            The rows to train on or, without ``y``, the rows to predict.
        y : array-like, optional
            The labels or targets, as for ``fit``. Leave them out to price a fitted model's
            prediction of ``X``.
        predict_rows : int, default=0
            With ``y``, also count the prediction of this many rows after the fit.

        Returns
        -------
        Usage
            The ``jobs``, ``circuits``, ``shots`` and ``qpu_seconds`` that the work would take.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="sampled", max_steps=2, predict_shots=100)
        >>> model.estimate(X, y) == model.fit(X, y).usage_
        True
        >>> model.estimate(X).shots
        400
        """
        if y is not None:
            return self._plan_fit(X, y).price(predict_rows)
        n_rows = len(self._read_rows(X))
        return self._predictor().price(n_rows)

    def _plan_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        partial: bool = False,
        classes: ArrayLike | None = None,
    ) -> Fit:
        """Check a fit's arguments, and leave the estimator as it is. This is for internal use.

        Parameters
        ----------
        X, y, sample_weight
            As for ``fit``.
        partial : bool, default=False
            Whether the call is one of ``partial_fit``.
        classes : array-like, optional
            As for a classifier's ``partial_fit``.

        Returns
        -------
        Fit
            The checked call, which can be priced, or passed to ``run_fit``.
        """
        keywords = check_keywords(self.get_params(deep=False))
        goes_on = (partial or keywords.warm_start) and self.__sklearn_is_fitted__()
        previous = self._fitted.with_weights(self.weights_) if goes_on else None
        reader = copy.copy(self)  # validate_data writes on it, and a failed fit must lose nothing.
        multi_output = self.__sklearn_tags__().target_tags.multi_output
        y, classes, form = self._plain_targets(y, classes)
        features, targets = validate_data(
            reader, X, y, reset=not goes_on, dtype=float, multi_output=multi_output
        )
        weights = _read_weights(sample_weight, len(features))
        before = previous.setup if previous else None
        targets, weights, found = self._read_targets(targets, weights, keywords, before, classes)
        kept = weights > 0
        if not kept.any():
            raise DataError("Every row's weight is zero, so there is nothing to learn from.")
        if keywords.loads_amplitudes:
            counted = np.where(kept[:, None], features, 1.0)
            require_states(keywords.encoding, keywords.ansatz, keywords.input_params, counted)
        if not kept.all():
            features, targets, weights = features[kept], targets[kept], weights[kept]
        names = reader.feature_names_in_.tolist() if hasattr(reader, "feature_names_in_") else None
        data = Data(features, targets, weights, found, names, form)
        stage: Stage = "partial" if partial else "further" if goes_on else "first"
        backend = resolve_backend(keywords.backend)
        return Fit(keywords, data, backend, previous, stage, self._choose or defaults.choose)

    def _run_fit(
        self, fit: Fit, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train as ``plan_fit`` has planned. This is for internal use.

        Parameters
        ----------
        fit : Fit
            What ``plan_fit`` returned.
        X, y, sample_weight
            What ``plan_fit`` was given. They are passed on to the callbacks.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._run_with_callbacks(fit, Callbacks(self, X, y, sample_weight))
        return self

    @with_callbacks
    def _run_with_callbacks(self, fit: Fit, callbacks: Callbacks) -> None:
        def keep(fitted: Fitted) -> None:
            # A stored run may have had the same labels in another form.
            setup = replace(fitted.setup, label_form=fit.data.label_form)
            self._adopt(replace(fitted, setup=setup))

        run_to_end(fit, callbacks, keep)
        fit.keywords.use_up_seed()
        is_generator = not isinstance(fit.keywords.random_state, int)
        self._seed_after_fit = fit.keywords.seed() if is_generator else None
        callbacks.end()


def _read_weights(sample_weight: ArrayLike | None, n_rows: int) -> Floats:
    if sample_weight is None:
        return np.ones(n_rows)
    weights: Floats = check_array(
        sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight"
    )
    if weights.shape != (n_rows,) or (weights < 0).any():
        raise DataError(f"sample_weight must be {n_rows} numbers of 0 or more, one for each row.")
    return weights


def split_pipeline(model: BaseQNN | Pipeline) -> tuple[Pipeline | None, BaseQNN]:
    """Return the steps before the estimator, if any, and the estimator. Nothing is copied."""
    *before, (_, last) = model.steps if isinstance(model, Pipeline) else [("", model)]
    if not isinstance(last, BaseQNN):
        raise ConfigError(
            "The model must be a QNNClassifier, a QNNRegressor or a Pipeline that ends in one, "
            f"not {type(last).__name__}."
        )
    working = [(name, step) for name, step in before if step not in (None, "passthrough")]
    return Pipeline(working) if working else None, last
