"""A grid's trials, checked and priced before any of them runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.digests import digest
from qiskit_qnn.estimators import costs
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fitting import Fit
from qiskit_qnn.experiments.folds import Fold
from qiskit_qnn.experiments.settings import Setting
from qiskit_qnn.experiments.stacking import is_small
from qiskit_qnn.experiments.trials import ENDS_THE_GRID, Trial
from qiskit_qnn.training.keywords import check_keywords


@dataclass(frozen=True)
class Plan:
    """By the setting's row: its trials, or else why it can't run."""

    trials: dict[int, list[Trial]] = field(default_factory=dict)
    failures: dict[int, Exception] = field(default_factory=dict)

    @contextmanager
    def checking(self, row: int) -> Iterator[None]:
        """An error in here drops that setting alone."""
        try:
            yield
        except ENDS_THE_GRID:
            raise
        except Exception as error:
            self.failures[row] = error
            self.trials.pop(row, None)

    def require_a_setting(self) -> None:
        if not self.trials:
            raise self.failures[0]

    def distinct(self) -> list[Trial]:
        """A setting that the grid names twice runs once."""
        return list({t.key: t for trials in self.trials.values() for t in trials}.values())


def plan_settings(
    kind: type[BaseQNN],
    settings: Sequence[Setting],
    folds: Sequence[Fold],
    seed: int,
    checkpoint: Path | None = None,
    verbose: bool = False,
) -> Plan:
    """Unseeded settings share each fold's seed, so that they are compared like for like."""
    plan = Plan()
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
            seeds = fold_seeds if own_seed is None else [own_seed] * len(folds)
            models = [kind(**keywords).set_params(random_state=each) for each in seeds]
            identity, stacks = _examine(models[0], folds[0])
            plan.trials[row] = [
                Trial(digest(identity, model.random_state, fold.digest), row, model, fold, stacks)
                for model, fold in zip(models, folds, strict=True)
            ]
    plan.require_a_setting()
    return plan


def seed_of(random_state: object, kind: type[BaseQNN]) -> int | None:
    """A generator is left as it was, as by ``clone``, so the same call finds its results again."""
    keywords = kind().get_params(deep=False) | {"random_state": random_state}
    return check_keywords(keywords).seed()


def _examine(model: BaseQNN, fold: Fold) -> tuple[str, bool]:
    """Check a setting against the data. Gives its identity, and whether its folds stack."""
    fit = model.plan_fit(fold.X_train, fold.y_train)
    has_own_fit = type(model).fit is not BaseQNN.fit
    identity = digest(fit.identity(), model.predict_shots, type(model).__name__)
    return identity, not has_own_fit and is_small(fit)


def _work(trial: Trial) -> tuple[Fit, int]:
    """The trial's fit, and the rows that it then predicts."""
    fold = trial.fold
    return trial.model.plan_fit(fold.X_train, fold.y_train), len(fold.y_test)


def price(trials: Sequence[Trial]) -> Usage:
    return sum((costs.estimate(*_work(trial)) for trial in trials), Usage())


def admit(trials: Sequence[Trial]) -> None:
    """Raise ``BudgetError`` unless each ledger covers all the paid trials that charge it."""
    by_ledger = defaultdict(list)
    for trial in trials:
        if trial.is_paid:
            by_ledger[trial.model.backend.name].append(_work(trial))
    for work in by_ledger.values():
        costs.require_budget(work)
