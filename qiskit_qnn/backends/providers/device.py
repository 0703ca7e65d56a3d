"""Running jobs on any ``BackendV2``, through its own ``run``.

qiskit-ibm-runtime's Sampler simulates a backend that isn't IBM's instead of calling it. Qiskit's
``BackendSamplerV2`` reads every shot as hexadecimal, and gives zeros where there are only counts.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
from qiskit import QuantumCircuit
from qiskit.providers import BackendV2

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.chip import Chip
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.layout import in_device_gates
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.providers.bitstrings import (
    ReadingError,
    known_states,
    preparing,
    read_shots,
    require_states,
)


class ProviderDevice(Device):
    """Runs jobs on a ``BackendV2``.

    With ``checks_reading``, the first job begins with states whose outcomes are known, to check
    that the provider's results are read correctly.
    """

    rep_delay = 0.0

    def __init__(self, backend: BackendV2, checks_reading: bool) -> None:
        self.name, self.target, self.backend = backend.name, backend.target, backend
        self._checks_reading = checks_reading
        self.max_circuits = backend.max_circuits
        self.min_shots, most = _shot_limits(backend)
        self.max_shots = most or self.max_shots
        self._is_simulator = hasattr(backend.options, "seed_simulator")
        if self._is_simulator:
            self.max_copies = 1

    def price(self, usage: Usage, circuit: QuantumCircuit, is_first: bool) -> Usage:
        """Count circuits and shots, but no seconds: IBM's formula doesn't apply to others."""
        shots = usage.shots // usage.circuits
        circuits = usage.circuits + len(self._known_states(circuit, shots, is_first))
        return Usage(-(-circuits // (self.max_circuits or circuits)), circuits, circuits * shots)

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        return [JobResult(self.sample(job, self.draw_seed(rng)), job.usage) for job in jobs]

    def draw_seed(self, rng: np.random.Generator) -> int:
        """Draw a job's seed, which shuffles its counts and is passed to a simulator."""
        return int(rng.integers(2**31))

    def sample(self, job: Job, seed: int | None) -> Bools:
        """Run a job and give its outcomes. If its known states are misread, stop there."""
        states = self._known_states(job.circuit, job.shots, job.is_first)
        rows = (circuit.assign_parameters(row) for circuit in job.circuits for row in job.values)
        shots = self._shots_of(chain(self._preparing(states, job.circuit), rows), job, seed)
        try:
            if len(states):
                require_states(np.array(list(islice(shots, len(states)))), states)
            return np.array(list(shots))
        except ReadingError as error:
            raise ReadingError(
                f"The results of {self.name} can't be trusted: {error}. Nothing more was sent. "
                "Check the device and the version of its provider's package."
            ) from None

    def _known_states(self, circuit: QuantumCircuit, shots: int, is_first: bool) -> Bools:
        states = known_states(circuit.num_clbits, shots)
        return states if is_first and self._checks_reading else states[:0]

    def _preparing(self, states: Bools, like: QuantumCircuit) -> Iterator[QuantumCircuit]:
        for state in states:
            chip = Chip.read(self.backend.target, like.num_qubits)
            yield in_device_gates(preparing(state, like), chip)

    def _shots_of(
        self, circuits: Iterator[QuantumCircuit], job: Job, seed: int | None
    ) -> Iterator[Bools]:
        """Yield each circuit's outcomes. A batch is sent only once the one before is read."""
        rng = np.random.default_rng(seed)
        while batch := list(islice(circuits, self.max_circuits)):
            options = {"seed_simulator": seed} if self._is_simulator else {}
            result = self.backend.run(batch, shots=job.shots, memory=True, **options).result()
            if len(result.results) != len(batch):
                raise ReadingError(f"{len(batch)} circuits gave {len(result.results)} results")
            for experiment in result.results:
                yield read_shots(experiment.data.to_dict(), job.shots, job.shape[2], rng)
            seed = self.draw_seed(rng)


def _shot_limits(backend: BackendV2) -> tuple[int, int | None]:
    """Find the fewest and the most shots of a circuit, which providers state in different ways."""
    shot_range = backend.options.validator.get("shots")
    if isinstance(shot_range, tuple):
        return max(1, int(shot_range[0])), int(min(shot_range[1], 10**12))
    # qiskit-ionq keeps its limit private, and gives 1 for its simulator, which has none.
    private = getattr(backend, "_max_shots", None)
    return 1, getattr(backend, "max_shots", None) or (private if private != 1 else None)
