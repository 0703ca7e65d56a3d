"""What every backend promises, run over all of them."""

import pickle

import numpy as np
import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from scipy import stats

from qiskit_qnn.backends import memory
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.runs.run import Run
from tests.support.cards import needs_a_gpu
from tests.support.reference import Case, textbook_case

NATIVE = {"kind": "native", "sampling": True}
IDEAL_SHOTS = {
    "aer": "aer",
    "sampled": "sampled",
    "native, empty noise model": {**NATIVE, "noise_model": NoiseModel()},
    "aer, density matrix": {"kind": "aer", "options": {"method": "density_matrix"}},
    "aer, real shots": {"kind": "aer", "options": {"method": "matrix_product_state"}},
    "another provider": {"kind": "provider", "device": AerSimulator(), "readout_correction": False},
}
SHOTS = {
    **IDEAL_SHOTS,
    "fake_fez": "fake_fez",
    "fake_fez on aer": {"kind": "aer", "device": "fake_fez", "max_copies": 2},
    "native, faint rates": {**NATIVE, "depolarizing_error": 1e-3, "readout_error": 1e-3},
}
EXACT = {"exact": "exact", "gpu": pytest.param("gpu", marks=needs_a_gpu)}
ALL = {**EXACT, **SHOTS}
FALSE_ALARM = 1e-5


def over(backends):
    return pytest.mark.parametrize("backend", backends.values(), ids=list(backends))


def small_case():
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 2), QuantumCircuit(2)
    circuit.ry(x[0] * w[0], 0)
    circuit.rx(x[1], 1)
    circuit.crx(w[1], 0, 1)
    circuit.rz(w[0], 1)
    observables = [SparsePauliOp("IZ"), SparsePauliOp(["XZ", "YX", "II"], [0.5, -0.5, 2])]
    return Case(circuit, list(x), list(w), observables)


@over(ALL)
def test_outputs_and_gradients_are_the_circuits(backend):
    case = small_case()
    X, w = case.draw(np.random.default_rng(0))
    qnn = case.qnn(backend, shots=4000, seed=0, input_gradients=True)
    # Five standard deviations of a mean of 4,000 shots; derivatives sum a few such means.
    tolerance = 1e-6 if backend in ("exact", "gpu") else 5 / np.sqrt(4000)
    np.testing.assert_allclose(qnn.forward(X, w), case.outputs(X, w), atol=tolerance)
    for actual, expected in zip(qnn.backward(X, w), case.jacobians(X, w), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2 * tolerance)


@over(ALL)
def test_a_call_spends_what_was_estimated_in_one_job(backend):
    lowered = lower(*small_case())
    evaluator = resolve_backend(backend).compile(lowered.program, Run())
    request = Request(rows=5, gradient_rows=3, shots=8, output_shots=32)
    estimate = evaluator.estimate([request])
    angles = np.ones((5, lowered.program.n_slots))
    evaluation = evaluator.evaluate(angles, request, np.random.default_rng(0))
    assert evaluation.usage == estimate
    assert estimate.jobs == 1
    assert evaluation.values.shape == (5, 3)
    assert evaluation.pullback(np.ones((3, 3))).shape == (3, lowered.program.n_slots)


@over(SHOTS)
def test_a_seed_repeats_a_sequence_of_different_calls(backend):
    case = small_case()
    data = case.draw(np.random.default_rng(0), rows=4)
    first, again, other = (case.qnn(backend, shots=64, seed=seed) for seed in (1, 1, 2))
    calls = [first.forward(*data) for _ in range(2)]
    np.testing.assert_array_equal(calls, [again.forward(*data) for _ in range(2)])
    assert not np.array_equal(calls[0], calls[1])
    assert not np.array_equal(calls[0], other.forward(*data))


def assert_drawn_from(samples, mean, variance):
    """Independent samples, by column, have this mean and variance and are uncorrelated."""
    n = len(samples)
    z = stats.norm.isf(FALSE_ALARM)
    scores = (samples - mean) / np.sqrt(variance)
    assert np.abs(scores.mean(axis=0)).max() < z / np.sqrt(n)
    low, high = stats.chi2.ppf([FALSE_ALARM, 1 - FALSE_ALARM], n) / n
    assert low < (scores**2).mean(axis=0).min() <= (scores**2).mean(axis=0).max() < high
    between_columns = scores.T @ scores / n
    assert np.abs(np.triu(between_columns, 1)).max() < z / np.sqrt(n)
    assert np.abs((scores[1:] * scores[:-1]).mean(axis=0)).max() < z / np.sqrt(n)


@over(IDEAL_SHOTS)
def test_outputs_and_gradients_have_the_noise_of_their_shots(backend):
    case, shots, rows = textbook_case(1, 1), 50, 500
    X, w = np.array([[0.9]]), np.array([0.7, 1.1, 0.4])
    value = case.outputs(X, w).item()
    shifted = np.array(
        [[case.outputs(X, w + s * d).item() for s in (1, -1)] for d in np.pi / 2 * np.eye(3)[:2]]
    )
    lowered = lower(*case)
    evaluator = resolve_backend(backend).compile(lowered.program, Run())
    angles = lowered.angles(X.repeat(rows, axis=0), w).angles
    request = Request(rows, rows, shots, 4 * shots)
    values, pullback, usage, *_ = evaluator.evaluate(angles, request, np.random.default_rng(3))

    assert usage.shots == rows * shots * (4 + 2 * 2)  # The last rz and the encoding take none.
    assert_drawn_from(
        np.hstack([values, pullback(np.ones((rows, 1)))[:, 1:]]),
        mean=np.array([value, *(shifted[:, 0] - shifted[:, 1]) / 2]),
        variance=np.array([(1 - value**2) / 4, *(1 - shifted**2).sum(axis=1) / 4]) / shots,
    )


@over(IDEAL_SHOTS)
def test_terms_of_one_basis_share_their_shots(backend):
    bell = QuantumCircuit(2)
    bell.h(0)
    bell.cx(0, 1)
    outputs = Case(bell, [], [], ["IZ", "ZI", "XX", "YY"]).qnn(backend, shots=9, seed=0)
    outputs = outputs.forward(np.zeros((20, 0)), None)
    np.testing.assert_allclose(outputs[:, 0], outputs[:, 1])
    assert outputs[:, 0].std() > 0.1
    np.testing.assert_allclose(outputs[:, 2:], [[1, -1]] * 20)


@pytest.mark.parametrize("backend", ["exact", "sampled", "aer", {**NATIVE, "readout_error": 0.1}])
def test_too_wide_a_circuit_is_refused_with_its_size_and_a_remedy(backend):
    with pytest.raises(TooWideError, match=r"40 qubits.*needs \d+.* TiB.*reuploading"):
        textbook_case(40, 5).qnn(backend)


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, request):
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", limit := tmp_path / "max")
    request.addfinalizer(memory.usable_bytes.cache_clear)
    limit.write_text("max\n")
    memory.usable_bytes.cache_clear()
    textbook_case(16, 5).qnn()
    limit.write_text(f"{2**20}\n")
    memory.usable_bytes.cache_clear()
    with pytest.raises(TooWideError, match="512 KiB"):
        textbook_case(16, 5).qnn()


@over(ALL)
def test_a_network_pickles(backend):
    case = small_case()
    data = case.draw(np.random.default_rng(0))
    qnn = case.qnn(backend, shots=16, seed=0)
    copy = pickle.loads(pickle.dumps(qnn))
    np.testing.assert_array_equal(copy.forward(*data), qnn.forward(*data))
