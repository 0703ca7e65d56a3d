"""Predictions against the truth. They are passed in, so drawing them costs nothing."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator
from numpy.typing import ArrayLike
from sklearn.metrics import ConfusionMatrixDisplay, PredictionErrorDisplay, r2_score
from sklearn.utils.multiclass import unique_labels

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.classifier import plain_labels
from qiskit_qnn.plots.canvas import GREY, axes, name_ticks, tidy

_MOST_CLASSES_WITH_COUNTS = 20


def plot_confusion_matrix(y_true: ArrayLike, y_pred: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot how many rows of each class were given each label.

    Parameters
    ----------
    y_true : array-like
        The true labels, plain or one-hot.
    y_pred : array-like
        The predicted labels, plain or one-hot.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from qiskit_qnn import plots
    >>> plots.plot_confusion_matrix(["a", "a", "b", "b"], ["a", "b", "b", "b"]).get_title()
    '3 of 4 right (75.0%)'
    """
    truth, predicted = np.asarray(plain_labels(y_true)), np.asarray(plain_labels(y_pred))
    names = unique_labels(truth, predicted).tolist()
    ax = axes(ax)
    display = ConfusionMatrixDisplay.from_predictions(
        truth,
        predicted,
        include_values=len(names) <= _MOST_CLASSES_WITH_COUNTS,
        values_format="d",
        text_kw={"fontsize": min(12, 100 / len(names))},
        cmap="Blues",
        colorbar=len(names) > _MOST_CLASSES_WITH_COUNTS,
        ax=ax,
    )
    name_ticks(ax.xaxis, names)
    name_ticks(ax.yaxis, names)
    counts = display.confusion_matrix
    ax.set_title(
        f"{counts.trace():,} of {counts.sum():,} right ({counts.trace() / counts.sum():.1%})"
    )
    return ax


def plot_predictions(
    y_true: ArrayLike, y_pred: ArrayLike, *, target: int = 0, ax: Axes | None = None
) -> Axes:
    """Plot a regressor's predictions against the true values.

    Parameters
    ----------
    y_true : array-like of shape (rows,) or (rows, targets)
        The true values.
    y_pred : array-like of the same shape
        The predictions.
    target : int, default=0
        Which column to show, where there are several targets.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from qiskit_qnn import plots
    >>> plots.plot_predictions([1.0, 2.0, 3.0], [1.1, 2.0, 2.9]).get_title()
    'R² = 0.990'
    """
    truth, predicted = (np.asarray(y, dtype=float) for y in (y_true, y_pred))
    truth, predicted = truth.reshape(len(truth), -1), predicted.reshape(len(predicted), -1)
    if target not in range(truth.shape[1]):
        raise ConfigError(f"target must be from 0 to {truth.shape[1] - 1}, not {target!r}.")
    ax = axes(ax)
    PredictionErrorDisplay.from_predictions(
        truth[:, target],
        predicted[:, target],
        kind="actual_vs_predicted",
        subsample=5000,
        random_state=0,
        scatter_kwargs={"s": 18, "alpha": 0.6, "linewidths": 0, "clip_on": False},
        line_kwargs={"color": GREY},
        ax=ax,
    )
    ax.xaxis.set_major_locator(AutoLocator())
    ax.yaxis.set_major_locator(AutoLocator())
    score = r2_score(truth[:, target], predicted[:, target])
    which = f"Target {target}: " if truth.shape[1] > 1 else ""
    ax.set(xlabel="Predicted", ylabel="True", title=f"{which}R² = {score:.3f}")
    tidy(ax)
    return ax
