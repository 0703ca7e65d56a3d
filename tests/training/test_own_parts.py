"""An optimizer and a loss from outside the package do all that the built-in ones do."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from qiskit_qnn import QNNClassifier, QNNRegressor, load
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.losses import Loss
from qiskit_qnn.training.optimizers import OPTIMIZERS
from qiskit_qnn.training.optimizers.protocol import Optimizer, Update

X, y = make_blobs(60, centers=[[0, 0], [4, 0], [0, 4]], cluster_std=0.8, random_state=0)
SMALL = {"n_qubits": 2, "n_layers": 1, "alpha": 0.1, "random_state": 0}


@dataclass(frozen=True)
class Lion(Optimizer):
    """Steps along the sign of a running mean of the gradient."""

    name = "lion"
    decay: float = 0.8

    def schedule(self, outline):
        return replace(super().schedule(outline), max_steps=outline.asked.max_steps or 40)

    def init(self, weights, seed):
        return {"trend": np.zeros_like(weights)}

    def update(self, state, measurements, context):
        (measured,) = measurements
        gradient = context.penalised_gradient(measured)
        trend = self.decay * state.optimizer["trend"] + (1 - self.decay) * gradient
        weights = state.weights - context.learning_rates(state) * np.sign(trend)
        return Update(weights, {"trend": trend}, measured.gradient)


@dataclass(frozen=True)
class Expectile(Loss):
    """A squared error that counts a prediction that is too low several times."""

    factor: float

    def with_gradient(self, scores, targets):
        errors = scores - targets
        weights = np.where(errors < 0, self.factor, 1.0)
        return (weights * errors**2).sum(axis=-1), 2 * weights * errors


@pytest.fixture
def lion(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "lion", f"{__name__}:Lion")
    return lambda **keywords: QNNClassifier(optimizer="lion", **SMALL | keywords)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
@pytest.mark.parametrize("multiclass", ["softmax", "ovo"])
def test_an_optimizer_learns_on_its_own_schedule_and_spends_its_estimate(lion, backend, multiclass):
    model = lion(backend=backend, multiclass=multiclass).fit(X, y)
    assert model.score(X, y) > 0.9
    assert model.n_iter_ == 40
    assert model.usage_ == model.estimate(X, y)


def test_an_optimizer_keeps_to_a_budget(lion):
    budget = lion(backend="sampled").estimate(X, y).shots // 3
    assert (
        budget / 2 < lion(backend="sampled", budget_shots=budget).fit(X, y).usage_.shots <= budget
    )


def test_an_optimizers_state_is_saved(lion):
    steady = {"backend": "sampled", "learning_rate": 0.1}
    lion(max_steps=3, **steady).fit(X, y).save("model.qnn")
    in_two_parts = load("model.qnn").set_params(warm_start=True).fit(X, y)
    at_once = lion(max_steps=6, **steady).fit(X, y)
    np.testing.assert_array_equal(in_two_parts.weights_, at_once.weights_)


@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [("adam", "exact"), ("lbfgs", "exact"), ("gauss_newton", "exact"), ("gauss_newton", "sampled")],
)
def test_a_loss_is_what_every_optimizer_minimises(monkeypatch, optimizer, backend):
    monkeypatch.setattr(Architecture, "loss", Expectile(factor=9.0))
    targets = X[:, 0] / 2 + np.random.default_rng(0).normal(size=len(X))
    model = QNNRegressor(optimizer=optimizer, backend=backend, **SMALL).fit(X, targets)
    # The bias is free of the penalty, so at the minimum the weighted errors cancel.
    errors = model.predict(X) - targets
    assert errors[errors > 0].sum() / -errors[errors < 0].sum() == pytest.approx(9.0, rel=0.2)
