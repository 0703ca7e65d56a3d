"""Driving a fit from its first step to its last, so that an interruption loses nothing."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage, Workspace
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import BudgetError, StorageError
from qiskit_qnn.estimators.architecture import fingerprint
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.defaults import Stage
from qiskit_qnn.estimators.fitted import Data, Fitted
from qiskit_qnn.estimators.keywords import Keywords
from qiskit_qnn.estimators.planning import begin, make_trainer
from qiskit_qnn.estimators.saved import Saved, read_saved, write_saved
from qiskit_qnn.notices import notify
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.progress import Progress
from qiskit_qnn.training.runs import CHECKPOINT, drive, kept_seed, runs_root
from qiskit_qnn.training.state import State

# Keywords that don't change what is learnt, or that enter a run's identity another way.
_NOT_OF_THE_RUN = {
    "backend",
    "checkpoint",
    "predict_shots",
    "random_state",
    "verbose",
    "warm_start",
}
_SECONDS_BETWEEN_CHECKPOINTS = 2.0
_MAX_CHECKPOINT_SHARE = 0.02
# Enough of a free fit's calls to tell that it will be slow.
_CALLS_TO_FORESEE = 10_000


@dataclass(frozen=True)
class Fit:
    """One call of ``fit`` or ``partial_fit``, checked but not begun."""

    #: As the user gave them, for checkpoints.
    given: dict[str, Any]
    keywords: Keywords
    data: Data
    backend: Backend
    previous: Fitted | None
    stage: Stage
    #: How the rows were prepared from a raw table, so that a checkpoint is a whole model.
    table: dict[str, Any] | None = None

    @property
    def root(self) -> Path | None:
        return runs_root(self.keywords.checkpoint, self.backend.is_paid)

    def identity(self) -> str:
        """All that decides the result but the seed. Caps, accounts and verbosity don't."""
        # Values left out don't count, so a release that adds a keyword finds its old runs.
        settings = {
            name: fingerprint(value)
            for name, value in self.keywords
            if name not in _NOT_OF_THE_RUN and value is not None
        }
        start = self.previous and (self.previous.weights, self.previous.state)
        return digest(self.data.digest(), settings, self.backend.identity(), self.stage, start)

    def begin(self, seed: int) -> Fitted:
        return begin(self.keywords, self.data, self.backend, seed, self.previous, self.stage)

    def run(self, callbacks: Callbacks, keep: Callable[[Fitted], None]) -> Fitted:
        """Train, or take up what this run has already done.

        ``keep`` gets the model so far if Ctrl-C stops a run that has no folder to keep it in.
        """
        keywords, root = self.keywords, self.root
        identity = self.identity() if root else ""
        with (
            kept_seed(keywords.seed(), identity, keywords.checkpoint, self.backend.is_paid) as seed,
            drive(root / digest(identity, seed)) if root else nullcontext() as folder,
        ):
            fitted = self._resume(folder) or self.begin(seed)
            callbacks.begin(fitted.state.steps_left)
            return fitted if fitted.finished else self._train(fitted, folder, callbacks, keep)

    def _resume(self, folder: Path | None) -> Fitted | None:
        if folder is None or not (folder / CHECKPOINT).exists():
            return None
        try:
            fitted = read_saved(folder / CHECKPOINT).fitted
        except StorageError as error:
            raise StorageError(
                f"{error} The run was not restarted: restore the file, or delete {folder} to "
                "begin again."
            ) from error
        if fitted.finished:
            notify(f"This run has already finished. Returning its model from {folder}.")
        else:
            taken, left = fitted.state.steps_taken, fitted.state.steps_left
            notify(f"Resuming the run in {folder} after step {taken} of {taken + left}.")
        return fitted

    def _train(
        self,
        fitted: Fitted,
        folder: Path | None,
        callbacks: Callbacks,
        keep: Callable[[Fitted], None],
    ) -> Fitted:
        progress = Progress(fitted.state, list(fitted.history), fitted.usage, fitted.memory)

        def so_far() -> Fitted:
            state, history = progress.state, progress.history[: progress.state.step]
            return replace(
                fitted,
                state=state,
                weights=state.best_weights(),
                history=history,
                usage=progress.usage,
                memory=progress.memory,
            )

        with self._bar(fitted) as bar:
            program = fitted.architecture.model.lowered.program
            evaluator = self.backend.compile(program, Workspace(folder, bar.set_postfix_str))
            evaluator.recall(fitted.memory)
            trainer = make_trainer(fitted, self.data, evaluator)
            self._admit(fitted, trainer, evaluator)
            with closing(evaluator), self._checkpoints(folder, so_far, keep) as checkpoint:
                while progress.state.remaining.any():
                    callbacks.begin_step()
                    progress = progress.after_step(
                        *trainer.step(progress.state), evaluator.remember()
                    )
                    checkpoint()
                    if not bar.disable:
                        bar.set_postfix_str(
                            f"loss {progress.history[-1]['loss']:.4f}", refresh=False
                        )
                        bar.update()
                    if callbacks.end_step(so_far):
                        break
                weights, report = trainer.close(progress.state)
        progress = progress.after_closing(report)
        done = replace(so_far(), weights=weights, memory={}, finished=True)
        if folder:
            self._save(folder, done)
        return done

    def _bar(self, fitted: Fitted) -> Any:
        taken = fitted.state.steps_taken
        return tqdm(
            desc=f"Training on {self.backend.name}",
            initial=taken,
            total=taken + fitted.state.steps_left,
            unit="step",
            disable=not self.keywords.verbose,
        )

    def _admit(self, fitted: Fitted, trainer: Trainer, evaluator: Evaluator) -> None:
        if self.backend.samples:
            foreseen = None if self.backend.is_paid else _CALLS_TO_FORESEE
            requests = list(islice(trainer.requests(fitted.state), foreseen))
            admit(evaluator, evaluator.estimate(requests), fitted, trainer)

    @contextmanager
    def _checkpoints(
        self, folder: Path | None, so_far: Callable[[], Fitted], keep: Callable[[Fitted], None]
    ) -> Iterator[Callable[[], None]]:
        """Gives the function to call after each step, and saves once more if the fit is cut."""
        due = 0.0

        def checkpoint() -> None:
            nonlocal due
            if folder and (self.backend.is_device or time.monotonic() >= due):
                started = time.monotonic()
                self._save(folder, so_far())
                took = time.monotonic() - started
                due = started + max(_SECONDS_BETWEEN_CHECKPOINTS, took / _MAX_CHECKPOINT_SHARE)

        if folder and self.backend.is_paid and not (folder / CHECKPOINT).exists():
            notify(f"This run is journalled in {folder}. If it is cut short, run it again.")
        checkpoint()
        try:
            yield checkpoint
        except KeyboardInterrupt:
            fitted = so_far()
            if folder:
                self._save(folder, fitted)
                notify(
                    f"Stopped after step {fitted.state.steps_taken}, which is saved in {folder}. "
                    "Run the same fit again to resume."
                )
            else:
                keep(fitted)
            raise

    def _save(self, folder: Path, fitted: Fitted) -> None:
        saved = Saved.model_construct(keywords=self.given, fitted=fitted, table=self.table)
        write_saved(folder / CHECKPOINT, saved)


