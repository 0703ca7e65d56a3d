"""Short fits on our own exact simulator, each scored on training rows that it didn't see.

Letting the data choose a new model's scaling, size, penalty and starting slopes.

The candidates race over a few folds of the training rows, and those that fall behind drop out.
Nothing here looks at the backend, the seed or the schedule, and the trials' weights are discarded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.model.architecture import Architecture, Recipe
from qiskit_qnn.model.data import Data, RowTally
from qiskit_qnn.model.multiclass import probabilities
from qiskit_qnn.model.scaling import Compression, Scaler, TargetScale, range_scaler, standardiser
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.schedule import trial_settings
from qiskit_qnn.planning.size import (
    Candidate,
    candidates,
    mild_candidate,
    sized_for_weights,
    widened,
)
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.fitted import Predictor, Setup, TrialResult
from qiskit_qnn.training.loop import train
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.starting import start_anew

FOLDS = 4
_MOST_ROWS = 8000
# Folds are run until about this many rows have been scored.
_ENOUGH_SCORED_ROWS = 600
# In regression, the error that counts as much as one wrong class.
_SMALL_SQUARED_ERROR = 0.1
# As a share of the errors of always naming the commonest class: one point, for two equal classes.
_SMALL_GAIN = 0.02


class Scaling(NamedTuple):
    """How a candidate sees the features and, in regression, the targets."""

    scaler: Scaler
    target_scale: TargetScale | None


class RowScores(NamedTuple):
    """A candidate's results on each scored row. Less is better in all but ``weight``."""

    #: What candidates are compared by. One bad row can't outweigh all the others in it.
    error: Floats
    #: The cross-entropy, or the squared error of the standardised targets.
    loss: Floats
    #: 1 for a wrong class, or that same squared error.
    miss: Floats
    weight: Floats

    def mean(self, values: Floats) -> float:
        return float(np.average(values, weights=self.weight))


@dataclass(frozen=True)
class CandidateTrials:
    """Runs trials on one table. The folds and seeds are fixed, so only the data decides."""

    keywords: Keywords
    data: Data
    recipe: Recipe

    @cached_property
    def _sample(self) -> Data:
        return _sample(self.data)

    @cached_property
    def _folds(self) -> list[tuple[Data, Data]]:
        """Each fold's rows to train on and rows to score, stratified by class or by target."""
        sample = self._sample
        order = np.random.default_rng(0).permutation(len(sample.X))
        order = order[np.argsort(sample.y.reshape(len(order), -1)[order, 0], kind="stable")]
        fold_of_row = np.argsort(order) % FOLDS
        return [
            (sample.take(fold_of_row != fold), sample.take(fold_of_row == fold))
            for fold in range(self.n_folds)
        ]

    @cached_property
    def n_folds(self) -> int:
        """How many of the folds are worth running."""
        return min(FOLDS, math.ceil(FOLDS * _ENOUGH_SCORED_ROWS / informative_rows(self._sample)))

    @cached_property
    def _backend(self) -> Backend:
        return resolve_backend({"kind": "native"})

    @cached_property
    def _usual_targets(self) -> tuple[Floats, Floats, Floats]:
        """Each target's minimum, maximum and standard deviation, once outliers are clipped."""
        y = self._sample.y.reshape(len(self._sample.y), -1)
        if compression := Compression.of(y):
            y = compression.inverse(compression.without_outliers(y))
        return y.min(axis=0), y.max(axis=0), TargetScale.of(y, self._sample.weights).deviation

    def slack(self, scores: RowScores) -> tuple[float, float]:
        """Two gaps in error to ignore: one row's worth, and one not worth a larger circuit."""
        one_row = float(np.square(scores.weight / scores.weight.sum()).sum())
        if self.data.classes is None:
            return _SMALL_SQUARED_ERROR * one_row, 0.0
        frequencies = np.bincount(self._sample.y, self._sample.weights) / self._sample.weights.sum()
        return one_row, _SMALL_GAIN * (1 - float(frequencies.max()))

    def run(self, candidate: Candidate, scaling: Scaling, fold: int) -> RowScores:
        """Train the candidate without one fold, and score it on that fold."""
        training, scored = self._folds[fold]
        size = candidate.n_qubits, candidate.n_layers
        architecture = Architecture.of(self.keywords, training.shape, self.recipe, *size)
        setup = Setup(
            architecture=architecture,
            settings=trial_settings(self.keywords, training.shape, candidate.alpha),
            initial_slopes=candidate.initial_slopes,
            feature_names=None,
            scaler=scaling.scaler.for_training(),
            classes=training.classes,
            target_scale=scaling.target_scale,
            rows_seen=RowTally(len(training.X), np.zeros(0, np.intp)),
            backend_digest="",
            task_digest="",
        )
        problem = Problem(setup, training, self._backend, seed=fold)
        *_, state = train([problem], start_anew(problem), Run())
        evaluator = self._backend.compile(architecture.model.lowered.program, Run())
        predictor = Predictor(setup, self.keywords, self._backend, evaluator)
        chunks = predictor.scores(scored.X, state.best_weights(), seed=0)
        scores = np.concatenate([chunk for _, chunk in chunks], axis=1)
        if scaling.target_scale is None:
            return _class_scores(probabilities(architecture, scores), scored.y, scored.weights)
        (low, high, deviation), shape = self._usual_targets, (len(scored.y), -1)
        predicted = scaling.target_scale.inverse(scores[0]).reshape(shape)
        residuals = (predicted - scored.y.reshape(shape).clip(low, high)) / deviation
        return _value_scores(residuals, scored.weights)


