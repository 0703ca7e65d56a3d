"""Sampling on a device: each call is packed onto the tiles, run as one job, and corrected."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any
from zlib import crc32

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.config import DeviceEntry, Entry
from qiskit_qnn.backends.hardware.chip import Chip, degraded_parts
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.layout import Tile
from qiskit_qnn.backends.hardware.packing import Arrangement, CallPlan, plan_call
from qiskit_qnn.backends.hardware.readout import (
    POOLED_SHOTS,
    TOP_UP_SHOTS,
    CalibrationPool,
    CellShots,
    Reader,
    ReadoutCorrection,
    nearest_probabilities,
    reader_for,
    trust_in_tiles,
)
from qiskit_qnn.backends.hardware.spread import ReadCells, spread_of, when_clipped
from qiskit_qnn.backends.protocol import Backend, Evaluator, Group, Sampler, Samples, Usage
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.backends.shots import Tally
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.written import with_pauses
from qiskit_qnn.errors import CircuitError, ConfigError, JobError, TooWideError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.run import Run

# Angles become values a block at a time, which keeps the arrays in between small.
_ROWS_AT_A_TIME = 4096
# How many outcomes are fetched or simulated at a time, and how many are turned into floats.
_BLOCK_BITS, _BATCH_NUMBERS = 1 << 24, 1 << 19
# Tiles are compared by their cells' sums, which are kept if a cell has at most this many.
_MOST_COMPARED = 64


class DeviceBackend(Backend):
    """A backend that runs packed jobs on a device. A subclass says how to reach the device."""

    is_device = True

    def __init__(self, name: str, entry: Entry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    @abstractmethod
    def connect(self, program: Program, run: Run) -> Device:
        """Connect to a device for this program. A run that has begun keeps its device."""

    def compile(self, program: Program, run: Run) -> Evaluator:
        program = with_pauses(program)
        device = self.connect(program, run)
        return ShiftEvaluator(program, lambda in_z: PackedSampler(in_z, device, self.entry))


class PackedSampler(Sampler):
    """Packs each call's rows onto the tiles of ``device``, and corrects what is read.

    A call's jobs depend only on its angles, groups and key, on the device's calibration for that
    key and on what ``remember`` gives, never on the generator. So a call that was cut short is
    rebuilt exactly.
    """

    def __init__(self, program: Program, device: Device, entry: DeviceEntry) -> None:
        self.device, self._program, self._entry = device, program, entry
        self._current = current = Arrangement(program, device, entry, device.target)
        self._template, self._corrects = current.template, entry.readout_correction
        self._reader = reader_for(program, current.template.measured)
        self._reads = self._reader.reads
        self.chunk_rows = min(max(current.capacity.prediction_rows, 2048), 16_384)
        self._told_of_unreadable, self._could_not_leave = False, frozenset[int]()
        self._memory: dict[str, Floats] = {}
        # The layouts that jobs have run on, the latest last.
        self._used: dict[tuple[Tile, ...], Arrangement] = {}

    @property
    def tiles(self) -> tuple[Tile, ...]:
        """The physical qubits of each copy in the next new job, the best copy first."""
        return self._current.tiles

    @property
    def circuit(self) -> QuantumCircuit:
        """The packed circuit of the next new job, at the lowest noise factor."""
        return self._current.circuits[0]

    def estimate(self, calls: Sequence[Sequence[Group]]) -> Usage:
        current = self._current

        @cache
        def usage_of(groups: tuple[Group, ...], is_first: bool) -> Usage:
            return sum(current.usages(self._plan(current, groups, is_first), is_first), Usage())

        numbered = enumerate(calls, self._recalled(current)[0])
        return sum((usage_of(tuple(call), number == 0) for number, call in numbered), Usage())

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        if not np.isfinite(angles).all():
            raise CircuitError(
                f"A gate angle is NaN or infinite, so nothing was sent to {self.device.name}."
            )
        arrangement = self._arrangement_for(key)
        calls, pool = self._recalled(arrangement)
        plan = self._plan(arrangement, tuple(groups), calls == 0)
        cells = plan.cells(np.random.default_rng(crc32(key.encode()) if key else calls))
        jobs = arrangement.jobs(plan, self._grid(plan, cells, angles), calls)
        results = self.device.run(jobs, rng, key)
        self._check_shapes(jobs, results)
        self._used[arrangement.tiles] = self._used.pop(arrangement.tiles, arrangement)
        shots = _CallShots(plan, cells, jobs, results)
        calibration = shots.calibration

        # Each noise factor has its own correction. Calibration rows pass through the gates, so
        # with a shared one, extrapolation would remove some of the gates' noise a second time.
        readout = ReadoutCorrection.perfect(self._reads, calibration.shape[2])
        if self._corrects:
            pool = pool.topped_up(calibration)
            readout = self._readout(pool)
            self._tell_of_unreadable(readout, pool, arrangement)
        means = np.tensordot(arrangement.weights, shots.means(self._reader, readout), axes=1)
        tallies, spread = list[Tally](), None
        if groups[0].keeps_shots:
            others = map(self._readout, pool.as_it_might_be(calibration) if self._corrects else ())
            read, tallies = shots.read_cells(arrangement.weights), shots.tallies()
            spread = spread_of(read, len(means), self._reader, readout, list(others))
            spread = when_clipped(spread, means, least=0 if self._program.bins else -1)
        if self._corrects and arrangement is self._current and self._leaves_bad_qubits(pool):
            arrangement, pool = self._current, self._empty_pool(self._current)
        self._memory = self._memory_of(arrangement, calls + 1, pool)

        # Bring corrected values back in range, but not the shifts', whose difference it would bias.
        single = np.repeat([not g.paired for g in groups], [g.rows for g in groups])
        means[single] = (
            nearest_probabilities(means[single])
            if self._program.bins
            else means[single].clip(-1, 1)
        )
        return Samples(
            means,
            sum((result.usage for result in results), Usage()),
            tuple(result.job_id for result in results if result.job_id),
            tallies,
            spread,
        )

    def _readout(self, pool: CalibrationPool) -> ReadoutCorrection:
        spares_gates = self._program.written is not None and self._entry.gate_correction
        return pool.readout().sparing_gates() if spares_gates else pool.readout()

    def admit(self, usage: Usage) -> None:
        self.device.admit(usage)

    def simulation_seconds(self, usage: Usage) -> float:
        # The noise factors share the work equally.
        circuits = self._current.circuits
        return sum(self.device.simulation_seconds(c, usage) for c in circuits) / len(circuits)

    def provenance(self) -> dict[str, Any]:
        *earlier, device = (each.provenance() for each in self._used.values() or [self._current])
        device["earlier_qubits"] = [each["qubits"] for each in earlier]
        return {"device": device, "jobs": [asdict(bill) for bill in self.device.bills()]}

    def close(self) -> None:
        self.device.close()

    def remember(self) -> dict[str, Floats]:
        return self._memory or self._memory_of(self._current, *self._recalled(self._current))

    def recall(self, memory: dict[str, Floats]) -> None:
        self._memory = memory
        self.device.recall(memory)
        avoided = frozenset(map(int, memory.get("avoided", ())))
        if avoided != self._current.avoided:
            self._current = self._arranged(self._current.target, avoided)

    def _memory_of(
        self, arrangement: Arrangement, calls: int, pool: CalibrationPool
    ) -> dict[str, Floats]:
        """Collect the state for a checkpoint: the tiles, the call count and the calibration."""
        avoided = np.array(sorted(arrangement.avoided), dtype=float)
        return {
            **({"avoided": avoided} if len(avoided) else {}),
            "tiles": np.array(arrangement.tiles, dtype=float),
            "factors": np.array(arrangement.factors),
            "reads": self._reads.astype(float),
            "calls": np.array([calls], dtype=float),
            "calibration_shots": pool.shots,
            "calibration_ones": pool.ones,
            **self.device.remember(),
        }

    def _recalled(self, arrangement: Arrangement) -> tuple[int, CalibrationPool]:
        """Give the number of calls that have run on these tiles, and their calibration."""
        empty = self._empty_pool(arrangement)
        own = self._memory_of(arrangement, 0, empty)
        # A memory that names no noise factors is of the plain circuit.
        memory = {"factors": np.ones(1)} | self._memory
        # Calibrate afresh unless the pool was measured on the same qubits, factors and terms.
        if all(np.array_equal(memory.get(n, ()), own[n]) for n in ("tiles", "factors", "reads")):
            pool = CalibrationPool(
                self._reads, memory["calibration_shots"], memory["calibration_ones"]
            )
            if not self._corrects or arrangement.avoided or pool.shots.sum() >= POOLED_SHOTS:
                return int(memory["calls"][0]), pool
        return 0, empty

    def _empty_pool(self, arrangement: Arrangement) -> CalibrationPool:
        return CalibrationPool.empty(self._reads, len(arrangement.tiles) * len(arrangement.factors))

    def _arranged(self, target: Target, avoided: frozenset[int]) -> Arrangement:
        return Arrangement(self._program, self.device, self._entry, target, avoided)

    def _leaves_bad_qubits(self, pool: CalibrationPool) -> bool:
        """Move the circuit if half of the tiles read a bit badly, and say if it has moved.

        It moves only where as many copies fit, and the new tiles' pool fills as it is topped up.
        So the work costs what was estimated.
        """
        old = self._current
        is_bad = pool.bad_bits()[: len(old.tiles)]
        bad = frozenset(old.read_qubits[is_bad].tolist())
        if is_bad.mean(axis=0).max() < 0.5 or bad == self._could_not_leave:
            return False
        with suppress(TooWideError, CircuitError, ConfigError):
            if (new := self._arranged(old.target, old.avoided.union(bad))).capacity == old.capacity:
                self._current = new
                notify(
                    f"On {self.device.name}, {_named(bad)} read far worse than the calibration "
                    "says, so any later jobs of this work run on other qubits. To keep all work "
                    "off them, leave them out of the entry's 'qubits'."
                )
                return True
        self._could_not_leave = bad
        return False

    def _arrangement_for(self, key: str | None) -> Arrangement:
        target = self.device.target_for(key, self._moves_to)
        if target is self._current.target:
            return self._current
        return self._arranged(target, self._current.avoided)

    def _moves_to(self, target: Target) -> bool:
        """Lay the circuit out anew if a tile is bad in this calibration, and say if so."""
        old, name = self._current, self.device.name
        bad = degraded_parts(self.circuit, old.chip, Chip.read(target, self._program.n_qubits))
        if not bad:
            return False
        news = f"On {name}, {', '.join(bad)} {'has' if len(bad) == 1 else 'have'} gone bad"
        try:
            self._current = self._arranged(target, old.avoided)
        except (TooWideError, CircuitError):
            raise JobError(
                f"{news}, and the circuit fits nowhere else on it. Nothing more was sent. "
                "Wait until the device has been calibrated again."
            ) from None
        if self.tiles == old.tiles:
            notify(f"{news}, but it has no better place for the circuit, which stays where it is.")
        else:
            notify(
                f"{news}, so the circuit's tiles were chosen again: {len(self.tiles)} now, and "
                f"{len(old.tiles)} before. The cost may differ a little from the estimate."
            )
        return True

    def _plan(
        self, arrangement: Arrangement, groups: tuple[Group, ...], is_first: bool
    ) -> CallPlan:
        calibration_shots = POOLED_SHOTS if is_first else TOP_UP_SHOTS
        return plan_call(arrangement.capacity, groups, calibration_shots if self._corrects else 0)

    def _grid(self, plan: CallPlan, cells: list[Ints], angles: Floats) -> Floats:
        """Build the (rows, parameters) values of a call's jobs."""
        template = self._template
        grid = np.empty((plan.rows, plan.capacity.n_tiles, template.n_values))
        grid[:] = template.prepared[0]
        grid[plan.first_calibration + 1 :: 2] = template.prepared[1]
        by_cell = grid.reshape(-1, template.n_values)
        by_group = np.split(angles, np.cumsum([group.rows for group in plan.groups])[:-1])
        for own_cells, own_angles in zip(cells, by_group, strict=True):
            for start in range(0, len(own_cells), _ROWS_AT_A_TIME):
                block = slice(start, start + _ROWS_AT_A_TIME)
                by_cell[own_cells[block]] = template.values(own_angles[block])[:, None]
        return grid.reshape(plan.rows, -1)

    def _check_shapes(self, jobs: Sequence[Job], results: Sequence[JobResult]) -> None:
        for job, result in zip(jobs, results, strict=True):
            if result.bits.shape != job.shape:
                raise JobError(
                    f"Job {result.job_id} on {self.device.name} returned (rows, shots, bits) = "
                    f"{result.bits.shape}, where {job.shape} were asked for."
                )

    def _tell_of_unreadable(
        self, readout: ReadoutCorrection, pool: CalibrationPool, arrangement: Arrangement
    ) -> None:
        n_tiles = len(arrangement.tiles)
        unreadable = readout.unreadable.reshape(-1, n_tiles, len(self._reads)).any(axis=(0, 2))
        if unreadable.any() and not self._told_of_unreadable:
            self._told_of_unreadable = True
            bad = arrangement.read_qubits[
                pool.bad_bits()[:n_tiles] & np.reshape(unreadable, (-1, 1))
            ]
            advice = f" The entry's 'qubits' can leave out {_named(bad)}." if len(bad) else ""
            notify(
                f"On {self.device.name}, {unreadable.sum()} of {n_tiles} copies of the "
                "circuit have a qubit that can hardly tell 0 from 1, through bad readout or too "
                "deep a circuit. Its values are mostly noise, and other copies' are preferred."
                + advice
            )


