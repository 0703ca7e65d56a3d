import itertools
import logging

import numpy as np
import pytest
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, z_feature_map
from qiskit.quantum_info import Statevector
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs, make_moons
from sklearn.model_selection import cross_val_score

from qiskit_qnn import QNNClassifier, textbook_classifier
from qiskit_qnn.circuits.outputs import z_on
from qiskit_qnn.errors import CircuitError, ConfigError, DivergedError
from qiskit_qnn.model.multiclass import decision, probabilities
from tests.estimators.test_sklearn import GIVEN_MODEL, StopAt, quick

ENCODINGS = {"reuploading": "reuploading", "angle": "angle", "own": z_feature_map(3, reps=1)}
ANSATZE = {name: name for name in ("linear", "strongly_entangling", "separable")}
ANSATZE["own"] = efficient_su2(3, reps=1, parameter_prefix="x")
MULTICLASS = ["softmax", "ovr", "ovo"]


@pytest.mark.parametrize(
    ("encoding", "ansatz", "multiclass"), list(itertools.product(ENCODINGS, ANSATZE, MULTICLASS))
)
def test_every_combination_learns_from_the_last_feature(encoding, ansatz, multiclass):
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    X = np.column_stack([rng.normal(size=(90, 2)), y + rng.normal(0, 0.1, 90)])
    model = quick(encoding=ENCODINGS[encoding], ansatz=ANSATZE[ansatz], multiclass=multiclass)
    # That feature map doubles its angles.
    model.set_params(max_steps=250, feature_range=(0, np.pi / (2 if encoding == "own" else 1)))
    assert model.fit(X, y).score(X, y) > 0.93


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_circuit_and_the_head_give_the_scores(iris, encoding):
    X, y = iris[0][:, :3], iris[1]
    model = quick(encoding=ENCODINGS[encoding], ansatz=ANSATZE["own"], max_steps=5).fit(X, y)
    bound, (weights,) = model.bound_circuit(X[7]), model.weights_
    z = [Statevector(bound).expectation_value(z_on(qubit, 3)).real for qubit in range(3)]
    scores = 2 * np.array(z) @ weights[-12:-3].reshape(3, 3) + weights[-3:]
    np.testing.assert_allclose(model.decision_function(X[7:8])[0], scores, atol=1e-12)
    values = [*weights[:-12], *model._fitted.setup.scaler(X[7])]
    assert Statevector(model.circuit_.assign_parameters(values)) == Statevector(bound)


