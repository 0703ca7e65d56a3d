"""Reporting a fit to its callbacks: plain functions, and those of ``sklearn.callback``.

For the latter, the fit is the root task, and each step a subtask.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from inspect import isfunction, signature
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.trained import fitted_attributes
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.state import State

__all__ = ["Callbacks", "TakesCallbacks", "with_callbacks"]

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        """Stands in for scikit-learn's own, which came in its release 1.9."""

        def set_callbacks(self, *callbacks: object) -> Self:
            """Refuse any callback, since this release of scikit-learn has none."""
            if callbacks:
                raise ConfigError("Callbacks other than functions need scikit-learn 1.9 or later.")
            return self

    def with_callbacks(method: Any) -> Any:
        return method


class TakesCallbacks(CallbackSupportMixin):
    """Lets an estimator's callbacks be plain functions too."""

    _step_functions: tuple[Callable[[Any], object], ...] = ()

    def set_callbacks(self, *callbacks: Any) -> Self:
        """Set what is called while ``fit`` runs, in place of any earlier callbacks.

        Parameters
        ----------
        *callbacks : callable, or callback from ``sklearn.callback``
            A function is called after every step with the model so far, and may return True to
            stop the fit. That step's validation comes with the next, so it isn't in ``history_``.

        Returns
        -------
        self
            The estimator.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> model = QNNClassifier(backend="exact").set_callbacks(lambda so_far: so_far.n_iter_ == 3)
        >>> model.fit([[0.0], [1.0]], [0, 1]).n_iter_
        3
        """
        functions = [each for each in callbacks if callable(each) and not hasattr(each, "setup")]
        for function in filter(isfunction, functions):
            try:
                signature(function).bind(self)
            except TypeError:
                raise ConfigError(
                    f"The callback {function.__name__} must take one argument: the model so far, "
                    "which has weights_ and history_."
                ) from None
        super().set_callbacks(*(each for each in callbacks if each not in functions))
        self._step_functions = tuple(functions)
        return self

    def __sklearn_clone__(self) -> Self:
        twin: Self = super().__sklearn_clone__()
        if self._step_functions:
            twin._step_functions = self._step_functions
        return twin


class Callbacks:
    """Calls an estimator's callbacks at the start and the end of a fit, and of each step."""

    def __init__(
        self,
        estimator: TakesCallbacks,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
    ) -> None:
        metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
        self._shared = {"estimator": estimator, "X": X, "y": y, "metadata": metadata}
        self._estimator = estimator
        self._has_tasks = bool(getattr(estimator, "_skl_callbacks", None))
        self.are_set = self._has_tasks or bool(estimator._step_functions)
        self.have_stopped = False

    def begin(self, state: State) -> None:
        """Begin the fit. Steps are numbered from its very start, also when it is resumed."""
        if self._has_tasks:
            self._root = self._estimator._init_callback_context(
                max_subtasks=state.steps_taken + state.steps_left, sequential_subtasks=False
            )
            self._root.call_on_fit_task_begin(**self._shared)

    def begin_step(self, number: int) -> None:
        """Begin the fit's step with this number, from 0."""
        if self._has_tasks:
            step = self._root.subcontext(task_name="step", task_id=number)
            self._step = step.call_on_fit_task_begin(**self._shared)

    def end_step(self, start: Fitted, state: State) -> None:
        """End that step, and note whether a callback asks to stop."""
        fitted = replace(start, state=state)
        if self._has_tasks:
            self.have_stopped = self._step.call_on_fit_task_end(
                **self._shared, reconstruction_attributes=lambda: fitted_attributes(fitted)
            )
        for function in self._estimator._step_functions:
            so_far = copy.copy(self._estimator)
            so_far._adopt(fitted)
            # Only True stops it, because a lambda returns whatever its plot or its write does.
            answer = function(so_far)
            self.have_stopped |= isinstance(answer, bool | np.bool_) and bool(answer)

    def end(self) -> None:
        """End the fit."""
        if self._has_tasks:
            self._root.call_on_fit_task_end(**self._shared, reconstruction_attributes={})
