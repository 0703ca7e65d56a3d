"""What the classifier and the regressor share: checking input, fitting, predicting, saving."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from qiskit_qnn.circuits.preparations import with_preparations_as_gates
from qiskit_qnn.errors import DataError
from qiskit_qnn.estimators.attributes import FittedHead, fitted_attributes
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.estimators.fitting import carry_out
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.model_file import Saved, write_saved
from qiskit_qnn.training import defaults
from qiskit_qnn.training.data import Data, LabelForm
from qiskit_qnn.training.defaults import Stage
from qiskit_qnn.training.fitted import Fitted, Setup
from qiskit_qnn.training.keywords import (
    Ansatz,
    Encoding,
    InputParams,
    Keywords,
    Seed,
    check_keywords,
)
from qiskit_qnn.training.prediction import Predictor
from qiskit_qnn.training.roles import require_states


class BaseQNN(CallbackSupportMixin, BaseEstimator, ABC):
    _fitted: Fitted
    weights_: Floats
    #: The seed that a generator in ``random_state`` gave once the latest fit had moved it on.
    _seed_after_fit: int | None = None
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
        """``Data``'s y, weights and classes."""

    def _plain_targets(self, y: Any, classes: Any) -> tuple[Any, Any, LabelForm]:
        """The targets as scikit-learn checks them, any classes that are declared, and y's form."""
        return y, classes, "plain"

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

    @property
    def head_(self) -> FittedHead:
        """The map from the circuit's outputs to the scores, at the present ``weights_``."""
        check_is_fitted(self)
        return FittedHead.of(self._fitted.setup.architecture, self.weights_)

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
        bound = architecture.bind(self._fitted.setup.scaler(row)[0].tolist(), weights.tolist())
        return with_preparations_as_gates(bound)[0]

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
        self.__dict__.update(fitted_attributes(fitted))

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

    def run_fit(
        self, fit: Fit, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Carry out what ``plan_fit`` gave for these rows."""
        self._run_with_callbacks(fit, Callbacks(self, fitted_attributes, X, y, sample_weight))
        return self

    @with_callbacks
    def _run_with_callbacks(self, fit: Fit, callbacks: Callbacks) -> None:
        def keep(fitted: Fitted) -> None:
            # A stored run may have had the same labels in another form.
            setup = replace(fitted.setup, label_form=fit.data.label_form)
            self.adopt(replace(fitted, setup=setup))

        carry_out(fit, callbacks, keep)
        fit.keywords.use_up_seed()
        is_generator = not isinstance(fit.keywords.random_state, int)
        self._seed_after_fit = fit.keywords.seed() if is_generator else None
        callbacks.end()

    def _read_rows(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        rows: Floats = validate_data(self, X, reset=False, dtype=[np.float64, np.float32])
        architecture = self._fitted.setup.architecture
        require_states(architecture.encoding, architecture.ansatz, architecture.input_params, rows)
        return rows

    def _predictor(self) -> Predictor:
        keywords = check_keywords(self.get_params(deep=False))
        setup, backend = self._fitted.setup, resolve_backend(keywords.backend)
        evaluator = backend.compile(setup.architecture.model.on(backend).lowered.program, Run())
        return Predictor(setup, keywords, backend, evaluator)

    def _predict(self, X: ArrayLike, read: Callable[[Floats], NDArray[Any]]) -> NDArray[Any]:
        """``read`` takes a chunk's (models, rows, scores) to its rows of the result."""
        rows, result = self._read_rows(X), None
        chunks = self._predictor().scores(rows, self.weights_, self._prediction_seed())
        for place, scores in chunks:
            chunk = read(scores)
            if result is None:
                result = np.empty((len(rows), *chunk.shape[1:]), chunk.dtype)
            result[place] = chunk
        assert result is not None
        return result

    def _prediction_seed(self) -> int:
        """The fit's seed, unless ``random_state`` has been given another value since."""
        seed = check_keywords(self.get_params(deep=False)).seed()
        return self._fitted.state.seed if seed is None or seed == self._seed_after_fit else seed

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
