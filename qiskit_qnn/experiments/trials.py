"""One model on one fold: the unit of work that is sent to a worker, and kept once it is done."""

import math
import time
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sklearn.base import BaseEstimator, clone

from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.spending.documents import Document
from qiskit_qnn.errors import BudgetError, QNNError, RunBusyError, StorageError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.experiments.folds import Fold

#: These say nothing about one setting, and would strike the next one too.
ENDS_THE_GRID = (BudgetError, RunBusyError, StorageError)


@dataclass(frozen=True, eq=False)
class Trial:
    """``key`` names all that decides the result."""

    key: str
    row: int
    model: BaseEstimator
    fold: Fold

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


def attempt(model: BaseEstimator, fold: Fold) -> Outcome:
    started = time.perf_counter()
    try:
        # clone would copy the backend too, with the user's own device inside it.
        fresh = copy(model) if isinstance(model, BaseQNN) else clone(model)
        fitted, shots = fresh.fit(fold.X_train, fold.y_train), 0
        if isinstance(fitted, BaseQNN):
            shots = (fitted.usage_ + fitted.estimate(fold.X_test)).shots
        score = float(fitted.score(fold.X_test, fold.y_test))
    except ENDS_THE_GRID:
        raise
    except Exception as error:
        return failure(error, time.perf_counter() - started)
    return Outcome(score, time.perf_counter() - started, int(shots))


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
