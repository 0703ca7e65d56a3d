"""A Gauss-Newton method that gets the most from each job, for backends where jobs are dear."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats, one_thread
from qiskit_qnn.training.optimizers.local_model import Anchor, LocalModel, Solution
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Optimizer, Query, Update
from qiskit_qnn.training.optimizers.schedules import Outline
from qiskit_qnn.training.state import NamedArrays, Settings, State

_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.05, 1e-4, 10.0
# A step that gained this share of what it promised lets the damping fall as fast as it may.
_GOOD_SHARE, _FASTEST_FALL, _FASTEST_RISE = 0.75, 2.5, 4.0
_MOST_MOMENTUM = 0.9
# By how many standard errors the loss must rise to stop the momentum, and to undo the step.
_RISE_TO_BRAKE, _RISE_TO_UNDO = 0.5, 2.0
# A step that was undone is tried again at this fraction of its length.
_BACKTRACK = 0.4
# The last job shifts no gate, so its outputs can afford this many times the usual shots.
_LAST_JOB_SHOTS = 2
# About how sharply one batch's loss rises with a gate angle, or with a weight of the head.
_CURVATURE, _SMALL_BATCH = 0.03, 32

# Data of at most this difficulty is easy. See ``Outline.difficulty``.
_EASY = 3
_STEPS_ON_EXACT, _STEPS_OF_A_WARM_START = 16, 4
# A model with no feature mixing takes this many times the steps on ``exact``, or of its difficulty.
# On a device the later ones aren't worth their jobs.
_UNMIXED_FACTOR, _MOST_UNMIXED_JOBS = 5, 15
# With no head to magnify them, small gains in the loss are large ones in accuracy, and a trial
# that goes by the loss would stop too soon.
_LEAST_DIFFICULTY_IF_PURE = 8
# Small batches get the steps to see the table twice, within these limits.
_MOST_ROWS_TO_SEE, _MOST_STEPS_OF_SMALL_BATCHES = 512, 40
# On easy data, each gate angle's shifts get about this many shots over all the rows of a step.
_SHOTS_OVER_ALL_ROWS = 3000
FEWEST_SHOTS, _EASY_SHOTS, _MOST_SHOTS = 4, 16, 64
# A circuit of more layers than this is deep.
_DEEP = 4
_OUTPUT_SHOTS_PER_SHOT, _MOST_OUTPUT_SHOTS = 8, 512


class _StepState(NamedTuple):
    """What one model carries from step to step."""

    #: The weights that the latest step began from, and their loss then.
    accepted: Floats
    accepted_loss: float
    #: How far that step expected the loss to fall.
    promised: float
    #: The larger it is, the less a step may move the gate angles.
    damping: float


class GaussNewton(Optimizer):
    """Measures the Jacobian, and moves to the minimum of the loss that it implies.

    See ``LocalModel`` for that loss. Each job also measures the outputs at the weights before the
    latest step, so the two are compared on the same rows and under the same noise. A step that
    made the loss worse is undone. A fit's last job measures outputs only, and refits the head.

    The Jacobian leaves out how the circuit's outputs bend, which matters most where they stay far
    from their targets, as in a model with no classical mixing. The damping stands in for that
    curvature, and each step measures it. Steps that are damped so much would creep along a narrow
    valley, so they have momentum.
    """

    name = "gauss_newton"

    def schedule(self, outline: Outline) -> Settings:
        """Take a few steps on many rows. With shots, harder data gets more steps and more shots."""
        usual, asked, n_rows = super().schedule(outline), outline.asked, outline.shape.rows
        rows = asked.batch_size or outline.most_rows
        is_mixed = outline.architecture.assembly.n_mixing_weights > 0
        steps, shots = _STEPS_ON_EXACT * (1 if is_mixed else _UNMIXED_FACTOR), 0
        if outline.backend.has_shot_noise:
            is_new, difficulty = outline.stage == "first", None
            if is_new and not (asked.shots and (asked.max_steps or asked.epochs)):
                difficulty = outline.difficulty()
            if difficulty is None:
                difficulty = _EASY
            elif not (is_mixed or outline.architecture.head.n_weights or outline.backend.is_device):
                difficulty = max(difficulty, _LEAST_DIFFICULTY_IF_PURE)
            steps = _steps(outline, difficulty) if is_new else _STEPS_OF_A_WARM_START
            shots = asked.shots or _shots(outline, rows, difficulty)
        rows_to_see = min(2 * n_rows, _MOST_ROWS_TO_SEE)
        steps = max(steps, min(rows_to_see // rows, _MOST_STEPS_OF_SMALL_BATCHES))
        # Each job checks the step before it, so no rows need be held out to watch for drift.
        validates = asked.validation_fraction is not None or asked.patience
        return replace(
            usual,
            batch_size=rows,
            batch_fraction=min(rows, n_rows) / outline.rows_seen,
            max_steps=asked.max_steps or (None if usual.epochs else steps),
            shots=shots,
            output_shots=_output_shots(shots),
            groups_shifts=True,
            validation_fraction=usual.validation_fraction if validates else 0.0,
            validates_every_step=True,
        )

    def batching(self, outline: Outline) -> tuple[int, float]:
        """Give Adam's batching, so that a warm start with Adam counts the rows as unchanged."""
        usual = super().schedule(outline)
        return usual.batch_size, usual.validation_fraction

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        return _stacked([_StepState(own, math.inf, 0.0, _FIRST_DAMPING) for own in weights])

    def query(self, state: State, context: Context) -> Query:
        shots, output_shots = context.settings.shots, context.settings.output_shots
        before = [state.optimizer["accepted"]] if state.steps_taken else []
        if state.steps_taken and state.steps_left == 1:
            output_shots *= _LAST_JOB_SHOTS
            return Query([state.weights], state.positions, "values", 0, output_shots, before)
        return Query([state.weights], state.positions, "jacobian", shots, output_shots, before)

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        weights, now = state.weights.copy(), measurements[0]
        arrays = [state.optimizer[name] for name in _StepState._fields]
        memories = [_StepState(*own) for own in zip(*arrays, strict=True)]
        for index in np.flatnonzero(state.remaining).tolist():
            updates, memory = int(state.updates[index]), memories[index]
            anchor = _anchor(context, updates)
            local = [
                LocalModel(context.model, m, index, context.penalty, anchor) for m in measurements
            ]
            with one_thread():  # The products are small, and threads only wait for each other.
                if now.jacobian is None or (state.steps_taken and state.remaining[index] == 1):
                    step = _last_step(memory, *local)
                elif state.steps_taken:
                    step = _later_step(weights[index], memory, _momentum(state), *local)
                else:
                    step = _first_step(memory, *local)
            weights[index], memories[index] = step
        return Update(weights, _stacked(memories))


