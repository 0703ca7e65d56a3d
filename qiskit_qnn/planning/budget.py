"""Choosing the steps, rows and shots that make the best use of a fit's own budget."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import BudgetError, ConfigError
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import price
from qiskit_qnn.training.optimizers.gauss_newton import FEWEST_SHOTS
from qiskit_qnn.training.optimizers.protocol import settings_from
from qiskit_qnn.training.optimizers.schedules import Outline
from qiskit_qnn.training.optimizers.surrogate import Surrogate, fewest_rows
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.state import State

# Past these, more of a budget buys almost nothing, so the rest is left unspent.
_MOST_SHOTS, _MOST_STEPS_FACTOR, _MOST_STEPS = 128, 4, 10_000
# Rows are given up for a budget down to this many, and after that shots.
_FEW_ROWS = 32
# The sizes of step that are tried differ by this factor.
_FINENESS = 1.05


class _StepSize(NamedTuple):
    """The rows of a step, and the shots for each shifted circuit."""

    rows: int
    shots: int


def within_budget(
    problem: Problem,
    outline: Outline,
    seconds: float | None,
    shots: int | None,
    start: Callable[[Problem], State],
) -> Problem:
    """Give the problem the largest schedule that takes at most these QPU seconds and shots.

    The number of steps is settled first, and each step is then made as large as the budget
    allows. A given ``batch_size`` or ``shots`` is obeyed, and a given length is never passed.
    ``start`` gives a problem's first state, from which it is priced.
    """
    backend, wanted = problem.backend, problem.setup.settings
    if not (backend.has_shot_noise and (seconds or shots)):
        return problem
    # Every schedule is priced on the circuit that the fit will run, under one calibration.
    evaluator = problem.compile(Run())

    def scheduled(steps: int, size: _StepSize) -> Problem:
        return _rescheduled(problem, outline, steps, size, seconds, shots)

    def cost(candidate: Problem) -> Usage:
        spare = Usage(qpu_seconds=evaluator.spare_seconds)
        return price(candidate, start(candidate), evaluator) + spare

    def is_over_budget(steps: int, size: _StepSize) -> bool:
        candidate = scheduled(steps, size)
        return candidate.setup.settings.is_past_budget(cost(candidate))

    longest = min(int(problem.steps.max()), _MOST_STEPS)
    usual = scheduled(longest, _StepSize(wanted.batch_size, wanted.shots))
    usage = cost(usual)
    if seconds and not usage.qpu_seconds:
        if backend.is_paid:
            raise ConfigError(
                f"{backend.name!r} isn't billed in QPU seconds, so give budget_shots instead."
            )
        if not shots:  # A plain simulator spends no seconds.
            return problem
        seconds = None

    least_rows = fewest_rows(outline) if isinstance(problem.optimizer, Surrogate) else 1
    sizes, steps = _step_sizes(outline, wanted.shots, least_rows), int(usual.steps.max())
    steps = _steps_to_share_among(outline, steps, usage, seconds, shots)
    steps = bisect_left(range(1, steps + 1), True, key=lambda n: is_over_budget(n, sizes[0]))
    if not steps:
        raise _not_one_step(cost(scheduled(1, sizes[0])), seconds, shots)
    # Packing makes the price rise unevenly, but bisection only ever ends beside a size that fits.
    first_over = bisect_left(sizes, True, 1, key=lambda size: is_over_budget(steps, size))
    return scheduled(steps, sizes[first_over - 1])


def _rescheduled(
    problem: Problem,
    outline: Outline,
    steps: int,
    size: _StepSize,
    seconds: float | None,
    shots: int | None,
) -> Problem:
    """The problem with its optimizer's schedule for that many steps of that size."""
    asked = outline.asked._replace(max_steps=steps, batch_size=size.rows, shots=size.shots)
    settings = settings_from(problem.optimizer, replace(outline, asked=asked))
    # Validation takes a job more, so it is kept only if the user asked for it.
    validates = asked.validation_fraction is not None or asked.patience
    settings = replace(
        settings,
        validation_fraction=settings.validation_fraction if validates else 0.0,
        budget_seconds=seconds,
        budget_shots=shots,
        batch_fraction=min(size.rows, outline.shape.rows) / outline.rows_seen,
    )
    return replace(problem, setup=replace(problem.setup, settings=settings))


def _steps_to_share_among(
    outline: Outline, usual_steps: int, usual: Usage, seconds: float | None, shots: int | None
) -> int:
    """How many steps a budget should buy, given the steps and the price of the usual schedule.

    A third of a change in budget, on a log scale, goes to the steps and the rest to their size.
    But a job has a fixed cost, so steps are given up before they get much smaller than that.
    """
    ratios = [seconds / usual.qpu_seconds] if seconds else []
    ratios += [shots / usual.shots] if shots else []
    steps: float = usual_steps * min(min(ratios) ** (1 / 3), _MOST_STEPS_FACTOR)
    if outline.asked.max_steps or outline.asked.epochs:
        steps = usual_steps
    if seconds:
        worthwhile = usual.overhead_seconds + min(usual.overhead_seconds, usual.execution_seconds)
        steps = min(steps, max(2.0, usual_steps * seconds / worthwhile))
    return max(1, min(round(steps), math.floor(steps + 0.25)))


def _step_sizes(outline: Outline, usual_shots: int, least_rows: int) -> list[_StepSize]:
    """The sizes that a step may have, the cheapest first.

    More rows teach more than more shots do, so shots rise above a few only once all rows are in.
    """
    asked = outline.asked
    most_shots = usual_shots if outline.architecture.recipe.shot_rule == "equal" else _MOST_SHOTS
    shot_counts = [asked.shots] if asked.shots else _rising_to(most_shots)
    row_counts = [asked.batch_size] if asked.batch_size else _rising_to(outline.most_rows)
    all_rows = row_counts[-1]
    row_counts = [rows for rows in row_counts if rows >= min(least_rows, all_rows)]
    few_rows = next((rows for rows in row_counts if rows >= _FEW_ROWS), all_rows)
    few_shots = next((shots for shots in shot_counts if shots >= FEWEST_SHOTS), shot_counts[-1])
    return [
        *(_StepSize(rows, shot_counts[0]) for rows in row_counts if rows < few_rows),
        *(_StepSize(few_rows, shots) for shots in shot_counts if shots < few_shots),
        *(_StepSize(rows, few_shots) for rows in row_counts if few_rows <= rows < all_rows),
        *(_StepSize(all_rows, shots) for shots in shot_counts if shots >= few_shots),
    ]


def _rising_to(most: int) -> list[int]:
    """Whole numbers from 1 to ``most``, each a little larger than the last."""
    count = math.ceil(math.log(most, _FINENESS))
    return sorted({most, *(min(most, round(_FINENESS**k)) for k in range(count))})


def _not_one_step(least: Usage, seconds: float | None, shots: int | None) -> BudgetError:
    budget = {"budget_seconds": seconds, "budget_shots": shots}
    given = " and ".join(f"{name}={value:g}" for name, value in budget.items() if value)
    needs = f"{least.qpu_seconds:.1f} QPU seconds and " if seconds else ""
    return BudgetError(
        f"Not one step fits {given}: the smallest takes {needs}{least.shots:,} shots."
    )
