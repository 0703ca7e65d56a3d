"""Undoing readout error, qubit by qubit, from calibration shots pooled over recent jobs."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints

#: Every corrected value rests on at least this many shots of each prepared state.
POOLED_SHOTS = 1000
#: A later job adds this many, and the oldest drop out, so the pool follows slow drift.
TOP_UP_SHOTS = 100
#: A qubit with less contrast than this is not amplified: there is only noise to amplify.
HOPELESS = 0.25

# How many outcomes are turned into floats at a time.
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Readout:
    """A qubit whose true ⟨Z⟩ is z reads ``contrast`` · z + ``offset``. Both are (tiles, bits)."""

    contrast: Floats
    offset: Floats

    @classmethod
    def perfect(cls, n_tiles: int, n_bits: int) -> Self:
        return cls(np.ones((n_tiles, n_bits)), np.zeros((n_tiles, n_bits)))

    def parities(self, bits: Bools, cells: Ints, shots: int, reads: Bools) -> Floats:
        """Corrected (rows, terms) means of the first ``shots`` shots in each row's cells.

        ``bits`` is (grid rows, shots, tiles, bits), ``cells`` is (rows, repeats), and ``reads``
        (terms, bits) marks each term's bits. Qubits are misread independently, so the product of
        their corrected outcomes, shot by shot, is an unbiased parity.
        """
        _, job_shots, n_tiles, n_bits = bits.shape
        repeats = cells.shape[1]
        counted = (np.arange(repeats * job_shots) < shots).reshape(repeats, job_shots)
        gain = 1 / np.where(self.contrast < HOPELESS, 1.0, self.contrast)
        # A repeat counts by the inverse of its variance, so a tile that has gone bad fades out.
        clarity = np.maximum(self.contrast, 0.01) ** 2
        means = np.empty((len(cells), len(reads)))
        step = max(1, _BLOCK // (counted.size * n_bits))
        for start in range(0, len(cells), step):
            level, tile = np.divmod(cells[start : start + step], n_tiles)
            signs = 1.0 - 2.0 * bits[level, :, tile]
            outcomes = (signs - self.offset[tile][:, :, None]) * gain[tile][:, :, None]
            for term, read in enumerate(reads):
                sums = outcomes[..., read].prod(axis=-1).sum(axis=-1, where=counted)
                weights = clarity[:, read].prod(axis=-1)[tile]
                total = (weights * counted.sum(axis=1)).sum(axis=1)
                means[start : start + step, term] = (weights * sums).sum(axis=1) / total
        return means


@dataclass(frozen=True)
class Pool:
    """Recent calibrations, oldest first.

    ``shots`` is (jobs,), and ``ones`` (jobs, prepared state, tiles, bits) counts the 1s read.
    """

    shots: Floats
    ones: Floats

    @classmethod
    def empty(cls, n_tiles: int, n_bits: int) -> Self:
        return cls(np.zeros(0), np.zeros((0, 2, n_tiles, n_bits)))

    def topped_up(self, bits: Bools) -> "Pool":
        """``bits`` is (rows, shots, tiles, bits), from rows that prepare 0 and 1 in turn."""
        shots = np.append(self.shots, bits[::2, :, 0, 0].size)
        latest = [bits[state::2].sum(axis=(0, 1)) for state in (0, 1)]
        ones = np.concatenate([self.ones, [latest]])
        kept = int(np.searchsorted(shots[::-1].cumsum(), POOLED_SHOTS)) + 1
        return Pool(shots[-kept:], ones[-kept:])

    def readout(self) -> Readout:
        zero, one = 1 - 2 * self.ones.sum(axis=0) / self.shots.sum()
        return Readout((zero - one) / 2, (zero + one) / 2)
