"""Finding a grid's titles, header and data."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import MISSING_WORDS, as_number, counted, is_number, is_word, quoted
from qiskit_qnn.tables.columns import read_numbers
from qiskit_qnn.tables.grid import Grid, extent, joined

_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)


def find_table(grid: Grid) -> Grid:
    """Skip the titles above the table, and refuse a second header and a row of totals."""
    if grid.header is not None:
        return grid
    if not grid.top:
        raise DataError(f"{grid.source} is empty.")
    if titles := _count_titles(grid):
        skipped = tuple(joined(row) for row in list(grid.top.values())[:titles])
        grid = grid.keep(grid.rows >= list(grid.top)[titles])
        grid = replace(grid, skipped=grid.skipped + skipped, commented_names=None)
    _refuse_totals(grid)
    return grid


def settle_header(grid: Grid, in_first_row: bool, in_comment: bool = True) -> Grid:
    """Take the header from the first row, or else from a comment, or record that there is none."""
    header, skipped, notes = grid.header or [], grid.skipped, grid.notes
    if grid.header is None and in_first_row:
        number, header = next(iter(grid.top.items()))
        grid = grid.keep(grid.rows > number)
    elif grid.commented_names and in_comment:
        header, skipped = grid.commented_names, skipped[:-1]
    if skipped:
        lines = counted(len(skipped), "line")
        notes += (f"Skipped {lines} of titles or comments, starting with {quoted(skipped[0])}.",)
    return replace(grid, header=header, notes=notes)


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
    steps = np.diff(values)
    even = len(steps) > 0 and np.allclose(steps, steps[0], rtol=0.05, atol=0) and steps[0] != 0
    if words:
        return bool(even or (len(steps) > 2 and ((steps > 0).all() or (steps < 0).all())))
    whole_below = all(row[place].isdigit() for row in body for place in numeric)
    counts_up = all(cell.isdigit() for cell in numbers) and not whole_below
    return bool(
        even and (len(numbers) >= 5 or (len(numbers) >= 2 and counts_up and values[0] == 0))
    )


def mostly_numbers(cells: Iterable[str]) -> bool:
    """Whether numbers outnumber words among the cells."""
    return sum(1 if is_number(cell) else -is_word(cell) for cell in cells) > 0


def _count_titles(grid: Grid) -> int:
    """How many of the top rows stand above the table."""
    numbers, rows = list(grid.top), list(grid.top.values())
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
    end = np.flatnonzero(grid.filled_rows)[-1]
    last = [str(cells[end]) for cells in grid.columns]
    if not any(_SUMMARY.fullmatch(cell) for cell in last):
        return
    for cells, mark in product(grid.columns, ".,"):
        values, stated = read_numbers(cells[:end], mark), as_number(str(cells[end]), mark)
        values = values[~np.isnan(values)]
        if not stated or stated in values or len(values) < 3:
            continue
        if np.isclose(stated, [values.sum(), values.mean()], rtol=1e-4, atol=0).any():
            raise DataError(
                f"{grid.source}: row {grid.rows[end]} ({quoted(joined(last))}) sums up the rows "
                "above it. Delete it."
            )


def _numeric_places(rows: Sequence[list[str]]) -> set[int]:
    return {place for place, cells in enumerate(zip(*rows, strict=True)) if mostly_numbers(cells)}
