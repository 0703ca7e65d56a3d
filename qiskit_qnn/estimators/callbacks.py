"""Telling ``sklearn.callback`` of a fit: it is the root task, and each step a subtask."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike
from sklearn.callback import CallbackSupportMixin

from qiskit_qnn.training.fitted import Fitted


class Callbacks:
    """``attributes`` gives the fitted attributes of a model so far, for callbacks that score it."""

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

    def begin(self, n_steps: int) -> None:
        self._root = self._estimator._init_callback_context(max_subtasks=n_steps)
        self._root.call_on_fit_task_begin(**self._shared)

    def begin_step(self) -> None:
        self._step = self._root.subcontext(task_name="step").call_on_fit_task_begin(**self._shared)

    def end_step(self, so_far: Callable[[], Fitted]) -> bool:
        """Whether a callback asks to stop."""
        stop: bool = self._step.call_on_fit_task_end(
            **self._shared, reconstruction_attributes=lambda: self._attributes(so_far())
        )
        return stop

    def end(self) -> None:
        self._root.call_on_fit_task_end(**self._shared, reconstruction_attributes={})
