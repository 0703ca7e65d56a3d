"""Choosing a device, keeping the calibration that a run began with, and reading a later one."""

import copy
from pathlib import Path
from typing import Any

from qiskit.transpiler import Target
from qiskit_ibm_runtime.utils.backend_converter import convert_to_target
from qiskit_ibm_runtime.utils.backend_decoder import (
    configuration_from_server_data,
    properties_from_server_data,
)

from qiskit_qnn.backends.ibm.faults import RefusedError
from qiskit_qnn.backends.ibm.service import Service
from qiskit_qnn.errors import ConfigError, JobError, TooWideError
from qiskit_qnn.runs.documents import Document, missing
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, Journal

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
