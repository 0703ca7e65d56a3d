"""Whole fits, through the real client, that are killed, meet faults or share a cap."""

import math
import re
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from sklearn.model_selection import GridSearchCV

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import BudgetError, JobError
from qiskit_qnn.runs.ledger import Ledger
from tests.support.fits import Child, X, classifier, fit, fit_and_predict, y
from tests.support.ibm_cloud import API_KEY, PAID
from tests.support.paid import assert_paid_once


def set_entry(cap=300, mode="job"):
    entry = f'kind = "ibm"\nmax_qpu_seconds = {cap}\nmode = "{mode}"\ninstance = "{PAID}"'
    Path("backends.toml").write_text(f"[backends.ibm]\n{entry}")


def assert_ran_as_planned(server, outcome):
    planned = classifier().estimate(X, y)
    assert outcome.error is None
    assert_paid_once(server, planned.jobs)
    assert outcome.job_ids == tuple(job.id for job in server.completed[:3])
    spent = outcome.usage
    assert (spent.jobs, spent.circuits, spent.shots) == (4, planned.circuits, planned.shots)


def test_a_fit_spends_its_estimate_and_its_model_holds_no_key(ibm_server, tmp_path):
    planned = classifier().estimate(X, y)
    assert not list(tmp_path.iterdir())
    outcome = fit()
    assert_ran_as_planned(ibm_server, outcome)
    assert outcome.usage.qpu_seconds == approx(planned.qpu_seconds) == approx(ibm_server.billed)
    model = classifier().fit(X, y)
    model.save("model.qnn")
    for path in tmp_path.rglob("*.qnn"):
        with zipfile.ZipFile(path) as archive:
            assert API_KEY.encode() not in b"".join(map(archive.read, archive.namelist()))
    assert len(ibm_server.jobs) == planned.jobs


def test_the_settings_that_a_refusal_suggests_do_fit(ibm_server):
    set_entry(cap=10)
    with pytest.raises(BudgetError, match="would fit") as caught:
        fit(max_steps=30)
    assert not ibm_server.jobs
    steps = int(re.search(r"max_steps=(\d+)", str(caught.value))[1])
    assert len(fit(max_steps=steps).job_ids) == steps


KILLS = {
    "before a submission": {"route": "submit", "answer": "drop"},
    "after acceptance": {"route": "submit", "answer": "drop", "after_acting": True},
    "during the wait": {"route": "job", "answer": "drop"},
    "before the checkpoint": None,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "mode", "seed"), [(0, "job", None), (1, "session", 0), (3, "batch", 0)]
)
@pytest.mark.parametrize("point", KILLS)
def test_a_killed_fit_finishes_with_exactly_the_planned_jobs(ibm_server, point, job, mode, seed):
    set_entry(mode=mode)
    ibm_server.queue_polls = 2
    # The first checkpoint is written before any job.
    die_at = None if KILLS[point] else ("checkpoint.qnn", job + 2)
    child = Child(die_at=die_at, random_state=seed)
    if KILLS[point]:
        skip = 3 * job + 1 if point == "during the wait" else job
        ibm_server.inject(**KILLS[point], skip=skip, then=child.kill)
    assert child.outcome().error == "SIGKILL"
    assert len(ibm_server.jobs) == job + (point != "before a submission")
    assert_ran_as_planned(ibm_server, fit(random_state=seed))
    assert len(ibm_server.jobs) == 4


@pytest.mark.slow
def test_a_killed_prediction_is_not_sent_again(ibm_server):
    child = Child(fit_and_predict)
    ibm_server.inject("submit", "drop", skip=4, after_acting=True, then=child.kill)
    assert child.outcome().error == "SIGKILL"
    ibm_server.add_device("ibm_quiet", "nairobi")
    assert fit_and_predict().sum(axis=1) == approx(np.ones(5))
    assert_paid_once(ibm_server, 5)


@pytest.mark.slow
def test_a_second_process_cannot_drive_the_run_and_ctrl_c_keeps_it(ibm_server):
    ibm_server.queue_polls, is_waiting = math.inf, threading.Event()
    ibm_server.inject("job", then=is_waiting.set)
    first = Child()
    assert is_waiting.wait(60)
    assert Child().outcome().error == "RunBusyError"
    first.interrupt()
    assert first.outcome().error == "KeyboardInterrupt"
    ibm_server.queue_polls = ibm_server.jobs["job0"].polls_left = 0
    assert_ran_as_planned(ibm_server, fit())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["batch", "session"])
def test_a_fit_rides_out_every_passing_fault(ibm_server, monkeypatch, mode):
    set_entry(mode=mode)
    monkeypatch.setattr(pace, "STALL", 2.0)
    ibm_server.endings = ["Failed"]
    faults = [
        ibm_server.inject("submit", 429, retry_after=0),
        ibm_server.inject("submit", 502, after_acting=True),
        ibm_server.inject("submit", "drop", after_acting=True),
        ibm_server.inject("job", 503, times=3),
        ibm_server.inject("job", "stall"),
        ibm_server.inject("submit", skip=1, then=ibm_server.expire_sessions),
    ]
    assert_ran_as_planned(ibm_server, fit())
    assert not any(fault.times for fault in faults)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("api_key", "another", "refused the credentials.*job1"),
        ("quota_is_spent", True, "no quota.*job1"),
        ("endings", ["Cancelled"], "job1 on ibm_small was cancelled"),
        ("devices", {}, "ibm_small is retired"),
    ],
)
def test_a_fit_stops_at_a_lasting_fault_and_resumes(ibm_server, name, value, message):
    before = getattr(ibm_server, name)
    ibm_server.inject("submit", skip=1, then=lambda: setattr(ibm_server, name, value))
    with pytest.raises(JobError, match=message):
        fit()
    setattr(ibm_server, name, before)
    assert_ran_as_planned(ibm_server, fit())


@pytest.mark.slow
@pytest.mark.parametrize("bill_factor", [1.0, 2.5])
def test_four_processes_never_pass_their_cap_together(ibm_server, bill_factor):
    # Any one of them fits within the cap, and the four together don't.
    cap = 2 * classifier().estimate(X, y).qpu_seconds * bill_factor
    set_entry(cap)
    ibm_server.billing.factor, ibm_server.queue_polls = bill_factor, 10
    children = [Child(random_state=seed) for seed in range(4)]
    errors = {child.outcome().error for child in children}
    assert errors - {None} == {"BudgetError"}
    ibm_server.drain()
    assert cap / 2 < ibm_server.billed <= cap
    assert Ledger("ibm").spent() == approx(ibm_server.billed)
    set_entry(10 * cap)
    ibm_server.queue_polls = 0
    for seed in range(4):
        fit(random_state=seed)
    assert_paid_once(ibm_server, 16)


@pytest.mark.slow
def test_clones_in_a_grid_search_share_the_cap(ibm_server):
    set_entry(cap=20)
    search = GridSearchCV(classifier(), {"alpha": [0.1, 1.0]}, cv=2, error_score="raise")
    with pytest.raises(BudgetError):
        search.fit(X, y)
    assert 10 < ibm_server.billed <= 20
