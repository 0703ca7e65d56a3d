"""A run leaves a tile that has gone bad, and still pays once for each job and reads it right."""

import pytest
from qiskit_ibm_runtime.executor_sampler import Sampler
from sklearn.datasets import load_iris

from qiskit_qnn import QNNClassifier
from qiskit_qnn.backends.ibm.jobs import TrackedJob
from qiskit_qnn.backends.paid.device import Calibrations
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.run import Run
from tests.support.ibm_device import couplers_used
from tests.support.paid import PROGRAM, RUN, assert_paid_once, call, ibm, interrupt, train


def used(server):
    return [couplers_used(job.program) for job in server.jobs.values()]


def kill_a_used_coupler(server, error=1):
    coupler = min(used(server)[-1])
    server.devices["ibm_small"].kill_coupler(*coupler, error)
    return coupler


@pytest.mark.parametrize(("error", "in_a_fit"), [(1, True), (0.2, False)])
def test_a_coupler_that_goes_bad_between_calls_is_left(ibm_server, caplog, error, in_a_fit):
    evaluator = ibm().compile(PROGRAM, Run(folder=RUN if in_a_fit else None))
    call(evaluator, 0, "step-0")
    a, b = kill_a_used_coupler(ibm_server, error)
    call(evaluator, 1, "step-1"), call(evaluator, 2, "step-2")
    assert [(a, b) in couplers for couplers in used(ibm_server)] == [True, False, False]
    assert caplog.text.count(f"coupler {a}-{b} has gone bad") == 1
    assert_paid_once(ibm_server, 3)


def test_a_qubit_that_dies_is_left(ibm_server):
    train(ibm(), [0])
    qubit, _ = min(used(ibm_server)[0])
    ibm_server.devices["ibm_small"].kill_qubit(qubit)
    train(ibm(), [1])
    assert not any(qubit in pair for pair in used(ibm_server)[1])


@pytest.mark.slow
def test_each_job_is_rebuilt_with_the_tiles_and_the_pool_that_it_was_sent_with(ibm_server):
    backend = ibm(readout_correction=True)
    evaluator, memories = backend.compile(PROGRAM, Run(folder=RUN)), [{}]
    for step in range(4):
        call(evaluator, step, f"step-{step}")
        memories.append(evaluator.remember())
        if step in (0, 2):
            kill_a_used_coupler(ibm_server)
    assert [memory["calls"][0] for memory in memories[1:]] == [1, 1, 2, 1]
    for step in range(4):
        resumed = backend.compile(PROGRAM, Run(folder=RUN))
        resumed.recall(memories[step])
        assert call(resumed, step, f"step-{step}").job_ids == (f"job{step}",)
        for name, array in resumed.remember().items():
            assert array.tolist() == memories[step + 1][name].tolist()
    assert_paid_once(ibm_server, 4)


@pytest.mark.parametrize("folder", [RUN, None])
def test_a_job_in_flight_after_a_move_is_taken_up_whatever_dies_next(ibm_server, folder):
    evaluator = ibm().compile(PROGRAM, run := Run(folder=folder))
    call(evaluator, 0, "step-0")
    kill_a_used_coupler(ibm_server)
    run.show_status = interrupt
    with pytest.raises(KeyboardInterrupt):
        call(evaluator, 1, "step-1")
    coupler = kill_a_used_coupler(ibm_server)
    train(ibm(), [1, 2], folder)
    assert coupler not in used(ibm_server)[2]
    assert_paid_once(ibm_server, 3)


def test_dying_just_after_a_move_is_stored_loses_nothing(ibm_server, monkeypatch):
    train(ibm(), [0])
    coupler, store = kill_a_used_coupler(ibm_server), Calibrations.store
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Calibrations, "store", lambda *arguments: interrupt(store(*arguments)))
        train(ibm(), [1])
    train(ibm(), [0, 1])
    assert coupler not in used(ibm_server)[1]
    assert_paid_once(ibm_server, 2)


@pytest.mark.parametrize("was_accepted", [True, False])
def test_a_job_in_doubt_keeps_its_tiles_only_if_the_service_has_it(
    ibm_server, monkeypatch, was_accepted
):
    train(ibm(), [0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if was_accepted:
            patch.setattr(TrackedJob, "attach", lambda *_: interrupt(""))
        else:
            patch.setattr(Sampler, "run", lambda *_, **__: interrupt(""))
        train(ibm(), [1])
    coupler = kill_a_used_coupler(ibm_server)
    train(ibm(), [1, 2])
    assert [coupler in couplers for couplers in used(ibm_server)] == [True, was_accepted, False]
    assert_paid_once(ibm_server, 3)


def test_with_no_tile_left_the_run_stops_until_the_device_is_mended(ibm_server):
    train(ibm(), [0])
    device = ibm_server.devices["ibm_small"]
    for a, b in device.configuration["coupling_map"]:
        device.kill_coupler(a, b)
    with pytest.raises(JobError, match=r"fits nowhere else.*again"):
        train(ibm(), [0, 1])
    ibm_server.add_device("ibm_small", "lagos")
    train(ibm(), [0, 1])
    assert_paid_once(ibm_server, 2)


@pytest.mark.slow
def test_a_fit_on_many_tiles_goes_on_after_a_coupler_dies(ibm_server):
    ibm_server.add_device("ibm_wide", "guadalupe")
    dead = []

    def kill():
        dead.append(min(used(ibm_server)[-1]))
        ibm_server.devices["ibm_wide"].kill_coupler(*dead[0])

    ibm_server.inject("results", skip=1, then=kill)
    X, y = load_iris(return_X_y=True)
    backend = {"kind": "ibm", "device": "ibm_wide", "max_qpu_seconds": 300, "zne": [1, 3]}
    model = QNNClassifier(backend=backend, n_qubits=2, n_layers=2, max_steps=4, random_state=0)
    planned = model.estimate(X[::4], y[::4])
    model.fit(X[::4], y[::4])
    assert [dead[0] in couplers for couplers in used(ibm_server)[:4]] == [True, True, False, False]
    assert_paid_once(ibm_server, planned.jobs)
