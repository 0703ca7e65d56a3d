"""Amplitude encoding and other state preparations, against Qiskit's own."""

import pickle

import numpy as np
import pytest
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import SparsePauliOp, Statevector, random_statevector
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qiskit_qnn import QNN, ProbabilityQNN
from qiskit_qnn.backends.native import NativeBackend
from qiskit_qnn.circuits.amplitudes import amplitude_encoding, append_tree, tree_angles
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import CircuitError, DataError


def awkward_rows(size, kind=float):
    """With negative entries, zeros side by side, a single entry, and nearly zeros."""
    rng = np.random.default_rng(size)
    rows = rng.normal(size=(6, size))
    rows[1, : size // 2] = 0
    rows[2, size // 2 :] = 0
    rows[3] = -np.eye(size)[-1]
    rows[4, 1:] *= 1e-12
    rows[5] = -np.abs(rows[5])
    return rows if kind is float else rows * np.exp(1j * rng.uniform(-4, 4, rows.shape))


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
    slopes = [function(point + s) - function(point - s) for s in steps]
    if np.iscomplexobj(point):
        across = [function(point + 1j * s) - function(point - 1j * s) for s in steps]
        slopes = np.add(slopes, 1j * np.array(across))
    return np.stack(slopes, axis=-1) / 2e-5


@pytest.mark.parametrize("n_qubits", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
@pytest.mark.parametrize("kind", [float, complex])
def test_the_tree_prepares_the_row(n_qubits, size, kind):
    rows = awkward_rows(2**n_qubits, kind)
    for row, angles in zip(rows, tree_angles(size * rows), strict=True):
        circuit = QuantumCircuit(n_qubits)
        append_tree(circuit, range(n_qubits), angles)
        state, wanted = Statevector(circuit).data, row / np.linalg.norm(row)
        phase = 1 if kind is float else np.vdot(wanted, state)
        np.testing.assert_allclose(state, phase * wanted, atol=1e-12)
        assert abs(phase) == pytest.approx(1)


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("loads", [True, False], ids=["loaded", "by gates"])
def test_outputs_and_both_gradients_are_right(size, kind, loads, monkeypatch):
    monkeypatch.setattr(NativeBackend, "loads_states", loads)
    (qnn, weights), rows = network(raw_feature_vector(size)), awkward_rows(size, kind)
    qnn = pickle.loads(pickle.dumps(qnn))
    np.testing.assert_allclose(
        qnn.forward(1e200 * rows, weights), qnn.forward(1e-200 * rows, weights), atol=1e-12
    )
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


@pytest.mark.parametrize("qubits", [[2, 0], [1, 3]])
def test_a_loaded_state_on_some_qubits_with_expressions_and_constants(qubits):
    x, encoding = ParameterVector("x", 3), QuantumCircuit(4)
    encoding.append(amplitude_encoding([x[1], 0.5j, x[0] * x[2], x[1]]), qubits)
    encoding.rx(x[2], 1)
    (qnn, weights), rows = network(encoding), awkward_rows(3) + np.array([0, 0.3j, 0])
    for own in (rows, rows.real):
        expected = [by_qiskit(qnn, row.tolist(), weights) for row in np.real_if_close(own)]
        np.testing.assert_allclose(qnn.forward(own, weights), expected, atol=1e-9)
    expected = differences(lambda rows: qnn.forward(rows, weights), rows.real)
    np.testing.assert_allclose(qnn.backward(rows.real, weights)[0], expected, atol=1e-6)
    with pytest.raises(DataError, match="angle must be real"):
        qnn.forward(rows * 1j, weights)


@pytest.mark.slow
@pytest.mark.parametrize(("n_qubits", "reps"), [(12, 1), (13, 0)])
def test_a_state_wider_than_a_block_is_loaded_without_gates(n_qubits, reps):
    encoding, ansatz = raw_feature_vector(2**n_qubits), efficient_su2(n_qubits, reps=reps)
    observable, rng = SparsePauliOp("Y" + "I" * (n_qubits - 2) + "Z"), np.random.default_rng(0)
    qnn = QNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        observables=observable,
        backend="exact",
    )
    assert len(qnn._lowered.program.gates) <= ansatz.size()
    states = [random_statevector(2**n_qubits, seed) for seed in range(5)]
    weights, step = rng.normal(size=(2, qnn.num_weights))
    outputs, pullback = qnn.vjp(states, weights, inputs=True)
    d_states, d_weights = pullback(np.ones((5, 1)))

    def values(weights):
        bound = ansatz.assign_parameters(weights)
        return np.array(
            [state.evolve(bound).expectation_value(observable).real for state in states]
        )

    np.testing.assert_allclose(outputs[:, 0], values(weights), atol=1e-12)
    slope = (values(weights + 1e-5 * step) - values(weights - 1e-5 * step)).sum() / 2e-5
    assert d_weights @ step == pytest.approx(slope, abs=1e-7)
    bound, state = ansatz.assign_parameters(weights), states[3]
    adjoint = state.evolve(bound).evolve(observable.paulis[0]).evolve(bound.inverse()).data
    np.testing.assert_allclose(d_states[3], 2 * (adjoint - outputs[3] * state.data), atol=1e-12)


@pytest.mark.parametrize("backend", ["exact", "sampled", "aer"])
def test_simulators_load_a_state_for_probabilities_and_their_gradients(backend):
    encoding, ansatz = raw_feature_vector(8), efficient_su2(3, ["rz", "ry", "rz"], reps=1)
    circuit, weights = encoding.compose(ansatz), np.random.default_rng(0).normal(size=18)
    parameters = {"input_params": encoding.parameters, "weight_params": ansatz.parameters}
    qnn = ProbabilityQNN(circuit=circuit, **parameters, backend=backend, shots=10**6, seed=0)
    states = [random_statevector(8, seed) for seed in range(3)]

    def expected(weights):
        return np.array(
            [s.evolve(ansatz.assign_parameters(weights)).probabilities() for s in states]
        )

    np.testing.assert_allclose(qnn.forward(states, weights), expected(weights), atol=3e-3)
    slopes = differences(expected, weights)
    np.testing.assert_allclose(qnn.backward(states, weights)[1], slopes, atol=3e-3)
    assert qnn.backend.loads_states


@pytest.mark.parametrize(
    "backend", ["exact", "sampled", "aer", pytest.param("fake_fez", marks=pytest.mark.slow)]
)
def test_a_phase_is_never_dropped(backend):
    encoding, row = raw_feature_vector(2), np.array([1, 1j]) / np.sqrt(2)
    qnn = QNN(
        circuit=encoding, input_params=encoding.parameters, observables="Y", backend=backend, seed=0
    )
    for given in (
        row,
        [row],
        row.tolist(),
        row.astype(object),
        Statevector(row),
        [Statevector(row)],
    ):
        assert qnn.forward(given, None).item() == pytest.approx(1, abs=0.05)


def faint_noise():
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(1e-3, 2), "cx")
    return {"kind": "native", "sampling": True, "noise_model": model}


@pytest.mark.parametrize(
    "backend",
    ["sampled", "aer", faint_noise(), pytest.param("fake_fez", marks=pytest.mark.slow)],
    ids=["sampled", "aer", "noise model", "fake_fez"],
)
@pytest.mark.parametrize("phase", [1, 1j])
def test_shots_measure_input_gradients_even_at_zeros(backend, phase):
    rows = np.array([[0.6, -0.8 * phase, 0, 0], [0, 0, 0, phase], [0.5, 0.5, -0.5 * phase, 0.5]])
    exact, weights = network(raw_feature_vector(4))
    qnn, _ = network(raw_feature_vector(4), backend, shots=8000, seed=0)
    # A gradient's standard error is under √2·√3/√8000 = 0.03. A device also shrinks it by a tenth.
    np.testing.assert_allclose(qnn.forward(rows, weights), exact.forward(rows, weights), atol=0.1)
    measured, expected = qnn.backward(rows, weights)[0], exact.backward(rows, weights)[0]
    np.testing.assert_allclose(measured, expected, atol=0.2 if backend == "fake_fez" else 0.1)


@pytest.mark.parametrize(
    ("by_features", "released"), [(False, "cefaa12554dc88aa"), (True, "94e340d92df60682")]
)
def test_a_device_gets_the_released_gates_and_angles_for_real_rows(by_features, released):
    """A paid run builds its jobs again when it resumes. The digests are version 0.2.0's."""
    (qnn, _), rows = network(raw_feature_vector(4)), np.array([[-1, -0.0, 0, 0], [0, 3, 4, -3]])
    lowered = qnn._lowered.prepared(loads=False, probes=by_features)
    angles = lowered.angles(rows, np.ones(8)).angles.round(12)
    assert digest(lowered.program.gates, angles) == released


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


def test_a_wide_constant_state_is_loaded():
    encoding = QuantumCircuit(6)
    encoding.initialize(random_statevector(32, 0), [5, 1, 0, 2, 4])
    encoding.ry(Parameter("x"), 0)
    qnn, weights = network(encoding)
    assert qnn._lowered.program.loaded == 5
    np.testing.assert_allclose(qnn.forward([0.7], weights)[0], by_qiskit(qnn, [0.7], weights))


def test_what_cannot_be_prepared_is_named():
    qnn, weights = network(raw_feature_vector(2))
    with pytest.raises(DataError, match="Row 1 holds only zeros"):
        qnn.forward([[1, 0], [0, 0]], weights)
    with pytest.raises(DataError, match="Row 0 holds NaN"):
        qnn.forward([[1, np.nan * 1j]], weights)
    with pytest.raises(DataError, match="same number of qubits"):
        qnn.forward([Statevector.from_label("0"), Statevector.from_label("00")], weights)
    with pytest.raises(ValueError, match="can't be complex"):
        qnn.forward([[1, 0]], weights + 1j)
    with pytest.raises(CircuitError, match="only at the start"):
        network(raw_feature_vector(2).compose(qnn.circuit.assign_parameters([1, 2, *weights])))
    encoding = raw_feature_vector(2)
    with pytest.raises(CircuitError, match="holds a weight"):
        QNN(circuit=encoding, weight_params=encoding.parameters, backend="exact")
