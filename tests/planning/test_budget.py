"""Planning a fit to ``budget_seconds`` and ``budget_shots``."""

import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit
from sklearn.datasets import load_iris

from qiskit_qnn import QNNClassifier
from qiskit_qnn.errors import BudgetError

X, y = load_iris(return_X_y=True)


def classifier(**keywords):
    small = {"backend": "fake_fez", "n_qubits": 4, "n_layers": 2, "alpha": 1.0, "random_state": 0}
    return QNNClassifier(**small | keywords)


@pytest.mark.parametrize("optimizer", ["gauss_newton", "adam", "spsa"])
@pytest.mark.parametrize("seconds", [3, 9.5, 20, 60])
def test_a_plan_uses_most_of_its_seconds_and_no_more(optimizer, seconds):
    usage = classifier(optimizer=optimizer, budget_seconds=seconds).estimate(X, y)
    assert 0.8 * seconds < usage.qpu_seconds <= seconds
    assert usage.overhead_seconds == 2 * usage.jobs
    assert usage.overhead_seconds + usage.execution_seconds == pytest.approx(usage.qpu_seconds)


@pytest.mark.parametrize("backend", ["sampled", "fake_fez"])
@pytest.mark.parametrize("shots", [20_000, 300_000])
def test_a_fit_spends_what_was_planned_for_its_shots(backend, shots):
    model = classifier(backend=backend, optimizer="gauss_newton", budget_shots=shots)
    assert 0.7 * shots < model.estimate(X, y).shots <= shots
    if backend == "sampled":
        assert model.fit(X, y).usage_ == model.estimate(X, y)


def test_a_budget_is_priced_on_the_circuit_that_runs():
    """The last rotations change no ideal output, but a device runs them if the circuit waits."""
    w, ansatz = ParameterVector("w", 6), QuantumCircuit(2)
    ansatz.ry(w[0], 0)
    ansatz.ry(w[1], 1)
    ansatz.rzz(w[2], 0, 1)
    ansatz.delay(160, 0)
    ansatz.rz(w[3], 0)
    ansatz.rz(w[4], 1)
    ansatz.rzz(w[5], 0, 1)
    small = {"n_qubits": 2, "n_layers": 1, "initial_slopes": 0.3}
    model = classifier(ansatz=ansatz, budget_shots=30_000, **small)
    assert 21_000 < model.estimate(X, y).shots == model.fit(X, y).usage_.shots <= 30_000
    model.set_params(budget_shots=None, budget_seconds=20)
    assert 16 < model.estimate(X, y).qpu_seconds <= 20


def test_given_settings_are_obeyed():
    model = classifier(backend="sampled", optimizer="gauss_newton", budget_shots=200_000)
    assert model.set_params(shots=50).fit(X, y).shots_ == 50
    assert model.set_params(shots=None, batch_size=20, max_steps=3).fit(X, y).batch_size_ == 20
    assert model.n_iter_ == 3
    assert model.usage_.shots <= 200_000


def test_the_tighter_of_two_budgets_holds():
    usage = classifier(budget_seconds=100, budget_shots=15_000).estimate(X, y)
    assert usage.shots <= 15_000
    assert classifier(budget_seconds=8, budget_shots=10**9).estimate(X, y).qpu_seconds <= 8


def test_a_budget_that_covers_no_step_says_what_one_takes():
    with pytest.raises(BudgetError, match=r"budget_seconds=1.5: the smallest takes 2\.\d QPU"):
        classifier(budget_seconds=1.5).fit(X, y)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
def test_seconds_change_nothing_where_none_are_spent(backend):
    plain = classifier(backend=backend, max_steps=3)
    assert plain.estimate(X, y) == plain.set_params(budget_seconds=1).estimate(X, y)
