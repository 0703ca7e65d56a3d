"""SciPy's L-BFGS, one evaluation of the loss at a time.

``scipy.optimize.minimize`` keeps its state to itself, so it couldn't be checkpointed. The routine
behind it, ``setulb``, returns whenever it needs a loss and keeps all its state in arrays.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Optimizer, Query, Update
from qiskit_qnn.training.optimizers.schedules import Outline, usual_rate, usual_schedule
from qiskit_qnn.training.state import NamedArrays, Settings, State

# The defaults of scipy.optimize.minimize: maxcor, ftol over the machine's precision, gtol, maxls.
_CORRECTIONS, _LOSS_TOLERANCE, _GRADIENT_TOLERANCE, _LINE_SEARCH_TRIES = 10, 1e7, 1e-5, 20
# Every step sees all the rows, so past this many, more rows need no more steps.
_MOST_ROWS_THAT_ADD_STEPS = 2000
# What setulb has to say when it returns. Anything else means that it has ended.
_ACCEPTED_A_POINT, _NEEDS_A_LOSS = 1, 3
# The sizes of its integer work arrays, apart from the one that grows with the weights.
_COUNTERS = {"task": 2, "lsave": 4, "isave": 44, "ln_task": 2}


class Lbfgs(Optimizer):
    """A quasi-Newton method on all rows, with a line search (Byrd, Lu, Nocedal and Zhu, 1995).

    A step measures the loss and its gradient at one point of the line search. The weights are
    the last point that was accepted, and a model ends early when SciPy finds it converged.
    """

    name = "lbfgs"

    def schedule(self, outline: Outline) -> Settings:
        """Take all rows and no noise, since a line search needs the same loss at every step."""
        if outline.backend.has_shot_noise:
            raise ConfigError(
                f"optimizer={self.name!r} compares losses exactly, and {outline.backend.name!r} "
                "has shot noise. Use backend='exact', or another optimizer."
            )
        if outline.stage == "partial":
            raise ConfigError(
                f"optimizer={self.name!r} needs all the rows in every step, so it can't do "
                "partial_fit. Use fit, or another optimizer."
            )
        shape = replace(outline.shape, rows=min(outline.shape.rows, _MOST_ROWS_THAT_ADD_STEPS))
        rate, fewer_rows = usual_rate(outline), replace(outline, shape=shape)
        usual = usual_schedule(self.name, fewer_rows, rate, steps_factor=0.25)
        return replace(usual, batch_size=outline.shape.rows, feature_noise=0.0)

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        starts = [_start(own) for own in weights]
        return {name: np.array([start[name] for start in starts]) for name in starts[0]}

    def query(self, state: State, context: Context) -> Query:
        return Query([state.optimizer["point"]], state.positions, "pullback", 0, 0)

    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        (measured,) = measurements
        losses = measured.loss + np.vecdot(context.penalty * measured.weights, measured.weights) / 2
        gradients = context.penalised_gradient(measured)
        weights, arrays = state.weights, state.optimizer  # The loop has copied both.
        converged = np.zeros(len(losses), dtype=bool)
        for model in np.flatnonzero(state.remaining):
            own = {name: array[model] for name, array in arrays.items()}
            while (news := _advance(own, losses[model], gradients[model])) == _ACCEPTED_A_POINT:
                weights[model] = own["point"]
            if news != _NEEDS_A_LOSS:
                converged[model] = True
                for name, array in _start(weights[model]).items():  # Ready for a warm start.
                    arrays[name][model] = array
        return Update(weights, arrays, converged=converged)

    def after_change(self, state: State) -> State:
        """Begin again, because the line search and the curvature were those of another loss."""
        return state.restarted(self.init(state.weights, state.seed))


def _start(weights: Floats) -> NamedArrays:
    """Set up one model's work arrays, and run ``setulb`` until it asks for the first loss."""
    n, m = len(weights), _CORRECTIONS
    arrays: NamedArrays = {
        "point": weights.copy(),
        "wa": np.zeros(2 * m * n + 5 * n + 11 * m * m + 8 * m),
        "dsave": np.zeros(29),
        **{name: np.zeros(size, np.int32) for name, size in {**_COUNTERS, "iwa": 3 * n}.items()},
    }
    _advance(arrays, 0.0, np.zeros(n))
    return arrays


def _advance(arrays: NamedArrays, loss: float, gradient: Floats) -> int:
    """Call ``setulb`` once, with no bounds. It changes one model's arrays in place."""
    # Imported here, so that a SciPy without these private parts can still run other optimizers.
    from scipy.optimize import _lbfgsb, _lbfgsb_py

    # From SciPy 1.18, a build for 64-bit LAPACK takes such integers here too.
    integer = np.int64 if getattr(_lbfgsb_py, "HAS_ILP64", False) else np.int32
    point, unused = arrays["point"], np.zeros(len(gradient))
    counters = {name: arrays[name].astype(integer) for name in (*_COUNTERS, "iwa")}
    _lbfgsb.setulb(
        *(_CORRECTIONS, point, unused, unused, unused.astype(integer), loss, gradient),
        *(_LOSS_TOLERANCE, _GRADIENT_TOLERANCE, arrays["wa"], counters["iwa"], counters["task"]),
        *(counters["lsave"], counters["isave"], arrays["dsave"]),
        *(_LINE_SEARCH_TRIES, counters["ln_task"]),
    )
    for name, values in counters.items():
        arrays[name][:] = values
    return int(counters["task"][0])
