"""Sampling on a device: many copies of the circuit side by side, one job a call."""

from collections.abc import Sequence
from functools import cache
from zlib import crc32

import numpy as np

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.entries import DeviceEntry
from qiskit_qnn.backends.hardware.chip import Chip
from qiskit_qnn.backends.hardware.cost import job_usage, scheduled_seconds
from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.hardware.layout import lay_out, require_isa
from qiskit_qnn.backends.hardware.packing import Plan, Room, plan_call
from qiskit_qnn.backends.hardware.readout import POOLED_SHOTS, TOP_UP_SHOTS, Pool, Readout
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.sampling import Group, Sampler, Samples
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import CircuitError, JobError
from qiskit_qnn.notices import notify


class PackedSampler(Sampler):
    """``tiles`` holds the physical qubits of each copy on ``device``, the best copy first.

    A call's jobs depend only on its angles, groups and key and on what ``remember`` gives, never
    on the generator, so a call that was cut short is rebuilt exactly.
    """

    def __init__(self, program: Program, device: Device, entry: DeviceEntry) -> None:
        most = min(filter(None, (entry.max_copies, device.max_copies)), default=None)
        layout = lay_out(program, Chip.read(device.target, program.n_qubits), most, device.name)
        require_isa(layout.circuit, device.target, device.name)
        self.device, self.tiles, self.circuit = device, layout.tiles, layout.circuit
        self._template = template = layout.template
        self._corrects = entry.readout_correction
        self._reads = np.array([[t[q] != "I" for q in template.measured] for t in program.terms])
        self._execution_seconds = device.rep_delay + scheduled_seconds(self.circuit, device.target)
        self._room = Room(
            len(self.tiles), template.n_values, device.max_shots, device.max_executions
        )
        self.chunk_rows = min(max(self._room.prediction_rows, 2048), 16_384)
        self._told_of_hopeless = False
        self.recall({})

    def estimate(self, calls: Sequence[Sequence[Group]]) -> Usage:
        @cache
        def usage_of(groups: tuple[Group, ...], is_first: bool) -> Usage:
            return sum(self._usages(self._plan(groups, is_first)), Usage())

        numbered = enumerate(calls, self._calls)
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
        plan = self._plan(tuple(groups), self._calls == 0)
        cells = plan.cells(np.random.default_rng(crc32(key.encode()) if key else self._calls))
        first_calibration = plan.rows - 2 * plan.calibration_rows

        grid = np.empty((plan.rows, len(self.tiles), self._template.n_values))
        grid[:] = self._template.prepared[0]
        grid[first_calibration + 1 :: 2] = self._template.prepared[1]
        values = np.split(self._template.values(angles), np.cumsum([g.rows for g in groups])[:-1])
        for own_cells, own_values in zip(cells, values, strict=True):
            grid.reshape(-1, grid.shape[2])[own_cells] = own_values[:, None]

        parts = np.split(grid.reshape(plan.rows, -1), np.cumsum(plan.job_rows)[:-1])
        jobs = [
            Job(self.circuit, part, plan.shots, usage)
            for part, usage in zip(parts, self._usages(plan), strict=True)
        ]
        results = self.device.run(jobs, rng, key)
        bits = self._bits(jobs, results)
        readout = self._calibrate(bits[first_calibration:])
        self._calls += 1

        means = []
        for group, own_cells in zip(groups, cells, strict=True):
            mean = readout.means(bits, own_cells, group.shots)
            # Correction can overshoot ±1. Shifts keep that, or their difference would be biased.
            means.append(mean if group.paired else mean.clip(-1, 1))
        return Samples(
            np.concatenate(means),
            sum((result.usage for result in results), Usage()),
            tuple(result.job_id for result in results if result.job_id),
        )

    def admit(self, usage: Usage) -> None:
        self.device.admit(usage)

    def simulation_seconds(self, usage: Usage) -> float:
        return self.device.simulation_seconds(self.circuit, usage)

    def close(self) -> None:
        self.device.close()

    def remember(self) -> dict[str, Floats]:
        return {
            "tiles": np.array(self.tiles, dtype=float),
            "reads": self._reads.astype(float),
            "calls": np.array([self._calls], dtype=float),
            "calibration_shots": self._pool.shots,
            "calibration_ones": self._pool.ones,
        }

    def recall(self, memory: dict[str, Floats]) -> None:
        self._calls, self._pool = 0, Pool.empty(self._reads, len(self.tiles))
        # A pool from other qubits or terms says nothing of these, so we would calibrate afresh.
        own = self.remember()
        if all(np.array_equal(memory.get(name, ()), own[name]) for name in ("tiles", "reads")):
            pool = Pool(self._reads, memory["calibration_shots"], memory["calibration_ones"])
            if not self._corrects or pool.shots.sum() >= POOLED_SHOTS:
                self._calls, self._pool = int(memory["calls"][0]), pool

    def _plan(self, groups: tuple[Group, ...], is_first: bool) -> Plan:
        calibration_shots = POOLED_SHOTS if is_first else TOP_UP_SHOTS
        return plan_call(self._room, groups, calibration_shots if self._corrects else 0)

    def _usages(self, plan: Plan) -> list[Usage]:
        return [job_usage(rows, plan.shots, self._execution_seconds) for rows in plan.job_rows]

    def _bits(self, jobs: Sequence[Job], results: Sequence[JobResult]) -> Bools:
        """All the jobs' outcomes as (rows, shots, tiles, bits)."""
        for job, result in zip(jobs, results, strict=True):
            asked = (len(job.values), job.shots, self.circuit.num_clbits)
            if result.bits.shape != asked:
                raise JobError(
                    f"Job {result.job_id} on {self.device.name} returned (rows, shots, bits) = "
                    f"{result.bits.shape}, where {asked} were asked for."
                )
        bits = np.concatenate([result.bits for result in results])
        return bits.reshape(*bits.shape[:2], len(self.tiles), -1)

    def _calibrate(self, bits: Bools) -> Readout:
        if not self._corrects:
            return Readout.perfect(self._reads, len(self.tiles))
        self._pool = self._pool.topped_up(bits)
        readout = self._pool.readout()
        hopeless = readout.hopeless.any(axis=1)
        if hopeless.any() and not self._told_of_hopeless:
            self._told_of_hopeless = True
            notify(
                f"On {self.device.name}, {hopeless.sum()} of {len(self.tiles)} copies of the "
                "circuit have a qubit that can hardly tell 0 from 1, through bad readout or too "
                "deep a circuit. Its values are mostly noise, and other copies' are preferred."
            )
        return readout
