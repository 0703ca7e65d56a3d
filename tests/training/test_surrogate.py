"""The surrogate: its series against the simulator, its plan, and devices that misbehave."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import load_digits, load_iris, make_classification, make_friedman1

from benchmarks.synthetic import one_hot, wide
from qiskit_qnn import QNNClassifier, QNNRegressor
from qiskit_qnn.arrays import vecmat
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.optimizers.series import Cones, Series
from qiskit_qnn.training.optimizers.surrogate import is_better_buy

SMALL = {"n_qubits": 4, "n_layers": 2, "alpha": 1.0, "initial_slopes": 0.3}
SAMPLED = {"backend": "sampled", "random_state": 0}
SURROGATE = {**SAMPLED, "optimizer": "surrogate"}


def table(rows, features=8):
    return make_classification(
        rows, features, n_informative=4, n_redundant=0, n_classes=3, random_state=0
    )


def has_handed_over(model):
    return model._to_saved().fitted.state.optimizer["handed_over"].all()


def one_mixed_gate():
    """A circuit with one uploaded angle, nonlinear in a weight, and no other gate."""
    circuit, x, w = QuantumCircuit(1), ParameterVector("x", 2), ParameterVector("v", 2)
    circuit.ry(w[0].sin() * x[0] + w[1] * x[1], 0)
    return {"encoding": circuit, "ansatz": None, "input_params": list(x), "alpha": 0.1}


CIRCUITS = {
    "default": SMALL,
    "bitstrings": {"encoding": "angle", "head": "bitstrings", "n_layers": 2, "alpha": 0.1},
    "zz map": {"encoding": zz_feature_map(2, reps=1), "ansatz": real_amplitudes(2), "alpha": 0.1},
    "sums": {
        **SMALL,
        "n_layers": 1,
        "observables": [SparsePauliOp(["IIXZ", "IIII"], [2, 1]), SparsePauliOp("ZIII")],
    },
    "one mixed gate": one_mixed_gate(),
}


@pytest.mark.parametrize("keywords", CIRCUITS.values(), ids=CIRCUITS)
def test_the_series_gives_the_simulators_outputs_and_derivatives_at_new_angles(keywords):
    X, y = load_iris(return_X_y=True)
    model = QNNClassifier(**SURROGATE | {"backend": "exact"}, **keywords)
    problem, _ = model._plan_fit(X[:, 2:], y).begin(0)
    lowered, evaluator, rng = (
        problem.model.lowered,
        problem.compile(Run()),
        np.random.default_rng(0),
    )
    cones, n_outputs = Cones.of(lowered), problem.model.head.n_outputs
    angles = np.tile(rng.normal(size=lowered.angles.n_slots), (300, 1))
    angles[:, cones.uploads] = rng.uniform(-np.pi, np.pi, (300, len(cones.uploads)))
    run = evaluator.evaluate(angles, Request(300, 300), rng)
    outputs = lowered.observables.outputs(run.values)
    units = [lowered.observables.pullback(np.tile(unit, (300, 1))) for unit in np.eye(n_outputs)]
    jacobian = np.stack([run.pullback(unit) for unit in units], axis=1)

    series, seen, new = Series(cones), slice(250), slice(250, None)
    no_noise = np.zeros(n_outputs), np.zeros(n_outputs)
    uploads = angles[:, cones.uploads]
    coefficients, _ = series.fit(uploads[seen], outputs[seen], jacobian[seen], no_noise)
    unmoved = np.zeros((1, len(cones.gates)))
    found, pullback = series.outputs(coefficients[None], uploads[None, new], unmoved)
    np.testing.assert_allclose(found[0], outputs[new], atol=1e-4)
    cotangent = rng.normal(size=found.shape)
    (d_uploads,), (d_moves,) = pullback(cotangent)
    wanted = vecmat(cotangent[0], jacobian[new])
    np.testing.assert_allclose(d_moves, wanted[:, cones.gates].sum(axis=0), atol=1e-3)
    trained = np.isin(cones.uploads, lowered.program.trainable)
    np.testing.assert_allclose(d_uploads[:, trained], wanted[:, cones.uploads[trained]], atol=1e-3)


@pytest.mark.parametrize(
    "keywords",
    [
        *CIRCUITS.values(),
        {**SMALL, "multiclass": "ovo", "loss": "hinge", "validation_fraction": 0.1},
        {**SMALL, "backend": "exact", "feature_noise": 0.1},
    ],
    ids=[*CIRCUITS, "ovo", "exact"],
)
def test_it_learns_with_any_head_and_loss_and_spends_its_estimate(keywords):
    X, y = load_iris(return_X_y=True)
    model = QNNClassifier(**SURROGATE | keywords)
    planned = model.estimate(X[:, 2:], y)
    exact = QNNClassifier(**keywords | {"backend": "exact"}, random_state=0).fit(X[:, 2:], y)
    assert model.fit(X[:, 2:], y).score(X[:, 2:], y) > exact.score(X[:, 2:], y) - 0.03
    assert model.usage_ == planned
    assert not has_handed_over(model)


def test_it_regresses_nearly_as_well_as_exact():
    X, y = make_friedman1(900, 5, noise=0.5, random_state=0)
    sampled, exact = (
        QNNRegressor(**SAMPLED | SMALL | {"backend": backend}).fit(X[:600], y[:600])
        for backend in ("sampled", "exact")
    )
    assert sampled.optimizer_ == "surrogate"
    assert sampled.score(X[600:], y[600:]) > exact.score(X[600:], y[600:]) - 0.03


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [({"n_layers": 3}, "one of these sees 8"), ({"encoding": "amplitude"}, "amplitudes")],
)
def test_it_is_refused_with_the_reason(keywords, reason):
    with pytest.raises(ConfigError, match=reason):
        QNNClassifier(**SURROGATE | {"n_qubits": 4, "n_layers": 2, "alpha": 1} | keywords).fit(
            *table(30)
        )


@pytest.mark.parametrize(
    ("shape", "keywords", "optimizer"),
    [
        ((600, 8), {}, "surrogate"),
        ((60, 200), {}, "surrogate"),
        ((400, 8), {}, "gauss_newton"),
        ((600, 4), {"encoding": "angle"}, "gauss_newton"),
        ((600, 8), {"multiclass": "ovo"}, "gauss_newton"),
        ((600, 8), {"n_layers": 3}, "gauss_newton"),
        ((600, 8), {"batch_size": 64}, "gauss_newton"),
        ((600, 8), {"backend": "exact"}, "adam"),
    ],
)
def test_it_is_the_default_where_it_is_the_better_buy(shape, keywords, optimizer):
    model = QNNClassifier(**SAMPLED | SMALL | keywords, max_steps=2, shots=2)
    assert model._plan_fit(*table(*shape)).begin(0)[0].optimizer.name == optimizer


@pytest.mark.parametrize(("difficulty", "optimizer"), [(2, "gauss_newton"), (6, "surrogate")])
def test_a_small_table_gets_it_if_gauss_newton_would_be_dear(monkeypatch, difficulty, optimizer):
    monkeypatch.setattr("qiskit_qnn.planning.plan.difficulty", lambda *_: difficulty)
    problem, _ = QNNClassifier(**SAMPLED, **SMALL)._plan_fit(*table(150)).begin(0)
    assert problem.optimizer.name == optimizer


def test_ten_times_the_rows_take_no_more_shots():
    few, many = (QNNClassifier(**SAMPLED, **SMALL).estimate(*table(n)) for n in (700, 7000))
    assert many.jobs == few.jobs
    assert many.shots < 1.2 * few.shots


@pytest.mark.slow
def test_the_wider_model_of_a_larger_table_takes_no_longer_on_a_device():
    few, many = (
        QNNClassifier(backend="fake_fez", **SMALL | {"n_qubits": n_qubits}).estimate(*table(rows))
        for rows, n_qubits in [(1200, 16), (12_000, 24)]
    )
    assert many.qpu_seconds < 1.2 * few.qpu_seconds


def test_all_that_it_knows_of_the_circuit_comes_from_the_backend(monkeypatch):
    X, y = table(600)
    healthy = QNNClassifier(**SAMPLED, **SMALL).fit(X, y).score(X, y)
    evaluate = ShiftEvaluator.evaluate

    def with_offsets(self, angles, *rest):
        return evaluate(self, angles + np.linspace(-2, 2, angles.shape[1]), *rest)

    monkeypatch.setattr(ShiftEvaluator, "evaluate", with_offsets)
    model = QNNClassifier(**SAMPLED, **SMALL).fit(X, y)
    assert model.score(X, y) > healthy - 0.05
    assert model.set_params(backend="exact").score(X, y) < healthy - 0.2


def test_the_last_job_measures_real_rows_and_moves_only_the_head(monkeypatch):
    (X, y), weights, measured = table(600), [], []
    tamper(monkeypatch, lambda evaluation, angles: measured.append(angles) or evaluation)
    model = QNNClassifier(**SAMPLED, **SMALL, max_steps=2)
    problem, _ = model._plan_fit(X, y).begin(0)
    model.set_callbacks(lambda so_far: weights.append(so_far.weights_[0])).fit(X, y)
    (circuit, head), (last_circuit, last_head) = (
        np.split(each, [-problem.model.head.n_weights]) for each in weights
    )
    np.testing.assert_array_equal(last_circuit, circuit)
    assert (last_head != head).all()
    own = problem.model.lowered.angles(problem.batcher.task.features, circuit).angles
    np.testing.assert_allclose(np.sort(measured[-1], axis=0)[::2], np.sort(own, axis=0), atol=1e-9)


@pytest.mark.parametrize(("budget", "optimizer"), [(2000, "gauss_newton"), (30_000, "surrogate")])
def test_a_tight_budget_buys_distinct_rows_or_else_gauss_newton(budget, optimizer):
    rows = np.random.default_rng(0).normal(size=(600, 3))
    size = {"n_qubits": 4, "n_layers": 2, "alpha": 1, "initial_slopes": 0.3}
    model = QNNClassifier(backend="sampled", budget_shots=budget, **size).fit(rows, rows[:, 0] > 0)
    assert model.optimizer_ == optimizer
    assert model.usage_.shots <= budget
    assert (model.batch_size_ >= 3 * 3**4) == (optimizer == "surrogate")


def test_a_budget_and_frozen_weights_are_kept():
    X, y = table(600)
    model = QNNClassifier(**SAMPLED, **SMALL, budget_shots=60_000, frozen=["w[36]", "w[0]"])
    _, start = model._plan_fit(X, y).begin(0)
    model.fit(X, y)
    assert model.optimizer_ == "surrogate"
    assert 30_000 < model.usage_.shots <= 60_000
    assert np.flatnonzero(model.weights_ == start.weights).tolist() == [0, 36]


@pytest.mark.parametrize("began_with", ["surrogate", "gauss_newton"])
def test_an_interrupted_fit_resumes_as_it_began(tmp_path, monkeypatch, began_with):
    """Gauss-Newton was the default for this table in an earlier release."""
    X, y = table(600)
    default = "qiskit_qnn.planning.plan.is_better_buy"
    monkeypatch.setattr(default, lambda outline: began_with == "surrogate")
    whole, calls = QNNClassifier(**SAMPLED, **SMALL, max_steps=4).fit(X, y), []

    def interrupt(evaluation, angles):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return evaluation

    tamper(monkeypatch, interrupt)
    model = QNNClassifier(**SAMPLED, **SMALL, max_steps=4, checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    monkeypatch.setattr(default, is_better_buy)
    np.testing.assert_array_equal(model.fit(X, y).weights_, whole.weights_)
    assert model.optimizer_ == began_with
    assert len(calls) == 5


def tamper(monkeypatch, change):
    """Pass every evaluation with shots through ``change``."""
    evaluate = ShiftEvaluator.evaluate
    monkeypatch.setattr(
        ShiftEvaluator,
        "evaluate",
        lambda self, angles, *rest: change(evaluate(self, angles, *rest), angles),
    )


@pytest.mark.parametrize("spoilt_job", [3, 6])
def test_a_job_from_a_bad_spell_is_ignored(monkeypatch, spoilt_job):
    (X, y), calls, rng = table(600), [], np.random.default_rng(0)
    healthy = QNNClassifier(**SAMPLED, **SMALL).fit(X, y).score(X, y)

    def spoil(evaluation, angles):
        calls.append(None)
        noise = rng.normal(0, 0.2, evaluation.values.shape)
        return evaluation._replace(values=noise) if len(calls) == spoilt_job else evaluation

    tamper(monkeypatch, spoil)
    assert QNNClassifier(**SAMPLED, **SMALL).fit(X, y).score(X, y) > healthy - 0.03


def test_a_last_job_that_strays_in_a_bad_spell_leaves_the_head_alone(monkeypatch):
    evaluate, weights = ShiftEvaluator.evaluate, []

    def scrambled(self, angles, request, rng, key=None):
        if key == "step-3":  # Alike in both measurements of a row, so it isn't taken for noise.
            angles = angles + 3 * np.sin(5 * angles.sum(axis=1, keepdims=True))
        return evaluate(self, angles, request, rng, key)

    monkeypatch.setattr(ShiftEvaluator, "evaluate", scrambled)
    model = QNNClassifier(**SURROGATE, **SMALL, max_steps=3)
    model.set_callbacks(lambda so_far: weights.append(so_far.weights_)).fit(*table(600))
    np.testing.assert_array_equal(model.weights_, weights[1])


def test_the_history_has_no_gradient_from_random_angles():
    model = QNNClassifier(**SURROGATE, **SMALL, max_steps=3).fit(*table(100))
    assert [record["gradient_norm"] for record in model.history_] == [None] * 3


def add_crosstalk(monkeypatch):
    """In every circuit, give each qubit's reading a part of the one four qubits away."""
    evaluate = ShiftEvaluator._evaluate

    def with_crosstalk(self, angles, request, shifts, sample):
        def leaking(circuits, groups):
            own = sample(circuits, groups)
            return own._replace(means=0.6 * own.means + 0.4 * np.roll(own.means, 4, axis=1))

        return evaluate(self, angles, request, shifts, leaking)

    monkeypatch.setattr(ShiftEvaluator, "_evaluate", with_crosstalk)


