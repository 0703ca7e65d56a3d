"""Training on every row through a classical surrogate, which each job learns from the backend.

A job measures the outputs and their derivatives at a few hundred settings of the uploaded angles,
and ``series.py`` regresses those. Adam then trains on the whole table, while no circuit runs. So
the cost in jobs and shots doesn't depend on the number of rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, one_thread, vecmat
from qiskit_qnn.circuits.loading import StateMap, TreeMap
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.training.batches import Batcher, PaddedRows
from qiskit_qnn.training.optimizers.descent import ADAM_BETA2, EPSILON
from qiskit_qnn.training.optimizers.gauss_newton import GaussNewton
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Query, Update
from qiskit_qnn.training.optimizers.schedules import Outline, new_model_rate
from qiskit_qnn.training.optimizers.series import Cones, Series
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import NamedArrays, Settings, State

# An output may see this many uploaded angles. Each one more triples its products.
_MOST_UPLOADS = 6
# The products of the usual model, with two layers. Smaller cones get as many shots as it does.
_USUAL_PRODUCTS = 3**4
_JOBS, _JOBS_OF_A_WARM_START = 6, 3
# A job takes up to this many rows of the table, and repeats them to have enough for each product.
_MOST_ROWS, _ROWS_PER_PRODUCT = 640, 3
# Over all the rows of a job, each shift gets about this many shots for each product.
_SHOTS_PER_PRODUCT, _FEWEST_SHOTS = 22, 2
# A wider circuit fits on a chip fewer times, and leans less on any one output. So past this width
# it gets fewer shots, down to half, and a job takes no longer.
_WIDE = 16
# The shares of rows that get random angles: in the first job, and once the real ones have spread.
_FIRST_RANDOM, _LATER_RANDOM = 0.8, 0.4
# The device strays if, beyond shot noise, the series leaves this share of the outputs' variance
# unexplained. The share is of at least the second number, since the outputs may hardly vary.
_STRAY_SHARE, _LEAST_VARIANCE = 0.04, 1e-3
# Gauss-Newton learns only from the rows that are measured. If a job holds less than this fraction
# of them, even a rough series that serves them all does better.
_FRACTION_TO_HAND_OVER = 0.2
# The standard errors by which a check must fail.
_SURE = 4

# Adam's batch, and the limits to its steps: over a whole fit, and after one job.
_BATCH, _FEWEST_STEPS, _MOST_STEPS, _FEWEST_STEPS_A_JOB = 128, 600, 6000, 50
# The loss gains ½·damping·‖δ‖², for the gates' move δ. The damping rises toward the last job.
_DAMPING = 0.05
# Outputs are blurred in training as they will be in a prediction, by its shots and by the
# differences between a device's qubits.
_BLUR = 0.06

# From this many rows for each product, a job is smaller than one of Gauss-Newton's.
_ROWS_TO_PAY_OFF = 6
# With this many features, Gauss-Newton fits the shot noise of each row's own derivatives.
_MANY_FEATURES = 100
# On other tables, Gauss-Newton is kept unless its plan takes this many times the shots.
_DEARER = 2


class Surrogate(GaussNewton):
    """Learns the circuit as a series in its uploaded angles, and trains on all rows through that.

    It needs outputs that each see at most six angles that depend on the features.

    A job has the form of one of Gauss-Newton's. But some of its rows get random uploaded angles,
    and the outputs are measured twice at the same weights, which shows their noise. If the series
    can't explain them, the device strays from its light cones, and Gauss-Newton takes the jobs that
    are left, or on a large table the last. That job measures real rows only, and refits the head.
    """

    name = "surrogate"

    def schedule(self, outline: Outline) -> Settings:
        """Take a few jobs, whose shots depend on the circuit and not on the table."""
        if reason := _why_not_learnable(outline):
            raise ConfigError(f"optimizer={self.name!r} {reason} Use 'gauss_newton' instead.")
        asked, shape, is_new = outline.asked, outline.shape, outline.stage == "first"
        batch_size, shots = _job_size(outline)
        jobs = _JOBS if is_new else _JOBS_OF_A_WARM_START
        sizes = asked._replace(
            batch_size=batch_size,
            shots=shots,
            max_steps=asked.max_steps or (None if asked.epochs else jobs),
        )
        settings = super().schedule(replace(outline, asked=sizes, difficulty=lambda: None))
        settings = replace(settings, momentum=0.9 if asked.momentum is None else asked.momentum)
        if asked.learning_rate is not None:
            return settings
        # However many the features, a step moves an uploaded angle by at most about a radian.
        rate = min(new_model_rate(shape), 1 / math.sqrt(shape.features))
        if not is_new:  # Be gentle, and the more so if other rows have taught the model too.
            rate *= shape.rows / outline.rows_seen / 3
        return replace(settings, learning_rate=rate, final_rate_fraction=0.2)

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        handed_over, expected = np.zeros(len(weights), bool), np.full(len(weights), np.inf)
        return super().init(weights, seed) | {"handed_over": handed_over, "expected": expected}

    def query(self, state: State, context: Context) -> Query:
        batcher, lowered = context.batcher, context.model.lowered
        query, cones = super().query(state, context), Cones.of(lowered)
        n_rows = int(batcher.sizes(batcher.per_epoch - 1)[batcher.n_training > 0].min())
        repeats = _repeats(n_rows, 3**cones.most_uploads)
        points = [state.weights] * repeats
        if _has_handed_over(state):
            return query._replace(points=points, references=[*query.references] * repeats)
        angles = np.full(
            (len(state.weights), repeats, batcher.width, lowered.angles.n_slots), np.nan
        )
        if query.want != "values":
            share = _LATER_RANDOM if state.step else _FIRST_RANDOM
            rng = generator(state.seed, Stream.SURROGATE, state.step)
            # A batch is in random order, so its first rows are as good a sample as any.
            later = np.arange(math.ceil((1 - share) * repeats * n_rows), repeats * n_rows)
            repeat, row = np.divmod(later[:, None], n_rows)
            random = rng.uniform(-np.pi, np.pi, (len(later), len(cones.uploads)))
            angles[:, repeat, row, cones.uploads] = random
        return query._replace(points=points, references=points, angles=2 * [*angles.swapaxes(0, 1)])

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        repeats = len(measurements) // 2
        first, again = measurements[:repeats], measurements[repeats:]
        if _has_handed_over(state):
            return super().update(state, [_mean(first), _mean(again)], context)
        with one_thread():  # It is quicker, and a resumed fit then rounds as the first one did.
            lesson = _Lesson(self.query(state, context), first, again, context)
            if lesson.strays and first[0].jacobian is None:
                # Gauss-Newton refits the head, or keeps these weights if it finds the job spoilt.
                kept = {"accepted": state.weights, "accepted_loss": state.optimizer["expected"]}
                state = state._replace(optimizer=state.optimizer | kept)
                return super().update(state, 2 * [_mean(measurements)], context)
            if state.steps_taken and lesson.is_spoilt(state.optimizer["expected"]):
                # If the next job says the same, that is taken to be how the device now is.
                return Update(state.weights, self.init(state.weights, state.seed), loss=lesson.loss)
            weights, expected = _train(lesson, state, context)
        # Should Gauss-Newton take over, it checks this step against the weights before it.
        arrays = super().init(state.weights, state.seed)
        hands_over = lesson.strays and context.settings.batch_fraction >= _FRACTION_TO_HAND_OVER
        arrays |= {"handed_over": np.full(len(weights), hands_over), "expected": expected}
        return Update(weights, arrays, loss=lesson.loss)


def is_better_buy(outline: Outline) -> bool:
    """Whether the surrogate gives more for its shots than Gauss-Newton does, on this fit."""
    asked, shape = outline.asked, outline.shape
    # Without feature mixing all the learning is in the gates, where Gauss-Newton strides further.
    if asked.batch_size or asked.epochs or not outline.architecture.assembly.n_mixing_weights:
        return False
    # Every pair of classes repeats its rows as often as the smallest pair has to.
    if outline.architecture.multiclass == "ovo" or _why_not_learnable(outline):
        return False
    n_products = 3 ** _cones(outline).most_uploads
    if shape.rows >= _ROWS_TO_PAY_OFF * max(n_products, _USUAL_PRODUCTS):
        return True
    if shape.features >= _MANY_FEATURES and n_products <= _USUAL_PRODUCTS:
        return True
    ours, theirs = (
        (each.max_steps or 1) * each.batch_size * each.shots
        for each in (Surrogate().schedule(outline), GaussNewton().schedule(outline))
    )
    return theirs > _DEARER * ours * _repeats(shape.rows, n_products)


def fewest_rows(outline: Outline) -> int:
    """The rows below which a job gets no cheaper, since it repeats them."""
    return int(_ROWS_PER_PRODUCT * 3 ** _cones(outline).most_uploads)


def _job_size(outline: Outline) -> tuple[int, int]:
    """The rows of a job, and the shots for each of their shifts."""
    shape, n_products = outline.shape, 3 ** _cones(outline).most_uploads
    wanted: float = _SHOTS_PER_PRODUCT * max(n_products, _USUAL_PRODUCTS)
    wanted *= np.clip((_WIDE / outline.architecture.n_qubits) ** 1.5, 0.5, 1)
    if shape.is_regression:  # A value takes more shots to get right than a side of a boundary does.
        wanted *= 2
    n_batches = math.ceil(shape.rows / min(_MOST_ROWS, wanted / _FEWEST_SHOTS))
    batch_size = outline.asked.batch_size or math.ceil(shape.rows / n_batches)
    rows = min(batch_size, shape.rows)
    shots = round(wanted / (rows * _repeats(rows, n_products)))
    return batch_size, outline.asked.shots or max(1, shots)


def _why_not_learnable(outline: Outline) -> str | None:
    if isinstance(outline.architecture.model.lowered.angles, StateMap | TreeMap):
        return "needs features that are uploaded as angles, and these are amplitudes."
    if (count := _cones(outline).most_uploads) > _MOST_UPLOADS:
        return (
            f"needs outputs that each see at most {_MOST_UPLOADS} angles that depend on the "
            f"features, and one of these sees {count}, which would take 3^{count} coefficients."
        )
    return None


def _cones(outline: Outline) -> Cones:
    return Cones.of(outline.architecture.model.on(outline.backend).lowered)


def _repeats(rows: int, n_products: int) -> int:
    return math.ceil(_ROWS_PER_PRODUCT * n_products / rows)


def _has_handed_over(state: State) -> bool:
    """Whether an earlier job of this fit has handed it to Gauss-Newton."""
    return bool(state.steps_taken and state.optimizer["handed_over"].any())


def _mean(repeats: Sequence[Measurement]) -> Measurement:
    """One measurement from several of the same rows at the same weights."""
    means = {
        name: np.mean([getattr(each, name) for each in repeats], axis=0)
        for name, value in repeats[0]._asdict().items()
        if isinstance(value, np.ndarray) and name != "weights"
    }
    return repeats[0]._replace(**means)


class _Lesson:
    """What one job has taught: each model's series, and how well that agrees with the job.

    ``first`` and ``again`` are the two measurements of each of the query's repeats of its rows.
    """

    def __init__(
        self,
        query: Query,
        first: Sequence[Measurement],
        again: Sequence[Measurement],
        context: Context,
    ) -> None:
        self._model = model = context.model
        self.series = series = Series(cones := Cones.of(model.lowered))
        circuit, self._head = model.split(first[0].weights)
        rows = PaddedRows(*map(np.hstack, zip(*(each.rows[:4] for each in first), strict=True)))
        given = np.hstack(query.angles[: len(first)])[..., cones.uploads]
        own = model.lowered.angles.of_slots(cones.uploads)(rows.features, circuit).angles
        angles, is_own = np.where(np.isnan(given), own, given), np.isnan(given).all(axis=-1)
        one, other = (np.hstack([each.outputs for each in half]) for half in (first, again))
        # The mean of two measurements has the same noise as half their difference.
        means, noise = (one + other) / 2, np.square(one - other) / 4
        jacobians = [each.jacobian for each in first if each.jacobian is not None]

        # Single precision is far finer than the shots, and twice as quick.
        self.coefficients = np.zeros((len(means), *series.shape), np.float32)
        leverages = np.zeros(means.shape)
        for index in np.flatnonzero(rows.real.any(axis=1)):
            real = rows.real[index]
            jacobian = np.vstack([each[index] for each in jacobians])[real] if jacobians else None
            of_values = noise[index, real].mean(axis=0)
            of_slopes = of_values * query.output_shots / max(1, query.shots)
            self.coefficients[index], leverages[index, real] = series.fit(
                angles[index, real], means[index, real], jacobian, (of_values, of_slopes)
            )
        unmoved = np.zeros((len(means), len(cones.gates)))
        self._outputs = series.outputs(self.coefficients, angles, unmoved)[0]
        # The series was drawn toward each row by its leverage, which hides that share of the error.
        excess = np.square(means - self._outputs) / (1 - np.minimum(leverages, 0.99)) - noise
        #: Whether the real rows, or the random ones, hold more than the series and their noise.
        self.strays = any(_is_excessive(excess, means, rows.real & of) for of in (is_own, ~is_own))

        weights = rows.weights * is_own
        self._weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        self._targets = rows.targets
        #: Each model's loss on the real rows.
        self.loss = np.vecdot(self._row_losses(self._outputs), self._weights)

    def is_spoilt(self, expected: Floats) -> bool:
        """Whether the weights have lost most of their worth, as when a device has a bad spell."""
        deviations = (self._row_losses(self._outputs) - self.loss[:, None]) * self._weights
        mean_outputs = vecmat(self._weights, self._outputs)[:, None] + np.zeros(self._outputs.shape)
        blind = np.vdot(self._row_losses(mean_outputs), self._weights)
        lost = (self.loss - expected).sum()
        return bool(lost > max(_SURE * np.linalg.norm(deviations), blind - self.loss.sum()))

    def _row_losses(self, outputs: Floats) -> Floats:
        scores = self._model.head.scores(self._head, outputs)
        return self._model.loss.with_gradient(scores, self._targets)[0]


def _is_excessive(excess: Floats, outputs: Floats, rows: Bools) -> bool:
    """Whether these rows' unexplained variance is both large and certain."""
    if np.count_nonzero(rows) < 2:
        return False
    by_row, variance = excess[rows].mean(axis=1), outputs[rows].var(axis=0).mean()
    doubt = _SURE * by_row.std() / math.sqrt(len(by_row))
    return bool(by_row.mean() > max(_STRAY_SHARE * max(variance, _LEAST_VARIANCE), doubt))


