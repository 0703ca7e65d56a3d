"""Applying one operation to a block of amplitudes, and undoing it to find its derivatives.

``state`` is |ψ⟩ and ``adjoint`` is |λ⟩, the terms weighted by their cotangents and applied to it.
A rotation about P has the derivative Im⟨λ|P|ψ⟩, here called an overlap. ``origins`` says where each
lane's block starts in the whole state, which can only change signs.

A run of rotations is fused into one gate w - i(xX + yY + zZ), held as the quaternion (w, x, y, z).
Its overall sign is a global phase, so half angles are taken modulo π.
"""

import math

from qiskit_qnn.backends.native.frame import CONSTANT
from qiskit_qnn.backends.native.instructions import (
    LARGE_ANGLE,
    Line,
    Places,
    Pointer,
    Record,
    Vector,
    advance,
    any_above,
    cos_sin,
    differ,
    difference_of_halves,
    gather,
    lane,
    line_at,
    pack,
    plus_minus,
    record_at,
    rounded,
    scatter_add,
    set_line,
    signs,
    splat,
    stride,
    sum_of_halves,
    swapped,
    twice,
    wrap,
)
from qiskit_qnn.backends.native.jit import inner

#: An operation's cell is its scratch vectors: its quaternion, three running sums, its half angle.
CELL, SUMS, _HALF_ANGLE = 8, 4, 7
#: A turn's scratch vectors: the latest half angle, that angle wrapped, its cosine and its sine.
TRIG = 4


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
    """Clear the sums in an operation's ``cell``, and bring its gate up to date for these rows.

    Rows mostly share their weights, so the last task's sines, and its whole gate, often still hold.
    """
    cell[SUMS] = cell[SUMS + 1] = cell[SUMS + 2] = splat(0.0)
    is_stale = operation.first_turn == operation.end_turn
    for index in range(operation.first_turn, operation.end_turn):
        turn = record_at(turns, index)
        if turn.slot == CONSTANT:
            half = splat(0.5 * turn.angle)
        else:
            half = 0.5 * gather(advance(angles, turn.slot), rows)
        known = advance(trig, TRIG * index)
        if differ(half, known[0]):
            known[0], is_stale = half, True
            if any_above(half * half, LARGE_ANGLE * LARGE_ANGLE):
                a, b, c, d = lane(half, 0), lane(half, 1), lane(half, 2), lane(half, 3)
                half = pack(_shrink(a), _shrink(b), _shrink(c), _shrink(d))
            known[1] = wrap(half)[0]
            known[2], known[3] = cos_sin(known[1])
    if is_stale:
        _fuse(operation, turns, trig, cell)


@inner
def _fuse(operation: Record, turns: Pointer, trig: Pointer, cell: Pointer) -> None:
    """Multiply an operation's rotations into one gate in ``cell``."""
    w = splat(1.0)
    cell[1] = cell[2] = cell[3] = total = splat(0.0)
    for index in range(operation.first_turn, operation.end_turn):
        turn, known = record_at(turns, index), advance(trig, TRIG * index)
        total, cos, sin = total + known[1], known[2], known[3]
        i, j, k = 1 + turn.axis, 1 + turn.second_axis, 1 + turn.third_axis
        w, cell[i] = cos * w - sin * cell[i], cos * cell[i] + sin * w
        cell[j], cell[k] = cos * cell[j] - sin * cell[k], cos * cell[k] + sin * cell[j]
    cell[0], cell[_HALF_ANGLE] = w, total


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


@inner
def _rotate(
    block: Pointer, i: int, j: int, a: Line, b: Line, w: Line, x: Line, y: Line, z: Line
) -> None:
    """Write the amplitudes ``a`` and ``b`` to positions ``i`` and ``j``, with a gate applied."""
    set_line(block, i, w * a + z * swapped(a) - y * b + x * swapped(b))
    set_line(block, j, w * b - z * swapped(b) + y * a + x * swapped(a))


