"""The built-in quantum convolutional network."""

import numpy as np
import pytest
from qiskit.quantum_info import Operator
from sklearn.datasets import load_iris

import qiskit_qnn
from qiskit_qnn import QNNClassifier
from qiskit_qnn.circuits.layers import qcnn


@pytest.mark.parametrize(("n_qubits", "n_weights"), [(1, 2), (2, 16), (5, 44)])
def test_it_starts_as_the_identity_and_its_weights_grow_with_the_logarithm(n_qubits, n_weights):
    bound = qcnn(n_qubits).assign_parameters(np.zeros(n_weights))
    assert Operator(bound).equiv(np.eye(2**n_qubits))


def test_every_qubit_and_every_weight_reaches_qubit_0():
    circuit, rng = qcnn(7), np.random.default_rng(0)
    qnn = qiskit_qnn.QNN(
        circuit=circuit, weight_params=circuit.parameters, observables="IIIIIIZ", backend="exact"
    )
    slopes = qnn.backward(None, rng.uniform(-3, 3, circuit.num_parameters))[1]
    assert np.abs(slopes).min() > 1e-6 and qnn._lowered.program.n_qubits == 7


def test_the_named_ansatz_is_the_plain_circuit_and_is_saved(tmp_path):
    X, y = load_iris(return_X_y=True)
    named, plain = (
        QNNClassifier(encoding="angle", ansatz=ansatz, backend="exact", random_state=0).fit(X, y)
        for ansatz in ("qcnn", qcnn(4))
    )
    np.testing.assert_allclose(named.weights_, plain.weights_, atol=1e-6)
    assert named.n_layers_ == 1 and named.score(X, y) > 0.9
    named.save(tmp_path / "model.qnn")
    assert (qiskit_qnn.load(tmp_path / "model.qnn").predict(X) == named.predict(X)).all()
