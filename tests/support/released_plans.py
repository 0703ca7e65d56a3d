"""Seeded work that leaves settings to the package, with the plans and weights that it reached.

Unlike the fits in ``released_fits``, these follow the defaults and the way that shots are drawn.
After changing either on purpose, record the cases that it moves again:

    python -m tests.support.released_plans NAME...

Only the public API is used, so that the same calls serve every release.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import load_breast_cancer, load_wine

from qiskit_qnn import QNNClassifier, QNNRegressor, crossval, textbook_classifier
from qiskit_qnn.experiments import estimate_grid
from tests.support.released_fits import X, Y

FOLDER = Path(__file__).parents[1] / "data" / "plans"

_IRIS = X[::2], Y[::2]
#: Few rows, so that the trials that choose the size are quick.
_FEW = X[::5], Y[::5]
_PETALS = X[::5, 2:], Y[::5]
_WIDTHS = X[::2, :3], X[::2, 3]
_SKEWED = np.exp(2 * X[::2, :3] - X[::2, :3].mean(axis=0)).round(3), np.exp(3 * X[::2, 3]).round(3)
_WINE = load_wine(return_X_y=True)
_CANCER = tuple(array[::20] for array in load_breast_cancer(return_X_y=True))
_WIDE = _CANCER[0][:, :14], _CANCER[1]

_SETTINGS = (
    "optimizer",
    "n_qubits",
    "n_layers",
    "n_iter",
    "max_steps",
    "epochs",
    "batch_size",
    "shots",
    "learning_rate",
    "momentum",
    "validation_fraction",
    "alpha",
    "initial_slopes",
    "feature_noise",
)
_COSTS = ("jobs", "circuits", "shots", "overhead_seconds", "execution_seconds")


def _cost(usage):
    return {name: getattr(usage, name) for name in _COSTS}


def _outcome(model, X, steps_before=0, **plan):
    """A case's ``plan`` is what was decided and spent, and its ``numbers`` are what was learnt."""
    plan |= {name: getattr(model, f"{name}_") for name in _SETTINGS}
    plan |= {"usage": _cost(model.usage_), "prediction": _cost(model.estimate(X[:4]))}
    predict = getattr(model, "predict_proba", model.predict)
    numbers = {"weights": model.weights_.tolist(), "predictions": predict(X[:4]).tolist()}
    numbers["first_loss"] = model.history_[steps_before]["loss"]
    return {"plan": plan, "numbers": numbers}


def _fit(kind, rows, backend, **keywords):
    model = kind(backend=backend, random_state=0, **keywords)
    estimate = _cost(model.estimate(*rows))
    return _outcome(model.fit(*rows), rows[0], estimate=estimate)


_classify = partial(_fit, QNNClassifier)
_regress = partial(_fit, QNNRegressor)
_textbook = partial(_fit, textbook_classifier)


def _estimate(kind, rows, backend, **keywords):
    model = kind(backend=backend, random_state=0, **keywords)
    return {"plan": _cost(model.estimate(*rows, predict_rows=20)), "numbers": {}}


def _warm_start(backend, rows=_FEW, **keywords):
    model = QNNClassifier(backend="exact", max_steps=20, random_state=0).fit(*_FEW)
    model.set_params(**{"warm_start": True, "backend": backend, "max_steps": None} | keywords)
    estimate = _cost(model.estimate(*rows))
    return _outcome(model.fit(*rows), X, steps_before=20, estimate=estimate)


def _partial_fits(backend):
    model = QNNClassifier(backend=backend, n_qubits=2, random_state=0)
    for start in range(3):
        model.partial_fit(X[start::5], Y[start::5], classes=[0, 1, 2])
    return _outcome(model, X)


def _grid(model, grid, rows):
    keywords = {"folds": 2, "random_state": 0}
    table = crossval(
        model, *rows, grid, scoring="neg_log_loss", baselines=False, n_jobs=1, **keywords
    )
    plan = {"shots": table["shots"].tolist()}
    plan["estimate"] = _cost(estimate_grid(model, *rows, grid, **keywords))
    return {"plan": plan, "numbers": {"scores": [list(row) for row in table["scores"]]}}


_OWN = {
    "encoding": zz_feature_map(2),
    "ansatz": efficient_su2(2, reps=1),
    "observables": ["XZ", SparsePauliOp(["YI", "IZ"], [0.5, 2])],
}
_VQC = {"encoding": zz_feature_map(2), "ansatz": real_amplitudes(2, reps=1), "head": "bitstrings"}
_SMALL = {"n_qubits": 2, "n_layers": 2}
_CONES = {"encoding": "angle", "n_layers": 2}
_SIZES = {"n_layers": [1, 2]}

#: The rehearsal as it was released.
_CALIBRATED = {"kind": "native", "sampling": True, "device": "fake_fez", "noise": "calibration"}

