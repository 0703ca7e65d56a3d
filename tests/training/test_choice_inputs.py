"""What the chosen size and the planned schedule may depend on, and what they may not."""

import numpy as np
import pytest
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn import QNNClassifier, QNNRegressor
from qiskit_qnn.planning import trials

X = np.random.default_rng(0).normal(size=(60, 2))
y = X[:, 0] > 0


@pytest.mark.parametrize("estimator", [QNNClassifier, QNNRegressor])
@pytest.mark.parametrize(
    ("observables", "width"),
    [(["ZII", "IZZ"], 3), (SparsePauliOp(["ZIII", "IIZZ"]), 4), ("ZIIIX", 5)],
)
def test_observables_set_the_width_of_every_candidate(estimator, observables, width):
    model = estimator(observables=observables, backend="exact", max_steps=1).fit(X, y)
    assert model.n_qubits_ == width
    assert model.trial_score_ is not None


def test_a_head_of_bitstrings_gets_an_outcome_for_each_class():
    model = QNNClassifier(head="bitstrings", backend="exact", max_steps=1)
    assert model.fit(X[:36], np.arange(36) % 18).predict_proba(X).shape == (60, 18)


def test_a_plan_does_not_depend_on_what_was_planned_before():
    def jobs(slopes):
        size = {"n_qubits": 2, "n_layers": 3, "alpha": 0.01}
        model = QNNRegressor(backend="sampled", initial_slopes=slopes, **size)
        return model.estimate(X, np.sin(3 * X[:, 0])).jobs

    in_turn = [jobs(0.05), jobs(2.0)]
    trials._recent_results.cache_clear()
    assert in_turn[1] == jobs(2.0) != in_turn[0]
