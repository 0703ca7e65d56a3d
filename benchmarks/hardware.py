"""What training and prediction cost on a rehearsed device, and how accurate they are.

    python -m benchmarks.hardware [PART]... [--folds N] [--seeds N] [--data NAME]...

Everything is simulated, with the noise of IBM's FakeFez snapshot. QPU seconds are estimates, not
bills. The part `curve` writes docs/accuracy-by-cost.png.
"""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold

from benchmarks.report import heading, line
from benchmarks.surrogate import gates_of
from qiskit_qnn import QNN, QNNClassifier
from qiskit_qnn.circuits.outputs import z_on

DATA = {
    "Iris": datasets.load_iris,
    "Wine": datasets.load_wine,
    "Breast cancer": datasets.load_breast_cancer,
    "Digits": datasets.load_digits,
}
DEVICE = {"kind": "native", "sampling": True, "device": "fake_fez"}
OPTIMIZERS = {"The default": None, "Adam": "adam", "SPSA": "spsa"}
CURVE_BUDGETS = (7.5, 15, 30, 60)
PICTURE = Path(__file__).parents[1] / "docs" / "accuracy-by-cost.png"


@dataclass(frozen=True)
class Study:
    tables: tuple[str, ...]
    folds: int
    seeds: int

    def splits(self, data, seeds=None):
        """Each seed's folds, as (seed, training rows, test rows)."""
        X, y = DATA[data](return_X_y=True)
        for seed in range(seeds or self.seeds):
            folds = StratifiedKFold(5, shuffle=True, random_state=seed).split(X, y)
            for fit, test in islice(folds, self.folds):
                yield seed, (X[fit], y[fit]), (X[test], y[test])


def harsh_bill(usage):
    """QPU seconds at 3 s a job and 3 ms a parameter set, on top of the executions."""
    return 3 * usage.jobs + 0.003 * usage.circuits + usage.execution_seconds


def scored(splits, **keywords):
    """Models trained from scratch on the device, each with its accuracy there."""
    keywords = {"backend": "fake_fez", **keywords}
    models = [
        (QNNClassifier(random_state=s, **keywords).fit(*fit), test) for s, fit, test in splits
    ]
    return [(model, model.score(*test)) for model, test in models]


def summary(results):
    """The mean accuracy, and the costs of the dearest fit."""
    usages = [model.usage_ for model, _ in results]
    return {
        "Accuracy": f"{np.mean([score for _, score in results]):.3f}",
        "Jobs": max(usage.jobs for usage in usages),
        "QPU s": f"{max(usage.qpu_seconds for usage in usages):.1f}",
        "QPU s, harsh bill": f"{max(map(harsh_bill, usages)):.0f}",
    }


def defaults(study):
    yield "Trained from scratch and predicted on the device, beside other methods at the same cost"
    for data in study.tables:
        if data == "Digits":  # benchmarks/surrogate.py has it.
            continue
        splits = list(study.splits(data))
        results = scored(splits)
        models = [model for model, _ in results]
        row = {"Data": data, **summary(results)}
        budget = max(model.usage_.qpu_seconds for model in models)
        for label in ("Adam", "SPSA"):
            rival = scored(splits, optimizer=OPTIMIZERS[label], budget_seconds=budget)
            row[label] = summary(rival)["Accuracy"]
        frozen = [scored([s], frozen=gates_of(m))[0] for s, m in zip(splits, models, strict=True)]
        quantum, classical = np.sum([model.n_weights_ for model in models], axis=0)
        yield row | {
            "Gates frozen": summary(frozen)["Accuracy"],
            "Classical weights": f"{classical / (quantum + classical):.0%}",
        }


