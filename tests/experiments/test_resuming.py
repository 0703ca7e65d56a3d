import json
from pathlib import Path

import pytest
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import GaussianRandomProjection

from qiskit_qnn import crossval
from qiskit_qnn.errors import StorageError
from tests.experiments.test_crossval import X, quick, y

GRID = {"n_layers": [1, 2]}


def run(**changes):
    usual = {"estimator": quick(backend="sampled"), "X": X, "y": y, "grid": GRID, "folds": 2}
    return crossval(**{**usual, "checkpoint": "kept", "baselines": False, **changes})


@pytest.mark.parametrize("seed", [None, 5])
def test_an_interrupted_grid_does_only_what_is_left(attempts, caplog, seed):
    model = make_pipeline(GaussianRandomProjection(3), quick(backend="sampled"))
    attempts.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        run(estimator=model, random_state=seed, baselines=True)
    assert "Stopped after 3 of 10 fits" in caplog.text
    resumed = run(estimator=model, random_state=seed, baselines=True)
    assert attempts.count == 12
    assert "3 of this grid's 10 fits are done already" in caplog.text
    whole = run(
        estimator=model, random_state=resumed.attrs["seed"], checkpoint=None, baselines=True
    )
    assert resumed.drop(columns="seconds").equals(whole.drop(columns="seconds"))


def test_a_grid_that_grows_keeps_its_fits(attempts):
    first, second = run(), run(grid={"n_layers": [1, 2, 3, 2]})
    assert attempts.count == 6
    assert second.head(2).equals(first)
    assert second["scores"][3] == second["scores"][1]


def test_the_estimators_checkpoint_serves_the_grid(attempts):
    for _ in range(2):
        run(estimator=quick(checkpoint="own"), checkpoint=None)
    assert attempts.count == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"X": X * [1, 1, 1, 1.001]},
        {"y": (y + 1) % 3},
        {"random_state": 1},
        {"estimator": quick(backend="exact")},
        {"estimator": quick(backend="sampled", predict_shots=4)},
        {"estimator": quick(backend="sampled", learning_rate=0.2)},
        {"estimator": quick(backend="sampled", random_state=9)},
    ],
)
def test_other_data_or_settings_reuse_nothing(attempts, changes):
    run(random_state=0)
    run(**{"random_state": 0, **changes})
    assert attempts.count == 8


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: text.replace('"shots": ', '"shots": 1'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "version 99"),
    ],
)
def test_a_damaged_result_is_named(damage, words):
    run()
    path = next(Path("kept/scores").iterdir())
    path.write_text(damage(path.read_text()))
    with pytest.raises(StorageError, match=f"{path.name}.*{words}"):
        run()
