"""Estimators that a user has subclassed."""

import pickle

import numpy as np
from sklearn.base import clone

from qiskit_qnn import QNNClassifier, load

X = np.random.default_rng(0).normal(size=(20, 2))
y = X[:, 0] > 0


class Frugal(QNNClassifier):
    def __init__(self, depth=1):
        fixed = {"n_qubits": 2, "backend": "sampled", "budget_shots": 5000, "random_state": 0}
        super().__init__(n_layers=depth, **fixed)
        self.depth = depth


def test_keywords_that_a_subclass_fixes_are_obeyed_and_stored(tmp_path):
    model = clone(Frugal(depth=2)).fit(X, y)
    assert (model.n_qubits_, model.n_layers_) == (2, 2)
    assert 0 < model.usage_.shots <= 5000

    model.save(tmp_path / "model.qnn")
    for restored in load(tmp_path / "model.qnn"), pickle.loads(pickle.dumps(model)):
        assert restored.budget_shots == 5000
        np.testing.assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
