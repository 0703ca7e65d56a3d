"""Reporting a fit to ``sklearn.callback``: the fit is the root task, and each step a subtask."""

from dataclasses import replace
from typing import Any, Self

from numpy.typing import ArrayLike

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.trained import fitted_attributes
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.state import State

__all__ = ["CallbackSupportMixin", "Callbacks", "with_callbacks"]

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        """Stands in for scikit-learn's own, which came in its release 1.9."""

        def set_callbacks(self, *callbacks: object) -> Self:
            """Refuse any callback, since this release of scikit-learn has none."""
            if callbacks:
                raise ConfigError("set_callbacks needs scikit-learn 1.9 or later. Upgrade it.")
            return self

    def with_callbacks(method: Any) -> Any:
        return method


class Callbacks:
    """Calls an estimator's callbacks at the start and the end of a fit, and of each step."""

    def __init__(
        self,
        estimator: CallbackSupportMixin,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
    ) -> None:
        metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
        self._shared = {"estimator": estimator, "X": X, "y": y, "metadata": metadata}
        self._estimator = estimator
        self.are_set = bool(getattr(estimator, "_skl_callbacks", None))
        self.have_stopped = False

    def begin(self, state: State) -> None:
        """Begin the fit. Steps are numbered from its very start, also when it is resumed."""
        if self.are_set:
            self._root = self._estimator._init_callback_context(
                max_subtasks=state.steps_taken + state.steps_left, sequential_subtasks=False
            )
            self._root.call_on_fit_task_begin(**self._shared)

    def begin_step(self, number: int) -> None:
        """Begin the fit's step with this number, from 0."""
        if self.are_set:
            step = self._root.subcontext(task_name="step", task_id=number)
            self._step = step.call_on_fit_task_begin(**self._shared)

    def end_step(self, start: Fitted, state: State) -> None:
        """End that step, and note whether a callback asks to stop."""
        if self.are_set:
            self.have_stopped = self._step.call_on_fit_task_end(
                **self._shared,
                reconstruction_attributes=lambda: fitted_attributes(replace(start, state=state)),
            )

    def end(self) -> None:
        """End the fit."""
        if self.are_set:
            self._root.call_on_fit_task_end(**self._shared, reconstruction_attributes={})
