"""A grid's results as a DataFrame, and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qiskit_qnn.experiments.fold_fits import Outcome
from qiskit_qnn.text_tables import table_lines

#: The ``model`` of the rows that are no baselines.
QUANTUM = "QNN"
_RESULTS = ("mean", "std", "seconds", "shots", "scores", "error")
_LONGEST_LABEL = 48


def make_table(
    labels: Sequence[tuple[str, Mapping[str, Any]]],
    outcomes: Mapping[int, Sequence[Outcome]],
    metrics: Sequence[str],
    seed: int,
) -> pd.DataFrame:
    """Build ``crossval``'s result from each row's model and setting, and its folds' outcomes."""
    by_row = [outcomes[row] for row in range(len(labels))]
    failed = (np.nan,) * len(metrics)
    by_metric = np.array([[fold.scores or failed for fold in folds] for folds in by_row])
    scores = by_metric[:, :, 0]
    errors = [next((fold.error for fold in folds if fold.error), None) for folds in by_row]
    # As objects, or the baselines' gaps would turn integers into floats.
    settings = {
        f"param_{key}" if key in _RESULTS else key: pd.Series(
            [values.get(key) for _, values in labels], dtype=object
        )
        for key in labels[0][1]
    }
    table = pd.DataFrame(
        {
            "model": [model for model, _ in labels],
            **settings,
            "mean": scores.mean(axis=1),
            "std": scores.std(axis=1),
            "seconds": [sum(fold.seconds for fold in folds) for folds in by_row],
            "shots": [sum(fold.shots for fold in folds) for folds in by_row],
            "scores": scores.tolist(),
            "error": pd.Series(errors, dtype=object),
        }
    )
    for place, name in enumerate(metrics if len(metrics) > 1 else ()):
        own = by_metric[:, :, place]
        table[f"mean_{name}"], table[f"std_{name}"] = own.mean(axis=1), own.std(axis=1)
        table[f"scores_{name}"] = own.tolist()
    table.attrs.update(metric=metrics[0], seed=seed)
    return table


def metric_of(table: pd.DataFrame) -> str:
    """Return the name of the score that ranks the table."""
    return str(table.attrs.get("metric", "score"))


def setting_labels(table: pd.DataFrame) -> dict[str, list[str]]:
    """By the grid's key, each row's value in a few words. A baseline's is empty."""
    is_quantum = (table["model"] == QUANTUM).tolist()
    keys = table.loc[:, "model":"mean"].columns[1:-1]
    labels = {}
    for key in keys:
        pairs = zip(_distinct_labels(table[key].tolist()), is_quantum, strict=True)
        labels[key] = [label if quantum else "" for label, quantum in pairs]
    return labels


def varied_keys(table: pd.DataFrame) -> list[str]:
    """The keys in which the settings that have a score differ."""
    labels = setting_labels(table[table["mean"].notna() & (table["model"] == QUANTUM)])
    return [key for key, cells in labels.items() if len(set(cells)) > 1]


def _distinct_labels(values: Sequence[object]) -> list[str]:
    """Label each value. Those that differ but read alike, as two circuits may, are numbered."""
    seen: dict[str, list[str]] = {}
    labels = []
    for value in values:
        label = " ".join(_label(value).split())
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL - 1]}…"
        alike, content = seen.setdefault(label, []), repr(value)
        if content not in alike:
            alike.append(content)
        labels.append(f"{label} #{number + 1}" if (number := alike.index(content)) else label)
    return labels


def _label(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(str(v) if k == "kind" else f"{k}={_label(v)}" for k, v in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_label, value))})"
    if isinstance(value, float):
        return f"{value:g}"
    return str(getattr(value, "name", getattr(value, "__name__", value)))


def best_rows(table: pd.DataFrame) -> list[bool]:
    """Mark the settings with the highest mean. The baselines don't compete."""
    means = table["mean"].where(table["model"] == QUANTUM).round(12)
    return [bool(is_best) for is_best in means == means.max()]


def text_columns(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the cells as text, by heading: the model, its settings, and then the figures."""
    suffixes = {name.removeprefix("mean_"): name[4:] for name in table if name.startswith("mean_")}
    columns = {"model": table["model"].tolist(), **setting_labels(table)}
    for metric, suffix in (suffixes or {metric_of(table): ""}).items():
        spreads = zip(table[f"mean{suffix}"], table[f"std{suffix}"], strict=True)
        columns[metric] = ["failed" if np.isnan(m) else f"{m:.3f} ± {s:.3f}" for m, s in spreads]
    columns["time"] = [f"{seconds:,.2f} s" for seconds in table["seconds"]]
    if table["shots"].any():
        columns["shots used" if "shots" in columns else "shots"] = [
            f"{n:,}" for n in table["shots"]
        ]
    return columns


def count_labels(table: pd.DataFrame) -> int:
    """How many of ``text_columns`` come before the figures."""
    return 1 + len(setting_labels(table))


def format_table(table: pd.DataFrame) -> str:
    """Lay out the result of ``crossval`` as aligned text.

    Parameters
    ----------
    table : DataFrame
        What ``crossval`` returned, or some of its rows.

    Returns
    -------
    str
        A heading, and a line for each row. The best setting is marked, and the line of a failed
        one ends in its error.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier, crossval
    >>> from qiskit_qnn.experiments import format_table
    >>> X, y = make_moons(40, random_state=0)
    >>> table = crossval(QNNClassifier(backend="exact"), X, y, folds=2, baselines=False)
    >>> print(format_table(table))  # doctest: +ELLIPSIS +NORMALIZE_WHITESPACE
    model  accuracy   time
    QNN    ... ± ...  ... s  * best
    """
    columns = [[heading, *cells] for heading, cells in text_columns(table).items()]
    lines = table_lines(list(zip(*columns, strict=True)), count_labels(table))
    notes = [
        error if isinstance(error, str) else "* best" if is_best else ""
        for error, is_best in zip(table["error"], best_rows(table), strict=True)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(lines, ["", *notes], strict=True))
