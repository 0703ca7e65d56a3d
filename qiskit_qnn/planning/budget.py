"""Choosing the steps, rows and shots that make the best use of a fit's own budget."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import BudgetError, ConfigError
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.plan import FEWEST_SHOTS, asked_validation, most_rows, resized
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.state import State

# Past these, more of a budget buys almost nothing, so the rest is left unspent.
_MOST_SHOTS, _MOST_STEPS_FACTOR, _MOST_STEPS = 128, 4, 10_000
# Rows are given up for a budget down to this many, and after that shots.
_FEW_ROWS = 32
# The sizes of step that are tried differ by this factor.
_FINENESS = 1.05


def within_budget(
    problem: Problem, keywords: Keywords, start: Callable[[Problem], State]
) -> Problem:
    """Resize the problem to ``budget_seconds`` and ``budget_shots``.

    ``start`` gives a problem's first state, from which it is priced.
    The number of steps is settled first, and each step is then made as large as the budget
    allows. A given ``batch_size`` or ``shots`` is obeyed, and a given length is never passed.
    """
    seconds, shots = keywords.budget_seconds, keywords.budget_shots
    if not (problem.backend.has_shot_noise and (seconds or shots)):
        return problem
    backend = _CompileOnce(problem.backend)

    def price(candidate: Problem) -> Usage:
        return Trainer([replace(candidate, backend=backend)], Run()).price(start(candidate))

    settings = problem.setup.settings
    unbudgeted, problem = (
        problem,
        resized(
            problem,
            settings.batch_size,
            settings.shots,
            max_steps=min(int(problem.steps.max()), _MOST_STEPS),
            validation_fraction=asked_validation(problem, keywords),  # It would take a job more.
        ),
    )
    usual = price(problem)
    if seconds and problem.backend.is_paid and not usual.qpu_seconds:
        raise ConfigError(
            f"{problem.backend.name!r} isn't billed in QPU seconds, so give budget_shots instead."
        )
    seconds = seconds if usual.qpu_seconds else None  # A plain simulator spends none.
    if not (seconds or shots):
        return unbudgeted
    budget: dict[str, Any] = {"budget_seconds": seconds, "budget_shots": shots}
    sizes = _sizes(problem, keywords)

    def plan(steps: int, size: tuple[int, int]) -> Problem:
        return resized(problem, size[0], size[1], max_steps=steps, **budget)

    def is_over_budget(steps: int, size: tuple[int, int]) -> bool:
        return plan(steps, size).setup.settings.is_past_budget(price(plan(steps, size)))

    wanted = _steps(problem, keywords, usual, seconds, shots)
    steps = bisect_left(range(1, wanted + 1), True, key=lambda n: is_over_budget(n, sizes[0]))
    if not steps:
        least = price(plan(1, sizes[0]))
        needs = f"{least.qpu_seconds:.1f} QPU seconds and " * bool(seconds)
        given = " and ".join(f"{name}={value:g}" for name, value in budget.items() if value)
        raise BudgetError(
            f"Not one step fits {given}: the smallest takes {needs}{least.shots:,} shots."
        )
    # Packing makes the price rise unevenly, but bisection only ever ends beside a size that fits.
    first_over = bisect_left(sizes, True, 1, key=lambda size: is_over_budget(steps, size))
    return plan(steps, sizes[first_over - 1])


class _CompileOnce(Backend):
    """Wraps a backend to compile each program once, so all plans are priced on one calibration."""

    def __init__(self, backend: Backend) -> None:
        self.entry = backend.entry
        self._backend, self._evaluators = backend, dict[Program, Evaluator]()

    def compile(self, program: Program, run: Run) -> Evaluator:
        if program not in self._evaluators:
            self._evaluators[program] = self._backend.compile(program, run)
        return self._evaluators[program]


def _steps(
    problem: Problem, keywords: Keywords, usual: Usage, seconds: float | None, shots: int | None
) -> int:
    """How many steps to share the budget among.

    A third of a change in budget, on a log scale, goes to the steps and the rest to their size.
    But a job has a fixed cost, so steps are given up before they get much smaller than that.
    """
    usual_steps = int(problem.steps.max())
    ratios = [seconds / usual.qpu_seconds] if seconds else []
    ratios += [shots / usual.shots] if shots else []
    steps: float = usual_steps * min(min(ratios) ** (1 / 3), _MOST_STEPS_FACTOR)
    if keywords.max_steps or keywords.epochs:
        steps = usual_steps
    if seconds:
        worthwhile = usual.overhead_seconds + min(usual.overhead_seconds, usual.execution_seconds)
        steps = min(steps, max(2.0, usual_steps * seconds / worthwhile))
    return max(1, min(round(steps), math.floor(steps + 0.25)))


def _sizes(problem: Problem, keywords: Keywords) -> list[tuple[int, int]]:
    """The (rows, shots) that a step may have, the cheapest first.

    More rows teach more than more shots do, so shots rise above a few only once all rows are in.
    """
    settings = problem.setup.settings
    given_shots = keywords.shots or problem.backend.shots
    if problem.setup.architecture.recipe.shot_rule == "equal":
        shot_counts = [given_shots] if given_shots else _rising(1, settings.shots)
    else:
        shot_counts = [given_shots] if given_shots else _rising(1, _MOST_SHOTS)
    largest = most_rows(problem)
    row_counts = [keywords.batch_size] if keywords.batch_size else _rising(1, largest)
    few_rows = next((rows for rows in row_counts if rows >= _FEW_ROWS), row_counts[-1])
    few_shots = next((shots for shots in shot_counts if shots >= FEWEST_SHOTS), shot_counts[-1])
    return [
        *((rows, shot_counts[0]) for rows in row_counts if rows < few_rows),
        *((few_rows, shots) for shots in shot_counts if shots < few_shots),
        *((rows, few_shots) for rows in row_counts if few_rows <= rows < row_counts[-1]),
        *((row_counts[-1], shots) for shots in shot_counts if shots >= few_shots),
    ]


def _rising(least: int, most: int) -> list[int]:
    """Whole numbers from ``least`` to ``most``, each a little larger than the last."""
    count = math.ceil(math.log(most / least, _FINENESS))
    return sorted({most, *(min(most, round(least * _FINENESS**k)) for k in range(count))})
