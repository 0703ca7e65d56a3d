"""Finishing a grid that release 0.1 began: with its seed, its scores and its default settings."""

from collections.abc import Sequence
from pathlib import Path

from qiskit_qnn.experiments.fold_fits import FoldFit, Results
from qiskit_qnn.experiments.folds import GridData
from qiskit_qnn.experiments.grid import GridPlan, Setting
from qiskit_qnn.migrations import names as run_ids
from qiskit_qnn.migrations.fits import adopt_released_seed, released_identity
from qiskit_qnn.runs.identity import Description


def adopt_seed(
    rows: GridData,
    settings: Sequence[Setting],
    description: Description,
    root: Path,
    checkpoint: Path | None,
) -> None:
    """Give an unseeded grid the seed that release 0.1 drew for it, if it did."""
    parts = [] if checkpoint else [(setting.keywords, setting.backend) for setting in settings]
    identity = run_ids.grid_identity(rows.X, rows.y, rows.n_folds, rows.stratified, parts)
    adopt_released_seed(identity, description, root, checkpoint)


def adopt_baselines(name: str, trials: Sequence[FoldFit], results: Results) -> None:
    """Move a built-in baseline's scores from their released names to today's."""
    for trial in trials if results.root else ():
        _move(results, run_ids.baseline_key(name, _fold(trial)), trial.key)


def adopt_fits(plan: GridPlan, results: Results) -> None:
    """Move the scores of release 0.1 to today's names."""
    for trials in plan.fits.values() if results.root else ():
        for key, trial in zip(_released_keys(trials), trials, strict=False):
            _move(results, key, trial.key)


def _released_keys(trials: Sequence[FoldFit]) -> list[str]:
    """The released names of one setting's scores, or none if it couldn't have had that setting."""
    model, first = trials[0].model, released_identity(trials[0].fit())
    if first is None:
        return []
    setting = first, model.predict_shots, type(model).__name__
    return [run_ids.trial_key(*setting, t.model.random_state, _fold(t)) for t in trials]


def _fold(trial: FoldFit) -> str:
    fold = trial.fold
    return run_ids.fold_digest(fold.X_train, fold.y_train, fold.X_test, fold.y_test)


def _move(results: Results, old_key: str, key: str) -> None:
    if results.path(old_key).exists():
        results.path(old_key).replace(results.path(key))
