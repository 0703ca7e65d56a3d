"""The cap and the quota, under bills that are late, high, in other units or unreadable."""

import json
import math
import time
from contextlib import closing
from itertools import count

import pytest
from click.testing import CliRunner
from pytest import approx

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.cli.listings import backends
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.run import Run
from tests.support.ibm_bills import Billing
from tests.support.ibm_cloud import FREE, PAID
from tests.support.paid import (
    PROGRAM,
    RUN,
    assert_paid_once,
    call,
    estimate,
    ibm,
    interrupt,
    predict,
    train,
)


def spend_until_refused(backend):
    evaluator = backend.compile(PROGRAM, Run(folder=RUN.absolute()))
    with closing(evaluator), pytest.raises(BudgetError) as caught:
        for step in count():
            call(evaluator, step, f"step-{step}")
    return str(caught.value)


def listed(*options):
    return CliRunner().invoke(backends, options).output


@pytest.mark.parametrize("factor", [1.3, 2.5])
def test_the_cap_holds_while_high_bills_stay_pending(ibm_server, caplog, factor):
    ibm_server.billing = Billing(factor, pending_polls=math.inf)
    assert "bills aren't final" in spend_until_refused(ibm(max_qpu_seconds=40))
    assert 0 < ibm_server.billed <= 40
    assert "Waiting" in caplog.text


@pytest.mark.parametrize("form", ["units", "bare units"])
@pytest.mark.parametrize("mode", ["job", "session"])
def test_the_cap_holds_without_the_time_fields(ibm_server, caplog, form, mode):
    ibm_server.billing = Billing(factor=2, form=form)
    spend_until_refused(ibm(max_qpu_seconds=30, mode=mode, instance=PAID))
    assert len(ibm_server.completed) >= 3
    assert ibm_server.billed - 1e-4 <= Ledger("ibm").spent() <= 30
    is_readable = form == "units" or mode == "session"
    assert (Ledger("ibm").spent() == approx(ibm_server.billed, abs=1e-4)) == is_readable
    assert ("counts at its time limit" in caplog.text) != is_readable
    units = ibm_server.billed * ibm_server.billing.units_per_second
    assert json.loads(listed("--json"))["backends"]["ibm"]["billed_resource_units"] == approx(units)
    assert f"{units:.3f} resource units" in listed()


@pytest.mark.parametrize("seconds", ["soon", math.nan])
def test_a_bill_that_makes_no_sense_counts_at_the_limit(ibm_server, caplog, seconds):
    bill = {"usage": {"status": "complete", "qpu_charge_time_seconds": seconds}}
    ibm_server.metrics = lambda *_: bill
    predict(ibm())
    assert Ledger("ibm").spent() == ibm_server.jobs["job0"].limit
    assert "job0" in caplog.text


def test_a_bill_that_cannot_be_fetched_loses_no_result_and_is_asked_for_again(ibm_server, caplog):
    outage = ibm_server.inject("metrics", 500, times=math.inf)
    predict(ibm())
    shown = json.loads(listed("--json"))["backends"]["ibm"]
    assert shown["spent_qpu_seconds"] == ibm_server.jobs["job0"].limit
    assert "counts at its time limit" in caplog.text
    outage.times = 0
    predict(ibm(), step=1)
    assert_paid_once(ibm_server, 2)


@pytest.mark.parametrize("trouble", [{"pending_polls": math.inf}, {"form": "bare units"}])
def test_a_fit_whose_jobs_count_at_their_limits_shares_its_room(ibm_server, caplog, trouble):
    ibm_server.billing = Billing(factor=1.3, **trouble)
    train(ibm(max_qpu_seconds=42), range(6))
    limits = [job.limit for job in ibm_server.jobs.values()]
    assert len(limits) == 6
    assert sum(limits) <= 42
    assert "Waiting" not in caplog.text


def test_a_fit_planned_to_the_whole_cap_waits_for_late_bills_and_finishes(ibm_server, caplog):
    ibm_server.billing.pending_polls, shown = 4, []
    cap = estimate(ibm(), 6).qpu_seconds + 1.001
    train(ibm(max_qpu_seconds=cap), range(6), show_status=shown.append)
    assert len(ibm_server.jobs) == len(ibm_server.completed) == 6
    assert "Waiting up to" in caplog.text
    assert any("bills" in status for status in shown)


def test_the_wait_for_bills_ends_and_the_run_resumes_when_they_have_come(ibm_server, monkeypatch):
    pauses, backend = [], ibm(max_qpu_seconds=10)
    monkeypatch.setattr(time, "sleep", pauses.append)
    ibm_server.billing.pending_polls = math.inf
    with pytest.raises(BudgetError, match=r"bills aren't final.*so far is kept"):
        train(backend, range(4))
    assert 0 < len(pauses) <= 4 * pace.POLLS_FOR_BILLS
    ibm_server.billing.pending_polls = 0
    train(backend, range(len(ibm_server.jobs), 4))
    assert_paid_once(ibm_server, 4)


