"""Running a tape for many rows and shots, with one evolution in each lane of a vector."""

import math
from typing import Any

from qiskit_qnn.backends.native.angles import cos_sin, wrap
from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.noisy import passes, tables
from qiskit_qnn.backends.native.noisy.jumps import (
    first_above,
    jump,
    misread,
    next_site,
    stream_of,
    uniform,
)
from qiskit_qnn.backends.native.noisy.tables import BLOCK_ROWS
from qiskit_qnn.backends.native.pointers import (
    Pointer,
    Record,
    advance,
    pointer_to,
    read_count,
    record_at,
)
from qiskit_qnn.backends.native.tables import LANES
from qiskit_qnn.backends.native.vectors import as_vectors, gather, lane, pack, splat

Array = Any
#: Where each lane's row, shot and next jump are kept, among a call's ``lanes``.
_ROW, _SHOT, _SITE = 0, LANES, 2 * LANES
_NEVER = 1 << 62


@inner
def _multiply_out(
    turn: Record, factors: Pointer, angles: Pointer, rows: Any, product: Pointer
) -> None:
    """Write a turn's four numbers for the four rows whose angles begin at ``rows``."""
    ar, ai, br, bi = splat(1.0), splat(0.0), splat(0.0), splat(0.0)
    for index in range(turn.start, turn.end):
        f = record_at(factors, index)
        cosine, sine = splat(0.0), splat(1.0)
        if f.slot != tables.CONSTANT:
            cosine, sine = cos_sin(wrap(gather(advance(angles, f.slot), rows) * 0.5)[0])
        factor = cosine + sine * f.a_real, sine * f.a_imag, sine * f.b_real, sine * f.b_imag
        ar, ai, br, bi = passes.turned(factor, ar, ai, br, bi)
    step = BLOCK_ROWS // LANES
    product[0], product[step], product[2 * step], product[3 * step] = ar, ai, br, bi


@inner
def _apply_turn(state: Pointer, operation: Record, products: Pointer, rows: Any) -> None:
    own = advance(products, 4 * BLOCK_ROWS * operation.second)
    sign = 1.0 if operation.kind == tables.TURN else -1.0
    ar, ai = gather(own, rows), gather(advance(own, BLOCK_ROWS), rows)
    br, bi = gather(advance(own, 2 * BLOCK_ROWS), rows), gather(advance(own, 3 * BLOCK_ROWS), rows)
    passes.apply_turn(state, operation.size, operation.first, (ar, ai * sign, br, bi * sign))


@inner
def _measure(state: Pointer, operation: Record, streams: Pointer) -> int:
    """Measure a wire and drop it. Bit k of the result is lane k's outcome."""
    zero, one = passes.weigh(state, operation.size, operation.first)
    a, b = uniform(streams), uniform(advance(streams, 1))
    c, d = uniform(advance(streams, 2)), uniform(advance(streams, 3))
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
    passes.collapse(state, operation.size, operation.first, scale * (1.0 - is_one), scale * is_one)
    ones: int = i + 2 * j + 4 * k + 8 * m
    return ones


@inner
def _next_operation(sites: Pointer, n_sites: int, lanes: Pointer) -> int:
    """The first operation that has a jump before it in some lane."""
    site = min(lanes[_SITE], lanes[_SITE + 1], lanes[_SITE + 2], lanes[_SITE + 3])
    return record_at(sites, site).operation if site < n_sites else _NEVER


