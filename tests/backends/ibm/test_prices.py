import math
from itertools import count

import numpy as np
import pytest
from pytest import approx

from qiskit_qnn.backends.ibm.prices import learn_prices
from qiskit_qnn.backends.paid.service import Prices
from qiskit_qnn.backends.protocol import Request, Usage
from qiskit_qnn.runs.ledger import Charge, Ledger
from qiskit_qnn.runs.run import Run
from tests.support.ibm_bills import Billing
from tests.support.paid import PROGRAM, assert_paid_once, estimate, ibm, predict, train

_TAGS = count()


def learn(*bills, device="a", **fields):
    """The prices on the device "a" after more bills, each as (seconds by the formula, billed)."""
    for formula, billed in bills:
        figures = {"amount": billed, "estimate": formula, "overrun": billed / formula} | fields
        charge = Charge(device=device, stage="billed", **figures)
        Ledger("ibm").enter(str(next(_TAGS)), charge, "QPU seconds")
    return learn_prices(Ledger("ibm"), "a", in_session=False)


def test_no_bills_cheap_bills_and_other_devices_leave_the_formula_as_it_is():
    assert learn() == Prices()
    assert learn((20, 200), device="b") == Prices()
    assert learn((3, 2), (30, 20)) == Prices()


@pytest.mark.parametrize(("formula", "billed"), [(2.01, 3), (2.3, 3), (3, 4), (4, 7), (2.2, 9)])
def test_a_short_jobs_excess_is_overhead(formula, billed):
    assert learn((formula, billed)).job_seconds(210) == approx(210 + billed - formula)


def test_a_long_jobs_excess_is_mostly_rate():
    prices = learn((100, 200))
    assert prices.job_seconds(100) == approx(200)
    assert prices.job_seconds(200) == approx(400, rel=0.01)
    assert prices.job_seconds(2.5) < 5


@pytest.mark.parametrize(("extra", "rate"), [(0, 1), (4, 1), (0, 2.5), (1.5, 1.3)])
def test_bills_of_several_sizes_tell_overhead_from_rate_through_their_rounding(extra, rate):
    def bill(formula):
        return 2 + extra + rate * (formula - 2)

    sizes = np.random.default_rng(0).uniform(2, 25, 12)
    prices = learn(*((size, math.ceil(bill(size))) for size in sizes))
    assert prices.job_seconds(2.5) == approx(bill(2.5), abs=1.5)
    assert prices.job_seconds(210) == approx(bill(210), rel=0.05)


def test_rounding_alone_never_passes_for_a_rate():
    rng = np.random.default_rng(0)
    for size in rng.uniform(2, 4, 40):
        assert learn((size, math.ceil(size))).rate == 1


def test_prices_rise_at_once_and_fall_slowly():
    assert learn(*[(3, 3)] * 10, (3, 9)).job_seconds(3) == approx(9)
    assert 3.5 < learn((3, 3)).job_seconds(3) < 9
    assert learn(*[(3, 3)] * 20) == Prices()


def test_the_guess_for_a_job_that_was_cut_off_gives_way_to_its_bill():
    assert learn((20, 120), amount=60).job_seconds(20) == approx(120)
    assert learn((20, 65)).job_seconds(20) == approx(65)


def test_prices_can_be_taken_off_again():
    prices, formula = Prices(1.5, 2.0, 10.0), Usage(3, 5, 7, 16.0, 6.0)
    expected = prices.applied_to(formula)
    assert (expected.overhead_seconds, expected.execution_seconds) == (3 * 13.5, 20)
    assert prices.removed_from(expected) == formula
    with_sets = Prices(1.5, 2.0, 10.0, per_set=0.5)
    assert with_sets.applied_to(formula).execution_seconds == 22.5
    assert with_sets.removed_from(with_sets.applied_to(formula)) == formula


def test_an_estimate_gives_what_late_bills_have_taught_and_packs_as_before(ibm_server):
    before = estimate(ibm(), 10)
    ibm_server.billing = Billing(extra=2, whole_seconds=True, pending_polls=1)
    predict(ibm(), step=99)
    after = estimate(ibm(), 10)
    assert after.qpu_seconds == approx(50)
    assert after.execution_seconds == approx(before.execution_seconds)
    assert (after.jobs, after.circuits, after.shots) == (10, before.circuits, before.shots)
    train(ibm(max_qpu_seconds=16), range(2))
    assert ibm_server.billed == 15


def test_bills_of_several_shapes_tell_the_cost_of_a_set_from_the_rate():
    rng = np.random.default_rng(0)
    for formula, sets in zip(rng.uniform(2, 25, 12), rng.integers(10, 9000, 12), strict=True):
        bill = math.ceil(3 + 1.2 * (formula - 2) + 0.0025 * sets)
        prices = learn((formula, bill), sets=int(sets))
    assert prices.job_seconds(7, 50_000) == approx(3 + 6 + 125, rel=0.1)
    assert prices.job_seconds(202, 10) == approx(3 + 240, rel=0.1)


def many_sets(rows=1500, **entry):
    """Run one job of many parameter sets at a shot each, and give what the next would cost."""
    evaluator, request = ibm(max_copies=1, **entry).compile(PROGRAM, Run()), Request(rows, 0, 0, 1)
    evaluator.evaluate(np.zeros((rows, 2)), request, np.random.default_rng(0))
    return evaluator.estimate([request]).qpu_seconds


def test_a_first_job_has_time_for_its_sets_and_sub_jobs_and_teaches_their_price(ibm_server):
    ibm_server.billing = Billing(extra=1, per_set=0.003, sets_per_sub_job=500)
    assert many_sets() == approx(ibm_server.billed)
    assert [job.status for job in ibm_server.jobs.values()] == ["Completed"]
    assert ibm_server.billed > 13, "The usual time limit would have been enough."
    assert learn_prices(Ledger("ibm"), "ibm_small", in_session=False).per_set > 0.003


def test_a_job_that_the_service_expects_to_be_cut_off_is_withdrawn_before_it_runs(ibm_server):
    ibm_server.billing, ibm_server.queue_polls = Billing(per_set=0.1, forecast_factor=1), 6
    many_sets(200)
    assert [job.billed > 0 for job in ibm_server.jobs.values()] == [False, True]
    assert_paid_once(ibm_server, 1)


@pytest.mark.parametrize("trouble", [{"pending_polls": math.inf}, {"form": "bare units"}])
def test_a_jobs_timings_set_the_price_where_its_bill_does_not(ibm_server, trouble):
    ibm_server.billing = Billing(factor=2.5, shows_timings=True, **trouble)
    assert predict(ibm()).usage.qpu_seconds >= ibm_server.billed - 1e-3
    assert estimate(ibm()).qpu_seconds == approx(ibm_server.billed, abs=1e-3)
