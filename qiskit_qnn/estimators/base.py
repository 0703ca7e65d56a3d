"""What the classifier and the regressor share: checking a call of ``fit``, and running it."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_array, validate_data

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.amplitudes import join_complex, split_complex
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.callbacks import Callbacks, TakesCallbacks, with_callbacks
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.estimators.trained import TrainedModel
from qiskit_qnn.model.data import Data, LabelForm
from qiskit_qnn.model.roles import require_states
from qiskit_qnn.planning.keywords import Keywords, SharedKeywords
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.fitted import Fitted, Setup

#: The part of ``help()`` on the fitted attributes, indented to stand inside a class's docstring.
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


class BaseQNN(TakesCallbacks, TrainedModel, SharedKeywords, ABC):
    """The fitting that the classifier and the regressor share."""

    #: The run of the grid that this estimator's fit is a part of.
    _parent_run: Run | None = None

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

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Train the model from the start or, with ``warm_start``, from where the last fit ended.

        With a ``checkpoint``, or on a paid backend, repeating an interrupted fit resumes it.

        Parameters
        ----------
        X : array-like or DataFrame of shape (rows, features)
            The training rows. They must be numbers, with none missing. Amplitude encoding also
            takes complex rows, and a list of ``Statevector``s.
        y : array-like of shape (rows,) or (rows, columns)
            A classifier's labels, plain or one-hot (dense or sparse), or a regressor's targets.
        sample_weight : array-like of shape (rows,), optional
            How much each row counts in the loss. By default, all count alike.
        X_val, y_val, sample_weight_val : array-like, optional
            Your own rows to validate on, in place of a ``validation_fraction`` of ``X``. The model
            keeps the weights that score best on them.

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
        fit = self._plan_fit(X, y, sample_weight, validation=(X_val, y_val, sample_weight_val))
        return self._run_fit(fit, X, y, sample_weight)

    def estimate(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        predict_rows: int = 0,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Usage:
        """Work out what a fit or a prediction would spend, without submitting anything.

        Parameters
        ----------
        X : array-like or DataFrame of shape (rows, features)
            The rows to train on or, without ``y``, the rows to predict.
        y : array-like, optional
            The labels or targets, as for ``fit``. Leave them out to price a fitted model's
            prediction of ``X``.
        sample_weight : array-like of shape (rows,), optional
            With ``y``, the rows' weights, as for ``fit``. They can change the plan.
        predict_rows : int, default=0
            With ``y``, also count the prediction of this many rows after the fit.
        X_val, y_val, sample_weight_val : array-like, optional
            With ``y``, your own validation rows, as for ``fit``.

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
            fit = self._plan_fit(X, y, sample_weight, validation=(X_val, y_val, sample_weight_val))
            return fit.estimate_usage(predict_rows, warn=True)
        if sample_weight is not None or X_val is not None:
            raise DataError("X_val or sample_weight is for pricing a fit, so it needs y too.")
        rows = self._read_rows(X)
        return self._predictor(self._checked_keywords(), rows).price(len(rows))

    def _plan_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        partial: bool = False,
        classes: ArrayLike | None = None,
        validation: tuple[Any, Any, Any] = (None, None, None),
    ) -> Fit:
        """Check the arguments of ``fit`` or ``partial_fit``, and leave the estimator as it is."""
        keywords = self._checked_keywords()
        goes_on = (partial or keywords.warm_start) and self.__sklearn_is_fitted__()
        previous = self._fitted.with_weights(self.weights_) if goes_on else None
        reader = copy.copy(self)  # validate_data writes on it, and a failed fit must lose nothing.
        before = previous.setup if previous else None
        data = reader._read_data(keywords, X, y, sample_weight, before, classes, is_new=not goes_on)
        own = reader._read_validation(keywords, data, *validation)
        if keywords.patience and keywords.validation_fraction == 0 and not own:
            raise ConfigError(
                "patience watches the validation rows, so give X_val and y_val, or a "
                "validation_fraction above 0."
            )
        if own and np.iscomplexobj(own.X):  # The circuit is chosen by the training rows' type.
            data = replace(data, X=data.X.astype(complex))
        backend = resolve_backend(keywords.backend)
        return Fit(
            keywords, data, backend, previous, partial, parent=self._parent_run, validation=own
        )

    def _read_data(
        self,
        keywords: Keywords,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        previous: Setup | None,
        classes: ArrayLike | None,
        is_new: bool,
    ) -> Data:
        """Check rows, their targets and their weights. With ``is_new``, note the rows' columns."""
        multi_output = self.__sklearn_tags__().target_tags.multi_output
        y, classes, form = self._plain_targets(y, classes)
        real, imaginary = split_complex(X, keywords.loads_amplitudes)
        features, targets = validate_data(
            self, real, y, reset=is_new, dtype=float, multi_output=multi_output
        )
        features = join_complex(features, imaginary)
        weights = _read_weights(sample_weight, len(features))
        targets, weights, found = self._read_targets(targets, weights, keywords, previous, classes)
        kept = weights > 0
        if not kept.any():
            raise DataError("Every row's weight is zero, so there is nothing to learn from.")
        if keywords.loads_amplitudes:
            counted = np.where(kept[:, None], features, 1.0)
            require_states(keywords.encoding, keywords.ansatz, keywords.input_params, counted)
        if not kept.all():
            features, targets, weights = features[kept], targets[kept], weights[kept]
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        return Data(features, targets, weights, found, names, form)

    def _read_validation(
        self, keywords: Keywords, training: Data, X: Any, y: Any, sample_weight: Any
    ) -> Data | None:
        """Check the user's validation rows, if there are any, against the training rows."""
        if X is None and y is None and sample_weight is None:
            return None
        if X is None or y is None:
            raise DataError("To validate on your own rows, give both X_val and y_val.")
        try:
            own = self._read_data(keywords, X, y, sample_weight, None, training.classes, False)
        except ValueError as error:
            raise DataError(f"The validation rows can't be used: {error}") from error
        if own.shape.targets != training.shape.targets:
            raise DataError(f"y_val must have {training.shape.targets} columns, as y has.")
        return replace(own, y=own.y.reshape(-1, *training.y.shape[1:]))

    def _run_fit(
        self, fit: Fit, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train as ``_plan_fit`` has planned. The other arguments are for the callbacks."""
        self._run_with_callbacks(fit, Callbacks(self, X, y, sample_weight))
        return self

    @with_callbacks
    def _run_with_callbacks(self, fit: Fit, callbacks: Callbacks) -> None:
        def keep(fitted: Fitted) -> None:
            # A stored run may have had the same labels in another form.
            setup = replace(fitted.setup, label_form=fit.data.label_form)
            self._adopt(replace(fitted, setup=setup))

        fit.run(callbacks, keep)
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