def sample(
    operation_array: Array,
    factor_array: Array,
    turn_array: Array,
    matrix_array: Array,
    entry_array: Array,
    site_array: Array,
    read_array: Array,
    offset_array: Array,
    operator_array: Array,
    hazard_array: Array,
    is_streamed: bool,
    is_density: bool,
    angle_array: Array,
    bit_array: Array,
    seed: int,
    first_row: int,
    end_row: int,
    stop: Array,
    state_array: Array,
    product_array: Array,
    sum_array: Array,
    scratch_array: Array,
    lane_array: Array,
    stream_array: Array,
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

    for block in range(first_row, end_row, BLOCK_ROWS):
        n_rows = min(BLOCK_ROWS, end_row - block)
        angles = advance(pointer_to(angle_array), block * n_slots)
        bits = advance(pointer_to(bit_array), block * n_shots * n_bits)
        for row in range(0, n_rows, LANES):
            a, b, c = min(row + 1, n_rows - 1), min(row + 2, n_rows - 1), min(row + 3, n_rows - 1)
            starts = row * n_slots, a * n_slots, b * n_slots, c * n_slots
            for index in range(len(turn_array)):
                product = advance(as_vectors(products), (4 * BLOCK_ROWS * index + row) // LANES)
                turn = record_at(pointer_to(turn_array), index)
                _multiply_out(turn, factors, angles, starts, product)

        row, shot, shared_row = 0, 0, -1
        while row < n_rows:
            # Give each lane a shot. The first of a row's shots with no jump stands for them all.
            used = 0
            while used < LANES and row < n_rows:
                streams[used] = stream_of(seed, block + row, shot)
                chance = uniform(advance(streams, used))
                site = n_sites if chance <= no_jump else next_site(hazards, 0, n_sites, chance)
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
                            jump(
                                advance(doubles, k),
                                record_at(sites, site),
                                factors,
                                advance(angles, lanes[_ROW + k] * n_slots),
                                pointer_to(offset_array),
                                pointer_to(operator_array),
                                uniform(stream),
                                pointer_to(scratch_array),
                            )
                            chance = uniform(stream)
                            lanes[_SITE + k] = next_site(hazards, site + 1, n_sites, chance)
                    jump_before = _next_operation(sites, n_sites, lanes)

                operation = record_at(operations, at)
                kind, size, first = operation.kind, operation.size, operation.first
                if kind in (tables.TURN, tables.MIRRORED_TURN):
                    _apply_turn(state, operation, products, rows)
                elif kind == tables.CZ:
                    passes.apply_cz(state, size, first | operation.second)
                elif kind == tables.CX:
                    passes.apply_cx(state, size, first, operation.second)
                elif kind == tables.GROW:
                    passes.clear(state, first, size)
                elif kind == tables.MATRIX:
                    span = record_at(pointer_to(matrix_array), operation.second)
                    sums = as_vectors(pointer_to(sum_array))
                    passes.apply_matrix(state, size, first, pointer_to(entry_array), span, sums)
                elif kind == tables.MEASURE:
                    ones = _measure(state, operation, streams)
                    for k in range(used if operation.second != tables.UNREAD else 0):
                        read = record_at(reads, operation.second)
                        place = (lanes[_ROW + k] * n_shots + lanes[_SHOT + k]) * n_bits + read.bit
                        bits[place] = misread(read, ones >> k & 1 == 1, advance(streams, k))
            if is_streamed:
                continue

            size = record_at(operations, len(operation_array) - 1).size
            last = passes.accumulate(state, size, is_density) - 1
            for k in range(used):
                own_row, own_shot, stream = lanes[_ROW + k], lanes[_SHOT + k], advance(streams, k)
                totals, is_shared = advance(doubles, k), own_shot < 0
                own_shot = ~own_shot if is_shared else own_shot
                for served in range(own_shot, n_shots if is_shared else own_shot + 1):
                    if is_shared:
                        stream[0] = stream_of(seed, block + own_row, served)
                        if uniform(stream) > no_jump:
                            continue
                    limit = uniform(stream) * totals[last * LANES]
                    outcome = first_above(totals, LANES, 0, last, limit)
                    own_bits = advance(bits, (own_row * n_shots + served) * n_bits)
                    for index in range(len(read_array)):
                        read = record_at(reads, index)
                        own_bits[read.bit] = misread(read, outcome & read.wire != 0, stream)
