"""Columns of text cells, and how they become numbers or categories."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MISSING_NUMBERS,
    MISSING_WORDS,
    NUMBER_PATTERNS,
    THOUSANDS_MARKS,
    as_number,
    as_text,
    category_key,
    quoted,
)
from qiskit_qnn.tables.limits import MAX_CATEGORIES, check_limit

_MISSING = pa.array(sorted(MISSING_NUMBERS))


def text_cells(values: pd.Series) -> pd.Series:
    """Convert values of any type to text, as a clean CSV file would spell them."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf":
        numbers = pa.array(values.astype(float) if values.dtype.kind == "f" else values)
        return pd.Series(numbers.cast(pa.string()).fill_null(""), values.index, "str")
    # In a column of objects, True and 1 would count as one value.
    codes, distinct = (values.map(as_text) if values.dtype == object else values).factorize()
    return pd.Series(pd.array([*map(as_text, distinct), ""], "str")[codes], values.index)


def read_numbers(cells: pd.Series, mark: str) -> Floats:
    """Parse the cells with ``mark`` as the decimal mark. A cell that is no number becomes NaN."""
    text = plain = pa.array(cells)
    if mark == ",":  # Swapping the marks in the bytes is several times quicker than in each cell.
        whole = pa.chunked_array(text).combine_chunks()
        _, offsets, data = whole.buffers()
        swapped = pa.py_buffer(bytes(data or b"").translate(bytes.maketrans(b",.", b".,")))
        plain = pa.LargeStringArray.from_buffers(len(whole), offsets, swapped, offset=whole.offset)
    with suppress(pa.ArrowInvalid):
        plain[:100].cast(pa.float64())  # A cast that fails is slow, so try a few cells first.
        return np.asarray(plain.cast(pa.float64()))
    if not cells.str.isascii().all():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
        text = pc.replace_substring(text, "∞", "inf")
    text = pc.if_else(pc.match_substring_regex(text, NUMBER_PATTERNS[mark]), text, None)
    for thousands in THOUSANDS_MARKS[mark]:
        text = pc.replace_substring(text, thousands, "")
    return np.asarray(pc.replace_substring(text, mark, ".").cast(pa.float64()))


def read_categories(cells: pd.Series, known: Collection[str]) -> pd.Series:
    """Read the cells as text, spelt as in ``known`` where they match, and NaN where missing."""
    by_key = {category_key(name): name for name in sorted(known)}
    codes, distinct = cells.factorize()
    others = {cell: by_key.get(category_key(cell), cell) for cell in distinct}
    spellings = others | dict.fromkeys(MISSING_WORDS) | {name: name for name in known}
    return pd.Series(distinct.map(spellings).astype("str").array[codes])


def _readings(values: pd.Series) -> dict[str, Floats]:
    """Parse the values with each decimal mark that makes numbers of them all."""
    start = values.head(20).tolist()
    marks = [m for m in ".," if all(as_number(cell, m) is not None for cell in start)]
    readings = {mark: read_numbers(values, mark) for mark in marks}
    return {mark: floats for mark, floats in readings.items() if not np.isnan(floats).any()}


def _words(values: pd.Series) -> pd.Series:
    """Select the values that are no numbers."""
    # Most words show at once, by a letter that no number has.
    is_word = np.array(values.str.contains("[a-dghj-mo-su-xz]", case=False))
    rest = values[~is_word]
    is_word[~is_word] = np.isnan(read_numbers(rest, ".")) & np.isnan(read_numbers(rest, ","))
    return values if is_word.all() else values[is_word]