class _CallShots:
    """The outcomes of one call's jobs, which can be averaged once.

    The grid is read in blocks of rows, so that a rehearsal never holds all its shots. Reading
    starts with the calibration, at the grid's end. ``cells`` is what ``plan.cells`` gave.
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
        # If the call keeps its shots: each factor's batches, and the cells' shares of their rows.
        self._batches_read: list[list[CellShots]] = [[] for _ in range(self._n_factors)]
        self._shares: Floats = np.empty(0)

    @property
    def calibration(self) -> Bools:
        """The calibration rows, as (rows, shots, tiles, bits) with each factor's tiles in turn."""
        return self._block[self._plan.first_calibration - self._start :]

    def means(self, reader: Reader, readout: ReadoutCorrection) -> Floats:
        """Compute the corrected (factors, rows, values) means of the call's rows."""
        n_tiles, n_shots = self._plan.capacity.n_tiles, self._plan.shots
        totals, weights = np.zeros((2, self._n_factors, self._n_rows, reader.n_totals))
        groups = self._plan.groups
        is_spread = [not g.paired and g.shots > n_shots and n_tiles > 1 for g in groups]
        compares = np.repeat(is_spread, [g.rows for g in groups])
        compares &= reader.n_totals <= _MOST_COMPARED
        kept: list[list[tuple[Ints, Floats, Floats]]] = [[] for _ in range(self._n_factors)]
        if keeps_shots := groups[0].keeps_shots:
            self._shares = np.zeros((self._n_factors, len(self._row_of_cell), reader.n_totals))
        for cells in self._batches(reader.n_totals):
            levels, tiles = np.divmod(cells, n_tiles)
            counted = np.arange(n_shots) < self._shots_of_cell[cells, None]
            for factor in range(self._n_factors):
                own_tiles = factor * n_tiles + tiles
                bits = self._block[levels - self._start, :, own_tiles]
                shots = CellShots(cells, own_tiles, bits, counted)
                total, weight = reader.totals(readout, shots)
                if keeps_shots:
                    self._batches_read[factor].append(shots)
                    self._shares[factor, cells] = weight
                np.add.at(totals[factor], self._row_of_cell[cells], total)
                np.add.at(weights[factor], self._row_of_cell[cells], weight)
                if (own := compares[self._row_of_cell[cells]]).any():
                    kept[factor].append((cells[own], total[own], weight[own]))
        for factor, batches in enumerate(kept if compares.any() else ()):
            cells, total, weight = map(np.concatenate, zip(*batches, strict=True))
            rows = self._row_of_cell[cells]
            means = totals[factor, rows] / weights[factor, rows]
            doubt = 1 - trust_in_tiles(cells % n_tiles, total, weight, means)
            np.subtract.at(totals[factor], rows, doubt * total)
            np.subtract.at(weights[factor], rows, doubt * weight)
            if keeps_shots:
                self._shares[factor, cells] *= 1 - doubt
        if keeps_shots:
            self._shares /= weights[:, self._row_of_cell]
        return reader.values(totals / weights)

    def read_cells(self, factor_weights: Floats) -> list[ReadCells]:
        """Give the shots that ``means`` has kept, with their shares of the extrapolated values."""
        return [
            ReadCells(shots, self._row_of_cell[shots.cells], weight * shares[shots.cells])
            for batches, shares, weight in zip(
                self._batches_read, self._shares, factor_weights, strict=True
            )
            for shots in batches
        ]

    def tallies(self) -> list[Tally]:
        """Count each row's kept shots on all its tiles, at the lowest noise factor."""
        by_row: list[list[Bools]] = [[] for _ in range(self._n_rows)]
        for cells, _, bits, counted in self._batches_read[0]:
            for row, own, wanted in zip(self._row_of_cell[cells], bits, counted, strict=True):
                by_row[row].append(own[wanted])
        return [Tally.of(np.concatenate(parts)) for parts in by_row]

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


def _named(qubits: Iterable[int]) -> str:
    numbers = sorted(map(int, qubits))
    return f"qubit{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _cell_contents(plan: CallPlan, cells: list[Ints]) -> tuple[Ints, Ints]:
    """For each cell of the grid, the call's row that it runs and how many of its shots count."""
    rows, shots = np.zeros((2, plan.rows * plan.capacity.n_tiles), dtype=np.intp)
    first_row = 0
    for group, own in zip(plan.groups, cells, strict=True):
        rows[own] = first_row + np.arange(group.rows)[:, None]
        shots[own] = np.minimum(plan.shots, group.shots - plan.shots * np.arange(own.shape[1]))
        first_row += group.rows
    return rows, shots
