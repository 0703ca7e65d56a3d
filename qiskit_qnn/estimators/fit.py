"""One call of ``fit``, from its checked arguments to its trained model.

It goes: open the run → plan → compile → price and admit → train, with checkpoints → attributes.
An interruption loses nothing: the same call finds its run again, and resumes from the checkpoint.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tqdm import tqdm

from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage
from qiskit_qnn.digests import digest, stored_fields
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.provenance import record_fit
from qiskit_qnn.migrations import adopt_fit, read_checkpoint
from qiskit_qnn.model.data import Data
from qiskit_qnn.notices import notify
from qiskit_qnn.planning.controls import controls_of
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.plan import first_state, plan, stage_of
from qiskit_qnn.runs.identity import Description, describe, settings_of
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.model_file import CheckpointWriter, Saved
from qiskit_qnn.training.admission import Quote
from qiskit_qnn.training.fitted import Fitted, Predictor
from qiskit_qnn.training.loop import price, rough_price, train
from qiskit_qnn.training.optimizers.schedules import Stage
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.restarts import best_of_starts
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
    is_partial: bool = False
    #: How the rows were prepared from a raw table, so that a checkpoint is a whole model.
    table: dict[str, Any] | None = None
    #: The run of the grid or the command that this fit is a part of.
    parent: Run | None = None
    #: The user's own rows to validate on.
    validation: Data | None = None

    def run(self, callbacks: Callbacks, keep: Callable[[Fitted], None]) -> None:
        """Train or resume the fit, and pass the finished model to ``keep``.

        If Ctrl-C stops a run that has no folder to be saved in, ``keep`` gets the model so far.
        """
        with self.open_run() as run:
            stored = read_checkpoint(run)
            problem, state = self.begin(run.seed, stored)
            callbacks.begin(state)
            if stored:
                _resume(stored, run, callbacks)
            if stored and state.is_finished:
                keep(replace(problem.fitted(state), provenance=stored.fitted.provenance))
            else:
                keep(self._train(problem, state, run, callbacks, keep))

    def estimate_usage(self, predict_rows: int = 0, *, warn: bool = False) -> Usage:
        """What the whole fit would spend, with a prediction of that many rows after it.

        With ``warn``, give notice if the work would be slow or pass the backend's cap.
        """
        quote = self._quote(*self.begin(seed=0), predict_rows, Run())
        if warn:
            quote.warn_if_slow()
            quote.warn_if_over_cap()
        return quote.usage

    def begin(self, seed: int, stored: Saved | None = None) -> tuple[Problem, State]:
        """Plan the problem and make its first state, or take both from a ``stored`` checkpoint."""
        keywords, data, backend, previous = self.keywords, self.data, self.backend, self.previous
        if stored:
            setup, state = stored.fitted.setup, stored.fitted.state
            controls = controls_of(keywords, setup.architecture, self.validation)
            return Problem(setup, data, backend, state.seed, controls), state
        problem = plan(
            keywords,
            data,
            backend,
            previous,
            seed=seed,
            is_partial=self.is_partial,
            validation=self.validation,
        )
        return problem, first_state(problem, keywords, previous)

    @property
    def stage(self) -> Stage:
        return stage_of(self.previous, self.is_partial)

    @property
    def _may_start_again(self) -> bool:
        """Whether the start was ours to choose, and another would cost next to nothing."""
        is_ours = self.keywords.initial_weights is None and self.keywords.protocol != "textbook"
        return self.stage == "first" and is_ours and not self.backend.is_costly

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
            "validation_rows": self.validation and self.validation.digest,
            "stage": self.stage,
            "start": start,
        }
        # An array's digest is of its numbers as floats, where True is 1 and large labels merge.
        labels = None if data.classes is None else data.classes.tolist()
        settings = settings_of(**stored_fields(self.keywords) | _NOT_OF_THE_RUN | own)
        return Description("fit", digest(data.X, data.y, labels, data.feature_names), settings)

    def open_run(self, dry: bool = False) -> AbstractContextManager[Run]:
        """Open this fit's run. With ``dry``, only look at it, and change nothing."""
        seed, checkpoint = self.keywords.seed(), self.keywords.checkpoint
        if not self.validation and (root := self.backend.runs_root(checkpoint)):
            adopt_fit(self, root)
        return self.backend.open_run(
            lambda: self.description, seed=seed, checkpoint=checkpoint, parent=self.parent, dry=dry
        )

    def _quote(self, problem: Problem, state: State, predict_rows: int, run: Run) -> Quote:
        """Compile the problem, and price the rest of the fit with a prediction after it."""
        evaluator, shots = problem.compile(run), (self.keywords.predict_shots, self.keywords.shots)
        prediction = Predictor(problem.setup, self.backend, evaluator, *shots).price(predict_rows)
        usage = prediction + price(problem, state, evaluator)
        return Quote(problem, state, evaluator, usage, predict_rows)

    def _train(
        self,
        problem: Problem,
        state: State,
        run: Run,
        callbacks: Callbacks,
        keep: Callable[[Fitted], None],
    ) -> Fitted:
        """Admit the steps that are left and take them, with checkpoints, callbacks and a bar."""
        start, keywords = problem.fitted(state), self.keywords.as_dict()
        saved = Saved.model_construct(keywords=keywords, fitted=start, table=self.table)
        checkpoints = CheckpointWriter(run, saved, every_step=self.backend.is_device)
        bar = tqdm(
            desc=f"Training on {self.backend.name}",
            initial=state.steps_taken,
            total=state.steps_taken + state.steps_left,
            unit="step",
            disable=not self.keywords.verbose,
        )
        run.show_status = bar.set_postfix_str
        with bar, closing(problem.compile(run)) as evaluator:

            def recorded(state: State) -> Fitted:
                record = record_fit(self.keywords, self.backend, evaluator, self.previous)
                checkpoints.note(record)
                return replace(start, state=state, provenance=record)

            if not callbacks.have_stopped:
                _admit(problem, state, evaluator)
            states = train(
                problem, state, evaluator, lambda: callbacks.have_stopped, callbacks.are_set
            )
            state = next(states)  # Only work that was admitted leaves a checkpoint.
            if run.folder or callbacks.are_set:  # Others see the model before the fit ends.
                start = recorded(state)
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
                ended = next(states)
                if self._may_start_again and not callbacks.have_stopped:
                    ended = best_of_starts(problem, ended, evaluator)
                evaluator.close()  # Closing a session takes long enough for Ctrl-C to come.
            except KeyboardInterrupt:
                if run.folder is None:
                    keep(recorded(state))
                    raise
                checkpoints.write(state, callbacks.have_stopped)
                notify(
                    f"Stopped after step {state.steps_taken}, which is saved in {run.folder}. "
                    "Run the same fit again to resume."
                )
                raise
        fitted = recorded(ended)
        if ended.is_finished:
            checkpoints.write(ended)
        return fitted


