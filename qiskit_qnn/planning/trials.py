"""Short fits on our own exact simulator, which tell the planner about the data.

A *race* shows which design predicts best, on folds of the training rows. A *difficulty* trial
shows how many steps a design needs. The rows and seeds of both are fixed, so only the data
decides. Their weights are discarded: no simulated value or weight enters the fit.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from threadpoolctl import threadpool_limits

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.data import Data, RowTally, TableShape
from qiskit_qnn.model.multiclass import probabilities
from qiskit_qnn.model.scaling import Compression, Scaler, TargetScale
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.fitted import Predictor, Setup, TrialResult
from qiskit_qnn.training.loop import Trainer, train
from qiskit_qnn.training.optimizers import optimizer_named
from qiskit_qnn.training.optimizers.schedules import (
    Asked,
    Outline,
    new_model_rate,
    usual_batch,
    usual_steps,
)
from qiskit_qnn.training.problem import Problem, start_anew
from qiskit_qnn.training.state import Settings

_FOLDS, _MOST_RACE_ROWS = 4, 8000
_FEWEST_ROWS, _FEWEST_INFORMATIVE_ROWS = 40, 8
# Folds are run until about this many rows have been scored.
_ENOUGH_SCORED_ROWS = 600
# A fit in a race takes this share of the steps of a whole fit on exact.
_SHARE_OF_STEPS = 0.4
# In standard errors of the difference from the best: who drops out, and who ties at the end.
_BEHIND, _TIED = 2.0, 0.75
# After two folds, a field of more than this many is thinned further, to save time.
_CROWD = 5
# In regression, the error that counts as much as one wrong class.
_SMALL_SQUARED_ERROR = 0.1
# As a share of the errors of always naming the commonest class: one point, for two equal classes.
_SMALL_GAIN = 0.02

_DIFFICULTY_ROWS, _DIFFICULTY_STEPS = 1024, 16
# About 20 seconds of two cores. It is a count of work, so that every machine makes the same plan.
_MOST_DIFFICULTY_CYCLES = 3e10
# The loss is near its end once what remains is this share of its whole fall.
_NEAR_THE_END = 0.05
# On noisy data the loss falls little, and this share of it isn't worth a job.
_NEGLIGIBLE = 0.025

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Design:
    """A model before it is trained. Nothing in it depends on the backend or on the optimizer."""

    architecture: Architecture
    scaler: Scaler
    target_scale: TargetScale | None
    alpha: float
    feature_noise: float
    initial_slopes: float
    #: How it did in the race, if one chose it.
    trial: TrialResult | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The key that orders designs by size. Depth comes first: it costs most on a device."""
        return self.architecture.n_layers, self.architecture.n_qubits


class _RowScores(NamedTuple):
    """A design's results on each scored row. Less is better in all but ``weight``."""

    #: What designs are compared by. One bad row can't outweigh all the others in it.
    error: Floats
    #: The cross-entropy, or the squared error of the standardised targets.
    loss: Floats
    #: 1 for a wrong class, or that same squared error.
    miss: Floats
    weight: Floats

    def mean(self, values: Floats) -> float:
        return float(np.average(values, weights=self.weight))


_Standings = dict[Design, _RowScores]


