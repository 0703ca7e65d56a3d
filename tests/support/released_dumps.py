"""Estimators and pipelines as users pickle them, and what they answered then.

``python -m tests.support.released_dumps tests/data/dumps/format-N`` stores those that the folder
lacks. Stored files are never written again: every later release must open them as they are.
"""

import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qiskit_qnn import QNNClassifier, QNNRegressor, load, textbook_classifier
from tests.support.released_fits import X, Y

FOLDER = Path(__file__).parents[1] / "data" / "dumps"

_SHORT = {"backend": "exact", "max_steps": 6, "random_state": 0}
_FRAME = pd.DataFrame(X[::3], columns=["a", "b", "c", "d"])
_NAMES = np.array(["x", "y", "z"], dtype=object)[Y[::3]]
_HEAVY = (np.exp(np.linspace(0, 2, 60) ** 3)[:, None] * [1, -1] + X[:60, :2]).round(2)
_RAW = pd.DataFrame({"length": [0.5, None, -0.5], "mass": [1, 2, None], "colour": ["red"] * 3})


class OwnClassifier(QNNClassifier):
    """A user's subclass, with an attribute of its own."""

    def fit(self, X, y):
        self.rows_ = len(X)
        return super().fit(X, y)


class Dump(NamedTuple):
    #: Given the rows and their targets, it returns the model to be pickled.
    make: Callable
    data: tuple = (X[::5], Y[::5])


def _fitted(model):
    return lambda rows, y: clone(model).fit(rows, y)


def _used(model):
    """Fit the model and use it, which fills every cache that it has."""

    def make(rows, y):
        used = clone(model).fit(rows, y)
        used.predict(rows), used.estimate(rows), used.circuit_, used.head_
        used.bound_circuit(rows[0])
        return used

    return make


def _edited(rows, y):
    model = QNNClassifier(**_SHORT).fit(rows, y)
    model.weights_[0, :3] = 0.5
    return model.set_params(predict_shots=7)


_OWN = {
    "encoding": zz_feature_map(2),
    "ansatz": efficient_su2(2, reps=1),
    "observables": ["XZ", SparsePauliOp(["YI", "IZ"], [0.5, 2])],
}
_BITSTRINGS = {"encoding": "amplitude", "head": "bitstrings"}
_REHEARSED = {"backend": "fake_fez", "n_qubits": 2, "max_steps": 2}
_OBJECTS = {
    "backend": {"kind": "native", "threads": 1},
    "class_weight": {0: 2.0},
    "random_state": np.random.RandomState(0),
}

DUMPS = {
    "pipeline": Dump(_fitted(make_pipeline(StandardScaler(), PCA(2), QNNClassifier(**_SHORT)))),
    "classifier": Dump(_fitted(QNNClassifier(patience=3, **_SHORT)), (_FRAME, _NAMES)),
    "regressor": Dump(_fitted(QNNRegressor(**_SHORT)), (X[::3, :2], X[::3, 2:])),
    "heavy-tails": Dump(_fitted(QNNRegressor(**_SHORT)), (_HEAVY, _HEAVY[:, 0] ** 2)),
    "unfitted": Dump(lambda *_: QNNClassifier(n_layers=2, **_SHORT)),
    "own-circuits": Dump(_used(QNNClassifier(**_OWN, **_SHORT)), (X[::5, 2:], Y[::5])),
    "predicted": Dump(_used(QNNClassifier(multiclass="ovo", n_qubits=2, **_SHORT))),
    "bitstrings": Dump(_used(QNNClassifier(**_BITSTRINGS, **_SHORT)), (X[::5], np.eye(3)[Y[::5]])),
    "textbook": Dump(_used(textbook_classifier(**_SHORT))),
    "rehearsed": Dump(_used(QNNClassifier(**_SHORT | _REHEARSED))),
    "objects-as-keywords": Dump(_fitted(QNNClassifier(**_SHORT | _OBJECTS))),
    "edited": Dump(_edited),
    "subclass": Dump(_fitted(OwnClassifier(**_SHORT))),
    "search": Dump(_fitted(GridSearchCV(QNNClassifier(**_SHORT), {"n_layers": [1, 2]}, cv=2))),
    "table": Dump(
        lambda *_: load(FOLDER.parent / "models" / "format-2" / "table.qnn"), (_RAW, np.arange(3))
    ),
}


def estimator_in(model):
    return model[-1] if hasattr(model, "steps") else getattr(model, "best_estimator_", model)


def answers(model, rows):
    """What a model says of itself and of these rows, as plain data. It is left on ``exact``."""
    estimator = estimator_in(model)
    said = {"keywords": {k: v for k, v in estimator.get_params().items() if _is_plain(v)}}
    said["own"] = getattr(estimator, "rows_", None)
    if hasattr(estimator, "weights_"):
        estimator.set_params(backend="exact")
        scores = getattr(model, "predict_proba", model.predict)(rows)[:5]
        said |= {"scores": scores.tolist(), "weights": estimator.weights_.tolist()}
        said |= {"history": estimator.history_, "shots": estimator.usage_.shots}
    return json.loads(json.dumps(said))


def _is_plain(value):
    return value is None or isinstance(value, str | int | float | tuple)


def store_missing(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (make, (rows, y)) in DUMPS.items():
        if not (path := folder / f"{name}.joblib").exists():
            model = make(rows, y)
            joblib.dump(model, path, compress=3)
            if name in ("pipeline", "own-circuits"):
                path.with_suffix(".pickle").write_bytes(pickle.dumps(model))
            path.with_suffix(".json").write_text(json.dumps(answers(model, rows)) + "\n")


if __name__ == "__main__":
    # Under its own name, as the tests import it, because a dump records the path of a subclass.
    from tests.support import released_dumps

    released_dumps.store_missing(Path(sys.argv[1]).absolute())
