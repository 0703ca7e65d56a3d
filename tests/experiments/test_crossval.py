import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from sklearn.base import clone
from sklearn.datasets import load_iris, make_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qiskit_qnn import QNNClassifier, QNNRegressor, crossval, textbook_classifier
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.experiments import baselines, estimate_grid, format_table
from qiskit_qnn.experiments.folds import read_rows
from qiskit_qnn.experiments.grid import expand
from qiskit_qnn.tables import TablePreprocessor

X, y = load_iris(return_X_y=True)


def quick(**keywords):
    """A model that leaves nothing to be chosen by trial."""
    chosen = {"n_qubits": 2, "n_layers": 2, "alpha": 1.0, "initial_slopes": 0.5}
    return QNNClassifier(**{"backend": "exact", "max_steps": 5, **chosen, **keywords})


def test_every_row_holds_what_scikit_learn_finds_on_the_same_folds():
    model = quick(random_state=3)
    table = crossval(model, X, y, {"n_layers": [1, 2]}, folds=3, random_state=7)
    peers = [
        *(clone(model).set_params(n_layers=layers) for layers in (1, 2)),
        make_pipeline(StandardScaler(), LogisticRegression()),
        make_pipeline(StandardScaler(), SVC()),
    ]
    folds = StratifiedKFold(3, shuffle=True, random_state=7)
    expected = np.array([cross_val_score(peer, X, y, cv=folds) for peer in peers])
    assert " ".join(table) == "model n_layers mean std seconds shots scores error"
    assert table["model"].tolist() == [
        "QNN",
        "QNN",
        "LogisticRegression",
        "SVC",
        "Majority class",
        "MLP",
    ]
    table = table.head(4)
    assert table["n_layers"].tolist() == [1, 2, None, None]
    assert table["scores"].tolist() == expected.tolist()
    assert table["mean"].tolist() == expected.mean(axis=1).tolist()
    assert table["std"].tolist() == expected.std(axis=1).tolist()
    assert not hasattr(model, "weights_")


@pytest.mark.parametrize("n_targets", [1, 2])
def test_a_regressor_is_scored_by_r2_on_plain_folds(n_targets):
    features, targets = make_regression(90, 2, n_targets=n_targets, noise=5, random_state=0)
    model = QNNRegressor(backend="exact", max_steps=5, random_state=1)
    table = crossval(model, features, 1e4 * targets, folds=3)
    folds = KFold(3, shuffle=True, random_state=1)
    for row, peer in enumerate([model, make_pipeline(StandardScaler(), Ridge())]):
        expected = cross_val_score(peer, features, 1e4 * targets, cv=folds)
        assert table["scores"][row] == pytest.approx(expected)
    assert table["model"][2] == "SVR"
    assert table["mean"][2] > 0.7  # With the target unscaled, it would be about 0.
    assert "R²" in format_table(table)


@pytest.mark.parametrize("is_regression", [False, True])
def test_many_rows_get_a_kernel_machine_that_is_as_good_as_an_svm(is_regression, monkeypatch):
    features = np.random.default_rng(0).normal(size=(1200, 3))
    height = np.sin(2 * features[:, 0]) + features[:, 1] * features[:, 2]
    targets = 1e4 * np.c_[height, features[:, 0] ** 2] if is_regression else height > 0
    rows, scores = read_rows(features, targets, 2, not is_regression, None), {}
    for most_rows in (1200, 1199):
        monkeypatch.setattr(baselines, "_MOST_ROWS_FOR_SVM", most_rows)
        name, model = list(baselines.usual_baselines(rows, False).items())[1]
        scores[name] = model.fit(features[:700], targets[:700]).score(features[700:], targets[700:])
    assert scores["Nystroem kernel"] > scores["SVR" if is_regression else "SVC"] - 0.01 > 0.7


def test_a_pipelines_steps_are_fitted_per_fold_and_serve_the_baselines():
    frame = pd.DataFrame({"width": X[:, 1], "size": np.where(X[:, 2] > 4.8, "long", "short")})
    frame.loc[::7, "width"] = np.nan
    frame.index = frame.index[::-1]
    labels = pd.Series(np.array(["a", "b", "c"])[y], frame.index)
    prepare = TablePreprocessor(("width",), ("size",))
    pipeline = Pipeline([("prepare", prepare), ("model", quick(random_state=0))])
    table = crossval(pipeline, frame, labels, {"n_layers": [2]}, folds=3)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    peers = {
        0: pipeline.set_params(model__n_layers=2),
        2: make_pipeline(prepare, StandardScaler(), SVC()),
    }
    for row, peer in peers.items():
        assert table["scores"][row] == cross_val_score(peer, frame, labels, cv=folds).tolist()


def test_the_textbook_grid_has_36_settings():
    settings = expand(textbook_classifier(backend="exact"), "textbook")
    assert len({tuple(setting.values.values()) for setting in settings}) == len(settings) == 36


def test_a_list_of_grids_shows_the_estimators_own_value_in_the_gaps():
    table = crossval(
        quick(optimizer="adam"), X, y, [{"n_qubits": [1]}, {"optimizer": ["sgd"]}], baselines=False
    )
    assert table[["n_qubits", "optimizer"]].to_numpy().tolist() == [[1, "adam"], [2, "sgd"]]


def test_a_seed_repeats_a_grid_and_none_does_not():
    def scores(seed):
        return crossval(quick(backend="sampled"), X, y, random_state=seed)["scores"].tolist()

    assert scores(4) == scores(4) != scores(5)
    assert scores(None) != scores(None)


