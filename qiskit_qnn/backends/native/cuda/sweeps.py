"""All the code that runs on the GPU. ``cpu/sweeps.py`` explains the quaternions and the overlaps.

An array arrives as a bare pointer, and every integer has 64 bits. Each sum is made in a fixed
order, so results repeat to the last bit.

In ``passes``, all threads of a thread block take the same way through every loop and branch that
holds a barrier or a shuffle: those depend only on the launch's arguments and an operation's kind.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from qiskit_qnn.backends.native.cuda.tables import (
    COLUMN,
    END_TURN,
    FIRST_TURN,
    IDLE,
    KIND,
    N_STEPS,
    ODD_X,
    ODD_Z,
    PARTNER,
    POWER,
    RECORD,
    SIGN_MASK,
    STEP_BITS,
    STEPS,
    Z_MASK,
    Shape,
)
from qiskit_qnn.backends.native.frame import CONSTANT, GATE, TERM

# What annotations stand for. A block is shared memory, whose rows are the real and imaginary parts
# of the state, and then those of the adjoint.
Pointer = Any
Block = Any
Real = Any

_STATE, _ADJOINT = 0, 2
_ALL_LANES = 0xFFFFFFFF
# Masking a position shows the compiler that it is small and not negative.
_POSITION = 0xFFFF
# A gate's loop has this constant length, so that the compiler unrolls it.
_MOST_PAIRS = 1 << STEP_BITS - 1

_inlined = cuda.jit(device=True, inline="always")


# A thread for each number


@_inlined
def _thread() -> Any:
    return np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x


@_inlined
def _angle(turn: int, turns: Pointer, constants: Pointer, angles: Pointer, row_start: int) -> Any:
    slot = turns[2 * turn + 1]
    return constants[turn] if slot == CONSTANT else angles[row_start + slot]


def multiply_turns(
    count: int,
    operations: Pointer,
    n_operations: int,
    turns: Pointer,
    constants: Pointer,
    angles: Pointer,
    n_slots: int,
    quaternions: Pointer,
) -> None:
    """For each row and operation, multiply its turns into one quaternion."""
    thread = _thread()
    if thread < count:
        row, record = thread // n_operations, thread % n_operations * RECORD
        w, x, y, z = 1.0, 0.0, 0.0, 0.0
        for turn in range(operations[record + FIRST_TURN], operations[record + END_TURN]):
            half = 0.5 * _angle(turn, turns, constants, angles, row * n_slots)
            c, s, axis = math.cos(half), math.sin(half), turns[2 * turn]
            if axis == 0:
                w, x, y, z = c * w - s * x, c * x + s * w, c * y - s * z, c * z + s * y
            elif axis == 1:
                w, y, z, x = c * w - s * y, c * y + s * w, c * z - s * x, c * x + s * z
            else:
                w, z, x, y = c * w - s * z, c * z + s * w, c * x - s * y, c * y + s * x
        quaternions[4 * thread], quaternions[4 * thread + 1] = w, x
        quaternions[4 * thread + 2], quaternions[4 * thread + 3] = y, z


def differentiate_turns(
    count: int,
    operations: Pointer,
    n_operations: int,
    turns: Pointer,
    constants: Pointer,
    angles: Pointer,
    n_slots: int,
    overlaps: Pointer,
    d_angles: Pointer,
) -> None:
    """For each row and operation, rotate its overlaps back through its turns, last turn first."""
    thread = _thread()
    if thread < count:
        row, record = thread // n_operations, thread % n_operations * RECORD
        x, y, z = overlaps[3 * thread], overlaps[3 * thread + 1], overlaps[3 * thread + 2]
        first, end = operations[record + FIRST_TURN], operations[record + END_TURN]
        for turn in range(end - 1, first - 1, -1):
            angle = _angle(turn, turns, constants, angles, row * n_slots)
            c, s, axis = math.cos(angle), math.sin(angle), turns[2 * turn]
            if axis == 0:
                along, y, z = x, c * y + s * z, c * z - s * y
            elif axis == 1:
                along, z, x = y, c * z + s * x, c * x - s * z
            else:
                along, x, y = z, c * x + s * y, c * y - s * x
            if turns[2 * turn + 1] != CONSTANT:
                d_angles[row * n_slots + turns[2 * turn + 1]] = along


@_inlined
def _parities(index: int, masks: Pointer, n_masks: int) -> Any:
    bits = np.int64(0)
    for bit in range(n_masks):
        bits |= (np.int64(cuda.popc(index & masks[bit])) & 1) << bit
    return bits


def sort_probabilities(
    count: int, state: Pointer, n_bits: int, masks: Pointer, probabilities: Pointer
) -> None:
    """Write each amplitude's probability where its parities under ``n_bits`` masks say."""
    thread = _thread()
    if thread < count:
        place = (thread >> n_bits << n_bits) + _parities(thread, masks, n_bits)
        real, imaginary = state[2 * thread], state[2 * thread + 1]
        probabilities[place] = real * real + imaginary * imaginary


