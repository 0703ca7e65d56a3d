"""A fitted model: how it was set up, where its training stands, and its scores for new rows."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend, Evaluator, Request, Usage
from qiskit_qnn.backends.shots import Counts, Shots, Spread
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import ConfigError, StorageError
from qiskit_qnn.model.architecture import Architecture, Model
from qiskit_qnn.model.data import LabelForm, RowTally
from qiskit_qnn.model.scaling import Scaler, TargetScale
from qiskit_qnn.training.optimizers import OPTIMIZERS, optimizer_named
from qiskit_qnn.training.optimizers.protocol import Optimizer
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import Best, Settings, State, shapes


@stored_as("training.fitted.TrialResult", "loss score")
@dataclass(frozen=True)
class TrialResult:
    """How the chosen candidate did in its short trials, on rows that it didn't train on."""

    #: The cross-entropy, or the squared error of the standardised targets.
    loss: float
    #: The accuracy, or about R².
    score: float


@stored_as(
    "training.fitted.Setup",
    "architecture settings initial_slopes feature_names scaler classes target_scale rows_seen "
    "backend_digest task_digest trial label_form",
)
@dataclass(frozen=True)
class Setup:
    """Everything that is decided before a fit's first step: architecture, settings and scaling."""

    architecture: Architecture
    settings: Settings
    #: The standard deviation of the features' slopes before the first step.
    initial_slopes: float
    feature_names: list[str] | None
    scaler: Scaler
    classes: NDArray[Any] | None
    target_scale: TargetScale | None
    rows_seen: RowTally
    #: Digests that tell a warm start whether the backend, or the rows and batches, have changed.
    backend_digest: str
    task_digest: str
    #: None if nothing was chosen by validation.
    trial: TrialResult | None = None
    #: The form that the labels came in, which predictions take too.
    label_form: LabelForm = "plain"

    @property
    def built_in_optimizer(self) -> Optimizer | None:
        """The optimizer that the settings name, or None if it is a user's."""
        name = self.settings.optimizer
        return optimizer_named(name) if name in OPTIMIZERS else None


@dataclass(frozen=True)
class Fitted:
    """A model and the state of its training. A checkpoint is one whose state isn't finished."""

    setup: Setup
    state: State
    #: Where binary models have different rows, the largest of their counts.
    batches_per_epoch: int
    #: What only the fit knew, such as its device and its bills. Earlier releases stored none.
    provenance: dict[str, Any] | None = None

    def check(self) -> None:
        """Raise ``ValueError`` if the parts' shapes disagree, as they may in a damaged file."""
        setup, state = self.setup, self.state
        architecture = setup.architecture
        shape = (architecture.n_models, architecture.n_weights)
        counters = (state.updates, state.positions, state.planned, state.remaining)
        targets = setup.target_scale.mean if setup.target_scale else setup.classes
        weights = state.best_weights()
        fits = [
            *(w.shape == shape for w in (weights, state.weights, state.best.weights)),
            *(c.shape == shape[:1] for c in (*counters, state.unscored, *state.best[1:])),
            setup.scaler.takes(architecture.n_features),
            targets is not None and targets.size == architecture.n_targets,
            (setup.classes is None) == (architecture.multiclass is None),
            len(state.history) == state.step,
            np.isfinite(weights).all(),
        ]
        if not all(fits):
            raise ValueError("The weights don't fit the architecture.")
        optimizer = setup.built_in_optimizer
        if optimizer and shapes(state.optimizer) != shapes(optimizer.init(weights, state.seed)):
            raise ValueError("The optimizer's state doesn't fit the weights.")

    def with_weights(self, weights: Floats) -> "Fitted":
        """The same model with the user's edited weights, from which training then goes on."""
        state = self.state
        if np.array_equal(weights, state.best_weights()):
            return self
        weights = np.array(weights, dtype=float)
        if weights.shape != state.weights.shape or not np.isfinite(weights).all():
            raise ValueError(f"weights_ must be finite numbers of the shape {state.weights.shape}.")
        state = state._replace(
            weights=weights, result=weights, best=Best.unset(weights, state.updates)
        )
        # A user's optimizer isn't at hand, so its state is dropped, and it will begin anew.
        optimizer = self.setup.built_in_optimizer
        arrays = optimizer.after_change(state).optimizer if optimizer else {}
        return replace(self, state=state._replace(optimizer=arrays))


