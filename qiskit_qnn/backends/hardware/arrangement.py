"""A program's circuits on one calibration of a device, and what a job of them holds and costs."""

from dataclasses import replace

from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.entries import DeviceEntry
from qiskit_qnn.backends.hardware.chip import Chip
from qiskit_qnn.backends.hardware.cost import JOB_SECONDS, control_instructions, scheduled_seconds
from qiskit_qnn.backends.hardware.device import Device, Job
from qiskit_qnn.backends.hardware.extrapolation import fold, weights_at_zero
from qiskit_qnn.backends.hardware.layout import lay_out, on_tiles, require_isa
from qiskit_qnn.backends.hardware.packing import CallPlan, JobCapacity
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError

# IBM takes 300 MB of input and 26.8M control instructions per qubit in one job. A value is about
# 11 bytes on the wire, so these leave room: for one circuit, and for all the noise factors'.
_VALUES_PER_CIRCUIT, _VALUES_PER_JOB = 8_000_000, 16_000_000
_INSTRUCTIONS_PER_JOB = 20_000_000


class Arrangement:
    """A program laid out on the tiles of one calibration, which builds and prices its jobs.

    ``circuits`` holds the packed circuit at each of the noise ``factors``, and
    ``weights`` combine their values. Without ``zne`` there is one circuit, of weight 1.
    """

    def __init__(
        self, program: Program, device: Device, entry: DeviceEntry, target: Target
    ) -> None:
        self.target, self.chip, self._device = target, Chip.read(target, program.n_qubits), device
        most = min(filter(None, (entry.max_copies, device.max_copies)), default=None)
        layout = lay_out(program, self.chip, most, device.name)
        self.tiles, self.template = layout.tiles, layout.template

        copies = _folded_copies(layout.copy, entry.zne or (1.0,))
        self.factors, self.weights = list(copies), weights_at_zero(list(copies))
        self.circuits = [
            layout.circuit if factor == 1 else on_tiles(copy, self.tiles, self.chip)
            for factor, copy in copies.items()
        ]
        for circuit in self.circuits:
            require_isa(circuit, target, device.name)
        sent = [device.as_sent(circuit) for circuit in self.circuits]
        self._row_seconds = sum(device.rep_delay + scheduled_seconds(c, target) for c in sent)

        count = len(self.circuits)
        self.capacity = JobCapacity(
            len(self.tiles),
            self.template.n_values,
            device.max_shots,
            device.max_executions // count,
            device.min_shots,
        )
        # Jobs are found again by their content, so older runs keep the limits that split them.
        if program.groups_shifts:
            rows = _INSTRUCTIONS_PER_JOB // sum(map(control_instructions, sent))
            self.capacity = replace(
                self.capacity,
                max_rows=min(rows, (device.max_circuits or rows * count) // count),
                max_step_values=min(_VALUES_PER_CIRCUIT, _VALUES_PER_JOB // count),
            )

    def usages(self, plan: CallPlan, is_first_call: bool) -> list[Usage]:
        """Estimate the usage of each of a call's jobs."""
        usages = []
        for part, rows in enumerate(plan.job_rows):
            circuits = rows * len(self.circuits)
            seconds = JOB_SECONDS + rows * plan.shots * self._row_seconds
            usage = Usage(1, circuits, circuits * plan.shots, seconds, JOB_SECONDS)
            usages.append(self._device.price(usage, self.circuits[0], is_first_call and not part))
        return usages

    def jobs(self, plan: CallPlan, grid: Floats, is_first_call: bool) -> list[Job]:
        """Cut the (rows, parameters) grid of a call into jobs."""
        jobs, start = [], 0
        first, *folded = self.circuits
        for rows, usage in zip(plan.job_rows, self.usages(plan, is_first_call), strict=True):
            values, is_first = grid[start : start + rows], is_first_call and not start
            jobs.append(Job(first, values, plan.shots, usage, tuple(folded), is_first))
            start += rows
        return jobs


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
