"""Writing a noisy circuit as the kernel's operations, for one of three ways to simulate it.

A channel is written as a unitary, followed with a fixed chance by another channel: the jump.
That chance doesn't depend on the state, even for relaxation. So where a shot's jumps fall is
drawn before anything is simulated, and all the shots without one share a single evolution.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import polar

from qiskit_qnn.backends.native.noisy import operations as ops
from qiskit_qnn.backends.noise import Action, NoisyCircuit
from qiskit_qnn.circuits.program import Channel, Entangler, Fixed, Rotation, first_column, qubits_of

_Matrix = NDArray[np.complex128]

_ROUNDING = 1e-13
_AXES = {"x": (0, 0, 0, -1), "y": (0, 0, 1, 0), "z": (0, -1, 0, 0)}
# A jump that is certain has an infinite hazard. This one misses once in 10^21 shots.
_CERTAIN = 50.0
# Rough processor cycles for one row: an operation's fixed part, and its part for each amplitude.
_CYCLES_TO_START = 6
_CYCLES_BY_KIND = {ops.TURN: 1.2, ops.MIRRORED_TURN: 1.2, ops.MEASURE: 1.2}
_CYCLES_OF_OTHERS, _CYCLES_PER_ENTRY, _CYCLES_PER_FACTOR = 0.25, 1.0, 15
_CYCLES_PER_READ, _CYCLES_PER_JUMP = 12, 20


class Method(Enum):
    """A way to simulate a noisy circuit's shots."""

    #: A state vector for all of a row's shots that have no jump, and one for each other shot.
    SHARED = auto()
    #: A state vector for each shot, from which each qubit is measured as soon as it is finished.
    STREAMED = auto()
    #: One density matrix for a row, held as a vector on two wires for each qubit.
    DENSITY = auto()


@dataclass(frozen=True)
class NoisyTape:
    """A noisy circuit as the kernel runs it, with estimates of its cost.

    ``arrays`` are the kernel's first arguments, and ``size`` is the most amplitudes held.
    """

    method: Method
    arrays: tuple[NDArray[Any], ...]
    size: int
    n_turns: int
    #: The most amplitudes that one matrix or jump mixes.
    dimension: int
    #: The chance that a shot has a jump.
    jump_chance: float
    #: Estimates for what is done once for each row, evolution and shot.
    row_cycles: float
    evolution_cycles: float
    shot_cycles: float

    def cycles(self, shots: float) -> float:
        """Roughly what one row takes."""
        evolutions = shots if self.method is Method.STREAMED else 1 + self.jump_chance * shots
        return self.row_cycles + evolutions * self.evolution_cycles + shots * self.shot_cycles


def widths(order: Sequence[Action | int]) -> dict[Method, int]:
    """How many wires each method holds at once, for the items of ``narrow_order``."""
    held: set[int] = set()
    most = 1
    for item in order:
        if isinstance(item, int):
            most = max(most, len(held | {item}))
            held.discard(item)
        elif len(qubits := qubits_of(item)) > 1:
            held.update(qubits)
    n_qubits = sum(isinstance(item, int) for item in order)
    return {Method.SHARED: n_qubits, Method.STREAMED: most, Method.DENSITY: 2 * n_qubits}


def write_tape(circuit: NoisyCircuit, order: Sequence[Action | int], method: Method) -> NoisyTape:
    """Write the tape of a circuit for one method. ``order`` is from ``narrow_order``."""
    writer = _Writer(circuit, method)
    for item in order:
        if isinstance(item, int):
            writer.finish(item)
        else:
            writer.add(item)
    return writer.tape()


