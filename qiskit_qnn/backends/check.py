"""A first contact with a device: two small jobs with known answers, and what they show.

Both hold a small default model on every tile, as a fit's jobs do. The first has few rows of many
shots, as a prediction has, and tests the bits and the tiles. The second has a thousand rows of two
shots, as a training step has, and tests the shifts. Between them, their bills tell a job's overhead
from the cost of a parameter set. Their sizes leave room for an overhead of 3 s a job, and for
rounding.
"""

import copy
import math
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.hardware.device import Bill, Device
from qiskit_qnn.backends.hardware.packing import Arrangement, CallPlan
from qiskit_qnn.backends.hardware.readout import CalibrationPool, CellShots, reader_for
from qiskit_qnn.backends.hardware.sampler import DeviceBackend
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.backends.paid.service import Prices
from qiskit_qnn.backends.protocol import Backend, Group, Request, Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.layers import append_layer
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import z_on
from qiskit_qnn.circuits.shifts import Pullback, Shifts, measure_in_z
from qiskit_qnn.errors import BudgetError, ConfigError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.ledger import OutOfBudgetError
from qiskit_qnn.runs.run import Run

#: All that a check may be billed.
MOST_SECONDS = 10.0

_QUBITS, _LAYERS = 4, 2
# The first job's sets of random angles, and the rows that repeat each.
_RANDOM_SETS, _REPEATS = 6, 10
# Its rows for each calibration state, and its shots.
_CALIBRATION_ROWS, _VALUE_SHOTS = 8, 32
# The second job's rows and shots.
_SHIFT_ROWS, _SHIFT_SHOTS = 1000, 2
# On a device that pauses long between shots, a job is cut down to about this many seconds of them.
_SHOT_SECONDS = 0.8
# A bit is sharp if its mean ±1 value is this far from 0, as a noisy one's isn't.
_SHARP = 0.7
# A tile is bad past either of these. Public jobs show errors of 0.04 to 0.08, and bad qubits 0.24.
_BAD_ERROR, _BAD_MISREADING = 0.15, 0.25
# Shifts disagree if shot noise would part them so far less often than this.
_RARE = 0.001
# A bill may be this many times its estimate, and a second more for rounding.
_FAIR_BILL = 1.25


@dataclass(frozen=True)
class TileReport:
    """How one copy of the circuit did."""

    #: The physical qubit behind each of its bits.
    qubits: list[int]
    #: The root mean square error of ⟨Z⟩, after the entry's corrections and beyond shot noise.
    error: float
    #: For each bit, the share of the known states' shots in which it was wrong, uncorrected.
    misread: list[float]
    is_bad: bool


@dataclass(frozen=True)
class ShiftReport:
    """Root mean square differences between derivatives, with no correction of readout."""

    grouped_from_single: float
    grouped_from_exact: float
    single_from_exact: float
    #: What shot noise alone would make of ``grouped_from_single``.
    shot_noise: float
    agree: bool


@dataclass
class Findings:
    """What a check found. A part stays empty if the limit left no room for its job."""

    #: The device, its calibration, the circuit's size and the mitigation, as plain data.
    device: dict[str, Any]
    estimate: Usage
    #: Shot noise alone often makes a tile's error seem this large.
    resolution: float
    #: The physical qubits whose bits came back sharp, but as if from elsewhere or inverted.
    mixed_up: list[int] | None = None
    tiles: tuple[TileReport, ...] = ()
    shifts: ShiftReport | None = None
    #: These two are None on a rehearsal.
    bills: list[Bill] | None = None
    prices: Prices | None = None

    @property
    def is_garbled(self) -> bool:
        """Whether most bits fail to give back the known states, as no few bad qubits explain."""
        return bool(np.median([tile.misread for tile in self.tiles]) > _BAD_MISREADING)

    @property
    def dear_bills(self) -> list[Bill]:
        """The bills that are well above their estimates."""
        return [b for b in self.bills or () if (b.billed or 0) > _FAIR_BILL * b.estimate + 1]


