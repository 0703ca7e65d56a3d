from dataclasses import replace

import numpy as np
import pytest

from qiskit_qnn.backends.hardware import sampler as sampling
from qiskit_qnn.backends.hardware.device import JobResult
from qiskit_qnn.backends.protocol import Group, Usage
from qiskit_qnn.errors import BudgetError, CircuitError, JobError
from tests.backends.hardware.support import exact, fez, layered, line, packed, random_angles

PROGRAM = layered(3, terms=("ZII", "IIZ", "ZZI", "ZZZ", "III"))
STEP = [Group(6, 64), Group(40, 8, True)]
SMALL_JOBS = {"max_executions": 3000, "max_shots": 300}


def call(sampler, groups, seed=0, key=None):
    angles = random_angles(PROGRAM, sum(group.rows for group in groups))
    return sampler.sample(angles, groups, np.random.default_rng(seed), key)


def error_of(sampler, rows=12, shots=20_000, seed=0):
    means = call(sampler, [Group(rows, shots)], seed).means
    return np.abs(means - exact(PROGRAM, random_angles(PROGRAM, rows))).max()


@pytest.mark.parametrize("limits", [{}, SMALL_JOBS])
def test_every_row_gets_its_own_answer(limits):
    sampler = packed(PROGRAM, line(19), limits=limits)
    means, usage, job_ids, *_ = call(
        sampler, [Group(5, 9000), Group(8, 4001, True), Group(3, 5000)]
    )
    expected = exact(PROGRAM, random_angles(PROGRAM, 16))
    np.testing.assert_allclose(means, expected, atol=4.5 / np.sqrt(4001))
    assert len(job_ids) == usage.jobs == len(sampler.device.jobs)
    assert (usage.jobs > 1) == bool(limits)


@pytest.mark.parametrize("shots", [1, 7, 101])
def test_a_shot_count_is_obeyed_exactly(shots):
    means = call(packed(PROGRAM, line(19)), [Group(60, shots), Group(200, 8, True)]).means
    ones = (1 - means[:60]) / 2 * shots
    np.testing.assert_allclose(ones, ones.round(), atol=1e-9)
    assert np.gcd.reduce(ones.round().astype(int), axis=None) == 1


@pytest.mark.parametrize("limits", [{}, SMALL_JOBS])
@pytest.mark.parametrize("corrects", [True, False])
def test_the_estimate_is_what_the_jobs_hold(corrects, limits):
    sampler = packed(PROGRAM, line(19), limits=limits, readout_correction=corrects)
    calls = [STEP, STEP, STEP, [Group(30, 1024)]]
    whole = sampler.estimate(calls)
    assert not sampler.device.jobs
    first = call(sampler, calls[0]).usage
    rest = sampler.estimate(calls[1:])
    spent = sum((call(sampler, groups).usage for groups in calls[1:]), first)

    jobs = sampler.device.jobs
    executions = sum(len(job.values) * job.shots for job in jobs)
    rows = sum(len(job.values) for job in jobs)
    seconds = pytest.approx(2 * len(jobs) + 250e-6 * executions)
    assert whole == Usage(len(jobs), rows, executions, seconds)
    assert first + rest == Usage(len(jobs), rows, executions, seconds)
    assert spent == Usage(len(jobs), rows, executions, seconds)


def test_seconds_follow_the_devices_delay_and_the_circuits_duration():
    sampler = packed(layered(4), fez(), limits={"rep_delay": 4e-3})
    usage = sampler.estimate([STEP])
    execution = 4e-3 + sampler.circuit.estimate_duration(fez())
    assert usage.qpu_seconds == pytest.approx(2 + usage.shots * execution, rel=1e-12)


def test_a_default_fit_and_a_large_prediction_are_cheap_on_fez():
    sampler = packed(layered(4), fez())
    fit = sampler.estimate([[Group(56, 64), Group(1600, 8, True)]] * 30)
    assert (fit.jobs, fit.qpu_seconds < 70) == (30, True)
    assert sampler.chunk_rows >= 12_000
    assert sampler.estimate([[Group(sampler.chunk_rows, 1024)]]).jobs == 1


def test_a_large_step_is_one_job_unless_its_run_began_under_the_older_limit():
    step = [[Group(250_000, 8, True)]]
    assert packed(PROGRAM, line(19)).estimate(step).jobs == 1
    assert packed(replace(PROGRAM, groups_shifts=False), line(19)).estimate(step).jobs > 1


def test_the_entry_and_the_device_both_limit_copies():
    assert len(packed(PROGRAM, line(19)).tiles) == 5
    assert len(packed(PROGRAM, line(19), max_copies=2, limits={"max_copies": 3}).tiles) == 2
    assert len(packed(PROGRAM, line(19), max_copies=2, limits={"max_copies": 1}).tiles) == 1


def test_readout_that_has_drifted_from_the_published_figures_is_corrected():
    misread = np.random.default_rng(0).uniform([[0.01], [0.1]], [[0.05], [0.2]], (2, 15))
    assert error_of(packed(PROGRAM, line(19), misread, readout_correction=False)) > 0.2
    # Shot noise is 0.01 here, and each of a parity's three calibrations adds about 0.01.
    assert error_of(packed(PROGRAM, line(19), misread)) < 0.06


