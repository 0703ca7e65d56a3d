"""The contract of a run's id: what could give different results never shares one.

Keywords and entry keys are read from the code, so a new one fails here until it is listed.
"""

import logging
import pickle
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import efficient_su2, real_amplitudes, z_feature_map, zz_feature_map
from qiskit.primitives import BackendSamplerV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qiskit_qnn import QNNClassifier, QNNRegressor, crossval
from qiskit_qnn.backends.config import KINDS
from qiskit_qnn.backends.resolve import resolve_backend
from tests.support.backend_objects import (
    OBJECTS,
    Flipping,
    NoisyAer,
    Vendor,
    generic,
    noise,
    with_options,
)

X = np.random.default_rng(0).normal(size=(24, 2))
y = (X[:, 0] > 0).astype(int)


def keywords_that_count():
    return {
        "encoding": [
            "angle",
            "amplitude",
            raw_feature_vector(2),
            z_feature_map(2),
            zz_feature_map(2),
            zz_feature_map(2, reps=1),
        ],
        "ansatz": ["separable", "strongly_entangling", real_amplitudes(2), efficient_su2(2)],
        "input_params": [["a", "b"], ["b", "a"]],
        "head": ["bitstrings"],
        "feature_range": [(0, 1), (0, 2), None],
        "n_qubits": [1, 3],
        "n_layers": [1, 5],
        "observables": ["ZI", "IZ", ["ZI", "IX"], SparsePauliOp(["ZI", "IX"])],
        "initial_weights": [np.zeros(48), np.eye(48)[20], np.eye(48)[21]],
        "multiclass": ["ovr", "ovo"],
        "protocol": ["textbook"],
        "class_weight": [{0: 2}, {1: 2}],
        "optimizer": ["sgd", "nesterov", "adagrad"],
        "learning_rate": [0.3, 0.3 + 1e-12],
        "momentum": [0, 0.5],
        "batch_size": [1, 2],
        "epochs": [1, 2],
        "max_steps": [1, 2],
        "shots": [1, 2],
        "validation_fraction": [0, 0.3],
        "patience": [1, 2],
        "alpha": [0, 7],
        "feature_noise": [0, 0.1],
        "label_smoothing": [0, 0.1],
        "initial_slopes": [0, 1],
        "budget_seconds": [1, 2],
        "budget_shots": [1, 2],
        "random_state": [0, 1, np.random.default_rng(0)],
        "loss": ["squared_error", "huber"],
        "frozen": ["circuit", "head"],
        "backend": ["exact", "aer", "fake_fez", "ibm"],
    }


# A first fit has nothing to start warm from.
KEYWORDS_THAT_DONT = {
    "checkpoint": ["runs", "other"],
    "predict_shots": [5],
    "verbose": [True],
    "warm_start": [True],
}


def entry_keys_that_count():
    """By kind: the least that an entry needs, and changes that each give other results."""
    shots = [{"shots": 5}, {"shots": 6}]
    packing = [{"max_copies": 1}, {"max_copies": 2}, {"readout_correction": False}]
    packing += [{"zne": [1, 3]}, {"zne": [1, 3, 5]}, {"gate_correction": False}]
    packing += [{"qubits": [0, 1, 2]}, {"qubits": [1, 2, 3]}]
    realism = [{"noise": "calibration"}, {"noise_scale": 2}, {"noise_seed": 1}]
    realism += [{"twirling": True}, {"dynamical_decoupling": True}]
    noises = [{"depolarizing_error": 0.1}, {"readout_error": 0.1}, {"noise_model": noise(0.3)}]
    noises += [{"device": "fake_manila", **keys} for keys in ({}, *shots, *packing, *realism)]
    options = [
        {"options": {"method": "density_matrix"}},
        {"options": {"precision": "single"}},
        {"options": {"matrix_product_state_max_bond_dimension": 1}},
    ]
    on_gpu = [{"processor": "cuda"}, {"processor": "cuda", "precision": "single"}]
    rehearsed = [{"device": "fake_manila", **keys} for keys in options]
    return {
        "native": ({}, [*({"sampling": True, **keys} for keys in ({}, *shots, *noises)), *on_gpu]),
        "aer": (
            {},
            [
                *shots,
                *options,
                *rehearsed,
                {"device": "fake_lima"},
                *noises,
                {"options": {"noise_model": noise(0.1)}},
                {"options": {"noise_model": noise(0.2)}},
            ],
        ),
        "ibm": (
            {"max_qpu_seconds": 9},
            [
                *shots,
                *packing,
                {"device": "ibm_fez"},
                {"device": "ibm_kingston"},
                {"twirling": True},
                {"dynamical_decoupling": True},
            ],
        ),
        "provider": ({"device": Vendor()}, [*shots, *packing, {"device": Vendor("another")}]),
    }


ENTRY_KEYS_THAT_DONT = {
    "native": [{"threads": 1}, {"sampling": False}],
    "aer": [{"options": {"max_parallel_threads": 1}}, {"readout_error": 0}],
    "ibm": [
        {"max_qpu_seconds": 1},
        {"account": "lab"},
        {"instance": "paid"},
        {"mode": "batch"},
        {"device": "least_busy"},
    ],
    "provider": [{"max_shots": 5}],
}


