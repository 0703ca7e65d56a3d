"""Short fits on our own exact simulator, each scored on training rows that it didn't see."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.architecture import Architecture
from qiskit_qnn.training.candidates import Candidate
from qiskit_qnn.training.data import Data, RowTally
from qiskit_qnn.training.defaults import trial_settings
from qiskit_qnn.training.fitted import Setup
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.loop import train
from qiskit_qnn.training.multiclass import probabilities
from qiskit_qnn.training.prediction import Predictor
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.recipes import Recipe
from qiskit_qnn.training.scaling import Scaler, TargetScale
from qiskit_qnn.training.starting import start_anew
from qiskit_qnn.training.tails import Compression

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
