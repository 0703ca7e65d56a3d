"""A fitted estimator: its attributes, and how it predicts, shows its circuit and is saved."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qiskit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.circuits.amplitudes import (
    as_rows,
    join_complex,
    preparations_in,
    split_complex,
    with_preparations_as_gates,
)
from qiskit_qnn.circuits.decomposition import flatten
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.provenance import provenance_of, with_late_bills, with_prediction
from qiskit_qnn.migrations import take_pickled_model
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.multiclass import margins
from qiskit_qnn.model.roles import loads_amplitudes, require_states
from qiskit_qnn.pickling import PickledByName
from qiskit_qnn.planning.keywords import KEYWORDS, Keywords, SharedKeywords, check_keywords
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.model_file import Saved, pack_saved, write_saved
from qiskit_qnn.training.fitted import Fitted, Prediction, Predictor

if TYPE_CHECKING:
    from qiskit_qnn.backends.hardware.sampler import PackedSampler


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
    >>> from qiskit_qnn.estimators.trained import WeightCounts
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
    """Work out the attributes of an estimator that holds this model, by name."""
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


#: Makes an array, with a row for each of its rows, of a chunk's prediction.
_Reading = Callable[[Prediction], NDArray[Any]]


class TrainedModel(PickledByName, BaseEstimator):
    """The methods of an estimator that need a finished fit."""

    _fitted: Fitted
    weights_: Floats
    #: The seed that a generator in ``random_state`` gave once the latest fit had moved it on.
    _seed_after_fit: int | None = None
    #: Inside ``reusing_predictions``, the predictions so far, by all that decides them.
    _known_scores: dict[str, list[Prediction]] | None = None

    @property
    def circuit_(self) -> QuantumCircuit:
        """The fitted model's ``QuantumCircuit``, over the scaled features ``x`` and weights ``w``.

        ``w[k]`` is ``weights_[m, k]`` for model m. ``bound_circuit`` fills both vectors in.
        """
        check_is_fitted(self)
        return self._fitted.setup.architecture.circuit()

    @property
    def head_(self) -> FittedHead:
        """The map from the circuit's outputs to the scores, as a ``FittedHead``.

        It follows the present ``weights_``: the scores are ``outputs @ coef.T + intercept``.
        """
        check_is_fitted(self)
        return FittedHead.of(self._fitted.setup.architecture, self.weights_)

    def bound_circuit(self, x: ArrayLike, model: int = 0) -> QuantumCircuit:
        """Build the trained circuit for one row, with no parameters left.

        Parameters
        ----------
        x : array-like of shape (features,)
            One row, unscaled, as ``predict`` would take it.
        model : int, default=0
            Which binary model to take, where ``multiclass`` is "ovr" or "ovo".

        Returns
        -------
        QuantumCircuit
            The circuit without measurements. ``head_`` says what is read from it.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
        >>> model.bound_circuit([0.5]).num_parameters
        0
        """
        check_is_fitted(self)
        if not isinstance(model, int | np.integer) or not 0 <= model < len(self.weights_):
            raise ConfigError(f"model must be from 0 to {len(self.weights_) - 1}, not {model!r}.")
        if hasattr(x, "to_frame") and hasattr(self, "feature_names_in_"):
            x = x.to_frame().T
        if hasattr(x, "columns"):
            row = self._read_rows(x)
        else:
            real, imaginary = split_complex(np.atleast_2d(as_rows(x)), self._takes_states)
            row = join_complex(check_array(real, dtype=float), imaginary)
        if row.shape != (1, self.n_features_in_):
            raise DataError(
                f"x must be one row of {self.n_features_in_} features, not {row.shape}."
            )
        architecture = self._fitted.setup.architecture
        weights = self.weights_[model, : architecture.n_circuit_weights]
        bound = architecture.bind(self._fitted.setup.scaler(row)[0].tolist(), weights.tolist())
        if next(preparations_in(bound), None) is None:
            return bound
        # In standard gates, because OpenQASM can't write a gate with complex parameters.
        return flatten(with_preparations_as_gates(bound)[0])

    def expectation_values(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Compute the circuit's outputs for each row, before the head.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The rows, with the columns that ``fit`` was given.
        return_std : bool, default=False
            Also give the standard errors from shots, which take no more shots.

        Returns
        -------
        values : ndarray of shape (rows, outputs), or (rows, models, outputs) for several models
            The values of ``head_.observables``, or with ``head="bitstrings"`` the probabilities.
        std : ndarray of the same shape
            Only with ``return_std``. It is 0 on an exact backend.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(n_qubits=2, backend="exact", random_state=0).fit(X, y)
        >>> values, std = model.set_params(backend="sampled").expectation_values(X, return_std=True)
        >>> values.shape, bool(std.max() < 0.032)
        ((4, 2), True)
        """

        def by_row(by_model: Floats) -> Floats:
            return by_model[0] if len(by_model) == 1 else by_model.swapaxes(0, 1)

        return self._collect(
            X, lambda c: by_row(c.outputs), lambda c: by_row(c.outputs_std()), return_std
        )

    def counts(self, X: ArrayLike) -> list[Any]:
        """Run the rows, and give the bitstrings that were read, with no correction.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The rows, with the columns that ``fit`` was given.

        Returns
        -------
        list
            For each row, a dict from bitstrings in Qiskit's order to counts. Its ``basis`` says
            which qubits were read, and how, as in ``"IXZ"``. A row that takes several circuits has
            a list of dicts, with one binary model's bases after another's.

        Raises
        ------
        ConfigError
            If the backend is exact, and so takes no shots.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(n_qubits=2, backend="exact", random_state=0).fit(X, y)
        >>> first = model.set_params(backend="sampled").counts(X)[0]
        >>> first.basis, sum(first.values())
        ('ZZ', 1024)
        """
        rows, backend = self._read_rows(X), resolve_backend(self._checked_keywords().backend)
        if not backend.has_shot_noise:
            raise ConfigError(
                f"The backend {backend.name!r} takes no shots, so it has no counts. "
                "set_params(backend='sampled') gives those of a perfect device."
            )
        n_qubits = self._fitted.setup.architecture.n_qubits
        by_row = (own for chunk in self._run(rows, True) for own in chunk.counts(n_qubits))
        return [own[0] if len(own) == 1 else own for own in by_row]

    def provenance(self) -> dict[str, Any]:
        """Give the record of how the model was trained and used, for a paper's appendix.

        Returns
        -------
        dict
            Plain data for ``json.dump``: the ``versions``, ``seed``, ``keywords``, ``model``,
            ``settings``, ``backend``, ``steps`` and ``usage``; the ``device``, with its calibration
            time, physical qubits, depth, two-qubit gates and mitigation; the ``jobs``, with their
            ids and bills; the same for ``predictions`` on a device; and the ``earlier_fits`` that a
            warm start went on from. It names no account.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> record = QNNClassifier(backend="exact", random_state=7).fit(X, y).provenance()
        >>> record["seed"], record["backend"]["name"], record["device"]
        (7, 'exact', None)
        """
        check_is_fitted(self)
        return provenance_of(with_late_bills(self._fitted))

    def device_circuit(self, backend: BackendLike = None) -> QuantumCircuit:
        """Build the circuit that the model's next job would send to a device. It costs nothing.

        Parameters
        ----------
        backend : str, dict or BackendV2, optional
            A device or its rehearsal, such as "fake_fez". By default, the model's own backend.

        Returns
        -------
        QuantumCircuit
            All the copies side by side, in the device's gates and on its physical qubits, with
            their measurements. Its parameters are worked out from each row and the weights. It is
            as it stands before any folding, twirling or decoupling. With amplitude encoding it is
            for real rows: complex ones take as many gates again to prepare.

        Raises
        ------
        ConfigError
            If the backend is no device.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(n_qubits=2, backend="exact", random_state=0).fit(X, y)
        >>> model.device_circuit("fake_fez").num_qubits
        156
        """
        return self._on_device(backend).circuit.copy()

    def _on_device(self, backend: BackendLike) -> "PackedSampler":
        """Lay the model out on a device, by default its own. Nothing is submitted."""
        from qiskit_qnn.backends.hardware.sampler import PackedSampler

        check_is_fitted(self)
        resolved = resolve_backend(self._checked_keywords().backend if backend is None else backend)
        if not resolved.is_device:
            raise ConfigError(
                f"The backend {resolved.name!r} is no device, so it has no map and no gates of its "
                "own. Try backend='fake_fez'."
            )
        program = self._fitted.setup.architecture.model.on(resolved).lowered.program
        sampler = getattr(resolved.compile(program, Run()), "sampler", None)
        assert isinstance(sampler, PackedSampler)
        return sampler

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model and its training state to one file, for ``qiskit_qnn.load``.

        Parameters
        ----------
        path : str or path-like
            The file, by custom ending in ``.qnn``. An existing one is replaced.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/model.qnn")
        """
        write_saved(Path(path), self._to_saved())

    def _to_saved(self, table: dict[str, Any] | None = None) -> Saved:
        """Collect what a model file holds. ``table`` is the stored step that prepares raw rows."""
        check_is_fitted(self)
        given, fitted = self._given_keywords(), self._fitted.with_weights(self.weights_)
        check_keywords(given)  # One that was set wrongly since the fit would spoil the file.
        return Saved.model_construct(keywords=given, fitted=with_late_bills(fitted), table=table)

    def _adopt(self, fitted: Fitted) -> None:
        """Set the fitted attributes from a model that was trained, or read from a file."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fitted_attributes(fitted))

    def __getstate__(self) -> dict[str, Any]:
        """Give the model as the bytes of its file, and the attributes that a file doesn't keep.

        Those are the keywords as they were given, the callbacks, a subclass's own attributes, and
        the arrays, which the user may have edited.
        """
        state = dict(super().__getstate__())
        state.pop("_known_scores", None)
        if "_fitted" not in state:
            return state
        try:
            packed = pack_saved(self._to_saved())
        except (KeyError, ValueError):  # A file can't hold these keywords or edited weights.
            packed = pack_saved(Saved(keywords=vars(SharedKeywords()), fitted=self._fitted))
        for name, value in fitted_attributes(self._fitted).items():
            if not isinstance(value, np.ndarray):
                state.pop(name, None)
        return state | {"_model_file": packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if fitted := take_pickled_model(state):
            self._adopt(fitted)
        super().__setstate__(state)

    @contextmanager
    def reusing_predictions(self) -> Iterator[None]:
        """Run the circuit only once for the same rows, inside a ``with`` block.

        ``predict``, ``predict_proba``, ``decision_function``, ``expectation_values`` and ``counts``
        then share one run, so several of them cost no more jobs than one.

        Returns
        -------
        context manager
            What it remembers is dropped when the block ends.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
        >>> with model.reusing_predictions():
        ...     labels, probabilities = model.predict(X), model.predict_proba(X)
        """
        outer, self._known_scores = self._known_scores, self._known_scores or {}
        try:
            yield
        finally:
            self._known_scores = outer

    def _read_rows(self, X: ArrayLike) -> Floats:
        """Check rows that are to be predicted, and return them as an array."""
        check_is_fitted(self)
        real, imaginary = split_complex(X, self._takes_states)
        checked = validate_data(self, real, reset=False, dtype=[np.float64, np.float32])
        rows = join_complex(checked, imaginary)
        architecture = self._fitted.setup.architecture
        require_states(architecture.encoding, architecture.ansatz, architecture.input_params, rows)
        return rows

    @property
    def _takes_states(self) -> bool:
        architecture = self._fitted.setup.architecture
        return loads_amplitudes(architecture.encoding, architecture.ansatz)

    def _given_keywords(self) -> dict[str, Any]:
        """Read the keywords. ``get_params`` misses those that a subclass's ``__init__`` fixes."""
        return {name: getattr(self, name) for name in sorted(KEYWORDS) if hasattr(self, name)}

    def _checked_keywords(self) -> Keywords:
        return check_keywords(self._given_keywords())

    def _predictor(self, keywords: Keywords, rows: Floats) -> Predictor:
        setup, backend = self._fitted.setup, resolve_backend(keywords.backend)
        is_complex, shots = np.iscomplexobj(rows), (keywords.predict_shots, keywords.shots)
        program = setup.architecture.model.on(backend, is_complex).lowered.program
        return Predictor(
            setup, backend, backend.compile(program, Run()), *shots, is_complex=is_complex
        )

    def _predict(
        self, X: ArrayLike, read: Callable[[Floats], NDArray[Any]], return_std: bool = False
    ) -> Any:
        """Give what ``read`` makes of the (models, rows, scores), and perhaps its errors."""
        return self._collect(
            X, lambda chunk: read(chunk.scores()), lambda chunk: chunk.std_of(read), return_std
        )

    def _collect(self, X: ArrayLike, values: _Reading, std: _Reading, return_std: bool) -> Any:
        """Run the rows a chunk at a time, and collect their values, or those and their errors."""
        rows, results = self._read_rows(X), list[NDArray[Any]]()
        for chunk in self._run(rows, return_std):
            parts = [values(chunk), std(chunk)] if return_std else [values(chunk)]
            results = results or [np.empty((len(rows), *p.shape[1:]), p.dtype) for p in parts]
            for result, part in zip(results, parts, strict=True):
                result[chunk.rows] = part
        return tuple(results) if return_std else results[0]

    def _run(self, rows: Floats, keeps_shots: bool) -> Iterable[Prediction]:
        """Run the rows through the model, unless what they give is known already."""
        keywords, known = self._checked_keywords(), self._known_scores
        seed = self._prediction_seed(keywords.seed())

        def run() -> Iterable[Prediction]:
            predictor = self._predictor(keywords, rows)
            yield from predictor.run(rows, self.weights_, seed, keeps_shots)
            if predictor.backend.is_device:
                self._fitted = with_prediction(self._fitted, predictor, len(rows))

        if known is None:
            return run()
        key = digest(rows, self.weights_, seed, id(self.backend), keywords.predict_shots)
        lacks_shots = keeps_shots and key in known and known[key][0].lacks_shots
        # A simulator draws the very same shots again, which is cheaper than always keeping them.
        if key not in known or (lacks_shots and not resolve_backend(keywords.backend).is_paid):
            known[key] = list(run())
        return known[key]

    def _prediction_seed(self, seed: int | None) -> int:
        """Return the seed for a prediction's shots: the fit's, unless ``random_state`` is new."""
        return self._fitted.state.seed if seed is None or seed == self._seed_after_fit else seed

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")
