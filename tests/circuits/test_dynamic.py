"""Deferred measurements, loops, boxes and resets, against Aer's own dynamic circuits."""

import numpy as np
import pytest
from qiskit.circuit import ClassicalRegister, Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.classical import expr
from qiskit.quantum_info import Operator, Statevector, random_hermitian
from qiskit_aer import AerSimulator
from scipy.sparse import csr_array
from sklearn.datasets import load_iris

import qiskit_qnn
from qiskit_qnn import QNN, ProbabilityQNN, QNNClassifier, QNNRegressor
from qiskit_qnn.errors import CircuitError

W = ParameterVector("w", 7)
WEIGHTS = np.random.default_rng(0).uniform(0.7, 2.3, 7)


def measured():
    """Four entangled qubits, of which the last two have been measured."""
    circuit = QuantumCircuit(4)
    circuit.add_register(bits := ClassicalRegister(2, "m"))
    circuit.reset(range(4))
    for qubit in range(4):
        circuit.ry(W[qubit], qubit)
    circuit.cx([0, 1, 2], [3, 2, 3])
    circuit.rx(0.4, 2)
    circuit.measure([3, 2], bits)
    return circuit, bits


def body(circuit):
    circuit.u(W[4], W[5], 0.3, 0)
    circuit.rzz(W[6], 0, 1)
    circuit.h(1)


def if_else(circuit, bits):
    with circuit.if_test((bits[0], 1)) as otherwise:
        body(circuit)
    with otherwise:
        circuit.rx(W[5], 0)


def register(circuit, bits):
    with circuit.if_test((bits, 2)):
        body(circuit)


def nested(circuit, bits):
    with circuit.if_test((bits[1], False)):
        circuit.x(0)
        with circuit.if_test((bits[0], 1)), circuit.for_loop(range(2)):
            body(circuit)


def expression(circuit, bits):
    with circuit.if_test(expr.logic_or(expr.bit_xor(bits[0], bits[1]), expr.greater(bits, 2))):
        body(circuit)


def switch(circuit, bits):
    with circuit.switch(bits) as case:
        with case(1, 2):
            body(circuit)
        with case(case.DEFAULT):
            circuit.ry(W[4], 1)


@pytest.mark.parametrize(
    "pool",
    [
        nested,
        *(pytest.param(f, marks=pytest.mark.slow) for f in (if_else, register, expression, switch)),
    ],
)
def test_conditions_give_what_aer_does(pool):
    circuit, bits = measured()
    pool(circuit, bits)
    circuit.rx(1.0, [0, 1])
    qnn = QNN(circuit=circuit, weight_params=W, observables=["IZIZ", "ZIZI"], backend="exact")
    circuit.add_register(last := ClassicalRegister(2, "last"))
    circuit.measure([0, 1], last)
    counts = AerSimulator().run(circuit.assign_parameters(WEIGHTS), shots=10_000, seed_simulator=0)
    expected = np.zeros(16)
    for outcome, count in counts.result().get_counts().items():
        expected[int(outcome.replace(" ", ""), 2)] = count / 10_000
    found = ProbabilityQNN(circuit=circuit, weight_params=W, backend="exact").forward(None, WEIGHTS)
    np.testing.assert_allclose(found[0], expected, atol=0.02)  # Four standard errors at most.
    signs = (-1.0) ** np.bitwise_count(np.arange(16)[:, None] & [0b0110, 0b1001])
    np.testing.assert_allclose(qnn.forward(None, WEIGHTS), found @ signs, atol=1e-12)


def test_loops_and_boxes_are_unrolled():
    looped, plain = QuantumCircuit(2), QuantumCircuit(2)
    with looped.box(), looped.for_loop([1, 3, 4]) as i:
        looped.ry(W[0] * i, 1)
        looped.cx(1, 0)
        looped.rx(i, 0)
    for i in (1, 3, 4):
        plain.ry(W[0] * i, 1)
        plain.cx(1, 0)
        plain.rx(i, 0)
    found, expected = (
        QNN(circuit=circuit, weight_params=W[:1], backend="exact").backward(None, [0.3])[1]
        for circuit in (looped, plain)
    )
    np.testing.assert_allclose(found, expected)