CASES = {
    "exact-classifier": partial(_classify, _IRIS, "exact"),
    "exact-regressor": partial(_regress, _WIDTHS, "exact"),
    "exact-wine": partial(_classify, _WINE, "exact", max_steps=30),
    "exact-heavy-tails": partial(_regress, _SKEWED, "exact", max_steps=30),
    **{
        f"exact-{name}": partial(_classify, _FEW, "exact", optimizer=name, max_steps=steps)
        for name, steps in {
            "adam": 20,
            "sgd": 20,
            "nesterov": 20,
            "adagrad": 20,
            "spsa": 20,
            "lbfgs": 8,
            "gauss_newton": 3,
        }.items()
    },
    "exact-ovo": partial(_classify, _IRIS, "exact", multiclass="ovo", epochs=4, **_SMALL),
    "exact-patience": partial(_classify, _IRIS, "exact", patience=2, feature_noise=0.1, **_SMALL),
    "exact-textbook": partial(_textbook, _FEW, "exact", epochs=2),
    "exact-amplitude": partial(_classify, _FEW, "exact", encoding="amplitude", max_steps=20),
    "exact-own-circuits": partial(_classify, _PETALS, "exact", max_steps=20, **_OWN),
    "exact-bitstrings": partial(_classify, _PETALS, "exact", max_steps=20, **_VQC),
    "exact-light-cones": partial(_classify, _CANCER, "exact", max_steps=5, **_CONES),
    "exact-warm-start": partial(_warm_start, "exact"),
    "exact-warm-start-new-rows": partial(_warm_start, "exact", _IRIS, max_steps=10),
    "exact-partial-fit": partial(_partial_fits, "exact"),
    "exact-grid": partial(_grid, QNNClassifier(backend="exact", max_steps=20), _SIZES, _IRIS),
    "exact-textbook-grid": partial(
        _grid, textbook_classifier(backend="exact", epochs=2), _SIZES, _FEW
    ),
    "sampled-classifier": partial(_classify, _IRIS, "sampled"),
    "sampled-regressor": partial(_regress, _WIDTHS, "sampled"),
    "sampled-adam": partial(_classify, _FEW, "sampled", optimizer="adam", **_SMALL),
    "sampled-spsa": partial(_classify, _FEW, "sampled", optimizer="spsa", max_steps=8),
    "sampled-small-batches": partial(_classify, _FEW, "sampled", batch_size=3, max_steps=5),
    "sampled-ovr": partial(_classify, _FEW, "sampled", multiclass="ovr", max_steps=2, **_SMALL),
    "sampled-textbook": partial(_textbook, _FEW, "sampled", max_steps=3, shots=64),
    "sampled-budget": partial(_classify, _FEW, "sampled", budget_shots=20_000),
    "sampled-budget-adam": partial(
        _classify, _FEW, "sampled", budget_shots=20_000, optimizer="adam"
    ),
    "sampled-own-circuits": partial(_classify, _PETALS, "sampled", max_steps=2, **_OWN),
    "sampled-bitstrings": partial(_classify, _PETALS, "sampled", max_steps=2, **_VQC),
    "sampled-light-cones": partial(
        _classify, _WIDE, "sampled", optimizer="adam", max_steps=2, batch_size=4, **_CONES
    ),
    "sampled-warm-start": partial(_warm_start, "sampled"),
    "sampled-partial-fit": partial(_partial_fits, "sampled"),
    "sampled-grid": partial(
        _grid, QNNClassifier(backend="sampled", optimizer="adam", max_steps=3), _SIZES, _FEW
    ),
    "sampled-wine-estimate": partial(_estimate, QNNClassifier, _WINE, "sampled"),
    "sampled-textbook-estimate": partial(_estimate, textbook_classifier, _IRIS, "sampled"),
    "fake_fez-classifier": partial(_classify, _FEW, _CALIBRATED, **_SMALL),
    "fake_fez-adam": partial(_classify, _FEW, _CALIBRATED, optimizer="adam", max_steps=3, **_SMALL),
    "fake_fez-budget": partial(_classify, _FEW, _CALIBRATED, budget_seconds=8, **_SMALL),
    "fake_fez-own-circuits": partial(_classify, _PETALS, _CALIBRATED, max_steps=2, **_OWN),
    "fake_fez-warm-start": partial(_warm_start, _CALIBRATED, max_steps=2),
    "fake_fez-classifier-estimate": partial(_estimate, QNNClassifier, _IRIS, "fake_fez"),
    "fake_fez-regressor-estimate": partial(_estimate, QNNRegressor, _WIDTHS, "fake_fez"),
    "fake_fez-budget-estimate": partial(
        _estimate, QNNClassifier, _IRIS, "fake_fez", budget_shots=30_000
    ),
}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:]:
        (FOLDER / f"{name}.json").write_text(json.dumps(CASES[name]()) + "\n")
