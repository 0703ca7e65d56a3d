"""Where a tuned linear model does well, so does the default one."""

import itertools

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils import resample

from benchmarks import awkward, linear_rivals, synthetic
from qiskit_qnn import QNNClassifier, QNNRegressor, load
from qiskit_qnn.model.data import Data
from qiskit_qnn.planning.folds import _copies
from qiskit_qnn.planning.linear import Survey

EXACT = {"backend": "exact", "random_state": 0}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def ridge():
    return RidgeCV(np.logspace(-4, 4, 17))


def shifted_class(rng, n_rows, n_positive):
    X, y = rng.normal(size=(n_rows, 10)), np.arange(n_rows) < n_positive
    X[y, :3] += 0.8
    return X, y


def test_the_first_small_tables_of_the_benchmark_are_not_far_behind():
    tables = map(awkward.table, range(1000))
    tables = (t for t in tables if len(t.X) >= 100 and t.X.size <= 4000 and t.y.size <= 500)
    shortfalls = [
        linear_rivals.shortfall(linear_rivals.ours(table, "exact"), linear_rivals.theirs(table))
        for table in itertools.islice(tables, 5)
    ]
    assert np.median(shortfalls) < 1
    assert max(shortfalls) < 3


def test_oversampled_positives_rank_as_the_originals_do(rng):
    (X, y), fresh = shifted_class(rng, 500, 40), shifted_class(rng, 5000, 400)
    rows = np.append(np.arange(500), rng.integers(40, size=420))
    ours = QNNClassifier(**EXACT).fit(X[rows], y[rows]).decision_function(fresh[0])
    theirs = LogisticRegression().fit(X, y).decision_function(fresh[0])
    assert roc_auc_score(fresh[1], ours) > roc_auc_score(fresh[1], theirs) - 0.03


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_copies_are_not_learnt_by_heart(rng, jitter):
    X, y = load_diabetes(return_X_y=True)
    rows = np.repeat(np.arange(80), 5) if jitter else resample(np.arange(300), random_state=0)
    copies = X[rows] + jitter * X.std(axis=0) * rng.normal(size=X[rows].shape)
    model, originals = QNNRegressor(**EXACT).fit(copies, y[rows]), np.unique(rows)
    theirs = ridge().fit(X[originals], y[originals]).score(X[300:], y[300:])
    assert model.score(X[300:], y[300:]) > theirs - 0.08
    assert model.trial_score_ < 0.6


@pytest.mark.parametrize(("n_subjects", "n_visits"), [(12, 40), (80, 5)])
def test_repeated_measurements_of_a_subject_are_not_learnt_by_heart(rng, n_subjects, n_visits):
    X, y = synthetic.linear(rng, 2000, 6, 0.7)
    rows = np.repeat(np.arange(n_subjects), n_visits)
    visits = X[rows] + 0.05 * rng.normal(size=X[rows].shape)
    visits[:, 0] = rng.normal(size=len(rows))
    model = QNNRegressor(**EXACT).fit(visits, y[rows])
    theirs = ridge().fit(visits[::n_visits], y[:n_subjects]).score(X[100:], y[100:])
    assert model.score(X[100:], y[100:]) > theirs - 0.1
    assert model.trial_score_ < 0.8


def test_resampled_rows_of_binary_features_are_copies(rng):
    X, rows = 1.0 * rng.integers(2, size=(2000, 10)), rng.integers(150, size=600)
    y = X @ rng.normal(size=10) + rng.normal(0, 1.5, 2000)
    theirs = ridge().fit(X[:150], y[:150]).score(X[150:], y[150:])
    assert QNNRegressor(**EXACT).fit(X[rows], y[rows]).score(X[150:], y[150:]) > theirs - 0.08


@pytest.mark.parametrize("seed", [1003, 1090, 1168], ids=["one-hot", "overlapping", "sparse"])
def test_copies_are_found_among_awkward_columns(seed):
    table = awkward.table(seed)
    classes, y = np.unique(table.y, return_inverse=True)
    rows = Data(table.X, y, np.ones(len(y)), classes, None)
    groups = Survey.of(rows, rows, None, is_mixed=True).groups
    pairs = table.groups[:, None] == table.groups
    assert (groups[:, None] == groups)[pairs].mean() > 0.7


def test_tight_clusters_are_not_copies(rng):
    bits, y = synthetic.parity(rng, 800, 4, 4)
    X = bits + rng.normal(0, 0.1, bits.shape)
    assert QNNClassifier(**EXACT).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95


