"""What an optimizer is: settings, and the three functions ``init``, ``query`` and ``update``.

Several models train side by side, so weights are (models, n), and every array of an optimizer's
state has the models on its first axis.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.model.architecture import Model
from qiskit_qnn.training.batches import PaddedRows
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


@dataclass(frozen=True)
class Optimizer(ABC):
    """Minimises each model's loss + ½·Σ penalty·weight². It is immutable: state goes in and out.

    The class attributes say how the settings that a user leaves out are chosen for it.
    """

    settings: Settings
    model: Model
    #: (models, n)
    penalty: Floats

    #: Its learning rate and its number of steps, as multiples of Adam's.
    rate_factor: ClassVar[float] = 1.0
    steps_factor: ClassVar[float] = 1.0
    #: A squared error's gradient has no bound, so a rule that doesn't rescale it diverges above
    #: some rate.
    highest_rate_on_squared_error: ClassVar[float] = math.inf
    #: Whether it must see the very same function at every step: all rows, and no noise.
    needs_fixed_loss: ClassVar[bool] = False
    #: Whether it takes a few steps on many rows, whose number a simulated trial finds.
    plans_by_trial: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def init(cls, weights: Floats, seed: int) -> NamedArrays:
        """The optimizer's state before its first step from these weights."""

    @abstractmethod
    def query(self, state: State) -> Query:
        """What to measure next."""

    @abstractmethod
    def update(self, state: State, measurements: Sequence[Measurement]) -> Update:
        """Take a step, given a measurement for each of the query's points and references."""

    def learning_rates(self, state: State) -> Floats:
        """Each model's rate now, (models, 1). It falls along a cosine over the planned steps."""
        rate, final = self.settings.learning_rate, self.settings.final_rate_fraction
        if final == 1:
            return np.array([[rate]])
        left = np.sin(np.pi / 2 * state.remaining / np.maximum(1, state.planned))[:, None] ** 2
        rates: Floats = rate * (final + (1 - final) * left)
        return rates
