"""The hardware path on a simulator, with the noise of one of IBM's device snapshots."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit_ibm_runtime import fake_provider
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.config import AerEntry, NativeEntry
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.noise import (
    CalibrationNoise,
    DeviceNoise,
    read_operations,
    without_noise,
)
from qiskit_qnn.backends.hardware.realistic import RealisticNoise
from qiskit_qnn.backends.hardware.sampler import DeviceBackend
from qiskit_qnn.backends.hardware.template import DeviceTemplate
from qiskit_qnn.backends.noise import Engine, NoisyCircuit
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run

# IBM's usual pause between executions, for the old snapshots that state none.
_REP_DELAY = 250e-6
_CIRCUITS_KEPT = 16

_SNAPSHOTS: dict[str, type[FakeBackendV2]] = {
    snapshot.backend_name: snapshot
    for snapshot in vars(fake_provider).values()
    if isinstance(snapshot, type) and hasattr(snapshot, "backend_name")
}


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
        # A user's object, or Aer's options, may be edited between two fits.
        is_kept = self.device_object is None and isinstance(self.entry, NativeEntry)
        simulators = partial(
            _kept_simulator if is_kept else _simulator, self.name, self.entry, snapshot
        )
        device = RehearsedDevice(snapshot, cache(simulators), self.entry.noise == "realistic")
        if program.n_qubits <= snapshot.num_qubits:
            device.simulator.require_fit(DeviceTemplate(program).circuit)
        return device


class _Prepared(NamedTuple):
    """A packed circuit, ready to run. Holding the circuit keeps its ``id`` unique."""

    circuit: QuantumCircuit
    to_angles: Callable[[Floats], Floats]
    #: The engine for a job's number.
    engine: Callable[[int], Engine]


class JobSimulator:
    """Simulates packed jobs: ``noise`` is added to a job's circuit, and an engine draws the shots.

    ``engine_for`` builds the engine, ours or Aer's, and raises ``TooWideError`` if it can't.
    """

    def __init__(self, noise: DeviceNoise, engine_for: Callable[[NoisyCircuit], Engine]) -> None:
        self._noise, self._engine_for = noise, engine_for
        self._prepared: dict[int, _Prepared] = {}

    def require_fit(self, copy: QuantumCircuit) -> None:
        """Raise ``TooWideError`` unless one copy of a circuit can be simulated."""
        self._engine_for(without_noise(read_operations(copy)[0]))

    def run(self, job: Job, rng: np.random.Generator) -> Bools:
        """Simulate a job of one circuit, and give its (rows, shots, clbits) outcomes."""
        prepared = self._prepare(job.circuit)
        engine = prepared.engine(job.number)
        return engine.sample(prepared.to_angles(job.values), job.shots, rng)

    def seconds(self, circuit: QuantumCircuit, rows: int, shots: float) -> float:
        """Estimate how long that many rows of a packed circuit take to simulate."""
        return self._prepare(circuit).engine(0).seconds(rows, shots)

    def _prepare(self, circuit: QuantumCircuit) -> _Prepared:
        if prepared := self._prepared.get(id(circuit)):
            return prepared
        operations, to_angles = read_operations(circuit)
        prepared = _Prepared(circuit, to_angles, self._noise.engines(operations, self._engine_for))
        self._prepared = dict([*self._prepared.items(), (id(circuit), prepared)][-_CIRCUITS_KEPT:])
        return prepared


class RehearsedDevice(Device):
    """A device whose jobs are simulated. It is free, and reports each job's estimated cost.

    ``simulators`` gives the simulator with realistic noise for True, and the other for False.
    """

    def __init__(
        self,
        snapshot: FakeBackendV2,
        simulators: Callable[[bool], JobSimulator],
        is_realistic: bool,
    ) -> None:
        configuration = snapshot.configuration()
        self.name, self.target = snapshot.name, snapshot.target
        self.rep_delay = getattr(configuration, "default_rep_delay", _REP_DELAY)
        self.max_shots, self.calibrated_at = configuration.max_shots, _calibration_time(snapshot)
        self._simulators, self._is_realistic = simulators, is_realistic

    @property
    def simulator(self) -> JobSimulator:
        return self._simulators(self._is_realistic)

    def remember(self) -> dict[str, Floats]:
        return {"realistic": np.ones(1)} if self._is_realistic else {}

    def recall(self, memory: dict[str, Floats]) -> None:
        if memory:  # A fit that has taken steps keeps the noise that it began with.
            self._is_realistic = "realistic" in memory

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
        parts, first = [], 0
        for circuit, values in self._job.pubs:
            if len(wanted := values[max(0, rows.start - first) : max(0, rows.stop - first)]):
                part = replace(self._job, circuit=circuit, folded=(), values=wanted, bare_rows=0)
                parts.append(self._simulator.run(part, self._rng))
            first += len(values)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _simulator(
    name: str, entry: AerEntry | NativeEntry, snapshot: FakeBackendV2, is_realistic: bool
) -> JobSimulator:
    noise: DeviceNoise = CalibrationNoise(snapshot.target)
    suppression = entry.twirling, entry.dynamical_decoupling
    if is_realistic or any(suppression):
        scale = entry.noise_scale if is_realistic else 0.0
        noise = RealisticNoise(snapshot.target, scale, entry.noise_seed, *suppression)
    if isinstance(entry, AerEntry):
        from qiskit_qnn.backends.aer.runner import AerEngine

        return JobSimulator(noise, partial(AerEngine, name=name, options=entry.options))
    from qiskit_qnn.backends.native.noisy.backend import fastest_engine

    return JobSimulator(noise, partial(fastest_engine, name=name, threads=entry.threads))


# It keeps what it has prepared for a circuit, which the fits of a grid then share.
_kept_simulator = lru_cache(maxsize=4)(_simulator)


@lru_cache(maxsize=4)
def _calibration_time(snapshot: FakeBackendV2) -> str | None:
    has_one = snapshot.props_filename is not None
    return snapshot.properties().last_update_date.isoformat() if has_one else None


@cache
def _load(device: str) -> FakeBackendV2:
    return _SNAPSHOTS[device]()
