"""A rehearsal's default noise: the errors that a calibration lists, and those that it leaves out.

The circuit is scheduled as a device would schedule it, so qubits relax, precess and disturb their
neighbours while they wait. Each qubit and coupler has flaws of its own, drawn from the seed. Their
sizes come from public jobs on IBM's devices: see benchmarks/realism.md.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit.library import XGate
from qiskit.quantum_info import pauli_basis
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.hardware.chip import Chip, duration_of
from qiskit_qnn.backends.hardware.noise import CalibrationNoise, Operation, relaxation
from qiskit_qnn.backends.noise import Action, Engine, NoisyCircuit, QubitReadout, depolarizing
from qiskit_qnn.circuits.program import Channel, Fixed, Rotation

# Standard deviations from qubit to qubit, as measured: in hertz, as a share, and in radians.
_DETUNING, _AMPLITUDE, _GATE_PHASE, _CONDITIONAL_PHASE = 15e3, 0.011, 0.033, 0.04
# The median ZZ between neighbours in hertz, and the standard deviation of its logarithm.
_ZZ, _ZZ_SPREAD = 6e3, 0.66
# The share of qubits that nearly always read the same, and the range of their bias in ⟨Z⟩.
_BAD_SHARE, _BAD_BIAS = 3 / 67, (0.24, 0.88)
# From job to job: the spread of a readout error's logarithm, and of a gate's phase in radians.
_READOUT_DRIFT, _PHASE_DRIFT = 0.13, 0.01
# These two were fitted to what those effects don't explain: a pulse's stray rotation in radians,
# and a two-qubit gate's unlisted random error, as a multiple of the chip's median listed one.
_STRAY_ROTATION, _UNLISTED_ERROR = 0.012, 3.0
_UNLISTED_SPREAD = 0.5

# ZZ that has acted for fewer seconds than this is put off, which keeps the simulated state narrow.
_BRIEF = 250e-9
_PHASE_GATES, _HALF_TURNS = ("rz", "u1", "p"), ("x", "u3")
_SHOTS_AT_A_TIME = 2048

#: A coupler's qubits, the lower first.
_Pair = tuple[int, ...]
_SuperOp = NDArray[Any]


class QubitFlaws(NamedTuple):
    """What is wrong with one qubit, beyond its listed errors."""

    #: In radians a second.
    detuning: float
    #: The rotation vector of what a quarter turn does besides.
    pulse_error: Floats
    #: The chances that a 0 and a 1 are misread, and those that a bad qubit adds.
    misreads: Floats
    stuck: Floats


class CouplerFlaws(NamedTuple):
    """What is wrong with one coupler, beyond its listed errors. Phases are those of one gate."""

    phases: Floats
    conditional_phase: float
    depolarizing_rate: float
    #: How fast the phase of |11⟩ turns at all times, in radians a second.
    zz: float


class RealisticNoise:
    """A device's listed errors, with ``scale`` times the flaws that ``seed`` gives it.

    With ``twirls``, the errors of two-qubit gates, waits and readings are averaged over all
    twirls. With ``decouples``, each wait that is long enough gets two X pulses.
    """

    def __init__(
        self,
        target: Target,
        scale: float = 1.0,
        seed: int = 0,
        twirls: bool = False,
        decouples: bool = False,
    ) -> None:
        self.target, self.scale, self.twirls, self._seed = target, scale, twirls, seed
        self.chip, self.listed = Chip.read(target, 0), CalibrationNoise(target)
        self._decouples = decouples and "x" in target.operation_names
        self._typical_gate_error = median([*self.chip.directions.values()] or [0.0])
        self.qubit, self.coupler = cache(self._draw_qubit), cache(self._draw_coupler)

    def engines(
        self, operations: Sequence[Operation], engine_for: Callable[[NoisyCircuit], Engine]
    ) -> Callable[[int], Engine]:
        timed = schedule(operations, self.target)
        if self._decouples:
            timed = _with_decoupling(timed, self.target)
        writer = _Writer(self, operations)
        for each in timed:
            writer.add(each)
        engine = engine_for(writer.circuit())
        return partial(self._in_job, engine, writer.n_slots, writer.qubits, writer.read)

    def _in_job(
        self, engine: Engine, n_slots: int, qubits: list[int], read: list[int], job_number: int
    ) -> Engine:
        """Give the engine as the device stands in this job."""
        drifts = self.scale * self._generator(0, job_number).normal(size=(2, self.chip.n_qubits))
        flaws = [self.qubit(qubit) for qubit in read]
        factors = np.exp(_READOUT_DRIFT * drifts[0, read].clip(-9, 9))
        misreads = np.transpose([own.misreads for own in flaws]) * factors
        misreads = misreads.clip(max=0.5) + np.transpose([own.stuck for own in flaws])
        if self.twirls:
            misreads[:] = misreads.clip(max=1).mean(axis=0)
        return _DriftedEngine(engine, n_slots, _PHASE_DRIFT * drifts[1, qubits], misreads)

    def _generator(self, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=place))

    def _draw_qubit(self, qubit: int) -> QubitFlaws:
        rng, scale = self._generator(1, qubit), self.scale
        detuning = math.tau * rng.normal(0, _DETUNING)
        pulse_error = rng.normal(0, [_AMPLITUDE * math.pi / 2, _STRAY_ROTATION, _STRAY_ROTATION])
        # A 1 may relax while it is read, so it is misread more often than a 0.
        listed, unevenness = self.listed.misread(qubit), min(1.0, scale * rng.uniform(0, 0.8))
        misreads = listed * np.array([1 - unevenness, 1 + unevenness])
        stuck = (rng.random() < _BAD_SHARE) * rng.permutation([0, rng.uniform(*_BAD_BIAS)])
        return QubitFlaws(scale * detuning, scale * pulse_error, misreads, min(scale, 1) * stuck)

    def _draw_coupler(self, pair: _Pair) -> CouplerFlaws:
        rng, scale = self._generator(2, *pair), self.scale
        unlisted = _UNLISTED_ERROR * self._typical_gate_error * rng.lognormal(0, _UNLISTED_SPREAD)
        return CouplerFlaws(
            phases=scale * rng.normal(0, _GATE_PHASE, 2),
            conditional_phase=scale * rng.normal(0, _CONDITIONAL_PHASE),
            depolarizing_rate=min(1.0, scale * unlisted * 4 / 3),
            zz=scale * math.tau * _ZZ * rng.lognormal(0, _ZZ_SPREAD),
        )


@dataclass(frozen=True)
class _DriftedEngine:
    """An engine with one job's drift, which enters as more angles and as misreading.

    So one noisy circuit serves every job. ``misreads`` is (2, bits), for a 0 and for a 1.
    """

    engine: Engine
    n_slots: int
    phases: Floats
    misreads: Floats

    def sample(self, angles: Floats, shots: int, rng: np.random.Generator) -> Bools:
        phases = np.broadcast_to(self.phases, (len(angles), len(self.phases)))
        bits = self.engine.sample(np.hstack([angles[:, : self.n_slots], phases]), shots, rng)
        by_shot, (of_zero, of_one) = bits.reshape(-1, bits.shape[2]), self.misreads
        for start in range(0, len(by_shot), _SHOTS_AT_A_TIME):
            some = by_shot[start : start + _SHOTS_AT_A_TIME]
            chances = rng.random(some.shape, np.float32)
            some[:] = (some & (chances >= of_one)) | (~some & (chances < of_zero))
        return by_shot.reshape(bits.shape)

    def seconds(self, rows: int, shots: float) -> float:
        return self.engine.seconds(rows, shots)


class Timed(NamedTuple):
    """An operation, with the seconds at which it starts and ends. The circuit ends at 0."""

    start: float
    end: float
    operation: Operation


def schedule(operations: Sequence[Operation], target: Target) -> list[Timed]:
    """Run each operation as late as possible, as IBM's devices do, and list them by their start."""
    needed_at: dict[int, float] = defaultdict(float)
    backward = []
    for operation in reversed(operations):
        end = min(needed_at[qubit] for qubit in operation.qubits)
        start = end - duration_of(operation.instruction, operation.qubits, target)
        needed_at.update(dict.fromkeys(operation.qubits, start))
        backward.append(Timed(start, end, operation))
    backward.reverse()  # The sort is stable, so operations that take no time keep their order.
    return sorted(backward, key=lambda timed: timed.start)