class Race:
    """Trains and scores designs fold by fold, on one table. Those that fall behind drop out."""

    def __init__(self, data: Data) -> None:
        self._rows = _sample(data)
        n_folds = math.ceil(_FOLDS * _ENOUGH_SCORED_ROWS / _informative_rows(self._rows))
        self._folds = _folds(self._rows, min(_FOLDS, n_folds))
        self._scored: dict[tuple[Design, int], _RowScores] = {}

    @staticmethod
    def has_enough_rows(data: Data) -> bool:
        """Whether the table is large enough for a race to tell designs apart."""
        return len(data.X) >= _FEWEST_ROWS and _informative_rows(data) >= _FEWEST_INFORMATIVE_ROWS

    def leader(self, designs: Sequence[Design]) -> Design:
        """The design with the least error."""
        return _leader(self._run(designs))

    def winner(self, designs: Sequence[Design]) -> tuple[Design, TrialResult]:
        """The smallest design that ties with the leader, and how it did."""
        standings = self._run(designs)
        losses = {design: rows.mean(rows.loss) for design, rows in standings.items()}
        # The loss decides among the smallest, since it shows best whose probabilities are right.
        tied = self._close_to_leader(standings, _TIED)
        winner = min(tied, key=lambda design: (design.size, losses[design]))
        rows = standings[winner]
        return winner, TrialResult(losses[winner], 1 - rows.mean(rows.miss))

    def _run(self, designs: Sequence[Design]) -> _Standings:
        """Score the designs fold by fold, dropping those behind, and give the survivors' scores."""
        standings = {design: self._scores(design, 0) for design in designs}
        for fold in range(1, len(self._folds)):
            left = self._close_to_leader(standings, _BEHIND)
            if len(left) == 1:
                break
            if fold >= 2 and len(left) > _CROWD:
                left = _ahead_of_all_smaller({design: standings[design] for design in left})
            standings = {
                design: _RowScores(*np.hstack([standings[design], self._scores(design, fold)]))
                for design in left
            }
        return standings

    def _close_to_leader(self, standings: _Standings, standard_errors: float) -> list[Design]:
        """The designs within that many standard errors of the leader, compared row by row.

        Where nearly every row is right, tiny gaps would be significant. So two more gaps are
        ignored: one row's worth, and one that isn't worth a larger circuit.
        """
        best, table = standings[_leader(standings)], self._rows
        fractions = best.weight / best.weight.sum()
        one_row, small_gain = float(np.square(fractions).sum()), 0.0
        if table.classes is None:
            one_row *= _SMALL_SQUARED_ERROR
        else:
            frequencies = np.bincount(table.y, table.weights) / table.weights.sum()
            small_gain = _SMALL_GAIN * (1 - float(frequencies.max()))

        def is_close(rows: _RowScores) -> bool:
            differences = rows.error - best.error
            gap = rows.mean(differences)
            standard_error = np.sqrt(np.sum((fractions * (differences - gap)) ** 2))
            return bool(gap <= max(standard_errors * standard_error + one_row, small_gain))

        return [design for design, rows in standings.items() if is_close(rows)]

    def _scores(self, design: Design, fold: int) -> _RowScores:
        if (design, fold) not in self._scored:
            self._scored[design, fold] = self._try(design, fold)
        return self._scored[design, fold]

    def _try(self, design: Design, fold: int) -> _RowScores:
        """Train the design without one fold, and score it on that fold."""
        training, scored = self._folds[fold]
        settings = _race_settings(design, training.shape)
        problem = _trial_problem(design, settings, training, len(training.X), seed=fold)
        evaluator = problem.compile(Run())
        *_, state = train(problem, start_anew(problem), evaluator)
        predictor = Predictor(problem.setup, problem.backend, evaluator)
        chunks = predictor.scores(scored.X, state.best_weights(), seed=0)
        scores = np.concatenate([chunk for _, chunk in chunks], axis=1)
        if design.target_scale is None:
            predicted = probabilities(design.architecture, scores)
            return _class_scores(predicted, scored.y, scored.weights)
        (low, high, deviation), shape = self._usual_targets, (len(scored.y), -1)
        predicted = design.target_scale.inverse(scores[0]).reshape(shape)
        residuals = (predicted - scored.y.reshape(shape).clip(low, high)) / deviation
        return _value_scores(residuals, scored.weights)

    @cached_property
    def _usual_targets(self) -> tuple[Floats, Floats, Floats]:
        """Each target's minimum, maximum and standard deviation, once outliers are clipped."""
        y = self._rows.y.reshape(len(self._rows.y), -1)
        if compression := Compression.of(y):
            y = compression.inverse(compression.without_outliers(y))
        return y.min(axis=0), y.max(axis=0), TargetScale.of(y, self._rows.weights).deviation


def difficulty(
    design: Design, data: Data, outline: Outline, initial_weights: Floats | None
) -> int | None:
    """How many Gauss-Newton steps without shot noise take the loss nearly to its end.

    It is None if the circuit is too wide or too slow to simulate.
    """
    rows = np.random.default_rng(0).permutation(len(data.X))
    sample = data.take(rows[: min(_DIFFICULTY_ROWS, outline.most_rows)])
    asked = Asked(batch_size=len(sample.X), max_steps=_DIFFICULTY_STEPS, validation_fraction=0.0)
    exact = replace(outline, shape=sample.shape, backend=_exact(), asked=asked, feature_noise=0.0)
    settings = optimizer_named("gauss_newton").schedule(exact)
    trial = _trial_problem(design, settings, sample, len(data.X), seed=0)

    scaled = trial.setup.scaler(sample.X), design.target_scale and design.target_scale(sample.y)
    inputs = digest(data.digest, *scaled, design.alpha, design.initial_slopes, initial_weights)
    return remembered(
        (design.architecture, inputs), lambda: _steps_to_the_end(trial, initial_weights)
    )


def remembered(key: Hashable, run_trials: Callable[[], _T]) -> _T:
    """Run the trials, or recall their recent result, so that ``estimate`` and ``fit`` share them.

    ``key`` must hold all that decides the result.
    """
    results = _recent_results(key)
    if not results:
        results.append(run_trials())
    return cast(_T, results[0])


@lru_cache(maxsize=64)
def _recent_results(key: Hashable) -> list[Any]:
    """A place for the result with this key. Caching the trials themselves would keep the rows."""
    return []


def _exact() -> Backend:
    """Our own exact simulator, whatever the user's ``backends.toml`` calls "exact"."""
    return resolve_backend({"kind": "native"})


