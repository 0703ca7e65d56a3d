import numpy as np
import pytest
from scipy import stats

from qiskit_qnn.backends.hardware.packing import JobCapacity, plan_call
from qiskit_qnn.backends.protocol import Group

CAPACITY = JobCapacity(n_tiles=20, n_values=12, max_shots=100_000, max_executions=10_000_000)


@pytest.mark.parametrize("seed", range(60))
def test_any_call_gets_its_shots_within_the_limits_with_pairs_together(seed):
    rng = np.random.default_rng(seed)

    def up_to(most):
        return int(most ** rng.random())

    capacity = JobCapacity(up_to(30), up_to(3000), up_to(100_000), 1 + up_to(10_000_000))
    groups = tuple(
        Group(2 * up_to(100), up_to(3000), bool(rng.integers(2))) for _ in range(rng.integers(1, 4))
    )
    plan = plan_call(capacity, groups, int(rng.choice([0, 100, 1000])))
    assert sum(plan.job_rows) == plan.rows
    assert plan.shots <= capacity.max_shots
    assert max(plan.job_rows) * plan.shots <= capacity.max_executions
    assert max(plan.job_rows) * capacity.n_tiles * capacity.n_values <= 2_000_000
    assert plan.calibration_rows * plan.shots >= plan.calibration_shots

    cells = plan.cells(rng)
    taken = np.concatenate([own.ravel() for own in cells])
    assert len(np.unique(taken)) == len(taken)
    assert taken.max() < (plan.rows - 2 * plan.calibration_rows) * capacity.n_tiles
    for group, own in zip(groups, cells, strict=True):
        assert len(own) == group.rows
        assert 0 <= own.shape[1] * plan.shots - group.shots < plan.shots
        level, tile = np.divmod(own, capacity.n_tiles)
        assert len(set(tile[0])) == min(own.shape[1], capacity.n_tiles)
        if group.paired:
            job = np.searchsorted(np.cumsum(plan.job_rows), level, side="right")
            np.testing.assert_array_equal(tile[::2], tile[1::2])
            np.testing.assert_array_equal(job[::2], job[1::2])


@pytest.mark.parametrize(("shots", "output_shots"), [(8, 64), (7, 100), (1024, 1024), (3, 5)])
def test_a_step_wastes_little(shots, output_shots):
    plan = plan_call(CAPACITY, (Group(56, output_shots), Group(1600, shots, True)), 0)
    assert plan.rows * plan.shots * CAPACITY.n_tiles < 1.1 * (56 * output_shots + 1600 * shots)
    assert plan.rows < 130


@pytest.mark.parametrize("rows", [1, 30, 5000])
def test_a_prediction_rests_on_at_least_eight_tiles(rows):
    (cells,) = plan_call(CAPACITY, (Group(rows, 1024),), 1000).cells(np.random.default_rng(0))
    assert min(len(set(row)) for row in cells % CAPACITY.n_tiles) >= 8


def test_a_slot_that_recurs_with_the_tiles_period_meets_them_all():
    plan = plan_call(CAPACITY, (Group(2 * 20 * 400, 8, True),), 0)
    (cells,) = plan.cells(np.random.default_rng(0))
    tiles_of_first_slot = cells[:: 2 * 20, 0] % CAPACITY.n_tiles
    assert stats.chisquare(np.bincount(tiles_of_first_slot, minlength=20)).pvalue > 1e-4


def test_only_a_step_may_pass_two_million_values():
    capacity = JobCapacity(12, 45, 100_000, 10_000_000, max_step_values=8_000_000)
    assert len(plan_call(capacity, (Group(60_000, 8, True),), 1000).job_rows) == 1
    assert len(plan_call(capacity, (Group(60_000, 8),), 1000).job_rows) == 2
