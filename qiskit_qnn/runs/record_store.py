"""The files of a ledger or a journal, which any thread or process may read and change.

``NAME.sqlite`` holds the records. ``NAME.json``, the header, holds only the format and its version,
where every release looks for them. The database is made first, and gets its first new record only
once the header is there, so a crash leaves nothing that could be taken for a lost file.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Generic

from qiskit_qnn.errors import StorageError
from qiskit_qnn.runs.documents import Document, damaged, missing
from qiskit_qnn.runs.locks import locked
from qiskit_qnn.runs.migrations import records_of_version_1
from qiskit_qnn.runs.record_table import DamageError, R, RecordTable, TableSchema

_PATIENCE_SECONDS = 600
# These tell of the disk or of another process, and not of what the file holds.
_NOT_DAMAGE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}
# Each database's summary, size and time of change, when this process last knew it to be whole.
_last_seen: dict[Path, tuple[str, int, int]] = {}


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
        address = f"{self.database.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(address, _PATIENCE_SECONDS, uri=True)) as connection:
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
                raise DamageError("The file isn't of the size that it states.")
            table.check()
        _last_seen[self.database] = state

    def _state(self, table: RecordTable[R]) -> tuple[str, int, int]:
        status = self.database.stat()
        return table.summary, status.st_size, status.st_mtime_ns

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        """Turn the errors of SQLite and of the system into ``StorageError``."""
        try:
            yield
        except OSError as error:
            raise StorageError(f"Can't {verb} {self.database}: {error.strerror}.") from error
        except (sqlite3.Error, UnicodeDecodeError) as error:
            # The lowest byte is the kind of error, and the rest is detail.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                raise StorageError(f"Can't {verb} {self.database}: {error}.") from error
            _last_seen.pop(self.database, None)
            raise damaged(self.database, self._advice) from error
