"""Any other ``BackendV2``, through Qiskit's ``BackendSamplerV2``.

qiskit-ibm-runtime's Sampler can't drive one: given a backend that isn't IBM's, it builds an Aer
simulator from the calibration and never calls the backend's ``run``.
"""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import Field
from qiskit.primitives import BackendSamplerV2
from qiskit.providers import BackendV2

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.entries import ProviderEntry
from qiskit_qnn.backends.hardware.backend import DeviceBackend
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.pubs import bits_of, pubs_of
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, digest_of, new_tag
from qiskit_qnn.runs.ledger import Charge, Ledger
from qiskit_qnn.runs.run import Run
from qiskit_qnn.runs.workers import refuse_remote_worker

_HOW_TO_RAISE = 'pass backend={"kind": "provider", "device": device, "max_shots": N}'


class ProviderBackend(DeviceBackend):
    """If it is paid for, ``max_shots`` caps all that the ledger called ``name`` has counted."""

    entry: ProviderEntry

    def __init__(self, name: str, entry: ProviderEntry, is_paid: bool) -> None:
        super().__init__(name, entry)
        self.is_paid = is_paid

    def identity(self) -> dict[str, object]:
        keys = {"kind", "shots", "max_copies", "readout_correction"}
        return {"device": self.entry.device.name, **self.entry.model_dump(include=keys)}

    def connect(self, program: Program, run: Run) -> Device:
        if not self.is_paid:
            return _FreeDevice(self.entry.device)
        refuse_remote_worker(self.name)
        budget = Budget(Ledger(self.name), self.entry.max_shots, "shots", _HOW_TO_RAISE)
        return _PaidDevice(self.entry.device, budget, run.folder)


class _FreeDevice(Device):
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
        return [JobResult(self._sample(job, self._seed(rng)), job.usage) for job in jobs]

    def _seed(self, rng: np.random.Generator) -> int | None:
        return int(rng.integers(2**31)) if self._is_simulator else None

    def _sample(self, job: Job, seed: int | None) -> Bools:
        sampler = BackendSamplerV2(backend=self._backend, options={"seed_simulator": seed})
        return bits_of(sampler.run(pubs_of(job), shots=job.shots).result(), job)


class _LatestCall(Document):
    """A step's outcomes by the digests of its jobs. One that was sent and not answered has none."""

    FORMAT = "qiskit-qnn results"

    key: str
    shots: int = 0
    bits: dict[str, str | None] = Field(default_factory=dict)


class _PaidDevice(_FreeDevice):
    """``BackendV2`` has no way to find a job again, so only a result that arrived is kept."""

    def __init__(self, backend: BackendV2, budget: Budget, folder: Path | None) -> None:
        super().__init__(backend)
        self._budget = budget
        self._path = folder / "results.json" if folder else None

    def admit(self, usage: Usage) -> None:
        latest = self._latest_call()
        self._budget.admit(usage.shots - (latest.shots if latest else 0))

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        refuse_remote_worker(self._budget.ledger.name)
        call = self._latest_call()
        if call is None or call.key != key:
            call = _LatestCall(key=key or "")
        names = [f"{part}-{digest_of(job)}" for part, job in enumerate(jobs)]
        named_jobs = dict(zip(names, jobs, strict=True))
        self._budget.admit(
            sum(j.usage.shots for n, j in named_jobs.items() if not call.bits.get(n))
        )
        results = []
        for name, job in named_jobs.items():
            seed = self._seed(rng)
            if kept := call.bits.get(name):
                results.append(JobResult(_unpacked(kept, job), job.usage))
                continue
            if name in call.bits:
                notify(
                    f"The job for {key} was cut short, and {self.name} offers no way to find it "
                    "again. It is sent anew, and both count against max_shots."
                )
            self._charge(job.usage.shots)
            self._keep(call.replace(bits={**call.bits, name: None}))
            bits = self._sample(job, seed)
            shots = call.shots + job.usage.shots
            call = call.replace(bits={**call.bits, name: _packed(bits)}, shots=shots)
            self._keep(call)
            results.append(JobResult(bits, job.usage))
        return results

    def _charge(self, shots: int) -> None:
        charge = Charge(amount=shots, device=self.name, stage="billed")
        self._budget.reserve(new_tag(), shots, lambda _: charge)

    def _latest_call(self) -> _LatestCall | None:
        return _LatestCall.read(self._path, DAMAGE_ADVICE) if self._path else None

    def _keep(self, call: _LatestCall) -> None:
        if self._path and call.key:
            call.write(self._path)


def _packed(bits: Bools) -> str:
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def _unpacked(text: str, job: Job) -> Bools:
    shape = (len(job.values), job.shots, job.circuit.num_clbits)
    packed = np.frombuffer(base64.b64decode(text), np.uint8)
    return np.unpackbits(packed, count=int(np.prod(shape))).reshape(shape).astype(bool)