def informative_rows(data: Data) -> float:
    """The number of rows in a balanced, unweighted table that is as informative as this one."""
    if data.classes is None:
        return data.effective_rows
    return min(data.effective_rows, 2.0 * (len(data.y) - np.bincount(data.y).max()))


def _sample(data: Data) -> Data:
    """Sample a large table down by thinning its common classes, whose kept rows weigh more."""
    if len(data.X) <= _MOST_ROWS:
        return data
    strata = np.zeros(len(data.X), np.intp) if data.classes is None else data.y
    sizes = np.bincount(strata)
    caps = np.arange(1, _MOST_ROWS + 1)
    cap = caps[np.searchsorted(sum(np.minimum(size, caps) for size in sizes), _MOST_ROWS)]
    chances = np.minimum(1.0, cap / sizes[strata])
    kept = np.random.default_rng(0).random(len(strata)) < chances
    return replace(data, weights=data.weights / chances).take(kept)


def _class_scores(predicted: Floats, labels: Ints, weights: Floats) -> RowScores:
    """Score predicted probabilities. The error is the mean of the Brier score and the 0-1 loss."""
    of_label = predicted[np.arange(len(labels)), labels]
    brier = np.vecdot(predicted, predicted) - 2 * of_label + 1
    miss = 1.0 * (predicted.argmax(axis=1) != labels)
    loss = -np.log(np.maximum(of_label, 1e-15))
    return RowScores((brier + miss) / 2, loss, miss, weights)


def _value_scores(residuals: Floats, weights: Floats) -> RowScores:
    """Score residuals. The error is Huber's: square up to one standard deviation, then linear."""
    sizes, squared = np.abs(residuals), np.square(residuals).mean(axis=1)
    huber = np.where(sizes < 1, sizes**2, 2 * sizes - 1).mean(axis=1)
    return RowScores(huber, squared, squared, weights)


_FEWEST_ROWS, _FEWEST_INFORMATIVE_ROWS = 40, 8
_MOST_QUBITS = 9
# A little over the work of a row through 8 qubits and 4 layers. See ``_is_cheap``.
_MOST_WORK = 45_000
# In standard errors of the difference from the best: who drops out, and who ties at the end.
_BEHIND, _TIED = 2.0, 0.75
# After two folds, a field of more than this many is thinned further, to save time.
_CROWD = 5


