"""The jobs of one run, each written down before it is sent."""

import hashlib
import shlex
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from qiskit_qnn.errors import JobError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.locks import locked

if TYPE_CHECKING:
    from qiskit_qnn.backends.hardware.device import Job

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
    estimate: float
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
    def name(self) -> str:
        """What to look for on the service's own pages."""
        return self.job_id or f"tagged {self.tag}"


class _Pages(Document):
    FORMAT = "qiskit-qnn journal"

    jobs: dict[str, JobRecord] = Field(default_factory=dict)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "journal.json"

    def records(self) -> list[JobRecord]:
        """Oldest first."""
        return list(self._read().jobs.values())

    def write(self, *records: JobRecord) -> None:
        """Add records, or replace those with the same tags."""
        with locked(self.path.with_suffix(".lock")):
            _Pages(jobs=self._read().jobs | {r.tag: r for r in records}).write(self.path)

    def latest_call_seconds(self) -> float:
        """The estimate for those of the latest call's jobs that may yet give a result."""
        records = self.records()
        return sum(r.estimate for r in records if r.key == records[-1].key and r.state != "void")

    @property
    def cancel_command(self) -> str:
        words = ["qiskit-qnn", "runs", "--cancel", self.folder.name]
        if self.folder.parent.resolve() != runs_folder().resolve():
            words += ["--checkpoint", str(self.folder.parent)]
        return shlex.join(words)

    def _read(self) -> _Pages:
        return _Pages.read(self.path, DAMAGE_ADVICE) or _Pages()


def unfinished_jobs(folder: Path) -> list[JobRecord]:
    """The run's jobs that were not seen to end. Nothing is asked of the service.

    ``job_id`` is None where the run stopped before the service had answered.
    """
    return [record for record in Journal(folder).records() if record.state == "open"]


def new_tag() -> str:
    return f"qiskit-qnn-{uuid.uuid4().hex}"


def digest_of(job: "Job") -> str:
    """A hash of what decides how a job's bits are read, which is the same in every process."""
    circuit = job.circuit
    wiring = [
        (step.name, [circuit.find_bit(bit).index for bit in (*step.qubits, *step.clbits)])
        for step in circuit.data
    ]
    # Sorted, because a transpiler may list gates on separate wires in any order. Single
    # precision, because another processor may round the last bits of an angle differently.
    layout = repr((sorted(wiring), job.values.shape, job.shots)).encode()
    return hashlib.sha256(layout + job.values.astype("<f4").tobytes()).hexdigest()
