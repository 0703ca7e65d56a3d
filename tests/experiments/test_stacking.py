import numpy as np
import pytest
from qiskit.circuit.library import zz_feature_map
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold

from qiskit_qnn import QNNRegressor, crossval, textbook_classifier
from qiskit_qnn.experiments import fold_fits as trials
from qiskit_qnn.experiments.folds import Fold
from tests.experiments.test_crossval import X, quick, y


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that were trained to the end."""
    sizes, train = [], trials.train

    def counted(problems, state, run):
        yield from train(problems, state, run)
        sizes.append(len(problems))

    monkeypatch.setattr(trials, "train", counted)
    return sizes


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (textbook_classifier(backend="exact", epochs=2), y),
        (textbook_classifier(backend="exact", epochs=2, multiclass="ovo", optimizer="adam"), y),
        (quick(max_steps=30, class_weight="balanced", alpha=5.0), y),
        (quick(max_steps=60, patience=1, learning_rate=0.5, batch_size=7, multiclass="ovr"), y),
        (quick(encoding=zz_feature_map(4), n_qubits=4, validation_fraction=0.3), y),
        (quick(max_steps=9, optimizer="spsa", multiclass="ovr"), y),
        (QNNRegressor(backend="exact", epochs=3, validation_fraction=0.2), X[:, :2] ** 2),
    ],
)
def test_each_fit_ends_with_the_very_weights_that_it_reaches_alone(stacks, model, targets):
    rng = np.random.default_rng(0)
    models, folds = [], []
    for seed, n_rows in enumerate([120, 119, 60, 120, 119, 118]):
        rows = rng.permutation(len(X))[:n_rows]
        models.append(clone(model).set_params(random_state=seed))
        folds.append(Fold(X[rows], targets[rows], X, targets))
    trials._fit(models, folds)
    for together, fold in zip(models, folds, strict=True):
        alone = clone(together).fit(fold.X_train, fold.y_train)
        np.testing.assert_array_equal(together.weights_, alone.weights_)
    assert max(stacks) > 1


def test_a_grid_stacks_only_small_exact_fits_of_a_given_size(stacks):
    grid = [{"backend": ["exact", "sampled"]}, {"n_qubits": [7]}, {"n_layers": [None]}]
    assert crossval(quick(n_layers=1), X, y, grid, folds=3, n_jobs=1)["error"].isna().all()
    assert stacks == [3]


def test_a_fold_that_fails_leaves_the_others_their_scores():
    # In the last fold's training rows a column has two values, which a full turn can't tell apart.
    *_, (_, held_out) = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    rows = np.column_stack([X[:, 2], np.arange(len(X)) % 2])
    rows[held_out[0], 1] = 0.5
    table = crossval(textbook_classifier(backend="exact", epochs=1, random_state=0), rows, y)
    assert np.isnan(table["scores"][0]).tolist() == [False, False, False, False, True]
    assert "two values" in table["error"][0]
