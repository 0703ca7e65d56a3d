"""ProbabilityQNN, against SamplerQNN and Statevector."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.primitives import StatevectorSampler
from qiskit.quantum_info import Statevector
from qiskit.transpiler import CouplingMap
from qiskit_aer.noise import NoiseModel, ReadoutError
from qiskit_machine_learning.algorithms import NeuralNetworkClassifier
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.exceptions import QiskitMachineLearningError
from qiskit_machine_learning.neural_networks import EffectiveDimension, SamplerQNN
from qiskit_machine_learning.optimizers import L_BFGS_B

from qiskit_qnn import ProbabilityQNN
from qiskit_qnn.errors import CircuitError, ConfigError, TooWideError

ENCODING, ANSATZ = zz_feature_map(3, reps=1), real_amplitudes(3, reps=1)
CIRCUIT = ENCODING.compose(ANSATZ)
PARAMETERS = {"input_params": list(ENCODING.parameters), "weight_params": list(ANSATZ.parameters)}
X, W = np.random.default_rng(0).uniform(-2, 2, (2, 3)), np.linspace(-2, 2.5, 6)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def parity(outcome):
    return outcome.bit_count() % 2


READINGS = {
    "all": {},
    "parity": {"interpret": parity, "output_shape": 2},
    "spare outputs": {"interpret": lambda k: np.int64(k % 3), "output_shape": 5},
    "tuples": {"interpret": lambda k: (k & 1, k % 3), "output_shape": (2, 3)},
}


def ours(circuit=CIRCUIT, backend="exact", **keywords):
    return ProbabilityQNN(circuit=circuit, backend=backend, **PARAMETERS | keywords)


def chances(qubits):
    values = [[*PARAMETERS["input_params"], *PARAMETERS["weight_params"]]] * len(X)
    bound = [dict(zip(names, [*x, *W], strict=True)) for names, x in zip(values, X, strict=True)]
    return np.array(
        [Statevector(CIRCUIT.assign_parameters(b)).probabilities(qubits) for b in bound]
    )


@pytest.mark.parametrize("name", READINGS)
def test_it_gives_what_sampler_qnn_gives(name):
    keywords = READINGS[name] | {"input_gradients": True}
    qnn, theirs = ours(**keywords), SamplerQNN(circuit=CIRCUIT, **PARAMETERS, **keywords)
    assert qnn.output_shape == theirs.output_shape
    for inputs in (X[:1], X[0], X[None, :1]):
        assert_allclose(qnn.forward(inputs, W), theirs.forward(inputs, W), atol=1e-7, strict=True)
    for own, other in zip(qnn.backward(X[:1], W), theirs.backward(X[:1], W), strict=True):
        assert_allclose(own, other, atol=1e-7, strict=True)


@pytest.mark.parametrize("name", READINGS)
@pytest.mark.parametrize("rows", [0, 2, 3000])
def test_vjp_agrees_with_backward(name, rows, rng):
    qnn, inputs = ours(**READINGS[name]), rng.normal(size=(rows, 3))
    outputs, pullback = qnn.vjp(inputs, W)
    assert_allclose(outputs, qnn.forward(inputs, W), atol=1e-12, strict=True)
    cotangent = rng.normal(size=outputs.shape)
    expected = np.tensordot(cotangent, qnn.backward(inputs, W)[1], outputs.ndim) if rows else 0
    assert_allclose(pullback(cotangent), expected, atol=1e-9)


def measuring(*registers):
    """Each register is a list of the qubits that are read into it, or None for an unused bit."""
    circuit = CIRCUIT.copy()
    for index, qubits in enumerate(registers):
        circuit.add_register(register := ClassicalRegister(len(qubits), f"r{index}"))
        for qubit, bit in zip(qubits, register, strict=True):
            if qubit is not None:
                circuit.measure(qubit, bit)
    return circuit


@pytest.mark.parametrize(
    "registers", [[[0, 1, 2]], [[2, 0, 1]], [[1]], [[2], [0, 1]], [[2, None, 0]], [[1, 1]]], ids=str
)
def test_final_measurements_say_what_is_read(registers):
    circuit, sampler = measuring(*registers), StatevectorSampler(default_shots=20_000, seed=0)
    theirs = SamplerQNN(circuit=circuit, sampler=sampler, **PARAMETERS)
    # Four standard errors of their shots.
    assert_allclose(ours(circuit).forward(X[0], W), theirs.forward(X[0], W), atol=0.015)


def test_measurements_of_every_kind_give_exact_probabilities():
    assert_allclose(ours(measuring([2], [0])).forward(X, W)[:, :4], chances([2, 0]), atol=1e-12)
    after_idle_clbits = measuring([None] * 3).measure_all(inplace=False)
    nested = QuantumCircuit(3, 3).compose(measuring([0, 1, 2]).to_instruction())
    for circuit in (after_idle_clbits, nested, measuring([None])):
        assert_allclose(ours(circuit).forward(X, W), chances([0, 1, 2]), atol=1e-12)
    high_bit = ours(measuring([None, None, None, 1])).forward(X, W)
    assert_allclose(high_bit[:, [0, 8]], chances([1]), atol=1e-12)


@pytest.mark.parametrize("when", ["never", "before", "after"])
def test_a_transpiled_circuit_is_read_on_the_users_qubits(when):
    circuit = CIRCUIT.measure_all(inplace=False) if when == "before" else CIRCUIT
    chip = {"coupling_map": CouplingMap.from_line(6), "basis_gates": ["rz", "sx", "cz"]}
    circuit = transpile(circuit, initial_layout=[4, 2, 3], seed_transpiler=0, **chip)
    circuit = circuit.measure_all(inplace=False) if when == "after" else circuit
    assert_allclose(ours(circuit).forward(X, W), chances([0, 1, 2]), atol=1e-9)


def test_a_measurement_mid_circuit_is_refused():
    circuit = measuring([1])
    circuit.h(0)
    ours(circuit)
    circuit.cx(1, 2)
    with pytest.raises(CircuitError, match="Qubit 1 is measured mid-circuit, before a 'cx'"):
        ours(circuit)


@pytest.mark.parametrize(
    "keywords",
    [
        {"interpret": parity},
        {"interpret": parity, "output_shape": 1},
        {"interpret": parity, "output_shape": (2, 2)},
        {"interpret": lambda k: k / 8, "output_shape": 2},
        {"interpret": lambda k: -1, "output_shape": 2},
        {"interpret": parity, "output_shape": 0},
        {"interpret": "parity", "output_shape": 2},
    ],
)
def test_a_bad_interpretation_is_named_and_changes_nothing(keywords):
    qnn = ours()
    with pytest.raises(ConfigError, match="interpret") as caught:
        qnn.set_interpret(**keywords)
    assert isinstance(caught.value, QiskitMachineLearningError)
    assert_allclose(qnn.forward(X, W), chances([0, 1, 2]), atol=1e-12)


def test_set_interpret_and_pickling():
    qnn = ours()
    qnn.vjp(X, W)
    qnn.set_interpret(parity, 2)
    expected = ours(**READINGS["parity"]).forward(X, W)
    assert qnn.interpret is parity
    assert_allclose(qnn.vjp(X, W)[0], expected)
    assert_allclose(pickle.loads(pickle.dumps(qnn)).forward(X, W), expected)


@pytest.mark.parametrize("name", ["all", "parity"])
def test_shots_are_seeded_and_counted(name):
    keywords = READINGS[name] | {"input_gradients": True}
    exact = ours(**keywords)
    qnn, twin = (ours(backend="sampled", shots=10**6, seed=1, **keywords) for _ in range(2))
    outputs = qnn.forward(X, W)
    assert np.array_equal(outputs, twin.forward(X, W))
    assert (qnn.usage.jobs, qnn.usage.shots) == (1, 2 * 10**6)
    assert_allclose(outputs, exact.forward(X, W), atol=0.002)
    # An input's derivative adds up several angles', each with a factor of up to 10.
    for own, other, error in zip(
        qnn.backward(X, W), exact.backward(X, W), [0.03, 0.002], strict=True
    ):
        assert_allclose(own, other, atol=error)


@pytest.mark.parametrize("kind", [{"kind": "aer"}, {"kind": "native", "sampling": True}])
def test_a_noise_models_readout_error_reaches_the_right_bit(kind):
    noise = NoiseModel()
    noise.add_readout_error(ReadoutError([[0, 1], [1, 0]]), [2])
    given = {"options": {"noise_model": noise}} if kind["kind"] == "aer" else {"noise_model": noise}
    qnn = ours(measuring([2, 0, 1]), kind | given, shots=10_000, seed=0)
    assert_allclose(qnn.forward(X, W), chances([2, 0, 1])[:, np.arange(8) ^ 1], atol=0.02)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
def test_a_wide_circuits_outcomes_are_interpreted_as_they_occur(backend):
    angle, circuit = Parameter("w"), QuantumCircuit(41)
    circuit.ry(angle, 0)
    circuit.cx(range(40), range(1, 41))
    keywords = {"circuit": circuit, "weight_params": [angle], "backend": backend, "seed": 0}
    qnn = ProbabilityQNN(**keywords, **READINGS["parity"], shots=10_000)
    outputs, pullback = qnn.vjp(None, [1.0])
    assert outputs[0, 1] == pytest.approx(np.sin(0.5) ** 2, abs=0.02)
    assert pullback([[0, 1]]) == pytest.approx([np.sin(1) / 2], abs=0.02)
    with pytest.raises(TooWideError, match="Give interpret"):
        ProbabilityQNN(**keywords)


@pytest.mark.parametrize("name", ["all", "parity"])
def test_amplitude_encoding_with_input_gradients(name, rng):
    loading, inputs = raw_feature_vector(8), rng.normal(size=(2, 8))
    keywords = {"input_params": loading.parameters, "input_gradients": True, **READINGS[name]}
    qnn = ours(loading.compose(ANSATZ), **keywords)
    states = [
        Statevector(x / np.linalg.norm(x)).evolve(ANSATZ.assign_parameters(W)) for x in inputs
    ]
    bin_of = list(map(qnn.interpret, range(8)))
    expected = [np.bincount(bin_of, state.probabilities()) for state in states]
    assert_allclose(qnn.forward(inputs, W), expected, atol=1e-12)
    slopes = [qnn.forward(inputs + s, W) - qnn.forward(inputs - s, W) for s in 1e-6 * np.eye(8)]
    assert_allclose(qnn.backward(inputs, W)[0], np.stack(slopes, axis=-1) / 2e-6, atol=1e-8)


def test_in_neural_network_classifier(rng):
    x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(2)
    circuit.ry(x + w, 1)
    keywords = {"input_params": [x], "weight_params": [w], **READINGS["parity"]}
    inputs = rng.uniform(-1, 1, (30, 1))
    labels = (inputs[:, 0] > 0).astype(int)
    fitted = [
        NeuralNetworkClassifier(
            qnn, "cross_entropy", True, L_BFGS_B(maxiter=10), initial_point=np.array([1.0])
        ).fit(inputs, labels)
        for qnn in (ours(circuit, **keywords), SamplerQNN(circuit=circuit, **keywords))
    ]
    assert_allclose(fitted[0].weights, fitted[1].weights, atol=1e-5)
    assert fitted[0].score(inputs, labels) > 0.8


def test_its_effective_dimension_is_sampler_qnns():
    own, other = (
        EffectiveDimension(qnn, np.array([W, W / 2]), X).get_effective_dimension(5000)
        for qnn in (ours(), SamplerQNN(circuit=CIRCUIT, **PARAMETERS))
    )
    assert own == pytest.approx(other, rel=1e-5)


def test_sparse_arrays():
    sparse = pytest.importorskip("sparse")
    qnn, dense = ours(sparse=True, **READINGS["tuples"]), ours(**READINGS["tuples"])
    assert isinstance(qnn.forward(X, W), sparse.COO)
    assert_allclose(qnn.forward(X, W).todense(), dense.forward(X, W))
    assert_allclose(qnn.backward(X, W)[1].todense(), dense.backward(X, W)[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parity", "all"])
def test_in_torch_connector(name):
    torch = pytest.importorskip("torch")
    from qiskit_machine_learning.connectors import TorchConnector

    keywords, results = READINGS[name] | {"input_gradients": True}, []
    for qnn in (ours(**keywords), SamplerQNN(circuit=CIRCUIT, **PARAMETERS, **keywords)):
        module = TorchConnector(qnn, initial_weights=W)
        inputs = torch.tensor(X, dtype=torch.float32, requires_grad=True)
        outputs = module(inputs)
        (outputs**2).sum().backward()
        results.append([outputs.detach(), inputs.grad, module.weight.grad])
    for own, other in zip(*results, strict=True):
        assert_allclose(own, other, atol=1e-5)


def test_on_a_paid_device(ibm_server):
    w, circuit = Parameter("w"), QuantumCircuit(2)
    circuit.ry(w, 1)
    circuit.cx(1, 0)
    entry = {"kind": "ibm", "max_qpu_seconds": 300}
    qnn = ProbabilityQNN(circuit=circuit, weight_params=[w], backend=entry, shots=2000)
    outputs, pullback = qnn.vjp(None, [np.pi / 3])
    assert_allclose(outputs, [[0.75, 0, 0, 0.25]], atol=0.06)
    assert pullback([[0, 0, 0, 1]]) == pytest.approx([np.sin(np.pi / 3) / 2], abs=0.06)
    assert qnn.usage.jobs == len(ibm_server.completed) == 1
