from dataclasses import replace

import numpy as np
import pytest

from qiskit_qnn import QNNClassifier, QNNRegressor, textbook_classifier
from qiskit_qnn.backends.protocol import Workspace
from qiskit_qnn.training.planning import make_trainer
from qiskit_qnn.training.scaling import Scaler
from tests.support.reference import TEXTBOOK


def trainer_of(fit, fitted, chunk_rows=None):
    evaluator = fit.backend.compile(fitted.architecture.model.lowered.program, Workspace())
    if chunk_rows:
        evaluator = type(evaluator)(fitted.architecture.model.lowered.program)
        evaluator.chunk_rows = chunk_rows
    return make_trainer(fitted, fit.data, evaluator)


@pytest.mark.parametrize("optimizer", TEXTBOOK["optimizer_runs"]["runs"])
def test_textbook_optimizer_runs(optimizer):
    start, run = TEXTBOOK["cases"][4], TEXTBOOK["optimizer_runs"]["runs"][optimizer]
    fit = textbook_classifier(
        backend="exact",
        optimizer=optimizer,
        epochs=11,
        validation_fraction=0,
        initial_weights=[*np.ravel(start["weights"]), start["bias"]],
    ).plan_fit(start["angles"], start["targets"])
    unscaled = Scaler(np.zeros(4), np.ones(4), 0, -np.inf, np.inf)
    fitted = replace(fit.begin(seed=0), scaler=unscaled)
    trainer, state, losses = trainer_of(fit, fitted), fitted.state, []
    for _ in range(10):
        state, _ = trainer.step(state)
        # With no momentum to look ahead by, a step reports the loss where the weights are.
        losses.append(trainer.step(state._replace(moments=0 * state.moments))[1].loss)
    np.testing.assert_allclose(losses, run["loss_after_each_step"], rtol=0, atol=1e-9)
    expected = [*np.ravel(run["weights"]), run["bias"]]
    np.testing.assert_allclose(state.weights[0], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "estimator",
    [
        QNNClassifier(),
        QNNClassifier(multiclass="ovo", observables=["XZ", "YI"]),
        textbook_classifier(),
        QNNRegressor(),
    ],
    ids=["softmax", "ovo", "textbook", "regression"],
)
def test_a_step_follows_the_slope_of_its_own_loss(estimator):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9, 2)), np.array([0, 0, 1, 1, 1, 2, 2, 2, 2])
    settings = {"optimizer": "sgd", "learning_rate": 1.0, "alpha": 0, "validation_fraction": 0}
    estimator.set_params(backend="exact", n_qubits=2, n_layers=2, **settings)
    fit = estimator.plan_fit(X, y, sample_weight=rng.uniform(0.5, 2, 9))
    fitted = fit.begin(seed=0)
    trainer, state = trainer_of(fit, fitted), fitted.state
    gradient = state.weights - trainer.step(state)[0].weights

    def summed_loss(weights):
        return len(weights) * trainer.step(state._replace(weights=weights))[1].loss

    for _ in range(3):
        nudge = 1e-6 * rng.normal(size=gradient.shape)
        change = summed_loss(state.weights + nudge) - summed_loss(state.weights - nudge)
        assert change / 2 == pytest.approx(np.vdot(gradient, nudge), rel=1e-5)


def test_validation_split_over_calls_finds_the_same_and_is_foreseen():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(70, 2)), np.repeat([0, 1, 2], [10, 20, 40])
    fit = textbook_classifier(backend="exact", multiclass="ovo", epochs=1).plan_fit(X, y)
    fitted, results = fit.begin(seed=0), []
    for chunk_rows in (None, 9):
        trainer, state, reports = trainer_of(fit, fitted, chunk_rows), fitted.state, []
        requests = list(trainer.requests(state))
        while state.steps_left:
            state, report = trainer.step(state)
            reports.append(report)
        weights, closing = trainer.close(state)
        usages = [report.usage for report in [*reports, closing]]
        assert sum(usage.jobs for usage in usages) == len(requests)
        assert sum(usage.circuits for usage in usages) == sum(r.rows for r in requests)
        results.append((weights, [r.validation for r in reports[1:]], len(requests)))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-12)
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-12)
    assert results[1][2] > 2 * results[0][2]
