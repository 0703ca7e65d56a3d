"""The one training loop: ask the optimizer what to measure, measure it, and update."""

import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.protocol import Request, Usage
from qiskit_qnn.errors import DivergedError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.admission import admit, tell_if_slow
from qiskit_qnn.training.batches import Batcher
from qiskit_qnn.training.measuring import Answer, Meter, Validation
from qiskit_qnn.training.optimizers import optimizer_class
from qiskit_qnn.training.optimizers.protocol import Query, Update
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import State, StepRecord

if TYPE_CHECKING:
    from qiskit_qnn.training.compiled import CompiledSteps

_UNUSED_RNG = np.random.default_rng(0)


def train(
    problems: Sequence[Problem],
    state: State,
    run: Run,
    stop: Callable[[], bool] = lambda: False,
    every_step: bool = False,
) -> Generator[State, None, None]:
    """Train, and yield the state at the start, after the steps, and last with its ``result``.

    States come after each step, except that the compiled loop of ``exact`` takes a fraction of a
    second's worth at a time. ``every_step`` has it take one, which changes no result.
    Several problems of one ``layout`` train side by side on an exact backend, from their joined
    states. ``stop`` is asked after each state whether to end there.
    """
    trainer, backend = Trainer(problems, run), problems[0].backend
    state = state._replace(history=state.records, result=None)
    with closing(trainer.evaluator):
        if not stop():
            usage = trainer.price(state) if backend.is_device else trainer.rough_price(state)
            admit(trainer.evaluator, usage, state, trainer.price)
            tell_if_slow(trainer.evaluator, usage)
        trainer.evaluator.recall(state.memory)
        yield state
        while state.steps_left and not stop():
            state = trainer.advance(state, 1 if every_step else state.steps_left)
            yield state
        state = trainer.finish(state)
    yield state


