"""``crossval``, and what it would spend."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from tqdm import tqdm

from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import ConfigError, JobError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.experiments import migrations
from qiskit_qnn.experiments.baselines import make_baselines
from qiskit_qnn.experiments.folds import Rows, read_rows
from qiskit_qnn.experiments.pipelines import split_pipeline
from qiskit_qnn.experiments.planning import Plan, admit, plan_settings, price, seed_of
from qiskit_qnn.experiments.running import run_locally, run_on_cluster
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
    random_state: Seed = None,
    baselines: bool = True,
    n_jobs: int | None = -1,
    scheduler: str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    verbose: bool = False,
) -> pd.DataFrame:
    """Score every setting of a grid on the same shuffled folds, beside two classical models.

    Parameters
    ----------
    estimator : QNNClassifier, QNNRegressor or a Pipeline that ends in one
        Earlier steps are fitted on each fold's training rows, and serve the baselines too.
    grid : None, "textbook", dict or list of dict
        Lists of values by the estimator's own keywords, as for ``ParameterGrid``.
    folds : int
        They are stratified for a classifier.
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
        of the accuracy or R², the ``seconds`` and ``shots`` of all folds, each fold's ``scores``,
        and the ``error`` if it failed. A grid's own ``shots`` is in ``param_shots``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from qiskit_qnn import QNNClassifier
    >>> model = QNNClassifier(backend="exact", max_steps=20)
    >>> crossval(model, *load_iris(return_X_y=True), {"n_layers": [1, 2]})["model"].tolist()
    ['QNN', 'QNN', 'LogisticRegression', 'SVC']
    """
    before, qnn = split_pipeline(estimator)
    settings = expand(qnn, grid)
    rows = read_rows(X, y, folds, stratified=is_classifier(qnn))
    paid = [setting.backend.name for setting in settings if setting.backend.is_paid]
    _check_workers(n_jobs, scheduler, paid)
    checkpoint = qnn.checkpoint if checkpoint is None else checkpoint
    folder = None if checkpoint is None else Path(checkpoint)
    results = Results(runs_root(folder, bool(paid)))
    given_seed = _given_seed(random_state, qnn)

    with _open_run(rows, settings, given_seed, folder, bool(paid)) as run:
        split = rows.split(before, run.seed)
        plan = plan_settings(type(qnn), settings, split, run.seed, folder, verbose)
        migrations.adopt_fits(plan, results)
        _drop_unfit_paid_settings(plan, results)
        labels = [(QUANTUM, setting.values) for setting in settings]
        for name, model in make_baselines(rows).items() if baselines else ():
            row, described = len(labels), settings_of(estimator=model)
            plan.trials[row] = [Trial(described, row, model, fold) for fold in split]
            migrations.adopt_baselines(name, plan.trials[row], results)
            labels.append((name, {}))

        done = _run(plan.distinct(), results, n_jobs, scheduler, verbose)
        outcomes = {row: [done[t.key] for t in trials] for row, trials in plan.trials.items()}
        outcomes |= {row: [failure(error)] * len(split) for row, error in plan.failures.items()}
        table = make_table(labels, outcomes, "accuracy" if rows.stratified else "R²", run.seed)
        if any(outcome.error for outcome in done.values()):
            run.leave_unfinished()
    return table


def estimate_grid(
    estimator: BaseQNN | Pipeline,
    X: Any,
    y: Any,
    grid: GridLike = None,
    *,
    folds: int = 5,
    random_state: Seed = None,
) -> Usage:
    """What all of ``crossval``'s fits and their scoring would spend. Nothing is submitted."""
    before, qnn = split_pipeline(estimator)
    settings, seed = expand(qnn, grid), _given_seed(random_state, qnn) or 0
    split = read_rows(X, y, folds, stratified=is_classifier(qnn)).split(before, seed)
    plan, usage = plan_settings(type(qnn), settings, split, seed), Usage()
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


def _run(
    trials: Sequence[Trial],
    results: Results,
    n_jobs: int | None,
    scheduler: str | None,
    verbose: bool,
) -> dict[str, Outcome]:
    done = {trial.key: kept for trial in trials if (kept := results.read(trial))}
    left = [trial for trial in trials if trial.key not in done]
    if done:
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
