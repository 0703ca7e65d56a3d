"""Choosing a device, keeping the calibration that a run began with, and reading a later one.

An IBM device: how its jobs are priced, sent, waited for and found again.

The ``ibm`` kind of entry.
"""

import copy
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target
from qiskit_ibm_runtime import IBMBackend
from qiskit_ibm_runtime.utils.backend_converter import convert_to_target
from qiskit_ibm_runtime.utils.backend_decoder import (
    configuration_from_server_data,
    properties_from_server_data,
)

from qiskit_qnn.backends.config import IbmEntry
from qiskit_qnn.backends.hardware.device import Job, JobResult
from qiskit_qnn.backends.ibm import modes as admission
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.bills import update_bills, wait_for_bills
from qiskit_qnn.backends.ibm.client import Login, RefusedError, Service, pause_after
from qiskit_qnn.backends.ibm.jobs import (
    JobExpiredError,
    JobFailedError,
    TrackedJob,
    close_old_sessions,
    how_to_go_on,
)
from qiskit_qnn.backends.ibm.modes import MODES, JobMode, WorkAhead
from qiskit_qnn.backends.ibm.prices import Prices
from qiskit_qnn.backends.ibm.sending import bits_of, sampler_options, send, twirled
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError, JobError, OneJobError, StorageError, TooWideError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, missing
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal, new_tag
from qiskit_qnn.runs.ledger import SECONDS, Budget, Ledger, refuse_remote_worker
from qiskit_qnn.runs.run import Run

_FILE = "device.json"


class Snapshot(Document):
    """A device as the service described it. A run's first tiles are derived from this alone."""

    FORMAT = "qiskit-qnn device"

    name: str
    configuration: dict[str, Any]
    properties: dict[str, Any]

    def target(self) -> Target:
        """Convert to a ``Target``, without fractional gates, whose range a shift would leave."""
        # The client's decoders change what they are given.
        raw_configuration, raw_properties = copy.deepcopy((self.configuration, self.properties))
        configuration = configuration_from_server_data(raw_configuration)
        if configuration is None or not raw_properties:
            raise JobError(f"IBM gives no usable calibration for {self.name}.")
        return convert_to_target(configuration, properties_from_server_data(raw_properties))

    def pin(self, journal: Journal) -> None:
        """Tie a run to this snapshot, before its first job."""
        # The journal comes first, so that a snapshot without one is a sure sign of damage.
        journal.write()
        self.write(journal.folder / _FILE)


def pinned_snapshot(folder: Path) -> Snapshot | None:
    """Read the snapshot of the run in this folder, or give None if it has sent no job."""
    journal, path = Journal(folder), folder / _FILE
    if path.exists() and not journal.path.exists():
        raise missing(journal.path, DAMAGE_ADVICE)
    return Snapshot.read_required(path, DAMAGE_ADVICE) if journal.latest() else None


def take_snapshot(service: Service, device: str, n_qubits: int) -> Snapshot:
    """Fetch the named device's description, or the least busy one's that is wide enough."""

    def take() -> Snapshot:
        devices = service.listed_devices()
        name = _least_busy(devices, n_qubits) if device == "least_busy" else device
        if name not in devices:
            raise ConfigError(
                f"The IBM instance has no device {name!r}: it is retired, misspelt or on another "
                f"plan. Accepted: {', '.join(map(repr, ['least_busy', *sorted(devices)]))}."
            )
        return Snapshot(
            name=name,
            # The client keeps this, and later decodes it in place.
            configuration=copy.deepcopy(service.client.backend_configuration(name)),
            properties=service.client.backend_properties(name) or {},
        )

    return service.caller.with_retries("read the device's calibration", take)


def recalibrated(service: Service, snapshot: Snapshot) -> Snapshot | None:
    """Update the snapshot to the latest calibration, or give None if the service has none."""
    try:
        properties = service.caller.with_retries(
            "read the device's calibration",
            lambda: service.client.backend_properties(snapshot.name),
        )
    except RefusedError:
        # Sending the job will meet the same refusal, and name its cause.
        return None
    return snapshot.replace(properties=properties) if properties else None


