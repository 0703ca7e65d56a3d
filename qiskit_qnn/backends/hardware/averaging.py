"""Averaging a call's shots a block at a time, so that a rehearsal never holds all of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.hardware.device import Job, JobResult
from qiskit_qnn.backends.hardware.packing import CallPlan
from qiskit_qnn.backends.hardware.readout import CellShots, Reader, ReadoutCorrection

# How many outcomes are fetched or simulated at a time, and how many are turned into floats.
_BLOCK_BITS, _BATCH_NUMBERS = 1 << 24, 1 << 19


class CallShots:
    """The outcomes of one call's jobs, which can be averaged once.

    The grid is read in blocks of rows, from its end. The calibration is there, and the other rows
    can't be corrected without it. ``cells`` is what ``plan.cells`` gave.
    """

    def __init__(
        self, plan: CallPlan, cells: list[Ints], jobs: Sequence[Job], results: Sequence[JobResult]
    ) -> None:
        self._plan, self._jobs, self._results = plan, jobs, results
        self._n_rows = sum(group.rows for group in plan.groups)
        self._row_of_cell, self._shots_of_cell = _cell_contents(plan, cells)
        self._n_factors, n_clbits = len(jobs[0].circuits), jobs[0].circuit.num_clbits
        self._block_rows = max(1, _BLOCK_BITS // (plan.shots * self._n_factors * n_clbits))
        self._start = max(0, min(plan.rows - self._block_rows, plan.first_calibration))
        self._block = self._read(self._start, plan.rows)

    @property
    def calibration(self) -> Bools:
        """The calibration rows, as (rows, shots, tiles, bits) with each factor's tiles in turn."""
        return self._block[self._plan.first_calibration - self._start :]

    def means(self, reader: Reader, readout: ReadoutCorrection) -> Floats:
        """Compute the corrected (factors, rows, values) means of the call's rows."""
        n_tiles, n_shots = self._plan.capacity.n_tiles, self._plan.shots
        totals, weights = np.zeros((2, self._n_factors, self._n_rows, reader.n_totals))
        for cells in self._batches(reader.n_totals):
            levels, tiles = np.divmod(cells, n_tiles)
            counted = np.arange(n_shots) < self._shots_of_cell[cells, None]
            for factor in range(self._n_factors):
                own_tiles = factor * n_tiles + tiles
                bits = self._block[levels - self._start, :, own_tiles]
                total, weight = reader.totals(readout, CellShots(cells, own_tiles, bits, counted))
                np.add.at(totals[factor], self._row_of_cell[cells], total)
                np.add.at(weights[factor], self._row_of_cell[cells], weight)
        return reader.values(totals / weights)

    def _batches(self, n_totals: int) -> Iterator[Ints]:
        """Give the cells in use a batch at a time, with the block that they lie in loaded."""
        n_tiles, n_bits = self._plan.capacity.n_tiles, self._block.shape[-1]
        size = max(1, _BATCH_NUMBERS // max(self._plan.shots * n_bits, n_totals))
        while True:
            first = self._start * n_tiles
            cells = first + np.flatnonzero(
                self._shots_of_cell[first:][: len(self._block) * n_tiles]
            )
            yield from np.split(cells, range(size, len(cells), size)) if len(cells) else ()
            if not self._start:
                return
            self._start, end = max(0, self._start - self._block_rows), self._start
            self._block = self._read(self._start, end)

    def _read(self, start: int, end: int) -> Bools:
        """Read these rows of the grid as (rows, shots, tiles, bits), from whichever jobs."""
        plan, n_clbits = self._plan, self._jobs[0].circuit.num_clbits
        block = np.empty((end - start, plan.shots, self._n_factors, n_clbits), dtype=bool)
        job_start = 0
        for job, result in zip(self._jobs, self._results, strict=True):
            rows = len(job.values)
            first, last = max(start, job_start), min(end, job_start + rows)
            for factor in range(self._n_factors if first < last else 0):
                offset = factor * rows - job_start
                bits = result.bits[first + offset : last + offset]
                block[first - start : last - start, :, factor] = bits
            job_start += rows
        return block.reshape(end - start, plan.shots, self._n_factors * plan.capacity.n_tiles, -1)


def _cell_contents(plan: CallPlan, cells: list[Ints]) -> tuple[Ints, Ints]:
    """For each cell of the grid, the call's row that it runs and how many of its shots count."""
    rows, shots = np.zeros((2, plan.rows * plan.capacity.n_tiles), dtype=np.intp)
    first_row = 0
    for group, own in zip(plan.groups, cells, strict=True):
        rows[own] = first_row + np.arange(group.rows)[:, None]
        shots[own] = np.minimum(plan.shots, group.shots - plan.shots * np.arange(own.shape[1]))
        first_row += group.rows
    return rows, shots
