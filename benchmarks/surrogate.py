"""The default fit of large and wide tables with shots, where the optimizer is the surrogate.

    python -m benchmarks.surrogate [PART]... [--seeds N] [--images FOLDER]

The device is `fake_fez`, a simulation, and its QPU seconds are estimates. The parts `images` and
`rows` read a folder with the four IDX files of MNIST or Fashion-MNIST, and are passed over without
one. benchmarks/surrogate.md has the method.
"""

import gzip
import time
from pathlib import Path

import click
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold

from benchmarks import synthetic
from benchmarks.realism import rehearsal
from benchmarks.report import heading, line
from qiskit_qnn import QNNClassifier

COLUMNS = (
    *("Noise seed", "Optimizer", "Qubits × layers", "Accuracy", "Jobs", "QPU s", "Target"),
    *("Gates frozen", "Classical weights"),
)


def read_images(folder, part):
    """The pixels and labels of the part "train" or "t10k"."""

    def read(kind, header):
        (path,) = folder.glob(f"{part}-{kind}*")
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images", 16).reshape(-1, 28 * 28), read("labels", 8)


def gates_of(model):
    """A mask of the circuit's own weights: all but the head and the mixing of the features."""
    mixing = model.n_qubits_ * (model.n_features_in_ + 1)
    layer = np.arange(mixing + 3 * model.n_qubits_) >= mixing
    return np.tile(layer, model.n_layers_)


def outcome(is_met):
    return "met" if is_met else "SHORT"


def default_fits(title, splits_of, seeds, accuracy, jobs, seconds):
    """For each seed, the default's mean accuracy and dearest cost, and the control's accuracy."""
    heading(f"{title}: {accuracy} in {jobs} jobs and {seconds} QPU seconds", *COLUMNS)
    for seed in range(seeds):
        keywords = {"backend": rehearsal(noise_seed=seed), "random_state": seed}
        models, scores = [], []
        for X, y, *test in splits_of(seed):
            models.append(model := QNNClassifier(**keywords).fit(X, y))
            control = QNNClassifier(**keywords, frozen=gates_of(model)).fit(X, y)
            scores.append([model.score(*test), control.score(*test)])
        score, of_control = np.mean(scores, axis=0)
        most_jobs = max(model.usage_.jobs for model in models)
        most_seconds = max(model.usage_.qpu_seconds for model in models)
        quantum, classical = np.sum([model.n_weights_ for model in models], axis=0)
        line(
            seed,
            ", ".join(sorted({model.optimizer_ for model in models})),
            ", ".join(sorted({f"{model.n_qubits_} × {model.n_layers_}" for model in models})),
            *(f"{score:.3f}", most_jobs, f"{most_seconds:.1f}"),
            outcome(score >= accuracy and most_jobs <= jobs and most_seconds <= seconds),
            *(f"{of_control:.3f}", f"{classical / (quantum + classical):.1%}"),
        )


def digits(seeds, folder):
    X, y = load_digits(return_X_y=True)

    def splits_of(seed):
        folds = StratifiedKFold(5, shuffle=True, random_state=seed).split(X, y)
        return [(X[fit], y[fit], X[test], y[test]) for fit, test in folds]

    default_fits("Digits", splits_of, seeds, 0.96, 6, 25)


def images(seeds, folder):
    split = *read_images(folder, "train"), *read_images(folder, "t10k")
    default_fits("60,000 images", lambda seed: [split], 1, 0.965, 8, 60)


def rows(seeds, folder):
    columns = "QPU s, a tenth of the rows", "QPU s, all", "Ratio", "Target: at most 1.2"
    heading("Ten times the rows", "Table", *columns)
    for name, (X, y) in {
        "60,000 images": read_images(folder, "train"),
        "20,000 rows split by a plane": synthetic.separable(np.random.default_rng(25), 20_000, 12),
    }.items():
        few, many = (
            QNNClassifier(backend="fake_fez").estimate(X[:n], y[:n]).qpu_seconds
            for n in (len(X) // 10, len(X))
        )
        line(name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}", outcome(many <= 1.2 * few))


def wide(seeds, folder):
    columns = "`exact`", "`sampled`", "Target: within 3 points", "With Gauss-Newton"
    heading("Very many features", "Table", *columns)
    ways = [("exact", None), ("sampled", None), ("sampled", "gauss_newton")]
    for name, make, n, arguments in [
        ("200 one-hot columns", synthetic.one_hot, 600, (4, 50)),
        ("5,000 features", synthetic.wide, 300, (5000,)),
    ]:
        scores = np.empty((seeds, len(ways)))
        for seed in range(seeds):
            X, y = make(np.random.default_rng(25 + seed), n + 1500, *arguments)
            for place, (backend, optimizer) in enumerate(ways):
                model = QNNClassifier(backend=backend, optimizer=optimizer, random_state=seed)
                scores[seed, place] = model.fit(X[:n], y[:n]).score(X[n:], y[n:])
        exact, sampled, gauss_newton = scores.mean(axis=0)
        cells = f"{exact:.3f}", f"{sampled:.3f}", outcome(sampled >= exact - 0.03)
        line(f"{name}, {n} rows", *cells, f"{gauss_newton:.3f}")


def speed(seeds, folder):
    columns = "Adam on `exact`, s", "The default on `sampled`, s", "Ratio", "Target: at most 5"
    heading("A fit of Digits, once its size is chosen", *columns)
    X, y = load_digits(return_X_y=True)

    def seconds(backend):
        started = time.perf_counter()
        QNNClassifier(backend=backend, random_state=0).fit(X, y)
        return time.perf_counter() - started

    # The first fits also choose the size, and load the compiled simulator.
    exact, sampled = np.min([[seconds("exact"), seconds("sampled")] for _ in range(6)], axis=0)
    line(f"{exact:.2f}", f"{sampled:.2f}", f"{sampled / exact:.1f}", outcome(sampled <= 5 * exact))


PARTS = {part.__name__: part for part in (digits, images, rows, wide, speed)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--seeds", type=click.IntRange(1, 5), default=3, help="Of the noise and the models.")
@click.option("--images", "folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(parts, seeds, folder):
    for part in parts or PARTS:
        if part in ("images", "rows") and not folder:
            print(f"\nThe part `{part}` needs --images.")
        else:
            PARTS[part](seeds, folder)


if __name__ == "__main__":
    main()
