"""What an optimizer is, and the values that pass between it and the training loop.

    schedule → settings;  init → state;  then in each step:  query → measurements → update

Several binary models may train side by side, so weights are (models, n), and every array of an
optimizer's state has the models on its first axis.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.architecture import Model
from qiskit_qnn.runs.code import IdentifiedByCode, identify_code
from qiskit_qnn.training.batches import Batcher, PaddedRows
from qiskit_qnn.training.optimizers.schedules import Outline, usual_rate, usual_schedule
from qiskit_qnn.training.state import NamedArrays, Settings, State


class Query(NamedTuple):
    """What to measure in the next step, which is one backend call.

    A fit is priced by asking for all its queries before any is answered. So a query's size may
    depend on the state's counters, but not on what was measured.
    """

    #: One or more sets of weights, each (models, n). All are measured on the same rows.
    points: Sequence[Floats]
    #: The rows, as the number of a batch for each model. ``state.positions`` is the next unread.
    batches: Ints
    #: The losses alone, their gradient too, or each output's derivative by each gate angle.
    want: Literal["values", "pullback", "jacobian"]
    #: Shots for a shifted circuit, and for a row's outputs. An exact backend ignores both.
    shots: int
    output_shots: int
    #: More sets of weights to compare with on those rows, at which only values are wanted.
    references: Sequence[Floats] = ()
    #: Gate angles to measure in place of the rows' own, which NaN keeps. It has a (models, rows,
    #: gate angles) array for each point and reference. Only outputs and Jacobians then make sense.
    angles: Sequence[Floats] = ()


class Measurement(NamedTuple):
    """The answer to a query at one of its points. An idle model's entries are 0."""

    weights: Floats
    rows: PaddedRows
    #: (models, rows, outputs)
    outputs: Floats
    #: Each model's mean loss on its rows, without the penalty.
    loss: Floats
    #: That loss's derivatives by the weights, unless the query wanted only values or gave angles.
    gradient: Floats | None
    #: (models, rows, outputs, gate angles), if the query wanted it.
    jacobian: Floats | None


class Update(NamedTuple):
    """The result of a step. Whatever it holds for an idle model is ignored."""

    weights: Floats
    #: Those of the optimizer's arrays that have changed.
    arrays: NamedArrays | None = None
    #: The gradient whose norm goes in the history, if it isn't the first measurement's.
    gradient: Floats | None = None
    #: The models that have nothing left to gain, and so end early.
    converged: Bools | None = None
    #: Each model's loss for the history, if it isn't the mean over the query's points.
    loss: Floats | None = None


@dataclass(frozen=True)
class RateFunction:
    """A user's function from the number of steps taken to the learning rate."""

    function: Callable[[int], Any]

    def __call__(self, step: int) -> float:
        rate = self.function(step)
        if np.ndim(rate) or rate is None or not 0 <= rate < math.inf:
            raise ConfigError(f"learning_rate({step}) must be a number of 0 or more, not {rate!r}.")
        return float(rate)

    def _described(self) -> str:
        return identify_code(self.function, "function")


class Context(NamedTuple):
    """What stays the same through all the steps of a fit."""

    settings: Settings
    model: Model
    #: One for each of a model's weights.
    penalty: Floats
    #: All the rows, and how they are dealt into batches.
    batcher: Batcher
    rate_at: RateFunction | None = None

    def learning_rates(self, state: State) -> Floats:
        """Each model's rate now, (models, 1). A chosen one falls along a cosine over the steps."""
        if self.rate_at:
            return np.array([[self.rate_at(state.step)]])
        rate, final = self.settings.learning_rate, self.settings.final_rate_fraction
        if final == 1:
            return np.array([[rate]])
        left = np.sin(np.pi / 2 * state.remaining / np.maximum(1, state.planned))[:, None] ** 2
        rates: Floats = rate * (final + (1 - final) * left)
        return rates

    def penalised_gradient(self, measured: Measurement) -> Floats:
        """The gradient of the measured loss and the penalty together."""
        assert measured.gradient is not None, "The query wanted only values, or gave angles."
        return measured.gradient + self.penalty * measured.weights


class Optimizer(IdentifiedByCode, ABC):
    """The base class of optimizers, which minimise each model's loss + ½·Σ penalty·weight².

    One that steps along the gradient of the next batch needs only ``update``, and ``init`` if it
    has state. The object holds only settings. State goes in and comes out as named arrays, with
    the models on their first axis, so that checkpoints can store it.

    A step is one call to the backend: ``query`` says what to measure, and ``update`` gets that.

    Examples
    --------
    >>> import numpy as np
    >>> from qiskit_qnn import QNNClassifier
    >>> class SignDescent(Optimizer):
    ...     def update(self, state, measurements, context):
    ...         gradient = context.penalised_gradient(measurements[0])
    ...         return Update(state.weights - context.learning_rates(state) * np.sign(gradient))
    >>> model = QNNClassifier(optimizer=SignDescent(), backend="exact", max_steps=20)
    >>> model.fit([[0.0], [1.0]], [0, 1]).optimizer_
    'SignDescent'
    """

    #: What a model's settings call it. By default, the name of its class.
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    def schedule(self, outline: Outline) -> Settings:
        """Choose the rate, steps, rows and shots that weren't asked for, or refuse the fit."""
        return usual_schedule(self.name, outline, usual_rate(outline))

    def init(self, weights: Floats, seed: int) -> NamedArrays:
        """The optimizer's state before its first step from these weights."""
        return {}

    def query(self, state: State, context: Context) -> Query:
        """What to measure next."""
        shots = context.settings.shots, context.settings.output_shots
        return Query([state.weights], state.positions, "pullback", *shots)

    @abstractmethod
    def update(self, state: State, measurements: Sequence[Measurement], context: Context) -> Update:
        """Take a step, given a measurement for each of the query's points and references."""

    def after_change(self, state: State) -> State:
        """The state to train on from, once the rows, the penalty or the weights have changed."""
        return state

    def batching(self, outline: Outline) -> tuple[int, float]:
        """The batch size and validation fraction that a model's ``task_digest`` holds.

        If a warm start finds them changed, it begins a new epoch and forgets its best score.
        """
        settings = self.schedule(outline)
        return settings.batch_size, settings.validation_fraction


def settings_from(optimizer: Optimizer, outline: Outline) -> Settings:
    """The optimizer's schedule, under its own name even if it borrowed another's schedule."""
    return replace(optimizer.schedule(outline), optimizer=optimizer.name)
