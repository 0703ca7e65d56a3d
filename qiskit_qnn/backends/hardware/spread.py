"""How a device's corrected values would vary: by their own shots, and by the calibration's.

Both are measured through the reader that made the values, so they hold for any correction. A tile's
lasting errors are the same every time, and so are no part of the spread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.hardware.readout import CellShots, Reader, ReadoutCorrection, folded
from qiskit_qnn.backends.shots import Spread

_MOST_SHARED_CAUSES = 64


class ReadCells(NamedTuple):
    """Some cells' shots, the call's row that each ran, and its (cells, totals) share of the row."""

    shots: CellShots
    rows: Ints
    shares: Floats


def spread_of(
    batches: Sequence[ReadCells],
    n_rows: int,
    reader: Reader,
    readout: ReadoutCorrection,
    others: Sequence[ReadoutCorrection],
) -> Spread:
    """Work out the spread of a call's rows.

    In each of the ``others``, every tile's calibration is off by one standard error, in a way that
    is independent of the rest.
    """
    n_tiles, size = len(readout.offset), reader.n_totals
    # Each tile errs on its own, so it has causes of its own, as far as there is room for them.
    causes = folded(np.eye(n_tiles * len(others)), _MOST_SHARED_CAUSES)
    own, shared = np.zeros((n_rows, size, size)), np.zeros((n_rows, len(causes), size))
    for shots, rows, shares in batches:
        covariances = _covariances(reader, readout, shots)
        np.add.at(own, rows, shares[:, :, None] * covariances * shares[:, None])
        means = np.divide(*reader.totals(readout, shots))
        for number, other in enumerate(others):
            change = shares * (np.divide(*reader.totals(other, shots)) - means)
            signs = causes[:, shots.tiles * len(others) + number]
            np.add.at(shared, (rows, np.abs(signs).argmax(0)), signs.sum(0)[:, None] * change)
    return Spread(own, shared).times(reader.values(np.eye(size)) - reader.values(np.zeros(size)))


def when_clipped(spread: Spread, values: Floats, least: float) -> Spread:
    """Narrow the spread of (rows, values) that are then held between ``least`` and 1."""
    std = spread.std + 1e-12
    kept = ((values + std).clip(least, 1) - (values - std).clip(least, 1)) / (2 * std)
    return Spread(kept[:, :, None] * spread.own * kept[:, None], spread.shared * kept[:, None])


def _covariances(reader: Reader, readout: ReadoutCorrection, shots: CellShots) -> Floats:
    """Give the covariance of each cell's means, by reading every shot as a cell of its own."""
    cells, tiles, bits, counted = shots
    n_shots, single = bits.shape[1], np.ones((counted.size, 1), bool)
    apart = CellShots(
        cells.repeat(n_shots), tiles.repeat(n_shots), bits.reshape(counted.size, 1, -1), single
    )
    values = np.divide(*reader.totals(readout, apart)).reshape(len(cells), n_shots, -1)
    deviations = values - values.mean(axis=1, keepdims=True)
    scale = max(1, n_shots - 1) * counted.sum(axis=1)
    return np.asarray(deviations.mT @ deviations / scale[:, None, None])
