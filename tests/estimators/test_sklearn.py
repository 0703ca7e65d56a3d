import inspect
import math
import pickle
from itertools import product

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from qiskit_qnn import QNNClassifier, QNNRegressor
from qiskit_qnn.training.optimizers import OPTIMIZERS
from tests.support.callbacks import FitCallback

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A repeated row lands in several shuffled mini-batches and a weighted row in one, so the "
        "two fits agree in expectation only."
    ),
}
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)
# These two end each call by refitting the head, so two calls are not one longer call.
CONTINUOUS = sorted(OPTIMIZERS.keys() - {"gauss_newton", "surrogate"})
#: A model with nothing left to choose, so that a test of something else runs no trials.
GIVEN_MODEL = {"n_qubits": 4, "n_layers": 3, "alpha": 1.0, "initial_slopes": 0.5}


def with_each_backend(optimizers):
    pairs = set(product(optimizers, ["exact", "sampled"]))
    pairs -= {("lbfgs", "sampled"), ("natural_gradient", "sampled")}
    return pytest.mark.parametrize(("optimizer", "backend"), sorted(pairs))


every_optimizer_and_backend = with_each_backend(OPTIMIZERS)


def quick(**keywords):
    given = {"backend": "exact", "random_state": 0, "max_steps": 100, **GIVEN_MODEL}
    parts = keywords.get("encoding", "reuploading"), keywords.get("ansatz", "linear")
    if parts[0] != "reuploading" or not isinstance(parts[1], str):
        del given["n_qubits"]  # Those parts set it.
    if keywords.get("optimizer") == "surrogate":
        given["n_layers"] = 2  # It needs small light cones.
    return QNNClassifier(**given | keywords)


def checks(**keywords):
    return parametrize_with_checks(
        [QNNClassifier(backend="exact", **keywords), QNNRegressor(backend="exact", **keywords)],
        expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
    )


@pytest.mark.slow
@checks()
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_pipeline_clone_pickle_and_feature_names():
    X, y = load_wine(return_X_y=True, as_frame=True)
    model = quick().fit(X, y)
    assert list(model.feature_names_in_) == list(X)
    for copy in (pickle.loads(pickle.dumps(model)), clone(model).fit(X, y)):
        np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X[X.columns[::-1]])
    assert make_pipeline(PCA(8, whiten=True), quick()).fit(X, y).score(X, y) > 0.95


@pytest.mark.slow
def test_a_parallel_grid_search_equals_a_serial_one(iris):
    scores = [
        GridSearchCV(
            quick(), {"optimizer": ["adam", "sgd", "nesterov", "adagrad"]}, cv=2, n_jobs=n_jobs
        )
        .fit(*iris)
        .cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    ]
    np.testing.assert_array_equal(*scores)
    assert scores[0].min() > 0.9


@every_optimizer
def test_weights_decide_between_labels_that_the_features_cannot(optimizer):
    X, y = np.zeros((40, 1)), np.array(["a"] * 30 + ["b"] * 10)

    def share_of_b(sample_weight=None, **keywords):
        steps = {"gauss_newton": 10, "surrogate": 4, "natural_gradient": 30}.get(optimizer, 300)
        model = quick(optimizer=optimizer, batch_size=40, max_steps=steps, **keywords)
        return model.fit(X, y, sample_weight).predict_proba(X[:1])[0, 1]

    assert share_of_b() == pytest.approx(0.25, abs=0.02)
    assert share_of_b(class_weight="balanced") == pytest.approx(0.5, abs=0.02)
    assert share_of_b(class_weight={"b": 9}) == pytest.approx(0.75, abs=0.02)
    assert share_of_b(np.where(y == "b", 9, 1)) == pytest.approx(0.75, abs=0.02)


def test_a_row_of_no_weight_has_no_part_even_in_the_scaling(iris):
    X, y = iris
    weighted = quick().fit(np.vstack([X, X[0] * 1e6]), [*y, 2], [1] * len(y) + [0])
    np.testing.assert_array_equal(weighted.weights_, quick().fit(X, y).weights_)