class _Entrant(NamedTuple):
    """A candidate in the race, with the index of the scaling that it is tried with."""

    candidate: Candidate
    scaling: int


class Selection(NamedTuple):
    """The chosen candidate and scaling. ``trial`` is None if they weren't chosen by validation."""

    candidate: Candidate
    scaling: Scaling
    trial: TrialResult | None


@dataclass(frozen=True)
class _SelectionInputs:
    """The inputs of a selection, as a cache key, so that ``estimate`` and ``fit`` share trials."""

    key: tuple[object, ...]
    #: The rows are in a list that is emptied after use, so the cache doesn't keep them alive.
    trials: list[CandidateTrials] = field(compare=False)
    more_to_come: bool


def select(keywords: Keywords, data: Data, recipe: Recipe, more_to_come: bool) -> Selection:
    """Choose what the keywords leave open. ``more_to_come`` is true in ``partial_fit``."""
    mild = mild_candidate(keywords, data)
    architecture = Architecture.of(keywords, data.shape, recipe, mild.n_qubits, mild.n_layers)
    key = (data.digest, architecture, keywords.feature_noise, *candidates(keywords, data))
    trials = CandidateTrials(keywords, data, recipe)
    selection = _choose(_SelectionInputs(key, [trials], more_to_come))
    candidate = widened(selection.candidate, keywords, data)
    return selection._replace(candidate=sized_for_weights(candidate, keywords, data, recipe))


@lru_cache(maxsize=64)
def _choose(inputs: _SelectionInputs) -> Selection:
    """Choose the scaling and then the candidate, each by a race over the folds."""
    trials = inputs.trials.pop()
    keywords, data = trials.keywords, trials.data
    scalings, listed = _scalings(trials, inputs.more_to_come), candidates(keywords, data)
    has_enough_rows = (
        len(data.X) >= _FEWEST_ROWS and informative_rows(data) >= _FEWEST_INFORMATIVE_ROWS
    )
    can_try = has_enough_rows and trials.recipe.name != "textbook"
    affordable = [candidate for candidate in listed if can_try and _is_cheap(candidate, trials)]
    if not affordable or (len(listed) == 1 and len(scalings) == 1):
        return Selection(mild_candidate(keywords, data), scalings[0], None)

    @cache
    def run(entrant: _Entrant, fold: int) -> RowScores:
        return trials.run(entrant.candidate, scalings[entrant.scaling], fold)

    scaling = 0
    if len(scalings) > 1:  # The scaling comes first, on the least penalised small candidate.
        probes = [_Entrant(min(affordable), number) for number in range(len(scalings))]
        scaling = _leader(_race(probes, run, trials)).scaling
    scores = _race([_Entrant(candidate, scaling) for candidate in affordable], run, trials)
    losses = {entrant: rows.mean(rows.loss) for entrant, rows in scores.items()}
    # The loss decides among the smallest, since it shows best whose probabilities are right.
    tied = _close_to_leader(scores, _TIED, trials)
    winner = min(tied, key=lambda entrant: (entrant.candidate.size, losses[entrant]))
    result = TrialResult(losses[winner], 1 - scores[winner].mean(scores[winner].miss))
    return Selection(winner.candidate, scalings[scaling], result)


def _race(
    entrants: Sequence[_Entrant], run: Callable[[_Entrant, int], RowScores], trials: CandidateTrials
) -> dict[_Entrant, RowScores]:
    """Score the entrants fold by fold, dropping those behind, and give the survivors' scores."""
    scores = {entrant: run(entrant, 0) for entrant in entrants}
    for fold in range(1, trials.n_folds):
        left = _close_to_leader(scores, _BEHIND, trials)
        if len(left) == 1:
            break
        if fold >= 2 and len(left) > _CROWD:
            left = _ahead_of_all_smaller({entrant: scores[entrant] for entrant in left})
        scores = {
            entrant: RowScores(*np.hstack([scores[entrant], run(entrant, fold)]))
            for entrant in left
        }
    return scores