def check_device(backend: Backend) -> Findings:
    """Run the two jobs on a device or a rehearsal, for at most ``MOST_SECONDS`` in all."""
    if not isinstance(backend, DeviceBackend):
        raise ConfigError(
            f"The backend {backend.name!r} is no device, so there is nothing to check. "
            "Try 'fake_fez', or 'ibm'."
        )
    # A session's clock, or extrapolation's further circuits, wouldn't fit the limit.
    backend, plain = copy.copy(backend), {"zne": None, "mode": "job"}
    own = {key: value for key, value in plain.items() if hasattr(backend.entry, key)}
    backend.entry = backend.entry.model_copy(update=own)
    if backend.is_paid:
        notify(f"The check spends at most {MOST_SECONDS:g} QPU seconds.")
    circuit = _TestCircuit()
    description = Description("check", "", settings_of(backend=backend.identity()))
    with (
        backend.open_run(description, seed=None, checkpoint=None) as run,
        closing(backend.connect(circuit.program, run)) as device,
    ):
        arrangement = Arrangement(circuit.program, device, backend.entry, device.target)
        return _Check(circuit, device, arrangement, backend.entry.readout_correction).run()


class _TestCircuit:
    """The default model's gates, of which those that take the features are shifted."""

    def __init__(self) -> None:
        circuit = QuantumCircuit(_QUBITS)
        uploads = ParameterVector("u", _LAYERS * _QUBITS)
        turns = ParameterVector("t", 3 * _LAYERS * _QUBITS)
        for layer in range(_LAYERS):
            for qubit in range(_QUBITS):
                circuit.rx(uploads[layer * _QUBITS + qubit], qubit)
            append_layer(circuit, "linear", layer, turns[3 * _QUBITS * layer :])
        observables = [z_on(qubit, _QUBITS) for qubit in range(_QUBITS)]
        self.program = lower(circuit, list(turns), list(uploads), observables).program
        self._exact = resolve_backend({"kind": "native"}).compile(self.program, Run())

    def exact(self, angles: Floats) -> tuple[Floats, Floats]:
        """Give the rows' exact values, and the first row's derivatives."""
        found = self._exact.evaluate(angles, Request(len(angles), 1), np.random.default_rng(0))
        return found.values, self.derivatives(found.pullback, rows=1)[0]

    def derivatives(self, pullback: Pullback, rows: int) -> Floats:
        """List each row's derivatives of every value by every shifted gate."""
        by_value = [pullback(np.tile(unit, (rows, 1))) for unit in np.eye(_QUBITS)]
        return np.hstack([by_slot[:, self.program.trainable] for by_slot in by_value])

    def preparing(self, states: Bools) -> Floats:
        """Give the angles that leave the qubits in each of the (..., qubits) states."""
        angles = np.zeros((2**_QUBITS, self.program.n_slots))
        angles[:, self.program.trainable[-_QUBITS:]] = list(product([0, np.pi], repeat=_QUBITS))
        place_values = 1 << np.arange(_QUBITS)
        in_order = np.argsort((self.exact(angles)[0] < 0) @ place_values)
        return np.asarray(angles[in_order[states @ place_values]])


