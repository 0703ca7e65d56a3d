"""The one form that every file is read into, and how its titles and header are found."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, repeat
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MISSING_WORDS,
    as_number,
    counted,
    is_number,
    is_word,
    listed,
    name_key,
    quoted,
)
from qiskit_qnn.tables.columns import Column, read_numbers, text_cells
from qiskit_qnn.tables.preprocessing import match_by_name

ColumnChoice = str | int

_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_YEARS = np.arange(1800, 2101)


@dataclass(frozen=True)
class Grid:
    """A source's cells as text, and what its format says about them."""

    source: str
    #: The rows that hold anything, indexed by their numbers in the file.
    cells: pd.DataFrame
    #: The numbers of the rows in which every cell is empty.
    empty_rows: list[int]
    #: Empty if there is no header, and None while the first row may still prove to be one.
    header: list[str] | None = None
    #: Empty unless the source is text with separators.
    separator: str = ""
    notes: tuple[str, ...] = ()
    #: Titles and comments that were skipped.
    skipped: tuple[str, ...] = ()
    #: The last of those as names, if it has one for each column. ``np.savetxt`` writes them so.
    commented_names: list[str] | None = None
    #: The columns that the file declares to be categories.
    categorical: Sequence[str] = ()
    #: The label's name, if the file says which it is. With no header, it is the last column.
    label: str | None = None
    #: Whether the rows are images or other blocks, whose last value is no label.
    holds_blocks: bool = False
    #: In a format that numbers the features and leaves zeros out, the first and the last number.
    sparse_range: tuple[int, int] | None = None

    @classmethod
    def from_text(cls, source: str, cells: pd.DataFrame, **details: Any) -> Self:
        """Set the empty rows apart. The other keywords are the grid's fields."""
        is_filled = np.array(cells[0].ne(""))  # The first column settles most rows.
        if is_filled.all():
            return cls(source, cells, [], **details)
        is_filled[~is_filled] = cells[~is_filled].ne("").any(axis="columns")
        return cls(source, cells[is_filled], cells.index[~is_filled].tolist(), **details)

    @classmethod
    def from_values(cls, source: str, frame: pd.DataFrame, **details: Any) -> Self:
        """Spell values of any type as text. The frame's row 0 is the file's row 1."""
        if frame.columns.empty:
            raise DataError(f"{source} is empty.")
        cells = pd.DataFrame(dict(enumerate(text_cells(values) for _, values in frame.items())))
        return cls.from_text(source, cells.set_axis(cells.index + 1), **details)

    @cached_property
    def top(self) -> list[list[str]]:
        """The first rows, from which titles and the header are told."""
        return list(self.cells.head(200 if self.cells.shape[1] < 200 else 20).to_numpy().tolist())

    @property
    def filled_columns(self) -> list[bool]:
        """Whether each column holds anything."""
        if self.top and all(map(any, zip(*self.top, strict=True))):  # They settle most tables.
            return [True] * self.cells.shape[1]
        return list(self.cells.ne("").any())

    def columns(self, names: Sequence[str], places: Sequence[int]) -> list[Column]:
        """Return the columns at ``places``, under ``names``."""
        if not len(self.cells):
            raise DataError(f"{self.source} has a header but no rows of data.")
        cells, declared = [self.cells[p] for p in places], [n in self.categorical for n in names]
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            return list(threads.map(Column, repeat(self.source), names, cells, declared))


def find_table(grid: Grid) -> Grid:
    """Skip the titles above the table, and refuse a second header and a row of totals."""
    if grid.header is not None:
        return grid
    if not grid.top:
        raise DataError(f"{grid.source} is empty.")
    if titles := _count_titles(grid):
        skipped = (*grid.skipped, *map(joined, grid.top[:titles]))
        grid = replace(grid, cells=grid.cells.iloc[titles:], skipped=skipped, commented_names=None)
    _refuse_totals(grid)
    return grid


def settle_header(grid: Grid, in_first_row: bool, in_comment: bool = True) -> Grid:
    """Take the header from the first row, or else from a comment, or record that there is none."""
    cells, header, skipped, notes = grid.cells, grid.header or [], grid.skipped, grid.notes
    if in_first_row:
        header, cells = grid.top[0], cells.iloc[1:]
    elif grid.commented_names and in_comment:
        header, skipped = grid.commented_names, skipped[:-1]
    if skipped:
        lines = counted(len(skipped), "line")
        notes += (f"Skipped {lines} of titles or comments, starting with {quoted(skipped[0])}.",)
    return replace(grid, cells=cells, header=header, notes=notes)


def name_columns(grid: Grid) -> tuple[list[Column], set[str]]:
    """Name the columns that aren't empty. Also list the unnamed first ones, which are an index."""
    filled = grid.filled_columns
    header = grid.header or [""] * (len(filled) - 1) + [grid.label or ""]
    # pandas puts these in a header's gaps, and they stay when the table is saved again.
    header = ["" if re.fullmatch(r"Unnamed: \d+(\.\d+)?", name) else name for name in header]
    places = [place for place, name in enumerate(header) if name or filled[place]]
    names = [header[place] or f"column_{number}" for number, place in enumerate(places, 1)]
    columns = grid.columns(names, places)
    match_by_name(grid.source, names, names)
    if not grid.header:
        return columns, set()
    last_named = max((place for place in places if header[place]), default=-1)
    if places[-1] > last_named:
        raise columns[-1].error(
            next(filter(None, columns[-1].counts)),
            ", past the last name in the header. Name the column, or delete its cells.",
        )
    return columns, set(names[: next(i for i, place in enumerate(places) if header[place])])


