"""Every feature's time and memory, beside a peer or the least work. features.md gives the method.

python -m benchmarks.features [SECTION]... [--only TEXT] [--cpu]
"""

import logging
import os
import platform
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock
from warnings import simplefilter

import click
import joblib
import numpy as np
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning

from benchmarks import synthetic
from benchmarks.feature_pairs import LARGE, SECTIONS, SMALL, Command, Work, command
from benchmarks.report import figure, heading, line, milliseconds
from qiskit_qnn import QNNClassifier, crossval

# Work is repeated until it has taken this long.
_TIMING_SECONDS = 0.15
# Work counts as linear if its time for each row grows by no more than this factor.
_LINEAR = 1.25
_GIVEN_SIZE = {"n_qubits": 4, "n_layers": 2, "alpha": 1.0, "initial_slopes": 0.3}


def cpu_seconds() -> float:
    """This process's CPU time, with that of its finished children."""
    return time.process_time() + os.times().children_user + os.times().children_system


@dataclass(frozen=True)
class Timer:
    clock: Callable[[], float]

    def once(self, work: Work) -> float:
        start = self.clock()
        work()
        return self.clock() - start

    def best(self, work: Work) -> float:
        times = [self.once(work)]
        while sum(times) < _TIMING_SECONDS:
            times.append(self.once(work))
        return min(times)

    def with_peak(self, work: Work, is_ours: bool, is_small: bool) -> tuple[float, float]:
        """The seconds, and our peak bytes. The small size loads modules and kernels for both."""
        if isinstance(work, Command):
            start, peak = self.clock(), work()
            return self.clock() - start, peak * (1 if sys.platform == "darwin" else 1024)
        if is_small:
            work()
        peak = traced_bytes(work) if is_ours else 0
        return self.best(work), peak


def traced_bytes(work: Work) -> int:
    """The most that the work had allocated at once, in Python's objects and NumPy's arrays."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_section(name: str, timer: Timer, only: str) -> None:
    columns = [f"{size}{unit}" for size in ("Small", "Large") for unit in (", ms", " ×", ", MB")]
    heading(name.capitalize(), "Feature", "Beside", *columns)
    measured: dict[Work, tuple[float, float]] = {}  # Some work stands beside several features.
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        by_size = SECTIONS[name](SMALL, Path(small)), SECTIONS[name](LARGE, Path(large))
        for pairs in zip(*by_size, strict=True):
            if only not in pairs[0].feature:
                continue
            cells = []
            for pair, is_small in zip(pairs, (True, False), strict=True):
                ours, peak = measured[pair.ours] = timer.with_peak(pair.ours, True, is_small)
                if pair.theirs not in measured:
                    measured[pair.theirs] = timer.with_peak(pair.theirs, False, is_small)
                ratio = ours / measured[pair.theirs][0]
                cells += [milliseconds(ours), figure(ratio), f"{peak / 1e6:,.1f}"]
            line(pairs[0].feature, pairs[0].beside, *cells)


def fit_seconds(timer: Timer, X: Any, y: Any, *callbacks: Any, **keywords: Any) -> float:
    """The time of a whole fit, after a short one has loaded the kernels and chosen the model."""
    model = QNNClassifier(**{"backend": "exact", "random_state": 0} | keywords)
    model.set_params(max_steps=2).fit(X, y)
    return timer.best(partial(model.set_params(max_steps=None).set_callbacks(*callbacks).fit, X, y))


def baseline_seconds(X: Any, y: Any) -> float:
    """The time of ``crossval``'s usual baselines, on one fold of five."""
    fold = np.split(np.arange(len(y)), [len(y) * 4 // 5])
    model = QNNClassifier(backend="exact", random_state=0, **_GIVEN_SIZE)
    return crossval(model, X, y, folds=[fold], n_jobs=1)["seconds"][1:].sum()


def first_train_seconds(timer: Timer) -> float:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        os.environ.pop("NUMBA_CACHE_LOCATOR_CLASSES", None)  # It could lead to a filled cache.
        return timer.once(command("train", "iris"))


def print_targets(timer: Timer, only: str) -> None:
    X, y = synthetic.hidden_manifold(np.random.default_rng(2027), 50_000, 10, 4)
    digits = partial(fit_seconds, timer, *load_digits(return_X_y=True))
    iris = partial(fit_seconds, timer, *load_iris(return_X_y=True))
    adam = cache(partial(digits, optimizer="adam"))

    def lbfgs(rows: int) -> float:
        return fit_seconds(timer, X[:rows], y[:rows], optimizer="lbfgs", **_GIVEN_SIZE)

    # What to time, what to set it against, and the most that their ratio may be.
    targets = {
        "Gauss-Newton on Digits, against Adam": (
            partial(digits, optimizer="gauss_newton"),
            adam,
            12,
        ),
        "The default fit of Digits on `sampled`, against Adam on `exact`": (
            partial(digits, backend="sampled"),
            adam,
            5,
        ),
        "SPSA on Digits, against Adam": (partial(digits, optimizer="spsa"), adam, 12),
        "An empty callback on Iris, against none": (partial(iris, lambda so_far: None), iris, 3),
        "`crossval`'s baselines on a fold of 50,000 rows, against 12,500": (
            partial(baseline_seconds, X, y),
            partial(baseline_seconds, X[:12_500], y[:12_500]),
            4 * _LINEAR,
        ),
        "`lbfgs` on 20,000 rows, against 2,000": (
            partial(lbfgs, 20_000),
            partial(lbfgs, 2000),
            10 * _LINEAR,
        ),
        "The first `train iris` on a machine, in seconds": (
            partial(first_train_seconds, timer),
            lambda: 1.0,
            8,
        ),
    }
    heading("Targets", "Work", "Seconds", "Against", "Ratio", "At most")
    for name, (ours, against, most) in targets.items():
        if only in name:
            seconds, others = ours(), against()
            ratio = seconds / others
            outcome = "met" if ratio <= most else f"OVER by {ratio / most - 1:.0%}"
            line(name, *map(figure, (seconds, others, ratio)), f"{figure(most)}: {outcome}")


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(["targets", *SECTIONS]))
@click.option("--only", default="", help="Time only the rows whose names hold this text.")
@click.option("--cpu", is_flag=True, help="Count CPU time, on a busy machine.")
def main(sections: tuple[str, ...], only: str, cpu: bool) -> None:
    """Run the SECTIONS, by default all."""
    logging.getLogger("qiskit_qnn").setLevel(logging.ERROR)
    simplefilter("ignore", ConvergenceWarning)
    names = "numba", "scikit-learn", "pandas", "matplotlib", "pennylane"
    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    print(f"{platform.system()} on {platform.machine()}, {joblib.cpu_count()} cores; {libraries}.")
    timer = Timer(cpu_seconds if cpu else time.perf_counter)
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, QISKIT_QNN_HOME=home):
        for name in sections or ["targets", *SECTIONS]:
            (print_targets if name == "targets" else partial(print_section, name))(timer, only)


if __name__ == "__main__":
    main()
