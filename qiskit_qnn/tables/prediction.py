"""A table read for a trained model to predict on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import category_key, counted, is_number, listed, name_key
from qiskit_qnn.tables.layout import (
    filled_places,
    first_row,
    split_columns,
    squared,
    starts_with_header,
    with_header,
)
from qiskit_qnn.tables.matching import match_by_name, match_by_position
from qiskit_qnn.tables.preprocessing import TablePreprocessor
from qiskit_qnn.tables.sources import Grid, read_grid


def read_for_prediction(
    path: str | Path, fitted_preprocessor: TablePreprocessor
) -> tuple[pd.DataFrame, list[str]]:
    """The model's features, named and typed as in training, and notes for the user.

    Each row of the source gives one row, even if all its cells are empty. Only blank lines, and
    the empty rows that a spreadsheet leaves above and below a table, are no rows.
    """
    fitted = fitted_preprocessor
    check_is_fitted(fitted)
    wanted, layout = list(fitted.feature_names_in_), fitted.learnt_.layout
    grid = squared(read_grid(path))
    notes = list(grid.notes)
    if grid.header is None:
        grid = _trimmed(grid, notes)
        if _starts_with_names(grid, fitted):
            grid = with_header(grid)

    if grid.header is None:
        places = match_by_position(grid.source, filled_places(grid), wanted, layout, fitted.label)
        notes.append("No header found, so the columns are taken in the order they had in training.")
    else:
        places = match_by_name(grid.source, grid.header, wanted)
    columns = split_columns(grid, wanted, places)

    data = {}
    for column in columns:
        known = fitted.categories_.get(column.name)
        if known is None:
            data[column.name] = pd.Series(column.numbers(columns, grid.separator))
            continue
        values = data[column.name] = column.categories(known)
        if len(unseen := values[values.notna() & ~values.isin(known)]):
            notes.append(
                f"{listed([column.name])} has categories that training never saw, in "
                f"{counted(len(unseen), 'row')}: {listed(unseen.unique())}. "
                "They count as none of the known ones."
            )
    frame = pd.DataFrame(data)
    return frame, notes + _missing_notes(frame, list(grid.rows))


def read_for_bare_model(
    path: str | Path, names: Sequence[str] | None, n_features: int
) -> tuple[pd.DataFrame, list[str]]:
    """For a model that was fitted on numbers alone: by name if it knows any, else by position."""
    notes = []
    if names is None:
        grid = squared(read_grid(path))
        if grid.header is None and starts_with_header(_trimmed(grid, [])):
            grid = with_header(_trimmed(grid, []))
        names = [f"column_{place + 1}" for place in range(n_features)]
        if grid.header is not None:
            names = [name for name in grid.header if name]
            if len(names) not in (n_features, n_features + 1):
                raise DataError(
                    f"{grid.source} has {counted(len(names), 'named column')}, but the model "
                    f"takes {n_features} features, and has no names to pick them by."
                )
            names = names[:n_features]
            notes.append(f"The model has no column names, so it takes {listed(names)} in order.")
    zeros = pd.DataFrame(0.0, index=[0], columns=list(names))
    label = "_".join(["label", *names[:1]])
    picker = TablePreprocessor(names, layout=[*names, label], label=label).fit(zeros)
    frame, more_notes = read_for_prediction(path, picker)
    if (gaps := frame.isna().any()).any():
        raise DataError(
            f"{path} has missing values in {listed(frame.columns[gaps])}, and this model was "
            "saved without a way to fill them in."
        )
    return frame, notes + more_notes


def _trimmed(grid: Grid, notes: list[str]) -> Grid:
    """The grid without its empty rows above and below the table."""
    filled = [number for number, row in grid.rows.items() if any(row)]
    rows = {number: row for number, row in grid.rows.items() if filled[0] <= number <= filled[-1]}
    if skipped := len(grid.rows) - len(rows):
        notes.append(f"Skipped {counted(skipped, 'empty row')} above or below the table.")
    return replace(grid, rows=rows)


def _starts_with_names(grid: Grid, fitted: TablePreprocessor) -> bool:
    """Whether the first row is a header. What training saw tells, even in a file of one row."""
    first = first_row(grid)
    keys = {name_key(cell) for cell in first}
    if all(name_key(name) in keys for name in fitted.feature_names_in_):
        return True
    categories = {category_key(name) for names in fitted.categories_.values() for name in names}
    if any(category_key(cell) in categories for cell in first if not is_number(cell)):
        return False
    if any(name_key(name) in keys for name in fitted.learnt_.layout if not is_number(name)):
        return True
    if len(grid.rows) == 1 and any(map(is_number, first)):
        return False
    return starts_with_header(grid)


def _missing_notes(frame: pd.DataFrame, numbers: Sequence[int]) -> list[str]:
    missing = frame.isna()
    notes = []
    if count := int(missing.to_numpy().sum()):
        names = listed(frame.columns[missing.any()])
        notes.append(f"Filled in {counted(count, 'missing value')} as in training, in {names}.")
    if blank := [n for n, gap in zip(numbers, missing.all(axis="columns"), strict=True) if gap]:
        notes.append(f"Every feature is missing in {counted(len(blank), 'row')}: {listed(blank)}.")
    return notes