def test_a_pooled_qubit_is_neither_used_again_nor_read_in_another_basis():
    circuit, bits = measured()
    register(circuit, bits)
    with pytest.raises(CircuitError, match="X or Y on qubit 3"):
        QNN(circuit=circuit, weight_params=W, observables="XIIZ", backend="exact")
    model = QNNClassifier(
        encoding="angle", ansatz=circuit.copy_empty_like(), n_layers=2, backend="exact"
    )
    model.ansatz.data = [step for step in circuit.data if step.name != "reset"]
    with pytest.raises(CircuitError, match="Qubit 2 is measured mid-circuit"):
        model.fit(*load_iris(return_X_y=True))
    with circuit.if_test((bits, 0)):
        circuit.measure(0, 0)
    with pytest.raises(CircuitError, match="Only gates can depend"):
        QNN(circuit=circuit, weight_params=W, backend="exact")


def test_a_model_that_pools_by_measuring_is_trained_resumed_and_saved(tmp_path):
    ansatz, (X, y) = QuantumCircuit(4, 1), load_iris(return_X_y=True)
    with ansatz.for_loop(range(1, 3)) as i:
        ansatz.ry(i * W[0], 3)
    ansatz.measure(3, 0)
    with ansatz.if_test((0, 1)):
        body(ansatz)
    keywords = {
        "backend": "exact",
        "max_steps": 5,
        "alpha": 0,
        "checkpoint": tmp_path,
        "random_state": 0,
    }
    model = QNNClassifier(encoding="angle", ansatz=ansatz, **keywords).fit(X, y)
    assert model.n_weights_.circuit == 4
    state = Statevector(model.bound_circuit(X[0]))
    outputs = [state.expectation_value(z).real for z in model.head_.observables]
    scores = model.decision_function(X)
    np.testing.assert_allclose(outputs @ model.head_.coef.T + model.head_.intercept, scores[0])
    model.save(tmp_path / "model.qnn")
    loaded = qiskit_qnn.load(tmp_path / "model.qnn")
    np.testing.assert_allclose(loaded.decision_function(X), scores)
    assert loaded.set_params(warm_start=True, checkpoint=None).fit(X, y).n_iter_ == 10
    model.fit(X, y)
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 1


def test_an_ansatz_that_measures_is_applied_once_by_default():
    pooling, X = QuantumCircuit(2, 1), np.random.default_rng(0).normal(size=(4, 3))
    pooling.measure(1, 0)
    with pooling.if_test((0, 1)):
        pooling.ry(W[0], 0)
    assert QNNRegressor(ansatz=pooling, backend="exact").fit(X, X[:, 0]).n_layers_ == 1


def test_a_reset_may_come_before_the_first_gate_of_an_encoding():
    encoding, X = QuantumCircuit(1), np.linspace(-1, 1, 20)[:, None]
    encoding.reset(0)
    encoding.rx(Parameter("x").arccos(), 0)
    model = QNNRegressor(encoding=encoding, n_layers=1, alpha=0, backend="exact", random_state=0)
    with pytest.raises(CircuitError, match=r"rx on qubit 0 .*acos.*feature_range=\(-1, 1\)"):
        model.fit(X, X[:, 0])
    assert model.set_params(feature_range=(-1, 1)).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.95


@pytest.mark.parametrize("scale", [1, 1e-12])
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, Operator, csr_array])
def test_matrices_are_observables(form, scale):
    circuit, matrix = QuantumCircuit(2), scale * random_hermitian(4, seed=0).data
    body(circuit)
    state = Statevector(circuit.assign_parameters(WEIGHTS[4:])).data
    for given in (form(matrix), [form(matrix), "ZZ"]):
        qnn = QNN(circuit=circuit, weight_params=W, observables=given, backend="exact")
        assert qnn.forward(None, WEIGHTS)[0, 0] / scale == pytest.approx(
            np.vdot(state, matrix @ state).real / scale
        )


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.eye(3), "2ⁿ × 2ⁿ"),
        (np.ones((2, 4)), "2ⁿ × 2ⁿ"),
        (np.tri(2), "isn't Hermitian"),
        (np.full((2, 2), np.nan), "finite"),
    ],
)
def test_bad_matrices(matrix, cause):
    with pytest.raises(CircuitError, match=cause):
        QNN(circuit=QuantumCircuit(1), observables=matrix, backend="exact")
