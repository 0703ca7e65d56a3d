"""What is particular to SPSA and L-BFGS. The estimators' tests run every optimizer."""

import numpy as np
import pytest
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from scipy.optimize import minimize
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score

from qiskit_qnn import QNNClassifier, QNNRegressor
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer

X, y = load_wine(return_X_y=True)
SMALL = {"backend": "exact", "n_qubits": 2, "n_layers": 1, "random_state": 0}


def loss_and_gradient(weights, **keywords):
    """Of the penalised loss on all rows, read off a step of plain gradient descent."""
    descent = {"optimizer": "sgd", "learning_rate": 1.0, "batch_size": len(X)}
    model = QNNRegressor(initial_weights=weights, **descent, **SMALL, **keywords)
    problem, state = model._plan_fit(X, y).begin(seed=0)
    stepped = Trainer(problem, problem.compile(Run())).step(state)
    penalty = problem.penalty @ weights**2 / 2
    return stepped.history[0]["loss"] + penalty, weights - stepped.weights[0]


def test_lbfgs_takes_scipys_own_steps():
    model = QNNRegressor(optimizer="lbfgs", alpha=2.0, **SMALL)
    start = model._plan_fit(X, y).begin(seed=0)[1].weights[0]
    expected = minimize(
        lambda weights: loss_and_gradient(weights, alpha=2.0),
        start,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 15},
    )
    model.set_params(max_steps=expected.nfev).fit(X, y)
    np.testing.assert_allclose(model.weights_[0], expected.x, atol=1e-8)


def test_lbfgs_ends_when_it_has_converged_and_restarts_for_a_new_penalty():
    model = QNNRegressor(optimizer="lbfgs", alpha=2.0, max_steps=5000, warm_start=True, **SMALL)
    for alpha in (2.0, 20.0):
        assert model.set_params(alpha=alpha).fit(X, y).usage_.jobs < 5000
        assert np.abs(loss_and_gradient(model.weights_[0], alpha=alpha)[1]).max() < 1e-3


def test_lbfgs_plans_no_more_steps_for_many_rows():
    model = QNNRegressor(optimizer="lbfgs", alpha=2.0, initial_slopes=0.3, **SMALL)
    for n_rows, n_steps in [(200, 175), (2000, 400), (5000, 400)]:
        rows = np.random.default_rng(0).normal(size=(n_rows, 2))
        settings = model._plan_fit(rows, rows[:, 0]).begin(seed=0)[0].setup.settings
        assert (settings.batch_size, settings.max_steps) == (n_rows, n_steps)


def test_lbfgs_refuses_a_loss_that_changes_from_step_to_step():
    with pytest.raises(ConfigError, match="'sampled' has shot noise"):
        QNNClassifier(optimizer="lbfgs", backend="sampled").fit(X, y)
    with pytest.raises(ConfigError, match="can't do partial_fit"):
        QNNClassifier(optimizer="lbfgs", backend="exact").partial_fit(X, y)


def test_spsa_runs_two_circuits_a_row_and_shifts_no_gate():
    model = QNNClassifier(optimizer="spsa", backend="sampled", batch_size=89, max_steps=3, shots=64)
    usage = model.fit(X, y).usage_
    assert (usage.jobs, usage.circuits, usage.shots) == (3, 3 * 2 * 89, 3 * 2 * 89 * 64)


def test_spsa_estimates_the_gradient_without_bias():
    model = QNNRegressor(optimizer="spsa", alpha=0, batch_size=len(X), momentum=0, **SMALL)
    problem, state = model._plan_fit(X, y).begin(seed=0)
    trainer, draws = Trainer(problem, problem.compile(Run())), 1000
    estimates = np.array(
        [
            trainer.step(state._replace(updates=state.updates + draw)).optimizer["mean"][0]
            for draw in range(draws)
        ]
    )
    error = estimates.mean(axis=0) - loss_and_gradient(state.weights[0], alpha=0)[1]
    assert (np.abs(error) < 4.5 * estimates.std(axis=0) / np.sqrt(draws)).all()


def test_a_short_spsa_fit_gets_most_of_the_way():
    def losses(**keywords):
        circuits = {"encoding": zz_feature_map(3, reps=1), "ansatz": real_amplitudes(3)}
        vqc = {"head": "bitstrings", "feature_range": (0, 1), "n_layers": 1, "alpha": 0}
        model = QNNClassifier(backend="exact", **circuits, **vqc, **keywords)
        history = model.fit(X[:, [0, 6, 12]], y == 0).history_
        return history[0]["loss"], history[-1]["loss"]

    fits = [losses(optimizer="spsa", max_steps=50, random_state=seed) for seed in range(5)]
    (start, end), best = np.mean(fits, axis=0), losses(optimizer="lbfgs", random_state=0)[1]
    assert start - end > 0.75 * (start - best)


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov"])
def test_a_strong_penalty_does_not_make_plain_descent_diverge(optimizer):
    model = QNNClassifier(optimizer=optimizer, alpha=1e5, max_steps=200, **SMALL).fit(X, y)
    assert np.abs(model.weights_).max() < 10


@pytest.mark.parametrize(
    ("optimizer", "backend"), [("lbfgs", "exact"), ("spsa", "exact"), ("spsa", "sampled")]
)
def test_the_chosen_settings_learn(optimizer, backend):
    model = QNNClassifier(optimizer=optimizer, backend=backend, random_state=0)
    assert cross_val_score(model, X, y, cv=2).mean() > 0.85