def description(kind=QNNClassifier, data=(X, y), **keywords):
    return kind(**{"backend": "sampled", **keywords})._plan_fit(*data).description


def fit_id(*arguments, **keywords):
    return description(*arguments, **keywords).id


def assert_each_has_its_own_id(make_ids):
    """``make_ids`` builds everything anew, so equal things that are built twice must match too."""
    ids, sharing = make_ids(), defaultdict(list)
    for name, found in ids.items():
        sharing[found].append(name)
    assert [names for names in sharing.values() if len(names) > 1] == []
    assert make_ids() == ids


@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_every_keyword_counts_unless_it_cant_change_the_fit(kind):
    names = kind().get_params().keys()
    assert names - keywords_that_count().keys() - KEYWORDS_THAT_DONT.keys() == set()

    def ids():
        return {"defaults": fit_id(kind)} | {
            (name, place): fit_id(kind, **{name: value})
            for name, values in keywords_that_count().items()
            for place, value in enumerate(values if name in names else [])
        }

    assert_each_has_its_own_id(ids)
    for name, values in KEYWORDS_THAT_DONT.items():
        assert {fit_id(kind, **{name: value}) for value in values} == {fit_id(kind)}, name


def test_a_keywords_form_doesnt_count():
    plain = fit_id(alpha=1, n_layers=2, feature_range=(0, 1), observables=["ZI"])
    other = {"alpha": 1.0, "n_layers": np.int64(2), "feature_range": [0.0, 1.0]}
    assert fit_id(**other, observables=(SparsePauliOp("ZI"),)) == plain


def test_having_no_ansatz_counts():
    assert fit_id(encoding="angle", ansatz=None) != fit_id(encoding="angle")


def test_features_count_by_name_and_shared_weights_by_object():
    def layer(weight):
        circuit = z_feature_map(2)
        circuit.rx(weight, 0)
        return circuit

    shared = Parameter("w")
    tied = {"encoding": layer(shared), "ansatz": layer(shared), "input_params": ["x[0]", "x[1]"]}
    assert fit_id(**tied) == fit_id(**tied | {"input_params": z_feature_map(2).parameters})
    assert fit_id(**tied) != fit_id(**tied | {"ansatz": layer(Parameter("w"))})


def test_the_rows_and_their_labels_count():
    def ids():
        data = {
            "plain": (X, y),
            "one value": (X + 1e-12 * np.eye(24, 2, -23), y),
            "order": (X[::-1], y[::-1]),
            "labels": (X, 1 - y),
            "true and false": (X, y == 1),
            "text": (X, y.astype(str)),
            "large labels": (X, y + 2**60),
            "other large labels": (X, 2 * y + 2**60),
            "weights": (X, y, 1.0 + y),
            "names": (pd.DataFrame(X, columns=["a", "b"]), y),
            "other names": (pd.DataFrame(X, columns=["b", "a"]), y),
        }
        found = {name: fit_id(data=rows) for name, rows in data.items()}
        return found | {"regression": fit_id(QNNRegressor)}

    assert_each_has_its_own_id(ids)
    assert fit_id(data=(np.asfortranarray(X), y.tolist())) == fit_id()


def test_where_a_fit_starts_from_counts():
    def ids():
        model = QNNClassifier(backend="exact", max_steps=1, warm_start=True, random_state=0)
        found = {}
        for fits in range(3):
            found[fits, "fit"] = model._plan_fit(X, y).description.id
            found[fits, "partial_fit"] = model._plan_fit(X, y, partial=True).description.id
            model.fit(X, y)
        found["trained"] = model._plan_fit(X, y).description.id
        model.weights_[0, 0] += 1
        return found | {"edited": model._plan_fit(X, y).description.id}

    assert_each_has_its_own_id(ids)


def test_every_entry_key_counts_unless_it_cant_change_the_fit():
    assert entry_keys_that_count().keys() == KINDS.keys()
    for kind, (least, changes) in entry_keys_that_count().items():
        idle = ENTRY_KEYS_THAT_DONT[kind]
        assert {"kind"}.union(*changes, *idle) == KINDS[kind].model_fields.keys()
        entry = {"kind": kind, **least}
        assert {fit_id(backend=entry | keys) for keys in idle} == {fit_id(backend=entry)}, kind

    assert_each_has_its_own_id(
        lambda: {
            (kind, place, *keys): fit_id(backend={"kind": kind, **least, **keys})
            for kind, (least, changes) in entry_keys_that_count().items()
            for place, keys in enumerate([{}, *changes])
        }
    )


def test_an_entrys_name_doesnt_count():
    assert fit_id(backend="exact") == fit_id(backend={"kind": "native"})


def test_every_backend_object_is_more_than_its_name():
    assert_each_has_its_own_id(
        lambda: {name: fit_id(backend=make()) for name, make in OBJECTS.items()}
    )


