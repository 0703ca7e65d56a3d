"""The training state: one plain value that checkpoints, warm starts and saved models all hold."""

from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict

from qiskit_qnn.arrays import Bools, Floats, Ints


class Record(TypedDict):
    """One step of ``history_``. Losses and scores are means over the models at work."""

    step: int
    loss: float
    validation_score: float | None
    validation_loss: float | None
    gradient_norm: float
    shots: int
    job_id: str | None


class Best(NamedTuple):
    """Each model's best weights on the validation rows so far."""

    weights: Floats
    score: Floats
    loss: Floats
    #: The model's number of updates when it last made real progress.
    progress_at: Ints

    @classmethod
    def unset(cls, weights: Floats, updates: Ints) -> "Best":
        worst = np.full(len(weights), np.inf)
        return cls(weights, -worst, worst, updates)


class State(NamedTuple):
    """Arrays have one entry per model, and are replaced, never changed."""

    seed: int
    #: Steps since the first fit began.
    step: int
    weights: Floats
    moments: Floats
    #: Updates behind the moments.
    updates: Ints
    #: Batches drawn; see ``Batcher``.
    positions: Ints
    #: Steps that the current fit set out to take, and those still to take.
    planned: Ints
    remaining: Ints
    #: Whether the weights have changed since they were last validated.
    unscored: Bools
    best: Best

    @classmethod
    def fresh(cls, seed: int, weights: Floats, step: int = 0) -> "State":
        zeros = np.zeros(len(weights), dtype=np.intp)
        return cls(
            seed=seed,
            step=step,
            weights=weights,
            moments=np.zeros((2, *weights.shape)),
            updates=zeros,
            positions=zeros,
            planned=zeros,
            remaining=zeros,
            unscored=zeros > 0,
            best=Best.unset(weights, zeros),
        )

    @property
    def steps_left(self) -> int:
        return int(self.remaining.max())

    @property
    def steps_taken(self) -> int:
        """In the current fit."""
        return int(self.planned.max()) - self.steps_left

    def best_weights(self) -> Floats:
        """The best on validation, or the latest for a model that has no validation rows."""
        return np.where(np.isfinite(self.best.loss)[:, None], self.best.weights, self.weights)
