"""One call of ``fit``: what identifies its run, where it starts, and what it would spend.

Carrying a fit from its first step to its last, so that an interruption loses nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tqdm import tqdm

from qiskit_qnn.backends.protocol import Backend, Usage
from qiskit_qnn.digests import digest, stored_fields
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.migrations.fits import adopt_released_fit
from qiskit_qnn.model.data import Data
from qiskit_qnn.notices import notify
from qiskit_qnn.planning import schedule as defaults
from qiskit_qnn.planning.budget import within_budget
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.plan import planned
from qiskit_qnn.runs.identity import Description, describe, full_name, settings_of
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.model_file import CheckpointWriter, Saved, read_checkpoint
from qiskit_qnn.training.admission import admit, tell_if_past_cap, tell_if_slow
from qiskit_qnn.training.fitted import Fitted, Predictor
from qiskit_qnn.training.loop import Trainer, train
from qiskit_qnn.training.problem import Problem, prepare
from qiskit_qnn.training.starting import start_anew, start_from
from qiskit_qnn.training.state import State

# Keywords that don't change what is learnt.
_NOT_OF_THE_RUN = dict.fromkeys(["checkpoint", "predict_shots", "verbose", "warm_start"])


@dataclass(frozen=True)
class Fit:
    """One call of ``fit`` or ``partial_fit``, checked but not begun."""

    keywords: Keywords
    data: Data
    backend: Backend
    #: The model to train on from.
    previous: Fitted | None
    stage: defaults.Stage
    choose: defaults.Chooser = defaults.choose
    #: How the rows were prepared from a raw table, so that a checkpoint is a whole model.
    table: dict[str, Any] | None = None

    @cached_property
    def description(self) -> Description:
        """All that decides the result, which identifies the run.

        It holds the call as it was made, and not the settings that are chosen for it.
        """
        data, start = self.data, None
        if self.previous:
            state = self.previous.state._replace(history=[], usage=Usage(), memory={})
            start = digest(describe(self.previous.setup), describe(state))
        own = {
            "backend": self.backend.identity(),
            "random_state": self.keywords.seed(),
            "row_weights": data.weights if (data.weights != 1).any() else None,
            "stage": self.stage,
            "start": start,
            "defaults": None if self.choose is defaults.choose else full_name(self.choose),
        }
        # An array's digest is of its numbers as floats, where True is 1 and large labels merge.
        labels = None if data.classes is None else data.classes.tolist()
        settings = settings_of(**stored_fields(self.keywords) | _NOT_OF_THE_RUN | own)
        return Description("fit", digest(data.X, data.y, labels, data.feature_names), settings)

    def open_run(self, dry: bool = False) -> AbstractContextManager[Run]:
        """Open this fit's run. With ``dry``, only look at it, and change nothing."""
        seed, checkpoint = self.keywords.seed(), self.keywords.checkpoint
        if root := self.backend.runs_root(checkpoint):
            adopt_released_fit(self, root)
        return self.backend.open_run(
            lambda: self.description, seed=seed, checkpoint=checkpoint, dry=dry
        )

    def begin(self, seed: int, stored: Fitted | None = None) -> tuple[Problem, State]:
        """Prepare the problem and its first state, or take both from the checkpoint ``stored``."""
        data, backend, previous = self.data, self.backend, self.previous
        if stored:
            return Problem(stored.setup, data, backend, stored.state.seed), stored.state
        seed, setup = (previous.state.seed, previous.setup) if previous else (seed, None)
        problem = prepare(self.keywords, data, backend, seed, setup, self.stage, self.choose)
        problem = planned(problem, self.keywords, self.stage)
        problem = within_budget(problem, self.keywords, self._start)
        return problem, self._start(problem)

    def _start(self, problem: Problem) -> State:
        if self.previous:
            return start_from(problem, self.previous)
        return start_anew(problem, self.keywords.initial_weights)

    def cost(self, predict_rows: int = 0) -> Usage:
        """What the whole fit would spend, with a prediction of that many rows after it."""
        return self.price_from(*self.begin(seed=0), predict_rows, Run())[0]

    def price(self, predict_rows: int = 0) -> Usage:
        """Return ``cost``, and give notice if the work would be slow or pass the entry's cap."""
        problem, state = self.begin(seed=0)
        usage, trainer = self.price_from(problem, state, predict_rows, Run())
        tell_if_slow(trainer.evaluator, usage)
        tell_if_past_cap(trainer.evaluator, usage, state, trainer.price, predict_rows)
        return usage

    def price_from(
        self, problem: Problem, state: State, predict_rows: int, run: Run
    ) -> tuple[Usage, Trainer]:
        """What is left to spend from this state on, and the trainer that priced it."""
        trainer = Trainer([problem], run)
        predictor = Predictor(problem.setup, self.keywords, self.backend, trainer.evaluator)
        usage = predictor.price(predict_rows)
        return usage + (Usage() if state.is_finished else trainer.price(state)), trainer


