"""The ``aer`` kind of backend: a program's values from Aer's shots, with or without noise."""

from collections.abc import Iterable, Sequence

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.aer.runner import AerRunner, Counts
from qiskit_qnn.backends.config import AerEntry
from qiskit_qnn.backends.noise import NoisyCircuit, compile_with_noise
from qiskit_qnn.backends.protocol import Backend, Evaluator, Group, Sampler, Samples, Usage
from qiskit_qnn.backends.shots import Tally
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.run import Run


class AerBackend(Backend):
    """Runs programs on Qiskit Aer, and differentiates them by parameter shift."""

    entry: AerEntry

    def __init__(self, name: str, entry: AerEntry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots
        # Noise acts on the gates that prepare a state, and a method that was named may lack it.
        method = entry.options.get("method", "automatic")
        self.loads_states = not entry.has_noise and method in ("automatic", "statevector")

    def compile(self, program: Program, run: Run) -> Evaluator:
        return compile_with_noise(program, self.entry, self._sampler)

    def _sampler(self, program: Program, circuit: NoisyCircuit) -> Sampler:
        runner = AerRunner(circuit, self.name, self.entry.options, loaded=program.loaded)
        return AerSampler(program, runner)


class AerSampler(Sampler):
    """Averages a program's terms, or fills its bins, from the counts of an ``AerRunner``."""

    chunk_rows = 512

    def __init__(self, program: Program, runner: AerRunner) -> None:
        self._program, self._runner = program, runner
        # (bits, terms): 1 where the term reads the bit.
        reads = [[term[qubit] != "I" for term in program.terms] for qubit in program.measured]
        self._reads = np.reshape(reads, (-1, len(program.terms))).astype(float)

    def simulation_seconds(self, usage: Usage) -> float:
        shots = usage.shots / max(1, usage.circuits)
        return self._runner.seconds(usage.circuits, shots, usage.jobs)

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        shots = np.repeat([group.shots for group in groups], [group.rows for group in groups])
        return self._samples(self._runner.run(angles, shots, rng), groups)

    def sample_from(
        self,
        states: Floats,
        owners: Ints,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
    ) -> Samples:
        shots = np.repeat([group.shots for group in groups], [group.rows for group in groups])
        order = np.argsort(owners, kind="stable")
        batches = self._runner.run_from(states, owners[order], angles[order], shots[order], rng)
        # A call that keeps its shots has no shifts, so its tallies are in order already.
        samples = self._samples(batches, groups)
        return samples._replace(means=samples.means[order.argsort()])

    def _samples(self, batches: Iterable[Counts], groups: Sequence[Group]) -> Samples:
        means, tallies = [], []
        for batch in batches:
            means.append(self._means(batch))
            if groups[0].keeps_shots:
                tallies += [Tally(batch.outcomes[own > 0], own[own > 0]) for own in batch.counts]
        return Samples(np.concatenate(means), self.estimate([groups]), tallies=tallies)

    def _means(self, batch: Counts) -> Floats:
        outcomes, counts = batch.outcomes, batch.counts.astype(float)
        if bins := self._program.bins:
            bin_of = bins.of_bits(outcomes[:, self._program.bit_order])
            sums = bins.totals(np.broadcast_to(bin_of, counts.shape), counts)
        else:
            sums = counts @ (1 - 2 * (outcomes @ self._reads % 2))
        return np.asarray(sums / counts.sum(axis=1, keepdims=True))
