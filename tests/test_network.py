import tracemalloc

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes, z_feature_map
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import PauliList
from qiskit_machine_learning.algorithms import NeuralNetworkClassifier, NeuralNetworkRegressor
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.gradients import ParamShiftEstimatorGradient
from qiskit_machine_learning.neural_networks import EffectiveDimension, EstimatorQNN
from qiskit_machine_learning.optimizers import L_BFGS_B

from qiskit_qnn import QNN
from qiskit_qnn.backends.native import backend as native
from qiskit_qnn.backends.native.cpu.kernel import CpuKernel
from qiskit_qnn.errors import CircuitError, DataError
from tests.support.reference import TEXTBOOK, random_case, random_observable, textbook_case


@pytest.mark.parametrize("values", TEXTBOOK["cases"], ids=lambda v: str(np.shape(v["weights"])))
def test_textbook_values(values):
    weights = np.array(values["weights"])
    qnn = textbook_case(weights.shape[1], weights.shape[0]).qnn()
    outputs, pullback = qnn.vjp(values["angles"], weights)
    errors = outputs[:, 0] + values["bias"] - values["targets"]
    close = {"rtol": 0, "atol": 1e-9}
    np.testing.assert_allclose(outputs[:, 0], values["expectations"], **close)
    np.testing.assert_allclose(np.mean(errors**2), values["loss"], **close)
    gradient = pullback(2 * errors / len(errors))
    np.testing.assert_allclose(gradient, np.ravel(values["weight_gradient"]), **close)


@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 3, 2)])
def test_it_answers_as_estimator_qnn_does(shape):
    case, estimator = textbook_case(2, 1)._replace(observables=None), StatevectorEstimator()
    peer = EstimatorQNN(
        circuit=case.circuit,
        input_params=case.inputs,
        weight_params=case.weights,
        estimator=estimator,
        gradient=ParamShiftEstimatorGradient(estimator),
        default_precision=0,
        input_gradients=True,
    )
    qnn, rng = case.qnn(input_gradients=True), np.random.default_rng(0)
    data = rng.normal(size=shape), rng.normal(size=6)
    ours, theirs = ([net.forward(*data), *net.backward(*data)] for net in (qnn, peer))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9, strict=True)


@pytest.mark.parametrize("rows", [1, 5, 32])
@pytest.mark.parametrize("seed", range(6))
def test_the_shortcut_for_small_steps_gives_the_usual_answer(seed, rows):
    rng, case = np.random.default_rng(seed), textbook_case(2, 2)
    (x0, x1), (w0, w1, *_) = case.inputs, case.weights
    case.circuit.crx(0.3 * w0 * x1 - w1 + 2 * x0 + 1, 1, 0)
    qnn = case._replace(observables=[random_observable(rng, 2) for _ in range(2)]).qnn()
    X, w = case.draw(rng, rows)
    X, cotangent = np.asfortranarray(X, dtype=np.float32), rng.normal(size=(rows, 2))
    assert qnn._shortcut(X, w) is not None
    outputs, pullback = qnn.vjp(X, w)
    assert (qnn.usage.jobs, qnn.usage.circuits) == (1, rows)
    expected = np.einsum("ro,row->w", cotangent, qnn.backward(X, w)[1])
    np.testing.assert_allclose(outputs, qnn.forward(X, w), atol=1e-12)
    X += 1
    np.testing.assert_allclose(pullback(cotangent), expected, atol=1e-12)
    for bad in ((X * np.inf, w), (X, w * np.nan)):
        with pytest.raises(CircuitError, match="not finite"):
            qnn.vjp(*bad)


@pytest.mark.parametrize("dtype", [np.float32, float, np.complex64, complex])
@pytest.mark.parametrize(("n_qubits", "block_bits"), [(1, 11), (3, 11), (6, 2)])
def test_the_shortcut_loads_states_as_the_usual_path_does(n_qubits, block_bits, dtype, monkeypatch):
    monkeypatch.setattr(CpuKernel, "most_block_bits", block_bits)  # Small blocks are sliced.
    monkeypatch.setattr(native, "_compile_exact", native._compile_exact.__wrapped__)
    rng = np.random.default_rng(n_qubits)
    encoding, ansatz = raw_feature_vector(2**n_qubits), efficient_su2(n_qubits, reps=1)
    qnn = QNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        backend="exact",
    )
    X = rng.normal(size=(3, 2 << n_qubits)).view(complex)
    X = np.asfortranarray(X if np.dtype(dtype).kind == "c" else X.real, dtype)
    w, cotangent = rng.normal(size=qnn.num_weights), rng.normal(size=(3, 1))
    assert qnn._shortcut(X, w) is not None
    exact = X.astype(complex)
    expected = qnn.forward(exact, w), np.einsum("ro,row->w", cotangent, qnn.backward(exact, w)[1])
    for rows in (X, exact * 1e-200, exact * 1e-90, exact * 1e90, exact * 1e200):
        outputs, pullback = qnn.vjp(rows, w)
        rows[2] = 0
        np.testing.assert_allclose(outputs, expected[0], atol=1e-12, rtol=0)
        np.testing.assert_allclose(pullback(cotangent), expected[1], atol=1e-12, rtol=0)
        with pytest.raises(DataError, match="Row 2 holds only zeros"):
            qnn.vjp(rows, w)


