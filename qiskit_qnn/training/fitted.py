"""A fitted model: how it was set up, where its training stands, and its scores for new rows."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend, Evaluator, Request, Usage
from qiskit_qnn.digests import stored_as
from qiskit_qnn.model.architecture import Architecture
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
        self._scaler, self._shots = setup.scaler, predict_shots or DEFAULT_SHOTS
        self._evaluator = evaluator

    def price(self, n_rows: int) -> Usage:
        """What predicting this many rows would spend."""
        return self._evaluator.estimate([request for _, request in self._chunks(n_rows)])

    def scores(self, X: Floats, weights: Floats, seed: int) -> Iterator[tuple[slice, Floats]]:
        """Yield each chunk's slice of ``X``, with its (models, rows, scores) array."""
        lowered, (circuit_weights, head_weights) = self._model.lowered, self._model.split(weights)
        self._evaluator.admit(self.price(len(X)))
        with closing(self._evaluator):
            for rows, request in self._chunks(len(X)):
                features = np.ascontiguousarray(self._scaler(X[rows]))
                angles = lowered.angles(features[None], circuit_weights).angles
                # The same rows meet the same shot noise again, and other rows other noise.
                rng = generator(seed, Stream.PREDICTION, rows.start, zlib.crc32(features.data))
                flat = angles.reshape(request.rows, lowered.angles.n_slots)
                values = self._evaluator.evaluate(flat, request, rng).values
                outputs = lowered.observables.outputs(values)
                by_model = outputs.reshape(self._n_models, len(features), -1)
                yield rows, self._model.head.scores(head_weights, by_model)

    def _chunks(self, n_rows: int) -> Iterator[tuple[slice, Request]]:
        size = max(1, self._evaluator.chunk_rows // self._n_models)
        for start in range(0, n_rows, size):
            rows = min(size, n_rows - start) * self._n_models
            yield slice(start, start + size), Request(rows, output_shots=self._shots)