@inner
def apply_gate(gate: Record, cell: Pointer, origins: Places, state: Pointer) -> None:
    """Apply the fused one-qubit gate in ``cell`` to a block."""
    x_sign, z_sign = gate.sign * signs(origins, gate.sign_mask), signs(origins, gate.z_mask)
    w, x, y, z = cell[0], x_sign * cell[1], x_sign * z_sign * cell[2], z_sign * cell[3]
    partner = gate.partner
    for half in range(gate.halves):
        i = half * gate.odd
        for count in range(1, gate.count + 1):
            j = i ^ partner
            a, b = line_at(state, i), line_at(state, j)
            _rotate(state, i, j, a, b, twice(w), plus_minus(x), twice(y), plus_minus(z))
            i ^= stride(gate, count)
        x, y = -1.0 * x, -1.0 * y


@inner
def undo_gate(
    gate: Record, cell: Pointer, origins: Places, state: Pointer, adjoint: Pointer
) -> None:
    """Add the gate's three overlaps to its cell, and undo it on the state and the adjoint."""
    x_sign, z_sign = gate.sign * signs(origins, gate.sign_mask), signs(origins, gate.z_mask)
    partner, is_undone = gate.partner, gate.is_undone
    for half in range(gate.halves):
        y_sign = x_sign * z_sign
        # Negating w gives minus the inverse, and that sign cancels between the two vectors.
        w, y = twice(-1.0 * cell[0]), twice(y_sign * cell[2])
        x, z = plus_minus(x_sign * cell[1]), plus_minus(z_sign * cell[3])
        along_x = along_y = along_z = twice(splat(0.0))
        i = half * gate.odd
        for count in range(1, gate.count + 1):
            j = i ^ partner
            a, b = line_at(state, i), line_at(state, j)
            c, d = line_at(adjoint, i), line_at(adjoint, j)
            along_x = along_x + (c * swapped(b) + d * swapped(a))
            along_y = along_y + (d * a - c * b)
            along_z = along_z + (c * swapped(a) - d * swapped(b))
            if is_undone:
                _rotate(state, i, j, a, b, w, x, y, z)
                _rotate(adjoint, i, j, c, d, w, x, y, z)
            i ^= stride(gate, count)
        cell[SUMS] = cell[SUMS] + x_sign * difference_of_halves(along_x)
        cell[SUMS + 1] = cell[SUMS + 1] + y_sign * sum_of_halves(along_y)
        cell[SUMS + 2] = cell[SUMS + 2] + z_sign * difference_of_halves(along_z)
        x_sign = -1.0 * x_sign


@inner
def _shift_phase(block: Pointer, i: int, cos: Vector, sin: Vector) -> None:
    amplitude = line_at(block, i)
    set_line(block, i, twice(cos) * amplitude + plus_minus(sin) * swapped(amplitude))


@inner
def apply_phase(phase: Record, cell: Pointer, origins: Places, state: Pointer) -> None:
    """Apply a rotation about a string of Zs to a block."""
    cos, sin = cell[0], signs(origins, phase.z_mask) * cell[3]
    for half in range(phase.halves):
        i = half * phase.odd
        for count in range(1, phase.count + 1):
            _shift_phase(state, i, cos, sin)
            i ^= stride(phase, count)
        sin = -1.0 * sin


@inner
def undo_phase(
    phase: Record, cell: Pointer, origins: Places, state: Pointer, adjoint: Pointer
) -> None:
    """Add the phase's overlap to its cell, and undo it on the state and the adjoint."""
    sign = signs(origins, phase.z_mask)
    for half in range(phase.halves):
        cos, sin, overlap = cell[0], -1.0 * sign * cell[3], twice(splat(0.0))
        i = half * phase.odd
        for count in range(1, phase.count + 1):
            overlap = overlap + line_at(adjoint, i) * swapped(line_at(state, i))
            _shift_phase(state, i, cos, sin)
            _shift_phase(adjoint, i, cos, sin)
            i ^= stride(phase, count)
        cell[SUMS + 2] = cell[SUMS + 2] + sign * difference_of_halves(overlap)
        sign = -1.0 * sign


