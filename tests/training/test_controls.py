"""Steering a fit: frozen weights, a rate's function, validation rows, callbacks and more layers."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import real_amplitudes
from sklearn.base import clone
from sklearn.datasets import make_blobs

from qiskit_qnn import QNNClassifier, QNNRegressor, load
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.training.optimizers import OPTIMIZERS

X, y = make_blobs(40, centers=[[0, 0], [3, 0], [0, 3]], cluster_std=1.2, random_state=0)
SMALL = {"n_qubits": 2, "n_layers": 1, "alpha": 0.1, "initial_slopes": 1, "random_state": 0}


def classifier(**keywords):
    return QNNClassifier(**{"backend": "exact", "max_steps": 4} | SMALL | keywords)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_frozen_weights_stay_as_they_were_and_the_others_train(optimizer):
    model = classifier(optimizer=optimizer, multiclass="ovr", warm_start=True).fit(X, y)
    before = model.weights_.copy()
    frozen = np.arange(before.shape[1]) % 3 == 0
    model.set_params(frozen=frozen).fit(X, y)
    np.testing.assert_array_equal(model.weights_[:, frozen], before[:, frozen])
    assert (model.weights_[:, [1, -1]] != before[:, [1, -1]]).all()


def circuits_with_tangled_weights():
    (a, b, c), x = map(Parameter, "abc"), ParameterVector("x", 2)
    circuit = QuantumCircuit(3)
    circuit.ry(a * x[0] + b, 0), circuit.ry((a * x[1]).sin(), 1), circuit.rx(c * b.cos(), 2)
    parts = {"encoding": circuit, "ansatz": None, "input_params": x}
    return parts | {"n_qubits": 3, "observables": ["ZZZ"]}


@pytest.mark.parametrize(
    ("frozen", "shifted"), [("", 3), ("a", 2), ("ab", 1), ("bc", 2), ("abc", 0)]
)
@pytest.mark.parametrize("optimizer", ["adam", "gauss_newton"])
def test_only_angles_that_a_free_weight_reaches_take_shots(frozen, shifted, optimizer):
    model = classifier(backend="sampled", optimizer=optimizer, max_steps=1, shots=8, batch_size=40)
    model.set_params(**circuits_with_tangled_weights(), frozen=list(frozen)).fit(X, y)
    assert model.usage_.circuits == len(X) * (1 + 2 * shifted)
    assert model.usage_ == model.estimate(X, y)


def test_a_frozen_parameter_is_frozen_in_every_layer_and_after_loading():
    ansatz, start = real_amplitudes(2, reps=1), np.linspace(0.1, 0.8, 8)
    model = classifier(encoding="angle", ansatz=ansatz, n_layers=2, initial_weights=start)
    model.set_params(frozen=ansatz.parameters[1:3]).fit(X, y).save("model.qnn")
    for each in model, load("model.qnn").fit(X, y):
        assert np.flatnonzero(each.weights_[0, :8] == start).tolist() == [1, 2, 5, 6]


@pytest.mark.parametrize(("part", "kept"), [("circuit", slice(12)), ("head", slice(12, None))])
def test_a_whole_part_is_frozen_by_name(part, kept):
    start = np.linspace(0.1, 1, 21)
    model = classifier(backend="sampled", initial_weights=start, frozen=part).fit(X, y)
    assert np.flatnonzero(model.weights_[0] == start).tolist() == list(range(21))[kept]


@pytest.mark.parametrize(
    ("frozen", "message"),
    [
        ([True] * 5, "21 entries.*or 12"),
        ([True] * 21, "nothing to train"),
        ([0, 3, 4], "a mask of True and False"),
        (True, "a mask of True and False"),
        ([Parameter("stray")], "'stray', which isn't a weight"),
    ],
)
def test_a_wrong_frozen_is_named(frozen, message):
    with pytest.raises(ConfigError, match=message):
        classifier(frozen=frozen).fit(X, y)


def test_a_function_gives_each_steps_rate():
    start = np.linspace(0.1, 1, 21)
    by_hand = classifier(optimizer="sgd", initial_weights=start, max_steps=1, warm_start=True)
    for rate in 0.3, 0.2, 0.1:
        by_hand.set_params(learning_rate=rate).fit(X, y)
    model = classifier(optimizer="sgd", initial_weights=start)
    model.set_params(learning_rate=lambda step: [0.3, 0.2, 0.1, 0][step]).fit(X, y)
    np.testing.assert_allclose(model.weights_, by_hand.weights_, atol=1e-12)


def test_a_function_sees_the_model_after_every_step_and_only_true_stops_it():
    seen = []

    def watch(so_far):
        seen.append(so_far)
        return "anything else"

    model = classifier(max_steps=9).set_callbacks(watch, lambda m: np.int64(m.n_iter_) == 3)
    assert clone(model).fit(X, y).n_iter_ == 3
    assert [len(each.history_) for each in seen] == [1, 2, 3]
    unwatched = classifier(max_steps=2, learning_rate=0.1).fit(X, y)
    model.set_params(learning_rate=0.1).fit(X, y)
    np.testing.assert_array_equal(seen[4].predict_proba(X), unwatched.predict_proba(X))
    assert model.set_callbacks().fit(X, y).n_iter_ == 9
    with pytest.raises(ConfigError, match="must take one argument: the model so far"):
        model.set_callbacks(lambda weights, loss: None)


@pytest.mark.parametrize("optimizer", ["adam", "gauss_newton"])
@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_the_users_rows_validate_and_never_train(kind, optimizer):
    keywords = SMALL | {"backend": "exact", "optimizer": optimizer, "max_steps": 8}
    X_val, y_val = 1.5 * X[:9] + 0.5, y[:9]
    model = kind(validation_fraction=0.5, **keywords).fit(X, y, X_val=X_val, y_val=y_val)
    plain = kind(**keywords).fit(X, y)
    losses = [[step["loss"] for step in each.history_] for each in (model, plain)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    best = max(step["validation_score"] for step in model.history_)
    if kind is QNNRegressor:
        assert best == pytest.approx(1 - np.mean((model.predict(X_val) - y_val) ** 2) / y.var())
    else:
        assert best == pytest.approx(model.score(X_val, y_val))


def test_validation_rows_are_priced_weighed_and_part_of_the_run(caplog):
    model = classifier(backend="sampled", multiclass="ovo", checkpoint="kept")
    own = {"X_val": X[:6], "y_val": y[:6]}
    assert model.estimate(X, y).shots < model.fit(X, y, **own).usage_.shots
    assert model.usage_ == model.estimate(X, y, **own)
    model.fit(X, y, **own, sample_weight_val=np.arange(6))
    assert "already finished" not in caplog.text
    model.fit(X, y, **own)
    assert "already finished" in caplog.text


def test_complex_validation_rows_go_with_real_training_rows():
    model = classifier(encoding="amplitude", n_qubits=1, backend="sampled", max_steps=2)
    model.fit(X, y, X_val=X * [1, 1j], y_val=y)
    assert 0 < model.history_[-1]["validation_score"] <= 1


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"X_val": X}, "both X_val and y_val"),
        ({"X_val": X[:, :1], "y_val": y}, "validation rows can't be used.*1 features"),
        ({"X_val": X, "y_val": y + 1}, "validation rows can't be used.*class 3"),
        ({"X_val": X, "y_val": np.eye(4)[y]}, "y_val must have 3 columns"),
    ],
)
def test_validation_rows_that_do_not_match_are_refused(own, message):
    with pytest.raises(DataError, match=message):
        classifier().fit(X, y, **own)


@pytest.mark.parametrize("keywords", [{}, {"multiclass": "ovr"}, {"encoding": "angle"}])
def test_added_layers_start_by_changing_nothing_and_then_learn(keywords):
    model = classifier(max_steps=30, warm_start=True, **keywords).fit(X, y)
    before, old = model.predict_proba(X), model.weights_.copy()
    model.set_params(n_layers=3, max_steps=1, learning_rate=lambda step: 0).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), before, atol=1e-12)
    n_old = (model.weights_.shape[1] - old.shape[1]) // 2
    model.set_params(frozen=np.arange(3 * n_old) < n_old, learning_rate=None, max_steps=30)
    model.fit(X, y).save("model.qnn")
    np.testing.assert_array_equal(load("model.qnn").weights_[:, :n_old], old[:, :n_old])
    assert model.weights_[:, n_old : 3 * n_old].any(axis=1).all()
    assert model.history_[-1]["loss"] < model.history_[29]["loss"]
    with pytest.raises(ConfigError, match="n_layers changed"):
        model.set_params(n_layers=2).fit(X, y)


def test_a_mask_sets_the_size_that_was_left_out():
    frozen = np.arange(3 * 2 * 6) < 5
    model = classifier(n_qubits=None, n_layers=2, frozen=frozen).fit(X, y)
    assert model.n_qubits_ == 3
