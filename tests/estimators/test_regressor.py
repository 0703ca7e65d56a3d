import numpy as np
import pytest

from qiskit_qnn import QNNRegressor
from tests.estimators.test_sklearn import GIVEN_MODEL, every_optimizer_and_backend

X = np.random.default_rng(0).uniform(-2, 2, (200, 2))


def test_targets_of_any_scale_are_all_learnt():
    y = np.column_stack([1e-9 * np.sin(X[:, 0]), 1e12 + 1e6 * X.prod(axis=1), np.full(200, 5.0)])
    predicted = QNNRegressor(backend="exact", random_state=0).fit(X, y).predict(X)
    errors = np.sqrt(np.mean((predicted - y) ** 2, axis=0))
    assert (errors[:2] < 0.1 * y.std(axis=0)[:2]).all()
    assert errors[2] < 0.01


@every_optimizer_and_backend
def test_every_optimizer_converges_at_its_chosen_rate(backend, optimizer):
    y = X[:, 0] - np.cos(X[:, 1])
    model = QNNRegressor(backend=backend, optimizer=optimizer, random_state=0, **GIVEN_MODEL)
    if optimizer == "surrogate":
        model.set_params(n_layers=2)  # It needs small light cones.
    assert model.fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("shape", [(200,), (200, 1), (200, 2)])
def test_predictions_have_the_shape_of_y(shape):
    y = np.random.default_rng(0).normal(size=shape)
    model = QNNRegressor(backend="exact", max_steps=1, **GIVEN_MODEL)
    assert model.fit(X, y).predict(X).shape == shape
