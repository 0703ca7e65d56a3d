"""Amplitude encoding and other state preparations, against Qiskit's own."""

import pickle

import numpy as np
import pytest
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qiskit_qnn import QNN
from qiskit_qnn.circuits.amplitudes import amplitude_encoding, append_tree, tree_angles
from qiskit_qnn.errors import CircuitError, DataError


def awkward_rows(size):
    """With negative entries, zeros side by side, a single entry, and nearly zeros."""
    rng = np.random.default_rng(size)
    rows = rng.normal(size=(6, size))
    rows[1, : size // 2] = 0
    rows[2, size // 2 :] = 0
    rows[3] = -np.eye(size)[-1]
    rows[4, 1:] *= 1e-12
    rows[5] = -np.abs(rows[5])
    return rows


def network(encoding, backend="exact", **keywords):
    n_qubits = encoding.num_qubits
    ansatz = efficient_su2(n_qubits, reps=1)
    observables = [SparsePauliOp("Z" * n_qubits), SparsePauliOp("X" + "I" * (n_qubits - 1))]
    weights = np.random.default_rng(1).uniform(-3, 3, ansatz.num_parameters)
    qnn = QNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        observables=observables,
        backend=backend,
        input_gradients=True,
        **keywords,
    )
    return qnn, weights


def by_qiskit(qnn, row, weights):
    values = dict(zip([*qnn.input_params, *qnn.weight_params], [*row, *weights], strict=True))
    state = Statevector(qnn.circuit.assign_parameters(values))
    return [state.expectation_value(observable).real for observable in qnn.observables]


def differences(function, point):
    steps = 1e-5 * np.eye(point.shape[-1])
    return np.stack([function(point + s) - function(point - s) for s in steps], axis=-1) / 2e-5


@pytest.mark.parametrize("n_qubits", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_the_tree_prepares_the_row(n_qubits, size):
    rows = awkward_rows(2**n_qubits)
    for row, angles in zip(rows, tree_angles(size * rows), strict=True):
        circuit = QuantumCircuit(n_qubits)
        append_tree(circuit, range(n_qubits), angles)
        np.testing.assert_allclose(Statevector(circuit).data, row / np.linalg.norm(row), atol=1e-12)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_outputs_and_both_gradients_are_right(size):
    (qnn, weights), rows = network(raw_feature_vector(size)), awkward_rows(size)
    qnn = pickle.loads(pickle.dumps(qnn))
    expected = [by_qiskit(qnn, row, weights) for row in rows]
    np.testing.assert_allclose(qnn.forward(rows, weights), expected, atol=1e-9)
    by_inputs, by_weights = qnn.backward(rows, weights)
    expected = differences(lambda x: qnn.forward(x, weights), rows)
    np.testing.assert_allclose(by_inputs, expected, atol=1e-6)
    expected = differences(lambda w: qnn.forward(rows, w), weights)
    np.testing.assert_allclose(by_weights, expected, atol=1e-7)
    pulled = qnn.vjp(rows, weights)[1](np.ones((len(rows), 2)))
    np.testing.assert_allclose(pulled, expected.sum(axis=(0, 1)), atol=1e-6)


def test_two_nested_preparations_of_expressions_beside_other_uses_of_the_features():
    x, encoding, inner = ParameterVector("x", 4), QuantumCircuit(3), QuantumCircuit(2)
    inner.append(amplitude_encoding([x[2], 0.5, x[0] * x[1]]), [1, 0])
    encoding.barrier()
    encoding.append(inner, [2, 0])
    encoding.append(amplitude_encoding([1.0, x[3].sin()]), [1])
    encoding.rx(x[2], 1)
    (qnn, weights), rows = network(encoding), awkward_rows(4)
    expected = [by_qiskit(qnn, row, weights) for row in rows]
    np.testing.assert_allclose(qnn.forward(rows, weights), expected, atol=1e-9)
    expected = differences(lambda rows: qnn.forward(rows, weights), rows)
    np.testing.assert_allclose(qnn.backward(rows, weights)[0], expected, atol=1e-6)


def faint_noise():
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(1e-3, 2), "cx")
    return {"kind": "native", "sampling": True, "noise_model": model}


@pytest.mark.parametrize(
    "backend",
    ["sampled", "aer", faint_noise(), pytest.param("fake_fez", marks=pytest.mark.slow)],
    ids=["sampled", "aer", "noise model", "fake_fez"],
)
def test_shots_measure_input_gradients_even_at_zeros(backend):
    rows = np.array([[0.6, -0.8, 0, 0], [0, 0, 0, 1], [0.5, 0.5, -0.5, 0.5]])
    exact, weights = network(raw_feature_vector(4))
    qnn, _ = network(raw_feature_vector(4), backend, shots=8000, seed=0)
    # A gradient's standard error is under √2·√3/√8000 = 0.03. A device also shrinks it by a tenth.
    np.testing.assert_allclose(qnn.forward(rows, weights), exact.forward(rows, weights), atol=0.1)
    measured, expected = qnn.backward(rows, weights)[0], exact.backward(rows, weights)[0]
    np.testing.assert_allclose(measured, expected, atol=0.2 if backend == "fake_fez" else 0.1)


@pytest.mark.parametrize("state", ["1+", 2, [0, 0.6, 0.8j, 0], "bound"])
def test_a_constant_state_may_begin_a_circuit(state):
    encoding = QuantumCircuit(2)
    if state == "bound":
        encoding = raw_feature_vector(4).assign_parameters([1, -2, 0, 3])
    else:
        encoding.initialize(state, [1, 0])
    encoding.ry(Parameter("x"), 0)
    qnn, weights = network(encoding)
    np.testing.assert_allclose(qnn.forward([0.7], weights)[0], by_qiskit(qnn, [0.7], weights))


def test_what_cannot_be_prepared_is_named():
    qnn, weights = network(raw_feature_vector(2))
    with pytest.raises(DataError, match="Row 1 holds only zeros"):
        qnn.forward([[1, 0], [0, 0]], weights)
    with pytest.raises(CircuitError, match="only at the start"):
        network(raw_feature_vector(2).compose(qnn.circuit.assign_parameters([1, 2, *weights])))
    encoding = raw_feature_vector(2)
    with pytest.raises(CircuitError, match="holds a weight"):
        QNN(circuit=encoding, weight_params=encoding.parameters, backend="exact")
