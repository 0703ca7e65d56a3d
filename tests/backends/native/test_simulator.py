from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qiskit_qnn.backends.native import schedule
from qiskit_qnn.backends.native.cpu import kernel as cpu
from qiskit_qnn.backends.native.frame import GATE
from qiskit_qnn.circuits.program import Entangler, Fixed
from tests.backends.native.programs import (
    build,
    cpu_kernel,
    layered,
    random_program,
    random_steps,
    random_terms,
    reference_gradient,
    reference_values,
)


def run(program, angles, cotangents, threads=1, **planning):
    kernel = cpu_kernel(program, threads, **planning)
    values, kept = kernel.forward(angles, len(angles))
    return values, kernel.backward(angles, cotangents, kept)


def inputs(rng, program, rows):
    angles = rng.uniform(-7, 7, (rows, program.n_slots))
    return angles, rng.normal(size=(rows, len(program.terms)))


def assert_matches_qiskit(program, rng, rows=5, n_slots=6, **planning):
    """Check all values, and the last row's derivatives by the first and some other slots."""
    angles, cotangents = inputs(rng, program, rows)
    values, gradients = run(program, angles, cotangents, **planning)
    assert_allclose(values, reference_values(program, angles), atol=1e-12, rtol=0)
    slots = [*program.trainable[:1], *map(int, rng.permutation(program.trainable)[:n_slots])]
    expected = reference_gradient(program, angles[-1], cotangents[-1], slots)
    assert_allclose(gradients[-1, slots], expected, atol=1e-12, rtol=0)
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_match_qiskit(seed):
    rng = np.random.default_rng(seed)
    assert_matches_qiskit(random_program(rng, 1 + seed % 6, 3 * seed), rng, rows=1 + seed % 7)


