"""Two ways to get shots from Aer, with the same statistics."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit import ClassicalRegister
from qiskit_aer import AerSimulator

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.aer.templates import AerTemplate
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.sampling import Group, Sampler, Samples
from qiskit_qnn.backends.simulated_noise import Misreads
from qiskit_qnn.circuits.bins import Bins, powers_of_two
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import JobError

# Aer seeds row k with seed + 2113k, and its trajectory j with that + j. Rows with more shots
# than the gap would share trajectories.
_MAX_SHOTS_PER_ROW = 2048

#: From a number of shots to the seconds that one circuit takes.
Timing = Callable[[float], float]


class _AerSampler(Sampler):
    """What the two samplers share: one circuit, run for many rows of angles in one call."""

    chunk_rows = 512

    def __init__(
        self, program: Program, template: AerTemplate, simulator: AerSimulator, seconds: Timing
    ) -> None:
        self._template, self._simulator, self._seconds = template, simulator, seconds
        self._program, self._circuit = program, template.circuit.copy()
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

    def _run(self, angles: Floats, shots: int, rng: np.random.Generator) -> list[Any]:
        """Run all rows in one call to Aer, and give each row's result data."""
        values = self._template.values(angles).tolist()
        binds = dict(zip(self._template.parameters, values, strict=True))
        result = self._simulator.run(
            self._circuit if binds else [self._circuit] * len(angles),
            parameter_binds=[binds] if binds else None,
            shots=shots,
            seed_simulator=int(rng.integers(2**62)),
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
        self._circuit.save_probabilities(program.measured)
        self._misreads = misreads
        outcomes = np.arange(2 ** len(misreads))[:, None]
        if bins := program.bins:
            self._values = bins.totals(self._bins_of(bins, range(len(outcomes)))[:, None])
        else:
            self._values = 1.0 - 2.0 * (np.bitwise_count(outcomes & np.array(self._masks)) % 2)

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        probabilities = np.array([data.probabilities for data in self._run(angles, 1, rng)])
        for bit, (up, down) in enumerate(self._misreads):
            halves = probabilities.reshape(len(angles), -1, 2, 2**bit)
            if up or down:
                raised = up * halves[:, :, 0] - down * halves[:, :, 1]
                halves[:, :, 0] -= raised
                halves[:, :, 1] += raised
        probabilities = probabilities.clip(0)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        shots = _shots_by_row(groups)
        counts = rng.multinomial(shots, probabilities)
        return Samples(counts @ self._values / shots[:, None], self.estimate([groups]))


class ShotSampler(_AerSampler):
    """Lets Aer measure each shot, which is right under any noise model and any method."""

    def __init__(
        self, program: Program, template: AerTemplate, simulator: AerSimulator, seconds: Timing
    ) -> None:
        super().__init__(program, template, simulator, seconds)
        self._circuit.add_register(ClassicalRegister(len(program.measured)))
        self._circuit.measure(program.measured, self._circuit.clbits)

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
        for owner, data in zip(owners, self._run(angles[owners], shots, rng), strict=True):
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