def _with_decoupling(timed: list[Timed], target: Target) -> list[Timed]:
    """Put an X at a quarter and at three quarters of each wait, once its qubit has left |0⟩."""
    busy: dict[int, list[Timed]] = defaultdict(list)
    for each in timed:
        if each.operation.instruction.name not in ("barrier", "delay", *_PHASE_GATES):
            for qubit in each.operation.qubits:
                busy[qubit].append(each)

    def pulses(qubit: int) -> Iterator[Timed]:
        flip = Operation(XGate(), (qubit,), (Fixed(qubit, math.pi, 0.0, math.pi),))
        length = duration_of(flip.instruction, flip.qubits, target)
        for before, after in pairwise(busy[qubit]):
            if (slack := after.start - before.end - 2 * length) > 1e-12:
                for start in (before.end + slack / 4, after.start - slack / 4 - length):
                    yield Timed(start, start + length, flip)

    added = [pulse for qubit in busy for pulse in pulses(qubit)]
    # An rz goes where its wait ends, so that it doesn't fall between the two pulses.
    next_start: dict[int, float] = defaultdict(float)
    moved = []
    for each in reversed(timed):
        name, qubits = each.operation.instruction.name, each.operation.qubits
        if name in _PHASE_GATES:
            each = each._replace(start=next_start[qubits[0]])
        elif name not in ("barrier", "delay"):
            next_start.update(dict.fromkeys(qubits, each.start))
        moved.append(each)
    return sorted([*reversed(moved), *added], key=lambda each: each.start)


