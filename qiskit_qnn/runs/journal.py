"""The journal: a record of each job of a run, which is written before the job is sent."""

import shlex
import uuid
from pathlib import Path
from typing import Literal

from qiskit_qnn.errors import JobError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.records import RecordStore, TableSchema, field

DAMAGE_ADVICE = (
    "Going on without it could pay for a job twice. Restore the file, or delete its folder to "
    "start this run anew."
)


class CancelledError(JobError):
    """A job was cancelled, which is taken as a request to stop the work that it was part of."""


class JobRecord(Record):
    """One attempt at one job. ``tag`` names it in the ledger and at the service."""

    tag: str
    #: The call that it belongs to, its place in that call, and a hash of what it holds.
    key: str
    part: int
    digest: str
    device: str
    #: The expected cost, in the unit of its ledger.
    estimate: float
    #: What ``estimate`` would be by the service's formula, had nothing been learnt from bills.
    by_formula: float | None = None
    #: The parameter sets that it holds.
    sets: int = 0
    #: A void job failed, was cancelled or was never taken: it will give no result.
    state: Literal["open", "done", "void"] = "open"
    #: How many times sending began. The service may have accepted any of them.
    sends: int = 0
    job_id: str | None = None
    #: The tag of the session that pays for it.
    session: str | None = None
    ledger: str
    account: str | None = None
    instance: str

    @property
    def formula(self) -> float:
        """The job's cost by the service's formula."""
        return self.estimate if self.by_formula is None else self.by_formula

    @property
    def name(self) -> str:
        """The job's id, or else its tag, by which a user can find it on the service's pages."""
        return self.job_id or f"tagged {self.tag}"


class _JournalHeader(Document):
    FORMAT = "qiskit-qnn journal"
    VERSION = 2


_OF_KEY = f"{field('key')} = ?"
_IS_OPEN = f"{field('state')} = 'open'"
_SESSION = field("session")
_SCHEMA = TableSchema(
    JobRecord, indexes=(f"({field('key')})", f"(position) WHERE {_IS_OPEN}", f"({_SESSION})")
)


class Journal:
    """The record of the jobs of the run in ``folder``. Lists are oldest first.

    Only ``records`` gets slower as the journal grows, so code that runs for each job avoids it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "journal.json"
        self._store = RecordStore(self.path, _JournalHeader, _SCHEMA, DAMAGE_ADVICE)

    def records(self) -> list[JobRecord]:
        """Read every record."""
        with self._store.reading() as table:
            return list(table.everything().values())

    def records_of(self, key: str) -> list[JobRecord]:
        """Read the attempts at the jobs of the call with this key."""
        with self._store.reading() as table:
            return list(table.select(_OF_KEY, key).values())

    def open_records(self) -> list[JobRecord]:
        """Read the jobs that were not seen to end. Nothing is asked of the service.

        ``job_id`` is None where the run stopped before the service had answered.
        """
        with self._store.reading() as table:
            return list(table.select(_IS_OPEN).values())

    def latest(self) -> JobRecord | None:
        """Read the record that was added last, or give None if there is none."""
        with self._store.reading() as table:
            return table.first("TRUE", order="position DESC")

    def sessions(self) -> dict[str, JobRecord]:
        """Read the latest job of each session, by the session's tag."""
        sessions, order = {}, f"{_SESSION} DESC, position DESC"
        with self._store.reading() as table:
            # Hop from each session to the next, since grouping would visit all their jobs.
            record = table.first(f"{_SESSION} > ''", order=order)
            while record and record.session:
                sessions[record.session] = record
                record = table.first(f"{_SESSION} < ?", record.session, order=order)
        return sessions

    def write(self, *records: JobRecord) -> None:
        """Add records, or replace those with the same tags. Either all are kept or none is."""
        with self._store.editing() as table:
            table.update({record.tag: record for record in records})

    def latest_call(self) -> list[JobRecord]:
        """Read the latest call's jobs that have given a result, or may yet give one."""
        latest = self.latest()
        records = self.records_of(latest.key) if latest else []
        return [record for record in records if record.state != "void"]

    @property
    def cancel_command(self) -> str:
        """The shell command that cancels this run's jobs."""
        words = ["qiskit-qnn", "runs", "--cancel", self.folder.name]
        if self.folder.parent.resolve() != runs_folder().resolve():
            words += ["--checkpoint", str(self.folder.parent)]
        return shlex.join(words)


def new_tag() -> str:
    """Make a unique tag for a job or a session."""
    return f"qiskit-qnn-{uuid.uuid4().hex}"
