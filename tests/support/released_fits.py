"""Fits with every keyword given, so that no change of a default moves the weights they reach."""

import os
from functools import partial

import numpy as np
from sklearn.datasets import load_iris

from qiskit_qnn import QNNClassifier, QNNRegressor

# Parsed from text, so the rows are the same to the last bit on every machine.
X, Y = load_iris(return_X_y=True)

#: Set on the machine that wrote the stored files, it also compares results that rounding can move.
SAME_ARITHMETIC = bool(os.environ.get("SAME_ARITHMETIC"))

_EVERY_KEYWORD = {
    "encoding": "reuploading",
    "ansatz": "linear",
    "feature_range": (0.0, 3.0),
    "n_qubits": 3,
    "n_layers": 2,
    "observables": None,
    "optimizer": "adam",
    "learning_rate": 0.03,
    "momentum": 0.9,
    "batch_size": 25,
    "epochs": 5,
    "max_steps": 1000,
    "shots": None,
    "predict_shots": None,
    "validation_fraction": 0.0,
    "patience": None,
    # In release 0.1 a penalty also brought feature noise to the re-uploading classifier, so only
    # the other models have one.
    "alpha": 0.0,
    "warm_start": False,
    "verbose": 0,
    "random_state": 0,
    "backend": "exact",
    "checkpoint": None,
}
_CLASSIFIER_KEYWORDS = {
    "multiclass": "softmax",
    "protocol": "default",
    "class_weight": None,
    "label_smoothing": 0.1,  # Release 0.1 had no keyword for it.
}
_ANGLES = {"encoding": "angle", "n_qubits": 4}


def starting_weights(shape):
    return (np.arange(np.prod(shape)) * 37 % 101 / 101 - 0.5).reshape(shape)


def _classify(shape, sample_weight=None, **keywords):
    keywords = _EVERY_KEYWORD | _CLASSIFIER_KEYWORDS | keywords
    model = QNNClassifier(initial_weights=starting_weights(shape), **keywords)
    return model.fit(X, Y, sample_weight=sample_weight)


def _regress(shape, **keywords):
    model = QNNRegressor(initial_weights=starting_weights(shape), **_EVERY_KEYWORD | keywords)
    return model.fit(X[:, :2], X[:, 2:])


#: Outside the textbook's protocol, ``batch_size`` divides every model's training rows.
FITS = {
    "softmax-adam": partial(_classify, (1, 60)),
    "ovr-sgd": partial(_classify, (3, 56), multiclass="ovr", optimizer="sgd", learning_rate=0.2),
    "ovo-nesterov": partial(
        _classify, (3, 34), multiclass="ovo", optimizer="nesterov", alpha=1.0, **_ANGLES
    ),
    "separable-adagrad": partial(
        _classify, (1, 60), ansatz="separable", optimizer="adagrad", learning_rate=0.1
    ),
    "textbook": partial(
        _classify,
        (3, 37),
        protocol="textbook",
        feature_range=(0.0, 2 * np.pi),
        ansatz="strongly_entangling",
        n_layers=3,
        multiclass="ovr",
        optimizer="nesterov",
        learning_rate=0.01,
        batch_size=5,
        epochs=2,
        validation_fraction=0.2,
        **_ANGLES,
    ),
    "regressor": partial(_regress, (1, 44), alpha=0.5),
    "patience": partial(
        _classify, (1, 60), validation_fraction=0.2, patience=2, batch_size=30, epochs=100
    ),
    "sample-weights": partial(
        _classify,
        (1, 39),
        sample_weight=1.0 + np.arange(len(Y)) % 4,
        class_weight={0: 1.0, 1: 2.0, 2: 0.5},
        alpha=2.0,
        **_ANGLES,
    ),
}


def fitted_values(model):
    return {"weights": model.weights_.tolist(), "steps": model.n_iter_}
