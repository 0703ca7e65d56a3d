"""The files of a ledger or a journal: checksummed records that any thread or process may change.

``NAME.sqlite`` holds the records. ``NAME.json``, the header, holds only the format and its version,
where every release looks for them. The database is made first, and gets its first new record only
once the header is there, so a crash leaves nothing that could be taken for a lost file.

SQLite keeps no checksums, so each row has one of ours. One more row, the summary, holds the
exclusive-or of them all and the total of the records' amounts. So a change updates both without
reading the other rows, and a row that is edited, removed or added by anything else shows.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from pydantic import ValidationError

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import explained, locked, sync_folder
from qiskit_qnn.runs.documents import Document, Record, damaged, missing
from qiskit_qnn.runs.migrations import records_of_version_1

R = TypeVar("R", bound=Record)
#: The position, the tag, the record as JSON, and the checksum of those three.
_Row = tuple[int, str, str, str]

_PATIENCE_SECONDS = 600
# These tell of the disk or of another process, and not of what the file holds.
_NOT_DAMAGE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}
# Each database's summary, size and time of change, when this process last knew it to be whole.
_last_seen: dict[Path, tuple[str, int, int]] = {}


class _DamageError(sqlite3.DatabaseError):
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
            raise _DamageError("The summary's checksum differs.")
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
        """Raise ``_DamageError`` unless every row and every index is intact."""
        if self._connection.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            raise _DamageError("SQLite's integrity check fails.")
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
            raise _DamageError("A row's checksum differs.")
        return rows

    def _parse(self, body: str) -> R:
        try:
            return self._schema.record_type.model_validate_json(body)
        except ValidationError as error:
            raise _DamageError("A row holds no valid record.") from error

    def _all_rows(self) -> list[_Row]:
        rows, digest = self._rows("ORDER BY position"), 0
        for *_, checksum in rows:
            digest ^= int(checksum, 16)
        if digest != self._digest:
            raise _DamageError("The rows aren't those that the summary counts.")
        return rows


class RecordStore(Generic[R]):
    """A set of records on disk, each under a tag.

    ``path`` is the header file, and ``advice`` ends any message about damage.
    """

    def __init__(
        self, path: Path, header: type[Document], schema: TableSchema[R], advice: str
    ) -> None:
        self.path, self.database = path, path.with_suffix(".sqlite")
        self._header, self._schema, self._advice = header, schema, advice
        self._lock = path.with_suffix(".lock")

    @contextmanager
    def reading(self) -> Iterator[RecordTable[R]]:
        """Open the records for reading, as they are at one instant. No file is made or migrated."""
        with self._explained("read"):
            version, content = self._read_header()
            if version == self._header.VERSION:
                with self._opened() as table:
                    yield table
            else:
                with closing(sqlite3.connect(":memory:")) as connection:
                    yield self._filled(connection, content)

    @contextmanager
    def editing(self) -> Iterator[RecordTable[R]]:
        """Lock and open the records for changing. An exception or a crash undoes all changes."""
        with locked(self._lock), self._explained("write"):
            version, content = self._read_header()
            if version != self._header.VERSION:
                self._create(content)
            with self._opened() as table:
                yield table
                table.commit()
                _last_seen[self.database] = self._state(table)

    def reset(self) -> None:
        """Replace the files, whatever state they are in, with those of an empty store."""
        with locked(self._lock), self._explained("write"):
            self._create(None)

    def _read_header(self) -> tuple[int | None, Any]:
        """Read the store's version and the header's content. Both are None for a new store."""
        stored = self._header.read_any_version(self.path, self._advice)
        if stored is None and self._has_records():
            # Another process may have made the store since the first look.
            stored = self._header.read_any_version(self.path, self._advice)
            if stored is None:
                raise missing(self.path, self._advice)
        return stored or (None, None)

    def _has_records(self) -> bool:
        if not self.database.exists():
            return False
        with self._opened() as table:
            return len(table) > 0

    def _create(self, old_content: Any) -> None:
        """Write a new database, and then the header, without which the database is ignored."""
        draft = self.database.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        try:
            with closing(sqlite3.connect(draft)) as connection:
                connection.execute("PRAGMA journal_mode = MEMORY")
                self._filled(connection, old_content).commit()
            # SQLite would undo an old database's unfinished change in the new one.
            Path(f"{self.database}-journal").unlink(missing_ok=True)
            draft.replace(self.database)
        finally:
            draft.unlink(missing_ok=True)
        # Any of the folders may be new too, and a job is about to rest on these files.
        for folder in self.database.resolve().parents:
            sync_folder(folder)
        self._header().write(self.path)

    def _filled(self, connection: sqlite3.Connection, old_content: Any) -> RecordTable[R]:
        """Make a table, and fill it with the records of a version 1 file if there are any."""
        connection.execute("BEGIN")
        table = RecordTable.create(connection, self._schema)
        if old_content is not None:
            try:
                table.unit, records = records_of_version_1(self._header.FORMAT, old_content)
                for tag, record in records.items():
                    table[tag] = self._schema.record_type.model_validate(record)
            except (ValueError, LookupError, TypeError) as error:
                raise damaged(self.path, self._advice) from error
        return table

    @contextmanager
    def _opened(self) -> Iterator[RecordTable[R]]:
        """Begin a transaction on the database. Leaving it undoes whatever wasn't committed."""
        if not self.database.exists():
            raise missing(self.database, self._advice)
        with closing(_connect_to_existing(self.database)) as connection:
            # A commit is the removal of SQLite's journal, which only EXTRA makes durable at once.
            connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
            connection.execute("BEGIN")
            table = RecordTable(connection, self._schema)
            self._check_if_in_doubt(connection, table)
            yield table

    def _check_if_in_doubt(self, connection: sqlite3.Connection, table: RecordTable[R]) -> None:
        """Check the whole database when it is first opened, and after another program edits it.

        This package's writers update the summary along with the file, so their changes need no
        check.
        """
        state, before = self._state(table), _last_seen.get(self.database)
        if before is None or (state != before and table.summary == before[0]):
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            if connection.execute(query).fetchone()[0] != state[1]:
                raise _DamageError("The file isn't of the size that it states.")
            table.check()
        _last_seen[self.database] = state

    def _state(self, table: RecordTable[R]) -> tuple[str, int, int]:
        status = self.database.stat()
        return table.summary, status.st_size, status.st_mtime_ns

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        """Turn the errors of SQLite and of the system into ``StorageError``."""
        try:
            with explained(verb, self.database):
                yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            # The lowest byte is the kind of error, and the rest is detail.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                raise StorageError(f"Can't {verb} {self.database}: {error}.") from error
            _last_seen.pop(self.database, None)
            raise damaged(self.database, self._advice) from error


def _connect_to_existing(database: PurePath) -> sqlite3.Connection:
    # `as_uri` would write a Windows share's server as a host, which SQLite refuses.
    address = f"file:{quote(bytes(database), safe='')}?mode=rw"
    return sqlite3.connect(address, timeout=_PATIENCE_SECONDS, uri=True)


def _summary(unit: str | None, total: Fraction, digest: int) -> str:
    return json.dumps({"unit": unit, "total": str(total), "digest": f"{digest:064x}"})


def _checksum(*content: object) -> str:
    return hashlib.sha256("\n".join(map(str, content)).encode()).hexdigest()
