"""A step of a fit with gate noise, on our simulator and on Aer: ``python -m benchmarks.noise``.

Both get the same entry but for its kind, and are timed through the public ``fit``.
"""

import time
from typing import Any

import numpy as np
from sklearn.datasets import make_classification

from qiskit_qnn import QNNClassifier

QUBITS, LAYERS, SHOTS, BATCH_ROWS = 8, 3, 8, 8
TARGET = 100
NOISE: dict[str, dict[str, Any]] = {
    "Depolarising, 1%": {"depolarizing_error": 0.01},
    "FakeFez": {"device": "fake_fez"},
}
NATIVE, AER = {"kind": "native", "sampling": True}, {"kind": "aer"}
X, Y = make_classification(64, QUBITS, n_informative=6, n_classes=QUBITS, random_state=0)


def fit(backend: dict[str, Any], steps: int) -> tuple[QNNClassifier, float]:
    """The fitted model, and the seconds that it took."""
    model = QNNClassifier(
        backend=backend,
        n_qubits=QUBITS,
        n_layers=LAYERS,
        optimizer="adam",
        shots=SHOTS,
        batch_size=BATCH_ROWS,
        max_steps=steps,
        validation_fraction=0,
        random_state=0,
    )
    start = time.perf_counter()
    model.fit(X, Y)
    return model, time.perf_counter() - start


def seconds_per_step(entry: dict[str, Any], steps: int) -> float:
    """What more steps add to a fit of one, so that its set-up isn't counted."""
    return (fit(entry, 1 + steps)[1] - fit(entry, 1)[1]) / steps


def difference_in_deviations(model: QNNClassifier, noise: dict[str, Any]) -> float:
    """The largest gap between the simulators' class scores, in deviations of its shot noise."""
    scores = []
    for simulator in (NATIVE, AER):
        model.set_params(backend={**simulator, **noise}, predict_shots=4096)
        scores.append(model.decision_function(X[:2]))
    model.set_params(backend={**NATIVE, **noise})
    repeats = model.decision_function(np.tile(X[:2], (40, 1))).reshape(40, 2, -1)
    return float((np.abs(scores[0] - scores[1]) / (np.sqrt(2) * repeats.std(axis=0))).max())


def main() -> None:
    print(f"A step of `fit` with Adam: {QUBITS} qubits, {LAYERS} layers, ", end="")
    print(f"{BATCH_ROWS} rows, {SHOTS} shots.\n")
    print("| Noise | `native`, ms | `aer`, ms | Ratio | Target | Largest gap in answers |")
    print("|---|---|---|---|---|---|")
    for name, noise in NOISE.items():
        model, _ = fit({**NATIVE, **noise}, 20)  # This also compiles, and lays out the device.
        gap = difference_in_deviations(model, noise)
        if gap > 5:
            raise SystemExit(f"With {name}, the simulators differ by {gap:.1f} deviations.")
        ours = min(seconds_per_step({**NATIVE, **noise}, 40) for _ in range(2))
        aers = seconds_per_step({**AER, **noise}, 1)
        times = f"{1e3 * ours:,.1f} | {1e3 * aers:,.0f} | {aers / ours:,.0f}×"
        print(f"| {name} | {times} | {TARGET}× | {gap:.1f} deviations |", flush=True)


if __name__ == "__main__":
    main()
