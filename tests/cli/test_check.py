"""``check`` on a rehearsal, and on stand-in devices that have one fault each."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from qiskit_ibm_runtime import QiskitRuntimeService

from qiskit_qnn.backends.hardware.rehearsal import JobSimulator
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.cli import main
from qiskit_qnn.runs.ledger import Ledger
from tests.support import ibm_device
from tests.support.ibm_bills import Billing
from tests.support.ibm_cloud import API_KEY, PAID
from tests.support.paid import estimate, ibm

CHECK = "check --backend ibm --json --report page.html"
ALL_WELL = dict.fromkeys(["bits", "tiles", "shifts", "bill"], True)


def entry(**keys):
    keys = {"kind": "ibm", "max_qpu_seconds": 300} | keys
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    Path("backends.toml").write_text("\n".join(["[backends.ibm]", *lines]))


@pytest.fixture
def three_tiles(ibm_server):
    ibm_server.add_device("ibm_wide", "guadalupe")
    entry(device="ibm_wide", max_copies=3)
    return ibm_server


@pytest.fixture
def spoil(monkeypatch):
    """Changes the stand-in device's (rows, parameters) values, or its (rows, shots, bits)."""
    sample = ibm_device._sample

    def spoil(values=lambda circuit, rows: rows, bits=lambda bits: bits):
        def spoilt(circuit, rows, *rest):
            return np.ascontiguousarray(bits(sample(circuit, values(circuit, rows), *rest)))

        monkeypatch.setattr(ibm_device, "_sample", spoilt)

    return spoil


def test_a_sound_device_passes_and_the_limit_is_said_first(run, ibm_server, caplog):
    found = run("check --backend ibm --json")
    assert found["passed"] == ALL_WELL
    assert caplog.messages[0] == "The check spends at most 10 QPU seconds."
    few, many = ibm_server.completed
    assert many.sets > 10 * few.sets and few.program.shots > 10 * many.program.shots
    assert [bill["billed"] for bill in found["bills"]] == pytest.approx([few.billed, many.billed])
    assert found["estimate"]["qpu_seconds"] == pytest.approx(ibm_server.billed, rel=0.01)
    assert Ledger("ibm").spent() == pytest.approx(ibm_server.billed)

    assert found["tiles"][0]["error"] < 2 * found["resolution"] < 0.1
    assert [Path(found["report"])] == list(Path().glob("check-20*.html"))
    page = Path(found["report"]).read_text(encoding="utf-8")
    assert all(word in page for word in ("ibm_small", few.id, many.id, "qiskit-ibm-runtime"))


@pytest.mark.slow
def test_the_page_names_no_account(run, ibm_server):
    QiskitRuntimeService.save_account(API_KEY, ibm_server.url, name="my-lab")
    ibm_server.devices["ibm_small"].properties["last_update_date"] = "2026-08-01T00:00:00Z"
    entry(account="my-lab", instance="my-paid")
    found = run(CHECK)
    assert {job.instance for job in ibm_server.completed} == {PAID}
    sent_on = Path("page.html").read_text(encoding="utf-8") + json.dumps(found)
    assert "2026-08-01" in sent_on
    private = API_KEY, "crn:", "my-paid", "my-lab", ibm_server.url, str(Path.cwd())
    assert not any(word in sent_on for word in private)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"gate_correction": False, "dynamical_decoupling": True},
        {"readout_correction": False, "qubits": [0, 1, 3, 5]},
    ],
    ids=str,
)
def test_it_runs_with_the_entrys_own_keys(run, ibm_server, keys):
    entry(**keys)
    found = run(CHECK)
    assert found["passed"] == ALL_WELL
    mitigation = found["device"]["mitigation"]
    assert all(mitigation[key] == keys[key] for key in keys.keys() - {"qubits"})
    assert set(found["tiles"][0]["qubits"]) <= set(keys.get("qubits", range(7)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [np.arange(12)[::-1], np.arange(12).reshape(3, 4)[:, ::-1].ravel(), np.roll(np.arange(12), 4)],
    ids=["all", "within tiles", "whole tiles"],
)
def test_it_catches_bits_in_another_order(three_tiles, spoil, capsys, order):
    spoil(bits=lambda bits: bits[..., order])
    assert main(CHECK.split()) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["passed"]["bits"] is False
    assert len(found["mixed_up"]) == 12
    assert "FAILED. These qubits&#39; bits" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "n_mixed_up"),
    [
        (lambda bits: bits ^ (np.arange(12) == 7), 1),
        (lambda bits: bits.swapaxes(0, 1).reshape(bits.shape), 0),
        (np.zeros_like, 0),
    ],
    ids=["one inverted", "rows and shots swapped", "all zero"],
)
def test_it_catches_other_misreadings(three_tiles, spoil, capsys, fault, n_mixed_up):
    spoil(bits=fault)
    assert main(CHECK.split()) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["passed"]["bits"], len(found["mixed_up"])) == (False, n_mixed_up)


