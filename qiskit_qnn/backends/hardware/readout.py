"""Turning a device's shots into values, with each tile's readout error undone.

The correction comes from calibration shots, pooled over recent jobs. Every reader is linear in the
shots, so the difference of two shifts has no bias.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self
from zlib import crc32

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.circuits.outputs import Bins
from qiskit_qnn.circuits.program import Program

#: Every corrected value rests on at least this many shots of each prepared state.
POOLED_SHOTS = 1000
#: A later job adds this many, and the oldest drop out, so the pool follows slow drift.
TOP_UP_SHOTS = 100

# A pool can't measure less contrast than this. So a qubit with less is left uncorrected, and a long
# parity with less is divided only by this.
_LEAST_CONTRAST = 0.1
# A qubit is bad if its contrast is this far below the median qubit's.
_BAD_QUBITS_LOSS = 0.2
# A tile strays if its squared distance from the others is this many times the median tile's, over
# enough cells on enough tiles to tell.
_STRAYING, _FEWEST_CELLS, _FEWEST_TILES = 3.0, 24, 4
# The contrast of a qubit that is misread once in 20 times, which is poor for one that is chosen.
_POOR_READING = 0.9
# The most parities to calibrate and read one by one, which is enough for any bins of six bits.
_MOST_PARITIES = 63
_MOST_ANALYSED_BITS = 20
# How often each shot's flips are drawn. So many draws add little to the shot noise.
_DRAWS = 4
# The most errors of a tile's calibration in one prepared state that are followed one by one.
_MOST_ERRORS = 16


@dataclass(frozen=True)
class ReadoutCorrection:
    """The readout correction of each tile.

    A term's mean of ∏(outcome - ``offset``) over its bits is ``contrast`` × its true value.
    ``reads`` (terms, bits) marks each term's bits and ``offset`` is (tiles, bits). ``contrast``
    and ``unreadable`` are (tiles, terms).
    """

    reads: Bools
    offset: Floats
    contrast: Floats
    unreadable: Bools

    @classmethod
    def perfect(cls, reads: Bools, n_tiles: int) -> Self:
        """Make the correction that changes nothing."""
        contrast = np.ones((n_tiles, len(reads)))
        return cls(reads, np.zeros((n_tiles, reads.shape[1])), contrast, contrast == 0)

    def sparing_gates(self) -> "ReadoutCorrection":
        """Limit the gain to what misreading can explain, so that gate noise is left in.

        Calibration rows pass through the circuit's gates, and so measure their noise too. But gates
        that a user has fenced in with barriers are meant to show their noise.
        """
        least = _POOR_READING ** self.reads.sum(axis=1)
        return ReadoutCorrection(
            self.reads, self.offset, np.maximum(self.contrast, least), self.unreadable
        )

    @property
    def gain(self) -> Floats:
        """The (tiles, terms) factors that undo the loss of contrast."""
        return 1 / np.where(self.unreadable, 1.0, np.maximum(self.contrast, _LEAST_CONTRAST))

    @property
    def inverse_variance(self) -> Floats:
        """The (tiles, terms) weights for averaging over tiles, by which a bad tile fades out."""
        return np.maximum(self.contrast, 0.01) ** 2


@dataclass(frozen=True)
class CalibrationPool:
    """The readout calibration counts of recent jobs, oldest first.

    ``reads`` (terms, bits) marks each term's bits, and ``shots`` is (jobs,). ``ones`` (jobs,
    prepared state, tiles, bits + terms) counts how often each bit, and then each term's parity, was
    1.
    """

    reads: Bools
    shots: Floats
    ones: Floats

    @classmethod
    def empty(cls, reads: Bools, n_tiles: int) -> Self:
        return cls(reads, np.zeros(0), np.zeros((0, 2, n_tiles, sum(reads.shape))))

    def topped_up(self, bits: Bools) -> "CalibrationPool":
        """Add a job's calibration shots, and drop the oldest that are no longer needed.

        ``bits`` is (rows, shots, tiles, bits), from rows that prepare 0 and 1 in turn.
        """
        seen = self._with_parities(bits)
        ones = np.concatenate([self.ones, [[seen[state::2].sum(axis=(0, 1)) for state in (0, 1)]]])
        shots = np.append(self.shots, bits[::2, :, 0, 0].size)
        kept = int(np.searchsorted(shots[::-1].cumsum(), POOLED_SHOTS)) + 1
        return CalibrationPool(self.reads, shots[-kept:], ones[-kept:])

    def as_it_might_be(self, bits: Bools) -> list["CalibrationPool"]:
        """Give pools that are off by one standard error, each in a way independent of the rest.

        ``bits`` is the latest job's calibration, which shows how the counts vary together.
        """
        seen, pools = self._with_parities(bits), []
        for state in (0, 1):
            by_tile = seen[state::2].reshape(-1, *seen.shape[2:]).swapaxes(0, 1)
            deviations = by_tile - by_tile.mean(axis=1, keepdims=True)
            sizes, ways = np.linalg.eigh(deviations.mT @ deviations / by_tile.shape[1])
            errors = (ways * np.sqrt(self.shots.sum() * sizes.clip(min=0))[:, None]).T
            for error in folded(errors[sizes.max(axis=0) > 1e-9], _MOST_ERRORS):
                ones = self.ones.copy()
                ones[-1, state] += error.T
                pools.append(CalibrationPool(self.reads, self.shots, ones))
        return pools

    def _with_parities(self, bits: Bools) -> Bools:
        parities = [np.logical_xor.reduce(bits[..., read], axis=-1) for read in self.reads]
        return np.concatenate([bits, np.stack(parities, axis=-1)], axis=-1)

    def bad_bits(self) -> Bools:
        """Mark the (tiles, bits) that tell 0 from 1 far worse than the others do."""
        zero, one = self.ones.sum(axis=0)[..., : self.reads.shape[1]] / self.shots.sum()
        return np.asarray(one - zero < np.median(one - zero) - _BAD_QUBITS_LOSS)

    def readout(self) -> ReadoutCorrection:
        """Work out the correction from the pooled counts."""

        def product(by_bit: Floats) -> Floats:
            return np.asarray(np.where(self.reads, by_bit[:, None], 1.0).prod(axis=-1))

        means = 1 - 2 * self.ones.sum(axis=0) / self.shots.sum()
        (zero, one), (parity_zero, parity_one) = np.split(means, [self.reads.shape[1]], axis=-1)
        contrast = (zero - one) / 2
        # Independent errors would multiply. But one faulty gate flips several bits together, and
        # that may leave a parity whole, which the product alone would then amplify.
        sign = (-1) ** self.reads.sum(axis=1)
        excess = (parity_zero - product(zero) + sign * (parity_one - product(one))) / 2
        unreadable = (contrast < _LEAST_CONTRAST) @ self.reads.T
        return ReadoutCorrection(
            self.reads, (zero + one) / 2, product(contrast) + excess, unreadable
        )


def folded(errors: Floats, most: int) -> Floats:
    """Add up independent errors, along the first axis, until there are at most so many.

    They take random signs, which keeps the sum of their squares right on average.
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(errors))
    sums = np.zeros((min(most, len(errors)), *errors.shape[1:]))
    np.add.at(sums, np.arange(len(errors)) % most, (errors.T * signs).T)
    return sums