@dataclass(frozen=True)
class Prediction:
    """What a model's circuits gave for a chunk of rows."""

    #: The chunk's place among all the rows.
    rows: slice
    #: (models, rows, outputs).
    outputs: Floats
    #: False on an exact backend.
    has_shot_noise: bool
    #: The shots behind the outputs, if they were kept.
    shots: Shots | None
    model: Model
    head_weights: Floats

    @property
    def lacks_shots(self) -> bool:
        return self.has_shot_noise and self.shots is None

    def scores(self, outputs: Floats | None = None) -> Floats:
        """Apply the head, to other outputs if they are given: (models, rows, scores)."""
        return self.model.head.scores(
            self.head_weights, self.outputs if outputs is None else outputs
        )

    def outputs_std(self) -> Floats:
        """The standard errors of the outputs."""
        return self._spread().std if self.has_shot_noise else np.zeros_like(self.outputs)

    def std_of(self, read: Callable[[Floats], Floats]) -> Floats:
        """The standard errors of what ``read`` makes of the scores."""
        if not self.has_shot_noise:
            return np.zeros_like(read(self.scores()))
        n_models, _, n_outputs = self.outputs.shape
        unit = np.tile(np.eye(n_outputs), (n_models, 1, 1))
        matrices = self.scores(unit) - self.scores(0 * unit)
        return self._spread().times(matrices[:, None]).std_of(read, self.scores())

    def counts(self, n_qubits: int) -> list[list[Counts]]:
        """Each row's counts, with one model's bases after another's."""
        counts = np.array(self._kept().counts(n_qubits)).reshape(*self.outputs.shape[:2], -1)
        return [own.ravel().tolist() for own in counts.swapaxes(0, 1)]

    def _spread(self) -> Spread:
        if self._kept().tallies[0].counts.sum() < 2:
            raise ConfigError(
                "One shot shows no spread: return_std needs predict_shots of 2 or more."
            )
        spread = self._kept().spread(self.model.lowered.observables)
        return Spread(*(part.reshape(*self.outputs.shape[:2], *part.shape[1:]) for part in spread))

    def _kept(self) -> Shots:
        if self.shots is None:
            raise StorageError(
                "These rows' result was paid for earlier, and stored without its shots, so it has "
                "no errors or counts. Predict them without return_std to get its values."
            )
        return self.shots


class Predictor:
    """Runs rows through a model a chunk at a time, so that memory stays bounded.

    ``predict_shots`` and ``shots`` are the user's, if any. The latter count only under a recipe
    that gives every circuit the same number. ``is_complex`` is as ``evaluator`` was compiled.
    """

    def __init__(
        self,
        setup: Setup,
        backend: Backend,
        evaluator: Evaluator,
        predict_shots: int | None = None,
        shots: int | None = None,
        *,
        is_complex: bool = False,
    ) -> None:
        architecture = setup.architecture
        self._model, self._n_models = (
            architecture.model.on(backend, is_complex),
            architecture.n_models,
        )
        if predict_shots is None and architecture.recipe.shot_rule == "equal":
            predict_shots = shots or backend.shots
        self._scaler, self.shots = setup.scaler, predict_shots or DEFAULT_SHOTS
        self.backend, self.evaluator = backend, evaluator
        #: What ``run`` has spent so far.
        self.usage, self.job_ids = Usage(), list[str]()

    def price(self, n_rows: int) -> Usage:
        """What predicting this many rows would spend."""
        return self.evaluator.estimate([request for _, request in self._chunks(n_rows)])

    def scores(self, X: Floats, weights: Floats, seed: int) -> Iterator[tuple[slice, Floats]]:
        """Yield each chunk's slice of ``X``, with its (models, rows, scores) array."""
        return ((chunk.rows, chunk.scores()) for chunk in self.run(X, weights, seed))

    def run(
        self, X: Floats, weights: Floats, seed: int, keeps_shots: bool = False
    ) -> Iterator[Prediction]:
        """Run each chunk of ``X``. Shots that were paid for are always kept, in case of need."""
        has_shot_noise = self.backend.has_shot_noise
        keeps_shots = keeps_shots or self.backend.is_paid
        lowered, (circuit_weights, head_weights) = self._model.lowered, self._model.split(weights)
        self.evaluator.admit(self.price(len(X)))
        with closing(self.evaluator):
            for rows, request in self._chunks(len(X)):
                features = np.ascontiguousarray(self._scaler(X[rows]))
                angles = lowered.angles(features[None], circuit_weights).angles
                # The same rows meet the same shot noise again, and other rows other noise.
                rng = generator(seed, Stream.PREDICTION, rows.start, zlib.crc32(features.data))
                flat = angles.reshape(request.rows, lowered.angles.n_slots)
                found = self.evaluator.evaluate(
                    flat, request._replace(keeps_shots=keeps_shots), rng
                )
                self.usage += found.usage
                self.job_ids += found.job_ids
                outputs = lowered.observables.outputs(found.values)
                by_model = outputs.reshape(self._n_models, len(features), -1)
                yield Prediction(
                    rows, by_model, has_shot_noise, found.shots, self._model, head_weights
                )

    def _chunks(self, n_rows: int) -> Iterator[tuple[slice, Request]]:
        size = max(1, self.evaluator.chunk_rows // self._n_models)
        for start in range(0, n_rows, size):
            rows = min(size, n_rows - start) * self._n_models
            yield slice(start, start + size), Request(rows, output_shots=self.shots)