@pytest.mark.slow
def test_a_tiles_error_is_the_size_of_its_fault(run, ibm_server, spoil):
    """A fifth of the bits are inverted, which takes two fifths off every value."""
    rng, exact = np.random.default_rng(0), []
    spoil(bits=lambda bits: exact.append(bits) or bits ^ (rng.random(bits.shape) < 0.2))
    errors = []
    for corrects in (False, True):
        entry(readout_correction=corrects)
        errors.append(run(CHECK)["tiles"][0]["error"])
    by_set = 1 - 2 * exact[0][4:64].reshape(10, 6, -1, 4).mean(axis=(0, 2))
    assert errors[0] == pytest.approx(0.4 * np.sqrt(np.mean(by_set**2)), abs=0.04)
    assert errors[1] < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stuck", "phase"])
def test_it_names_a_bad_tile_and_no_other(run, three_tiles, spoil, fault):
    def dephased(circuit, rows):
        """Known states and calibration rows hardly show this."""
        rows, own = rows.copy(), slice(rows.shape[1] // 3, 2 * rows.shape[1] // 3)
        rows[:, own] += 0.8 * np.sin(2 * rows[:, own]) ** 2
        return rows

    if fault == "stuck":
        spoil(bits=lambda bits: bits & (np.arange(12) != 5))
    else:
        spoil(values=dephased)
    found = run(CHECK)
    assert found["passed"] == ALL_WELL | {"tiles": False}
    assert [tile["is_bad"] for tile in found["tiles"]] == [False, True, False]
    assert max(found["tiles"][0]["error"], found["tiles"][2]["error"]) < 0.1


@pytest.mark.slow
def test_a_stuck_qubit_on_a_lone_tile_is_no_fault_of_reading(run, ibm_server, spoil):
    spoil(bits=lambda bits: bits & (np.arange(4) != 1))
    assert run(CHECK)["passed"] == ALL_WELL | {"tiles": False}


@pytest.mark.slow
def test_it_catches_crosstalk_under_grouped_shifts(run, monkeypatch):
    simulate = JobSimulator.run

    def leaking(simulator, job, rng):
        """A part of each qubit's last turn reaches the qubit that is two further on in its tile."""
        last_turn, columns, names = {}, {}, list(job.circuit.parameters)
        for step in job.circuit.data:
            if step.is_parameterized():
                last_turn[step.qubits] = names.index(step.params[0])
            elif step.name == "measure":
                columns[job.circuit.find_bit(step.clbits[0]).index] = last_turn[step.qubits]
        columns, values = np.array([columns[bit] for bit in sorted(columns)]), job.values.copy()
        values[:, columns] += 0.3 * np.cos(values[:, columns[np.arange(len(columns)) ^ 2]])
        return simulate(simulator, replace(job, values=values), rng)

    monkeypatch.setattr(JobSimulator, "run", leaking)
    found = run("check --backend fake_fez --json")
    assert found["passed"]["shifts"] is False and found["passed"]["bits"]
    assert found["shifts"]["grouped_from_single"] > 2 * found["shifts"]["shot_noise"]


@pytest.mark.slow
def test_it_catches_an_inflated_bill_and_later_estimates_allow_for_it(run, ibm_server):
    before = estimate(ibm()).qpu_seconds
    ibm_server.billing = Billing(factor=2)
    found = run(CHECK)
    assert found["passed"] == ALL_WELL | {"bill": False, "shifts": None}
    assert estimate(ibm()).qpu_seconds > 1.9 * before


@pytest.mark.slow
def test_its_two_jobs_tell_a_sets_cost_from_the_overhead(run, ibm_server):
    ibm_server.billing = Billing(extra=0.5, per_set=0.003, pending_polls=3)
    prices = run(CHECK)["prices"]
    assert prices["per_set"] == pytest.approx(0.003, rel=0.3)
    assert prices["extra_overhead"] == pytest.approx(0.5, abs=0.3)


@pytest.mark.slow
def test_all_of_it_fits_at_the_prices_that_users_report(run, ibm_server):
    ibm_server.billing = Billing(extra=1.1, per_set=0.001, whole_seconds=True, pending_polls=3)
    assert None not in run(CHECK)["passed"].values()
    assert ibm_server.billed <= 10


@pytest.mark.slow
def test_a_job_that_is_cut_off_tests_nothing_and_the_page_says_so(ibm_server, capsys):
    ibm_server.billing = Billing(factor=50)
    assert main(CHECK.split()) == 1
    assert json.loads(capsys.readouterr().out)["passed"] == dict.fromkeys(ALL_WELL) | {
        "bill": False
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("billing", "keys"),
    [
        (Billing(factor=50), {}),
        (Billing(factor=50, pending_polls=float("inf")), {}),
        (Billing(per_set=0.05), {}),
        (Billing(extra=2.4, whole_seconds=True), {}),
        (Billing(factor=1.9, pending_polls=float("inf")), {}),
        (Billing(), {"mode": "session", "instance": "my-paid", "zne": [1, 3, 5]}),
    ],
)
def test_it_never_passes_ten_seconds(ibm_server, billing, keys):
    ibm_server.billing = billing
    entry(**keys)
    main(CHECK.split())
    ibm_server.drain()
    assert "QPU seconds were billed" in Path("page.html").read_text(encoding="utf-8")
    assert 0 < ibm_server.billed <= 10
    assert not ibm_server.sessions


@pytest.mark.slow
def test_a_device_that_pauses_long_between_shots_gets_fewer(run, ibm_server):
    ibm_server.devices["ibm_small"].configuration["default_rep_delay"] = 4000
    assert run(CHECK)["passed"] == ALL_WELL
    assert ibm_server.billed < 7


@pytest.mark.slow
def test_an_interrupted_check_is_listed_and_resumes(run, ibm_server, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("qiskit_qnn.backends.check._Check._test_shifts", interrupt)
        assert main(CHECK.split()) == 130
    assert [listed["state"] for listed in run("runs --json")["runs"]] == ["unfinished"]
    assert run(CHECK)["passed"] == ALL_WELL
    assert len(ibm_server.jobs) == 2


def interrupt(check):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_the_services_text_stays_text_on_the_page(run, ibm_server, monkeypatch):
    bills = PaidDevice.bills
    monkeypatch.setattr(
        PaidDevice, "bills", lambda device: [replace(bill, id="<i>") for bill in bills(device)]
    )
    run(CHECK)
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<i>" not in page and page.count("&lt;i&gt;") == 2


def test_it_sends_nothing_past_the_cap_or_to_no_device(ibm_server, capsys):
    entry(max_qpu_seconds=4)
    assert main(CHECK.split()) == main(["check", "--backend", "exact"]) == 1
    errors = capsys.readouterr().err
    assert "cap of 4" in errors and "no device" in errors
    assert not ibm_server.jobs


@pytest.mark.slow
def test_a_rehearsal_shows_the_bad_qubits_that_its_calibration_hides(run):
    found = run("check --backend fake_fez --json")
    assert found["passed"] == {"bits": True, "tiles": False, "shifts": True, "bill": None}
    Path("backends.toml").write_text(
        '[backends.kind]\nkind = "native"\nsampling = true\n'
        'device = "fake_fez"\nnoise = "calibration"\ntwirling = true'
    )
    assert run("check --backend kind --report kind.html").count(" ok ") == 3
    assert "Error of ⟨Z⟩" in Path("kind.html").read_text(encoding="utf-8")
