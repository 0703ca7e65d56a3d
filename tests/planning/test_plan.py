"""What the chosen size and the planned schedule may depend on, and what they may not."""

from contextlib import nullcontext
from unittest.mock import Mock

import joblib
import numpy as np
import pytest
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn import QNNClassifier, QNNRegressor
from qiskit_qnn.backends.native.threads import default_threads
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


@pytest.fixture(params=[1, 16])
def any_cores(request, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: request.param)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    default_threads.cache_clear()
    trials._recent_results.cache_clear()
    yield
    default_threads.cache_clear()


@pytest.mark.parametrize(("n_rows", "is_tried"), [(150, True), (400, False)])
def test_the_cores_have_no_say_in_whether_a_wide_model_is_tried(
    any_cores, monkeypatch, n_rows, is_tried
):
    # The trial would take many seconds, so it is stopped as it begins.
    monkeypatch.setattr(trials, "Trainer", Mock(side_effect=InterruptedError))
    rows = np.random.default_rng(0).normal(size=(n_rows, 2))
    model = QNNClassifier(backend="sampled", ansatz="strongly_entangling", n_qubits=14, n_layers=4)
    with pytest.raises(InterruptedError) if is_tried else nullcontext():
        assert model.estimate(rows, rows[:, 0] > 0).jobs == 8


def test_an_estimate_takes_the_weights_that_its_fit_takes():
    """Weights that hide the wavy part of a boundary change the model, and so its price."""
    wavy = np.sin(3 * X[:, 0]) > 0
    weights = np.where(np.abs(X[:, 0]) < 1, 1, 1e-4)
    model = QNNClassifier(backend="sampled", n_qubits=2, random_state=0)
    estimate = model.estimate(X, wavy, sample_weight=weights)
    assert estimate == model.fit(X, wavy, sample_weight=weights).usage_
    assert estimate != model.estimate(X, wavy)
