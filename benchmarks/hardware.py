"""What training and prediction cost on a rehearsed device, and how accurate they are.

    python -m benchmarks.hardware [PART]... [--folds N] [--seeds N] [--data NAME]...

Everything is simulated, with the noise of IBM's FakeFez snapshot. QPU seconds are estimates, not
bills. The part `curve` writes docs/accuracy-by-cost.png.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.report import heading, line
from qiskit_qnn import QNN, QNNClassifier
from qiskit_qnn.circuits.outputs import z_on
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import train

#: Each table, with its targets: accuracy, jobs and QPU seconds a fit.
DATA = {
    "Iris": (datasets.load_iris, 0.95, 8, 20),
    "Wine": (datasets.load_wine, 0.97, 8, 25),
    "Breast cancer": (datasets.load_breast_cancer, 0.96, 8, 25),
    "Digits": (datasets.load_digits, 0.95, 12, 60),
}
DEVICE = {"kind": "native", "sampling": True, "device": "fake_fez"}
OPTIMIZERS = {"gauss_newton": "Gauss-Newton", "adam": "Adam", "spsa": "SPSA"}
CURVE_BUDGETS = (7.5, 15, 30, 60)
PICTURE = Path(__file__).parents[1] / "docs" / "accuracy-by-cost.png"


@dataclass(frozen=True)
class Study:
    tables: tuple[str, ...]
    folds: int
    seeds: int

    def splits(self, data, seeds=None):
        """Each seed's folds, as (seed, training rows, test rows)."""
        X, y = DATA[data][0](return_X_y=True)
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


@cache
def by_default(study, data):
    return scored(study.splits(data))


def head_only(seed, fit, test):
    """The accuracy of a head fitted to the untrained circuit: a Gauss-Newton fit's last job."""
    model = QNNClassifier(backend="fake_fez", random_state=seed)
    problem, state = model._plan_fit(*fit).begin(seed)
    last = state._replace(remaining=np.ones_like(state.remaining))
    states = train(problem, last, problem.compile(Run()))
    model._adopt(problem.fitted(deque(states, maxlen=1)[0]))
    return model.score(*test)


def defaults(study):
    yield "Trained from scratch and predicted on the device, with no other setting"
    for data in study.tables:
        results, (_, accuracy, jobs, seconds) = by_default(study, data), DATA[data]
        sizes = sorted({f"{m.n_qubits_} × {m.n_layers_}" for m, _ in results})
        target = f"{accuracy} in {jobs} jobs and {seconds} s"
        yield {
            "Data": data,
            "Qubits × layers": ", ".join(sizes),
            **summary(results),
            "Target": target,
        }


def rivals(study):
    yield "Accuracy of other methods, each within the QPU seconds of the default fit"
    for data in study.tables:
        budget = max(model.usage_.qpu_seconds for model, _ in by_default(study, data))
        row = {"Data": data, "Gauss-Newton": summary(by_default(study, data))["Accuracy"]}
        for name in ("adam", "spsa"):
            results = scored(study.splits(data), optimizer=name, budget_seconds=budget)
            row[OPTIMIZERS[name]] = summary(results)["Accuracy"]
        control = np.mean([head_only(*split) for split in study.splits(data)])
        yield {**row, "Head on the untrained circuit": f"{control:.3f}"}


def curve(study):
    yield "Accuracy by `budget_seconds`, with seed 0"
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    tables = [data for data in ("Wine", "Digits") if data in study.tables]
    for ax, data in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables, strict=True):
        for name, label in OPTIMIZERS.items():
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
    """The root mean squared error of ⟨Z⟩ on every qubit. At 2²¹ shots, under 0.001 is chance."""
    circuit, n = model.circuit_, model.n_qubits_
    x, w = ([p for p in circuit.parameters if p.vector.name == name] for name in "xw")
    parts = {"circuit": circuit, "input_params": x, "weight_params": w}
    arguments = model._to_saved().fitted.setup.scaler(rows), model.weights_[0, : len(w)]
    noisy, ideal = (
        QNN(**parts, observables=[z_on(q, n) for q in range(n)], backend=b, shots=2**17, seed=0)
        for b in (backend, "exact")
    )
    measured = np.mean([noisy.forward(*arguments) for _ in range(16)], axis=0)
    return np.sqrt(np.mean((measured - ideal.forward(*arguments)) ** 2))


def entries(study):
    yield "Wine with other settings of the entry"
    changes = {
        "The defaults": {},
        "`max_copies = 1`": {"max_copies": 1},
        '`noise = "calibration"`': {"noise": "calibration"},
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
        results = scored(study.splits("Wine"), backend=DEVICE | change)
        errors = {
            column: f"{value_error(model, rows[::3], DEVICE | change):.4f}"
            for column, model in models.items()
        }
        yield {"Entry": label, **summary(results), **errors}


def large(study):
    yield "6,000 rows of 300 features and 4 classes, at `budget_seconds=300`"
    X, y = datasets.make_classification(
        7000, 300, n_informative=20, n_redundant=100, n_classes=4, class_sep=2, random_state=0
    )
    X, X_test, y, y_test = train_test_split(X, y, test_size=1000, random_state=0)
    results = scored([(0, (X, y), (X_test, y_test))], budget_seconds=300)
    exact = QNNClassifier(backend="exact", random_state=0).fit(X, y).score(X_test, y_test)
    svc = make_pipeline(StandardScaler(), SVC()).fit(X, y).score(X_test, y_test)
    yield {**summary(results), "On `exact`": f"{exact:.3f}", "SVC": f"{svc:.3f}"}


def wide(study):
    yield "Two steps of a 2-layer model on 12 rows of Wine"
    _, (X, y), _ = next(study.splits("Wine"))
    for n_qubits in (8, 50):
        keywords = {"n_qubits": n_qubits, "n_layers": 2, "max_steps": 2, "shots": 4, "alpha": 1}
        model = QNNClassifier(backend="fake_fez", **keywords).fit(X[::12], y[::12])
        one_row = {"backend": "sampled", "optimizer": "adam", "max_steps": 1, "batch_size": 1}
        per_row = QNNClassifier(**keywords | one_row).estimate(X, y).circuits
        yield {"Qubits": n_qubits, "Steps taken": model.n_iter_, "Circuits a row": per_row}


PARTS = {part.__name__: part for part in (defaults, rivals, curve, predict, entries, large, wide)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--data", multiple=True, type=click.Choice(list(DATA)), help="Only these tables.")
@click.option("--folds", type=click.IntRange(1, 5), default=5, help="Run only the first N folds.")
@click.option("--seeds", type=click.IntRange(1), default=3, help="For the folds and the models.")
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
