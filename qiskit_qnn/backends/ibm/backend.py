"""The ``ibm`` kind of entry."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target
from qiskit_ibm_runtime import IBMBackend

from qiskit_qnn.backends.entries import IbmEntry
from qiskit_qnn.backends.hardware.device import Job, JobResult
from qiskit_qnn.backends.ibm.device import IbmDevice
from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import MODES, JobMode
from qiskit_qnn.backends.ibm.snapshot import Snapshot, pinned_snapshot, recalibrated, take_snapshot
from qiskit_qnn.backends.ibm.suppression import sampler_options, twirled
from qiskit_qnn.backends.ibm.tracking import TrackedJob
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.journal import JobRecord, Journal
from qiskit_qnn.runs.ledger import SECONDS, Ledger
from qiskit_qnn.runs.run import Run
from qiskit_qnn.runs.workers import refuse_remote_worker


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
        return _EntryDevice(snapshot, login, mode, run, self.entry)


class _EntryDevice(IbmDevice):
    """An IBM device with the entry's error suppression, whose calibration is followed."""

    def __init__(
        self, snapshot: Snapshot, login: Login, mode: JobMode, run: Run, entry: IbmEntry
    ) -> None:
        super().__init__(snapshot, login, mode, run)
        self._entry = entry
        self._last_seen = snapshot, self.target
        self.follow_calibration(is_pinned=True)

    def may_give_result(self, journal: Journal, record: JobRecord) -> bool:
        if record.job_id:
            return True
        return TrackedJob(self._login.service(record.instance), journal, record).find()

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

    def run_folded(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        jobs = [replace(job, options=sampler_options(self._entry, job.shots)) for job in jobs]
        return super().run_folded(jobs, rng, key)
