"""One model on one fold: doing it, and keeping its result."""

import math
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator, clone

from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.errors import BudgetError, QNNError, RunBusyError, StorageError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.experiments.folds import Fold
from qiskit_qnn.experiments.stacking import train_together
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.journal import CancelledError

#: These say nothing about one setting, and would strike the next one too or ask for a stop.
ENDS_THE_GRID = (BudgetError, CancelledError, RunBusyError, StorageError)


@dataclass(frozen=True, eq=False)
class Trial:
    """``key`` names all that decides the result."""

    key: str
    row: int
    model: BaseEstimator
    fold: Fold
    #: Whether it is best trained together with its setting's other folds.
    stacks: bool = False

    @property
    def backend(self) -> Backend | None:
        """None for a baseline."""
        return getattr(self.model, "backend", None)

    @property
    def is_paid(self) -> bool:
        return self.backend is not None and self.backend.is_paid


class Outcome(NamedTuple):
    """The seconds and shots are those of the fit and its scoring."""

    score: float = math.nan
    seconds: float = 0.0
    shots: int = 0
    error: str | None = None


def attempt(models: Sequence[Any], folds: Sequence[Fold]) -> list[Outcome]:
    """One trial, or several of one setting that stack. Those share their time equally."""
    pairs = list(zip(models, folds, strict=True))
    started = time.perf_counter()
    try:
        # clone would copy the backend too, with the user's own device inside it.
        fresh = [copy(model) if isinstance(model, BaseQNN) else clone(model) for model in models]
        _fit(fresh, folds)
        scored = [_score(model, fold) for model, fold in zip(fresh, folds, strict=True)]
    except ENDS_THE_GRID:
        raise
    except Exception as error:
        if len(pairs) > 1:  # To see which of them is at fault.
            return [attempt([model], [fold])[0] for model, fold in pairs]
        return [failure(error, time.perf_counter() - started)]
    seconds = (time.perf_counter() - started) / len(pairs)
    return [Outcome(score, seconds, shots) for score, shots in scored]


def _fit(models: Sequence[Any], folds: Sequence[Fold]) -> None:
    if len(models) == 1:
        models[0].fit(folds[0].X_train, folds[0].y_train)
        return
    fits = [model.plan_fit(f.X_train, f.y_train) for model, f in zip(models, folds, strict=True)]
    for model, fitted in zip(models, train_together(fits), strict=True):
        model.adopt(fitted)


def _score(model: BaseEstimator, fold: Fold) -> tuple[float, int]:
    """With the shots of the fit and of this scoring."""
    shots = 0
    if isinstance(model, BaseQNN) and model.usage_.shots:
        shots = int((model.usage_ + model.estimate(fold.X_test)).shots)
    return float(model.score(fold.X_test, fold.y_test)), shots


def failure(error: BaseException, seconds: float = 0.0) -> Outcome:
    kind = "" if isinstance(error, QNNError) else f"{type(error).__name__}: "
    return Outcome(seconds=seconds, error=kind + " ".join(str(error).split()))


class _Result(Document):
    FORMAT = "qiskit-qnn grid result"

    score: float
    seconds: float
    shots: int


@dataclass(frozen=True)
class Results:
    """A small file for each finished trial, so grids that overlap share what they have done."""

    root: Path | None

    def read(self, trial: Trial) -> Outcome | None:
        if self.root is None:
            return None
        advice = "Restore it, or delete it to do that one fit and its scoring again."
        kept = _Result.read(self._path(self.root, trial), advice)
        return None if kept is None else Outcome(kept.score, kept.seconds, kept.shots)

    def write(self, trial: Trial, outcome: Outcome) -> None:
        """A failure isn't kept: its cause may have passed by the next time."""
        if self.root is not None and math.isfinite(outcome.score):
            result = _Result(score=outcome.score, seconds=outcome.seconds, shots=outcome.shots)
            result.write(self._path(self.root, trial))

    @staticmethod
    def _path(root: Path, trial: Trial) -> Path:
        return root / "scores" / f"{trial.key}.json"
