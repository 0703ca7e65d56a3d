from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn import QNNClassifier, QNNRegressor, textbook_classifier
from qiskit_qnn.arrays import matvec
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.model.scaling import Scaler
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.measuring import Meter, Validation
from qiskit_qnn.training.optimizers.protocol import Query
from tests.support.reference import TEXTBOOK


def begun(fit, chunk_rows=None, **setup):
    """The fit's trainer and first state, with these changes to its setup."""
    problem, state = fit.begin(seed=0)
    problem = replace(problem, setup=replace(problem.setup, **setup))
    evaluator = problem.compile(Run())
    if chunk_rows:
        evaluator.chunk_rows = chunk_rows
    return Trainer(problem, evaluator), state


def next_loss(trainer, state):
    return trainer.step(state._replace(history=state.records)).history[-1]["loss"]


@pytest.mark.parametrize("optimizer", TEXTBOOK["optimizer_runs"]["runs"])
def test_textbook_optimizer_runs(optimizer):
    start, run = TEXTBOOK["cases"][4], TEXTBOOK["optimizer_runs"]["runs"][optimizer]
    fit = textbook_classifier(
        backend="exact",
        optimizer=optimizer,
        epochs=11,
        validation_fraction=0,
        initial_weights=[*np.ravel(start["weights"]), start["bias"]],
    )._plan_fit(start["angles"], start["targets"])
    unscaled = Scaler(np.zeros(4), np.ones(4), 0, -np.inf, np.inf)
    (trainer, state), losses = begun(fit, scaler=unscaled), []
    for _ in range(10):
        state = trainer.step(state)
        # With no momentum to look ahead by, a step reports the loss where the weights are.
        at_rest = {name: 0 * array for name, array in state.optimizer.items()}
        losses.append(next_loss(trainer, state._replace(optimizer=at_rest)))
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
    fit = estimator._plan_fit(X, y, sample_weight=rng.uniform(0.5, 2, 9))
    trainer, state = begun(fit)
    gradient = state.weights - trainer.step(state).weights

    def summed_loss(weights):
        return len(weights) * next_loss(trainer, state._replace(weights=weights))

    for _ in range(3):
        nudge = 1e-6 * rng.normal(size=gradient.shape)
        change = summed_loss(state.weights + nudge) - summed_loss(state.weights - nudge)
        assert change / 2 == pytest.approx(np.vdot(gradient, nudge), rel=1e-5)


def test_validation_split_over_calls_finds_the_same_and_is_foreseen():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(70, 2)), np.repeat([0, 1, 2], [10, 20, 40])
    fit = textbook_classifier(backend="exact", multiclass="ovo", epochs=1)._plan_fit(X, y)
    results = []
    for chunk_rows in (None, 9):
        trainer, state = begun(fit, chunk_rows)
        planned = trainer.price(state)
        while state.steps_left:
            state = trainer.step(state)
        state = trainer.finish(state)
        assert state.usage == planned
        scores = [(step["validation_score"], step["validation_loss"]) for step in state.history]
        results.append((state.result, scores, planned.jobs))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-12)
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-12)
    assert results[1][2] > 2 * results[0][2]


def test_a_jacobian_at_two_points_matches_finite_differences():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9, 2)), np.array([0, 0, 1, 1, 1, 2, 2, 2, 2])
    observables = ["XZ", SparsePauliOp(["YI", "IZ"], [0.5, 2])]
    estimator = QNNClassifier(
        backend="exact", n_qubits=2, multiclass="ovo", observables=observables
    )
    problem, state = estimator._plan_fit(X, y).begin(seed=0)
    model = problem.setup.architecture.model
    evaluator = problem.backend.compile(model.lowered.program, Run())
    query = Query([state.weights, -state.weights], state.positions, "jacobian", 0, 0)
    active, nothing_due = state.remaining > 0, Validation(state.weights, state.unscored)
    answer = Meter(model, problem.batcher, evaluator, 99).answer(
        query, active, nothing_due, rng, ""
    )

    def outputs(angles):
        values = evaluator.evaluate(angles, Request(len(angles)), rng).values
        return model.lowered.observables.outputs(values)

    assert answer.usage.jobs == 1
    for measured in answer.measurements:
        real = measured.rows.real
        angles = model.lowered.angles(
            measured.rows.features, model.split(measured.weights)[0]
        ).angles
        nudge = 1e-6 * rng.normal(size=angles[real].shape)
        change = (outputs(angles[real] + nudge) - outputs(angles[real] - nudge)) / 2
        np.testing.assert_allclose(measured.outputs[real], outputs(angles[real]), atol=1e-12)
        np.testing.assert_allclose(matvec(measured.jacobian[real], nudge), change, atol=1e-12)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
def test_a_rough_price_is_near_the_full_one(backend):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 2)), np.repeat([0, 1, 2], [40, 60, 100])
    estimator = QNNClassifier(
        backend=backend, multiclass="ovo", epochs=9, batch_size=8, validation_fraction=0.3
    )
    trainer, state = begun(estimator.set_params(n_qubits=2, n_layers=1)._plan_fit(X, y))
    rough, full = trainer.rough_price(state), trainer.price(state)
    assert rough.circuits == pytest.approx(full.circuits, rel=0.1)
    assert rough.shots == pytest.approx(full.shots, rel=0.1)


@pytest.mark.parametrize(("steps", "is_told"), [(100, False), (10**8, True)])
def test_a_long_exact_fit_says_so_before_its_first_step(caplog, monkeypatch, steps, is_told):
    rng = np.random.default_rng(0)
    estimator = QNNClassifier(backend="exact", n_qubits=4, n_layers=3, max_steps=steps)
    monkeypatch.setattr("qiskit_qnn.estimators.fit.train", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        estimator.fit(rng.normal(size=(40, 2)), np.arange(40) % 2)
    assert ("will take roughly" in caplog.text) == is_told
