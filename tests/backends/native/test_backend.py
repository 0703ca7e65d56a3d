import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.quantum_info import Statevector
from scipy.stats import chisquare

from qiskit_qnn.backends.config import NativeEntry
from qiskit_qnn.backends.native import NativeBackend
from qiskit_qnn.backends.native.cpu import kernel as cpu
from qiskit_qnn.backends.native.shots import NativeSampler
from qiskit_qnn.backends.protocol import Group, Request, Usage
from qiskit_qnn.circuits.program import Entangler
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.runs.run import Run
from tests.backends.native.programs import (
    build,
    cpu_kernel,
    layered,
    random_program,
    reference_gradient,
    reference_values,
)


def compiled(program, **keys):
    return NativeBackend("ours", NativeEntry(**keys)).compile(program, Run())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("n_qubits", [3, 12])
def test_the_pullback_covers_the_gradient_rows_and_outlives_later_calls(n_qubits, rng):
    program = layered(n_qubits, 2)
    evaluator = compiled(program)
    angles = rng.normal(size=(7, program.n_slots))
    cotangents = rng.normal(size=(3, n_qubits))
    expected = reference_gradient(program, angles[2], cotangents[2], [0, 7])
    values, pullback, usage, *_ = evaluator.evaluate(angles, Request(7, 3), rng)
    assert values.shape == (7, n_qubits)
    assert usage == Usage(jobs=1, circuits=7) == evaluator.estimate([Request(7, 3)])
    first = pullback(cotangents)
    assert first.shape == (3, program.n_slots)
    assert_allclose(first[2, [0, 7]], expected, atol=1e-12)

    angles += 1
    evaluator.evaluate(angles, Request(7, 7), rng).pullback(np.ones((7, n_qubits)))
    assert_array_equal(pullback(np.asfortranarray(cotangents)), first)


def test_no_rows_and_read_only_angles(rng):
    evaluator = compiled(layered(2, 1))
    values, pullback, *_ = evaluator.evaluate(np.empty((0, 4)), Request(0), rng)
    assert values.shape == (0, 2)
    assert pullback(np.empty((0, 2))).shape == (0, 4)
    angles = np.zeros((1, 4))
    angles.flags.writeable = False
    assert_allclose(evaluator.evaluate(angles, Request(1), rng).values, [[1, 1]])


def test_wrong_shapes_never_reach_the_kernel(rng):
    evaluator = compiled(layered(2, 1))
    with pytest.raises(ValueError, match=r"\(2, 4\), not \(2, 3\)"):
        evaluator.evaluate(np.zeros((2, 3)), Request(2), rng)
    with pytest.raises(ValueError, match=r"\(2, 2\), not \(1, 2\)"):
        evaluator.evaluate(np.zeros((2, 4)), Request(2, 2), rng).pullback(np.zeros((1, 2)))


@pytest.mark.parametrize("sampling", [False, True])
def test_a_program_too_wide_is_refused_with_its_size(sampling):
    with pytest.raises(TooWideError, match="45 qubits on 'ours' needs 1 PiB"):
        compiled(layered(45, 12), sampling=sampling)


def test_a_backend_pickles_and_its_identity_ignores_threads():
    backend = NativeBackend("ours", NativeEntry(sampling=True, shots=8, threads=3))
    copy = pickle.loads(pickle.dumps(backend))
    assert (copy.name, copy.has_shot_noise, copy.shots) == ("ours", True, 8)
    assert copy.identity() == NativeBackend("x", NativeEntry(sampling=True, shots=8)).identity()
    assert copy.identity() != NativeBackend("x", NativeEntry()).identity()


def test_equal_programs_are_compiled_once():
    assert compiled(layered(3, 2)) is compiled(layered(3, 2))


def test_kept_states_stop_growing_with_the_rows(monkeypatch, rng):
    monkeypatch.setattr(cpu, "KEPT_BYTES", 1 << 20)
    program = layered(11, 1)
    evaluator = compiled(program, threads=1)

    def peak(rows):
        angles = rng.normal(size=(rows, program.n_slots))
        tracemalloc.start()
        evaluator.evaluate(angles, Request(rows, rows), rng).pullback(np.ones((rows, 11)))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used - 4 * angles.nbytes

    peak(1)
    assert peak(1000) <= peak(100)