@every_optimizer
def test_patience_stops_that_many_epochs_after_the_last_progress(optimizer):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(110, 5)), rng.integers(2, size=110)
    model = quick(optimizer=optimizer, patience=4, max_steps=1000).fit(X, y)
    last_progress = model._fitted.state.best.progress_at.item()
    per_epoch = math.ceil(99 / model.batch_size_)
    assert model.n_iter_ == last_progress + 4 * per_epoch + 1 < 1000


@pytest.mark.parametrize("optimizer", [name for name in CONTINUOUS if name != "lbfgs"])
@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_a_partial_fit_is_an_epoch(iris, optimizer, kind):
    model = kind(backend="exact", optimizer=optimizer, learning_rate=0.02, random_state=0)
    whole = clone(model).set_params(epochs=3).fit(*iris)
    for _ in range(3):
        model.partial_fit(*iris)
    np.testing.assert_array_equal(model.weights_, whole.weights_)


@pytest.mark.parametrize("multiclass", ["softmax", "ovr", "ovo"])
def test_partial_fit_takes_batches_of_one_class(iris, multiclass):
    X, y = iris
    model = quick(multiclass=multiclass).partial_fit(X[::5], y[::5], classes=[0, 1, 2])
    for start in list(range(25)) * 2:
        for first in (0, 50, 100):
            rows = slice(first + 2 * start, first + 2 * start + 2)
            model.partial_fit(X[rows], y[rows])
    assert model.score(X, y) > 0.85
    with pytest.raises(ValueError, match="class 7"):
        model.partial_fit(X[:1], [7])


@pytest.mark.parametrize("n_rows", [34, 5000])
def test_the_penalty_of_partial_fit_counts_each_row_once_however_it_is_batched(n_rows):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n_rows, 3)), np.arange(n_rows) % 2
    model, counts = quick(max_steps=1), []
    for _ in range(5):
        for half in np.split(rng.permutation(n_rows), 2):
            model.partial_fit(X[half], y[half], classes=[0, 1])
        counts.append(model._fitted.setup.rows_seen.count)
    assert len(set(counts)) == 1
    # Past 512 rows the count is an estimate, with a standard error of 1/√512.
    assert counts[0] == pytest.approx(n_rows, rel=0 if n_rows < 512 else 3 / math.sqrt(512))


def test_the_penalty_of_partial_fit_counts_a_stream_of_few_distinct_rows_in_full():
    rng, model = np.random.default_rng(0), quick(max_steps=1)
    for X in rng.integers(2, size=(20, 20, 4)):
        model.partial_fit(X, X.sum(axis=1) % 2, classes=[0, 1])
    assert model._fitted.setup.rows_seen.count == 400


@pytest.mark.parametrize("batch_size", [1, 32, 76, 149, 150, 400])
def test_no_batch_is_larger_than_was_asked(iris, batch_size):
    usage = quick(batch_size=batch_size, max_steps=1).fit(*iris).usage_
    assert min(batch_size, 150) / 2 <= usage.circuits <= batch_size


class StopAt(FitCallback):
    def __init__(self, step):
        self.step = step

    def setup(self, estimator, context): ...
    def teardown(self, estimator, context): ...
    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context):
        return context.task_name == "step" and context.task_id + 1 == self.step


@every_optimizer
def test_callbacks_score_and_stop(iris, optimizer):
    make = pytest.importorskip("sklearn.callback").ScoringMonitor
    # scikit-learn 1.10 renamed the keyword and the log.
    keyword = "scoring" if "scoring" in inspect.signature(make).parameters else "scoring_train"
    monitor = make(**{keyword: "accuracy"})
    model = quick(optimizer=optimizer).set_callbacks(monitor, StopAt(6)).fit(*iris)
    assert model.n_iter_ == 6
    log = monitor.get_logs()
    scores = [row["accuracy"] for row in (log.data if keyword == "scoring" else log.train_scores)]
    assert len(scores) == 7
    assert model.score(*iris) in scores
    assert len(set(scores)) > 1


def test_scikit_learns_progress_bar(iris, capsys):
    bar = pytest.importorskip("sklearn.callback").ProgressBar()
    quick(max_steps=3).set_callbacks(bar).fit(*iris)
    assert "100%" in capsys.readouterr().out
