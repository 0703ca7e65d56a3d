"""The directions in which a circuit is shifted, and how they add up to its slots' derivatives.

The plain rule shifts each slot. But a run of rotations on one qubit is one element of SU(2),
however long it is, so it can only change in three directions, and only two of them matter on |0⟩
or before a measurement. Write the run as a unit quaternion U. A quarter turn about an axis e after
it gives (U ± eU)/√2, which the run's own slots can express, and measures the derivative along eU.
These three directions are orthonormal, and a slot's own direction is a unit vector among them. So
the slot's derivative is a sum of theirs that has no more shot noise than any one of them.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.circuits.program import Program, Rotation, qubits_of

_SIGNS = np.array([1.0, -1.0])
# _AFTER[axis] @ q is the product e·q, and _BEFORE[axis] @ q is q·e, for q = (w, x, y, z).
_AFTER = np.array(
    [
        [[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, -1], [0, 0, 1, 0]],
        [[0, 0, -1, 0], [0, 0, 0, 1], [1, 0, 0, 0], [0, -1, 0, 0]],
        [[0, 0, 0, -1], [0, 0, -1, 0], [0, 1, 0, 0], [1, 0, 0, 0]],
    ],
    dtype=float,
)
_BEFORE = _AFTER.copy()
_BEFORE[:, 1:, 1:] *= -1


@dataclass(frozen=True)
class Directions(ABC):
    """Runs of rotations that have one shape, and so are shifted by the same array operations.

    ``slots`` is (runs, length). ``cones`` is (runs, directions, terms), and False where the term
    can't change along the direction.
    """

    slots: Ints
    cones: Bools

    @abstractmethod
    def shift(self, angles: Floats) -> tuple[Floats, Floats]:
        """From the (length, n) angles of n such runs, the shifted angles and the factors.

        The angles are (length, directions, 2, n), for the shifts up and down. The factors are
        (length, directions, n): how much of each direction a slot's derivative holds.
        """


class _SingleSlots(Directions):
    def shift(self, angles: Floats) -> tuple[Floats, Floats]:
        return angles[:, None, None] + np.pi / 2 * _SIGNS[:, None], np.ones(angles.shape)[:, None]


@dataclass(frozen=True)
class _WholeRuns(Directions):
    axes: tuple[int, ...]
    starts_from_zero: bool

    def shift(self, angles: Floats) -> tuple[Floats, Floats]:
        run, by_slot = _multiply(self.axes, angles)
        directions = (_BEFORE[:2] if self.starts_from_zero else _AFTER) @ run
        wanted = run[:, None, None] + directions.swapaxes(0, 1)[:, :, None] * _SIGNS[:, None]
        places = _euler_places(self.axes)
        shifted = np.zeros((len(self.axes), *wanted.shape[1:]))
        shifted[places] = _euler_angles(wanted, *(self.axes[place] for place in places))
        return shifted, np.einsum("sqn,dqn->sdn", by_slot, directions)


def choose_directions(program: Program, moves: Bools) -> list[Directions]:
    """Directions that give every trainable slot's derivatives. ``moves`` is ``slots_in_cones``.

    A run is shifted as a whole where that takes fewer shifts for some term, and more for none.
    """
    trainable = np.isin(np.arange(program.n_slots), program.trainable)
    single = trainable.copy()
    by_shape = defaultdict(list)
    for run, is_first, is_last in _runs(program) if program.groups_shifts else ():
        axes = tuple("xyz".index(gate.axis) for gate in run)
        if len(_euler_places(axes)) < 3:
            continue
        slots = [gate.slot for gate in run]
        cones = np.tile(moves[slots].any(axis=0), (2 if is_first else 3, 1))
        if not is_first:
            cones[axes[-1]] = moves[slots[-1]]
            if is_last:  # A turn about the axis that is measured changes nothing.
                letters = np.array([term[run[0].qubit] for term in program.terms])
                cones &= letters != np.array([["X"], ["Y"], ["Z"]])
        saved = moves[slots][trainable[slots]].sum(axis=0) - cones.sum(axis=0)
        if saved.min() >= 0 and saved.any():
            by_shape[axes, is_first].append((slots, cones))
            single[slots] = False

    chosen: list[Directions] = [_SingleSlots(np.flatnonzero(single)[:, None], moves[single, None])]
    for shape, runs in by_shape.items():
        all_slots, all_cones = zip(*runs, strict=True)
        chosen.append(_WholeRuns(np.array(all_slots), np.array(all_cones), *shape))
    return chosen


def _runs(program: Program) -> list[tuple[list[Rotation], bool, bool]]:
    """Each unbroken run of rotations, and whether it starts from |0⟩ and is its qubit's last."""
    by_qubit = defaultdict(list)
    for gate in program.gates:
        for qubit in qubits_of(gate):
            by_qubit[qubit].append(gate)
    runs = []
    for qubit, gates in by_qubit.items():
        for _, alike in groupby(gates, key=type):
            if run := [gate for gate in alike if isinstance(gate, Rotation)]:
                is_first = run[0] is gates[0] and qubit >= program.loaded
                runs.append((run, is_first, run[-1] is gates[-1]))
    return runs


def _euler_places(axes: tuple[int, ...]) -> list[int]:
    """The first three places at which the axis changes. Three such can make any one-qubit gate."""
    return [place for place, axis in enumerate(axes) if not place or axis != axes[place - 1]][:3]


def _multiply(axes: tuple[int, ...], angles: Floats) -> tuple[Floats, Floats]:
    """The (4, n) quaternions of n runs, and the (length, 4, n) directions of their slots."""
    cosines, sines = np.cos(angles / 2), np.sin(angles / 2)
    products = np.zeros((1 + len(axes), 4, angles.shape[1]))
    products[0, 0] = 1
    for place, axis in enumerate(axes):
        so_far = products[: 1 + place]
        so_far[:] = cosines[place] * so_far + sines[place] * (_AFTER[axis] @ so_far)
        products[1 + place] = _AFTER[axis] @ products[0]
    return products[0], products[1:]


def _euler_angles(
    quaternions: Floats, first: int, second: int, third: int
) -> tuple[Floats, Floats, Floats]:
    """The angles about three axes that make each of (4, ...) quaternions, whatever its norm.

    This is Bernardes and Viollet's method (2022). SciPy's rounds off near gimbal lock.
    """
    other = 3 - first - second
    handedness = 1 if (second - first) % 3 == 1 else -1
    a, b, c, d = (quaternions[index] for index in (0, 1 + first, 1 + second, 1 + other))
    d = handedness * d
    if third != first:
        a, b, c, d = a - c, b + d, c + a, d - b
    tilt = 2 * np.arctan2(np.sqrt(c * c + d * d), np.sqrt(a * a + b * b))
    half_sum, half_difference = np.arctan2(b, a), np.arctan2(d, c)
    last = half_sum + half_difference
    if third != first:
        tilt, last = tilt - np.pi / 2, handedness * last
    return half_sum - half_difference, tilt, last