def require_budget(work: Sequence[tuple[Fit, int]]) -> None:
    """Raise ``BudgetError`` unless one backend's cap covers all these fits.

    Each fit comes with the number of rows that it will predict. Steps that a checkpoint shows to
    be done already don't count.
    """
    total, judge = Usage(), None
    for fit, predict_rows in work:
        with fit.open_run(dry=True) as run:
            stored = read_checkpoint(run)
            problem, state = fit.begin(run.seed, stored)
            is_under_way = stored is not None and not state.is_finished
            quote = fit._quote(problem, state, predict_rows, run if is_under_way else Run())
        total += quote.usage
        # Ask a run under way, which knows its device and what is held for its job in flight.
        if is_under_way or judge is None:
            judge = quote
    if judge and len(work) == 1:
        judge.admit()
    elif judge:  # Advice on one fit wouldn't suit several.
        judge.evaluator.admit(total)


def _resume(stored: Saved, run: Run, callbacks: Callbacks) -> None:
    """Ask the callbacks whether a fit that they stopped may go on, and say where the run stands."""
    state = stored.fitted.state
    if stored.was_stopped:
        callbacks.begin_step(state.steps_taken - 1)
        callbacks.end_step(stored.fitted, state)
    if callbacks.have_stopped:
        notify(f"A callback stopped the run in {run.folder}, and still asks to stop.")
    elif state.is_finished:
        notify(f"This run has already finished. Returning its model from {run.folder}.")
    else:
        steps = f"{state.steps_taken} of {state.steps_taken + state.steps_left}"
        notify(f"Resuming the run in {run.folder} after step {steps}.")


def _admit(problem: Problem, state: State, evaluator: Evaluator) -> None:
    """Refuse steps that would pass the backend's cap, and give notice of slow ones."""
    # A simulator has no cap, and a rough price is enough to tell if it will be slow.
    usage = (price if problem.backend.is_device else rough_price)(problem, state, evaluator)
    quote = Quote(problem, state, evaluator, usage)
    quote.admit()
    quote.warn_if_slow()