@pytest.mark.parametrize("kept_bytes", [0, 3000, 1 << 20])
@pytest.mark.parametrize("sliced_blocks", [1, 1 << 20])
@pytest.mark.parametrize("seed", range(12))
def test_small_blocks_give_what_one_block_gives(seed, sliced_blocks, kept_bytes, monkeypatch):
    rng = np.random.default_rng(seed)
    program = random_program(rng, 2 + seed % 7, 30 + 10 * seed, letters="IIIIIXYZZ")
    angles, cotangents = inputs(rng, program, 6)
    expected = run(program, angles, cotangents)
    monkeypatch.setattr(cpu, "KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(cpu, "_SLICED_BLOCKS", sliced_blocks)
    for block_bits in (1, 2, 4, 11):
        found = run(program, angles, cotangents, block_bits=block_bits)
        assert_allclose(found[0], expected[0], atol=1e-13, rtol=0)
        assert_allclose(found[1], expected[1], atol=1e-13, rtol=0)


@pytest.mark.parametrize("n_qubits", [11, 12, 14])
def test_wide_programs_match_qiskit(n_qubits):
    rng = np.random.default_rng(n_qubits)
    program = layered(n_qubits, 2, random_terms(rng, n_qubits, 3, "IIIIIIXYZ"))
    assert_matches_qiskit(program, rng, rows=2, n_slots=2)


@pytest.mark.parametrize("block_bits", [3, 11])
@pytest.mark.parametrize("first_trainable", [0, 30, 64])
def test_long_runs_of_phases_share_a_sweep(block_bits, first_trainable):
    rng = np.random.default_rng(first_trainable)
    turns = [(axis, qubit) for qubit in range(6) for axis in "xy"]
    phases = []
    for control, target in [*combinations(range(6), 2)] * 3:
        link = Entangler("cx", control, target)
        phases += [link, ("z", target), Fixed(target, 0.0, 0.3, 0.4), link]
    phases += [Entangler("cx", qubit, (qubit + 1) % 6) for qubit in range(6)]
    terms = random_terms(rng, 6, 4)
    program = build(6, turns + phases + turns, terms, range(first_trainable, 200))
    assert cpu_kernel(program, block_bits=block_bits).tables.operations["run"].max() > 1
    assert_matches_qiskit(program, rng, rows=2, n_slots=4, block_bits=block_bits)


@pytest.mark.parametrize("block_bits", [2, 11])
@pytest.mark.parametrize("seed", range(4))
def test_only_some_slots_are_trainable(seed, block_bits):
    rng = np.random.default_rng(seed)
    steps = [("y", qubit) for qubit in range(6)] + random_steps(rng, 6, 60)
    program = build(6, steps, random_terms(rng, 6, 3), range(5 * seed + 3, 99, 3))
    assert_matches_qiskit(program, rng, block_bits=block_bits)


@pytest.mark.parametrize("block_bits", [1, 3, 11])
@pytest.mark.parametrize("loaded", [0, 3, 5])
def test_gates_that_stay_applied_change_no_derivative(loaded, block_bits):
    rng, left_applied = np.random.default_rng(loaded), 0
    for n_gates in range(4, 44):
        steps = [Fixed(qubit, 1.0, 2.0, 3.0) for qubit in range(n_gates % 6)]
        steps += [Entangler("cx", 0, 1), Entangler("cz", 2, 3), *random_steps(rng, 5, n_gates)]
        terms = random_terms(rng, 5, 3, "IZ" if n_gates % 2 else "IIXYZ")
        trainable = np.flatnonzero(rng.random(n_gates) < 0.6).tolist()
        program = replace(build(5, steps, terms, trainable), loaded=loaded)
        kernel = cpu_kernel(program, block_bits=block_bits)
        row, cotangent = rng.normal(size=(1, program.n_columns)), rng.normal(size=(1, 3))
        shifts = np.pi / 2 * np.eye(program.n_columns)[list(program.trainable)]
        slopes = (kernel.forward(row + shifts)[0] - kernel.forward(row - shifts)[0]) / 2
        found = kernel.backward(row, cotangent)[0, list(program.trainable)]
        assert_allclose(found, slopes @ cotangent[0], atol=1e-11, rtol=0)
        gates = kernel.tables.operations[kernel.tables.operations["kind"] == GATE]
        left_applied += np.count_nonzero(gates["is_undone"] == 0)
    assert left_applied > 40


def test_programs_longer_than_a_window(monkeypatch):
    monkeypatch.setattr(schedule, "_WINDOW", 7)
    rng = np.random.default_rng(99)
    assert_matches_qiskit(random_program(rng, 6, 90), rng, block_bits=3)


@pytest.mark.parametrize("steps", [[], [Entangler("cx", 0, 1)], [("z", 0)]])
def test_programs_that_leave_the_state_alone(steps):
    program = build(2, steps, ["II", "ZI", "XI", "YZ"])
    values, gradients = run(program, np.ones((3, program.n_slots)), np.ones((3, 4)))
    assert_allclose(values, [[1, 1, 0, 0]] * 3, atol=1e-15)
    assert_allclose(gradients, np.zeros((3, program.n_slots)), atol=1e-15)


def test_angles_of_any_size_keep_full_accuracy():
    rng = np.random.default_rng(0)
    sizes = 10.0 ** np.concatenate([rng.uniform(-3, 9, 4000), rng.uniform(9, 308, 400)])
    angles = np.concatenate([rng.permutation(sizes), -sizes, np.arange(-9, 9) * np.pi / 2])
    program = build(1, [("y", 0)], ["Z", "X"])
    values, gradients = run(program, angles[:, None], np.tile([0.0, 1.0], (len(angles), 1)))
    assert_allclose(values.T, [np.cos(angles), np.sin(angles)], atol=2e-15, rtol=0)
    assert_allclose(gradients[:, 0], np.cos(angles), atol=2e-15, rtol=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_angle_that_is_not_finite_spoils_only_its_row(bad):
    angles = np.array([[0.5], [bad], [1.5]])
    values, _ = run(build(1, [("x", 0)], ["Z"]), angles, np.ones((3, 1)))
    assert_allclose(values[:, 0], [np.cos(0.5), np.nan, np.cos(1.5)])


@pytest.mark.parametrize(("n_qubits", "rows"), [(8, 301), (13, 9), (16, 3), (19, 2)])
def test_results_are_identical_for_any_threads_and_neighbours(n_qubits, rows):
    program = layered(n_qubits, 3)
    angles, cotangents = inputs(np.random.default_rng(0), program, rows)
    values, gradients = run(program, angles, cotangents)
    for threads, first in [(2, 0), (5, 0), (3, 1)]:
        found = run(program, angles[first:], cotangents[first:], threads)
        assert_array_equal(found[0], values[first:])
        assert_array_equal(found[1], gradients[first:])
