"""Columns of text cells, and how they become numbers or categories."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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


def text_cells(values: pd.Series) -> pa.Array:
    """Convert values of any type to text, as a clean CSV file would spell them."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf":
        numbers = values.to_numpy(float if values.dtype.kind == "f" else None)
        return pa.array(numbers, from_pandas=True).cast(pa.string()).fill_null("")
    # In a column of objects, True and 1 would count as one value.
    codes, distinct = (values.map(as_text) if values.dtype == object else values).factorize()
    return pa.array([*map(as_text, distinct), ""], pa.string()).take(codes % (len(distinct) + 1))


def read_numbers(cells: pa.Array, mark: str) -> Floats:
    """Parse the cells with ``mark`` as the decimal mark. A cell that is no number becomes NaN."""
    plain = cells
    if mark == ",":  # Swapping the marks in the bytes is several times quicker than in each cell.
        nulls, offsets, data = cells.buffers()
        swapped = pa.py_buffer(bytes(data or b"").translate(bytes.maketrans(b",.", b".,")))
        plain = pa.Array.from_buffers(
            cells.type, len(cells), [nulls, offsets, swapped], offset=cells.offset
        )
    with suppress(pa.ArrowInvalid):
        plain[:100].cast(pa.float64())  # A cast that fails is slow, so try a few cells first.
        return np.asarray(plain.cast(pa.float64()))
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
        cells = pc.replace_substring(cells, "∞", "inf")
    cells = pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERNS[mark]), cells, None)
    for thousands in THOUSANDS_MARKS[mark]:
        cells = pc.replace_substring(cells, thousands, "")
    return np.asarray(pc.replace_substring(cells, mark, ".").cast(pa.float64()))


@dataclass(frozen=True)
class Column:
    """One column's cells, and where they stand, so that an error can point at one."""

    source: str
    name: str
    cells: pa.Array
    rows: Any
    is_declared_categorical: bool = False

    @property
    def place(self) -> str:
        return f"{self.source}: column {quoted(self.name)}"

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each cell occurs, in the order of first appearance."""
        cells, counts = self.cells.value_counts().flatten()
        return dict(zip(cells.to_pylist(), counts.to_pylist(), strict=True))

    @cached_property
    def _is_present(self) -> pa.Array:
        return pc.invert(pc.is_in(self.cells, _MISSING))

    @cached_property
    def values(self) -> pa.Array:
        """The cells that can't be taken for a missing number."""
        return (
            self.cells if pc.all(self._is_present).as_py() else self.cells.filter(self._is_present)
        )

    @cached_property
    def words(self) -> pa.Array:
        """The cells that are neither numbers nor missing."""
        if self.readings:
            return self.values[:0]
        # Most words show at once, by a letter that no number has.
        is_word = np.array(pc.match_substring_regex(self.values, "(?i)[a-dghj-mo-su-xz]"))
        if is_word.all():
            return self.values
        rest = self.values.filter(~is_word)
        is_word[~is_word] = np.isnan(read_numbers(rest, ".")) & np.isnan(read_numbers(rest, ","))
        return self.values.filter(is_word)

    @cached_property
    def readings(self) -> dict[str, Floats]:
        """The values as floats, for each decimal mark with which all of them are numbers."""
        start = self.values[:20].to_pylist()
        marks = [m for m in ".," if all(as_number(cell, m) is not None for cell in start)]
        readings = {mark: read_numbers(self.values, mark) for mark in marks}
        return {mark: floats for mark, floats in readings.items() if not np.isnan(floats).any()}

    def locate(self, cell: object) -> str:
        """The cell and the first row that holds it, for a message."""
        shown = quoted(str(cell)) if str(cell) else "nothing"
        return f"{shown} in row {self.rows[self.cells.index(str(cell)).as_py()]}"

    def error(self, cell: object, problem: str) -> DataError:
        return DataError(f"{self.place} has {self.locate(cell)}{problem}")

    def numbers(self, neighbours: Sequence["Column"] = (), separator: str = ",") -> Floats:
        """Read the cells as floats. The other columns and the separator settle what 1,234 is."""
        if len(self.words):
            fix = "Correct it, empty the cell, or leave the column out with --drop"
            raise self.error(self.words[0], f", where a number belongs. {fix}.")
        values = self.readings[self._decimal_mark(neighbours, separator)]
        if (infinite := np.isinf(values)).any():
            cell = self.values[infinite.argmax()]
            raise self.error(cell, ", which isn't finite. Correct it or empty the cell.")
        numbers = np.full(len(self.cells), np.nan)
        numbers[np.asarray(self._is_present)] = values
        return numbers

    def _decimal_mark(self, neighbours: Sequence["Column"], separator: str) -> str:
        if not self.readings:
            comma, point = (
                self.values[np.isnan(read_numbers(self.values, m)).argmax()] for m in ".,"
            )
            raise self.error(point, f" but {self.locate(comma)}. Use one decimal mark throughout.")
        if len(self.readings) == 1:
            return min(self.readings)
        unclear = self.values.filter(self.readings["."] != self.readings[","])
        if not len(unclear):
            return "."
        elsewhere = {min(c.readings) for c in neighbours if len(c.readings) == 1}
        points = not pc.any(pc.match_substring(unclear, ",")).as_py()
        # A point groups thousands only where semicolons and decimal commas are the custom.
        if points and separator != ";" and elsewhere != {","}:
            return "."
        if len(elsewhere) == 1 and not (points and separator == ","):
            return min(elsewhere)
        small, large = sorted(as_number(str(unclear[0]), mark) or 0.0 for mark in ".,")
        raise self.error(
            unclear[0],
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

    def categories(self, known: Iterable[str]) -> pd.Series:
        """Read the cells as text, spelt as in ``known`` where they match, and NaN where missing."""
        exact = set(known)
        by_key = {category_key(category): category for category in sorted(exact)}

        def spelling(cell: str) -> str | None:
            if cell in exact:
                return cell
            return None if cell in MISSING_WORDS else by_key.get(category_key(cell), cell)

        encoded = self.cells.dictionary_encode()
        spelt = pa.array(map(spelling, encoded.dictionary.to_pylist()), pa.string())
        return pd.Series(spelt.take(encoded.indices), dtype="str", name=self.name)
