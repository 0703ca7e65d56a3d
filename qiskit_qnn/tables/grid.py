"""The one form that every kind of file is read into: Arrow columns of text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qiskit_qnn.arrays import Bools, Ints
from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.columns import Column, text_cells

Rows = dict[int, list[str]]  # by their numbers in the file


@dataclass(frozen=True)
class Grid:
    """A source's cells, and the number that each row has in the file."""

    source: str
    columns: Sequence[pa.Array]
    rows: Ints
    #: Empty if there is no header, and None while the first row may still prove to be one.
    header: list[str] | None = None
    separator: str = ","
    notes: tuple[str, ...] = ()
    #: Titles and comments that were skipped.
    skipped: tuple[str, ...] = ()
    #: The last of those as names, if it has one for each column. ``np.savetxt`` writes them so.
    commented_names: list[str] | None = None
    #: The columns that the file declares to be categories.
    categorical: Sequence[str] = ()
    #: The label's name, if the file says which it is. With no header, it is the last column.
    label: str | None = None

    @classmethod
    def from_frame(cls, source: str, frame: pd.DataFrame, header: list[str] | None) -> Self:
        columns = [text_cells(values) for _, values in frame.items()]
        return cls(source, columns, np.arange(1, len(frame) + 1), header)

    @cached_property
    def filled_rows(self) -> Bools:
        filled = np.zeros(len(self.rows), dtype=bool)
        for cells in self.columns:
            if not filled.all():
                filled |= np.asarray(pc.not_equal(cells, ""))
        return filled

    @cached_property
    def filled_columns(self) -> list[bool]:
        return [bool(np.any(pc.binary_length(cells))) for cells in self.columns]

    @cached_property
    def top(self) -> Rows:
        """The first rows that hold anything."""
        places = np.flatnonzero(self.filled_rows)[: 200 if len(self.columns) < 200 else 20]
        rows = zip(*(cells.take(places).to_pylist() for cells in self.columns), strict=True)
        return dict(zip(self.rows[places].tolist(), map(list, rows), strict=True))

    def keep(self, rows: Bools) -> Self:
        """The grid with only the rows that are marked."""
        if rows.all():
            return self
        mask = pa.array(rows)
        return replace(self, columns=[c.filter(mask) for c in self.columns], rows=self.rows[rows])

    def named_columns(self, names: Sequence[str], places: Sequence[int]) -> list[Column]:
        """The columns at ``places``, under ``names``."""
        if not len(self.rows):
            raise DataError(f"{self.source} has a header but no rows of data.")
        return [
            Column(self.source, name, self.columns[place], self.rows, name in self.categorical)
            for name, place in zip(names, places, strict=True)
        ]


def extent(row: Sequence[object]) -> int:
    """How many cells a row has, without the empty ones at its end."""
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def joined(row: list[str], separator: str = ", ") -> str:
    return separator.join(filter(None, row))
