"""Planning a Gauss-Newton fit's steps, rows and shots, before its first job.

A quick trial on the exact simulator tells how hard the data is. Only that number is kept: no
simulated value or weight enters the fit.
"""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.schedule import Stage
from qiskit_qnn.runs.identity import describe
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.optimizers import optimizer_class
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.starting import start_anew

# A step's rows are capped, and so are the numbers in its Jacobian.
_MOST_ROWS, _MOST_JACOBIAN_NUMBERS = 4096, 2**24
_TRIAL_ROWS, _TRIAL_STEPS, _MOST_TRIAL_SECONDS = 1024, 16, 20.0
# The trial has got there once its loss is within this share of its whole fall from its end.
_NEAR_THE_END = 0.05
# On noisy data the loss falls little, and this share of it isn't worth a job.
_NEGLIGIBLE = 0.025
# Difficulty counts the exact steps to get there. Data that needs at most this many is easy.
_EASY = 3
_STEPS_ON_EXACT, _STEPS_OF_A_WARM_START = 30, 4
# Small batches get the steps to see the table twice, within these limits.
_MOST_ROWS_TO_SEE, _MOST_STEPS_OF_SMALL_BATCHES = 512, 40
# On easy data, each gate angle's shifts get about this many shots over all the rows of a step.
_SHOTS_OVER_ALL_ROWS = 3000
FEWEST_SHOTS, _EASY_SHOTS, _MOST_SHOTS = 4, 16, 64
# A circuit of more layers than this is deep.
_DEEP = 4
_OUTPUT_SHOTS_PER_SHOT, _MOST_OUTPUT_SHOTS = 8, 512


