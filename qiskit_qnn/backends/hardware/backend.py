"""The one hardware path: the shift rule over packed jobs, on any device."""

from abc import abstractmethod

from qiskit_qnn.backends.entries import AerEntry, IbmEntry, NativeEntry, ProviderEntry
from qiskit_qnn.backends.hardware.device import Device
from qiskit_qnn.backends.protocol import Backend, Evaluator
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.written import with_pauses
from qiskit_qnn.runs.run import Run

_DeviceEntry = AerEntry | IbmEntry | NativeEntry | ProviderEntry


class DeviceBackend(Backend):
    """A backend that runs packed jobs on a device. A subclass says how to reach the device."""

    is_device = True
    entry: _DeviceEntry

    def __init__(self, name: str, entry: _DeviceEntry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    @abstractmethod
    def connect(self, program: Program, run: Run) -> Device:
        """The device for this program. A run that has begun gets the one that it began on."""

    def compile(self, program: Program, run: Run) -> Evaluator:
        from qiskit_qnn.backends.hardware.sampler import PackedSampler

        program = with_pauses(program)
        device = self.connect(program, run)
        return ShiftEvaluator(program, lambda in_z: PackedSampler(in_z, device, self.entry))
