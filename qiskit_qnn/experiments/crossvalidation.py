"""``crossval``, and what it would spend."""

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline
from tqdm import tqdm

from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import ConfigError, JobError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.experiments import migrations
from qiskit_qnn.experiments.baselines import (
    NETWORK,
    matching_network,
    own_baselines,
    usual_baselines,
)
from qiskit_qnn.experiments.folds import Fold, Rows, read_rows
from qiskit_qnn.experiments.pipelines import split_pipeline
from qiskit_qnn.experiments.planning import Plan, admit, plan_settings, price, seed_of
from qiskit_qnn.experiments.running import run_locally, run_on_cluster
from qiskit_qnn.experiments.scoring import ScoringLike, read_scoring
from qiskit_qnn.experiments.settings import GridLike, Setting, expand
from qiskit_qnn.experiments.table import QUANTUM, make_table
from qiskit_qnn.experiments.trials import Outcome, Results, Trial, failure
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.run import Run, open_run, runs_root
from qiskit_qnn.training.keywords import Seed


def crossval(
    estimator: BaseQNN | Pipeline,
    X: Any,
    y: Any,
    grid: GridLike = None,
    *,
    folds: int = 5,
    repeats: int = 1,
    scoring: ScoringLike = None,
    random_state: Seed = None,
    baselines: bool | Mapping[str, BaseEstimator] = True,
    n_jobs: int | None = -1,
    scheduler: str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    verbose: bool = False,
) -> pd.DataFrame:
    """Score every setting of a grid on the same shuffled folds, beside classical models.

    Parameters
    ----------
    estimator : QNNClassifier, QNNRegressor or a Pipeline that ends in one
        Earlier steps are fitted on each fold's training rows, and serve the baselines too.
    grid : None, "textbook", dict or list of dict
        Lists of values by the estimator's own keywords, as for ``ParameterGrid``.
    folds : int
        They are stratified for a classifier.
    repeats : int
        How often to do it all, each time with other folds and other seeds for the fits.
    scoring : str, callable, list or dict
        Scorers, as for ``cross_validate``. The first ranks the settings, and all share one
        prediction of each fold. By default, the accuracy or R².
    baselines : bool or dict
        Your own estimators by name, in place of the usual four: a linear model, a kernel machine,
        a constant guess, and a classical network with as many weights as the best setting.
    random_state : int
        Fixes the folds, and the fits that have no seed. By default, the estimator's.
    n_jobs : int
        The most processes to use. Quick work starts none, and paid fits run one after another.
    scheduler : str
        A Dask scheduler's address. The scores are the same there, and for any ``n_jobs``.
    checkpoint : path
        Where finished fits' scores are kept, so that no later call repeats them. By default the
        estimator's, and paid backends always have one.

    Returns
    -------
    DataFrame
        A row for each setting and baseline: ``model``, the grid's keys, the ``mean`` and ``std``
        of the first score, the ``seconds`` and ``shots`` of all folds, each fold's ``scores``,
        and the ``error`` if it failed. A grid's own ``shots`` is in ``param_shots``. With several
        scorers, each also has ``mean_NAME``, ``std_NAME`` and ``scores_NAME``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from qiskit_qnn import QNNClassifier
    >>> model = QNNClassifier(backend="exact", max_steps=20)
    >>> crossval(model, *load_iris(return_X_y=True), {"n_layers": [1, 2]})["model"].tolist()
    ['QNN', 'QNN', 'LogisticRegression', 'SVC', 'Majority class', 'MLP']
    """
    before, qnn = split_pipeline(estimator)
    settings = expand(qnn, grid)
    rows = read_rows(X, y, folds, stratified=is_classifier(qnn))
    metrics = read_scoring(scoring, rows.stratified)
    if not isinstance(baselines, Mapping | bool | np.bool_ | None):
        raise ConfigError(f"baselines must be True, False or a dict by name, not {baselines!r}.")
    paid = [setting.backend.name for setting in settings if setting.backend.is_paid]
    _check_workers(n_jobs, scheduler, paid)
    checkpoint = qnn.checkpoint if checkpoint is None else checkpoint
    folder = None if checkpoint is None else Path(checkpoint)
    results = Results(runs_root(folder, bool(paid)))
    given_seed = _given_seed(random_state, qnn)

    with _open_run(rows, settings, given_seed, folder, bool(paid)) as run:
        split = rows.split(before, run.seed, repeats)
        plan = plan_settings(
            type(qnn), settings, split, run.seed, metrics, repeats, folder, verbose
        )
        if scoring is None:
            migrations.adopt_fits(plan, results)
        _drop_unfit_paid_settings(plan, results)
        labels = [(QUANTUM, setting.values) for setting in settings]

        def add_baseline(name: str, models: Sequence[BaseEstimator]) -> list[Trial]:
            row = len(labels)
            labels.append((name, {}))
            plan.trials[row] = [
                Trial(settings_of(estimator=m) | metrics.settings, row, m, fold, metrics.scorers)
                for m, fold in zip(models, split, strict=True)
            ]
            return plan.trials[row]

        has_usual = bool(baselines) and not isinstance(baselines, Mapping)
        usual = usual_baselines(rows, metrics.need_probabilities) if has_usual else {}
        own = own_baselines(baselines, run.seed) if isinstance(baselines, Mapping) else {}
        for name, model in (usual | own).items():
            trials = add_baseline(name, [model] * len(split))
            if has_usual and scoring is None:
                migrations.adopt_baselines(name, trials, results)

        done = _run(plan.distinct(), results, n_jobs, scheduler, verbose)
        is_whole = not any(done[t.key].error for t in plan.distinct() if t.backend)
        if has_usual and (sizes := _weights_of_best(plan, done)):
            networks = [matching_network(rows, *pair, run.seed) for pair in sizes]
            done |= _run(add_baseline(NETWORK, networks), results, n_jobs, scheduler, None)
        outcomes = {row: [done[t.key] for t in trials] for row, trials in plan.trials.items()}
        outcomes |= {row: [failure(error)] * len(split) for row, error in plan.failures.items()}
        table = make_table(labels, outcomes, list(metrics.scorers), run.seed)
        if not is_whole:
            run.leave_unfinished()
    return table


