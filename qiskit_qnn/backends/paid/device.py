"""The calibrations that a run's jobs were built from, so that each job can be built again.

The base of paid devices, which run each call once however often its run is resumed.
"""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from qiskit.transpiler import Target

from qiskit_qnn.backends.hardware.chip import Chip, OperationCalibration
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import BudgetError, JobError, StorageError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal
from qiskit_qnn.runs.ledger import Budget, refuse_remote_worker
from qiskit_qnn.runs.run import Run

_FILE = "calibrations.json"


class _Change(Record):
    """A calibration that holds for the journal's jobs from the position ``first_job`` on."""

    first_job: int
    figures: tuple[OperationCalibration, ...]


class _Changes(Document):
    FORMAT = "qiskit-qnn calibrations"

    changes: tuple[_Change, ...]


class Calibrations:
    """Tracks a run's first calibration, and each that it moved to because a tile had gone bad.

    A change is stored before its first job is journalled. So whenever the process dies, a
    record's place in the journal says which calibration its job was built from.
    """

    def __init__(self, first: Target, journal: Journal | None, is_pinned: bool) -> None:
        self._first, self._chip = first, Chip.read(first, width=0)
        #: What new jobs are built from.
        self.current = first
        # The figures of ``current``, unless they are stored elsewhere.
        self._figures: tuple[OperationCalibration, ...] | None = None
        self._last_offered = self._chip.figures
        if changes := _stored(journal):
            self._last_offered = changes[-1].figures
            self._move_to(changes[-1].figures, self._target(changes[-1].figures))
        elif not is_pinned:
            self._figures = self._chip.figures

    def offer(self, latest: Target, moves_to: Callable[[Target], bool]) -> bool:
        """Make the latest calibration current, if it is new and ``moves_to`` accepts it."""
        read = Chip.read(latest, width=0).figures
        figures = tuple(figure for figure in read if figure.name in self._chip.operations)
        if figures == self._last_offered:
            return False
        target = self._target(figures)
        if has_moved := moves_to(target):
            self._move_to(figures, target)
        self._last_offered = figures
        return has_moved

    def store(self, journal: Journal) -> None:
        """Record that the jobs which are journalled next are built from ``current``."""
        changes, path = _stored(journal), journal.folder / _FILE
        if self._figures is None:
            # A try that died before its first job may have left one.
            path.unlink(missing_ok=True)
        elif not changes or changes[-1].figures != self._figures:
            change = _Change(first_job=len(journal.records()), figures=self._figures)
            _Changes(changes=(*changes, change)).write(path)

    def of_job(self, journal: Journal, record: JobRecord) -> Target:
        """Give the calibration that a journalled job was built from."""
        changes = _stored(journal)
        if not changes:
            return self._first
        place = [other.tag for other in journal.records()].index(record.tag)
        before = [change.figures for change in changes if change.first_job <= place]
        if not before:
            return self._first
        return self.current if before[-1] == self._figures else self._target(before[-1])

    def _move_to(self, figures: tuple[OperationCalibration, ...], target: Target) -> None:
        self._figures, self.current = figures, target

    def _target(self, figures: tuple[OperationCalibration, ...]) -> Target:
        return replace(self._chip, figures=figures).whole_target()


def _stored(journal: Journal | None) -> tuple[_Change, ...]:
    """Read the run's changes of calibration. They don't count until the run has a job."""
    if journal is None or not (journal.folder / _FILE).exists() or journal.latest() is None:
        return ()
    stored = _Changes.read(journal.folder / _FILE, DAMAGE_ADVICE)
    return stored.changes if stored else ()


#: The journal's key for a call outside a fit, which is the only call of its run.
ONLY_CALL = "call"


