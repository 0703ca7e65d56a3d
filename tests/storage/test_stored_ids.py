"""Stored work keeps its id. The ids in this file were computed by commit 6880986.

If one changes, users' unfinished runs are no longer found, and paid work is paid for again.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline

from qiskit_qnn import QNNClassifier, QNNRegressor, crossval, digests, load
from qiskit_qnn.backends.paid.calls import call_settings, describe_call
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.outputs import Bins
from qiskit_qnn.circuits.program import Barrier, Delay, Entangler, Fixed, Program, Rotation
from qiskit_qnn.digests import digest, stored_as
from qiskit_qnn.model.scaling import Compression, Reach, Scaler
from qiskit_qnn.runs.identity import Description, describe, settings_of
from qiskit_qnn.tables import TablePreprocessor
from qiskit_qnn.training.fitted import TrialResult
from tests.support.saved_models import FOLDER, KINDS

X, Y = np.arange(24.0).reshape(12, 2) % 5, np.arange(12) % 2
SMALL = {"backend": "exact", "n_qubits": 2, "n_layers": 1, "max_steps": 1}
KEPT = {"random_state": 0, "checkpoint": "kept"}
GATES = Rotation("x", 0, 0), Fixed(0, 0.5, 0.0, -1.25), Entangler("cx", 0, 1)


def stored_names():
    return " ".join(sorted(path.stem for path in Path("kept").glob("**/*") if len(path.stem) > 15))


def fit(kind, **keywords):
    kind(**SMALL | KEPT | keywords).fit(X, Y)
    return stored_names()


def warm_start(kind):
    _, rows, y = KINDS[kind]()
    model = load(FOLDER / "format-2" / f"{kind}.qnn")
    model.set_params(warm_start=True, max_steps=1, checkpoint="kept").fit(rows, y)
    return stored_names()


def grid():
    crossval(QNNClassifier(**SMALL), X, Y, folds=2, baselines=False, n_jobs=1, **KEPT)
    return stored_names()


def call(**changes):
    program = replace(Program(2, GATES, ("ZI",)), **changes)
    return describe_call(call_settings({"kind": "ibm"}, program), X, Request(1, 2, 3, 4)).id


def value(*given):
    return Description("score", "rows", settings_of(value=given)).id


def scaler():
    ones = np.ones(2)
    parts = Compression(np.arange(2), ones, ones), Reach(2.0, np.eye(2), ones, ones)
    return Scaler(ones, ones, 0.0, -ones, ones, *parts)


CASES = {
    "classifier": lambda: fit(QNNClassifier),
    "regressor": lambda: fit(QNNRegressor, backend="sampled", alpha=1),
    "circuits": lambda: fit(QNNClassifier, encoding=zz_feature_map(2), ansatz=real_amplitudes(2)),
    "warm classifier": lambda: warm_start("softmax"),
    "warm regressor": lambda: warm_start("regressor"),
    "parts of a warm start": lambda: value(scaler(), TrialResult(0.5, 0.75)),
    "grid": grid,
    "pipeline": lambda: value(make_pipeline(TablePreprocessor(), QNNClassifier()), QNNRegressor()),
    "call": call,
    "call with every field": lambda: call(
        trainable=(0,),
        wires=(3, 5),
        groups_shifts=False,
        written=(*GATES, Barrier((0,)), Delay(0, 16.0, "dt")),
        bins=Bins(2, (0, 1)),
    ),
}
IDS = {
    "classifier": "fit-ded0ff-937c2b1e335e82bc",
    "regressor": "fit-b15a15-6e08fc75003cae93",
    "circuits": "fit-ded0ff-91eca079d11715d0",
    "warm classifier": "fit-3d9d42-8676de07f5583eef",
    "warm regressor": "fit-5f7c40-d5cd6ea5f35172df",
    "parts of a warm start": "380f7f2368b62905",
    "grid": "57f8f9e351e548e9 fcdb1c8edd047c7f",
    "pipeline": "f2eb55386bfa22ad",
    "call": "c1fbf40bfa1a30ac",
    "call with every field": "2b7939b07072de60",
}


@pytest.mark.parametrize("name", CASES)
def test_work_has_its_released_id(name):
    assert CASES[name]() == IDS[name]


@pytest.fixture
def declare():
    """``stored_as``, for one test only."""
    before = set(digests.STORED_FORMS)
    yield stored_as
    for kind in set(digests.STORED_FORMS) - before:
        del digests.STORED_FORMS[kind]


def test_a_renamed_class_with_a_new_field_keeps_its_hashes(declare):
    @declare("Rotation", "axis qubit slot")
    @dataclass
    class Turn:
        slot: int
        qubit: int
        axis: str
        speed: float = 1.0

    for name in (digest, describe):
        assert name(Turn(2, 1, "x", speed=1)) == name(Rotation("x", 1, 2))
        assert name(Turn(2, 1, "x", speed=2)) != name(Rotation("x", 1, 2))


def test_a_tuple_with_a_new_field_keeps_its_description(declare):
    @declare(None, "step")
    class State(NamedTuple):
        step: int
        mask: object = None

    assert describe(State(3)) == [3]
    assert describe(State(3, np.ones(2))) == [3, {"mask": [1, 1]}]


def test_a_new_keyword_counts_once_it_is_set_in_a_subclass_too(declare):
    @declare("Model", "alpha")
    class Model(BaseEstimator):
        def __init__(self, alpha=1, loss="log_loss"):
            self.alpha, self.loss = alpha, loss

    class Own(Model):
        pass

    assert describe(Model()) == {"<qiskit_qnn.Model>": {"alpha": 1}}
    assert list(describe(Own()).values()) == [{"alpha": 1}]
    assert list(describe(Own(loss="hinge")).values()) == [{"alpha": 1, "loss": "hinge"}]


def test_a_class_that_would_change_stored_ids_is_refused(declare):
    @dataclass
    class Settings:
        rate: float
        new: int

    Settings.__module__ = "qiskit_qnn.training"
    with pytest.raises(TypeError, match="needs @stored_as"):
        describe(Settings(0.1, 2))
    declare("Settings", "rate")(Settings)
    with pytest.raises(TypeError, match="new needs a plain default"):
        describe(Settings(0.1, 2))
