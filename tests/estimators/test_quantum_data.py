"""Complex rows and ``Statevector``s, through the estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Operator, Statevector
from qiskit_machine_learning.circuit.library import raw_feature_vector

import qiskit_qnn
from qiskit_qnn import QNNClassifier, QNNRegressor, crossval
from qiskit_qnn.errors import DataError

pytestmark = pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")

# The classes are complex conjugates of each other, so only the imaginary parts tell them apart.
_rng, Y = np.random.default_rng(0), np.arange(60) % 2
X = np.array([1, 1j, 0.5, 0.5j]) + 0.15 * _rng.normal(size=(60, 8)).view(complex)
X = np.where(Y[:, None], X.conj(), X)
STATES = [Statevector(row / np.linalg.norm(row)) for row in X]


def two_copies():
    one = raw_feature_vector(4)
    return QuantumCircuit(4).compose(one, [0, 1]).compose(one, [2, 3])


def classifier(**keywords):
    settings = {"encoding": "amplitude", "n_layers": 1, "alpha": 0.1, "backend": "exact"}
    return QNNClassifier(**settings | keywords, random_state=0)


@pytest.mark.parametrize(
    "keywords",
    [
        {"n_layers": None, "alpha": None},
        {"encoding": raw_feature_vector(4), "ansatz": "qcnn", "optimizer": "lbfgs"},
        {"encoding": two_copies(), "alpha": None},
        {"backend": "sampled", "head": "bitstrings"},
        pytest.param({"backend": "aer"}, marks=pytest.mark.slow),
        pytest.param({"backend": "fake_fez"}, marks=pytest.mark.slow),
    ],
    ids=["defaults", "own encoding", "two copies", "sampled", "aer", "fake_fez"],
)
def test_phases_are_learnt_on_every_backend(keywords):
    model = classifier(**keywords)
    estimate = model.estimate(STATES[:40], Y[:40])
    assert model.fit(STATES[:40], Y[:40]).score(STATES[40:], Y[40:]) == 1
    assert model.n_features_in_ == 4 and model.usage_.shots <= estimate.shots


def test_all_forms_of_the_rows_give_one_model():
    expected = classifier(max_steps=5).fit(X, Y).decision_function(X)
    frame = pd.DataFrame(X, columns=list("abcd"))
    for rows in (
        STATES,
        pd.Series(STATES),
        X.tolist(),
        frame,
        np.asfortranarray(X),
        X.astype("c8"),
    ):
        found = classifier(max_steps=5).fit(rows, Y).decision_function(rows)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "backend", ["exact", {"kind": "native", "sampling": True, "readout_error": 1e-9}]
)
def test_a_model_of_real_rows_predicts_complex_ones(backend):
    model = classifier(max_steps=5, observables=np.kron(np.eye(2), [[0, -1j], [1j, 0]])).fit(
        X.real, Y
    )
    model.set_params(backend=backend, predict_shots=20_000)
    states = [Statevector(model.bound_circuit(state)) for state in STATES[:2]]
    outputs = np.array(
        [[state.expectation_value(model.head_.observables[0]).real] for state in states]
    )
    scores = outputs @ model.head_.coef[0] + model.head_.intercept
    np.testing.assert_allclose(model.decision_function(STATES[:2]), scores, rtol=0.05, atol=0.01)
    assert not np.allclose(model.decision_function(X.real[:2]), scores, rtol=0.05, atol=0.01)
    np.testing.assert_array_equal(model.scaler_.transform(X), X)


def test_saving_checkpoints_and_further_training(tmp_path):
    keywords = {
        "max_steps": 5,
        "checkpoint": tmp_path / "runs",
        "observables": Operator(np.diag([1, 0, 0, 2])),
    }
    model = classifier(**keywords).fit(X, Y)
    classifier(**keywords).fit(X, Y)
    classifier(**keywords).fit(X.conj(), Y)
    assert len([path for path in (tmp_path / "runs").iterdir() if path.is_dir()]) == 2
    model.save(tmp_path / "model.qnn")
    for copy in (qiskit_qnn.load(tmp_path / "model.qnn"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.predict_proba(STATES), model.predict_proba(X))
        assert copy.set_params(checkpoint=None).partial_fit(STATES, Y).n_iter_ > 5


def test_regression():
    targets = [state.expectation_value(Operator.from_label("IY")).real for state in STATES]
    model = QNNRegressor(encoding="amplitude", n_layers=1, alpha=0, backend="exact", random_state=0)
    assert model.fit(STATES, targets).score(STATES, targets) > 0.99


def test_crossval_gives_the_baselines_both_parts(tmp_path):
    result = crossval(classifier(), STATES, Y, {"n_layers": [1]}, folds=2, checkpoint=tmp_path)
    scores = result.set_index("model")["mean"]
    assert (scores[["QNN", "LogisticRegression", "SVC", "MLP"]] == 1).all()


def test_other_encodings_refuse_complex_rows():
    for rows in (X, STATES):
        with pytest.raises(DataError, match="encoding='amplitude' takes complex"):
            QNNClassifier(backend="exact").fit(rows, Y)
    with pytest.raises(ValueError, match="Complex data"):
        QNNClassifier(backend="exact").fit(list(X), Y)
    model = QNNClassifier(backend="exact", n_layers=1, n_qubits=1, max_steps=1).fit(X.real, Y)
    for use in (model.predict, model.scaler_.transform):
        with pytest.raises(DataError, match="Complex data"):
            use(X)
    with pytest.raises(DataError, match="Row 1 holds NaN"):
        classifier().fit([[1, 1j], [1, complex(1, np.nan)]], [0, 1])
