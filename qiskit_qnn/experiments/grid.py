"""From a grid to its work: the settings, each checked, and a fit for each setting and fold."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import ParameterGrid

from qiskit_qnn.backends.config import ProviderEntry
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.classifier import TEXTBOOK_GRID
from qiskit_qnn.experiments.fold_fits import (
    FoldFit,
    Metrics,
    Outcome,
    Results,
    ends_any_grid,
    failure,
    is_service_fault,
)
from qiskit_qnn.experiments.folds import Fold, repeat_seeds
from qiskit_qnn.experiments.table import QUANTUM
from qiskit_qnn.planning.keywords import KEYWORDS, check_keywords
from qiskit_qnn.runs.identity import full_name, settings_of
from qiskit_qnn.runs.run import Run

GridLike = Literal["textbook"] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_MOST_SETTINGS = 100_000


@dataclass(frozen=True)
class Setting:
    """One point of a grid."""

    #: A value for every key of the grid, as the user gave it.
    values: dict[str, Any]
    #: All the estimator's keywords.
    keywords: dict[str, Any]
    backend: Backend


def expand(estimator: BaseQNN, grid: GridLike) -> list[Setting]:
    """List a grid's settings in its own order, with its last key changing fastest."""
    own = estimator.get_params(deep=False)
    parts = _parts(grid)
    keys = list(dict.fromkeys(key for part in parts for key in part))
    for key in keys:
        if key not in own:
            close = get_close_matches(str(key).rpartition("__")[2], own, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(own)}."
            raise ConfigError(f"{type(estimator).__name__} has no keyword {key!r}. {hint}")
    if "checkpoint" in keys:
        raise ConfigError("checkpoint is no setting to compare: pass it to crossval itself.")

    backends: dict[int, Backend] = {}
    settings = []
    for part in parts:
        for values in product(*part.values()):
            keywords = own | dict(zip(part, values, strict=True))
            given = keywords["backend"]
            if id(given) not in backends:
                backends[id(given)] = _resolve_apart(given, backends.values())
            shown = {key: keywords[key] for key in keys}
            settings.append(Setting(shown, keywords, backends[id(given)]))
    return settings


def _resolve_apart(given: BackendLike, others: Iterable[Backend]) -> Backend:
    """Resolve a backend, and give a provider's device an identity that no other setting's has.

    Two such devices may differ in ways that we can't see, so they must never share scores.
    """
    backend = resolve_backend(given)
    if isinstance(entry := backend.entry, ProviderEntry):
        devices = {
            id(other.entry.device)
            for other in others
            if isinstance(other.entry, ProviderEntry)
            and other.identity().items() >= backend.identity().items()
        }
        if devices and id(entry.device) not in devices:
            backend.set_apart(len(devices))
    return backend


def _parts(grid: GridLike) -> list[dict[str, list[Any]]]:
    """Check a grid, and return it as a list of dicts of lists."""
    if isinstance(grid, str):
        if grid != "textbook":
            raise ConfigError(f"The only grid with a name is 'textbook', not {grid!r}.")
        return [TEXTBOOK_GRID]
    try:
        checked = ParameterGrid({} if grid is None else grid)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"grid must map keywords to lists of values. {error}") from None
    size = sum(math.prod(map(len, part.values())) for part in checked.param_grid)
    if not 0 < size <= _MOST_SETTINGS:
        raise ConfigError(f"A grid must have 1 to {_MOST_SETTINGS:,} settings, not {size:,}.")
    return [{key: list(values) for key, values in part.items()} for part in checked.param_grid]


