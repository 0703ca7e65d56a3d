"""The hardware path on a simulator, with the noise of one of IBM's device snapshots."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Protocol

import numpy as np
from qiskit import QuantumCircuit
from qiskit_ibm_runtime import fake_provider
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.config import AerEntry, NativeEntry
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.sampler import DeviceBackend
from qiskit_qnn.backends.hardware.template import DeviceTemplate
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run

# IBM's usual pause between executions, for the old snapshots that state none.
_REP_DELAY = 250e-6

_SNAPSHOTS: dict[str, type[FakeBackendV2]] = {
    snapshot.backend_name: snapshot
    for snapshot in vars(fake_provider).values()
    if isinstance(snapshot, type) and hasattr(snapshot, "backend_name")
}


class JobSimulator(Protocol):
    """A simulator for a rehearsal's jobs: our own, or Aer."""

    def require_fit(self, copy: QuantumCircuit) -> None:
        """Raise ``TooWideError`` unless one copy of a circuit can be simulated."""

    def run(self, job: Job, rng: np.random.Generator) -> Bools:
        """Simulate a job, and give its (rows, shots, clbits) outcomes."""

    def seconds(self, packed: QuantumCircuit, rows: int, shots: float) -> float:
        """Estimate how long that many rows of a packed circuit take to simulate."""


class RehearsalBackend(DeviceBackend):
    """A simulated IBM device: ``snapshot`` if it is given, or the one that the entry names."""

    entry: AerEntry | NativeEntry

    def __init__(
        self, name: str, entry: AerEntry | NativeEntry, snapshot: FakeBackendV2 | None = None
    ) -> None:
        super().__init__(name, entry)
        if snapshot is None and entry.device not in _SNAPSHOTS:
            raise ConfigError(
                f"Backend {name!r} names the device {entry.device!r}, and there is no such "
                f"snapshot. There are: {', '.join(sorted(_SNAPSHOTS))}."
            )
        self.device_object = snapshot

    def connect(self, program: Program, run: Run) -> Device:
        snapshot = self.device_object or _load(self.entry.device)
        simulator: JobSimulator
        if isinstance(self.entry, AerEntry):
            from qiskit_qnn.backends.hardware.simulation import TileSimulator

            simulator = TileSimulator(self.name, snapshot.target, self.entry.options)
        else:
            # A user's object may be edited between two fits, so its simulator isn't kept.
            build = _kept_simulator if self.device_object is None else _native_simulator
            simulator = build(self.name, snapshot, self.entry.threads)
        if program.n_qubits <= snapshot.num_qubits:
            simulator.require_fit(DeviceTemplate(program).circuit)
        return RehearsedDevice(snapshot, simulator)


class RehearsedDevice(Device):
    """A device whose jobs are simulated. It is free, and reports each job's estimated cost."""

    def __init__(self, snapshot: FakeBackendV2, simulator: JobSimulator) -> None:
        configuration = snapshot.configuration()
        self.name, self.target = snapshot.name, snapshot.target
        self.rep_delay = getattr(configuration, "default_rep_delay", _REP_DELAY)
        self.max_shots = configuration.max_shots
        self.simulator = simulator

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        return [JobResult(_SimulatedBits(job, self.simulator, rng), job.usage) for job in jobs]

    def simulation_seconds(self, circuit: QuantumCircuit, usage: Usage) -> float:
        if not usage.circuits:
            return 0.0
        return self.simulator.seconds(circuit, usage.circuits, usage.shots / usage.circuits)


class _SimulatedBits:
    """A job's outcomes, of which each row is simulated when it is read and is not kept."""

    def __init__(self, job: Job, simulator: JobSimulator, rng: np.random.Generator) -> None:
        self.shape, self._job, self._simulator, self._rng = job.shape, job, simulator, rng

    def __getitem__(self, rows: slice, /) -> Bools:
        circuit, start = divmod(rows.start, len(self._job.values))
        values = self._job.values[start : start + rows.stop - rows.start]
        part = replace(self._job.split_by_circuit()[circuit], values=values)
        return self._simulator.run(part, self._rng)


def _native_simulator(name: str, snapshot: FakeBackendV2, threads: int | None) -> JobSimulator:
    from qiskit_qnn.backends.native.noisy.jobs import NativeJobSimulator

    return NativeJobSimulator(name, snapshot.target, threads)


# It keeps what it has prepared for a circuit, which the fits of a grid then share.
_kept_simulator = lru_cache(maxsize=4)(_native_simulator)


@cache
def _load(device: str) -> FakeBackendV2:
    return _SNAPSHOTS[device]()
