import math
import time
from dataclasses import replace

import pytest

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Ledger
from tests.support.ibm_cloud import API_KEY, PAID
from tests.support.paid import RUN, assert_paid_once, ibm, interrupt, predict, train

ROUTES = [
    "token",
    "search",
    "list_devices",
    "describe_device",
    "usage",
    "submit",
    "list_jobs",
    "job",
    "results",
]


@pytest.mark.parametrize("answer", [500, 503, 429, "drop", "garble"])
def test_a_passing_fault_on_every_route_is_retried_aloud(ibm_server, caplog, answer):
    faults = [ibm_server.inject(route, answer) for route in ROUTES]
    train(ibm(), [0])
    assert [fault.times for fault in faults] == [0] * len(ROUTES)
    assert caplog.text.count("Trying again in") == len(ROUTES)
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("route", ["list_devices", "submit", "job", "results"])
def test_a_stalled_connection_is_given_up(ibm_server, monkeypatch, caplog, route):
    monkeypatch.setattr(pace, "STALL", 0.5)
    ibm_server.inject(route, "stall", after_acting=True)
    train(ibm(), [0])
    assert "ReadTimeout" in caplog.text
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("answer", [502, 504, "drop", "garble"])
def test_a_job_that_was_taken_though_sending_failed_is_not_sent_again(ibm_server, answer):
    ibm_server.inject("submit", answer, times=math.inf, after_acting=True)
    train(ibm(), range(2))
    assert ibm_server.requests["submit"] == 2
    assert_paid_once(ibm_server, 2)


def test_a_duplicate_that_did_run_counts_in_the_ledger(ibm_server):
    def duplicate():
        ibm_server.jobs["twin"] = replace(ibm_server.jobs["job0"], id="twin")

    ibm_server.inject("submit", then=duplicate)
    (evaluation,) = train(ibm(), [0])
    assert len(ibm_server.completed) == 2
    assert Ledger("ibm").spent() == pytest.approx(ibm_server.billed)
    assert evaluation.usage.qpu_seconds == pytest.approx(ibm_server.billed)


def test_pauses_grow_to_a_bound_and_obey_retry_after(ibm_server, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(pace, "FIRST_PAUSE", 1.0)
    monkeypatch.setattr(pace, "LONGEST_PAUSE", 6.0)
    ibm_server.inject("results", 500, times=5)
    ibm_server.inject("results", 429, retry_after=42)
    ibm_server.inject("results", 429, retry_after=10**9)
    train(ibm(), [0])
    assert pauses == [1, 2, 4, 6, 6, 42, pace.LONGEST_RETRY_AFTER]


@pytest.mark.parametrize(
    ("route", "job"), [("submit", "tagged"), ("job", "job0"), ("results", "job0")]
)
def test_an_outage_that_goes_on_stops_a_run_that_then_resumes(ibm_server, route, job):
    outage = ibm_server.inject(route, 503, times=math.inf)
    with pytest.raises(JobError, match=f"in {pace.TRIES} tries.*503.*again to resume") as caught:
        train(ibm(), [0])
    assert f"job {job}" in str(caught.value)
    outage.times = 0
    train(ibm(), [0])
    assert_paid_once(ibm_server, 1)


def test_a_job_that_fails_once_is_sent_again_and_both_are_charged(ibm_server, caplog):
    ibm_server.endings = ["Failed"]
    assert predict(ibm()).job_ids == ("job1",)
    assert "job0 on ibm_small failed: Error code 9999; Internal error" in caplog.text
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize(
    ("endings", "message"),
    [(["Failed"] * 3, "job2.*Internal error.*3 failures"), (["Cancelled"], "job0.*was cancelled")],
)
def test_a_job_that_ends_for_good_stops_a_run_that_then_resumes(ibm_server, endings, message):
    ibm_server.endings = list(endings)
    with pytest.raises(JobError, match=message):
        train(ibm(), [0])
    assert len(ibm_server.jobs) == len(endings)
    train(ibm(), [0])
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("mode", ["batch", "session"])
@pytest.mark.parametrize(
    "when",
    [
        {"route": "results"},
        {"route": "submit", "skip": 1},
        # The client's own look at the device, between our check of the group and the job.
        {"route": "usage", "skip": 6},
    ],
    ids=["between jobs", "in the queue", "while sending"],
)
def test_an_expired_group_is_replaced(ibm_server, caplog, mode, when):
    ibm_server.inject(**when, then=ibm_server.expire_sessions)
    train(ibm(mode=mode, instance=PAID), range(3))
    assert f"The {mode} session0 has expired" in caplog.text
    assert [session.accepting for session in ibm_server.sessions.values()] == [False, False]
    assert_paid_once(ibm_server, 3)


def test_a_key_revoked_during_the_wait_stops_at_once(ibm_server, caplog):
    ibm_server.inject("submit", then=lambda: setattr(ibm_server, "api_key", "another"))
    with pytest.raises(JobError, match=r"refused the credentials.*job0 is still in flight"):
        train(ibm(), [0])
    assert "Trying again" not in caplog.text
    ibm_server.api_key = API_KEY
    train(ibm(), [0])
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("is_queued", [False, True])
def test_no_quota_stops_a_run_that_then_resumes(ibm_server, is_queued):
    route = "submit" if is_queued else "list_devices"
    ibm_server.inject(route, then=lambda: setattr(ibm_server, "quota_is_spent", True))
    with pytest.raises(JobError, match="no quota left" + ".*job0" * is_queued):
        train(ibm(), [0])
    assert len(ibm_server.jobs) == len(Ledger("ibm").charges()) == is_queued
    ibm_server.quota_is_spent = False
    train(ibm(), [0])
    assert_paid_once(ibm_server, 1)


def test_a_retired_device_stops_the_run_but_gives_up_its_last_result(ibm_server):
    ibm_server.add_device("ibm_other", "lagos", queue_length=9)
    ibm_server.inject("results", then=lambda: ibm_server.devices.pop("ibm_small"))
    for _ in range(2):
        with pytest.raises(JobError, match="ibm_small is retired"):
            train(ibm(), range(2))
    assert train(ibm(), [0])[0].job_ids == ("job0",)
    assert not Journal(RUN).open_records()
    assert_paid_once(ibm_server, 1)


def test_a_rejected_job_gives_its_reservation_back(ibm_server):
    ibm_server.inject("submit", 400)
    with pytest.raises(JobError, match=r"400.*An injected fault.*No job is in flight"):
        train(ibm(), [0])
    assert ibm_server.requests["submit"] == 1
    assert not Ledger("ibm").charges()


def test_a_job_deleted_at_ibm_stops_the_run_once_and_stays_counted(ibm_server):
    with pytest.raises(KeyboardInterrupt):
        train(ibm(), [0], show_status=interrupt)
    ibm_server.jobs["job0"].instance = None
    with pytest.raises(JobError, match="no longer has the job job0"):
        train(ibm(), [0])
    train(ibm(), [0])
    deleted, second = ibm_server.jobs.values()
    assert Ledger("ibm").spent() == pytest.approx(deleted.limit + second.billed)


@pytest.mark.parametrize(("answer", "jobs"), [(403, 1), (404, 2)])
def test_a_result_that_is_withheld_or_gone_names_its_job(ibm_server, answer, jobs):
    ibm_server.inject("results", answer)
    with pytest.raises(JobError, match="job0"):
        train(ibm(), [0])
    train(ibm(), [0])
    assert len(ibm_server.jobs) == jobs
    assert Ledger("ibm").spent() == pytest.approx(ibm_server.billed)
