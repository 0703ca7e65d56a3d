"""``crossval``'s scorers, repeats and baselines."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import StratifiedKFold, cross_validate

from qiskit_qnn import QNNRegressor, crossval
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.experiments import estimate_grid, format_table
from qiskit_qnn.experiments.baselines import matching_network
from qiskit_qnn.experiments.folds import read_rows
from tests.experiments.test_crossval import X, quick, y

SCORING = {
    "loss": "neg_log_loss",
    "auc": "roc_auc_ovr",
    "f1": make_scorer(f1_score, average="macro"),
    "weights": lambda model, X, y: np.size(getattr(model, "weights_", 0)),
}


def test_each_scorer_gives_what_it_gives_in_scikit_learn():
    model = quick(backend="sampled", random_state=3)
    table = crossval(model, X, y, folds=3, scoring=SCORING, n_jobs=1)
    folds = StratifiedKFold(3, shuffle=True, random_state=3)
    expected = cross_validate(model, X, y, cv=folds, scoring=SCORING)
    for name in SCORING:
        np.testing.assert_allclose(table[f"scores_{name}"][0], expected[f"test_{name}"])
        assert name in format_table(table)
    assert table["mean"].equals(table["mean_loss"])
    assert table["error"].isna().all()


def test_several_scorers_share_one_prediction(monkeypatch):
    evaluate, calls = ShiftEvaluator.evaluate, []
    monkeypatch.setattr(ShiftEvaluator, "evaluate", lambda *a: calls.append(1) or evaluate(*a))
    model = quick(backend="sampled")
    crossval(model, X, y, folds=2, scoring=SCORING, baselines=False, n_jobs=1)
    assert len(calls) == estimate_grid(model, X, y, folds=2).jobs


def test_a_stored_score_is_not_taken_for_another_scorers():
    def mean(scoring):
        return crossval(quick(), X, y, folds=2, scoring=scoring, checkpoint="kept")["mean"][0]

    assert mean("neg_log_loss") < 0 < mean(None) == mean("accuracy")


def test_a_scorer_that_does_not_suit_leaves_the_others():
    table = crossval(quick(), X, y, folds=2, scoring=["accuracy", "roc_auc"], baselines=False)
    assert table["mean"].notna().all()
    assert table["mean_roc_auc"].isna().all()
    assert table["error"].notna().all()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"scoring": "acuracy"}, "not 'acuracy'. The names are: accuracy"),
        ({"scoring": f1_score}, "as from make_scorer"),
        ({"scoring": []}, "one or more"),
        ({"repeats": 0}, "repeats must be"),
        ({"baselines": {"QNN": RandomForestClassifier()}}, "other than 'QNN'"),
        ({"baselines": {"forest": RandomForestClassifier}}, "must be an estimator"),
        ({"baselines": [RandomForestClassifier()]}, "a dict by name"),
    ],
)
def test_a_wrong_argument_is_named(keywords, words):
    with pytest.raises(ConfigError, match=words):
        crossval(quick(), X, y, **keywords)


@pytest.mark.parametrize("own_seed", [None, 0])
def test_repeats_add_other_folds_and_other_seeds(own_seed):
    model = quick(backend="sampled", random_state=own_seed)
    keywords = {"folds": 2, "random_state": 1, "baselines": False, "n_jobs": 1}
    scoring = {"row": lambda _, X, y: X.sum(), "seed": lambda model, X, y: model.random_state}
    once, thrice = (crossval(model, X, y, repeats=n, scoring=scoring, **keywords) for n in (1, 3))
    assert thrice["scores"][0][:2] == once["scores"][0]
    assert len(set(thrice["scores_row"][0])) == 6
    assert len(set(thrice["scores_seed"][0])) == (6 if own_seed is None else 3)
    assert thrice["shots"][0] == estimate_grid(model, X, y, folds=2, repeats=3).shots


def test_your_own_baselines_take_the_place_of_the_usual_ones():
    baselines = {"forest": RandomForestClassifier(3), "other": quick(n_qubits=1)}
    first, again = (crossval(quick(), X, y, baselines=baselines, random_state=0) for _ in range(2))
    assert first["model"].tolist() == ["QNN", "forest", "other"]
    assert first["scores"].equals(again["scores"])
    assert first["mean"][1] > 0.9


def test_the_usual_baselines_include_a_constant_guess_and_a_network():
    table = crossval(quick(), X[:130], y[:130], random_state=0).set_index("model")
    assert table.loc["Majority class", "mean"] == pytest.approx(50 / 130)
    assert table.loc["MLP", "mean"] > 0.9
    regressor = QNNRegressor(backend="exact", n_qubits=2, n_layers=1, alpha=1, max_steps=2)
    table = crossval(regressor, X, X[:, :2] * 1e3, folds=2).set_index("model")
    assert table.loc["Mean", "mean"] <= 0 < 0.9 < table.loc["MLP", "mean"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("labels", [y, y > 0])
def test_the_network_has_as_many_weights_as_the_model_to_within_half_a_unit(labels):
    rows = read_rows(X, labels, 2, stratified=True)
    network = matching_network(rows, rows.split(None, 0)[0], 200, 0).fit(X, labels)[-1]
    assert abs(sum(part.size for part in network.coefs_ + network.intercepts_) - 200) <= 4


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_one_hot_labels_score_as_their_classes_do(form):
    one_hot, plain = (crossval(quick(), X, t, random_state=0) for t in (form(np.eye(3)[y]), y))
    assert one_hot["scores"].equals(plain["scores"])