class Trainer:
    """Takes training steps, and estimates what the remaining ones will cost."""

    def __init__(self, problems: Sequence[Problem], run: Run) -> None:
        setup, backend = problems[0].setup, problems[0].backend
        self._settings, model = setup.settings, setup.architecture.model.on(backend)
        self._batcher = Batcher.joined([problem.batcher for problem in problems])
        penalty = np.concatenate([problem.penalty for problem in problems])
        self._optimizer = optimizer_class(setup.settings.optimizer)(setup.settings, model, penalty)
        program = replace(model.lowered.program, groups_shifts=setup.settings.groups_shifts)
        self.evaluator = backend.compile(program, run)
        rows_per_call = max(1, self.evaluator.chunk_rows // setup.architecture.n_models)
        self._meter = Meter(model, self._batcher, self.evaluator, rows_per_call)
        self._validates = self._batcher.n_validation > 0
        sparingly = max(1, int(self._batcher.n_validation.max()) // setup.settings.batch_size)
        self._validate_every = 1 if setup.settings.validates_every_step else sparingly
        has_budget = setup.settings.budget_seconds or setup.settings.budget_shots
        self._watches_budget = bool(has_budget) and backend.is_paid
        if setup.settings.budget_seconds:
            self.evaluator.wait_for_first_bill()
        self._is_exact, self._rows_per_call = setup.settings.output_shots == 0, rows_per_call

    @cached_property
    def _compiled(self) -> "CompiledSteps | None":
        """The compiled loop for this fit, or None if it can't take it."""
        if not self._is_exact:
            return None
        from qiskit_qnn.training.compiled import compile_steps  # It imports Numba.

        parts = self._optimizer, self._batcher, self.evaluator
        return compile_steps(*parts, self._validate_every, self._rows_per_call)

    def price(self, state: State) -> Usage:
        """What the rest of the fit will spend, unless it ends early."""
        self.evaluator.recall(state.memory)
        return self.evaluator.estimate(list(self._requests(state)))

    def rough_price(self, state: State) -> Usage:
        """Estimate ``price`` from one step. Pricing every step of a quick fit outlasts the fit."""
        active = state.remaining > 0
        if not active.any():
            return Usage()
        # Gauss-Newton's first and last steps measure less than those between.
        typical = _counted(state, active) if state.steps_left > 2 else state
        query, nobody = self._optimizer.query(typical), np.zeros_like(active)
        training, validation = (
            self.evaluator.estimate(list(self._meter.requests(query, *who)))
            for who in ((active, nobody), (nobody, active))
        )
        steps = float(state.remaining[active].mean())
        validations = steps / self._validate_every
        return Usage(
            jobs=state.steps_left * training.jobs,
            circuits=round(steps * training.circuits + validations * validation.circuits),
            shots=round(steps * training.shots + validations * validation.shots),
        )

    def _requests(self, state: State) -> Iterator[Request]:
        """The backend requests that the remaining steps and the last validation will make."""
        while state.steps_left:
            active, due = state.remaining > 0, self._due(state)
            yield from self._meter.requests(self._optimizer.query(state), active, due)
            state = _counted(state._replace(unscored=state.unscored & ~due), active)
        idle, due = state.remaining > 0, state.unscored & self._validates
        yield from self._meter.requests(self._closing_query(state), idle, due)

    def advance(self, state: State, most_steps: int) -> State:
        """Take a step, or up to ``most_steps`` if the compiled loop can take this fit."""
        if self._compiled is None:
            return self.step(state)
        state = self._compiled.advance(state, most_steps)
        self._require_finite(state.history[-1]["loss"], state.step)
        return state

    def step(self, state: State) -> State:
        """Update every model that has steps left, and validate the weights that it had before."""
        active, due = state.remaining > 0, self._due(state)
        query = self._optimizer.query(state)
        rng, key = self._generator(state, Stream.STEP), f"step-{state.step + 1}"
        answer = self._meter.answer(query, active, Validation(state.weights, due), rng, key)
        if due.any():
            state = state.validated(answer.score, answer.loss, due)
            last = state.step - 1
            state.history[last] = _with_validation(state.history[last], answer, due)
        update = self._optimizer.update(state, answer.measurements)
        record = _record(state.step + 1, answer, update, active)
        total = record["loss"] + (record["gradient_norm"] or 0.0) + update.weights.sum()
        self._require_finite(total, record["step"])
        state.history[state.step :] = [record]
        done = self._out_of_patience(state)
        if update.converged is not None:
            done = done | update.converged
        moved = _counted(_updated(state, update, active), active)
        moved = moved._replace(
            remaining=np.where(done, 0, moved.remaining),
            usage=state.usage + answer.usage,
            memory=self.evaluator.remember(),
        )
        return self._within_budget(moved) if self._watches_budget else moved

    def _within_budget(self, state: State) -> State:
        """Cut the remaining steps if jobs cost more than planned and the budget is short."""

        def shortened(steps: int) -> State:
            cut = state.remaining - state.remaining.clip(max=steps)
            return state._replace(planned=state.planned - cut, remaining=state.remaining - cut)

        def is_over_budget(steps: int) -> bool:
            return self._settings.is_past_budget(state.usage + self.price(shortened(steps)))

        if not state.steps_left or not is_over_budget(state.steps_left):
            return state
        steps = bisect_left(range(1, state.steps_left), True, key=is_over_budget)
        notify(
            f"Jobs have cost more than was planned, so to stay within its budget the fit ends "
            f"after {state.steps_taken + steps} steps, not {state.steps_taken + state.steps_left}."
        )
        return shortened(steps)

    def finish(self, state: State) -> State:
        """Validate the last step, and settle the weights to predict with.

        ``best`` stays as it was, so that training on from here is the same as never stopping.
        """
        due = state.unscored & self._validates
        if not due.any():
            return state._replace(result=state.best_weights(), memory={})
        rng, key = self._generator(state, Stream.CLOSING), f"closing-{state.step}"
        validation, idle = Validation(state.weights, due), np.zeros_like(due)
        answer = self._meter.answer(self._closing_query(state), idle, validation, rng, key)
        last = _with_validation(state.history[state.step - 1], answer, due)
        last["shots"] += answer.usage.shots
        return state._replace(
            result=state.validated(answer.score, answer.loss, due).best_weights(),
            history=[*state.history[: state.step - 1], last],
            usage=state.usage + answer.usage,
            memory={},
        )

    def _require_finite(self, total: float, step: int) -> None:
        if not math.isfinite(total):
            raise DivergedError(
                f"The loss or the weights stopped being finite at step {step}. "
                f"Try a learning_rate below {self._settings.learning_rate:g}."
            )

    def _closing_query(self, state: State) -> Query:
        """An empty query, for the last call, which measures only the validation rows."""
        settings = self._settings
        return Query([], state.positions, "values", settings.shots, settings.output_shots)

    def _due(self, state: State) -> Bools:
        """The models whose weights are validated in the next step's call."""
        return state.unscored & self._validates & (state.step % self._validate_every == 0)

    def _out_of_patience(self, state: State) -> Bools:
        """The models whose validation has made no progress for ``patience`` epochs."""
        if self._settings.patience is None:
            return np.zeros_like(state.unscored)
        waited = state.updates - state.best.progress_at
        spent: Bools = waited >= self._settings.patience * self._batcher.per_epoch
        return spent & self._validates & ~state.unscored

    def _generator(self, state: State, stream: Stream) -> np.random.Generator:
        has_shots = self._settings.output_shots > 0
        return generator(state.seed, stream, state.step) if has_shots else _UNUSED_RNG


def _counted(state: State, active: Bools) -> State:
    """Advance the state's counters by one step of the active models."""
    return state._replace(
        step=state.step + 1,
        updates=state.updates + active,
        positions=state.positions + active,
        remaining=state.remaining - active,
        unscored=state.unscored | active,
    )


def _updated(state: State, update: Update, active: Bools) -> State:
    """The state with the active models' new weights and optimizer state."""
    if active.all():
        return state._replace(weights=update.weights, optimizer=update.arrays)
    arrays = {
        name: np.where(active, array.T, state.optimizer[name].T).T.copy()
        for name, array in update.arrays.items()
    }
    weights = np.where(active[:, None], update.weights, state.weights)
    return state._replace(weights=weights, optimizer=arrays)


def _record(step: int, answer: Answer, update: Update, active: Bools) -> StepRecord:
    """The entry of ``history_`` for a step."""
    summed = sum(float(measurement.loss.sum()) for measurement in answer.measurements)
    gradient = update.gradient
    return StepRecord(
        step=step,
        loss=summed / (len(answer.measurements) * int(np.count_nonzero(active))),
        validation_score=None,
        validation_loss=None,
        gradient_norm=None if gradient is None else math.sqrt(np.vdot(gradient, gradient)),
        shots=answer.usage.shots,
        job_id=" ".join(answer.job_ids) or None,
    )


def _with_validation(record: StepRecord, answer: Answer, due: Bools) -> StepRecord:
    n_due = int(np.count_nonzero(due))
    score, loss = float(answer.score.sum()) / n_due, float(answer.loss.sum()) / n_due
    return {**record, "validation_score": score, "validation_loss": loss}
