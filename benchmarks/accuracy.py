"""Five-fold accuracy of the defaults beside classical models, and of the textbook's experiments.

python -m benchmarks.accuracy [exact] [aer] [sampled] [textbook] [--file TABLE:LABEL ...]
"""

from functools import cache, partial

import click
import numpy as np
from sklearn import datasets
from sklearn.model_selection import train_test_split

from benchmarks.report import heading, line
from qiskit_qnn import QNNClassifier, crossval, textbook_classifier
from qiskit_qnn.estimators.saving import with_preprocessor
from qiskit_qnn.tables import preprocessor, read_dataset

DATA = {
    "Iris": partial(datasets.load_iris, return_X_y=True),
    "Wine": partial(datasets.load_wine, return_X_y=True),
    "Breast cancer": partial(datasets.load_breast_cancer, return_X_y=True),
    "Digits": partial(datasets.load_digits, return_X_y=True),
    "Two moons": partial(datasets.make_moons, 500, noise=0.2, random_state=0),
    "Two circles": partial(datasets.make_circles, 500, noise=0.1, factor=0.5, random_state=0),
    "10,000 rows": partial(
        datasets.make_classification, 10_000, n_informative=10, n_classes=3, random_state=7
    ),
}


@cache
def scored(name, backend, ansatz="linear"):
    model = QNNClassifier(backend=backend, ansatz=ansatz)
    return crossval(model, *DATA[name](), random_state=0).set_index("model")


def beside_baselines(table):
    means = table["mean"]
    return {
        "QNN": means["QNN"],
        "Logistic regression": means["LogisticRegression"],
        "SVC": means["SVC"],
        "Points above the better": 100
        * (means["QNN"] - means[["LogisticRegression", "SVC"]].max()),
    }


def exact():
    rows = {
        name: beside_baselines(scored(name, "exact"))
        | {"QNN, separable": scored(name, "exact", "separable")["mean"]["QNN"]}
        for name in list(DATA)[:6]
    }
    mean = {key: np.mean([row[key] for row in rows.values()]) for key in rows["Iris"]}
    return rows | {"Mean": mean}


def with_shots(backend, names):
    rows = {}
    for name in names:
        qnn = scored(name, backend).loc["QNN"]
        rows[name] = {
            f"On `{backend}`": qnn["mean"],
            "On `exact`": scored(name, "exact")["mean"]["QNN"],
            "Shots a fit": int(qnn["shots"] / 5),
        }
    return rows


def textbook():
    X, y = DATA["Iris"]()
    rows = {}
    for multiclass, optimizer, published in (("ovr", "nesterov", 0.93), ("ovo", "adam", 0.89)):
        model = textbook_classifier(backend="exact", multiclass=multiclass, optimizer=optimizer)
        tables = [crossval(model, X, y, random_state=seed, baselines=False) for seed in range(3)]
        scores = [table["scores"][0] for table in tables]
        rows[f"{multiclass}, {optimizer}"] = spread(scores) | {"Published": published}
    for epochs in (5, 100):
        scores = []
        for seed in range(15):
            parts = train_test_split(X[:100], y[:100], test_size=0.2, random_state=seed)
            model = textbook_classifier(backend="exact", optimizer="sgd", epochs=epochs)
            scores.append(model.set_params(random_state=seed).fit(*parts[::2]).score(*parts[1::2]))
        rows[f"two classes, sgd, {epochs} epochs"] = spread(scores) | {"Published": ""}
    return rows


def spread(scores):
    return {"Accuracy": np.mean(scores), "Standard deviation": np.std(scores)}


def from_file(spec):
    path, _, target = spec.partition(":")
    dataset = read_dataset(path, target=target or None)
    model = with_preprocessor(preprocessor(dataset), QNNClassifier(backend="exact"))
    return beside_baselines(
        crossval(model, dataset.X, dataset.y, random_state=0).set_index("model")
    )


PARTS = {
    "exact": exact,
    "aer": partial(with_shots, "aer", ["Iris", "Wine", "Breast cancer"]),
    "sampled": partial(with_shots, "sampled", ["Digits", "10,000 rows"]),
    "textbook": textbook,
}


def show(title, rows):
    def cell(key, value):
        if isinstance(value, float):
            return f"{value:+z.1f}" if key.startswith("Points") else f"{value:.3f}"
        return f"{value:,}" if isinstance(value, int) else value

    heading(title, "", *next(iter(rows.values())))
    for name, row in rows.items():
        line(name, *(cell(*item) for item in row.items()))


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--file", "files", multiple=True, help="A table of your own, and its label column.")
def main(parts, files):
    for part in parts or (() if files else PARTS):
        show(part, PARTS[part]())
    if files:
        show("files", {spec: from_file(spec) for spec in files})


if __name__ == "__main__":
    main()
