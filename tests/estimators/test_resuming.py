"""Warm starts and checkpoints."""

import errno
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qiskit.circuit.library import real_amplitudes
from sklearn.model_selection import GridSearchCV

from qiskit_qnn import QNNClassifier, load, textbook_classifier
from qiskit_qnn.errors import ConfigError, RunBusyError, StorageError
from qiskit_qnn.training.optimizers import OPTIMIZERS
from tests.estimators.test_sklearn import CONTINUOUS, StopAt, quick, with_each_backend


@with_each_backend(CONTINUOUS)
@pytest.mark.parametrize("make", [QNNClassifier, textbook_classifier])
def test_five_epochs_saved_and_five_more_equal_ten(iris, make, backend, optimizer):
    X, y = iris[0][20::2], iris[1][20::2]
    keywords = {"backend": backend, "optimizer": optimizer, "learning_rate": 0.02, "shots": 8}
    # With pairs of unequal size, and shots, models would idle and draw at other steps.
    keywords |= {"multiclass": "ovo" if backend == "exact" else "ovr", "batch_size": 16}
    if make is QNNClassifier and (optimizer, backend) != ("adam", "exact"):
        keywords |= {"n_qubits": 3, "n_layers": 2, "alpha": 1.0, "initial_slopes": 0.5}
    whole = make(epochs=10, random_state=0, **keywords).fit(X, y)
    make(epochs=5, random_state=0, **keywords).fit(X, y).save("half.qnn")
    halves = load("half.qnn").set_params(warm_start=True).fit(X, y)
    np.testing.assert_array_equal(halves.weights_, whole.weights_)
    assert halves.n_iter_ == whole.n_iter_


def test_another_backend_fine_tunes_gently_from_the_best_weights(iris):
    X, y = iris
    model = QNNClassifier(
        backend="exact", optimizer="adam", random_state=0, validation_fraction=0.2
    )
    model.fit(X, y)
    before, size = model._fitted, (model.n_qubits_, model.n_layers_)
    from_scratch = QNNClassifier(backend="sampled", optimizer="adam").fit(X, y)
    model.set_params(backend="sampled", warm_start=True)

    problem, start = model._plan_fit(X[::2], y[::2]).begin(seed=0)
    np.testing.assert_array_equal(start.weights, before.state.result)
    np.testing.assert_array_equal(problem.setup.scaler(2 * X), before.setup.scaler(2 * X))
    assert not any(array.any() for array in start.optimizer.values())
    assert np.isinf(start.best.score).all()

    assert model.fit(X, y).score(X, y) > 0.94
    assert (model.n_qubits_, model.n_layers_) == size
    assert model.learning_rate_ < from_scratch.learning_rate_ / 2
    assert 0 < model.usage_.jobs < from_scratch.usage_.jobs / 2


def test_a_warm_start_names_what_it_cannot_change(iris):
    model = quick(max_steps=1, warm_start=True).fit(*iris)
    with pytest.raises(ConfigError, match="n_layers changed"):
        model.set_params(n_layers=2).fit(*iris)


def test_a_warm_start_renews_a_patience_that_ran_out(iris):
    model = quick(patience=3, batch_size=27, warm_start=True).fit(*iris)
    stopped_at = model.n_iter_
    assert stopped_at < 100
    assert model.fit(*iris).n_iter_ >= stopped_at + 3 * 5


@pytest.mark.parametrize("saved", [False, True])
def test_training_goes_on_from_weights_that_were_edited(iris, saved):
    model = quick(max_steps=2, validation_fraction=0.2, warm_start=True).fit(*iris)
    model.weights_[:] = 0.5
    if saved:
        model.save("m.qnn")
        model = load("m.qnn")
    np.testing.assert_allclose(model.set_params(learning_rate=1e-12).fit(*iris).weights_, 0.5)


class CutAt(StopAt):
    def __init__(self, step, error=KeyboardInterrupt):
        self.step, self.error = step, error

    def on_fit_task_end(self, estimator, context):
        if super().on_fit_task_end(estimator, context):
            raise self.error


def cut(model, data, step, error=KeyboardInterrupt):
    with pytest.raises(error):
        model.set_callbacks(CutAt(step, error)).fit(*data)
    return model.set_callbacks()


def run_folders():
    return [path.parent for path in Path("runs").glob("*/checkpoint.qnn")]


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("backend", ["exact", "sampled", "aer", "fake_fez"])
def test_a_resumed_run_ends_as_an_uninterrupted_one(iris, backend, error, caplog):
    def model(**keywords):
        small = {"max_steps": 4, "batch_size": 4, "validation_fraction": 0.05}
        return quick(backend=backend, ansatz=real_amplitudes(2, reps=1), **small, **keywords)

    whole = model().fit(*iris)
    cut(model(checkpoint="runs"), iris, 2, error)
    resumed = model(checkpoint="runs", verbose=1, predict_shots=5).fit(*iris)
    # A crash on a simulator goes back to the last checkpoint, which is seconds old at most.
    if error is KeyboardInterrupt or backend == "fake_fez":
        assert "Resuming the run in" in caplog.text
        assert "after step 2 of 4" in caplog.text
    np.testing.assert_array_equal(resumed.weights_, whole.weights_)
    assert (resumed.history_, resumed.usage_) == (whole.history_, whole.usage_)
    assert len(run_folders()) == 1


