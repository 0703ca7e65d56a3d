"""An estimator pickles as its model file, and the pickles of every release open."""

import copy
import importlib
import io
import json
import pickle
import pickletools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit_aer import AerSimulator
from sklearn.base import clone

from qiskit_qnn import QNNClassifier, save
from qiskit_qnn.errors import ConfigError, StorageError
from tests.support.released_dumps import DUMPS, FOLDER, answers, estimator_in
from tests.support.released_fits import X, Y
from tests.support.released_runs import StepCounter

STORED = sorted(FOLDER.glob("format-*/*.joblib")) + sorted(FOLDER.glob("format-*/*.pickle"))
OLD_MODULE = "qiskit_qnn.training.architecture"


def fitted(**keywords):
    return QNNClassifier(backend="exact", max_steps=4, **keywords).fit(X[::5], Y[::5])


def repickled(model):
    return pickle.loads(pickle.dumps(model))


def read(path):
    return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())


def assert_answers(found, expected):
    assert_allclose(found.pop("scores", 0), expected.pop("scores", 0), rtol=1e-12, atol=1e-12)
    assert found.pop("keywords").items() >= expected.pop("keywords").items()
    for step, expected_step in zip(
        found.pop("history", []), expected.pop("history", []), strict=True
    ):
        assert step.items() >= expected_step.items()
    assert found == expected


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_dump_answers_as_it_did_and_trains_on(path):
    model, (rows, y) = read(path), DUMPS[path.stem].data
    expected = json.loads(path.with_suffix(".json").read_text())
    assert_answers(answers(repickled(model), rows), copy.deepcopy(expected))
    assert_answers(answers(model, rows), expected)
    estimator = estimator_in(model)
    steps = getattr(estimator, "n_iter_", 0)
    prepared = model[:-1].transform(rows) if hasattr(model, "steps") else rows
    estimator.set_params(warm_start=True, optimizer="adam", max_steps=2).fit(prepared, y)
    assert estimator.n_iter_ == steps + 2


def test_a_released_dump_opens_in_a_program_that_has_imported_nothing():
    source = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[-1].n_iter_)"
    path = FOLDER / "format-2" / "pipeline.pickle"
    assert subprocess.check_output([sys.executable, "-c", source, path]).split() == [b"6"]


def test_released_dumps_open_side_by_side_and_leave_no_old_module_to_import():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda path: read(path) is not None, STORED))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(OLD_MODULE)
    with pytest.raises(ModuleNotFoundError):
        exec(f"import {OLD_MODULE}")
    with pytest.raises(ImportError):
        exec("from qiskit_qnn.training import architecture")
    assert importlib.util.find_spec(OLD_MODULE) is None


@pytest.mark.parametrize("name", ["pipeline", "regressor", "unfitted", "own-circuits", "table"])
def test_a_pickle_names_only_public_classes(name):
    packed = pickle.dumps(read(FOLDER / "format-2" / f"{name}.joblib"))
    words = {word for _, word, _ in pickletools.genops(packed) if isinstance(word, str)}
    ours = {word for word in words if word.startswith("qiskit_qnn")}
    public = {"qiskit_qnn:QNNClassifier", "qiskit_qnn:QNNRegressor"}
    assert ours
    assert ours <= public | {"qiskit_qnn.tables:TablePreprocessor"}


def test_a_pickle_holds_the_bytes_of_the_model_file_and_is_checked_like_one():
    save(model := fitted(), "model.qnn")
    content, packed = Path("model.qnn").read_bytes(), pickle.dumps(model)
    assert content in packed
    with pytest.raises(StorageError, match="<pickled model> is damaged"):
        pickle.loads(packed.replace(b'"batches_per_epoch"', b'"batches_per_epock"'))


def through_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [repickled, through_joblib, copy.deepcopy, copy.copy])
def test_a_copy_keeps_what_a_model_file_does_not(duplicate):
    model = fitted(checkpoint="kept", random_state=np.random.RandomState(0))
    model.set_params(backend=AerSimulator(method="statevector")).set_callbacks(StepCounter(9))
    model.weights_[0, 0], model.note = 0.25, "mine"
    twin = duplicate(model)
    assert vars(twin).keys() == vars(model).keys()
    assert (twin.checkpoint, twin.note, twin.history_) == ("kept", "mine", model.history_)
    assert twin.backend.options.method == "statevector"
    assert twin._skl_callbacks[0].interrupt_after == 9
    assert not hasattr(clone(twin), "weights_")
    for each in (model, twin):
        each.set_params(backend="sampled", checkpoint=None, warm_start=True).set_callbacks()
    assert_array_equal(twin.predict_proba(X), model.predict_proba(X))
    if duplicate is not copy.copy:  # That one shares the generator.
        assert_array_equal(twin.fit(X[::5], Y[::5]).weights_, model.fit(X[::5], Y[::5]).weights_)


def test_a_model_with_a_wrong_keyword_can_be_pickled_and_mended():
    model = fitted()
    twin = repickled(copy.copy(model).set_params(n_layers=-1))
    with pytest.raises(ConfigError, match="n_layers"):
        twin.predict(X)
    assert_array_equal(twin.set_params(n_layers=None).predict_proba(X), model.predict_proba(X))


def test_a_pickle_made_while_predictions_are_reused_remembers_none():
    model = fitted()
    with model.reusing_predictions():
        model.predict(X)
        assert repickled(model)._known_scores is None
