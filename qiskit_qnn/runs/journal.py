"""The jobs of one run, each written down before it is sent."""

import shlex
import uuid
from pathlib import Path
from typing import Literal

from qiskit_qnn.errors import JobError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.record_store import RecordStore
from qiskit_qnn.runs.record_table import TableSchema, field

DAMAGE_ADVICE = (
    "Going on without it could pay for a job twice. Restore the file, or delete its folder to "
    "start this run anew."
)


class CancelledError(JobError):
    """Somebody stopped a job, and so presumably the work that it was part of."""


class JobRecord(Record):
    """One try at one job. ``tag`` names it in the ledger and at the service."""

    tag: str
    #: The call that it belongs to, its place in that call, and a hash of what it holds.
    key: str
    part: int
    digest: str
    device: str
    #: In the unit of its ledger.
    estimate: float
    #: What ``estimate`` would be by the service's formula, had nothing been learnt from bills.
    by_formula: float | None = None
    #: A void job failed, was cancelled or was never taken: it will give no result.
    state: Literal["open", "done", "void"] = "open"
    #: How often sending began. The service may have taken it any of those times.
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
        """What to look for on the service's own pages."""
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
    """The jobs of the run in ``folder``. Lists are oldest first.

    Only ``records`` takes longer as the journal grows, so work done for each job uses the others.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "journal.json"
        self._store = RecordStore(self.path, _JournalHeader, _SCHEMA, DAMAGE_ADVICE)

    def records(self) -> list[JobRecord]:
        """Every record."""
        with self._store.reading() as table:
            return list(table.everything().values())

    def records_of(self, key: str) -> list[JobRecord]:
        """The tries at one call's jobs."""
        with self._store.reading() as table:
            return list(table.select(_OF_KEY, key).values())

    def open_records(self) -> list[JobRecord]:
        """The jobs that were not seen to end."""
        with self._store.reading() as table:
            return list(table.select(_IS_OPEN).values())

    def latest(self) -> JobRecord | None:
        """The record that was added last, or None if there is none."""
        with self._store.reading() as table:
            return table.first("TRUE", order="position DESC")

    def sessions(self) -> dict[str, JobRecord]:
        """The latest job of each session, by the session's tag."""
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
        """Those of the latest call's jobs that may yet give a result."""
        latest = self.latest()
        records = self.records_of(latest.key) if latest else []
        return [record for record in records if record.state != "void"]

    def latest_call_cost(self) -> float:
        """The estimate for the jobs of ``latest_call``."""
        return sum(record.estimate for record in self.latest_call())

    @property
    def cancel_command(self) -> str:
        words = ["qiskit-qnn", "runs", "--cancel", self.folder.name]
        if self.folder.parent.resolve() != runs_folder().resolve():
            words += ["--checkpoint", str(self.folder.parent)]
        return shlex.join(words)


def unfinished_jobs(folder: Path) -> list[JobRecord]:
    """The run's jobs that were not seen to end. Nothing is asked of the service.

    ``job_id`` is None where the run stopped before the service had answered.
    """
    return Journal(folder).open_records()


def new_tag() -> str:
    return f"qiskit-qnn-{uuid.uuid4().hex}"
