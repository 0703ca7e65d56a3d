"""The rehearsal beside a real device, and whether training on a device is worth its price.

    python -m benchmarks.realism [PART]... [--seeds N]

Everything is simulated, and QPU seconds are estimates. benchmarks/realism.md has the method. The
part `training` writes docs/accuracy-by-noise.png.
"""

import time
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from qiskit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.model_selection import train_test_split

from benchmarks.report import heading, line
from qiskit_qnn import QNN, QNNClassifier, textbook_classifier

#: By the most CZ gates in a circuit: ibm_marrakesh's RMS error of ⟨Z⟩, and its loss of ⟨ZZ⟩.
DEVICE_FIGURES = {10: (0.043, 0.07), 30: (0.055, 0.29), 70: (0.079, 0.32)}
# Circuits on a qubit with a larger bias were left out of the device's figures.
_BAD_BIAS = 0.24
#: Each model, with its table and the number of rows that it trains on. The rest are scored.
MODELS = {
    "The default, on Digits": (QNNClassifier, load_digits, 1200),
    "The textbook's, on Iris": (partial(textbook_classifier, shots=16), load_iris, 75),
    "4 × 8 layers, on five digits": (
        partial(QNNClassifier, n_qubits=4, n_layers=8),
        partial(load_digits, n_class=5),
        120,
    ),
}
#: Circuits whose noise takes longest to prepare, for their width or for their swaps.
LARGE_CIRCUITS = {
    "16 × 4 layers": {"n_qubits": 16, "n_layers": 4},
    "30 × 2 layers of angles": {"encoding": "angle", "n_layers": 2},
    "6 × 4, strongly entangling": {"n_qubits": 6, "n_layers": 4, "ansatz": "strongly_entangling"},
}
WAYS = ("Trained on exact", "Then fine-tuned", "From scratch")
SCALES = (0, 1, 2, 4)
PICTURE = Path(__file__).parents[1] / "docs" / "accuracy-by-noise.png"


def rehearsal(device="fake_fez", **keys):
    return {"kind": "native", "sampling": True, "device": device, **keys}


def ghz(n):
    circuit = QuantumCircuit(n)
    circuit.h(0)
    for pair in pairwise(range(n)):
        circuit.cx(*pair)
    return circuit


def qaoa(n, edges, gamma=0.784, beta=1.57):
    circuit = QuantumCircuit(n)
    circuit.h(range(n))
    for edge in edges:
        circuit.rzz(gamma, *edge)
    circuit.rx(beta, range(n))
    return circuit


def graph(n, n_chords, seed):
    """A ring, with some of the other pairs."""
    ring = [*pairwise(range(n)), (0, n - 1)]
    others = [pair for pair in combinations(range(n), 2) if pair not in ring]
    return ring + np.random.default_rng(seed).permutation(others)[:n_chords].tolist()


