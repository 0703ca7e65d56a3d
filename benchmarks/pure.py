"""How well models with no classical mixing of their features train with shots.

    python -m benchmarks.pure [PART]... [--folds N]

An accuracy is the mean over stratified folds, and each fold's number is its seed.
"""

from itertools import islice

import click
import numpy as np
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.report import heading, line
from qiskit_qnn import QNNClassifier, textbook_classifier
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer


def digits(*classes):
    X, y = datasets.load_digits(return_X_y=True)
    kept = np.flatnonzero(np.isin(y, classes))[:300]
    return X[kept], y[kept]


TABLES = {
    "Wine": lambda: datasets.load_wine(return_X_y=True),
    "Breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "Digits 3, 8": lambda: digits(3, 8),
    "Digits 0, 1, 2, 3": lambda: digits(0, 1, 2, 3),
}
ENCODINGS = {
    "angle": {"encoding": "angle"},
    "ZZ map": {"encoding": zz_feature_map(4, reps=1), "feature_range": (0, 1)},
    "amplitude": {"encoding": "amplitude"},
}
ANSATZE = {
    "chain": "linear",
    "ring": "strongly_entangling",
    "QCNN": "qcnn",
    "`real_amplitudes`": real_amplitudes(4),
    "`efficient_su2`, ring": efficient_su2(4, reps=2, entanglement="circular"),
}
#: The table, its principal components (or None for its own features), and the model.
MODELS = [
    ("Wine", 4, "angle", "chain", "bitstrings"),
    ("Digits 0, 1, 2, 3", 4, "angle", "ring", "bitstrings"),
    ("Digits 3, 8", 5, "angle", "ring", "linear"),
    ("Breast cancer", 4, "angle", "chain", "linear"),
    ("Digits 3, 8", 4, "angle", "QCNN", "bitstrings"),
    ("Wine", 4, "ZZ map", "`real_amplitudes`", "bitstrings"),
    ("Breast cancer", 4, "ZZ map", "`efficient_su2`, ring", "bitstrings"),
    ("Digits 0, 1, 2, 3", 4, "ZZ map", "chain", "linear"),
    ("Digits 3, 8", None, "amplitude", "chain", "bitstrings"),
    ("Wine", 8, "amplitude", "ring", "linear"),
    ("Digits 0, 1, 2, 3", None, "amplitude", "ring", "linear"),
    ("Digits 3, 8", None, "amplitude", "QCNN", "bitstrings"),
]


def splits(X, y, n_folds):
    """Each fold's number, training rows and test rows."""
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    for seed, (fit, test) in enumerate(islice(folds, n_folds)):
        yield seed, (X[fit], y[fit]), (X[test], y[test])


def dozen(n_folds):
    columns = "Data", "Encoding", "Ansatz", "Head", "Most steps", "`exact`", "`sampled`", "Behind"
    heading("Accuracy with the defaults", *columns)
    means = []
    for table, components, encoding, ansatz, head in MODELS:
        keywords = {**ENCODINGS[encoding], "ansatz": ANSATZE[ansatz], "head": head}
        scores, steps = [], []
        for seed, fit, test in splits(*TABLES[table](), n_folds):
            for backend in ("exact", "sampled"):
                model = QNNClassifier(backend=backend, random_state=seed, **keywords)
                reduction = [StandardScaler(), PCA(components, random_state=0)] * bool(components)
                scores.append(make_pipeline(*reduction, model).fit(*fit).score(*test))
            steps.append(model.n_iter_)
        means.append(np.reshape(scores, (-1, 2)).mean(axis=0))
        line(table, encoding, ansatz, head, max(steps), *compared(*means[-1]))
    line("Mean", "", "", "", "", *compared(*np.mean(means, axis=0)))


def compared(exact, sampled):
    return f"{exact:.3f}", f"{sampled:.3f}", f"{100 * (exact - sampled):.1f}"


def textbook(n_folds):
    heading("The textbook's model on Iris", "Optimizer", "Backend", "Accuracy", "Jobs", "QPU s")
    for optimizer, backend in (("nesterov", "exact"), ("gauss_newton", "fake_fez")):
        scores, usages = [], []
        for seed, fit, test in splits(*datasets.load_iris(return_X_y=True), n_folds):
            model = textbook_classifier(optimizer=optimizer, backend=backend, random_state=seed)
            usages.append(model.fit(*fit).usage_)
            scores.append(model.score(*test))
        dearest = max(usages, key=lambda usage: usage.qpu_seconds)
        cost = dearest.jobs, f"{dearest.qpu_seconds:.0f}"
        line(optimizer, backend, f"{np.mean(scores):.3f}", *cost)


def spsa(n_folds):
    from qiskit_machine_learning.optimizers import SPSA
    from qiskit_machine_learning.utils import algorithm_globals

    title = "Training loss after 50 steps of SPSA on `exact`, with 12 weights and 20 starts"
    heading(title, "Data", "At the start", "Ours", "Qiskit's")
    circuits = {**ENCODINGS["ZZ map"], "ansatz": real_amplitudes(4, reps=2), "head": "bitstrings"}
    keywords = {**circuits, "n_layers": 1, "alpha": 0, "backend": "exact"}
    for table, load in TABLES.items():
        X, y = load()
        X = make_pipeline(StandardScaler(), PCA(4, random_state=0)).fit_transform(X)
        loss, results = loss_function(keywords, X, y), []
        for seed in range(20):
            start = np.random.default_rng(seed).uniform(0, 1, 12)
            ours = QNNClassifier(**keywords, optimizer="spsa", max_steps=50, random_state=seed)
            ours.set_params(initial_weights=start).fit(X, y)
            algorithm_globals.random_seed = seed
            ends = ours.weights_[0], SPSA(maxiter=50).minimize(loss, start).x
            results.append([loss(weights) for weights in (start, *ends)])
        line(table, *(f"{mean:.3f}" for mean in np.mean(results, axis=0)))


def loss_function(keywords, X, y):
    """From a bitstring model's weights to its cross-entropy on these rows."""
    model = QNNClassifier(**keywords, optimizer="sgd", batch_size=len(X))
    problem, state = model._plan_fit(X, y).begin(seed=0)
    trainer = Trainer(problem, problem.compile(Run()))
    return lambda weights: trainer.step(state._replace(weights=weights[None])).history[-1]["loss"]


PARTS = {part.__name__: part for part in (dozen, textbook, spsa)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--folds", type=click.IntRange(1, 5), default=5, help="Run only the first N folds.")
def main(parts, folds):
    for part in parts or PARTS:
        PARTS[part](folds)


if __name__ == "__main__":
    main()
