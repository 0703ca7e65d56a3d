"""Using a model's measured rows: the head's gradient, the update, and keeping the best weights."""

import math

import numpy as np

from qiskit_qnn.backends.native.fits.records import (
    ADAGRAD,
    ADAM,
    NESTEROV,
    Progress,
    Schedule,
    Scoring,
    SharedArrays,
)
from qiskit_qnn.backends.native.jit import borrowing
from qiskit_qnn.backends.native.pointers import advance, pointer_to


@borrowing
def start_gradient(scoring: Scoring, shared: SharedArrays, n_rows: int) -> None:
    """Set the gradient to the derivatives by the head's weights, and the others to 0."""
    gradient, n_outputs = shared.gradient, shared.outputs.shape[1]
    for i in range(len(gradient)):
        gradient[i] = 0.0
    n_scores = shared.d_scores.shape[1]
    d_bias = advance(pointer_to(gradient), len(gradient) - 1 - n_scores)
    d_matrix = advance(d_bias, -n_outputs * n_scores)
    for row in range(n_rows):
        for k in range(n_scores):
            d_score = shared.d_scores[row, k]
            d_bias[k] += d_score
            for j in range(0 if scoring.bias_only else n_outputs):
                d_matrix[j * n_scores + k] += scoring.gain * shared.outputs[row, j] * d_score


@borrowing
def descend(schedule: Schedule, progress: Progress, shared: SharedArrays, model: int) -> float:
    """Update a model's weights and moments by its rule. Returns the sum of the new weights."""
    weights, mean, square = progress.weights[model], progress.mean[model], progress.square[model]
    gradient, penalty, n_weights = shared.gradient, schedule.penalty[model], len(weights)
    momentum, decay, epsilon = schedule.momentum, schedule.square_decay, schedule.epsilon
    rate, final = schedule.learning_rate, schedule.final_rate_fraction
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
        total += weights[i]
    return total


@borrowing
def keep_if_best(progress: Progress, model: int, score: float, loss: float, least: float) -> None:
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
