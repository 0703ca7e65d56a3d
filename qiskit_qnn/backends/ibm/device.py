"""The ``ibm`` kind of entry: choosing one of IBM's devices, and the service that runs its jobs."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qiskit import QuantumCircuit
from qiskit.transpiler import Target
from qiskit_ibm_runtime import IBMBackend
from qiskit_ibm_runtime.utils.backend_converter import convert_to_target
from qiskit_ibm_runtime.utils.backend_decoder import (
    configuration_from_server_data,
    properties_from_server_data,
)

from qiskit_qnn.backends.caps import cap_in_force
from qiskit_qnn.backends.config import IbmEntry
from qiskit_qnn.backends.hardware.device import DeviceSpec, Job
from qiskit_qnn.backends.ibm.bills import update_bills
from qiskit_qnn.backends.ibm.client import Login, RefusedError, Runtime
from qiskit_qnn.backends.ibm.jobs import TrackedJob, close_old_sessions
from qiskit_qnn.backends.ibm.modes import MODES, JobMode
from qiskit_qnn.backends.ibm.prices import seconds_in_doubt
from qiskit_qnn.backends.ibm.sending import send, twirled
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.backends.paid.service import SNAPSHOT, Plan, Prices, Service
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError, JobError, TooWideError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, missing
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal, new_tag
from qiskit_qnn.runs.ledger import SECONDS, Budget, Ledger
from qiskit_qnn.runs.run import Run

_NOTABLE_CORRECTION = 1.1
_USUAL_REP_DELAY_US = 250.0


class IbmBackend(PaidBackend):
    """IBM's devices, paid for from the ledger called ``name``.

    A ``device_object`` brings its own credentials.
    """

    entry: IbmEntry
    # Every job has a price of its own, so callers send all their rows and the packing splits them.
    chunk_rows = 2**20

    def __init__(self, name: str, entry: IbmEntry, device_object: IBMBackend | None = None) -> None:
        cap, self._cap_file = cap_in_force(name, entry.max_qpu_seconds)
        super().__init__(name, entry.model_copy(update={"max_qpu_seconds": cap}))
        self.device_object = device_object

    def service(self, program: Program, run: Run) -> Service:
        entry, stored = self.entry, _stored_snapshot(run.folder) if run.folder else None
        login = Login(entry.account, self.device_object)
        runtime = login.paying_runtime(entry.instance)
        snapshot = stored or _take_snapshot(runtime, entry.device, program.n_qubits)
        how_to_raise = f"raise max_qpu_seconds under [backends.{self.name}] in {self._cap_file}"
        budget = Budget(Ledger(self.name), entry.max_qpu_seconds, SECONDS, how_to_raise)
        # The run gets its progress bar only later.
        mode = MODES[entry.mode](runtime, snapshot.name, budget, lambda text: run.show_status(text))
        return _IbmService(snapshot, login, mode, entry)


class _Snapshot(Document):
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


class IbmDevice(DeviceSpec):
    """The limits and the calibration of the device in a snapshot."""

    def __init__(self, snapshot: _Snapshot, twirls: bool) -> None:
        self.name, self.target, self._twirls = snapshot.name, snapshot.target(), twirls
        self.calibrated_at = snapshot.properties.get("last_update_date")
        configuration = snapshot.configuration
        self.rep_delay = configuration.get("default_rep_delay", _USUAL_REP_DELAY_US) * 1e-6
        self.max_shots = configuration.get("max_shots") or self.max_shots

    def as_sent(self, circuit: QuantumCircuit) -> QuantumCircuit:
        # Decoupling only fills idle time, so it leaves the circuit's duration as it is.
        return twirled(circuit) if self._twirls else circuit


class _IbmService(Service):
    """Runs jobs on the device in ``snapshot``, at prices learnt from its bills."""

    def __init__(self, snapshot: _Snapshot, login: Login, mode: JobMode, entry: IbmEntry) -> None:
        self.device, self.snapshot = IbmDevice(snapshot, entry.twirling), snapshot
        self.budget, self.account, self.instance = mode.budget, login.name, mode.runtime.crn
        self._login, self._mode, self._runtime, self._entry = login, mode, mode.runtime, entry
        self._latest = snapshot, self.device.target
        self.margin, self._is_quota_known = mode.margin, True
        self._announced_correction = 1.0
        # The seconds that were reported for each job whose bill wasn't final, by tag.
        self._provisional: dict[str, float] = {}

    def prices(self) -> Prices:
        return self._mode.prices()

    def read_bills(self) -> None:
        update_bills(self._runtime, self.budget.ledger)

    def send(
        self, job: Job, journal: Journal, record: JobRecord, plan: Plan, seed: int | None
    ) -> TrackedJob:
        self.tidy_up(journal)
        self._mode.prepare(record, plan.usage.qpu_seconds)
        tracked = TrackedJob(self._runtime, journal, record)
        send(tracked, job, self._mode, self._entry)
        if forecast := self._withdraw_if_short_of_time(tracked):
            tracked = TrackedJob(self._runtime, journal, record.replace(tag=new_tag(), sends=0))
            send(tracked, job, self._mode, self._entry, forecast)
        return tracked

    def find(self, journal: Journal, record: JobRecord) -> TrackedJob | None:
        tracked = TrackedJob(self._login.runtime(record.instance), journal, record)
        if tracked.find():
            return tracked
        tracked.mark_unseen()
        return None

    def cancel(self, journal: Journal, record: JobRecord) -> None:
        tracked = TrackedJob(self._login.runtime(record.instance), journal, record)
        tracked.cancel()
        tracked.note(state="void")

    def latest_target(self) -> Target | None:
        read = partial(self._runtime.client.backend_properties, self.device.name)
        try:
            properties = self._runtime.caller.with_retries("read the device's calibration", read)
        except RefusedError:
            # Sending the job will meet the same refusal, and name its cause.
            return None
        if not properties:
            return None
        if properties != self._latest[0].properties:
            snapshot = self._latest[0].replace(properties=properties)
            self._latest = snapshot, snapshot.target()
        return self._latest[1]

    def admit(self, cost: float, plan: Plan) -> None:
        self._is_quota_known = self._mode.admit(round(cost, 6), self._explain(plan))

    def billed_seconds(self, record: JobRecord, plan: Plan) -> float:
        """Give an ended job's seconds, plus what late bills have since added to earlier jobs'.

        So a fit's usage follows the bills, and its own budget is checked against them.
        """
        is_first_of_several = record.state == "done" and plan.jobs_run == 1 and plan.formula.jobs
        needs_bill = self.budget.allowance or not self._is_quota_known
        if is_first_of_several and needs_bill and record.session is None:
            self.wait_for_bill(record, "The rest of the work is priced by its first job.")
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

    def tidy_up(self, journal: Journal) -> None:
        close_old_sessions(self._login, journal, except_for=self._mode.open_session)

    def close(self, is_idle: bool) -> None:
        self._mode.close(is_idle)

    def _withdraw_if_short_of_time(self, tracked: TrackedJob) -> float:
        """Cancel a queued job that IBM expects to pass its time limit, and give IBM's estimate.

        That estimate is rough, so it is asked for only where our own has no bill to rest on, and
        it changes no price. Gives 0 if the job stays, as it does if it can't have the time anyway.
        """
        record = tracked.record
        charge = self.budget.ledger.charge(record.tag)
        if charge is None or not seconds_in_doubt(record.sets, self.prices()):
            return 0.0
        forecast = tracked.forecast()
        if not charge.limit < forecast < self.budget.room(record.tag).free - charge.limit:
            return 0.0
        if not (tracked.is_queued() and tracked.cancel()):
            return 0.0
        notify(
            f"IBM expects the job {tracked.record.name} to take {forecast:,.0f} s, and its time "
            f"limit is {charge.limit:,.0f} s. It is withdrawn, and sent again with more time."
        )
        return forecast

    def wait_for_bill(self, record: JobRecord, reason: str) -> None:
        for _ in self._mode.wait_for_bills(reason):
            charge = self.budget.ledger.charge(record.tag)
            if charge is None or charge.stage == "billed":
                return

    def _explain(self, plan: Plan) -> str:
        """Say why the work costs more than the formula says, and announce any rise in prices."""
        note, prices, formula = "", plan.prices, plan.formula
        by_bills = replace(prices, gap=0.0).applied_to(formula).qpu_seconds
        correction = by_bills / formula.qpu_seconds if formula.jobs and formula.qpu_seconds else 1.0
        if correction > _NOTABLE_CORRECTION:
            note = (
                f" Jobs like these on {self.device.name} have lately cost {correction:.1f} times "
                "their estimates by IBM's formula."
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


def _stored_snapshot(folder: Path) -> _Snapshot | None:
    """Read the snapshot of the run in this folder, or give None if it has sent no job."""
    journal, path = Journal(folder), folder / SNAPSHOT
    if path.exists() and not journal.path.exists():
        raise missing(journal.path, DAMAGE_ADVICE)
    return _Snapshot.read_required(path, DAMAGE_ADVICE) if journal.latest() else None


def _take_snapshot(runtime: Runtime, device: str, n_qubits: int) -> _Snapshot:
    """Fetch the named device's description, or the least busy one's that is wide enough."""

    def take() -> _Snapshot:
        devices = runtime.listed_devices()
        name = _least_busy(devices, n_qubits) if device == "least_busy" else device
        if name not in devices:
            raise ConfigError(
                f"The IBM instance has no device {name!r}: it is retired, misspelt or on another "
                f"plan. Accepted: {', '.join(map(repr, ['least_busy', *sorted(devices)]))}."
            )
        return _Snapshot(
            name=name,
            # The client keeps this, and later decodes it in place.
            configuration=copy.deepcopy(runtime.client.backend_configuration(name)),
            properties=runtime.client.backend_properties(name) or {},
        )

    return runtime.caller.with_retries("read the device's calibration", take)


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
