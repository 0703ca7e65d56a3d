"""Driving a fit from its first step to its last, so that an interruption loses nothing."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from qiskit_qnn.backends.protocol import Backend, Evaluator, Workspace
from qiskit_qnn.digests import digest
from qiskit_qnn.estimators.admission import admit
from qiskit_qnn.estimators.callbacks import Callbacks
from qiskit_qnn.estimators.checkpoints import Checkpoints, read_checkpoint
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.run import drive, kept_seed, runs_root
from qiskit_qnn.storage.model_file import Saved
from qiskit_qnn.training.architecture import fingerprint
from qiskit_qnn.training.defaults import Stage
from qiskit_qnn.training.fitted import Data, Fitted
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.planning import begin, make_trainer
from qiskit_qnn.training.progress import Progress

# Keywords that don't change what is learnt, or that enter a run's identity another way.
_NOT_OF_THE_RUN = "backend", "checkpoint", "predict_shots", "random_state", "verbose", "warm_start"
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
        # An array's digest is of its numbers as floats, where True is 1 and large labels merge.
        labels = None if self.data.classes is None else self.data.classes.tolist()
        backend = self.backend.identity(), self.backend.shots
        return digest(self.data.digest(), labels, settings, backend, self.stage, start)

    def folder(self, seed: int) -> Path | None:
        return self.root / digest(self.identity(), seed) if self.root else None

    def begin(self, seed: int) -> Fitted:
        return begin(self.keywords, self.data, self.backend, seed, self.previous, self.stage)

    def run(self, callbacks: Callbacks, keep: Callable[[Fitted], None]) -> Fitted:
        """Train, or take up what this run has already done.

        ``keep`` gets the model so far if Ctrl-C stops a run that has no folder to keep it in.
        """
        keywords, identity = self.keywords, self.identity() if self.root else ""
        with kept_seed(
            keywords.seed(), identity, keywords.checkpoint, self.backend.is_paid
        ) as seed:
            folder = self.folder(seed)
            with drive(folder) if folder else nullcontext():
                stored = read_checkpoint(folder)
                fitted = stored or self.begin(seed)
                callbacks.begin(fitted.state.steps_left)
                if fitted.finished:
                    notify(f"This run has already finished. Returning its model from {folder}.")
                    return fitted
                with self._bar(fitted) as bar:
                    trainer, evaluator = self._prepare(fitted, folder, bar)
                    if stored:
                        notify(f"Resuming the run in {folder} after step {bar.n} of {bar.total}.")
                    elif self.backend.is_paid:
                        notify(f"This run is journalled in {folder}. Repeat it to resume it.")
                    return self._train(fitted, folder, trainer, evaluator, bar, callbacks, keep)

    def _bar(self, fitted: Fitted) -> Any:
        return tqdm(
            desc=f"Training on {self.backend.name}",
            initial=fitted.state.steps_taken,
            total=fitted.state.steps_taken + fitted.state.steps_left,
            unit="step",
            disable=not self.keywords.verbose,
        )

    def _prepare(self, fitted: Fitted, folder: Path | None, bar: Any) -> tuple[Trainer, Evaluator]:
        program = fitted.architecture.model.lowered.program
        evaluator = self.backend.compile(program, Workspace(folder, bar.set_postfix_str))
        evaluator.recall(fitted.memory)
        trainer = make_trainer(fitted, self.data, evaluator)
        if self.backend.has_shot_noise:
            foreseen = None if self.backend.is_paid else _CALLS_TO_FORESEE
            requests = list(islice(trainer.requests(fitted.state), foreseen))
            admit(evaluator, evaluator.estimate(requests), fitted, trainer)
        return trainer, evaluator

    def _train(
        self,
        fitted: Fitted,
        folder: Path | None,
        trainer: Trainer,
        evaluator: Evaluator,
        bar: Any,
        callbacks: Callbacks,
        keep: Callable[[Fitted], None],
    ) -> Fitted:
        checkpoints = Checkpoints(folder, self._to_saved, every_step=self.backend.is_device)
        progress = Progress(fitted.state, list(fitted.history), fitted.usage, fitted.memory)

        def so_far() -> Fitted:
            state, history, usage, memory = progress
            moved = replace(fitted, state=state, history=history[: state.step], usage=usage)
            return replace(moved, weights=state.best_weights(), memory=memory)

        checkpoints.write(fitted)
        try:
            with closing(evaluator):
                while progress.state.remaining.any():
                    callbacks.begin_step()
                    state, report = trainer.step(progress.state)
                    progress = progress.after_step(state, report, evaluator.remember())
                    checkpoints.write_if_due(so_far)
                    if not bar.disable:
                        bar.set_postfix_str(f"loss {report.loss:.4f}", refresh=False)
                        bar.update()
                    if callbacks.end_step(so_far):
                        break
                weights, report = trainer.close(progress.state)
        except KeyboardInterrupt:
            if folder is None:
                keep(so_far())
                raise
            checkpoints.write(so_far())
            notify(
                f"Stopped after step {progress.state.steps_taken}, which is saved in {folder}. "
                "Run the same fit again to resume."
            )
            raise
        progress = progress.after_closing(report)
        done = replace(so_far(), weights=weights, memory={}, finished=True)
        checkpoints.write(done)
        return done

    def _to_saved(self, fitted: Fitted) -> Saved:
        return Saved.model_construct(keywords=self.given, fitted=fitted, table=self.table)
