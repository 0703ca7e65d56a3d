"""Programs whose values are the probabilities of bins, on every backend, against Statevector."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit import QuantumCircuit
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import Statevector

from qiskit_qnn.backends.native.cpu import kernel as cpu
from qiskit_qnn.backends.native.exact import AdjointEvaluator, ConeEvaluator
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import probabilities_of
from qiskit_qnn.errors import CircuitError, TooWideError
from qiskit_qnn.runs.run import Run


def lowered(circuit, qubits, count, rule=None):
    return lower(circuit, [], circuit.parameters, probabilities_of(qubits, count, rule))


def slow_values(circuit, weights, qubits, count, rule):
    chances = Statevector(circuit.assign_parameters(weights)).probabilities(list(qubits))
    return np.bincount(np.arange(len(chances)) % count if rule is None else rule, chances, count)


def slow_jacobian(circuit, weights, *bins):
    """Each parameter of these circuits is the angle of one rotation."""
    shifts = np.pi / 2 * np.eye(len(weights))
    up, down = (
        [slow_values(circuit, weights + s, *bins) for s in both] for both in (shifts, -shifts)
    )
    return (np.array(up) - down).T / 2


def measured(evaluator, low, weights, shots=0):
    """The values of one row, and their Jacobian by the weights from the pullback."""
    trace = low.angles(np.zeros((1, 0)), weights)
    result = evaluator.evaluate(trace.angles, Request(1, 1, shots, shots), np.random.default_rng(0))
    units = np.eye(result.values.shape[1])[:, None]
    assert_allclose(result.jacobian()[0], [result.pullback(u)[0] for u in units], atol=1e-12)
    jacobian = [low.weight_gradient(trace, result.pullback, unit) for unit in units]
    return low.observables.outputs(result.values)[0], np.array(jacobian)


def random_case(seed, n_qubits):
    rng = np.random.default_rng(seed)
    circuit = efficient_su2(n_qubits, reps=1, entanglement=rng.choice(["linear", "circular"]))
    qubits = rng.permutation(n_qubits)[: rng.integers(1, n_qubits + 1)]
    count = int(rng.integers(2, 6))
    rule = rng.integers(count, size=2 ** len(qubits)) if seed % 2 else None
    return circuit, rng.uniform(-3, 3, circuit.num_parameters), (qubits, count, rule)


@pytest.mark.parametrize("block_bits", [2, 11])
@pytest.mark.parametrize("seed", range(6))
def test_exact_values_and_gradients(seed, block_bits, monkeypatch):
    monkeypatch.setattr(cpu.CpuKernel, "most_block_bits", block_bits)
    circuit, weights, bins = random_case(seed, 2 + seed)
    low = lowered(circuit, *bins)
    values, jacobian = measured(AdjointEvaluator(low.program), low, weights)
    assert_allclose(values, slow_values(circuit, weights, *bins), atol=1e-12)
    assert_allclose(jacobian, slow_jacobian(circuit, weights, *bins), atol=1e-12)


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_each_row_has_its_own_cotangent(kept_bytes, monkeypatch):
    monkeypatch.setattr(cpu, "KEPT_BYTES", kept_bytes)
    program, rng = lowered(efficient_su2(4), range(4), 3).program, np.random.default_rng(0)
    angles, cotangent = rng.uniform(-3, 3, (9, program.n_slots)), rng.normal(size=(7, 3))
    result = AdjointEvaluator(program).evaluate(angles, Request(9, 7), rng)
    expected = np.einsum("rb,rbs->rs", cotangent, result.jacobian())
    assert_allclose(result.pullback(cotangent), expected, atol=1e-12)


NEARLY_IDEAL = {
    "sampled": "sampled",
    "aer": "aer",
    "aer shots": {"kind": "aer", "options": {"method": "matrix_product_state"}},
    "noisy": {"kind": "native", "sampling": True, "depolarizing_error": 1e-9},
}


@pytest.mark.parametrize("name", NEARLY_IDEAL)
@pytest.mark.parametrize("seed", [2, 3])
def test_shots_and_shifts(name, seed):
    (circuit, weights, bins), shots = random_case(seed, 3), 4000
    low = lowered(circuit, *bins)
    evaluator = resolve_backend(NEARLY_IDEAL[name]).compile(low.program, Run())
    values, jacobian = measured(evaluator, low, weights, shots)
    assert values.sum() == pytest.approx(1)
    # A share's standard error is at most 0.5 / √shots, and a derivative's is less.
    assert_allclose(values, slow_values(circuit, weights, *bins), atol=2 / shots**0.5)
    assert_allclose(jacobian, slow_jacobian(circuit, weights, *bins), atol=2 / shots**0.5)


@pytest.mark.parametrize("backend", ["exact", "sampled", "aer"])
def test_a_number_of_seventy_bits_needs_no_table(backend):
    ghz = QuantumCircuit(70)
    ghz.h(0)
    ghz.cx(range(69), range(1, 70))
    program = lowered(ghz, range(70), 5).program
    evaluator = resolve_backend(backend).compile(program, Run())
    result = evaluator.evaluate(np.zeros((1, 0)), Request(1, 0, 0, 400), np.random.default_rng(0))
    assert np.flatnonzero(result.values).tolist() == [0, (2**70 - 1) % 5]
    assert result.values[0, 0] == pytest.approx(0.5, abs=0.1)


def test_a_wide_shallow_circuit_is_sampled_but_refused_on_exact():
    program = lowered(efficient_su2(60, reps=1, entanglement="pairwise"), range(60), 3).program
    with pytest.raises(TooWideError, match="joint state"):
        resolve_backend("exact").compile(program, Run())
    angles = np.zeros((1, program.n_slots))
    angles[0, -1] = np.pi  # The last qubit's last turn.
    evaluator = resolve_backend("sampled").compile(program, Run())
    values = evaluator.evaluate(angles, Request(1, 0, 0, 16), np.random.default_rng(0)).values
    assert values.tolist() == [np.eye(3)[2**59 % 3].tolist()]


def test_cones_decline_bins():
    program = lowered(efficient_su2(3), range(3), 3).program
    ConeEvaluator(replace(program, bins=None))
    with pytest.raises(ValueError, match="can't be split"):
        ConeEvaluator(program)


@pytest.mark.parametrize(
    "bins", [([0, 0], 2), ([], 2), ([0, 7], 3), ([0], 2, [0, 2]), ([0], 2, [0])]
)
def test_bad_bins_are_refused(bins):
    with pytest.raises(CircuitError):
        lowered(efficient_su2(2), *bins)
