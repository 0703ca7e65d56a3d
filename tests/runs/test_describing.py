"""Values that act alike are described alike, and no others are."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import Pauli, PauliList, SparseObservable, SparsePauliOp
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, SVR

from qiskit_qnn.runs.identity import Description, describe, settings_of

ROOT = Path(__file__).parents[2]
RAMP = np.arange(2000)


@dataclass
class Point:
    x: float


def id_of(value):
    return Description("fit", "rows", settings_of(value=[value])).id


def turns(*angles, phase=0, between=None):
    circuit = QuantumCircuit(1, global_phase=phase)
    for angle in angles:
        circuit.ry(angle, 0)
        if between:
            between(circuit)
    return circuit


def groups():
    """Each list holds one value in several forms."""
    a, b, c = map(Parameter, "abc")
    entangled = QuantumCircuit(2), QuantumCircuit(2)
    entangled[0].rzz(a, 0, 1)
    entangled[1].compose(entangled[0].decompose(), inplace=True)
    nested = QuantumCircuit(2)
    nested.append(real_amplitudes(2).to_gate(), [0, 1])
    return [
        [None],
        [True, np.True_],
        [False],
        [0, 0.0, -0.0],
        [1, 1.0, np.int8(1), np.float32(1), np.array(1), 1 + 0j],
        ["1", np.str_("1"), Path("1")],
        [0.1],
        [0.1 + 1e-17 * 2],
        [2**60, float(2**60), np.int64(2**60)],
        [2**60 + 1, np.int64(2**60 + 1)],
        [np.nan, float("nan"), pd.NA],
        [np.inf],
        [-np.inf],
        [1j],
        [[1, 2], (1.0, 2), np.array([1, 2]), pd.Index([1, 2])],
        [[2, 1]],
        [[[1, 2]]],
        [{1: 2, 3: 4}, {3.0: 4, np.int64(1): 2.0}],
        [{"1": 2, "3": 4}, {"3": 4, "1": 2}],
        [{True: 2, 3: 4}],
        [{"a", "b"}, frozenset("ba")],
        [RAMP, RAMP.astype(float), np.repeat(RAMP, 2)[::2]],
        [np.where(RAMP == 1000, 0, RAMP)],
        [RAMP.reshape(2, -1), np.asfortranarray(RAMP.reshape(2, -1))],
        [RAMP % 2],
        [RAMP % 2 == 1],
        [RAMP + 2**60],
        [RAMP + 2**60 + (RAMP == 7)],
        [RAMP * 1j],
        [RAMP.astype(str), RAMP.astype(str).astype(object)],
        [pd.DataFrame({"a": [1, 2]}), pd.DataFrame({"a": [1.0, 2.0]})],
        [pd.DataFrame({"b": [1, 2]})],
        [pd.Series([1, 2])],
        [pd.Series([1, 2], index=[1, 0])],
        [Point(1), Point(1.0)],
        [Point(2)],
        [np.random.default_rng(0), np.random.default_rng(0)],
        [np.random.default_rng(1)],
        [np.random.RandomState(0)],
        ["ZI", Pauli("ZI"), SparsePauliOp("ZI"), SparseObservable("ZI")],
        [Pauli("-ZI"), SparsePauliOp("ZI", -1)],
        [["ZI", "IX"], PauliList(["ZI", "IX"])],
        [SparsePauliOp(["ZI", "IX"])],
        [SparsePauliOp(["ZI", "IX"], [1, 1 + 1e-12])],
        [Pauli("I" * 60 + "Z")],
        [Pauli("I" * 60 + "X")],
        [real_amplitudes(2), nested],
        [turns(a, b), turns(Parameter("a"), Parameter("b"))],
        [turns(b, a)],
        [turns(a, b, phase=c)],
        [turns(a, 2 * b)],
        [turns(a, b, between=lambda circuit: circuit.barrier())],
        [turns(a, b, between=lambda circuit: circuit.delay(8, 0))],
        [turns(a, b, between=lambda circuit: circuit.delay(800, 0))],
        [turns(*ParameterVector("w", 11))],
        # The same names, but sorted as text, so that w[10] comes second.
        [turns(*(Parameter(f"w[{i}]") for i in range(11)))],
        [turns(*ParameterVector("w", 12)[:11])],
        [entangled[0]],
        [entangled[1]],
        [SVC(), SVC(C=1)],
        [SVC(C=2)],
        [SVR()],
        [make_pipeline(SelectKBest(), SVC())],
        [make_pipeline(SelectKBest(chi2), SVC())],
        [FunctionTransformer(np.log1p)],
        [FunctionTransformer(np.sqrt)],
    ]


def test_values_share_an_id_only_if_they_act_alike():
    ids = [{id_of(value) for value in group} for group in groups()]
    assert [place for place, found in enumerate(ids) if len(found) > 1] == []
    assert [place for place, found in enumerate(ids) if ids.count(found) > 1] == []
    assert ids == [{id_of(group[0])} for group in groups()]


def test_a_description_is_read_back_from_json_as_it_was():
    description = Description("fit", "rows", settings_of(values=groups()))
    stored = json.loads(json.dumps(description.settings, allow_nan=False))
    assert Description("fit", "rows", stored).id == description.id


def test_what_cant_be_identified_matches_nothing():
    measured = QuantumCircuit(1)
    measured.measure_all()
    frozen = FrozenEstimator(SVC().fit([[0], [1]], [0, 1]))
    in_a_large_array = np.full(100, object())
    bound = np.random.default_rng(0).normal
    for value in (object(), id_of, bound, measured, frozen, in_a_large_array, SVC(kernel=id_of)):
        assert describe(value) != describe(value)


def test_differences_name_each_setting():
    def fit(rows="rows", **settings):
        return Description("fit", rows, settings_of(**settings))

    here = fit(alpha=1, warm=True, step=id_of, backend={"kind": "ibm", "device": "ibm_fez"})
    there = fit("other", alpha=2, warm=1, step=id_of, backend={"kind": "ibm", "device": None})
    assert here.differences(there) == [
        "the rows differ",
        "alpha is 1 here and 2 there",
        'backend.device is "ibm_fez" here and not set there',
        "step holds an object that can't be compared from run to run",
        "warm is true here and 1 there",
    ]
    assert fit(alpha=1).differences(fit(alpha=1.0, shots=None)) == []
    assert str(fit(alpha=1)) == f"fit {fit(alpha=1).id} on rows rows\n  alpha = 1"


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_gets_the_same_id_without_importing_qiskit(hash_seed, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
    script = (
        "import sys; from qiskit_qnn.runs.identity import *;"
        "print(Description('fit', 'rows', settings_of(value=[set('abcdef')])).id);"
        "describe(object()); print('qiskit' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.split() == [id_of(set("abcdef")), "False"]
