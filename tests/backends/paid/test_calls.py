"""Paid calls outside a fit, on IBM and on another provider."""

import os

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.providers.fake_provider import GenericBackendV2

from qiskit_qnn import QNN, QNNClassifier
from qiskit_qnn.backends.providers.device import ProviderDevice
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.files import runs_folder, state_folder
from qiskit_qnn.runs.folders import list_runs
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.repeats import ended_cleanly, was_cut_short
from qiskit_qnn.runs.run import Run, open_run
from tests.support.fits import X, y
from tests.support.paid import PROGRAM, assert_paid_once, call, ibm, interrupt, predict, train


@pytest.fixture(params=["ibm", "provider"])
def capped(request):
    """From a cap to a paid backend."""
    if request.param == "ibm":
        request.getfixturevalue("ibm_server")
        return lambda cap: ibm(max_qpu_seconds=cap, readout_correction=True)
    device = GenericBackendV2(2, seed=0)
    return lambda cap: resolve_backend({"kind": "provider", "device": device, "max_shots": cap})


def network(backend):
    x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    circuit.ry(x + w, 0)
    return QNN(circuit=circuit, input_params=[x], weight_params=[w], backend=backend, seed=0)


def script(backend):
    qnn, X = network(backend), [[0.3], [1.1]]
    outputs, pullback = qnn.vjp(X, [0.5])
    return [outputs, pullback(outputs), qnn.forward(X, [0.5]), qnn.forward(X, [0.5])], qnn.usage


def test_a_script_that_died_gets_the_same_results_with_no_budget_left(capped, caplog):
    first = script(capped(100_000))
    assert not np.array_equal(*first[0][2:])
    ledger = Ledger(capped(1).name)
    spent = ledger.spent()
    for run in list_runs(runs_folder()):
        assert (run.kind, run.finished) == ("call", True)
        assert {path.name for path in run.folder.glob("*.json")} == {"run.json", "result.json"}
    was_cut_short()
    with pytest.raises(BudgetError):
        network(capped(1)).forward([[2.0]], [0.5])
    np.testing.assert_equal(script(capped(1)), first)
    assert caplog.text.count("not paid for again") == 3
    assert ledger.spent() == spent
    ended_cleanly()
    assert not list(runs_folder().iterdir())
    with pytest.raises(BudgetError):
        script(capped(1))


def test_the_call_after_a_replayed_one_is_as_it_would_have_been():
    def outputs(calls):
        qnn = network(GenericBackendV2(2, seed=0))
        return [qnn.forward([[1.0]], [0.5]) for _ in range(calls)], qnn.usage

    uninterrupted = outputs(2)
    ended_cleanly()
    outputs(1)
    was_cut_short()
    np.testing.assert_equal(outputs(2), uninterrupted)


def test_ctrl_c_in_a_later_call_costs_none_of_the_earlier_ones(ibm_server):
    def calls(show_status):
        evaluator = ibm(readout_correction=True).compile(PROGRAM, Run(show_status=show_status))
        return [call(evaluator, step).job_ids for step in range(3)]

    with pytest.raises(KeyboardInterrupt):
        calls(lambda status: "job1" in status and interrupt(status))
    assert calls(len) == [("job0",), ("job1",), ("job2",)]
    assert_paid_once(ibm_server, 3)


@pytest.mark.parametrize("is_fit", [False, True])
def test_work_begun_under_least_busy_goes_on_once_its_device_is_named(ibm_server, is_fit, caplog):
    def work(backend, show_status=len):
        if not is_fit:
            return train(backend, [0], None, show_status)[0].job_ids
        description = Description("fit", "", settings_of(backend=backend.identity()))
        with open_run(description, seed=None, checkpoint=None, is_paid=True) as run:
            run.show_status = show_status
            return call(backend.compile(PROGRAM, run), key="step-0").job_ids

    with pytest.raises(KeyboardInterrupt):
        work(ibm(), interrupt)
    ibm_server.add_device("ibm_quiet", "nairobi")
    assert work(ibm(device="ibm_quiet")) == ("job1",)
    assert 'backend.device is "ibm_quiet" here' in caplog.text
    assert work(ibm(device="ibm_small", max_qpu_seconds=500)) == ("job0",)


def test_a_stopped_fit_goes_on_or_closes_again_without_paying_twice(ibm_server, tmp_path):
    for keys in (["step-1", "closing-1"], ["closing-1"], ["step-2"], ["closing-1", "step-2"]):
        evaluator = ibm().compile(PROGRAM, Run(folder=tmp_path / "fit"))
        for key in keys:
            call(evaluator, len(key) + int(key[-1]), key)
    assert_paid_once(ibm_server, 3)


def test_a_refused_prediction_keeps_the_programs_earlier_ones(ibm_server):
    predict(ibm())
    with pytest.raises(BudgetError):
        predict(ibm(max_qpu_seconds=1), step=1)
    ended_cleanly()
    assert predict(ibm()).job_ids == ("job0",)


def test_a_call_is_found_again_on_a_machine_that_rounds_differently():
    device = GenericBackendV2(2, seed=0)
    first = network(device).forward([[0.3], [-0.5]], [0.5])
    spent = Ledger(device.name).spent()
    was_cut_short()
    again = network(device).forward([[0.3], [-0.5]], [np.nextafter(0.5, 0)])
    assert np.array_equal(first, again)
    assert Ledger(device.name).spent() == spent


def test_a_jobs_record_and_charge_would_outlast_a_power_cut_before_it_is_sent(
    ibm_server, monkeypatch
):
    def fsync(descriptor):
        if os.path.isdir(descriptor):  # noqa: PTH112
            synced[os.stat(descriptor).st_ino] = set(os.listdir(descriptor))  # noqa: PTH116, PTH208

    def note_what_would_be_lost():
        for path in [*runs_folder().glob("*/*.json"), *state_folder().rglob("*.sqlite")]:
            for entry in (path, path.parent, state_folder()):
                outcomes.append(entry.name in synced.get(entry.parent.stat().st_ino, ()))

    synced, outcomes = {}, []
    monkeypatch.setattr(os, "fsync", fsync)
    ibm_server.inject("submit", then=note_what_would_be_lost)
    predict(ibm())
    assert len(outcomes) > 12
    assert all(outcomes)


def test_a_budget_in_shots_counts_a_job_that_was_cut_short(monkeypatch):
    device = GenericBackendV2(2, seed=0)
    small = {"n_qubits": 2, "n_layers": 1, "alpha": 1, "initial_slopes": 0.5, "random_state": 0}
    model = QNNClassifier(backend=device, budget_shots=12_000, max_steps=3, **small)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProviderDevice, "sample", lambda *_: interrupt(None))
        model.fit(X[::4], y[::4])
    assert 0 < model.fit(X[::4], y[::4]).n_iter_ < 3
    assert Ledger(device.name).spent() <= 12_000
