import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from qiskit_qnn.backends.ibm import cancel_jobs
from qiskit_qnn.errors import JobError, StorageError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.repeats import ended_cleanly
from qiskit_qnn.runs.run import Run
from tests.support.commits import before_each_commit
from tests.support.ibm_cloud import PAID
from tests.support.paid import (
    PROGRAM,
    REQUEST,
    RUN,
    angles,
    assert_paid_once,
    call,
    ibm,
    interrupt,
    predict,
    train,
)


def leave_in_flight(server, backend, folder=RUN, step=0):
    server.queue_polls = 5
    with pytest.raises(KeyboardInterrupt):
        train(backend, [step], folder, interrupt)
    server.queue_polls = 0


def move_on(server):
    """Time passes: the device is recalibrated, and another becomes the least busy."""
    server.devices["ibm_small"].recalibrate()
    server.add_device("ibm_quiet", "nairobi")


def test_a_job_is_journalled_and_reserved_before_it_is_sent(ibm_server):
    seen = []
    ibm_server.inject(
        "submit",
        502,
        then=lambda: seen.extend([Journal(RUN).open_records(), Ledger("ibm").charges()]),
    )
    train(ibm(), [0])
    (record,), charges = seen
    assert record.job_id is None
    assert list(charges) == [record.tag]
    assert ibm_server.jobs["job0"].tags == ["qiskit-qnn", record.tag]


def test_ctrl_c_names_the_job_and_the_run_reattaches(ibm_server, caplog):
    leave_in_flight(ibm_server, ibm())
    assert "job0 is still in flight on ibm_small" in caplog.text
    assert f"`qiskit-qnn runs --cancel one --checkpoint {RUN.parent.absolute()}`" in caplog.text
    assert [(job.job_id, job.device) for job in Journal(RUN).open_records()] == [
        ("job0", "ibm_small")
    ]
    train(ibm(), range(2))
    assert "Reattached to the job job0" in caplog.text
    assert not Journal(RUN).open_records()
    assert_paid_once(ibm_server, 2)


def test_a_run_keeps_its_device_and_its_calibration(ibm_server):
    def tiles(folder):
        return ibm(device="ibm_small").compile(PROGRAM, Run(folder=folder)).remember()["tiles"]

    before = tiles(None)
    leave_in_flight(ibm_server, ibm())
    move_on(ibm_server)
    assert not np.array_equal(tiles(None), before)
    assert np.array_equal(tiles(RUN), before)
    train(ibm(), range(2))
    assert {job.device for job in ibm_server.jobs.values()} == {"ibm_small"}
    assert_paid_once(ibm_server, 2)


def test_steps_whose_checkpoint_is_lost_are_fetched_not_paid_for(ibm_server):
    first, again = train(ibm(), range(3)), train(ibm(), range(3))
    assert [(e.job_ids, e.usage) for e in again] == [(e.job_ids, e.usage) for e in first]
    assert_paid_once(ibm_server, 3)


def test_a_run_that_starts_over_with_other_angles_is_refused(ibm_server):
    train(ibm(), range(2))
    with pytest.raises(StorageError, match="step-0 and later jobs were paid for"):
        call(ibm().compile(PROGRAM, Run(folder=RUN)), step=7, key="step-0")
    assert len(ibm_server.jobs) == 2


def test_a_job_in_flight_that_no_longer_fits_is_replaced_not_misread(ibm_server, caplog):
    leave_in_flight(ibm_server, ibm())
    assert call(ibm().compile(PROGRAM, Run(folder=RUN)), step=7, key="step-0").job_ids == ("job1",)
    assert "has changed since job0 was sent" in caplog.text
    assert_paid_once(ibm_server, 1)


def test_a_prediction_reattaches_after_everything_has_moved_on(ibm_server):
    backend = ibm(readout_correction=True)
    evaluator = backend.compile(PROGRAM, Run(show_status=lambda s: "job1" in s and interrupt(s)))
    call(evaluator, step=0)
    with pytest.raises(KeyboardInterrupt):
        call(evaluator, step=1)
    move_on(ibm_server)
    assert predict(backend, step=2).job_ids == ("job2",)
    assert ibm_server.jobs["job2"].device == "ibm_quiet"
    assert predict(backend, step=1).job_ids == ("job1",)
    assert predict(backend, step=0).job_ids == ("job0",)
    ended_cleanly()
    assert not list(runs_folder().iterdir())
    assert_paid_once(ibm_server, 3)


