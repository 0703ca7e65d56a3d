"""Wide programs: light cones, streamed shots and Aer's matrix product states."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp, Statevector
from scipy.stats import chisquare
from sklearn.datasets import load_breast_cancer

from qiskit_qnn import QNNClassifier
from qiskit_qnn.backends.native.exact import AdjointEvaluator, ConeEvaluator
from qiskit_qnn.backends.native.noisy.simulator import _narrow_order
from qiskit_qnn.backends.native.noisy.tape import Method
from qiskit_qnn.backends.native.shots import NativeSampler, streamed
from qiskit_qnn.backends.noise import NoisyCircuit, QubitReadout
from qiskit_qnn.backends.protocol import Request, Usage
from qiskit_qnn.circuits.cones import slots_in_cones
from qiskit_qnn.circuits.outputs import z_on
from qiskit_qnn.circuits.program import Entangler, Rotation, qubits_of
from qiskit_qnn.errors import CircuitError, TooWideError
from tests.backends.native.programs import build, chain, layered, random_steps, random_terms
from tests.backends.native.test_backend import compiled
from tests.support.reach import reach
from tests.support.reference import Case

NOISY = "qiskit_qnn.backends.native.noisy.simulator"


def on(n_qubits, letters):
    return "".join(letters.get(qubit, "I") for qubit in range(n_qubits))


def draw(program, angles, shots, seed=0, threads=1):
    means = np.empty((len(angles), len(program.terms)))
    streamed(program, threads).draw_into(means, angles, shots, np.random.default_rng(seed))
    return means


@pytest.mark.parametrize("seed", range(30))
def test_cones_give_the_values_and_gradients_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    terms = [*random_terms(rng, 11, 8, "I" * 15 + "XYZ"), "I" * 11]
    trainable = np.flatnonzero(rng.random(80) < 0.7).tolist()
    program = build(11, random_steps(rng, 11, 3 * seed), terms, trainable)
    assert_array_equal(slots_in_cones(program), reach(program))
    angles, cotangent = rng.normal(size=(5, program.n_slots)), rng.normal(size=(3, 9))
    whole = AdjointEvaluator(program).evaluate(angles, Request(5, 3), rng)
    cones = ConeEvaluator(program).evaluate(angles, Request(5, 3), rng)
    angles += 1
    assert_allclose(cones.values, whole.values, atol=1e-12)
    difference = cones.pullback(cotangent) - whole.pullback(cotangent)
    assert_allclose(difference[:, program.trainable], 0, atol=1e-12)


@pytest.mark.parametrize(("rows", "gradient_rows"), [(7, 3), (2, 0), (0, 0)])
def test_alike_cones_keep_their_rows_and_angles_apart(rows, gradient_rows):
    program, rng = chain(16, 2), np.random.default_rng(0)
    angles, cotangent = rng.normal(size=(rows, 128)), rng.normal(size=(gradient_rows, 16))
    whole, cones = (
        kind(program).evaluate(angles, Request(rows, gradient_rows), rng)
        for kind in (AdjointEvaluator, ConeEvaluator)
    )
    assert_allclose(cones.values, whole.values, atol=1e-12)
    assert_allclose(cones.pullback(cotangent), whole.pullback(cotangent), atol=1e-12)


@pytest.mark.parametrize("is_affine", [True, False])
def test_a_network_on_cones_agrees_with_qiskit(is_affine):
    x, w = ParameterVector("x", 2), ParameterVector("w", 3)
    circuit = QuantumCircuit(12)
    for layer in range(2):
        for qubit in range(12):
            angle = x[qubit % 2] * w[qubit % 3] + 0.3 * w[layer] + qubit
            circuit.ry(angle if is_affine else angle.sin(), qubit)
        circuit.cz(range(11), range(1, 12))
    sums = SparsePauliOp.from_sparse_list([("Z", [q], 1 + q) for q in range(12)], 12)
    case = Case(circuit, list(x), list(w), [sums, z_on(5, 12)])
    qnn = case.qnn()
    assert isinstance(qnn._evaluator(), ConeEvaluator)
    assert (qnn._shortcut is not None) == is_affine
    case.assert_exact(np.random.default_rng(0))
    with pytest.raises(CircuitError, match="not finite"):
        qnn.vjp([[np.nan, 0.0]], np.ones(3))


def test_the_cheaper_of_the_whole_and_the_cones_is_chosen():
    assert type(compiled(chain(8, 3))) is type(compiled(chain(10, 8))) is AdjointEvaluator
    assert type(compiled(layered(12, 2))) is AdjointEvaluator
    assert type(compiled(chain(14, 3))) is ConeEvaluator
    assert compiled(chain(200, 3)).cycles < 2.1 * compiled(chain(100, 3)).cycles


@pytest.mark.parametrize("sampling", [False, True])
def test_a_wide_state_with_few_amplitudes_is_simulated(sampling):
    steps = [("y", 0), *(Entangler("cx", 0, qubit) for qubit in range(1, 80))]
    program = build(80, steps, ["X" * 80, "Z" * 80, on(80, {79: "Z"})])
    evaluator, angles = compiled(program, sampling=sampling), np.array([[0.7]])
    values = evaluator.evaluate(angles, Request(1, 0, 0, 4000), np.random.default_rng(0)).values
    assert_allclose(values, [[np.sin(0.7), 1, np.cos(0.7)]], atol=0.06 if sampling else 1e-12)


@pytest.mark.parametrize("sampling", [False, True])
def test_a_cone_that_does_not_fit_is_named(sampling):
    program = replace(chain(90, 42, "y"), terms=(on(90, {0: "Z"}), on(90, {44: "Z", 45: "X"})))
    with pytest.raises(
        TooWideError, match=r"cone is that of the term Z44 X45, which sees 84 qubits"
    ):
        compiled(program, sampling=sampling)


@pytest.mark.parametrize("n_layers", [1, 2, 3, 5])
def test_a_streamed_chain_holds_a_qubit_for_each_layer(n_layers):
    assert streamed(chain(40, n_layers), 1).simulator.width == n_layers


def test_qubits_that_are_not_read_leave_the_state_early_too():
    assert streamed(replace(chain(16, 8), terms=(on(16, {8: "Z"}),)), 1).simulator.width == 8


@pytest.mark.parametrize("seed", range(12))
def test_the_narrow_order_moves_only_gates_that_commute(seed):
    rng = np.random.default_rng(seed)
    steps = [("y", qubit) for qubit in range(6)]
    steps += random_steps(rng, 6, 40, ("x", "y", "z", "p", "cx", "cx", "cz", "cz"))
    program = build(6, steps, ["Z" * 6])
    row, readouts = rng.uniform(-3, 3, program.n_slots), {0: QubitReadout(0, (0.0, 0.0))}
    order = _narrow_order(NoisyCircuit(program.gates, readouts), is_ideal=True)
    for index, qubit in enumerate(order):
        if isinstance(qubit, int):
            assert all(isinstance(s, int) or qubit not in qubits_of(s) for s in order[index:])

    def state(gates):
        slots = [gate.slot for gate in gates if isinstance(gate, Rotation)]
        plain = [(g.axis, g.qubit) if isinstance(g, Rotation) else g for g in gates]
        return Statevector(build(6, plain, ["Z" * 6]).to_circuit()[0].assign_parameters(row[slots]))

    assert state([s for s in order if not isinstance(s, int)]).equiv(state(program.gates))


@pytest.mark.parametrize("seed", range(12))
def test_streamed_shots_follow_the_joint_distribution(seed, monkeypatch):
    monkeypatch.setattr(f"{NOISY}._Subcircuit.cheapest", lambda s, *_: s.tape(Method.STREAMED))
    rng = np.random.default_rng(seed)
    read = sorted(rng.choice(7, 4, replace=False).tolist())
    steps = [("y", qubit) for qubit in range(7)] + random_steps(rng, 7, 4 * seed)
    subsets = [[q for bit, q in enumerate(read) if mask >> bit & 1] for mask in range(16)]
    program = build(7, steps, [on(7, dict.fromkeys(subset, "Z")) for subset in subsets])
    row, shots = rng.uniform(0.5, 2.5, program.n_slots), 50_001
    # The parities of all subsets are the Hadamard transform of the counts.
    signs = (-1.0) ** np.bitwise_count(np.arange(16)[:, None] & np.arange(16))
    counts = signs @ draw(program, row[None], shots)[0] * shots / 16
    state = Statevector(program.to_circuit()[0].assign_parameters(row))
    assert_allclose(counts, counts.round(), atol=1e-6)
    assert chisquare(counts, shots * state.probabilities(read)).pvalue > 1e-4


def test_streamed_rows_are_independent_whatever_the_threads():
    program = chain(30, 2)
    angles = np.tile(np.random.default_rng(0).normal(size=program.n_slots), (4000, 1))
    angles[-1, 0] = np.nan
    means = draw(program, angles, 9)
    assert_array_equal(means, draw(program, angles, 9, threads=3))
    assert np.isnan(means[-1]).all()
    exact = compiled(program).evaluate(angles[:1], Request(1), None).values[0]
    assert_allclose(means[:-1].mean(axis=0), exact, atol=4.5 / np.sqrt(9 * 4000))
    assert_allclose(9 * means[:-1].var(axis=0), 1 - exact**2, atol=4.5 * np.sqrt(2 / 4000))


def test_sampled_gradients_of_a_wide_chain_agree_with_exact_ones():
    rng, program = np.random.default_rng(0), chain(70, 3)
    program = replace(program, terms=(on(70, {3: "X", 4: "Y"}), *program.terms))
    angles, cotangent = rng.normal(size=(1, program.n_slots)), rng.choice([-1.0, 1.0], (1, 71))
    sampled, exact = (
        compiled(program, sampling=sampling).evaluate(angles, Request(1, 1, 2000, 2000), rng)
        for sampling in (True, False)
    )
    assert_allclose(sampled.values, exact.values, atol=4.5 / np.sqrt(2000))
    assert_allclose(sampled.pullback(cotangent), exact.pullback(cotangent), atol=0.15)


def test_a_ring_too_wide_to_stream_goes_to_matrix_product_states():
    n_qubits, rng = 40, np.random.default_rng(0)
    program = layered(n_qubits, 2)
    evaluator = compiled(program, sampling=True)
    assert not isinstance(evaluator.sampler, NativeSampler)
    # With the second layer's turns at 0, the rings only permute the outcomes of a product state.
    tilts = rng.uniform(0, 0.4, n_qubits)
    angles = np.zeros((1, program.n_slots))
    angles[0, : 2 * n_qubits : 2] = tilts
    sources = np.eye(n_qubits, dtype=bool)
    for qubit in [*range(n_qubits)] * 2:
        sources[(qubit + 1) % n_qubits] ^= sources[qubit]
    values = evaluator.evaluate(angles, Request(1, 0, 0, 1000), rng).values
    assert_allclose(values[0], (np.cos(tilts) ** sources).prod(axis=1), atol=4.5 / np.sqrt(1000))


@pytest.mark.parametrize("sampling", [False, True])
def test_simulation_time_grows_with_the_work(sampling):
    def seconds(program, circuits):
        usage = Usage(1, circuits, 8 * circuits * sampling)
        return compiled(program, sampling=sampling, threads=1).simulation_seconds(usage)

    assert 0 < seconds(chain(4, 3), 100) < 1 < 60 < seconds(layered(20, 4), 100_000)
    assert seconds(chain(100, 3), 10**6) / seconds(chain(50, 3), 10**6) == pytest.approx(2, rel=0.1)


@pytest.mark.slow
def test_angle_encoding_learns_thirty_features():
    X, y = load_breast_cancer(return_X_y=True)
    model = QNNClassifier(encoding="angle", backend="exact", max_steps=100, random_state=0)
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.92
