"""A tape's operations: their records, and the compiled loops that apply them.

The loops work on four states at once, one in each lane. Amplitude i is
``state[2 * i] + 1j * state[2 * i + 1]``, and a wire is a bit of i. A quantum jump falls in one
shot alone, so it works on one lane.
"""

import math

import numpy as np

from qiskit_qnn.backends.native.instructions import (
    LANES,
    Pointer,
    Record,
    Vector,
    advance,
    record_at,
    splat,
)
from qiskit_qnn.backends.native.jit import inner

#: An operation's kinds. MIRRORED_TURN applies a turn's complex conjugate, for a density matrix.
GROW, TURN, MIRRORED_TURN, CX, CZ, MATRIX, MEASURE, END = range(8)
#: In place of a factor's slot, and of a qubit's bit.
CONSTANT = UNREAD = -1


def _record(integers: str, doubles: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(n, "f8") for n in doubles.split()]
    return np.dtype(fields, align=True)


#: An operation on a state of ``size`` amplitudes. ``first`` and ``second`` are the two wires of CX
#: or CZ. For a turn (a fused one-qubit gate), a matrix or a measurement, they are its wires and its
#: number. Wires are always given as a mask of their bits in an amplitude's index.
OPERATION = _record("kind size first second")
#: A gate of SU(2) is held as the first column (a, b) of its matrix. A rotation's is
#: (cos(t/2), 0) + sin(t/2)·(a, b), with t read from ``slot``.
FACTOR = _record("slot", "a_real a_imag b_real b_imag")
#: A range of factors, whose product is a turn, or of the entries of a matrix.
SPAN = _record("start end")
#: ``row`` and ``column`` are offsets from the amplitude that has 0 on all the matrix's wires.
ENTRY = _record("row column", "real imag")
#: A place where a jump may fall, just before ``operation``. The jump belongs after the factors
#: from ``start`` to ``end``, which a later turn applies. ``offsets`` and ``operators`` say where
#: its ``dimension`` offsets and its ``count`` Kraus operators K begin, each followed by K†K.
#: ``sees_phases`` is 0 if every K†K is diagonal.
SITE = _record("operation size wires offsets dimension operators count sees_phases start end")
#: A qubit's wire when it is read, its bit among the outcomes, and its chances of being misread.
READ = _record("wire bit", "misread_0 misread_1")

#: A gate of SU(2) in each lane: the real and imaginary parts of its first column (a, b).
_Su2 = tuple[Vector, Vector, Vector, Vector]


@inner
def _skipping(index: int, wires: int) -> int:
    """The next index that has 0 on these wires."""
    return ((index | wires) + 1) & ~wires


@inner
def clear(state: Pointer, start: int, end: int) -> None:
    for index in range(2 * start, 2 * end):
        state[index] = splat(0.0)


@inner
def turned(turn: _Su2, xr: Vector, xi: Vector, yr: Vector, yi: Vector) -> _Su2:
    """The gate [[a, -b*], [b, a*]] times the column (x, y). Floats do as well as vectors."""
    ar, ai, br, bi = turn
    return (
        ar * xr - ai * xi - br * yr - bi * yi,
        ar * xi + ai * xr - br * yi + bi * yr,
        br * xr - bi * xi + ar * yr + ai * yi,
        br * xi + bi * xr + ar * yi - ai * yr,
    )


@inner
def apply_turn(state: Pointer, size: int, wire: int, turn: _Su2) -> None:
    index = 0
    while index < size:
        x, y = advance(state, 2 * index), advance(state, 2 * (index + wire))
        x[0], x[1], y[0], y[1] = turned(turn, x[0], x[1], y[0], y[1])
        index = _skipping(index, wire)


@inner
def apply_cx(state: Pointer, size: int, control: int, target: int) -> None:
    index = 0
    while index < size:
        x, y = advance(state, 2 * (index + control)), advance(state, 2 * (index + control + target))
        x[0], x[1], y[0], y[1] = y[0], y[1], x[0], x[1]
        index = _skipping(index, control | target)


@inner
def apply_cz(state: Pointer, size: int, wires: int) -> None:
    index = 0
    while index < size:
        x = advance(state, 2 * (index + wires))
        x[0], x[1] = x[0] * -1.0, x[1] * -1.0
        index = _skipping(index, wires)


@inner
def apply_matrix(
    state: Pointer, size: int, wires: int, entries: Pointer, span: Record, sums: Pointer
) -> None:
    """Apply one sparse matrix in every lane. Its entries come row by row, and no row is empty."""
    index = 0
    while index < size:
        group = advance(state, 2 * index)
        row, real, imag, done = 0, splat(0.0), splat(0.0), 0
        for at in range(span.start, span.end):
            entry = record_at(entries, at)
            if entry.row != row:
                sums[done], sums[done + 1] = real, imag
                row, real, imag, done = entry.row, splat(0.0), splat(0.0), done + 2
            x = advance(group, 2 * entry.column)
            real = real + x[0] * entry.real - x[1] * entry.imag
            imag = imag + x[1] * entry.real + x[0] * entry.imag
        sums[done], sums[done + 1] = real, imag
        row, done = -1, 0
        for at in range(span.start, span.end):
            if record_at(entries, at).row != row:
                row = record_at(entries, at).row
                group[2 * row], group[2 * row + 1] = sums[done], sums[done + 1]
                done += 2
        index = _skipping(index, wires)


