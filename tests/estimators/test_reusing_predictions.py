import numpy as np
from sklearn.datasets import load_iris
from sklearn.metrics import check_scoring

from qiskit_qnn import QNNClassifier, crossval
from qiskit_qnn.backends.shift import ShiftEvaluator

X, y = load_iris(return_X_y=True)


def small():
    sizes = {"n_qubits": 2, "n_layers": 1, "alpha": 1.0, "initial_slopes": 0.3}
    return QNNClassifier(**sizes, max_steps=2, backend="exact", random_state=0)


def test_rows_run_once_inside_the_block_and_again_after_it(monkeypatch):
    model = small().fit(X, y).set_params(backend="sampled")
    expected = model.predict_proba(X)
    evaluate, calls = ShiftEvaluator.evaluate, []
    monkeypatch.setattr(ShiftEvaluator, "evaluate", lambda *a: calls.append(1) or evaluate(*a))
    with model.reusing_predictions():
        model.predict(X)
        np.testing.assert_array_equal(model.predict_proba(X), expected)
        assert len(calls) == 1
        model.predict(X[::-1])
        assert len(calls) == 2
    model.predict(X)
    assert len(calls) == 3


def test_the_scorer_that_scikit_learn_makes_of_a_models_own_score_is_taken():
    def scores(scoring):
        table = crossval(small(), X, y, folds=2, scoring=scoring, baselines=False, n_jobs=1)
        return table["scores"][0]

    assert scores(check_scoring(small())) == scores(None)