def test_the_first_job_finds_that_a_device_strays(monkeypatch):
    add_crosstalk(monkeypatch)
    model = QNNClassifier(**SURROGATE | SMALL | {"n_qubits": 8}, max_steps=1)
    assert has_handed_over(model.fit(*table(100)))


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_on_a_device_that_strays_it_does_as_well_as_gauss_newton(monkeypatch, is_large):
    add_crosstalk(monkeypatch)
    X, y = table(6600) if is_large else load_digits(return_X_y=True)
    plan = {"max_steps": 6, "shots": 4} if is_large else {}  # Gauss-Newton's own is slow.
    scores = {"gauss_newton": [], "surrogate": []}
    for name, seed in product(scores, range(1 if is_large else 3)):
        keywords = SAMPLED | SMALL | plan | {"n_qubits": 8, "random_state": seed}
        model = QNNClassifier(**keywords, optimizer=name).fit(X[::2], y[::2])
        scores[name].append(model.score(X[1::2], y[1::2]))
    assert has_handed_over(model) != is_large
    assert model.usage_ == model.estimate(X[::2], y[::2])
    assert np.mean(scores["surrogate"]) > np.mean(scores["gauss_newton"]) - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [partial(one_hot, columns=20, levels=10), partial(wide, features=5000)]
)
def test_on_a_very_wide_table_the_default_is_within_three_points_of_exact(make):
    X, y = make(np.random.default_rng(0), 2300)
    sampled, exact = (
        QNNClassifier(backend=backend, random_state=0).fit(X[:300], y[:300]).score(X[300:], y[300:])
        for backend in ("sampled", "exact")
    )
    assert sampled > exact - 0.03
