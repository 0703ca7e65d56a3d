"""The real client, against the stand-in for IBM's service."""

import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qiskit_qnn import crossval
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import BudgetError, ConfigError, JobError
from qiskit_qnn.experiments import estimate_grid
from tests.experiments.test_crossval import X, quick, y
from tests.support.paid import assert_paid_once

# Far apart, or the settings could cut so few rows into the same batches and send equal jobs.
GRID = {"batch_size": [2, 6]}


def arguments(cap=300, grid=GRID, **entry):
    backend = {"kind": "ibm", "max_qpu_seconds": cap, **entry}
    model = quick(backend=backend, max_steps=1, n_layers=1, predict_shots=16, validation_fraction=0)
    return {"estimator": model, "X": X[:100:8], "y": y[:100:8], "grid": grid, "folds": 2}


def test_a_scheduler_is_refused(ibm_server):
    with pytest.raises(ConfigError, match="paid for"):
        crossval(**arguments(), scheduler="tcp://127.0.0.1:8786")
    assert not ibm_server.requests


def test_a_paid_baseline_is_refused_since_nothing_would_price_it(ibm_server):
    paid = arguments()["estimator"]
    for baseline in (paid, make_pipeline(StandardScaler(), paid)):
        with pytest.raises(ConfigError, match="baseline 'device' runs on a paid backend"):
            crossval(quick(), X, y, baselines={"device": baseline})
    assert not ibm_server.requests


@pytest.mark.slow
def test_a_grid_past_the_budget_is_refused_though_its_first_fits_are_covered(ibm_server):
    usage = estimate_grid(**arguments())
    with pytest.raises(BudgetError):
        crossval(**arguments(cap=0.9 * usage.qpu_seconds))
    assert not ibm_server.requests["submit"]


@pytest.mark.slow
def test_an_unseeded_grid_resumes_by_default_and_pays_once(ibm_server, attempts):
    usage = estimate_grid(**arguments())
    attempts.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        crossval(**arguments())
    # Enough for what is left, but not for the whole grid again.
    table = crossval(**arguments(cap=ibm_server.billed + usage.qpu_seconds / 2 + 2))
    assert table["error"].isna().all()
    assert table["shots"].sum() == usage.shots
    assert_paid_once(ibm_server, usage.jobs)


@pytest.mark.slow
def test_a_setting_whose_scoring_failed_is_taken_up_again(ibm_server):
    usage = estimate_grid(**arguments())
    fault = ibm_server.inject("submit", 400, skip=1)
    # The rows are the two settings, and then the four baselines.
    assert crossval(**arguments())["error"].notna().tolist() == [True] + [False] * 5
    assert not fault.times
    assert crossval(**arguments())["error"].isna().all()
    assert_paid_once(ibm_server, usage.jobs)


@pytest.mark.slow
def test_a_setting_too_wide_for_the_device_leaves_the_others(ibm_server):
    table = crossval(**arguments(grid={"n_qubits": [8, 1]}), baselines=False)
    assert table["mean"].isna().tolist() == [True, False]


def test_cancelling_a_job_stops_the_whole_grid(ibm_server):
    ibm_server.endings.append("Cancelled")
    with pytest.raises(JobError, match="job0 on ibm_small was cancelled"):
        crossval(**arguments())
    assert len(ibm_server.jobs) == 1


def lose_the_quota(server):
    server.quota_is_spent = True


def lose_the_device(server):
    server.add_device("ibm_other", "lagos", queue_length=9)
    del server.devices["ibm_small"]


def lose_the_credentials(server):
    server.inject("submit", 401, times=99)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strike", "message"),
    [
        (lose_the_quota, "no quota left"),
        (lose_the_device, "retired"),
        (lose_the_credentials, "refused the credentials"),
    ],
)
def test_a_lasting_fault_stops_the_grid(ibm_server, attempts, strike, message):
    ibm_server.inject("results", then=lambda: strike(ibm_server))
    with pytest.raises((JobError, ConfigError), match=message):
        crossval(**arguments(device="ibm_small"))
    assert attempts.count == len(ibm_server.jobs) == 1


@pytest.mark.slow
def test_a_job_that_keeps_failing_fails_only_its_row(ibm_server):
    ibm_server.endings.extend(["Failed"] * pace.JOB_TRIES)
    assert crossval(**arguments(), baselines=False)["error"].notna().tolist() == [True, False]


@pytest.mark.slow
def test_a_grid_stops_once_its_first_fit_shows_that_the_others_cannot_fit(ibm_server):
    usage = estimate_grid(**arguments())
    ibm_server.billing.factor = 2
    with pytest.raises(BudgetError):
        crossval(**arguments(cap=1.7 * usage.qpu_seconds))
    assert len(ibm_server.jobs) == usage.jobs / 4