def planned(problem: Problem, keywords: Keywords, stage: Stage) -> Problem:
    """The problem with a schedule of few large steps, if its optimizer takes those."""
    settings, backend = problem.setup.settings, problem.backend
    if not optimizer_class(settings.optimizer).plans_by_trial:
        return problem
    rows = keywords.batch_size or most_rows(problem)
    steps, shots = _STEPS_ON_EXACT, 0
    if backend.has_shot_noise:
        is_new = stage == "first"
        difficulty = _EASY
        is_open = not (keywords.max_steps or settings.epochs) or not (
            keywords.shots or backend.shots
        )
        if is_new and is_open:
            difficulty = _difficulty(_PlanningTrial.of(problem, keywords.initial_weights))
        steps = _steps(difficulty) if is_new else _STEPS_OF_A_WARM_START
        shots = keywords.shots or backend.shots or _shots(problem, rows, difficulty)
    rows_to_see = min(2 * len(problem.data.X), _MOST_ROWS_TO_SEE)
    steps = max(steps, min(rows_to_see // rows, _MOST_STEPS_OF_SMALL_BATCHES))
    return resized(
        problem,
        rows,
        shots,
        max_steps=keywords.max_steps or (None if settings.epochs else steps),
        # Each job checks the step before it, so no rows need be held out to watch for drift.
        validation_fraction=asked_validation(problem, keywords),
        validates_every_step=True,
    )


def asked_validation(problem: Problem, keywords: Keywords) -> float:
    """The problem's validation fraction if the user asked for validation, and otherwise 0."""
    is_asked = keywords.validation_fraction is not None or keywords.patience
    return problem.setup.settings.validation_fraction if is_asked else 0.0


def most_rows(problem: Problem) -> int:
    """The most rows that one step should take."""
    architecture = problem.setup.architecture
    per_row = architecture.head.n_outputs * architecture.model.lowered.angles.n_slots
    fitting = _MOST_JACOBIAN_NUMBERS // max(1, architecture.n_models * per_row)
    return min(len(problem.data.X), _MOST_ROWS, max(64, fitting))


def resized(problem: Problem, rows: int, shots: int, **settings: object) -> Problem:
    """The problem with this many rows a step and shots a shifted circuit, and other settings."""
    setup = problem.setup
    output_shots = shots
    if shots and setup.architecture.recipe.shot_rule == "few":
        wanted = min(_OUTPUT_SHOTS_PER_SHOT * shots, _MOST_OUTPUT_SHOTS)
        if not optimizer_class(setup.settings.optimizer).plans_by_trial:
            wanted = setup.settings.output_shots
        # A multiple of the shifts' shots, because a job has one shot count.
        output_shots = shots * math.ceil(wanted / shots)
    settings |= {"batch_size": rows, "shots": shots, "output_shots": output_shots}
    settings["batch_fraction"] = min(rows, len(problem.data.X)) / setup.rows_seen.count
    changed = replace(setup.settings, **settings)  # type: ignore[arg-type]
    return replace(problem, setup=replace(setup, settings=changed))


def _steps(difficulty: int) -> int:
    """Shot noise about halves what a step gains, and on hard data it takes more than that."""
    return 2 * max(difficulty, 2) + 2 + max(0, difficulty - _EASY)


def _shots(problem: Problem, rows: int, difficulty: int) -> int:
    """Shots for each shifted circuit.

    A value or a fine boundary needs more precise derivatives than a coarse boundary does, and a
    deep circuit has many small ones.
    """
    easy = min(max(FEWEST_SHOTS, 2 ** round(math.log2(_SHOTS_OVER_ALL_ROWS / rows))), _EASY_SHOTS)
    if problem.data.classes is None:
        easy = 2 * _EASY_SHOTS
    is_deep = problem.setup.architecture.n_layers > _DEEP
    return int(min(_MOST_SHOTS, easy * 2 ** (max(0, difficulty - _EASY) + 2 * is_deep)))


@dataclass(frozen=True)
class _PlanningTrial:
    """A fit on ``exact``. ``estimate`` and ``fit`` make equal ones, which then run only once."""

    key: tuple[object, ...]
    problem: Problem = field(compare=False)
    initial_weights: Floats | None = field(compare=False)

    @classmethod
    def of(cls, problem: Problem, initial_weights: Floats | None) -> "_PlanningTrial":
        """The trial for a problem, on a sample of its rows and with a fixed seed."""
        data, n_rows = problem.data, min(_TRIAL_ROWS, most_rows(problem))
        rows = np.random.default_rng(0).permutation(len(data.X))[:n_rows]
        sample = replace(data, X=data.X[rows], y=data.y[rows], weights=data.weights[rows])
        trial = Problem(problem.setup, sample, resolve_backend({"kind": "native"}), seed=0)
        plain = {"validation_fraction": 0.0, "patience": None, "feature_noise": 0.0, "epochs": None}
        trial = resized(trial, n_rows, 0, max_steps=_TRIAL_STEPS, **plain)
        setup = problem.setup
        scaling = describe([setup.scaler, setup.target_scale])
        start = setup.initial_slopes, initial_weights
        key = setup.architecture, digest(data.digest, scaling, problem.penalty, *start)
        return cls(key, trial, initial_weights)


@lru_cache(maxsize=16)
def _difficulty(wanted: _PlanningTrial) -> int:
    """How many steps without shot noise take the loss nearly to its end."""
    trial, initial_weights = wanted.problem, wanted.initial_weights
    try:
        trainer = Trainer([trial], Run())
    except TooWideError:
        return _EASY
    runs = _TRIAL_STEPS * len(trial.data.X) * trial.setup.architecture.head.n_outputs
    if trainer.evaluator.simulation_seconds(Usage(circuits=runs)) > _MOST_TRIAL_SECONDS:
        return _EASY
    state, losses = start_anew(trial, initial_weights), list[float]()
    while state.steps_left and not _has_levelled_off(losses):
        state = trainer.step(state)
        # The first of these is the loss of the untrained circuit, under its best head.
        losses.append(float(state.optimizer["accepted_loss"][state.planned > 0].mean()))
    start, end = state.history[0]["loss"], min(losses)
    margin = max(_NEAR_THE_END * (start - end), _NEGLIGIBLE * start)
    return int(np.argmax(np.array(losses) <= end + margin))


def _has_levelled_off(losses: list[float]) -> bool:
    """Whether the last three steps gained little beside those before them."""
    return len(losses) > 4 and losses[-4] - losses[-1] < _NEAR_THE_END * (losses[0] - losses[-1])
