"""What a tuned linear model would need: the penalty, width and whitening of our nearly linear one.

Under a strong penalty the angles stay small, and the circuit is close to linear in the features.
Ridge or logistic regression then shows its best settings far sooner than trials of the circuit
could. Only those settings are kept. The regression's weights never start a fit, or predict.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from qiskit_qnn.arrays import Floats, Ints, one_thread
from qiskit_qnn.losses import CrossEntropy, SquaredError
from qiskit_qnn.model.data import Data
from qiskit_qnn.model.reach import Reach
from qiskit_qnn.model.scaling import (
    Compression,
    Scaler,
    TargetScale,
    Whitening,
    standardiser,
)
from qiskit_qnn.planning.folds import Sample, groups_of_copies

_FOLDS, _ENOUGH_SCORED_ROWS, _FEW_ROWS = 5, 1500, 100
# The penalty starts at this multiple of the strongest direction's variance, and falls in steps.
_FIRST_PENALTY, _PENALTY_STEP, _MOST_PENALTIES = 10.0, 4.0, 18
_ITERATIONS = 40
# A circuit can fit a little more than a line, so it is held this much harder, but never by more
# than this share of what would flatten it.
_CAUTION, _MOST_PRESSURE = 1.15, 0.8
# A linear model's loss must fall by this factor for the less safe treatment of heavy tails to win.
_CLEAR_GAIN = 1.02
# Whitening pays once the strongest direction has this many times the variance that is kept.
_WORTH_WHITENING = 20.0
_MOST_WHITENED_NUMBERS = 1 << 17
# The rank counts the directions that hold all but this share of the scores' variance.
_NEGLIGIBLE_VARIANCE = 0.003


@dataclass(frozen=True)
class LinearFit:
    """A cross-validated ridge or logistic regression, and what follows from it for a circuit."""

    #: The mean loss on held-out rows.
    loss: float
    #: How many independent scores it needs. A circuit takes an output for each.
    rank: int
    #: None if the features do well enough as they are.
    whitening: Whitening | None
    #: (features, targets), for the features after any whitening.
    slopes: Floats
    #: The penalty on the sum of the slopes' singular values that shrinks them as much as the ridge
    #: does. A circuit's penalty has that form, since its slopes are a product of two matrices.
    pressure: float
    #: That sum, over the variance of the scores.
    steepness: float

    @classmethod
    def of(cls, X: Floats, targets: Floats, sample: Sample) -> "LinearFit":
        """Fit the sample's scaled features to its standardised or one-hot targets."""
        fractions = sample.rows.weights / sample.rows.weights.sum()
        centred = X - fractions @ X
        variances, axes = _principal_axes(np.sqrt(fractions)[:, None] * centred)
        if not len(variances):
            return cls(math.inf, 1, None, np.zeros((X.shape[1], targets.shape[1])), 1.0, 1.0)
        # About how sharply the loss rises with a score.
        curvature = (2.0 if sample.rows.classes is None else 0.4) / targets.shape[1]
        path = list(_path(centred @ axes, variances, targets, sample, curvature))
        penalties, losses, solutions = map(np.array, zip(*path, strict=True))
        # The least loss is partly luck, so each penalty counts by how likely it makes the rows.
        surprise = losses if sample.rows.classes is not None else np.log(losses + 1e-12) / 2
        beliefs = softmax(-len(X) / sample.redundancy * surprise)
        best = int(np.rint(beliefs @ np.arange(len(path))))

        slopes, squares = solutions[best], np.square(solutions).sum(axis=(1, 2)) + 1e-300
        # The variance of the directions that the slopes lie in, and of those that the ridge spares.
        used = np.square(slopes).sum(axis=0) @ variances / squares[best]
        spared = 10 * penalties[best] / curvature
        whitening, stretch = _whitening(variances, axes, max(used, spared))
        sizes = np.linalg.norm(solutions / stretch, "nuc", axis=(1, 2)) + 1e-300
        pressures = penalties * squares / sizes
        likely = math.exp(beliefs @ np.log(pressures))
        pressure = min(_CAUTION * likely, _MOST_PRESSURE * pressures[0])
        strengths = np.linalg.svdvals(slopes * np.sqrt(variances))[::-1] ** 2
        rank = np.count_nonzero(strengths.cumsum() > _NEGLIGIBLE_VARIANCE * strengths.sum())
        steepness = sizes[best] / (strengths.sum() + 1e-300)
        slopes = axes @ (slopes / stretch).T
        return cls(float(losses.min()), int(rank), whitening, slopes, pressure, steepness)


@dataclass(frozen=True)
class Survey:
    """What a table shows before any circuit is tried. It holds none of the rows."""

    scaler: Scaler
    #: The group of copies that each row of the sample is in.
    groups: Ints
    #: Of the features as ``scaler`` leaves them.
    linear: LinearFit
    #: In regression, the other treatment of heavy tails, which a curved model may prefer.
    other_scaler: Scaler | None

    @classmethod
    def of(
        cls, table: Data, rows: Data, target_scale: TargetScale | None, is_mixed: bool
    ) -> "Survey":
        """Survey a table by a sample of its rows. ``is_mixed`` if the circuit sums the features."""
        targets = scaled_targets(rows, target_scale)
        with one_thread():
            compressions = [found, None] if (found := Compression.of(rows.X)) else [None]
            scalers = [standardiser(table, each) for each in compressions]
            # Compression can magnify the jitter of near-copies, and long tails can hide them.
            groupings = (groups_of_copies(rows, scaler(rows.X), targets) for scaler in scalers)
            sample = Sample.of(table, rows, min(groupings, key=np.max))
            # A class seldom depends on how far out a value lies, but a target may be linear in it.
            if target_scale or not is_mixed:
                scalers.reverse()
            fits = [LinearFit.of(scaler(rows.X), targets, sample) for scaler in scalers]
            chosen = -1 if _CLEAR_GAIN * fits[-1].loss < fits[0].loss else 0

            def completed(index: int) -> Scaler:
                scaler = scalers[index].whitened(fits[index].whitening)
                reach = Reach.of(scaler(rows.X), fits[index].slopes, rows.weights, rows.labels)
                return replace(scaler, reach=reach).reaching(table)

            other = completed(chosen + 1) if found and target_scale else None
            return cls(completed(chosen), sample.groups, fits[chosen], other)


