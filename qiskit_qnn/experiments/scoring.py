"""Scoring a fitted model with any of scikit-learn's scorers."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import get_scorer, get_scorer_names

from qiskit_qnn.errors import ConfigError, QNNError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.runs.identity import settings_of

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