@dataclass
class _PairError:
    """The error on a coupler at one place in the circuit, which later ZZ may still add to."""

    qubits: tuple[int, ...]
    conditional_phase: float
    superop: _SuperOp


class _Writer:
    """Writes scheduled operations as a noisy circuit.

    Errors of phase commute with CZ and rz, so they gather until a pulse turns their qubit. The
    phase that drifts is a rotation. Each of ``qubits`` has a slot for it, after the circuit's own.
    """

    def __init__(self, noise: RealisticNoise, operations: Sequence[Operation]) -> None:
        self._noise = noise
        slots = (g.slot for each in operations for g in each.gates if isinstance(g, Rotation))
        self.n_slots = 1 + max(slots, default=-1)
        self.qubits = sorted({qubit for each in operations for qubit in each.qubits})
        bits = {each.bit: each.qubits[0] for each in operations if each.bit is not None}
        self.read = [bits[bit] for bit in sorted(bits)]
        self._steps: list[Action | _PairError] = []
        # For each qubit that has left |0⟩, the times up to which it has relaxed and precessed.
        self._relaxed_to: dict[int, float] = {}
        self._precessed_to: dict[int, float] = {}
        self._phase: dict[int, float] = defaultdict(float)
        self._drifts: dict[int, list[Rotation]] = defaultdict(list)
        # For each coupler, the time up to which its ZZ is written, and its gate since then if any.
        self._coupled_to: dict[_Pair, float] = {}
        self._open_error: dict[_Pair, _PairError] = {}

    def add(self, timed: Timed) -> None:
        start, end, (instruction, qubits, gates, bit) = timed
        name, noise = instruction.name, self._noise
        if name in ("barrier", *_PHASE_GATES):
            self._steps += gates
            return
        if name == "delay":
            # The wait around it relaxes by the scale, but a delay never less than is listed.
            self._relax(qubits[0], (end - start) * (1 - noise.scale))
            return
        for qubit in qubits:
            self._relax(qubit, (start - self._relaxed_to.get(qubit, start)) * noise.scale)
            self._relaxed_to[qubit] = end
            if name != "cz" and bit is None:
                self._write_phases(qubit, (start + end) / 2)
        self._steps += gates
        if bit is None and len(qubits) == 2:
            self._after_pair(timed.operation)
        elif bit is None:
            turns = 2 if name in _HALF_TURNS else 1
            self._steps.append(_rotation(qubits[0], turns * noise.qubit(qubits[0]).pulse_error))
            if (listed := noise.listed.after(instruction, qubits)) is not None:
                self._steps.append(Channel(qubits, listed.data))

    def circuit(self) -> NoisyCircuit:
        """Give the circuit so far. It reads without error, since misreading drifts."""
        steps = [
            self._channel(step.qubits, step.superop @ _phases(0, 0, 0, step.conditional_phase))
            if isinstance(step, _PairError)
            else step
            for step in self._steps
        ]
        readouts = {qubit: QubitReadout(bit, (0.0, 0.0)) for bit, qubit in enumerate(self.read)}
        return NoisyCircuit(tuple(steps), readouts)

    def _channel(self, qubits: tuple[int, ...], superop: _SuperOp) -> Channel:
        return Channel(qubits, _twirled(superop) if self._noise.twirls else superop)

    def _relax(self, qubit: int, seconds: float) -> None:
        # Rounded to a picosecond, so that equal waits share one channel.
        if (seconds := round(seconds, 12)) > 0:
            superop = relaxation(self._noise.target, qubit, seconds).data
            self._steps.append(self._channel((qubit,), superop))

    def _after_pair(self, operation: Operation) -> None:
        noise, qubits = self._noise, operation.qubits
        flaws = noise.coupler(pair := tuple(sorted(qubits)))
        superop = depolarizing(flaws.depolarizing_rate, 2)
        if (listed := noise.listed.after(operation.instruction, qubits)) is not None:
            superop = listed.data @ superop
        phases = dict(zip(pair, flaws.phases.tolist(), strict=True))
        if noise.twirls:
            first, second = (phases[qubit] for qubit in qubits)
            superop = superop @ _phases(0, first, second, first + second)
        for qubit in () if noise.twirls else qubits:
            self._phase[qubit] += phases[qubit]
            self._drifts[qubit].append(
                Rotation("z", qubit, self.n_slots + self.qubits.index(qubit))
            )
        self._open_error[pair] = _PairError(qubits, flaws.conditional_phase, superop)
        self._steps.append(self._open_error[pair])

    def _write_phases(self, qubit: int, now: float) -> None:
        """Write the phases that a qubit has gathered by now, alone and with its neighbours."""
        noise = self._noise
        for other in sorted(noise.chip.neighbours[qubit] & self._precessed_to.keys()):
            pair = tuple(sorted((qubit, other)))
            seconds = now - self._coupled_to.setdefault(pair, now)
            if error := self._open_error.pop(pair, None):
                error.conditional_phase += noise.coupler(pair).zz * seconds
            elif seconds > _BRIEF and noise.scale:
                self._steps.append(_PairError(pair, noise.coupler(pair).zz * seconds, np.eye(16)))
            else:
                continue
            self._coupled_to[pair] = now

        seconds, self._precessed_to[qubit] = now - self._precessed_to.get(qubit, now), now
        phase = self._phase.pop(qubit, 0.0) + noise.qubit(qubit).detuning * seconds
        self._steps += self._drifts.pop(qubit, ())
        if phase and noise.twirls:
            self._steps.append(self._channel((qubit,), _phases(0, phase)))
        elif phase:
            self._steps.append(Fixed(qubit, 0.0, 0.0, phase))


