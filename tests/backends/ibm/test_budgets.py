"""A fit's own budget and the entry's cap, through the real client."""

import math
import re

import pytest
from sklearn.datasets import load_digits

from qiskit_qnn import QNNClassifier
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import BudgetError, JobError
from tests.backends.ibm.test_fits import set_entry
from tests.support.fits import Child, X, y
from tests.support.ibm_bills import Billing
from tests.support.paid import assert_paid_once


def classifier(**keywords):
    small = {"n_qubits": 2, "n_layers": 1, "alpha": 1, "initial_slopes": 0.5, "random_state": 0}
    return QNNClassifier(backend="ibm", **small | keywords)


def test_an_estimate_and_a_refusal_name_a_budget_that_fits(ibm_server, caplog):
    set_entry(cap=9)
    assert classifier().estimate(X, y).qpu_seconds > 9
    with pytest.raises(
        BudgetError, match=r"'exact' is free, and then predicting 100 rows"
    ) as caught:
        classifier().fit(X, y)
    assert not ibm_server.jobs
    (advice,) = re.findall(r"budget_seconds=[\d.]+", str(caught.value))
    assert advice in caplog.text
    model = classifier(budget_seconds=float(advice.partition("=")[2])).fit(X, y)
    assert model.n_iter_ > 1
    assert ibm_server.billed <= model.budget_seconds < 9


def test_bills_above_the_plan_shorten_a_fit_to_its_budget(ibm_server, caplog):
    ibm_server.billing.factor = 1.7
    model = classifier(budget_seconds=16, shots=4)
    planned = model.estimate(X, y)
    assert 1 < model.fit(X, y).n_iter_ < planned.jobs
    assert ibm_server.billed <= 16
    assert "to stay within its budget" in caplog.text


@pytest.mark.parametrize("pending_polls", [1, 12])
@pytest.mark.parametrize("factor", [1.5, 2.2])
def test_bills_that_come_late_count_against_the_budget_too(
    ibm_server, monkeypatch, factor, pending_polls
):
    monkeypatch.setattr(pace, "POLLS_FOR_BILLS", 20)
    ibm_server.billing.factor, ibm_server.billing.pending_polls = factor, pending_polls
    model = classifier(budget_seconds=20, shots=4).fit(X, y)
    assert 14 < ibm_server.billed <= 20
    assert model.usage_.qpu_seconds == pytest.approx(ibm_server.billed, abs=0.5)


@pytest.mark.parametrize(("budget", "waits"), [(60, 1), (None, 0)])
def test_only_a_fit_with_a_budget_waits_for_a_bill_and_only_once(ibm_server, caplog, budget, waits):
    ibm_server.billing.pending_polls = math.inf
    model = classifier(budget_seconds=budget, shots=4, max_steps=3).fit(X, y)
    assert model.n_iter_ == len(ibm_server.jobs) == 3
    assert caplog.text.count("Waiting up to") == waits


@pytest.mark.parametrize(
    ("mode", "billing", "failures"),
    [
        ("job", Billing(factor=2.5, pending_polls=math.inf), 0),
        ("batch", Billing(whole_seconds=True), 6),
        ("session", Billing(factor=2.5), 1),
    ],
)
def test_a_budget_is_never_passed(ibm_server, mode, billing, failures):
    set_entry(mode=mode)
    budget = 40 if mode == "session" else 20
    ibm_server.billing, ibm_server.session_gap = billing, 12.0
    ibm_server.endings = ["Completed", *["Failed", "Failed", "Completed"] * 3][: failures + 1]
    model = classifier(budget_seconds=budget, shots=4).fit(X, y)
    ibm_server.drain()
    assert budget / 2 < ibm_server.billed <= budget
    assert model.n_iter_ == len(ibm_server.completed)


def test_usage_counts_the_job_that_was_cut_off_at_the_end_of_a_budget(ibm_server):
    ibm_server.inject("submit", skip=2, then=lambda: setattr(ibm_server.billing, "factor", 3))
    model = classifier(budget_seconds=14, shots=4).fit(X, y)
    assert model.n_iter_ == len(ibm_server.jobs) - 1
    assert model.usage_.qpu_seconds == pytest.approx(ibm_server.billed)
    assert ibm_server.billed <= 14


def test_a_budget_counts_what_was_billed_before_the_fit_was_resumed(ibm_server):
    model = classifier(budget_seconds=8, shots=4)
    ibm_server.endings = ["Failed"] * 20
    with pytest.raises(JobError, match="3 failures"):
        model.fit(X, y)
    with pytest.raises(BudgetError, match=r"the fit's budget has \d left"):
        model.fit(X, y)
    assert 3 < ibm_server.billed <= 8


def test_a_fit_whose_bills_match_takes_every_step_that_was_planned(ibm_server):
    model = classifier(budget_seconds=8.5, shots=4)
    assert model.estimate(X, y).jobs == model.fit(X, y).n_iter_ == len(ibm_server.jobs)


def test_a_fit_says_its_device_its_estimate_and_its_jobs(ibm_server, monkeypatch, caplog):
    monkeypatch.setattr(pace, "FIRST_REMINDER", 0.0)
    ibm_server.queue_polls = 1
    usage = classifier(max_steps=2, shots=4).fit(X, y).usage_
    assert f"2 jobs (about {usage.qpu_seconds:.1f} QPU seconds) on ibm_small" in caplog.text
    assert "job0 to ibm_small, with 1 more" in caplog.text
    assert "Still waiting after 0 min: job job1 queued" in caplog.text


def fit_digits():
    rows, digits = load_digits(return_X_y=True)
    model = QNNClassifier(backend="ibm").fit(rows[:1437], digits[:1437])
    return model.usage_, model.set_params(backend="exact").score(rows[1437:], digits[1437:])


@pytest.mark.slow
def test_digits_killed_in_mid_fit_resumes_and_pays_for_no_job_twice(ibm_server):
    ibm_server.add_device("ibm_wide", "fez")
    child = Child(fit_digits)
    ibm_server.inject("submit", "drop", skip=2, after_acting=True, then=child.kill)
    assert child.outcome().error == "SIGKILL"
    usage, accuracy = fit_digits()
    assert_paid_once(ibm_server, usage.jobs)
    assert len(ibm_server.jobs) == usage.jobs <= 12
    assert accuracy > 0.85