def test_repeated_categories_and_neighbours_along_a_curve_are_not_copies(rng):
    levels = np.eye(40)[rng.integers(40, size=300)], rng.integers(2, size=300)
    for X, y in (levels, synthetic.parity(rng, 300, 5, 5), synthetic.spirals(rng, 300, 3, 0.01)):
        assert len(np.unique(_copies(X, 1.0 * y[:, None]))) == 300


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, x: (rng.random(len(x)) < 0.2) * rng.gamma(2, np.exp(x / 2)),
        lambda rng, x: rng.lognormal(x / 2, 1.3),
    ],
    ids=["mostly zero", "log-normal"],
)
def test_a_regressor_predicts_the_mean(rng, draw):
    X = rng.normal(size=(600, 4))
    y = draw(rng, X[:, 0])
    assert QNNRegressor(**EXACT).fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.05)


@pytest.mark.parametrize("n_rows", [20, 39, 40])
def test_few_noisy_rows_are_penalised_as_a_ridge_is(rng, n_rows):
    X, y = synthetic.linear(rng, 2000, 5, 0.8)
    training, fresh = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
    theirs = ridge().fit(*training).score(*fresh)
    assert QNNRegressor(**EXACT).fit(*training).score(*fresh) > theirs - 0.05


def test_three_positives_give_probabilities_no_worse_than_a_constant(rng):
    training, (X, y) = shifted_class(rng, 300, 3), shifted_class(rng, 10_000, 100)
    ours = log_loss(y, QNNClassifier(**EXACT).fit(*training).predict_proba(X))
    assert ours < 1.1 * log_loss(y, np.full(len(y), 0.01))


def test_a_small_peak_on_a_large_offset_is_found_and_saved(rng):
    y, peak = rng.normal(size=1300), np.exp(-np.square((np.arange(100) - 40) / 3))
    X = rng.normal(0, 100, (1300, 1)) + y[:, None] * peak + rng.normal(0, 0.3, (1300, 100))
    model = QNNRegressor(**EXACT).fit(X[:300], y[:300])
    theirs = ridge().fit(X[:300], y[:300]).score(X[300:], y[300:])
    assert model.score(X[300:], y[300:]) > theirs - 0.03
    model.save("m.qnn")
    np.testing.assert_array_equal(load("m.qnn").predict(X[300:]), model.predict(X[300:]))
    np.testing.assert_array_equal(model.scaler_.transform(X[:1]), model.scaler_.transform(X)[:1])


def test_a_peak_is_read_on_a_larger_offset_than_any_in_training(rng):
    y, peak = rng.normal(size=400), np.exp(-np.square((np.arange(60) - 20) / 3))
    offsets = np.append(rng.uniform(-100, 100, 200), np.full(200, 104))[:, None]
    X = offsets * np.linspace(1, 2, 60) + y[:, None] * peak + rng.normal(0, 0.1, (400, 60))
    assert QNNRegressor(**EXACT).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.95


@pytest.mark.slow
def test_a_table_that_is_far_larger_than_its_sample_gets_a_wide_circuit(rng):
    styles = rng.integers(60, size=30_000)
    X = 0.6 * rng.normal(size=(60, 40))[styles] + rng.normal(size=(30_000, 40))
    assert QNNClassifier(max_steps=1, **EXACT).fit(X, styles % 5).n_qubits_ > 16


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adagrad", "lbfgs"])
def test_every_optimizer_bears_the_strong_penalty_of_a_noisy_table(rng, optimizer):
    X, y = synthetic.linear(rng, 2000, 5, 1.0)
    adam, other = (
        QNNRegressor(optimizer=name, **EXACT).fit(X[:40], y[:40]) for name in ("adam", optimizer)
    )
    assert other.score(X[40:], y[40:]) > adam.score(X[40:], y[40:]) - 0.05


@pytest.mark.slow
def test_many_classes_get_the_width_that_they_need(rng):
    y = rng.integers(50, size=5000)
    X = 0.7 * rng.normal(size=(50, 30))[y] + rng.normal(size=(5000, 30))
    theirs = LogisticRegression(C=0.1).fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])
    model = QNNClassifier(**EXACT).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > theirs - 0.03


