"""Expanding a grid into its settings. Their backends are resolved here, for workers to use.

A grid's trials, checked and priced before any of them runs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np
from qiskit import QuantumCircuit
from sklearn.base import BaseEstimator
from sklearn.model_selection import ParameterGrid

from qiskit_qnn.backends.config import ProviderEntry
from qiskit_qnn.backends.protocol import Backend, Usage
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fit import Fit, require_budget
from qiskit_qnn.experiments.fold_fits import (
    FoldFit,
    Metrics,
    Outcome,
    Results,
    ends_the_grid,
    failure,
)
from qiskit_qnn.experiments.folds import Fold, repeat_seeds
from qiskit_qnn.experiments.table import QUANTUM
from qiskit_qnn.planning.keywords import Keywords, check_keywords
from qiskit_qnn.runs.identity import full_name, settings_of

GridLike = Literal["textbook"] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

TEXTBOOK_GRID: dict[str, list[Any]] = {
    "n_layers": [1, 2, 3],
    "batch_size": [5, 20],
    "optimizer": ["nesterov", "adam", "adagrad"],
    "multiclass": ["ovr", "ovo"],
}
MAX_SETTINGS = 100_000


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
    size = sum(prod(map(len, part.values())) for part in checked.param_grid)
    if not 0 < size <= MAX_SETTINGS:
        raise ConfigError(f"A grid must have 1 to {MAX_SETTINGS:,} settings, not {size:,}.")
    return [{key: list(values) for key, values in part.items()} for part in checked.param_grid]


# Beyond these, a fit is better off on a core of its own, and kept as soon as it is done.
_MOST_STACKED_QUBITS, _MOST_STACKED_STEPS, _MOST_STACKED_ROWS = 6, 5000, 10_000


@dataclass(frozen=True)
class GridPlan:
    """The rows of a grid's table, each with its trials or with the error that stops it."""

    #: Each row's model name, and its values of the grid's keys.
    labels: list[tuple[str, Mapping[str, Any]]]
    trials: dict[int, list[FoldFit]] = field(default_factory=dict)
    failures: dict[int, Exception] = field(default_factory=dict)

    @contextmanager
    def checking(self, row: int) -> Iterator[None]:
        """Catch an error inside the block and fail that row alone, unless it ends the grid."""
        try:
            yield
        except Exception as error:
            if ends_the_grid(error, any(trial.is_paid for trial in self.trials.get(row, ()))):
                raise
            self.failures[row] = error
            self.trials.pop(row, None)

    def add_baseline(
        self, name: str, models: Sequence[BaseEstimator], folds: Sequence[Fold], metrics: Metrics
    ) -> list[FoldFit]:
        """Add a row with a classical model for each fold, and return its trials."""
        row = len(self.labels)
        self.labels.append((name, {}))
        self.trials[row] = [
            FoldFit(
                settings_of(estimator=model) | metrics.settings, row, model, fold, metrics.scorers
            )
            for model, fold in zip(models, folds, strict=True)
        ]
        return self.trials[row]

    def outcomes(self, done: Mapping[str, Outcome], n_folds: int) -> dict[int, list[Outcome]]:
        """Arrange the outcomes by row and fold. A row that couldn't run fails on every fold."""
        ran = {row: [done[trial.key] for trial in trials] for row, trials in self.trials.items()}
        return ran | {row: [failure(error)] * n_folds for row, error in self.failures.items()}

    def require_a_setting(self) -> None:
        """Raise the first setting's error if no setting can run."""
        if not self.trials:
            raise self.failures[0]

    def distinct(self) -> list[FoldFit]:
        """Return all trials without repeats, so that a setting that is named twice runs once."""
        return list({t.key: t for trials in self.trials.values() for t in trials}.values())


