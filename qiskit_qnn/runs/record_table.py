"""A table of records in an SQLite database, with checksums, which SQLite doesn't keep itself.

Each row has a checksum. One more row, the summary, holds the exclusive-or of them all and the
total of the records' amounts. So a change updates both without reading the other rows, and a row
that is edited, removed or added by anything else shows.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

from pydantic import ValidationError

from qiskit_qnn.runs.documents import Record

R = TypeVar("R", bound=Record)
#: The position, the tag, the record as JSON, and the checksum of those three.
_Row = tuple[int, str, str, str]


class DamageError(sqlite3.DatabaseError):
    """The database is corrupt, or was changed by something other than this module."""


def field(name: str) -> str:
    """Give the SQL for a field of the records. It is NULL in records older than the field."""
    return f"json_extract(body, '$.{name}')"


@dataclass(frozen=True)
class TableSchema(Generic[R]):
    """The type of a table's records, its indexes, and the amount that is summed over them.

    Each of ``indexes`` completes the statement ``CREATE INDEX name ON records``.
    """

    record_type: type[R]
    indexes: tuple[str, ...]
    amount_of: Callable[[R], float] = lambda _: 0.0


class RecordTable(MutableMapping[str, R]):
    """A mapping from tags to records within one transaction, in the order of their insertion."""

    def __init__(self, connection: sqlite3.Connection, schema: TableSchema[R]) -> None:
        self._connection, self._schema = connection, schema
        rows = connection.execute("SELECT body, checksum FROM summary").fetchall()
        if len(rows) != 1 or _checksum(rows[0][0]) != rows[0][1]:
            raise DamageError("The summary's checksum differs.")
        #: The summary as it is stored. It changes whenever a record does.
        self.summary: str = rows[0][0]
        summary = json.loads(self.summary)
        #: What the amounts are counted in.
        self.unit: str | None = summary["unit"]
        # A fraction, so that adding and taking away amounts leaves no rounding error behind.
        self._total, self._digest = Fraction(summary["total"]), int(summary["digest"], 16)

    @classmethod
    def create(cls, connection: sqlite3.Connection, schema: TableSchema[R]) -> "RecordTable[R]":
        """Make an empty table in an empty database."""
        connection.execute("CREATE TABLE summary (body TEXT, checksum TEXT)")
        connection.execute(
            "CREATE TABLE records "
            "(position INTEGER PRIMARY KEY, tag TEXT UNIQUE, body TEXT, checksum TEXT)"
        )
        for number, index in enumerate(schema.indexes):
            connection.execute(f"CREATE INDEX index_{number} ON records {index}")
        summary = _summary(unit=None, total=Fraction(0), digest=0)
        connection.execute("INSERT INTO summary VALUES (?, ?)", (summary, _checksum(summary)))
        return cls(connection, schema)

    @property
    def total(self) -> float:
        """The sum of the records' amounts."""
        return float(self._total)

    def select(
        self, condition: str, *values: object, order: str = "position", limit: int = -1
    ) -> dict[str, R]:
        """Find the records that meet an SQL condition. It is quick where an index covers it."""
        rows = self._rows(f"WHERE {condition} ORDER BY {order} LIMIT {limit}", *values)
        return {tag: self._parse(body) for _, tag, body, _ in rows}

    def first(self, condition: str, *values: object, order: str) -> R | None:
        """Give the first of the records that ``select`` would, or None."""
        return next(iter(self.select(condition, *values, order=order, limit=1).values()), None)

    def everything(self) -> dict[str, R]:
        """Read every record, by its tag."""
        return {tag: self._parse(body) for _, tag, body, _ in self._all_rows()}

    def check(self) -> None:
        """Raise ``DamageError`` unless every row and every index is intact."""
        if self._connection.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            raise DamageError("SQLite's integrity check fails.")
        self._all_rows()

    def commit(self) -> None:
        """Store the new summary, and commit the transaction."""
        summary = _summary(self.unit, self._total, self._digest)
        if summary != self.summary:
            update = "UPDATE summary SET body = ?, checksum = ?"
            self._connection.execute(update, (summary, _checksum(summary)))
        self._connection.commit()
        self.summary = summary

    def __getitem__(self, tag: str) -> R:
        return self.select("tag = ?", tag)[tag]

    def __setitem__(self, tag: str, record: R) -> None:
        # `Record.replace` checks nothing, and a bad value would later read as damage.
        body = self._schema.record_type.model_validate(dict(record)).model_dump_json()
        position = self._remove(tag)
        if position is None:
            (last,) = self._connection.execute("SELECT max(position) FROM records").fetchone()
            position = (last or 0) + 1
        checksum = _checksum(position, tag, body)
        row = (position, tag, body, checksum)
        self._connection.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)
        self._total += Fraction(self._schema.amount_of(self._parse(body)))
        self._digest ^= int(checksum, 16)

    def __delitem__(self, tag: str) -> None:
        if self._remove(tag) is None:
            raise KeyError(tag)

    def __iter__(self) -> Iterator[str]:
        return iter(self.everything())

    def __len__(self) -> int:
        return int(self._connection.execute("SELECT count(*) FROM records").fetchone()[0])

    def _remove(self, tag: str) -> int | None:
        """Delete a record if it is there, and return the position that it had."""
        for position, _, body, checksum in self._rows("WHERE tag = ?", tag):
            self._connection.execute("DELETE FROM records WHERE position = ?", (position,))
            self._total -= Fraction(self._schema.amount_of(self._parse(body)))
            self._digest ^= int(checksum, 16)
            return position
        return None

    def _rows(self, clauses: str, *values: object) -> list[_Row]:
        query = f"SELECT position, tag, body, checksum FROM records {clauses}"
        rows = self._connection.execute(query, values).fetchall()
        if any(_checksum(*content) != checksum for *content, checksum in rows):
            raise DamageError("A row's checksum differs.")
        return rows

    def _parse(self, body: str) -> R:
        try:
            return self._schema.record_type.model_validate_json(body)
        except ValidationError as error:
            raise DamageError("A row holds no valid record.") from error

    def _all_rows(self) -> list[_Row]:
        rows, digest = self._rows("ORDER BY position"), 0
        for *_, checksum in rows:
            digest ^= int(checksum, 16)
        if digest != self._digest:
            raise DamageError("The rows aren't those that the summary counts.")
        return rows


def _summary(unit: str | None, total: Fraction, digest: int) -> str:
    return json.dumps({"unit": unit, "total": str(total), "digest": f"{digest:064x}"})


def _checksum(*content: object) -> str:
    return hashlib.sha256("\n".join(map(str, content)).encode()).hexdigest()
