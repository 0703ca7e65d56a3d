"""What a fit is given, and what it has made so far."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.digests import digest
from qiskit_qnn.training.architecture import Architecture
from qiskit_qnn.training.defaults import Settings, Shape
from qiskit_qnn.training.scaling import Scaler
from qiskit_qnn.training.state import Best, Record, State


@dataclass(frozen=True)
class Data:
    """Checked rows, all of positive weight.

    ``y`` indexes ``classes``, or without classes holds the targets in the shape they came in.
    """

    X: Floats
    y: NDArray[Any]
    weights: Floats
    classes: NDArray[Any] | None
    feature_names: list[str] | None

    @property
    def shape(self) -> Shape:
        targets = self.y[0].size if self.classes is None else len(self.classes)
        return Shape(len(self.X), self.X.shape[1], targets, self.classes is None)

    def digest(self) -> str:
        return digest(self.X, self.y, self.weights, self.classes, self.feature_names)


@dataclass(frozen=True)
class TargetScale:
    """A regressor learns (y - mean) / deviation. Both have the shape of one row of y."""

    mean: Floats
    deviation: Floats


@dataclass(frozen=True)
class Fitted:
    """A model and the state of its training. A checkpoint is one that isn't ``finished``."""

    architecture: Architecture
    feature_names: list[str] | None
    scaler: Scaler
    classes: NDArray[Any] | None
    target_scale: TargetScale | None
    settings: Settings
    state: State
    #: The weights that predict.
    weights: Floats
    history: list[Record]
    #: Of the latest fit alone.
    usage: Usage
    #: What the backend has learnt during that fit.
    memory: dict[str, Floats]
    finished: bool
    #: Training rows behind the weights, which is what the penalty is set against.
    rows_seen: int
    batches_per_epoch: int
    #: Digests that tell a warm start whether the backend, or the rows and batches, have changed.
    backend_digest: str
    task_digest: str

    def __post_init__(self) -> None:
        architecture, state = self.architecture, self.state
        shape = (
            architecture.n_models,
            architecture.n_circuit_weights + architecture.head.n_weights,
        )
        counters = (state.updates, state.positions, state.planned, state.remaining)
        targets = self.target_scale.mean if self.target_scale else self.classes
        fits = [
            *(w.shape == shape for w in (self.weights, state.weights, state.best.weights)),
            state.moments.shape == (2, *shape),
            *(c.shape == shape[:1] for c in (*counters, state.unscored, *state.best[1:])),
            self.scaler.origin.shape == self.scaler.unit.shape == (architecture.n_features,),
            targets is not None and targets.size == architecture.n_targets,
            (self.classes is None) == (architecture.multiclass is None),
            len(self.history) == state.step,
            np.isfinite(self.weights).all(),
        ]
        if not all(fits):
            raise ValueError("The weights don't fit the architecture.")

    def with_weights(self, weights: Floats) -> "Fitted":
        """Weights that a user has changed are also where training goes on from."""
        if np.array_equal(weights, self.weights):
            return self
        weights = np.array(weights, dtype=float)
        state = self.state._replace(weights=weights, best=Best.unset(weights, self.state.updates))
        return replace(self, weights=weights, state=state)