class _Writer:
    """Builds a tape. One-qubit steps wait until their qubit is needed, and are then fused."""

    def __init__(self, circuit: NoisyCircuit, method: Method) -> None:
        self._circuit, self._method = circuit, method
        self._sides = (0, 1) if method is Method.DENSITY else (0,)
        self._held: list[int] = []
        self._waiting: dict[int, list[Action]] = defaultdict(list)
        self._operations: list[tuple[int, ...]] = []
        self._factors: list[tuple[float, ...]] = []
        self._turns: list[tuple[int, int]] = []
        self._matrices: list[tuple[int, int]] = []
        self._entries: list[tuple[float, ...]] = []
        self._sites: list[tuple[int, ...]] = []
        self._reads: list[tuple[float, ...]] = []
        self._offsets: list[int] = []
        self._operators: list[_Matrix] = [np.zeros(0, complex)]
        self._operators_at: dict[bytes, int] = {}
        self._chances: list[float] = []
        self._dimension, self._cycles, self._jump_cycles = 2, 0.0, 0.0

    def add(self, step: Action) -> None:
        qubits = qubits_of(step)
        if len(qubits) == 1:
            self._waiting[qubits[0]].append(step)
            return
        for qubit in qubits:
            self._catch_up(qubit)
        if isinstance(step, Entangler):
            for side in self._sides:
                kind = ops.CX if step.name == "cx" else ops.CZ
                self._operate(kind, *self._wires(qubits, side))
        elif isinstance(step, Channel) and self._method is Method.DENSITY:
            self._multiply(step.superop, self._wires(qubits) + self._wires(qubits, 1))
        elif isinstance(step, Channel):
            if (usual := _unravel(step).usual) is not None:
                self._multiply(usual, self._wires(qubits))
            self._add_site(step, len(self._factors))

    def finish(self, qubit: int) -> None:
        """Apply what is left for a qubit and note its readout. A streamed tape also measures it."""
        self._catch_up(qubit)
        wire = 1 << self._held.index(qubit)
        if readout := self._circuit.readouts.get(qubit):
            self._reads.append((wire, readout.bit, *readout.misreads))
        if self._method is Method.STREAMED:
            self._operate(ops.MEASURE, wire, len(self._reads) - 1 if readout else ops.UNREAD)
            self._held.remove(qubit)

    def tape(self) -> NoisyTape:
        self._operate(ops.END, 0, 0)
        hazards = np.cumsum([0.0, *(-math.log1p(-c) if c < 1 else _CERTAIN for c in self._chances)])
        arrays = (
            np.array(self._operations, ops.OPERATION),
            np.array(self._factors, ops.FACTOR),
            np.array(self._turns, ops.SPAN),
            np.array(self._matrices, ops.SPAN),
            np.array(self._entries, ops.ENTRY),
            np.array(self._sites, ops.SITE),
            np.array(self._reads, ops.READ),
            np.array(self._offsets, np.int64),
            np.concatenate(self._operators),
            hazards,
        )
        return NoisyTape(
            self._method,
            arrays,
            size=max(operation[1] for operation in self._operations),
            n_turns=len(self._turns),
            dimension=self._dimension,
            jump_chance=float(-np.expm1(-hazards[-1])),
            row_cycles=_CYCLES_PER_FACTOR * len(self._factors),
            evolution_cycles=self._cycles,
            shot_cycles=_CYCLES_PER_READ * (len(self._reads) + 4) + self._jump_cycles,
        )

    @property
    def _size(self) -> int:
        return 1 << len(self._held) * len(self._sides)

    def _wires(self, qubits: Sequence[int], side: int = 0) -> list[int]:
        return [1 << self._held.index(qubit) * len(self._sides) + side for qubit in qubits]

    def _operate(self, kind: int, first: int, second: int) -> None:
        self._operations.append((kind, self._size, first, second))
        self._cycles += _CYCLES_TO_START + self._size * _CYCLES_BY_KIND.get(kind, _CYCLES_OF_OTHERS)

    def _catch_up(self, qubit: int) -> None:
        """Bring the qubit into the state, and apply what is waiting for it."""
        if qubit not in self._held:
            filled = self._size
            self._held.append(qubit)
            self._operate(ops.GROW, filled, 0)
        start = len(self._factors)
        for step in self._waiting.pop(qubit, ()):
            if isinstance(step, Rotation):
                self._factors.append((step.slot, *_AXES[step.axis]))
            elif isinstance(step, Fixed):
                self._add_constant(*first_column(step))
            elif isinstance(step, Channel) and self._method is Method.DENSITY:
                start = self._turn(qubit, start)
                self._multiply(step.superop, self._wires([qubit]) + self._wires([qubit], 1))
            elif isinstance(step, Channel):
                if (usual := _unravel(step).usual) is not None:
                    self._add_constant(*usual[:, 0] / np.sqrt(np.linalg.det(usual)))
                self._add_site(step, start)
        self._turn(qubit, start)

    def _add_constant(self, a: complex, b: complex) -> None:
        self._factors.append((ops.CONSTANT, a.real, a.imag, b.real, b.imag))

    def _turn(self, qubit: int, start: int) -> int:
        """Apply the factors from ``start`` on, and say where the next turn's will start."""
        if start < len(self._factors):
            for side in self._sides:
                kind = ops.MIRRORED_TURN if side else ops.TURN
                self._operate(kind, self._wires([qubit], side)[0], len(self._turns))
            self._turns.append((start, len(self._factors)))
        return len(self._factors)

    def _multiply(self, matrix: _Matrix, wires: list[int]) -> None:
        offsets, start = _offsets(wires), len(self._entries)
        # Every row needs an entry, even if that is zero, because the kernel writes by entry.
        for row, column in np.argwhere((np.abs(matrix) > 1e-15) | np.eye(len(matrix), dtype=bool)):
            value = matrix[row, column]
            self._entries.append((offsets[row], offsets[column], value.real, value.imag))
        self._operate(ops.MATRIX, sum(wires), len(self._matrices))
        self._matrices.append((start, len(self._entries)))
        self._dimension = max(self._dimension, len(matrix))
        self._cycles += _CYCLES_PER_ENTRY * (len(self._entries) - start) * self._size / len(matrix)

    def _add_site(self, channel: Channel, start: int) -> None:
        """Note a place where the channel may cause a jump."""
        _, chance, jumps = _unravel(channel)
        if not chance:
            return
        wires = self._wires(channel.qubits)
        offsets = _offsets(wires)
        effects = jumps.conj().mT @ jumps
        sees_phases = int(np.abs(np.triu(effects, 1)).max() > 1e-15)
        if (key := jumps.tobytes()) not in self._operators_at:
            self._operators_at[key] = sum(map(len, self._operators))
            self._operators.append(np.stack([jumps, effects], axis=1).ravel())
        where = len(self._operations), self._size, sum(wires), len(self._offsets), len(offsets)
        operators = self._operators_at[key], len(jumps), sees_phases
        self._sites.append((*where, *operators, start, len(self._factors)))
        self._offsets += offsets
        self._chances.append(chance)
        self._dimension = max(self._dimension, len(offsets))
        self._jump_cycles += chance * _CYCLES_PER_JUMP * (self._size + 16)


