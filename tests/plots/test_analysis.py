"""The analyses' pictures show the figures that the functions give."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit.library import real_amplitudes

from qiskit_qnn import analysis, plots

CIRCUIT, KEYWORDS = real_amplitudes(3, reps=1), {"samples": 200, "random_state": 0}


def test_variances_by_width_share_axes():
    expected = analysis.gradient_variance(real_amplitudes, widths=[2, 3], **KEYWORDS)
    ax = plots.plot_gradient_variance(real_amplitudes, widths=[2, 3], **KEYWORDS)
    plots.plot_gradient_variance(pd.Series({2: 0.4, 3: 0.1, 4: 0.0}), label="mine", ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), expected)
    assert ax.get_yscale() == "log"
    assert ax.get_legend().get_texts()[1].get_text() == "mine: × 0.25 for each qubit"


def test_one_circuit_has_a_bar_for_each_weight():
    heights = [
        bar.get_height() for bar in plots.plot_gradient_variance(CIRCUIT, **KEYWORDS).patches
    ]
    expected = [analysis.gradient_variance(CIRCUIT, parameter=k, **KEYWORDS) for k in range(6)]
    assert_allclose(heights, expected)


def test_expressibility_beside_haar():
    ax = plots.plot_expressibility(CIRCUIT, **KEYWORDS)
    assert f"{analysis.expressibility(CIRCUIT, **KEYWORDS):.3g}" in ax.get_title()
    for steps in ax.patches:
        assert steps.get_data().values.sum() == pytest.approx(1)


def test_entanglement_beside_haar():
    own, haar = plots.plot_entangling_capability(CIRCUIT, **KEYWORDS).lines
    assert own.get_xdata()[0] == analysis.entangling_capability(CIRCUIT, **KEYWORDS)
    assert haar.get_xdata()[0] == pytest.approx(6 / 9)


def test_one_chosen_weight_has_the_only_bar():
    ax = plots.plot_gradient_variance(CIRCUIT, parameter="θ[4]", **KEYWORDS)
    expected = analysis.gradient_variance(CIRCUIT, parameter=4, **KEYWORDS)
    assert [bar.get_height() for bar in ax.patches] == [expected]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["θ[4]"]
