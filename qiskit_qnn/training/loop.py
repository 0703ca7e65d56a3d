"""The training step: one backend call for all models' batches, shifts and validation rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.protocol import Evaluation, Evaluator, Request, Usage
from qiskit_qnn.errors import DivergedError
from qiskit_qnn.training.batches import Batcher, Rows
from qiskit_qnn.training.model import Model
from qiskit_qnn.training.optimizers import Sgd
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import Best, State

# A fall in validation loss that is smaller than this doesn't renew the patience.
_PROGRESS = 1e-4
_UNUSED_RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Schedule:
    """The rate falls along a cosine to ``final_share`` of itself. Exact backends have 0 shots."""

    optimizer: Sgd
    learning_rate: float
    final_share: float
    #: The loss gains ½·Σ penalty·weight².
    penalty: Floats
    shots: int
    output_shots: int
    validate_every: int
    #: In epochs.
    patience: int | None

    def rates(self, state: State) -> Floats:
        if self.final_share == 1:
            return np.array([[self.learning_rate]])
        left = np.sin(np.pi / 2 * state.remaining / np.maximum(1, state.planned))[:, None] ** 2
        rates: Floats = self.learning_rate * (self.final_share + (1 - self.final_share) * left)
        return rates


class Report(NamedTuple):
    """What a call found. ``validation`` is the (score, loss) of the weights before the step."""

    usage: Usage
    job_ids: tuple[str, ...]
    validation: tuple[float, float] | None
    loss: float = math.nan
    gradient_norm: float = math.nan


class Trainer:
    """Takes a state to the next. It holds no state of the run itself."""

    def __init__(
        self, model: Model, batcher: Batcher, schedule: Schedule, evaluator: Evaluator
    ) -> None:
        self._model, self.batcher, self.schedule = model, batcher, schedule
        self._evaluator = evaluator
        self._validated = batcher.n_validation > 0
        # Validation rows ride with the step. Only more than a call holds get calls of their own.
        self._stretch = max(1, evaluator.chunk_rows // len(self._validated))
        self._starts = range(0, int(batcher.n_validation.max()), self._stretch)
        self._first_validation = batcher.validation(0, self._stretch)

    def requests(self, state: State) -> Iterator[Request]:
        """The calls from this state to the end of a fit that doesn't stop early."""
        unscored, last = state.unscored, state.steps_left
        for taken in range(last + 1):
            active = state.remaining > taken
            due = self._due(unscored, state.step + taken, closing=taken == last)
            gradient_rows = int(self.batcher.sizes(state.positions + taken)[active].sum())
            for start in self._starts or [0]:
                counts = (self.batcher.n_validation[due] - start).clip(0, self._stretch)
                if rows := gradient_rows + int(counts.sum()):
                    yield self._request(rows, gradient_rows)
                gradient_rows = 0
            unscored = unscored & ~due | active

    def step(self, state: State) -> tuple[State, Report]:
        """Update every model that has steps left, and validate the weights it had before."""
        model, schedule, lowered = self._model, self.schedule, self._model.lowered
        active = state.remaining > 0
        batch = self.batcher.batch(state.positions, active)
        point = schedule.optimizer.look_ahead(state.weights, state.moments)
        circuit_weights, head_weights = model.split(point)
        trace = lowered.angles(batch.features, circuit_weights)
        angles = trace.angles[batch.real]
        state, evaluation, report = self._call(state, angles, closing=False)

        outputs = self._outputs(evaluation.values[: len(angles)], batch.real)
        scores = model.head.scores(head_weights, outputs)
        losses, d_scores = model.loss.with_gradient(scores, batch.targets)
        d_scores *= batch.shares[..., None]
        d_head, d_outputs = model.head.pullback(head_weights, outputs, d_scores)
        d_angles = np.zeros(trace.angles.shape)
        d_values = lowered.observables.pullback(d_outputs[batch.real])
        d_angles[batch.real] = evaluation.pullback(d_values)
        d_circuit = lowered.angles.weight_gradient(trace, d_angles)
        gradient = np.concatenate([d_circuit, d_head], axis=1)

        loss = float(np.vdot(losses, batch.shares)) / np.count_nonzero(active)
        norm = math.sqrt(np.vdot(gradient, gradient))
        state = self._update(state, gradient + schedule.penalty * point, active)
        if not math.isfinite(loss + norm + np.vdot(state.weights, state.weights)):
            raise DivergedError(
                f"The loss or the weights stopped being finite at step {state.step}. "
                f"Try a learning_rate below {schedule.learning_rate:g}."
            )
        return state, Report(*report[:3], float(loss), norm)

    def close(self, state: State) -> tuple[Floats, Report]:
        """Validate the last step, and give the weights to keep.

        The state stays as it was, so that training on from it is the same as never stopping.
        """
        if not self._due(state.unscored, state.step, closing=True).any():
            return state.best_weights(), Report(Usage(), (), None)
        no_angles = np.zeros((0, self._model.lowered.angles.n_slots))
        closed, _, report = self._call(state, no_angles, closing=True)
        return closed.best_weights(), report

    def _update(self, state: State, gradient: Floats, active: Bools) -> State:
        schedule = self.schedule
        change, moments = schedule.optimizer.update(
            state.moments, gradient, schedule.rates(state), state.updates[:, None] + 1
        )
        if not active.all():
            change = change * active[:, None]
            moments = np.where(active[:, None], moments, state.moments)
        remaining = state.remaining - active
        if schedule.patience is not None:
            waited = state.updates - state.best.progress_at
            spent = waited >= schedule.patience * self.batcher.per_epoch
            remaining = np.where(spent & self._validated & ~state.unscored, 0, remaining)
        return State(
            seed=state.seed,
            step=state.step + 1,
            weights=state.weights - change,
            moments=moments,
            updates=state.updates + active,
            positions=state.positions + active,
            planned=state.planned,
            remaining=remaining,
            unscored=state.unscored | active,
            best=state.best,
        )

    def _due(self, unscored: Bools, step: int, closing: bool) -> Bools:
        now = closing or step % self.schedule.validate_every == 0
        return unscored & self._validated & now

    def _request(self, rows: int, gradient_rows: int) -> Request:
        return Request(rows, gradient_rows, self.schedule.shots, self.schedule.output_shots)

    def _call(
        self, state: State, angles: Floats, closing: bool
    ) -> tuple[State, Evaluation, Report]:
        """Evaluate a batch's angles together with the validation that is due."""
        key = f"closing-{state.step}" if closing else f"step-{state.step + 1}"
        rng = _UNUSED_RNG
        if self.schedule.shots:
            rng = generator(state.seed, Stream.CLOSING if closing else Stream.STEP, state.step)
        due = self._due(state.unscored, state.step, closing)
        if not due.any():
            first = self._evaluator.evaluate(
                angles, self._request(len(angles), len(angles)), rng, key
            )
            return state, first, Report(first.usage, first.job_ids, None)

        first, score, loss = self._validate(state, due, self._first_validation, angles, rng, key)
        usage, job_ids = first.usage, first.job_ids
        for start in self._starts[1:]:
            if not (self.batcher.n_validation[due] > start).any():
                break
            rows = self.batcher.validation(start, start + self._stretch)
            more, *sums = self._validate(state, due, rows, angles[:0], rng, f"{key}-from-{start}")
            score, loss = score + sums[0], loss + sums[1]
            usage, job_ids = usage + more.usage, job_ids + more.job_ids
        best = _keep_best(state.best, state.weights, state.updates, score, loss, due)
        n_due = int(np.count_nonzero(due))
        report = Report(usage, job_ids, (float(score.sum()) / n_due, float(loss.sum()) / n_due))
        return state._replace(best=best, unscored=state.unscored & ~due), first, report

    def _validate(
        self,
        state: State,
        due: Bools,
        rows: Rows,
        batch_angles: Floats,
        rng: np.random.Generator,
        key: str,
    ) -> tuple[Evaluation, Floats, Floats]:
        """The evaluation, and these rows' part in each model's score and loss."""
        model, n_batch = self._model, len(batch_angles)
        circuit_weights, head_weights = model.split(state.weights)
        real, shares = rows.real & due[:, None], rows.shares * due[:, None]
        angles = model.lowered.angles(rows.features, circuit_weights).angles[real]
        angles = np.concatenate([batch_angles, angles])
        evaluation = self._evaluator.evaluate(angles, self._request(len(angles), n_batch), rng, key)
        scores = model.head.scores(head_weights, self._outputs(evaluation.values[n_batch:], real))
        merit = model.loss.merit(scores, rows.targets)
        losses = model.loss.with_gradient(scores, rows.targets)[0]
        return evaluation, np.vecdot(merit, shares), np.vecdot(losses, shares)

    def _outputs(self, values: Floats, real: Bools) -> Floats:
        outputs = np.zeros((*real.shape, self._model.head.n_outputs))
        outputs[real] = self._model.lowered.observables.outputs(values)
        return outputs


def _keep_best(
    best: Best, weights: Floats, updates: Ints, score: Floats, loss: Floats, due: Bools
) -> Best:
    """A higher score wins, and a lower loss breaks ties."""
    score = score.round(12)  # Equal counts of right answers must tie, however they were summed.
    better = due & ((score > best.score) | (score == best.score) & (loss < best.loss))
    if not better.any():
        return best
    progress = better & ((score > best.score + _PROGRESS) | (loss < best.loss - _PROGRESS))
    return Best(
        np.where(better[:, None], weights, best.weights),
        np.where(better, score, best.score),
        np.where(better, loss, best.loss),
        np.where(progress, updates, best.progress_at),
    )
