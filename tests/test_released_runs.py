"""What a release left unfinished is taken up by the same call, and nothing is done or paid twice.

The stored steps, scores and results must come back as they are, and a begun fit keeps its plan.
Work that had not begun follows today's defaults. Where steps draw on Gauss-Newton's solver, which
magnifies rounding, the final weights are compared only with ``SAME_ARITHMETIC=1``.
"""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from qiskit_qnn import load
from qiskit_qnn.runs.ledger import Ledger
from tests.support.released_fits import FITS, SAME_ARITHMETIC, X, fitted_values
from tests.support.released_runs import (
    CHECKPOINTS,
    FOLDER,
    FREE_COMMANDS,
    FREE_GRIDS,
    IBM_RUNS,
    PROVIDER_RUNS,
    RUNS,
    Vendor,
    command,
    service,
    unpack,
)

_FLOATS = {"weights", "probabilities", "scores", "outputs", "gradient"}
#: What a begun fit keeps, wherever its remaining steps lead.
_PLAN = ("seed", "steps", "steps_taken_now", "optimizer", "size", "jobs")


def each_stored(names, suffix=".zip"):
    """Run the test on the file of each of these names, from every release that wrote one."""
    paths = [p for name in names for p in sorted(FOLDER.glob(f"format-*/{name}{suffix}"))]
    assert {path.stem for path in paths} == set(names)
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def assert_same_outcome(outcome, released):
    """Numbers agree to 1e-12, and a step may record more than it did."""
    for name, expected in released.items():
        if name in _FLOATS:
            np.testing.assert_allclose(outcome[name], expected, rtol=0, atol=1e-12, err_msg=name)
        elif name == "history":
            steps = {step["step"]: step for step in outcome[name]}
            shared = [step for step in expected if step["step"] in steps]
            assert shared
            for step in shared:
                assert {key: steps[step["step"]][key] for key in step} == approx(step, abs=1e-12)
        else:
            assert outcome[name] == expected, name


def ends_as_released(released):
    return SAME_ARITHMETIC or released.get("optimizer") != "gauss_newton"


def assert_resumed(outcome, released, stored_steps):
    """The fit kept its plan and its first steps and, where that can be promised, ended the same."""
    if not ends_as_released(released):
        plan = {name: released[name] for name in _PLAN if name in released}
        released = plan | {"history": released["history"][:stored_steps]}
    assert_same_outcome(outcome, released)


def assert_paid_once(server, n_jobs):
    """The stopped run and its repeat together sent so many jobs, and the ledger has their bills."""
    server.drain()
    assert len(server.jobs) == len({job.content for job in server.completed}) == n_jobs
    assert command("backends")["backends"]["ibm"]["spent_qpu_seconds"] == approx(server.billed)


def assert_finishes_on_ibm(server, name, released):
    stored_steps = len(server.completed)
    outcome = IBM_RUNS[name].call()
    assert_paid_once(server, len(released["jobs"]))
    assert_resumed(outcome, released["outcome"], stored_steps)
    if ends_as_released(released["outcome"]):
        assert server.contents() == released["jobs"]


@each_stored(FITS, ".json")
def test_a_fully_specified_fit_reaches_the_released_weights(path):
    assert_same_outcome(fitted_values(FITS[path.stem]()), json.loads(path.read_text()))


@each_stored(CHECKPOINTS)
def test_a_checkpointed_fit_takes_only_the_steps_that_were_left(path):
    released = unpack(path)["outcome"]
    outcome = CHECKPOINTS[path.stem].call()
    assert outcome["steps_taken_now"] == released["steps_taken_now"] < released["steps"]
    assert_resumed(outcome, released, released["steps"] - released["steps_taken_now"])


@each_stored(FREE_COMMANDS)
def test_a_killed_command_finds_its_seed_and_its_checkpoint(path):
    released = unpack(path)["outcome"]
    outcome = FREE_COMMANDS[path.stem].call()
    assert len(list(Path("kept").rglob("checkpoint.qnn"))) == 1
    assert_resumed(outcome, released, stored_steps=2)


