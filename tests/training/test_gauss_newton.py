"""The Gauss-Newton optimizer, and the planning of its steps."""

import numpy as np
import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from scipy.optimize import approx_fprime
from sklearn.datasets import load_digits, load_iris, load_wine, make_blobs
from sklearn.metrics import log_loss

from qiskit_qnn import QNNClassifier, QNNRegressor, load, textbook_classifier
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.planning import plan as planning
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.optimizers.gauss_newton import GaussNewton
from qiskit_qnn.training.optimizers.local_model import Anchor, LocalModel

X, y = load_iris(return_X_y=True)
SMALL = {"optimizer": "gauss_newton", "n_layers": 2, "alpha": 1.0, "random_state": 0}


def classifier(**keywords):
    return QNNClassifier(**{"backend": "sampled", "n_qubits": 4, **SMALL, **keywords})


def nonlinear_ansatz():
    w, circuit = ParameterVector("w", 4), QuantumCircuit(4)
    for qubit in range(4):
        circuit.ry(w[qubit] * w[qubit - 1] + w[qubit].sin(), qubit)
    circuit.crx(w[0], 2, 3)
    return circuit


@pytest.mark.parametrize("backend", ["exact", "sampled"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"multiclass": "ovo", "epochs": 3, "batch_size": 60},
        {"multiclass": "ovr", "encoding": "angle", "ansatz": "strongly_entangling"},
        {"ansatz": nonlinear_ansatz(), "observables": ["IIXZ", "YZII", "ZIII", "IIIZ"]},
        {
            "encoding": zz_feature_map(4, reps=1),
            "ansatz": real_amplitudes(4),
            "feature_range": (0, 1),
        },
    ],
    ids=["default", "ovo", "angle", "nonlinear", "own circuits"],
)
def test_it_trains_every_kind_of_model_and_spends_its_estimate(backend, keywords):
    model = classifier(backend=backend, max_steps=6, shots=16, **keywords)
    # With so few shots, one fit's score varies by about 3 points from seed to seed.
    seeds = range(5 if backend == "sampled" else 1)
    assert np.mean([model.set_params(random_state=s).fit(X, y).score(X, y) for s in seeds]) > 0.9
    assert model.usage_ == model.estimate(X, y)
    assert model.usage_.jobs == model.n_iter_ == 6


def test_it_trains_the_regressor_and_the_textbooks_head():
    targets = np.column_stack([np.sin(X[:, 2]), X[:, 0] * X[:, 3]])
    regressor = QNNRegressor(backend="sampled", n_qubits=3, **SMALL).fit(X, targets)
    assert regressor.score(X, targets) > 0.9
    textbook = textbook_classifier(optimizer="gauss_newton", backend="exact", batch_size=None)
    assert textbook.set_params(epochs=8, random_state=0).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize(
    "keywords",
    [{}, {"ansatz": nonlinear_ansatz()}, {"encoding": "amplitude", "n_qubits": 2}],
    ids=["default", "nonlinear", "amplitude"],
)
def test_a_step_ends_at_the_minimum_of_the_plainly_written_local_model(monkeypatch, keywords):
    problem, state = classifier(max_steps=3, shots=16, **keywords)._plan_fit(X, y).begin(seed=0)
    seen, update = [], GaussNewton.update
    monkeypatch.setattr(GaussNewton, "update", lambda *a: seen.extend(a[2]) or update(*a))
    Trainer(problem, problem.compile(Run())).step(state)
    (measured,), model, start = seen, problem.model, state.weights[0]
    centre = start + np.random.default_rng(0).normal(0, 0.3, start.shape)

    def angles(weights):
        circuit = model.split(weights[None])[0]
        return model.lowered.angles(measured.rows.features, circuit).angles[0]

    def objective(weights, damping):
        change = np.einsum(
            "ros,rs->ro", measured.jacobian[0], np.sin(angles(weights) - angles(start))
        )
        scores = model.head.scores(model.split(weights[None])[1], measured.outputs + change)
        loss = model.loss.with_gradient(scores, measured.rows.targets)[0].mean()
        pull = np.square(angles(weights) - angles(centre)).sum(axis=1).mean()
        return loss + (problem.penalty @ weights**2 + damping * pull) / 2

    local = LocalModel(model, measured, 0, problem.penalty, Anchor(0 * start, 0.0))
    end = local.minimise(start, 0.5, centre)
    assert end.loss == pytest.approx(objective(end.weights, 0), abs=1e-6)
    distance = np.square(angles(centre) - angles(start)).sum(axis=1).mean()
    assert local.squared_distance(centre) == pytest.approx(distance)
    slopes = [approx_fprime(weights, objective, 1e-6, 0.5) for weights in (start, end.weights)]
    assert np.linalg.norm(slopes[1]) < 0.02 * np.linalg.norm(slopes[0])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["exact", "sampled"])
def test_without_classical_mixing_it_does_as_well_as_adam(backend):
    def accuracy(**keywords):
        pure = {"encoding": "angle", "head": "bitstrings", **keywords}
        # About one start in ten ends in a poorer minimum, so a few seeds would say little.
        return np.mean(
            [QNNClassifier(random_state=s, **pure).fit(X, y).score(X, y) for s in range(24)]
        )

    assert accuracy(backend=backend, optimizer="gauss_newton") > accuracy(backend="exact") - 0.015


def test_the_textbooks_schedule_gives_way_to_a_few_large_steps():
    model = textbook_classifier(backend="fake_fez").set_params(optimizer="gauss_newton")
    planned = model.estimate(X, y)
    assert planned.jobs <= 15
    assert planned.qpu_seconds <= 120


