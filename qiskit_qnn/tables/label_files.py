"""Reading labels from a file of their own, and matching them to the rows of the features."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

import numpy as np
import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.arrays import is_one_hot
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
    source: str | Path,
    target: ColumnChoice | None,
    features: Sequence[Column],
    have_header: bool,
    their_index: Collection[str],
) -> tuple[Column, NumberStyle, Column | None]:
    """Read a label for each row of the features: by an identifier in both files, or else in order.

    ``their_index`` names the features' columns that are pandas' index. Also returns how the file
    writes numbers, and the features' identifier if one was used.
    """
    n_rows = len(features[0].cells)
    grid = _settle_header(read_grid(source, None), n_rows, have_header)
    columns, index = name_columns(grid)
    by_name = {name_key(column.name): column for column in features}
    named = [c for c in columns if grid.header and c.name not in index and is_word(c.name)]
    # The columns that could match rows, each with the features' column of its name, if any.
    keys = {
        c: by_name[name_key(c.name)]
        for c in named
        if name_key(c.name) in by_name and (c.cells.is_unique or c is columns[0])
    }
    identifiers = [c for c in columns if _identifies(c, True, c.name in index)]
    others = [c for c in columns if c not in keys and c not in identifiers]
    label = _choose_label(grid, columns, others or columns[-1:], target)
    name = label.name if grid.header and is_word(label.name) else "label"

    pairs = chain(
        sorted(keys.items(), key=lambda pair: not pair[0].cells.is_unique),
        _same_identifiers(identifiers, index, features, their_index),
    )
    key, twin = next((pair for pair in pairs if pair[0] is not label), (None, None))
    places = _places(twin, key) if key and twin else None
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
        # The keys of a JSON object become an index.
        lines = [grid.header, grid.top[0]] if grid.header else grid.top
        cells = pd.DataFrame(dict(enumerate(lines)), range(1, n_rows + 1), dtype=TEXT)
        return replace(grid, cells=cells, header=["", "label"] if grid.header else [], label=None)
    if grid.header is not None or len(grid.cells) < 2:
        return settle_header(grid, False)
    *_, name = first = grid.top[0]
    # The first rows alone may not show that a word is a class.
    is_class = is_word(name) and grid.cells.iloc[1:, -1].eq(name).any()
    # pandas numbers the columns that have no names, from 0.
    is_numbered = name in ("0", str(len(first) - 1)) and len(grid.cells) == n_rows + 1
    is_named = starts_with_header(grid.top) and not is_class
    return settle_header(grid, is_named or (is_numbered and is_likely))


def _identifies(column: Column, may_be_shuffled: bool, is_index: bool) -> bool:
    """Whether the column holds identifiers or row numbers."""
    if not (column.cells.head(50).is_unique and column.cells.is_unique):
        return False
    return not column.readings or bool(reason_to_leave_out(column, may_be_shuffled, is_index))


def _same_identifiers(
    keys: Sequence[Column],
    index: Collection[str],
    features: Sequence[Column],
    their_index: Collection[str],
) -> Iterator[tuple[Column, Column]]:
    """Pair the identifiers of the labels and of the features that hold the same values.

    pandas' index may only count the rows of its own file. So it comes last, and if it is 0, 1, 2
    and so on, it pairs only with another index.
    """
    twins = [c for c in features if _identifies(c, c is features[0], c.name in their_index)]
    pairs = [(k, t, k.name in index, t.name in their_index) for k, t in product(keys, twins)]
    for key, twin, *are_indexes in sorted(pairs, key=lambda pair: sum(pair[2:])):
        if sum(are_indexes) == 1 and _counts_from_zero(key if are_indexes[0] else twin):
            continue
        found = _plain(twin).isin(_plain(key))
        # Numbers overlap by chance. Words don't, so a word that is missing gets reported.
        is_whole_set = found.all() and len(found) == len(key.cells)
        if is_whole_set or (not key.readings and found.mean() > 0.5):
            yield key, twin


def _counts_from_zero(column: Column) -> bool:
    return np.array_equal(column.readings.get(".", ()), np.arange(len(column.cells)))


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
    if not is_one_hot(table):
        raise DataError(f"{grid.source} has the columns {listed(names)}. Name one with --target.")
    classes = [c.name if grid.header else str(place) for place, c in enumerate(candidates)]
    cells = pd.Series(pd.array(classes, TEXT)[table.argmax(axis=1)], grid.cells.index)
    return Column(grid.source, "label", cells)


def _places(wanted: Column, key: Column) -> np.ndarray | None:
    """Find each of the features' identifiers among the labels'. None means to go by the order."""
    known = _plain(key)
    if not known.is_unique:
        if np.array_equal(wanted.cells, key.cells):
            return None
        repeated = key.cells[known.duplicated()].iloc[0]
        raise key.error(repeated, " and again below, so it can't match labels to rows. Correct it.")
    places = pd.Index(known).get_indexer(_plain(wanted))
    if places.min() < 0:
        missing = wanted.cells.iloc[places.argmin()]
        raise wanted.error(missing, f", which {key.source} has no label for. Add it there.")
    return np.asarray(places)


def _plain(identifiers: Column) -> pd.Series:
    """Spell 007 and 7.0 as 7, as any program that took them for numbers may have done."""
    return identifiers.cells.str.replace(r"^0*([0-9]+)(\.0+)?$", r"\1", regex=True)
