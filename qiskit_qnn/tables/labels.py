"""A table's labels: as classes or as numbers to predict, and features that only repeat them."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MAX_CATEGORIES,
    MISSING_NUMBERS,
    as_number,
    check_limit,
    counted,
    listed,
)
from qiskit_qnn.tables.columns import Column, NumberStyle, holds_numbers

_OTHER_LABEL = "or name another label with --target"
# Past this many, classes with a handful of rows are more likely values of something else.
_MANY_CLASSES = 20


def read_measurements(column: Column, style: NumberStyle) -> pd.Series:
    """Read the label of a regression as floats."""
    if len(column.words):
        fix = "Correct it" if holds_numbers(column) else "Use --task classification"
        raise column.error(
            column.words.iloc[0], f", but regression needs numbers. {fix}, {_OTHER_LABEL}."
        )
    if len(column.values) < len(column.cells):
        _refuse_missing(column, column.counts.keys() - MISSING_NUMBERS)
    return column.numbers(style)


def read_classes(column: Column) -> pd.Series:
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
    return column.numbers(NumberStyle.of([], "")).astype("int64")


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


def recodes(feature: pd.Series, y: pd.Series, is_regression: bool) -> bool:
    """Whether a feature only repeats the label: with one value for each class, or as a copy."""

    def agree(values: pd.Series | np.ndarray, labels: pd.Series | np.ndarray) -> bool:
        if is_regression:
            return bool(np.array_equal(values, labels))
        return bool(np.array_equal(pd.factorize(values)[0], pd.factorize(labels)[0]))

    start, its_labels = (np.asarray(each.array[:200]) for each in (feature, y))
    if not agree(start[known := pd.notna(start)], its_labels[known]):  # It settles most columns.
        return False
    values = feature.dropna()
    labels = y[values.index]
    # A few rows can agree by chance.
    is_enough = len(values) >= max(20, len(y) / 2) and (is_regression or labels.duplicated().any())
    return is_enough and labels.nunique() > 1 and agree(values, labels)
