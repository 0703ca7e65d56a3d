"""The ``provider`` kind of entry: any other ``BackendV2``, free or under a cap in shots.

Refusing an ``AerSimulator`` object whose noise would be lost when a circuit is rewritten.

An object is treated as a device, so it is sent its own gates and not those that the user wrote.
Aer looks errors up by a gate's name, and would drop the others without a word.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from qiskit import QuantumCircuit
from qiskit.providers import BackendV2
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import Target
from qiskit_aer.noise import NoiseModel

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.config import ProviderEntry
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.sampler import DeviceBackend
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.backends.paid.service import load_outcomes, outcomes_path, save_outcomes
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.providers.device import ProviderDevice, ReadingError
from qiskit_qnn.circuits.decomposition import exact_definition, is_basic
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import BudgetError, ConfigError
from qiskit_qnn.migrations import calls as migrations
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.journal import JobRecord, Journal, new_tag
from qiskit_qnn.runs.ledger import Budget, Charge, Ledger, refuse_remote_worker
from qiskit_qnn.runs.run import Run

_HOW_TO_CAP = 'pass backend={{"kind": "provider", "device": device, "max_shots": {}}}'


class FreeProviderBackend(DeviceBackend):
    """An ``AerSimulator`` that was given as an object, and so costs nothing."""

    entry: ProviderEntry

    def connect(self, program: Program, run: Run) -> Device:
        return _AerDevice(self.entry.device, program)


class _AerDevice(ProviderDevice):
    """An ``AerSimulator`` that runs a job only if it bears the noise of the program's circuit."""

    def __init__(self, simulator: BackendV2, program: Program) -> None:
        super().__init__(simulator, checks_reading=False)
        self._source = program.source

    def sample(self, job: Job, seed: int | None) -> Bools:
        model = self.backend.options.noise_model
        if job.is_first and model is not None and self._source is not None:
            require_noise_kept(model, self._source.circuit, job.circuit)
        return super().sample(job, seed)


class PaidProviderBackend(PaidBackend):
    """Another provider's device, which may bill. ``max_shots`` caps its ledger's total."""

    entry: ProviderEntry

    def connect(self, program: Program, run: Run) -> PaidDevice:
        refuse_remote_worker(self.name)
        backend, cap = self.entry.device, self.entry.max_shots
        # A subclass with a ``run`` of its own may send its jobs anywhere.
        is_local = type(backend).run in (GenericBackendV2.run, BasicSimulator.run)
        limit = cap or (math.inf if is_local else 0)
        budget = Budget(Ledger(self.name), limit, "shots", _HOW_TO_CAP.format("N"))
        return _PaidProviderDevice(ProviderDevice(backend, not is_local), budget, run)


class _PaidProviderDevice(PaidDevice):
    """Journals a provider's jobs and stores their results, as ``BackendV2`` can't find a job."""

    def __init__(self, device: ProviderDevice, budget: Budget, run: Run) -> None:
        super().__init__(budget, run)
        self._device, self.name, self.target = device, device.name, device.target
        self.rep_delay, self.max_copies = device.rep_delay, device.max_copies
        self.min_shots, self.max_shots = device.min_shots, device.max_shots
        self.max_circuits = device.max_circuits
        # The work that is being checked, which the error that asks for a cap quotes.
        self._asked = Usage()
        self.follow_calibration(is_pinned=False)

    def price(self, usage: Usage, circuit: QuantumCircuit, is_first: bool) -> Usage:
        return self._device.price(usage, circuit, is_first)

    def cost(self, usage: Usage) -> float:
        return usage.shots

    def draw_seed(self, rng: np.random.Generator) -> int:
        return self._device.draw_seed(rng)

    def latest_target(self) -> Target:
        return self._device.backend.target

    def require(self, cost: float) -> None:
        if cost > 0 and not self.budget.cap:
            enough = math.ceil(self.budget.ledger.spent() + cost)
            raise BudgetError(
                f"{self.name} may bill for every circuit and shot, so nothing is sent until you "
                f"state a cap. This work needs {self._asked.circuits:,} circuits and "
                f"{self._asked.shots:,} shots: check what your provider charges for that. To "
                f"allow it, {_HOW_TO_CAP.format(f'{enough:_}')}.",
                affordable=0.0,
            )
        super().require(cost)

    def check_cap(self, usage: Usage) -> None:
        self._asked = usage
        super().check_cap(usage)

    def admit(self, usage: Usage, paid_elsewhere: float = 0.0) -> None:
        self._asked = usage
        # The run may not be ours to change yet, as when it is only being priced.
        folder = self.owner.folder
        super().admit(usage, paid_elsewhere + (migrations.released_shots(folder) if folder else 0))

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        self._asked = sum((job.usage for job in jobs), Usage())
        return super().run(jobs, rng, key)

    def may_give_result(self, journal: Journal, record: JobRecord) -> bool:
        return record.state == "done" or outcomes_path(journal.folder, record.tag).exists()

    def tidy_up(self, journal: Journal) -> None:
        migrations.journal_released_results(journal, self.name, self.budget.ledger.name)

    def recover(self, journal: Journal, record: JobRecord) -> JobRecord | None:
        if self.may_give_result(journal, record):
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
            try:
                bits = self._device.sample(job, seed)
            except ReadingError:
                self.abandon(journal, record)
                raise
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


_ALWAYS_SENT = ("barrier", "delay", "measure")


def require_noise_kept(model: NoiseModel, written: QuantumCircuit, sent: QuantumCircuit) -> None:
    """Raise ``ConfigError`` if errors that ``written`` would bear are missing from ``sent``.

    One-qubit gates are fused into pulses, so their errors count as kept if the pulses have some.
    """
    noisy = set(model.noise_instructions).difference(_ALWAYS_SENT)
    gates = {(step.name, tuple(sent.find_bit(q).index for q in step.qubits)) for step in sent.data}
    names = {name for name, _ in gates}
    if all(len(qubits) == 1 or name == "barrier" for name, qubits in gates):
        noisy -= {"cx", "cz"}  # None could affect an output, and a device drops such gates.
    # A pulse is an sx, or whatever stands for it on a simulator that has none.
    pulses = {"sx"} if "sx" in names else {name for name, on in gates if len(on) == 1} - {"rz"}
    lost = set()
    for name, width in _noisy_gates(written, noisy):
        is_fused = width == 1 and name != "rz"
        if pulses.isdisjoint(noisy) if is_fused else name not in names:
            lost.add(name)
    # Aer has no public way to ask for an error by its qubits.
    local, everywhere = model._local_quantum_errors, model._default_quantum_errors
    for name, qubits in gates:
        places = local.get(name, {})
        if name not in everywhere and qubits not in places and qubits[::-1] in places:
            lost.add(f"{name} {qubits[::-1]}")
    if lost:
        raise ConfigError(
            f"The noise model's errors on {', '.join(sorted(lost))} would be lost, because an "
            "AerSimulator object is treated as a device, and is sent the circuit in other gates. "
            'To apply them as written, pass backend={"kind": "aer", "noise_model": model}.'
        )


def _noisy_gates(circuit: QuantumCircuit, noisy: set[str]) -> Iterator[tuple[str, int]]:
    """Yield the label or name, and the width, of each gate with an error, nested ones included."""
    for step in circuit.data:
        if (name := step.label or step.name) in noisy:
            yield name, len(step.qubits)
        elif step.qubits and step.name not in _ALWAYS_SENT and not is_basic(step):
            yield from _noisy_gates(exact_definition(step.operation), noisy)