def test_the_estimate_is_what_the_grid_then_spends():
    model, grid = quick(backend="sampled", random_state=0), {"shots": [8, 32]}
    table = crossval(model, X, y, grid, folds=2)
    assert table["param_shots"].tolist() == [8, 32, *[None] * 4]
    assert estimate_grid(model, X, y, grid, folds=2).shots == table["shots"].sum()
    by_hand = 0
    for train, test in StratifiedKFold(2).split(X, y):
        fit = clone(model).set_params(shots=8).fit(X[train], y[train])
        by_hand += fit.usage_.shots + 1024 * len(test)
    assert table["shots"][0] == by_hand


def test_failing_settings_are_reported_in_their_rows(caplog):
    grid = {"n_qubits": [-1, 2, 60]}
    model = quick(ansatz="strongly_entangling", n_layers=6)
    table = crossval(model, X, y, grid, folds=2)
    assert table["mean"].isna().tolist() == [True, False, True, *[False] * 4]
    assert "n_qubits must be a positive integer" in table["error"][0]
    assert "60 qubits" in table["error"][2]
    lines = format_table(table).splitlines()
    assert "failed" in lines[1] and lines[1].endswith(table["error"][0])
    assert [line.endswith("* best") for line in lines[1:]] == [False, True, *[False] * 5]
    assert f"{table['mean'][1]:.3f} ± {table['std'][1]:.3f}" in lines[2]
    assert estimate_grid(model, X, y, grid) == estimate_grid(model, X, y)
    assert "Setting 3 would fail" in caplog.text


def test_values_that_read_alike_are_told_apart():
    def ansatz(gate):
        circuit = QuantumCircuit(2, name="mine")
        getattr(circuit, gate)(Parameter("a"), 0)
        return circuit

    broken = ansatz("rz")
    broken.reset(0)
    grid = {
        "ansatz": [ansatz("rx"), ansatz("ry"), broken],
        "backend": [{"kind": "native", "threads": 1}],
    }
    lines = format_table(crossval(quick(), X, y, grid, folds=2)).splitlines()
    assert "mine     native, threads=1" in lines[1]
    assert "mine #2  native, threads=1" in lines[2]
    assert "mine #3" in lines[3] and "failed" in lines[3]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"grid": {"n_layer": [1]}}, ConfigError, "Did you mean 'n_layers'"),
        ({"grid": {"model__n_layers": [1]}}, ConfigError, "Did you mean 'n_layers'"),
        ({"grid": {"n_layers": 2}}, ConfigError, "lists of values"),
        ({"grid": {"optimizer": "adam"}}, ConfigError, "lists of values"),
        ({"grid": []}, ConfigError, "not 0"),
        ({"grid": dict.fromkeys(["epochs", "shots"], range(1, 9999))}, ConfigError, "100,000"),
        ({"grid": "texbook"}, ConfigError, "'textbook'"),
        ({"grid": {"backend": ["exact", "exakt"]}}, ConfigError, "exakt"),
        ({"grid": {"checkpoint": ["a"]}}, ConfigError, "checkpoint"),
        ({"estimator": quick(optimizer="adma")}, ConfigError, "optimizer must be"),
        ({"estimator": SVC()}, ConfigError, "not SVC"),
        ({"folds": 1}, ConfigError, "folds"),
        ({"folds": 51}, DataError, "too few"),
        ({"n_jobs": 0}, ConfigError, "n_jobs"),
        ({"random_state": -1}, ConfigError, "random_state"),
        ({"y": y[1:]}, DataError, "149"),
        ({"y": X[:, 0]}, DataError, "continuous"),
        ({"y": 0 * y}, DataError, "one class"),
        ({"X": np.where(X > 7, np.nan, X)}, DataError, "NaN"),
    ],
)
def test_a_mistake_fails_at_once(changes, error, words):
    with pytest.raises(error, match=words):
        crossval(**{"estimator": quick(), "X": X, "y": y, **changes})


def test_progress_goes_to_standard_error_when_asked(capsys):
    crossval(quick(), X, y, folds=2)
    assert capsys.readouterr() == ("", "")
    crossval(quick(), X, y, folds=2, verbose=True)
    out, err = capsys.readouterr()
    assert not out and "8/8" in err


def test_a_fold_that_fails_leaves_the_others_their_scores():
    # In the last fold's training rows a column has two values, which a full turn can't tell apart.
    *_, (_, held_out) = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    rows = np.column_stack([X[:, 2], np.arange(len(X)) % 2])
    rows[held_out[0], 1] = 0.5
    table = crossval(textbook_classifier(backend="exact", epochs=1, random_state=0), rows, y)
    assert np.isnan(table["scores"][0]).tolist() == [False, False, False, False, True]
    assert "two values" in table["error"][0]


def test_a_scorer_gets_the_model_that_fit_would_give():
    def has_its_records(model, *_):
        return len(model.history_) == model.n_iter_ and model.usage_.circuits > 0

    scoring = {"steps": lambda model, *_: model.n_iter_, "whole": has_its_records}
    grid = {"n_qubits": [2], "n_layers": [1], "max_steps": [3, 7]}
    table = crossval(quick(), X, y, grid, folds=3, scoring=scoring, baselines=False)
    assert table["scores_steps"].tolist() == [[3] * 3, [7] * 3]
    assert table["mean_whole"].tolist() == [1, 1]
