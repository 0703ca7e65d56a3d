"""One model's loss near the weights at which it was measured, and that loss's minimum.

The map from weights to gate angles, and the head, are classical and known exactly. Only the
circuit is approximated. With z₀ its measured outputs and J their derivatives by the angles,

    z(weights) ≈ z₀ + J·sin(δ),  where δ = angles(weights) - the angles that were measured.

No matrix over the weights is formed, so time and memory are linear in rows and in weights.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from qiskit_qnn.arrays import Floats, Ints, matvec, vecmat
from qiskit_qnn.circuits.angles import AngleMap, Trace
from qiskit_qnn.model.architecture import Model
from qiskit_qnn.training.optimizers.protocol import Measurement

_ITERATIONS, _HEAD_ITERATIONS = 60, 40
# Single precision is far finer than the approximation, and its sines are much quicker.
_PRECISION = np.float32


class Solution(NamedTuple):
    """Weights, their loss with the penalty, and each row's part in that loss."""

    weights: Floats
    loss: float
    row_losses: Floats


class Anchor(NamedTuple):
    """Penalties on moving from the measured weights, for the rows that were left out."""

    on_weights: Floats
    #: It adds to the damping.
    on_angles: float


class _AngleGroup:
    """Some gate angles, with the outputs' derivatives by them.

    Angles that are the same for all rows are given one row of ``features``, and are computed once.
    ``shares`` weighs each of those rows.
    """

    def __init__(
        self,
        angles: AngleMap,
        slots: Ints,
        features: Floats,
        shares: Floats,
        measured_at: Floats,
        jacobian: Floats,
    ) -> None:
        self.angles, self._features, self.shares = angles.of_slots(slots), features, shares[:, None]
        self._measured = self.angles.of_gates(features, measured_at).angles
        own = jacobian.take(slots, axis=-1).astype(_PRECISION)
        self._jacobian: Any = own.reshape(len(features), -1, len(slots))

    def moves(self, weights: Floats) -> tuple[Trace, Floats]:
        """The angles at these circuit weights, and δ."""
        trace = self.angles.of_gates(self._features, weights)
        return trace, trace.angles - self._measured

    def change(self, delta: Floats) -> Floats:
        """J·sin(δ)."""
        return matvec(self._jacobian, np.sin(delta, dtype=_PRECISION))

    def pullback(self, delta: Floats, d_outputs: Floats) -> Floats:
        """From derivatives by the outputs to those by δ."""
        d_changes: Any = d_outputs.reshape(len(delta), -1).astype(_PRECISION)
        return vecmat(d_changes, self._jacobian) * np.cos(delta, dtype=_PRECISION)


