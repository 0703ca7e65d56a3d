"""``crossval`` with the user's own splitter, and with groups."""

import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GroupKFold,
    LeaveOneGroupOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)

from qiskit_qnn import QNNClassifier, crossval
from qiskit_qnn.errors import QNNError
from qiskit_qnn.experiments import estimate_grid
from qiskit_qnn.experiments.folds import read_rows

X, y = make_moons(48, noise=0.3, random_state=0)
GROUPS = np.array(list("abcd")).repeat(12)
SMALL = {"n_qubits": 2, "n_layers": 1, "alpha": 0.1, "initial_slopes": 1, "max_steps": 3}
MODEL = QNNClassifier(backend="exact", **SMALL)
PAIRS = [(list(range(30)), range(30, 48)), (GROUPS != "a", GROUPS == "a")]


@pytest.mark.parametrize(
    ("folds", "groups"), [(TimeSeriesSplit(3), None), (LeaveOneGroupOut(), GROUPS), (PAIRS, None)]
)
def test_the_scores_are_those_of_scikit_learn(folds, groups):
    model, linear = QNNClassifier(backend="exact", random_state=0, **SMALL), LogisticRegression()
    given = iter(folds) if folds is PAIRS else folds
    table = crossval(model, X, y, folds=given, groups=groups, baselines={"linear": linear})
    expected = [cross_val_score(each, X, y, cv=folds, groups=groups) for each in (model, linear)]
    np.testing.assert_allclose(table["scores"].tolist(), expected)
    usage = estimate_grid(model, X, y, folds=folds, groups=groups)
    assert usage.jobs == 4 * len(expected[0])


@pytest.mark.parametrize("stratified", [True, False])
def test_a_number_of_folds_splits_no_group(stratified):
    rows = read_rows(np.arange(48.0)[:, None] // 12, y, 2, stratified, GROUPS)
    for fold in rows.split(None, seed=0, repeats=3):
        assert len(np.intersect1d(fold.X_train, fold.X_test)) == 0


def test_an_unseeded_splitter_resumes_on_the_same_folds_and_differs_between_repeats(caplog):
    keywords = {"folds": ShuffleSplit(2), "repeats": 2, "baselines": False, "checkpoint": "kept"}
    crossval(MODEL, X, y, **keywords)
    crossval(MODEL, X, y, **keywords)
    assert "4 of this grid's 4 fits are done already" in caplog.text
    assert keywords["folds"].random_state is None
    folds = read_rows(X, y, keywords["folds"], True).split(None, seed=0, repeats=2)
    assert len({fold.digest for fold in folds}) == 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"folds": GroupKFold(2)}, "groups"),
        ({"folds": GroupKFold}, "folds must be an integer of 2 or more, a splitter"),
        ({"groups": GROUPS[1:]}, "one value for each of the 48 rows"),
        ({"groups": GROUPS, "folds": 5}, "can't split the rows"),
        ({"folds": [([0, 1], [99])]}, "can't split the rows"),
        ({"folds": []}, "at least one fold"),
    ],
)
def test_folds_that_cannot_work_are_refused(keywords, message):
    with pytest.raises(QNNError, match=message):
        crossval(MODEL, X, y, **keywords)