def test_an_ibm_object_has_the_id_of_the_entry_that_names_it(ibm_server):
    from qiskit_ibm_runtime import QiskitRuntimeService

    device = QiskitRuntimeService().backend("ibm_small")
    entry = {"kind": "ibm", "device": "ibm_small", "max_qpu_seconds": 1}
    assert fit_id(backend=device) == fit_id(backend=entry) != fit_id(backend="ibm")


@pytest.mark.parametrize(
    "name", ["aer", "aer, from a device", "generic", "snapshot", "vendor", "own wrapper"]
)
def test_an_object_keeps_its_id_when_it_is_used(name):
    device, circuit = OBJECTS[name](), QuantumCircuit(1)
    circuit.measure_all()
    before = fit_id(backend=device)
    BackendSamplerV2(backend=device, options={"seed_simulator": 1}).run([circuit]).result()
    assert fit_id(backend=device) == before
    if name == "generic":
        assert fit_id(backend=with_options(device, noise_model=noise(0.1))) != before


def test_a_simulators_threads_and_own_seed_dont_count():
    idle = AerSimulator(max_parallel_threads=1, seed_simulator=3, shots=7)
    assert fit_id(backend=idle) == fit_id(backend=AerSimulator())


def test_a_providers_device_keeps_its_id_as_its_calibration_and_credentials_change():
    tomorrow = with_options(Vendor(day=1, token="new secret"), api_token="secret too")
    assert fit_id(backend=tomorrow) == fit_id(backend=Vendor())
    assert "secret" not in str(description(backend=tomorrow))


@pytest.mark.parametrize("device", [NoisyAer(), Flipping(lambda: 0.1)], ids=["code", "argument"])
def test_a_backend_that_cant_be_identified_matches_only_while_it_is_resolved(device):
    assert fit_id(backend=device) != fit_id(backend=device)
    resolved = resolve_backend(device)
    assert fit_id(backend=resolved) == fit_id(backend=resolved)


def test_a_worker_gets_the_id_of_the_backend_that_it_was_sent():
    for device in (FakeManilaV2(), AerSimulator(noise_model=noise(0.1)), generic()):
        backend = resolve_backend(device)
        assert fit_id(backend=pickle.loads(pickle.dumps(backend))) == fit_id(backend=backend)


def small_model(**keywords):
    small = {"n_qubits": 1, "n_layers": 1, "max_steps": 1, "batch_size": 2, "shots": 8}
    return QNNRegressor(**small, **{"predict_shots": 8, "random_state": 0, **keywords})


def misreading(device):
    for qubit in range(device.num_qubits):
        device.target["measure"][qubit,].error = 0.3
    return device


PAIRS = {
    "aer": lambda: [AerSimulator(), AerSimulator(noise_model=noise(readout_error=0.4))],
    "generic": lambda: [generic(0), misreading(generic(0))],
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_grid_scores_each_backend_object_as_it_would_alone(pair):
    def scores(backends):
        model = small_model(predict_shots=500)
        grid = {"backend": backends}
        table = crossval(model, X[:8], X[:8, 0], grid, folds=2, baselines=False, n_jobs=1)
        return [list(row) for row in table["scores"]]

    first, second = scores(PAIRS[pair]())
    assert first != second
    assert [second] == scores(PAIRS[pair]()[1:])


@pytest.mark.parametrize("pair", PAIRS)
def test_a_checkpoint_gives_each_backend_object_its_own_model(pair, tmp_path, caplog):
    def history(backend, **keywords):
        model = small_model(backend=backend, **keywords).set_params(shots=500)
        return [step["loss"] for step in model.fit(X[:8], X[:8, 0]).history_]

    first, second = (history(backend, checkpoint=tmp_path) for backend in PAIRS[pair]())
    assert first != second
    assert "already finished" not in caplog.text
    assert [history(backend, checkpoint=tmp_path) for backend in PAIRS[pair]()] == [first, second]
    assert caplog.text.count("already finished") == 2


def test_an_argument_counts_under_any_name_and_a_counter_or_a_logger_does_not():
    class Renaming(Vendor):
        def __init__(self, flip, logger=None):
            super().__init__()
            self._p, self.logger = flip, logger

    used = Renaming(0.01, logging.getLogger("device"))
    before = fit_id(backend=used)
    used.jobs += 100
    assert fit_id(backend=used) == before == fit_id(backend=Renaming(0.01))
    assert fit_id(backend=Renaming(0.3)) != before


def test_a_grid_runs_each_of_two_devices_that_look_the_same():
    devices = [Vendor(), Vendor()]
    grid = {"backend": [{"kind": "provider", "device": d, "max_shots": 10**6} for d in devices]}
    crossval(small_model(), X[:8], X[:8, 0], grid, folds=2, baselines=False)
    assert devices[0].jobs == devices[1].jobs > 0


def test_a_grid_keeps_a_score_for_each_number_of_prediction_shots(tmp_path):
    def scores(predict_shots, **keywords):
        model = small_model(backend="sampled", predict_shots=predict_shots)
        table = crossval(model, X, X[:, 0], folds=2, baselines=False, n_jobs=1, **keywords)
        return list(table["scores"][0])

    few, many = (scores(shots, checkpoint=tmp_path) for shots in (4, 400))
    assert few != many
    assert many == scores(400)
