"""Fusing a run of rotations into one gate, and taking its derivatives back to their angles.

A gate w - i(xX + yY + zZ) is held as the quaternion (w, x, y, z). Its overall sign is a global
phase, so half angles are taken modulo π.
"""

import math

from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.pointers import Pointer, Record, advance, record_at
from qiskit_qnn.backends.native.tables import CONSTANT, HALF_ANGLE, SUMS, TRIG
from qiskit_qnn.backends.native.vectors import (
    Places,
    Vector,
    any_above,
    differ,
    gather,
    lane,
    pack,
    rounded,
    scatter_add,
    splat,
)

# π in three parts. The first two have at most 30 bits, so their multiples are exact.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_MIDDLE = math.pi - _PI_HIGH
_PI_LOW = math.sin(math.pi)
#: Up to this angle, ``wrap`` takes off multiples of π without losing precision.
LARGE_ANGLE = 2.0**22

# Taylor coefficients, highest first. On ±π/2 the next terms are below 2e-17.
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(10, -1, -1))
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))


@inner
def wrap(angle: Vector) -> tuple[Vector, Vector]:
    """The angle within ±π/2, and how many times π was taken off."""
    multiple = rounded(angle * (1 / math.pi))
    return angle - multiple * _PI_HIGH - multiple * _PI_MIDDLE - multiple * _PI_LOW, multiple


@inner
def cos_sin(wrapped: Vector) -> tuple[Vector, Vector]:
    """The cosine and sine of an angle within ±π/2, by Taylor series."""
    square = wrapped * wrapped
    cosine, sine = splat(_COSINE[0]), splat(_SINE[0])
    for k in range(1, len(_SINE)):
        cosine, sine = cosine * square + _COSINE[k], sine * square + _SINE[k]
    return cosine, sine * wrapped


@inner
def _shrink(angle: float) -> float:
    """Reduce a very large angle modulo π, which the C library does exactly for any double."""
    return math.atan(math.tan(angle)) if abs(angle) > LARGE_ANGLE else angle


@inner
def forget(trig: Pointer, n_turns: int) -> None:
    """Mark the cached cosines and sines as unknown."""
    for index in range(n_turns):
        trig[TRIG * index] = splat(math.nan)


@inner
def prepare(
    operation: Record, turns: Pointer, angles: Pointer, rows: Places, trig: Pointer, cell: Pointer
) -> None:
    """Multiply an operation's rotations into one gate in ``cell``, caching their trigonometry."""
    zero = splat(0.0)
    w, total = splat(1.0), zero
    for k in range(1, HALF_ANGLE):
        cell[k] = zero
    for index in range(operation.first_turn, operation.end_turn):
        turn = record_at(turns, index)
        if turn.slot == CONSTANT:
            half = splat(0.5 * turn.angle)
        else:
            half = 0.5 * gather(advance(angles, turn.slot), rows)
        known = advance(trig, TRIG * index)
        # Rows mostly share their weights, so the last task's cosine and sine often still hold.
        if differ(half, known[0]):
            known[0] = half
            if any_above(half * half, LARGE_ANGLE**2):
                a, b, c, d = lane(half, 0), lane(half, 1), lane(half, 2), lane(half, 3)
                half = pack(_shrink(a), _shrink(b), _shrink(c), _shrink(d))
            known[1] = wrap(half)[0]
            known[2], known[3] = cos_sin(known[1])
        total, cos, sin = total + known[1], known[2], known[3]

        i, j, k = 1 + turn.axis, 1 + turn.second_axis, 1 + turn.third_axis
        w, cell[i] = cos * w - sin * cell[i], cos * cell[i] + sin * w
        cell[j], cell[k] = cos * cell[j] - sin * cell[k], cos * cell[k] + sin * cell[j]
    cell[0], cell[HALF_ANGLE] = w, total


@inner
def add_gradients(
    operation: Record,
    turns: Pointer,
    trig: Pointer,
    cell: Pointer,
    out: Pointer,
    rows: Places,
    live: Vector,
) -> None:
    """Add the derivatives by an operation's angles to ``out``.

    The last rotation's is the overlap along its axis. Rotating the overlaps back gives the rest.
    """
    overlaps = advance(cell, SUMS)
    for index in range(operation.end_turn - 1, operation.first_turn - 1, -1):
        turn = record_at(turns, index)
        if turn.slot != CONSTANT:
            scatter_add(advance(out, turn.slot), rows, 0, live * overlaps[turn.axis])
        half_cos, half_sin = trig[TRIG * index + 2], trig[TRIG * index + 3]
        cos, sin = half_cos * half_cos - half_sin * half_sin, 2.0 * half_cos * half_sin
        second, third = overlaps[turn.second_axis], overlaps[turn.third_axis]
        overlaps[turn.second_axis] = cos * second + sin * third
        overlaps[turn.third_axis] = cos * third - sin * second
