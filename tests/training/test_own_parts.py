"""An optimizer and a loss from outside the package do all that the built-in ones do."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from qiskit_qnn import QNNClassifier, QNNRegressor, crossval, load, losses, textbook_classifier
from qiskit_qnn.analysis import gradient_variance
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.losses import Loss
from qiskit_qnn.optimizers import Adam, Optimizer, Update

X, y = make_blobs(60, centers=[[0, 0], [4, 0], [0, 4]], cluster_std=0.8, random_state=0)
SMALL = {"n_qubits": 2, "n_layers": 1, "alpha": 0.1, "initial_slopes": 1, "random_state": 0}


@dataclass(frozen=True)
class Lion(Optimizer):
    """Steps along the sign of a running mean of the gradient."""

    decay: float = 0.8

    def schedule(self, outline):
        return replace(Adam().schedule(outline), max_steps=outline.asked.max_steps or 40)

    def init(self, weights, seed):
        return {"trend": np.zeros_like(weights)}

    def update(self, state, measurements, context):
        gradient = context.penalised_gradient(measurements[0])
        trend = self.decay * state.optimizer["trend"] + (1 - self.decay) * gradient
        weights = state.weights
        weights -= context.learning_rates(state) * np.sign(trend)  # In place, as many would.
        return Update(weights, {"trend": trend})


class Expectile(Loss):
    """A squared error that counts a prediction that is too low several times."""

    def __init__(self, factor):
        self.factor = factor

    def with_gradient(self, scores, targets):
        errors = scores - targets
        weights = np.where(errors < 0, self.factor, 1.0)
        return (weights * errors**2).sum(axis=-1), 2 * weights * errors


def lion(**keywords):
    return QNNClassifier(**{"optimizer": Lion(), "backend": "exact"} | SMALL | keywords)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
@pytest.mark.parametrize("multiclass", ["softmax", "ovo"])
def test_an_optimizer_learns_on_its_own_schedule_and_spends_its_estimate(backend, multiclass):
    model = lion(backend=backend, multiclass=multiclass).fit(X, y)
    assert model.score(X, y) > 0.9
    assert (model.n_iter_, model.optimizer_) == (40, "Lion")
    assert model.history_[0]["gradient_norm"] > 0
    assert model.usage_ == model.estimate(X, y)


def test_an_optimizer_keeps_to_a_budget():
    budget = lion(backend="sampled").estimate(X, y).shots // 3
    model = lion(backend="sampled", budget_shots=budget).fit(X, y)
    assert budget / 2 < model.usage_.shots <= budget
    assert model.optimizer_ == "Lion"


def test_an_optimizer_that_works_in_place_spoils_no_earlier_weights():
    model = lion(max_steps=30, learning_rate=2.0, validation_fraction=0.3).fit(X, y)
    best = max(
        model.history_, key=lambda step: (step["validation_score"], -step["validation_loss"])
    )
    shorter = lion(max_steps=best["step"], learning_rate=2.0, validation_fraction=0.3).fit(X, y)
    assert best["step"] < 30
    np.testing.assert_array_equal(model.weights_, shorter.weights_)


def test_a_saved_model_predicts_without_its_code_and_trains_on_with_it():
    own = {"optimizer": Lion(), "loss": Expectile(2.0), "learning_rate": lambda step: 0.9**step}
    first = lion(max_steps=3, backend="sampled", **own).fit(X, y)
    first.save("model.qnn")
    load("model.qnn").save("again.qnn")
    loaded = load("again.qnn").set_params(warm_start=True)
    assert (loaded.optimizer, loaded.loss) == ("<your Lion>", "<your Expectile>")
    np.testing.assert_array_equal(loaded.predict_proba(X), first.predict_proba(X))
    with pytest.raises(ConfigError, match=r"<your Expectile>.*set_params\(loss="):
        loaded.fit(X, y)
    at_once = lion(max_steps=6, backend="sampled", **own).fit(X, y)
    np.testing.assert_array_equal(loaded.set_params(**own).fit(X, y).weights_, at_once.weights_)
    loaded.weights_ = loaded.weights_ / 2
    assert loaded.fit(X, y).n_iter_ == 9


def test_a_loaded_model_is_analysed_at_other_widths_without_its_code_or_its_mask():
    lion(max_steps=1, frozen=np.arange(21) < 3).fit(X, y).save("model.qnn")
    assert (gradient_variance(load("model.qnn"), widths=[1, 3], samples=20) > 0).all()


def test_built_in_objects_pickle_by_public_names_and_default_ones_are_saved_by_name():
    model = lion(optimizer=Adam(), loss=losses.Hinge(), max_steps=1).fit(X, y)
    assert b"qiskit_qnn.training" not in pickle.dumps(model)
    assert type(pickle.loads(pickle.dumps(model)).optimizer) is Adam
    model.save("model.qnn")
    assert load("model.qnn").optimizer == "adam"


def test_a_grid_compares_objects_and_keeps_their_scores_apart(caplog):
    def table(*decays):
        grid = {"optimizer": list(map(Lion, decays)), "learning_rate": [lambda step: 0.05]}
        model = lion(loss=Expectile(1.0), max_steps=4)
        return crossval(model, X, y, grid, folds=2, baselines=False, checkpoint="kept", n_jobs=1)

    first, second = table(0.8), table(0.8, 0.1)
    assert "2 of this grid's 4 fits are done already" in caplog.text
    assert first["scores"][0] == second["scores"][0]
    assert second["error"].isna().all()


@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [("adam", "exact"), ("lbfgs", "exact"), ("gauss_newton", "exact"), ("gauss_newton", "sampled")],
)
def test_a_loss_is_what_every_optimizer_minimises(optimizer, backend):
    targets = X[:, 0] / 2 + np.random.default_rng(0).normal(size=len(X))
    model = QNNRegressor(loss=Expectile(9.0), optimizer=optimizer, backend=backend, **SMALL)
    # The bias is free of the penalty, so at the minimum the weighted errors cancel.
    errors = model.fit(X, targets).predict(X) - targets
    assert errors[errors > 0].sum() / -errors[errors < 0].sum() == pytest.approx(9.0, rel=0.2)


@pytest.mark.parametrize(
    ("loss", "scores", "targets", "expected"),
    [
        (losses.Hinge(), [0.2, 0.5, -2.0], [0, 1, 0], 0.7),
        (losses.Hinge(), [0.25], [-1], 1.25),
        (losses.Logistic(), [np.log(3) / 2], [1], -np.log(0.75)),
        (losses.Huber(1.0), [0.5, -3.0], [0, 0], (0.125 + 2.5) / 2),
        (losses.OnProbabilities(losses.SquaredError()), [np.log(3), 0], [1, 0], 1 / 16),
    ],
)
def test_the_built_in_losses_and_their_derivatives(loss, scores, targets, expected):
    scores, targets = np.array([[scores]], float), np.array([[targets]], float)
    value, derivatives = loss.with_gradient(scores, targets)
    assert value.tolist() == [[pytest.approx(expected)]]
    for unit in np.eye(scores.size):
        moved = loss.with_gradient(scores + 1e-7 * unit, targets)[0]
        assert (moved - value).item() / 1e-7 == pytest.approx(derivatives[0, 0] @ unit, abs=1e-5)


@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_error", "huber"])
@pytest.mark.parametrize("kind", [{}, {"head": "bitstrings"}, {"protocol": "textbook"}])
def test_every_named_loss_trains_every_head(loss, kind):
    model = lion(optimizer="adam", loss=loss, multiclass="ovr", max_steps=80, **kind)
    model.set_params(learning_rate=0.1)
    assert model.fit(X, y).score(X, y) > 0.9


def test_the_usual_loss_by_name_changes_nothing():
    fits = (lion(optimizer="adam", loss=loss).fit(X, y) for loss in (None, "log_loss"))
    np.testing.assert_array_equal(*(each.weights_ for each in fits))
    usual, named = (
        textbook_classifier(loss=loss, backend="exact", max_steps=3, random_state=0).fit(X, y)
        for loss in (None, "squared_error")
    )
    np.testing.assert_array_equal(usual.weights_, named.weights_)


def test_the_huber_loss_resists_wild_targets():
    targets = X[:, 0] + 12.0 * (np.arange(len(X)) % 5 == 0)
    squared, huber = (
        QNNRegressor(loss=loss, optimizer="lbfgs", backend="exact", **SMALL).fit(X, targets)
        for loss in ("squared_error", "huber")
    )
    assert abs(huber.predict(X) - X[:, 0]).mean() < abs(squared.predict(X) - X[:, 0]).mean() / 2


def own(base, **members):
    return type("Own", (base,), members)()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer": Lion}, "an instance of an Optimizer"),
        ({"optimizer": own(Lion, name="adam")}, "a name of its own"),
        ({"optimizer": own(Lion, init=lambda *_: {"t": 0})}, "first axis is for the models"),
        ({"optimizer": own(Lion, update=lambda _, s, *rest: s.weights)}, "must return an Update"),
        (
            {
                "optimizer": own(
                    Lion, update=lambda _, s, *rest: Update(s.weights, {"m": s.weights})
                )
            },
            "must be those from its init",
        ),
        ({"loss": np.abs}, "an instance of a Loss"),
        ({"loss": own(Loss, with_gradient=lambda _, s, t: (s.sum(), s))}, "each row's loss"),
        ({"loss": own(Loss, with_gradient=lambda _, s, t: s)}, "returned one array"),
        ({"learning_rate": lambda step: None}, r"learning_rate\(0\) must be a number"),
        ({"learning_rate": lambda step: 1.5 - step}, r"learning_rate\(2\) must be a number"),
    ],
)
def test_a_mistake_in_a_users_part_is_named(keywords, message):
    with pytest.raises(ConfigError, match=message):
        lion(**keywords).fit(X, y)


def test_wrong_derivatives_get_a_notice(caplog):
    lion(loss=Expectile(2.0)).estimate(X, y)
    assert not caplog.text
    lion(loss=own(Loss, with_gradient=lambda _, s, t: ((s**2).sum(-1), s))).estimate(X, y)
    assert "derivatives from Own.with_gradient aren't" in caplog.text


def test_a_regressor_refuses_a_loss_for_classes():
    with pytest.raises(ConfigError, match="'hinge' is for classes"):
        QNNRegressor(loss="hinge", backend="exact", **SMALL).fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        QNNRegressor(loss=losses.Hinge()),
        QNNRegressor(loss=losses.OnProbabilities(losses.SquaredError())),
        QNNClassifier(loss=losses.Logistic()),
        QNNClassifier(loss=losses.CrossEntropy(), protocol="textbook", multiclass="ovr"),
    ],
)
def test_a_built_in_loss_for_other_scores_is_refused(model):
    with pytest.raises(ConfigError, match="another kind of scores"):
        model.set_params(backend="exact", **SMALL).fit(X, y)


class InPlace(Loss):
    def with_gradient(self, scores, targets):
        scores -= targets
        targets *= 0
        return (scores**2).sum(axis=-1), 2 * scores


@pytest.mark.parametrize("head", ["linear", "bitstrings"])
def test_a_loss_may_work_in_place(head):
    wrap = losses.OnProbabilities if head == "linear" else lambda loss: loss
    keywords = {"optimizer": "gauss_newton", "head": head, "max_steps": 3}
    fits = (lion(loss=wrap(loss), **keywords).fit(X, y) for loss in (InPlace(), Expectile(1.0)))
    np.testing.assert_allclose(*(each.weights_ for each in fits), atol=1e-8)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("optimizer", "backend"), [("adam", "exact"), ("gauss_newton", "sampled")])
def test_a_loss_may_take_the_logarithm_of_probabilities(optimizer, backend):
    plain = own(Loss, with_gradient=lambda _, p, t: (-np.vecdot(t, np.log(p)), -t / p))
    model = lion(loss=plain, optimizer=optimizer, backend=backend, head="bitstrings")
    # The pairs of classes have different numbers of rows, so their batches are padded.
    assert model.set_params(multiclass="ovo").fit(X[5:], y[5:]).score(X, y) > 0.9
