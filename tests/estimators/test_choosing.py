"""The model that a fit chooses: what decides it, and what doesn't."""

import subprocess
import sys

import numpy as np
import pytest
from qiskit.circuit.library import real_amplitudes, z_feature_map
from sklearn.datasets import load_digits

from benchmarks import synthetic
from qiskit_qnn import QNNClassifier, load, textbook_classifier
from qiskit_qnn.planning import trials
from qiskit_qnn.planning.folds import thinned
from qiskit_qnn.planning.trials import Race


def exact(**keywords):
    return QNNClassifier(**{"backend": "exact", "max_steps": 1, "random_state": 0, **keywords})


def chosen(model):
    return model.n_qubits_, model.n_layers_, model.alpha_, model.initial_slopes_, model.trial_score_


@pytest.fixture
def trials_run(monkeypatch):
    """The trials that are run from now on, with none cached."""
    calls, run = [], Race._try
    monkeypatch.setattr(Race, "_try", lambda *call: calls.append(call) or run(*call))
    trials._recent_results.cache_clear()
    return calls


def test_easy_data_gets_the_smallest_circuit(iris):
    model = exact().fit(*iris)
    assert (model.n_qubits_, model.n_layers_) == (4, 2)
    assert 0.9 < model.trial_score_ <= 1


@pytest.mark.slow
def test_ten_classes_get_a_wide_and_shallow_circuit():
    model = exact().fit(*load_digits(return_X_y=True))
    assert (model.n_qubits_, model.n_layers_) == (8, 2)


def test_the_backend_the_seed_and_the_schedule_have_no_say(iris):
    first = chosen(exact().fit(*iris))
    trials._recent_results.cache_clear()
    other = exact(backend="sampled", random_state=1, optimizer="spsa", max_steps=2, batch_size=7)
    assert chosen(other.fit(*iris)) == first


@pytest.mark.slow
def test_another_process_with_other_threads_chooses_the_same(iris, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = (
        "from sklearn.datasets import load_iris; from qiskit_qnn import QNNClassifier;"
        "model = QNNClassifier(backend='exact', max_steps=1).fit(*load_iris(return_X_y=True));"
        "print(model._fitted.setup.trial)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str(exact().fit(*iris)._fitted.setup.trial)


def test_an_estimate_and_its_fit_share_their_trials_and_obey_what_is_given(iris, trials_run):
    model = exact(backend="sampled", n_qubits=2, n_layers=1)
    estimate, n_trials = model.estimate(*iris), len(trials_run)
    assert model.fit(*iris).usage_ == estimate
    assert len(trials_run) == n_trials > 0
    assert {design.size for _, design, _ in trials_run} == {(1, 2)}


@pytest.mark.parametrize(
    ("model", "n_rows"),
    [
        (exact(n_qubits=4, n_layers=2, alpha=1.0, initial_slopes=0.3), 150),
        (exact(n_qubits=18, ansatz="strongly_entangling", batch_size=2), 150),
        (exact(), 3),
        (textbook_classifier(backend="exact", max_steps=1), 150),
    ],
    ids=["all is given", "too wide", "too few rows", "textbook"],
)
def test_where_no_trial_is_made(iris, trials_run, model, n_rows):
    rows = slice(None, None, 150 // n_rows)
    assert model.fit(iris[0][rows], iris[1][rows]).trial_score_ is None
    assert not trials_run


def test_ones_own_circuits_are_taken_as_written_and_only_the_penalty_is_chosen(iris, trials_run):
    model = exact(encoding=z_feature_map(4, reps=1), ansatz=real_amplitudes(4, reps=1)).fit(*iris)
    assert {design.size for _, design, _ in trials_run} == {(1, 4)}
    assert model.alpha_ in {design.alpha for _, design, _ in trials_run} != {model.alpha_}


def test_a_model_that_trains_on_keeps_its_choice(iris, trials_run):
    X, y = iris
    model = exact(n_qubits=2, n_layers=1, feature_noise=0.1).fit(X, y)
    before, n_trials = chosen(model), len(trials_run)
    model.save("m.qnn")
    model = load("m.qnn").set_params(warm_start=True, n_layers=None, feature_noise=None)
    assert chosen(model.fit(X[::2], y[::-2]).partial_fit(X[:60], y[:60])) == before
    assert (model.feature_noise_, len(trials_run)) == (0.1, n_trials)


def test_the_penalty_and_the_noise_are_set_apart(iris):
    size = {"n_qubits": 2, "n_layers": 1, "initial_slopes": 0.3}
    assert exact(alpha=3.0, **size).fit(*iris).feature_noise_ == 0
    noisy = exact(alpha=0.0, feature_noise=0.5, **size).fit(*iris)
    assert noisy.history_[0]["loss"] != exact(alpha=0.0, **size).fit(*iris).history_[0]["loss"]
    assert noisy.set_params(optimizer="lbfgs").fit(*iris).feature_noise_ == 0


def test_initial_weights_set_the_size_that_was_left_out(iris):
    weights = exact(n_qubits=6, n_layers=5, alpha=1.0, initial_slopes=0.3).fit(*iris).weights_
    model = exact(initial_weights=weights, learning_rate=1e-12).fit(*iris)
    np.testing.assert_allclose(model.weights_, weights, atol=1e-9)


def test_a_large_tables_sample_keeps_every_rare_row_and_each_classes_weight():
    X, _ = synthetic.linear(np.random.default_rng(0), 100_000, 1, 0)
    y = np.arange(len(X)) < 50
    sample = thinned(exact()._plan_fit(X, y).data)
    assert len(sample.X) == pytest.approx(8000, rel=0.05)
    assert sample.y.sum() == 50
    np.testing.assert_allclose(np.bincount(sample.y, sample.weights), np.bincount(y), rtol=0.05)
