"""Fitting a call's rows into jobs that have one shot count.

A job is a grid of cells: its rows by the tiles. A row of the call that wants more shots than the
job has takes several cells. The grid holds the pairs of shifts, then the rest, then calibration.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qiskit_qnn.arrays import Ints
from qiskit_qnn.backends.sampling import Group

# A row has to be sent and loaded, which we weigh as this many executions.
_ROW_COST = 8
# A prediction is spread over this many tiles, so long as each gets a few shots.
_SPREAD, _FEW_SHOTS = 8, 8
# The most parameter values in one job of a prediction: 16 MB.
_MAX_VALUES = 2_000_000


@dataclass(frozen=True)
class JobCapacity:
    """The limits on what one job can hold. ``n_values`` counts the parameters of one tile."""

    n_tiles: int
    n_values: int
    max_shots: int
    max_executions: int
    min_shots: int = 1
    max_rows: int | None = None
    #: The most parameter values in a job that has shifts, where a split would slow every step.
    max_step_values: int = _MAX_VALUES

    @property
    def prediction_rows(self) -> int:
        """About how many rows of a prediction fill one job."""
        return _MAX_VALUES // (self.n_values * min(self.n_tiles, _SPREAD))


@dataclass(frozen=True)
class CallPlan:
    """The size of a call's grid, its shot count, and where each row goes in it."""

    capacity: JobCapacity
    groups: tuple[Group, ...]
    shots: int
    calibration_shots: int

    @property
    def calibration_rows(self) -> int:
        """How many rows of the grid prepare each of the two calibration states."""
        return _ceil(self.calibration_shots, self.shots)

    @property
    def rows(self) -> int:
        return self._rows(paired=True) + self._rows(paired=False) + 2 * self.calibration_rows

    @property
    def first_calibration(self) -> int:
        """The row from which the grid prepares 0 and 1 in turn."""
        return self.rows - 2 * self.calibration_rows

    @property
    def job_rows(self) -> list[int]:
        """The number of rows in each job. Cuts are at even rows, so no pair is split."""
        capacity = self.capacity
        values = capacity.max_step_values if any(g.paired for g in self.groups) else _MAX_VALUES
        most = min(
            capacity.max_executions // self.shots, values // (capacity.n_tiles * capacity.n_values)
        )
        if capacity.max_rows is not None:
            most = min(most, capacity.max_rows)
        most = max(2, most - most % 2)
        return [min(most, self.rows - start) for start in range(0, self.rows, most)]

    def cells(self, rng: np.random.Generator) -> list[Ints]:
        """Assign cells to each group's rows, as (rows, repeats) indices into the flattened grid.

        A row's repeats are on different tiles as far as there are any. Rows are shuffled, or a
        slot or a class that recurs with the tiles' period would always meet the same tile.
        """
        n_tiles = self.capacity.n_tiles
        next_pair, next_single = 0, self._rows(paired=True) * n_tiles
        cells = []
        for group in self.groups:
            repeats = _ceil(group.shots, self.shots)
            units = group.rows // 2 if group.paired else group.rows
            spots = rng.permutation(units)[:, None] * repeats + np.arange(repeats)
            if group.paired:
                level, tile = np.divmod(next_pair + spots, n_tiles)
                first = 2 * level * n_tiles + tile
                cells.append(np.stack([first, first + n_tiles], axis=1).reshape(-1, repeats))
                next_pair += spots.size
            else:
                cells.append(next_single + spots)
                next_single += spots.size
        return cells

    def _rows(self, paired: bool) -> int:
        cells = sum(g.rows * _ceil(g.shots, self.shots) for g in self.groups if g.paired == paired)
        height = 2 if paired else 1
        return height * _ceil(cells, height * self.capacity.n_tiles)


@lru_cache(maxsize=256)
def plan_call(capacity: JobCapacity, groups: tuple[Group, ...], calibration_shots: int) -> CallPlan:
    """Plan a call, with the shot count that takes the fewest executions and rows."""
    most = max(1, min(capacity.max_shots, capacity.max_executions // 2))
    if not any(group.paired for group in groups):
        spread = min(capacity.n_tiles, _SPREAD)
        most = min(most, *(max(_ceil(group.shots, spread), _FEW_SHOTS) for group in groups))
    # Only an even split of some row's shots can be best, as any other count wastes more.
    counts = {
        max(_ceil(wanted, _ceil(wanted, most) + more), capacity.min_shots)
        for wanted in [group.shots for group in groups] + [calibration_shots or 1]
        for more in range(max(64, capacity.n_tiles))
    }
    plans = [CallPlan(capacity, groups, shots, calibration_shots) for shots in sorted(counts)]
    return min(plans, key=lambda plan: plan.rows * (plan.shots + _ROW_COST))


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
