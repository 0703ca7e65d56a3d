"""The default model on kinds of data where a careless one is confidently wrong."""

import itertools

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks import synthetic
from qiskit_qnn import QNNClassifier, QNNRegressor, load

EXACT = {"backend": "exact", "random_state": 0}
SMALL = {"n_qubits": 4, "n_layers": 2, "alpha": 1.0, "initial_slopes": 0.3, **EXACT}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def rare_events(rng, n_rows, share, shift):
    X, y = rng.normal(size=(n_rows, 8)), np.arange(n_rows) < share * n_rows
    X[y, :3] += shift
    return X, y


@pytest.mark.parametrize("encoding", ["reuploading", "angle"])
def test_past_the_training_range_a_class_holds(rng, encoding):
    X = rng.uniform(0, 10, (300, 4))
    model = QNNClassifier(encoding=encoding, **SMALL).fit(X, X[:, 0] > 5)
    for shift in (10, 13, 1e300):
        assert model.predict(X + np.array([shift, 0, 0, 0])).all()
        assert not model.predict(X - np.array([shift, 0, 0, 0])).any()


def test_it_holds_where_many_features_are_high_together(rng):
    X = rng.normal(size=(300, 20))
    model = QNNClassifier(**SMALL).fit(X, X.sum(axis=1) > 0)
    for shift in (1.5, 3, 50):
        assert model.predict(X + shift).all()
        assert not model.predict(X - shift).any()


@pytest.mark.parametrize("n_features", [2, 8])
def test_far_outside_a_disc_the_outer_class_holds_in_every_direction(rng, n_features):
    angles = np.linspace(0, 2 * np.pi, 200)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    for _ in range(4):
        X = rng.normal(size=(1000, n_features))
        model = QNNClassifier(**SMALL).fit(X, np.hypot(X[:, 0], X[:, 1]) > 1.2)
        for radius in (3, 5, 30):
            assert model.predict(np.hstack([radius * ring, X[:200, 2:]])).mean() >= 0.99


def test_a_rare_class_that_lies_far_out_is_not_drawn_in(rng):
    X, y = rng.normal(size=(4000, 4)), np.arange(4000) < 10
    X[y, :2] += 5
    scaler = QNNClassifier(**SMALL, max_steps=1).fit(X, y).scaler_
    np.testing.assert_allclose(scaler.transform(X[y]), (X[y] - scaler.origin) / scaler.unit)


def test_a_warm_start_on_the_same_rows_keeps_their_reach(rng):
    X = rng.normal(size=(1000, 3))
    y, model = (
        np.hypot(X[:, 0], X[:, 1]) > 1.2,
        QNNClassifier(**SMALL, max_steps=1, warm_start=True),
    )
    before = model.fit(X, y).scaler_.transform(9 * X)
    np.testing.assert_allclose(model.fit(X, y).scaler_.transform(9 * X), before, rtol=1e-12)


def test_past_the_training_range_a_value_holds_until_later_rows_go_there(rng):
    X = rng.uniform(0, 10, (300, 1))
    model = QNNRegressor(**SMALL, warm_start=True).fit(X, 3 * X[:, 0])
    np.testing.assert_allclose(model.predict([[10], [13], [100]]), 30, atol=1.5)
    assert model.fit(1.4 * X, 4.2 * X[:, 0]).predict([[13]]) == pytest.approx(39, abs=1.5)


@pytest.mark.slow
def test_rare_events_get_the_probabilities_of_logistic_regression(rng):
    training, (X, y) = (rare_events(rng, 20_000, 0.002, 1.2) for _ in range(2))
    ours, theirs = (
        model.fit(*training).predict_proba(X)[:, 1]
        for model in (QNNClassifier(**EXACT), LogisticRegression())
    )
    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.2)
    assert log_loss(y, ours) == pytest.approx(log_loss(y, theirs), rel=0.1)


@pytest.mark.parametrize("multiclass", ["softmax", "ovr", "ovo"])
def test_probabilities_sum_to_each_classes_count(rng, multiclass):
    y = rng.choice(3, 2000, p=[0.8, 0.18, 0.02])
    X = rng.normal(size=(2000, 3)) + np.eye(3)[y]
    shares = QNNClassifier(multiclass=multiclass, **SMALL).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(shares.sum(axis=0), np.bincount(y), rtol=0.15)


@pytest.mark.slow
def test_balancing_a_few_rare_rows_ranks_as_logistic_regression_does(rng):
    training, (X, y) = rare_events(rng, 5000, 0.004, 1.5), rare_events(rng, 50_000, 0.004, 1.5)
    ours, theirs = (
        roc_auc_score(
            y, model.set_params(class_weight="balanced").fit(*training).predict_proba(X)[:, 1]
        )
        for model in (QNNClassifier(**EXACT), LogisticRegression())
    )
    assert ours > theirs - 0.02


@pytest.mark.parametrize(
    ("draw", "target"),
    [
        (lambda rng, shape: rng.lognormal(0, 1.5, shape), lambda X: X @ [1, 2, 3]),
        (lambda rng, shape: -rng.lognormal(0, 2.5, shape), lambda X: np.log(-X) @ [1, 2, 3]),
        (lambda rng, shape: rng.lognormal(0, 1, shape), lambda X: X[:, 0] * X[:, 1]),
    ],
    ids=["linear", "logarithmic", "product"],
)
def test_heavy_tails_are_learnt_and_saved(rng, draw, target):
    X, fresh = draw(rng, (2, 500, 3))
    fresh = fresh[((fresh >= X.min(axis=0)) & (fresh <= X.max(axis=0))).all(axis=1)]
    model = QNNRegressor(**EXACT).fit(X, target(X))
    assert model.score(fresh, target(fresh)) > 0.95
    model.save("m.qnn")
    np.testing.assert_array_equal(load("m.qnn").predict(9 * fresh), model.predict(9 * fresh))


def test_one_wild_value_spoils_neither_a_feature_nor_a_target(rng):
    X, fresh = rng.normal(size=(2, 300, 3))
    y = X.sum(axis=1)
    X[0, 0], y[1] = 1e12, -1e9
    assert QNNRegressor(**SMALL).fit(X, y).score(fresh, fresh.sum(axis=1)) > 0.95


@pytest.mark.parametrize("bits", [2, 4, 5])
def test_a_few_rows_can_be_fitted_exactly(bits):
    X = np.array(list(itertools.product([0, 1], repeat=bits)))
    for seed in range(3):
        model = QNNClassifier(backend="exact", random_state=seed)
        assert model.fit(X, X.sum(axis=1) % 2).score(X, X.sum(axis=1) % 2) == 1


@pytest.mark.parametrize(
    ("make", "n_rows", "arguments"),
    [(synthetic.parity, 200, (6, 6)), (synthetic.spirals, 700, (3, 0.01))],
    ids=["parity", "spirals"],
)
def test_clean_and_curved_problems_are_solved(rng, make, n_rows, arguments):
    X, y = make(rng, 2 * n_rows, *arguments)
    model = QNNClassifier(**EXACT).fit(X[:n_rows], y[:n_rows])
    assert model.score(X[n_rows:], y[n_rows:]) >= 0.98
