"""Tables on which a linear model does well, made awkward by traits that are composed at random.

``table(seed)`` gives the training rows, and fresh rows from the same source to score on. What is
done to the training rows alone, such as copying or spoiling them, leaves the fresh ones clean.
"""

from dataclasses import dataclass

import numpy as np

FEWEST_ROWS, MOST_ROWS, FRESH_ROWS = 10, 50_000, 2000
_MOST_NUMBERS = 1_000_000


@dataclass(frozen=True)
class Table:
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    #: The original row that each training row is a copy of.
    groups: np.ndarray
    fresh: tuple[np.ndarray, np.ndarray]
    is_regression: bool
    traits: list[str]


def table(seed: int) -> Table:
    rng, traits = np.random.default_rng(seed), []

    def has(trait, chance):
        if drawn := rng.random() < chance:
            traits.append(trait)
        return drawn

    # Every size occurs, but a large one less often than a log-uniform draw would give it.
    rows = round(FEWEST_ROWS * (MOST_ROWS / FEWEST_ROWS) ** rng.beta(1.3, 2))
    width = min(round(_log_uniform(rng, 2, 120)), _MOST_NUMBERS // rows)
    is_regression = rng.random() < 0.5
    X, hidden = _features(rng, rows + FRESH_ROWS, width, has)
    y = _values(rng, hidden, has) if is_regression else _classes(rng, hidden, rows, has)
    known = np.ones(FRESH_ROWS, bool) if is_regression else np.isin(y[rows:], y[:rows])
    fresh = X[rows:][known], y[rows:][known]
    training = _spoilt(rng, X[:rows], y[:rows], is_regression, has)
    return Table(*training, fresh, is_regression, traits)


def _log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _features(rng, rows, width, has):
    """The features, and standardised columns that the target is linear in."""
    X = rng.normal(size=(rows, width))
    if has("collinear", 0.3):
        factors = rng.normal(size=(rows, rng.integers(1, 1 + max(1, width // 3))))
        mixed = factors @ rng.normal(size=(factors.shape[1], width)) / np.sqrt(factors.shape[1])
        X = mixed + _log_uniform(rng, 0.02, 0.5) * X
    if has("skewed columns", 0.25):
        some = rng.random(width) < 0.5
        X[:, some] = np.exp(rng.uniform(0.4, 1.1) * X[:, some] / X[:, some].std(axis=0))
    if has("sparse", 0.2):
        X *= rng.random(X.shape) < rng.uniform(0.05, 0.4)
    if has("one-hot", 0.25):
        levels = round(_log_uniform(rng, 3, 40))
        shares = rng.dirichlet(np.full(levels, 2.0))
        X = np.hstack([X, np.eye(levels)[rng.choice(levels, rows, p=shares)]])
    hidden = (X - X.mean(axis=0)) / (X.std(axis=0) + 1e-9)
    if width > 5 and has("shared offset", 0.1):
        X[:, :width] = hidden[:, :width] + rng.normal(0, rng.uniform(5, 50), (rows, 1))
        hidden[:, :width] -= hidden[:, :width].mean(axis=1, keepdims=True)
    if has("constant columns", 0.15):
        X = np.hstack([X, np.tile(rng.normal(size=3), (rows, 1))])
    if has("mixed units", 0.5):
        X = (X + rng.normal(0, 10, X.shape[1])) * _log_uniform(rng, 1e-3, 1e3, X.shape[1])
    return X, hidden


def _signals(rng, hidden, count):
    """Standardised linear functions of some of the columns."""
    used = rng.random(hidden.shape[1]) < rng.uniform(0.1, 1)
    used[rng.integers(len(used))] = True
    signals = hidden[:, used] @ rng.normal(size=(used.sum(), count))
    return signals / (signals.std(axis=0) + 1e-9)


def _values(rng, hidden, has):
    count = round(_log_uniform(rng, 2, 20)) if has("many targets", 0.12) else 1
    signals = _signals(rng, hidden, count)
    y = signals + _log_uniform(rng, 0.1, 1.5) * rng.normal(size=signals.shape)
    y /= y.std(axis=0)
    if has("skewed target", 0.2):
        y = np.exp(rng.uniform(0.4, 1.0) * y.clip(-4, 4))
    elif has("mostly zero", 0.2):
        y = np.maximum(0, y - rng.uniform(0, 1)) * rng.gamma(3, size=y.shape)
    return _log_uniform(rng, 1e-2, 1e4) * (y if count > 1 else y[:, 0])


def _classes(rng, hidden, rows, has):
    count = rng.choice([2, 2, 2, 3, 4])
    if rows >= 200 and has("many classes", 0.2):
        count = round(_log_uniform(rng, 6, min(40, rows / 20)))
    scores = _log_uniform(rng, 0.7, 4) * _signals(rng, hidden, count)
    scores += rng.gumbel(size=scores.shape)
    if rows >= 60 and has("rare class", 0.25):
        share = max(_log_uniform(rng, 0.005, 0.1), 3 / rows)
        lead = scores[:rows, 0] - scores[:rows, 1:].max(axis=1)
        scores[:, 0] -= np.quantile(lead, 1 - share)
    y = scores.argmax(axis=1)
    # A baseline can't be tuned unless every class has a few rows.
    counts = np.bincount(y[:rows], minlength=count)
    scores[:, counts < 3] = -np.inf
    return scores.argmax(axis=1) if (counts >= 3).sum() > 1 else _classes(rng, hidden, rows, has)


def _spoilt(rng, X, y, is_regression, has):
    """The training rows as a careless or an unlucky user has them, with weights and groups."""
    rows, spread = len(X), X.std(axis=0)
    if rows >= 50 and has("outliers", 0.15):
        wild = rng.choice(rows, 1 + rows // 200, replace=False)
        columns = rng.integers(X.shape[1], size=len(wild))
        X[wild, columns] += rng.normal(0, 30, len(wild)) * spread[columns]
    groups, jitter = np.arange(rows), 0.0
    if rows <= MOST_ROWS // 10:
        if has("near-copies", 0.12):
            groups, jitter = np.repeat(groups, rng.integers(2, 7)), rng.uniform(0.01, 0.1)
        elif has("resampled", 0.12):
            groups = np.append(groups, rng.integers(rows, size=rows))
        elif not is_regression and has("oversampled", 0.15):
            members = [np.flatnonzero(y == label) for label in np.unique(y)]
            most = max(map(len, members))
            groups = np.concatenate([groups, *(rng.choice(m, most - len(m)) for m in members)])
    groups = rng.permutation(groups)
    X, y = X[groups] + jitter * spread * rng.normal(size=(len(groups), X.shape[1])), y[groups]
    weights = rng.lognormal(0, rng.uniform(0.3, 1.2), len(y)) if has("weights", 0.2) else None
    return X, y, weights, groups