class CellShots(NamedTuple):
    """The shots in some cells of a call's grid. A cell is one row of a job on one tile.

    ``cells`` and ``tiles`` are (cells,), and ``bits`` is (cells, shots, bits). ``counted`` (cells,
    shots) leaves out the shots that a job took beyond those that were asked for.
    """

    cells: Ints
    tiles: Ints
    bits: Bools
    counted: Bools


class Reader(Protocol):
    """Turns shots into a program's corrected values, by way of sums that can be taken in parts."""

    #: The (terms, bits) parities that must be calibrated.
    reads: Bools
    n_totals: int

    def totals(self, readout: ReadoutCorrection, shots: CellShots) -> tuple[Floats, Floats]:
        """Give each cell's weighted sums over its shots, and the sums of the weights.

        Both broadcast to (cells, n_totals).
        """

    def values(self, means: Floats) -> Floats:
        """Convert (..., n_totals) weighted means to the program's (..., values)."""


def reader_for(program: Program, measured: tuple[int, ...]) -> Reader:
    """Choose how to read a program's terms or bins from the bits of the ``measured`` qubits."""
    if not (bins := program.bins):
        return _TermReader(np.array([[term[q] != "I" for q in measured] for term in program.terms]))
    n_bits = len(program.terms)
    if n_bits <= _MOST_ANALYSED_BITS:
        bin_of = bins.of_numbers(np.arange(1 << n_bits))
        # Find the parities that the bins are sums of, by a Walsh transform of a random sum of bins.
        spectrum = np.random.default_rng(0).integers(1 << 40, size=bins.count)[bin_of]
        for bit in range(n_bits):
            low, high = spectrum.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
            low[:], high[:] = low + high, low - high
        masks = 1 + np.flatnonzero(spectrum[1:])
        if 0 < len(masks) <= _MOST_PARITIES:
            return _ParityReader(program, bins, bin_of, masks)
    return _FlipReader(program, bins)


def nearest_probabilities(probabilities: Floats) -> Floats:
    """Project each row onto the nearest one that has no negative entry and adds up to 1.

    >>> nearest_probabilities(np.array([[0.8, 0.3, -0.1]])).round(6).tolist()
    [[0.75, 0.25, 0.0]]
    """
    sums_of_largest = np.sort(probabilities, axis=1)[:, ::-1].cumsum(axis=1)
    excess = (sums_of_largest - 1) / np.arange(1, probabilities.shape[1] + 1)
    return np.asarray((probabilities - excess.max(axis=1, keepdims=True)).clip(min=0))


