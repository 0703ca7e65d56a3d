import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from sklearn.exceptions import NotFittedError

from qiskit_qnn import plots, textbook_classifier
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run
from tests.experiments.test_crossval import X, quick, y

AWKWARD = [r"$\nope{$", "<script>", "_hidden"]
ESCAPED = [r"\$\nope{\$", "<script>", "_hidden"]
GUADALUPE = {"kind": "aer", "device": "fake_guadalupe"}


def words(texts):
    return [text.get_text() for text in texts]


def test_curves_follow_the_history(ax):
    model = quick(backend="sampled", validation_fraction=0.2).fit(X, y)
    assert plots.plot_learning_curve(model, against="shots", ax=ax) is ax
    training, validation = ax.lines
    assert training.get_xdata()[-1] == model.usage_.shots
    assert list(training.get_ydata()) == [record["loss"] for record in model.history_]
    assert list(validation.get_ydata()) == [record["validation_loss"] for record in model.history_]
    ax.clear()
    (scores,) = plots.plot_learning_curve(model, show="score", ax=ax).lines
    assert scores.get_xydata().tolist() == [
        [record["step"], record["validation_score"]] for record in model.history_
    ]


def test_a_fine_tuned_models_curve_by_shots_leaves_out_its_exact_steps(ax):
    model = quick().fit(X, y).set_params(backend="sampled", warm_start=True, max_steps=3).fit(X, y)
    (training,) = plots.plot_learning_curve(model, against="shots", ax=ax).lines
    assert list(training.get_ydata()) == [record["loss"] for record in model.history_[-3:]]


@pytest.mark.parametrize(
    ("options", "note"), [({"against": "shots"}, "no shots"), ({"show": "score"}, "No rows")]
)
def test_an_empty_curve_says_why(ax, options, note):
    plots.plot_learning_curve(quick(validation_fraction=0).fit(X, y), ax=ax, **options)
    assert not ax.lines and note in ax.texts[0].get_text()


@pytest.mark.parametrize("n_features", [1, 4, 60])
def test_sums_over_features_get_short_names(ax, n_features):
    rows = np.random.default_rng(0).random((len(y), n_features))
    model = quick(n_layers=2).fit(rows, y)
    before = model.circuit_
    plots.plot_circuit(model, ax=ax)
    assert sum("θ" in text for text in words(ax.texts)) == 4
    assert max(map(len, words(ax.texts))) < 20
    assert model.circuit_ == before


def test_the_textbook_circuit_shows_every_parameter_on_a_figure_of_its_own():
    model = textbook_classifier(backend="exact", epochs=1).fit(X, y)
    ax = plots.plot_circuit(model)
    pyplot.close(ax.figure)
    shown = {text.strip("$") for text in words(ax.texts)}
    assert {parameter.name for parameter in model.circuit_.parameters} <= shown


def test_the_confusion_matrix_keeps_labels_as_text(ax):
    truth, predicted = np.array(AWKWARD)[[0, 0, 1, 2]], np.array(AWKWARD)[[0, 1, 1, 2]]
    plots.plot_confusion_matrix(truth, predicted, ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 1]]
    assert words(ax.get_xticklabels()) == words(ax.get_yticklabels()) == ESCAPED
    assert ax.get_title() == "3 of 4 right (75.0%)"


def test_predictions_are_set_against_the_chosen_target(ax):
    plots.plot_predictions([[0, 1], [0, 3]], [[9, 1], [9, 2]], target=1, ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[1, 1], [2, 3]]
    assert ax.get_title() == "Target 1: R² = 0.500"


def test_the_map_colours_the_tiles_and_lays_couplers_out_evenly(ax):
    model = quick(n_qubits=4).fit(X, y)
    plots.plot_device(model, backend=GUADALUPE, ax=ax)
    program = model._to_saved().fitted.setup.architecture.model.lowered.program
    sampler = resolve_backend(GUADALUPE).compile(program, Run()).sampler
    qubits = ax.collections[-1]
    by_colour = {}
    for qubit, colour in enumerate(qubits.get_facecolors().tolist()):
        by_colour.setdefault(tuple(colour), set()).add(qubit)
    idle = set(range(16)).difference(*sampler.tiles)
    assert {*map(frozenset, by_colour.values())} == {*map(frozenset, [idle, *sampler.tiles])}
    places = np.asarray(qubits.get_offsets())
    coupled = set(sampler.device.target.build_coupling_map())
    for a, b in zip(*np.triu_indices(16, 1), strict=True):
        assert (np.linalg.norm(places[a] - places[b]) < 1.25) == ((a, b) in coupled)


def test_mistakes_are_named(ax):
    with pytest.raises(NotFittedError):
        plots.plot_circuit(quick(), ax=ax)
    with pytest.raises(ConfigError, match="no device"):
        plots.plot_device(quick().fit(X, y), ax=ax)
    with pytest.raises(ConfigError, match="against"):
        plots.plot_learning_curve(quick().fit(X, y), against="epochs", ax=ax)


@pytest.mark.slow
def test_importing_leaves_matplotlibs_backend_alone():
    script = """
import sys, matplotlib
matplotlib.use("svg")
import qiskit_qnn.plots, qiskit_qnn.cli.report
assert matplotlib.get_backend() == "svg" and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
