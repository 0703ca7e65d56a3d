"""Each feature, paired with a peer or with the least work that it needs.

A section takes a size and an empty folder, and yields its pairs. Each pair is timed before the next
is made, and what a section does between them isn't timed.
"""

import io
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from qiskit import transpile
from qiskit_ibm_runtime.fake_provider import FakeFez
from sklearn.base import clone
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.metrics import ConfusionMatrixDisplay, PredictionErrorDisplay
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks import contenders, synthetic
from benchmarks.cases import Case
from qiskit_qnn import (
    QNN,
    ProbabilityQNN,
    QNNClassifier,
    QNNRegressor,
    analysis,
    crossval,
    load,
    plots,
    tables,
    textbook_classifier,
)
from qiskit_qnn.experiments import estimate_grid
from qiskit_qnn.losses import Loss
from qiskit_qnn.optimizers import Optimizer, Update

Work = Callable[[], object]


class Pair(NamedTuple):
    feature: str
    ours: Work
    beside: str
    theirs: Work


class Size(NamedTuple):
    rows: int
    features: int
    qubits: int
    steps: int

    def table(self, seed: int = 0) -> tuple[Any, Any]:
        rng = np.random.default_rng([2027, seed])
        return synthetic.clusters(rng, self.rows, self.features, self.features // 2, 3, 0.02)

    def model(self, kind: type = QNNClassifier, **keywords: Any) -> Any:
        """An estimator that leaves nothing for trials to choose."""
        chosen = {"n_qubits": self.qubits, "n_layers": 2, "alpha": 1.0, "max_steps": self.steps}
        if "encoding" not in keywords:
            chosen["initial_slopes"] = 0.3
        return kind(**chosen | {"backend": "exact", "random_state": 0} | keywords)

    def fit(self, **keywords: Any) -> Work:
        """A fit from given weights, so that one which learns little doesn't start again."""
        start = self.model(**keywords | {"max_steps": 1}).fit(*self.table()).weights_
        return partial(self.model(**keywords, initial_weights=start).fit, *self.table())


SMALL, LARGE = Size(300, 6, 3, 200), Size(20_000, 24, 7, 1000)


class Command(NamedTuple):
    """A run of Python, which returns its own peak memory in the system's unit."""

    arguments: tuple[object, ...]

    def __call__(self) -> int:
        # A small process starts it, since on Linux a child's peak starts from its parent's.
        launcher = (
            "import resource, subprocess, sys\n"
            "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)\n"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        python = [sys.executable, "-c", launcher, sys.executable, *map(str, self.arguments)]
        ended = subprocess.run(python, capture_output=True, text=True, check=False)
        if ended.returncode:
            raise RuntimeError(ended.stderr)
        return int(ended.stdout)


def command(*arguments: object) -> Command:
    return Command(("-m", "qiskit_qnn", *arguments))


class _Squares(Loss):
    def with_gradient(self, scores, targets):
        return ((scores - targets) ** 2).sum(axis=-1), 2 * (scores - targets)


class _Signs(Optimizer):
    def update(self, state, measurements, context):
        signs = np.sign(context.penalised_gradient(measurements[0]))
        return Update(state.weights - context.learning_rates(state) * signs)


def _network(model: Any, X: Any, **keywords: Any) -> tuple[QNN, Any, Any]:
    """A fitted model's circuit as a bare network, with its scaled rows and its weights."""
    circuit = model.circuit_
    x, w = ([p for p in circuit.parameters if p.vector.name == name] for name in "xw")
    keywords = {"observables": model.head_.observables, "backend": "exact"} | keywords
    network = QNN(circuit=circuit, input_params=x, weight_params=w, **keywords)
    return network, model.scaler_.transform(X), model.weights_[0, : len(w)]


def _gradient(network: Any, X: Any, weights: Any) -> Any:
    outputs, pullback = network.vjp(X, weights)
    return pullback(np.ones_like(outputs))


def _beside_gradients(name: str, model: Any, X: Any, y: Any) -> Pair:
    """A fit, beside a bare network's gradient on one batch for each of its steps."""
    fitted = clone(model).set_params(max_steps=1).fit(X, y)
    keywords = {"backend": model.backend, "shots": fitted.shots_}
    batch = _network(fitted, X[: fitted.batch_size_], **keywords)

    def gradients() -> None:
        for _ in range(model.max_steps):
            _gradient(*batch)

    return Pair(name, partial(model.fit, X, y), "A `vjp` for each step", gradients)


def fits(size: Size, folder: Path) -> Iterator[Pair]:
    (X, y), seeds = size.table(), count(1)

    def new_fit(model: Any, is_regression: bool) -> None:
        """Fit other rows each time, so that no choice of a model is found cached."""
        X, y = size.table(next(seeds))
        model.fit(X, np.sin(X[:, 0]) + X[:, 1] if is_regression else y)

    for ours, peer in ((QNNClassifier, MLPClassifier), (QNNRegressor, MLPRegressor)):
        models = ours(backend="exact", random_state=0), peer(early_stopping=True, random_state=0)
        own, theirs = (partial(new_fit, model, ours is QNNRegressor) for model in models)
        yield Pair(f"The default `{ours.__name__}`", own, f"`{peer.__name__}`", theirs)
    yield _beside_gradients("A fit of a given size", size.model(), X, y)
    wide = size.model(n_qubits=6 * size.qubits, max_steps=size.steps // 10)
    yield _beside_gradients("Light cones, on six times the qubits", wide, X, y)
    for backend, share in (("sampled", 20), ("aer", 200)):
        model = size.model(backend=backend, optimizer="adam", max_steps=size.steps // share)
        model.set_params(n_qubits=3, batch_size=32 if backend == "sampled" else 4)
        yield _beside_gradients(f"Adam on `{backend}`, 3 qubits", model, X, y)

    def with_checkpoint() -> None:
        size.model(checkpoint=folder / str(next(seeds))).fit(X, y)

    def epoch_in_parts() -> None:
        model = size.model(max_steps=None)
        for rows in np.array_split(np.arange(size.rows), 10):
            model.partial_fit(X[rows], y[rows], classes=[0, 1, 2])

    watched = size.model().set_callbacks(lambda so_far: so_far.history_[-1]["loss"] < 0)
    qubits = (size.features - 1).bit_length()
    variants = {
        "A callback that reads the loss": partial(watched.fit, X, y),
        "`checkpoint`": with_checkpoint,
        "`validation_fraction=0.1`": size.fit(validation_fraction=0.1),
        '`frozen="head"`': size.fit(frozen="head"),
        "A function as `learning_rate`": size.fit(learning_rate=lambda step: 0.05 * 0.999**step),
        '`loss="hinge"`': size.fit(loss="hinge"),
        "Your own loss": size.fit(loss=_Squares()),
        "Your own optimizer": size.fit(optimizer=_Signs()),
        '`head="bitstrings"`': size.fit(head="bitstrings"),
        '`multiclass="ovr"`, 3 models': size.fit(multiclass="ovr"),
        '`ansatz="qcnn"`': size.fit(ansatz="qcnn"),
        '`encoding="amplitude"`': size.fit(encoding="amplitude", n_qubits=qubits),
    }
    plain = size.fit()
    for name, work in variants.items():
        yield Pair(name, work, "The fit of a given size", plain)
    few = {"max_steps": size.steps // 20}
    natural = size.fit(optimizer="natural_gradient", **few)
    yield Pair("`natural_gradient`", natural, "As many steps of Adam", size.fit(**few))
    whole = size.fit(max_steps=None, epochs=1)
    yield Pair("`partial_fit` in 10 parts", epoch_in_parts, "A fit of one epoch", whole)
    short = {"optimizer": "adam", "n_qubits": 3, "max_steps": size.steps // 100}
    yield Pair(
        "Adam on `fake_fez`, 3 qubits",
        partial(size.model(backend="fake_fez", **short).fit, X, y),
        "The same on `sampled`",
        partial(size.model(backend="sampled", **short).fit, X, y),
    )
    rehearsal = size.model(backend="fake_fez", max_steps=None)
    yield Pair("`estimate` on `fake_fez`", partial(rehearsal.estimate, X, y), "The fit", plain)


def predictions(size: Size, folder: Path) -> Iterator[Pair]:
    X, y = size.table()
    model, many = size.model().fit(X, y), np.tile(X, (10, 1))
    network, scaled, weights = _network(model, many)
    bare = "`QNN.forward`", partial(network.forward, scaled, weights)
    for name in ("predict", "predict_proba", "expectation_values"):
        yield Pair(f"`{name}`, ten times the rows", partial(getattr(model, name), many), *bare)
    peer = MLPClassifier(max_iter=1).fit(X, y)
    one = (partial(each.predict, X[:1]) for each in (model, peer))
    yield Pair("`predict`, one row", next(one), "`MLPClassifier`", next(one))
    yield Pair(
        "`bound_circuit`",
        partial(model.bound_circuit, X[0]),
        "Qiskit's `assign_parameters`",
        partial(model.circuit_.assign_parameters, np.ones(model.circuit_.num_parameters)),
    )
    yield Pair("`provenance`", model.provenance, "`get_params`", model.get_params)
    yield Pair(
        "`device_circuit`, every tile",
        partial(model.device_circuit, "fake_fez"),
        "`transpile`, one copy",
        partial(transpile, model.bound_circuit(X[0]), FakeFez()),
    )
    X, exact = X[: size.rows // 4], pickle.loads(pickle.dumps(model))
    shots = partial(model.set_params(backend="sampled").predict_proba, X)
    yield Pair("`sampled`, a quarter of the rows", shots, "`exact`", partial(exact.predict, X))
    yield Pair("Its `return_std`", partial(shots, return_std=True), "`predict_proba`", shots)
    yield Pair("Its `counts`", partial(model.counts, X), "`predict_proba`", shots)


def _case(size: Size) -> Case:
    return Case(size.qubits + 2, size.rows // 20)


def networks(size: Size, folder: Path) -> Iterator[Pair]:
    import torch

    from benchmarks.layer import ours as layer_of
    from benchmarks.layer import pennylane

    case = _case(size)
    parts, (X, weights, _) = contenders.qiskit_model(case), case.data()
    every_z, inputs = layer_of(case), torch.tensor(X)
    qnn, peer = every_z.qnn, pennylane(case, "default.qubit", diff_method="backprop")

    def build() -> None:
        QNN(**contenders.qiskit_model(case), backend="exact").forward(X[:1], weights)

    def translate() -> None:
        transpile(contenders.qiskit_model(case)["circuit"], basis_gates=["rz", "sx", "cx"])

    def step(layer: Any) -> None:
        layer(inputs).sum().backward()

    forward, gradient = partial(qnn.forward, X, weights), partial(_gradient, qnn, X, weights)
    yield Pair("A new `QNN`, and a first row", build, "Qiskit's `transpile`", translate)
    yield Pair("`forward`", forward, "PennyLane", torch.no_grad()(partial(peer, inputs)))
    yield Pair("`vjp`", gradient, "PennyLane", partial(step, peer))
    yield Pair(
        "`backward`, for each qubit's Z", partial(qnn.backward, X, weights), "`vjp`", gradient
    )
    own_weights = partial(qnn.forward, X, np.tile(weights, (len(X), 1)))
    yield Pair("Weights for each row", own_weights, "`forward`", forward)
    yield Pair("`QuantumLayer`, there and back", partial(step, every_z), "`vjp`", gradient)
    del parts["observables"]
    bins = ProbabilityQNN(**parts, backend="exact")
    yield Pair("`ProbabilityQNN.forward`", partial(bins.forward, X, weights), "`forward`", forward)
    yield Pair("`ProbabilityQNN.vjp`", partial(_gradient, bins, X, weights), "`vjp`", gradient)
    parity = ProbabilityQNN(
        **parts, interpret=lambda n: n.bit_count() % 2, output_shape=2, backend="exact"
    )
    jacobian = partial(parity.backward, X, weights)
    yield Pair("`ProbabilityQNN.backward`, for a parity", jacobian, "`vjp`", gradient)


def grids(size: Size, folder: Path) -> Iterator[Pair]:
    (X, y), model = size.table(), size.model(max_steps=size.steps // 4)
    alone = partial(crossval, model, X, y, baselines=False, random_state=0)
    yield Pair("`crossval`", alone, "`cross_val_score`", partial(cross_val_score, model, X, y))
    grid = {"n_layers": [1, 2], "learning_rate": [0.01, 0.1]}
    search = partial(GridSearchCV(model, grid, refit=False).fit, X, y)
    yield Pair("A grid of four", partial(alone, grid), "`GridSearchCV`", search)
    scorers = ["accuracy", "neg_log_loss", "f1_macro"]
    yield Pair("Three scorers", partial(alone, scoring=scorers), "`crossval`", alone)
    kept = partial(alone, checkpoint=folder)
    yield Pair("A finished `checkpoint`", kept, "`crossval`", alone)
    price = partial(estimate_grid, size.model(backend="sampled", optimizer="adam"), X, y)
    yield Pair("`estimate_grid` on `sampled`", price, "`crossval`", alone)
    textbook = textbook_classifier(backend="exact", epochs=1, validation_fraction=0)
    rows = X[: size.rows // 10, :4], y[: size.rows // 10]
    yield Pair(
        "The textbook's model, on a tenth of the rows",
        partial(crossval, textbook, *rows, baselines=False),
        "`cross_val_score`",
        partial(cross_val_score, textbook, *rows),
    )


def analyses(size: Size, folder: Path) -> Iterator[Pair]:
    (X, y), samples = size.table(), size.rows // 4
    model = size.model(max_steps=1).fit(X, y)
    network, scaled, weights = _network(model, X[:samples])
    forward = "`forward`, a row for each", partial(network.forward, scaled, weights)
    backward = "`backward`, a row for each", partial(network.backward, scaled, weights)
    for name, least in [
        ("expressibility", forward),
        ("entangling_capability", forward),
        ("gradient_variance", backward),
    ]:
        work = partial(getattr(analysis, name), model, samples=samples, random_state=0)
        yield Pair(f"`{name}`", work, *least)
    rows = X[: samples // 25]
    shifted = np.repeat(scaled[: len(rows)], 3 * 2 * size.qubits, axis=0)
    yield Pair(
        "`fubini_study_metric`",
        partial(analysis.fubini_study_metric, model, X=rows),
        "`forward`, for each row and gate",
        partial(network.forward, shifted, weights),
    )


def _picture(draw: Callable[..., object], *arguments: Any, **keywords: Any) -> Work:
    def work() -> None:
        figure = Figure(layout="constrained")
        draw(*arguments, ax=figure.add_subplot(), **keywords)
        figure.savefig(io.BytesIO(), format="png")

    return work


def pictures(size: Size, folder: Path) -> Iterator[Pair]:
    X, y = size.table()
    model, flat = size.model().fit(X, y), size.model().fit(X[:, :2], y)
    table = crossval(size.model(max_steps=1), X, y, {"n_layers": [1, 2]}, baselines=False)
    losses = [record["loss"] for record in model.history_]
    curve = "One line", _picture(lambda ax: ax.plot(losses))
    regions = _picture(DecisionBoundaryDisplay.from_estimator, flat, X[:, :2])
    bound = model.bound_circuit(X[0])
    cases = {
        "decision_boundary": ((model, X, y), "`DecisionBoundaryDisplay`", regions),
        "confusion_matrix": (
            (y, y[::-1]),
            "`ConfusionMatrixDisplay`",
            _picture(ConfusionMatrixDisplay.from_predictions, y, y[::-1]),
        ),
        "predictions": (
            (X[:, 0], X[:, 1]),
            "`PredictionErrorDisplay`",
            _picture(PredictionErrorDisplay.from_predictions, X[:, 0], X[:, 1]),
        ),
        "circuit": ((model,), "Qiskit's `draw`", _picture(bound.draw, "mpl")),
        "learning_curve": ((model,), *curve),
        "grid_scores": ((table,), *curve),
        "expressibility": ((model,), *curve),
        "entangling_capability": ((model,), *curve),
    }
    for name, (arguments, *peer) in cases.items():
        yield Pair(f"`plot_{name}`", _picture(getattr(plots, f"plot_{name}"), *arguments), *peer)
    widths = range(2, size.qubits + 1)
    variance = _picture(plots.plot_gradient_variance, model, widths=widths)
    yield Pair("`plot_gradient_variance`", variance, *curve)
    yield Pair("`plot_device`", _picture(plots.plot_device, model, backend="fake_fez"), *curve)


def _frame(size: Size) -> pd.DataFrame:
    X, y = size.table()
    return pd.DataFrame(X.round(5)).add_prefix("x").assign(label=y)


def _wide_frame(size: Size) -> pd.DataFrame:
    return _frame(size._replace(rows=100, features=size.rows // 5))


def files(size: Size, folder: Path) -> Iterator[Pair]:
    model, path, bare = size.fit()(), folder / "model.qnn", folder / "bare.pickle"
    numbers = model.weights_, model.history_
    beside = "Pickling the weights and the history"
    yield Pair(
        "`save`", partial(model.save, path), beside, lambda: bare.write_bytes(pickle.dumps(numbers))
    )
    yield Pair("`load`", partial(load, path), beside, lambda: pickle.loads(bare.read_bytes()))
    yield Pair(
        "Pickling, there and back",
        lambda: pickle.loads(pickle.dumps(model)),
        beside,
        lambda: pickle.loads(pickle.dumps(numbers)),
    )
    tall, wide = _frame(size), _wide_frame(size)
    lines = {"orient": "records", "lines": True}
    for name, frame, suffix, kind, writing, reading in [
        ("CSV", tall, "csv", "csv", {"index": False}, {}),
        ("A wide CSV", wide, "wide.csv", "csv", {"index": False}, {}),
        ("Parquet", tall, "parquet", "parquet", {}, {}),
        ("JSON Lines", tall, "jsonl", "json", lines, lines),
        ("Excel, a twentieth of the rows", tall[::20], "xlsx", "excel", {"index": False}, {}),
    ]:
        getattr(frame, f"to_{kind}")(file := folder / f"table.{suffix}", **writing)
        theirs = partial(getattr(pd, f"read_{kind}"), file, **reading)
        yield Pair(name, partial(tables.read_dataset, file), "pandas", theirs)
        if kind == "csv":
            dataset = tables.read_dataset(file)
            prepare = partial(tables.preprocessor(dataset).fit_transform, dataset.X)
            yield Pair("Preparing its columns", prepare, "pandas' reading", theirs)


def commands(size: Size, folder: Path) -> Iterator[Pair]:
    _frame(size).to_csv(table := folder / "table.csv", index=False)
    _wide_frame(size).to_csv(wide := folder / "wide.csv", index=False)
    model, report = folder / "model.qnn", folder / "report.html"
    given = ["--backend", "exact", "--seed", 0, "--n-qubits", size.qubits, "--n-layers", 2]
    given += ["--alpha", 1, "--initial-slopes", 0.3, "--max-steps", size.steps]
    program = "import numba, pandas, qiskit, sklearn.base, sys; pandas.read_csv(sys.argv[1])"
    least = "Importing the libraries, and reading the file", Command(("-c", program, table))
    train = command("train", table, *given, "--out", model)
    yield Pair("`train`", train, *least)
    yield Pair(
        "`train --report`", command("train", table, *given, "--report", report), "`train`", train
    )
    yield Pair("`train`, on a wide CSV", command("train", wide, *given), "`train`", train)
    yield Pair("`predict`", command("predict", model, table, "--out", folder / "out.csv"), *least)
    yield Pair("`crossval`", command("crossval", table, *given, "--no-baselines"), *least)
    yield Pair("`estimate`", command("estimate", table, *given), *least)
    check = command("check", "--backend", "fake_fez", "--report", report)
    yield Pair("`check` on `fake_fez`, which reads no table", check, *least)


SECTIONS: dict[str, Callable[[Size, Path], Iterator[Pair]]] = {
    section.__name__: section
    for section in (fits, predictions, networks, grids, analyses, pictures, files, commands)
}
