"""Two ways to get shots from Aer, with the same statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit import ClassicalRegister
from qiskit_aer import AerSimulator

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.aer.templates import AerTemplate, stack_height, stacked
from qiskit_qnn.backends.noise import Misreads
from qiskit_qnn.backends.protocol import Group, Sampler, Samples, Usage
from qiskit_qnn.circuits.outputs import Bins, powers_of_two
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import JobError

# Aer seeds row k with seed + 2113k, and its trajectory j with that + j. Rows with more shots
# than the gap would share trajectories.
_SEED_GAP, _MAX_SHOTS_PER_ROW = 2113, 2048
# Aer holds some 20 kB for each experiment of a run, and slows down as they pile up.
_EXPERIMENTS_PER_RUN = 512
# With fewer rows in a call, stacking them costs more than it saves.
_FEWEST_STACKED_ROWS = 512

#: ``CircuitSize.seconds``, for the circuit's method and noise.
Timing = Callable[..., float]


class _AerSampler(Sampler):
    """What the two samplers share: one circuit, run for many rows of angles at a time."""

    chunk_rows = 512

    def __init__(
        self, program: Program, template: AerTemplate, simulator: AerSimulator, seconds: Timing
    ) -> None:
        self._template, self._simulator, self._seconds = template, simulator, seconds
        self._program = program
        self._masks = [
            sum(1 << bit for bit, qubit in enumerate(program.measured) if term[qubit] != "I")
            for term in program.terms
        ]

    def simulation_seconds(self, usage: Usage) -> float:
        return usage.circuits * self._seconds(usage.shots / max(1, usage.circuits))

    def _bins_of(self, bins: Bins, outcomes: Sequence[int]) -> Ints:
        """The bins of Aer's outcomes, whose bits are in the order of the measured qubits."""
        powers = powers_of_two(len(self._masks))
        numbers = np.array(outcomes, powers.dtype)[:, None]
        return bins.of_bits(numbers & powers[self._program.bit_order] != 0)

    def _run(self, template: AerTemplate, angles: Floats, shots: int, seed: int) -> list[Any]:
        """Run these rows in one call to Aer, and give each experiment's result data."""
        values = template.values(angles)
        binds = dict(zip(template.parameters, values.tolist(), strict=True))
        result = self._simulator.run(
            template.circuit if binds else [template.circuit] * values.shape[1],
            parameter_binds=[binds] if binds else None,
            shots=shots,
            seed_simulator=seed,
        ).result()
        if not result.success:
            raise JobError(f"Aer failed: {result.status}")
        return [experiment.data for experiment in result.results]


class ProbabilitySampler(_AerSampler):
    """Draws the counts from the probabilities that Aer saves, which is many times faster.

    That is exact only without gate noise or on a density matrix. Otherwise Aer would save the
    probabilities of one random trajectory.
    """

    def __init__(
        self,
        program: Program,
        template: AerTemplate,
        simulator: AerSimulator,
        seconds: Timing,
        misreads: Misreads,
    ) -> None:
        super().__init__(program, template, simulator, seconds)
        self._is_density = simulator.options.method == "density_matrix"
        self._height = stack_height(template.circuit, self._is_density)
        self._single = stacked(template, program.measured, 1, self._is_density)
        self._misreads = misreads
        outcomes = np.arange(2 ** len(misreads))[:, None]
        if bins := program.bins:
            self._values = bins.totals(self._bins_of(bins, range(len(outcomes)))[:, None])
        else:
            self._values = 1.0 - 2.0 * (np.bitwise_count(outcomes & np.array(self._masks)) % 2)

    def simulation_seconds(self, usage: Usage) -> float:
        height = self._height_for(usage.circuits // max(1, usage.jobs))
        if height == 1:
            return super().simulation_seconds(usage)
        return usage.circuits * self._seconds(0, stack_height=height)

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        shots, height = _shots_by_row(groups), self._height_for(len(angles))
        seed, size = int(rng.integers(2**62)), height * _EXPERIMENTS_PER_RUN
        sums = np.empty((len(angles), self._program.n_values))
        for start in range(0, len(angles), size):
            rows = slice(start, start + size)
            probabilities = self._probabilities(angles[rows], height, seed)
            sums[rows] = rng.multinomial(shots[rows], probabilities) @ self._values
        return Samples(sums / shots[:, None], self.estimate([groups]))

    def _height_for(self, rows: int) -> int:
        """How many rows to run in each experiment, in a call of this size."""
        return self._height if rows >= _FEWEST_STACKED_ROWS else 1

    @cached_property
    def _stack(self) -> AerTemplate:
        return stacked(self._template, self._program.measured, self._height, self._is_density)

    def _probabilities(self, angles: Floats, height: int, seed: int) -> Floats:
        """The (rows, outcomes) chances of what is read, with readout error."""
        results = self._run(self._single if height == 1 else self._stack, angles, 1, seed)
        saved = [getattr(data, str(copy)) for data in results for copy in range(height)]
        probabilities = np.array(saved[: len(angles)])
        for bit, (up, down) in enumerate(self._misreads):
            halves = probabilities.reshape(len(angles), -1, 2, 2**bit)
            if up or down:
                raised = up * halves[:, :, 0] - down * halves[:, :, 1]
                halves[:, :, 0] -= raised
                halves[:, :, 1] += raised
        probabilities = probabilities.clip(0)
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


class ShotSampler(_AerSampler):
    """Lets Aer measure each shot, which is right under any noise model and any method."""

    def __init__(
        self, program: Program, template: AerTemplate, simulator: AerSimulator, seconds: Timing
    ) -> None:
        super().__init__(program, template, simulator, seconds)
        circuit = template.circuit.copy()
        circuit.add_register(ClassicalRegister(len(program.measured)))
        circuit.measure(program.measured, circuit.clbits)
        self._measuring = replace(template, circuit=circuit)

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        # A call has one shot count, so a row that needs more is repeated.
        fewest = min(group.shots for group in groups)
        shots = math.ceil(fewest / math.ceil(fewest / _MAX_SHOTS_PER_ROW))
        repeats = -(-_shots_by_row(groups) // shots)
        owners = np.arange(len(angles)).repeat(repeats)
        sums = np.zeros((len(angles), self._program.n_values))
        seed = int(rng.integers(2**62))
        for start in range(0, len(owners), _EXPERIMENTS_PER_RUN):
            own = owners[start : start + _EXPERIMENTS_PER_RUN]
            results = self._run(self._measuring, angles[own], shots, seed + _SEED_GAP * start)
            for owner, data in zip(own, results, strict=True):
                sums[owner] += self._sums({int(word, 16): n for word, n in data.counts.items()})
        return Samples(sums / (repeats * shots)[:, None], self.estimate([groups]))

    def _sums(self, counts: dict[int, int]) -> ArrayLike:
        """The shots in each bin, or else each term's ±1 summed over the shots."""
        if bins := self._program.bins:
            return np.bincount(self._bins_of(bins, list(counts)), [*counts.values()], bins.count)
        return [
            sum(-n if (outcome & mask).bit_count() % 2 else n for outcome, n in counts.items())
            for mask in self._masks
        ]


def _shots_by_row(groups: Sequence[Group]) -> np.ndarray:
    return np.repeat([group.shots for group in groups], [group.rows for group in groups])
