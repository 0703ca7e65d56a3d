"""A grid's unit of work: fitting one model on one fold, scoring it, and storing the outcome."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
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

from qiskit_qnn.arrays import as_reals
from qiskit_qnn.backends.protocol import Backend, Usage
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
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.journal import CancelledError

Scorer = Callable[[Any, Any, Any], float]
ScoringLike = str | Scorer | list[str] | tuple[str, ...] | Mapping[str, str | Scorer] | None


@dataclass(frozen=True, eq=False)
class FoldFit:
    """One model on one fold."""

    #: All that decides the score, apart from the rows, as plain data.
    settings: Mapping[str, Any]
    #: Its row in the grid's table.
    row: int
    model: BaseEstimator
    fold: Fold
    scorers: Mapping[str, Scorer]

    @property
    def backend(self) -> Backend | None:
        """The backend of a grid's setting, or None for a baseline."""
        backend = getattr(self.model, "backend", None)
        return backend if isinstance(backend, Backend) else None

    @cached_property
    def key(self) -> str:
        """The id of all that decides the score."""
        return Description("score", self.fold.digest, self.settings).id

    def fit(self) -> Fit:
        """Return the quantum model's fit, checked but not begun."""
        fit: Fit = self.model._plan_fit(self.fold.X_train, self.fold.y_train)
        return fit

    def price(self) -> Usage:
        """Work out what the quantum model's fit and its scoring would spend."""
        return self.fit().estimate_usage(len(self.fold.y_test))


class Outcome(NamedTuple):
    """The result of a ``FoldFit``. The seconds and shots are those of the fit and its scoring."""

    #: One for each scorer, or none if the fit failed.
    scores: tuple[float, ...] = ()
    seconds: float = 0.0
    shots: int = 0
    error: str | None = None
    #: Of a quantum model, where that is known.
    n_weights: int = 0


def ends_any_grid(error: Exception) -> bool:
    """Whether the error asks for a stop, or would strike the next setting too."""
    return isinstance(error, BudgetError | CancelledError | RunBusyError | StorageError)


def is_service_fault(error: Exception) -> bool:
    """Whether a service has failed for more than one job, as by a spent quota or a long outage."""
    return isinstance(error, JobError) and not isinstance(error, OneJobError)


def attempt(
    model: Any,
    fold: Fold,
    scorers: Mapping[str, Scorer],
    ends_the_grid: Callable[[Exception], bool] = ends_any_grid,
) -> Outcome:
    """Fit a copy of the model and score it. An error is the outcome, unless it ends the grid."""
    started, is_quantum = time.perf_counter(), isinstance(model, BaseQNN)
    try:
        # clone would copy the backend too, with the user's own device inside it.
        model = copy(model) if is_quantum else clone(model)
        if not is_quantum:  # scikit-learn takes no complex numbers.
            fold = replace(fold, X_train=as_reals(fold.X_train), X_test=as_reals(fold.X_test))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(fold.X_train, fold.y_train)
        shots, n_weights = 0, model.weights_.size if is_quantum else 0
        if is_quantum and model.usage_.shots:
            shots = int((model.usage_ + model.estimate(fold.X_test)).shots)
        scores, fault = _score(model, fold.X_test, fold.y_test, scorers)
    except Exception as error:
        if ends_the_grid(error):
            raise
        return failure(error, time.perf_counter() - started)
    seconds = time.perf_counter() - started
    return Outcome(scores, seconds, shots, failure(fault).error if fault else None, n_weights)


def failure(error: BaseException, seconds: float = 0.0) -> Outcome:
    """Make the outcome of a fit that failed, with the error on one line."""
    kind = "" if isinstance(error, QNNError) else f"{type(error).__name__}: "
    return Outcome(seconds=seconds, error=kind + " ".join(str(error).split()))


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


def _score(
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
    """Stores each finished fit in a small file, so grids that overlap share their work.

    Without a ``root``, nothing is stored.
    """

    root: Path | None

    def read(self, fit: FoldFit) -> Outcome | None:
        """Return a fit's stored outcome, or None."""
        if self.root is None:
            return None
        advice = "Restore it, or delete it to do that one fit and its scoring again."
        kept = _Result.read(self.path(fit.key), advice)
        if kept is None:
            return None
        scores = (kept.score, *kept.more_scores)
        return Outcome(scores, kept.seconds, kept.shots, n_weights=kept.n_weights)

    def write(self, fit: FoldFit, outcome: Outcome) -> None:
        """Store an outcome, unless it is a failure, whose cause may be gone next time."""
        if self.root is not None and outcome.scores and np.isfinite(outcome.scores).all():
            _Result(
                score=outcome.scores[0],
                more_scores=outcome.scores[1:],
                seconds=outcome.seconds,
                shots=outcome.shots,
                n_weights=outcome.n_weights,
            ).write(self.path(fit.key))

    def path(self, key: str) -> Path:
        assert self.root is not None
        return self.root / "scores" / f"{key}.json"
