"""A Gauss-Newton method that gets the most from each job, for backends where jobs are dear."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.training.optimizers.local_model import Anchor, LocalModel, Solution
from qiskit_qnn.training.optimizers.protocol import Measurement, Optimizer, Query, Update
from qiskit_qnn.training.state import NamedArrays, State

_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.05, 1e-4, 10.0
# The damping falls if a step gained more than the first share of what it promised, and rises if
# it gained less than the second.
_GOOD_SHARE, _POOR_SHARE = 0.5, 0.15
_DAMPING_FACTOR = 2.5
# A step that was undone is tried again at this fraction of its length.
_BACKTRACK = 0.4
# The last job shifts no gate, so its outputs can afford this many times the usual shots.
_LAST_JOB_SHOTS = 2
# About how sharply one batch's loss rises with a gate angle, or with a weight of the head.
_CURVATURE, _SMALL_BATCH = 0.03, 32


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
    made the loss worse is undone, and the damping adapts to how much of its promise it kept.
    A fit's last job measures outputs only, and refits the head to them.
    """

    plans_by_trial = True

    @classmethod
    def init(cls, weights: Floats, seed: int) -> NamedArrays:
        return _stacked([_StepState(own, math.inf, 0.0, _FIRST_DAMPING) for own in weights])

    def query(self, state: State) -> Query:
        shots, output_shots = self.settings.shots, self.settings.output_shots
        before = [state.optimizer["accepted"]] if state.steps_taken else []
        if state.steps_taken and state.steps_left == 1:
            output_shots *= _LAST_JOB_SHOTS
            return Query([state.weights], state.positions, "values", 0, output_shots, before)
        return Query([state.weights], state.positions, "jacobian", shots, output_shots, before)

    def update(self, state: State, measurements: Sequence[Measurement]) -> Update:
        weights, now = state.weights.copy(), measurements[0]
        arrays = [state.optimizer[name] for name in _StepState._fields]
        memories = [_StepState(*own) for own in zip(*arrays, strict=True)]
        for index in np.flatnonzero(state.remaining).tolist():
            anchor = self._anchor(index, int(state.updates[index]))
            penalty = self.penalty[index]
            local = [LocalModel(self.model, m, index, penalty, anchor) for m in measurements]
            is_last = now.jacobian is None or (state.steps_taken and state.remaining[index] == 1)
            step = _last_step if is_last else _later_step if local[1:] else _first_step
            weights[index], memories[index] = step(weights[index], memories[index], *local)
        return Update(weights, _stacked(memories), now.gradient)

    def _anchor(self, index: int, updates: int) -> Anchor:
        """What holds a model to what it has learnt from the rows that aren't in this batch."""
        other_batches = 1 / self.settings.batch_fraction - 1
        # The fewer rows a batch has, the more its own minimum differs from that of all rows.
        stiffness = _CURVATURE * min(1.0, _SMALL_BATCH / self.settings.batch_size)
        stiffness *= min(updates + 1, other_batches)
        on_weights = self.penalty[index] * other_batches
        on_weights[self.model.lowered.angles.n_weights :] += stiffness
        return Anchor(on_weights, stiffness)


def _first_step(
    weights: Floats, memory: _StepState, *local: LocalModel
) -> tuple[Floats, _StepState]:
    return _advance(local[0], local[0].refit_head(), min(memory.damping, _FIRST_DAMPING))


def _later_step(
    weights: Floats, memory: _StepState, *local: LocalModel
) -> tuple[Floats, _StepState]:
    now, before = (each.refit_head() for each in local)
    if _is_spoilt(local[1], before, memory):
        return weights, memory._replace(accepted_loss=math.inf)
    gained, damping = before.loss - now.loss, memory.damping
    differences = before.row_losses - now.row_losses
    doubt = float(differences.std()) * math.sqrt(len(differences))
    if gained > _GOOD_SHARE * memory.promised:
        damping = max(damping / _DAMPING_FACTOR, _LEAST_DAMPING)
    elif gained < _POOR_SHARE * memory.promised:
        damping = min(damping * _DAMPING_FACTOR, _MOST_DAMPING)
    if gained >= -doubt:
        return _advance(local[0], now, damping)
    shorter = before.weights + _BACKTRACK * (now.weights - before.weights)
    return shorter, _StepState(before.weights, before.loss, _BACKTRACK * memory.promised, damping)


def _last_step(
    weights: Floats, memory: _StepState, *local: LocalModel
) -> tuple[Floats, _StepState]:
    now, before = (each.refit_head() for each in local)
    if _is_spoilt(local[1], before, memory):
        return memory.accepted, memory
    best = now if now.loss <= before.loss else before
    return best.weights, _StepState(best.weights, best.loss, 0.0, memory.damping)


def _advance(local: LocalModel, start: Solution, damping: float) -> tuple[Floats, _StepState]:
    """Accept ``start``, and step from it to the local model's minimum."""
    end = local.minimise(start.weights, damping)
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
