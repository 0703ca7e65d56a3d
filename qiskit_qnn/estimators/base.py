"""What the classifier and the regressor share: checking input, fitting, predicting, saving."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qiskit import QuantumCircuit
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.circuits.observables import Observable
from qiskit_qnn.errors import DataError
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.estimators.fitting import carry_out
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.model_file import Saved, write_saved
from qiskit_qnn.training import defaults
from qiskit_qnn.training.data import Data
from qiskit_qnn.training.defaults import Stage
from qiskit_qnn.training.fitted import Fitted, Setup
from qiskit_qnn.training.keywords import (
    Ansatz,
    Encoding,
    Keywords,
    Seed,
    check_keywords,
)
from qiskit_qnn.training.prediction import Predictor


class BaseQNN(CallbackSupportMixin, BaseEstimator, ABC):
    _fitted: Fitted
    weights_: Floats
    #: Fills in the settings that are left out. A grid that an earlier release began has its own.
    _choose: defaults.Chooser | None = None

    def __init__(
        self,
        *,
        encoding: Encoding = "reuploading",
        ansatz: Ansatz = "linear",
        feature_range: tuple[float, float] = (0.0, math.pi),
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
        """``Data``'s y, weights and classes."""

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train from the start, or with ``warm_start`` from where the last fit ended."""
        return self.run_fit(self.plan_fit(X, y, sample_weight), X, y, sample_weight)

    def estimate(self, X: ArrayLike, y: ArrayLike | None = None, *, predict_rows: int = 0) -> Usage:
        """What ``fit(X, y)`` would spend, with the prediction of ``predict_rows`` rows after it.

        Without ``y``, what this fitted model would spend to predict ``X``. Nothing is submitted.
        """
        if y is not None:
            return self.plan_fit(X, y).price(predict_rows)
        n_rows = len(self._read_rows(X))
        return self._predictor().price(n_rows)

    @property
    def circuit_(self) -> QuantumCircuit:
        """The circuit, over the scaled features ``x`` and each model's first weights ``w``."""
        check_is_fitted(self)
        return self._fitted.setup.architecture.circuit()

    def bound_circuit(self, x: ArrayLike, model: int = 0) -> QuantumCircuit:
        """The trained circuit for one row. ``model`` picks among those of ``ovr`` and ``ovo``."""
        check_is_fitted(self)
        if hasattr(x, "to_frame") and hasattr(self, "feature_names_in_"):
            x = x.to_frame().T
        if hasattr(x, "columns"):
            row = self._read_rows(x)
        else:
            row = check_array(np.atleast_2d(x), dtype=float)
        if row.shape != (1, self.n_features_in_):
            raise DataError(
                f"x must be one row of {self.n_features_in_} features, not {row.shape}."
            )
        architecture = self._fitted.setup.architecture
        weights = self.weights_[model, : architecture.n_circuit_weights]
        return architecture.bind(self._fitted.setup.scaler(row)[0].tolist(), weights.tolist())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model and its training state to one file, which ``qiskit_qnn.load`` opens."""
        write_saved(Path(path), self.to_saved())

    def to_saved(self, table: dict[str, Any] | None = None) -> Saved:
        check_is_fitted(self)
        given, fitted = self.get_params(deep=False), self._fitted.with_weights(self.weights_)
        check_keywords(given)  # One that was set wrongly since the fit would spoil the file.
        return Saved.model_construct(keywords=given, fitted=fitted, table=table)

    def adopt(self, fitted: Fitted) -> None:
        """Become this fitted model."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(_attributes(fitted))

    def plan_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        partial: bool = False,
        classes: ArrayLike | None = None,
    ) -> Fit:
        """Check everything that a fit is given, and leave the estimator as it is."""
        keywords = check_keywords(self.get_params(deep=False))
        goes_on = (partial or keywords.warm_start) and self.__sklearn_is_fitted__()
        previous = self._fitted.with_weights(self.weights_) if goes_on else None
        reader = copy.copy(self)  # validate_data writes on it, and a failed fit must lose nothing.
        multi_output = self.__sklearn_tags__().target_tags.multi_output
        features, targets = validate_data(
            reader, X, y, reset=not goes_on, dtype=float, multi_output=multi_output
        )
        weights = _read_weights(sample_weight, len(features))
        before = previous.setup if previous else None
        targets, weights, found = self._read_targets(targets, weights, keywords, before, classes)
        kept = weights > 0
        if not kept.any():
            raise DataError("Every row's weight is zero, so there is nothing to learn from.")
        if not kept.all():
            features, targets, weights = features[kept], targets[kept], weights[kept]
        names = reader.feature_names_in_.tolist() if hasattr(reader, "feature_names_in_") else None
        data = Data(features, targets, weights, found, names)
        stage: Stage = "partial" if partial else "further" if goes_on else "first"
        backend = resolve_backend(keywords.backend)
        return Fit(keywords, data, backend, previous, stage, self._choose or defaults.choose)

    def run_fit(
        self, fit: Fit, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Carry out what ``plan_fit`` gave for these rows."""
        self._run_with_callbacks(fit, Callbacks(self, _attributes, X, y, sample_weight))
        return self

    @with_callbacks
    def _run_with_callbacks(self, fit: Fit, callbacks: Callbacks) -> None:
        carry_out(fit, callbacks, keep=self.adopt)
        fit.keywords.use_up_seed()
        callbacks.end()

    def _read_rows(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        rows: Floats = validate_data(self, X, reset=False, dtype=[np.float64, np.float32])
        return rows

    def _predictor(self) -> Predictor:
        keywords = check_keywords(self.get_params(deep=False))
        setup, backend = self._fitted.setup, resolve_backend(keywords.backend)
        evaluator = backend.compile(setup.architecture.model.on(backend).lowered.program, Run())
        return Predictor(setup, keywords, backend, evaluator)

    def _predict(self, X: ArrayLike, read: Callable[[Floats], NDArray[Any]]) -> NDArray[Any]:
        """``read`` takes a chunk's (models, rows, scores) to its rows of the result."""
        rows, fitted = self._read_rows(X), self._fitted
        result = None
        chunks = self._predictor().scores(rows, self.weights_, fitted.state.seed)
        for place, scores in chunks:
            chunk = read(scores)
            if result is None:
                result = np.empty((len(rows), *chunk.shape[1:]), chunk.dtype)
            result[place] = chunk
        assert result is not None
        return result

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")


def _read_weights(sample_weight: ArrayLike | None, n_rows: int) -> Floats:
    if sample_weight is None:
        return np.ones(n_rows)
    weights: Floats = check_array(
        sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight"
    )
    if weights.shape != (n_rows,) or (weights < 0).any():
        raise DataError(f"sample_weight must be {n_rows} numbers of 0 or more, one for each row.")
    return weights


def _attributes(fitted: Fitted) -> dict[str, Any]:
    """The public attributes of an estimator that holds this model."""
    setup, state = fitted.setup, fitted.state
    architecture, settings, steps = setup.architecture, setup.settings, int(state.planned.max())
    attributes = {
        "_fitted": fitted,
        "weights_": state.best_weights().copy(),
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
    if setup.classes is not None:
        attributes["classes_"] = setup.classes
        attributes["label_smoothing_"] = architecture.recipe.label_smoothing
    return attributes
