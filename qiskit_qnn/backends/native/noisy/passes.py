"""Passes over four states at once, one in each lane.

Amplitude i is ``state[2 * i] + 1j * state[2 * i + 1]``. A wire is its bit in i, and ``skipping``
walks the amplitudes that have 0 on some wires.
"""

from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.pointers import Pointer, Record, advance, record_at
from qiskit_qnn.backends.native.vectors import Vector, splat

#: A gate of SU(2) in each lane: the real and imaginary parts of its first column (a, b).
Su2 = tuple[Vector, Vector, Vector, Vector]


@inner
def skipping(index: int, wires: int) -> int:
    """The next index that has 0 on these wires."""
    return ((index | wires) + 1) & ~wires


@inner
def clear(state: Pointer, start: int, end: int) -> None:
    for index in range(2 * start, 2 * end):
        state[index] = splat(0.0)


@inner
def turned(turn: Su2, xr: Vector, xi: Vector, yr: Vector, yi: Vector) -> Su2:
    """The gate [[a, -b*], [b, a*]] times the column (x, y). Floats do as well as vectors."""
    ar, ai, br, bi = turn
    return (
        ar * xr - ai * xi - br * yr - bi * yi,
        ar * xi + ai * xr - br * yi + bi * yr,
        br * xr - bi * xi + ar * yr + ai * yi,
        br * xi + bi * xr + ar * yi - ai * yr,
    )


@inner
def apply_turn(state: Pointer, size: int, wire: int, turn: Su2) -> None:
    index = 0
    while index < size:
        x, y = advance(state, 2 * index), advance(state, 2 * (index + wire))
        x[0], x[1], y[0], y[1] = turned(turn, x[0], x[1], y[0], y[1])
        index = skipping(index, wire)


@inner
def apply_cx(state: Pointer, size: int, control: int, target: int) -> None:
    index = 0
    while index < size:
        x, y = advance(state, 2 * (index + control)), advance(state, 2 * (index + control + target))
        x[0], x[1], y[0], y[1] = y[0], y[1], x[0], x[1]
        index = skipping(index, control | target)


@inner
def apply_cz(state: Pointer, size: int, wires: int) -> None:
    index = 0
    while index < size:
        x = advance(state, 2 * (index + wires))
        x[0], x[1] = x[0] * -1.0, x[1] * -1.0
        index = skipping(index, wires)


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
        index = skipping(index, wires)


@inner
def weigh(state: Pointer, size: int, wire: int) -> tuple[Vector, Vector]:
    """The probabilities of 0 and of 1 on a wire."""
    zero, one, index = splat(0.0), splat(0.0), 0
    while index < size:
        x, y = advance(state, 2 * index), advance(state, 2 * (index + wire))
        zero, one = zero + (x[0] * x[0] + x[1] * x[1]), one + (y[0] * y[0] + y[1] * y[1])
        index = skipping(index, wire)
    return zero, one


@inner
def collapse(state: Pointer, size: int, wire: int, of_zero: Vector, of_one: Vector) -> None:
    """Take a wire out of the state, keeping these multiples of its two halves."""
    index = 0
    for kept in range(size // 2):
        x, y = advance(state, 2 * index), advance(state, 2 * (index + wire))
        real, imag = x[0] * of_zero + y[0] * of_one, x[1] * of_zero + y[1] * of_one
        state[2 * kept], state[2 * kept + 1] = real, imag
        index = skipping(index, wire)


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
        index, outcome = skipping(index, odd_wires), outcome + 1
    return outcome
