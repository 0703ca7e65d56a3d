import numpy as np
import pytest

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.experiments.fold_fits import Outcome
from qiskit_qnn.experiments.table import make_table
from qiskit_qnn.plots import plot_grid_scores
from tests.plots.test_models import AWKWARD, ESCAPED, words


def example():
    labels = [("QNN", {"shots": shots, "ansatz": name}) for shots in (8, 64) for name in AWKWARD]
    scores = [(0.5, 0.7), (0.6, 0.8), (0.1, 0.1), (0.9, 0.9), (0.2, 0.4), None, (0.75, 0.85)]
    outcomes = {
        row: [Outcome((score,)) for score in folds] if folds else [Outcome(error="<b>broke")] * 2
        for row, folds in enumerate(scores)
    }
    return make_table([*labels, ("SVC", {})], outcomes, ["accuracy"], 0)


def test_each_value_shows_its_best_setting_with_its_spread(ax):
    assert plot_grid_scores(example(), "shots", ax=ax) is ax
    _, _, (bars,) = ax.containers[0]
    assert np.array(bars.get_segments())[..., 1] == pytest.approx(
        np.array([[0.6, 0.8], [0.9, 0.9]])
    )
    assert words(ax.get_xticklabels()) == ["8", "64"]
    assert sorted(ax.collections[-1].get_offsets()[:, 1]) == pytest.approx([0.1, 0.3, 0.6])
    (baseline,) = (line for line in ax.lines if line.get_label() == "SVC")
    assert baseline.get_ydata() == pytest.approx([0.8, 0.8])


def test_values_stay_text(ax):
    assert words(plot_grid_scores(example(), "ansatz", ax=ax).get_xticklabels()) == ESCAPED


def test_the_ranking_of_a_table_that_the_user_has_sorted(ax):
    plot_grid_scores(example().sort_values("std"), ax=ax)
    assert list(ax.containers[0][0].get_xdata()) == pytest.approx([0.9, 0.7, 0.6, 0.3, 0.1])
    assert [label.split() for label in words(ax.get_yticklabels())[:3]] == [
        ["shots", "ansatz"],
        ["64", ESCAPED[0]],
        ["8", ESCAPED[1]],
    ]


def test_an_unknown_key_is_named(ax):
    with pytest.raises(ConfigError, match="'layers'"):
        plot_grid_scores(example(), "layers", ax=ax)