def test_chunks_give_the_answer_of_small_calls():
    rng = np.random.default_rng(0)
    case = random_case(rng, 2, ["rx", "cu", "rzz"])
    qnn, (X, w) = case.qnn(), case.draw(rng, rows=20_000)
    outputs, pullback = qnn.vjp(X, w)
    assert qnn.usage.jobs > 1
    parts = [qnn.vjp(rows, w) for rows in np.split(X, 100)]
    np.testing.assert_allclose(outputs, np.vstack([part for part, _ in parts]), atol=1e-12)
    np.testing.assert_allclose(pullback(outputs), sum(back(part) for part, back in parts))


@pytest.mark.parametrize(("sampling", "rows"), [(False, 10_000), (True, 3000)])
def test_working_memory_does_not_grow_with_the_rows(sampling, rows):
    case = textbook_case(2, 2)
    # A second thread would hold on to its last chunk for a varying time.
    qnn = case.qnn({"kind": "native", "sampling": sampling, "threads": 1}, shots=4)

    def peak(n):
        X, w = case.draw(np.random.default_rng(0), n)
        tracemalloc.start()
        outputs, pullback = qnn.vjp(X, w)
        pullback(outputs)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # The pullback keeps a copy of the inputs, and nothing else that grows with them.
        return most - outputs.nbytes - X.nbytes

    peak(rows)
    assert peak(10 * rows) < 1.2 * peak(rows)


@pytest.mark.parametrize("rows", [3, 500, 40_000], ids=["shortcut", "one call", "chunks"])
@pytest.mark.parametrize("is_affine", [False, True])
def test_a_pullback_outlives_changes_to_the_arguments(rows, is_affine):
    rng = np.random.default_rng(1)
    case = textbook_case(2, 2) if is_affine else random_case(rng, 2, ["u", "cu", "u", "u"])
    qnn, (X, w) = case.qnn(), case.draw(rng, rows)
    outputs, pullback = qnn.vjp(X, w)
    expected = pullback(outputs)
    X += 1
    w += 1
    qnn.vjp(X, w)
    np.testing.assert_array_equal(pullback(outputs), expected)


def test_bad_arguments_are_named():
    qnn = textbook_case(2, 1).qnn()
    with pytest.raises(ValueError, match=r"\(rows, 2\), not \(1, 3\)"):
        qnn.vjp([[1, 2, 3]], np.ones(6))
    with pytest.raises(ValueError, match="6 weights, not 5"):
        qnn.vjp([[1, 2]], np.ones(5))
    with pytest.raises(CircuitError, match="NaN"):
        qnn.forward([[1, np.nan]], np.ones(6))
    with pytest.raises(ValueError, match=r"shape \(2, 1\), not \(1, 2\)"):
        qnn.vjp(np.ones((2, 2)), np.ones(6))[1]([[1, 1]])
    with pytest.raises(ValueError, match="positive integer"):
        textbook_case(2, 1).qnn(shots=0)


def teacher_data():
    case = textbook_case(2, 2)
    X, w = case.draw(np.random.default_rng(0), rows=40)
    return case, X, case.qnn().forward(X, w)[:, 0]


def test_in_neural_network_regressor():
    case, X, y = teacher_data()
    model = NeuralNetworkRegressor(case.qnn(), optimizer=L_BFGS_B(), initial_point=np.ones(12))
    assert model.fit(X, y).score(X, y) > 0.999


def test_in_neural_network_classifier():
    case, X, _ = teacher_data()
    y = np.where(X[:, 0] > 1.1, 1, -1)
    model = NeuralNetworkClassifier(case.qnn(), optimizer=L_BFGS_B(), initial_point=np.ones(12))
    assert model.fit(X * 1.4, y).score(X * 1.4, y) >= 0.9


def test_in_torch_connector():
    torch = pytest.importorskip("torch")
    from qiskit_machine_learning.connectors import TorchConnector

    case = textbook_case(2, 2)
    X, w = case.draw(np.random.default_rng(0), rows=3)
    module = TorchConnector(case.qnn(input_gradients=True), initial_weights=w)
    inputs = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    module(inputs).sum().backward()
    by_inputs, by_weights = case.jacobians(X, w)
    np.testing.assert_allclose(inputs.grad, by_inputs[:, 0], atol=1e-5)
    np.testing.assert_allclose(module.weight.grad, by_weights.sum(axis=(0, 1)), atol=1e-5)


def test_torch_connector_gives_no_wrong_input_gradients_on_patches():
    torch = pytest.importorskip("torch")
    from qiskit_machine_learning.connectors import TorchConnector

    # With as many patches as outputs, it would swap the two axes and not fail.
    case = textbook_case(2, 1)._replace(observables=["IZ", "ZI"])
    module, patches = TorchConnector(case.qnn(input_gradients=True)), torch.ones(3, 2, 2)
    module(patches).sum().backward()
    assert module.weight.grad.any()
    outputs = module(patches.requires_grad_())
    with pytest.raises(ValueError, match="QuantumLayer"):
        outputs.sum().backward()


