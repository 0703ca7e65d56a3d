"""Short fits on our own exact simulator, which tell the planner about the data.

A *race* shows which design predicts best, on folds of the training rows. A *difficulty* trial
shows how many steps a design needs. The rows and seeds of both are fixed, so only the data
decides. Their weights are discarded: no simulated value or weight enters the fit.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from qiskit_qnn.arrays import Floats, Ints, one_thread
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.data import Data, RowTally, TableShape
from qiskit_qnn.model.multiclass import probabilities
from qiskit_qnn.model.scaling import Scaler, TargetScale
from qiskit_qnn.planning.folds import Sample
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

_FOLDS = 4
# Folds are run until about this many rows have been scored, or more if a larger table is at stake.
_ENOUGH_SCORED_ROWS = 600
# A fit in a race takes this share of the steps of a whole fit on exact.
_SHARE_OF_STEPS = 0.4
# In standard errors of a difference: who drops out, who ties with the best, and by how much a
# design must beat the plainest one, in its error or else in its misses alone.
_BEHIND, _TIED, _PROVEN, _PROVEN_BY_MISSES = 2.0, 0.75, 1.5, 2.5
# After two folds, a field of more than this many is thinned further, to save time.
_CROWD = 5
# In regression, the error that counts as much as one wrong class.
_SMALL_SQUARED_ERROR = 0.1
# As a share of the errors of always naming the commonest class: one point, for two equal classes.
_SMALL_GAIN = 0.02

# The most processor cycles that one trial of a race may take: a few seconds.
_MOST_TRIAL_CYCLES = 1.2e10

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
    """A design's results on each scored row, with the row's weight and its group of copies."""

    #: What designs are compared by.
    error: Floats
    #: The cross-entropy, or the squared error of the standardised targets.
    loss: Floats
    #: 1 for a wrong class, or that same squared error.
    miss: Floats
    weight: Floats
    group: Floats

    def mean(self, values: Floats) -> float:
        return float(np.average(values, weights=self.weight))


_Standings = dict[Design, _RowScores]


class Race:
    """Trains and scores designs fold by fold, on one sample. Those that fall behind drop out.

    ``plainest`` runs to the end, and wins unless another is shown to be better.
    """

    def __init__(self, sample: Sample, plainest: Design) -> None:
        self._sample, self._plainest = sample, plainest
        enough = round(_ENOUGH_SCORED_ROWS * math.sqrt(sample.scale_up))
        self._folds = list(sample.folds(_FOLDS, enough))
        self._scored: dict[tuple[Design, int], _RowScores] = {}

    def winner(self, designs: Sequence[Design]) -> tuple[Design, TrialResult]:
        """The smallest proven design that ties with the best of them, and how it did.

        On a small sample of a table, it is the widest of the shallowest: the other rows favour it.
        """
        standings = self._run([self._plainest, *designs])
        losses = {design: rows.mean(rows.loss) for design, rows in standings.items()}

        proven = {d: rows for d, rows in standings.items() if self._is_proven(d, standings)}
        tied = self._close_to_leader(proven, _TIED) if proven else [self._plainest]
        order = -1 if self._sample.is_small else 1
        # The loss decides within a size, since it shows best whose probabilities are right.
        winner = min(tied, key=lambda each: (each.size[0], order * each.size[1], losses[each]))
        rows = standings[winner]
        return winner, TrialResult(losses[winner], 1 - rows.mean(rows.miss))

    def _is_proven(self, design: Design, standings: _Standings) -> bool:
        """Whether the design is shown to be better than the plainest."""
        own, plain = standings[design], standings[self._plainest]
        if own.mean(own.loss) < plain.mean(plain.loss):
            return self._beats(own, plain, _PROVEN, design.size > self._plainest.size)
        # With worse probabilities, it must be right far more often.
        own, plain = (rows._replace(error=rows.miss) for rows in (own, plain))
        return self._beats(own, plain, _PROVEN_BY_MISSES)

    def _run(self, designs: Sequence[Design]) -> _Standings:
        """Score the designs fold by fold, dropping those behind, and give the survivors' scores."""
        standings = {design: self._scores(design, 0) for design in designs}
        for fold in range(1, len(self._folds)):
            left = self._close_to_leader(standings, _BEHIND)
            if fold >= 2 and len(left) > _CROWD:
                left = _ahead_of_all_smaller({design: standings[design] for design in left})
            standings = {
                design: _RowScores(*np.hstack([standings[design], self._scores(design, fold)]))
                for design in dict.fromkeys([self._plainest, *left])
            }
        return standings

    def _close_to_leader(self, standings: _Standings, standard_errors: float) -> list[Design]:
        best = standings[_leader(standings)]
        return [d for d, rows in standings.items() if not self._beats(best, rows, standard_errors)]

    def _beats(
        self, one: _RowScores, other: _RowScores, standard_errors: float, is_larger: bool = True
    ) -> bool:
        """Whether one design leads the other by that many standard errors, group by group.

        Where nearly every row is right, tiny gaps would be significant. So two more gaps are
        ignored: one row's worth, and one that isn't worth a larger circuit.
        """
        table, groups = self._sample.rows, one.group.astype(np.intp)
        fractions, differences = one.weight / one.weight.sum(), other.error - one.error
        one_row, small_gain = float(np.square(np.bincount(groups, fractions)).sum()), 0.0
        if table.classes is None:
            one_row *= _SMALL_SQUARED_ERROR
        elif is_larger:
            frequencies = np.bincount(table.y, table.weights) / table.weights.sum()
            small_gain = _SMALL_GAIN * (1 - float(frequencies.max()))
        gap = one.mean(differences)
        standard_error = np.linalg.norm(np.bincount(groups, fractions * (differences - gap)))
        return bool(gap > max(standard_errors * standard_error + one_row, small_gain))

    def _scores(self, design: Design, fold: int) -> _RowScores:
        if (design, fold) not in self._scored:
            self._scored[design, fold] = self._try(design, fold)
        return self._scored[design, fold]

    def _try(self, design: Design, fold: int) -> _RowScores:
        """Train the design without one fold, and score it on that fold."""
        held_out, rows = self._folds[fold], self._sample.rows
        training, scored = rows.take(~held_out), rows.take(held_out)
        settings = _race_settings(design, training.shape)
        rows_seen = round(len(training.X) * self._sample.rows_per_row)
        problem = _trial_problem(design, settings, training, rows_seen, seed=fold)
        evaluator = problem.compile(Run())
        (state,) = deque(train(problem, start_anew(problem), evaluator), maxlen=1)
        is_complex = np.iscomplexobj(problem.data.X)
        predictor = Predictor(problem.setup, problem.backend, evaluator, is_complex=is_complex)
        chunks = predictor.scores(scored.X, state.best_weights(), seed=0)
        scores = np.concatenate([chunk for _, chunk in chunks], axis=1)
        if design.target_scale is None:
            errors = _class_errors(probabilities(design.architecture, scores), scored.y)
        else:
            wanted = design.target_scale(scored.y).reshape(scores[0].shape)
            errors = (np.square(scores[0] - wanted).mean(axis=1),) * 3
        return _RowScores(*errors, scored.weights, self._sample.groups[held_out].astype(float))


def is_quick_to_try(design: Design, shape: TableShape) -> bool:
    """Whether one trial of the design, on a sample of this shape, takes a few seconds at most."""
    architecture, settings = design.architecture, _race_settings(design, shape)
    cycles_per_row = _MOST_TRIAL_CYCLES / ((settings.max_steps or 1) * settings.batch_size)
    cycles_per_row = cycles_per_row / architecture.n_models - architecture.n_weights
    if cycles_per_row < 0:  # Even lowering it would be slow.
        return False
    try:
        evaluator = _exact().compile(architecture.model.lowered.program, Run())
    except TooWideError:
        return False
    return 4 * evaluator.cycles <= cycles_per_row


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
    with one_thread():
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


def _class_errors(predicted: Floats, labels: Ints) -> tuple[Floats, Floats, Floats]:
    """The error, loss and miss of predicted probabilities.

    The error is the mean of the Brier score and the miss.
    """
    of_label = predicted[np.arange(len(labels)), labels]
    brier = np.vecdot(predicted, predicted) - 2 * of_label + 1
    miss = 1.0 * (predicted.argmax(axis=1) != labels)
    return (brier + miss) / 2, -np.log(np.maximum(of_label, 1e-15)), miss
