"""The one compiled function that takes rows through a schedule's passes, forward or backward.

A pass works a block at a time: a set of amplitudes that its operations mix only with each other.
Stored amplitudes are complex numbers. In a block they are split into real and imaginary vectors.

Work is counted in legs. With P passes, leg k < P runs pass k, and leg P + k undoes pass
P - 1 - k. The last pass stores nothing, so leg P runs it again block by block before undoing it.
"""

from typing import Any, NamedTuple

import numba
from numba import boolean, int64
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.cpu import sweeps
from qiskit_qnn.backends.native.cpu.sweeps import CELL, SUMS, TRIG
from qiskit_qnn.backends.native.cpu.tables import BINS, BLOCK_BITS, OPERATION, OUTCOMES, PASS, TURN
from qiskit_qnn.backends.native.frame import GATE, PHASE, TERM
from qiskit_qnn.backends.native.instructions import (
    LANES,
    Places,
    Pointer,
    Record,
    Vector,
    advance,
    as_vectors,
    bit_count,
    count_up,
    gather,
    gather_complex,
    pack,
    pointer_to,
    prefetch_complex,
    read_count,
    record_at,
    scatter_add,
    scatter_complex,
    splat,
    stride,
)
from qiskit_qnn.backends.native.jit import (
    DOUBLES,
    INTEGERS,
    MATRIX,
    READ_ONLY_MATRIX,
    compiled_on_use,
    inner,
)
from qiskit_qnn.backends.native.threads import FINISHED, TAKEN

SIMULATE_TYPES = (
    *(numba.from_dtype(table)[::1] for table in (PASS, OPERATION, TURN)),
    *(INTEGERS, READ_ONLY_MATRIX, READ_ONLY_MATRIX, READ_ONLY_MATRIX, MATRIX, MATRIX),
    *(int64, int64, int64, int64, INTEGERS, INTEGERS, boolean, DOUBLES, DOUBLES),
)

# A block's amplitudes are too scattered for the processor to see the next ones coming.
_LOOKAHEAD = 16
# The odd cache lines keep the same position of two blocks out of one cache set.
_BLOCK_ROOM = (2 << BLOCK_BITS) + 34
# Reads of a counter before a thread gives up and sleeps: about 0.1 ms.
_PATIENCE = 400_000


def scratch_doubles(n_operations: int, n_turns: int) -> int:
    """The room for a state block, its adjoint, a table of phases, the cells and the turns."""
    return LANES * (3 * _BLOCK_ROOM + CELL * n_operations + TRIG * n_turns + 2)


