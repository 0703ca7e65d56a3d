"""The default model on the suite of tables, and the time and memory that a default fit takes.

python -m benchmarks.defaults scores held-out [--results FILE]
python -m benchmarks.defaults time RELEASED
python -m benchmarks.defaults wavy RELEASED
python -m benchmarks.defaults images FOLDER

RELEASED is a folder that holds a checkout of the last release.
"""

import gzip
import json
import os
import pickle
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import click
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold

from benchmarks import tuned
from benchmarks.accuracy import DATA
from benchmarks.report import heading, line
from benchmarks.suite import HALVES, WAVY
from qiskit_qnn import QNNClassifier, QNNRegressor

ROOT = Path(__file__).parents[1]
OURS, SVM = "QNN", "Tuned SVC or SVR"
MOST_TIME_RATIO = 1.5
MOST_SECONDS, MOST_MEMORY = 60, 2
FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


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
@click.argument("released", type=FOLDER)
def time_fits(released):
    """The processor time of a default fit on exact, with its trials, beside the release's."""
    names, folds = list(DATA)[:6], StratifiedKFold(5, shuffle=True, random_state=0)
    work = [
        [(X[rows], y[rows], X[rest], y[rest]) for rows, rest in folds.split(X, y)][:3]
        for X, y in (DATA[name]() for name in names)
    ]
    before, now = (_fitted(work, version)[:, 0] for version in (released, ROOT))
    heading("A default fit", "", "Released, s", "Now, s", f"Ratio, at most {MOST_TIME_RATIO}")
    for name, old, new in zip(
        [*names, "All"], [*before, sum(before)], [*now, sum(now)], strict=True
    ):
        line(name, f"{old:.2f}", f"{new:.2f}", _judged(new / old, MOST_TIME_RATIO))


@main.command()
@click.argument("released", type=FOLDER)
def wavy(released):
    """Accuracy on clean, wavy problems, beside the release's and a tuned SVC's."""
    before, now = (
        _fitted([table.splits() for table in WAVY], version)[:, 1] for version in (released, ROOT)
    )
    scores = np.column_stack([before, now, [mean_score(MODELS[SVM], table) for table in WAVY]])
    heading("Clean, wavy problems", "", "Released", "Now", "Tuned SVC")
    names = [*(table.name for table in WAVY), "**Mean**"]
    for name, row in zip(names, [*scores, scores.mean(axis=0)], strict=True):
        line(name, *(f"{score:.3f}" for score in row))


@main.command()
@click.argument("folder", type=FOLDER)
def images(folder):
    """A default fit on the images in a folder of MNIST's four IDX files, or of Fashion-MNIST's."""
    pixels, test_pixels = (_idx(folder, f"{part}-images", 16) for part in ("train", "t10k"))
    y, y_test = (_idx(folder, f"{part}-labels", 8) for part in ("train", "t10k"))
    X = pixels.reshape(len(y), -1) / 255
    _default_model(False, 0).fit(X[:50, 400:410], y[:50] % 2)  # Compiling is not timed.
    resident, start, clock = _peak_bytes(), time.process_time(), time.perf_counter()
    model = _default_model(False, 0).fit(X, y)
    seconds, elapsed = time.process_time() - start, time.perf_counter() - clock
    memory = 1 + (_peak_bytes() - resident) / X.nbytes
    accuracy = model.score(test_pixels.reshape(len(y_test), -1) / 255, y_test)
    limits = (
        f"CPU seconds, at most {MOST_SECONDS}",
        f"Memory over the data's, at most {MOST_MEMORY}",
    )
    heading(f"{len(X):,} images", "Qubits × layers", "Accuracy", "Seconds", *limits)
    costs = f"{elapsed:.0f}", _judged(seconds, MOST_SECONDS), _judged(memory, MOST_MEMORY)
    line(f"{model.n_qubits_} × {model.n_layers_}", f"{accuracy:.3f}", *costs)


def _judged(value, most):
    return f"{value:.2f}: {'met' if value <= most else f'OVER by {value / most - 1:.0%}'}"


def _idx(folder, name, header_bytes):
    path = next(folder.glob(f"{name}*"))
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.frombuffer(content, np.uint8, offset=header_bytes)


def _peak_bytes():
    """The most memory that this process has held so far, on Linux."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _fitted(work, version):
    """Each table's mean time and score, from the package in the folder ``version``."""
    command = [sys.executable, "-P", ROOT / "benchmarks" / "fit_timer.py"]
    paths = os.pathsep.join(filter(None, [str(version), os.environ.get("PYTHONPATH")]))
    # In its own folder, so that it reads its own backends.toml.
    printed = subprocess.check_output(
        command, input=pickle.dumps(work), env=os.environ | {"PYTHONPATH": paths}, cwd=version
    )
    return np.array(json.loads(printed))


if __name__ == "__main__":
    main()