class _Objective:
    """The penalised loss of a batch through a lesson's series, with the gates' move damped."""

    def __init__(self, lesson: _Lesson, state: State, context: Context) -> None:
        self._lesson, self._context = lesson, context
        angles, cones = context.model.lowered.angles, lesson.series.cones
        self._uploads, self._gates = angles.of_slots(cones.uploads), angles.of_slots(cones.gates)
        # No feature reaches the gates, so any one row gives their angles.
        self._any_row = np.stack([context.batcher.task.features[:1]] * len(state.weights))
        self._measured = self._gates(self._any_row, context.model.split(state.weights)[0]).angles
        self._damping = _DAMPING * (1 + state.steps_taken / state.steps_left)
        self._is_head_only = state.steps_taken > 0 and state.steps_left == 1
        self._blur = _BLUR if context.settings.shots else 0.0
        self._rng = generator(state.seed, Stream.SURROGATE, state.step, 1)

    def __call__(self, weights: Floats, rows: PaddedRows) -> tuple[Floats, Floats]:
        """Each model's loss without the penalty, and the gradient with it."""
        model, lesson = self._context.model, self._lesson
        circuit, head = model.split(weights)
        uploads, gates = self._uploads(rows.features, circuit), self._gates(self._any_row, circuit)
        moves = (gates.angles - self._measured)[:, 0]
        outputs, pullback = lesson.series.outputs(lesson.coefficients, uploads.angles, moves)
        outputs = outputs + self._blur * self._rng.standard_normal(outputs.shape)
        losses, d_scores = model.loss.with_gradient(model.head.scores(head, outputs), rows.targets)
        d_head, d_outputs = model.head.pullback(head, outputs, d_scores * rows.weights[..., None])

        gradient = self._context.penalty * weights
        by_circuit, by_head = model.split(gradient)
        by_head += d_head
        if self._is_head_only:
            by_circuit[:] = 0
        else:
            d_uploads, d_moves = pullback(d_outputs)
            by_circuit += self._uploads.weight_gradient(uploads, d_uploads)
            d_gates = (d_moves + self._damping * moves)[:, None]
            by_circuit += self._gates.weight_gradient(gates, d_gates)
        return np.vecdot(losses, rows.weights), model.unless_frozen(gradient)