@compiled_on_use(*SIMULATE_TYPES, borrows=True)
def simulate(
    passes: NDArray[Any],
    operation_table: NDArray[Any],
    turn_table: NDArray[Any],
    readout: NDArray[Any],
    angles: Floats,
    states: Floats,
    cotangents: Floats,
    out: Floats,
    kept: Floats,
    first_leg: int,
    end_leg: int,
    slices: int,
    batch: int,
    counters: NDArray[Any],
    calls: NDArray[Any],
    is_helper: bool,
    stored: Floats,
    scratch: Floats,
) -> None:
    """Run the tables on rows of angles, and add the values or the gradients to ``out``.

    Each thread that calls this takes ``batch`` tasks at a time, until none is left.
    A task is a row, or with one pass a row per lane. With ``slices``, there is one row and one leg,
    and a task is a share of its blocks with a row of ``out`` to itself.
    The first tasks each have a row of ``kept``, which carries their state to the backward call.
    A state to load ends each row of ``states``, which may be ``angles`` again.
    ``stored`` holds the state between passes, and in its second half the adjoint.
    """
    operations, turns = pointer_to(operation_table), pointer_to(turn_table)
    state = as_vectors(pointer_to(scratch))
    adjoint, cells = advance(state, _BLOCK_ROOM), advance(state, 3 * _BLOCK_ROOM)
    space = _Workspace(operations, cells, state, adjoint, advance(state, 2 * _BLOCK_ROOM))
    trig = advance(cells, CELL * len(operation_table))
    sweeps.forget(trig, len(turn_table))
    own_state, results = pointer_to(stored), pointer_to(out)
    masks, wanted = pointer_to(readout), pointer_to(cotangents)
    own_adjoint = advance(own_state, len(stored) // 2)
    n_passes, forward = len(passes), len(cotangents) == 0
    by_rows = n_passes == 1
    rows_per_task = LANES if by_rows else 1
    n_tasks = slices if slices else (len(angles) + rows_per_task - 1) // rows_per_task
    taken, finished = advance(pointer_to(counters), TAKEN), advance(pointer_to(counters), FINISHED)
    if not is_helper:
        count_up(pointer_to(calls), 1)

    first = task = count_up(taken, batch)
    while task < n_tasks:
        unit, share, shares = (0, task, slices) if slices else (task, 0, 1)
        row = unit * rows_per_task
        last_row = min(row + rows_per_task, len(angles)) - 1
        angle_rows = _places(row, last_row, angles.shape[1])
        cotangent_rows = _places(row, last_row, cotangents.shape[1])
        out_rows = _places(row + share, last_row + share, out.shape[1])
        is_kept = unit < len(kept)
        forward_state = advance(pointer_to(kept), unit * kept.shape[1]) if is_kept else own_state

        for leg in range(first_leg, end_leg):
            undoing = leg >= n_passes
            number = 2 * n_passes - 1 - leg if undoing else leg
            pass_, is_last = passes[number], number == n_passes - 1
            if not (forward or undoing) and (is_kept or is_last):
                continue
            lanes = last_row - row + (1 << bit_count(pass_.low_lane | pass_.high_lane))
            live = pack(1.0, lanes > 1, lanes > 2, lanes > 3)
            for k in range(pass_.first, pass_.end):
                operation, cell = record_at(operations, k), advance(cells, CELL * k)
                sweeps.prepare(operation, turns, pointer_to(angles), angle_rows, trig, cell)

            for block in range(
                pass_.blocks * share // shares, pass_.blocks * (share + 1) // shares
            ):
                origins = _origins_of(pass_, block)
                if undoing and not is_last:
                    _load(pass_, own_state, origins, state, pass_.size)
                    _load(pass_, own_adjoint, origins, adjoint, pass_.size)
                elif undoing and by_rows and is_kept:
                    _copy(as_vectors(forward_state), state, pass_.size)
                else:
                    if number == 0:
                        state_rows = _places(row, last_row, states.shape[1])
                        _start(pass_, states, state_rows, origins, state, by_rows)
                    else:
                        _load(pass_, forward_state, origins, state, pass_.old_size)
                    _run(space, pass_, origins, forward)

                final = record_at(operations, pass_.end - 1)
                if undoing:
                    if is_last and final.kind == BINS:
                        _weigh_by_bins(space, final, masks, origins, wanted, cotangent_rows)
                    elif is_last:
                        _clear(adjoint, pass_.size)
                    _undo(space, pass_, origins, wanted, cotangent_rows)
                    if number > 0:
                        _store(pass_, own_state, origins, state, pass_.old_size)
                        _store(pass_, own_adjoint, origins, adjoint, pass_.old_size)
                    elif pass_.differentiates_state:
                        _write_adjoint(pass_, out, out_rows, origins, adjoint, by_rows, live)
                elif not is_last:
                    _store(pass_, forward_state, origins, state, pass_.size)
                else:
                    if final.kind == OUTCOMES or final.kind == BINS:
                        _add_probabilities(final, masks, origins, state, results, out_rows, live)
                    if by_rows and is_kept:
                        _copy(state, as_vectors(forward_state), pass_.size)

            for k in range(pass_.first_undone if undoing else pass_.first, pass_.end):
                operation, cell = record_at(operations, k), advance(cells, CELL * k)
                if undoing:
                    sweeps.add_gradients(operation, turns, trig, cell, results, out_rows, live)
                elif forward and operation.kind == TERM:
                    scatter_add(advance(results, operation.column), out_rows, 0, live * cell[SUMS])

        task += 1
        if task == min(first + batch, n_tasks):
            count_up(finished, task - first)
            first = task = count_up(taken, batch)

    # Sleeping costs more than either wait. A helper that stays here also leaves the GIL alone.
    if is_helper:
        _await(pointer_to(calls), read_count(pointer_to(calls)) + 1)
    else:
        _await(finished, n_tasks)


@inner
def _await(counter: Pointer, count: int) -> None:
    """Spin until the counter reaches ``count``, or for about 0.1 ms."""
    for _ in range(_PATIENCE):
        if read_count(counter) >= count:
            return


@inner
def _places(row: int, last: int, width: int) -> Places:
    """Where the lanes' rows start in an array. Spare lanes repeat the last row."""
    second, third, fourth = min(row + 1, last), min(row + 2, last), last
    return row * width, second * width, third * width, fourth * width


class _Workspace(NamedTuple):
    """A thread's scratch memory, and the operations that work on it."""

    operations: Pointer
    cells: Pointer
    state: Pointer
    adjoint: Pointer
    phase_table: Pointer


@inner
def _origins_of(pass_: Record, block: int) -> Places:
    """The index in the stored state of each lane's first amplitude."""
    origin, mask = 0, pass_.block_mask
    while block:
        origin |= (mask & -mask) * (block & 1)
        mask &= mask - 1
        block >>= 1
    low, high = pass_.low_lane, pass_.high_lane
    return origin, origin | low, origin | high, origin | low | high


@inner
def _start(
    pass_: Record, states: Floats, rows: Places, origins: Places, state: Pointer, by_rows: bool
) -> None:
    """Fill the first pass's block with |0…0⟩, or with the state at the end of each row."""
    given = advance(pointer_to(states), states.shape[1] - pass_.loaded_columns)
    if not pass_.loaded_columns:
        state[0], state[1] = splat(1.0), splat(0.0)
    elif by_rows:
        for i in range(pass_.old_size):
            state[i] = gather(advance(given, i), rows)
    else:
        _load(pass_, advance(given, rows[0]), origins, state, pass_.old_size)


@inner
def _write_adjoint(
    pass_: Record,
    out: Floats,
    rows: Places,
    origins: Places,
    adjoint: Pointer,
    by_rows: bool,
    live: Vector,
) -> None:
    """Copy a block of the wholly undone adjoint to the loaded state's columns of ``out``."""
    columns = advance(pointer_to(out), out.shape[1] - pass_.loaded_columns)
    if by_rows:
        for i in range(pass_.old_size):
            scatter_add(advance(columns, i), rows, 0, live * adjoint[i])
    else:
        _store(pass_, advance(columns, rows[0]), origins, adjoint, pass_.old_size)


@inner
def _load(pass_: Record, stored: Pointer, origins: Places, block: Pointer, size: int) -> None:
    """Copy a block out of the stored state, splitting it into real and imaginary vectors."""
    offset = ahead = 0
    for count in range(1, _LOOKAHEAD + 1):
        ahead ^= stride(pass_, count)
    for i in range(size // 2):
        prefetch_complex(stored, origins, ahead)
        block[2 * i], block[2 * i + 1] = gather_complex(stored, origins, offset)
        offset ^= stride(pass_, i + 1)
        ahead ^= stride(pass_, i + 1 + _LOOKAHEAD)


@inner
def _store(pass_: Record, stored: Pointer, origins: Places, block: Pointer, size: int) -> None:
    """Copy a block back into the stored state."""
    offset = ahead = 0
    for count in range(1, _LOOKAHEAD + 1):
        ahead ^= stride(pass_, count)
    for i in range(size // 2):
        prefetch_complex(stored, origins, ahead)
        scatter_complex(stored, origins, offset, block[2 * i], block[2 * i + 1])
        offset ^= stride(pass_, i + 1)
        ahead ^= stride(pass_, i + 1 + _LOOKAHEAD)


@inner
def _copy(source: Pointer, target: Pointer, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@inner
def _clear(block: Pointer, size: int) -> None:
    for i in range(size):
        block[i] = splat(0.0)


@inner
def _run(space: _Workspace, pass_: Record, origins: Places, measuring: bool) -> None:
    """Apply a pass to the state block, which grows as it goes."""
    state, size, k = space.state, pass_.old_size, pass_.first
    while k < pass_.end:
        operation, cell = record_at(space.operations, k), advance(space.cells, CELL * k)
        _clear(advance(state, size), operation.size - size)
        size = operation.size
        if operation.kind == GATE:
            sweeps.apply_gate(operation, cell, origins, state)
        elif operation.run > 1:
            phases, table = advance(space.operations, k), space.phase_table
            sweeps.sweep_phase_run(phases, cell, origins, state, space.adjoint, table, 1.0)
        elif operation.kind == PHASE:
            sweeps.apply_phase(operation, cell, origins, state)
        elif measuring and operation.kind == TERM:
            sweeps.measure_term(operation, cell, origins, state)
        k += operation.run


@inner
def _undo(
    space: _Workspace, pass_: Record, origins: Places, cotangents: Pointer, rows: Places
) -> None:
    """Undo a pass on the state and its adjoint, and leave the overlaps in the cells."""
    state, adjoint, k = space.state, space.adjoint, pass_.end
    while k > pass_.first_undone:
        k -= record_at(space.operations, k - 1).run
        operation, cell = record_at(space.operations, k), advance(space.cells, CELL * k)
        if operation.kind == GATE:
            sweeps.undo_gate(operation, cell, origins, state, adjoint)
        elif operation.run > 1:
            phases, table = advance(space.operations, k), space.phase_table
            sweeps.sweep_phase_run(phases, cell, origins, state, adjoint, table, -1.0)
        elif operation.kind == PHASE:
            sweeps.undo_phase(operation, cell, origins, state, adjoint)
        elif operation.kind == TERM:
            weight = gather(advance(cotangents, operation.column), rows)
            sweeps.add_term(operation, weight, origins, state, adjoint)


@inner
def _outcomes_at(origins: Places, readout: Record, masks: Pointer) -> Places:
    """The outcome of each lane's first amplitude."""
    a = b = c = d = 0
    for bit in range(readout.count):
        a |= (bit_count(origins[0] & masks[bit]) & 1) << bit
        b |= (bit_count(origins[1] & masks[bit]) & 1) << bit
        c |= (bit_count(origins[2] & masks[bit]) & 1) << bit
        d |= (bit_count(origins[3] & masks[bit]) & 1) << bit
    return a, b, c, d


@inner
def _places_of_bins(bins: Pointer, first: Places, offset: int, rows: Places) -> Places:
    a, b, c, d = first
    return (
        rows[0] + bins[a ^ offset],
        rows[1] + bins[b ^ offset],
        rows[2] + bins[c ^ offset],
        rows[3] + bins[d ^ offset],
    )


@inner
def _add_probabilities(
    readout: Record,
    masks: Pointer,
    origins: Places,
    state: Pointer,
    out: Pointer,
    rows: Places,
    live: Vector,
) -> None:
    """Add each amplitude's probability to its outcome's column, or to its bin's."""
    first, bins = _outcomes_at(origins, readout, masks), advance(masks, readout.count)
    places = rows[0] | first[0], rows[1] | first[1], rows[2] | first[2], rows[3] | first[3]
    is_binned, outcome = readout.kind == BINS, 0
    for i in range(readout.size // 2):
        real, imaginary = state[2 * i], state[2 * i + 1]
        probability = live * (real * real + imaginary * imaginary)
        if is_binned:
            scatter_add(out, _places_of_bins(bins, first, outcome, rows), 0, probability)
        else:
            scatter_add(out, places, outcome, probability)
        outcome ^= stride(readout, i + 1)


@inner
def _weigh_by_bins(
    space: _Workspace,
    readout: Record,
    masks: Pointer,
    origins: Places,
    cotangents: Pointer,
    rows: Places,
) -> None:
    """Start the adjoint: the bins' cotangents are a diagonal observable, applied to the state."""
    first, bins = _outcomes_at(origins, readout, masks), advance(masks, readout.count)
    state, adjoint, outcome = space.state, space.adjoint, 0
    for i in range(readout.size // 2):
        weight = gather(cotangents, _places_of_bins(bins, first, outcome, rows))
        adjoint[2 * i], adjoint[2 * i + 1] = weight * state[2 * i], weight * state[2 * i + 1]
        outcome ^= stride(readout, i + 1)
