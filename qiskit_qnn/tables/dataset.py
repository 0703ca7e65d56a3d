"""A table read for training: its features, and its labels as classes or as numbers to predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MAX_CELLS,
    MISSING_WORDS,
    category_key,
    check_limit,
    counted,
    is_word,
    listed,
    name_key,
    quoted,
)
from qiskit_qnn.tables.columns import Column, NumberStyle, read_feature, reason_to_leave_out
from qiskit_qnn.tables.grid import (
    ColumnChoice,
    Grid,
    find_column,
    name_columns,
    settle_header,
    starts_with_header,
)
from qiskit_qnn.tables.label_files import read_labels
from qiskit_qnn.tables.labels import read_classes, read_measurements, recodes
from qiskit_qnn.tables.preprocessing import TablePreprocessor
from qiskit_qnn.tables.sources import read_grid

TASKS = ("classification", "regression")


@dataclass(frozen=True, eq=False)
class Dataset:
    """The features and labels of a table, without its empty rows.

    ``X`` has floats in the ``numeric`` columns, text in the ``categorical`` ones, and NaN where a
    value is missing. ``layout`` names all the source's columns in order, and ``left_out`` says why
    some of them are no features. ``decimal_marks`` holds the mark of each column that shows one.
    """

    source: str
    task: str
    X: pd.DataFrame
    y: pd.Series
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    layout: tuple[str, ...]
    left_out: Mapping[str, str]
    notes: tuple[str, ...]
    separator: str
    decimal_marks: Mapping[str, str]
    #: Each row's group, if a column was named for that.
    groups: pd.Series | None = None

    def describe(self) -> list[str]:
        """Say what was read, as lines for the user."""
        lines = [f"Read {counted(len(self.X), 'row')} from {self.source}.", *self.notes]
        if self.task == "regression":
            held = f"numbers from {self.y.min():g} to {self.y.max():g}"
        else:
            sizes = self.y.value_counts().sort_index()
            held = f"{len(sizes)} classes: {_with_counts(sizes)}"
        lines.append(f"Label: {listed([self.y.name])}, with {held}")
        for kind, names in (("Numeric", self.numeric), ("Categorical", self.categorical)):
            if names:
                lines.append(f"{kind} features ({len(names)}): {listed(names)}")
        if (missing := self.X.isna().sum()).any():
            lines.append(f"Missing values, to be filled in: {_with_counts(missing[missing > 0])}")
        for reason in dict.fromkeys(self.left_out.values()):
            left_out = listed(name for name, why in self.left_out.items() if why == reason)
            lines.append(f"Left out: {left_out} ({reason})")
        return lines


def read_dataset(
    source: str | Path,
    *,
    target: ColumnChoice | None = None,
    labels: str | Path | None = None,
    features: Sequence[ColumnChoice] | None = None,
    drop: Sequence[ColumnChoice] | None = None,
    groups: ColumnChoice | None = None,
    task: str = "classification",
) -> Dataset:
    """Read a data file, or a bundled set such as ``"iris"``.

    Columns are chosen by name, in any case, or by position from 1. The label is the last column
    unless ``target`` says otherwise, and is in the file ``labels`` if that is given. Identifiers
    and copies of the label are left out unless ``features`` names them. The column ``groups`` is
    read apart, and is no feature.

    Raises ``DataError`` where the table can be read in more than one way.
    """
    if task not in TASKS:
        raise DataError(f"There is no task {task!r}. Choose from {listed(TASKS)}.")
    grid = read_grid(source)
    has_header = grid.header is None and _has_header(grid, None if labels else target)
    grid = settle_header(grid, has_header)
    columns, index = name_columns(grid)
    notes, style, left_out = grid.notes, NumberStyle.of(columns, grid.separator), {}
    if not grid.header:
        last = columns[-2 if grid.label else -1].name
        notes += (f"No header found, so the columns are named {columns[0].name} to {last}.",)
    grouping = None
    if groups is not None:
        grouping = columns[find_column(grid, [column.name for column in columns], groups)]
        left_out[grouping.name] = "it names the groups"
    if labels is None:
        label, label_style = _own_label(grid, columns, target, grouping), style
    else:
        label, label_style, key = read_labels(labels, target, columns, bool(grid.header), index)
        left_out |= {key.name: "it matches the rows to their labels"} if key else {}
        notes += (f"Read the labels from {label.source}.",)
        # The features' file may have a label of its own, whose place this one takes.
        own = {name_key(label.name), name_key(grid.label or label.name)}
        place = next((i for i, c in enumerate(columns) if name_key(c.name) in own), len(columns))
        columns[place : place + 1] = [label]
    layout = tuple(column.name for column in columns)
    chosen = {layout[find_column(grid, layout, choice)] for choice in _as_list(features)}
    dropped = {layout[find_column(grid, layout, choice)] for choice in _as_list(drop)}
    if label.name in chosen | dropped or label is grouping:
        raise DataError(
            f"{label.place} is the label, so --features, --drop and --groups can't name it. "
            "Take it off the list, or name another label with --target."
        )
    y = read_measurements(label, label_style) if task == "regression" else read_classes(label)

    wanted = [c for c in columns if c is not label and c.name not in left_out]
    data = {}
    for column in [c for c in wanted if c.name in chosen] if chosen else wanted:
        # With no header to say otherwise, a first column of 1 to n in any order numbers the rows.
        may_be_shuffled = not grid.header and column is columns[0]
        if column.name in dropped:
            left_out[column.name] = "as asked"
        elif not chosen and (
            reason := reason_to_leave_out(column, may_be_shuffled, column.name in index)
        ):
            left_out[column.name] = reason
        else:
            data[column.name] = read_feature(column, style)
    copies = [name for name in data if recodes(data[name], y, task == "regression")]
    if not chosen and len(copies) < len(data):
        left_out |= dict.fromkeys(copies, "it only repeats the label; --features keeps it")
        data = {name: values for name, values in data.items() if name not in copies}
    if not data:
        reasons = "".join(f", {quoted(n)} is left out ({why})" for n, why in left_out.items())
        raise DataError(
            f"{grid.source} has no features: {quoted(label.name)} is the label{reasons[:300]}. "
            "Add a column, or keep one with --features."
        )
    numeric = tuple(name for name, values in data.items() if values.dtype == float)
    categorical = tuple(name for name, values in data.items() if values.dtype != float)
    width = len(numeric) + sum(data[name].nunique() for name in categorical)
    fix = "Leave out the columns with the most categories, or save a sample of its rows"
    check_limit(grid.source, len(y) * width, MAX_CELLS, "cells once one-hot encoded", fix)

    return Dataset(
        source=grid.source,
        task=task,
        X=pd.DataFrame(data, copy=False),
        y=y,
        numeric=numeric,
        categorical=categorical,
        layout=layout,
        left_out=left_out,
        notes=notes,
        separator=grid.separator,
        decimal_marks=_decimal_marks([c for c in wanted if c.name in numeric], style),
        groups=_read_groups(grouping) if grouping else None,
    )


def preprocessor(dataset: Dataset) -> TablePreprocessor:
    """Make the unfitted step that prepares this data set's rows for a model."""
    label = str(dataset.y.name)
    prepare = TablePreprocessor(dataset.numeric, dataset.categorical, dataset.layout, label)
    prepare._separator, prepare._decimal_marks = dataset.separator, dataset.decimal_marks
    return prepare


