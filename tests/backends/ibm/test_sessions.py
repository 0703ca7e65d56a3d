"""Sessions, which are billed by the clock."""

import time

import pytest
from pytest import approx

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.runs.ledger import Ledger
from tests.support.ibm_cloud import PAID
from tests.support.paid import assert_paid_once, estimate, ibm, predict, train


def session(cap=300):
    return ibm(mode="session", instance=PAID, max_qpu_seconds=cap)


def test_a_first_session_is_priced_with_the_usual_time_between_jobs(ibm_server):
    ibm_server.session_gap = 10.0
    alone, on_the_clock = estimate(ibm(), 33), estimate(session(), 33)
    assert on_the_clock.qpu_seconds == approx(alone.qpu_seconds + 330)
    assert on_the_clock.execution_seconds == approx(alone.execution_seconds)
    with pytest.raises(BudgetError, match=r'by the clock.*mode = "job"'):
        train(session(), range(33))
    assert not ibm_server.sessions


@pytest.mark.parametrize("gap", [1.0, 25.0])
def test_later_sessions_are_priced_by_the_clock_of_earlier_ones(ibm_server, gap):
    ibm_server.session_gap, alone = gap, estimate(ibm(), 10).qpu_seconds
    train(session(), range(2))
    assert estimate(session(), 10).qpu_seconds == approx(alone + 10 * gap)
    assert estimate(ibm(), 10).qpu_seconds == approx(alone)


def test_a_session_too_slow_to_finish_stops_early_and_the_run_goes_on_without(ibm_server):
    ibm_server.session_gap = 30.0
    with pytest.raises(BudgetError, match=r"by the clock.*so far is kept"):
        train(session(110), range(8))
    assert len(ibm_server.jobs) == 1
    train(ibm(instance=PAID, max_qpu_seconds=110), range(1, 8))
    assert_paid_once(ibm_server, 8)


@pytest.mark.parametrize("gap", [1.0, 10.0])
def test_a_session_planned_to_the_whole_cap_finishes(ibm_server, gap):
    ibm_server.session_gap = gap
    predict(session(), step=99)
    cap = ibm_server.billed + estimate(session(), 5).qpu_seconds + 3.001
    train(session(cap), range(5))
    assert_paid_once(ibm_server, 6)
    assert len(ibm_server.jobs) == 6


def test_a_last_job_that_runs_past_the_end_of_its_session_stays_within_the_cap(ibm_server):
    def start_at_the_last_moment():
        ibm_server.session_gap = ibm_server.sessions["session0"].max_time - 0.01

    ibm_server.billing.factor = 100
    ibm_server.inject("submit", then=start_at_the_last_moment)
    with pytest.raises(BudgetError):
        train(session(40), [0])
    assert ibm_server.sessions["session0"].max_time < ibm_server.billed <= 40
    assert Ledger("ibm").spent() == approx(ibm_server.billed)


def test_a_job_that_was_cut_off_in_a_session_gets_more_time_in_another(ibm_server):
    ibm_server.billing.factor = 10
    train(session(), [0])
    assert len(ibm_server.jobs) == 2
    assert_paid_once(ibm_server, 1)


def test_a_job_in_a_session_is_polled_quickly_throughout(ibm_server, monkeypatch):
    pauses, ibm_server.queue_polls = [], 20
    monkeypatch.setattr(time, "sleep", pauses.append)
    train(session(), [0])
    assert pauses == [pace.FIRST_POLL] * 20
