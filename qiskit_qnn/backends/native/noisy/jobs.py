"""Running a rehearsal's packed jobs on our simulator, with the noise of a calibration."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.hardware.noise import CalibrationNoise, NoNoise, read_circuit
from qiskit_qnn.backends.native.noisy.simulator import NoisySimulator

if TYPE_CHECKING:
    from qiskit_qnn.backends.hardware.simulation import TileSimulator

_CIRCUITS_KEPT = 16


class _Prepared(NamedTuple):
    """A circuit's simulator, or None if it goes to Aer. Holding the circuit keeps its id unique."""

    circuit: QuantumCircuit
    simulator: NoisySimulator | None
    to_angles: Callable[[Floats], Floats]


class NativeJobSimulator:
    """Runs jobs on our simulator, or on Aer if its matrix product states are faster."""

    def __init__(self, name: str, target: Target, threads: int | None) -> None:
        self._name, self._target, self._threads = name, target, threads
        self._noise = CalibrationNoise(target)
        self._prepared: dict[int, _Prepared] = {}

    def require_fit(self, copy: QuantumCircuit) -> None:
        """Raise ``TooWideError`` unless our simulator or Aer can hold one copy of the circuit."""
        noiseless, _ = read_circuit(copy, list(copy.parameters), NoNoise())
        if not NoisySimulator(noiseless, copy.num_clbits).fits:
            self._aer.require_fit(copy)

    def run(self, job: Job, rng: np.random.Generator) -> Bools:
        _, simulator, to_angles = self._prepare(job.circuit)
        if simulator is None:
            return self._aer.run(job, rng)
        return simulator.sample(to_angles(job.values), job.shots, rng)

    def seconds(self, packed: QuantumCircuit, rows: int, shots: float) -> float:
        simulator = self._prepare(packed).simulator
        if simulator is None:
            return self._aer.seconds(packed, rows, shots)
        return simulator.seconds(rows, shots)

    @cached_property
    def _aer(self) -> "TileSimulator":
        from qiskit_qnn.backends.hardware.simulation import TileSimulator

        return TileSimulator(self._name, self._target, {})

    def _prepare(self, packed: QuantumCircuit) -> _Prepared:
        if prepared := self._prepared.get(id(packed)):
            return prepared
        noisy, to_angles = read_circuit(packed, list(packed.parameters), self._noise)
        ours = NoisySimulator(noisy, packed.num_clbits, self._threads)
        is_aers = ours.loses_to(lambda shots: self._aer.seconds(packed, 1, shots))
        prepared = _Prepared(packed, None if is_aers else ours, to_angles)
        self._prepared = dict([*self._prepared.items(), (id(packed), prepared)][-_CIRCUITS_KEPT:])
        return prepared
