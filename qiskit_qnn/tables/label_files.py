"""Reading labels from a file of their own, and matching them to the rows of the features."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import TEXT, counted, is_word, listed, name_key
from qiskit_qnn.tables.columns import Column, NumberStyle, read_numbers, reason_to_leave_out
from qiskit_qnn.tables.grid import (
    ColumnChoice,
    Grid,
    find_column,
    name_columns,
    settle_header,
    starts_with_header,
)
from qiskit_qnn.tables.sources import read_grid


def read_labels(
    source: str | Path, target: ColumnChoice | None, features: Sequence[Column], have_header: bool
) -> tuple[Column, NumberStyle, Column | None]:
    """Read a label for each row of the features: by an identifier in both files, or else in order.

    Also returns how the file writes numbers, and the features' identifier if one was used.
    """
    n_rows = len(features[0].cells)
    grid = _settle_header(read_grid(source, None), n_rows, have_header)
    columns, index = name_columns(grid)
    by_name = {name_key(column.name): column for column in features}
    key, *others = sorted(
        columns, key=lambda c: not (name_key(c.name) in by_name and c.cells.is_unique)
    )
    twin = by_name.get(name_key(key.name))
    is_named = bool(grid.header) and key.name not in index and is_word(key.name)
    has_key = bool(others) and (bool(twin and is_named) or _identifies(key, key.name in index))
    label = _choose_label(grid, columns, others if has_key else columns, target)
    name = label.name if grid.header and is_word(label.name) else "label"

    places = _places(twin, key, is_named) if has_key and twin and key is not label else None
    cells = label.cells if places is None else label.cells.iloc[places]
    if len(cells) != n_rows:
        raise DataError(
            f"{features[0].source} has {counted(n_rows, 'row')}, but {grid.source} has "
            f"{counted(len(cells), 'label')}. Give one label for each row, in the same order, "
            "and a header to both files or to neither."
        )
    style = NumberStyle.of(columns, grid.separator)
    return Column(grid.source, name, cells), style, None if places is None else twin


def _settle_header(grid: Grid, n_rows: int, is_likely: bool) -> Grid:
    """Find the header, if there is one. Labels that are all in one line become a column."""
    if len(grid.cells) == 1 < n_rows == grid.cells.shape[1]:
        column = pd.DataFrame({0: pd.array(grid.top[0], TEXT)}, range(1, n_rows + 1))
        return replace(grid, cells=column, header=[])
    if grid.header is not None or len(grid.cells) < 2:
        return settle_header(grid, False)
    *_, name = first = grid.top[0]
    # The first rows alone may not show that a word is a class.
    is_class = is_word(name) and grid.cells.iloc[1:, -1].eq(name).any()
    # pandas numbers the columns that have no names, from 0.
    is_numbered = name in ("0", str(len(first) - 1)) and len(grid.cells) == n_rows + 1
    is_named = starts_with_header(grid.top) and not is_class
    return settle_header(grid, is_named or (is_numbered and is_likely))


def _identifies(column: Column, is_index: bool) -> bool:
    """Whether the column holds identifiers or row numbers."""
    if not column.cells.is_unique:
        return False
    return not column.readings or bool(reason_to_leave_out(column, True, is_index))


def _choose_label(
    grid: Grid, columns: Sequence[Column], candidates: Sequence[Column], target: ColumnChoice | None
) -> Column:
    """Take the column that was asked for, or the only candidate, or the classes of one-hot rows."""
    names, target = [column.name for column in columns], grid.label if target is None else target
    if target is not None:
        return columns[find_column(grid, names, target)]
    if len(candidates) == 1:
        return candidates[0]
    flags = [c.cells.str.lower().replace({"true": "1", "false": "0"}) for c in candidates]
    table = np.column_stack([read_numbers(cells, ".") for cells in flags])
    if not (np.isin(table, (0, 1)).all() and (table.sum(axis=1) == 1).all()):
        raise DataError(f"{grid.source} has the columns {listed(names)}. Name one with --target.")
    classes = [c.name if grid.header else str(place) for place, c in enumerate(candidates)]
    cells = pd.Series(pd.array(classes, TEXT)[table.argmax(axis=1)], grid.cells.index)
    return Column(grid.source, "label", cells)


def _places(wanted: Column, key: Column, is_named: bool) -> np.ndarray | None:
    """Find each of the features' identifiers among the labels'. None means to go by the order."""
    if not key.cells.is_unique:
        if np.array_equal(wanted.cells, key.cells):
            return None
        repeated = key.cells[key.cells.duplicated()].iloc[0]
        raise key.error(repeated, " and again below, so it can't match labels to rows. Correct it.")
    places = pd.Index(key.cells).get_indexer(wanted.cells)
    if not is_named:  # Columns with no names belong together only if they hold the same values.
        return places if sorted(places) == list(range(len(key.cells))) else None
    if places.min() < 0:
        missing = wanted.cells.iloc[places.argmin()]
        raise wanted.error(missing, f", which {key.source} has no label for. Add it there.")
    return np.asarray(places)
