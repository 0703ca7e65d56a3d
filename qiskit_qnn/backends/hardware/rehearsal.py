"""The hardware path on Aer, with the noise of one of qiskit-ibm-runtime's device snapshots."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from qiskit_ibm_runtime import fake_provider
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

from qiskit_qnn.backends.entries import AerEntry
from qiskit_qnn.backends.hardware.backend import DeviceBackend
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.simulation import TileSimulator, linked_qubits
from qiskit_qnn.backends.hardware.template import Template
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


class RehearsalBackend(DeviceBackend):
    """``snapshot`` stands in for the one that ``entry.device`` names."""

    entry: AerEntry

    def __init__(self, name: str, entry: AerEntry, snapshot: FakeBackendV2 | None = None) -> None:
        super().__init__(name, entry)
        if snapshot is None and entry.device not in _SNAPSHOTS:
            raise ConfigError(
                f"Backend {name!r} names the device {entry.device!r}, and there is no such "
                f"snapshot. There are: {', '.join(sorted(_SNAPSHOTS))}."
            )
        self.device_object = snapshot

    def connect(self, program: Program, run: Run) -> Device:
        snapshot = self.device_object or _load(self.entry.device)
        simulator = TileSimulator(self.name, snapshot.target, self.entry.options)
        if program.n_qubits <= snapshot.num_qubits:
            simulator.require_fit(max(map(len, linked_qubits(Template(program).circuit))))
        return RehearsedDevice(snapshot, simulator)


class RehearsedDevice(Device):
    """It spends nothing, and reports what each job was estimated to take."""

    def __init__(self, snapshot: FakeBackendV2, simulator: TileSimulator) -> None:
        configuration = snapshot.configuration()
        self.name, self.target = snapshot.name, snapshot.target
        self.rep_delay = getattr(configuration, "default_rep_delay", _REP_DELAY)
        self.max_shots = configuration.max_shots
        self.simulator = simulator

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        return [JobResult(self.simulator.run(job, rng), job.usage) for job in jobs]


@cache
def _load(device: str) -> FakeBackendV2:
    return _SNAPSHOTS[device]()