@pytest.mark.parametrize("container", [tuple, np.array, PauliList])
def test_each_item_of_any_list_of_observables_is_an_output(container):
    circuit = QuantumCircuit(2)
    circuit.x(0)
    qnn = QNN(circuit=circuit, observables=container(["IZ", "ZI"]), backend="exact")
    np.testing.assert_allclose(qnn.forward(None, None), [[-1, 1]])


@pytest.mark.parametrize("seed", range(3))
def test_each_row_may_have_its_own_weights(seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng, 2, ["u", "cu", "rzz", "u"])
    qnn, (X, _) = case.qnn(input_gradients=True), case.draw(rng, rows=3)
    W, cotangent = rng.uniform(0.2, 2, (3, 3)), rng.normal(size=(3, 2))
    outputs, pullback = qnn.vjp(X, W, inputs=True)
    assert qnn.usage.jobs == 1
    alone = [[qnn.forward(x, w), *qnn.backward(x, w)] for x, w in zip(X, W, strict=True)]
    values, *jacobians = map(np.concatenate, zip(*alone, strict=True))
    np.testing.assert_allclose([outputs, qnn.forward(X, W)], [values, values], atol=1e-12)
    for ours, pulled, wanted in zip(
        qnn.backward(X, W), pullback(cotangent), jacobians, strict=True
    ):
        np.testing.assert_allclose(ours, wanted, atol=1e-12)
        np.testing.assert_allclose(pulled, np.einsum("ro,rop->rp", cotangent, wanted), atol=1e-12)


def test_a_sweep_of_weights_is_one_job():
    case = textbook_case(2, 1)
    qnn, W = case.qnn("sampled", shots=4000, seed=0), np.random.default_rng(0).normal(size=(5, 6))
    expected = np.vstack([case.outputs([[1, 2]], w) for w in W])
    for one_row in ([1, 2], [[1, 2]], np.array([[1, 2]])):
        np.testing.assert_allclose(qnn.forward(one_row, W), expected, atol=0.08)
    assert qnn.usage.jobs == 3
    circuit = real_amplitudes(2, reps=2)
    qnn = QNN(circuit=circuit, weight_params=circuit.parameters, backend="exact")
    np.testing.assert_allclose(qnn.forward(None, W), [qnn.forward(None, w)[0] for w in W])
    with pytest.raises(ValueError, match="5 rows of weights for 2 rows of inputs"):
        case.qnn().forward(np.ones((2, 2)), W)


@pytest.mark.parametrize("shape", [(3,), (9000, 3)], ids=["shared", "by row"])
def test_chunks_give_the_input_gradients_of_backward(shape):
    rng = np.random.default_rng(2)
    case = random_case(rng, 2, ["u", "cu"])
    qnn, (X, _), w = case.qnn(input_gradients=True), case.draw(rng, 9000), rng.normal(size=shape)
    outputs, pullback = qnn.vjp(X, w, inputs=True)
    d_inputs, d_weights = pullback(outputs)
    assert qnn.usage == qnn.estimate(9000, gradient=True)
    assert qnn.usage.jobs > 2
    by_inputs, by_weights = (np.einsum("ro,rop->rp", outputs, j) for j in qnn.backward(X, w))
    np.testing.assert_allclose(d_inputs, by_inputs, atol=1e-10)
    np.testing.assert_allclose(d_weights, by_weights if w.ndim > 1 else by_weights.sum(axis=0))


@pytest.mark.parametrize("backend", ["exact", "sampled"])
@pytest.mark.parametrize("rows", [0, 3, 5000])
@pytest.mark.parametrize("inputs", [None, False, True], ids=["forward", "weights", "both"])
def test_a_call_spends_its_estimate(backend, rows, inputs):
    case = textbook_case(2, 1)
    qnn, (X, w) = case.qnn(backend, shots=2), case.draw(np.random.default_rng(0), rows)
    estimate = qnn.estimate(rows, gradient=inputs is not None, inputs=inputs)
    assert qnn.usage.jobs == 0
    if inputs is None:
        qnn.forward(X, w)
    else:
        outputs, pullback = qnn.vjp(X, w, inputs=inputs)
        pullback(outputs)
    assert qnn.usage == estimate


def test_the_effective_dimension_is_estimator_qnns():
    encoding, ansatz = z_feature_map(2, reps=1), real_amplitudes(2, reps=1)
    parts = {"input_params": encoding.parameters, "weight_params": ansatz.parameters}
    parts["circuit"], estimator = encoding.compose(ansatz), StatevectorEstimator()
    theirs = EstimatorQNN(**parts, estimator=estimator, default_precision=0.0)
    rng = np.random.default_rng(0)
    weights, inputs = rng.uniform(0, 3, (3, 4)), rng.uniform(0, 3, (4, 2))
    ours, expected = (
        EffectiveDimension(qnn, weights, inputs).get_effective_dimension(5000)
        for qnn in (QNN(**parts, backend="exact"), theirs)
    )
    assert ours == pytest.approx(expected)
