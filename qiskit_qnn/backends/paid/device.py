"""``PaidDevice``, which gets each job of a run done once, however often the run is resumed."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from inspect import get_annotations

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.backends.hardware.chip import Chip, OperationCalibration
from qiskit_qnn.backends.hardware.device import Bill, Device, DeviceSpec, Job, JobResult
from qiskit_qnn.backends.paid.service import (
    SNAPSHOT,
    JobFailedError,
    Plan,
    Prices,
    SentJob,
    Service,
)
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import BudgetError, JobError, OneJobError, StorageError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal, new_tag
from qiskit_qnn.runs.ledger import (
    SECONDS,
    Allowance,
    Ledger,
    OutOfBudgetError,
    refuse_remote_worker,
)
from qiskit_qnn.runs.run import Run

#: The journal's key for a call outside a fit, which is the only call of its run.
ONLY_CALL = "call"
_CALIBRATIONS = "calibrations.json"
# What rounding leaves of a cost that is all paid for.
_NEGLIGIBLE = 1e-6


class PaidDevice(Device):
    """Wraps a service, and sends it only the jobs that the journal lacks and the budget admits."""

    def __init__(self, service: Service, run: Run) -> None:
        self._service = service
        #: The run whose journal gets the jobs. A call outside a fit lends its own.
        self.owner = run
        for fact in get_annotations(DeviceSpec):
            setattr(self, fact, getattr(service.device, fact))
        self._calibrations = Calibrations(self.target, run.journal, service.snapshot)
        self.target = self._calibrations.current
        self.spare_seconds = service.margin
        self._is_idle = True
        # What the jobs of the current call have been billed so far, the failed ones included.
        self._call_seconds = 0.0

    @cached_property
    def plan(self) -> Plan:
        """The admitted work that is left, and the prices that it is estimated at."""
        self._service.read_bills()
        return Plan(self._service.prices())

    def price(self, usage: Usage, circuit: QuantumCircuit, is_first: bool) -> Usage:
        return self.plan.prices.applied_to(self._service.device.price(usage, circuit, is_first))

    def cost(self, usage: Usage) -> float:
        """Give the price of this work, in the budget's unit."""
        return usage.qpu_seconds if self._service.budget.unit == SECONDS else usage.shots

    def as_sent(self, circuit: QuantumCircuit) -> QuantumCircuit:
        return self._service.device.as_sent(circuit)

    def check_cap(self, usage: Usage) -> None:
        """Raise ``BudgetError`` if this work would pass the cap, without asking the service."""
        self._service.check_cap(self.cost(usage), usage)

    def keep_within(self, seconds: float | None, shots: int | None) -> None:
        """Limit what the run's jobs may be billed in all, by the one that the ledger counts."""
        budget, journal = self._service.budget, self.owner.journal
        if journal and (amount := seconds if budget.unit == SECONDS else shots):
            budget.allowance = Allowance(amount, journal)

    def admit(self, usage: Usage, paid: float = 0.0) -> None:
        """Make this work the plan, or raise ``BudgetError`` if its unpaid part passes the cap."""
        plan, journal = self.plan, self.owner.journal
        plan.formula, plan.jobs_run, plan.is_announced = plan.prices.removed_from(usage), 0, False
        # A resumed run may begin by repeating its latest call, which is paid for. ``usage`` holds
        # that call at today's prices.
        for record in journal.latest_call() if journal else ():
            paid += plan.prices.job_seconds(record.formula, record.sets) + plan.prices.gap
        self._admit_plan(paid)

    def bills(self) -> list[Bill]:
        budget, bills = self._service.budget, []
        for job in self.owner.journal.records() if self.owner.journal else ():
            own = [charge.bill for charge in Ledger(job.ledger).starting_with(job.tag).values()]
            if job.job_id or own:
                billed = sum(filter(None, own), 0.0) if own and None not in own else None
                figures = job.sets, job.estimate, billed, budget.unit
                bills.append(Bill(job.job_id, job.device, job.state == "done", *figures))
        return bills

    def final_prices(self) -> Prices:
        """Wait a bounded time for the bill of the run's last job, and give the prices after it."""
        with self._journal() as journal:
            if latest := journal.latest():
                self._service.wait_for_bill(latest, "The last job's bill isn't final yet.")
        return self._service.prices()

    def draw_seed(self, rng: np.random.Generator) -> int | None:
        """Draw the seed for the next job, if the service takes one."""
        return int(rng.integers(2**31)) if self._service.takes_seeds else None

    def target_for(self, key: str | None, moves_to: Callable[[Target], bool]) -> Target:
        service, calibrations = self._service, self._calibrations
        with self._journal() as journal:
            tries = [r for r in journal.records_of(key or ONLY_CALL) if r.state != "void"]
            if any(record.job_id or service.find(journal, record) for record in tries):
                return calibrations.of_job(journal, tries[0])
            if (latest := service.latest_target()) and calibrations.offer(latest, moves_to):
                self.target = calibrations.current
            # These never reached the service, and were built for tiles that have since been left.
            if tries and calibrations.of_job(journal, tries[0]) is not self.target:
                for record in tries:
                    service.cancel(journal, record)
            return self.target

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        refuse_remote_worker(self._service.budget.ledger.name)
        self._is_idle, self._call_seconds = False, 0.0
        with self._journal() as journal:
            try:
                return self._run_call(jobs, rng, journal, key or ONLY_CALL)
            finally:
                with suppress(StorageError):
                    self.plan.prices = self._service.prices()
                    self._is_idle = not journal.open_records()

    def close(self) -> None:
        self._service.close(self._is_idle)

    def _run_call(
        self, jobs: Sequence[Job], rng: np.random.Generator, journal: Journal, key: str
    ) -> list[JobResult]:
        """Find the call's jobs that were sent before, and run each job in turn."""
        records = [self._new_record(job, key, part) for part, job in enumerate(jobs)]
        self._service.tidy_up(journal)
        earlier, found = self._earlier_tries(journal, key, records), {}
        for part, record in list(earlier.items()):
            if sent := self._reattach(journal, record):
                found[part] = sent
            elif self._service.can_reattach:
                # Keep the tag, so that the earlier try is seen if it turns up.
                records[part] = records[part].replace(tag=record.tag, sends=record.sends)
            else:
                del earlier[part]

        work = sum((job.usage for job in jobs), Usage())
        if self.cost(work) > self.cost(self.plan.usage):  # The call is no part of admitted work.
            self.plan.formula = self.plan.prices.removed_from(work)
        results, is_stored = [], bool(earlier)
        for job, record in zip(jobs, records, strict=True):
            sent = found.pop(record.part, None)
            if sent is None:
                self._admit_plan(paid=sum(records[part].estimate for part in found))
            if not is_stored:
                self._calibrations.store(journal)
                is_stored = True
            self.owner.note_device(self.name)
            results.append(self._run_job(job, journal, record, sent, self.draw_seed(rng)))
        return results

    def _admit_plan(self, paid: float) -> None:
        """Raise ``BudgetError`` unless the cap covers the plan, at the latest bills' prices.

        ``paid`` is the cost of the part of it that has been sent already.
        """
        service, plan = self._service, self.plan
        if (unpaid := self.cost(plan.usage) - paid) > _NEGLIGIBLE:
            service.read_bills()
            latest = replace(plan, prices=service.prices())
            cost = unpaid * self.cost(latest.usage) / self.cost(plan.usage)
            # A fit ends where its budget does, whatever its plan says.
            service.admit(min(cost, service.budget.allowance_left() - service.margin), latest)

    def _run_job(
        self, job: Job, journal: Journal, record: JobRecord, sent: SentJob | None, seed: int | None
    ) -> JobResult:
        """Wait for the job that was ``sent`` earlier, or else send it. One that fails is resent."""
        service, plan, before = self._service, self.plan, self._call_seconds
        failures: Counter[type] = Counter()
        if sent is None and not plan.is_announced:
            self._announce(f"About to run {self._in_words(plan.usage)} on {self.name}.")
            plan.is_announced = True
        while True:
            if sent is None:
                sent = service.send(job, journal, record, plan, seed)
                name = f"the job {sent.record.job_id}" if sent.record.job_id else "a job"
                left = plan.formula.jobs - job.usage.jobs
                rest = f", with {left:,} more to come" if left > 0 else ""
                self._announce(f"Sent {name} to {self.name}{rest}.")
            try:
                bits = sent.outcomes(job, self.owner.show_status)
                break
            except JobFailedError as error:
                failures[type(error)] += 1
                _pause_or_give_up(error, failures[type(error)])
            self._call_seconds += service.billed_seconds(sent.record, plan)
            sent, record = None, record.replace(tag=new_tag(), sends=0)
        plan.jobs_run += 1
        plan.strike(job.usage)
        self._call_seconds += service.billed_seconds(sent.record, plan)
        usage = replace(job.usage, qpu_seconds=max(self._call_seconds - before, 0.0))
        return JobResult(bits, usage, sent.record.job_id)

    def _announce(self, news: str) -> None:
        """Tell of paid work as it goes. Only a simulator on this machine has no cap."""
        if self._service.budget.cap < math.inf:
            notify(news)

    def _in_words(self, usage: Usage) -> str:
        jobs = "1 job" if usage.jobs == 1 else f"{usage.jobs:,} jobs"
        if self._service.budget.unit == SECONDS:
            return f"{jobs} (about {usage.qpu_seconds:,.1f} QPU seconds)"
        return f"{jobs} ({usage.shots:,} shots)"

    def _new_record(self, job: Job, key: str, part: int) -> JobRecord:
        service = self._service
        return JobRecord(
            tag=new_tag(),
            key=key,
            part=part,
            digest=_digest_of(job),
            device=self.name,
            estimate=self.cost(job.usage),
            by_formula=self.plan.prices.removed_from(job.usage).qpu_seconds or None,
            sets=job.usage.circuits,
            ledger=service.budget.ledger.name,
            account=service.account,
            instance=service.instance,
        )

    def _earlier_tries(
        self, journal: Journal, key: str, wanted: list[JobRecord]
    ) -> dict[int, JobRecord]:
        """Read the live tries at these jobs by their part, and cancel those at other jobs."""
        latest, digests, tries = journal.latest(), {r.part: r.digest for r in wanted}, {}
        for record in journal.records_of(key):
            if record.state == "void":
                continue
            if digests.get(record.part) == record.digest:
                tries[record.part] = record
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
                self._service.cancel(journal, record)
        return tries

    def _reattach(self, journal: Journal, record: JobRecord) -> SentJob | None:
        """Look for an earlier try, and give it up if the service could never find it."""
        sent = self._service.find(journal, record)
        if sent and self._service.can_reattach:
            notify(f"Reattached to the job {sent.record.name} on {record.device}.")
        elif not sent and not self._service.can_reattach:
            notify(
                f"The job for {record.key} was cut short, and {self.name} offers no way to find it "
                "again. It is sent anew, and both count against max_shots."
            )
            self._service.cancel(journal, record)
        return sent

    @contextmanager
    def _journal(self) -> Iterator[Journal]:
        """Give the run's journal, and add advice on resuming to any error or interruption."""
        journal = self.owner.journal
        assert journal is not None
        try:
            yield journal
        except KeyboardInterrupt:
            notify(f"Interrupted. {self._how_to_go_on(journal)}")
            raise
        except JobError as error:
            error.args = (f"{error} {self._how_to_go_on(journal)}",)
            raise error from None
        except OutOfBudgetError as error:
            error.seconds_lost = max(self._call_seconds, 0.0)
            raise
        except BudgetError as error:
            if not any(record.state == "done" for record in journal.records()):
                raise
            kept = "What has run so far is kept, and running it again then carries on from there."
            raise BudgetError(f"{error} {kept}", error.affordable) from None

    def _how_to_go_on(self, journal: Journal) -> str:
        """Name any job in flight, and say how to resume or cancel the run."""
        resume = "Run the same fit or call again to resume"
        if not self._service.can_reattach:
            return f"{resume}."
        jobs = [job for job in journal.open_records() if job.sends]
        if not jobs:
            return f"No job is in flight. {resume}."
        job, verb = jobs[-1], "is" if jobs[-1].job_id else "may be"
        return (
            f"The job {job.name} {verb} still in flight on {job.device}. "
            f"{resume}, or cancel it with `{journal.cancel_command}`."
        )