def estimate_grid(
    estimator: BaseQNN | Pipeline,
    X: Any,
    y: Any,
    grid: GridLike = None,
    *,
    folds: int = 5,
    repeats: int = 1,
    random_state: Seed = None,
) -> Usage:
    """What all of ``crossval``'s fits and their scoring would spend. Nothing is submitted."""
    before, qnn = split_pipeline(estimator)
    settings, seed = expand(qnn, grid), _given_seed(random_state, qnn) or 0
    split = read_rows(X, y, folds, stratified=is_classifier(qnn)).split(before, seed, repeats)
    metrics = read_scoring(None, is_classifier(qnn))
    plan, usage = plan_settings(type(qnn), settings, split, seed, metrics, repeats), Usage()
    distinct = set(plan.distinct())
    for row, trials in list(plan.trials.items()):
        with plan.checking(row):
            usage += price([trial for trial in trials if trial in distinct])
    plan.require_a_setting()
    for row, error in sorted(plan.failures.items()):
        notify(f"Setting {row + 1} would fail, and isn't counted: {error}")
    return usage


def _given_seed(random_state: Seed, qnn: BaseQNN) -> int | None:
    return seed_of(qnn.random_state if random_state is None else random_state, type(qnn))


def _check_workers(n_jobs: object, scheduler: str | None, paid: Sequence[str]) -> None:
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and n_jobs):
        raise ConfigError(
            f"n_jobs must be a positive integer, or -1 for all cores, not {n_jobs!r}."
        )
    if scheduler is not None and paid:
        raise ConfigError(
            f"The backend {paid[0]!r} is paid for, so it can't go with a scheduler: the spending "
            "ledger can't see what remote workers spend."
        )


@contextmanager
def _open_run(
    rows: Rows, settings: Sequence[Setting], seed: int | None, folder: Path | None, is_paid: bool
) -> Iterator[Run]:
    """The grid's run, which keeps the seed that is drawn for it."""
    root = runs_root(folder, is_paid) if seed is None else None
    if root is None:
        yield Run(secrets.randbits(32) if seed is None else seed)
        return
    # Under a checkpoint, a grid that grows keeps its seed, and so the fits that it has done.
    description = _describe(rows, [] if folder else settings)
    migrations.adopt_seed(rows, settings, description, root, folder)
    with ExitStack() as held:
        run = held.enter_context(
            open_run(description, seed=None, checkpoint=folder, is_paid=is_paid)
        )
        if folder:  # Other grids on these rows share that seed, and may run at the same time.
            held.close()
        yield run


def _describe(rows: Rows, settings: Sequence[Setting]) -> Description:
    """A keyword that the grid varies is described by the list of its values."""
    aside = dict.fromkeys(["verbose", "random_state"])
    each = [settings_of(**s.keywords | aside | {"backend": s.backend.identity()}) for s in settings]
    values = {name: [own.get(name) for own in each] for name in set[str]().union(*each)}
    merged = {name: v[0] if v.count(v[0]) == len(v) else v for name, v in values.items()}
    return Description("grid", rows.digest(), merged)


def _drop_unfit_paid_settings(plan: Plan, results: Results) -> None:
    """Those that the device can't run, which would else stop the pricing of all the others."""
    for row, (first, *_) in list(plan.trials.items()):
        if first.is_paid and results.read(first) is None:
            with plan.checking(row):
                price([first])
    plan.require_a_setting()


def _weights_of_best(plan: Plan, done: Mapping[str, Outcome]) -> list[tuple[Fold, int]]:
    """Each fold, and how many weights the best setting has on it. Empty if all have failed."""

    def total(trials: Sequence[Trial]) -> float:
        return sum((*done[trial.key].scores, math.nan)[0] for trial in trials)

    scored = [t for t in plan.trials.values() if t[0].backend and not math.isnan(total(t))]
    return [
        (trial.fold, done[trial.key].n_weights or trial.fit().begin(0)[1].weights.size)
        for trial in max(scored, key=total, default=[])
    ]


def _run(
    trials: Sequence[Trial],
    results: Results,
    n_jobs: int | None,
    scheduler: str | None,
    verbose: bool | None,
) -> dict[str, Outcome]:
    """Each trial's outcome, by its key. With ``verbose=None``, nothing at all is said."""
    done = {trial.key: kept for trial in trials if (kept := results.read(trial))}
    left = [trial for trial in trials if trial.key not in done]
    if done and verbose is not None:
        notify(
            f"{len(done)} of this grid's {len(trials)} fits are done already, in {results.root}."
        )
    admit(left)
    running = run_locally(left, n_jobs) if scheduler is None else run_on_cluster(left, scheduler)
    bar = tqdm(
        desc="Cross-validating",
        initial=len(done),
        total=len(trials),
        unit="fit",
        disable=not verbose,
    )
    try:
        with bar, closing(running):
            for trial, outcome in running:
                results.write(trial, outcome)
                done[trial.key] = outcome
                bar.update()
    except (KeyboardInterrupt, JobError):
        if results.root:
            notify(
                f"Stopped after {len(done)} of {len(trials)} fits, which are kept in "
                f"{results.root}. Run the same grid again to resume."
            )
        raise
    return done
