"""Drawing shots without noise, from a program's whole state or from a few qubits at a time."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.native.bitstrings import Bitstrings
from qiskit_qnn.backends.native.cpu.kernel import CpuKernel
from qiskit_qnn.backends.native.instructions import LANES, Pointer, advance, bit_count, pointer_to
from qiskit_qnn.backends.native.jit import INTEGERS, MATRIX, compiled_on_use, inner
from qiskit_qnn.backends.native.kernel import CALL_CYCLES, NARROW_QUBITS, Kernel, checked, fits
from qiskit_qnn.backends.native.schedule import state_bits
from qiskit_qnn.backends.native.threads import estimate_seconds
from qiskit_qnn.backends.protocol import Group, Sampler, Samples, Usage
from qiskit_qnn.backends.shots import Tally
from qiskit_qnn.circuits.program import Program

if TYPE_CHECKING:
    from qiskit_qnn.backends.native.noisy.backend import StreamedSampler

# Probabilities and random numbers held at once.
_CALL_NUMBERS = 1 << 20
# A binomial draw per outcome costs as much as searching for this many shots.
_SHOTS_PER_BINOMIAL = 8
# Measured costs, in the units of ``Schedule.cycles``.
_CYCLES_PER_OUTCOME, _CYCLES_PER_SHOT, _CYCLES_PER_BIT, _CYCLES_PER_BIN = 8, 10, 3, 100
# The shift rule's work on each angle of each circuit.
_CYCLES_TO_SHIFT = 25
# A state with this many more bits than are streamed takes about as long as a row's shots do.
_BITS_FOR_STREAMING = 14


class NativeSampler(Sampler):
    """Draws shots from the exact joint distribution of the terms.

    The whole state is simulated once for all of a row's shots. A wide program can also be streamed:
    simulated once for each shot, a few qubits at a time. Rows take whichever is less work.
    """

    def __init__(
        self, program: Program, threads: int | None = None, kernel_type: type[Kernel] = CpuKernel
    ) -> None:
        self._program, self._threads = program, threads
        self._ways: list[_FromOutcomes | _FromBins | StreamedSampler] = []
        is_wide = program.n_qubits > NARROW_QUBITS and not program.loaded
        if is_wide and (wide := streamed(program, threads)).simulator.fits:
            self._ways.append(wide)
            bits = state_bits(program)
            # Bins need a table of all outcomes, which is slow to make even if it is never used.
            is_slow = program.bins and bits > wide.simulator.width + _BITS_FOR_STREAMING
            if is_slow or not fits(bits, 2):
                return
        kernel_of = partial(kernel_type.of, threads=threads, outcomes=True)
        kernel, way = kernel_of(program), _FromBins if program.bins else _FromOutcomes
        self._ways.append(way(kernel, Bitstrings(program, kernel, kernel_of)))

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        angles = checked(angles, sum(group.rows for group in groups), self._program.n_columns)
        means = np.zeros((len(angles), self._program.n_values))
        end, tallies = 0, list[Tally]() if groups[0].keeps_shots else None
        for shots, alike in groupby(groups, key=lambda group: group.shots):
            start, end = end, end + sum(group.rows for group in alike)
            way = min(self._ways, key=lambda way: way.cycles(shots))
            way.draw_into(means[start:end], angles[start:end], shots, rng, tallies)
        return Samples(means, self.estimate([groups]), tallies=tallies or ())

    def sample_from(
        self,
        states: Floats,
        owners: Ints,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
    ) -> Samples:
        (way,), size = self._ways, max(LANES, _CALL_NUMBERS // self._program.n_columns)
        means, end = np.zeros((len(angles), self._program.n_values)), 0
        tallies = list[Tally]() if groups[0].keeps_shots else None
        for group in groups:
            start, end = end, end + group.rows
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                whole_rows = np.hstack([angles[rows], states[owners[rows]]])
                way.draw_into(means[rows], whole_rows, group.shots, rng, tallies)
        return Samples(means, self.estimate([groups]), tallies=tallies or ())

    def simulation_seconds(self, usage: Usage) -> float:
        shots = usage.shots // max(1, usage.circuits)
        cycles = min(way.cycles(shots) for way in self._ways)
        cycles += _CYCLES_TO_SHIFT * self._program.n_slots
        return estimate_seconds(usage.circuits * cycles, usage.jobs, self._threads)


@lru_cache(maxsize=16)
def streamed(program: Program, threads: int | None) -> "StreamedSampler":
    """Make the sampler that holds few qubits at a time. It runs on the noisy kernel."""
    # Narrow programs are spared this import, which brings in SciPy's linear algebra.
    from qiskit_qnn.backends.native.noisy.backend import StreamedSampler

    return StreamedSampler(program, threads)


class _FromOutcomes:
    """Draws shots from the probabilities of all outcomes, and averages each term over them."""

    def __init__(self, kernel: Kernel, bitstrings: Bitstrings) -> None:
        assert kernel.schedule.readout is not None
        self._bitstrings = bitstrings
        self._kernel, self._readout = kernel, kernel.schedule.readout
        self._n_outcomes, self._cycles = kernel.schedule.n_values, kernel.schedule.cycles
        self._most_searched = _SHOTS_PER_BINOMIAL * self._n_outcomes

    def cycles(self, shots: int) -> float:
        """Estimate the processor cycles of one row."""
        bits = len(self._readout.masks) + len(self._readout.term_masks)
        drawing = min(shots, self._most_searched) * (_CYCLES_PER_SHOT + _CYCLES_PER_BIT * bits)
        return self._cycles + _CYCLES_PER_OUTCOME * self._n_outcomes + drawing

    def draw_into(
        self,
        means: Floats,
        angles: Floats,
        shots: int,
        rng: np.random.Generator,
        tallies: list[Tally] | None,
    ) -> None:
        """Fill in each term's ±1 outcome for each row, averaged over the shots."""
        numbers = self._n_outcomes + min(shots, self._most_searched)
        size = min(max(2, _CALL_NUMBERS // numbers), max(32, CALL_CYCLES // (self._cycles + 1)))
        for first in range(0, len(angles), size):
            rows = slice(first, first + size)
            self._draw_chunk(means[rows], angles[rows], shots, rng, tallies)

    def _draw_chunk(
        self,
        means: Floats,
        angles: Floats,
        shots: int,
        rng: np.random.Generator,
        tallies: list[Tally] | None,
    ) -> None:
        weights, _ = self._kernel.forward(angles)
        totals = weights.sum(axis=1, keepdims=True)
        if shots <= self._most_searched:
            uniforms = rng.random((len(angles), shots))
        else:
            uniforms = np.empty((0, 0))
            shares = np.fmax(weights / totals, 0)  # It turns NaN into 0.
            weights = rng.multinomial(shots, shares).astype(np.float64)
        drawn = np.empty(uniforms.shape[1], np.int64)
        _tally.compiled(weights, uniforms, self._readout.term_masks, drawn, means)
        means /= shots
        means[np.isnan(totals[:, 0])] = np.nan
        if tallies is not None:
            for sums, own in zip(weights, uniforms, strict=False):  # The shots that were searched.
                below = np.sort(sums[-1] * own).searchsorted(sums[:-1])
                sums[:-1], sums[-1] = below, shots
                sums[1:] -= below
            tallies += self._bitstrings.tallies(angles, weights.astype(int), rng)


class _FromBins:
    """Draws shots straight from the bins' probabilities."""

    def __init__(self, kernel: Kernel, bitstrings: Bitstrings) -> None:
        self._kernel, self._count, self._bitstrings = kernel, kernel.schedule.n_values, bitstrings
        self._cycles = kernel.schedule.cycles + _CYCLES_PER_BIN * self._count

    def cycles(self, shots: int) -> float:
        """Estimate the processor cycles of one row."""
        return self._cycles

    def draw_into(
        self,
        means: Floats,
        angles: Floats,
        shots: int,
        rng: np.random.Generator,
        tallies: list[Tally] | None,
    ) -> None:
        """Fill ``means`` with the fraction of each row's shots that fall in each bin."""
        size = min(max(4, _CALL_NUMBERS // self._count), max(32, CALL_CYCLES // self._cycles))
        for first in range(0, len(angles), size):
            chances, _ = self._kernel.forward(angles[first : first + size])
            totals = chances.sum(axis=1, keepdims=True)
            counts = rng.multinomial(shots, np.nan_to_num(chances / totals))
            means[first : first + size] = np.where(np.isnan(totals), np.nan, counts / shots)
            if tallies is not None:
                tallies += self._bitstrings.tallies(angles[first : first + size], counts, rng)


@compiled_on_use(MATRIX, MATRIX, INTEGERS, INTEGERS, MATRIX)
def _tally(
    weights: Floats,
    uniforms: Floats,
    term_masks: NDArray[Any],
    drawn: NDArray[Any],
    totals: Floats,
) -> None:
    """Sum the shots' ±1 for every row and term.

    With no ``uniforms``, ``weights`` counts the shots of each outcome. Otherwise it holds the
    outcomes' probabilities, which are overwritten, and each uniform number makes one shot, whose
    outcome goes in the scratch array ``drawn``.
    """
    n_outcomes, n_shots, outcomes = weights.shape[1], uniforms.shape[1], pointer_to(drawn)
    for row in range(len(weights)):
        row_weights = advance(pointer_to(weights), row * n_outcomes)
        if n_shots:
            targets = advance(pointer_to(uniforms), row * n_shots)
            _search(row_weights, n_outcomes, targets, n_shots, outcomes)
        for term in range(len(term_masks)):
            mask, total, odd = term_masks[term], 0.0, 0
            for shot in range(n_shots):
                odd += bit_count(outcomes[shot] & mask) & 1
            for outcome in range(0 if n_shots else n_outcomes):
                total += row_weights[outcome] * (1 - 2 * (bit_count(outcome & mask) & 1))
            totals[row, term] = total + (n_shots - 2 * odd)


@inner
def _search(
    weights: Pointer, n_outcomes: int, uniforms: Pointer, n_shots: int, outcomes: Pointer
) -> None:
    """Bisect the running sums for all shots a level at a time, so that none waits for another."""
    total = 0.0
    for outcome in range(n_outcomes):
        total += weights[outcome]
        weights[outcome] = total
    for shot in range(n_shots):
        outcomes[shot] = 0
    gap = n_outcomes // 2
    while gap:
        for shot in range(n_shots):
            outcomes[shot] += gap * (weights[outcomes[shot] + gap - 1] <= total * uniforms[shot])
        gap //= 2