def test_a_schedule_other_than_the_textbooks_is_obeyed():
    own = {"optimizer": "gauss_newton", "backend": "exact", "batch_size": 50, "epochs": 1}
    model = textbook_classifier(**own).fit(X, y)
    assert (model.batch_size_, model.n_iter_) == (50, 3)


def test_without_noise_it_reaches_the_minimum_that_lbfgs_finds_nearby():
    model = classifier(backend="exact").fit(X, y)
    reached = model.weights_
    polished = classifier(backend="exact", optimizer="lbfgs", initial_weights=reached).fit(X, y)
    problem, _ = polished._plan_fit(X, y).begin(seed=0)

    def objective(step, weights):
        return polished.history_[step]["loss"] + problem.penalty @ weights[0] ** 2 / 2

    assert objective(0, reached) - objective(-1, polished.weights_) < 0.01


def test_a_step_that_made_the_loss_worse_is_undone():
    problem, state = classifier(max_steps=9, shots=16)._plan_fit(X, y).begin(seed=0)
    trainer = Trainer(problem, problem.compile(Run()))
    for _ in range(3):
        state = trainer.step(state)
    n_circuit, good = problem.setup.architecture.n_circuit_weights, state.optimizer["accepted"]
    astray = state.weights + np.random.default_rng(0).normal(size=state.weights.shape)
    after = trainer.step(state._replace(weights=astray))
    np.testing.assert_array_equal(after.optimizer["accepted"][:, :n_circuit], good[:, :n_circuit])
    assert after.optimizer["damping"] > state.optimizer["damping"]
    # The head is refitted at both ends of the step, so only the circuit's weights lie on its line.
    shorter = good + 0.4 * (astray - good)
    np.testing.assert_allclose(after.weights[:, :n_circuit], shorter[:, :n_circuit])


@pytest.mark.parametrize("spoilt", ["step-2", "step-4", "step-6"])
def test_a_job_of_pure_noise_does_not_spoil_the_model(monkeypatch, spoilt):
    evaluate = ShiftEvaluator.evaluate

    def drifting(self, angles, request, rng, key=None):
        angles = rng.uniform(0, 7, angles.shape) if key == spoilt else angles
        return evaluate(self, angles, request, rng, key)

    monkeypatch.setattr(ShiftEvaluator, "evaluate", drifting)
    assert classifier(max_steps=6).fit(X, y).score(X, y) > 0.93


def test_hard_data_gets_more_steps_and_shots_and_no_seed_changes_the_plan():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 3, (300, 2))
    model = classifier(n_layers=4, alpha=0.0)
    plans = [
        model.set_params(random_state=seed)._plan_fit(points, labels).begin(seed)[0].setup.settings
        for labels in (points[:, 0] > 1.5, points.astype(int).sum(axis=1) % 2)
        for seed in (0, 1)
    ]
    easy, also_easy, hard, also_hard = plans
    assert (easy, hard) == (also_easy, also_hard)
    assert easy.max_steps < hard.max_steps
    assert easy.shots < hard.shots


def test_the_trial_leaves_no_trace_in_the_weights(monkeypatch):
    tried = classifier().fit(X, y)
    monkeypatch.setattr(planning, "difficulty", None)
    untried = classifier(max_steps=tried.max_steps_, shots=tried.shots_).fit(X, y)
    np.testing.assert_array_equal(untried.weights_, tried.weights_)


@pytest.mark.parametrize("batch_size", [5, 16])
def test_small_batches_do_not_forget_the_other_rows(batch_size):
    X, y = load_wine(return_X_y=True)
    fits = (classifier(batch_size=batch_size, random_state=seed).fit(X, y) for seed in range(3))
    assert np.mean([model.score(X, y) for model in fits]) > 0.95


@pytest.mark.parametrize(("batch_size", "chosen"), [(1, "adam"), (3, "adam"), (4, "gauss_newton")])
def test_batches_too_small_to_solve_get_adam(batch_size, chosen):
    model = classifier(optimizer=None, batch_size=batch_size, max_steps=1).fit(X, y)
    assert model.optimizer_ == chosen


def test_the_last_step_records_no_gradient_and_is_saved_so():
    classifier(max_steps=3).fit(X, y).save("model.qnn")
    first, second, last = (record["gradient_norm"] for record in load("model.qnn").history_)
    assert first > 0 and second > 0 and last is None


def test_the_history_has_the_loss_of_the_weights_that_each_step_began_with():
    losses = []
    model = classifier(backend="exact", max_steps=4)
    model.set_callbacks(lambda so_far: losses.append(log_loss(y, so_far.predict_proba(X))))
    recorded = [record["loss"] for record in model.fit(X, y).history_]
    np.testing.assert_allclose(recorded[1:], losses[:-1], atol=1e-9)


def test_patience_ends_it_sooner():
    model = classifier(max_steps=40, patience=2).fit(X, y)
    assert model.n_iter_ < 40
    assert model.score(X, y) > 0.9


def test_the_rows_of_a_step_are_capped_on_a_large_table():
    rows, labels = make_blobs(50_000, 3, centers=3, random_state=0)
    model = classifier(n_qubits=2, n_layers=1, max_steps=3, shots=4).fit(rows, labels)
    assert model.batch_size_ == 4096
    assert model.score(rows[:500], labels[:500]) > 0.9


def test_a_model_with_no_classical_weights_is_not_planned_as_easy():
    rows, labels = load_digits(return_X_y=True)
    kept = np.flatnonzero(np.isin(labels, (5, 9)))[:60]
    pure = {"encoding": "amplitude", "head": "bitstrings", "n_layers": 2, "alpha": 0.1}
    assert QNNClassifier(backend="sampled", **pure).estimate(rows[kept], labels[kept]).jobs >= 40
