"""The shift rule's grouped circuits against single shifts, on a sampler with no noise."""

from dataclasses import replace

import numpy as np
import pytest

from qiskit_qnn.backends.native.exact import AdjointEvaluator
from qiskit_qnn.backends.protocol import Request, Sampler, Samples
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.directions import choose_directions
from qiskit_qnn.circuits.program import Entangler
from qiskit_qnn.circuits.shifts import colour_cones
from tests.backends.native.programs import build, chain, random_steps, random_terms
from tests.support.reach import reach


class ExactSampler(Sampler):
    def __init__(self, program):
        self.program = program

    def sample(self, angles, groups, rng, key=None):
        self.circuits = angles
        values = AdjointEvaluator(self.program).evaluate(angles, Request(len(angles)), rng).values
        return Samples(values, self.estimate([groups]))


def jacobian(evaluator, program, angles):
    rows = len(angles)
    evaluation = evaluator.evaluate(angles, Request(rows, rows, 1, 1), None)
    units = np.eye(len(program.terms))[:, None].repeat(rows, axis=1)
    by_term = [evaluation.pullback(unit)[:, program.trainable] for unit in units]
    return evaluation.values, np.array(by_term)


def pairs(program):
    return ShiftEvaluator(program, ExactSampler).shifts.n_circuits // 2


def assert_same_as_single_shifts(program, angles):
    single = replace(program, groups_shifts=False)
    values, expected = jacobian(AdjointEvaluator(program), program, angles)
    for variant in (program, single):
        actual = jacobian(ShiftEvaluator(variant, ExactSampler), program, angles)
        np.testing.assert_allclose(actual[0], values, rtol=0, atol=1e-12)
        np.testing.assert_allclose(actual[1], expected, rtol=0, atol=1e-12)
    assert pairs(program) <= pairs(single)


@pytest.mark.parametrize("seed", range(120))
def test_grouped_shifts_give_the_derivatives_of_single_ones(seed):
    rng = np.random.default_rng(seed)
    n_qubits = int(rng.integers(1, 8))
    kinds = [*"xyz" * (1 + seed % 5), "cz", "cz", "cx", "u", "p"]
    steps = random_steps(rng, n_qubits, int(rng.integers(60)), kinds)
    terms = random_terms(rng, n_qubits, 6, ["IIIIIIZ", "IIIIIIIIXYZ", "IXYZ"][seed % 3])
    trainable = None if seed % 2 else np.flatnonzero(rng.random(60) < 0.7).tolist()
    program = build(
        n_qubits, steps, [*terms, *random_terms(rng, n_qubits, 1, "XYZ")][: 5 + seed % 4], trainable
    )
    assert_same_as_single_shifts(program, rng.uniform(-7, 7, (3, program.n_slots)))


@pytest.mark.parametrize("blur", [0, 1e-8])
@pytest.mark.parametrize("axes", ["xzyz", "zyz", "xyz", "zzyxy", "yxyx", "yzx", "xxzx"])
def test_whole_runs_are_exact_at_and_near_gimbal_lock(axes, blur):
    rng = np.random.default_rng(0)
    program = chain(4, 3, axes)
    program = replace(program, terms=(*program.terms, "XIII", "IIYX"))
    shape = 20, program.n_slots
    angles = np.pi / 2 * rng.integers(-2, 3, shape) + blur * rng.normal(size=shape)
    angles[0] = 0
    assert_same_as_single_shifts(program, angles)


def test_a_slots_derivative_has_no_more_noise_than_one_shift():
    program, rng = chain(4, 3), np.random.default_rng(0)
    for directions in choose_directions(program, reach(program)):
        _, factors = directions.shift(rng.uniform(-4, 4, (directions.slots.shape[1], 50)))
        assert np.linalg.norm(factors, axis=1).max() < 1 + 1e-12


@pytest.mark.parametrize(("n_layers", "expected"), [(1, 2), (2, 8), (3, 19)])
def test_a_chain_takes_as_many_circuits_at_any_width(n_layers, expected):
    for n_qubits in (8, 50):
        program = chain(n_qubits, n_layers)
        shuffled = np.random.default_rng(0).permutation(program.terms).tolist()
        assert pairs(program) == pairs(replace(program, terms=tuple(shuffled))) == expected


def test_single_shifts_go_slot_by_slot_and_then_basis_by_basis():
    program = build(2, [("y", 0), ("y", 1), Entangler("cz", 0, 1)], ["ZI", "IZ", "XI"])
    evaluator = ShiftEvaluator(replace(program, groups_shifts=False), ExactSampler)
    evaluator.evaluate(np.zeros((1, 2)), Request(1, 1, 1, 0), None)
    up = [[1, 0, 0], [1, 0, -1], [0, 1, 0], [0, 1, -1]]
    down = [[-1, 0, 0], [-1, 0, -1], [0, -1, 0], [0, -1, -1]]
    expected = np.stack([up, down], axis=1).reshape(-1, 3) * np.pi / 2
    np.testing.assert_array_equal(evaluator.sampler.circuits, expected)


@pytest.mark.parametrize("seed", range(20))
def test_cones_that_meet_get_different_colours(seed):
    rng = np.random.default_rng(seed)
    cones = [sorted(rng.choice(15, rng.integers(1, 5), replace=False)) for _ in range(40)]
    colours = colour_cones(cones)
    assert set(colours) == set(range(max(colours) + 1))
    uses = [(colour, term) for colour, cone in zip(colours, cones, strict=True) for term in cone]
    assert len(uses) == len(set(uses))
