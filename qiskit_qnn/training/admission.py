"""Checking a fit's price before its first job: against the spending cap, and for slowness."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Evaluator, Request, Usage
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.notices import notify
from qiskit_qnn.training.loop import price
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.state import State

_SLOW_SECONDS = 60
# The rows whose prediction is priced in a refusal, if the work has none of its own.
_SOME_ROWS = 100
# The least that the executions of a step take, most of it for readout calibration.
_LEAST_STEP = Usage(shots=2500, qpu_seconds=1.0)


@dataclass(frozen=True)
class Quote:
    """What a fit would spend from a state on, with a prediction of ``predict_rows`` after it."""

    problem: Problem
    state: State
    evaluator: Evaluator
    usage: Usage
    predict_rows: int = 0

    def admit(self) -> None:
        """Raise ``BudgetError``, with advice, if the work would pass the backend's cap."""
        try:
            self.evaluator.admit(self.usage)
        except BudgetError as error:
            message = f"{error} {self._advice(error.affordable)}"
            raise BudgetError(message, error.affordable) from None

    def warn_if_over_cap(self) -> None:
        """Give the message of ``admit`` as a notice, without refusing anything."""
        try:
            self.evaluator.check_cap(self.usage)
        except BudgetError as error:
            notify(f"{error} {self._advice(error.affordable)}")

    def warn_if_slow(self) -> None:
        """Say how long the work will take to simulate, if that is over a minute."""
        seconds = self.evaluator.simulation_seconds(self.usage)
        if seconds > _SLOW_SECONDS:
            minutes = max(2, round(seconds / 60))
            time = f"{minutes} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
            notify(
                f"Simulating these {self.usage.circuits:,} circuits will take roughly {time}. Use "
                "fewer qubits, layers or steps, or a quicker backend: 'exact' is quickest, then "
                "'sampled'."
            )

    def _advice(self, affordable: float) -> str:
        """Say what the user can do if the cap covers only this share of the work."""
        if self.state.steps_taken:
            return "The steps so far are kept: `qiskit-qnn runs --export` saves their model."
        if not affordable:  # The error says how to get a cap at all.
            return self._prediction_only()
        return f"{self._smaller_fit(affordable)} {self._prediction_only()}"

    def _smaller_fit(self, affordable: float) -> str:
        """A sentence that names the budget, and the number of steps, that the cap still covers."""
        state, usage = self.state, self.usage
        # A device with no clock of its own is capped in shots.
        unit, keyword = (
            ("qpu_seconds", "budget_seconds") if usage.qpu_seconds else ("shots", "budget_shots")
        )

        def cost(steps: int) -> float:
            shorter = state.remaining.clip(max=steps)
            shortened = state._replace(planned=shorter, remaining=shorter)
            return float(getattr(price(self.problem, shortened, self.evaluator), unit))

        room = cost(state.steps_left) - (1 - affordable) * getattr(usage, unit) - 1e-6
        most = room + self.evaluator.spare_seconds
        budget = math.floor(most) if most > 100 else math.floor(10 * most) / 10
        if steps := bisect_right(range(1, state.steps_left), room, key=cost):
            return f"{keyword}={budget} would plan a fit within it, or max_steps={steps} would fit."
        if room >= getattr(_LEAST_STEP, unit) + usage.overhead_seconds / usage.jobs:
            return f"{keyword}={budget} would plan a fit within it."
        return "Not one step would fit; backend='fake_fez' rehearses for free."

    def _prediction_only(self) -> str:
        """A sentence that prices training on a simulator, and using the device only to predict."""
        rows = self.predict_rows or _SOME_ROWS
        request = Request(rows * len(self.state.weights), output_shots=DEFAULT_SHOTS)
        usage = self.evaluator.estimate([request])
        seconds, shots = f"{usage.qpu_seconds:,.1f} QPU seconds", f"{usage.shots:,} shots"
        return (
            f"Training on 'exact' is free, and then predicting {rows:,} rows here takes "
            f"{seconds if usage.qpu_seconds else shots}."
        )
