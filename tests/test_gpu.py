"""``gpu`` gives what ``exact`` gives, through the networks, the estimators and the layer."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn import QNN, ProbabilityQNN, QNNClassifier, QNNRegressor
from qiskit_qnn.backends.native.exact import ConeEvaluator
from qiskit_qnn.circuits.amplitudes import amplitude_encoding
from qiskit_qnn.circuits.outputs import z_on
from qiskit_qnn.errors import CircuitError, DataError
from tests.support.cards import any_card, has_gpu  # noqa: F401
from tests.support.reference import Case, textbook_case

pytestmark = [pytest.mark.usefixtures("any_card"), pytest.mark.slow]
CPU = {"kind": "native", "processor": "cpu"}


def affine(backend):
    sums = [SparsePauliOp(["XZ", "YX", "II"], [0.5, -0.5, 2]), "IZ"]
    return textbook_case(2, 1)._replace(observables=sums).qnn(backend)


def nonlinear(backend):
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 2), QuantumCircuit(2)
    circuit.ry(x[0] * x[1] * w[0] + 1, 0)
    circuit.crx(w[1] ** 2 + (x[0] * w[0]).sin() / x[1], 0, 1)
    return Case(circuit, list(x), list(w), ["ZY"]).qnn(backend)


def probabilities(backend):
    case = textbook_case(3, 1)
    parts = {"circuit": case.circuit, "input_params": case.inputs, "weight_params": case.weights}
    return ProbabilityQNN(**parts, interpret=lambda n: n % 3, output_shape=3, backend=backend)


def cones(backend):
    x, w, circuit = ParameterVector("x", 24), ParameterVector("w", 2), QuantumCircuit(24)
    for qubit in range(24):
        circuit.ry(x[qubit] * w[qubit % 2], qubit)
    circuit.cx(range(0, 24, 2), range(1, 24, 2))
    qnn = Case(circuit, list(x), list(w), [z_on(q, 24) for q in range(23, 0, -2)]).qnn(backend)
    assert isinstance(qnn._evaluator(), ConeEvaluator)
    return qnn


def amplitudes(backend, transform=lambda x: x):
    x, circuit, ansatz = ParameterVector("x", 7), QuantumCircuit(3), real_amplitudes(3, reps=1)
    circuit.append(amplitude_encoding([transform(each) for each in reversed(x)]), range(3))
    parts = {"input_params": x, "weight_params": ansatz.parameters, "observables": ["XYZ", "ZIZ"]}
    return QNN(circuit=circuit.compose(ansatz), **parts, backend=backend)


def computed_amplitudes(backend):
    return amplitudes(backend, lambda x: x + 1)


NETWORKS = [affine, nonlinear, probabilities, cones, amplitudes, computed_amplitudes]


@pytest.mark.parametrize("network", NETWORKS)
def test_a_network(network):
    def results(qnn):
        rng = np.random.default_rng(0)
        X, w = rng.uniform(0.2, 2, (2, qnn.num_inputs)), rng.uniform(0.2, 2, qnn.num_weights)
        (outputs, pullback), (_, both) = qnn.vjp(X, w), qnn.vjp(X, w, inputs=True)
        return np.concatenate([outputs, pullback(outputs), *both(outputs)], axis=None)

    assert_allclose(results(network("gpu")), results(network("exact")), atol=1e-12)


def test_bad_rows_get_the_errors_that_they_get_on_the_cpu():
    with pytest.raises(CircuitError, match="not finite"):
        affine("gpu").vjp([[0.0, np.nan]], np.ones(6))
    with pytest.raises(DataError, match="only zeros"):
        amplitudes("gpu").vjp(np.zeros((1, 7)), np.ones(6))


@pytest.mark.parametrize(
    ("estimator", "keywords"),
    [
        (QNNClassifier, {"multiclass": "ovo"}),
        (QNNClassifier, {"optimizer": "spsa", "feature_noise": 0.1}),
        (QNNRegressor, {"optimizer": "gauss_newton"}),
        (QNNRegressor, {"optimizer": "natural_gradient"}),
    ],
)
def test_a_fit(estimator, keywords, monkeypatch):
    # Gauss-Newton's own rounding would hide a difference between the kernels.
    monkeypatch.setattr("qiskit_qnn.training.optimizers.local_model._PRECISION", np.float64)
    X, y = np.random.default_rng(0).normal(size=(11, 2)), np.arange(11) % 3
    size = {"n_qubits": 2, "n_layers": 1, "max_steps": 2, "batch_size": 4, "alpha": 0.1}
    settings = {**size, "validation_fraction": 0.3, "random_state": 0, **keywords}
    gpu, cpu = (estimator(backend=name, **settings).fit(X, y) for name in ("gpu", "exact"))
    assert_allclose(gpu.weights_, cpu.weights_, atol=1e-7)
    assert gpu.history_ == [pytest.approx(record, abs=1e-7) for record in cpu.history_]
    assert gpu.usage_ == cpu.usage_
    assert_allclose(pickle.loads(pickle.dumps(gpu)).predict(X[:2]), cpu.predict(X[:2]), atol=1e-7)


@pytest.mark.parametrize("n_features", [3, 4])
def test_amplitudes_of_a_huge_table_which_is_kept_in_single_precision(monkeypatch, n_features):
    for limit in ("_NUMBERS_AT_ONCE", "_MOST_DOUBLES", "_WIDE_TABLE"):
        monkeypatch.setattr(f"qiskit_qnn.model.scaling.{limit}", 1)
    monkeypatch.delattr("qiskit_qnn.backends.native.cuda.circuit._angles_on_host")
    X, y = np.random.default_rng(0).normal(size=(3, n_features)), np.arange(3.0)
    settings = {"encoding": "amplitude", "n_layers": 1, "max_steps": 1, "random_state": 0}
    gpu, cpu = (QNNRegressor(backend=name, **settings).fit(X, y) for name in ("gpu", "exact"))
    assert gpu.history_ == [pytest.approx(record, abs=1e-12) for record in cpu.history_]


def test_a_fits_rows_are_sent_once(any_card):  # noqa: F811
    if has_gpu():
        pytest.skip("Only the stand-in counts what is copied.")
    X, y = np.random.default_rng(0).normal(size=(4, 40)), np.arange(4.0)
    x, w, circuit = ParameterVector("x", 40), ParameterVector("w", 1), QuantumCircuit(1)
    circuit.ry(sum(x) * w[0], 0)
    parts = {"encoding": circuit, "input_params": x, "ansatz": None, "backend": "gpu"}
    model, copied = QNNRegressor(**parts, max_steps=3, feature_noise=0, validation_fraction=0), []
    model.set_callbacks(lambda *_: copied.append(any_card.copied)).fit(X, y)
    assert copied[0] > X.size
    assert 0 < copied[2] - copied[1] <= 3 * len(X) + 2 * len(w)


class TestTheLayer:
    @pytest.fixture(autouse=True)
    def tensors(self, monkeypatch):
        self.torch = pytest.importorskip("torch")
        if has_gpu() and not self.torch.cuda.is_available():
            pytest.skip("This build of PyTorch has no CUDA.")
        self.device = "cuda" if has_gpu() else "cpu"
        if not has_gpu():
            monkeypatch.setattr("qiskit_qnn.torch._is_on_a_gpu", lambda tensor: True)

    def step(self, qnn, dtype="float64", leading=(2, 1)):
        from qiskit_qnn.torch import QuantumLayer

        self.torch.manual_seed(0)
        layer = QuantumLayer(qnn).double().to(self.device)
        x = self.torch.rand(qnn.num_inputs, *leading, dtype=getattr(self.torch, dtype)) + 0.2
        x = x.to(self.device).movedim(0, -1).requires_grad_()  # It isn't contiguous.
        outputs = layer(x)
        return outputs, *self.torch.autograd.grad(outputs.square().sum(), (x, layer.weight))

    @pytest.mark.parametrize(
        ("network", "dtype"),
        [*((each, "float64") for each in NETWORKS), (affine, "float32"), (amplitudes, "cdouble")],
    )
    def test_exact_follows_its_tensors(self, network, dtype):
        following, staying = network("exact"), network(CPU)
        self.torch.testing.assert_close(self.step(following, dtype), self.step(staying, dtype))
        assert following._card_circuits and not staying._card_circuits
        assert following.usage == staying.usage
        assert pickle.loads(pickle.dumps(affine("exact")))._card_circuits == {}

    def test_no_rows(self):
        found, expected = (self.step(affine(name), leading=(0,)) for name in ("gpu", CPU))
        self.torch.testing.assert_close(found, expected)

    def test_a_vector_of_weights_for_each_row(self):
        from qiskit_qnn.torch import QuantumLayer

        def gradients(backend):
            func, layer = self.torch.func, QuantumLayer(nonlinear(backend))
            loss = lambda w, x: func.functional_call(layer, {"weight": w}, (x,)).sum()  # noqa: E731
            return func.vmap(func.grad(loss, (0, 1)))(numbers, numbers + 1)

        numbers = self.torch.arange(4.0, device=self.device).reshape(2, 2)
        self.torch.testing.assert_close(gradients("gpu"), gradients(CPU))

    @pytest.mark.parametrize("network", NETWORKS[:-1])
    def test_a_step_copies_no_array(self, network, any_card):  # noqa: F811
        if has_gpu():
            pytest.skip("Only the stand-in counts what is copied.")
        self.step(qnn := network("gpu"), leading=())
        tables = any_card.copied
        self.step(qnn, leading=())
        assert any_card.copied == tables