def test_the_same_prediction_twice_at_once_is_two_calls(ibm_server):
    def meanwhile(status):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(predict, ibm()).result().job_ids == ("job1",)

    assert train(ibm(), [0], None, meanwhile)[0].job_ids == ("job0",)
    ended_cleanly()
    assert not list(runs_folder().iterdir())


@pytest.mark.parametrize("mode", ["job", "batch", "session"])
def test_cancelling_settles_the_ledger_and_the_run_still_resumes(ibm_server, mode):
    backend = ibm(mode=mode, instance=PAID)
    leave_in_flight(ibm_server, backend)
    assert cancel_jobs(RUN) == ["job0"]
    assert not Journal(RUN).open_records()
    assert sum(charge.held for charge in Ledger("ibm").charges().values()) == 0
    assert cancel_jobs(RUN) == []
    train(backend, [0])
    assert_paid_once(ibm_server, 1)


def test_cancelling_keeps_a_result_that_is_ready(ibm_server):
    leave_in_flight(ibm_server, ibm())
    ibm_server.drain()
    assert cancel_jobs(RUN) == []
    train(ibm(), [0])
    assert len(ibm_server.jobs) == 1


@pytest.mark.parametrize("was_taken", [False, True])
def test_cancelling_finds_a_job_whose_id_never_came_back(ibm_server, was_taken):
    ibm_server.queue_polls = 100
    ibm_server.inject("submit", "drop", after_acting=was_taken)
    ibm_server.inject("list_jobs", 403)
    with pytest.raises(JobError, match="may be still in flight"):
        train(ibm(), [0])
    assert cancel_jobs(RUN) == ["job0"] * was_taken
    assert_paid_once(ibm_server, 0)


def test_cancelling_a_prediction_removes_its_folder(ibm_server):
    leave_in_flight(ibm_server, ibm(), folder=None)
    (folder,) = runs_folder().iterdir()
    assert cancel_jobs(folder) == ["job0"]
    assert not folder.exists()


def test_a_session_left_open_by_a_crash_is_closed_on_resuming(ibm_server):
    backend = ibm(mode="session", instance=PAID)
    call(backend.compile(PROGRAM, Run(folder=RUN)), key="step-0")
    assert ibm_server.sessions["session0"].accepting
    train(backend, [1])
    assert [session.accepting for session in ibm_server.sessions.values()] == [False, False]
    assert_paid_once(ibm_server, 2)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def from_the_future(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))


@pytest.mark.parametrize("damage", [cut_short, from_the_future, os.remove])
@pytest.mark.parametrize("name", ["journal.json", "device.json"])
@pytest.mark.parametrize("folder", [RUN, None], ids=["fit", "prediction"])
def test_a_damaged_file_never_restarts_a_paid_run(ibm_server, folder, name, damage):
    leave_in_flight(ibm_server, ibm(), folder)
    damage((folder or next(runs_folder().iterdir())) / name)
    for _ in range(2):
        with pytest.raises(StorageError, match=name):
            train(ibm(), [0], folder)
    assert len(ibm_server.jobs) == 1


def test_a_damaged_ledger_stops_all_spending(ibm_server):
    predict(ibm())
    cut_short(Ledger("ibm").path)
    evaluator = ibm().compile(PROGRAM, Run())
    with pytest.raises(StorageError, match=r"damaged.*--reset ibm"):
        evaluator.evaluate(angles(1), REQUEST, np.random.default_rng(0))
    assert len(ibm_server.jobs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["job", "session"])
def test_a_disk_that_fills_at_any_write_costs_nothing_twice(ibm_server, monkeypatch, mode):
    backend = ibm(mode=mode, instance=PAID)

    def fsync(_):
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for room in count():
        writes, folder = count(), RUN.with_name(str(room))
        with monkeypatch.context() as patch, before_each_commit(fsync):
            patch.setattr(os, "fsync", fsync)
            try:
                train(backend, [room], folder)
                break
            except StorageError as error:
                assert "No space left" in str(error)
        train(backend, [room], folder)
        assert_paid_once(ibm_server, room + 1)
    assert room > 5
