"""The one compiled function that runs every plan, forward or backward.

Its work is counted in legs. With P passes, leg k < P runs pass k, and leg P + k undoes pass
P - 1 - k. The last pass stores nothing, so leg P runs it again block by block before undoing it.
"""

from typing import Any

from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native import sweeps
from qiskit_qnn.backends.native.angles import add_gradients, prepare
from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.tables import (
    BLOCK_BITS,
    CELL,
    GATE,
    LANES,
    OUTCOMES,
    PHASE,
    SUMS,
    TERM,
)
from qiskit_qnn.backends.native.vectors import (
    Places,
    Pointer,
    Record,
    Vector,
    advance,
    as_vectors,
    bit_count,
    gather,
    gather_complex,
    pack,
    pointer_to,
    record_at,
    scatter_add,
    scatter_complex,
    splat,
    stride,
    take_next,
)

# The odd cache lines keep the same position of two blocks out of one cache set.
_BLOCK_ROOM = (2 << BLOCK_BITS) + 34


def scratch_doubles(n_operations: int, n_turns: int) -> int:
    """The room for a state block, its adjoint, a table of phases, the cells and the turns."""
    return LANES * (3 * _BLOCK_ROOM + CELL * n_operations + 2 * n_turns + 2)


@inner
def _clear(block: Pointer, size: int) -> None:
    for i in range(size):
        block[i] = splat(0.0)