class Column:
    """One column's cells, indexed by their rows, so that an error can point at one."""

    def __init__(
        self, source: str, name: str, cells: pd.Series, is_declared_categorical: bool = False
    ) -> None:
        self.source, self.name, self.cells = source, name, cells
        self.is_declared_categorical = is_declared_categorical
        self._is_missing = np.asarray(pc.is_in(pa.array(cells), _MISSING))
        #: The cells that can't be taken for a missing number.
        self.values = cells[~self._is_missing] if self._is_missing.any() else cells
        #: The values as floats, for each decimal mark with which all of them are numbers.
        self.readings = _readings(self.values)
        #: The cells that are neither numbers nor missing.
        self.words = self.values.head(0) if self.readings else _words(self.values)

    @property
    def place(self) -> str:
        """The source and the column's name, for a message."""
        return f"{self.source}: column {quoted(self.name)}"

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each cell occurs, in the order of first appearance."""
        return dict(self.cells.value_counts(sort=False).items())

    def locate(self, cell: str) -> str:
        """Show the cell and the first row that holds it, for a message."""
        return f"{quoted(cell) if cell else 'nothing'} in row {self.cells.eq(cell).idxmax()}"

    def error(self, cell: str, problem: str) -> DataError:
        """Make the error that points at the cell, and ends with ``problem``."""
        return DataError(f"{self.place} has {self.locate(cell)}{problem}")

    def numbers(self, neighbours: Sequence["Column"] = (), separator: str = ",") -> pd.Series:
        """Read the cells as floats. The other columns and the separator settle what 1,234 is."""
        if len(self.words):
            fix = "Correct it, empty the cell, or leave the column out with --drop"
            raise self.error(self.words.iloc[0], f", where a number belongs. {fix}.")
        numbers = np.full(len(self.cells), np.nan)
        numbers[~self._is_missing] = self.readings[self._decimal_mark(neighbours, separator)]
        if (infinite := np.isinf(numbers)).any():
            cell = self.cells.iloc[infinite.argmax()]
            raise self.error(cell, ", which isn't finite. Correct it or empty the cell.")
        return pd.Series(numbers, name=self.name, copy=False)

    def _decimal_mark(self, neighbours: Sequence["Column"], separator: str) -> str:
        """Choose the decimal mark, and refuse a column that mixes the two or could have either."""
        if not self.readings:
            comma, point = (
                self.values[np.isnan(read_numbers(self.values, m))].iloc[0] for m in ".,"
            )
            raise self.error(point, f" but {self.locate(comma)}. Use one decimal mark throughout.")
        if len(self.readings) == 1:
            return min(self.readings)
        unclear = self.values[self.readings["."] != self.readings[","]]
        if unclear.empty:
            return "."
        elsewhere = {min(c.readings) for c in neighbours if len(c.readings) == 1}
        points = not unclear.str.contains(",").any()
        # A point groups thousands only where semicolons and decimal commas are the custom.
        if points and separator != ";" and elsewhere != {","}:
            return "."
        if len(elsewhere) == 1 and not (points and separator == ","):
            return min(elsewhere)
        small, large = sorted(as_number(unclear.iloc[0], mark) or 0.0 for mark in ".,")
        raise self.error(
            unclear.iloc[0],
            f", which could be {small:g} or {large:g}. Save the file with commas between "
            "columns, decimal points and no thousands separators.",
        )

    def category_names(self) -> list[str]:
        """List the distinct categories, and refuse two spellings of what may be one."""
        names = [cell for cell in self.counts if cell not in MISSING_WORDS]
        # Among codes such as EU and AS, NA is North America or Namibia.
        if "NA" in self.counts and names and all(len(n) == 2 and n.isupper() for n in names):
            names.append("NA")
        fix = "Group the rare ones, or use other columns"
        check_limit(self.place, len(names), MAX_CATEGORIES, "different values", fix)
        spellings: dict[str, str] = {}
        for name in sorted(names, key=self.counts.__getitem__, reverse=True):
            usual = spellings.setdefault(category_key(name), name)
            if usual != name:
                fix = "Spell them alike, or give them different names if they differ"
                raise self.error(name, f" beside {self.locate(usual)}. {fix}.")
        return names