@inner
def weigh(state: Pointer, size: int, wire: int) -> tuple[Vector, Vector]:
    """The probabilities of 0 and of 1 on a wire."""
    zero, one, index = splat(0.0), splat(0.0), 0
    while index < size:
        x, y = advance(state, 2 * index), advance(state, 2 * (index + wire))
        zero, one = zero + (x[0] * x[0] + x[1] * x[1]), one + (y[0] * y[0] + y[1] * y[1])
        index = _skipping(index, wire)
    return zero, one


@inner
def collapse(state: Pointer, size: int, wire: int, of_zero: Vector, of_one: Vector) -> None:
    """Take a wire out of the state, keeping these multiples of its two halves."""
    index = 0
    for kept in range(size // 2):
        x, y = advance(state, 2 * index), advance(state, 2 * (index + wire))
        real, imag = x[0] * of_zero + y[0] * of_one, x[1] * of_zero + y[1] * of_one
        state[2 * kept], state[2 * kept + 1] = real, imag
        index = _skipping(index, wire)


@inner
def accumulate(state: Pointer, size: int, is_density: bool) -> int:
    """Overwrite the state with its outcomes' cumulative chances, and count the outcomes."""
    # A density matrix's diagonal has each even wire equal to the odd wire above it.
    odd_wires = 0x2AAAAAAAAAAAAAAA if is_density else 0
    total, index, outcome = splat(0.0), 0, 0
    while index < size:
        if is_density:
            total = total + state[2 * 3 * index]
        else:
            x = advance(state, 2 * index)
            total = total + (x[0] * x[0] + x[1] * x[1])
        state[outcome] = total
        index, outcome = _skipping(index, odd_wires), outcome + 1
    return outcome


@inner
def jump(
    lane: Pointer,
    site: Record,
    factors: Pointer,
    angles: Pointer,
    offsets: Pointer,
    operators: Pointer,
    chance: float,
    scratch: Pointer,
) -> None:
    """Apply one of the site's Kraus operators to the state whose first double is at ``lane``."""
    offsets, operators = advance(offsets, site.offsets), advance(operators, site.operators)
    ar, ai, br, bi = _earlier_factors(site, factors, angles)
    if site.start < site.end:
        _turn_lane(lane, site, (ar, ai, br, bi))
    _reduce(lane, site, offsets, scratch)
    chosen, weight = _choose(site, operators, scratch, chance)
    _multiply(lane, site, offsets, advance(operators, chosen), 1 / math.sqrt(weight), scratch)
    if site.start < site.end:  # The whole turn follows, so its first part is undone.
        _turn_lane(lane, site, (ar, -ai, -br, -bi))


@inner
def _amplitude(lane: Pointer, index: int) -> complex:
    return complex(lane[2 * LANES * index], lane[(2 * index + 1) * LANES])


@inner
def _earlier_factors(
    site: Record, factors: Pointer, angles: Pointer
) -> tuple[float, float, float, float]:
    """The product of the gates that come before the jump, but haven't been applied yet."""
    ar, ai, br, bi = 1.0, 0.0, 0.0, 0.0
    for index in range(site.start, site.end):
        f = record_at(factors, index)
        cosine, sine = 0.0, 1.0
        if f.slot != CONSTANT:
            cosine, sine = math.cos(angles[f.slot] / 2), math.sin(angles[f.slot] / 2)
        factor = cosine + sine * f.a_real, sine * f.a_imag, sine * f.b_real, sine * f.b_imag
        ar, ai, br, bi = turned(factor, ar, ai, br, bi)
    return ar, ai, br, bi


@inner
def _turn_lane(lane: Pointer, site: Record, turn: tuple[float, float, float, float]) -> None:
    index = 0
    while index < site.size:
        x, y = advance(lane, 2 * LANES * index), advance(lane, 2 * LANES * (index + site.wires))
        x[0], x[LANES], y[0], y[LANES] = turned(turn, x[0], x[LANES], y[0], y[LANES])
        index = _skipping(index, site.wires)


@inner
def _reduce(lane: Pointer, site: Record, offsets: Pointer, density: Pointer) -> None:
    """Write the reduced density matrix of the site's wires, or its diagonal if that will do."""
    n = site.dimension
    for row in range(n):
        for column in range(row + 1):
            total, index = 0j, 0
            while index < site.size and (row == column or site.sees_phases):
                bra = _amplitude(lane, index + offsets[column]).conjugate()
                total += _amplitude(lane, index + offsets[row]) * bra
                index = _skipping(index, site.wires)
            density[row * n + column], density[column * n + row] = total, total.conjugate()


@inner
def _choose(site: Record, operators: Pointer, density: Pointer, chance: float) -> tuple[int, float]:
    """Draw a Kraus operator by its weight in this state. Give its place, and that weight."""
    n, chosen, chosen_weight = site.dimension, 0, 0.0
    for start in range(0, 2 * site.count * n * n, 2 * n * n):
        weight, effect = 0.0, advance(operators, start + n * n)
        for k in range(n * n):
            weight += effect[k].real * density[k].real + effect[k].imag * density[k].imag
        if weight > 0:
            chosen, chosen_weight = start, weight
        chance -= weight
        if chance < 0:
            break
    return chosen, chosen_weight


@inner
def _multiply(
    lane: Pointer, site: Record, offsets: Pointer, matrix: Pointer, scale: float, old: Pointer
) -> None:
    n, index = site.dimension, 0
    while index < site.size:
        for column in range(n):
            old[column] = _amplitude(lane, index + offsets[column])
        for row in range(n):
            total = 0j
            for column in range(n):
                if matrix[row * n + column] != 0:
                    total += matrix[row * n + column] * old[column]
            x = advance(lane, 2 * LANES * (index + offsets[row]))
            x[0], x[LANES] = scale * total.real, scale * total.imag
        index = _skipping(index, site.wires)
