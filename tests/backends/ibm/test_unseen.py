"""Jobs that the service has taken, but that its list doesn't show at once."""

import json

import pytest
from click.testing import CliRunner
from pytest import approx

from qiskit_qnn.backends.ibm import cancel_jobs, pace
from qiskit_qnn.cli.listings import backends
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.ledger import Ledger
from tests.support.ibm_device import couplers_used
from tests.support.paid import RUN, assert_paid_once, ibm, predict, train


def hide_first_job(server, until=None):
    """The first job is taken, but the answer is lost, and it is unlisted until this fault."""
    server.unlisted.add("job0")
    server.inject("submit", 502, after_acting=True)
    if until:
        server.inject(**until, then=server.unlisted.clear)


def leave_unseen(server, **entry):
    """Stop a run whose only job is taken and unlisted."""
    hide_first_job(server)
    server.inject("list_jobs", 403)
    with pytest.raises(JobError, match="may be still in flight"):
        train(ibm(**entry), [0])


@pytest.fixture
def long_hold(ibm_server, monkeypatch):
    monkeypatch.setattr(pace, "UNSEEN_HOLD", 600.0)


def test_a_job_that_is_slow_to_be_listed_is_waited_for(ibm_server):
    hide_first_job(ibm_server, until={"route": "list_jobs", "skip": 1})
    train(ibm(), [0])
    assert len(ibm_server.jobs) == 1


def test_a_job_that_is_listed_only_after_its_replacement_is_cancelled(ibm_server, caplog):
    ibm_server.queue_polls = 8
    hide_first_job(ibm_server, until={"route": "job", "skip": 1})
    train(ibm(), [0])
    assert "Cancelled job0, a duplicate of the job job1" in caplog.text
    assert_paid_once(ibm_server, 1)


def test_a_job_that_has_run_unseen_is_used_and_its_replacement_cancelled(ibm_server):
    hide_first_job(ibm_server, until={"route": "job", "skip": 1})
    ibm_server.inject("list_jobs", then=lambda: setattr(ibm_server, "queue_polls", 20))
    (evaluation,) = train(ibm(), [0])
    assert evaluation.job_ids == ("job0",)
    assert len(ibm_server.jobs) == 2
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_with_no_room_for_two_a_job_is_not_sent_again_while_it_may_turn_up(
    ibm_server, long_hold, is_resumed
):
    if is_resumed:
        leave_unseen(ibm_server, max_qpu_seconds=4)
    else:
        hide_first_job(ibm_server)
    ibm_server.inject("list_jobs", skip=7 if is_resumed else 5, then=ibm_server.unlisted.clear)
    train(ibm(max_qpu_seconds=4), [0])
    assert len(ibm_server.jobs) == 1
    assert_paid_once(ibm_server, 1)


def test_with_no_room_for_two_a_job_that_never_turns_up_is_sent_again(ibm_server):
    ibm_server.inject("submit", 502, times=2)
    train(ibm(max_qpu_seconds=4), [0])
    assert_paid_once(ibm_server, 1)


def test_a_job_that_is_listed_only_steps_later_is_entered(ibm_server, long_hold):
    hide_first_job(ibm_server)
    train(ibm(), [0])
    ibm_server.drain()
    assert sum(charge.held for charge in Ledger("ibm").charges().values()) >= ibm_server.billed
    ibm_server.unlisted.clear()
    train(ibm(), [1])
    assert len(ibm_server.completed) == 3
    assert Ledger("ibm").spent() == approx(ibm_server.billed)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("is_cancelled", [False, True], ids=["tiles moved", "cancelled"])
def test_a_job_that_turns_up_after_it_was_given_up_is_cancelled_or_entered(
    ibm_server, is_cancelled, has_run
):
    ibm_server.queue_polls = 100
    leave_unseen(ibm_server)
    ibm_server.queue_polls = 0
    if is_cancelled:
        assert cancel_jobs(RUN) == []
    else:
        coupler = min(couplers_used(ibm_server.jobs["job0"].program))
        ibm_server.devices["ibm_small"].kill_coupler(*coupler)
        train(ibm(), [0])
    if has_run:
        ibm_server.drain()
    ibm_server.unlisted.clear()
    predict(ibm(), 1)
    ibm_server.drain()
    assert ibm_server.jobs["job0"].status == ("Completed" if has_run else "Cancelled")
    assert Ledger("ibm").spent() == approx(ibm_server.billed)


def test_a_run_that_is_refused_while_its_job_is_unseen_takes_it_up_later(ibm_server):
    leave_unseen(ibm_server)
    ibm_server.quota_is_spent = True
    with pytest.raises(JobError, match="no quota left"):
        train(ibm(), [0])
    ibm_server.quota_is_spent = False
    ibm_server.unlisted.clear()
    train(ibm(), [0])
    assert len(ibm_server.jobs) == 1
    assert_paid_once(ibm_server, 1)


def test_a_job_that_was_never_taken_costs_nothing_and_is_forgotten(
    ibm_server, long_hold, monkeypatch
):
    ibm_server.inject("submit", 502)
    predict(ibm())
    listed = json.loads(CliRunner().invoke(backends, ["--json"]).stdout)["backends"]
    assert listed["ibm"]["spent_qpu_seconds"] == approx(ibm_server.billed)
    monkeypatch.setattr(pace, "UNSEEN_SEARCH", 0.0)
    predict(ibm(), 1)
    assert not Ledger("ibm").unbilled()
