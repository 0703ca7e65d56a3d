"""What a model answers across the plane of two features."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray
from sklearn.base import is_classifier
from sklearn.inspection import DecisionBoundaryDisplay

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError
from qiskit_qnn.estimators.labels import plain_labels
from qiskit_qnn.plots.canvas import Model, axes, colours, name_ticks, short_label
from qiskit_qnn.plots.slices import Slicer, Sweep

# The mesh is as fine as this many amplitudes, and this many cells of a table, allow.
_AMPLITUDES, _CELLS = 2**24, 2**22
_COARSEST, _FINEST = 24, 200
_MOST_POINTS = 2000
_MOST_IN_LEGEND = 15


def plot_decision_boundary(
    model: Model,
    X: Any,
    y: ArrayLike | None = None,
    *,
    features: Sequence[Hashable] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predicted class, or a regressor's first target, across two features.

    The other features stay at their median or commonest value. The picture is computed on the
    exact simulator, whatever the model's backend.

    Parameters
    ----------
    model : QNNClassifier, QNNRegressor or Pipeline
        A fitted estimator, or a pipeline that ends in one.
    X : array-like or DataFrame of shape (rows, features)
        Rows as the model takes them. They set the range of each axis.
    y : array-like, optional
        Their labels or targets. With these, the rows are drawn on top as dots.
    features : pair of str or int, optional
        The two columns, by name or position. By default, those that move the answer most.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier, plots
    >>> X, y = make_moons(30, random_state=0)
    >>> model = QNNClassifier(n_qubits=2, n_layers=2, backend="exact", random_state=0).fit(X, y)
    >>> plots.plot_decision_boundary(model, X, y).get_title()
    "Decision boundary, computed on 'exact'"
    """
    slicer = Slicer(model, X)
    qnn, frame = slicer.qnn, slicer.frame
    y = plain_labels(y) if is_classifier(qnn) else y
    if y is not None and len(np.asarray(y)) != len(frame):
        raise DataError(f"X has {len(frame)} rows, but y has {len(np.asarray(y))}.")
    first, second = slicer.most_influential() if features is None else slicer.find(features)
    n_cells = min(_AMPLITUDES // (len(qnn.weights_) << qnn.n_qubits_), _CELLS // frame.shape[1])
    points = min(max(math.isqrt(n_cells), _COARSEST), _FINEST)
    across, up = (Sweep.of(frame.iloc[:, place], points) for place in (first, second))
    values = [mesh.ravel() for mesh in np.meshgrid(across.values, up.values)]
    answers = qnn.predict(slicer.rows({first: values[0], second: values[1]}))
    answers = plain_labels(answers) if is_classifier(qnn) else answers

    ax = axes(ax)
    mesh = np.meshgrid(across.places, up.places)
    rng = np.random.default_rng(0)
    shown = rng.permutation(len(frame))[: 0 if y is None else _MOST_POINTS]
    spots = np.column_stack([across.place_rows(rng), up.place_rows(rng)])[shown]
    truth = answers[:0] if y is None else np.asarray(y)[shown]
    if is_classifier(qnn):
        _draw_classes(ax, mesh, qnn.classes_, answers, spots, truth.ravel())
    else:
        _draw_values(ax, mesh, answers, spots, truth)

    for axis, sweep in ((ax.xaxis, across), (ax.yaxis, up)):
        name = sweep.column.name
        axis.set_label_text(short_label(name if isinstance(name, str) else f"Feature {name}", 48))
        if not sweep.is_continuous:
            name_ticks(axis, sweep.values.tolist())
    title = f"{'Decision boundary' if is_classifier(qnn) else 'Prediction'}, computed on 'exact'"
    if others := frame.shape[1] - 2:
        held = "feature at its typical value" if others == 1 else "features at typical values"
        title += f"\nwith {others} other {held}"
    if categories := slicer.held_categories(varied=(first, second)):
        title += f"\n{short_label(', '.join(categories), 56)}"
    ax.set_title(title, fontsize="medium" if others else None)
    return ax


def _draw_classes(
    ax: Axes,
    mesh: Sequence[Floats],
    classes: NDArray[Any],
    answers: NDArray[Any],
    spots: Floats,
    truth: NDArray[Any],
) -> None:
    palette = colours(len(classes))
    pale = [tuple(0.25 * colour + 0.75) for colour in palette]
    response = np.searchsorted(classes, answers).reshape(mesh[0].shape)
    display = DecisionBoundaryDisplay(
        xx0=mesh[0], xx1=mesh[1], n_classes=len(classes), response=response, multiclass_colors=pale
    )
    binary = {"cmap": ListedColormap(pale)} if len(classes) == 2 else {}
    display.plot("pcolormesh", ax=ax, vmin=-0.5, vmax=len(classes) - 0.5, rasterized=True, **binary)
    # In one shuffled scatter, so that no class hides the others. An unseen class is black.
    fills = np.vstack([palette, [0, 0, 0, 1]])[pd.Index(classes).get_indexer(truth)]
    ax.scatter(spots[:, 0], spots[:, 1], c=fills, **_dot_style(len(spots)))
    if len(classes) <= _MOST_IN_LEGEND:
        keys = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette]
        names = [short_label(label, 20) for label in classes]
        ax.legend(
            keys, names, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1
        )


def _draw_values(
    ax: Axes, mesh: Sequence[Floats], answers: Floats, spots: Floats, truth: NDArray[Any]
) -> None:
    surface, dots = (np.asarray(v if v.ndim == 1 else v[:, 0], float) for v in (answers, truth))
    norm = Normalize()
    norm.autoscale(np.concatenate([surface, dots]))
    drawn = ax.pcolormesh(*mesh, surface.reshape(mesh[0].shape), norm=norm, rasterized=True)
    ax.scatter(spots[:, 0], spots[:, 1], c=dots, norm=norm, **_dot_style(len(spots)))
    ax.figure.colorbar(drawn, ax=ax, label="Predicted (background) and true (dots)")


def _dot_style(n_dots: int) -> dict[str, Any]:
    return {"s": 26 if n_dots <= 400 else 14, "edgecolors": "white", "linewidths": 0.5}