@inner
def _walsh_hadamard(table: Pointer, size: int) -> None:
    gap = 1
    while gap < size:
        i = 0
        while i < size:
            low, high = table[i], table[i + gap]
            table[i], table[i + gap] = low + high, low - high
            i = (i + gap + 1) & ~gap
        gap *= 2


@inner
def sweep_phase_run(
    phases: Pointer,
    cells: Pointer,
    origins: Places,
    state: Pointer,
    adjoint: Pointer,
    table: Pointer,
    direction: float,
) -> None:
    """Apply many phases at once, or with direction -1 undo them.

    Each amplitude's total angle is a Walsh–Hadamard transform of the phases' angles, and the
    phases' overlaps are the same transform of the amplitudes' overlaps.
    """
    first, undo = record_at(phases, 0), direction < 0
    run, size = first.run, first.size // 2
    if undo:
        for i in range(size):
            table[i] = adjoint[2 * i] * state[2 * i + 1] - adjoint[2 * i + 1] * state[2 * i]
        _walsh_hadamard(table, size)
        for k in range(run):
            phase, at = record_at(phases, k), CELL * k + SUMS + 2
            cells[at] = cells[at] + signs(origins, phase.z_mask) * table[phase.column]
    for i in range(size):
        table[i] = splat(0.0)
    for k in range(run):
        phase = record_at(phases, k)
        angle = signs(origins, phase.z_mask) * cells[CELL * k + _HALF_ANGLE]
        table[phase.column] = table[phase.column] + direction * angle
    _walsh_hadamard(table, size)
    for i in range(size):
        wrapped, multiple = wrap(table[i])
        cos, sin = cos_sin(wrapped)
        odd = multiple - 2.0 * rounded(0.5 * multiple)
        sign = 1.0 - 2.0 * odd * odd
        _shift_phase(state, 2 * i, sign * cos, sign * sin)
        if undo:
            _shift_phase(adjoint, 2 * i, sign * cos, sign * sin)


@inner
def measure_term(term: Record, cell: Pointer, origins: Places, state: Pointer) -> None:
    """Add the block's part of a term's expectation value to the term's cell."""
    sign = term.sign * signs(origins, term.sign_mask)
    partner, is_imaginary = term.partner & -2, term.partner & 1
    for half in range(term.halves):
        total = next_total = twice(splat(0.0))
        i = half * term.odd
        for count in range(1, term.count + 1):
            other = line_at(state, i ^ partner)
            product = line_at(state, i) * (swapped(other) if is_imaginary else other)
            # The sums take turns, so that neither waits for its last addition.
            total, next_total = next_total, total + product
            i ^= stride(term, count)
        total = total + next_total
        value = difference_of_halves(total) if is_imaginary else sum_of_halves(total)
        cell[SUMS] = cell[SUMS] + sign * value
        sign = -1.0 * sign


@inner
def add_term(
    term: Record, weight: Vector, origins: Places, state: Pointer, adjoint: Pointer
) -> None:
    """Add ``weight`` × the term × the state to the adjoint."""
    weight = term.sign * signs(origins, term.sign_mask) * weight
    partner, is_imaginary = term.partner & -2, term.partner & 1
    for half in range(term.halves):
        factor = swapped(plus_minus(weight)) if is_imaginary else twice(weight)
        i = half * term.odd
        for count in range(1, term.count + 1):
            amplitude, j = line_at(state, i), i ^ partner
            amplitude = swapped(amplitude) if is_imaginary else amplitude
            set_line(adjoint, j, line_at(adjoint, j) + factor * amplitude)
            i ^= stride(term, count)
        weight = -1.0 * weight