class _Change(Record):
    """A calibration that holds for the journal's jobs from the position ``first_job`` on."""

    first_job: int
    figures: tuple[OperationCalibration, ...]


class _Changes(Document):
    FORMAT = "qiskit-qnn calibrations"

    changes: tuple[_Change, ...]


class Calibrations:
    """The calibrations that a run's jobs were built from, so that each job can be built again.

    They are the ``first``, and each that the run moved to because a tile had gone bad. The first is
    stored as the service's ``snapshot``, if it has one. A change is stored before its first job is
    journalled, so a record's place in the journal says which calibration its job was built from.
    """

    def __init__(self, first: Target, journal: Journal | None, snapshot: Document | None) -> None:
        self._first, self._chip, self._snapshot = first, Chip.read(first, width=0), snapshot
        #: What new jobs are built from.
        self.current = first
        # The figures of ``current``, unless the snapshot holds them.
        self._figures = None if snapshot else self._chip.figures
        self._last_offered = self._chip.figures
        if changes := _stored_changes(journal):
            self._figures = self._last_offered = changes[-1].figures
            self.current = self._target(changes[-1].figures)

    def offer(self, latest: Target, moves_to: Callable[[Target], bool]) -> bool:
        """Make the latest calibration current, if it is new and ``moves_to`` accepts it."""
        read = Chip.read(latest, width=0).figures
        figures = tuple(figure for figure in read if figure.name in self._chip.operations)
        if figures == self._last_offered:
            return False
        target = self._target(figures)
        if has_moved := moves_to(target):
            self._figures, self.current = figures, target
        self._last_offered = figures
        return has_moved

    def store(self, journal: Journal) -> None:
        """Record that the jobs which are journalled next are built from ``current``."""
        if self._snapshot and journal.latest() is None:
            # The journal comes first, so that a snapshot without one is a sure sign of damage.
            journal.write()
            self._snapshot.write(journal.folder / SNAPSHOT)
        changes, path = _stored_changes(journal), journal.folder / _CALIBRATIONS
        if self._figures is None:
            # A try that died before its first job may have left one.
            path.unlink(missing_ok=True)
        elif not changes or changes[-1].figures != self._figures:
            change = _Change(first_job=len(journal.records()), figures=self._figures)
            _Changes(changes=(*changes, change)).write(path)

    def of_job(self, journal: Journal, record: JobRecord) -> Target:
        """Give the calibration that a journalled job was built from."""
        changes = _stored_changes(journal)
        if not changes:
            return self._first
        place = [other.tag for other in journal.records()].index(record.tag)
        before = [change.figures for change in changes if change.first_job <= place]
        if not before:
            return self._first
        return self.current if before[-1] == self._figures else self._target(before[-1])

    def _target(self, figures: tuple[OperationCalibration, ...]) -> Target:
        return replace(self._chip, figures=figures).whole_target()


def _stored_changes(journal: Journal | None) -> tuple[_Change, ...]:
    """Read the run's changes of calibration. They don't count until the run has a job."""
    if journal is None or not (journal.folder / _CALIBRATIONS).exists() or not journal.latest():
        return ()
    stored = _Changes.read(journal.folder / _CALIBRATIONS, DAMAGE_ADVICE)
    return stored.changes if stored else ()


def _pause_or_give_up(error: JobFailedError, failures: int) -> None:
    """Say that a job is sent again and wait, or raise ``JobError`` if it has had all its tries."""
    if failures == error.tries:
        tally = f"That makes {failures} failures in a row." if failures > 1 else "It wasn't resent."
        raise OneJobError(f"{error} {tally}") from None
    notify(f"{error} Sending it again (try {failures + 1} of {error.tries}).")
    time.sleep(error.pause * 2 ** (failures - 1))


def _digest_of(job: Job) -> str:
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