def test_separable_has_no_entanglers_and_linear_only_neighbours(iris):
    def pairs(ansatz):
        circuit = quick(ansatz=ansatz, max_steps=1).fit(*iris).circuit_
        wide = [step.qubits for step in circuit.data if len(step.qubits) > 1]
        return {tuple(circuit.find_bit(qubit).index for qubit in qubits) for qubits in wide}

    assert pairs("separable") == set()
    assert pairs("linear") == {(0, 1), (1, 2), (2, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["exact", "sampled"])
@pytest.mark.parametrize(
    ("data", "least"),
    [
        (make_moons(400, noise=0.2, random_state=0), 0.93),
        (load_breast_cancer(return_X_y=True), 0.95),
    ],
    ids=["moons", "breast cancer"],
)
def test_the_defaults_generalise(backend, data, least):
    model = QNNClassifier(backend=backend, random_state=0)
    assert cross_val_score(model, *data, cv=3).mean() >= least
    assert model.estimate(*data).shots <= 1_000_000


def test_adams_short_schedule_grows_with_rows_features_and_classes():
    def shots(rows=600, features=10, classes=3):
        data = make_blobs(rows, features, centers=classes, random_state=0)
        return (
            QNNClassifier(backend="sampled", optimizer="adam", **GIVEN_MODEL).estimate(*data).shots
        )

    assert shots() < min(shots(rows=900), shots(features=30), shots(classes=5))


def test_given_values_are_obeyed_and_chosen_ones_can_be_read(iris):
    given = {"n_qubits": 2, "n_layers": 1, "learning_rate": 0.3, "momentum": 0.0, "alpha": 0.0}
    given |= {"feature_noise": 0.2, "label_smoothing": 0.05, "initial_slopes": 0.7}
    given |= {"batch_size": 25, "epochs": 2, "shots": 3, "validation_fraction": 0.5}
    model = QNNClassifier(backend={"kind": "native", "sampling": True, "shots": 5}, **given)
    model.fit(*iris)
    assert {name: getattr(model, f"{name}_") for name in given} == given
    assert model.n_iter_ == model.max_steps_ == 2 * 3
    assert model.set_params(shots=None, epochs=None, max_steps=77).fit(*iris).n_iter_ == 77
    assert model.shots_ == 5
    assert model.set_params(predict_shots=9).estimate(iris[0]).shots == 9 * 150


@pytest.mark.parametrize("make", [QNNClassifier, textbook_classifier])
@pytest.mark.parametrize("multiclass", MULTICLASS)
@pytest.mark.parametrize("n_classes", [2, 5])
def test_probabilities_agree_with_the_decision_whatever_the_scores(make, multiclass, n_classes):
    data = make_blobs(40, 2, centers=n_classes, random_state=0)
    model = make(backend="exact", multiclass=multiclass, **GIVEN_MODEL | {"n_qubits": 2})
    architecture = model._plan_fit(*data).begin(0)[0].setup.architecture
    rng, shape = np.random.default_rng(0), (architecture.n_models, 500, architecture.head.n_scores)
    scores = rng.normal(size=shape) * rng.choice([0.01, 1, 3], (1, 500, 1))
    decided, shares = decision(architecture, scores), probabilities(architecture, scores)
    assert shares.min() > 0
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    winners = decided > 0 if n_classes == 2 else decided.argmax(axis=1)
    np.testing.assert_array_equal(shares.argmax(axis=1), winners)


def test_votes_win_and_summed_scores_break_ties(iris):
    architecture = (
        textbook_classifier(multiclass="ovo")._plan_fit(*iris).begin(0)[0].setup.architecture
    )
    # By row, the margins of 1 over 0, 2 over 0 and 2 over 1.
    margins = np.array([[-0.01, -0.01, 9.0], [0.1, -0.2, 0.9]])
    assert decision(architecture, margins.T[..., None]).argmax(axis=1).tolist() == [0, 2]


@pytest.mark.parametrize("labels", [["b", "a", "c"], [True, False, False], [-7, 10**12, 3]])
def test_any_labels(iris, labels):
    X, y = iris[0], np.array(labels)[iris[1]]
    model = quick().fit(X, y)
    assert model.predict(X).dtype == y.dtype
    assert model.score(X, y) > 0.93


def test_awkward_columns_and_classes():
    y = np.repeat(np.arange(6), [20, 20, 20, 20, 20, 2])
    X = np.column_stack([y % 2 == 1, y // 2, np.full(len(y), 0.1), y * 1e200])
    model = quick(n_qubits=3, max_steps=600, validation_fraction=0.2, class_weight="balanced")
    assert model.fit(X, y).score(X, y) == 1
    moved = X + np.array([0, 0, 50, 0])
    np.testing.assert_array_equal(model.predict_proba(moved), model.predict_proba(X))


def test_a_wide_table(iris):
    X = np.tile(iris[0], 500)
    assert quick(max_steps=60).fit(X, iris[1]).score(X, iris[1]) > 0.8


@pytest.mark.parametrize("backend", ["sampled", "aer", "fake_fez"])
def test_one_seed_repeats_a_run_and_it_spends_what_was_estimated(iris, backend):
    X, y = iris[0][::6], iris[1][::6]
    first, again, other = (
        quick(
            backend=backend,
            max_steps=2,
            n_qubits=2,
            n_layers=1,
            multiclass="ovo",
            random_state=seed,
        )
        for seed in (0, 0, 1)
    )
    assert first.estimate(X, y) == pytest.approx(first.fit(X, y).usage_)
    np.testing.assert_array_equal(first.weights_, again.fit(X, y).weights_)
    assert not np.array_equal(first.weights_, other.fit(X, y).weights_)
    np.testing.assert_array_equal(first.predict_proba(X), first.predict_proba(X))


def test_shot_noise_is_new_at_every_step_and_row():
    X, y = np.array([[0.0], [1.0]]), [0, 1]
    model = quick(backend="sampled", learning_rate=1e-12, max_steps=20).fit(X, y)
    assert len({record["gradient_norm"] for record in model.history_}) == 20
    assert len(np.unique(model.decision_function(np.zeros((50, 1))))) > 45


def test_a_slow_fit_on_aer_says_so_at_the_start(iris, caplog):
    class NoSteps(StopAt):
        def on_fit_task_begin(self, estimator, context):
            if context.task_name == "step":
                raise InterruptedError

    for data, warned in ((iris, False), (load_digits(return_X_y=True), True)):
        with pytest.raises(InterruptedError), caplog.at_level(logging.WARNING):
            QNNClassifier(
                optimizer="adam", **GIVEN_MODEL | {"n_qubits": 8 if warned else 2}
            ).set_callbacks(NoSteps(0)).fit(*data)
        assert ("minutes" in caplog.text and "'sampled'" in caplog.text) == warned


def two_vectors():
    circuit = QuantumCircuit(4)
    circuit.rx(ParameterVector("a", 4)[0] + Parameter("b"), 0)
    return circuit


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"optimizer": "adamw"},
            ConfigError,
            "'adam', 'sgd', 'nesterov', .* or None, not 'adamw'",
        ),
        ({"n_layers": 0}, ConfigError, "n_layers must be a positive integer"),
        ({"shots": 1.5}, ConfigError, "shots must be a positive integer"),
        ({"learning_rate": float("nan")}, ConfigError, "learning_rate"),
        ({"feature_range": (1, 1)}, ConfigError, "low < high"),
        ({"patience": 2, "validation_fraction": 0}, ConfigError, "patience"),
        ({"encoding": "angle", "n_qubits": 3}, ConfigError, "one qubit per feature"),
        (
            {"encoding": z_feature_map(3), "n_qubits": 3},
            ConfigError,
            "takes 3 features, but the data has 4",
        ),
        ({"encoding": two_vectors()}, CircuitError, "Pass input_params"),
        ({"ansatz": efficient_su2(2), "n_qubits": 3}, ConfigError, "ansatz has 2 qubits"),
        ({"initial_weights": [1, 2]}, ConfigError, "initial_weights must be 96"),
        ({"optimizer": "sgd", "learning_rate": 1e200}, DivergedError, "stopped being finite"),
    ],
)
def test_a_failed_fit_names_its_cause_and_keeps_the_last_model(iris, keywords, error, message):
    model = quick(max_steps=3).fit(*iris)
    weights = model.weights_
    with pytest.raises(error, match=message):
        model.set_params(**keywords).fit(*iris)
    assert model.weights_ is weights


