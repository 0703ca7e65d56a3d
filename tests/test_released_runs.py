"""What a release left unfinished is taken up by the same call, and ends as it would have ended."""

import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from qiskit_qnn.runs.ledger import Ledger
from tests.support.released_fits import FITS, fitted_values
from tests.support.released_runs import (
    CHECKPOINTS,
    FOLDER,
    FREE_GRIDS,
    IBM_RUNS,
    PROVIDER_RUNS,
    Vendor,
    command,
    service,
    unpack,
)

_FLOATS = {"weights", "probabilities", "scores"}


@pytest.fixture(params=sorted(FOLDER.glob("format-*")), ids=lambda folder: folder.name)
def stored(request):
    return request.param


def assert_same_outcome(outcome, released):
    """Numbers agree to 1e-12. A grid's seconds are left out, and a step may record more."""
    for name, expected in released.items():
        if name in _FLOATS:
            np.testing.assert_allclose(outcome[name], expected, rtol=0, atol=1e-12, err_msg=name)
        elif name == "history":
            for step, expected_step in zip(outcome[name], expected, strict=True):
                assert {key: step[key] for key in expected_step} == approx(expected_step, abs=1e-12)
        elif name != "seconds":
            assert outcome[name] == expected, name


def assert_paid_once(server, jobs, new_predictions=()):
    """The stopped run and its repeat together sent the released jobs, and the ledger agrees.

    ``new_predictions`` are the places of predictions that the stopped run had not sent. Their rows
    go to the device in a random order, so their contents and their shots differ every time.
    """
    server.drain()
    assert len(server.jobs) == len({job.content for job in server.completed}) == len(jobs)
    for place, (sent, expected) in enumerate(zip(server.contents(), jobs, strict=True)):
        assert place in new_predictions or sent == expected, f"Job {place} has other angles."
    assert command("backends")["backends"]["ibm"]["spent_qpu_seconds"] == approx(server.billed)


@pytest.mark.parametrize("name", FITS)
def test_a_fully_specified_fit_reaches_the_released_weights(stored, name):
    released = json.loads((stored / f"{name}.json").read_text())
    assert_same_outcome(fitted_values(FITS[name]()), released)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpointed_fit_takes_only_the_steps_that_were_left(stored, name):
    released = unpack(stored / f"{name}.zip")["outcome"]
    outcome = CHECKPOINTS[name].call()
    assert outcome["steps_taken_now"] == released["steps_taken_now"] < released["steps"]
    assert_same_outcome(outcome, released)


@pytest.mark.parametrize("name", FREE_GRIDS)
def test_a_half_done_grid_ends_with_the_released_table(stored, name):
    released = unpack(stored / f"{name}.zip")["outcome"]
    outcome = FREE_GRIDS[name].call()
    assert_same_outcome(outcome, released)
    # The first setting was done, so its seconds are the stored ones and not measured again.
    assert outcome["seconds"][0] == approx(released["seconds"][0], rel=1e-12)


@pytest.mark.parametrize("name", ["ibm-fit", "ibm-prediction", "ibm-command-scoring"])
def test_a_killed_run_on_ibm_sends_no_job_twice(stored, name):
    released = unpack(stored / f"{name}.zip")
    with service() as server:
        outcome = IBM_RUNS[name].call()
        assert_paid_once(server, released["jobs"])
    assert_same_outcome(outcome, released["outcome"])


def test_a_command_killed_in_its_fit_ends_with_the_released_model(stored):
    released = unpack(stored / "ibm-command.zip")
    with service() as server:
        outcome = IBM_RUNS["ibm-command"].call()
        assert_paid_once(server, released["jobs"], new_predictions={4})
    model = {name: released["outcome"][name] for name in ("seed", "steps", "weights")}
    assert_same_outcome(outcome, model)


def test_a_half_done_grid_on_ibm_sends_the_released_jobs(stored):
    released = unpack(stored / "ibm-grid.zip")
    with service() as server:
        outcome = IBM_RUNS["ibm-grid"].call()
        assert_paid_once(server, released["jobs"], new_predictions={7, 11, 15})
    scores = released["outcome"].pop("scores")
    assert_same_outcome(outcome, released["outcome"])
    assert outcome["scores"][0][0] == scores[0][0], "The stored fold's score differs."
    assert outcome["scores"][2:] == scores[2:], "The baselines' scores differ."


@pytest.mark.parametrize("name", ["ibm-fit", "ibm-prediction"])
def test_a_killed_run_stays_on_its_device_when_another_is_less_busy(stored, name):
    released = unpack(stored / f"{name}.zip")
    with service() as server:
        server.devices["ibm_small"].recalibrate()
        server.add_device("ibm_idle", "jakarta", queue_length=0)
        outcome = IBM_RUNS[name].call()
        assert_paid_once(server, released["jobs"])
    assert {job.device for job in server.jobs.values()} == {"ibm_small"}
    assert_same_outcome(outcome, released["outcome"])


@pytest.mark.parametrize("name", ["ibm-fit", "ibm-prediction"])
def test_a_run_under_least_busy_resumes_under_an_entry_that_names_its_device(stored, name):
    released = unpack(stored / f"{name}.zip")
    entry = 'kind = "ibm"\ndevice = "ibm_small"\nmax_qpu_seconds = 500'
    Path("backends.toml").write_text(f"[backends.ibm]\n{entry}")
    with service() as server:
        outcome = IBM_RUNS[name].call()
        assert_paid_once(server, released["jobs"])
    assert_same_outcome(outcome, released["outcome"])


@pytest.mark.parametrize("name", PROVIDER_RUNS)
def test_a_result_from_another_provider_is_not_paid_for_again(stored, name):
    released = unpack(stored / f"{name}.zip")
    outcome = PROVIDER_RUNS[name].call()
    assert Vendor.billed() == released["shots"]
    assert Ledger("vendor").spent() == sum(released["shots"])
    assert_same_outcome(outcome, released["outcome"])
