"""The default model on the suite of tables, and the time that a default fit takes.

python -m benchmarks.defaults scores held-out [--results FILE]
python -m benchmarks.defaults time
"""

import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from benchmarks import tuned
from benchmarks.report import heading, line
from benchmarks.suite import HALVES
from qiskit_qnn import QNNClassifier, QNNRegressor

ROOT = Path(__file__).parents[1]
RELEASED = "fdfc6eb"
OURS, SVM = "QNN", "Tuned SVC or SVR"
MOST_TIME_RATIO = 3
_TIMED = (
    "glass",
    "pima",
    "diabetes",
    "vowel",
    "splice",
    "separable(16)",
    "checkerboard(4, 2)",
    "wide(500)",
)


def _default_model(is_regression, n_features):
    return (QNNRegressor if is_regression else QNNClassifier)(backend="exact", random_state=0)


MODELS = {
    OURS: _default_model,
    SVM: tuned.support_vectors,
    "MLP": tuned.perceptron,
    "Gradient boosting": tuned.boosting,
}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("half", type=click.Choice(list(HALVES)))
@click.option("--results", type=click.Path(path_type=Path), help="Resume from, and write to, it.")
def scores(half, results):
    """Accuracy or R² on each table of one half, beside classical models."""
    known = json.loads(results.read_text()) if results and results.exists() else {}
    heading(f"The {half} half", "", *MODELS, "Points above the SVC or SVR")
    for table in HALVES[half]:
        row = known.setdefault(table.name, {})
        for name in MODELS.keys() - row.keys():
            row[name] = mean_score(MODELS[name], table)
            if results:
                results.write_text(json.dumps(known, indent=1))
        _show(table.name + " (R²)" * table.is_regression, [row])
    for title, kinds in (
        ("classification", [False]),
        ("regression", [True]),
        ("all", [False, True]),
    ):
        _show(
            f"**Mean, {title}**", [known[t.name] for t in HALVES[half] if t.is_regression in kinds]
        )


def mean_score(make, table):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return np.mean(
            [
                make(table.is_regression, X.shape[1]).fit(X, y).score(*test)
                for X, y, *test in table.splits()
            ]
        )


def _show(title, rows):
    means = {name: np.mean([row[name] for row in rows]) for name in MODELS}
    gap = 100 * (means[OURS] - means[SVM])
    line(title, *(f"{mean:.3f}" for mean in means.values()), f"{gap:+z.1f}")


@main.command("time")
def time_fits():
    """A default fit on exact, with its trials, beside the released version's."""
    tables = [table for table in HALVES["development"] if table.name in _TIMED]
    work = [(table.is_regression, [split[:2] for split in table.splits()[:3]]) for table in tables]
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        released, ours = (_seconds(work, version) for version in (folder, ROOT))
    heading("A default fit", "", "Released, s", "Now, s", f"Ratio, at most {MOST_TIME_RATIO}")
    for table, before, now in zip(tables, released, ours, strict=True):
        line(table.name, f"{before:.2f}", f"{now:.2f}", f"{now / before:.1f}")
    line("All", f"{sum(released):.2f}", f"{sum(ours):.2f}", f"{sum(ours) / sum(released):.1f}")


def _seconds(work, version):
    """Each table's mean time, from a process that imports the package in the folder ``version``."""
    command = [sys.executable, "-P", ROOT / "benchmarks" / "fit_timer.py"]
    environment = os.environ | {"PYTHONPATH": str(version)}
    # In its own folder, so that it reads its own backends.toml.
    work_bytes = pickle.dumps(work)
    printed = subprocess.check_output(command, input=work_bytes, env=environment, cwd=version)
    return json.loads(printed)


if __name__ == "__main__":
    main()
