"""Any other ``BackendV2``, through Qiskit's ``BackendSamplerV2``.

qiskit-ibm-runtime's Sampler can't drive one: given a backend that isn't IBM's, it builds an Aer
simulator from the calibration and never calls the backend's ``run``.
"""

from collections.abc import Sequence

import numpy as np
from qiskit.primitives import BackendSamplerV2
from qiskit.providers import BackendV2

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.entries import ProviderEntry
from qiskit_qnn.backends.hardware.backend import DeviceBackend
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.paid import migrations
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.backends.paid.outcomes import load_outcomes, outcomes_path, save_outcomes
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.pubs import bits_of, pubs_of
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.journal import JobRecord, Journal, new_tag
from qiskit_qnn.runs.ledger import Charge, Ledger
from qiskit_qnn.runs.run import Run
from qiskit_qnn.runs.workers import refuse_remote_worker

_HOW_TO_RAISE = 'pass backend={"kind": "provider", "device": device, "max_shots": N}'


class FreeProviderBackend(DeviceBackend):
    """A simulator that was given as an object."""

    entry: ProviderEntry

    def connect(self, program: Program, run: Run) -> Device:
        return _ProviderDevice(self.entry.device)


class PaidProviderBackend(PaidBackend):
    """``max_shots`` caps all that the ledger called ``name`` has counted."""

    entry: ProviderEntry

    def connect(self, program: Program, run: Run) -> PaidDevice:
        refuse_remote_worker(self.name)
        budget = Budget(
            Ledger(self.name), self.entry.max_shots or 1_000_000, "shots", _HOW_TO_RAISE
        )
        return _PaidProviderDevice(_ProviderDevice(self.entry.device), budget, run)


class _ProviderDevice(Device):
    def __init__(self, backend: BackendV2) -> None:
        self.name, self.target, self._backend = backend.name, backend.target, backend
        self.rep_delay = getattr(backend, "default_rep_delay", None) or 0.0
        shot_range = backend.options.validator.get("shots")
        stated = shot_range[1] if isinstance(shot_range, tuple) else None
        self.max_shots = stated or getattr(backend, "max_shots", None) or self.max_shots
        self._is_simulator = hasattr(backend.options, "seed_simulator")
        if self._is_simulator:
            self.max_copies = 1

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        return [JobResult(self.sample(job, self.draw_seed(rng)), job.usage) for job in jobs]

    def draw_seed(self, rng: np.random.Generator) -> int | None:
        return int(rng.integers(2**31)) if self._is_simulator else None

    def sample(self, job: Job, seed: int | None) -> Bools:
        sampler = BackendSamplerV2(backend=self._backend, options={"seed_simulator": seed})
        return bits_of(sampler.run(pubs_of(job), shots=job.shots).result(), job)


class _PaidProviderDevice(PaidDevice):
    """``BackendV2`` has no way to find a job again, so only a result that arrived is kept."""

    def __init__(self, device: _ProviderDevice, budget: Budget, run: Run) -> None:
        super().__init__(budget, run)
        self._device, self.name, self.target = device, device.name, device.target
        self.rep_delay = device.rep_delay
        self.max_shots, self.max_copies = device.max_shots, device.max_copies

    def cost(self, usage: Usage) -> float:
        return usage.shots

    def draw_seed(self, rng: np.random.Generator) -> int | None:
        return self._device.draw_seed(rng)

    def admit(self, usage: Usage, paid_elsewhere: float = 0.0) -> None:
        # The run may not be ours to change yet, as when it is only being priced.
        folder = self.owner.folder
        super().admit(usage, paid_elsewhere + (migrations.released_shots(folder) if folder else 0))

    def tidy_up(self, journal: Journal) -> None:
        migrations.journal_released_results(journal, self.name, self.budget.ledger.name)

    def recover(self, journal: Journal, record: JobRecord) -> JobRecord | None:
        if record.state == "done" or outcomes_path(journal.folder, record.tag).exists():
            return record.replace(state="done")
        notify(
            f"The job for {record.key} was cut short, and {self.name} offers no way to find it "
            "again. It is sent anew, and both count against max_shots."
        )
        self.abandon(journal, record)
        return None

    def run_job(
        self,
        job: Job,
        journal: Journal,
        blank: JobRecord,
        earlier: JobRecord | None,
        seed: int | None,
    ) -> JobResult:
        record = earlier or blank.replace(tag=new_tag(), sends=1)
        path = outcomes_path(journal.folder, record.tag)
        if earlier:
            bits = load_outcomes(path, job)
        else:
            self._charge(journal, record)
            bits = self._device.sample(job, seed)
            save_outcomes(path, bits)
        journal.write(record.replace(state="done"))
        return JobResult(bits, job.usage)

    def _charge(self, journal: Journal, record: JobRecord) -> None:
        journal.write(record)
        charge = Charge(amount=record.estimate, device=self.name, stage="billed")
        try:
            self.budget.reserve(record.tag, record.estimate, lambda _: charge)
        except BudgetError:
            self.abandon(journal, record)
            raise
