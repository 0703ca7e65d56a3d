"""Trials: fitting and scoring one model on one fold, and storing the result."""

import time
import warnings
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning

from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.errors import ConfigError, QNNError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.experiments.faults import ends_the_grid
from qiskit_qnn.experiments.folds import Fold
from qiskit_qnn.experiments.scoring import Scorer, score
from qiskit_qnn.runs.describing import full_name
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.defaults import Chooser
from qiskit_qnn.training.loop import train
from qiskit_qnn.training.state import State


@dataclass(frozen=True, eq=False)
class GridTrial:
    """One model on one fold."""

    #: All that decides the score, apart from the rows, as plain data.
    settings: Mapping[str, Any]
    row: int
    model: BaseEstimator
    fold: Fold
    scorers: Mapping[str, Scorer]
    #: Whether it is best trained together with its setting's other folds.
    stacks: bool = False

    @property
    def backend(self) -> Backend | None:
        """None for a baseline."""
        backend = getattr(self.model, "backend", None)
        return backend if isinstance(backend, Backend) else None

    @property
    def is_paid(self) -> bool:
        return self.backend is not None and self.backend.is_paid

    @cached_property
    def key(self) -> str:
        """The id of all that decides the score."""
        return Description("score", self.fold.digest, self.settings).id

    def fit(self) -> Fit:
        """The quantum model's fit, checked but not begun."""
        fit: Fit = self.model.plan_fit(self.fold.X_train, self.fold.y_train)
        return fit

    def choosing_by(self, choose: Chooser) -> "GridTrial":
        """Copy the trial, with other rules for choosing the settings that are left out."""
        model = copy(self.model)
        model._choose = choose
        return replace(self, model=model, settings={**self.settings, "defaults": full_name(choose)})


class Outcome(NamedTuple):
    """The result of a trial. The seconds and shots are those of the fit and its scoring."""

    #: One for each scorer, or none if the fit failed.
    scores: tuple[float, ...] = ()
    seconds: float = 0.0
    shots: int = 0
    error: str | None = None
    #: Of a quantum model, where that is known.
    n_weights: int = 0


def attempt(
    models: Sequence[Any], folds: Sequence[Fold], scorers: Mapping[str, Scorer]
) -> list[Outcome]:
    """Fit and score each model on its fold. An error becomes an outcome, unless it ends the grid.

    Several models are of one setting and are trained side by side, so they share the time equally.
    """
    pairs = list(zip(models, folds, strict=True))
    started = time.perf_counter()
    try:
        # clone would copy the backend too, with the user's own device inside it.
        fresh = [copy(model) if isinstance(model, BaseQNN) else clone(model) for model in models]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            _fit(fresh, folds)
        scored = [_score(model, fold, scorers) for model, fold in zip(fresh, folds, strict=True)]
    except Exception as error:
        backend = getattr(models[0], "backend", None)
        is_paid = isinstance(backend, Backend) and backend.is_paid
        # A paid fit's settings were sound when it was priced, so its account or device has changed.
        if ends_the_grid(error, is_paid) or (is_paid and isinstance(error, ConfigError)):
            raise
        if len(pairs) > 1:  # To see which of them is at fault.
            return [attempt([model], [fold], scorers)[0] for model, fold in pairs]
        return [failure(error, time.perf_counter() - started)]
    seconds = (time.perf_counter() - started) / len(pairs)
    return [outcome._replace(seconds=seconds) for outcome in scored]


def _fit(models: Sequence[Any], folds: Sequence[Fold]) -> None:
    """Fit one model, or several of one setting side by side, which then have no ``history_``."""
    if len(models) == 1:
        models[0].fit(folds[0].X_train, folds[0].y_train)
        return
    by_layout = defaultdict(list)
    for model, fold in zip(models, folds, strict=True):
        fit = model.plan_fit(fold.X_train, fold.y_train)
        problem, state = fit.begin(fit.keywords.seed())
        by_layout[problem.layout].append((model, problem, state))
    for members in by_layout.values():
        _, problems, states = zip(*members, strict=True)
        (last,) = deque(train(problems, State.joined(states), Run()), maxlen=1)
        results = np.split(last.best_weights(), len(members))
        for (model, problem, state), result in zip(members, results, strict=True):
            model.adopt(problem.fitted(state._replace(result=result)))


def _score(model: BaseEstimator, fold: Fold, scorers: Mapping[str, Scorer]) -> Outcome:
    """Score a fitted model, and count its shots and weights. The caller fills in the time."""
    shots = n_weights = 0
    if isinstance(model, BaseQNN):
        n_weights = model.weights_.size
        if model.usage_.shots:
            shots = int((model.usage_ + model.estimate(fold.X_test)).shots)
    scores, error = score(model, fold.X_test, fold.y_test, scorers)
    return Outcome(scores, 0.0, shots, failure(error).error if error else None, n_weights)


def failure(error: BaseException, seconds: float = 0.0) -> Outcome:
    """Make the outcome of a trial that failed, with the error on one line."""
    kind = "" if isinstance(error, QNNError) else f"{type(error).__name__}: "
    return Outcome(seconds=seconds, error=kind + " ".join(str(error).split()))


class _Result(Document):
    FORMAT = "qiskit-qnn grid result"

    score: float
    seconds: float
    shots: int
    #: Those of the scorers after the first.
    more_scores: tuple[float, ...] = ()
    n_weights: int = 0


@dataclass(frozen=True)
class Results:
    """Stores each finished trial in a small file, so grids that overlap share their work.

    Without a ``root``, nothing is stored.
    """

    root: Path | None

    def read(self, trial: GridTrial) -> Outcome | None:
        """Return a trial's stored outcome, or None."""
        if self.root is None:
            return None
        advice = "Restore it, or delete it to do that one fit and its scoring again."
        kept = _Result.read(self.path(trial.key), advice)
        if kept is None:
            return None
        scores = (kept.score, *kept.more_scores)
        return Outcome(scores, kept.seconds, kept.shots, n_weights=kept.n_weights)

    def write(self, trial: GridTrial, outcome: Outcome) -> None:
        """Store an outcome, unless it is a failure, whose cause may be gone next time."""
        if self.root is not None and outcome.scores and np.isfinite(outcome.scores).all():
            _Result(
                score=outcome.scores[0],
                more_scores=outcome.scores[1:],
                seconds=outcome.seconds,
                shots=outcome.shots,
                n_weights=outcome.n_weights,
            ).write(self.path(trial.key))

    def path(self, key: str) -> Path:
        assert self.root is not None
        return self.root / "scores" / f"{key}.json"
