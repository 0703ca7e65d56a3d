"""A fit's settings, and its state: the plain values that checkpoints and saved models hold."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.digests import stored_as
from qiskit_qnn.model.architecture import BatchRule


@stored_as(
    "training.settings.Settings",
    "optimizer learning_rate final_rate_fraction momentum batch_size batch_rule epochs "
    "max_steps shots output_shots validation_fraction validates_every_step patience alpha "
    "feature_noise groups_shifts budget_seconds budget_shots batch_fraction",
)
@dataclass(frozen=True)
class Settings:
    """A fit's resolved training settings. They are stored, so a resumed fit keeps its own."""

    optimizer: str
    learning_rate: float
    #: The fraction of the rate that is left at the last step. At 1, the rate is constant.
    final_rate_fraction: float
    momentum: float
    batch_size: int
    batch_rule: BatchRule
    #: Training ends at whichever of these two is set and comes first.
    epochs: int | None
    max_steps: int | None
    #: Shots for a shifted circuit, and for a row's outputs. Both are 0 on an exact backend.
    shots: int
    output_shots: int
    validation_fraction: float
    #: If not, validation is spaced out so that it takes no more rows than training does.
    validates_every_step: bool
    #: The epochs without progress after which a model stops.
    patience: int | None
    alpha: float
    #: The standard deviation of the noise that a batch's scaled features get.
    feature_noise: float
    #: Whether several gates may be shifted in one circuit. A run's jobs depend on it.
    groups_shifts: bool = True
    #: The most that the fit may spend.
    budget_seconds: float | None = None
    budget_shots: int | None = None
    #: The fraction of all rows seen that a batch holds. Gauss-Newton takes shorter steps below 1.
    batch_fraction: float = 1.0

    def is_past_budget(self, usage: Usage) -> bool:
        """Whether ``usage`` is more than the fit may spend."""
        seconds, shots = self.budget_seconds or math.inf, self.budget_shots or math.inf
        return usage.qpu_seconds > seconds or usage.shots > shots


NamedArrays = dict[str, NDArray[Any]]


def shapes(arrays: NamedArrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


# A change in validation score or loss that is smaller than this doesn't renew the patience.
LEAST_PROGRESS = 1e-4


class StepRecord(TypedDict):
    """One step of training, as an entry of an estimator's ``history_``.

    It is a plain dict. Where several binary models train, losses and scores are means over them.

    Attributes
    ----------
    step : int
        The step's number, from 1. A warm start counts on.
    loss : float
        The loss on the step's batch, before the update and without the penalty.
    validation_score, validation_loss : float or None
        The accuracy (in regression, about R²) and the loss on the validation rows after the
        update. None if the step wasn't validated.
    gradient_norm : float or None
        The length of the loss's gradient. None where none is measured: under the surrogate, and in
        Gauss-Newton's last step.
    shots : int
        The shots that the step took.
    job_id : str or None
        The ids of the step's jobs on a device, separated by spaces.

    Examples
    --------
    >>> from qiskit_qnn import QNNClassifier
    >>> model = QNNClassifier(backend="exact", max_steps=3).fit([[0.0], [1.0]], [0, 1])
    >>> [record["step"] for record in model.history_]
    [1, 2, 3]
    """

    step: int
    loss: float
    validation_score: float | None
    validation_loss: float | None
    gradient_norm: float | None
    shots: int
    job_id: str | None


@stored_as(None, "weights score loss progress_at")
class Best(NamedTuple):
    """Each model's best weights on the validation rows so far."""

    weights: Floats
    score: Floats
    loss: Floats
    #: The model's number of updates when it last made real progress.
    progress_at: Ints

    @classmethod
    def unset(cls, weights: Floats, updates: Ints) -> "Best":
        """The record of models that haven't been validated yet."""
        worst = np.full(len(weights), np.inf)
        return cls(weights, -worst, worst, updates)


@stored_as(
    None,
    "seed step weights optimizer updates positions planned remaining unscored best history "
    "usage memory result",
)
class State(NamedTuple):
    """The state of training. Its arrays have the models on the first axis, and never change."""

    seed: int
    #: Steps since the first fit began.
    step: int
    weights: Floats
    #: The optimizer's own state, and the number of updates behind it.
    optimizer: NamedArrays
    updates: Ints
    #: Batches drawn; see ``Batcher``.
    positions: Ints
    #: Steps that the current fit set out to take, and those still to take.
    planned: Ints
    remaining: Ints
    #: Whether the weights have changed since they were last validated.
    unscored: Bools
    best: Best
    #: Later states append to the same list, so only its first ``step`` records belong to this one.
    history: list[StepRecord]
    #: What the current fit has spent, and what its backend has learnt meanwhile.
    usage: Usage
    memory: dict[str, Floats]
    #: The weights to predict with, once the last step has been validated too.
    result: Floats | None = None

    @classmethod
    def fresh(cls, seed: int, weights: Floats, optimizer: NamedArrays) -> "State":
        """The state of models that have taken no step, and have none planned."""
        zeros = np.zeros(len(weights), dtype=np.intp)
        return cls(
            seed=seed,
            step=0,
            weights=weights,
            optimizer=optimizer,
            updates=zeros,
            positions=zeros,
            planned=zeros,
            remaining=zeros,
            unscored=zeros > 0,
            best=Best.unset(weights, zeros),
            history=[],
            usage=Usage(),
            memory={},
        )

    @property
    def steps_left(self) -> int:
        return int(max(self.remaining.tolist()))  # NumPy is slower with so few, in every step.

    @property
    def steps_taken(self) -> int:
        """The number of steps that the current fit has taken."""
        return int(max(self.planned.tolist())) - self.steps_left

    @property
    def is_finished(self) -> bool:
        return self.result is not None and not self.steps_left

    @property
    def records(self) -> list[StepRecord]:
        """The history up to this state."""
        return self.history[: self.step]

    def best_weights(self) -> Floats:
        """The weights to predict with: the best on validation, or else the latest."""
        if self.result is not None:
            return self.result
        return np.where(np.isfinite(self.best.loss)[:, None], self.best.weights, self.weights)

    def restarted(self, optimizer: NamedArrays) -> "State":
        """This state for an optimizer that begins anew, with these arrays and no updates."""
        updates = np.zeros(len(self.weights), dtype=np.intp)
        best = self.best._replace(progress_at=updates)
        return self._replace(optimizer=optimizer, updates=updates, best=best)

    def validated(self, score: Floats, loss: Floats, due: Bools) -> "State":
        """Record the ``due`` models' validation, and keep their best weights.

        A lower loss breaks a tie in score.
        """
        best = self.best
        score = score.round(12)  # Equal counts of right answers must tie, however they were summed.
        better = due & ((score > best.score) | (score == best.score) & (loss < best.loss))
        if better.any():
            gained = (score > best.score + LEAST_PROGRESS) | (loss < best.loss - LEAST_PROGRESS)
            best = Best(
                np.where(better[:, None], self.weights, best.weights),
                np.where(better, score, best.score),
                np.where(better, loss, best.loss),
                np.where(better & gained, self.updates, best.progress_at),
            )
        return self._replace(best=best, unscored=self.unscored & ~due)
