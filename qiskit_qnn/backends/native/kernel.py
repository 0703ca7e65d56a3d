"""The one compiled function that runs every plan, forward or backward.

Its work is counted in legs. With P passes, leg k < P runs pass k, and leg P + k undoes pass
P - 1 - k. The last pass stores nothing, so leg P runs it again block by block before undoing it.
"""

from typing import Any

from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native import blocks
from qiskit_qnn.backends.native.angles import add_gradients, forget, prepare
from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.pointers import (
    Pointer,
    advance,
    bit_count,
    count_up,
    pointer_to,
    read_count,
    record_at,
)
from qiskit_qnn.backends.native.tables import (
    BINS,
    BLOCK_BITS,
    CELL,
    FINISHED,
    LANES,
    OUTCOMES,
    SUMS,
    TAKEN,
    TERM,
    TRIG,
)
from qiskit_qnn.backends.native.vectors import Places, as_vectors, pack, scatter_add, splat

# The odd cache lines keep the same position of two blocks out of one cache set.
_BLOCK_ROOM = (2 << BLOCK_BITS) + 34
# Reads of a counter before a thread gives up and sleeps: about 0.1 ms.
_PATIENCE = 400_000


def scratch_doubles(n_operations: int, n_turns: int) -> int:
    """The room for a state block, its adjoint, a table of phases, the cells and the turns."""
    return LANES * (3 * _BLOCK_ROOM + CELL * n_operations + TRIG * n_turns + 2)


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
    batch: int,
    counters: NDArray[Any],
    calls: NDArray[Any],
    is_helper: bool,
    stored: Floats,
    scratch: Floats,
) -> None:
    """Run a plan on rows of angles, and add the values or the gradients to ``out``.

    Each thread that calls this takes ``batch`` tasks at a time, until none is left.
    A task is a row, or with one pass a row per lane. With ``slices``, there is one row and one leg,
    and a task is a share of its blocks with a row of ``out`` to itself.
    The first tasks each have a row of ``kept``, which carries their state to the backward call.
    ``stored`` holds the state between passes, and in its second half the adjoint.
    """
    operations, turns = pointer_to(operation_table), pointer_to(turn_table)
    state = as_vectors(pointer_to(scratch))
    adjoint, cells = advance(state, _BLOCK_ROOM), advance(state, 3 * _BLOCK_ROOM)
    space = blocks.Workspace(operations, cells, state, adjoint, advance(state, 2 * _BLOCK_ROOM))
    trig = advance(cells, CELL * len(operation_table))
    forget(trig, len(turn_table))
    own_state, results = pointer_to(stored), pointer_to(out)
    masks, wanted = pointer_to(outcome_masks), pointer_to(cotangents)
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
                prepare(operation, turns, pointer_to(angles), angle_rows, trig, cell)

            for block in range(
                pass_.blocks * share // shares, pass_.blocks * (share + 1) // shares
            ):
                origins = blocks.origins_of(pass_, block)
                if undoing and not is_last:
                    blocks.load(pass_, own_state, origins, state, pass_.size)
                    blocks.load(pass_, own_adjoint, origins, adjoint, pass_.size)
                elif undoing and by_rows and is_kept:
                    blocks.copy(as_vectors(forward_state), state, pass_.size)
                else:
                    if number == 0:
                        state[0], state[1] = splat(1.0), splat(0.0)
                    else:
                        blocks.load(pass_, forward_state, origins, state, pass_.old_size)
                    blocks.run(space, pass_, origins, forward)

                final = record_at(operations, pass_.end - 1)
                if undoing:
                    if is_last and final.kind == BINS:
                        blocks.weigh_by_bins(space, final, masks, origins, wanted, cotangent_rows)
                    elif is_last:
                        blocks.clear(adjoint, pass_.size)
                    blocks.undo(space, pass_, origins, wanted, cotangent_rows)
                    if number > 0:
                        blocks.store(pass_, own_state, origins, state, pass_.old_size)
                        blocks.store(pass_, own_adjoint, origins, adjoint, pass_.old_size)
                elif not is_last:
                    blocks.store(pass_, forward_state, origins, state, pass_.size)
                else:
                    if final.kind == OUTCOMES or final.kind == BINS:
                        blocks.add_probabilities(
                            final, masks, origins, state, results, out_rows, live
                        )
                    if by_rows and is_kept:
                        blocks.copy(state, as_vectors(forward_state), pass_.size)

            for k in range(pass_.first_undone if undoing else pass_.first, pass_.end):
                operation, cell = record_at(operations, k), advance(cells, CELL * k)
                if undoing:
                    add_gradients(operation, turns, trig, cell, results, out_rows, live)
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
