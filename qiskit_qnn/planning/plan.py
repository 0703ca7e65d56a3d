"""Planning a fit: from its keywords, rows and backend to a problem with nothing left to choose.

Each thing is decided once, in this order:

1. the model, with its size, scaling and penalty, by the data alone (``size.py``);
2. the schedule of steps, rows and shots, by the optimizer's own ``schedule``;
3. if there is a budget, the largest schedule that it covers (``budget.py``).
"""

from dataclasses import replace
from functools import cache, partial

from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.model.data import Data, RowTally
from qiskit_qnn.planning.budget import within_budget
from qiskit_qnn.planning.controls import check_loss, controls_of, require_code
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.size import choose_design, continued_design, has_outgrown
from qiskit_qnn.planning.trials import difficulty
from qiskit_qnn.runs.identity import describe
from qiskit_qnn.training.fitted import Fitted, Setup
from qiskit_qnn.training.optimizers import optimizer_named
from qiskit_qnn.training.optimizers.gauss_newton import GaussNewton
from qiskit_qnn.training.optimizers.protocol import RateFunction, settings_from
from qiskit_qnn.training.optimizers.schedules import Asked, Outline, Stage
from qiskit_qnn.training.optimizers.surrogate import is_better_buy
from qiskit_qnn.training.problem import Problem, start_anew, start_from
from qiskit_qnn.training.state import State

# On fewer rows, Gauss-Newton can't tell whether a step helped, and Adam does far better.
_FEWEST_ROWS_TO_SOLVE = 4
#: The textbook's schedule, which is one of many small steps.
TEXTBOOK_SCHEDULE = {
    "learning_rate": 0.01,
    "momentum": 0.9,
    "batch_size": 5,
    "epochs": 20,
    "validation_fraction": 0.2,
}


def plan(
    keywords: Keywords,
    data: Data,
    backend: Backend,
    previous: Fitted | None = None,
    *,
    seed: int,
    is_partial: bool = False,
    validation: Data | None = None,
) -> Problem:
    """Decide every setting that the keywords leave out. Nothing is submitted to the backend.

    ``previous`` is the model to train on from, whose design and seed are kept. ``is_partial`` is
    true in ``partial_fit``. ``validation`` holds the user's own rows for that. The seed has no say
    in any setting.
    """
    require_code(keywords)
    before = previous.setup if previous else None
    design = continued_design(keywords, data, before) if before else choose_design(keywords, data)
    stage = stage_of(previous, is_partial)
    if before and not is_partial and has_outgrown(design, before):
        stage = "first"  # A warm start's short, gentle schedule wouldn't do.
    rows_seen = before.rows_seen.including(data) if before and is_partial else RowTally.of(data)
    asked, start_at = _asked(keywords, backend), None if before else keywords.initial_weights

    outline: Outline = Outline(
        architecture=design.architecture,
        shape=data.shape,
        rows_seen=rows_seen.count,
        backend=backend,
        stage=stage,
        asked=asked._replace(validation_fraction=0.0) if validation else asked,
        alpha=design.alpha,
        feature_noise=design.feature_noise,
        difficulty=cache(lambda: difficulty(design, data, outline, start_at)),
    )
    controls = controls_of(keywords, design.architecture, validation)
    name = keywords.optimizer if isinstance(keywords.optimizer, str) else None
    optimizer = controls.optimizer or optimizer_named(name or _default_optimizer(outline))
    given = keywords.loss, controls.frozen, validation and validation.digest
    steering = [describe(each) for each in given if each is not None]
    setup = Setup(
        architecture=design.architecture,
        settings=settings_from(optimizer, outline),
        initial_slopes=design.initial_slopes,
        feature_names=before.feature_names if before else data.feature_names,
        scaler=design.scaler,
        classes=data.classes,
        target_scale=design.target_scale,
        rows_seen=rows_seen,
        backend_digest=digest(backend.identity()),
        task_digest=digest(data.digest, *optimizer.batching(outline), *steering),
        trial=design.trial,
        label_form=data.label_form,
    )
    problem = Problem(setup, data, backend, previous.state.seed if previous else seed, controls)
    if not isinstance(keywords.loss, str | None):
        check_loss(problem.model.loss, problem.batcher.task.codes)
    start = partial(first_state, keywords=keywords, previous=previous)
    budget = keywords.budget_seconds, keywords.budget_shots
    try:
        return within_budget(problem, outline, *budget, start)
    except BudgetError:
        if keywords.optimizer is not None or optimizer.name != "surrogate":
            raise
    # A job of Gauss-Newton's can be smaller than the surrogate's smallest.
    setup = replace(setup, settings=settings_from(GaussNewton(), outline))
    return within_budget(replace(problem, setup=setup), outline, *budget, start)


def first_state(problem: Problem, keywords: Keywords, previous: Fitted | None) -> State:
    """The state before a planned problem's first step."""
    if previous:
        return start_from(problem, previous)
    return start_anew(problem, keywords.initial_weights)


def stage_of(previous: Fitted | None, is_partial: bool) -> Stage:
    """Whether a fit is a call of ``partial_fit``, a warm start, or a model's first."""
    return "partial" if is_partial else "further" if previous else "first"


def _asked(keywords: Keywords, backend: Backend) -> Asked:
    """The parts of the schedule that the user has fixed, by a keyword or in the backend's entry.

    What the textbook preset has fixed doesn't bind an optimizer that takes a few large steps.
    """
    values = {name: getattr(keywords, name) for name in Asked._fields}
    named = keywords.optimizer
    optimizer = optimizer_named(named) if isinstance(named, str) else named
    if keywords.protocol == "textbook" and isinstance(optimizer, GaussNewton):
        values |= {name: None for name, own in TEXTBOOK_SCHEDULE.items() if values[name] == own}
    given = Asked(**values)
    if isinstance(keywords.learning_rate, RateFunction):
        given = given._replace(learning_rate=keywords.learning_rate(0))
    return given._replace(shots=keywords.shots or backend.shots)


def _default_optimizer(outline: Outline) -> str:
    """Adam on an exact backend. With shots, one of few jobs, unless the call implies descent."""
    asked = outline.asked
    expects_descent = (
        asked.learning_rate is not None
        or asked.momentum is not None
        or (asked.batch_size or _FEWEST_ROWS_TO_SOLVE) < _FEWEST_ROWS_TO_SOLVE
        or outline.architecture.recipe.name == "textbook"
        or outline.stage == "partial"
    )
    if expects_descent or not outline.backend.has_shot_noise:
        return "adam"
    return "surrogate" if is_better_buy(outline) else "gauss_newton"