def require_budget(work: Sequence[tuple[Fit, int]]) -> None:
    """Raise ``BudgetError`` unless one backend's cap covers all these fits.

    Each fit comes with the number of rows that it will predict. Steps that a checkpoint shows to
    be done already don't count.
    """
    total, evaluator = Usage(), None
    for fit, predict_rows in work:
        with fit.open_run(dry=True) as run:
            saved = read_checkpoint(run)
            problem, state = fit.begin(run.seed, saved.fitted if saved else None)
            # A run under way knows its device, and what is already held for its job in flight.
            is_under_way = saved is not None and not state.is_finished
            usage, trainer = fit.price_from(
                problem, state, predict_rows, run if is_under_way else Run()
            )
        total += usage
        evaluator = trainer.evaluator if is_under_way or evaluator is None else evaluator
    if len(work) == 1:
        admit(trainer.evaluator, total, state, trainer.price, predict_rows)
    elif evaluator:
        evaluator.admit(total)


def run_to_end(fit: Fit, callbacks: Callbacks, keep: Callable[[Fitted], None]) -> None:
    """Train or resume the fit, and pass the finished model to ``keep``.

    If Ctrl-C stops a run that has no folder to be saved in, ``keep`` gets the model so far.
    """
    with fit.open_run() as run:
        stored = read_checkpoint(run)
        problem, state = fit.begin(run.seed, stored.fitted if stored else None)
        callbacks.begin(state)
        if stored and stored.was_stopped:  # It stays so only if the callbacks still ask for that.
            callbacks.begin_step(state.steps_taken - 1)
            callbacks.end_step(stored.fitted, state)
        if callbacks.have_stopped:
            notify(f"A callback stopped the run in {run.folder}, and still asks to stop.")
        elif state.is_finished:
            notify(f"This run has already finished. Returning its model from {run.folder}.")
        elif stored:
            steps = f"{state.steps_taken} of {state.steps_taken + state.steps_left}"
            notify(f"Resuming the run in {run.folder} after step {steps}.")
        if not state.is_finished:
            state = _train(fit, run, problem, state, callbacks, keep)
        keep(problem.fitted(state))


def _train(
    fit: Fit,
    run: Run,
    problem: Problem,
    state: State,
    callbacks: Callbacks,
    keep: Callable[[Fitted], None],
) -> State:
    """Take the steps that are left, with checkpoints, callbacks and the progress bar."""
    start = problem.fitted(state)
    saved = Saved.model_construct(keywords=fit.keywords.as_dict(), fitted=start, table=fit.table)
    checkpoints = CheckpointWriter(run, saved, every_step=fit.backend.is_device)
    states = train([problem], state, run, lambda: callbacks.have_stopped, callbacks.are_set)
    bar = tqdm(
        desc=f"Training on {fit.backend.name}",
        initial=state.steps_taken,
        total=state.steps_taken + state.steps_left,
        unit="step",
        disable=not fit.keywords.verbose,
    )
    run.show_status = bar.set_postfix_str
    with bar, closing(states):
        state = next(states)  # Only work that the budget admits leaves a checkpoint.
        checkpoints.write(state, callbacks.have_stopped)
        try:
            while state.steps_left and not callbacks.have_stopped:
                callbacks.begin_step(state.steps_taken)
                state = next(states)
                checkpoints.write_if_due(state)
                if not bar.disable:
                    bar.set_postfix_str(f"loss {state.history[-1]['loss']:.4f}", refresh=False)
                    bar.update(state.steps_taken - bar.n)
                callbacks.end_step(start, state)
            if state.steps_left:  # Stopped by a callback. A fit without it goes on from here.
                checkpoints.write(state, callbacks.have_stopped)
            state = next(states)
        except KeyboardInterrupt:
            if run.folder is None:
                keep(problem.fitted(state))
                raise
            checkpoints.write(state, callbacks.have_stopped)
            notify(
                f"Stopped after step {state.steps_taken}, which is saved in {run.folder}. "
                "Run the same fit again to resume."
            )
            raise
    if state.is_finished:
        checkpoints.write(state)
    return state
