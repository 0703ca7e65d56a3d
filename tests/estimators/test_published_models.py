"""The bitstring head, one-hot labels and export, and each new model with all the machinery."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import Statevector
from qiskit_machine_learning.algorithms import VQC
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.primitives import QMLSampler
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.metrics import log_loss

from qiskit_qnn import (
    QNNClassifier,
    QNNRegressor,
    analysis,
    crossval,
    load,
    plots,
    textbook_classifier,
)
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.losses import ProbabilityCrossEntropy
from qiskit_qnn.training.optimizers import OPTIMIZERS

X, Y = load_iris(return_X_y=True)
X, Y = X[::5], Y[::5]
ONE_HOT = np.eye(3)[Y]
SHORT = {"backend": "exact", "max_steps": 3, "random_state": 0}


def uploading_twice():
    features = zz_feature_map(4, reps=1)
    circuit = features.compose(real_amplitudes(4, reps=1)).compose(features)
    circuit.h(range(4))
    return {"encoding": circuit, "ansatz": None, "input_params": features.parameters}


MODELS = {
    "whole model": lambda: QNNClassifier(**uploading_twice(), **SHORT),
    "amplitude": lambda: QNNClassifier(encoding="amplitude", **SHORT),
    "bitstrings": lambda: QNNClassifier(
        encoding=raw_feature_vector(4), ansatz=real_amplitudes(2), head="bitstrings", **SHORT
    ),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=list(MODELS))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_bitstring_probabilities_are_vqcs(n_classes):
    encoding, ansatz = zz_feature_map(4), real_amplitudes(4)
    model = QNNClassifier(
        encoding=encoding, ansatz=ansatz, head="bitstrings", feature_range=None, **SHORT
    )
    model.set_params(initial_weights=np.linspace(-3, 3, 16)).fit(X, Y % n_classes)
    assert model.n_weights_ == (16, 0)
    vqc = VQC(feature_map=encoding, ansatz=ansatz, sampler=QMLSampler(), output_shape=n_classes)
    expected = vqc.neural_network.forward(X[:4], model.weights_[0])
    np.testing.assert_allclose(model.predict_proba(X[:4]), expected, atol=1e-10)


def test_the_loss_is_smooth_through_zero_and_is_the_logarithm_above_its_floor():
    shares = np.linspace(-0.1, 1, 11_001)
    loss, slope = ProbabilityCrossEntropy().with_gradient(shares[:, None], np.ones(1))
    np.testing.assert_allclose(slope[1:-1, 0], np.gradient(loss, shares)[1:-1], rtol=1e-3)
    np.testing.assert_allclose(loss[shares > 0.01], -np.log(shares[shares > 0.01]))


def test_too_few_outcomes_for_the_classes_are_refused():
    with pytest.raises(ConfigError, match="each of 3 classes"):
        QNNClassifier(n_qubits=1, head="bitstrings", **SHORT).fit(X, Y)


@every_model  # The surrogate refuses them all, for their amplitudes or their wide light cones.
@pytest.mark.parametrize("optimizer", sorted(OPTIMIZERS.keys() - {"surrogate"}))
def test_every_optimizer_learns_and_spends_what_was_estimated(make, optimizer):
    backend = "exact" if optimizer in ("lbfgs", "natural_gradient") else "sampled"
    steps = 4 if optimizer == "gauss_newton" else 25
    model = make().set_params(optimizer=optimizer, backend=backend, max_steps=steps)
    estimate = model.estimate(X, ONE_HOT)
    assert model.fit(X, ONE_HOT).usage_.shots == estimate.shots
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    loss = log_loss(Y, model.set_params(backend="exact").predict_proba(X))
    assert loss < model.history_[0]["loss"]


@every_model
def test_it_is_cloned_pickled_saved_and_resumed(make, caplog):
    model = make().set_params(checkpoint="runs").fit(X, ONE_HOT)
    model.save("m.qnn")
    resumed = make().set_params(checkpoint="runs").fit(X, ONE_HOT)
    assert "already finished" in caplog.text
    again = clone(model).set_params(checkpoint=None).fit(X, ONE_HOT)
    for other in (load("m.qnn"), pickle.loads(pickle.dumps(model)), resumed, again):
        np.testing.assert_array_equal(other.predict_proba(X), model.predict_proba(X))
        np.testing.assert_array_equal(other.predict(X), model.predict(X))
        assert other.set_params(warm_start=True, checkpoint=None).fit(X, ONE_HOT).n_iter_ == 6
    np.testing.assert_array_equal(clone(model).fit(X, Y).predict(X), model.predict(X).argmax(1))


@every_model
def test_crossval_takes_it_with_one_hot_labels(make):
    plain, one_hot = (
        crossval(make(), X, y, {"optimizer": ["adam", "sgd"]}, folds=2, baselines=False, n_jobs=1)
        for y in (Y, sparse.csr_array(ONE_HOT))
    )
    assert plain["error"].isna().all()
    assert plain["mean"].tolist() == one_hot["mean"].tolist()


@every_model
def test_it_can_be_analysed(make):
    variance = analysis.gradient_variance(make().fit(X, Y), samples=20)
    assert 0 < variance < np.inf


@pytest.mark.slow
@every_model
def test_its_settings_are_chosen_by_trials(make):
    model = make().set_params(max_steps=None).fit(*load_iris(return_X_y=True))
    assert model.trial_score_ > 0.4


@pytest.mark.slow
@every_model
def test_it_is_drawn(make):
    model = make().fit(X, ONE_HOT)
    # The mesh then passes through a row of zeros.
    corners = np.vstack([np.eye(4, dtype=int), 2 * np.eye(4, dtype=int), np.zeros((4, 4), int)])
    for draw in (
        lambda ax: plots.plot_circuit(model, ax=ax),
        lambda ax: plots.plot_decision_boundary(model, X, ONE_HOT, ax=ax),
        lambda ax: plots.plot_decision_boundary(model, corners, ax=ax),
        lambda ax: plots.plot_confusion_matrix(ONE_HOT, model.predict(X), ax=ax),
    ):
        figure = Figure()
        assert draw(figure.add_subplot()).get_children()
        figure.draw_without_rendering()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csr_array])
def test_one_hot_labels_fit_as_plain_ones_and_come_back_in_their_form(form):
    plain, model = MODELS["amplitude"]().fit(X, Y), MODELS["amplitude"]().fit(X, form(ONE_HOT))
    model.save("m.qnn")
    predicted = load("m.qnn").predict(X)
    assert type(predicted) is type(form(ONE_HOT))
    np.testing.assert_array_equal(
        sparse.csr_array(predicted).toarray(), np.eye(3)[plain.predict(X)]
    )
    assert model.score(X, form(ONE_HOT)) == plain.score(X, Y)


def test_a_one_hot_column_is_a_class_even_without_rows():
    model = MODELS["amplitude"]().partial_fit(X[:5], ONE_HOT[:5]).partial_fit(X, ONE_HOT)
    assert model.predict(X).shape == ONE_HOT.shape


@pytest.mark.parametrize("row", [[1, 1, 0], [0, 0, 0], [1, 0.5, 0], [1, np.nan, 0]])
def test_labels_that_are_not_one_hot_are_refused(row):
    with pytest.raises(DataError, match="Row 29 isn't"):
        MODELS["amplitude"]().fit(X, np.vstack([ONE_HOT[:-1], row]))


@pytest.mark.parametrize("state", [int, np.random.default_rng, np.random.RandomState])
def test_another_random_state_draws_other_shots(state):
    model = MODELS["amplitude"]().set_params(backend="sampled").fit(X, Y)
    draws = [model.set_params(random_state=state(s)).predict_proba(X) for s in (1, 2, 3, 1)]
    assert len({draw.tobytes() for draw in draws}) == 3


def test_a_binary_model_that_does_not_exist_is_named():
    model = MODELS["amplitude"]().set_params(multiclass="ovr").fit(X, Y)
    with pytest.raises(ConfigError, match="model must be from 0 to 2, not 3"):
        model.bound_circuit(X[0], model=3)


def test_weights_are_counted_by_kind():
    model = QNNClassifier(n_qubits=3, n_layers=2, multiclass="ovr", **SHORT).fit(X, Y)
    angles, mixing, head = 2 * 3 * 3, 2 * 3 * (4 + 1), 2 * (3 + 1)
    assert (model.n_weights_.circuit, model.n_weights_.classical) == (
        3 * angles,
        3 * (mixing + head),
    )
    assert sum(model.n_weights_) == model.weights_.size


def from_a_complex_state():
    start = QuantumCircuit(4)
    start.initialize([0.6, 0, 0, 0.8j], [0, 2])
    encoding = start.compose(zz_feature_map(4, reps=1))
    return QNNClassifier(encoding=encoding, n_layers=1, **SHORT)


def scores_from_qasm(model, row):
    """What the manual does, for each binary model."""
    scores, head = [], model.head_
    for index in range(len(model.weights_)):
        state = Statevector(qasm3.loads(qasm3.dumps(model.bound_circuit(row, index))))
        if head.observables is None:
            shares, n_outputs = state.probabilities(), head.coef.shape[1]
            outputs = [shares[k::n_outputs].sum() for k in range(n_outputs)]
        else:
            outputs = [state.expectation_value(observable).real for observable in head.observables]
        scores.append(outputs @ head.coef.T + head.intercept)
    return scores[0] if len(scores) == 1 else np.diagonal(scores)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "make",
    [
        *MODELS.values(),
        from_a_complex_state,
        lambda: QNNClassifier(n_qubits=2, n_layers=2, **SHORT),
        lambda: QNNClassifier(n_qubits=2, n_layers=1, head="bitstrings", multiclass="ovr", **SHORT),
        lambda: textbook_classifier(feature_range=(0, 3), n_layers=1, **SHORT),
    ],
)
def test_an_export_reproduces_the_decision_function(make, n_classes):
    model = make().fit(X, Y % n_classes)
    expected = model.decision_function(X[7:8]).ravel()
    np.testing.assert_allclose(scores_from_qasm(model, X[7]), expected, atol=1e-9)


def test_an_export_with_inputs_reproduces_a_regressor():
    model = QNNRegressor(n_qubits=2, n_layers=1, **SHORT).fit(X[:, :3], X[:, 3])
    circuit, head = model.circuit_, model.head_
    weights = {p: model.weights_[0, p.index] for p in circuit.parameters if p.vector.name == "w"}
    exported = qasm3.loads(qasm3.dumps(circuit.assign_parameters(weights)))
    row = model.scaler_.transform(X[7:8, :3])[0]
    state = Statevector(exported.assign_parameters({f"_x_{j}_": x for j, x in enumerate(row)}))
    outputs = [state.expectation_value(observable).real for observable in head.observables]
    predicted = model.target_scaler_.inverse(outputs @ head.coef.T + head.intercept)
    np.testing.assert_allclose(predicted, model.predict(X[7:8, :3]), atol=1e-9)
