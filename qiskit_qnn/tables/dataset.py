"""A table read for training: its features, and its labels as classes or as numbers to predict."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MAX_CATEGORIES,
    MAX_CELLS,
    MISSING_NUMBERS,
    as_number,
    check_limit,
    counted,
    is_word,
    listed,
    name_key,
    quoted,
)
from qiskit_qnn.tables.columns import Column, holds_numbers, read_feature, reason_to_leave_out
from qiskit_qnn.tables.grid import Grid, settle_header, starts_with_header
from qiskit_qnn.tables.preprocessing import TablePreprocessor, match_by_name
from qiskit_qnn.tables.sources import read_grid

TASKS = ("classification", "regression")

ColumnChoice = str | int


@dataclass(frozen=True, eq=False)
class Dataset:
    """The features and labels of a table, without its empty rows.

    ``X`` has floats in the ``numeric`` columns, text in the ``categorical`` ones, and NaN where a
    value is missing. ``layout`` names all the source's columns in order, and ``left_out`` says why
    some of them are no features.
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
    features: Sequence[ColumnChoice] | None = None,
    drop: Sequence[ColumnChoice] | None = None,
    task: str = "classification",
) -> Dataset:
    """Read a file of text, Excel, Parquet, ARFF or NumPy, or a bundled set such as ``"iris"``.

    Columns are chosen by name, in any case, or by position from 1. The label is the last column
    unless ``target`` says otherwise. Identifiers are left out unless ``features`` names them.
    Raises ``DataError`` where the table can be read in more than one way.
    """
    if task not in TASKS:
        raise DataError(f"There is no task {task!r}. Choose from {listed(TASKS)}.")
    grid = read_grid(source)
    grid = settle_header(grid, grid.header is None and _has_header(grid, target))
    columns, index = _name_columns(grid)
    layout = tuple(column.name for column in columns)

    target = grid.label if target is None else target
    label = columns[-1 if target is None else _find(grid, layout, target)]
    chosen = {layout[_find(grid, layout, choice)] for choice in _as_list(features)}
    dropped = {layout[_find(grid, layout, choice)] for choice in _as_list(drop)}
    if label.name in chosen | dropped:
        raise DataError(
            f"{label.place} is the label, so --features and --drop can't name it. "
            "Take it off the list, or name another label with --target."
        )
    if task == "regression":
        y = _read_measurements(label, columns, grid.separator)
    else:
        y = _read_classes(label)

    data, left_out = {}, {}
    for column in columns:
        if column is label or (chosen and column.name not in chosen):
            continue
        # With no header to say otherwise, a first column of 1 to n in any order numbers the rows.
        may_be_shuffled = not grid.header and column is columns[0]
        if column.name in dropped:
            left_out[column.name] = "as asked"
        elif not chosen and (
            reason := reason_to_leave_out(column, may_be_shuffled, column.name in index)
        ):
            left_out[column.name] = reason
        else:
            data[column.name] = read_feature(column, columns, grid.separator)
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

    notes = grid.notes
    if not grid.header:
        last = layout[-2 if grid.label else -1]
        notes += (f"No header found, so the columns are named {layout[0]} to {last}.",)
    X = pd.DataFrame(data, copy=False)
    return Dataset(grid.source, task, X, y, numeric, categorical, layout, left_out, notes)


def preprocessor(dataset: Dataset) -> TablePreprocessor:
    """Make the unfitted step that prepares this data set's rows for a model."""
    label = str(dataset.y.name)
    return TablePreprocessor(dataset.numeric, dataset.categorical, dataset.layout, label)


def _has_header(grid: Grid, target: ColumnChoice | None) -> bool:
    """Whether the first row looks like names, or the user calls the label by a word in it."""
    first, *body = grid.top
    named = [cell for cell in first if is_word(cell) and name_key(cell) == name_key(str(target))]
    if target is not None and named and not any(named[0] in row for row in body):
        return True
    return starts_with_header(grid.top)


def _name_columns(grid: Grid) -> tuple[list[Column], set[str]]:
    """Name the columns that aren't empty. Also list the unnamed first ones, which are an index."""
    filled = grid.filled_columns
    header = grid.header or [""] * (len(filled) - 1) + [grid.label or ""]
    # pandas puts these in a header's gaps, and they stay when the table is saved again.
    header = ["" if re.fullmatch(r"Unnamed: \d+(\.\d+)?", name) else name for name in header]
    places = [place for place, name in enumerate(header) if name or filled[place]]
    names = [header[place] or f"column_{number}" for number, place in enumerate(places, 1)]
    columns = grid.columns(names, places)
    match_by_name(grid.source, names, names)
    if len(columns) < 2:
        raise DataError(
            f"{grid.source} has only one column, {quoted(columns[0].cells.iloc[0])} and so on. "
            "Separate the features and the label with commas, semicolons, tabs or spaces."
        )
    if not grid.header:
        return columns, set()
    last_named = max((place for place in places if header[place]), default=-1)
    if places[-1] > last_named:
        raise columns[-1].error(
            next(filter(None, columns[-1].counts)),
            ", past the last name in the header. Name the column, or delete its cells.",
        )
    return columns, set(names[: next(i for i, place in enumerate(places) if header[place])])


