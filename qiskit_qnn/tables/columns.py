"""Columns of text cells, and how they become numbers or categories."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MISSING_WORDS,
    as_number,
    category_key,
    is_missing_number,
    is_number,
    is_word,
    quoted,
    respell,
)
from qiskit_qnn.tables.limits import MAX_CATEGORIES, check_limit


@dataclass(frozen=True)
class Column:
    """One column's cells, and where they stand, so that an error can point at one."""

    source: str
    name: str
    cells: Sequence[str]
    rows: Sequence[object]

    @property
    def place(self) -> str:
        return f"{self.source}: column {quoted(self.name)}"

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each cell occurs, in the order of first appearance."""
        return Counter(self.cells)

    @cached_property
    def values(self) -> list[str]:
        """The distinct cells that can't be taken for a missing number."""
        return [cell for cell in self.counts if not is_missing_number(cell)]

    @cached_property
    def words(self) -> list[str]:
        """The distinct cells that are neither numbers nor missing."""
        return [cell for cell, n in self._with_point.items() if n is None and is_word(cell)]

    @cached_property
    def _with_point(self) -> dict[str, float | None]:
        return {cell: as_number(cell) for cell in self.values}

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks with which every cell reads as a number."""
        marks = set() if None in self._with_point.values() else {"."}
        return marks | ({","} if all(as_number(c, ",") is not None for c in self.values) else set())

    def count(self, cells: Iterable[str]) -> int:
        """How many rows hold one of these distinct cells."""
        return sum(self.counts[cell] for cell in cells)

    def locate(self, cell: str) -> str:
        """The cell and the first row that holds it, for a message."""
        shown = quoted(cell) if cell else "nothing"
        return f"{shown} in row {self.rows[self.cells.index(cell)]}"

    def error(self, cell: str, problem: str) -> DataError:
        return DataError(f"{self.place} has {self.locate(cell)}{problem}")

    def holds_numbers(self) -> bool:
        """Whether these are numbers, counting those that a few stray words would hide."""
        numbers = len(self.values) - len(self.words)
        few_words = self.count(self.words) <= 0.2 * self.count(self.values)
        return few_words or numbers > len(self.words)

    def numbers(self, neighbours: Sequence["Column"] = (), separator: str = ",") -> Floats:
        """The cells as floats. The file's other columns and separator settle what 1,234 is."""
        if self.words:
            fix = "Correct it, empty the cell, or leave the column out with --drop"
            raise self.error(self.words[0], f", where a number belongs. {fix}.")
        mark = self._decimal_mark(neighbours, separator)
        values = self._with_point if mark == "." else {c: as_number(c, mark) for c in self.values}
        numbers = np.array([values.get(cell) for cell in self.cells], dtype=float)
        if (infinite := np.isinf(numbers)).any():
            cell = self.cells[int(infinite.argmax())]
            raise self.error(cell, ", which isn't finite. Correct it or empty the cell.")
        return numbers

    def _decimal_mark(self, neighbours: Sequence["Column"], separator: str) -> str:
        if not self.decimal_marks:
            comma, point = (next(c for c in self.values if as_number(c, m) is None) for m in ".,")
            raise self.error(point, f" but {self.locate(comma)}. Use one decimal mark throughout.")
        if len(self.decimal_marks) == 1:
            return min(self.decimal_marks)
        unclear = [cell for cell in self.values if as_number(cell, ".") != as_number(cell, ",")]
        if not unclear:
            return "."
        elsewhere = {min(c.decimal_marks) for c in neighbours if len(c.decimal_marks) == 1}
        points = not any("," in cell for cell in unclear)
        # A point groups thousands only where semicolons and decimal commas are the custom.
        if points and separator != ";" and elsewhere != {","}:
            return "."
        if len(elsewhere) == 1 and not (points and separator == ","):
            return min(elsewhere)
        small, large = sorted(as_number(unclear[0], mark) or 0.0 for mark in ".,")
        raise self.error(
            unclear[0],
            f", which could be {small:g} or {large:g}. Save the file with commas between "
            "columns, decimal points and no thousands separators.",
        )

    def category_names(self) -> list[str]:
        """The distinct categories, refusing two spellings of what may be one."""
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
        """The cells as text, spelt as in ``known`` where they match, and NaN where missing."""
        spelling = respell(self.counts, known)
        return pd.Series([spelling[cell] for cell in self.cells], dtype="str", name=self.name)


def mostly_numbers(cells: Iterable[str]) -> bool:
    """Whether numbers outnumber words among the cells."""
    return sum(is_number(cell) - is_word(cell) for cell in cells) > 0
