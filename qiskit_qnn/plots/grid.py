"""A grid's scores, beside the classical baselines'."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.experiments.table import QUANTUM, metric_of, setting_labels, varied_keys
from qiskit_qnn.plots.canvas import (
    SIZE,
    axes,
    escape_maths,
    name_ticks,
    short_label,
    show_message,
    tidy,
)

_MOST_RANKED = 40
_BASELINE_STYLES = (("C1", "--"), ("C2", ":"), ("C7", "-"), ("C4", "-."), ("C3", "--"))


def plot_grid_scores(table: pd.DataFrame, by: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the mean scores from ``crossval``, with a standard deviation to each side.

    The baselines are drawn as lines.

    Parameters
    ----------
    table : DataFrame
        What ``crossval`` returned.
    by : str, optional
        One of the grid's keys. The picture then shows the best setting for each of its values,
        and the others as dots. By default, it ranks the settings.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier, crossval, plots
    >>> X, y = make_moons(40, random_state=0)
    >>> table = crossval(QNNClassifier(backend="exact"), X, y, {"n_layers": [1, 2]}, folds=2)
    >>> plots.plot_grid_scores(table, by="n_layers").get_title()
    'Scores by n_layers'
    """
    table = table.reset_index(drop=True)
    labels = setting_labels(table)
    key = f"param_{by}" if f"param_{by}" in labels else by
    if key is not None and key not in labels:
        raise ConfigError(f"by must be one of the grid's keys, {list(labels)}, not {by!r}.")
    ax = axes(ax, ranking_size(table) if key is None else SIZE)
    scored = table.dropna(subset="mean")
    settings, baselines = scored[scored["model"] == QUANTUM], scored[scored["model"] != QUANTUM]
    if settings.empty:
        return show_message(ax, "No setting has a score.")
    metric = short_label(metric_of(table))
    score = f"{metric[0].upper()}{metric[1:]}, mean ± s.d. over the folds"
    if key is None:
        _rank(ax, settings, labels)
        ax.set_xlabel(score)
    else:
        _compare(ax, settings, [labels[key][row] for row in settings.index])
        name = short_label(key.removeprefix("param_"))
        ax.set(xlabel=name, ylabel=score, title=f"Scores by {name}")
    line, band = (ax.axvline, ax.axvspan) if key is None else (ax.axhline, ax.axhspan)
    rows = zip(baselines["model"], baselines["mean"], baselines["std"], strict=True)
    for (model, mean, std), (colour, dashes) in zip(rows, cycle(_BASELINE_STYLES)):
        line(mean, color=colour, linestyle=dashes, label=short_label(model), zorder=1)
        band(mean - std, mean + std, color=colour, alpha=0.1, linewidth=0, zorder=0)
    ax.use_sticky_edges = False
    tidy(ax)
    # Below the axis's label, where it can cover no score.
    below = ax.transAxes + ScaledTranslation(0, -_depth_of_x_axis(ax), ax.figure.dpi_scale_trans)
    ax.legend(
        frameon=False,
        ncols=4,
        fontsize="small",
        columnspacing=1.2,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
    )
    return ax


def ranking_size(table: pd.DataFrame) -> tuple[float, float]:
    """A figure's inches for the ranking of this table."""
    return 10.0, 1.8 + 0.22 * min(int((table["model"] == QUANTUM).sum()), _MOST_RANKED)


def _depth_of_x_axis(ax: Axes) -> float:
    box = ax.xaxis.get_tightbbox()
    return 0.0 if box is None else (ax.bbox.y0 - box.y0) / ax.figure.dpi


def _rank(ax: Axes, settings: pd.DataFrame, labels: dict[str, list[str]]) -> None:
    best = settings.sort_values("mean", ascending=False, kind="stable").head(_MOST_RANKED)
    # The labels form a small table, under a row of headings.
    columns = [
        [key.removeprefix("param_"), *(labels[key][row] for row in best.index)]
        for key in varied_keys(settings) or labels
    ]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    names = ["  ".join(cells) for cells in zip(*padded, strict=True)] or ["", QUANTUM]
    places = range(len(best))
    ax.errorbar(best["mean"], places, xerr=best["std"], fmt="o", capsize=2, ms=5, label=QUANTUM)
    ticks = [escape_maths(name) for name in names]
    ax.set_yticks(range(-1, len(ticks) - 1), ticks, fontsize="small", family="monospace")
    ax.get_yticklabels()[0].set_fontweight("bold")
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(best) - 0.4, -1)
    if len(best) < len(settings):
        ax.set_title(f"The best {len(best)} of {len(settings):,} settings")
    elif len(best) > 1:
        ax.set_title("The settings, best first")


def _compare(ax: Axes, settings: pd.DataFrame, labels: list[str]) -> None:
    values = list(dict.fromkeys(labels))
    places = pd.Series([values.index(label) for label in labels], settings.index)
    best = settings.loc[settings["mean"].groupby(places).idxmax()]
    others = settings.drop(best.index)
    ax.errorbar(
        range(len(values)),
        best["mean"],
        yerr=best["std"],
        fmt="o",
        capsize=4,
        zorder=3,
        label=QUANTUM if others.empty else "best setting",
    )
    if not others.empty:
        beside = places[others.index]
        shifts = 0.08 + 0.16 * (beside.groupby(beside).cumcount() * 0.618034 % 1)
        ax.scatter(
            beside + shifts, others["mean"], s=12, alpha=0.45, linewidths=0, label="other settings"
        )
    name_ticks(ax.xaxis, values)
    ax.set_xlim(-0.5, len(values) - 0.5)
