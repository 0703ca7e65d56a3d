import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import Isometry, PhaseOracleGate, StatePreparation
from qiskit_aer.noise import NoiseModel
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qiskit_qnn import QNNClassifier, load, save
from qiskit_qnn.errors import ConfigError, StorageError
from qiskit_qnn.files import state_folder
from qiskit_qnn.storage import archive
from tests.support.saved_models import FOLDER, KINDS, answers

X, Y = load_iris(return_X_y=True)


@pytest.fixture
def model():
    fitted = QNNClassifier(backend="exact", max_steps=20, random_state=0).fit(X, Y)
    fitted.save("m.qnn")
    return fitted


def rewrite(change):
    with archive.read_archive(Path("m.qnn")) as document:
        pass
    change(document)
    archive.write_archive(Path("m.qnn"), document)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_comes_back_whole(kind):
    original, rows, y = KINDS[kind]()
    save(original.fit(rows, y), "m.qnn")
    loaded = load("m.qnn")
    assert answers(loaded, rows) == answers(original, rows)
    assert loaded.predict(rows).dtype == original.predict(rows).dtype


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.qnn")), ids=lambda path: path.stem)
def test_files_of_every_release_open_predict_and_train_on(path):
    _, rows, y = KINDS[path.stem]()
    loaded = load(path, backend="exact")
    expected = json.loads(path.with_suffix(".json").read_text())
    actual = answers(loaded, rows)
    np.testing.assert_allclose(actual.pop("scores"), expected.pop("scores"), atol=1e-9)
    assert actual == expected
    estimator = loaded[-1] if hasattr(loaded, "steps") else loaded
    estimator.set_params(warm_start=True, max_steps=2)
    loaded.fit(rows, y)
    assert estimator.n_iter_ == expected["steps"] + 2


@pytest.mark.parametrize(("seconds", "overhead"), [(17.5, 16.0), (0.0, 0.0)])
def test_a_released_files_seconds_are_split_into_overhead_and_execution(seconds, overhead):
    with zipfile.ZipFile(FOLDER / "format-1" / "softmax.qnn") as released:
        document = json.loads(released.read("model.json"))
    document["fitted"]["usage"] |= {"jobs": 8, "qpu_seconds": seconds}
    with zipfile.ZipFile("model.qnn", "w") as edited:
        edited.writestr("model.json", json.dumps(document))
    usage = load("model.qnn").usage_
    assert (usage.overhead_seconds, usage.execution_seconds) == (overhead, seconds - overhead)


def test_there_are_files_of_every_kind_in_the_current_format():
    stored = (FOLDER / f"format-{archive.FORMAT_VERSION}").glob("*.qnn")
    assert {path.stem for path in stored} == set(KINDS)


def turn(*clbits):
    circuit = QuantumCircuit(1, *clbits, global_phase=Parameter("phase"))
    circuit.ry(Parameter("turn"), 0)
    return circuit


@pytest.mark.parametrize(
    "gate",
    [
        StatePreparation([0.6, 0.8]).inverse(),
        Isometry(np.array([0.6, 0.8]), 0, 0),
        PhaseOracleGate("a & b"),
        turn().to_gate().control(1, annotated=True),
        turn(1).to_instruction(),
    ],
    ids=["inverted", "isometry", "oracle", "annotated", "idle clbit"],
)
def test_gates_that_qpy_mangles_come_back_whole(gate):
    ansatz = QuantumCircuit(2, 1)
    ansatz.rx(Parameter("a"), [0, 1])
    ansatz.append(gate, range(gate.num_qubits), range(gate.num_clbits))
    original = QNNClassifier(ansatz=ansatz, backend="exact", max_steps=2, warm_start=True)
    original.fit(X, Y).save("m.qnn")
    loaded = load("m.qnn").set_params(ansatz=ansatz)
    np.testing.assert_array_equal(loaded.predict_proba(X), original.predict_proba(X))
    np.testing.assert_array_equal(loaded.fit(X, Y).weights_, original.fit(X, Y).weights_)


def test_a_wrong_keyword_spoils_no_file(model):
    with pytest.raises(ConfigError, match="optimizer must be"):
        model.set_params(optimizer="adamw").save("m.qnn")
    assert load("m.qnn").optimizer is None


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model.save("~/m.qnn")
    assert (tmp_path / "home" / "m.qnn").exists()
    np.testing.assert_array_equal(load("~/m.qnn").weights_, model.weights_)


def test_a_backend_dict_may_hold_numpy_numbers(model):
    entry = {"kind": "native", "sampling": np.True_, "shots": np.int64(4)}
    model.set_params(backend=entry, max_steps=1).fit(X, Y).save("m.qnn")
    assert (model.shots_, load("m.qnn").backend) == (4, entry)


@pytest.mark.slow
def test_another_process_opens_it_on_another_backend(model):
    code = "import qiskit_qnn as q; print(q.load('m.qnn', backend='aer').predict([[7, 3, 6, 2]]))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[2]\n"


IBM = {"kind": "ibm", "instance": "crn:my-instance", "account": "my-account", "max_qpu_seconds": 9}


@pytest.mark.parametrize("backend", ["ibm", IBM, "not_set_up", None])
def test_a_paid_or_missing_backend_becomes_exact(model, backend, caplog):
    Path("backends.toml").write_text('default = "ibm"')
    model.set_params(backend=backend).save("m.qnn")
    assert b"my-" not in zipfile.ZipFile("m.qnn").read("model.json")
    assert load("m.qnn").backend == "exact"
    assert "runs on 'exact'" in caplog.text
    assert load("m.qnn", backend="ibm").backend == "ibm"


def test_a_backend_with_a_noise_model_loads_as_itself(model):
    model.set_params(backend={"kind": "aer", "options": {"noise_model": NoiseModel()}})
    model.save("m.qnn")
    assert load("m.qnn").backend == model.backend


def test_a_paid_model_loads_where_its_cap_cannot_be_read(model):
    model.set_params(backend="ibm").save("m.qnn")
    (state_folder() / "caps").mkdir(parents=True)
    (state_folder() / "caps" / "ibm.json").write_text("{")
    assert load("m.qnn").backend == "exact"


def test_a_file_cannot_choose_a_paid_backend_or_a_folder(model):
    rewrite(lambda document: document["keywords"].update(backend=IBM, checkpoint="elsewhere"))
    loaded = load("m.qnn")
    assert (loaded.backend, loaded.checkpoint) == ("exact", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["fitted"]["setup"]["architecture"].update(n_layers=10**9), "damaged"),
        (lambda d: d["fitted"]["setup"].pop("scaler"), "damaged"),
        (lambda d: d["keywords"].update(optimizer="eval"), "damaged"),
        (lambda d: d["keywords"].update(unheard_of=1), "damaged"),
    ],
)
def test_a_file_that_makes_no_sense_is_refused(model, change, message):
    rewrite(change)
    with pytest.raises(StorageError, match=message):
        load("m.qnn")


def test_other_pipelines_are_refused(model):
    with pytest.raises(StorageError, match=r"joblib\.dump"):
        save(make_pipeline(StandardScaler(), model), "other.qnn")
