"""Telling a fault of one setting, which fails its row, from one that ends the whole grid.

Scoring a fitted model with any of scikit-learn's scorers.

Trials: fitting and scoring one model on one fold, and storing the result.
"""

import math
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import isfunction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import get_scorer, get_scorer_names

from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.errors import (
    BudgetError,
    ConfigError,
    JobError,
    OneJobError,
    QNNError,
    RunBusyError,
    StorageError,
)
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.experiments.folds import Fold
from qiskit_qnn.planning.schedule import Chooser
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.identity import Description, full_name, settings_of
from qiskit_qnn.runs.journal import CancelledError
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import train
from qiskit_qnn.training.state import State


def ends_the_grid(error: Exception, is_paid: bool) -> bool:
    """Whether the error would strike the next setting too, or asks for a stop.

    A paid service's fault counts as lasting unless it is known to be about one job. Bad
    credentials, a spent quota, a retired device and a long outage all stop the grid.
    """
    if isinstance(error, BudgetError | CancelledError | RunBusyError | StorageError):
        return True
    return is_paid and isinstance(error, JobError) and not isinstance(error, OneJobError)


Scorer = Callable[[Any, Any, Any], float]
ScoringLike = str | Scorer | list[str] | tuple[str, ...] | Mapping[str, str | Scorer] | None


class Metrics(NamedTuple):
    """The scorers of a grid by name. The first one ranks the settings."""

    scorers: dict[str, Scorer]
    #: What identifies them in a stored score. It is empty for the estimator's own ``score``.
    settings: dict[str, Any]

    @property
    def need_probabilities(self) -> bool:
        """Whether a scorer can only work with ``predict_proba``."""
        methods = (getattr(scorer, "_response_method", None) for scorer in self.scorers.values())
        return "predict_proba" in methods


def read_scoring(scoring: ScoringLike, is_classifier: bool) -> Metrics:
    """Check ``scoring``, which takes the forms that ``cross_validate``'s does."""
    if scoring is None:
        return Metrics({"accuracy" if is_classifier else "R²": _own_score}, {})
    if isinstance(scoring, Mapping):
        named = dict(scoring)
    elif isinstance(scoring, list | tuple | set):
        listed = sorted(scoring) if isinstance(scoring, set) else scoring
        named = {_name(each): each for each in listed}
    else:
        named = {_name(scoring): scoring}
    if not named or (isinstance(scoring, list | tuple) and len(named) < len(scoring)):
        raise ConfigError("scoring must hold one or more scorers, each with a name of its own.")
    scorers = {str(name): _scorer(each) for name, each in named.items()}
    return Metrics(scorers, settings_of(scoring=list(named.values())))


def _name(scorer: object) -> str:
    function = getattr(scorer, "_score_func", scorer)
    return scorer if isinstance(scorer, str) else getattr(function, "__name__", "score")


def _scorer(given: object) -> Scorer:
    # A metric such as accuracy_score takes (y_true, y_pred), and is easily mistaken for a scorer.
    is_metric = isfunction(given) and given.__module__.startswith("sklearn.metrics")
    if is_metric or not (callable(given) or given in get_scorer_names()):
        raise ConfigError(
            "A scorer must be a function of (estimator, X, y), as from make_scorer, or one of "
            f"scikit-learn's names, not {given!r}. The names are: {', '.join(get_scorer_names())}."
        )
    scorer: Scorer = get_scorer(given)
    return scorer


def _own_score(model: Any, X: Any, y: Any) -> float:
    if isinstance(model, BaseQNN) and type(model).score is ClassifierMixin.score:
        # The fold's labels are checked already, and checking them again costs half a small fit.
        return float(np.mean(model.predict(X) == y))
    return float(model.score(X, y))


def score(
    model: Any, X: Any, y: Any, scorers: Mapping[str, Scorer]
) -> tuple[tuple[float, ...], Exception | None]:
    """Return each scorer's value, and the first error. A scorer that fails gives NaN."""
    values, errors = [], []
    shares_one_job = isinstance(model, BaseQNN) and len(scorers) > 1
    with model.reusing_predictions() if shares_one_job else nullcontext():
        for scorer in scorers.values():
            try:
                values.append(float(scorer(model, X, y)))
            except QNNError:
                raise
            except (AttributeError, TypeError, ValueError) as error:
                values.append(math.nan)
                errors.append(error)
    return tuple(values), next(iter(errors), None)


@dataclass(frozen=True, eq=False)
class FoldFit:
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
        fit: Fit = self.model._plan_fit(self.fold.X_train, self.fold.y_train)
        return fit

    def choosing_by(self, choose: Chooser) -> "FoldFit":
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
        fit = model._plan_fit(fold.X_train, fold.y_train)
        problem, state = fit.begin(fit.keywords.seed())
        by_layout[problem.layout].append((model, problem, state))
    for members in by_layout.values():
        _, problems, states = zip(*members, strict=True)
        (last,) = deque(train(problems, State.joined(states), Run()), maxlen=1)
        results = np.split(last.best_weights(), len(members))
        for (model, problem, state), result in zip(members, results, strict=True):
            model._adopt(problem.fitted(state._replace(result=result)))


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

    def read(self, trial: FoldFit) -> Outcome | None:
        """Return a trial's stored outcome, or None."""
        if self.root is None:
            return None
        advice = "Restore it, or delete it to do that one fit and its scoring again."
        kept = _Result.read(self.path(trial.key), advice)
        if kept is None:
            return None
        scores = (kept.score, *kept.more_scores)
        return Outcome(scores, kept.seconds, kept.shots, n_weights=kept.n_weights)

    def write(self, trial: FoldFit, outcome: Outcome) -> None:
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
