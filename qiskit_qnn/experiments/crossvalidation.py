"""``crossval``, and ``estimate_grid``, which prices it."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline

from qiskit_qnn import migrations
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.digests import without_later_defaults
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN, split_pipeline
from qiskit_qnn.experiments.baselines import (
    NETWORK,
    matching_network,
    read_baselines,
    seeded_copies,
    usual_baselines,
)
from qiskit_qnn.experiments.fold_fits import FoldFit, Outcome, Results, ScoringLike, read_scoring
from qiskit_qnn.experiments.folds import Fold, FoldsLike, GridData, read_rows
from qiskit_qnn.experiments.grid import (
    GridLike,
    GridPlan,
    Setting,
    expand,
    paid_settings,
    plan_settings,
    seed_of,
)
from qiskit_qnn.experiments.running import run_fits
from qiskit_qnn.experiments.table import make_table
from qiskit_qnn.notices import notify
from qiskit_qnn.planning.keywords import Keywords, Seed, as_rate
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.run import Run, open_parent_run, runs_root


def crossval(
    estimator: BaseQNN | Pipeline,
    X: Any,
    y: Any,
    grid: GridLike = None,
    *,
    folds: FoldsLike = 5,
    groups: Any = None,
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
    estimator : QNNClassifier, QNNRegressor or Pipeline
        The model, or a pipeline that ends in it. Earlier steps are fitted on each fold's
        training rows.
    X : array-like or DataFrame of shape (rows, features)
        The features.
    y : array-like
        The labels, plain or one-hot, or a regressor's targets.
    grid : dict, list of dict or "textbook", optional
        Lists of values by the estimator's own keywords, as for ``ParameterGrid``. "textbook" is
        the textbook model's 36 settings. By default, only the estimator as it is.
    folds : int, splitter or iterable, default=5
        How many parts the rows are split into. A classifier's are stratified. Or anything that
        ``cross_validate`` takes as ``cv``, such as ``TimeSeriesSplit()``.
    groups : array-like of shape (rows,), optional
        Each row's group, for the splitter. With a number of folds, no group is split between them.
    repeats : int, default=1
        How often to do it all, each time with other folds and other seeds for the fits.
    scoring : str, callable, list or dict, optional
        One or more scorers, as for ``cross_validate``. The first ranks the settings, and all share
        one prediction of each fold. By default, the accuracy or R².
    random_state : int, optional
        Fixes the folds, and the fits that have no seed. By default, the estimator's.
    baselines : bool or dict, default=True
        True adds a linear model, a kernel machine, a constant guess, and a classical network with
        as many weights as the best setting. A dict of your own estimators by name replaces those.
        A pipeline's earlier steps serve the baselines too.
    n_jobs : int, default=-1
        The most processes to use, or -1 for all cores. Quick work starts none, and paid fits run
        one after another.
    scheduler : str, optional
        A Dask scheduler's address. The scores are the same there, and for any ``n_jobs``.
    checkpoint : str or path-like, optional
        A folder that keeps finished fits' scores, so that no later call repeats them. By default
        the estimator's. Paid backends always have one.
    verbose : bool, default=False
        Whether to show a progress bar.

    Returns
    -------
    DataFrame
        A row for each setting and baseline: ``model``, the grid's keys, the ``mean`` and ``std``
        of the first score, the ``seconds`` and ``shots`` of all folds, each fold's ``scores``,
        and the ``error`` if it failed. A grid's own ``shots`` is in ``param_shots``. With several
        scorers, each also has ``mean_NAME``, ``std_NAME`` and ``scores_NAME``.

    See Also
    --------
    qiskit_qnn.experiments.estimate_grid : Prices a grid before it runs.
    qiskit_qnn.experiments.format_table : Lays the result out for printing.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier, crossval
    >>> X, y = make_moons(40, random_state=0)
    >>> table = crossval(QNNClassifier(backend="exact"), X, y, {"n_layers": [1, 2]}, folds=2)
    >>> table["model"].tolist()
    ['QNN', 'QNN', 'LogisticRegression', 'SVC', 'Majority class', 'MLP']
    """
    before, qnn = split_pipeline(estimator)
    settings = expand(qnn, grid)
    rows = read_rows(X, y, folds, is_classifier(qnn), groups)
    metrics = read_scoring(scoring, rows.stratified)
    wants_usual, own = read_baselines(baselines)
    paid = [setting.backend.name for setting in paid_settings(settings).values()]
    _check_workers(n_jobs, scheduler, paid)
    checkpoint = qnn.checkpoint if checkpoint is None else checkpoint
    folder = None if checkpoint is None else Path(checkpoint)
    results = Results(runs_root(folder, bool(paid)))

    def describe() -> Description:
        # Under a checkpoint, grids on these rows share a seed, so one that grows keeps its fits.
        description = _describe(rows, [] if folder else settings)
        assert results.root is not None
        migrations.adopt_grid_seed(rows, settings, description, results.root, folder)
        return description

    seed = _given_seed(random_state, qnn)
    with open_parent_run(
        describe, seed=seed, checkpoint=folder, is_paid=bool(paid), is_shared=bool(folder)
    ) as run:
        split = rows.split(before, run.seed, repeats)
        plan = plan_settings(type(qnn), settings, split, run, metrics, repeats, folder, verbose)
        if scoring is None:
            migrations.adopt_scores(plan.fits.values(), results.root)
        plan.drop_what_devices_refuse(results)
        usual = usual_baselines(rows, metrics.need_probabilities) if wants_usual else {}
        for name, model in (usual | seeded_copies(own, run.seed)).items():
            fits = plan.add_baseline(name, [model] * len(split), split, metrics)
            if wants_usual and scoring is None:
                migrations.adopt_baseline_scores(name, fits, results.root)

        done = run_fits(*plan.paid_and_free(), results, n_jobs, scheduler, verbose)
        is_whole = not any(done[fit.key].error for fit in plan.distinct() if fit.backend)
        if wants_usual and (sizes := _weights_of_best(plan, done)):
            networks = [matching_network(rows, *pair, run.seed) for pair in sizes]
            fits = plan.add_baseline(NETWORK, networks, split, metrics)
            done |= run_fits([], fits, results, n_jobs, scheduler, announces_reuse=False)
        outcomes = plan.outcomes(done, len(split))
        table = make_table(plan.labels, outcomes, list(metrics.scorers), run.seed)
        if not is_whole:
            run.leave_unfinished()
    return table