def reported_circuits():
    """GHZ states, and one round of QAOA on rings with chords, as the device ran them."""
    circuits = [ghz(n) for n in range(3, 8)]
    return circuits + [qaoa(n, graph(n, chords, n)) for n in range(3, 8) for chords in (0, n // 2)]


def fitting_circuits():
    """The circuits on which the model's two free constants were chosen."""
    circuits = [qaoa(n, pairwise(range(n)), 1.1, 1.0) for n in range(3, 8)]
    circuits += [qaoa(n, [(0, k) for k in range(1, n)], 0.9, 1.2) for n in range(3, 8)]
    return circuits + [qaoa(n, graph(n, n - 2, 1), 0.6, 1.1) for n in (4, 5, 6)]


def errors_of(circuit, backend):
    """A circuit's CZ count, its mean squared error of ⟨Z⟩, and the share of ⟨ZZ⟩ that it keeps."""
    n = circuit.num_qubits
    places = [*combinations(range(n), 1), *combinations(range(n), 2)]
    terms = [SparsePauliOp.from_sparse_list([("Z" * len(on), on, 1)], n) for on in places]
    noisy, ideal = (
        QNN(circuit=circuit, observables=terms, backend=b, shots=8192, seed=0)
        for b in (backend, "exact")
    )
    seen, truth = noisy.forward(None, None)[0], ideal.forward(None, None)[0]
    if np.abs(seen[:n]).max() > _BAD_BIAS:
        return None
    kept = seen[n:] @ truth[n:] / (truth[n:] @ truth[n:])
    return noisy._evaluator().sampler.circuit.count_ops()["cz"], np.mean(seen[:n] ** 2), kept


def within(ours, theirs):
    factor = max(ours / theirs, theirs / ours)
    return f"{ours:.3f} against {theirs:.3f}: {'met' if factor <= 1.5 else f'OFF by {factor:.2f}×'}"


def compare(title, circuits, seeds):
    heading(title, "CZ gates", "Runs", "RMS error of ⟨Z⟩", "Loss of ⟨ZZ⟩")
    entry = rehearsal("fake_marrakesh", max_copies=1, readout_correction=False)
    runs = [errors_of(c, entry | {"noise_seed": seed}) for seed in seeds for c in circuits]
    gates, squares, kept = np.transpose([run for run in runs if run])
    for fewer, most in pairwise([0, *DEVICE_FIGURES]):
        own, (error, loss) = (fewer < gates) & (gates <= most), DEVICE_FIGURES[most]
        ours = within(np.sqrt(squares[own].mean()), error), within(1 - kept[own].mean(), loss)
        line(f"{fewer + 1} to {most}", own.sum(), *ours)
    print(f"\n{len(runs) - len(gates)} of {len(runs)} runs were left out for a bad qubit.")


def device(seeds):
    compare("The rehearsal against ibm_marrakesh", reported_circuits(), range(10 * seeds))


def fitted(seeds):
    compare("The same, on the circuits that it was fitted on", fitting_circuits(), range(100, 120))


def split(load, n_rows, seed):
    X, y = load(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, train_size=n_rows, stratify=y, random_state=seed)
    return (X, y), (X_test, y_test)


def three_ways(make, entry, seed, data):
    """The accuracy on a device, and the QPU seconds of training, for each of ``WAYS``."""
    fit, test = split(*data, seed)
    model = make(backend="exact", random_state=seed).fit(*fit).set_params(predict_shots=1024)
    exact = model.score(*test)
    results = [(model.set_params(backend=entry).score(*test), 0.0)]
    anew = make(backend=entry, random_state=seed, predict_shots=1024)
    for each in (model.set_params(warm_start=True), anew):
        results.append((each.fit(*fit).score(*test), each.usage_.qpu_seconds))
    return exact, results


def training(seeds):
    title = "Accuracy on the rehearsal, with the QPU seconds of training"
    heading(title, "Model", "`noise_scale`", "On `exact`", *WAYS)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for ax, (name, (make, *data)) in zip(
        figure.subplots(1, len(MODELS), sharey=True), MODELS.items(), strict=True
    ):
        curves = []
        for scale in SCALES:
            runs = [
                three_ways(make, rehearsal(noise_scale=scale, noise_seed=seed), seed, data)
                for seed in range(seeds)
            ]
            exact, means = (np.mean(part, axis=0) for part in zip(*runs, strict=True))
            line(name, scale, f"{exact:.3f}", *(f"{a:.3f} in {s:,.0f} s" for a, s in means))
            curves.append(means[:, 0])
        ax.plot(SCALES, curves, marker="o", label=WAYS)
        ax.axhline(exact, color="grey", linestyle=":", label="Without noise")
        ax.set(title=name, xlabel="noise_scale", xticks=SCALES)
        ax.grid(alpha=0.3)
    figure.axes[0].set(ylabel="Accuracy on a simulated device")
    figure.axes[0].legend(loc="lower left")
    figure.savefig(PICTURE, dpi=110)


def speed(seeds):
    columns = "Work", "`calibration`, s", "`realistic`, s", "Ratio", "Target: at most 3"
    heading("Processor time, with noise that hasn't been prepared before", *columns)
    for name, (make, *data) in MODELS.items():
        time_both(f"{name}: fit and score", partial(fit_and_score, make, *split(*data, 0)))
    fit, test = split(load_breast_cancer, 469, 0)
    for name, keywords in LARGE_CIRCUITS.items():
        model = QNNClassifier(backend="exact", max_steps=1, random_state=0, **keywords).fit(*fit)
        time_both(f"{name}: score", lambda entry, m=model: m.set_params(backend=entry).score(*test))


def fit_and_score(make, fit, test, entry):
    make(backend=entry, random_state=0).fit(*fit).score(*test)


def time_both(name, work):
    work(rehearsal(noise_seed=99))  # Plans, lays the circuit out and compiles.
    seconds = []
    for keys in ({"noise": "calibration"}, {"noise_seed": 98}):
        started = time.process_time()
        work(rehearsal(**keys))
        seconds.append(time.process_time() - started)
    ratio = seconds[1] / seconds[0]
    line(name, *(f"{s:.2f}" for s in (*seconds, ratio)), "met" if ratio <= 3 else "SHORT")


PARTS = {part.__name__: part for part in (device, fitted, training, speed)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--seeds", type=click.IntRange(1, 5), default=3, help="Of the noise and the models.")
def main(parts, seeds):
    for part in parts or PARTS:
        PARTS[part](seeds)


if __name__ == "__main__":
    main()
