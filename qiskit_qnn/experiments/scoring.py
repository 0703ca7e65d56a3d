"""Scoring a fitted model with any of scikit-learn's scorers."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import get_scorer, get_scorer_names

from qiskit_qnn.arrays import Floats
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError, QNNError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.runs.identity import settings_of
from qiskit_qnn.training.prediction import Predictor

Scorer = Callable[[Any, Any, Any], float]
ScoringLike = str | Scorer | list[str] | tuple[str, ...] | Mapping[str, str | Scorer] | None


class Metrics(NamedTuple):
    """The scorers of a grid by name. The first one ranks the settings."""

    scorers: dict[str, Scorer]
    #: What identifies them in a stored score. It is empty for the estimator's own ``score``.
    settings: dict[str, Any]

    @property
    def need_probabilities(self) -> bool:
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
    is_metric = getattr(given, "__module__", "").startswith("sklearn.metrics") and not hasattr(
        given, "_score_func"
    )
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
    """Each scorer's value, and the first error. A scorer that doesn't suit the model gives NaN."""
    if isinstance(model, BaseQNN) and len(scorers) > 1:
        _run_rows_only_once(model)
    values, errors = [], []
    for scorer in scorers.values():
        try:
            values.append(float(scorer(model, X, y)))
        except QNNError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            values.append(math.nan)
            errors.append(error)
    return tuple(values), next(iter(errors), None)


def _run_rows_only_once(model: BaseQNN) -> None:
    """Have ``predict``, ``predict_proba`` and the like share one job for the same rows."""
    make_predictor, known = model._predictor, dict[str, list[tuple[slice, Floats]]]()

    def remembering_predictor() -> Predictor:
        predictor = make_predictor()
        run = predictor.scores

        def scores(X: Floats, weights: Floats, seed: int) -> Iterator[tuple[slice, Floats]]:
            key = digest(X, weights, seed, id(model.backend), model.predict_shots)
            if key not in known:
                known[key] = list(run(X, weights, seed))
            return iter(known[key])

        predictor.scores = scores  # type: ignore[method-assign]
        return predictor

    model._predictor = remembering_predictor  # type: ignore[method-assign]
