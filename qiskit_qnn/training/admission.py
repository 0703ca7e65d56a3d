"""Holding a fit to the budget before its first job, and saying what would fit instead."""

from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter

from qiskit_qnn.backends.protocol import Evaluator, Usage
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.training.state import State

#: What the rest of a fit costs from a state on.
Price = Callable[[State], Usage]


def admit(evaluator: Evaluator, usage: Usage, state: State, price: Price) -> None:
    """Refuse the rest of a fit, and whatever else ``usage`` holds, if it would pass the budget."""
    try:
        evaluator.admit(usage)
    except BudgetError as error:
        if state.steps_taken:
            advice = "The steps so far are kept: `qiskit-qnn runs --export` saves their model."
        elif steps := _affordable_steps(price, state, usage, error.affordable):
            advice = f"max_steps={steps} would fit."
        else:
            advice = "Not one step would fit; backend='fake_fez' rehearses for free."
        raise BudgetError(f"{error} {advice}", error.affordable) from None


def _affordable_steps(price: Price, state: State, usage: Usage, affordable: float) -> int:
    # A device with no clock of its own is capped in shots.
    size = attrgetter("qpu_seconds" if usage.qpu_seconds else "shots")

    def cost(steps: int) -> float:
        shorter = state.remaining.clip(max=steps)
        return float(size(price(state._replace(planned=shorter, remaining=shorter))))

    room = cost(state.steps_left) - (1 - affordable) * size(usage)
    return bisect_right(range(1, state.steps_left), room, key=cost)
