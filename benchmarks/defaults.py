"""The default model on the suite of tables, and the time and memory that a default fit takes.

python -m benchmarks.defaults scores held-out [--results FILE]
python -m benchmarks.defaults time
python -m benchmarks.defaults images
"""

import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import click
import numpy as np
from scipy.ndimage import affine_transform
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold

from benchmarks import tuned
from benchmarks.accuracy import DATA
from benchmarks.report import heading, line
from benchmarks.suite import HALVES
from qiskit_qnn import QNNClassifier, QNNRegressor

ROOT = Path(__file__).parents[1]
RELEASED = "6880986"
OURS, SVM = "QNN", "Tuned SVC or SVR"
MOST_TIME_RATIO = 1.5
IMAGES, MOST_SECONDS, MOST_MEMORY, LEAST_ACCURACY = 60_000, 60, 2, 0.965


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
    names, folds = list(DATA)[:6], StratifiedKFold(5, shuffle=True, random_state=0)
    tables = (DATA[name]() for name in names)
    work = [(False, [(X[rows], y[rows]) for rows, _ in folds.split(X, y)][:3]) for X, y in tables]
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        released, ours = (_seconds(work, version) for version in (folder, ROOT))
    heading("A default fit", "", "Released, s", "Now, s", f"Ratio, at most {MOST_TIME_RATIO}")
    rows = zip([*names, "All"], [*released, sum(released)], [*ours, sum(ours)], strict=True)
    for name, before, now in rows:
        line(name, f"{before:.2f}", f"{now:.2f}", _judged(now / before, MOST_TIME_RATIO))


def _judged(value, most):
    return f"{value:.2f}: {'met' if value <= most else f'OVER by {value / most - 1:.0%}'}"


@main.command()
def images():
    """A default fit on 60,000 images of 784 pixels: digits that are enlarged and distorted."""
    rng, (digits, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    order = rng.permutation(len(digits))
    # The test images come from other digits than the training images do.
    rows, fresh = rng.choice(order[:1400], IMAGES), rng.choice(order[1400:], 5000)
    X, X_fresh = (_distorted(rng, digits[each]) for each in (rows, fresh))
    _default_model(False, 0).fit(digits[:50], labels[:50] % 2)  # Compiling is not timed.
    start = time.perf_counter()
    model = _default_model(False, 0).fit(X, labels[rows])
    seconds, accuracy = time.perf_counter() - start, model.score(X_fresh, labels[fresh])

    # Tracing slows a fit, so memory has one of its own. One pixel differs, to plan it anew.
    X[0, 0] += 1
    tracemalloc.start()
    size = {"n_qubits": model.n_qubits_, "n_layers": model.n_layers_, "max_steps": 10}
    QNNClassifier(backend="exact", **size).fit(X, labels[rows])
    memory = 1 + tracemalloc.get_traced_memory()[1] / X.nbytes
    limits = f"Seconds, at most {MOST_SECONDS}", f"Memory with the data, at most {MOST_MEMORY} ×"
    heading("60,000 images", "Qubits × layers", f"Accuracy, at least {LEAST_ACCURACY}", *limits)
    verdict = "met" if accuracy >= LEAST_ACCURACY else f"SHORT by {LEAST_ACCURACY - accuracy:.3f}"
    costs = _judged(seconds, MOST_SECONDS), _judged(memory, MOST_MEMORY)
    line(f"{model.n_qubits_} × {model.n_layers_}", f"{accuracy:.3f}: {verdict}", *costs)


def _distorted(rng, digits):
    """Enlarge 8 × 8 images to 28 × 28, each with a random slant, size and shift."""
    enlarged = np.empty((len(digits), 28, 28))
    for image, digit in zip(enlarged, digits, strict=True):
        matrix = 0.35 * (np.eye(2) + rng.normal(0, 0.07, (2, 2)))
        offset = 3.5 - matrix @ [13.5, 13.5] + rng.normal(0, 0.2, 2)
        affine_transform(16 * digit.reshape(8, 8), matrix, offset, output=image, order=1)
    return enlarged.round(out=enlarged).reshape(len(digits), -1)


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
