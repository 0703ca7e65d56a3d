"""The quantum natural gradient: steepest descent by the distance between states, not weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Optimizer, Update
from qiskit_qnn.training.optimizers.schedules import Outline, usual_schedule
from qiskit_qnn.training.state import NamedArrays, Settings, State

# A linear head's gain makes the loss steeper than it is with bitstrings.
_RATES = {"linear": 0.1, "bitstrings": 0.3}
_STEPS_FACTOR, _MOMENTUM = 0.25, 0.7
# The metric of a lone rotation, which the head's weights take for theirs.
_OF_THE_HEAD = 0.25
# A step solves for all the weights together, in a time that grows with their cube.
_MOST_WEIGHTS = 4096
# By default the metric gets as many rows as take this much work, and at least two.
_CYCLES_PER_STEP, _FEWEST_ROWS = 5e7, 2


@dataclass(frozen=True)
class NaturalGradient(Optimizer):
    """The quantum natural gradient (Stokes, Izaac, Killoran and Carleo, 2020), with momentum m.

    a ← ma + η·(G + P + damping·I)⁻¹g;  θ ← θ - a

    G is the full Fubini–Study metric of the circuit's state, averaged over rows of the batch. It is
    simulated, so this optimizer runs on the exact backends only. P is the L2 penalty's curvature.

    Parameters
    ----------
    damping : float, default=0.01
        It limits the step in directions that hardly move the state.
    metric_rows : int, optional
        The most rows of a batch that the metric is averaged over. By default all, but as few as two
        for a large circuit whose weights are plain angles.
    """

    name = "natural_gradient"

    damping: float = 0.01
    metric_rows: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.damping < np.inf:
            raise ConfigError(f"damping must be a positive number, not {self.damping!r}.")
        rows = self.metric_rows
        if not (rows is None or (isinstance(rows, Integral) and rows > 0)):
            raise ConfigError(f"metric_rows must be a positive integer or None, not {rows!r}.")

    def schedule(self, outline: Outline) -> Settings:
        if outline.backend.has_shot_noise:
            raise ConfigError(
                f"optimizer={self.name!r} needs the circuit's exact state, and "
                f"{outline.backend.name!r} takes shots. Use backend='exact', or another optimizer."
            )
        if (n_weights := outline.architecture.n_circuit_weights) > _MOST_WEIGHTS:
            raise ConfigError(
                f"optimizer={self.name!r} takes a circuit of up to {_MOST_WEIGHTS:,} weights, and "
                f"this one has {n_weights:,}. Use fewer features or layers, or another optimizer."
            )
        rate = _RATES[outline.architecture.head_kind]
        usual = usual_schedule(self.name, outline, rate, _STEPS_FACTOR)
        return replace(usual, momentum=_MOMENTUM) if outline.asked.momentum is None else usual

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        return {"velocity": np.zeros(weights.shape)}

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        from qiskit_qnn.backends.native.metric import Metric  # It imports Numba.

        (measured,) = measurements
        model, rows = context.model, measured.rows
        metric, n_circuit = Metric(model.lowered), model.lowered.angles.n_weights
        n_rows = self.metric_rows or _enough_rows(model.lowered, metric.cycles)
        free = np.flatnonzero(model.unless_frozen(np.ones(state.weights.shape[1]))[:n_circuit])
        gradient = context.penalised_gradient(measured)
        # Without the penalty's curvature, its pull overshoots wherever the metric is flat.
        diagonal = np.broadcast_to(self.damping + context.penalty, gradient.shape)
        natural = gradient / (_OF_THE_HEAD + diagonal)
        for index in np.flatnonzero(state.remaining) if len(free) else ():
            taken = np.flatnonzero(rows.real[index])[:n_rows]  # A batch is in random order.
            weights = state.weights[index, :n_circuit]
            whole = metric(rows.features[index, taken], weights, rows.weights[index, taken])
            damped = whole[np.ix_(free, free)] + np.diag(diagonal[index, free])
            natural[index, free] = np.linalg.solve(damped, gradient[index, free])
        velocity = context.settings.momentum * state.optimizer["velocity"]
        velocity += context.learning_rates(state) * natural
        return Update(state.weights - velocity, {"velocity": velocity})


def _enough_rows(lowered: Lowered, cycles_per_row: int) -> int | None:
    """How many rows of a batch the metric takes by default, or None for all."""
    # Where weights mix the features, a few rows leave directions unseen, and steps overshoot there.
    if lowered.angles.n_weights > len(lowered.whole.program.trainable):
        return None
    return max(_FEWEST_ROWS, int(_CYCLES_PER_STEP / (1 + cycles_per_row)))