def estimate_grid(
    estimator: BaseQNN | Pipeline,
    X: Any,
    y: Any,
    grid: GridLike = None,
    *,
    folds: FoldsLike = 5,
    groups: Any = None,
    repeats: int = 1,
    random_state: Seed = None,
) -> Usage:
    """Work out what ``crossval``'s fits and their scoring would spend, without submitting any.

    Parameters
    ----------
    estimator : QNNClassifier, QNNRegressor or Pipeline
        The model, or a pipeline that ends in it. Earlier steps are fitted on each fold's
        training rows.
    X : array-like or DataFrame of shape (rows, features)
        The features.
    y : array-like
        The labels, plain or one-hot, or a regressor's targets.
    grid : dict, list of dict or "textbook", optional
        Lists of values by the estimator's own keywords, as for ``ParameterGrid``. "textbook" is
        the textbook model's 36 settings. By default, only the estimator as it is.
    folds : int, splitter or iterable, default=5
        How many parts the rows are split into. A classifier's are stratified. Or anything that
        ``cross_validate`` takes as ``cv``, such as ``TimeSeriesSplit()``.
    groups : array-like of shape (rows,), optional
        Each row's group, for the splitter. With a number of folds, no group is split between them.
    repeats : int, default=1
        How often to do it all, each time with other folds and other seeds for the fits.
    random_state : int, optional
        Fixes the folds. By default, the estimator's.

    Returns
    -------
    Usage
        The ``jobs``, ``circuits``, ``shots`` and ``qpu_seconds`` of the whole grid. A setting
        that would fail is named in a notice, and isn't counted.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier
    >>> from qiskit_qnn.experiments import estimate_grid
    >>> X, y = make_moons(40, random_state=0)
    >>> model = QNNClassifier(backend="sampled", optimizer="adam", max_steps=4)
    >>> estimate_grid(model, X, y, {"n_layers": [1, 2]}, folds=2).jobs  # 4 fits of 4 steps, scored
    20
    """
    before, qnn = split_pipeline(estimator)
    settings, seed = expand(qnn, grid), _given_seed(random_state, qnn) or 0
    split = read_rows(X, y, folds, is_classifier(qnn), groups).split(before, seed, repeats)
    metrics = read_scoring(None, is_classifier(qnn))
    plan, usage = plan_settings(type(qnn), settings, split, Run(seed), metrics, repeats), Usage()
    distinct = set(plan.distinct())
    for row, fits in list(plan.fits.items()):
        with plan.checking(row):
            usage += sum((fit.price() for fit in fits if fit in distinct), Usage())
    plan.require_a_setting()
    for row, error in sorted(plan.failures.items()):
        notify(f"Setting {row + 1} would fail, and isn't counted: {error}")
    return usage


def _given_seed(random_state: Seed, qnn: BaseQNN) -> int | None:
    return seed_of(qnn.random_state if random_state is None else random_state)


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


def _weights_of_best(plan: GridPlan, done: Mapping[str, Outcome]) -> list[tuple[Fold, int]]:
    """Each fold, and how many weights the best setting has on it. Empty if all have failed."""

    def total(fits: Sequence[FoldFit]) -> float:
        return sum((*done[fit.key].scores, math.nan)[0] for fit in fits)

    scored = [
        fits for fits in plan.fits.values() if fits[0].backend and not math.isnan(total(fits))
    ]
    # Some stored outcomes have no count, so the fit is planned again to get it.
    return [
        (each.fold, done[each.key].n_weights or each.fit().begin(0)[1].weights.size)
        for each in max(scored, key=total, default=[])
    ]


def _describe(rows: GridData, settings: Sequence[Setting]) -> Description:
    """Describe a grid, to identify its run. A varied keyword counts by its list of values."""
    aside = dict.fromkeys(["verbose", "random_state"])
    given = [s.keywords | aside | {"backend": s.backend.identity()} for s in settings]
    given = [each | {"learning_rate": as_rate(each.get("learning_rate"))} for each in given]
    each = [settings_of(**without_later_defaults(Keywords, keywords)) for keywords in given]
    values = {name: [own.get(name) for own in each] for name in set[str]().union(*each)}
    merged = {name: v[0] if v.count(v[0]) == len(v) else v for name, v in values.items()}
    return Description("grid", rows.digest(), merged)
