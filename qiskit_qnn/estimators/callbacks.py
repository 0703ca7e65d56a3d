"""Telling ``sklearn.callback`` of a fit: it is the root task, and each step a subtask."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike
from sklearn.callback import CallbackSupportMixin

from qiskit_qnn.digests import digest
from qiskit_qnn.runs.identity import describe
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.state import State


class Callbacks:
    """The callbacks of one fit. ``attributes`` gives a model so far to those that score it."""

    def __init__(
        self,
        estimator: CallbackSupportMixin,
        attributes: Callable[[Fitted], dict[str, Any]],
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
    ) -> None:
        metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
        self._shared = {"estimator": estimator, "X": X, "y": y, "metadata": metadata}
        self._estimator, self._attributes = estimator, attributes
        given = getattr(estimator, "_skl_callbacks", [])
        self.are_set = bool(given)
        self._digest = digest([_description(callback) for callback in given])
        self.have_stopped = False

    @property
    def stopped_by(self) -> str | None:
        """What names these callbacks in a checkpoint, if they have stopped the fit."""
        return self._digest if self.have_stopped else None

    def begin(self, n_steps: int, stopped_by: str | None) -> None:
        """Begin the fit. If the very same callbacks stopped it before, it stays stopped."""
        self.have_stopped = stopped_by == self._digest
        self._root = self._estimator._init_callback_context(max_subtasks=n_steps)
        self._root.call_on_fit_task_begin(**self._shared)

    def begin_step(self) -> None:
        if self.are_set:
            step = self._root.subcontext(task_name="step")
            self._step = step.call_on_fit_task_begin(**self._shared)

    def end_step(self, start: Fitted, state: State) -> None:
        if self.are_set:
            self.have_stopped = self._step.call_on_fit_task_end(
                **self._shared,
                reconstruction_attributes=lambda: self._attributes(replace(start, state=state)),
            )

    def end(self) -> None:
        self._root.call_on_fit_task_end(**self._shared, reconstruction_attributes={})


def _description(callback: object) -> object:
    """A callback's class and attributes. It matches no other if they can't be identified."""
    attributes = vars(callback) if hasattr(callback, "__dict__") else callback
    return type(callback).__module__, type(callback).__qualname__, describe(attributes)
