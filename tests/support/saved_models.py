"""A model of each kind, on made-up rows.

``python -m tests.support.saved_models`` stores those that the current format lacks. Stored files
are never written again: every later release must open them as they are.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qiskit_qnn import QNNClassifier, QNNRegressor, load, save, textbook_classifier
from qiskit_qnn.estimators.saving import with_preprocessor
from qiskit_qnn.storage.archive import FORMAT_VERSION
from qiskit_qnn.tables import TablePreprocessor
from tests.support.backend_objects import noise

FOLDER = Path(__file__).parents[1] / "data" / "models"
SHORT = {"backend": "exact", "max_steps": 8, "random_state": 0}
X = np.sin(np.arange(48.0)).reshape(24, 2) * [1, 50]
Y = np.digitize(X[:, 0], [-0.4, 0.4])
FRAME = pd.DataFrame(X, columns=["length", "mass"])
RAW = FRAME.assign(mass=FRAME["mass"].where(Y != 1), colour=["red", "blue", None] * 8)


def _briefly_on(**entry):
    return {**SHORT, "max_steps": 2, "backend": {"kind": "native", "sampling": True, **entry}}


KINDS = {
    "softmax": lambda: (
        QNNClassifier(class_weight={"b": 2}, **SHORT),
        FRAME,
        np.array(["a", "b", "c"], dtype=object)[Y],
    ),
    "ovo": lambda: (QNNClassifier(multiclass="ovo", encoding="angle", **SHORT), X, 5 - Y),
    "textbook": lambda: (textbook_classifier(**SHORT), X, np.array(["x", "y", "z"])[Y]),
    "own-circuits": lambda: (
        QNNClassifier(
            encoding=zz_feature_map(2),
            ansatz=efficient_su2(2, reps=1),
            observables=["XZ", SparsePauliOp(["YI", "IZ"], [0.5, 2])],
            **SHORT,
        ),
        X,
        Y > 0,
    ),
    # In format 1, the features in this ansatz were weights.
    "features-in-ansatz": lambda: (
        QNNClassifier(
            encoding=(features := zz_feature_map(2)),
            ansatz=efficient_su2(2, reps=1).compose(features),
            n_layers=2,
            **SHORT,
        ),
        X,
        Y,
    ),
    "amplitude": lambda: (QNNClassifier(encoding="amplitude", **SHORT), X, np.eye(3)[Y]),
    "bitstrings": lambda: (
        QNNClassifier(
            encoding=raw_feature_vector(2), ansatz=efficient_su2(1), head="bitstrings", **SHORT
        ),
        X,
        Y > 0,
    ),
    "whole-model": lambda: (
        QNNRegressor(
            encoding=zz_feature_map(2).compose(efficient_su2(2, reps=1)),
            ansatz=None,
            input_params=["x[1]", "x[0]"],
            feature_range=None,
            **SHORT,
        ),
        X,
        X[:, 0],
    ),
    "regressor": lambda: (QNNRegressor(**SHORT), X, X**2),
    "table": lambda: (
        with_preprocessor(
            TablePreprocessor(["length", "mass"], ["colour"]), QNNClassifier(**SHORT)
        ),
        RAW,
        Y,
    ),
    "states": lambda: (
        QNNClassifier(encoding="amplitude", ansatz="qcnn", loss="hinge", frozen="head", **SHORT),
        np.exp(1j * np.hstack([X, X**2])),
        Y > 0,
    ),
    "rehearsed": lambda: (
        QNNClassifier(optimizer="surrogate", n_qubits=2, **_briefly_on(device="fake_manila")),
        X,
        Y,
    ),
    "noise-model": lambda: (
        QNNRegressor(**_briefly_on(noise_model=noise(0.1, gate="cz"))),
        X,
        X[:, 0],
    ),
}


def answers(model, rows):
    estimator = model[-1] if hasattr(model, "steps") else model
    is_classifier = hasattr(estimator, "classes_")
    return {
        "scores": (model.predict_proba if is_classifier else model.predict)(rows).tolist(),
        "labels": model.predict(rows).tolist() if is_classifier else None,
        "steps": estimator.n_iter_,
        "history": estimator.history_,
        "weights": estimator.weights_.tolist(),
    }


if __name__ == "__main__":
    for kind, make in KINDS.items():
        path = FOLDER / f"format-{FORMAT_VERSION}" / f"{kind}.qnn"
        if not path.exists():
            model, rows, y = make()
            save(model.fit(rows, y), path)
            exact = answers(load(path, backend="exact"), rows)
            path.with_suffix(".json").write_text(json.dumps(exact) + "\n")
