import numpy as np
import pytest
from pytest import approx
from qiskit_ibm_runtime import Batch, QiskitRuntimeService

from qiskit_qnn.backends.ibm.device import IbmDevice
from qiskit_qnn.backends.protocol import Request, Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation
from qiskit_qnn.errors import ConfigError, JobError, TooWideError
from qiskit_qnn.files import runs_folder, state_folder
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.repeats import ended_cleanly
from qiskit_qnn.runs.run import Run
from tests.support.ibm_cloud import FREE, PAID
from tests.support.paid import (
    PROGRAM,
    REQUEST,
    assert_paid_once,
    call,
    estimate,
    ibm,
    interrupt,
    predict,
    train,
)


def test_the_estimate_is_what_is_run_and_billed(ibm_server):
    backend = ibm(readout_correction=True)
    planned = estimate(backend, 3)
    assert not ibm_server.jobs
    assert not state_folder().exists()
    evaluations = train(backend, range(3))
    spent = sum((evaluation.usage for evaluation in evaluations), Usage())
    assert [evaluation.job_ids for evaluation in evaluations] == [("job0",), ("job1",), ("job2",)]
    assert (spent.jobs, spent.circuits, spent.shots) == (3, planned.circuits, planned.shots)
    assert spent.qpu_seconds == approx(ibm_server.billed) == approx(planned.qpu_seconds)
    assert_paid_once(ibm_server, 3)


def test_values_and_gradients_on_fez_are_right(ibm_server):
    ibm_server.add_device("ibm_fez", "fez")
    gates = (
        *(Rotation("y", q, q) for q in range(4)),
        *(Entangler("cz", q, q + 1) for q in (0, 1, 2)),
    )
    program = Program(4, gates, ("ZIII", "IZII", "IIZI", "IIIZ"), (0, 1, 2, 3))
    angles = np.random.default_rng(0).uniform(0, np.pi, (3, 4))
    evaluator = ibm(device="ibm_fez", readout_correction=True).compile(program, Run())
    evaluation = evaluator.evaluate(angles, Request(3, 3, 4096, 4096), np.random.default_rng(0))
    # Five standard deviations, at most 1/64 each.
    assert evaluation.values == approx(np.cos(angles), abs=5 / 64)
    assert evaluation.pullback(np.ones((3, 4))) == approx(-np.sin(angles), abs=5 / 64)
    (job,) = ibm_server.completed
    assert job.program.circuits.to_python()[0].num_clbits >= 16 * 4


def test_a_circuit_with_no_angles_still_runs_every_row(ibm_server):
    program = Program(1, (Fixed(0, np.pi, 0, np.pi),), ("Z",))
    evaluator = ibm(max_copies=1).compile(program, Run())
    evaluation = evaluator.evaluate(np.zeros((4, 0)), REQUEST, np.random.default_rng(0))
    assert evaluation.values == approx(-np.ones((4, 1)))


def test_least_busy_passes_over_devices_that_are_offline_or_too_narrow(ibm_server):
    ibm_server.add_device("ibm_narrow", "armonk", queue_length=0)
    ibm_server.add_device("ibm_offline", "lagos", queue_length=1)
    ibm_server.add_device("ibm_quiet", "lagos", queue_length=2)
    ibm_server.devices["ibm_offline"].status = "offline"
    predict(ibm())
    assert ibm_server.jobs["job0"].device == "ibm_quiet"
    with pytest.raises(TooWideError, match=r"8 qubits.*has 7"):
        ibm().compile(Program(8, (), ("Z" * 8,)), Run())


def test_a_long_queue_is_no_fault_and_shows_in_the_status(ibm_server, caplog):
    ibm_server.queue_polls, shown = 40, []
    train(ibm(), [0], show_status=shown.append)
    assert shown == ["job job0 queued on ibm_small"] * 40 + ["job job0 done on ibm_small"]
    assert "again" not in caplog.text


def test_a_repeated_call_gets_fresh_shots_and_leaves_no_run(ibm_server):
    evaluator = ibm().compile(PROGRAM, Run())
    assert call(evaluator).job_ids != call(evaluator).job_ids
    ended_cleanly()
    assert not list(runs_folder().iterdir())


def test_a_split_call_is_taken_up_at_the_job_that_it_had_reached(ibm_server, monkeypatch):
    monkeypatch.setattr(IbmDevice, "max_executions", 16)
    backend = ibm(max_copies=1)
    assert estimate(backend).jobs == 4
    with pytest.raises(KeyboardInterrupt):
        train(backend, [0], None, lambda status: "job2" in status and interrupt(status))
    assert predict(backend).job_ids == ("job0", "job1", "job2", "job3")
    assert_paid_once(ibm_server, 4)


@pytest.mark.parametrize(("mode", "kind"), [("batch", "batch"), ("session", "dedicated")])
def test_a_fits_jobs_share_one_group_that_is_closed_after(ibm_server, mode, kind):
    backend = ibm(mode=mode, instance=PAID)
    estimate(backend)
    assert not ibm_server.sessions
    evaluations = train(backend, range(3))
    (group,) = ibm_server.sessions.values()
    assert (group.mode, group.accepting) == (kind, False)
    assert {job.session for job in ibm_server.jobs.values()} == {group.id}
    assert sum(e.usage.qpu_seconds for e in evaluations) == approx(ibm_server.billed)
    assert_paid_once(ibm_server, 3)


def test_a_session_outside_a_fit_ends_with_its_call(ibm_server):
    call(ibm(mode="session", instance=PAID).compile(PROGRAM, Run()))
    assert not ibm_server.sessions["session0"].accepting


def test_the_free_plan_refuses_a_session_and_nothing_stays_reserved(ibm_server):
    with pytest.raises(JobError, match=r'free plan allows no sessions.*"batch"'):
        train(ibm(mode="session"), [0])
    assert not Ledger("ibm").charges()
    train(ibm(mode="batch"), [0])
    assert_paid_once(ibm_server, 1)


def test_a_group_that_the_user_opened_is_refused(ibm_server):
    device = QiskitRuntimeService(instance=FREE).backend("ibm_small")
    with Batch(device), pytest.raises(ConfigError, match="of your own"):
        predict(ibm())
    assert not ibm_server.jobs


def test_a_cap_in_shots_is_refused_for_an_ibm_device_and_not_ignored(ibm_server):
    device = QiskitRuntimeService(instance=FREE).backend("ibm_small")
    with pytest.raises(ConfigError, match=r"max_shots.*max_qpu_seconds"):
        resolve_backend({"kind": "provider", "device": device, "max_shots": 100})
