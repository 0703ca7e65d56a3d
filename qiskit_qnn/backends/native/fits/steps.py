"""The compiled loop over steps and models, and how its threads divide the rows.

The leading thread posts a model's batch, or its validation rows, as a round of tasks on a board.
Every thread claims tasks from there. When all are done, the leader alone sums up and updates.
"""

import math

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.native.fits import records
from qiskit_qnn.backends.native.fits.mixing import add_circuit_gradient, weigh_products
from qiskit_qnn.backends.native.fits.records import (
    Batches,
    Circuit,
    Examples,
    Private,
    Progress,
    Readout,
    Schedule,
    Shared,
)
from qiskit_qnn.backends.native.fits.rows import VALIDATION, measure_rows
from qiskit_qnn.backends.native.fits.updates import descend, keep_if_best, start_gradient
from qiskit_qnn.backends.native.jit import borrowing
from qiskit_qnn.backends.native.pointers import (
    Pointer,
    advance,
    claim_count,
    count_up,
    pointer_to,
    read_count,
)

# The board. Tasks are counted from the call's start, and the rest describes the latest round.
BOARD = range(8)
_POSTED, _CLAIMED, _DONE, _IS_CLOSED, _FIRST_TASK, _MODEL, _BATCH, _N_ROWS = BOARD

# Looks at an empty board before a helper leaves the call: about a millisecond. A wait that long
# means that the cores are busy with other work, and then a helper only holds the leader up.
_PATIENCE = 1_000_000


def take_steps(
    circuit: Circuit,
    readout: Readout,
    examples: Examples,
    batches: Batches,
    schedule: Schedule,
    progress: Progress,
    shared: Shared,
    own: Private,
    log: Floats,
    board_array: Ints,
    is_helper: bool,
) -> int:
    """Take a step for each row of ``log``, and return how many were taken.

    It ends early when no model has steps left, or after a step whose logged loss isn't finite.
    """
    board = pointer_to(board_array)
    if is_helper:
        looks = 0
        while looks < _PATIENCE and not read_count(advance(board, _IS_CLOSED)):
            looks += 1
            if read_count(advance(board, _CLAIMED)) < read_count(advance(board, _POSTED)):
                _work(circuit, readout, examples, batches, shared, own, board)
                looks = 0
        return 0

    n_models, n_weights = progress.weights.shape
    taken, is_over = 0, False
    while taken < len(log) and not is_over:
        record, is_over = log[taken], True
        is_time_to_validate = (progress.step + taken) % schedule.validate_every == 0
        for model in range(n_models):
            n_validation = examples.validation_starts[model + 1] - examples.validation_starts[model]
            if n_validation and progress.unscored[model] and is_time_to_validate:
                for i in range(n_weights):
                    shared.point[i] = progress.weights[model, i]
                weigh_products(circuit, shared)
                _post(board, model, VALIDATION, n_validation, len(own.angles))
                _work(circuit, readout, examples, batches, shared, own, board)
                loss, score = _collect(board, shared)
                keep_if_best(progress, model, score, loss, schedule.least_progress)
                record[records.DUE] += 1
                record[records.SCORE] += score
                record[records.VALIDATION_LOSS] += loss
                record[records.ROWS] += n_validation
                record[records.MOST_VALIDATED] = max(record[records.MOST_VALIDATED], n_validation)
            if not progress.remaining[model]:
                continue

            n_rows = batches.rows.shape[2]
            while batches.rows[model, taken, n_rows - 1] < 0:
                n_rows -= 1
            look_ahead = schedule.momentum if schedule.rule == records.NESTEROV else 0.0
            for i in range(n_weights):
                shared.point[i] = progress.weights[model, i] - look_ahead * progress.mean[model, i]
            weigh_products(circuit, shared)
            _post(board, model, taken, n_rows, len(own.angles))
            _work(circuit, readout, examples, batches, shared, own, board)
            loss, _ = _collect(board, shared)
            start_gradient(readout, shared, n_rows)
            add_circuit_gradient(circuit, shared, n_rows, examples.features.shape[1] + 1)
            square = 0.0
            for i in range(n_weights):
                square += shared.gradient[i] * shared.gradient[i]
            summed_weights = descend(schedule, progress, shared, model)
            record[records.ACTIVE] += 1
            record[records.LOSS] += loss if math.isfinite(square + summed_weights) else math.nan
            record[records.GRADIENT_SQUARE] += square
            record[records.ROWS] += n_rows

            waited = progress.updates[model] - progress.progress_at[model]
            gives_up = 0 < schedule.patience[model] <= waited and not progress.unscored[model]
            progress.remaining[model] = 0 if gives_up else progress.remaining[model] - 1
            progress.updates[model] += 1
            progress.unscored[model] = True
            is_over = is_over and not progress.remaining[model]
        is_over = is_over or not math.isfinite(record[records.LOSS])
        taken += 1
    count_up(advance(board, _IS_CLOSED), 1)
    return taken


@borrowing
def _post(board: Pointer, model: int, batch: int, n_rows: int, rows_per_task: int) -> None:
    board[_FIRST_TASK], board[_MODEL] = board[_POSTED], model
    board[_BATCH], board[_N_ROWS] = batch, n_rows
    count_up(advance(board, _POSTED), (n_rows + rows_per_task - 1) // rows_per_task)


@borrowing
def _work(
    circuit: Circuit,
    readout: Readout,
    examples: Examples,
    batches: Batches,
    shared: Shared,
    own: Private,
    board: Pointer,
) -> None:
    """Do tasks until none is left to claim."""
    while True:
        task = read_count(advance(board, _CLAIMED))
        if task >= read_count(advance(board, _POSTED)):
            return
        if claim_count(advance(board, _CLAIMED), task):
            # The round can't end before this task does, so the board still describes it.
            model, batch, n_rows = board[_MODEL], board[_BATCH], board[_N_ROWS]
            first = (task - board[_FIRST_TASK]) * len(own.angles)
            measure_rows(
                circuit, readout, examples, batches, shared, own, model, batch, n_rows, first
            )
            count_up(advance(board, _DONE), 1)


@borrowing
def _collect(board: Pointer, shared: Shared) -> tuple[float, float]:
    """Wait for the round's last task, and sum the rows' losses and scores."""
    while read_count(advance(board, _DONE)) < board[_POSTED]:
        pass
    loss = score = 0.0
    for row in range(board[_N_ROWS]):
        loss += shared.losses[row]
        score += shared.scores[row]
    return loss, score