def _least_busy(devices: dict[str, dict[str, Any]], n_qubits: int) -> str:
    real = [device for device in devices.values() if device.get("class") != "mock"]
    online = [device for device in real if device["status"]["name"] == "online"]
    if not online:
        raise JobError("None of the IBM instance's devices is online. Try again later.")
    wide = [device for device in online if device["qubits"] >= n_qubits]
    if not wide:
        raise TooWideError(
            f"The circuit has {n_qubits} qubits, and the widest IBM device online has "
            f"{max(device['qubits'] for device in online)}."
        )
    return str(min(wide, key=lambda device: device["queue_length"])["name"])


_NOTABLE_CORRECTION = 1.1
_USUAL_REP_DELAY_US = 250.0
# After this many jobs, a session's pace is known well enough to stop work that it can't finish.
_JOBS_TO_JUDGE_A_SESSION = 2


class IbmDevice(PaidDevice):
    """Runs journalled jobs on the device in ``snapshot``, at prices learnt from its bills."""

    def __init__(
        self, snapshot: Snapshot, login: Login, mode: JobMode, run: Run, entry: IbmEntry
    ) -> None:
        super().__init__(mode.budget, run)
        self.name, self.target = snapshot.name, snapshot.target()
        configuration = snapshot.configuration
        self.rep_delay = configuration.get("default_rep_delay", _USUAL_REP_DELAY_US) * 1e-6
        self.max_shots = configuration.get("max_shots") or self.max_shots
        self.account, self.instance = login.name, mode.service.crn
        self._snapshot, self._login, self._mode = snapshot, login, mode
        self._service, self._entry = mode.service, entry
        self._last_seen = snapshot, self.target
        # The jobs that were found again and have yet to be waited for, by tag.
        self._found: dict[str, TrackedJob] = {}
        self._announced_correction = 1.0
        self._is_idle = True
        # The prices that estimates are made with. They change only between calls.
        self._quoted: Prices | None = None
        # The work that was admitted and hasn't run yet, priced by IBM's formula.
        self._plan = Usage()
        self._is_quota_known, self._jobs_run = True, 0
        # The seconds that were reported for each job whose bill wasn't final, by tag.
        self._provisional: dict[str, float] = {}
        self.follow_calibration(is_pinned=True)

    def latest_target(self) -> Target | None:
        latest = recalibrated(self._service, self._snapshot)
        if latest is None:
            return None
        if latest != self._last_seen[0]:
            self._last_seen = latest, latest.target()
        return self._last_seen[1]

    def as_sent(self, circuit: QuantumCircuit) -> QuantumCircuit:
        # Decoupling only fills idle time, so it leaves the circuit's duration as it is.
        return twirled(circuit) if self._entry.twirling else circuit

    def price(self, usage: Usage, circuit: QuantumCircuit, is_first: bool) -> Usage:
        return self._prices().applied_to(usage)

    def cost(self, usage: Usage) -> float:
        return usage.qpu_seconds

    def admit(self, usage: Usage, paid_elsewhere: float = 0.0) -> None:
        prices, journal = self._prices(), self.owner.journal
        self._plan, self._jobs_run = prices.removed_from(usage), 0
        # ``usage`` holds the call that is paid for at today's prices, not at those of its day.
        for record in journal.latest_call() if journal else ():
            paid_elsewhere += prices.job_seconds(record.formula) + prices.gap - record.estimate
        super().admit(usage, paid_elsewhere)

    def count_as_paid(self, usage: Usage) -> None:
        super().count_as_paid(usage)
        self._strike_from_plan(self._prices().removed_from(usage))

    def check_cap(self, usage: Usage) -> None:
        self.budget.admit(self.cost(usage), self._mode.margin)

    def require(self, cost: float) -> None:
        prices = self._prices()
        # Check all the remaining work again if a session's pace or the quota was unknown at first.
        is_pace_news = self._mode.is_on_the_clock and self._jobs_run == _JOBS_TO_JUDGE_A_SESSION
        if self._jobs_run and (is_pace_news or not self._is_quota_known):
            cost = max(cost, prices.applied_to(self._plan).qpu_seconds)
        if round(cost, 6) > 0:
            note, show_status = self._explain(prices), self.owner.show_status
            self._is_quota_known = admission.admit_work(
                self._mode, round(cost, 6), note, show_status
            )

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        self._is_idle = False
        try:
            return super().run(jobs, rng, key)
        finally:
            with suppress(StorageError):
                self._quoted = self._mode.prices()
                journal = self.owner.journal
                self._is_idle = not (journal and journal.open_records())

    def may_give_result(self, journal: Journal, record: JobRecord) -> bool:
        return bool(record.job_id) or self._track(journal, record).find()

    def recover(self, journal: Journal, record: JobRecord) -> JobRecord:
        tracked = self._track(journal, record)
        if tracked.find():
            notify(f"Reattached to the job {tracked.record.name} on {record.device}.")
            self._found[record.tag] = tracked
        else:
            tracked.mark_unseen()
        return tracked.record

    def abandon(self, journal: Journal, record: JobRecord) -> None:
        tracked = self._track(journal, record)
        tracked.cancel()
        tracked.note(state="void")

    def tidy_up(self, journal: Journal) -> None:
        close_old_sessions(self._login, journal, except_for=self._mode.open_session)

    def pin(self, journal: Journal) -> None:
        self._snapshot.pin(journal)

    def run_job(
        self,
        job: Job,
        journal: Journal,
        blank: JobRecord,
        earlier: JobRecord | None,
        seed: int | None,
    ) -> JobResult:
        tracked = self._found.pop(earlier.tag, None) if earlier else None
        formula = self._prices().removed_from(job.usage)
        blank = blank.replace(by_formula=formula.qpu_seconds)
        seconds, failures, expiries = 0.0, 0, 0
        while True:
            if tracked is None:
                # A try that was never found keeps its tag, so that it is seen if it turns up.
                tag, sends = (earlier.tag, earlier.sends) if earlier else (new_tag(), 0)
                tracked = TrackedJob(self._service, journal, blank.replace(tag=tag, sends=sends))
                self.tidy_up(journal)
                planned = self._prices().applied_to(self._plan).qpu_seconds
                self._mode.prepare(tracked.record, WorkAhead(planned, self.owner.show_status))
                send(tracked, job, self._mode, sampler_options(self._entry, job.shots))
            try:
                result = tracked.wait(self.owner.show_status)
            except JobExpiredError as error:
                # A job that never ran costs nothing, so it gets as many tries as a request.
                expiries += 1
                _announce_retry(error, expiries, pace.TRIES)
            except JobFailedError as error:
                failures += 1
                _announce_retry(error, failures, pace.JOB_TRIES)
                time.sleep(pause_after(failures))
            else:
                self._jobs_run += 1
                self._strike_from_plan(formula)
                if self._needs_bill_to_go_on(tracked.record):
                    self._wait_for_bill(tracked.record)
                seconds += self._cost_of(tracked.record)
                usage = replace(job.usage, qpu_seconds=max(seconds, 0.0))
                return JobResult(bits_of(result, job), usage, tracked.record.job_id)
            seconds += self._cost_of(tracked.record)
            tracked = earlier = None

    def how_to_go_on(self, journal: Journal) -> str:
        return how_to_go_on(journal)

    def close(self) -> None:
        self._mode.close(self._is_idle)

    def _track(self, journal: Journal, record: JobRecord) -> TrackedJob:
        """Follow an earlier job, on the instance that it was sent to."""
        return TrackedJob(self._login.service(record.instance), journal, record)

    def _needs_bill_to_go_on(self, record: JobRecord) -> bool:
        """Whether this is the first of several jobs, and a budget or the quota needs its bill."""
        is_first_of_several = self._jobs_run == 1 and self._plan.jobs > 0
        is_needed = self.waits_for_first_bill or not self._is_quota_known
        return is_first_of_several and is_needed and record.session is None

    def _wait_for_bill(self, record: JobRecord) -> None:
        """Wait a bounded time for an ended job's final bill. If none comes, the work goes on."""
        ledger, reason = self.budget.ledger, "The rest of the work is priced by its first job."
        for _ in wait_for_bills(self._service, ledger, self.owner.show_status, reason):
            charge = ledger.charge(record.tag)
            if charge is None or charge.stage == "billed":
                return

    def _cost_of(self, record: JobRecord) -> float:
        """Give an ended job's seconds, plus what late bills have since added to earlier jobs'.

        So a fit's usage follows the bills, and its own budget is checked against them.
        """
        seconds = self._mode.cost_of(record)
        if record.session is not None or record.ledger != self.budget.ledger.name:
            return seconds
        self._provisional[record.tag] = seconds
        for tag, reported in list(self._provisional.items()):
            charges = self.budget.ledger.starting_with(tag).values()
            self._provisional[tag] = sum(c.amount for c in charges) if charges else reported
            seconds += self._provisional[tag] - reported
            if all(charge.stage == "billed" for charge in charges):
                del self._provisional[tag]
        return seconds

    def _prices(self) -> Prices:
        if self._quoted is None:
            update_bills(self._service, self.budget.ledger)
            self._quoted = self._mode.prices()
        return self._quoted

    def _strike_from_plan(self, formula: Usage) -> None:
        plan = self._plan
        self._plan = Usage(
            max(plan.jobs - formula.jobs, 0),
            qpu_seconds=max(plan.qpu_seconds - formula.qpu_seconds, 0.0),
            overhead_seconds=max(plan.overhead_seconds - formula.overhead_seconds, 0.0),
        )

    def _explain(self, prices: Prices) -> str:
        """Say why the work costs more than the formula says, and announce any rise in prices."""
        note, plan = "", self._plan
        by_bills = replace(prices, gap=0.0).applied_to(plan).qpu_seconds
        correction = by_bills / plan.qpu_seconds if plan.jobs and plan.qpu_seconds else 1.0
        if correction > _NOTABLE_CORRECTION:
            note = (
                f" Jobs like these on {self.name} have lately cost {correction:.1f} times their "
                "estimates by IBM's formula."
            )
        if correction > _NOTABLE_CORRECTION * self._announced_correction:
            notify(f"{note.strip()} Estimates now allow for that.")
            self._announced_correction = correction
        if prices.gap:
            note += (
                f" A session is billed by the clock, reckoned at {prices.gap:.3g} s between jobs, "
                'which mode = "job" or "batch" would not pay for.'
            )
        return note


