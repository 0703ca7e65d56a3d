"""Letting the data choose a new model's scaling, size, penalty and starting slopes.

The candidates race over a few folds of the training rows, and those that fall behind drop out.
Nothing here looks at the backend, the seed or the schedule, and the trials' weights are discarded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from qiskit_qnn.training.architecture import Architecture
from qiskit_qnn.training.candidates import (
    Candidate,
    candidates,
    mild_candidate,
    sized_for_weights,
    widened,
)
from qiskit_qnn.training.data import Data
from qiskit_qnn.training.fitted import TrialResult
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.recipes import Recipe
from qiskit_qnn.training.scaling import Scaler, TargetScale, range_scaler, standardiser
from qiskit_qnn.training.tails import Compression
from qiskit_qnn.training.trials import CandidateTrials, RowScores, Scaling, informative_rows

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