def weigh_amplitudes(
    count: int,
    state: Pointer,
    n_bits: int,
    masks: Pointer,
    outcome_bits: int,
    weights: Pointer,
    adjoint: Pointer,
) -> None:
    """Start the adjoint: each amplitude times the derivative by its outcome's probability."""
    thread = _thread()
    if thread < count:
        outcome = _parities(thread, masks, outcome_bits)
        weight = weights[(thread >> n_bits << outcome_bits) + outcome]
        adjoint[2 * thread] = weight * state[2 * thread]
        adjoint[2 * thread + 1] = weight * state[2 * thread + 1]


def sum_products(
    count: int,
    ends: Pointer,
    factors: Pointer,
    coefficients: Pointer,
    left: Pointer,
    left_stride: int,
    right: Pointer,
    right_stride: int,
    sums: Pointer,
    n_sums: int,
) -> None:
    """For each row and sum, add up coefficient × left × right. A factor at -1 is absent."""
    thread = _thread()
    if thread < count:
        row, column, total = thread // n_sums, thread % n_sums, 0.0
        for k in range(ends[column], ends[column + 1]):
            product = coefficients[k]
            if factors[2 * k] >= 0:
                product *= left[row * left_stride + factors[2 * k]]
            if factors[2 * k + 1] >= 0:
                product *= right[row * right_stride + factors[2 * k + 1]]
            total += product
        sums[thread] = total


# One thread's part in an operation. `start` is its first position, and `record` the operation's.


@_inlined
def _pair(operations: Pointer, record: int, start: int, step: int) -> tuple[int, int]:
    i = (start ^ operations[record + STEPS + step]) & _POSITION
    return i, (i ^ operations[record + PARTNER]) & _POSITION


@_inlined
def _rotate(block: Block, part: int, i: int, j: int, pair: Any, gate: Any) -> None:
    """Write what a quaternion makes of the pair of amplitudes that was read from i and j."""
    (a_re, a_im, b_re, b_im), (w, x, y, z) = pair, gate
    block[part, i] = w * a_re + z * a_im - y * b_re + x * b_im
    block[part + 1, i] = w * a_im - z * a_re - y * b_im - x * b_re
    block[part, j] = w * b_re - z * b_im + y * a_re + x * a_im
    block[part + 1, j] = w * b_im + z * b_re + y * a_im - x * a_re


@_inlined
def _read(block: Block, part: int, i: int, j: int) -> Any:
    return block[part, i], block[part + 1, i], block[part, j], block[part + 1, j]


@_inlined
def _shift_phase(block: Block, part: int, i: int, cos: Real, sin: Real) -> None:
    real, imaginary = block[part, i], block[part + 1, i]
    block[part, i], block[part + 1, i] = cos * real + sin * imaginary, cos * imaginary - sin * real