def test_corrected_shifts_are_unbiased_at_one_shot():
    angles = random_angles(PROGRAM, 1, seed=3)
    sampler, rng = packed(PROGRAM, line(19), (0.03, 0.15)), np.random.default_rng(0)
    means = sampler.sample(angles.repeat(20_000, axis=0), [Group(20_000, 1, True)], rng).means
    np.testing.assert_allclose(means.mean(axis=0), exact(PROGRAM, angles)[0], atol=0.06)


def test_the_pool_is_always_full_is_cheap_to_keep_and_follows_drift():
    sampler = packed(PROGRAM, line(7), (0.01, 0.02))
    usages = [call(sampler, STEP).usage]
    sampler.device.misread = 0.05, 0.25
    for seed in range(12):
        usages.append(call(sampler, STEP, seed).usage)
        assert 1000 <= sampler.remember()["calibration_shots"].sum() < 2100
    assert usages[0].shots - usages[1].shots > 1700
    memory = sampler.remember()
    ones = memory["calibration_ones"].sum(axis=0) / memory["calibration_shots"].sum()
    np.testing.assert_allclose(ones[..., :3].mean(axis=(1, 2)), [0.05, 0.75], atol=0.02)
    assert error_of(sampler) < 0.12


@pytest.mark.parametrize("fault", [(0.5, 0.5), (0.0, 1.0), (0.45, 0.5)], ids=str)
def test_a_hopeless_qubit_neither_blows_up_nor_spoils_a_prediction(fault, caplog):
    misread = np.zeros((2, 15))
    misread[:, 0] = fault
    sampler = packed(PROGRAM, line(19), misread)
    assert error_of(sampler) < 4.5 / np.sqrt(16_000)
    assert np.abs(call(sampler, [Group(400, 2, True)]).means).max() <= 2
    assert caplog.text.count("1 of 5 copies") == 1


@pytest.mark.parametrize("key", [None, "step-2"])
@pytest.mark.parametrize("corrects", [True, False])
def test_a_resumed_sampler_builds_the_same_jobs_and_gets_the_same_numbers(corrects, key):
    first, resumed = (
        packed(PROGRAM, line(11), (0.02, 0.1), readout_correction=corrects) for _ in range(2)
    )
    call(first, STEP)
    resumed.recall(first.remember())
    assert resumed.estimate([STEP]) == first.estimate([STEP])
    np.testing.assert_array_equal(call(first, STEP, 1, key)[0], call(resumed, STEP, 1, key)[0])
    np.testing.assert_array_equal(first.device.jobs[-1].values, resumed.device.jobs[-1].values)


def test_jobs_do_not_depend_on_the_generator_but_tiles_change_between_calls():
    one, other = (packed(PROGRAM, line(19), readout_correction=False) for _ in range(2))
    call(one, STEP, seed=1), call(other, STEP, seed=2), call(one, STEP, seed=1)
    np.testing.assert_array_equal(one.device.jobs[0].values, other.device.jobs[0].values)
    assert not np.array_equal(one.device.jobs[0].values, one.device.jobs[1].values)


def test_a_pool_from_other_qubits_is_not_used():
    old, new = packed(PROGRAM, line(7)), packed(PROGRAM, line(8, [0.4] + [0.01] * 7))
    fresh = new.estimate([STEP])
    call(old, STEP)
    new.recall(old.remember())
    assert new.estimate([STEP]) == fresh


@pytest.mark.parametrize("angle", [np.nan, np.inf])
def test_a_bad_angle_is_refused_before_anything_is_sent(angle):
    sampler, angles = packed(PROGRAM, line(7)), random_angles(PROGRAM, 2)
    angles[1, 5] = angle
    with pytest.raises(CircuitError, match="NaN or infinite"):
        sampler.sample(angles, [Group(2, 8)], np.random.default_rng(0))
    assert not sampler.device.jobs


def test_a_short_result_is_an_error_and_leaves_the_sampler_as_it_was():
    sampler = packed(PROGRAM, line(7))
    before = sampler.estimate([STEP])
    sampler.device.run = lambda *_: [JobResult(np.zeros((3, 8, 6), bool), Usage(), "abc")]
    with pytest.raises(JobError, match=r"abc on bench returned .*\(3, 8, 6\)"):
        call(sampler, STEP)
    assert sampler.estimate([STEP]) == before


def test_the_device_admits_work_and_is_closed():
    sampler, closed = packed(PROGRAM, line(7)), []

    def refuse(usage):
        raise BudgetError(f"{usage.jobs} jobs")

    sampler.device.admit, sampler.device.close = refuse, lambda: closed.append(True)
    with pytest.raises(BudgetError, match="3 jobs"):
        sampler.admit(Usage(jobs=3))
    sampler.close()
    assert closed == [True]


@pytest.mark.parametrize("limits", [{}, SMALL_JOBS])
@pytest.mark.parametrize("entry", [{}, {"zne": [1, 3]}, {"readout_correction": False}], ids=str)
def test_reading_in_small_blocks_changes_no_value(monkeypatch, limits, entry):
    def means():
        sampler = packed(PROGRAM, line(19), (0.02, 0.1), limits, **entry)
        return call(sampler, [Group(7, 901), Group(30, 70, True), Group(3, 50)]).means

    at_once = means()
    monkeypatch.setattr(sampling, "_BLOCK_BITS", 5000)
    monkeypatch.setattr(sampling, "_BATCH_NUMBERS", 700)
    np.testing.assert_allclose(means(), at_once, atol=1e-13)
