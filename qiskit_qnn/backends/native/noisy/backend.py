"""The ``native`` kind with error rates or a noise model, and the samplers that count its shots."""

from collections.abc import Sequence
from functools import cache

import numba
import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.config import NativeEntry
from qiskit_qnn.backends.native.jit import INTEGERS, MATRIX, compiled_on_use
from qiskit_qnn.backends.native.kernel import checked
from qiskit_qnn.backends.native.noisy.simulator import NoisySimulator
from qiskit_qnn.backends.native.threads import CYCLES_PER_SECOND
from qiskit_qnn.backends.noise import Engine, NoisyCircuit, QubitReadout, compile_with_noise
from qiskit_qnn.backends.protocol import Backend, Evaluator, Group, Sampler, Samples, Usage
from qiskit_qnn.backends.shots import Tally
from qiskit_qnn.circuits.program import Program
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

    def _sampler(self, program: Program, circuit: NoisyCircuit) -> Sampler:
        return NoisySampler(program, fastest_engine(circuit, self.name, self.entry.threads))


def fastest_engine(circuit: NoisyCircuit, name: str, threads: int | None) -> Engine:
    """Choose our simulator, or Aer for a wide circuit whose matrix product state is faster."""

    @cache
    def on_aer() -> Engine:
        from qiskit_qnn.backends.aer.runner import AerEngine

        return AerEngine(circuit, name, {"max_parallel_threads": threads or 0})

    ours = NoisySimulator(circuit, len(circuit.readouts), threads)
    return on_aer() if ours.loses_to(lambda shots: on_aer().seconds(1, shots)) else ours


class NoisySampler(Sampler):
    """Averages each term over an engine's shots, which are drawn a batch at a time."""

    def __init__(self, program: Program, engine: Engine) -> None:
        self._engine, self._program = engine, program
        self._n_bits = max(1, len(program.measured))
        read = [
            [bit for bit, qubit in enumerate(program.measured) if term[qubit] != "I"]
            for term in program.terms
        ]
        self._term_starts = np.cumsum([0, *map(len, read)], dtype=np.int64)
        self._term_bits = np.array([bit for own in read for bit in own], np.int64)

    def simulation_seconds(self, usage: Usage) -> float:
        return self._engine.seconds(usage.circuits, usage.shots / max(1, usage.circuits))

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        angles = checked(angles, sum(group.rows for group in groups), self._program.n_slots)
        means = np.empty((len(angles), self._program.n_values))
        end, tallies = 0, list[Tally]() if groups[0].keeps_shots else None
        for group in groups:
            start, end = end, end + group.rows
            self.draw_into(means[start:end], angles[start:end], group.shots, rng, tallies)
        return Samples(means, self.estimate([groups]), tallies=tallies or ())

    def draw_into(
        self,
        means: Floats,
        angles: Floats,
        shots: int,
        rng: np.random.Generator,
        tallies: list[Tally] | None = None,
    ) -> None:
        """Fill in each row's mean of each term, or the fraction of its shots in each bin.

        Each row's tally is added to ``tallies``, if that is given.
        """
        size = max(1, _BITS_AT_ONCE // (self._n_bits * shots))
        for first in range(0, len(angles), size):
            shares = self._count(angles[first : first + size], shots, rng, tallies) / shots
            means[first : first + size] = shares if self._program.bins else 1 - 2 * shares
        means[~np.isfinite(angles).all(axis=1)] = np.nan

    def _count(
        self, angles: Floats, shots: int, rng: np.random.Generator, tallies: list[Tally] | None
    ) -> Floats:
        """Count the shots that fall in each bin, or that give each term -1, as (rows, values)."""
        counts = np.zeros((len(angles), self._program.n_values))
        most, kept = _BITS_AT_ONCE // self._n_bits, []
        for done in range(0, shots, most):
            bits = self._engine.sample(angles, min(most, shots - done), rng)
            if tallies is not None:
                kept.append(bits)
            if bins := self._program.bins:
                counts += bins.totals(bins.of_bits(bits[..., self._program.bit_order]))
            else:
                bits = np.ascontiguousarray(bits)
                _count_odd.compiled(bits, self._term_starts, self._term_bits, counts)
        if tallies is not None:
            tallies += map(Tally.of, np.concatenate(kept, axis=1))
        return counts


class StreamedSampler(NoisySampler):
    """Draws shots with no noise, for a program that may be too wide to hold whole."""

    def __init__(self, program: Program, threads: int | None) -> None:
        readouts = {q: QubitReadout(bit, (0.0, 0.0)) for bit, q in enumerate(program.measured)}
        circuit = NoisyCircuit(program.gates, readouts)
        self.simulator = NoisySimulator(circuit, len(readouts), threads, is_ideal=True)
        super().__init__(program, self.simulator)

    def cycles(self, shots: int) -> float:
        """Estimate the work of one row, in the units of ``Schedule.cycles``."""
        return self.simulator.core_seconds(shots) * CYCLES_PER_SECOND


@compiled_on_use(numba.boolean[:, :, ::1], INTEGERS, INTEGERS, MATRIX)
def _count_odd(bits: Bools, term_starts: Ints, term_bits: Ints, counts: Floats) -> None:
    """Add to (rows, terms) ``counts`` the shots in which a term's bits have odd parity.

    Term k reads ``term_bits[term_starts[k] : term_starts[k + 1]]`` of (rows, shots, bits).
    """
    for row in range(len(bits)):
        for term in range(len(term_starts) - 1):
            total = 0
            for shot in range(bits.shape[1]):
                is_odd = False
                for place in range(term_starts[term], term_starts[term + 1]):
                    is_odd ^= bits[row, shot, np.uint64(term_bits[np.uint64(place)])]
                total += is_odd
            counts[row, term] += total