def _decimal_marks(columns: Sequence[Column], style: NumberStyle) -> dict[str, str]:
    """List the columns' decimal marks. Whole numbers take that of the others, if they agree."""
    usual = min(style.shown) if len(style.shown) == 1 else None
    marks = {column.name: column.decimal_mark(style) or usual for column in columns}
    return {name: mark for name, mark in marks.items() if mark and style.separator}


def _read_groups(column: Column) -> pd.Series:
    """Read each row's group. Spellings such as ``P1`` and ``p1``, or ``01`` and ``1``, are one."""
    first: dict[str, str] = {}
    for cell in filter(MISSING_WORDS.__contains__, column.counts):
        raise column.error(cell, ", but every row needs a group. Give it a name.")
    return column.cells.map({c: first.setdefault(category_key(c), c) for c in column.counts})


def _own_label(
    grid: Grid, columns: Sequence[Column], target: ColumnChoice | None, grouping: Column | None
) -> Column:
    """Find the label among a table's columns. By default it is the last that names no groups."""
    if len(columns) < 2:
        raise DataError(
            f"{grid.source} has only one column, {quoted(columns[0].cells.iloc[0])} and so on. "
            "Separate the features and the label with commas, semicolons, tabs or spaces, or "
            "give the features' file first and the labels' file with --labels."
        )
    if grid.holds_blocks and target is None:
        raise DataError(
            f"{grid.source} holds images or lists, whose last value is no label. Name the labels' "
            "file with --labels, or their column with --target."
        )
    target = grid.label if target is None else target
    if target is None:
        return columns[-2 if columns[-1] is grouping else -1]
    return columns[find_column(grid, [column.name for column in columns], target)]


def _has_header(grid: Grid, target: ColumnChoice | None) -> bool:
    """Whether the first row looks like names, or the user calls the label by a word in it."""
    first, *body = grid.top
    named = [cell for cell in first if is_word(cell) and name_key(cell) == name_key(str(target))]
    if target is not None and named and not any(named[0] in row for row in body):
        return True
    return starts_with_header(grid.top)


def _as_list(choices: Sequence[ColumnChoice] | None) -> Sequence[ColumnChoice]:
    """Take a lone name as a list of one, and None as an empty list."""
    return [choices] if isinstance(choices, str) else [] if choices is None else choices


def _with_counts(counts: pd.Series) -> str:
    """List the first few names, each with its count, for a message."""
    shown = ", ".join(f"{listed([name])} ({count:,})" for name, count in counts.head(12).items())
    return shown + (f" and {len(counts) - 12:,} more" if len(counts) > 12 else "")