def plan_settings(
    kind: type[BaseQNN],
    settings: Sequence[Setting],
    folds: Sequence[Fold],
    seed: int,
    metrics: Metrics,
    repeats: int,
    checkpoint: Path | None = None,
    verbose: bool = False,
) -> GridPlan:
    """Check each setting, and make its trial for each fold.

    Settings without a seed share each fold's seed, so that they are compared like for like.
    """
    plan = GridPlan([(QUANTUM, setting.values) for setting in settings])
    fold_seeds = np.random.SeedSequence(seed).generate_state(len(folds)).tolist()
    for row, setting in enumerate(settings):
        is_paid = setting.backend.is_paid
        keywords: dict[str, Any] = setting.keywords | {
            "backend": setting.backend,
            # A free fit is kept when it is done: a worker may have no disk in common with us.
            "checkpoint": checkpoint if is_paid else None,
            "verbose": is_paid and (verbose or setting.keywords["verbose"]),
        }
        with plan.checking(row):
            own_seed = seed_of(keywords["random_state"], kind)
            seeds = fold_seeds
            if own_seed is not None:
                each_repeat = range(len(folds) // repeats)
                seeds = [each for each in repeat_seeds(own_seed, repeats) for _ in each_repeat]
            seeded: list[dict[str, Any]] = [{**keywords, "random_state": each} for each in seeds]
            models = [kind(**each) for each in seeded]
            fit = models[0]._plan_fit(folds[0].X_train, folds[0].y_train)
            shared, stacks = _describe(models[0], fit) | metrics.settings, _stacks(models[0], fit)
            plan.trials[row] = [
                FoldFit(shared | {"random_state": own}, row, model, fold, metrics.scorers, stacks)
                for model, own, fold in zip(models, seeds, folds, strict=True)
            ]
    plan.require_a_setting()
    return plan


def seed_of(random_state: object, kind: type[BaseQNN]) -> int | None:
    """Turn a ``random_state`` into an integer seed, or None.

    A generator doesn't advance, as with ``clone``, so the same call finds its results again.
    """
    if random_state is None:
        return None
    keywords = kind().get_params(deep=False) | {"random_state": random_state}
    return check_keywords(keywords).seed()


def _describe(model: BaseQNN, fit: Fit) -> dict[str, Any]:
    """What decides a setting's scores: its fit, its prediction, and what a subclass adds."""
    added = {
        k: v for k, v in model.get_params(deep=False).items() if k not in Keywords.model_fields
    }
    own = settings_of(predict_shots=model.predict_shots, estimator=full_name(type(model)), **added)
    return {**fit.description.settings, **own}


def _stacks(model: BaseQNN, fit: Fit) -> bool:
    """Whether a setting's folds are best trained side by side.

    A small fit costs little but Python's own overhead, which the folds then share.
    With shots, a step draws from its run's own generator, and so can't be shared.
    """
    has_own_fit = type(model).fit is not BaseQNN.fit
    if has_own_fit or fit.backend.has_shot_noise or len(fit.data.X) > _MOST_STACKED_ROWS:
        return False
    keywords = fit.keywords
    has_its_depth = keywords.n_layers or isinstance(keywords.ansatz, QuantumCircuit)
    if not has_its_depth or (keywords.encoding == "reuploading" and not keywords.n_qubits):
        return False  # Choosing its size is real work, and each fold may choose another.
    problem, state = fit.begin(seed=0)
    n_qubits = problem.setup.architecture.n_qubits
    return n_qubits <= _MOST_STACKED_QUBITS and state.steps_left <= _MOST_STACKED_STEPS


def price(trials: Sequence[FoldFit]) -> Usage:
    """Add up what these trials' fits and their scoring would spend."""
    return sum((trial.fit().cost(len(trial.fold.y_test)) for trial in trials), Usage())


def admit(trials: Sequence[FoldFit]) -> None:
    """Raise ``BudgetError`` unless each ledger covers all the paid trials that charge it."""
    by_ledger = defaultdict(list)
    for trial in trials:
        if trial.is_paid:
            by_ledger[trial.model.backend.name].append((trial.fit(), len(trial.fold.y_test)))
    for work in by_ledger.values():
        require_budget(work)


def drop_unrunnable_paid_settings(plan: GridPlan, results: Results) -> None:
    """Drop the settings that the device can't run, so that the others can still be priced."""
    for row, (first, *_) in list(plan.trials.items()):
        if first.is_paid and results.read(first) is None:
            with plan.checking(row):
                price([first])
    plan.require_a_setting()