def find_column(grid: Grid, layout: Sequence[str], choice: ColumnChoice) -> int:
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


def starts_with_header(rows: Iterable[list[str]]) -> bool:
    """Whether the first row differs from the rows below as names differ from values."""
    first, *body = rows
    if not body:
        return not mostly_numbers(first)
    numeric = _numeric_places(body)
    numbers = [first[place] for place in numeric if is_number(first[place])]
    words = [first[place] for place in numeric if is_word(first[place])]
    texts = [i for i, cell in enumerate(first) if i not in numeric and cell not in MISSING_WORDS]
    recurring = [i for i in texts if any(row[i] == first[i] for row in body)]
    if not numbers:
        return bool(words) or 2 * len(recurring) < len(texts)
    if recurring or len(set(numbers)) < len(numbers):
        return False
    # Names can be numbers too: years, wavelengths, or the 0, 1, 2 that pandas writes.
    if len(words) >= len(numbers):
        return True
    values = np.array([as_number(cell) or 0.0 for cell in numbers])
    below = [as_number(row[place]) for row in body for place in numeric if is_number(first[place])]
    if _stand_out(values, below) and (words or texts or len(numbers) > 2):
        return True
    steps = np.diff(values)
    even = len(steps) > 0 and np.allclose(steps, steps[0], rtol=0.05, atol=0) and steps[0] != 0
    # A word that is none of the classes below it, after rising numbers.
    heads_classes = any(min(Counter(row[i] for row in body).values()) > 1 for i in texts)
    if heads_classes and len(steps) > 1 and (steps > 0).all():
        return True
    if words:
        return bool(even or (len(steps) > 2 and ((steps > 0).all() or (steps < 0).all())))
    whole_below = all(row[place].isdigit() for row in body for place in numeric)
    counts_up = all(cell.isdigit() for cell in numbers) and not whole_below
    return bool(
        even and (len(numbers) >= 5 or (len(numbers) >= 2 and counts_up and values[0] == 0))
    )


def _stand_out(names: Floats, below: list[float | None]) -> bool:
    """Whether numbers are unlike the values below them: years, or far larger and in order."""
    values = np.array([value for value in below if value is not None])
    if not len(values):
        return False
    if np.isin(names, _YEARS).all():
        return bool(np.isin(values, _YEARS).mean() < 0.25)
    in_order = len(names) > 1 and abs(np.sign(np.diff(names)).sum()) == len(names) - 1
    return bool(in_order and len(values) >= 10 * len(names) and names.min() > 3 * abs(values).max())


def mostly_numbers(cells: Iterable[str]) -> bool:
    """Whether numbers outnumber words among the cells."""
    return sum(1 if is_number(cell) else -is_word(cell) for cell in cells) > 0


def extent(row: Sequence[object]) -> int:
    """Count a row's cells, without the empty ones at its end."""
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def joined(row: Iterable[str], separator: str = ", ") -> str:
    """Join the cells that aren't empty, for a message."""
    return separator.join(filter(None, row))


def _count_titles(grid: Grid) -> int:
    """Count the rows that stand above the table, and refuse two that could both be its header."""
    numbers, rows = grid.cells.index, grid.top
    if len(rows) < 3:
        return 0
    numeric = _numeric_places([row for row in rows[1:] if extent(row) > 1])
    words = [sum(is_word(row[place]) for place in numeric) for row in rows]
    named = [count > 1 and 2 * count >= len(numeric) for count in words]
    # A row is a title if it is shorter than the header below, or a blank line parts the two.
    extents = [extent(row) for row in rows[:30]]
    top = extents.index(max(extents))
    top += named[top : top + 2] == [True, True] and numbers[top + 1] > numbers[top] + 1
    if not named[top] and not words[top] == len(numeric) == 1:
        top = 0
        while top < len(rows) - 2 and _is_lone_title(rows[top], rows[top + 1 :]):
            top += 1
    for other in range(top + 1, len(rows)):
        if any(is_number(rows[other][place]) for place in numeric):
            break
        if named[other]:
            first, second = (f"row {numbers[i]} ({quoted(joined(rows[i]))})" for i in (top, other))
            raise DataError(
                f"{grid.source}: {first} and {second} both stand above the data, and either "
                "could be the header. Keep one row of names, and delete the other."
            )
    return top


def _is_lone_title(row: list[str], below: list[list[str]]) -> bool:
    """Whether a row holds just a few words, which occur nowhere below."""
    texts = [cell for cell in row if cell]
    width = max(map(extent, below))
    is_short = extent(row) < width and len(texts) <= max(1, width / 3)
    return is_short and all(map(is_word, texts)) and all(map(set(texts).isdisjoint, below))


def _refuse_totals(grid: Grid) -> None:
    """Refuse a last row that says it sums up the others, and does."""
    above, last = grid.cells.iloc[:-1], grid.cells.iloc[-1]
    if not any(map(_SUMMARY.fullmatch, last)):
        return
    for place, mark in product(above, ".,"):
        values, stated = read_numbers(above[place], mark), as_number(last[place], mark)
        values = values[~np.isnan(values)]
        if not stated or stated in values or len(values) < 3:
            continue
        if np.isclose(stated, [values.sum(), values.mean()], rtol=1e-4, atol=0).any():
            row = f"row {last.name} ({quoted(joined(last))})"
            raise DataError(f"{grid.source}: {row} sums up the rows above it. Delete it.")


def _numeric_places(rows: Sequence[list[str]]) -> set[int]:
    """Find the columns that hold mostly numbers."""
    return {place for place, cells in enumerate(zip(*rows, strict=True)) if mostly_numbers(cells)}
