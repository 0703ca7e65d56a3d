"""What an optimizer is, and the values that pass between it and the training loop.

    schedule → settings;  init → state;  then in each step:  query → measurements → update

Several binary models may train side by side, so weights are (models, n), and every array of an
optimizer's state has the models on its first axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.model.architecture import Model
from qiskit_qnn.training.batches import PaddedRows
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


class Measurement(NamedTuple):
    """The answer to a query at one of its points. An idle model's entries are 0."""

    weights: Floats
    rows: PaddedRows
    #: (models, rows, outputs)
    outputs: Floats
    #: Each model's mean loss on its rows, without the penalty.
    loss: Floats
    #: That loss's derivatives by the weights, unless the query wanted only values.
    gradient: Floats | None
    #: (models, rows, outputs, gate angles), if the query wanted it.
    jacobian: Floats | None


class Update(NamedTuple):
    """The result of a step. Whatever it holds for an idle model is ignored."""

    weights: Floats
    #: The optimizer's new state.
    arrays: NamedArrays
    #: The loss's gradient, measured or estimated, whose norm goes in the history. A step that
    #: measures only values has none.
    gradient: Floats | None
    #: The models that have nothing left to gain, and so end early.
    converged: Bools | None = None


class Context(NamedTuple):
    """What stays the same through all the steps of a fit."""

    settings: Settings
    model: Model
    #: One for each of a model's weights.
    penalty: Floats

    def learning_rates(self, state: State) -> Floats:
        """Each model's rate now, (models, 1). It falls along a cosine over the planned steps."""
        rate, final = self.settings.learning_rate, self.settings.final_rate_fraction
        if final == 1:
            return np.array([[rate]])
        left = np.sin(np.pi / 2 * state.remaining / np.maximum(1, state.planned))[:, None] ** 2
        rates: Floats = rate * (final + (1 - final) * left)
        return rates

    def penalised_gradient(self, measured: Measurement) -> Floats:
        """The gradient of the measured loss and the penalty together."""
        assert measured.gradient is not None, "The query wanted only values."
        return measured.gradient + self.penalty * measured.weights


class Optimizer(ABC):
    """Minimises each model's loss + ½·Σ penalty·weight².

    An optimizer is immutable, and knows no fit: state goes in and comes out as named arrays, which
    the loop stores in checkpoints. One that steps along the gradient of the next batch needs only
    a ``name`` and ``update``, and ``init`` if it has state.
    """

    #: What a model's settings call it.
    name: ClassVar[str]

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
