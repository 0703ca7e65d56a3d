"""Learning curves."""

from typing import Literal

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator
from sklearn.base import is_classifier

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.plots.canvas import Model, axes, fitted_qnn, show_message, tidy

# A batch's loss is noisy, so a long run's is averaged over about this share of its steps.
_SMOOTHING = 0.04
_FEW_STEPS = 40


def plot_learning_curve(
    model: Model,
    *,
    against: Literal["steps", "shots"] = "steps",
    show: Literal["loss", "score"] = "loss",
    ax: Axes | None = None,
) -> Axes:
    """Plot how the loss, or the validation score, changed during training.

    Parameters
    ----------
    model : QNNClassifier, QNNRegressor or Pipeline
        A fitted estimator, or a pipeline that ends in one.
    against : {"steps", "shots"}, default="steps"
        What the horizontal axis counts: the steps taken, or the shots spent.
    show : {"loss", "score"}, default="loss"
        The training and validation loss, or the validation score. Validation needs a fit with a
        ``validation_fraction``.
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
    >>> plots.plot_learning_curve(model).get_title()
    'Loss against steps'
    """
    if against not in ("steps", "shots"):
        raise ConfigError(f"against must be 'steps' or 'shots', not {against!r}.")
    if show not in ("loss", "score"):
        raise ConfigError(f"show must be 'loss' or 'score', not {show!r}.")
    qnn = fitted_qnn(model)
    ax = axes(ax)
    columns = ["step", "shots", "loss", "validation_loss", "validation_score"]
    history = pd.DataFrame(qnn.history_, columns=columns, dtype=float)
    history.index = history["step"] if against == "steps" else history["shots"].cumsum()
    if against == "shots":
        history = history[history["shots"] > 0]  # Steps on an exact backend have no place here.
        if history.empty:
            return show_message(ax, "This model was trained exactly, with no shots.")
    validated = history.dropna(subset="validation_score")
    if show == "score" and validated.empty:
        return show_message(ax, "No rows were held out to validate on: set validation_fraction.")

    marker = "." if len(history) <= _FEW_STEPS else ""
    if show == "score":
        ax.plot(validated["validation_score"], color="C1", marker=marker)
        ax.set_ylabel(_score_name(qnn))
    else:
        _draw_loss(ax, history["loss"], marker)
        if not validated.empty:
            ax.plot(validated["validation_loss"], color="C1", marker=marker, label="validation")
        ax.set_ylabel("Loss")
        ax.set_ylim(bottom=0)
        ax.legend(frameon=False, loc="upper right")
    ax.set_xlabel("Step" if against == "steps" else "Shots spent")
    ax.set_title(f"{'Loss' if show == 'loss' else 'Validation score'} against {against}")
    ax.set_xlim(left=0)
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    if against == "shots":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(ax)
    return ax


def _draw_loss(ax: Axes, loss: pd.Series, marker: str) -> None:
    window = round(_SMOOTHING * len(loss))
    if window < 3:
        ax.plot(loss, color="C0", marker=marker, label="training batch")
        return
    ax.plot(loss, color="C0", alpha=0.25, linewidth=0.8, label="training batch")
    smooth = loss.rolling(window, center=True).mean()
    ax.plot(smooth, color="C0", label=f"mean of {window} batches")


def _score_name(qnn: BaseQNN) -> str:
    if not is_classifier(qnn):
        return "Validation R²"
    return "Validation accuracy" if len(qnn.weights_) == 1 else "Mean accuracy of the binary models"