class _Check:
    """Builds the two jobs, runs them and judges what comes back."""

    def __init__(
        self, circuit: _TestCircuit, device: Device, arrangement: Arrangement, corrects: bool
    ) -> None:
        self._circuit, self._device, self._arrangement = circuit, device, arrangement
        self._corrects, self._n_tiles = corrects, len(arrangement.tiles)
        program, rng = circuit.program, np.random.default_rng(0)
        # Each bit of the job spells its own number in the known states, and then the opposite.
        numbers = np.arange(self._n_tiles * _QUBITS).reshape(self._n_tiles, _QUBITS)
        digits = np.array([numbers >> k & 1 for k in range(int(numbers.max()).bit_length())], bool)
        self._states = np.concatenate([digits, ~digits])
        self._random = rng.uniform(-np.pi, np.pi, (_RANDOM_SETS, program.n_slots))
        self._values, self._derivatives = circuit.exact(self._random)
        self._shifts = [
            Shifts(replace(program, groups_shifts=groups), measure_in_z(program))
            for groups in (True, False)
        ]

        affordable = int(_SHOT_SECONDS / arrangement.row_seconds)
        rows = len(self._states) + _RANDOM_SETS * _REPEATS
        shots = min(_VALUE_SHOTS, max(2, affordable // (rows + 2 * _CALIBRATION_ROWS)))
        self._first = self._plan(rows, shots, _CALIBRATION_ROWS)
        # The mean square that shot noise adds to a tile's error, and that figure's own spread.
        self._noise = float(np.mean(1 - self._values**2)) / (shots * _REPEATS)
        self._doubt = self._noise * math.sqrt(2 / self._values.size)
        per_round = sum(shifts.n_circuits for shifts in self._shifts)
        self._rounds = max(1, min(_SHIFT_ROWS, affordable) // per_round)
        shots = min(_SHIFT_SHOTS, max(1, affordable // _SHIFT_ROWS))
        self._second = self._plan(self._rounds * per_round, shots, 0)

    def run(self) -> Findings:
        device, arrangement = self._device, self._arrangement
        first, second = (
            sum(arrangement.usages(plan, plan is self._first), Usage())
            for plan in (self._first, self._second)
        )
        findings = Findings(arrangement.provenance(), first + second, math.sqrt(2 * self._doubt))
        if isinstance(device, PaidDevice):
            if first.qpu_seconds > MOST_SECONDS - device.spare_seconds:
                raise BudgetError(
                    f"The check's first job alone would take about {first.qpu_seconds:.1f} QPU "
                    f"seconds on {device.name}, so it wasn't sent."
                )
            device.keep_within(MOST_SECONDS, None)
        device.admit(findings.estimate)
        with suppress(OutOfBudgetError):  # The bills say why, and are a finding too.
            findings.mixed_up, findings.tiles = self._test_bits_and_tiles()
            findings.shifts = self._test_shifts()
        if isinstance(device, PaidDevice):
            findings.prices, findings.bills = device.final_prices(), device.bills()
        return findings

    def _test_bits_and_tiles(self) -> tuple[list[int], tuple[TileReport, ...]]:
        states, qubits = self._states, self._arrangement.read_qubits
        repeated = self._on_every_tile(np.tile(self._random, (_REPEATS, 1)))
        angles = [self._circuit.preparing(states), repeated]
        bits = self._sample(self._first, np.concatenate(angles), "values")
        known, random, calibration = np.split(bits, [len(states), len(states) + len(repeated)])

        wrong = (known != states[:, None]).mean(axis=1)
        # A bad qubit is noisy, or errs only one way.
        is_sharp = np.abs(1 - 2 * wrong).mean(axis=0) > _SHARP
        errs_both_ways = [((wrong > 0.5) & (states == bit)).any(axis=0) for bit in (0, 1)]
        mixed_up = qubits[is_sharp & np.all(errs_both_ways, axis=0)]

        values = np.mean(np.split(self._corrected(random, calibration), _REPEATS), axis=0)
        excess = np.mean((values - self._values[:, None]) ** 2, axis=(0, 2)) - self._noise
        misread = wrong.mean(axis=0)
        is_bad = excess - 3 * self._doubt > _BAD_ERROR**2
        is_bad |= misread.max(axis=1) > _BAD_MISREADING
        columns = qubits, np.sqrt(excess.clip(min=0)), misread, is_bad
        tiles = map(TileReport, *(column.tolist() for column in columns))
        return sorted(mixed_up.tolist()), tuple(tiles)

    def _corrected(self, bits: Bools, calibration: Bools) -> Floats:
        """Read (rows, shots, tiles, bits) outcomes as a fit would, but each tile on its own."""
        if not self._corrects:
            return np.asarray(1 - 2 * bits.mean(axis=1))
        reader = reader_for(self._circuit.program, self._arrangement.template.measured)
        pool = CalibrationPool.empty(reader.reads, self._n_tiles).topped_up(calibration)
        by_cell = bits.swapaxes(1, 2).reshape(-1, bits.shape[1], _QUBITS)
        cells, counted = np.arange(len(by_cell)), np.ones(by_cell.shape[:2], bool)
        shots = CellShots(cells, cells % self._n_tiles, by_cell, counted)
        values: Floats = np.divide(*reader.totals(pool.readout(), shots))
        return values.reshape(len(bits), self._n_tiles, _QUBITS)

    def _test_shifts(self) -> ShiftReport:
        """Take one row's derivatives both ways, in several rounds on every tile, and compare."""
        repeats, n_slots = self._rounds * self._n_tiles, self._circuit.program.n_slots
        row = np.tile(self._random[0], (repeats, 1))
        circuits = [np.empty((repeats, shifts.n_circuits, n_slots)) for shifts in self._shifts]
        readers = [
            shifts.write(own.reshape(-1, n_slots), row)
            for shifts, own in zip(self._shifts, circuits, strict=True)
        ]
        one_round = np.concatenate([own[0] for own in circuits])
        angles = self._on_every_tile(np.tile(one_round, (self._rounds, 1)))
        means = 1 - 2 * self._sample(self._second, angles, "shifts").mean(axis=1)
        by_round = means.reshape(self._rounds, len(one_round), self._n_tiles, _QUBITS)
        by_repeat = by_round.swapaxes(1, 2).reshape(repeats, -1, _QUBITS)
        grouped, single = (
            self._circuit.derivatives(read(own.reshape(-1, _QUBITS)), repeats)
            for read, own in zip(readers, np.hsplit(by_repeat, [len(circuits[0][0])]), strict=True)
        )
        # If both ways agree, a repeat's differences are as likely with the other sign.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (round(5 / _RARE), repeats))
        by_chance = _root_mean_square(signs @ (grouped - single) / repeats)
        pairs = (grouped, single), (grouped, self._derivatives), (single, self._derivatives)
        apart = [float(_root_mean_square((a - b).mean(axis=0))) for a, b in pairs]
        agree = bool(np.mean(by_chance >= apart[0] - 1e-12) > _RARE)
        return ShiftReport(apart[0], apart[1], apart[2], float(by_chance.mean()), agree)

    def _plan(self, rows: int, shots: int, calibration_rows: int) -> CallPlan:
        groups = (Group(rows * self._n_tiles, shots),)
        return CallPlan(self._arrangement.capacity, groups, shots, calibration_rows * shots)

    def _on_every_tile(self, angles: Floats) -> Floats:
        return angles[:, None].repeat(self._n_tiles, axis=1)

    def _sample(self, plan: CallPlan, angles: Floats, key: str) -> Bools:
        """Run (rows, tiles, slots) angles and any calibration: (rows, shots, tiles, bits)."""
        template = self._arrangement.template
        values = template.values(angles.reshape(-1, angles.shape[-1])).reshape(len(angles), -1)
        calibration = np.tile(template.prepared, (plan.calibration_rows, self._n_tiles))
        number = int(plan is self._second)
        jobs = self._arrangement.jobs(plan, np.vstack([values, calibration]), number)
        results = self._device.run(jobs, np.random.default_rng(number), key)
        bits = np.concatenate([result.bits[0 : result.bits.shape[0]] for result in results])
        return bits.reshape(plan.rows, plan.shots, self._n_tiles, _QUBITS)


def _root_mean_square(values: Floats) -> Floats:
    return np.asarray(np.sqrt(np.mean(values**2, axis=-1)))
