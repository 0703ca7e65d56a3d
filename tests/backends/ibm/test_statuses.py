"""Expired groups, statuses that IBM's client doesn't know, and slow submissions."""

import pytest
from pytest import approx

from qiskit_qnn.backends.ibm import cancel_jobs, pace
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.journal import CancelledError
from qiskit_qnn.runs.ledger import Ledger
from tests.support.ibm_cloud import PAID
from tests.support.paid import RUN, assert_paid_once, ibm, interrupt, predict, train


@pytest.mark.parametrize("status", ["Cancelled", "Failed"])
@pytest.mark.parametrize("mode", ["batch", "session"])
def test_a_job_that_expires_with_its_group_goes_into_another(ibm_server, mode, status):
    ibm_server.expired_status = status
    ibm_server.inject("submit", times=pace.JOB_TRIES, then=ibm_server.expire_sessions)
    train(ibm(mode=mode, instance=PAID), [0])
    assert len(ibm_server.sessions) == pace.JOB_TRIES + 1
    assert_paid_once(ibm_server, 1)


def test_a_job_that_expired_while_the_program_was_down_is_sent_again(ibm_server):
    ibm_server.queue_polls, ibm_server.expired_status = 2, "Cancelled"
    with pytest.raises(KeyboardInterrupt):
        train(ibm(mode="batch"), [0], show_status=interrupt)
    ibm_server.expire_sessions()
    train(ibm(mode="batch"), [0])
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("status", ["Cancelled", "Cancelled - by an administrator"])
def test_a_job_that_is_cancelled_in_a_live_batch_stops_the_run(ibm_server, status):
    ibm_server.endings = [status]
    with pytest.raises(CancelledError, match="job0"):
        train(ibm(mode="batch"), [0])
    assert len(ibm_server.jobs) == 1


def test_a_job_that_ran_too_long_by_its_status_alone_gets_more_time(ibm_server, caplog):
    ibm_server.cut_off_status, ibm_server.billing.factor = "Cancelled - Ran too long", 10
    train(ibm(), [0])
    assert "ran past its time limit" in caplog.text
    assert_paid_once(ibm_server, 1)


def test_a_failure_by_another_name_is_quoted_and_tried_again(ibm_server, caplog):
    ibm_server.endings = ["Failed - out of memory"]
    train(ibm(), [0])
    assert "FAILED - OUT OF MEMORY" in caplog.text
    assert_paid_once(ibm_server, 1)


def test_an_unknown_status_that_lasts_is_quoted_and_its_job_is_kept(ibm_server):
    ibm_server.endings = ["On hold"]
    with pytest.raises(JobError, match=r"job0.*'ON HOLD'.*still in flight"):
        train(ibm(), [0])
    ibm_server.jobs["job0"].status = "Queued"
    train(ibm(), [0])
    assert len(ibm_server.jobs) == 1
    assert_paid_once(ibm_server, 1)


def test_an_unknown_status_that_passes_is_no_fault(ibm_server):
    ibm_server.endings = ["Validating"]
    ibm_server.inject(
        "job", skip=3, then=lambda: setattr(ibm_server.jobs["job0"], "status", "Queued")
    )
    train(ibm(), [0])
    assert len(ibm_server.jobs) == 1


@pytest.mark.parametrize("settle", [lambda: cancel_jobs(RUN), lambda: predict(ibm(), 1)])
def test_a_left_job_that_ended_under_another_name_is_billed(ibm_server, settle):
    ibm_server.queue_polls = 1
    ibm_server.cut_off_status, ibm_server.billing.factor = "Cancelled - Ran too long", 10
    with pytest.raises(KeyboardInterrupt):
        train(ibm(), [0], show_status=interrupt)
    ibm_server.drain()
    ibm_server.billing.factor = 1
    settle()
    assert Ledger("ibm").spent() == approx(ibm_server.billed)


def test_a_slow_submission_is_waited_for_and_not_sent_twice(ibm_server, monkeypatch):
    monkeypatch.setattr(pace, "STALL", 0.5)
    monkeypatch.setattr(pace, "SUBMISSION_FACTOR", 15)
    ibm_server.inject("submit", delay=1.2)
    train(ibm(), [0])
    assert ibm_server.requests["submit"] == 1


@pytest.mark.parametrize("code", [1002, 1517, 1520, 3211, 6000, 7001, 8020])
def test_an_invalid_job_is_sent_once(ibm_server, code):
    ibm_server.endings, ibm_server.failure = ["Failed"], {"reason": "Bad.", "reason_code": code}
    with pytest.raises(JobError, match=f"job0.*rejected as invalid: Error code {code}; Bad"):
        train(ibm(), [0])
    assert len(ibm_server.jobs) == 1


@pytest.mark.parametrize("excess", [1, -1])
def test_a_list_of_jobs_is_read_whatever_count_it_states(ibm_server, excess):
    def miscounted(request):
        assert ibm_server.requests["list_jobs"] < 20
        answer = list_jobs(request)
        return answer | {"count": answer["count"] + excess}

    list_jobs, ibm_server.list_jobs = ibm_server.list_jobs, miscounted
    ibm_server.inject("submit", 502, after_acting=True)
    train(ibm(), [0])
    assert len(ibm_server.jobs) == 1
