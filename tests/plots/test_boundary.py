from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from qiskit.quantum_info import Statevector
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from qiskit_qnn import QNNRegressor
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.plots import plot_decision_boundary
from qiskit_qnn.tables import TablePreprocessor
from tests.experiments.test_crossval import X, quick, y
from tests.plots.test_models import AWKWARD, ESCAPED, words


def cells(ax):
    """The mesh's centres, (cells, 2), and its values."""
    corners = np.asarray(ax.collections[0].get_coordinates())
    centres = (corners[:-1, :-1] + corners[1:, 1:]) / 2
    return centres.reshape(-1, 2), np.asarray(ax.collections[0].get_array()).ravel()


@pytest.mark.parametrize("labels", [y, y == 0])
def test_the_boundary_is_the_exact_models_with_the_rest_at_their_medians(ax, labels):
    model = quick(backend="sampled", predict_shots=1, max_steps=20, random_state=0).fit(X, labels)
    # Not even an entry that takes the name 'exact' is used.
    Path("backends.toml").write_text('[backends.exact]\nkind = "native"\nsampling = true')
    assert plot_decision_boundary(model, X, labels, features=(3, 2), ax=ax) is ax
    assert model.backend == "sampled"
    centres, drawn = cells(ax)
    rows = np.tile(np.median(X, axis=0), (len(drawn), 1))
    rows[:, [3, 2]] = centres
    expected = model.set_params(backend={"kind": "native"}).predict(rows)
    assert len(set(expected)) > 1 and (model.classes_[drawn] == expected).all()
    assert sorted(ax.collections[1].get_offsets().tolist()) == sorted(X[:, [3, 2]].tolist())
    assert "'exact'" in ax.get_title() and "2 other features" in ax.get_title()


@pytest.mark.parametrize("features", [None, ("kind", "$a_{$")])
def test_a_pipeline_with_text_gaps_and_awkward_names(ax, features):
    frame = pd.DataFrame({"$a_{$": X[:, 2], "kind": np.array(["u", "v", "v"])[y], "b": X[:, 3]})
    frame.iloc[::9] = np.nan
    labels = pd.Series(np.array(AWKWARD)[y])
    model = make_pipeline(TablePreprocessor(("$a_{$", "b"), ("kind",)), quick()).fit(frame, labels)
    plot_decision_boundary(model, frame, labels, features=features, ax=ax)
    assert words(ax.get_legend().get_texts()) == ESCAPED
    if features:
        assert words(ax.get_xticklabels()) == ["u", "v"]
    else:
        assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$a_{\$", "b")
        assert ax.get_title().endswith("kind: v")


def test_coded_categories_take_no_values_in_between(ax):
    frame = pd.DataFrame({"code": 10 * y, "length": X[:, 0]})
    encode = make_column_transformer((OneHotEncoder(), ["code"]), remainder="passthrough")
    plot_decision_boundary(make_pipeline(encode, quick()).fit(frame, y), frame, ax=ax)
    assert words(ax.get_xticklabels()) == ["0", "10", "20"]


def test_a_regressor_is_drawn_along_the_features_that_matter(ax):
    rows = np.random.default_rng(0).normal(size=(200, 5))
    targets = rows[:, 1] - rows[:, 4]
    model = QNNRegressor(backend="exact", max_steps=150, random_state=0).fit(rows, targets)
    plot_decision_boundary(model, rows, targets, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Feature 1", "Feature 4")
    centres, drawn = cells(ax)
    inner = np.abs(centres).max(axis=1) < 1
    assert drawn[inner] == pytest.approx(centres[inner] @ [1, -1], abs=0.5)


def test_mistakes_are_named(ax):
    model = quick().fit(X, y)
    for features in [(0, 0), (0, 4), ("a", 1), (0, 1, 2)]:
        with pytest.raises(ConfigError, match="two different columns"):
            plot_decision_boundary(model, X, features=features, ax=ax)
    with pytest.raises(DataError, match="149"):
        plot_decision_boundary(model, X, y[1:], ax=ax)
    with pytest.raises(DataError, match="two features"):
        plot_decision_boundary(quick().fit(X[:, :1], y), X[:, :1], ax=ax)


def test_states_are_drawn_if_they_are_real(ax):
    rows = np.random.default_rng(0).normal(size=(12, 2))
    y = rows[:, 0] * rows[:, 1] > 0
    model = quick(encoding="amplitude", n_qubits=1).fit(rows, y)
    plot_decision_boundary(model, list(map(Statevector, rows)), y, ax=ax)
    assert sorted(ax.collections[-1].get_offsets().tolist()) == sorted(rows.tolist())
    with pytest.raises(DataError, match="complex"):
        plot_decision_boundary(model, rows * [1, 1j], y, ax=ax)
