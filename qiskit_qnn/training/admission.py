"""Checking a fit against its backend's spending cap before the first job, with advice if over."""

import math
from bisect import bisect_right
from collections.abc import Callable

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Evaluator, Request, Usage
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.notices import notify
from qiskit_qnn.training.state import State

#: What the rest of a fit costs from a state on.
Price = Callable[[State], Usage]

_SLOW_SECONDS = 60
# The rows whose prediction is priced in a refusal, if the work has none of its own.
_SOME_ROWS = 100
# The least that the executions of a step take, most of it for readout calibration.
_LEAST_STEP = Usage(shots=2500, qpu_seconds=1.0)


def admit(
    evaluator: Evaluator, usage: Usage, state: State, price: Price, predict_rows: int = 0
) -> None:
    """Raise ``BudgetError``, with advice, if the work in ``usage`` would pass the cap."""
    try:
        evaluator.admit(usage)
    except BudgetError as error:
        advice = _advice(error, evaluator, usage, state, price, predict_rows)
        raise BudgetError(f"{error} {advice}", error.affordable) from None


def tell_if_past_cap(
    evaluator: Evaluator, usage: Usage, state: State, price: Price, predict_rows: int
) -> None:
    """Give the message of ``admit`` as a notice, without refusing anything."""
    try:
        evaluator.check_cap(usage)
    except BudgetError as error:
        notify(f"{error} {_advice(error, evaluator, usage, state, price, predict_rows)}")


def _advice(
    error: BudgetError, evaluator: Evaluator, usage: Usage, state: State, price: Price, rows: int
) -> str:
    """Sentences that say what the user can do within the cap."""
    if state.steps_taken:
        return "The steps so far are kept: `qiskit-qnn runs --export` saves their model."
    cheapest = _prediction_only(evaluator, state, rows or _SOME_ROWS)
    if not error.affordable:  # The error says how to get a cap at all.
        return cheapest
    return f"{_smaller_fit(price, state, usage, error.affordable)} {cheapest}"


def tell_if_slow(evaluator: Evaluator, usage: Usage) -> None:
    """Say how long the work will take to simulate, if that is over a minute."""
    seconds = evaluator.simulation_seconds(usage)
    if seconds > _SLOW_SECONDS:
        minutes = max(2, round(seconds / 60))
        time = f"{minutes} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        notify(
            f"Simulating these {usage.circuits:,} circuits will take roughly {time}. Use fewer "
            "qubits, layers or steps, or a quicker backend: 'exact' is quickest, then 'sampled'."
        )


def _smaller_fit(price: Price, state: State, usage: Usage, affordable: float) -> str:
    """A sentence that names the budget, and the number of steps, that the cap still covers."""
    # A device with no clock of its own is capped in shots.
    unit, keyword = (
        ("qpu_seconds", "budget_seconds") if usage.qpu_seconds else ("shots", "budget_shots")
    )

    def cost(steps: int) -> float:
        shorter = state.remaining.clip(max=steps)
        return float(getattr(price(state._replace(planned=shorter, remaining=shorter)), unit))

    room = cost(state.steps_left) - (1 - affordable) * getattr(usage, unit) - 1e-6
    budget = math.floor(room) if room > 100 else math.floor(10 * room) / 10
    if steps := bisect_right(range(1, state.steps_left), room, key=cost):
        return f"{keyword}={budget} would plan a fit within it, or max_steps={steps} would fit."
    if budget >= getattr(_LEAST_STEP, unit) + usage.overhead_seconds / usage.jobs:
        return f"{keyword}={budget} would plan a fit within it."
    return "Not one step would fit; backend='fake_fez' rehearses for free."


def _prediction_only(evaluator: Evaluator, state: State, rows: int) -> str:
    """A sentence that prices training on a simulator, and using the device only to predict."""
    usage = evaluator.estimate([Request(rows * len(state.weights), output_shots=DEFAULT_SHOTS)])
    cost = (
        f"{usage.qpu_seconds:,.1f} QPU seconds" if usage.qpu_seconds else f"{usage.shots:,} shots"
    )
    return f"Training on 'exact' is free, and then predicting {rows:,} rows here takes {cost}."
