"""Running jobs on any ``BackendV2`` through its own ``run``, and reading the shots that it gives.

qiskit-ibm-runtime's Sampler simulates a backend that isn't IBM's instead of calling it. Qiskit's
``BackendSamplerV2`` reads every shot as hexadecimal, and gives zeros where there are only counts.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.providers import BackendV2

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.chip import Chip
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.layout import in_device_gates
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import JobError

# Each known state gets at least this many shots.
_CHECK_SHOTS = 32
# Noise misreads a bit half of the time at worst, and a wrong reading does so nearly always.
_MISREAD = 0.75


class ReadingError(JobError):
    """A provider's result can't be read as the shots that were asked for."""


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
        rows = (circuit.assign_parameters(row) for circuit, values in job.pubs for row in values)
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


def read_shots(data: Mapping[str, Any], shots: int, width: int, rng: np.random.Generator) -> Bools:
    """Read one circuit's (shots, clbits) outcomes, clbit 0 first, from its memory or its counts."""
    memory = data.get("memory")
    if memory is not None and len(memory):
        words, which = np.unique(memory, return_inverse=True)
    else:
        counts = data.get("counts") or {}
        words = np.array(list(counts), dtype=object)
        # Counts have no order, and a row may use only its first few shots.
        which = rng.permutation(np.repeat(np.arange(len(words)), [*map(round, counts.values())]))
    if which.ndim != 1 or 2 * len(which) < shots:
        raise ReadingError(f"a circuit came back with {len(which)} of its {shots} shots")
    # Counts that were rounded from probabilities needn't add up.
    if len(which) < shots:
        which = rng.permutation(np.append(which, rng.choice(which, shots - len(which))))
    numbers = [_number(word, width) for word in words.tolist()]
    digits = "".join(format(number, f"0{width}b")[::-1] for number in numbers)
    bits = np.frombuffer(digits.encode(), np.uint8).reshape(-1, width) == ord("1")
    return np.asarray(bits[which[:shots]], dtype=bool)


def _number(word: object, width: int) -> int:
    """Parse an outcome that is given as an integer, in hexadecimal or in binary."""
    text = re.sub(r"[\s_]", "", word) if isinstance(word, str) else ""
    if isinstance(word, Integral):
        number = int(word)
    elif re.fullmatch("0x[0-9a-f]+", text, re.IGNORECASE):
        number = int(text, 16)
    elif re.fullmatch("(0b)?[01]+", text):
        number = int(text, 2)
    else:
        raise ReadingError(f"the outcome {word!r} is neither binary nor hexadecimal")
    if number >> width:
        raise ReadingError(f"the outcome {word!r} has more than the circuit's {width} bits")
    return number


def known_states(width: int, shots: int) -> Bools:
    """Choose (circuits, clbits) test states in which no two bits are alike, so any mix-up shows.

    Across the states, bit i spells i + 1 in binary. They repeat until each has enough shots.
    """
    codes = np.arange(1, width + 1) >> np.arange((width + 1).bit_length())[:, None] & 1
    return np.repeat(codes.astype(bool), -(-_CHECK_SHOTS // shots), axis=0)


def preparing(state: Bools, like: QuantumCircuit) -> QuantumCircuit:
    """Build a circuit that prepares and reads ``state`` on the qubits that ``like`` measures."""
    circuit = QuantumCircuit(like.num_qubits, like.num_clbits, name="known")
    read = [
        (like.find_bit(step.qubits[0]).index, like.find_bit(step.clbits[0]).index)
        for step in like.data
        if step.name == "measure"
    ]
    for qubit, clbit in read:
        if state[clbit]:
            circuit.x(qubit)
    circuit.measure(*zip(*read, strict=True))
    return circuit


def require_states(bits: Bools, states: Bools) -> None:
    """Raise ``ReadingError`` unless (circuits, shots, clbits) outcomes show their known states."""
    for state in np.unique(states, axis=0):
        ones = bits[(states == state).all(axis=1)].mean(axis=(0, 1))
        if (np.abs(ones - state) > _MISREAD).any():
            raise ReadingError(f"the known state {_text(state)} was read as {_text(ones > 0.5)}")


def _text(bits: Bools) -> str:
    return "".join("01"[bit] for bit in bits[::-1].tolist())


def _shot_limits(backend: BackendV2) -> tuple[int, int | None]:
    """Find the fewest and the most shots of a circuit, which providers state in different ways."""
    shot_range = backend.options.validator.get("shots")
    if isinstance(shot_range, tuple):
        return max(1, int(shot_range[0])), int(min(shot_range[1], 10**12))
    # qiskit-ionq keeps its limit private, and gives 1 for its simulator, which has none.
    private = getattr(backend, "_max_shots", None)
    return 1, getattr(backend, "max_shots", None) or (private if private != 1 else None)
