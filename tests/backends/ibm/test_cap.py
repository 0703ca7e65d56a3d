import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import approx

from qiskit_qnn.backends.ibm.device import IbmDevice
from qiskit_qnn.backends.ibm.prices import safe_limit, time_limit
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.ledger import Ledger
from tests.support.ibm_bills import Billing
from tests.support.ibm_cloud import PAID
from tests.support.paid import RUN, assert_paid_once, estimate, ibm, interrupt, predict, train


def test_work_past_the_cap_is_refused_before_its_first_job(ibm_server):
    predict(ibm(max_qpu_seconds=13))
    figures = r"about 40\.\d QPU seconds.*'ibm' has 11 left of its cap of 13.*max_qpu_seconds"
    with pytest.raises(BudgetError, match=figures + ".*backends --reset ibm") as caught:
        train(ibm(max_qpu_seconds=13), range(1, 21))
    assert len(ibm_server.jobs) == 1
    assert not RUN.exists()
    steps = math.floor(20 * caught.value.affordable)
    assert steps == 4
    train(ibm(max_qpu_seconds=13), range(1, 1 + steps))


def test_a_cap_of_zero_sends_nothing(ibm_server):
    with pytest.raises(BudgetError) as caught:
        predict(ibm(max_qpu_seconds=0))
    assert caught.value.affordable == 0
    assert not ibm_server.jobs
    assert not list(runs_folder().glob("*"))


def test_admitted_work_finishes_however_tight_the_cap(ibm_server):
    cap = estimate(ibm(), 3).qpu_seconds + 1.001
    train(ibm(max_qpu_seconds=cap), range(3))
    assert [job.limit for job in ibm_server.jobs.values()] == [5, 4, 3]


def test_a_time_limit_covers_the_estimate_and_stays_within_what_is_free():
    rng = np.random.default_rng(0)
    for expected, spare in rng.exponential(10, (1000, 2)):
        free = math.ceil(expected) + spare
        assert expected <= safe_limit(expected, free) <= time_limit(expected, free) <= free


def test_the_first_bill_that_shows_the_work_cannot_fit_stops_it(ibm_server, caplog):
    ibm_server.billing.factor = 3.0
    with pytest.raises(BudgetError, match=r"3\.0 times their estimates.*so far is kept"):
        train(ibm(max_qpu_seconds=50), range(10))
    assert "3.0 times" in caplog.text
    assert_paid_once(ibm_server, 1)
    # What is left of the run is now judged by the corrected estimate: 9 × 6 s, not 9 × 2 s.
    with pytest.raises(BudgetError):
        train(ibm(max_qpu_seconds=58), range(1, 10))
    assert len(ibm_server.jobs) == 1
    train(ibm(max_qpu_seconds=62), range(1, 10))
    assert_paid_once(ibm_server, 10)


def test_a_late_bill_stops_a_call_between_two_of_its_jobs(ibm_server, monkeypatch):
    monkeypatch.setattr(IbmDevice, "max_executions", 16)
    ibm_server.billing = Billing(factor=3, pending_polls=1)
    with pytest.raises(BudgetError):
        predict(ibm(max_qpu_seconds=22, max_copies=1))
    assert len(ibm_server.jobs) == 1


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_job_far_past_its_estimate_is_cut_off_within_the_cap(ibm_server, is_pending):
    ibm_server.billing = Billing(factor=100, pending_polls=3 * is_pending)
    with pytest.raises(BudgetError):
        train(ibm(max_qpu_seconds=30), [0])
    assert 0 < ibm_server.billed <= 30
    assert_paid_once(ibm_server, 0)


def test_a_job_that_was_cut_off_is_sent_again_with_more_time(ibm_server, caplog):
    ibm_server.billing.factor = 10.0
    (evaluation,) = train(ibm(), [0])
    assert "ran past its time limit" in caplog.text
    assert evaluation.usage.qpu_seconds == approx(ibm_server.billed)
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("folder", [RUN, None])
def test_the_job_in_flight_is_not_counted_twice_on_resuming(ibm_server, folder):
    steps = range(3 if folder else 1)
    backend = ibm(max_qpu_seconds=estimate(ibm(), len(steps)).qpu_seconds + 1.001)
    with pytest.raises(KeyboardInterrupt):
        train(backend, steps, folder, interrupt)
    train(backend, steps, folder)
    assert_paid_once(ibm_server, len(steps))


def test_a_result_that_is_paid_for_is_fetched_with_no_budget_left(ibm_server):
    train(ibm(), [0])
    train(ibm(max_qpu_seconds=0), [0])
    assert_paid_once(ibm_server, 1)


def test_a_result_that_is_paid_for_is_fetched_though_prices_have_risen(ibm_server):
    ibm_server.billing.factor = 3
    train(ibm(), [0])
    train(ibm(max_qpu_seconds=0), [0])
    assert_paid_once(ibm_server, 1)


def test_a_finished_step_earns_the_rest_no_credit(ibm_server):
    train(ibm(), [0])
    with pytest.raises(BudgetError):
        train(ibm(max_qpu_seconds=6), [1, 2])
    assert len(ibm_server.jobs) == 1


def test_an_open_session_holds_its_time_against_other_work(ibm_server):
    def meanwhile(status):
        with ThreadPoolExecutor() as pool, pytest.raises(BudgetError, match="hold another"):
            pool.submit(predict, ibm(), 5).result()

    train(ibm(mode="session", instance=PAID), [0], show_status=meanwhile)
    predict(ibm(), 5)
    assert_paid_once(ibm_server, 2)


def test_a_job_in_flight_across_a_reset_is_still_counted(ibm_server):
    with pytest.raises(KeyboardInterrupt):
        train(ibm(), [0], show_status=interrupt)
    Ledger("ibm").reset()
    train(ibm(), [0])
    assert_paid_once(ibm_server, 1)