def _ahead_of_all_smaller(scores: dict[_Entrant, RowScores]) -> list[_Entrant]:
    """Keep the entrants that beat every smaller one, since a larger circuit must lead to win."""
    standings = [(entrant, rows.mean(rows.error)) for entrant, rows in scores.items()]
    return [
        entrant
        for entrant, error in standings
        if all(
            error < rival
            for other, rival in standings
            if other.candidate.size < entrant.candidate.size
        )
    ]


def _leader(scores: dict[_Entrant, RowScores]) -> _Entrant:
    return min(scores, key=lambda entrant: scores[entrant].mean(scores[entrant].error))


def _close_to_leader(
    scores: dict[_Entrant, RowScores], standard_errors: float, trials: CandidateTrials
) -> list[_Entrant]:
    """The entrants within that many standard errors of the leader, compared row by row.

    Where nearly every row is right, tiny gaps would be significant. So some slack is allowed too.
    """
    best = scores[_leader(scores)]
    fractions = best.weight / best.weight.sum()
    one_row, small_gain = trials.slack(best)

    def is_close(rows: RowScores) -> bool:
        differences = rows.error - best.error
        gap = rows.mean(differences)
        standard_error = np.sqrt(np.sum((fractions * (differences - gap)) ** 2))
        return bool(gap <= max(standard_errors * standard_error + one_row, small_gain))

    return [entrant for entrant, rows in scores.items() if is_close(rows)]


def _is_cheap(candidate: Candidate, trials: CandidateTrials) -> bool:
    """Whether the candidate's trials take no more than a few seconds."""
    if candidate.n_qubits > _MOST_QUBITS:
        return False
    shape, size = trials.data.shape, (candidate.n_qubits, candidate.n_layers)
    architecture = Architecture.of(trials.keywords, shape, trials.recipe, *size)
    # Every weight takes a multiplication, and every gate one for each amplitude.
    on_weights = architecture.n_models * architecture.n_weights / 4
    if on_weights > _MOST_WORK:
        return False
    n_gates = len(architecture.model.lowered.program.gates)
    return bool(on_weights + architecture.n_models * n_gates * 2**candidate.n_qubits <= _MOST_WORK)


def _scalings(trials: CandidateTrials, more_to_come: bool) -> list[Scaling]:
    """List the scalings to try: with and without compression of heavy tails.

    The first is the one to use if no trial can be made.
    """
    keywords, data = trials.keywords, trials.data
    # Nothing is learnt about a constant column, so it is ignored unless later rows may vary it.
    constant_unit = 1.0 if more_to_come else np.inf
    of_features: list[Compression | None] = [None]
    of_targets: list[Compression | None] = [None]
    if trials.recipe.name != "textbook" and (found := Compression.of(data.X)):
        # A class seldom depends on how far out a value lies, but a target may be linear in it.
        is_safer = data.classes is not None and keywords.encoding == "reuploading"
        of_features.insert(0 if is_safer else 1, found)
    if data.classes is None and (found := Compression.of(data.y.reshape(len(data.y), -1))):
        of_targets.append(found)

    scalings = []
    for features, targets in product(of_features, of_targets):
        target_scale = None
        if data.classes is None:
            target_scale = TargetScale.of(data.y, data.weights, targets)
            wanted = target_scale(data.y).reshape(len(data.y), -1)
        else:
            wanted = np.eye(len(data.classes))[data.y]
        if keywords.feature_range is None:
            scaler = Scaler.identity(data.shape.features)
        elif keywords.encoding == "reuploading":
            scaler = standardiser(data, wanted, constant_unit, features)
        else:
            names = data.feature_names
            scaler = range_scaler(data.X, keywords.feature_range, names, constant_unit, features)
        scalings.append(Scaling(scaler, target_scale))
    return scalings