@pytest.mark.slow
def test_many_targets_get_the_width_that_they_need(rng):
    X = rng.normal(size=(1000, 30))
    y = X @ rng.normal(size=(30, 30))
    assert QNNRegressor(**EXACT).fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.98


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("encoding", ["reuploading", "angle"])
def test_training_on_a_table_that_has_grown_clips_none_of_it(rng, method, encoding):
    X = np.column_stack([np.arange(1000.0), rng.normal(size=1000)])
    y = X @ [0.05, 1] + rng.normal(0, 0.3, 1000)
    model = QNNRegressor(encoding=encoding, warm_start=True, **EXACT).fit(X[:100], y[:100])
    for _ in range(1 if method == "fit" else 10):
        getattr(model, method)(X, y)
    assert len(np.unique(model.scaler_.transform(X * [1, 0])[:, 0])) == 1000
    assert model.score(X, y) > 0.97


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_column_that_was_constant_can_decide_later(rng, method):
    X = rng.normal(size=(600, 3)) * [1, 1, 1000]
    model = QNNClassifier(warm_start=True, **EXACT).fit(X * [1, 1, 0], X[:, 0] > 0)
    for _ in range(1 if method == "fit" else 10):
        getattr(model, method)(X, X[:, 2] > 0)
    assert model.score(X, X[:, 2] > 0) > 0.95


def test_rows_of_negligible_weight_have_no_say(iris):
    X, y = iris
    is_spoilt = np.arange(150) % 3 == 0
    spoilt = np.where(is_spoilt[:, None], 1000 * X, X)
    model = QNNClassifier(**EXACT).fit(spoilt, y, np.where(is_spoilt, 1e-9, 1))
    assert model.score(X, y) > 0.95


@pytest.mark.slow
def test_many_one_hot_columns_are_learnt_with_shots_too(rng):
    levels = rng.integers(20, size=(4000, 10))
    X = np.eye(20)[levels].reshape(4000, 200)
    y = X @ rng.normal(size=200) + rng.logistic(size=4000) > 0
    exact, sampled = (
        QNNClassifier(backend=backend, random_state=0).fit(X[:1000], y[:1000])
        for backend in ("exact", "sampled")
    )
    assert sampled.score(X[1000:], y[1000:]) > exact.score(X[1000:], y[1000:]) - 0.03


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_a_frequency_is_found_from_another_start(degree):
    circuit, x, w = QuantumCircuit(1), Parameter("x"), Parameter("w")
    circuit.rx(w * x.arccos(), 0)
    X = np.linspace(-1, 1, 100)[:, None]
    own = {"encoding": circuit, "ansatz": None, "input_params": [x], "feature_range": None}
    y = np.cos(degree * np.arccos(X[:, 0]))
    model = QNNRegressor(**EXACT, **own).fit(X, y)
    assert model.score(X, y) > 0.99
    assert model.usage_.jobs > model.n_iter_ == len(model.history_)


@pytest.mark.slow
def test_seven_bits_of_parity_are_learnt_on_every_seed():
    X = np.array(list(itertools.product([0, 1], repeat=7)))
    y = X.sum(axis=1) % 2
    for seed in range(20):
        assert QNNClassifier(backend="exact", random_state=seed).fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize("n_copies", [2, 4])
@pytest.mark.parametrize("n_features", [2, 3])
def test_near_copies_in_few_features_are_found(rng, n_features, n_copies):
    originals = np.repeat(np.arange(60), n_copies)
    X = rng.normal(size=(60, n_features))[originals]
    X += 0.015 * n_features * rng.normal(size=X.shape)  # More would make the groups overlap.
    groups = _copies(X, np.eye(4)[rng.integers(4, size=60)][originals])
    is_whole = np.ptp(groups.reshape(60, n_copies), axis=1) == 0
    assert is_whole.mean() > 0.7
    assert groups.max() > 40


def test_a_column_that_varies_only_by_rounding_is_ignored():
    rng = np.random.default_rng(0)
    ones = np.array([rng.dirichlet(np.ones(3000)).cumsum()[-1] for _ in range(60)])
    X = np.column_stack([rng.normal(size=60), ones])
    assert np.ptp(ones) > 1e-15
    model = QNNClassifier(backend="exact", max_steps=1).fit(X, X[:, 0] > 0)
    assert np.isinf(model.scaler_.unit).tolist() == [False, True]


@pytest.mark.parametrize(
    "seed", [1363, 1336], ids=["a signal under an offset, in 40 rows", "a noisy, skewed target"]
)
def test_two_hard_regressions_of_the_benchmark_are_not_far_behind(seed):
    table = awkward.table(seed)
    scores = linear_rivals.ours(table, "exact"), linear_rivals.theirs(table)
    assert linear_rivals.shortfall(*scores) < linear_rivals.MOST_SHORTFALL