def test_late_bills_of_another_instance_are_fetched_when_they_are_in_the_way(ibm_server):
    ibm_server.billing.pending_polls = 1
    predict(ibm(max_qpu_seconds=7, instance=PAID))
    predict(ibm(max_qpu_seconds=7, instance=FREE), step=1)
    assert Ledger("ibm").charge(ibm_server.jobs["job0"].tags[1]).stage == "billed"


def test_work_waits_for_a_job_that_another_run_has_in_flight(ibm_server, caplog):
    ibm_server.queue_polls, backend = math.inf, ibm(max_qpu_seconds=6)
    with pytest.raises(KeyboardInterrupt):
        train(backend, [0], show_status=interrupt)
    ibm_server.queue_polls = 0
    train(backend, [1], None, lambda status: "bills" in status and ibm_server.drain())
    assert "Waiting" in caplog.text
    assert_paid_once(ibm_server, 2)


def test_a_job_sent_again_in_doubt_leaves_room_for_both_to_run(ibm_server):
    def hide():
        ibm_server.jobs["job0"].tags = []

    ibm_server.inject("submit", 502, after_acting=True, then=hide)
    train(ibm(max_qpu_seconds=20), [0])
    assert len(ibm_server.jobs) == 2
    assert sum(job.limit for job in ibm_server.jobs.values()) <= 20


@pytest.mark.parametrize(("form", "pending_polls"), [("both", 0), ("units", 2)])
def test_work_past_the_quota_is_refused_before_its_first_job(ibm_server, form, pending_polls):
    ibm_server.billing = Billing(form=form, quota=12.5, pending_polls=pending_polls)
    predict(ibm(), step=99)
    with pytest.raises(BudgetError, match=r"about 40\.\d QPU seconds.*quota has 10\.5") as caught:
        train(ibm(), range(20))
    assert len(ibm_server.jobs) == 1
    assert not RUN.exists()
    steps = math.floor(20 * caught.value.affordable)
    assert steps == 5
    evaluator = ibm().compile(PROGRAM, Run())
    evaluator.admit(estimate(ibm(), steps))


def test_a_quota_in_units_is_judged_by_any_bill_that_the_instance_has(ibm_server):
    ibm_server.billing = Billing(form="units", units_per_second=0.4, quota=12)
    predict(ibm(), step=99)
    Ledger("ibm").reset()
    with pytest.raises(BudgetError, match="quota"):
        train(ibm(), range(20))
    assert len(ibm_server.jobs) == 1


@pytest.mark.parametrize("pending_polls", [0, 4])
def test_a_quota_in_units_with_no_bill_to_go_by_stops_the_work_at_the_first_bill(
    ibm_server, pending_polls
):
    ibm_server.billing = Billing(form="units", quota=10, pending_polls=pending_polls)
    with pytest.raises(BudgetError, match=r"quota.*so far is kept"):
        train(ibm(), range(20))
    assert len(ibm_server.jobs) == 1


def test_a_prediction_that_has_run_leaves_the_rest_of_the_plan_to_be_checked(ibm_server):
    # After one call of 2 s, the quota covers two more but not the three that are left.
    ibm_server.billing = Billing(form="units", quota=7)
    with pytest.raises(BudgetError, match=r"about 6\.\d QPU seconds.*quota"):
        train(ibm(), range(4), folder=None)
    assert len(ibm_server.jobs) == 1


def test_ctrl_c_in_the_wait_for_the_first_bill_loses_no_result(ibm_server):
    ibm_server.billing = Billing(form="units", quota=100, pending_polls=4)
    with pytest.raises(KeyboardInterrupt):
        train(ibm(), range(2), show_status=lambda status: "bills" in status and interrupt(status))
    assert len(ibm_server.completed) == 1
    ibm_server.billing.pending_polls = 0
    train(ibm(), range(2))
    assert_paid_once(ibm_server, 2)


@pytest.mark.parametrize(("cap", "quota"), [(11, 20), (21, 10)])
def test_a_refusal_gives_the_share_that_both_cap_and_quota_cover(ibm_server, cap, quota):
    ibm_server.billing.quota = quota
    with pytest.raises(BudgetError) as caught:
        train(ibm(max_qpu_seconds=cap), range(20))
    assert caught.value.affordable * estimate(ibm(), 20).qpu_seconds == approx(10)


def test_an_allocation_is_no_limit(ibm_server):
    ibm_server.billing.allocation = 1
    train(ibm(), range(2))
    assert_paid_once(ibm_server, 2)
