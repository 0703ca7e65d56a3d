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
    Places,
    Pointer,
    Record,
    Vector,
    advance,
    any_above,
    cos_sin,
    differ,
    gather,
    lane,
    pack,
    record_at,
    rounded,
    scatter_add,
    signs,
    splat,
    stride,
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
    """Multiply an operation's rotations into one gate in ``cell``, caching their trigonometry."""
    zero = splat(0.0)
    w, total = splat(1.0), zero
    for k in range(1, _HALF_ANGLE):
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
def _rotate(block: Pointer, i: int, j: int, w: Vector, x: Vector, y: Vector, z: Vector) -> None:
    a_re, a_im, b_re, b_im = block[i], block[i + 1], block[j], block[j + 1]
    block[i] = w * a_re + z * a_im - y * b_re + x * b_im
    block[i + 1] = w * a_im - z * a_re - y * b_im - x * b_re
    block[j] = w * b_re - z * b_im + y * a_re + x * a_im
    block[j + 1] = w * b_im + z * b_re + y * a_im - x * a_re


@inner
def apply_gate(gate: Record, cell: Pointer, origins: Places, state: Pointer) -> None:
    """Apply the fused one-qubit gate in ``cell`` to a block."""
    x_sign, z_sign = gate.sign * signs(origins, gate.sign_mask), signs(origins, gate.z_mask)
    w, x, y, z = cell[0], x_sign * cell[1], x_sign * z_sign * cell[2], z_sign * cell[3]
    partner = gate.partner
    for half in range(gate.halves):
        i = half * gate.odd
        for count in range(1, gate.count + 1):
            _rotate(state, i, i ^ partner, w, x, y, z)
            i ^= stride(gate, count)
        x, y = -1.0 * x, -1.0 * y


@inner
def undo_gate(
    gate: Record, cell: Pointer, origins: Places, state: Pointer, adjoint: Pointer
) -> None:
    """Add the gate's three overlaps to its cell, and undo it on the state and the adjoint."""
    x_sign, z_sign = gate.sign * signs(origins, gate.sign_mask), signs(origins, gate.z_mask)
    partner = gate.partner
    for half in range(gate.halves):
        y_sign = x_sign * z_sign
        # Negating w gives minus the inverse, and that sign cancels between the two vectors.
        w, x, y, z = -1.0 * cell[0], x_sign * cell[1], y_sign * cell[2], z_sign * cell[3]
        along_x = along_y = along_z = splat(0.0)
        i = half * gate.odd
        for count in range(1, gate.count + 1):
            j = i ^ partner
            a_re, a_im, b_re, b_im = state[i], state[i + 1], state[j], state[j + 1]
            c_re, c_im, d_re, d_im = adjoint[i], adjoint[i + 1], adjoint[j], adjoint[j + 1]
            along_x = along_x + c_re * b_im - c_im * b_re + d_re * a_im - d_im * a_re
            along_y = along_y - c_re * b_re - c_im * b_im + d_re * a_re + d_im * a_im
            along_z = along_z + c_re * a_im - c_im * a_re - d_re * b_im + d_im * b_re
            _rotate(state, i, j, w, x, y, z)
            _rotate(adjoint, i, j, w, x, y, z)
            i ^= stride(gate, count)
        cell[SUMS] = cell[SUMS] + x_sign * along_x
        cell[SUMS + 1] = cell[SUMS + 1] + y_sign * along_y
        cell[SUMS + 2] = cell[SUMS + 2] + z_sign * along_z
        x_sign = -1.0 * x_sign


@inner
def _shift_phase(block: Pointer, i: int, cos: Vector, sin: Vector) -> None:
    real, imaginary = block[i], block[i + 1]
    block[i], block[i + 1] = cos * real + sin * imaginary, cos * imaginary - sin * real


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
        cos, sin, overlap = cell[0], -1.0 * sign * cell[3], splat(0.0)
        i = half * phase.odd
        for count in range(1, phase.count + 1):
            overlap = overlap + (adjoint[i] * state[i + 1] - adjoint[i + 1] * state[i])
            _shift_phase(state, i, cos, sin)
            _shift_phase(adjoint, i, cos, sin)
            i ^= stride(phase, count)
        cell[SUMS + 2] = cell[SUMS + 2] + sign * overlap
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
    sign, partner = term.sign * signs(origins, term.sign_mask), term.partner
    imaginary_sign = 1.0 - 2.0 * (partner & 1)
    for half in range(term.halves):
        real = imaginary = next_real = next_imaginary = splat(0.0)
        i = half * term.odd
        for count in range(1, term.count + 1):
            # The sums take turns, so that none waits for its last addition.
            real, next_real = next_real, real + state[i] * state[i ^ partner]
            product = state[i + 1] * state[i ^ partner ^ 1]
            imaginary, next_imaginary = next_imaginary, imaginary + product
            i ^= stride(term, count)
        total = real + next_real + imaginary_sign * (imaginary + next_imaginary)
        cell[SUMS] = cell[SUMS] + sign * total
        sign = -1.0 * sign


@inner
def add_term(
    term: Record, weight: Vector, origins: Places, state: Pointer, adjoint: Pointer
) -> None:
    """Add ``weight`` × the term × the state to the adjoint."""
    weight, partner = term.sign * signs(origins, term.sign_mask) * weight, term.partner
    for half in range(term.halves):
        imaginary_weight = (1.0 - 2.0 * (partner & 1)) * weight
        i = half * term.odd
        for count in range(1, term.count + 1):
            j = i ^ partner
            adjoint[j] = adjoint[j] + weight * state[i]
            adjoint[j ^ 1] = adjoint[j ^ 1] + imaginary_weight * state[i + 1]
            i ^= stride(term, count)
        weight = -1.0 * weight