def trust_in_tiles(tiles: Ints, totals: Floats, weights: Floats, row_means: Floats) -> Floats:
    """Give the share of each cell's weight to keep, so that a tile that strays counts for less.

    Calibration rows can't show an error of phase, but tiles that ran the same row can be compared.
    ``tiles`` is (cells,). The rest are (cells, values), and ``row_means`` is over all the tiles.
    """
    counts = np.bincount(tiles)
    is_judged = counts >= _FEWEST_CELLS
    if is_judged.sum() < _FEWEST_TILES:
        return np.ones_like(totals)
    distances = np.zeros((len(counts), totals.shape[1]))
    np.add.at(distances, tiles, (totals - weights * row_means) ** 2 / weights / counts[tiles, None])
    # A value that is nearly certain has little shot noise, so small differences would stand out.
    ratios = distances / np.maximum(np.median(distances[is_judged], axis=0), 0.25)
    return 1 / np.where(is_judged[:, None] & (ratios > _STRAYING), ratios, 1.0)[tiles]


class _TermReader:
    """Reads the mean of each term. ``reads`` (terms, bits) marks each term's bits."""

    def __init__(self, reads: Bools) -> None:
        self.reads, self.n_totals = reads, len(reads)

    def totals(self, readout: ReadoutCorrection, shots: CellShots) -> tuple[Floats, Floats]:
        centred = 1.0 - 2.0 * shots.bits - readout.offset[shots.tiles, None]
        sums = [centred[..., r].prod(axis=-1).sum(axis=-1, where=shots.counted) for r in self.reads]
        weights = readout.inverse_variance[shots.tiles]
        totals = weights * readout.gain[shots.tiles] * np.stack(sums, axis=1)
        return totals, weights * shots.counted.sum(axis=1, keepdims=True)

    def values(self, means: Floats) -> Floats:
        return means


class _ParityReader(_TermReader):
    """Reads bins that are sums of a few parities, correcting each as an observable's term.

    That also allows for a faulty gate that flips several bits together.
    """

    def __init__(self, program: Program, bins: Bins, bin_of: Ints, masks: Ints) -> None:
        super().__init__(np.zeros((len(masks), len(program.terms)), dtype=bool))
        self.reads[:, program.bit_order] = masks[:, None] >> np.arange(len(program.terms)) & 1
        numbers = np.arange(len(bin_of))
        signs = (1.0 - 2.0 * (np.bitwise_count(numbers & mask) & 1) for mask in [0, *masks])
        sums = np.array([np.bincount(bin_of, own, bins.count) for own in signs])
        self._offsets, self._coefficients = sums[0] / len(bin_of), sums[1:] / len(bin_of)

    def values(self, means: Floats) -> Floats:
        return np.asarray(self._offsets + means @ self._coefficients)


class _FlipReader:
    """Reads any other bins, assuming that each bit is misread independently of the others.

    The inverse of a bit's confusion matrix keeps the bit or flips it, with weights that may be
    negative. Drawing those flips, and weighing the shot to match, applies the inverse of all the
    bits' matrices on average, without visiting 2ⁿ outcomes.
    """

    def __init__(self, program: Program, bins: Bins) -> None:
        self.reads, self.n_totals = np.eye(len(program.terms), dtype=bool), bins.count
        self._bins, self._bit_order = bins, program.bit_order

    def totals(self, readout: ReadoutCorrection, shots: CellShots) -> tuple[Floats, Floats]:
        cells, tiles, seen, counted = shots
        # Seeded by the shots, so that a job that is read again gives the same values.
        seed = crc32(np.packbits(seen).tobytes()), int(cells[0]), int(tiles[0])
        rng = np.random.default_rng(seed)
        trust = (1 - (1.0 - 2.0 * seen) * readout.offset[tiles, None]) * readout.gain[tiles, None]
        keep, flip = (1 + trust) / 2, (1 - trust) / 2
        size = np.abs(keep) + np.abs(flip)
        inverse_variance = readout.inverse_variance.prod(axis=1) + np.finfo(float).tiny
        weights = inverse_variance[tiles, None] * counted
        each_draw = weights * size.prod(axis=-1) / _DRAWS
        totals = np.zeros((len(cells), self._bins.count))
        for _ in range(_DRAWS):
            flipped = rng.random(seen.shape) * size < np.abs(flip)
            signs = np.sign(np.where(flipped, flip, keep)).prod(axis=-1)
            bins = self._bins.of_bits((seen ^ flipped)[..., self._bit_order])
            totals += self._bins.totals(bins, each_draw * signs)
        return totals, weights.sum(axis=1, keepdims=True)

    def values(self, means: Floats) -> Floats:
        # The means add up to 1 only on average.
        return np.asarray(means + (1 - means.sum(axis=-1, keepdims=True)) / self._bins.count)
