"""The records in which a fit reaches the compiled loop. They are data, so one loop runs any fit.

Every array is C-contiguous and writable, and every number has exactly the type that is named.
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from qiskit_qnn.arrays import Bools, Floats, Ints

SGD, NESTEROV, ADAM, ADAGRAD = range(4)
CROSS_ENTROPY, SQUARED_ERROR, SIGNED_SQUARED_ERROR = range(3)

#: The numbers in a record of the log. Those of a model that was idle, or not due, are 0.
LOG_COLUMNS = range(8)
ACTIVE, TRAINING_ROWS, LOSS, GRADIENT_SQUARE = LOG_COLUMNS[:4]
DUE, VALIDATION_ROWS, SCORE, VALIDATION_LOSS = LOG_COLUMNS[4:]


class CircuitTables(NamedTuple):
    """A plan's tables, with the maps to its angles and from its terms."""

    passes: NDArray[Any]
    operations: NDArray[Any]
    turns: NDArray[Any]
    outcome_masks: NDArray[Any]
    end_leg: int
    #: Where ``kernel.simulate`` is in this process's memory.
    kernel_address: int
    #: Slot s sums the products ``starts[s]`` to ``starts[s + 1]``. Product k is ``coefficients[k]``
    #: × feature ``feature_of[k]`` × weight ``weight_of[k]``, where the index past the last is a 1.
    starts: Ints
    feature_of: Ints
    weight_of: Ints
    coefficients: Floats
    #: outputs = the terms' values @ observables + offsets
    observables: Floats
    offsets: Floats


class Scoring(NamedTuple):
    """The head and the kind of loss.

    The scores are gain · outputs @ A + b, or with ``bias_only`` outputs + b.
    """

    gain: float
    bias_only: bool
    loss: int


class Examples(NamedTuple):
    """The rows of a fit. Model m's target for row i is ``codes[m, labels[i]]``."""

    features: Floats
    labels: Ints
    codes: Floats
    row_weights: Floats
    #: Each model's mean over its training rows, and its sum over its validation rows.
    mean_weight: Floats
    validation_weight: Floats
    #: Model m validates on ``validation_rows[validation_starts[m] : validation_starts[m + 1]]``.
    validation_rows: Ints
    validation_starts: Ints


class Batches(NamedTuple):
    """The rows, the feature noise and the learning rates for the steps of one call."""

    #: (models, steps, width), padded with -1.
    rows: Ints
    #: (models, steps, width, features), or empty.
    noise: Floats
    #: (steps,), before they fall towards ``final_rate_fraction``.
    rates: Floats


class Schedule(NamedTuple):
    """How the weights are updated, and when they are validated."""

    rule: int
    final_rate_fraction: float
    momentum: float
    square_decay: float
    epsilon: float
    #: One for each of a model's weights.
    penalty: Floats
    is_frozen: Bools
    validate_every: int
    #: The updates without progress after which each model ends, or 0 for no limit.
    patience: Ints
    least_progress: float


class Progress(NamedTuple):
    """The state of training, with the models on the first axis. The loop changes it in place."""

    step: int
    planned: Ints
    weights: Floats
    #: The running mean of the gradient or of the change, and that of the gradient's square.
    mean: Floats
    square: Floats
    best_weights: Floats
    updates: Ints
    remaining: Ints
    progress_at: Ints
    unscored: Bools
    best_score: Floats
    best_loss: Floats


class Log(NamedTuple):
    """What each model did in each step of a call."""

    #: (models, steps, columns)
    records: Floats
    #: The steps that each model has been through.
    lengths: Ints
    #: What a step may change in ``Progress``, in its order, as it was before each step:
    #: (steps, 4, models, weights) and (steps, 6, models). They have no steps if it isn't wanted.
    vectors: Floats
    numbers: Floats


class SharedArrays(NamedTuple):
    """The arrays that all threads working on one model share."""

    #: The weights to measure at, and then a 1. The gradient has the same length.
    point: Floats
    gradient: Floats
    #: Each product's coefficient × weight.
    factors: Floats
    #: Vectors with a row in each lane: (groups, features + 1) and (groups, slots).
    features: Floats
    d_angles: Floats
    #: By row. Losses and scores are weighted already.
    outputs: Floats
    d_scores: Floats
    losses: Floats
    scores: Floats


class ThreadArrays(NamedTuple):
    """One thread's memory for the rows of one task."""

    features: Floats
    angles: Floats
    values: Floats
    d_values: Floats
    d_angles: Floats
    outputs: Floats
    scores: Floats
    #: As ``kernel.simulate`` takes them.
    kept: Floats
    stored: Floats
    scratch: Floats
    counters: Ints