def _rotation(qubit: int, vector: Floats) -> Fixed:
    """Build the gate that turns a qubit about this vector, by its length."""
    angle = math.hypot(*vector)
    x, y, z = vector * (math.sin(angle / 2) / (angle or 1))
    # The phases of the first column of its matrix, which is (cos - iz, y - ix).
    upper, lower = math.atan2(-z, math.cos(angle / 2)), math.atan2(-x, y)
    return Fixed(qubit, 2 * math.asin(min(1.0, math.hypot(x, y))), lower - upper, -upper - lower)


def _phases(*angles: float) -> _SuperOp:
    """Build the superoperator that gives each basis state its phase."""
    diagonal = np.exp(1j * np.array(angles))
    return np.diag(np.outer(diagonal.conj(), diagonal).ravel())


def _twirled(superop: _SuperOp) -> _SuperOp:
    """Average a channel over the Paulis around it, which leaves only random Pauli errors."""
    paulis = _pauli_superops(len(superop))
    return np.asarray((paulis @ superop @ paulis).mean(axis=0))


@cache
def _pauli_superops(size: int) -> _SuperOp:
    matrices = pauli_basis(size.bit_length() // 2).to_matrix(array=True)
    return np.array([np.kron(matrix.conj(), matrix) for matrix in matrices])
