"""Running a tape for many rows and shots, with one evolution in each lane of a vector.

Each shot has a stream of random numbers of its own, made from the seed, its row and its number.
So no result depends on how the work was divided.
"""

import math
from typing import Any

import numba
import numpy as np
from numba import boolean, int64

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.instructions import (
    LANES,
    Pointer,
    Record,
    advance,
    as_vectors,
    cos_sin,
    gather,
    lane,
    pack,
    pointer_to,
    read_count,
    record_at,
    splat,
    wrap,
)
from qiskit_qnn.backends.native.jit import (
    DOUBLES,
    INTEGERS,
    READ_ONLY_MATRIX,
    compiled_on_use,
    inner,
)
from qiskit_qnn.backends.native.noisy import operations as ops

_Array = Any
_RECORDS = ops.OPERATION, ops.FACTOR, ops.SPAN, ops.SPAN, ops.ENTRY, ops.SITE, ops.READ
_COMPLEXES = numba.complex128[::1]
# How many rows have their turns multiplied out at a time.
_BLOCK_ROWS = 32
# Where each lane's row, shot and next jump are kept, among a call's ``lanes``.
_ROW, _SHOT, _SITE = 0, LANES, 2 * LANES
_NEVER = 1 << 62
# The constants of Steele, Lea and Flood's generator SplitMix64.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def working_space(size: int, n_turns: int, dimension: int) -> tuple[_Array, ...]:
    """Allocate one thread's last six arguments of ``sample``, for tapes up to these sizes."""
    return (
        _aligned(2 * LANES * size),
        _aligned(4 * _BLOCK_ROWS * n_turns),
        _aligned(2 * LANES * dimension),
        np.empty(dimension**2, complex),
        np.zeros(3 * LANES, np.int64),
        np.zeros(LANES, np.uint64),
    )


