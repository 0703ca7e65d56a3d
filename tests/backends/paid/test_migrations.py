"""Paid calls as release 0.1 left them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from qiskit_qnn import load
from qiskit_qnn.backends.paid.migrations import released_calls
from qiskit_qnn.backends.paid.service import Outcomes
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation
from qiskit_qnn.digests import STORED_FORMS
from qiskit_qnn.files import runs_folder
from qiskit_qnn.migrations.runs import _ProviderResults, journal_provider_results
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.repeats import ended_cleanly, release_current_work
from tests.support import released_runs
from tests.support.paid import RUN, estimate, ibm, train

FORMAT_1 = released_runs.FOLDER / "format-1"


def released_folder(setting):
    folder = runs_folder() / f"call-{setting}-0123456789-abcdef"
    folder.mkdir(parents=True)
    (folder / "call.json").touch()
    return folder


@pytest.mark.parametrize("device", ["least_busy", "ibm_small"])
def test_a_prediction_in_flight_is_taken_up_with_no_budget_left(device):
    released = released_runs.unpack(FORMAT_1 / "ibm-prediction.zip")
    with released_runs.service() as server:
        model = load("start.qnn", backend={"kind": "ibm", "device": device, "max_qpu_seconds": 0})
        probabilities = model.predict_proba(released_runs.X[::25])
        assert server.contents() == released["jobs"]
    np.testing.assert_allclose(probabilities, released["outcome"]["probabilities"], atol=1e-12)
    ended_cleanly()
    assert not list(runs_folder().iterdir())


def test_a_gradient_in_flight_keeps_its_single_shifts_and_is_not_sent_again():
    released = released_runs.unpack(FORMAT_1 / "ibm-gradient.zip")
    no_budget = {"kind": "ibm", "max_qpu_seconds": 0}
    with released_runs.service() as server:
        first = released_runs.network_gradient(no_budget)
        release_current_work()  # As after Ctrl-C, so the stored result is taken up in its turn.
        again = released_runs.network_gradient(no_budget)
        assert server.contents() == released["jobs"]
        released_runs.network_gradient()
        items = [job.program.items[0] for job in server.jobs.values()]
    old, new = (len(item.circuit_arguments.to_numpy()) for item in items)
    assert new < old
    assert again == first
    for name, expected in released["outcome"].items():
        np.testing.assert_allclose(first[name], expected, atol=1e-12)


def test_calls_are_looked_for_under_the_names_that_the_release_gave():
    one_gate = Program(1, (Fixed(0, 0.5, 0.0, -1.25),), ("Z",))
    two_gates = Program(2, (Rotation("y", 0, 0), Entangler("cx", 0, 1)), ("ZI", "IZ"), (0,), (3, 5))
    for setting, backend, program in [
        ("a028f5569f", ibm(readout_correction=True), one_gate),
        ("8fdbee74bd", ibm(device="ibm_fez", shots=8, max_copies=2), two_gates),
    ]:
        folder = released_folder(setting)
        assert list(released_calls(backend.identity(), program)) == [folder]


def test_a_later_field_or_key_counts_once_it_is_set(monkeypatch):
    later = dataclass(frozen=True)(
        type("Program", (Program,), {"__annotations__": {"new": int}, "new": 0})
    )
    monkeypatch.setitem(STORED_FORMS, later, STORED_FORMS[Program])
    released_folder("a028f5569f")
    parts, backend = (1, (Fixed(0, 0.5, 0.0, -1.25),), ("Z",)), {"kind": "ibm"}
    assert released_calls(backend, later(*parts))
    assert not released_calls(backend, later(*parts, new=1))
    assert not released_calls(backend | {"new": 1}, later(*parts))


@pytest.mark.parametrize("was_answered", [False, True])
def test_a_providers_latest_step_moves_into_the_journal(was_answered, caplog):
    def backend(cap):
        return resolve_backend(
            {"kind": "provider", "device": released_runs.Vendor(), "max_shots": cap}
        )

    shots = estimate(backend(1)).shots
    (first,) = train(backend(shots), [0], Path("model"))
    (record,) = Journal(Path("model")).records()
    (outcomes,) = Path("model/outcomes").iterdir()
    bits = Outcomes.read(outcomes, "").bits if was_answered else None
    old = _ProviderResults(
        key="step-0", shots=shots * was_answered, bits={f"0-{record.digest}": bits}
    )
    old.write(RUN / "results.json")
    journal_provider_results(RUN / "results.json", "vendor")

    (again,) = train(backend(shots * (2 - was_answered)), [0])
    assert Ledger("vendor").spent() == shots * (2 - was_answered)
    assert np.array_equal(again.values, first.values)
    assert ("both count against max_shots" in caplog.text) != was_answered
    assert not (RUN / "results.json").exists()


def test_the_releases_own_results_file_is_read():
    with zipfile.ZipFile(FORMAT_1 / "provider-fit.zip") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("results.json"))
        folder = Path(archive.extract(name)).parent
    journal_provider_results(folder / "results.json", "vendor")
    assert [(r.state, r.estimate) for r in Journal(folder).records()] == [("done", 1264)]
