"""Reading the probabilities of bins from a device's shots, with readout error undone.

Both ways of reading are linear in the shots, so the difference of two shifts has no bias.
"""

from zlib import crc32

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.hardware.readout import CellShots, Reader, ReadoutCorrection, TermReader
from qiskit_qnn.circuits.bins import Bins
from qiskit_qnn.circuits.program import Program

# Any bins of six bits are sums of this many parities. Each has a calibration and a pass of its own.
_MOST_PARITIES = 63
_MOST_ANALYSED_BITS = 20
# With this many draws for each shot, they add little to the shot noise.
_DRAWS = 4


class ParityReader(TermReader):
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


class FlipReader:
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


def bin_reader(program: Program, bins: Bins) -> Reader:
    """Choose the reader for these bins."""
    n_bits = len(program.terms)
    if n_bits <= _MOST_ANALYSED_BITS:
        bin_of = bins.of_numbers(np.arange(1 << n_bits))
        # A parity is in some bin if it is in a random sum of them, whose spectrum is found here.
        spectrum = np.random.default_rng(0).integers(1 << 40, size=bins.count)[bin_of]
        for bit in range(n_bits):
            low, high = spectrum.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
            low[:], high[:] = low + high, low - high
        masks = 1 + np.flatnonzero(spectrum[1:])
        if 0 < len(masks) <= _MOST_PARITIES:
            return ParityReader(program, bins, bin_of, masks)
    return FlipReader(program, bins)


def nearest_probabilities(probabilities: Floats) -> Floats:
    """Project each row onto the nearest one that has no negative entry and adds up to 1.

    >>> nearest_probabilities(np.array([[0.8, 0.3, -0.1]])).round(6).tolist()
    [[0.75, 0.25, 0.0]]
    """
    sums_of_largest = np.sort(probabilities, axis=1)[:, ::-1].cumsum(axis=1)
    excess = (sums_of_largest - 1) / np.arange(1, probabilities.shape[1] + 1)
    return np.asarray((probabilities - excess.max(axis=1, keepdims=True)).clip(min=0))
