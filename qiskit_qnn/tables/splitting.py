"""Splitting UTF-8 text into columns with Arrow, and keeping each row's number in the file."""

import csv
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import PADDING, as_text, counted, quoted
from qiskit_qnn.tables.grid import Grid, Rows, extent, joined
from qiskit_qnn.tables.limits import check_shape

_OPEN_QUOTE = "Look for a quotation mark that is never closed."


def split_rows(
    source: str, text: bytes, first_line: int, width: int, separator: str, quote: str = '"'
) -> tuple[Grid, Rows]:
    """Split the text into a grid of ``width`` columns, and the rows that don't fit in it."""
    is_line_end = np.frombuffer(text, np.uint8) == ord("\n")
    check_shape(source, int(np.count_nonzero(is_line_end)), width)
    line_starts = np.append(0, np.flatnonzero(is_line_end) + 1)
    escape = "\\" if quote == "'" else None  # as in ARFF
    style: dict[str, Any] = {"delimiter": separator, "quotechar": quote, "escapechar": escape}
    misfits: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        misfits[row.number - 1] = row.text
        return "skip"

    def lines(start: int, stop: int) -> str:
        return text[line_starts[start] : line_starts[stop]].decode()

    def parse(place: int, strict: bool = False) -> list[str]:
        start, stop = bounds[place : place + 2]
        try:
            reader = csv.reader([lines(start, stop)], skipinitialspace=True, strict=strict, **style)
            return [as_text(cell) for cell in next(reader)]
        except csv.Error as error:
            row = first_line + start
            raise DataError(
                f"{source}: row {row} can't be read ({error}). {_OPEN_QUOTE}"
            ) from error

    names = [str(place) for place in range(width)]
    parsing = ParseOptions(
        delimiter=separator,
        quote_char=quote,
        escape_char=escape or False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    try:
        table = read_csv(
            pa.BufferReader(_without_spaces_before_quotes(text, separator, quote)),
            # With threads, Arrow wouldn't know a row's number.
            ReadOptions(column_names=names, use_threads=False, block_size=1 << 22),
            parsing,
            ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        raise DataError(f"{source} has a row of more than 4 MB. {_OPEN_QUOTE}") from error
    fits = np.ones(len(table) + len(misfits), dtype=bool)
    fits[list(misfits)] = False
    spans = np.ones(len(fits), dtype=int)
    if len(fits) < len(line_starts) - 1:  # Some quoted cells hold line breaks.
        spans[fits] += sum(np.asarray(pc.count_substring(cells, "\n")) for cells in table.columns)
        spans[~fits] += np.array([row.count("\n") for row in misfits.values()], dtype=int)
    bounds = np.minimum(np.append(0, spans.cumsum()), len(line_starts) - 1)
    for place in np.flatnonzero(spans > 1).tolist():
        parse(place, strict=True)  # An open quote would swallow the rows below it.

    columns = [pc.utf8_trim(cells, PADDING).combine_chunks() for cells in table.columns]
    starts = bounds[:-1][fits]
    grid = Grid(source, columns, first_line + starts, separator=separator)
    # A blank line is no row, but a line of separators or an empty quoted cell is.
    empty = np.flatnonzero(~grid.filled_rows)
    is_row = grid.filled_rows.copy()
    blank = PADDING.replace(separator, "")
    is_row[empty] = [bool(lines(start, start + 1).strip(blank)) for start in starts[empty]]
    others = {first_line + int(bounds[place]): parse(place) for place in misfits}
    return _with_padded(grid.keep(is_row), others)


def refuse_misfits(grid: Grid, misfits: Rows) -> None:
    """Refuse the first row of the wrong length, unless it is a comment."""
    for number, row in misfits.items():
        if not re.match(r"#+( |$)|```" if len(row) > 1 else r"#|```", row[0]):
            raise DataError(
                f"{grid.source}: row {number} ({quoted(joined(row))}) has "
                f"{counted(len(row), 'field')} where other rows have {len(grid.columns)}. "
                "Give each row one field per column, and quote any that holds the separator."
            )


def _without_spaces_before_quotes(text: bytes, separator: str, quote: str) -> bytes:
    """Remove spaces before quoted cells, since Arrow would keep their quotation marks."""
    cell = f"{quote}(?:[^{quote}]|{quote}[\n{re.escape(separator)}])"
    if separator != " " and quote.encode() in text and f" {quote}".encode() in text:
        for mark in (separator, "\n"):
            text = re.sub(f"{re.escape(mark)} +(?={cell})".encode(), mark.encode(), text)
    return text.lstrip(b" ")


def _with_padded(grid: Grid, misfits: Rows) -> tuple[Grid, Rows]:
    """Add to the grid the rows that differ from its own only by extra separators."""
    misfits = {number: row for number, row in misfits.items() if len(row) > 1 or any(row)}
    padded, width, filled = {}, len(grid.columns), grid.filled_columns if misfits else []
    for number, row in misfits.items():
        values = [cell for cell in row if cell]
        if not values or (len(row) >= extent(filled) and extent(row) <= width):
            padded[number] = (row + [""] * width)[:width]
        elif grid.separator == "\t" and len(values) == sum(filled):  # lined up with extra tabs
            padded[number] = [values.pop(0) if is_filled else "" for is_filled in filled]
    if padded:
        numbers = np.append(grid.rows, list(padded))
        order, extra = numbers.argsort(), map(pa.array, zip(*padded.values(), strict=True))
        columns = [pa.concat_arrays([cells, next(extra)]).take(order) for cells in grid.columns]
        grid = Grid(grid.source, columns, numbers[order], separator=grid.separator)
    return grid, {number: row for number, row in misfits.items() if number not in padded}