@_inlined
def _signs(operations: Pointer, record: int, marks: int, origin: int, one: Real) -> Any:
    """The signs of the operation's X and Z, which hold at all of this thread's positions."""
    odd_x = np.int64(cuda.popc(origin & operations[record + SIGN_MASK]))
    odd_z = np.int64(cuda.popc(origin & operations[record + Z_MASK]))
    odd_x += (operations[record + POWER] >> 1) + (1 if marks & ODD_X else 0)
    odd_z += 1 if marks & ODD_Z else 0
    return -one if odd_x & 1 else one, -one if odd_z & 1 else one


@_inlined
def _gate(quaternions: Pointer, index: int, signs: Any) -> Any:
    at, (x_sign, z_sign) = 4 * index, signs
    w, x, y, z = quaternions[at], quaternions[at + 1], quaternions[at + 2], quaternions[at + 3]
    return w, x_sign * x, x_sign * z_sign * y, z_sign * z


@_inlined
def _apply(block: Block, operations: Pointer, record: int, start: int, gate: Any) -> None:
    """Apply a gate or a phase to the state."""
    if operations[record + KIND] == GATE:
        for step in range(_MOST_PAIRS):
            i, j = _pair(operations, record, start, step)
            if step < operations[record + N_STEPS]:
                _rotate(block, _STATE, i, j, _read(block, _STATE, i, j), gate)
    else:
        for step in range(operations[record + N_STEPS]):
            _shift_phase(block, _STATE, _pair(operations, record, start, step)[0], gate[0], gate[3])


@_inlined
def _undo(block: Block, operations: Pointer, record: int, start: int, gate: Any, zero: Real) -> Any:
    """Undo a gate or a phase on the state and the adjoint, and give its three overlaps."""
    along_x = along_y = along_z = zero
    inverse = gate[0], -gate[1], -gate[2], -gate[3]
    if operations[record + KIND] == GATE:
        for step in range(_MOST_PAIRS):
            i, j = _pair(operations, record, start, step)
            if step < operations[record + N_STEPS]:
                state, adjoint = _read(block, _STATE, i, j), _read(block, _ADJOINT, i, j)
                (a_re, a_im, b_re, b_im), (c_re, c_im, d_re, d_im) = state, adjoint
                along_x = along_x + c_re * b_im - c_im * b_re + d_re * a_im - d_im * a_re
                along_y = along_y - c_re * b_re - c_im * b_im + d_re * a_re + d_im * a_im
                along_z = along_z + c_re * a_im - c_im * a_re - d_re * b_im + d_im * b_re
                _rotate(block, _STATE, i, j, state, inverse)
                _rotate(block, _ADJOINT, i, j, adjoint, inverse)
    else:
        for step in range(operations[record + N_STEPS]):
            i = _pair(operations, record, start, step)[0]
            along_z += block[_ADJOINT, i] * block[_STATE + 1, i]
            along_z -= block[_ADJOINT + 1, i] * block[_STATE, i]
            _shift_phase(block, _STATE, i, inverse[0], inverse[3])
            _shift_phase(block, _ADJOINT, i, inverse[0], inverse[3])
    return along_x, along_y, along_z


@_inlined
def _moved(block: Block, operations: Pointer, record: int, i: int) -> Any:
    """The amplitude that a term takes from position i to its partner, apart from the sign."""
    real, imaginary = block[_STATE, i], block[_STATE + 1, i]
    return (-imaginary, real) if operations[record + POWER] & 1 else (real, imaginary)


@_inlined
def _measure(block: Block, operations: Pointer, record: int, start: int, zero: Real) -> Real:
    """This thread's part of a term's expectation value, apart from the sign."""
    total = zero
    for step in range(operations[record + N_STEPS]):
        i, j = _pair(operations, record, start, step)
        real, imaginary = _moved(block, operations, record, i)
        total = total + block[_STATE, j] * real + block[_STATE + 1, j] * imaginary
    return total