def admit(evaluator: Evaluator, usage: Usage, fitted: Fitted, trainer: Trainer) -> None:
    """Refuse the rest of a fit, and whatever else ``usage`` holds, if it would pass the budget."""
    try:
        evaluator.admit(usage)
    except BudgetError as error:
        if fitted.state.steps_taken:
            advice = "The steps so far are kept: `qiskit-qnn runs --export` saves their model."
        elif steps := _affordable_steps(evaluator, trainer, fitted.state, usage, error.affordable):
            advice = f"max_steps={steps} would fit."
        else:
            advice = "Not one step would fit; backend='fake_fez' rehearses for free."
        raise BudgetError(f"{error} {advice}", error.affordable) from None


def _affordable_steps(
    evaluator: Evaluator, trainer: Trainer, state: State, usage: Usage, affordable: float
) -> int:
    # A device with no clock of its own is capped in shots.
    size = attrgetter("qpu_seconds" if usage.qpu_seconds else "shots")

    def cost(steps: int) -> float:
        shorter = state._replace(remaining=state.remaining.clip(max=steps))
        return float(size(evaluator.estimate(list(trainer.requests(shorter)))))

    room = cost(state.steps_left) - (1 - affordable) * size(usage)
    return bisect_right(range(1, state.steps_left), room, key=cost)
