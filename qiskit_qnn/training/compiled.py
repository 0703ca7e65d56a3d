"""The loop's fast path on ``exact``: many steps in one compiled call.

It does what ``Trainer.step`` does, for the optimizers, heads and losses that are named here.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn import losses
from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.fits import records
from qiskit_qnn.backends.native.fits.runner import StepRunner, make_runner
from qiskit_qnn.backends.protocol import Evaluator, Usage
from qiskit_qnn.circuits.angles import as_products
from qiskit_qnn.circuits.outputs import PauliSums
from qiskit_qnn.model.heads import Head
from qiskit_qnn.training.batches import Batcher
from qiskit_qnn.training.optimizers import descent
from qiskit_qnn.training.optimizers.protocol import Context, Optimizer, RateFunction
from qiskit_qnn.training.state import LEAST_PROGRESS, Best, State, StepRecord

# Looked up by exact type: a subclass may do anything, so it takes the plain loop.
_RULES: dict[type, int] = {
    descent.Sgd: records.SGD,
    descent.Nesterov: records.NESTEROV,
    descent.Adam: records.ADAM,
    descent.Adagrad: records.ADAGRAD,
}
_LOSSES: dict[tuple[type, losses.Score], int] = {
    (losses.CrossEntropy, losses.accuracy): records.CROSS_ENTROPY,
    (losses.SquaredError, losses.r_squared): records.SQUARED_ERROR,
    (losses.SquaredError, losses.sign_accuracy): records.SIGNED_SQUARED_ERROR,
}
#: Where the compiled loop keeps each of an optimizer's arrays.
_MOMENTS = {"velocity": "mean", "mean": "mean", "square": "square"}
# The most numbers that one call holds for its steps: row numbers, noise and logged progress.
_MOST_NUMBERS = 1 << 19


@dataclass(frozen=True)
class CompiledSteps:
    """Takes many steps in one call. The result doesn't depend on how steps are split into calls."""

    runner: StepRunner
    batcher: Batcher
    #: As in ``Meter``. It decides how many jobs a step counts as.
    rows_per_call: int
    #: The learning rate, or the user's function for it.
    rate: float | RateFunction

    def advance(self, state: State, most_steps: int, every_step: bool) -> Iterator[State]:
        """Take up to that many steps, and yield the state after the last, or after every one.

        If the fit diverges, a state's last record has a loss that isn't finite.
        """
        n_numbers = len(state.weights) * self.batcher.numbers_per_batch
        n_numbers += every_step * 4 * state.weights.size
        n_steps = min(most_steps, self.runner.steps_per_call, max(1, _MOST_NUMBERS // n_numbers))
        rows, noise = self.batcher.draw(state.positions, np.minimum(state.remaining, n_steps))
        steps, rate = range(state.step, state.step + rows.shape[1]), self.rate
        rates = np.array([*map(rate, steps)]) if callable(rate) else np.full(len(steps), rate)
        last = _progress(state)
        by_model, between = self.runner.run(last, records.Batches(rows, noise, rates), every_step)

        log = by_model.sum(axis=0)
        if not (is_finite := np.isfinite(log[:, records.LOSS])).all():
            log = log[: is_finite.argmin() + 1]
        most_validated = by_model[..., records.VALIDATION_ROWS].max(axis=0)
        jobs = np.maximum(1, np.ceil(most_validated / self.rows_per_call)).cumsum()
        circuits = log[:, [records.TRAINING_ROWS, records.VALIDATION_ROWS]].sum(axis=1).cumsum()
        written = 0
        for progress in [*between[: len(log) - 1], last._replace(step=state.step + len(log))]:
            taken = progress.step - state.step
            _write_history(state.history, state.step + written, log[written:taken])
            usage = Usage(int(jobs[taken - 1]), int(circuits[taken - 1]))
            yield _moved_on(state, progress, usage)
            written = taken


def compile_steps(
    optimizer: Optimizer,
    context: Context,
    evaluator: Evaluator,
    validate_every: int,
    rows_per_call: int,
) -> CompiledSteps | None:
    """Set up the compiled loop for a fit, or give None if it has a part that the loop lacks."""
    model, settings, batcher = context.model, context.settings, context.batcher
    task, head = batcher.task, model.head
    rule, loss = _RULES.get(type(optimizer)), _LOSSES.get((type(model.loss), model.score))
    has_known_outputs = type(head) is Head and type(model.lowered.observables) is PauliSums
    if rule is None or loss is None or not has_known_outputs:
        return None
    if task.features.dtype == np.float32:  # The loop would need a copy of twice the size.
        return None
    products = as_products(model.lowered.angles, task.features)
    # Noise goes on the features, before any function of them.
    if products is None or (batcher.feature_noise and products.columns is not task.features):
        return None
    examples = records.Examples(
        features=_plain(products.columns, float),
        labels=_plain(task.labels, np.int64),
        codes=_plain(task.codes, float),
        row_weights=_plain(task.row_weights, float),
        mean_weight=batcher.mean_weight,
        validation_weight=batcher.validation_weight,
        validation_rows=np.concatenate(task.validation_rows),
        validation_starts=np.cumsum([0, *batcher.n_validation]),
    )
    schedule = records.Schedule(
        rule=rule,
        final_rate_fraction=1.0 if context.rate_at else float(settings.final_rate_fraction),
        momentum=float(settings.momentum),
        square_decay=descent.ADAM_BETA2,
        epsilon=descent.EPSILON,
        penalty=_plain(context.penalty, float),
        is_frozen=model.unless_frozen(np.ones(len(context.penalty))) == 0,
        validate_every=int(validate_every),
        patience=(settings.patience or 0) * batcher.per_epoch * (batcher.n_validation > 0),
        least_progress=LEAST_PROGRESS,
    )
    scoring = records.Scoring(float(head.gain), bool(head.bias_only), loss)
    runner = make_runner(
        evaluator, model.lowered, products, scoring, examples, schedule, batcher.width
    )
    rate = context.rate_at or float(settings.learning_rate)
    return None if runner is None else CompiledSteps(runner, batcher, rows_per_call, rate)


def _plain(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    """Make an array contiguous, writable and of this type, with a copy only if that is needed."""
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE", "ENSUREARRAY"])


def _progress(state: State) -> records.Progress:
    """Copies of the state's arrays, for the compiled loop to change."""
    moments = {name: np.zeros(state.weights.shape) for name in ("mean", "square")}
    for name, array in state.optimizer.items():
        moments[_MOMENTS[name]][:] = array
    return records.Progress(
        step=int(state.step),
        weights=np.array(state.weights, float, order="C"),
        mean=moments["mean"],
        square=moments["square"],
        updates=np.array(state.updates, np.int64),
        planned=np.array(state.planned, np.int64),
        remaining=np.array(state.remaining, np.int64),
        unscored=np.array(state.unscored, bool),
        best_weights=np.array(state.best.weights, float, order="C"),
        best_score=np.array(state.best.score, float),
        best_loss=np.array(state.best.loss, float),
        progress_at=np.array(state.best.progress_at, np.int64),
    )


def _moved_on(state: State, progress: records.Progress, usage: Usage) -> State:
    """The state with the loop's progress, and with what that took."""
    best = progress.best_weights, progress.best_score, progress.best_loss, progress.progress_at
    return state._replace(
        step=progress.step,
        weights=progress.weights,
        optimizer={name: getattr(progress, _MOMENTS[name]) for name in state.optimizer},
        updates=progress.updates,
        positions=state.positions + (progress.updates - state.updates),
        remaining=progress.remaining,
        unscored=progress.unscored,
        best=Best(*best),
        usage=state.usage + usage,
    )


def _write_history(history: list[StepRecord], start: int, log: Floats) -> None:
    """Add the records of the steps after ``start``. Each validates the weights before it."""
    del history[start:]
    for step, numbers in enumerate(log.tolist(), start + 1):
        active, _, loss, square, due, _, score, validation_loss = numbers
        if due:
            scored = history[-1].copy()  # The record may be part of an earlier model's history.
            scored["validation_score"] = score / due
            scored["validation_loss"] = validation_loss / due
            history[-1] = scored
        record: StepRecord = {
            "step": step,
            "loss": loss / active,
            "validation_score": None,
            "validation_loss": None,
            "gradient_norm": math.sqrt(square),
            "shots": 0,
            "job_id": None,
        }
        history.append(record)