class PaidDevice(Device):
    """Looks up each job in the run's journal, and checks the new ones against the budget.

    A subclass says how its service prices a job, runs one, and finds one again.
    """

    #: Who pays, as the journal records it. A service with no instances leaves them as they are.
    account: str | None = None
    instance: str = ""
    #: Whether to wait for the first job's bill before going on, where bills can come late.
    waits_for_first_bill = False
    _calibrations: Calibrations

    def __init__(self, budget: Budget, run: Run) -> None:
        self.budget = budget
        #: The run whose journal gets the jobs. A call outside a fit lends its own.
        self.owner = run
        # The cost of work that was admitted because part of it seemed to be paid for. It is
        # checked again before the next job, when the journal has shown what really is.
        self._to_check_again = 0.0

    @abstractmethod
    def cost(self, usage: Usage) -> float:
        """Give the price of this work, in the budget's unit."""

    @abstractmethod
    def recover(self, journal: Journal, record: JobRecord) -> JobRecord | None:
        """Look for an earlier attempt at a job. Return its updated record, or None if lost."""

    @abstractmethod
    def run_job(
        self,
        job: Job,
        journal: Journal,
        blank: JobRecord,
        earlier: JobRecord | None,
        seed: int | None,
    ) -> JobResult:
        """Get the result of the ``earlier`` attempt, or else journal, reserve and send a new one.

        ``blank`` is the record for a new attempt, which lacks only a tag.
        """

    @abstractmethod
    def may_give_result(self, journal: Journal, record: JobRecord) -> bool:
        """Whether an attempt that isn't void has a result, or is known to be on its way to one."""

    @abstractmethod
    def latest_target(self) -> Target | None:
        """Fetch the device's current calibration, or give None if it can't be had."""

    def follow_calibration(self, is_pinned: bool) -> None:
        """Switch to the calibration that the run last used. Call this once ``target`` is set.

        ``is_pinned`` says whether ``pin`` stores the first calibration. Otherwise it is stored with
        the later ones.
        """
        self._calibrations = Calibrations(self.target, self.owner.journal, is_pinned)
        self.target = self._calibrations.current

    def target_for(self, key: str | None, moves_to: Callable[[Target], bool]) -> Target:
        journal = self.owner.journal
        assert journal is not None
        with self._saying_how_to_go_on(journal):
            tries = [r for r in journal.records_of(key or ONLY_CALL) if r.state != "void"]
            if any(self.may_give_result(journal, record) for record in tries):
                return self._calibrations.of_job(journal, tries[0])
            if (latest := self.latest_target()) and self._calibrations.offer(latest, moves_to):
                self.target = self._calibrations.current
            # These never reached the service, and were built for tiles that have since been left.
            if tries and self._calibrations.of_job(journal, tries[0]) is not self.target:
                for record in tries:
                    self.abandon(journal, record)
            return self.target

    def require(self, cost: float) -> None:
        """Raise ``BudgetError`` unless this much of the cap is left."""
        self.budget.admit(cost)

    def check_cap(self, usage: Usage) -> None:
        """Raise ``BudgetError`` if this work would pass the cap, without asking the service."""
        self.require(self.cost(usage))

    def abandon(self, journal: Journal, record: JobRecord) -> None:
        """Give up an attempt whose result would be of no use."""
        journal.write(record.replace(state="void"))

    def tidy_up(self, journal: Journal) -> None:
        """Clean up after an earlier process, which may have left a session open, for instance."""

    def pin(self, journal: Journal) -> None:
        """Store what must stay the same throughout the run, before its first job."""

    def draw_seed(self, rng: np.random.Generator) -> int | None:
        """Draw the seed for the next job, if the device takes one."""
        return None

    def how_to_go_on(self, journal: Journal) -> str:
        """Say what the user can do after a call has been stopped."""
        return "Run the same fit or call again to resume."

    def admit(self, usage: Usage, paid_elsewhere: float = 0.0) -> None:
        """Raise ``BudgetError`` if this work, less what may be paid for, would pass the cap."""
        # A resumed run may begin by repeating its latest call, which is paid for.
        journal = self.owner.journal
        paid = paid_elsewhere + (journal.latest_call_cost() if journal else 0.0)
        self.require(self.cost(usage) - paid)
        self._to_check_again = self.cost(usage) if paid else 0.0

    def count_as_paid(self, usage: Usage) -> None:
        """Subtract from the admitted work a call that turned out to be paid for already."""
        self._to_check_again = max(self._to_check_again - self.cost(usage), 0.0)

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        journal = self.owner.journal
        assert journal is not None
        refuse_remote_worker(self.budget.ledger.name)
        with self._saying_how_to_go_on(journal):
            return self._run(jobs, rng, journal, key or ONLY_CALL)

    @contextmanager
    def _saying_how_to_go_on(self, journal: Journal) -> Iterator[None]:
        """Add advice on resuming to any error or interruption in the block."""
        try:
            yield
        except KeyboardInterrupt:
            notify(f"Interrupted. {self.how_to_go_on(journal)}")
            raise
        except JobError as error:
            error.args = (f"{error} {self.how_to_go_on(journal)}",)
            raise error from None
        except BudgetError as error:
            if not any(record.state == "done" for record in journal.records()):
                raise
            kept = "What has run so far is kept, and running it again then carries on from there."
            raise BudgetError(f"{error} {kept}", error.affordable) from None

    def _run(
        self, jobs: Sequence[Job], rng: np.random.Generator, journal: Journal, key: str
    ) -> list[JobResult]:
        blanks = [self._blank_record(job, key, part) for part, job in enumerate(jobs)]
        self.tidy_up(journal)
        earlier = self._take_up(journal, key, [blank.digest for blank in blanks])
        paid = [blanks[p].estimate for p, r in earlier.items() if r.job_id or r.state == "done"]
        whole = max(self._to_check_again, sum(blank.estimate for blank in blanks))
        self._to_check_again = 0.0
        if len(paid) < len(jobs):
            self.require(whole - sum(paid))
        if journal.latest() is None:
            self.pin(journal)
        if not earlier:
            self._calibrations.store(journal)
        self.owner.note_device(self.name)
        return [
            self.run_job(job, journal, blank, earlier.get(blank.part), self.draw_seed(rng))
            for job, blank in zip(jobs, blanks, strict=True)
        ]

    def _blank_record(self, job: Job, key: str, part: int) -> JobRecord:
        return JobRecord(
            tag="",
            key=key,
            part=part,
            digest=digest_of(job),
            device=self.name,
            estimate=self.cost(job.usage),
            ledger=self.budget.ledger.name,
            account=self.account,
            instance=self.instance,
        )

    def _take_up(self, journal: Journal, key: str, digests: list[str]) -> dict[int, JobRecord]:
        """Find the earlier attempts at this call's jobs, by their position in the call."""
        latest, tries = journal.latest(), {}
        for record in journal.records_of(key):
            if record.state == "void":
                continue
            if digests[record.part : record.part + 1] == [record.digest]:
                if recovered := self.recover(journal, record):
                    tries[record.part] = recovered
            elif latest and latest.key != key:
                raise StorageError(
                    f"{journal.path} shows that {key} and later jobs were paid for, with other "
                    "angles than the run has now. Restore the run's checkpoint, or delete its "
                    "folder to start anew."
                )
            else:
                notify(
                    f"The job for {key} has changed since {record.name} was sent, as it can when a "
                    "library is upgraded. That result is of no use, so a new job takes its place."
                )
                self.abandon(journal, record)
        return tries


def digest_of(job: Job) -> str:
    """Hash a job's wiring, values and shots, with the same result in every process."""
    wiring = [
        (step.name, [circuit.find_bit(bit).index for bit in (*step.qubits, *step.clbits)])
        for circuit in job.circuits
        for step in circuit.data
    ]
    # Sorted, because a transpiler may list gates on separate wires in any order. Single
    # precision, because another processor may round the last bits of an angle differently.
    layout = repr((sorted(wiring), job.values.shape, job.shots)).encode()
    return hashlib.sha256(layout + job.values.astype("<f4").tobytes()).hexdigest()
