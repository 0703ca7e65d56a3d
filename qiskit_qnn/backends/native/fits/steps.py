"""The compiled loop over models and steps, its update rules, and how threads divide its work.

Models don't depend on each other, so several threads may each lead some. A leader posts a model's
batch, or its validation rows, as a round of tasks on its board. It claims tasks from there, and so
do any helpers that it has. When all are done, the leader alone sums up and updates.
"""

import math

import numpy as np

from qiskit_qnn.arrays import Ints
from qiskit_qnn.backends.native.fits import records
from qiskit_qnn.backends.native.fits.records import (
    ADAGRAD,
    ADAM,
    NESTEROV,
    Batches,
    CircuitTables,
    Examples,
    Log,
    Progress,
    Schedule,
    Scoring,
    SharedArrays,
    ThreadArrays,
)
from qiskit_qnn.backends.native.fits.rows import (
    VALIDATION,
    add_circuit_gradient,
    measure_rows,
    start_gradient,
    weigh_products,
)
from qiskit_qnn.backends.native.instructions import (
    Pointer,
    advance,
    claim_count,
    count_up,
    pointer_to,
    read_count,
)
from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.threads import FINISHED, TAKEN

# The board. Tasks are counted from the call's start, and the rest describes the latest round.
BOARD = range(8)
_POSTED, _CLAIMED, _DONE, _IS_CLOSED, _FIRST_TASK, _MODEL, _BATCH, _N_ROWS = BOARD

# Looks at an empty board before a helper leaves the call: about a millisecond. A wait that long
# means that the cores are busy with other work, and then a helper only holds the leader up.
_PATIENCE = 1_000_000


def take_steps(
    circuit: CircuitTables,
    scoring: Scoring,
    examples: Examples,
    batches: Batches,
    schedule: Schedule,
    progress: Progress,
    shared: SharedArrays,
    own: ThreadArrays,
    log: Log,
    idle_until: int,
    model_counters: Ints,
    board_array: Ints,
    is_helper: bool,
) -> None:
    """Train models through their batches. Each leader claims one after another until none is left.

    A model with no steps left only waits for its validation, up to step ``idle_until`` of the call.
    A model whose logged loss isn't finite stops there.
    """
    board, counters = pointer_to(board_array), pointer_to(model_counters)
    looks = 0
    while is_helper and looks < _PATIENCE and not read_count(advance(board, _IS_CLOSED)):
        looks += 1
        if read_count(advance(board, _CLAIMED)) < read_count(advance(board, _POSTED)):
            _work(circuit, scoring, examples, batches, shared, own, board)
            looks = 0
    if is_helper:
        return

    n_models, n_weights = progress.weights.shape
    look_ahead = schedule.momentum if schedule.rule == NESTEROV else 0.0
    model = count_up(advance(counters, TAKEN), 1)
    while model < n_models:
        n_validation = examples.validation_starts[model + 1] - examples.validation_starts[model]
        for step in range(log.lengths[model], log.records.shape[1]):
            if not progress.remaining[model] and step >= idle_until:
                break
            record, log.lengths[model] = log.records[model, step], step + 1
            if len(log.vectors):
                _log_progress(progress, model, log, step)
            is_time = (progress.step + step) % schedule.validate_every == 0
            if n_validation and progress.unscored[model] and is_time:
                _measure_at(circuit, schedule, progress, shared, model, 0.0)
                _post(board, model, VALIDATION, n_validation, len(own.angles))
                _work(circuit, scoring, examples, batches, shared, own, board)
                loss, score = _collect(board, shared)
                _keep_if_best(progress, model, score, loss, schedule.least_progress)
                record[records.DUE], record[records.VALIDATION_ROWS] = 1, n_validation
                record[records.SCORE], record[records.VALIDATION_LOSS] = score, loss
            if not progress.remaining[model]:
                continue

            n_rows = batches.rows.shape[2]
            while batches.rows[model, step, n_rows - 1] < 0:
                n_rows -= 1
            _measure_at(circuit, schedule, progress, shared, model, look_ahead)
            _post(board, model, step, n_rows, len(own.angles))
            _work(circuit, scoring, examples, batches, shared, own, board)
            loss, _ = _collect(board, shared)
            start_gradient(scoring, shared, n_rows)
            add_circuit_gradient(circuit, shared, n_rows, examples.features.shape[1] + 1)
            square = 0.0
            for i in range(n_weights):
                if schedule.is_frozen[i]:
                    shared.gradient[i] = 0.0
                square += shared.gradient[i] * shared.gradient[i]
            summed_weights = _descend(schedule, progress, shared, model, batches.rates[step])
            record[records.ACTIVE], record[records.TRAINING_ROWS] = 1, n_rows
            record[records.LOSS], record[records.GRADIENT_SQUARE] = loss, square

            waited = progress.updates[model] - progress.progress_at[model]
            gives_up = 0 < schedule.patience[model] <= waited and not progress.unscored[model]
            progress.remaining[model] = 0 if gives_up else progress.remaining[model] - 1
            progress.updates[model] += 1
            progress.unscored[model] = True
            if not math.isfinite(loss + square + summed_weights):
                record[records.LOSS], progress.remaining[model] = math.nan, 0
        count_up(advance(counters, FINISHED), 1)
        model = count_up(advance(counters, TAKEN), 1)
    count_up(advance(board, _IS_CLOSED), 1)


