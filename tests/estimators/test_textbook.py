import numpy as np
import pandas as pd
import pytest
from qiskit.quantum_info import Operator
from sklearn.model_selection import StratifiedKFold, cross_val_score, train_test_split

from qiskit_qnn import textbook_classifier
from qiskit_qnn.errors import DataError
from tests.support.reference import textbook_case


def exact(**keywords):
    return textbook_classifier(**{"backend": "exact", "random_state": 0, **keywords})


@pytest.mark.parametrize(
    ("multiclass", "optimizer", "published"), [("ovr", "nesterov", 0.93), ("ovo", "adam", 0.89)]
)
def test_published_scores(iris, multiclass, optimizer, published):
    scores = [
        cross_val_score(
            exact(multiclass=multiclass, optimizer=optimizer, random_state=seed),
            *iris,
            cv=StratifiedKFold(5, shuffle=True, random_state=seed),
        )
        for seed in range(3)
    ]
    assert np.mean(scores) >= published


def test_the_binary_experiment(iris):
    X, X_test, y, y_test = train_test_split(*(a[:100] for a in iris), test_size=0.2, random_state=0)
    model = exact(optimizer="sgd", epochs=5).fit(X, y)
    assert len(model.history_) == 5 * (64 // 5)
    # Sixty small steps only start the descent. Run on, it separates the two species.
    assert model.history_[-1]["validation_loss"] < model.history_[0]["validation_loss"]
    assert model.set_params(epochs=100).fit(X, y).score(X_test, y_test) >= 0.9


def test_scores_are_z0_plus_a_bias_of_clipped_features(iris):
    X, y = iris
    model, case = exact(epochs=1).fit(X, y), textbook_case(4, 3)
    rows = np.vstack([X[:2], X.max(axis=0) + 5])
    angles = (2 * np.pi * (rows - X.min(axis=0)) / np.ptp(X, axis=0)).clip(0, 2 * np.pi)
    expected = np.hstack([case.outputs(angles, w[:-1]) + w[-1] for w in model.weights_])
    np.testing.assert_allclose(model.decision_function(rows), expected, atol=1e-12)
    bound = case.circuit.assign_parameters([*model.weights_[2, :-1], *angles[0]])
    assert Operator(model.bound_circuit(X[0], model=2)) == Operator(bound)


def test_the_best_weights_on_validation_are_kept(iris):
    X, y = iris[0][50:], iris[1][50:]
    model = exact(learning_rate=0.2, epochs=3).fit(X, y)
    best = max(
        model.history_, key=lambda r: (round(r["validation_score"], 9), -r["validation_loss"])
    )
    assert best["step"] < len(model.history_)
    stopped_there = exact(learning_rate=0.2, max_steps=best["step"]).fit(X, y)
    np.testing.assert_array_equal(model.weights_, stopped_there._fitted.state.weights)


def test_a_pairs_model_idles_once_its_epochs_are_done(iris):
    X, y = iris[0][40:], iris[1][40:]
    model = exact(multiclass="ovo", epochs=2).fit(X, y)
    assert model._fitted.state.updates.tolist() == [2 * (48 // 5), 2 * (48 // 5), 2 * (80 // 5)]


def test_a_step_is_one_call_for_all_models(iris):
    model = textbook_classifier(max_steps=2, random_state=0).fit(*iris)
    circuits = 2 * 3 * (5 * (1 + 2 * 28) + 30)
    assert (model.usage_.jobs, model.usage_.circuits) == (3, circuits)
    assert model.usage_.shots == 1024 * circuits == sum(r["shots"] for r in model.history_)


def test_a_full_turn_refuses_a_two_valued_column():
    X, y = pd.DataFrame({"age": [1, 2, 3, 4], "smoker": [0, 1, 0, 1]}), [0, 1, 0, 1]
    with pytest.raises(DataError, match=r"'smoker'.*feature_range=\(0, 3.14"):
        exact().fit(X, y)
    assert exact(feature_range=(0, 3.14159), epochs=100).fit(X, y).score(X, y) > 0.5
