"""The base of every backend that runs on a device: the shift rule over packed jobs."""

from abc import abstractmethod

from qiskit_qnn.backends.entries import Entry
from qiskit_qnn.backends.hardware.device import Device
from qiskit_qnn.backends.protocol import Backend, Evaluator
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.written import with_pauses
from qiskit_qnn.runs.run import Run


class DeviceBackend(Backend):
    """A backend that runs packed jobs on a device. A subclass says how to reach the device."""

    is_device = True

    def __init__(self, name: str, entry: Entry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    @abstractmethod
    def connect(self, program: Program, run: Run) -> Device:
        """Connect to a device for this program. A run that has begun keeps its device."""

    def compile(self, program: Program, run: Run) -> Evaluator:
        from qiskit_qnn.backends.hardware.sampler import PackedSampler

        program = with_pauses(program)
        device = self.connect(program, run)
        return ShiftEvaluator(program, lambda in_z: PackedSampler(in_z, device, self.entry))