def _steps(outline: Outline, difficulty: int) -> int:
    """Shot noise about halves what a step gains, and on hard data it takes more than that.

    Without feature mixing, the accuracy goes on rising while the loss falls only slowly.
    """
    difficulty = max(difficulty, 2)
    if outline.architecture.assembly.n_mixing_weights:
        return 2 * difficulty + 2 + max(0, difficulty - _EASY)
    steps = _UNMIXED_FACTOR * difficulty
    return min(steps, _MOST_UNMIXED_JOBS) if outline.backend.is_device else steps


def _shots(outline: Outline, rows: int, difficulty: int) -> int:
    """Shots for each shifted circuit.

    A value or a fine boundary needs more precise derivatives than a coarse boundary does, and a
    deep circuit has many small ones. Binary models that train side by side share the upper limit.
    """
    easy = min(max(FEWEST_SHOTS, 2 ** round(math.log2(_SHOTS_OVER_ALL_ROWS / rows))), _EASY_SHOTS)
    if outline.shape.is_regression:
        easy = 2 * _EASY_SHOTS
    is_deep = outline.architecture.n_layers > _DEEP
    most = max(easy, _MOST_SHOTS // 2 ** math.ceil(math.log2(outline.architecture.n_models)))
    return int(min(most, easy * 2 ** (max(0, difficulty - _EASY) + 2 * is_deep)))


def _output_shots(shots: int) -> int:
    """Shots for each row's outputs: a multiple of the shifts', because a job has one shot count."""
    if not shots:
        return 0
    return shots * math.ceil(min(_OUTPUT_SHOTS_PER_SHOT * shots, _MOST_OUTPUT_SHOTS) / shots)


def _anchor(context: Context, updates: int) -> Anchor:
    """What holds a model to what it has learnt from the rows that aren't in this batch."""
    other_batches = 1 / context.settings.batch_fraction - 1
    # The fewer rows a batch has, the more its own minimum differs from that of all rows.
    stiffness = _CURVATURE * min(1.0, _SMALL_BATCH / context.settings.batch_size)
    stiffness *= min(updates + 1, other_batches)
    on_weights = context.penalty * other_batches
    on_weights[context.model.lowered.angles.n_weights :] += stiffness
    return Anchor(on_weights, stiffness)


def _momentum(state: State) -> float:
    """The share of a step that the next one repeats.

    It builds up as in Nesterov's method, and fades in the last third, so that the noise settles.
    """
    taken, left = state.steps_taken, state.steps_left
    return min(_MOST_MOMENTUM, taken / (taken + 1)) * min(1.0, 3 * left / (taken + left))


def _first_step(memory: _StepState, here: LocalModel) -> tuple[Floats, _StepState]:
    start = here.refit_head()
    return _advance(here, start, min(memory.damping, _FIRST_DAMPING), start.weights)


def _later_step(
    weights: Floats, memory: _StepState, momentum: float, here: LocalModel, there: LocalModel
) -> tuple[Floats, _StepState]:
    now, before = here.refit_head(), there.refit_head()
    if _is_spoilt(there, before, memory):
        return weights, memory._replace(accepted_loss=math.inf)
    gained, stride = before.loss - now.loss, now.weights - before.weights
    damping = _adapted(memory, gained, here.squared_distance(before.weights))
    differences = before.row_losses - now.row_losses
    doubt = float(differences.std()) * math.sqrt(len(differences))
    # A step that promised nothing was another optimizer's.
    if not memory.promised or -gained > _RISE_TO_BRAKE * doubt:
        momentum = 0.0
    if -gained <= _RISE_TO_UNDO * doubt:
        return _advance(here, now, damping, now.weights + momentum * stride)
    shorter = before.weights + _BACKTRACK * stride
    return shorter, _StepState(before.weights, before.loss, _BACKTRACK * memory.promised, damping)


def _adapted(memory: _StepState, gained: float, squared_length: float) -> float:
    """Move the damping halfway, on a log scale, to the curvature that the latest step met.

    That is the curvature which accounts for the gap between what it promised and what it gained.
    """
    lowest = max(memory.damping / _FASTEST_FALL, _LEAST_DAMPING)
    if gained >= _GOOD_SHARE * memory.promised or not squared_length:
        return lowest
    curvature = max(0.0, 2 * (memory.promised - gained) / squared_length)
    halfway = math.sqrt(memory.damping * curvature)
    return min(max(halfway, lowest), _FASTEST_RISE * memory.damping, _MOST_DAMPING)


def _last_step(
    memory: _StepState, here: LocalModel, there: LocalModel
) -> tuple[Floats, _StepState]:
    now, before = here.refit_head(), there.refit_head()
    if _is_spoilt(there, before, memory):
        return memory.accepted, memory
    best = now if now.loss <= before.loss else before
    return best.weights, _StepState(best.weights, best.loss, 0.0, memory.damping)


def _advance(
    local: LocalModel, start: Solution, damping: float, centre: Floats
) -> tuple[Floats, _StepState]:
    """Accept ``start``, and step to the local model's minimum, damped toward ``centre``."""
    end = local.minimise(start.weights, damping, centre)
    return end.weights, _StepState(start.weights, start.loss, start.loss - end.loss, damping)


def _is_spoilt(local: LocalModel, before: Solution, memory: _StepState) -> bool:
    """Whether weights that were good a job ago have lost most of their worth in this one.

    Then the job is at fault, as when a device goes wrong for a while, and nothing is learnt from
    it. If the next job says the same, that is taken to be how the device now is.
    """
    differences = before.row_losses - before.row_losses.mean()
    if before.loss <= memory.accepted_loss + 3 * float(np.linalg.norm(differences)):
        return False
    knowing_nothing = local.refit_head(is_blind=True).loss
    return before.loss - memory.accepted_loss > knowing_nothing - before.loss


def _stacked(memories: Sequence[_StepState]) -> NamedArrays:
    columns = zip(*memories, strict=True)
    return {
        name: np.array(column) for name, column in zip(_StepState._fields, columns, strict=True)
    }