@dataclass(frozen=True)
class GridPlan:
    """The rows of a grid's table, each with its fits or with the error that stops it."""

    #: Each row's model name, and its values of the grid's keys.
    labels: list[tuple[str, Mapping[str, Any]]]
    #: The rows whose fits cost money.
    paid_rows: frozenset[int]
    fits: dict[int, list[FoldFit]] = field(default_factory=dict)
    failures: dict[int, Exception] = field(default_factory=dict)

    @contextmanager
    def checking(self, row: int) -> Iterator[None]:
        """Catch an error inside the block and fail that row alone, unless it ends the grid."""
        try:
            yield
        except Exception as error:
            if ends_any_grid(error) or (row in self.paid_rows and is_service_fault(error)):
                raise
            self.failures[row] = error
            self.fits.pop(row, None)

    def require_a_setting(self) -> None:
        """Raise the first setting's error if no setting can run."""
        if not self.fits:
            raise self.failures[0]

    def drop_what_devices_refuse(self, results: Results) -> None:
        """Fail the paid settings that can't be priced, so that the rest can be admitted."""
        for row in sorted(self.paid_rows & self.fits.keys()):
            if results.read(first := self.fits[row][0]) is None:
                with self.checking(row):
                    first.price()
        self.require_a_setting()

    def add_baseline(
        self, name: str, models: Sequence[BaseEstimator], folds: Sequence[Fold], metrics: Metrics
    ) -> list[FoldFit]:
        """Add a row with a classical model for each fold, and return its fits."""
        row = len(self.labels)
        self.labels.append((name, {}))
        self.fits[row] = [
            FoldFit(
                settings_of(estimator=model) | metrics.settings, row, model, fold, metrics.scorers
            )
            for model, fold in zip(models, folds, strict=True)
        ]
        return self.fits[row]

    def distinct(self) -> list[FoldFit]:
        """List the fits without repeats, so that a setting that is named twice runs once."""
        return list({fit.key: fit for fits in self.fits.values() for fit in fits}.values())

    def paid_and_free(self) -> tuple[list[FoldFit], list[FoldFit]]:
        """Split the distinct fits into those that cost money and those that don't."""
        fits = self.distinct()
        paid = [fit for fit in fits if fit.row in self.paid_rows]
        return paid, [fit for fit in fits if fit.row not in self.paid_rows]

    def outcomes(self, done: Mapping[str, Outcome], n_folds: int) -> dict[int, list[Outcome]]:
        """Arrange the outcomes by row and fold. A row that couldn't run fails on every fold."""
        ran = {row: [done[fit.key] for fit in fits] for row, fits in self.fits.items()}
        return ran | {row: [failure(error)] * n_folds for row, error in self.failures.items()}


def paid_settings(settings: Sequence[Setting]) -> dict[int, Setting]:
    """Pick the settings that cost money, by their row."""
    return {row: setting for row, setting in enumerate(settings) if setting.backend.is_paid}


def plan_settings(
    kind: type[BaseQNN],
    settings: Sequence[Setting],
    folds: Sequence[Fold],
    run: Run,
    metrics: Metrics,
    repeats: int,
    checkpoint: Path | None = None,
    verbose: bool = False,
) -> GridPlan:
    """Check each setting, and make its fit for each fold.

    Settings without a seed share each fold's seed, so that they are compared like for like.
    """
    labels: list[tuple[str, Mapping[str, Any]]] = [(QUANTUM, each.values) for each in settings]
    plan = GridPlan(labels, frozenset(paid_settings(settings)))
    fold_seeds = np.random.SeedSequence(run.seed).generate_state(len(folds)).tolist()
    for row, setting in enumerate(settings):
        keywords: dict[str, Any] = setting.keywords | {"backend": setting.backend}
        if row in plan.paid_rows:
            keywords |= {"checkpoint": checkpoint, "verbose": verbose or keywords["verbose"]}
        else:  # Only its scores are stored, because a worker may have no disk in common with us.
            keywords |= {"checkpoint": None, "verbose": False}
        with plan.checking(row):
            seeds = fold_seeds
            if (own_seed := seed_of(keywords["random_state"])) is not None:
                each_repeat = range(len(folds) // repeats)
                seeds = [each for each in repeat_seeds(own_seed, repeats) for _ in each_repeat]
            models = [kind(**dict(keywords, random_state=each)) for each in seeds]
            for model in models if row in plan.paid_rows else ():
                model._parent_run = run
            shared = _describe(models[0], folds[0]) | metrics.settings
            plan.fits[row] = [
                FoldFit(shared | {"random_state": own}, row, model, fold, metrics.scorers)
                for model, own, fold in zip(models, seeds, folds, strict=True)
            ]
    plan.require_a_setting()
    return plan


def seed_of(random_state: object) -> int | None:
    """Check a ``random_state``, and turn it into an integer seed, or None.

    A generator doesn't advance, as with ``clone``, so the same call finds its results again.
    """
    return check_keywords({"random_state": random_state}).seed()


def _describe(model: BaseQNN, fold: Fold) -> dict[str, Any]:
    """Check a setting, and describe its fit, its prediction, and the keywords of a subclass."""
    fit = model._plan_fit(fold.X_train, fold.y_train)
    added = {k: v for k, v in model.get_params(deep=False).items() if k not in KEYWORDS}
    own = settings_of(predict_shots=model.predict_shots, estimator=full_name(type(model)), **added)
    return {**fit.description.settings, **own}