def _train(lesson: _Lesson, state: State, context: Context) -> tuple[Floats, Floats]:
    """Run Adam over all the rows, and give its weights and each model's loss at the end."""
    objective, task = _Objective(lesson, state, context), context.batcher.task
    batcher = Batcher(task, _BATCH, feature_noise=context.settings.feature_noise)
    in_all = min(_MOST_STEPS, _FEWEST_STEPS + len(task.features) // 2)
    n_steps = max(_FEWEST_STEPS_A_JOB, in_all // int(state.planned.max()))
    momentum, counts = context.settings.momentum, np.arange(1, n_steps + 1)
    # The rate rises at first, since the moments start anew, and then falls along a cosine.
    shares = np.minimum(1, 10 * counts / n_steps) * np.cos(np.pi / 2 * counts / n_steps) ** 2
    shares *= np.sqrt(1 - ADAM_BETA2**counts) / (1 - momentum**counts)

    weights, rates = state.weights.copy(), context.learning_rates(state)
    mean, square, losses = np.zeros(weights.shape), np.zeros(weights.shape), []
    for step, share in enumerate(shares):
        rows = batcher.batch(state.positions * n_steps + step, state.remaining > 0)
        loss, gradient = objective(weights, rows)
        mean += (1 - momentum) * (gradient - mean)
        square += (1 - ADAM_BETA2) * (gradient**2 - square)
        weights -= share * rates * mean / (np.sqrt(square) + EPSILON)
        losses.append(loss)
    return weights, np.mean(losses[-n_steps // 5 :], axis=0)
