"""What training and prediction cost on a rehearsed device, and how accurate they are.

    python -m benchmarks.hardware [train] [predict] [ablate] [--folds N] [--device NAME]

Everything runs on Aer with a snapshot's noise. QPU seconds are estimates, not bills.
"""

from dataclasses import dataclass
from functools import cache
from itertools import islice, product

import click
import numpy as np
from sklearn.datasets import load_iris, load_wine
from sklearn.model_selection import StratifiedKFold

from benchmarks.report import heading, line
from qiskit_qnn import QNNClassifier

DATA = {"Iris": load_iris, "Wine": load_wine}


@dataclass(frozen=True)
class Study:
    device: str
    folds: int
    seed: int

    def backend(self, packs=True, corrects=True):
        entry = {"kind": "aer", "device": self.device, "readout_correction": corrects}
        return entry if packs else {**entry, "max_copies": 1}

    def splits(self, data):
        X, y = DATA[data](return_X_y=True)
        folds = StratifiedKFold(5, shuffle=True, random_state=self.seed).split(X, y)
        for train, test in islice(folds, self.folds):
            yield (X[train], y[train]), (X[test], y[test])


def mean(values, digits):
    return f"{np.mean(values):.{digits}f}"


@cache
def from_scratch(study, packs, corrects):
    """Iris trained and scored on the device. Costs are those of the dearest fold."""
    scores, fits, predictions = [], [], []
    for train, (X, y) in study.splits("Iris"):
        model = QNNClassifier(backend=study.backend(packs, corrects), random_state=study.seed)
        fits.append(model.fit(*train).usage_)
        predictions.append(model.estimate(X))
        scores.append(model.score(X, y))
    fit = max(fits, key=lambda usage: usage.qpu_seconds)
    return {
        "Accuracy": mean(scores, 3),
        "Worst fold": f"{min(scores):.3f}",
        "Jobs a fit": fit.jobs,
        "Circuits": f"{fit.circuits:,}",
        "Executions": f"{fit.shots:,}",
        "QPU s a fit": f"{fit.qpu_seconds:.1f}",
        "QPU s to predict": f"{max(usage.qpu_seconds for usage in predictions):.1f}",
    }


@cache
def trained_exactly(study, data):
    return [
        (QNNClassifier(backend="exact", random_state=study.seed).fit(*train), test)
        for train, test in study.splits(data)
    ]


@cache
def transferred(study, data, packs, corrects):
    """Models trained on ``exact``, and scored both there and on the device."""
    exact, noisy, gaps, usages = [], [], [], []
    for model, (X, y) in trained_exactly(study, data):
        ideal = model.set_params(backend="exact").predict_proba(X)
        model.set_params(backend=study.backend(packs, corrects))
        usages.append(model.estimate(X))
        actual = model.predict_proba(X)
        exact.append(np.mean(model.classes_[ideal.argmax(axis=1)] == y))
        noisy.append(np.mean(model.classes_[actual.argmax(axis=1)] == y))
        gaps.append(np.abs(actual - ideal).mean())
    return {
        "On `exact`": mean(exact, 3),
        "On the device": mean(noisy, 3),
        "Points lost": f"{100 * (np.mean(exact) - np.mean(noisy)):z.1f}",
        "Mean probability error": mean(gaps, 4),
        "Jobs": max(usage.jobs for usage in usages),
        "QPU s": f"{max(usage.qpu_seconds for usage in usages):.1f}",
    }


def train(study):
    yield "Iris, trained from scratch on the device", [from_scratch(study, True, True)]


def predict(study):
    rows = [{"Data": data, **transferred(study, data, True, True)} for data in DATA]
    yield "Trained on `exact`, predicted on the device", rows


def ablate(study):
    settings = list(product((True, False), repeat=2))

    def labels(packs, corrects):
        return {"Packing": "on" if packs else "off", "Correction": "on" if corrects else "off"}

    rows = [{**labels(*setting), **from_scratch(study, *setting)} for setting in settings]
    yield "Iris from scratch, with and without packing and readout correction", rows
    rows = [
        {"Data": data, **labels(*setting), **transferred(study, data, *setting)}
        for data, setting in product(DATA, settings)
    ]
    yield "Prediction, with and without packing and readout correction", rows


PARTS = {"train": train, "predict": predict, "ablate": ablate}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--device", default="fake_fez", show_default=True, help="The snapshot's name.")
@click.option("--folds", type=click.IntRange(1, 5), default=5, help="Run only the first N folds.")
@click.option("--seed", default=0, show_default=True, help="For the folds and the models.")
def main(parts, device, folds, seed):
    study = Study(device, folds, seed)
    for part in parts or PARTS:
        for title, rows in PARTS[part](study):
            heading(f"{title} (`{device}`, {folds} of 5 folds, seed {seed})", *rows[0])
            for row in rows:
                line(*row.values())


if __name__ == "__main__":
    main()
