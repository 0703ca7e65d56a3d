"""Carrying a fit from its first step to its last, so that an interruption loses nothing."""

from collections.abc import Callable
from contextlib import closing

from tqdm import tqdm

from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.checkpoints import CheckpointWriter, read_checkpoint
from qiskit_qnn.storage.model_file import Saved
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.loop import train
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.state import State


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
