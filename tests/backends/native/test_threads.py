import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qiskit_qnn.backends.native import threads
from qiskit_qnn.backends.native.threads import FINISHED, default_threads, share
from tests.backends.native.programs import cpu_kernel, layered


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def values(seed, n_threads=2):
    program = layered(12, 2)
    angles = np.random.default_rng(seed).normal(size=(16, program.n_slots))
    return cpu_kernel(program, n_threads).forward(angles)[0]


def meet(n_threads):
    """Return only once that many threads are in one call together."""
    barrier = threading.Barrier(n_threads, timeout=30)

    def work(counters, is_helper):
        barrier.wait()
        counters[FINISHED] = n_threads

    share(work, n_threads, n_threads, n_threads)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "4,2"}, 8),
        ({"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}, 3),
        ({"NUMBA_NUM_THREADS": "64"}, 8),
    ],
)
def test_the_default_obeys_the_environment(variables, expected, eight_cores, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert default_threads.__wrapped__() == expected


def test_a_worker_that_was_told_nothing_keeps_to_one_thread(eight_cores, monkeypatch):
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    assert default_threads.__wrapped__() == 1


@pytest.mark.slow
def test_joblib_workers_share_the_cores():
    counts = joblib.Parallel(2)(joblib.delayed(default_threads)() for _ in range(2))
    assert counts == [max(1, joblib.cpu_count() // 2)] * 2


def test_a_call_runs_on_the_threads_it_is_given():
    meet(3)


def test_a_call_takes_no_helper_while_other_calls_fill_the_cores():
    team = threads._Team()

    def finish(counters, is_helper):
        counters[FINISHED] = 2

    def hold_a_core(counters, is_helper):
        team.run(finish, tasks=2, wanted=2, limit=2)
        finish(counters, is_helper)

    before = threading.active_count()
    team.run(hold_a_core, tasks=1, wanted=1, limit=2)
    assert threading.active_count() == before
    team.run(finish, tasks=2, wanted=2, limit=2)
    assert threading.active_count() == before + 1


def test_calls_from_several_threads_do_not_mix():
    expected = [values(seed, 1) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(values, range(12), [6] * 12)), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_starts_helpers_of_its_own():
    expected = values(0)

    def check():
        meet(2)
        assert_array_equal(values(0), expected)

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