@each_stored(FREE_GRIDS)
def test_a_half_done_grid_keeps_its_seed_and_its_scores(path):
    released = unpack(path)["outcome"]
    outcome = FREE_GRIDS[path.stem].call()
    assert (outcome["seed"], outcome["model"]) == (released["seed"], released["model"])
    scores, expected = np.ravel(outcome["scores"]), np.ravel(released["scores"])
    assert np.isfinite(scores).all()
    assert scores[:7].tolist() == expected[:7].tolist()
    # The first setting was done, so its costs are the stored ones and not measured again.
    assert outcome["seconds"][0] == approx(released["seconds"][0], rel=1e-12)
    assert outcome["shots"][0] == released["shots"][0]


@each_stored([name for name in IBM_RUNS if name not in ("ibm-command", "ibm-grid")])
def test_a_killed_run_on_ibm_sends_no_job_twice(path):
    released = unpack(path)
    with service() as server:
        assert_finishes_on_ibm(server, path.stem, released)


@each_stored(["ibm-command"])
def test_a_command_killed_in_its_fit_ends_with_the_released_model(path):
    released = unpack(path)
    with service() as server:
        outcome = IBM_RUNS[path.stem].call()
        assert_paid_once(server, len(released["jobs"]))
    # A new prediction's rows go to the device in a random order, so its shots differ every time.
    del released["outcome"]["accuracy"], released["outcome"]["confusion_matrix"]
    assert_resumed(outcome, released["outcome"], stored_steps=1)
    if ends_as_released(released["outcome"]):
        assert server.contents()[:-1] == released["jobs"][:-1]


@each_stored(["ibm-grid"])
@pytest.mark.slow
def test_a_half_done_grid_on_ibm_pays_only_for_what_is_in_its_table(path):
    released = unpack(path)["outcome"]
    with service() as server:
        outcome = IBM_RUNS[path.stem].call()
        assert_paid_once(server, len(server.jobs))
    served = sum(
        job.program.shots * math.prod(item.circuit_arguments.shape[:-1])
        for job in server.jobs.values()
        for item in job.program.items
    )
    assert served == sum(outcome["shots"])
    assert (outcome["seed"], outcome["model"]) == (released["seed"], released["model"])
    assert outcome["scores"][0][0] == released["scores"][0][0], "The stored fold's score differs."
    assert outcome["scores"][2:] == released["scores"][2:], "The baselines' scores differ."


@pytest.mark.slow
@each_stored(["ibm-fit", "ibm-prediction"])
def test_a_killed_run_stays_on_its_device_when_another_is_less_busy(path):
    released = unpack(path)
    with service() as server:
        server.devices["ibm_small"].recalibrate()
        server.add_device("ibm_idle", "jakarta", queue_length=0)
        assert_finishes_on_ibm(server, path.stem, released)
    assert {job.device for job in server.jobs.values()} == {"ibm_small"}


@pytest.mark.slow
@each_stored(["ibm-fit", "ibm-prediction"])
def test_a_run_under_least_busy_resumes_under_an_entry_that_names_its_device(path):
    released = unpack(path)
    entry = 'kind = "ibm"\ndevice = "ibm_small"\nmax_qpu_seconds = 500'
    Path("backends.toml").write_text(f"[backends.ibm]\n{entry}")
    with service() as server:
        assert_finishes_on_ibm(server, path.stem, released)


@each_stored(PROVIDER_RUNS)
def test_a_result_from_another_provider_is_not_paid_for_again(path):
    released = unpack(path)
    outcome = PROVIDER_RUNS[path.stem].call()
    assert Vendor.billed() == released["shots"]
    assert Ledger("vendor").spent() == sum(released["shots"])
    assert_resumed(outcome, released["outcome"], stored_steps=1)


@each_stored(["ibm-fit"])
def test_an_unfinished_fit_is_listed_and_its_model_can_be_exported(path):
    unpack(path)
    (run,) = command("runs")["runs"]
    command(f"runs --export {run['run']} --out so-far.qnn")
    model = load("so-far.qnn", backend="exact")
    assert model.n_iter_ == 1
    assert model.predict_proba(X).shape == (len(X), 3)


def test_every_stored_run_has_its_call():
    assert {path.stem for path in FOLDER.glob("format-*/*.zip")} == set(RUNS)
