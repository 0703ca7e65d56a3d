"""One model's loss near the weights at which it was measured, and that loss's minimum.

The map from weights to gate angles, and the head, are classical and known exactly. Only the
circuit is approximated. With z₀ its measured outputs and J their derivatives by the angles,

    z(weights) ≈ z₀ + J·sin(δ),  where δ = angles(weights) - the angles that were measured.

No matrix over the weights is formed, so time and memory are linear in rows and in weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from qiskit_qnn.arrays import Floats, matvec, vecmat
from qiskit_qnn.model.architecture import Model
from qiskit_qnn.training.optimizers.protocol import Measurement

_ITERATIONS, _HEAD_ITERATIONS = 60, 40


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

    def minimise(self, start: Floats, damping: float) -> Solution:
        """The weights that minimise the loss plus ½·damping·(the rows' mean of ‖δ‖²)."""
        assert self._jacobian is not None
        angle_map = self._model.lowered.angles
        measured = angle_map.of_gates(self._features, self._weights[: self._boundary]).angles
        jacobian = self._jacobian[..., : measured.shape[1]]  # No weight moves a loaded state.
        stiffness = (damping + self._anchor.on_angles) * self._row_weights[:, None]

        def objective(weights: Floats) -> tuple[float, Floats]:
            trace = angle_map.of_gates(self._features, weights[: self._boundary])
            delta = trace.angles - measured
            outputs = self._outputs + matvec(jacobian, np.sin(delta))
            row_losses, d_head, d_outputs = self._head_loss(weights[self._boundary :], outputs)
            d_angles = vecmat(d_outputs, jacobian) * np.cos(delta) + stiffness * delta
            gradient = np.concatenate([angle_map.weight_gradient(trace, d_angles), d_head])
            extra, d_extra = self._penalties(weights)
            loss = row_losses.sum() + extra + np.vdot(stiffness * delta, delta) / 2
            return loss, self._model.unless_frozen(gradient + d_extra)

        weights = _minimum(objective, start, _ITERATIONS)
        delta = angle_map.of_gates(self._features, weights[: self._boundary]).angles - measured
        return self._solution(weights, self._outputs + matvec(jacobian, np.sin(delta)))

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