def _trial_problem(
    design: Design, settings: Settings, data: Data, rows_seen: int, seed: int
) -> Problem:
    """The problem of a trial. Its penalty is divided by ``rows_seen``."""
    setup = Setup(
        architecture=design.architecture,
        settings=settings,
        initial_slopes=design.initial_slopes,
        feature_names=None,
        scaler=design.scaler.for_training(),
        classes=data.classes,
        target_scale=design.target_scale,
        rows_seen=RowTally(rows_seen, np.zeros(0, np.intp)),
        backend_digest="",
        task_digest="",
    )
    return Problem(setup, data, _exact(), seed)


def _steps_to_the_end(trial: Problem, initial_weights: Floats | None) -> int | None:
    """Run a difficulty trial until its loss levels off, and find the step that came near that."""
    try:
        evaluator = trial.compile(Run())
    except TooWideError:
        return None
    runs = _DIFFICULTY_STEPS * len(trial.data.X) * trial.setup.architecture.head.n_outputs
    if runs * evaluator.cycles > _MOST_DIFFICULTY_CYCLES:
        return None
    trainer, state = Trainer(trial, evaluator), start_anew(trial, initial_weights)
    losses: list[float] = []
    # BLAS rounds differently on more threads, and that could tip the count.
    with threadpool_limits(limits=1, user_api="blas"):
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


def _race_settings(design: Design, shape: TableShape) -> Settings:
    """A shortened Adam fit on ``exact``, whatever the real fit uses."""
    return Settings(
        optimizer="adam",
        learning_rate=new_model_rate(shape),
        final_rate_fraction=0.05,
        momentum=0.9,
        batch_size=usual_batch(shape, is_costly=False),
        batch_rule="at most",
        epochs=None,
        max_steps=round(_SHARE_OF_STEPS * usual_steps(shape, is_costly=False)),
        shots=0,
        output_shots=0,
        validation_fraction=0.0,
        validates_every_step=False,
        patience=None,
        alpha=design.alpha,
        feature_noise=design.feature_noise,
    )


def _leader(standings: _Standings) -> Design:
    return min(standings, key=lambda design: standings[design].mean(standings[design].error))


def _ahead_of_all_smaller(standings: _Standings) -> list[Design]:
    """Keep the designs that beat every smaller one, since a larger circuit must lead to win."""
    errors = {design: rows.mean(rows.error) for design, rows in standings.items()}
    return [
        design
        for design, error in errors.items()
        if all(error < errors[other] for other in errors if other.size < design.size)
    ]


def _folds(data: Data, count: int) -> list[tuple[Data, Data]]:
    """The first folds' rows to train on and rows to score, stratified by class or by target."""
    order = np.random.default_rng(0).permutation(len(data.X))
    order = order[np.argsort(data.y.reshape(len(order), -1)[order, 0], kind="stable")]
    fold_of_row = np.argsort(order) % _FOLDS
    return [(data.take(fold_of_row != k), data.take(fold_of_row == k)) for k in range(count)]


def _informative_rows(data: Data) -> float:
    """The number of rows in a balanced, unweighted table that is as informative as this one."""
    if data.classes is None:
        return data.effective_rows
    return min(data.effective_rows, 2.0 * (len(data.y) - np.bincount(data.y).max()))


def _sample(data: Data) -> Data:
    """Sample a large table down by thinning its common classes, whose kept rows weigh more."""
    if len(data.X) <= _MOST_RACE_ROWS:
        return data
    strata = np.zeros(len(data.X), np.intp) if data.classes is None else data.y
    sizes = np.bincount(strata)
    caps = np.arange(1, _MOST_RACE_ROWS + 1)
    cap = caps[np.searchsorted(sum(np.minimum(size, caps) for size in sizes), _MOST_RACE_ROWS)]
    chances = np.minimum(1.0, cap / sizes[strata])
    kept = np.random.default_rng(0).random(len(strata)) < chances
    return replace(data, weights=data.weights / chances).take(kept)


def _class_scores(predicted: Floats, labels: Ints, weights: Floats) -> _RowScores:
    """Score predicted probabilities. The error is the mean of the Brier score and the 0-1 loss."""
    of_label = predicted[np.arange(len(labels)), labels]
    brier = np.vecdot(predicted, predicted) - 2 * of_label + 1
    miss = 1.0 * (predicted.argmax(axis=1) != labels)
    loss = -np.log(np.maximum(of_label, 1e-15))
    return _RowScores((brier + miss) / 2, loss, miss, weights)


def _value_scores(residuals: Floats, weights: Floats) -> _RowScores:
    """Score residuals. The error is Huber's: square up to one standard deviation, then linear."""
    sizes, squared = np.abs(residuals), np.square(residuals).mean(axis=1)
    huber = np.where(sizes < 1, sizes**2, 2 * sizes - 1).mean(axis=1)
    return _RowScores(huber, squared, squared, weights)
