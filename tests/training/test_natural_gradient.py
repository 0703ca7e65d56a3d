"""The Fubini–Study metric, against Qiskit's own states, and the optimizer that steps by it."""

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.quantum_info import Statevector
from qiskit.transpiler import CouplingMap
from sklearn.datasets import load_iris, make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from qiskit_qnn import QNN, QNNClassifier
from qiskit_qnn.analysis import fubini_study_metric
from qiskit_qnn.errors import ConfigError, DataError, TooWideError
from qiskit_qnn.optimizers import NaturalGradient

X, y = make_moons(24, noise=0.1, random_state=0)
SMALL = {"n_layers": 1, "alpha": 0.0, "initial_slopes": 1, "backend": "exact", "random_state": 0}


def from_states(circuit_at, weights, step=1e-5):
    """The metric, from central differences of Qiskit's states."""

    def state(at):
        return Statevector(circuit_at(at)).data

    shifts = step * np.eye(len(weights))
    slopes = np.array([state(weights + d) - state(weights - d) for d in shifts]) / (2 * step)
    overlaps = slopes.conj() @ state(weights)
    return (slopes.conj() @ slopes.T - np.outer(overlaps, overlaps.conj())).real


def awkward_circuit():
    w, circuit = ParameterVector("w", 5), QuantumCircuit(4)
    circuit.rz(w[4], 0), circuit.h(0), circuit.u(w[0], 2 * w[1], w[0] * w[2], 1), circuit.sx(2)
    circuit.cry(w[1].sin(), 0, 2), circuit.rzz(w[3], 1, 2), circuit.ccx(0, 1, 2), circuit.t(1)
    circuit.cp(w[2], 2, 0), circuit.rx(w[0], 1), circuit.rz(w[3], 0)
    return circuit


@pytest.mark.parametrize("circuit", [awkward_circuit(), efficient_su2(3, reps=2)])
def test_a_circuits_metric_is_that_of_qiskits_states(circuit):
    weights = np.random.default_rng(0).uniform(-3, 3, circuit.num_parameters)
    expected = from_states(circuit.assign_parameters, weights)
    np.testing.assert_allclose(fubini_study_metric(circuit, weights), expected, atol=1e-8)
    on_a_device = transpile(circuit, coupling_map=CouplingMap.from_line(60), seed_transpiler=0)
    np.testing.assert_allclose(fubini_study_metric(on_a_device, weights), expected, atol=1e-8)


def test_a_networks_metric_is_the_mean_over_rows_and_counts_gates_that_no_output_sees():
    encoding, ansatz = zz_feature_map(2), efficient_su2(2, reps=1)
    parameters = {"input_params": encoding.parameters, "weight_params": ansatz.parameters}
    qnn = QNN(circuit=encoding.compose(ansatz), observables=["IZ"], backend="exact", **parameters)
    weights, bound = np.linspace(0, 2, 8), [encoding.assign_parameters(x) for x in X[:2]]
    each = [
        from_states(lambda w, c=c: c.compose(ansatz.assign_parameters(w)), weights) for c in bound
    ]
    np.testing.assert_allclose(
        fubini_study_metric(qnn, weights, X[:2]), np.mean(each, 0), atol=1e-8
    )


@pytest.mark.parametrize(
    ("keywords", "n_features"),
    [({"n_qubits": 2}, 5), ({"encoding": "amplitude"}, 4), ({"encoding": "amplitude"}, 30)],
)
def test_a_models_metric_is_that_of_its_bound_circuit(keywords, n_features):
    rows = np.random.default_rng(0).normal(size=(len(y), n_features))
    model = QNNClassifier(max_steps=1, **SMALL | keywords)
    pipeline = make_pipeline(MaxAbsScaler(), model).fit(rows, y)
    found = fubini_study_metric(pipeline, X=rows[:1])

    def circuit_at(weights):
        model.weights_[0, : len(found)] = weights
        return model.bound_circuit(pipeline[0].transform(rows[:1]))

    expected = from_states(circuit_at, model.weights_[0, : len(found)].copy())
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_bad_arguments_are_named():
    model = QNNClassifier(n_qubits=2, max_steps=1, **SMALL).fit(X, y)
    with pytest.raises(DataError, match="needs rows of them as X"):
        fubini_study_metric(model)
    with pytest.raises(DataError, match="weights must be 4 real numbers"):
        fubini_study_metric(real_amplitudes(2, reps=1))
    with pytest.raises(TooWideError, match="The metric needs the whole state"):
        fubini_study_metric(real_amplitudes(50, reps=1), np.ones(100))
    with pytest.raises(ConfigError, match="needs the circuit's exact state"):
        model.set_params(optimizer="natural_gradient", backend="sampled").fit(X, y)


@pytest.mark.parametrize("frozen", [[], [1, 2]])
def test_a_step_solves_the_damped_metric_of_the_free_weights(frozen):
    start, free = np.linspace(0.2, 2, 12), np.setdiff1d(range(12), frozen)
    keywords = {"encoding": "angle", "head": "bitstrings", "initial_weights": start} | SMALL
    keywords |= {"n_layers": 2, "max_steps": 1, "learning_rate": 0.1}
    keywords["frozen"] = np.isin(range(12), frozen)
    plain, natural = (
        QNNClassifier(optimizer=each, **keywords).fit(X, y)
        for each in ("sgd", NaturalGradient(damping=0.03))
    )
    metric = (fubini_study_metric(plain, start, X) + 0.03 * np.eye(12))[np.ix_(free, free)]
    steps = start - natural.weights_[0], start - plain.weights_[0]
    np.testing.assert_allclose(metric @ steps[0][free], steps[1][free], atol=1e-12)
    assert abs(steps[0]).max() > 0.01


def test_it_learns():
    model = QNNClassifier(optimizer="natural_gradient", n_qubits=2, max_steps=40, **SMALL)
    assert model.set_params(n_layers=2).fit(X, y).score(X, y) > 0.9


def test_it_learns_under_the_strong_penalty_of_a_default_model():
    rows, labels = load_iris(return_X_y=True)
    keywords = {"max_steps": 40, "backend": "exact", "random_state": 0}
    model = QNNClassifier(optimizer="natural_gradient", **keywords)
    assert model.fit(rows, labels).score(rows, labels) > 0.9