def _offsets(wires: list[int]) -> list[int]:
    """Where a matrix's amplitudes lie, if its lowest bit is the first wire."""
    offsets = [0]
    for wire in wires:
        offsets += [offset + wire for offset in offsets]
    return offsets


class _Unravelled(NamedTuple):
    """A channel as its ``usual`` unitary, followed with a fixed ``chance`` by a quantum jump.

    ``usual`` is None for the identity. ``jumps`` holds Kraus operators, the likeliest first.
    """

    usual: _Matrix | None
    chance: float
    jumps: _Matrix


def _unravel(channel: Channel) -> _Unravelled:
    """Split a channel into its usual unitary and its jumps."""
    return _unravel_bytes(np.asarray(channel.superop, complex).tobytes(), 2 ** len(channel.qubits))


@lru_cache(maxsize=4096)
def _unravel_bytes(superop: bytes, size: int) -> _Unravelled:
    # The Choi matrix: the sum of |K⟩⟨K| over the Kraus operators K, each flattened by rows.
    by_index = np.frombuffer(superop, complex).reshape(size, size, size, size)
    choi = by_index.transpose(1, 3, 0, 2).reshape(size**2, size**2)
    weights, operators = _spectrum(choi)

    def share_of(unitary: _Matrix) -> float:
        """The most of this unitary that can be taken out of the channel, leaving a channel."""
        overlaps = operators.conj() @ unitary.ravel()
        if np.linalg.norm(overlaps @ operators - unitary.ravel()) > 1e-10:
            return 0.0
        return float(1 / (np.abs(overlaps) ** 2 / weights).sum())

    identity, nearest = np.eye(size, dtype=complex), polar(operators[0].reshape(size, size))[0]
    is_coherent = share_of(nearest) > share_of(identity) + 1e-9
    usual = nearest if is_coherent else identity
    share = share_of(usual)
    weights, operators = _spectrum(choi - share * np.outer(usual, usual.conj()))
    chance = float(weights.sum() / size)
    jumps = (np.sqrt(weights / (chance or 1))[:, None] * operators).reshape(-1, size, size)
    return _Unravelled(usual if is_coherent else None, min(chance, 1.0), jumps @ usual.conj().T)


def _spectrum(choi: _Matrix) -> tuple[NDArray[np.float64], _Matrix]:
    """The eigenvalues that aren't zero, the largest first, and their vectors as rows."""
    # Block by block, so that the operators of common noise stay sparse where eigenvalues repeat.
    # SciPy's connected_components takes far longer on so small a matrix than all the rest does.
    is_linked = np.abs(choi) + np.eye(len(choi)) > _ROUNDING / 100
    block_of = np.linalg.matrix_power(is_linked | is_linked.T, len(choi)).argmax(axis=1)
    weights, vectors = np.zeros(len(choi)), np.zeros(choi.shape, complex)
    for block in set(block_of.tolist()):
        own = np.flatnonzero(block_of == block)
        weights[own], vectors[np.ix_(own, own)] = np.linalg.eigh(choi[np.ix_(own, own)])
    kept = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights > _ROUNDING)]
    return weights[kept], vectors.T[kept]