def _aligned(count: int) -> Floats:
    """Allocate doubles that begin on a cache line, so that they can be read as vectors too."""
    doubles = np.empty(count + 8)
    return doubles[-doubles.ctypes.data % 64 // 8 :]


@compiled_on_use(
    *(numba.from_dtype(record)[::1] for record in _RECORDS),
    *(INTEGERS, _COMPLEXES, DOUBLES, boolean, boolean, READ_ONLY_MATRIX, numba.uint8[:, :, ::1]),
    *(int64, int64, int64, INTEGERS),
    *(DOUBLES, DOUBLES, DOUBLES, _COMPLEXES, INTEGERS, numba.uint64[::1]),
    borrows=True,
)
def sample(
    operation_array: _Array,
    factor_array: _Array,
    turn_array: _Array,
    matrix_array: _Array,
    entry_array: _Array,
    site_array: _Array,
    read_array: _Array,
    offset_array: _Array,
    operator_array: _Array,
    hazard_array: _Array,
    is_streamed: bool,
    is_density: bool,
    angle_array: _Array,
    bit_array: _Array,
    seed: int,
    first_row: int,
    end_row: int,
    stop: _Array,
    state_array: _Array,
    product_array: _Array,
    sum_array: _Array,
    scratch_array: _Array,
    lane_array: _Array,
    stream_array: _Array,
) -> None:
    """Write these rows' outcomes into (rows, shots, bits), unless ``stop`` is set meanwhile.

    The first ten arguments are a tape's, and the last six are working space.
    """
    operations, factors = pointer_to(operation_array), pointer_to(factor_array)
    sites, reads, hazards = pointer_to(site_array), pointer_to(read_array), pointer_to(hazard_array)
    doubles, products = pointer_to(state_array), pointer_to(product_array)
    state, lanes, streams = as_vectors(doubles), pointer_to(lane_array), pointer_to(stream_array)
    n_sites, n_slots = len(site_array), angle_array.shape[1]
    _, n_shots, n_bits = bit_array.shape
    no_jump = math.exp(-hazards[n_sites])

    for block in range(first_row, end_row, _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, end_row - block)
        angles = advance(pointer_to(angle_array), block * n_slots)
        bits = advance(pointer_to(bit_array), block * n_shots * n_bits)
        for row in range(0, n_rows, LANES):
            a, b, c = min(row + 1, n_rows - 1), min(row + 2, n_rows - 1), min(row + 3, n_rows - 1)
            starts = row * n_slots, a * n_slots, b * n_slots, c * n_slots
            for index in range(len(turn_array)):
                product = advance(as_vectors(products), (4 * _BLOCK_ROWS * index + row) // LANES)
                turn = record_at(pointer_to(turn_array), index)
                _multiply_out(turn, factors, angles, starts, product)

        row, shot, shared_row = 0, 0, -1
        while row < n_rows:
            # Give each lane a shot. The first of a row's shots with no jump stands for them all.
            used = 0
            while used < LANES and row < n_rows:
                streams[used] = _stream_of(seed, block + row, shot)
                chance = _uniform(advance(streams, used))
                site = n_sites if chance <= no_jump else _next_site(hazards, 0, n_sites, chance)
                is_shared = chance <= no_jump and not is_streamed
                if not (is_shared and row == shared_row):
                    lanes[_ROW + used], lanes[_SITE + used] = row, site
                    lanes[_SHOT + used] = ~shot if is_shared else shot
                    shared_row = row if is_shared else shared_row
                    used += 1
                shot += 1
                if shot == n_shots or (is_shared and n_sites == 0):
                    row, shot = row + 1, 0
            if used == 0:
                break
            for k in range(used, LANES):
                lanes[_ROW + k], lanes[_SITE + k] = 0, n_sites

            rows = lanes[_ROW], lanes[_ROW + 1], lanes[_ROW + 2], lanes[_ROW + 3]
            state[0], state[1] = splat(1.0), splat(0.0)
            jump_before = _next_operation(sites, n_sites, lanes)
            for at in range(len(operation_array)):
                if read_count(pointer_to(stop)):
                    return
                while at == jump_before:
                    for k in range(used):
                        site, stream = lanes[_SITE + k], advance(streams, k)
                        if site < n_sites and record_at(sites, site).operation == at:
                            ops.jump(
                                advance(doubles, k),
                                record_at(sites, site),
                                factors,
                                advance(angles, lanes[_ROW + k] * n_slots),
                                pointer_to(offset_array),
                                pointer_to(operator_array),
                                _uniform(stream),
                                pointer_to(scratch_array),
                            )
                            chance = _uniform(stream)
                            lanes[_SITE + k] = _next_site(hazards, site + 1, n_sites, chance)
                    jump_before = _next_operation(sites, n_sites, lanes)

                operation = record_at(operations, at)
                kind, size, first = operation.kind, operation.size, operation.first
                if kind in (ops.TURN, ops.MIRRORED_TURN):
                    _apply_turn(state, operation, products, rows)
                elif kind == ops.CZ:
                    ops.apply_cz(state, size, first | operation.second)
                elif kind == ops.CX:
                    ops.apply_cx(state, size, first, operation.second)
                elif kind == ops.GROW:
                    ops.clear(state, first, size)
                elif kind == ops.MATRIX:
                    span = record_at(pointer_to(matrix_array), operation.second)
                    sums = as_vectors(pointer_to(sum_array))
                    ops.apply_matrix(state, size, first, pointer_to(entry_array), span, sums)
                elif kind == ops.MEASURE:
                    ones = _measure(state, operation, streams)
                    for k in range(used if operation.second != ops.UNREAD else 0):
                        read = record_at(reads, operation.second)
                        place = (lanes[_ROW + k] * n_shots + lanes[_SHOT + k]) * n_bits + read.bit
                        bits[place] = _misread(read, ones >> k & 1 == 1, advance(streams, k))
            if is_streamed:
                continue

            size = record_at(operations, len(operation_array) - 1).size
            last = ops.accumulate(state, size, is_density) - 1
            for k in range(used):
                own_row, own_shot, stream = lanes[_ROW + k], lanes[_SHOT + k], advance(streams, k)
                totals, is_shared = advance(doubles, k), own_shot < 0
                own_shot = ~own_shot if is_shared else own_shot
                for served in range(own_shot, n_shots if is_shared else own_shot + 1):
                    if is_shared:
                        stream[0] = _stream_of(seed, block + own_row, served)
                        if _uniform(stream) > no_jump:
                            continue
                    limit = _uniform(stream) * totals[last * LANES]
                    outcome = _first_above(totals, LANES, 0, last, limit)
                    own_bits = advance(bits, (own_row * n_shots + served) * n_bits)
                    for index in range(len(read_array)):
                        read = record_at(reads, index)
                        own_bits[read.bit] = _misread(read, outcome & read.wire != 0, stream)


@inner
def _multiply_out(
    turn: Record, factors: Pointer, angles: Pointer, rows: Any, product: Pointer
) -> None:
    """Write a turn's four numbers for the four rows whose angles begin at ``rows``."""
    ar, ai, br, bi = splat(1.0), splat(0.0), splat(0.0), splat(0.0)
    for index in range(turn.start, turn.end):
        f = record_at(factors, index)
        cosine, sine = splat(0.0), splat(1.0)
        if f.slot != ops.CONSTANT:
            cosine, sine = cos_sin(wrap(gather(advance(angles, f.slot), rows) * 0.5)[0])
        factor = cosine + sine * f.a_real, sine * f.a_imag, sine * f.b_real, sine * f.b_imag
        ar, ai, br, bi = ops.turned(factor, ar, ai, br, bi)
    step = _BLOCK_ROWS // LANES
    product[0], product[step], product[2 * step], product[3 * step] = ar, ai, br, bi


@inner
def _apply_turn(state: Pointer, operation: Record, products: Pointer, rows: Any) -> None:
    own = advance(products, 4 * _BLOCK_ROWS * operation.second)
    sign = 1.0 if operation.kind == ops.TURN else -1.0
    ar, ai = gather(own, rows), gather(advance(own, _BLOCK_ROWS), rows)
    br, bi = (
        gather(advance(own, 2 * _BLOCK_ROWS), rows),
        gather(advance(own, 3 * _BLOCK_ROWS), rows),
    )
    ops.apply_turn(state, operation.size, operation.first, (ar, ai * sign, br, bi * sign))


@inner
def _measure(state: Pointer, operation: Record, streams: Pointer) -> int:
    """Measure a wire and drop it. Bit k of the result is lane k's outcome."""
    zero, one = ops.weigh(state, operation.size, operation.first)
    a, b = _uniform(streams), _uniform(advance(streams, 1))
    c, d = _uniform(advance(streams, 2)), _uniform(advance(streams, 3))
    margin = one - pack(a, b, c, d) * (zero + one)
    i, j, k, m = lane(margin, 0) > 0, lane(margin, 1) > 0, lane(margin, 2) > 0, lane(margin, 3) > 0
    is_one = pack(1.0 * i, 1.0 * j, 1.0 * k, 1.0 * m)
    kept = one * is_one + zero * (1.0 - is_one)
    scale = pack(
        1 / math.sqrt(lane(kept, 0)),
        1 / math.sqrt(lane(kept, 1)),
        1 / math.sqrt(lane(kept, 2)),
        1 / math.sqrt(lane(kept, 3)),
    )
    ops.collapse(state, operation.size, operation.first, scale * (1.0 - is_one), scale * is_one)
    ones: int = i + 2 * j + 4 * k + 8 * m
    return ones


@inner
def _next_operation(sites: Pointer, n_sites: int, lanes: Pointer) -> int:
    """The first operation that has a jump before it in some lane."""
    site = min(lanes[_SITE], lanes[_SITE + 1], lanes[_SITE + 2], lanes[_SITE + 3])
    return record_at(sites, site).operation if site < n_sites else _NEVER


@inner
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST
    bits = (bits ^ bits >> np.uint64(27)) * _SECOND
    return bits ^ bits >> np.uint64(31)


@inner
def _stream_of(seed: int, row: int, shot: int) -> np.uint64:
    """The starting state of one shot's random stream."""
    return _mix(_mix(np.uint64(seed) + np.uint64(row) * _STEP) + np.uint64(shot) * _STEP)


@inner
def _uniform(stream: Pointer) -> float:
    """The stream's next number, strictly between 0 and 1."""
    stream[0] += _STEP
    return (int(np.int64(_mix(stream[0]) >> np.uint64(12))) + 0.5) * 2.0**-52


@inner
def _first_above(values: Pointer, stride: int, start: int, end: int, limit: float) -> int:
    """The first index whose value passes the limit, or ``end``. The values only grow."""
    count = end - start
    while count > 1:
        half = count >> 1
        start += half * (values[(start + half - 1) * stride] <= limit)
        count -= half
    return start + (count > 0 and values[start * stride] <= limit)


@inner
def _next_site(hazards: Pointer, start: int, n_sites: int, chance: float) -> int:
    """Where the first jump from ``start`` on falls, for a uniform ``chance``, or ``n_sites``.

    ``hazards[k]`` is minus the logarithm of the chance that no jump falls before site k.
    """
    return _first_above(advance(hazards, 1), 1, start, n_sites, hazards[start] - math.log(chance))


@inner
def _misread(read: Record, is_one: bool, stream: Pointer) -> np.uint8:
    """Apply the readout error to a measured bit."""
    return np.uint8(is_one != (_uniform(stream) < (read.misread_1 if is_one else read.misread_0)))
