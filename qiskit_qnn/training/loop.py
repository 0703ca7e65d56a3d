"""The one training loop: ask the optimizer what to measure, measure it, and update."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.protocol import Evaluator, Request, Usage
from qiskit_qnn.errors import ConfigError, DivergedError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.ledger import OutOfBudgetError
from qiskit_qnn.training.measuring import Answer, Meter, Validation
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Query, Update
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import State, StepRecord, shapes

if TYPE_CHECKING:
    from qiskit_qnn.training.compiled import CompiledSteps

# An exact backend draws nothing, and seeding a generator would take as long as its step.
_UNUSED_RNG = np.random.default_rng(0)
# The compiled loop runs this many steps ahead of the callbacks, and as many more as they have seen.
_FEWEST_AHEAD = 32


def train(
    problem: Problem,
    state: State,
    evaluator: Evaluator,
    stop: Callable[[], bool] = lambda: False,
    every_step: bool = False,
) -> Iterator[State]:
    """Train, and yield the state at the start, after the steps, and last with its ``result``.

    A state comes after each step, except that the compiled loop of ``exact`` takes a fraction of a
    second's worth at a time. With ``every_step`` it yields the states between too.
    ``stop`` is asked after each state whether to end there. The caller closes the evaluator.
    """
    trainer, state = Trainer(problem, evaluator), state._replace(history=state.records, result=None)
    evaluator.recall(state.memory)
    yield state
    while state.steps_left and not stop():
        most_steps = state.steps_left
        if every_step:  # A callback may stop the fit, or change what a rate's function gives next.
            most_steps = 1 if problem.controls.rate_at else _FEWEST_AHEAD + state.steps_taken
        try:
            for state in trainer.advance(state, most_steps, every_step):  # noqa: B020
                yield state
                if stop():
                    break
        except OutOfBudgetError as error:
            if not state.steps_taken:
                raise
            state = state._replace(usage=state.usage + Usage(qpu_seconds=error.seconds_lost))
            yield (state := _ended_early(state, 0))
    try:
        state = trainer.finish(state)
    except OutOfBudgetError as error:
        notify("To stay within its budget, the fit doesn't validate its last step.")
        usage = state.usage + Usage(qpu_seconds=error.seconds_lost)
        state = state._replace(result=state.best_weights(), memory={}, usage=usage)
    yield state


def price(problem: Problem, state: State, evaluator: Evaluator) -> Usage:
    """What the fit will spend from this state on, unless it ends early."""
    return Usage() if state.is_finished else Trainer(problem, evaluator).price(state)


def rough_price(problem: Problem, state: State, evaluator: Evaluator) -> Usage:
    """Estimate ``price`` from one step. Pricing every step of a quick fit outlasts the fit."""
    return Trainer(problem, evaluator).rough_price(state)


class Trainer:
    """Takes a problem's steps, and estimates what the remaining ones will cost."""

    def __init__(self, problem: Problem, evaluator: Evaluator) -> None:
        self._settings = settings = problem.setup.settings
        self._evaluator, self._batcher = evaluator, problem.batcher
        self._optimizer, self._model = problem.optimizer, problem.model
        self._context = Context(
            settings, self._model, problem.penalty, self._batcher, problem.controls.rate_at
        )
        self._rows_per_call = max(1, evaluator.chunk_rows // problem.setup.architecture.n_models)
        self._meter = _meter_type(problem)(
            problem.model, self._batcher, evaluator, self._rows_per_call
        )
        self._validates = self._batcher.n_validation > 0
        sparingly = max(1, int(self._batcher.n_validation.max()) // settings.batch_size)
        self._validate_every = 1 if settings.validates_every_step else sparingly
        has_budget = settings.budget_seconds or settings.budget_shots
        self._watches_budget = bool(has_budget) and problem.backend.is_paid

    @cached_property
    def _compiled(self) -> "CompiledSteps | None":
        """The compiled loop for this fit, or None if it can't take it."""
        if self._settings.output_shots:
            return None
        from qiskit_qnn.training.compiled import compile_steps  # It imports Numba.

        parts = self._optimizer, self._context, self._evaluator
        return compile_steps(*parts, self._validate_every, self._rows_per_call)

    def price(self, state: State) -> Usage:
        """The price of all the calls that are left."""
        self._evaluator.recall(state.memory)
        return self._evaluator.estimate(list(self._requests(state)))

    def rough_price(self, state: State) -> Usage:
        """A typical step's price, times the steps that are left."""
        active = state.remaining > 0
        if not active.any():
            return Usage()
        # An optimizer's first and last steps may measure less than those between.
        typical = _counted(state, active) if state.steps_left > 2 else state
        query, nobody = self._query(typical), np.zeros_like(active)
        training, validation = (
            self._evaluator.estimate(list(self._meter.requests(query, *who)))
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
            yield from self._meter.requests(self._query(state), active, due)
            state = _counted(state._replace(unscored=state.unscored & ~due), active)
        idle, due = state.remaining > 0, state.unscored & self._validates
        yield from self._meter.requests(self._closing_query(state), idle, due)

    def advance(self, state: State, most_steps: int, every_step: bool = False) -> Iterator[State]:
        """Take a step, or up to ``most_steps`` if the compiled loop can take this fit.

        It yields the state after the last step, or after every one.
        """
        if self._compiled is None:
            yield self.step(state)
            return
        for later in self._compiled.advance(state, most_steps, every_step):
            self._require_finite(later.history[-1]["loss"], later.step)
            yield later

    def step(self, state: State) -> State:
        """Update every model that has steps left, and validate the weights that it had before."""
        active, due = state.remaining > 0, self._due(state)
        query = self._query(state)
        rng, key = self._generator(state, Stream.STEP), f"step-{state.step + 1}"
        answer = self._meter.answer(query, active, Validation(state.weights, due), rng, key)
        if due.any():
            state = state.validated(answer.score, answer.loss, due)
            last = state.step - 1
            state.history[last] = _with_validation(state.history[last], answer, due)
        update = self._update(state, answer.measurements)
        record = _record(state.step + 1, query, answer, update, active)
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
            memory=self._evaluator.remember(),
        )
        return self._within_budget(moved) if self._watches_budget else moved

    def _query(self, state: State) -> Query:
        """Ask the optimizer what to measure. No point moves a frozen weight."""
        query = self._optimizer.query(state, self._context)
        points = [self._model.unless_frozen(point, state.weights) for point in query.points]
        return query._replace(points=points)

    def _update(self, state: State, measurements: list[Measurement]) -> Update:
        """Have the optimizer take its step, and check and complete what it returns."""
        measurements = [
            each._replace(gradient=self._model.unless_frozen(each.gradient))
            if each.gradient is not None
            else each
            for each in measurements
        ]
        # It gets copies, because earlier states are still in use and it may work in place.
        arrays = {name: array.copy() for name, array in state.optimizer.items()}
        own = state._replace(weights=state.weights.copy(), optimizer=arrays)
        update = self._optimizer.update(own, measurements, self._context)
        if not isinstance(update, Update) or np.shape(update.weights) != state.weights.shape:
            raise ConfigError(
                f"{self._optimizer.name}.update must return an Update, with weights of the shape "
                f"{state.weights.shape}."
            )
        arrays |= {name: np.asarray(array) for name, array in (update.arrays or {}).items()}
        if shapes(arrays) != shapes(state.optimizer):
            raise ConfigError(
                f"{self._optimizer.name}.update returned arrays of the shapes {shapes(arrays)}. "
                f"They must be those from its init: {shapes(state.optimizer)}."
            )
        weights = self._model.unless_frozen(np.asarray(update.weights, float), state.weights)
        gradient = measurements[0].gradient if update.gradient is None else update.gradient
        return update._replace(weights=weights, arrays=arrays, gradient=gradient)

    def _within_budget(self, state: State) -> State:
        """Cut the remaining steps if jobs cost more than planned and the budget is short."""

        def is_over_budget(steps: int) -> bool:
            return self._settings.is_past_budget(state.usage + self.price(_cut_to(state, steps)))

        if not state.steps_left or not is_over_budget(state.steps_left):
            return state
        steps = bisect_left(range(1, state.steps_left), True, key=is_over_budget)
        return _ended_early(state, steps)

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


def _cut_to(state: State, steps: int) -> State:
    """The state with at most so many steps left."""
    cut = state.remaining - state.remaining.clip(max=steps)
    return state._replace(planned=state.planned - cut, remaining=state.remaining - cut)


def _ended_early(state: State, steps: int) -> State:
    """Leave the fit only the steps that its budget still covers, and say so."""
    notify(
        f"Jobs have cost more than was planned, or may have, so to stay within its budget the fit "
        f"ends after {state.steps_taken + steps} steps, not {state.steps_taken + state.steps_left}."
    )
    return _cut_to(state, steps)


def _meter_type(problem: Problem) -> type[Meter]:
    if getattr(getattr(problem.backend, "entry", None), "processor", None) != "cuda":
        return Meter
    from qiskit_qnn.training.card import CardMeter  # It imports Numba.

    return CardMeter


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
    assert update.arrays is not None
    if active.all():
        return state._replace(weights=update.weights, optimizer=update.arrays)
    arrays = {
        name: np.where(active, array.T, state.optimizer[name].T).T.copy()
        for name, array in update.arrays.items()
    }
    weights = np.where(active[:, None], update.weights, state.weights)
    return state._replace(weights=weights, optimizer=arrays)


def _record(step: int, query: Query, answer: Answer, update: Update, active: Bools) -> StepRecord:
    """The entry of ``history_`` for a step."""
    at_points = answer.measurements[: len(query.points) or None]
    losses = [each.loss for each in at_points] if update.loss is None else [update.loss]
    summed = sum(float(loss.sum()) for loss in losses)
    gradient = update.gradient
    return StepRecord(
        step=step,
        loss=summed / (len(losses) * int(np.count_nonzero(active))),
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
