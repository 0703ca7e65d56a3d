"""Measuring rows in compiled code: features → angles → circuit → head → loss, and the way back.

A task is some rows of one model. A row's results don't depend on the task that it is in, so tasks
may have any size. Features and angles go four rows at a time, one in each lane of a vector.
"""

import math

from qiskit_qnn.backends.native.cpu.passes import SIMULATE_TYPES
from qiskit_qnn.backends.native.fits.records import (
    CROSS_ENTROPY,
    SQUARED_ERROR,
    Batches,
    CircuitTables,
    Examples,
    Scoring,
    SharedArrays,
    ThreadArrays,
)
from qiskit_qnn.backends.native.instructions import (
    LANES,
    Pointer,
    advance,
    as_vectors,
    gather,
    lane,
    pack,
    pointer_to,
    splat,
)
from qiskit_qnn.backends.native.jit import caller, inner

#: Stands for the number of a batch, where the rows are the validation rows.
VALIDATION = -1

_simulate = caller(SIMULATE_TYPES)


@inner
def weigh_products(circuit: CircuitTables, shared: SharedArrays) -> None:
    """Multiply each product's coefficient by its weight, once for all rows."""
    point = pointer_to(shared.point)
    for k in range(len(shared.factors)):
        shared.factors[k] = circuit.coefficients[k] * point[circuit.weight_of[k]]