def _as_list(choices: Sequence[ColumnChoice] | None) -> Sequence[ColumnChoice]:
    """Take a lone name as a list of one, and None as an empty list."""
    return [choices] if isinstance(choices, str) else [] if choices is None else choices


def _find(grid: Grid, layout: Sequence[str], choice: ColumnChoice) -> int:
    """Find the column that a name or a position picks. A name comes first."""
    keys, key = [name_key(name) for name in layout], name_key(str(choice))
    # ``np.savetxt`` may have put a # before the first name.
    if isinstance(choice, str) and (key in keys or key.lstrip("# ") == keys[0].lstrip("# ")):
        return keys.index(key) if key in keys else 0
    if key.isdecimal() and 1 <= int(key) <= len(layout):
        return int(key) - 1
    headerless = "no header, and so " if not grid.header else ""
    raise DataError(
        f"{grid.source} has {headerless}no column {quoted(str(choice))}. "
        f"Choose from {listed(layout)}, or give a position from 1 to {len(layout)}."
    )


def _with_counts(counts: pd.Series) -> str:
    """List the first few names, each with its count, for a message."""
    shown = ", ".join(f"{listed([name])} ({count:,})" for name, count in counts.head(12).items())
    return shown + (f" and {len(counts) - 12:,} more" if len(counts) > 12 else "")


_OTHER_LABEL = "or name another label with --target"
# Past this many, classes with a handful of rows are more likely values of something else.
_MANY_CLASSES = 20


def _read_measurements(column: Column, neighbours: Sequence[Column], separator: str) -> pd.Series:
    """Read the label of a regression as floats."""
    if len(column.words):
        fix = "Correct it" if holds_numbers(column) else "Use --task classification"
        raise column.error(
            column.words.iloc[0], f", but regression needs numbers. {fix}, {_OTHER_LABEL}."
        )
    if len(column.values) < len(column.cells):
        _refuse_missing(column, column.counts.keys() - MISSING_NUMBERS)
    return column.numbers(neighbours, separator)


def _read_classes(column: Column) -> pd.Series:
    """Read the label of a classification as integers, or else as text."""
    if len(column.values) > len(column.words) <= 0.1 * len(column.cells):
        labels = _numbered_classes(column)
    else:
        _refuse_missing(column, column.category_names())
        labels = pd.Series(column.cells.array, name=column.name)
        if labels.nunique() > max(_MANY_CLASSES, len(labels) / 2):
            raise DataError(
                f"{column.place} is the label, but differs in most rows, as an identifier does "
                f"({listed(column.counts, 3)}). Name the label with --target."
            )
    if labels.nunique() < 2:
        raise DataError(
            f"{column.place} is the label, but has only one class, {listed(labels.unique())}. "
            f"Add rows of another class, {_OTHER_LABEL}."
        )
    return labels


def _numbered_classes(column: Column) -> pd.Series:
    """Read labels that are numbers, and refuse those that look like measurements."""
    if len(column.words):
        fix = "Correct it, or give every class a name"
        raise column.error(column.words.iloc[0], f", but the other labels are numbers. {fix}.")
    regress = f"Use --task regression, {_OTHER_LABEL}."
    values = [cell for cell in column.counts if cell not in MISSING_NUMBERS]
    for cell in values:
        if not re.fullmatch(r"[+-]?[0-9]+([.,]0*)?", cell) and not _is_whole(cell):
            raise column.error(cell, f", so the label holds measurements, not classes. {regress}")
    sizes = [column.counts[cell] for cell in values]
    sparse = len(sizes) > _MANY_CLASSES and min(sizes) < 5
    if sparse or len(sizes) > max(_MANY_CLASSES / 2, len(column.cells) / 2):
        raise DataError(
            f"{column.place} has {len(sizes):,} different numbers in {len(column.cells):,} rows, "
            f"so the label holds measurements, not classes. {regress}"
        )
    check_limit(column.place, len(sizes), MAX_CATEGORIES, "classes", regress.removesuffix("."))
    _refuse_missing(column, values)
    if any(re.fullmatch(r"\+[0-9]+|0[0-9]+|[0-9]{16,}", cell) for cell in values):
        # +1, 007 and long codes wouldn't come back from a number as they were written.
        column.category_names()  # refuses +1 beside 1
        return pd.Series(column.cells.array, name=column.name)
    return column.numbers().astype("int64")


def _is_whole(cell: str) -> bool:
    """Whether the cell is a whole number that a float holds exactly."""
    number = as_number(cell)
    return number is not None and number.is_integer() and abs(number) < 2**53


def _refuse_missing(column: Column, present: Iterable[str]) -> None:
    """Refuse a label that has any cells besides those in ``present``."""
    known = set(present)
    if missing := [cell for cell in column.counts if cell not in known]:
        rename = " If that is a class, give it another name." if missing[0] else ""
        rows = counted(sum(column.counts[cell] for cell in missing), "row")
        raise column.error(
            missing[0],
            f", so the label is missing ({rows} in all). "
            f"Fill it in or delete the row, {_OTHER_LABEL}.{rename}",
        )
