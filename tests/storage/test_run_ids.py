"""Today's calls get the names that release 0.1.0 gave them, which that release recorded."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import InstructionProperties
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

from qiskit_qnn import QNNClassifier, QNNRegressor
from qiskit_qnn.backends.config import IbmEntry, NativeEntry
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import StorageError
from qiskit_qnn.migrations import names as run_ids
from tests.support.released_calls import BACKENDS, FRAME, KEYWORDS, LABELS, SEED, TARGETS, X

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "released-ids.json").read_text())
EXACT = SimpleNamespace(entry=NativeEntry())


def identity(backend=EXACT, rows=slice(None), stage="first", start=None, **keywords):
    classes, y = np.unique(LABELS[rows], return_inverse=True)
    keywords = QNNClassifier().get_params() | keywords
    data = X[rows], y, np.ones(len(y)), classes, None
    return run_ids.fit_identity(keywords, *data, backend, stage, start)


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_fit_has_its_released_name_for_any_keywords(name):
    assert identity(**KEYWORDS[name]) == RECORDED["keywords"][name]


@pytest.mark.parametrize("name", BACKENDS)
def test_a_fit_has_its_released_name_on_any_backend(name):
    assert identity(resolve_backend(BACKENDS[name])) == RECORDED["backends"][name]


def test_a_regressor_on_weighted_rows_of_a_frame():
    data = X, TARGETS, np.arange(1.0, 13), None, list(FRAME)
    found = run_ids.fit_identity(QNNRegressor().get_params(), *data, EXACT, "first", None)
    assert found == RECORDED["regressor on a frame"]


def test_a_fit_that_goes_on_from_a_state():
    weights, zero, worst = np.arange(3.0)[None], np.zeros(1, int), np.full(1, np.inf)
    best = weights, -worst, worst, zero
    state = SEED, 2, weights, np.zeros((2, 1, 3)), zero, zero, zero, zero, zero > 0, best
    assert identity(stage="partial", start=(weights, state)) == RECORDED["partial"]


def test_later_keywords_at_their_defaults_change_nothing():
    later = {"optimizer": None, "head": "linear", "budget_shots": None, "input_params": None}
    assert identity(**later) == RECORDED["keywords"]["defaults"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"optimizer": "spsa"},
        {"encoding": "amplitude"},
        {"ansatz": None},
        {"feature_range": None},
        {"head": "bitstrings"},
        {"budget_shots": 100},
    ],
    ids=str,
)
def test_a_call_that_was_impossible_has_no_released_name(keywords):
    assert identity(**keywords) is None


def test_a_later_entry_key_counts_once_it_is_set():
    class Later(IbmEntry):
        new_key: bool = False

    unset, changed = (Later(max_qpu_seconds=1, new_key=value) for value in (False, True))
    assert identity(SimpleNamespace(entry=unset)) == RECORDED["backends"]["ibm"]
    assert identity(SimpleNamespace(entry=changed)) is None


def test_the_built_in_rehearsal_keeps_its_name_on_the_native_simulator():
    class Later(NativeEntry):
        device: str | None = None

    moved = SimpleNamespace(entry=Later(sampling=True, device="fake_fez"))
    assert identity(moved) == RECORDED["backends"]["fake_fez"]


def test_backends_that_shared_a_name_have_none():
    edited = FakeManilaV2()
    edited.target.update_instruction_properties("x", (0,), InstructionProperties(3e-8, 0.2))
    options = {"kind": "aer", "device": "fake_manila", "options": {"zero_threshold": 0.1}}
    for backend in (AerSimulator(), GenericBackendV2(5), edited, options):
        assert identity(resolve_backend(backend)) is None


def test_the_names_of_a_train_command():
    fit = identity(resolve_backend("ibm"))
    assert run_ids.fit_folder(fit, SEED) == RECORDED["folder"]
    assert run_ids.train_identity(fit, 0.25) == RECORDED["train"]


def test_the_names_of_grids():
    ibm = resolve_backend("ibm")
    settings = [(QNNClassifier(alpha=a, verbose=True).get_params(), ibm) for a in (1, 0.5)]
    assert run_ids.grid_identity(FRAME, LABELS, 2, True, settings) == RECORDED["grid"]
    assert run_ids.grid_identity(FRAME, LABELS, 2, True, []) == RECORDED["grid under a checkpoint"]
    regression = [(QNNRegressor().get_params(), ibm)]
    assert run_ids.grid_identity(X, TARGETS, 3, False, regression) == RECORDED["regression grid"]
    later = [(QNNRegressor(optimizer="spsa").get_params(), ibm)]
    assert run_ids.grid_identity(X, TARGETS, 3, False, later) is None


def test_the_names_of_a_grids_scores():
    halves = (X[:6], LABELS[:6]), (X[6:], LABELS[6:])
    folds = [run_ids.fold_digest(*train, *test) for train, test in (halves, halves[::-1])]
    first = identity(resolve_backend("ibm"), rows=slice(6))
    keys = [run_ids.trial_key(first, 5, "QNNClassifier", SEED, fold) for fold in folds]
    assert keys == RECORDED["trials"]
    assert [run_ids.baseline_key("SVC", fold) for fold in folds] == RECORDED["baselines"]


def test_a_kept_seed_is_read_until_it_is_forgotten(tmp_path):
    assert run_ids.read_seed(tmp_path, "grid-1") is None
    path = tmp_path / "seeds" / "grid-1.json"
    path.parent.mkdir()
    path.write_text('{"format":1,"seed":4000000000}')
    assert run_ids.read_seed(tmp_path, "grid-1") == 4_000_000_000
    path.write_text('{"format":1,"se')
    with pytest.raises(StorageError, match="is damaged"):
        run_ids.read_seed(tmp_path, "grid-1")
    run_ids.forget_seed(tmp_path, "grid-1")
    assert run_ids.read_seed(tmp_path, "grid-1") is None
