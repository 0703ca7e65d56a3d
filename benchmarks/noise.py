"""A step of a fit with gate noise, on our simulator and on Aer: ``python -m benchmarks.noise``.

Both get the same entry but for its kind, and are timed through the public ``fit``.
"""

import time
from typing import Any

import numpy as np
from sklearn.datasets import make_classification

from benchmarks.report import figure, heading, line, milliseconds, verdict
from qiskit_qnn import QNNClassifier

QUBITS, LAYERS, SHOTS, BATCH_ROWS = 8, 3, 8, 8
TARGET = 100
NOISE: dict[str, dict[str, Any]] = {
    "Depolarising, 1%": {"depolarizing_error": 0.01},
    "FakeFez": {"device": "fake_fez"},
}
NATIVE, AER = {"kind": "native", "sampling": True}, {"kind": "aer"}
X, Y = make_classification(64, QUBITS, n_informative=6, n_classes=QUBITS, random_state=0)


class StepClock:
    """A callback that notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def setup(self, estimator: Any, context: Any) -> None:
        pass

    teardown = on_fit_task_begin = setup

    def on_fit_task_end(self, estimator: Any, context: Any) -> None:
        if context.task_name == "step":
            self.ends.append(time.perf_counter())


def fit(backend: dict[str, Any], steps: int) -> tuple[QNNClassifier, float]:
    """The fitted model, and the median seconds of its steps after the first."""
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
    clock = StepClock()
    model.set_callbacks(clock).fit(X, Y)
    return model, float(np.median(np.diff(clock.ends)))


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
    title = f"A step with gate noise: {QUBITS} qubits, {BATCH_ROWS} rows, {SHOTS} shots"
    heading(title, "Noise", "`native`, ms", "`aer`, ms", "× ours", "Target", "Gap in answers")
    for name, noise in NOISE.items():
        model, ours = fit({**NATIVE, **noise}, 41)
        gap = difference_in_deviations(model, noise)
        if gap > 5:
            raise SystemExit(f"With {name}, the simulators differ by {gap:.1f} deviations.")
        _, aers = fit({**AER, **noise}, 4)
        ratio = f"**{figure(aers / ours)}**", verdict(aers / ours, TARGET)
        line(name, milliseconds(ours), milliseconds(aers), *ratio, f"{gap:.1f} deviations")


if __name__ == "__main__":
    main()