class LocalModel:
    """The loss of model number ``index`` on the rows of one measurement.

    It includes ½·Σ penalty·weight².
    """

    def __init__(
        self, model: Model, measured: Measurement, index: int, penalty: Floats, anchor: Anchor
    ) -> None:
        rows, real = measured.rows, measured.rows.real[index]
        self._model, self._penalty, self._anchor = model, penalty, anchor
        self._weights, self._outputs = measured.weights[index], measured.outputs[index, real]
        self._features, self._targets = rows.features[index, real], rows.targets[index, real]
        self._row_weights = rows.weights[index, real]
        self._jacobian = None if measured.jacobian is None else measured.jacobian[index, real]
        self._boundary = model.lowered.angles.n_weights

    def refit_head(self, is_blind: bool = False) -> Solution:
        """The measured circuit with the best head for it. A blind head sees only zeros."""
        circuit, outputs = self._weights[: self._boundary], self._outputs * (not is_blind)

        def objective(head: Floats) -> tuple[float, Floats]:
            row_losses, d_head, _ = self._head_loss(head, outputs)
            extra, gradient = self._penalties(np.concatenate([circuit, head]))
            gradient[self._boundary :] += d_head
            return row_losses.sum() + extra, self._model.unless_frozen(gradient)[self._boundary :]

        head = self._weights[self._boundary :]
        head = _minimum(objective, head, _HEAD_ITERATIONS) if len(head) else head
        return self._solution(np.concatenate([circuit, head]), outputs)

    def minimise(self, start: Floats, damping: float, centre: Floats) -> Solution:
        """The weights that minimise the loss plus a pull toward the gate angles of ``centre``.

        The pull is ½·damping·(the rows' mean squared distance from those angles).
        """
        boundary, groups = self._boundary, self._groups
        # The anchor pulls toward the measured angles, so the two pulls add up to one.
        stiffness = damping + self._anchor.on_angles
        aims = [damping / stiffness * group.moves(centre[:boundary])[1] for group in groups]

        def objective(weights: Floats) -> tuple[float, Floats]:
            moves = [group.moves(weights[:boundary]) for group in groups]
            outputs = self._moved([delta for _, delta in moves])
            row_losses, d_head, d_outputs = self._head_loss(weights[boundary:], outputs)
            loss, gradient = self._penalties(weights)
            gradient[boundary:] += d_head
            for group, (trace, delta), aim in zip(groups, moves, aims, strict=True):
                pull = stiffness * group.shares * (delta - aim)
                d_angles = group.pullback(delta, d_outputs) + pull
                gradient[:boundary] += group.angles.weight_gradient(trace, d_angles)
                loss += float(np.vdot(pull, delta - aim)) / 2
            return loss + row_losses.sum(), self._model.unless_frozen(gradient)

        weights = _minimum(objective, start, _ITERATIONS)
        return self._solution(weights, self._moved(self._deltas(weights)))

    def squared_distance(self, weights: Floats) -> float:
        """The rows' mean of ‖δ‖² at these weights."""
        pairs = zip(self._groups, self._deltas(weights), strict=True)
        return sum(float(np.vdot(group.shares * delta, delta)) for group, delta in pairs)

    @cached_property
    def _groups(self) -> list[_AngleGroup]:
        """The angles that weights move: those that differ from row to row, and the others."""
        jacobian = self._jacobian
        assert jacobian is not None
        angles, circuit = self._model.lowered.angles, self._weights[: self._boundary]
        by_row = angles.weight_slots & angles.feature_slots
        kinds = (
            (by_row, self._features, self._row_weights),
            (angles.weight_slots - by_row, self._features[:1], self._row_weights.sum()[None]),
        )
        return [
            _AngleGroup(angles, np.array(sorted(slots)), features, shares, circuit, jacobian)
            for slots, features, shares in kinds
            if slots
        ]

    def _deltas(self, weights: Floats) -> list[Floats]:
        return [group.moves(weights[: self._boundary])[1] for group in self._groups]

    def _moved(self, deltas: list[Floats]) -> Floats:
        """The outputs that are expected once each group's angles have moved by its δ."""
        changes = (group.change(delta) for group, delta in zip(self._groups, deltas, strict=True))
        return sum((change.reshape(self._outputs.shape) for change in changes), self._outputs)

    def _head_loss(self, head: Floats, outputs: Floats) -> tuple[Floats, Floats, Floats]:
        """Each row's part in the loss, and the loss's derivatives by the head and the outputs."""
        model, head, outputs = self._model, head[None], outputs[None]
        scores = model.head.scores(head, outputs)
        losses, d_scores = model.loss.with_gradient(scores, self._targets[None])
        d_head, d_outputs = model.head.pullback(
            head, outputs, d_scores * self._row_weights[:, None]
        )
        return losses[0] * self._row_weights, d_head[0], d_outputs[0]

    def _penalties(self, weights: Floats) -> tuple[float, Floats]:
        moved = weights - self._weights
        to_zero, to_start = self._penalty * weights, self._anchor.on_weights * moved
        return float(to_zero @ weights + to_start @ moved) / 2, to_zero + to_start

    def _solution(self, weights: Floats, outputs: Floats) -> Solution:
        row_losses = self._head_loss(weights[self._boundary :], outputs)[0]
        return Solution(weights, row_losses.sum() + self._penalty @ weights**2 / 2, row_losses)


def _minimum(
    objective: Callable[[Floats], tuple[float, Floats]], start: Floats, iterations: int
) -> Floats:
    options = {"maxiter": iterations, "ftol": 1e-6}
    found: Floats = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    return found
