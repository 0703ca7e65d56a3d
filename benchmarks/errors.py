"""Whether the errors that ``return_std`` states match the spread of predictions over many seeds."""

import argparse

import numpy as np
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import load_diabetes, load_wine

from benchmarks.report import heading, line
from qiskit_qnn import QNNClassifier, QNNRegressor, textbook_classifier

ROWS, TOLERANCE = 24, 0.1
REHEARSAL = {"kind": "native", "sampling": True, "device": "fake_fez"}
SUMS = [
    SparsePauliOp(["ZII", "IZI", "ZZI", "XXI"], [1, 1, -0.5, 0.7]),
    SparsePauliOp(["IIX", "IIZ", "IYY"], [1, -1, 0.5]),
]
#: A backend, and its shots. With many shots on one tile, the calibration's error counts most.
BACKENDS = {
    "sampled": ("sampled", 1024),
    "rehearsal": (REHEARSAL, 1024),
    "rehearsal, zne": (REHEARSAL | {"zne": [1, 3], "max_copies": 4}, 1024),
    "rehearsal, one noisy tile": (REHEARSAL | {"max_copies": 1, "noise_scale": 3}, 8192),
}


def fitted_models():
    """Give each model, trained on ``exact``, with some of its rows."""
    wine, (table, progress) = load_wine(return_X_y=True), load_diabetes(return_X_y=True)
    size = {"n_qubits": 3, "n_layers": 2, "max_steps": 60, "backend": "exact", "random_state": 0}
    models = {
        "softmax": (QNNClassifier(**size), wine),
        "ovo": (QNNClassifier(multiclass="ovo", **size), wine),
        "bitstrings": (QNNClassifier(head="bitstrings", **size), wine),
        "textbook": (textbook_classifier(**size), (wine[0][:, [0, 6, 9]], wine[1])),
        "regressor on sums": (QNNRegressor(observables=SUMS, **size), (table, progress)),
    }
    for name, (model, (X, y)) in models.items():
        yield name, model.fit(X, y), X[:: len(X) // ROWS][:ROWS]
        if name == "ovo":  # Only a vote that is nearly tied varies, and few of 24 rows have one.
            yield "ovo, all 178 rows", model, X


def stated_over_seen(model, X, seeds):
    """For each method, the root mean square of the stated errors over that of the spread."""
    last = ["decision_function", "predict_proba"] if hasattr(model, "classes_") else ["predict"]
    runs = {method: [] for method in ["expectation_values", *last]}
    for seed in range(seeds):
        with model.set_params(random_state=seed).reusing_predictions():
            for method, results in runs.items():
                results.append(getattr(model, method)(X, return_std=True))
    ratios = {}
    for method, results in runs.items():
        values, std = np.swapaxes(results, 0, 1)
        ratios[method] = np.sqrt((std**2).mean() / values.var(axis=0, ddof=1).mean())
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=25, help="ten times as many on 'sampled'")
    seeds = parser.parse_args().seeds
    heading(
        "Stated error ÷ spread", "Model", "Backend", "Outputs", "Scores", "Probabilities", "±10%"
    )
    for name, model, X in fitted_models():
        for label, (backend, shots) in BACKENDS.items():
            if "," in label and name not in ("softmax", "regressor on sums"):
                continue
            model.set_params(backend=backend, predict_shots=shots)
            assert np.array_equal(model.expectation_values(X), model.expectation_values(X, True)[0])
            ratios = stated_over_seen(model, X, seeds * (10 if backend == "sampled" else 1))
            worst = max(abs(ratio - 1) for ratio in ratios.values())
            cells = [f"{ratio:.2f}" for ratio in ratios.values()] + [""] * (3 - len(ratios))
            line(name, label, *cells, "met" if worst <= TOLERANCE else f"SHORT: {worst:.0%} off")


if __name__ == "__main__":
    main()
