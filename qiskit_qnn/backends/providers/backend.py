"""The ``provider`` kind of entry: any other ``BackendV2``, free or under a cap in shots."""

import math
from collections.abc import Iterator

from qiskit import QuantumCircuit
from qiskit.providers import BackendV2
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import Target
from qiskit_aer.noise import NoiseModel

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.config import ProviderEntry
from qiskit_qnn.backends.hardware.device import Device, Job
from qiskit_qnn.backends.hardware.sampler import DeviceBackend
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.backends.paid.service import Plan, Service, StoredJob
from qiskit_qnn.backends.protocol import Evaluator, Usage
from qiskit_qnn.backends.providers.device import ProviderDevice, ReadingError
from qiskit_qnn.circuits.aer_noise import NoiseTables
from qiskit_qnn.circuits.decomposition import exact_definition, is_basic
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.written import as_written
from qiskit_qnn.errors import BudgetError, ConfigError
from qiskit_qnn.runs.journal import JobRecord, Journal
from qiskit_qnn.runs.ledger import Budget, Charge, Ledger
from qiskit_qnn.runs.run import Run

_HOW_TO_CAP = 'pass backend={{"kind": "provider", "device": device, "max_shots": {}}}'
_ALWAYS_SENT = ("barrier", "delay", "measure")


class FreeProviderBackend(DeviceBackend):
    """An ``AerSimulator`` that was given as an object, and so costs nothing."""

    entry: ProviderEntry

    def connect(self, program: Program, run: Run) -> Device:
        return _AerDevice(self.entry.device, program)

    def compile(self, program: Program, run: Run) -> Evaluator:
        entry, model = self.entry, self.entry.device.options.noise_model
        has_noisy_gates = model is not None and {*model.noise_instructions} - {*_ALWAYS_SENT}
        if has_noisy_gates and not (entry.readout_correction and entry.gate_correction):
            # A gate that changes no ideal output, such as a last CZ, still adds its noise.
            program = as_written(program)
        return super().compile(program, run)


class _AerDevice(ProviderDevice):
    """An ``AerSimulator`` that runs a job only if it bears the noise of the program's circuit."""

    def __init__(self, simulator: BackendV2, program: Program) -> None:
        super().__init__(simulator, checks_reading=False)
        self._source = program.source

    def sample(self, job: Job, seed: int | None) -> Bools:
        model = self.backend.options.noise_model
        if job.is_first and model is not None and self._source is not None:
            _require_noise_kept(model, self._source.circuit, job.circuit)
        return super().sample(job, seed)


class PaidProviderBackend(PaidBackend):
    """Another provider's device, which may bill. ``max_shots`` caps its ledger's total."""

    entry: ProviderEntry

    def service(self, program: Program, run: Run) -> Service:
        backend, cap = self.entry.device, self.entry.max_shots
        # A subclass with a ``run`` of its own may send its jobs anywhere.
        is_local = type(backend).run in (GenericBackendV2.run, BasicSimulator.run)
        limit = cap or (math.inf if is_local else 0)
        budget = Budget(Ledger(self.name), limit, "shots", _HOW_TO_CAP.format("N"))
        return _ProviderService(ProviderDevice(backend, not is_local), budget)


class _ProviderService(Service):
    """Runs a job at once and stores its outcomes, because ``BackendV2`` can't find a job again."""

    device: ProviderDevice
    can_reattach, takes_seeds = False, True

    def __init__(self, device: ProviderDevice, budget: Budget) -> None:
        self.device, self.budget = device, budget

    def send(
        self, job: Job, journal: Journal, record: JobRecord, plan: Plan, seed: int | None
    ) -> StoredJob:
        sent = StoredJob(journal, record.replace(sends=1))
        journal.write(sent.record)
        charge = Charge(amount=record.estimate, device=record.device, stage="billed")
        try:
            self.budget.reserve(record.tag, record.estimate, lambda _: charge)
            sent.save(self.device.sample(job, seed))
        except (BudgetError, ReadingError):
            self.cancel(journal, sent.record)
            raise
        return sent

    def find(self, journal: Journal, record: JobRecord) -> StoredJob | None:
        sent = StoredJob(journal, record)
        return sent if record.state == "done" or sent.path.exists() else None

    def cancel(self, journal: Journal, record: JobRecord) -> None:
        journal.write(record.replace(state="void"))

    def latest_target(self) -> Target:
        return self.device.backend.target

    def check_cap(self, cost: float, work: Usage) -> None:
        if cost > 0 and not self.budget.cap:
            enough = math.ceil(self.budget.ledger.spent() + cost)
            raise BudgetError(
                f"{self.device.name} may bill for every circuit and shot, so nothing is sent until "
                f"you state a cap. This work needs {work.circuits:,} circuits and {work.shots:,} "
                "shots: check what your provider charges for that. To allow it, "
                f"{_HOW_TO_CAP.format(f'{enough:_}')}.",
                affordable=0.0,
            )
        self.budget.admit(cost)


def _require_noise_kept(model: NoiseModel, written: QuantumCircuit, sent: QuantumCircuit) -> None:
    """Raise ``ConfigError`` if errors that ``written`` would bear are missing from ``sent``.

    A simulator object is treated as a device, so it is sent its own gates and not the user's. Aer
    looks errors up by a gate's name, and would drop the others without a word.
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
    tables = NoiseTables(model)
    for name, qubits in gates:
        if tables.error(name, qubits) is None and tables.error(name, qubits[::-1]) is not None:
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