@pytest.mark.parametrize("block_bits", [2, 11])
@pytest.mark.parametrize("seed", range(8))
def test_outcome_probabilities_give_every_term(seed, block_bits):
    rng = np.random.default_rng(seed)
    program = random_program(rng, 1 + seed, 12 * seed, letters="IZ")
    kernel = cpu_kernel(program, block_bits=block_bits, outcomes=True)
    angles = rng.normal(size=(5, program.n_slots))
    outcomes = np.arange(kernel.schedule.n_values)
    probabilities, _ = kernel.forward(angles)
    signs = (-1.0) ** np.bitwise_count(outcomes[:, None] & kernel.schedule.readout.term_masks)
    assert_allclose(probabilities @ signs, reference_values(program, angles), atol=1e-12)


def test_single_shots_follow_the_joint_distribution(rng):
    program = layered(3, 2)
    row = rng.uniform(0, 3, program.n_slots)
    means = NativeSampler(program).sample(np.tile(row, (40_000, 1)), [Group(40_000, 1)], rng).means
    counts = np.bincount((means < 0) @ [1, 2, 4], minlength=8)
    expected = Statevector(program.to_circuit()[0].assign_parameters(row)).probabilities()
    assert chisquare(counts, 40_000 * expected).pvalue > 1e-4


@pytest.mark.parametrize("shots", [3, 32, 33, 1024])
def test_means_have_the_covariance_of_shared_shots(shots, rng):
    steps = [("y", 0), Entangler("cx", 0, 1), ("y", 1)]
    program = build(2, steps, ["ZI", "IZ", "ZZ", "II"])
    row, rows = np.array([1.1, 0.7]), 20_000
    a, b, ab, _ = exact = reference_values(program, [row])[0]
    products = np.array([[1, ab, b, a], [ab, 1, a, b], [b, a, 1, ab], [a, b, ab, 1]])
    samples = NativeSampler(program).sample(np.tile(row, (rows, 1)), [Group(rows, shots)], rng)
    assert samples.usage == Usage(1, rows, rows * shots)
    assert_allclose(samples.means.mean(axis=0), exact, atol=4.5 / np.sqrt(rows * shots))
    covariance = shots * np.cov(samples.means.T)
    assert_allclose(covariance, products - np.outer(exact, exact), atol=4.5 * np.sqrt(2 / rows))


def test_each_group_takes_its_own_shots(rng):
    sampler = NativeSampler(build(1, [("x", 0)], ["Z"]))
    means = sampler.sample(np.full((100, 1), 1.5), [Group(50, 1), Group(50, 999)], rng).means
    assert set(means[:50, 0]) == {-1.0, 1.0}
    assert np.abs(means[50:] - np.cos(1.5)).max() < 0.15


@pytest.mark.parametrize("shots", [2, 100])
def test_sampled_rows_with_bad_angles_are_not_numbers(shots, rng):
    sampler = NativeSampler(build(1, [("x", 0)], ["Z"]))
    means = sampler.sample(np.array([[0.0], [np.nan], [np.pi]]), [Group(3, shots)], rng).means
    assert_array_equal(means[:, 0], [1, np.nan, -1])


def test_shots_depend_on_the_generator_and_not_on_threads(rng):
    program = layered(9, 2)
    angles = rng.normal(size=(6, program.n_slots))

    def draw(seed, threads):
        evaluator = compiled(program, sampling=True, threads=threads)
        result = evaluator.evaluate(angles, Request(6, 6, 8, 4096), np.random.default_rng(seed))
        return np.hstack([result.values, result.pullback(np.ones((6, 9)))])

    assert_array_equal(draw(1, threads=1), draw(1, threads=3))
    assert not np.array_equal(draw(1, threads=1), draw(2, threads=1))