def test_bad_data_is_named(iris):
    X, y = iris
    for bad, message in ((np.nan, "NaN"), (np.inf, "infinity")):
        with pytest.raises(ValueError, match=message):
            quick().fit(np.where(X > 7, bad, X), y)
    with pytest.raises(ValueError, match="one class"):
        quick().fit(X[:50], y[:50])
    with pytest.raises(ValueError, match="3 features, but QNNClassifier is expecting 4"):
        quick().fit(X, y).predict(X[:, :3])


def test_class_weight_goes_by_labels_that_look_like_numbers(iris):
    X, y = iris
    weighted = quick(max_steps=3, class_weight={"1": 3}).fit(X, y.astype(str))
    expected = quick(max_steps=3).fit(X, y, np.where(y == 1, 3, 1))
    np.testing.assert_array_equal(weighted.weights_, expected.weights_)
    with pytest.raises(ConfigError, match="class_weight names '1'"):
        weighted.fit(X, y)


@pytest.mark.parametrize("weights", ["zeros", [[1], [1, 2]], {"w": 1}])
def test_initial_weights_that_are_no_array_are_named(iris, weights):
    with pytest.raises(ConfigError, match="initial_weights must be"):
        quick(initial_weights=weights).fit(*iris)


def test_patience_watches_the_users_rows_whatever_the_fraction(iris):
    X, y = iris
    model = quick(patience=1, validation_fraction=0, epochs=50, batch_size=150)
    assert model.fit(X, y, X_val=X, y_val=2 - y).n_iter_ < 50
