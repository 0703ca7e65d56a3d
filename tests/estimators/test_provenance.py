"""``provenance`` and ``device_circuit``."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from qiskit_ibm_runtime import QiskitRuntimeService
from sklearn.pipeline import Pipeline

from qiskit_qnn import QNNClassifier, load
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.cli import main
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.ledger import Ledger
from tests.support.ibm_cloud import API_KEY, PAID

X, y = np.linspace(0, 1, 16).reshape(8, 2), [0] * 4 + [1] * 4
SMALL = {"n_qubits": 2, "n_layers": 2, "alpha": 1, "initial_slopes": 0.5, "max_steps": 2}
RELEASED = sorted((Path(__file__).parents[1] / "data").glob("models/format-[12]/*.qnn"))
LAGOS = {"kind": "native", "sampling": True, "device": "fake_lagos"}


@pytest.mark.slow
def test_a_paid_fit_records_its_device_and_bills_and_no_account(ibm_server):
    QiskitRuntimeService.save_account(API_KEY, ibm_server.url, name="my-lab")
    ibm_server.billing.extra = 1.0
    entry = {"kind": "ibm", "max_qpu_seconds": 99, "account": "my-lab", "instance": PAID}
    model = QNNClassifier(backend=entry, random_state=5, validation_fraction=0.25, **SMALL)
    record = model.fit(X, y).provenance()

    sent, device = ibm_server.completed, record["device"]
    assert [job["id"] for job in record["jobs"]] == [job.id for job in sent] and len(sent) == 3
    assert [job["billed"] for job in record["jobs"]] == pytest.approx([j.billed for j in sent])
    assert (record["seed"], device["name"], device["rehearsal"]) == (5, "ibm_small", None)
    assert device["calibrated_at"] == ibm_server.devices["ibm_small"].properties["last_update_date"]
    circuit = sent[0].program.circuits.to_python()[0]
    read = {circuit.find_bit(s.qubits[0]).index for s in circuit.data if s.name == "measure"}
    assert read == set(np.ravel(device["qubits"]))
    assert device["depth"] == circuit.depth() == model.device_circuit().depth()
    assert device["two_qubit_gates"] * len(device["qubits"]) == circuit.num_nonlocal_gates() > 0
    assert model.device_circuit().count_ops() == circuit.count_ops()

    model.save("model.qnn")
    assert load("model.qnn").provenance() == record == model.fit(X, y).provenance()
    assert len(ibm_server.jobs) == 3
    stored = Path("model.qnn").read_bytes() + json.dumps(record).encode()
    assert not any(word.encode() in stored for word in (API_KEY, "my-lab", "crn:"))


def test_the_record_is_plain_and_keeps_an_earlier_backend(tmp_path):
    keywords = {"learning_rate": lambda step: 0.1, "class_weight": {0: np.float32(2), 1: 1}}
    model = QNNClassifier(backend="exact", checkpoint=tmp_path, **SMALL | keywords).fit(X, y)
    first = model.provenance()
    assert first == json.loads(json.dumps(first, allow_nan=False))
    assert first["device"] is None and str(tmp_path) not in json.dumps(first)
    assert first["versions"]["numpy"] == np.__version__
    assert (first["settings"]["optimizer"], first["model"]["n_layers"]) == (model.optimizer_, 2)
    assert first["keywords"]["class_weight"] == [[0, 2.0], [1, 1]]
    first["versions"].clear()
    with pytest.raises(ConfigError, match="no device"):
        model.device_circuit()

    model.set_params(backend=LAGOS | {"noise_seed": 3, "twirling": True}, warm_start=True)
    record = model.set_params(learning_rate=0.1).fit(X, y).fit(X, y).provenance()
    assert [fit["backend"]["name"] for fit in record["earlier_fits"]] == ["exact"]
    assert record["device"]["rehearsal"]["noise_seed"] == 3
    assert record["device"]["mitigation"]["twirling"] and record["device"]["calibrated_at"]
    assert record["steps"] == 6 and record["versions"]
    assert pickle.loads(pickle.dumps(model)).provenance() == record


def test_a_prediction_on_a_device_is_recorded_and_a_late_bill_is_filled_in(ibm_server):
    model = QNNClassifier(backend="exact", **SMALL).fit(X, y)
    model.predict(X)
    assert model.provenance()["predictions"] == []
    ibm_server.billing.pending_polls = 1
    model.set_params(backend="ibm", predict_shots=16).predict(X)
    assert [job["billed"] for job in model.provenance()["predictions"][0]["jobs"]] == [None]
    ibm_server.billing.pending_polls = 0
    model.predict(X[:3])
    model.save("model.qnn")
    Ledger("ibm").reset()

    record = load("model.qnn").provenance()
    (prediction,), sent = record["predictions"], ibm_server.completed
    assert record["device"] is None and record["jobs"] == []
    assert (prediction["rows"], prediction["shots"], prediction["usage"]["jobs"]) == (11, 16, 2)
    assert prediction["device"]["name"] == "ibm_small"
    assert [job["id"] for job in prediction["jobs"]] == [job.id for job in sent]
    assert [job["billed"] for job in prediction["jobs"]] == pytest.approx([j.billed for j in sent])


def test_a_series_of_partial_fits_has_one_record_and_any_label_is_saved():
    labels = np.where(y, "@array", "@qpy")
    model = QNNClassifier(backend="exact", class_weight={"@array": 2, "@qpy": 1}, **SMALL)
    for _ in range(3):
        model.partial_fit(X, labels, classes=["@array", "@qpy"])
    model.save("model.qnn")
    assert load("model.qnn").partial_fit(X, labels).provenance()["earlier_fits"] == []
    (earlier,) = model.set_params(alpha=2).partial_fit(X, labels).provenance()["earlier_fits"]
    assert earlier["keywords"]["alpha"] == 1


@pytest.mark.slow
def test_an_interrupted_fit_lists_every_job_when_exported_and_when_resumed(ibm_server, capsys):
    model = QNNClassifier(backend="ibm", random_state=0, **SMALL | {"max_steps": 3})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run = PaidDevice.run

        def run_two(device, *arguments):
            if len(ibm_server.jobs) == 2:
                raise KeyboardInterrupt
            return run(device, *arguments)

        patch.setattr(PaidDevice, "run", run_two)
        model.fit(X, y)
    main(["runs", "--json"])
    (listed,) = json.loads(capsys.readouterr().out)["runs"]
    assert main(["runs", "--export", listed["run"], "--out", "so-far.qnn"]) == 0
    so_far = load("so-far.qnn").provenance()
    assert [job["id"] for job in so_far["jobs"]] == list(ibm_server.jobs)
    assert so_far["device"]["name"] == "ibm_small"
    assert [job["id"] for job in model.fit(X, y).provenance()["jobs"]] == list(ibm_server.jobs)
    assert len(ibm_server.jobs) == 3


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_model_of_an_earlier_release_gives_what_it_has(path):
    loaded = load(path, backend="exact")
    model = loaded[-1] if isinstance(loaded, Pipeline) else loaded
    record = json.loads(json.dumps(model.provenance(), allow_nan=False))
    assert record["versions"] is record["device"] is None
    assert (record["steps"], record["model"]["n_qubits"]) == (model.n_iter_, model.n_qubits_)


@pytest.mark.slow
def test_the_report_shows_the_record(ibm_server):
    Path("backends.toml").write_text('[backends."<b>"]\nkind = "ibm"\nmax_qpu_seconds = 99')
    line = "train iris --backend <b> --n-qubits 2 --n-layers 1 --max-steps 1 --report page.html"
    assert main([*line.split(), "--alpha", "1", "--initial-slopes", "0.5"]) == 0
    page = Path("page.html").read_text(encoding="utf-8")
    fields = "seed calibrated_at qubits depth two_qubit_gates mitigation billed qiskit-aer"
    assert all(word in page for word in (*fields.split(), *ibm_server.jobs, "name = &lt;b&gt;"))
    assert "crn:" not in page and "<b>" not in page