def curve(study):
    yield "Accuracy by `budget_seconds`, with seed 0"
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    tables = [data for data in ("Wine", "Digits") if data in study.tables]
    for ax, data in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables, strict=True):
        for label, name in OPTIMIZERS.items():
            points = [
                summary(scored(study.splits(data, 1), optimizer=name, budget_seconds=budget))
                for budget in CURVE_BUDGETS
            ]
            seconds, scores = ([float(p[key]) for p in points] for key in ("QPU s", "Accuracy"))
            ax.plot(seconds, scores, marker="o", label=label)
            by_budget = {
                f"{b:g} s": p["Accuracy"] for b, p in zip(CURVE_BUDGETS, points, strict=True)
            }
            yield {"Data": data, "Optimizer": label, **by_budget}
        ax.set(title=f"{data}, on a simulated IBM device", xlabel="Estimated QPU seconds a fit")
        ax.set(xlim=(0, None), ylim=(0, 1.02), ylabel="Accuracy")
        ax.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right")
    figure.savefig(PICTURE, dpi=110)


def predict(study):
    yield "Trained on `exact` and only predicted on the device, with seed 0"
    for data in study.tables:
        results = []
        for seed, fit, test in study.splits(data, 1):
            model = QNNClassifier(backend="exact", random_state=seed).fit(*fit)
            exact, usage = (
                model.score(*test),
                model.set_params(backend="fake_fez").estimate(test[0]),
            )
            results.append((exact, model.score(*test), usage.qpu_seconds))
        exact, noisy, seconds = np.mean(results, axis=0)
        scores = {"On `exact`": f"{exact:.3f}", "On the device": f"{noisy:.3f}"}
        yield {"Data": data, **scores, "QPU s to predict": f"{seconds:.1f}"}


def value_error(model, rows, backend):
    """The root mean squared error of ⟨Z⟩ on every qubit. At 2¹⁷ shots, under 0.003 is chance."""
    circuit, n = model.circuit_, model.n_qubits_
    x, w = ([p for p in circuit.parameters if p.vector.name == name] for name in "xw")
    parts = {"circuit": circuit, "input_params": x, "weight_params": w}
    arguments = model._to_saved().fitted.setup.scaler(rows), model.weights_[0, : len(w)]
    noisy, ideal = (
        QNN(**parts, observables=[z_on(q, n) for q in range(n)], backend=b, shots=2**17, seed=0)
        for b in (backend, "exact")
    )
    return np.sqrt(np.mean((noisy.forward(*arguments) - ideal.forward(*arguments)) ** 2))


def entries(study):
    yield "Wine with other settings of the entry, with seed 0"
    changes = {
        "The defaults": {},
        "`max_copies = 1`": {"max_copies": 1},
        "`gate_correction = false`": {"gate_correction": False},
        "`readout_correction = false`": {"readout_correction": False},
        "`zne = [1, 3, 5]`": {"zne": [1, 3, 5]},
        "`dynamical_decoupling = true`": {"dynamical_decoupling": True},
        "`twirling = true`": {"twirling": True},
        "`twirling` and `zne`": {"twirling": True, "zne": [1, 3, 5]},
    }
    _, fit, (rows, _) = next(study.splits("Wine"))
    models = {
        f"Error of ⟨Z⟩, {n_layers} layers": QNNClassifier(
            backend="exact", n_qubits=4, n_layers=n_layers, random_state=0
        ).fit(*fit)
        for n_layers in (2, 8)
    }
    for label, change in changes.items():
        results = scored(study.splits("Wine", 1), backend=DEVICE | change)
        errors = {
            column: f"{value_error(model, rows[::3], DEVICE | change):.4f}"
            for column, model in models.items()
        }
        yield {"Entry": label, **summary(results), **errors}


PARTS = {part.__name__: part for part in (defaults, curve, predict, entries)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--data", multiple=True, type=click.Choice(list(DATA)), help="Only these tables.")
@click.option("--folds", type=click.IntRange(1, 5), default=5, help="Run only the first N folds.")
@click.option("--seeds", type=click.IntRange(1), default=2, help="For the folds and the models.")
def main(parts, data, folds, seeds):
    study = Study(data or tuple(DATA), folds, seeds)
    print(f"{folds} of 5 folds, and {seeds} seeds.")
    for part in parts or PARTS:
        rows = PARTS[part](study)
        title = next(rows)
        for number, row in enumerate(rows):
            if not number:
                heading(title, *row)
            line(*row.values())


if __name__ == "__main__":
    main()
