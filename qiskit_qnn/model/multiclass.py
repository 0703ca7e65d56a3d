"""Turning classes into the targets of one or more models, and their scores into predictions."""

from itertools import combinations

import numpy as np
from scipy.special import log_expit, logsumexp, softmax

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.model.architecture import Architecture

_LEAST_PROBABILITY = 1e-15


def _smoothed(one_hot: Floats, smoothing: float) -> Floats:
    smoothed: Floats = (1 - smoothing) * one_hot + smoothing / one_hot.shape[-1]
    return smoothed


def _unsmoothed_logits(scores: Floats, smoothing: float) -> Floats:
    """Undo label smoothing, giving log-probabilities up to a constant."""
    if not smoothing:
        return scores
    floor = smoothing / scores.shape[-1]
    # A softplus, not a cut at the floor, so that classes keep their order and none gets 0.
    logits: Floats = np.log(np.logaddexp(0, 4 * (softmax(scores, axis=-1) / floor - 1)))
    return logits


def _sides(architecture: Architecture) -> Floats:
    """Each class's side in each binary model, (models, classes): +1, -1, or 0 if it is left out."""
    unit = np.eye(architecture.n_targets)
    if architecture.multiclass == "ovr" and len(unit) > 2:
        return 2 * unit - 1
    return np.array(
        [unit[second] - unit[first] for first, second in combinations(range(len(unit)), 2)]
    )


def class_codes(architecture: Architecture) -> tuple[Floats, Bools]:
    """Each model's target for each class, and whether the model trains on that class."""
    smoothing, n_classes = architecture.recipe.label_smoothing, architecture.n_targets
    if architecture.multiclass == "softmax":
        return _smoothed(np.eye(n_classes), smoothing)[None], np.ones((1, n_classes), bool)
    sides = _sides(architecture)
    one_hot = _smoothed(np.stack([sides < 0, sides > 0], axis=-1).astype(float), smoothing)
    return sides[..., None] if architecture.reads_one_output else one_hot, sides != 0


def margins(architecture: Architecture, scores: Floats) -> Floats:
    """Each binary model's margin, (rows, models), which is positive for its +1 side."""
    return (scores[..., 0] if architecture.reads_one_output else scores[..., 1] - scores[..., 0]).T


def decision(architecture: Architecture, scores: Floats) -> Floats:
    """The decision function of (models, rows, scores): (rows, classes), or (rows,) for two."""
    if architecture.n_targets == 2:
        return margins(architecture, scores)[:, 0]
    if architecture.multiclass == "softmax":
        return scores[0, :, :]
    leads, sides = margins(architecture, scores), _sides(architecture)
    if architecture.multiclass == "ovr":
        return leads
    votes = 1.0 * (leads > 0) @ (sides > 0) + 1.0 * (leads <= 0) @ (sides < 0)
    summed = leads @ sides
    # Kept within a third of a vote, so that summed scores only break ties.
    ranked: Floats = votes + summed / (3 * (np.abs(summed) + 1))
    return ranked


def probabilities(architecture: Architecture, scores: Floats) -> Floats:
    """The class probabilities, (rows, classes), which rank the classes as ``decision`` does."""
    smoothing, logits = architecture.recipe.label_smoothing, scores
    if architecture.head_kind == "bitstrings":
        # Shots can make a probability 0, and readout correction can make it negative.
        logits = np.log(np.maximum(scores, _LEAST_PROBABILITY))
    if architecture.multiclass == "softmax":
        log_odds = _unsmoothed_logits(logits[0], smoothing)
    else:
        # The textbook's f gives odds of exp(2f): near f = 0 that is the probability (f + 1)/2.
        calibrated = (
            2 * logits if architecture.reads_one_output else _unsmoothed_logits(logits, smoothing)
        )
        log_odds = margins(architecture, calibrated)
        if architecture.n_targets == 2:
            log_odds = np.column_stack([np.zeros(len(log_odds)), log_odds])
        elif architecture.multiclass == "ovo":
            return _coupled(log_odds, architecture, decision(architecture, scores))
        elif not (smoothing or architecture.reads_one_output):
            log_odds = log_expit(log_odds)  # Each model's own probability, to be normalised.
    normalised: Floats = softmax(log_odds, axis=1)
    return normalised


def _coupled(log_odds: Floats, architecture: Architecture, ranks: Floats) -> Floats:
    """Combine one-vs-one odds into probabilities, with p(k) ∝ 1 / (1 + Σ odds against k).

    They are then reordered to follow the votes, so that they agree with ``predict``.
    """
    sides = _sides(architecture)
    against = [-log_odds[:, side != 0] * side[side != 0] for side in sides.T]
    coupled = softmax([-np.logaddexp(0, logsumexp(odds, axis=1)) for odds in against], axis=0).T
    dealt = np.empty(coupled.shape)
    np.put_along_axis(dealt, np.argsort(-ranks, kind="stable"), -np.sort(-coupled), axis=1)
    return dealt