@inner
def _copy(source: Pointer, target: Pointer, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@inner
def _load(trip: Record, stored: Pointer, origins: Places, block: Pointer, size: int) -> None:
    offset = 0
    for i in range(size // 2):
        block[2 * i], block[2 * i + 1] = gather_complex(stored, origins, offset)
        offset ^= stride(trip, i + 1)


@inner
def _store(trip: Record, stored: Pointer, origins: Places, block: Pointer, size: int) -> None:
    offset = 0
    for i in range(size // 2):
        scatter_complex(stored, origins, offset, block[2 * i], block[2 * i + 1])
        offset ^= stride(trip, i + 1)


@inner
def _origins(trip: Record, block: int) -> Places:
    origin, mask = 0, trip.block_mask
    while block:
        origin |= (mask & -mask) * (block & 1)
        mask &= mask - 1
        block >>= 1
    low, high = trip.low_lane, trip.high_lane
    return origin, origin | low, origin | high, origin | low | high


@inner
def _outcome(index: int, masks: Pointer, n_masks: int) -> int:
    outcome = 0
    for bit in range(n_masks):
        outcome |= (bit_count(index & masks[bit]) & 1) << bit
    return outcome


@inner
def _add_probabilities(
    readout: Record, state: Pointer, out: Pointer, places: Places, live: Vector
) -> None:
    outcome = 0
    for i in range(readout.size // 2):
        real, imaginary = state[2 * i], state[2 * i + 1]
        scatter_add(out, places, outcome, live * (real * real + imaginary * imaginary))
        outcome ^= stride(readout, i + 1)


@inner
def _places(row: int, last: int, width: int) -> Places:
    """Where the lanes' rows start in an array. Spare lanes repeat the last row."""
    second, third, fourth = min(row + 1, last), min(row + 2, last), min(row + 3, last)
    return row * width, second * width, third * width, fourth * width


def simulate(
    passes: NDArray[Any],
    operation_table: NDArray[Any],
    turn_table: NDArray[Any],
    outcome_masks: NDArray[Any],
    angles: Floats,
    cotangents: Floats,
    out: Floats,
    kept: Floats,
    first_leg: int,
    end_leg: int,
    slices: int,
    counter: NDArray[Any],
    stored: Floats,
    scratch: Floats,
) -> None:
    """Take tasks from ``counter`` until none is left, and add their results to ``out``.

    A task is a row, or with one pass a row per lane. With ``slices``, there is one row and one leg,
    and a task is a share of its blocks with a row of ``out`` to itself.
    The first tasks each have a row of ``kept``, which carries their state to the backward call.
    ``stored`` holds the state between passes, and then the adjoint.
    """
    operations, turns = pointer_to(operation_table), pointer_to(turn_table)
    masks, n_masks = pointer_to(outcome_masks), len(outcome_masks)
    state = as_vectors(pointer_to(scratch))
    adjoint, table = advance(state, _BLOCK_ROOM), advance(state, 2 * _BLOCK_ROOM)
    cells = advance(state, 3 * _BLOCK_ROOM)
    trig = advance(cells, CELL * len(operation_table))
    own_state = pointer_to(stored)
    own_adjoint = advance(own_state, len(stored) // 2)
    n_passes, n_rows, results = len(passes), len(angles), pointer_to(out)
    backward = len(cotangents) > 0
    rows_per_task = LANES if n_passes == 1 else 1

    while True:
        task = take_next(pointer_to(counter))
        unit, share, shares = (0, task, slices) if slices else (task, 0, 1)
        row = unit * rows_per_task
        if row >= n_rows or share >= shares:
            return
        last_row = min(row + rows_per_task, n_rows) - 1
        angle_rows = _places(row, last_row, angles.shape[1])
        cotangent_rows = _places(row, last_row, cotangents.shape[1])
        out_rows = _places(row + share, last_row + share, out.shape[1])
        is_kept = unit < len(kept)
        forward_state = advance(pointer_to(kept), unit * kept.shape[1]) if is_kept else own_state

        for leg in range(first_leg, end_leg):
            undoing = leg >= n_passes
            if backward and not undoing and (is_kept or leg == n_passes - 1):
                continue
            number = 2 * n_passes - 1 - leg if undoing else leg
            trip, is_last = passes[number], number == n_passes - 1
            restoring = undoing and is_kept and n_passes == 1
            running = (is_last or not undoing) and not restoring
            lanes = (
                last_row - row + 1
                if n_passes == 1
                else 1 << bit_count(trip.low_lane | trip.high_lane)
            )
            live = pack(1.0, lanes > 1, lanes > 2, lanes > 3)
            for k in range(trip.first, trip.end):
                cell = advance(cells, CELL * k)
                prepare(record_at(operations, k), turns, pointer_to(angles), angle_rows, trig, cell)

            for block in range(trip.blocks * share // shares, trip.blocks * (share + 1) // shares):
                origins = _origins(trip, block)
                size = trip.old_size if running else trip.size
                if restoring:
                    _copy(as_vectors(forward_state), state, size)
                elif running and number == 0:
                    state[0], state[1] = splat(1.0), splat(0.0)
                else:
                    _load(trip, forward_state if running else own_state, origins, state, size)

                k = trip.first
                while running and k < trip.end:
                    operation, cell = record_at(operations, k), advance(cells, CELL * k)
                    _clear(advance(state, size), operation.size - size)
                    size = operation.size
                    if operation.kind == GATE:
                        sweeps.apply_gate(operation, cell, origins, state)
                    elif operation.run > 1:
                        run = advance(operations, k)
                        sweeps.sweep_phase_run(run, cell, origins, state, adjoint, table, 1.0)
                    elif operation.kind == PHASE:
                        sweeps.apply_phase(operation, cell, origins, state)
                    elif operation.kind == OUTCOMES:
                        places = (
                            out_rows[0] + _outcome(origins[0], masks, n_masks),
                            out_rows[1] + _outcome(origins[1], masks, n_masks),
                            out_rows[2] + _outcome(origins[2], masks, n_masks),
                            out_rows[3] + _outcome(origins[3], masks, n_masks),
                        )
                        _add_probabilities(operation, state, results, places, live)
                    elif not backward:
                        sweeps.measure_term(operation, cell, origins, state)
                    k += max(operation.run, 1)

                if not undoing:
                    if not is_last:
                        _store(trip, forward_state, origins, state, size)
                    elif is_kept and n_passes == 1:
                        _copy(state, as_vectors(forward_state), size)
                    continue

                if is_last:
                    _clear(adjoint, size)
                else:
                    _load(trip, own_adjoint, origins, adjoint, size)
                k = trip.end
                while k > trip.first_undone:
                    k -= record_at(operations, k - 1).run
                    operation, cell = record_at(operations, k), advance(cells, CELL * k)
                    if operation.kind == GATE:
                        sweeps.undo_gate(operation, cell, origins, state, adjoint)
                    elif operation.run > 1:
                        run = advance(operations, k)
                        sweeps.sweep_phase_run(run, cell, origins, state, adjoint, table, -1.0)
                    elif operation.kind == PHASE:
                        sweeps.undo_phase(operation, cell, origins, state, adjoint)
                    else:
                        column = advance(pointer_to(cotangents), operation.column)
                        weight = gather(column, cotangent_rows)
                        sweeps.add_term(operation, weight, origins, state, adjoint)
                if number > 0:
                    _store(trip, own_state, origins, state, trip.old_size)
                    _store(trip, own_adjoint, origins, adjoint, trip.old_size)

            for k in range(trip.first_undone if undoing else trip.first, trip.end):
                operation, cell = record_at(operations, k), advance(cells, CELL * k)
                if undoing:
                    add_gradients(operation, turns, trig, cell, results, out_rows, live)
                elif operation.kind == TERM and not backward:
                    scatter_add(advance(results, operation.column), out_rows, 0, live * cell[SUMS])