@_inlined
def _add_term(block: Block, operations: Pointer, record: int, start: int, weight: Real) -> None:
    """Add ``weight`` × the term × the state to the adjoint."""
    for step in range(operations[record + N_STEPS]):
        i, j = _pair(operations, record, start, step)
        real, imaginary = _moved(block, operations, record, i)
        block[_ADJOINT, j] += weight * real
        block[_ADJOINT + 1, j] += weight * imaginary


# A team's work on a block


@_inlined
def _origin(number: int, outside: int) -> int:
    """The index of a block's first amplitude: the bits of its number, spread over ``outside``."""
    origin = 0
    while number:
        origin |= (outside & -outside) * (number & 1)
        outside &= outside - 1
        number >>= 1
    return origin


@_inlined
def _warp_sum(value: Real, lanes: int) -> Real:
    """Sum a value over so many neighbouring threads."""
    gap = lanes >> 1
    while gap:
        value += cuda.shfl_xor_sync(_ALL_LANES, value, gap)
        gap >>= 1
    return value


@_inlined
def _warp_sums(x: Real, y: Real, z: Real, lanes: int) -> Any:
    """The same for three values, whose shuffles then overlap in time."""
    gap = lanes >> 1
    while gap:
        x += cuda.shfl_xor_sync(_ALL_LANES, x, gap)
        y += cuda.shfl_xor_sync(_ALL_LANES, y, gap)
        z += cuda.shfl_xor_sync(_ALL_LANES, z, gap)
        gap >>= 1
    return x, y, z


@_inlined
def _add(sums: Pointer, cell: int, value: Real, repeat: int) -> None:
    # The first time, the cell holds 0, and to read it would only make the warp wait.
    sums[cell] = sums[cell] + value if repeat else np.float64(value)


@_inlined
def _load(block: Block, part: int, seat: Any, source: Pointer, count: int) -> None:
    """Fill a block with ``count`` stored amplitudes, and then zeros.

    Neighbouring threads move the real and the imaginary part of one amplitude.
    """
    member, team_bits, base, places, row_start, origin = seat
    part, team = part + (member & 1), 1 << team_bits
    n_steps = (2 * count - member + team - 1) >> team_bits
    for step in range(n_steps):
        i = (step * team + member) >> 1
        at = row_start + 2 * (origin ^ places[i]) + (member & 1)
        block[part, (base + i) & _POSITION] = source[at]
    for step in range(n_steps, 2 << STEP_BITS):
        block[part, (base + ((step * team + member) >> 1)) & _POSITION] = 0


@_inlined
def _store(block: Block, part: int, seat: Any, target: Pointer, count: int) -> None:
    """Store a block's first amplitudes. Each thread takes the cells that it fills in ``_load``."""
    member, team_bits, base, places, row_start, origin = seat
    part, team = part + (member & 1), 1 << team_bits
    for step in range((2 * count - member + team - 1) >> team_bits):
        i = (step * team + member) >> 1
        at = row_start + 2 * (origin ^ places[i]) + (member & 1)
        target[at] = block[part, (base + i) & _POSITION]