def scaled_targets(rows: Data, target_scale: TargetScale | None) -> Floats:
    """The rows' standardised targets, or their classes as one-hot columns."""
    if target_scale:
        return target_scale(rows.y).reshape(len(rows.y), -1)
    one_hot: Floats = np.eye(rows.shape.targets)[rows.y]
    return one_hot


def _principal_axes(X: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues of XᵀX that aren't 0, largest first, and their eigenvectors as columns."""
    is_tall = len(X) >= X.shape[1]
    values, vectors = np.linalg.eigh(X.T @ X if is_tall else X @ X.T)
    kept = np.flatnonzero(values > 1e-12 * values[-1])[::-1]
    values, vectors = values[kept], vectors[:, kept]
    return values, vectors if is_tall else X.T @ vectors / np.sqrt(values)


def _path(
    X: Floats, variances: Floats, targets: Floats, sample: Sample, curvature: float
) -> Iterator[tuple[float, float, Floats]]:
    """Yield ever smaller penalties, until the held-out loss has clearly passed its least.

    Each comes with that loss, and with the (targets, features) slopes that all rows give. The
    columns of ``X`` are uncorrelated. The folds are solved side by side, as one problem.
    """
    loss = SquaredError() if sample.rows.classes is None else CrossEntropy()
    n_folds = _FOLDS * (3 if len(X) < _FEW_ROWS else 1)
    held_out = np.array([*sample.folds(n_folds, _ENOUGH_SCORED_ROWS), np.zeros(len(X), bool)])
    fractions = sample.rows.weights / sample.rows.weights.sum()
    trained, scored = fractions * ~held_out, fractions * held_out
    X, variances = np.column_stack([X, np.ones(len(X))]), np.append(variances, 1.0)
    solution = np.zeros((len(held_out), targets.shape[1], X.shape[1]))

    def row_losses(weights: Floats) -> tuple[Floats, Floats]:
        scores = (weights.reshape(-1, X.shape[1]) @ X.T).reshape(*weights.shape[:2], -1)
        return loss.with_gradient(scores.mT, np.asfortranarray(targets)[None])

    def objective(point: Floats, units: Floats, ridge: Floats) -> tuple[float, Floats]:
        weights = point.reshape(solution.shape) * units
        values, d_scores = row_losses(weights)
        gradient = (d_scores.mT * trained[:, None]).reshape(-1, len(X)) @ X
        total = np.vdot(values, trained) + np.vdot(ridge * weights, weights) / 2
        return total, ((gradient.reshape(solution.shape) + ridge * weights) * units).ravel()

    least, last = math.inf, math.inf
    for step in range(_MOST_PENALTIES):
        relative = _FIRST_PENALTY * variances[0] / _PENALTY_STEP**step
        # The bias is held only enough to stay finite for a class that a fold lacks.
        ridge = np.append(np.full(X.shape[1] - 1, curvature * relative), 0.01 / len(X))
        units = 1 / np.sqrt(curvature * variances + ridge)
        start, options = (solution / units).ravel(), {"maxiter": _ITERATIONS, "ftol": 1e-5}
        found = minimize(objective, start, (units, ridge), "L-BFGS-B", True, options=options)
        solution = found.x.reshape(solution.shape) * units
        now = float(np.vdot(row_losses(solution)[0], scored) / scored.sum())
        yield ridge[0], now, solution[-1, :, :-1]
        # A weak direction may still matter after the strong ones have brought nothing.
        is_past_all, is_past_most = relative < np.quantile(variances[:-1], [0, 0.5])
        is_rising = now > last > least and (is_past_all or (is_past_most and now > 1.1 * least))
        if is_rising or (is_past_all and abs(now - last) < 1e-3 * now + 1e-4):
            return
        least, last = min(least, now), now


def _whitening(variances: Floats, axes: Floats, ceiling: float) -> tuple[Whitening | None, Floats]:
    """The whitening that brings the variances down to a ceiling, and how it stretches each axis.

    It keeps their sum. Directions below the ceiling keep their proportions, so that a penalty
    still holds back the weakest, which are mostly noise.
    """
    most = _MOST_WHITENED_NUMBERS // len(axes)
    ceiling = max(ceiling, variances[most:].max(initial=0.0))
    if variances[0] < _WORTH_WHITENING * ceiling:
        return None, np.ones(len(variances))
    factors = np.sqrt(np.minimum(1.0, ceiling / variances))
    gain, shrunk = math.sqrt(variances.sum() / (variances @ factors**2)), factors < 1
    return Whitening(np.ascontiguousarray(axes[:, shrunk]), factors[shrunk], gain), gain * factors
