"""The ``native`` kind with error rates or a noise model."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.config import AerEntry, NativeEntry
from qiskit_qnn.backends.native.noisy.simulator import NoisySimulator
from qiskit_qnn.backends.noise import (
    Action,
    Misreads,
    NoisyCircuit,
    QubitReadout,
    compile_with_noise,
)
from qiskit_qnn.backends.protocol import Backend, Evaluator, Group, Sampler, Samples, Usage
from qiskit_qnn.circuits.program import (
    Channel,
    Entangler,
    Fixed,
    Program,
    Rotation,
    Step,
    qubits_of,
)
from qiskit_qnn.runs.run import Run

# The most outcome bits held at once.
_BITS_AT_ONCE = 1 << 22


class NoisyBackend(Backend):
    """Shots under noise. A wide circuit goes to Aer if its matrix product states are faster."""

    entry: NativeEntry

    def __init__(self, name: str, entry: NativeEntry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    def compile(self, program: Program, run: Run) -> Evaluator:
        return compile_with_noise(program, self.entry, self._sampler)

    def _sampler(self, program: Program, misreads: Misreads) -> Sampler:
        steps = _with_depolarizing(program.steps, self.entry.depolarizing_error)
        readouts = {q: QubitReadout(bit, misreads[bit]) for bit, q in enumerate(program.measured)}
        circuit = NoisyCircuit(tuple(steps), readouts)
        simulator = NoisySimulator(circuit, len(readouts), self.entry.threads)

        @cache
        def on_aer() -> Sampler:
            from qiskit_qnn.backends.aer import AerBackend

            options = {"max_parallel_threads": self.entry.threads or 0}
            entry = AerEntry(depolarizing_error=self.entry.depolarizing_error, options=options)
            return AerBackend(self.name, entry).sampler(program, misreads)

        if simulator.loses_to(lambda shots: on_aer().simulation_seconds(Usage(1, 1, shots))):
            return on_aer()
        return NoisySampler(program, simulator)


class NoisySampler(Sampler):
    """Averages each term over the simulator's shots, which are drawn a batch at a time."""

    def __init__(self, program: Program, simulator: NoisySimulator) -> None:
        self._simulator, self._program = simulator, program
        self._n_bits = max(1, len(program.measured))
        self._bits_of_terms = [
            [bit for bit, qubit in enumerate(program.measured) if term[qubit] != "I"]
            for term in program.terms
        ]

    def simulation_seconds(self, usage: Usage) -> float:
        return self._simulator.seconds(usage.circuits, usage.shots / max(1, usage.circuits))

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        shape = sum(group.rows for group in groups), self._program.n_slots
        if angles.shape != shape:  # The kernel reads raw memory.
            raise ValueError(f"Expected angles of shape {shape}, not {angles.shape}.")
        means = np.empty((len(angles), self._program.n_values))
        end = 0
        for group in groups:
            start, end = end, end + group.rows
            size = max(1, _BITS_AT_ONCE // (self._n_bits * group.shots))
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                counts = self._count(angles[rows], group.shots, rng)
                means[rows] = counts / group.shots
        if not self._program.bins:
            means = 1 - 2 * means
        means[~np.isfinite(angles).all(axis=1)] = np.nan
        return Samples(means, self.estimate([groups]))

    def _count(self, angles: Floats, shots: int, rng: np.random.Generator) -> Floats:
        """Count the shots that fall in each bin, or that give each term -1, as (rows, values)."""
        counts = np.zeros((len(angles), self._program.n_values))
        most = _BITS_AT_ONCE // self._n_bits
        for done in range(0, shots, most):
            bits = self._simulator.sample(angles, min(most, shots - done), rng)
            if bins := self._program.bins:
                counts += bins.totals(bins.of_bits(bits[..., self._program.bit_order]))
                continue
            for term, own_bits in enumerate(self._bits_of_terms):
                is_odd = np.zeros(bits.shape[:2], dtype=bool)
                for bit in own_bits:
                    is_odd ^= bits[:, :, bit]
                counts[:, term] += np.count_nonzero(is_odd, axis=1)
        return counts


def _with_depolarizing(steps: Sequence[Step], rate: float) -> Iterator[Action]:
    """Add depolarising after each entangler, and a tenth after each run of one-qubit gates."""
    in_a_run: set[int] = set()

    def end_runs(qubits: Iterable[int]) -> Iterator[Channel]:
        for qubit in sorted(in_a_run.intersection(qubits)):
            in_a_run.remove(qubit)
            yield Channel((qubit,), _depolarizing(rate / 10, 1))

    for step in steps:
        if rate and isinstance(step, Rotation | Fixed):
            in_a_run.add(step.qubit)
        else:
            yield from end_runs(qubits_of(step))
        if isinstance(step, Action):
            yield step
        if rate and isinstance(step, Entangler):
            yield Channel(qubits_of(step), _depolarizing(rate, 2))
    yield from end_runs(in_a_run)


@lru_cache(maxsize=16)
def _depolarizing(rate: float, n_qubits: int) -> Floats:
    """The superoperator of depolarising noise."""
    identity = np.eye(2**n_qubits).ravel()
    mixing: Floats = np.outer(identity, identity) / 2**n_qubits
    return (1 - rate) * np.eye(len(identity)) + rate * mixing