@cache
def passes(real: Any, shape: Shape, undoing: bool) -> Callable[..., None]:
    """Make the kernel that takes rows through a pass, or with ``undoing`` back through it."""
    # The extra cells put an amplitude's two parts in different banks.
    room = (4 if undoing else 2, (1 << shape.block_bits) + (1 << shape.bank_bits - 1))
    warp_bits = shape.warp_bits

    def run_pass(
        operations: Pointer,
        n_operations: int,
        starts: Pointer,
        team_bits: int,
        end: int,
        places: Pointer,
        outside: int,
        n_rows: int,
        share_bits: int,
        n_slices: int,
        row_size: int,
        n_values: int,
        has_adjoint: int,
        first_applied: int,
        first_undone: int,
        n_loaded: int,
        n_stored: int,
        quaternions: Pointer,
        source: Pointer,
        target: Pointer,
        adjoints: Pointer,
        cotangents: Pointer,
        sums: Pointer,
    ) -> None:
        """Load each block, apply some operations, undo some, and store it.

        A team takes one of the 2**share_bits shares of one row's blocks. It loads ``n_loaded``
        amplitudes of a block from ``source``, or with none starts from |0…0⟩, and it stores
        ``n_stored`` in ``target``. ``sums`` is (rows, slices, values), or when undoing
        (rows, slices, operations, 3). Each warp of a row has a slice to itself.
        """
        block = cuda.shared.array(room, real)
        zero, one, team = real(0), real(1), 1 << team_bits
        task, member = _thread() >> team_bits, _thread() & (team - 1)
        base = np.int64(cuda.threadIdx.x) >> team_bits << team_bits + STEP_BITS
        # A spare team repeats the last row, to reach every barrier, and writes nothing.
        is_live = task >> share_bits < n_rows
        row, share = min(task >> share_bits, n_rows - 1), task & ((1 << share_bits) - 1)
        lanes = 1 << min(team_bits, warp_bits)
        writes = is_live and member & (lanes - 1) == 0
        own_slice = row * n_slices + ((share * team + member) >> min(team_bits, warp_bits))

        for repeat in range(1 << np.int64(cuda.popc(outside)) - share_bits):
            origin = _origin((repeat << share_bits) + share, outside)
            seat = member, team_bits, base, places, row * row_size, origin
            _load(block, _STATE, seat, source, n_loaded * is_live)
            if undoing:
                _load(block, _ADJOINT, seat, adjoints, n_loaded * is_live * has_adjoint)
            if n_loaded == 0 and member == 0:
                block[_STATE, base] = one
            cuda.syncthreads()

            for k in range(first_applied, end):
                record, marks = k * RECORD, np.int64(starts[k * team + member])
                start, signs = base + (marks >> 2), _signs(operations, record, marks, origin, one)
                if operations[record + KIND] != TERM:
                    if marks != IDLE:
                        gate = _gate(quaternions, row * n_operations + k, signs)
                        _apply(block, operations, record, start, gate)
                elif not undoing:
                    value = zero
                    if marks != IDLE:
                        value = signs[0] * _measure(block, operations, record, start, zero)
                    value = _warp_sum(value, lanes)
                    if writes:
                        cell = own_slice * n_values + operations[record + COLUMN]
                        _add(sums, cell, value, repeat)
                cuda.syncthreads()

            for k in range(end - 1, first_undone - 1, -1):
                if not undoing:  # This tells the compiler to leave the loop out.
                    break
                record, marks = k * RECORD, np.int64(starts[k * team + member])
                start, signs = base + (marks >> 2), _signs(operations, record, marks, origin, one)
                if operations[record + KIND] != TERM:
                    x = y = z = zero
                    if marks != IDLE:
                        gate = _gate(quaternions, row * n_operations + k, signs)
                        x, y, z = _undo(block, operations, record, start, gate, zero)
                    x, y, z = _warp_sums(signs[0] * x, signs[0] * signs[1] * y, signs[1] * z, lanes)
                    if writes:
                        cell = 3 * (own_slice * n_operations + k)
                        _add(sums, cell, x, repeat)
                        _add(sums, cell + 1, y, repeat)
                        _add(sums, cell + 2, z, repeat)
                elif marks != IDLE:
                    weight = real(cotangents[row * n_values + operations[record + COLUMN]])
                    _add_term(block, operations, record, start, signs[0] * weight)
                cuda.syncthreads()

            _store(block, _STATE, seat, target, n_stored * is_live)
            if undoing:
                _store(block, _ADJOINT, seat, adjoints, n_stored * is_live)

    return run_pass