@inner
def measure_rows(
    circuit: CircuitTables,
    scoring: Scoring,
    examples: Examples,
    batches: Batches,
    shared: SharedArrays,
    own: ThreadArrays,
    model: int,
    batch: int,
    n_all: int,
    first: int,
) -> None:
    """Find the loss of one task's rows and, in training, its derivatives by their angles.

    The task begins at row ``first`` of the ``n_all`` in the batch.
    """
    n_rows, is_training = min(len(own.angles), n_all - first), batch != VALIDATION
    if is_training:
        start = (model * batches.rows.shape[1] + batch) * batches.rows.shape[2] + first
        rows, total_weight = pointer_to(batches.rows), n_all * examples.mean_weight[model]
    else:
        start = examples.validation_starts[model] + first
        rows, total_weight = pointer_to(examples.validation_rows), examples.validation_weight[model]
    rows = advance(rows, start)

    n_features, n_slots = examples.features.shape[1], own.angles.shape[1]
    starts, feature_of = pointer_to(circuit.starts), pointer_to(circuit.feature_of)
    for row in range(0, n_rows, LANES):
        features, last = as_vectors(pointer_to(own.features)), min(LANES, n_rows - row) - 1
        if is_training:  # The chain rule reads them again.
            features = as_vectors(pointer_to(shared.features))
            features = advance(features, (first + row) // LANES * (n_features + 1))
        noise = advance(pointer_to(batches.noise), (start + row) * n_features)
        is_noised = is_training and batches.noise.size > 0
        table = pointer_to(examples.features)
        _load(table, advance(rows, row), last, n_features, noise, is_noised, features)
        angles = advance(pointer_to(own.angles), row * n_slots)
        _mix(starts, feature_of, pointer_to(shared.factors), features, n_slots, angles)
    _run_circuit(circuit, own, n_rows, 0, n_rows * is_training)

    n_terms, n_outputs = circuit.observables.shape
    n_scores = len(own.scores)
    bias = advance(pointer_to(shared.point), len(shared.point) - 1 - n_scores)
    matrix = advance(bias, -n_outputs * n_scores)
    observables = pointer_to(circuit.observables)
    for row in range(n_rows):
        outputs, scores = pointer_to(own.outputs), pointer_to(own.scores)
        if is_training:
            outputs = advance(pointer_to(shared.outputs), (first + row) * n_outputs)
            scores = advance(pointer_to(shared.d_scores), (first + row) * n_scores)
        values = advance(pointer_to(own.values), row * n_terms)
        _multiply(values, observables, n_terms, n_outputs, n_outputs, 1, 1.0, outputs)
        for j in range(n_outputs):
            outputs[j] += circuit.offsets[j]
        if scoring.bias_only:
            scores[0] = outputs[0]
        else:
            _multiply(outputs, matrix, n_outputs, n_scores, n_scores, 1, scoring.gain, scores)
        for k in range(n_scores):
            scores[k] += bias[k]

        code = model * examples.codes.shape[1] + examples.labels[rows[row]]
        targets = advance(pointer_to(examples.codes), code * n_scores)
        weight = examples.row_weights[rows[row]] / total_weight
        loss, score = _loss_and_score(scoring.loss, scores, targets, n_scores, weight)
        shared.losses[first + row], shared.scores[first + row] = weight * loss, weight * score

        if is_training:
            d_outputs = pointer_to(own.outputs)
            if scoring.bias_only:
                d_outputs[0] = scores[0]
            else:
                _multiply(scores, matrix, n_scores, n_outputs, 1, n_scores, scoring.gain, d_outputs)
            d_values = advance(pointer_to(own.d_values), row * n_terms)
            _multiply(d_outputs, observables, n_outputs, n_terms, 1, n_outputs, 1.0, d_values)

    if is_training:
        _run_circuit(circuit, own, n_rows, n_rows, n_rows)
        for row in range(0, n_rows, LANES):
            group = (first + row) // LANES
            by_slot = advance(as_vectors(pointer_to(shared.d_angles)), group * n_slots)
            by_row = advance(pointer_to(own.d_angles), row * n_slots)
            for slot in range(n_slots):
                places = 0, n_slots, 2 * n_slots, 3 * n_slots
                by_slot[slot] = gather(advance(by_row, slot), places)


@inner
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


@inner
def add_circuit_gradient(
    circuit: CircuitTables, shared: SharedArrays, n_rows: int, n_columns: int
) -> None:
    """Add the derivatives by the circuit's weights to ``shared.gradient``.

    Rows are summed in their order, so that it doesn't matter which thread measured which.
    """
    features, d_angles = pointer_to(shared.features), pointer_to(shared.d_angles)
    gradient, no_weight = pointer_to(shared.gradient), len(shared.gradient) - 1
    n_slots, n_groups = len(circuit.starts) - 1, (n_rows + LANES - 1) // LANES
    weight_of, feature_of = pointer_to(circuit.weight_of), pointer_to(circuit.feature_of)
    coefficients = pointer_to(circuit.coefficients)
    for slot in range(n_slots):
        by_angle = advance(as_vectors(d_angles), slot)
        for k in range(circuit.starts[slot], circuit.starts[slot + 1]):
            if weight_of[k] != no_weight:
                feature, total = advance(as_vectors(features), feature_of[k]), splat(0.0)
                for group in range(n_groups):
                    total = total + by_angle[group * n_slots] * feature[group * n_columns]
                summed = (lane(total, 0) + lane(total, 1)) + (lane(total, 2) + lane(total, 3))
                gradient[weight_of[k]] += coefficients[k] * summed


@inner
def _load(
    table: Pointer,
    rows: Pointer,
    last: int,
    n_features: int,
    noise: Pointer,
    is_noised: bool,
    features: Pointer,
) -> None:
    """Load four rows' features into vectors, and then one of ones. Spare lanes repeat ``last``."""
    b, c = min(1, last), min(2, last)
    places = rows[0] * n_features, rows[b] * n_features, rows[c] * n_features
    for j in range(n_features):
        features[j] = gather(advance(table, j), (*places, rows[last] * n_features))
    if is_noised:
        for j in range(n_features):
            second, third = noise[b * n_features + j], noise[c * n_features + j]
            features[j] = features[j] + pack(noise[j], second, third, noise[last * n_features + j])
    features[n_features] = splat(1.0)


@inner
def _mix(
    starts: Pointer,
    feature_of: Pointer,
    factors: Pointer,
    features: Pointer,
    n_slots: int,
    angles: Pointer,
) -> None:
    """Write the (4, slots) ``angles`` of one group of rows."""
    for slot in range(n_slots):
        k, end = starts[slot], starts[slot + 1]
        total = splat(0.0)
        if k + 4 <= end:
            # Four sums take turns, so that none waits for its last addition.
            second = third = fourth = total
            while k + 4 <= end:
                total = total + factors[k] * features[feature_of[k]]
                second = second + factors[k + 1] * features[feature_of[k + 1]]
                third = third + factors[k + 2] * features[feature_of[k + 2]]
                fourth = fourth + factors[k + 3] * features[feature_of[k + 3]]
                k += 4
            total = (total + second) + (third + fourth)
        while k < end:
            total = total + factors[k] * features[feature_of[k]]
            k += 1
        for row in range(LANES):
            angles[row * n_slots + slot] = lane(total, row)


@inner
def _run_circuit(
    circuit: CircuitTables, own: ThreadArrays, n_rows: int, n_undone: int, n_kept: int
) -> None:
    """Fill ``own.values``, or if rows are to be undone, ``own.d_angles``."""
    out, end_leg = own.values, len(circuit.passes)
    if n_undone:
        out, end_leg = own.d_angles, circuit.end_leg
    results = pointer_to(out)
    for i in range(out.size):
        results[i] = 0.0
    own.counters[0] = own.counters[1] = 0
    arguments = (
        circuit.passes,
        circuit.operations,
        circuit.turns,
        circuit.outcome_masks,
        own.angles[:n_rows],
        own.angles,
        own.d_values[:n_undone],
        out,
        own.kept[:n_kept],
        0,
        end_leg,
        0,
        n_rows,
        own.counters,
        own.counters[2:],
        False,
        own.stored,
        own.scratch,
    )
    _simulate(circuit.kernel_address, arguments)


@inner
def _multiply(
    vector: Pointer,
    matrix: Pointer,
    n_in: int,
    n_out: int,
    stride_in: int,
    stride_out: int,
    factor: float,
    out: Pointer,
) -> None:
    """Set ``out`` to factor · vector @ matrix. Swapping the strides transposes the matrix."""
    for j in range(n_out):
        total = 0.0
        for i in range(n_in):
            total += vector[i] * matrix[i * stride_in + j * stride_out]
        out[j] = factor * total


@inner
def _loss_and_score(
    kind: int, scores: Pointer, targets: Pointer, n_scores: int, weight: float
) -> tuple[float, float]:
    """A row's loss and validation score. ``scores`` become the weighted loss's derivatives."""
    loss = 0.0
    if kind == CROSS_ENTROPY:
        chosen = wanted = 0
        for k in range(1, n_scores):
            chosen = k if scores[k] > scores[chosen] else chosen
            wanted = k if targets[k] > targets[wanted] else wanted
        highest, total = scores[chosen], 0.0
        for k in range(n_scores):
            loss -= (scores[k] - highest) * targets[k]
            scores[k] = math.exp(scores[k] - highest)
            total += scores[k]
        for k in range(n_scores):
            scores[k] = (scores[k] / total - targets[k]) * weight
        return loss + math.log(total), 1.0 * (chosen == wanted)

    has_right_sign = (scores[0] > 0) == (targets[0] > 0)
    for k in range(n_scores):
        error = scores[k] - targets[k]
        loss += error * error
        scores[k] = error * (2 / n_scores) * weight
    loss /= n_scores
    return loss, 1 - loss if kind == SQUARED_ERROR else 1.0 * has_right_sign
