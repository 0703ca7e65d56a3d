"""What the pictures share: their axes, their colours, and users' text."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from qiskit_qnn.arrays import Floats
from qiskit_qnn.estimators.base import BaseQNN, split_pipeline

Model: TypeAlias = BaseQNN | Pipeline

SIZE = (6.4, 4.4)
GREY = "#6b7280"
_MOST_TICKS, _MOST_SLANTED = 20, 10
_LETTERS_ACROSS = 40


def axes(ax: Axes | None, size: tuple[float, float] = SIZE) -> Axes:
    """Return ``ax``, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def fitted_qnn(model: Model) -> BaseQNN:
    """Return the estimator itself or the last step of a pipeline, and check that it is fitted."""
    qnn = split_pipeline(model)[1]
    check_is_fitted(qnn)
    return qnn


def short_label(text: object, longest: int = 32) -> str:
    """Make a label of a user's text: on one line, cut in the middle if long, and not as maths."""
    line = " ".join(str(text).split())
    if len(line) > longest:
        line = f"{line[: longest // 2]}…{line[1 - longest // 2 :]}"
    return escape_maths(line)


def escape_maths(text: str) -> str:
    """Keep Matplotlib from reading text between dollar signs as maths."""
    return text.replace("$", r"\$")


def colours(count: int) -> Floats:
    """Return that many different colours, as RGBA rows."""
    if count <= 10:
        return np.asarray(colormaps["tab10"](np.arange(count)))
    # Neighbours in the order are far apart in hue.
    return np.asarray(colormaps["turbo"](0.05 + 0.9 * (np.arange(count) * 0.618034 % 1)))


def tidy(ax: Axes) -> None:
    """Give the axes a light grid, and no frame at the top or the right."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)


def show_message(ax: Axes, words: str) -> Axes:
    """Show a sentence in place of a picture that would be empty."""
    ax.set_axis_off()
    ax.text(0.5, 0.5, words, ha="center", va="center", color=GREY, transform=ax.transAxes)
    return ax


def name_ticks(axis: Axis, names: Sequence[object]) -> None:
    """Put users' names at 0, 1, 2, …, thinned out or slanted where they would overlap."""
    stride = math.ceil(len(names) / _MOST_TICKS)
    shown = [short_label(name) for name in names[::stride]]
    is_crowded = isinstance(axis, XAxis) and len(shown) * max(map(len, shown)) > _LETTERS_ACROSS
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    if len(shown) > _MOST_SLANTED:
        slant = {"rotation": 90}
    axis.set_ticks(range(0, len(names), stride), shown, **(slant if is_crowded else {}))