def test_an_unseeded_run_keeps_the_seed_that_was_drawn(iris, caplog):
    cut(quick(random_state=None, checkpoint="runs"), iris, 30)
    resumed = quick(random_state=None, checkpoint="runs").fit(*iris)
    assert "after step 30 of 100" in caplog.text
    whole = quick(random_state=resumed._fitted.state.seed).fit(*iris)
    np.testing.assert_array_equal(resumed.weights_, whole.weights_)

    again = quick(random_state=None, checkpoint="runs").set_callbacks(CutAt(1)).fit(*iris)
    assert "already finished" in caplog.text
    np.testing.assert_array_equal(again.weights_, whole.weights_)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_resumes_exactly_and_spends_its_estimate(iris, optimizer):
    keywords = {"optimizer": optimizer, "max_steps": 12, "validation_fraction": 0.2}
    keywords |= {
        "multiclass": "ovo",
        "backend": "exact" if optimizer in ("lbfgs", "natural_gradient") else "sampled",
    }
    whole = quick(**keywords).fit(*iris)
    resumed = cut(quick(checkpoint="runs", **keywords), iris, 5).fit(*iris)
    np.testing.assert_array_equal(resumed.weights_, whole.weights_)
    assert resumed.history_ == whole.history_
    assert [step["step"] for step in whole.history_] == list(range(1, 13))
    assert resumed.usage_ == whole.estimate(*iris)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
def test_a_fit_that_a_callback_stopped_trains_on_without_it(iris, backend):
    keywords = {"backend": backend, "max_steps": 8, "validation_fraction": 0.2}
    model = quick(checkpoint="runs", **keywords)
    stopped = model.set_callbacks(StopAt(1)).fit(*iris).weights_
    np.testing.assert_array_equal(model.set_callbacks(StopAt(1)).fit(*iris).weights_, stopped)
    assert model.n_iter_ == 1
    assert model.set_callbacks(StopAt(3)).fit(*iris).n_iter_ == 3
    whole = quick(**keywords).fit(*iris)
    np.testing.assert_array_equal(model.set_callbacks().fit(*iris).weights_, whole.weights_)
    assert model.history_ == whole.history_


def test_runs_that_differ_have_folders_of_their_own(iris):
    X, y = iris
    model = quick(max_steps=2, checkpoint="runs")
    GridSearchCV(model, {"n_layers": [1, 2]}, cv=2, refit=False).fit(X, y)
    model.fit(X, y).fit(X, y, np.arange(150)).fit(X, (y + 1) % 3)
    model.set_params(random_state=1).fit(X, y)
    model.set_params(backend="sampled").fit(X, y)
    model.set_params(initial_weights=model.weights_).fit(X, y)
    model.set_params(warm_start=True).fit(X, y).fit(X, y)
    assert len(run_folders()) == 4 + 3 + 3 + 2


def test_a_run_is_not_taken_for_one_that_looks_like_it(iris):
    X, y = iris[0], iris[1] > 0
    model = quick(max_steps=1, batch_size=2, checkpoint="runs")
    for labels in (y, 1 * y, 2**60 + y, 2**60 + 2 * y):
        assert repr(model.fit(X, labels).classes_) == repr(np.unique(labels))
    for shots in (2, 4):
        assert model.set_params(backend={"kind": "aer", "shots": shots}).fit(X, y).shots_ == shots

    model.set_params(backend="exact").fit(X, y)
    for middle in (0.0, 5.0):  # A long Series prints its ends alone.
        start = pd.Series(np.zeros(model.weights_.size))
        start[50] = middle
        fitted = model.set_params(initial_weights=start).fit(X, y)
        assert fitted.weights_[0, 50] == pytest.approx(middle, abs=0.1)


@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng])
def test_a_generator_moves_on_only_when_its_fit_has_finished(iris, generator, caplog):
    model = cut(quick(random_state=generator(0), checkpoint="runs"), iris, 30)
    resumed = model.fit(*iris).weights_
    assert "after step 30 of 100" in caplog.text
    np.testing.assert_array_equal(resumed, quick(random_state=generator(0)).fit(*iris).weights_)
    assert not np.array_equal(model.fit(*iris).weights_, resumed)


def test_ctrl_c_without_a_checkpoint_leaves_the_model_so_far(iris):
    stopped = cut(quick(learning_rate=0.02), iris, 30)
    expected = quick(learning_rate=0.02, max_steps=30).fit(*iris)
    np.testing.assert_array_equal(stopped.weights_, expected.weights_)


def test_one_run_has_one_driver(iris):
    class Rival(StopAt):
        def on_fit_task_end(self, estimator, context):
            quick(checkpoint="runs").fit(*iris)

    with pytest.raises(RunBusyError, match="Another process"):
        quick(checkpoint="runs").set_callbacks(Rival(0)).fit(*iris)


@pytest.mark.parametrize("pattern", ["*/checkpoint.qnn", "*/run.json"])
def test_a_damaged_file_restarts_nothing(iris, pattern):
    model = cut(quick(random_state=None, checkpoint="runs"), iris, 3)
    (path,) = Path("runs").glob(pattern)
    path.write_bytes(half := path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(StorageError, match="damaged"):
        model.fit(*iris)
    assert path.read_bytes() == half


def test_a_full_disk_is_named_and_spoils_no_checkpoint(iris, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = cut(quick(checkpoint="runs"), iris, 3)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(StorageError, match="No space left"):
            model.fit(*iris)
    caplog.clear()
    model.fit(*iris)
    assert "after step 3 of 100" in caplog.text
