"""Splitting UTF-8 text into cells with Arrow, and dealing with the rows of the wrong length."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import PADDING, as_text, counted, is_number, is_word, quoted
from qiskit_qnn.tables.grid import Grid, extent, joined, starts_with_header
from qiskit_qnn.tables.limits import check_shape

_OPEN_QUOTE = "Look for a quotation mark that is never closed."

Misfits = dict[int, list[str]]  # the rows of the wrong length, by their numbers in the file


def split_rows(
    source: str, text: bytes, first_line: int, width: int, separator: str, quote: str = '"'
) -> tuple[Grid, Misfits]:
    """Split the text into a grid of ``width`` columns, and the rows that don't fit in it."""
    check_shape(source, n_lines := text.count(b"\n"), width)
    lines = cache(partial(text.splitlines, keepends=True))  # A regular file never needs them.
    escape = "\\" if quote == "'" else None  # as in ARFF
    style: dict[str, Any] = {"delimiter": separator, "quotechar": quote, "escapechar": escape}
    set_aside: dict[int, str] = {}

    def skip(row: Any) -> str:
        set_aside[row.number - 1] = row.text
        return "skip"

    def parse(place: int, strict: bool = False) -> list[str]:
        row = map(bytes.decode, lines()[starts[place] : starts[place] + spans[place]])
        try:
            reader = csv.reader(row, skipinitialspace=True, strict=strict, **style)
            return [as_text(cell) for cell in next(reader)]
        except csv.Error as error:
            problem = f"row {first_line + starts[place]} can't be read ({error})"
            raise DataError(f"{source}: {problem}. {_OPEN_QUOTE}") from error

    names = [str(place) for place in range(width)]
    parsing = ParseOptions(
        delimiter=separator,
        quote_char=quote,
        escape_char=escape or False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=skip,
    )
    try:
        table = read_csv(
            pa.BufferReader(_without_spaces_before_quotes(text, separator, quote)),
            # With threads, Arrow wouldn't know a row's number.
            ReadOptions(column_names=names, use_threads=False, block_size=1 << 22),
            parsing,
            ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        raise DataError(f"{source} has a row of more than 4 MB. {_OPEN_QUOTE}") from error

    spans = np.ones(len(table) + len(set_aside), dtype=int)  # how many lines each row takes
    fits = np.delete(np.arange(len(spans)), list(set_aside))
    if len(spans) < n_lines:  # Some quoted cells hold line breaks.
        spans[fits] += sum(np.asarray(pc.count_substring(cells, "\n")) for cells in table.columns)
        spans[list(set_aside)] = [1 + row.count("\n") for row in set_aside.values()]
    starts = spans.cumsum() - spans
    for place in np.flatnonzero(spans > 1).tolist():
        parse(place, strict=True)  # An open quote would swallow the rows below it.

    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        trimmed = threads.map(partial(pc.utf8_trim, characters=PADDING), table.columns)
    columns = (pd.array(cells, "str") for cells in trimmed)
    cells = pd.DataFrame(dict(enumerate(columns)), first_line + starts[fits])
    misfits = {first_line + int(starts[place]): parse(place) for place in set_aside}
    cells, misfits = _add_padded_rows(cells, misfits, separator)
    grid = Grid.from_text(source, cells, separator=separator)
    # A blank line is no row, but a line of separators or an empty quoted cell is.
    blank = PADDING.replace(separator, "")
    empty_rows = [n for n in grid.empty_rows if lines()[n - first_line].decode().strip(blank)]
    return replace(grid, empty_rows=empty_rows), misfits


def has_pair(text: bytes, pair: bytes) -> bool:
    """Whether the two bytes occur in a row. On common bytes, ``in`` takes ten times as long."""
    views = (np.frombuffer(text, "<u2", (len(text) - skip) // 2, skip) for skip in (0, 1))
    return len(text) > 1 and any(int.from_bytes(pair, "little") in view for view in views)


def skip_titles(grid: Grid, misfits: Misfits) -> Grid:
    """Skip the rows of the wrong length that are titles or comments, and refuse any others."""
    above = [number for number in misfits if grid.top and number < grid.cells.index[0]]
    has_header = bool(above) and starts_with_header(grid.top)
    header = None
    if above and not has_header and _lacks_row_names(misfits[above[-1]], grid):
        header = ["", *misfits.pop(above.pop())]
    titles = [n for n in above if has_header or header or _is_prose(misfits[n], grid.separator)]
    skipped = tuple(joined(misfits.pop(n), " " if grid.separator == " " else ", ") for n in titles)
    refuse_misfits(grid, misfits)
    return replace(grid, header=header, skipped=skipped)


def refuse_misfits(grid: Grid, misfits: Misfits) -> None:
    """Refuse the first row of the wrong length, unless it is a comment."""
    for number, row in misfits.items():
        if not re.match(r"#+( |$)|```" if len(row) > 1 else r"#|```", row[0]):
            raise DataError(
                f"{grid.source}: row {number} ({quoted(joined(row))}) has "
                f"{counted(len(row), 'field')} where other rows have {grid.cells.shape[1]}. "
                "Give each row one field per column, and quote any that holds the separator."
            )


def _without_spaces_before_quotes(text: bytes, separator: str, quote: str) -> bytes:
    """Remove spaces before quoted cells, since Arrow would keep their quotation marks."""
    cell = f"{quote}(?:[^{quote}]|{quote}[\n{re.escape(separator)}])"
    if separator != " " and quote.encode() in text and has_pair(text, f" {quote}".encode()):
        for mark in (separator, "\n"):
            text = re.sub(f"{re.escape(mark)} +(?={cell})".encode(), mark.encode(), text)
    return text.lstrip(b" ")


def _add_padded_rows(
    cells: pd.DataFrame, misfits: Misfits, separator: str
) -> tuple[pd.DataFrame, Misfits]:
    """Move to the table the rows that differ from its own only by extra separators."""
    padded, width, filled = {}, cells.shape[1], list(cells.ne("").any()) if misfits else []
    for number, row in misfits.items():
        values = [cell for cell in row if cell]
        if not values or (len(row) >= extent(filled) and extent(row) <= width):
            padded[number] = (row + [""] * width)[:width]
        elif separator == "\t" and len(values) == sum(filled):  # lined up with extra tabs
            padded[number] = [values.pop(0) if is_filled else "" for is_filled in filled]
    if padded:
        cells = pd.concat([cells, pd.DataFrame.from_dict(padded, "index", "str")]).sort_index()
    return cells, {number: row for number, row in misfits.items() if number not in padded}


def _lacks_row_names(names: list[str], grid: Grid) -> bool:
    """Whether this is a header as R's write.table gives it, with no name over the rows' names."""
    cells = [row[0] for row in grid.top]
    fits = len(names) == grid.cells.shape[1] - 1 > 1 and all(map(is_word, names))
    return fits and len(set(cells)) == len(cells) and all(c.isdigit() or is_word(c) for c in cells)


def _is_prose(row: list[str], separator: str) -> bool:
    """Whether a row of the wrong length can't be a damaged header or a damaged row of data."""
    is_text = 2 * sum(map(is_number, row)) < len(row)
    return is_text and (separator == " " or extent(row) == 1 or row[0].startswith("#"))