def _announce_retry(error: JobFailedError, count: int, most: int) -> None:
    """Say that a job is sent again, or raise ``JobError`` if it has had all its tries."""
    if count == most:
        raise OneJobError(f"{error} That makes {count} failures in a row.") from None
    notify(f"{error} Sending it again (try {count + 1} of {most}).")


class IbmBackend(PaidBackend):
    """IBM's devices, paid for from the ledger called ``name``.

    A ``device_object`` brings its own credentials.
    """

    entry: IbmEntry
    # Every job has a price of its own, so callers send all their rows and the packing splits them.
    chunk_rows = 2**20

    def __init__(self, name: str, entry: IbmEntry, device_object: IBMBackend | None = None) -> None:
        super().__init__(name, entry)
        self.device_object = device_object

    def connect(self, program: Program, run: Run) -> IbmDevice:
        refuse_remote_worker(self.name)
        pinned = pinned_snapshot(run.folder) if run.folder else None
        login = Login(self.entry.account, self.device_object)
        service = login.paying_service(self.entry.instance)
        snapshot = pinned or take_snapshot(service, self.entry.device, program.n_qubits)
        how_to_raise = f"raise max_qpu_seconds under [backends.{self.name}] in backends.toml"
        budget = Budget(Ledger(self.name), self.entry.max_qpu_seconds, SECONDS, how_to_raise)
        mode = MODES[self.entry.mode](service, snapshot.name, budget)
        return IbmDevice(snapshot, login, mode, run, self.entry)
