"""Packing a call's rows into a device's jobs, and working out what they cost.

A call is a grid of cells: the jobs' rows by the tiles. All its jobs have one shot count, so a row
of the call that wants more shots takes several cells. The grid holds the pairs of shifts, then the
other rows, then the readout calibration.

For zero-noise extrapolation, a job runs the same grid on several circuits, whose two-qubit noise is
amplified by different factors.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.config import DeviceEntry
from qiskit_qnn.backends.hardware.chip import Chip, scheduled_seconds, with_qubits
from qiskit_qnn.backends.hardware.device import Device, Job
from qiskit_qnn.backends.hardware.layout import lay_out, on_tiles, reading_only, require_isa
from qiskit_qnn.backends.protocol import Group, Usage
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError

#: Loading a job into the control electronics takes about this long, whatever its size.
JOB_SECONDS = 2.0

# Sending and loading a row is counted as this many executions.
_ROW_COST = 8
# A prediction is spread over this many tiles, so long as each gets a few shots.
_SPREAD, _FEW_SHOTS = 8, 8
# The most parameter values in one job of a prediction: 16 MB.
_MAX_VALUES = 2_000_000
# IBM takes 300 MB of input and 26.8M control instructions per qubit in one job. A value is about
# 11 bytes on the wire, so these leave room: for one circuit, and for all the noise factors'.
_VALUES_PER_CIRCUIT, _VALUES_PER_JOB = 8_000_000, 16_000_000
_INSTRUCTIONS_PER_JOB, _MOST_INSTRUCTIONS = 20_000_000, 26_800_000
# IBM's count of control instructions: for starting a circuit, and for each operation.
_STARTING = 50
_INSTRUCTIONS = {"barrier": 0, "rz": 1, "delay": 1, "sx": 2, "x": 2, "measure": 10}
_OTHER_GATE = 5

# The keys of an entry that say how errors are countered, and how a rehearsal makes them.
_MITIGATION = {"readout_correction", "gate_correction", "zne", "twirling", "dynamical_decoupling"}
_REHEARSED = {"noise", "noise_scale", "noise_seed"}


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

        A row's repeats are on different tiles as far as there are any. Rows are shuffled, so that
        a slot or a class that recurs every few rows doesn't always meet the same tile.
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


class Arrangement:
    """A program laid out on the tiles of one calibration, which builds and prices its jobs.

    ``circuits`` holds the packed circuit at each of the noise ``factors``, and
    ``weights`` combine their values. Without ``zne`` there is one circuit, of weight 1.
    No tile has a qubit that is ``avoided``.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        entry: DeviceEntry,
        target: Target,
        avoided: frozenset[int] = frozenset(),
    ) -> None:
        self.target, self.avoided, self._device, self._entry = target, avoided, device, entry
        chip = Chip.read(target, program.n_qubits)
        self.chip = replace(chip, barred=avoided | _not_allowed(entry, chip, device.name))
        most = min(filter(None, (entry.max_copies, device.max_copies)), default=None)
        layout = lay_out(program, self.chip, most, device.name)
        self.tiles, self.template = layout.tiles, layout.template

        copies = _folded_copies(layout.copy, entry.zne or (1.0,))
        self.factors, self.weights = list(copies), weights_at_zero(list(copies))
        self.circuits = [
            layout.circuit if factor == 1 else on_tiles(copy, self.tiles, self.chip)
            for factor, copy in copies.items()
        ]
        is_reading_alone = entry.readout_correction and not entry.gate_correction
        self._bare = reading_only(self.circuits[0], self.chip) if is_reading_alone else None
        for circuit in filter(None, [*self.circuits, self._bare]):
            require_isa(circuit, target, device.name)
        sent = [device.as_sent(circuit) for circuit in self.circuits]
        #: What one shot of one row takes, over all the noise factors.
        self.row_seconds = sum(device.rep_delay + scheduled_seconds(c, target) for c in sent)

        count, instructions = len(self.circuits), sum(map(_control_instructions, sent))
        self.capacity = JobCapacity(
            len(self.tiles),
            self.template.n_values,
            device.max_shots,
            device.max_executions // count,
            device.min_shots,
            _MOST_INSTRUCTIONS // instructions,
        )
        # Stored runs find a job again by its content. So one with single shifts is split as it
        # always was, and further only where IBM would refuse it.
        if program.groups_shifts:
            rows = _INSTRUCTIONS_PER_JOB // instructions
            self.capacity = replace(
                self.capacity,
                max_rows=min(rows, (device.max_circuits or rows * count) // count),
                max_step_values=min(_VALUES_PER_CIRCUIT, _VALUES_PER_JOB // count),
            )

    @property
    def read_qubits(self) -> Ints:
        """The physical qubit behind each of the (tiles, bits) that are read."""
        circuit = self.circuits[0]
        reads = [(s.clbits[0], on[0]) for s, on in with_qubits(circuit) if s.name == "measure"]
        return np.reshape([dict(reads)[bit] for bit in circuit.clbits], (len(self.tiles), -1))

    def provenance(self) -> dict[str, Any]:
        """Describe the device and what is sent to it, as plain data."""
        circuit, entry = self.circuits[0], self._entry
        gates = sum(len(step.qubits) == 2 and step.name != "barrier" for step in circuit.data)
        mitigation = entry.model_dump(mode="json", include=_MITIGATION)
        mitigation["gate_correction"] &= entry.readout_correction
        return {
            "name": self._device.name,
            "rehearsal": entry.model_dump(include=_REHEARSED) or None,
            "calibrated_at": self._device.calibrated_at,
            "qubits": [list(map(int, tile)) for tile in self.tiles],
            "depth": circuit.depth(),
            "two_qubit_gates": gates // len(self.tiles),
            "mitigation": mitigation,
        }

    def usages(self, plan: CallPlan, is_first_call: bool) -> list[Usage]:
        """Estimate the usage of each of a call's jobs."""
        usages = []
        for part, rows in enumerate(plan.job_rows):
            circuits = rows * len(self.circuits)
            seconds = JOB_SECONDS + rows * plan.shots * self.row_seconds
            usage = Usage(1, circuits, circuits * plan.shots, seconds, JOB_SECONDS)
            usages.append(self._device.price(usage, self.circuits[0], is_first_call and not part))
        return usages

    def jobs(self, plan: CallPlan, grid: Floats, number: int) -> list[Job]:
        """Cut the (rows, parameters) grid of the call with this number into jobs."""
        jobs, start = [], 0
        first, *folded = self.circuits
        for rows, usage in zip(plan.job_rows, self.usages(plan, number == 0), strict=True):
            values, is_first = grid[start : start + rows], number == start == 0
            job = Job(first, values, plan.shots, usage, tuple(folded), is_first, number)
            start += rows
            if self._bare and start > plan.first_calibration:
                calibrating = np.arange(start - plan.first_calibration)[-rows:]
                values[-len(calibrating) :, 0] = np.where(calibrating % 2, 0, np.pi)
                job = replace(job, bare=self._bare, bare_rows=len(calibrating))
            jobs.append(job)
        return jobs


def fold(circuit: QuantumCircuit, factor: float) -> tuple[QuantumCircuit, float]:
    """Repeat CZ and CX gates, in pairs that cancel, until there are ``factor`` times as many.

    Returns the circuit and the factor that it has, which is the nearest that whole gates allow.
    Barriers keep a compiler from cancelling the repeats. The pass in IBM's client puts in none.
    """
    places = [at for at, step in enumerate(circuit.data) if step.name in ("cz", "cx")]
    n_pairs = int((factor - 1) / 2 * len(places) + 0.5)
    if not n_pairs:
        return circuit, 1.0
    pairs = np.diff(np.linspace(0, n_pairs, len(places) + 1).round()).astype(int)
    pairs_at = dict(zip(places, pairs, strict=True))
    folded = circuit.copy_empty_like()
    for at, step in enumerate(circuit.data):
        folded.append(step)
        for _ in range(2 * pairs_at.get(at, 0)):
            folded.barrier(*step.qubits)
            folded.append(step)
    return folded, 1 + 2 * n_pairs / len(places)


def weights_at_zero(factors: Sequence[float]) -> Floats:
    """Give the weights that extrapolate values at these factors to 0, by a least-squares line.

    They don't depend on the values, so shot noise adds no bias to an output or a gradient.

    >>> weights_at_zero([1, 3]).round(6).tolist()
    [1.5, -0.5]
    """
    if len(factors) == 1:
        return np.ones(1)
    return np.asarray(np.linalg.pinv(np.vander(factors, 2))[-1], dtype=float)


def _folded_copies(copy: QuantumCircuit, factors: tuple[float, ...]) -> dict[float, QuantumCircuit]:
    """Fold the copy to each distinct factor that it can reach: only 1, if it has no CZ or CX."""
    copies = {reached: folded for folded, reached in (fold(copy, factor) for factor in factors)}
    has_gates_to_fold = bool({"cz", "cx"} & copy.count_ops().keys())
    if len(copies) == 1 < len(factors) and has_gates_to_fold:
        raise ConfigError(
            f"The circuit has too few two-qubit gates to tell the noise factors {list(factors)} "
            "apart. Use zne = [1, 3, 5]."
        )
    return copies


def _not_allowed(entry: DeviceEntry, chip: Chip, device: str) -> frozenset[int]:
    """Give the chip's qubits that the entry's ``qubits`` leaves out."""
    if entry.qubits and entry.qubits[-1] >= chip.n_qubits:
        raise ConfigError(
            f"'qubits' names qubit {entry.qubits[-1]}, and {device} has 0 to {chip.n_qubits - 1}."
        )
    return frozenset(range(chip.n_qubits)).difference(entry.qubits or range(chip.n_qubits))


def _control_instructions(circuit: QuantumCircuit) -> int:
    """Count the instructions that one row of a job takes on its busiest qubit, as IBM does."""
    counts: Counter[object] = Counter()
    for instruction in circuit.data:
        for qubit in instruction.qubits:
            counts[qubit] += _INSTRUCTIONS.get(instruction.name, _OTHER_GATE)
    return _STARTING + max(counts.values(), default=0)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
