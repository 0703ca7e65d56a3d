"""Where a grid's header and data are, and what stands in the way of telling."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MISSING_WORDS,
    as_number,
    counted,
    is_number,
    is_word,
    quoted,
)
from qiskit_qnn.tables.columns import Column, mostly_numbers
from qiskit_qnn.tables.sources import Grid

_SAMPLED_ROWS = 200
_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_ONE_HEADER = "Delete any title, notes or units, so that one row of names stands above the data."


def squared(grid: Grid) -> Grid:
    """The grid with rows of one length, refusing ragged rows, titles and totals."""
    filled = {number: row for number, row in grid.rows.items() if any(row)}
    if not filled and grid.header is None:
        raise DataError(f"{grid.source} is empty.")
    if grid.header is not None:
        return grid
    lengths = Counter(len(row) for row in filled.values())
    usual = lengths.most_common(1)[0][0]
    # Separators at the end of some rows, but not of others, are only padding.
    needed = max(_extent(row) for row in filled.values() if len(row) == usual)
    first = min(filled)
    for number, row in filled.items():
        if len(row) < needed or _extent(row) > usual:
            fix = "Give each row one field per column, and quote any that holds the separator."
            raise DataError(
                f"{grid.source}: row {number} ({_shown(row)}) has {counted(len(row), 'field')} "
                f"where other rows have {usual}. {fix}"
                + (f" {_ONE_HEADER}" if number == first else "")
            )
    rows = {
        n: row if len(row) == usual else (row + [""] * usual)[:usual]
        for n, row in grid.rows.items()
    }
    grid = replace(grid, rows=rows)
    _refuse_title(grid)
    _refuse_totals(grid)
    return grid


def first_row(grid: Grid) -> list[str]:
    """The first row that holds anything."""
    return next(row for row in grid.rows.values() if any(row))


def with_header(grid: Grid) -> Grid:
    """The grid with its first row as the header."""
    top = next(iter(_top(grid)))
    rows = {number: row for number, row in grid.rows.items() if number > top}
    return replace(grid, header=grid.rows[top], rows=rows)


def starts_with_header(grid: Grid) -> bool:
    """Whether the first row differs from the rows below as names differ from values."""
    first, *body = _top(grid).values()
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
    steps = np.diff(values)
    even = len(steps) > 0 and np.allclose(steps, steps[0], rtol=0.05, atol=0) and steps[0] != 0
    if words:
        return bool(even or (len(steps) > 2 and ((steps > 0).all() or (steps < 0).all())))
    whole_below = all(row[place].isdigit() for row in body for place in numeric)
    counts_up = all(cell.isdigit() for cell in numbers) and not whole_below
    return bool(
        even and (len(numbers) >= 5 or (len(numbers) >= 2 and counts_up and values[0] == 0))
    )


def split_columns(grid: Grid, names: Sequence[str], places: Sequence[int]) -> list[Column]:
    """The columns at ``places``, under ``names``."""
    if not grid.rows:
        raise DataError(f"{grid.source} has a header but no rows of data.")
    numbers = list(grid.rows)
    return [
        Column(grid.source, name, [row[place] for row in grid.rows.values()], numbers)
        for name, place in zip(names, places, strict=True)
    ]


def filled_places(grid: Grid) -> list[bool]:
    """Whether each column holds anything below the header."""
    width = len(grid.header or first_row(grid))
    return [any(row[place] for row in grid.rows.values()) for place in range(width)]


def _refuse_title(grid: Grid) -> None:
    """Refuse rows above the data that can't all be the header."""
    top = _top(grid)
    (number, first), rows = next(iter(top.items())), list(top.values())
    if len(rows) < 3:
        return
    numeric = _numeric_places(rows[1:])
    for other, row in top.items():
        if any(is_number(row[place]) for place in numeric) and other > number:
            break
        words = sum(is_word(row[place]) for place in numeric)
        if other > number and words > 1 and 2 * words >= len(numeric):
            raise DataError(
                f"{grid.source}: row {number} ({_shown(first)}) and row {other} ({_shown(row)}) "
                f"both stand above the data, as a title and a header would. {_ONE_HEADER}"
            )
    used = sum(any(cells) for cells in zip(*rows, strict=True))
    names = [cell for cell in first if cell]
    alone = _extent(first) < _extent(rows[1]) and len(names) <= max(1, used / 3)
    recurs = not set(names).isdisjoint(chain.from_iterable(rows[1:]))
    if alone and all(map(is_word, names)) and not recurs:
        raise DataError(
            f"{grid.source}: row {number} ({_shown(first)}) looks like a title above the table. "
            f"{_ONE_HEADER}"
        )


def _refuse_totals(grid: Grid) -> None:
    """Refuse a last row that says it sums up the others, and does."""
    *above, (number, last) = ((n, row) for n, row in grid.rows.items() if any(row))
    if not any(_SUMMARY.fullmatch(cell) for cell in last):
        return
    for place, cell in enumerate(last):
        for mark in ".,":
            values = [v for _, row in above if (v := as_number(row[place], mark)) is not None]
            stated = as_number(cell, mark)
            if not stated or stated in values or len(values) < 3:
                continue
            if any(math.isclose(stated, sum(values) / n, rel_tol=1e-4) for n in (1, len(values))):
                raise DataError(
                    f"{grid.source}: row {number} ({_shown(last)}) sums up the rows above it. "
                    "Delete it."
                )


def _top(grid: Grid) -> dict[int, list[str]]:
    return dict(islice(((n, row) for n, row in grid.rows.items() if any(row)), _SAMPLED_ROWS))


def _numeric_places(rows: Sequence[list[str]]) -> set[int]:
    return {place for place, cells in enumerate(zip(*rows, strict=True)) if mostly_numbers(cells)}


def _extent(row: list[str]) -> int:
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def _shown(row: list[str]) -> str:
    return quoted(", ".join(filter(None, row)))