@inner
def _log_progress(progress: Progress, model: int, log: Log, step: int) -> None:
    """Copy a model's progress to the log, before it takes a step."""
    vectors = progress.weights, progress.mean, progress.square, progress.best_weights
    for k in range(len(vectors)):
        for i in range(progress.weights.shape[1]):
            log.vectors[step, k, model, i] = vectors[k][model, i]
    counts = progress.updates[model], progress.remaining[model], progress.progress_at[model]
    scores = 1.0 * progress.unscored[model], progress.best_score[model], progress.best_loss[model]
    for k in range(len(counts)):
        log.numbers[step, k, model], log.numbers[step, 3 + k, model] = counts[k], scores[k]


@inner
def _measure_at(
    circuit: CircuitTables,
    schedule: Schedule,
    progress: Progress,
    shared: SharedArrays,
    model: int,
    look_ahead: float,
) -> None:
    """Set the point to measure: the model's weights, less ``look_ahead`` times its velocity."""
    for i in range(progress.weights.shape[1]):
        ahead = 0.0 if schedule.is_frozen[i] else look_ahead
        shared.point[i] = progress.weights[model, i] - ahead * progress.mean[model, i]
    weigh_products(circuit, shared)


@inner
def _post(board: Pointer, model: int, batch: int, n_rows: int, rows_per_task: int) -> None:
    """Post a batch, or the validation rows, as a round of tasks for threads to claim."""
    board[_FIRST_TASK], board[_MODEL] = board[_POSTED], model
    board[_BATCH], board[_N_ROWS] = batch, n_rows
    count_up(advance(board, _POSTED), (n_rows + rows_per_task - 1) // rows_per_task)


@inner
def _work(
    circuit: CircuitTables,
    scoring: Scoring,
    examples: Examples,
    batches: Batches,
    shared: SharedArrays,
    own: ThreadArrays,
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
                circuit, scoring, examples, batches, shared, own, model, batch, n_rows, first
            )
            count_up(advance(board, _DONE), 1)


@inner
def _collect(board: Pointer, shared: SharedArrays) -> tuple[float, float]:
    """Wait for the round's last task, and sum the rows' losses and scores."""
    while read_count(advance(board, _DONE)) < board[_POSTED]:
        pass
    loss = score = 0.0
    for row in range(board[_N_ROWS]):
        loss += shared.losses[row]
        score += shared.scores[row]
    return loss, score


@inner
def _descend(
    schedule: Schedule, progress: Progress, shared: SharedArrays, model: int, rate: float
) -> float:
    """Update a model's weights and moments by its rule. Returns the sum of the new weights."""
    n_weights = progress.weights.shape[1]
    weights = advance(pointer_to(progress.weights), model * n_weights)
    mean = advance(pointer_to(progress.mean), model * n_weights)
    square = advance(pointer_to(progress.square), model * n_weights)
    gradient, penalty = pointer_to(shared.gradient), pointer_to(schedule.penalty)
    momentum, decay, epsilon = schedule.momentum, schedule.square_decay, schedule.epsilon
    final = schedule.final_rate_fraction
    left = math.sin(math.pi / 2 * progress.remaining[model] / max(1, progress.planned[model]))
    rate *= final + (1 - final) * (left * left)
    for i in range(n_weights):
        gradient[i] += penalty[i] * shared.point[i]

    if schedule.rule == ADAM:
        t = progress.updates[model] + 1.0
        rate = rate * math.sqrt(1 - decay**t) / (1 - momentum**t)
        for i in range(n_weights):
            mean[i] = momentum * mean[i] + (1 - momentum) * gradient[i]
            square[i] = decay * square[i] + (1 - decay) * (gradient[i] * gradient[i])
            weights[i] -= rate * mean[i] / (math.sqrt(square[i]) + epsilon)
    elif schedule.rule == ADAGRAD:
        for i in range(n_weights):
            square[i] += gradient[i] * gradient[i]
            weights[i] -= rate * gradient[i] / math.sqrt(square[i] + epsilon)
    elif schedule.rule == NESTEROV:
        for i in range(n_weights):
            mean[i] = momentum * mean[i] + rate * gradient[i]
            weights[i] -= mean[i]
    else:
        for i in range(n_weights):
            weights[i] -= rate * gradient[i]

    total = 0.0
    for i in range(n_weights):
        if schedule.is_frozen[i]:  # Momentum from an earlier fit may have moved it.
            weights[i] = shared.point[i]
        total += weights[i]
    return total


@inner
def _keep_if_best(progress: Progress, model: int, score: float, loss: float, least: float) -> None:
    """Note a model's validation. A lower loss breaks a tie in score."""
    score = np.rint(score * 1e12) / 1e12  # Equal counts of right answers must tie.
    best_score, best_loss = progress.best_score[model], progress.best_loss[model]
    if score > best_score or (score == best_score and loss < best_loss):
        if score > best_score + least or loss < best_loss - least:
            progress.progress_at[model] = progress.updates[model]
        progress.best_score[model], progress.best_loss[model] = score, loss
        for i in range(progress.weights.shape[1]):
            progress.best_weights[model, i] = progress.weights[model, i]
    progress.unscored[model] = False
