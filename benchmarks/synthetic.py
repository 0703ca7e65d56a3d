"""Made-up problems. Each function takes a generator and a number of rows, and gives X and y.

The first five follow the descriptions in Bowles, Ahmed and Schuld, "Better than classical? The
subtle art of benchmarking quantum machine learning models" (2024).
"""

import numpy as np
from sklearn import datasets


def separable(rng, n, features):
    """Points in a cube, on either side of a plane with an empty margin."""
    X = rng.uniform(-1, 1, (3 * n, features))
    X = X[np.abs(X.sum(axis=1)) > 0.02 * features][:n]
    return X, X.sum(axis=1) > 0


def hidden_manifold(rng, n, features, hidden):
    """A random network labels hidden points, of which the features are a curved image."""
    points = rng.normal(size=(n, hidden))
    mixed = points @ rng.normal(size=(hidden, features)) / np.sqrt(hidden)
    units = np.tanh(points @ rng.normal(size=(hidden, hidden)) / np.sqrt(hidden))
    score = units @ rng.normal(size=hidden)
    return np.tanh(mixed - rng.uniform(-1, 1, features)), score > np.median(score)


def two_curves(rng, n, features, degree, offset):
    """Two copies of one random Fourier curve, a little apart."""
    coefficients = rng.uniform(size=(2 * degree, features))
    coefficients /= np.linalg.norm(coefficients)
    phases = np.pi * rng.random((n, 1)) * np.arange(1, degree + 1)
    y = rng.random(n) < 0.5
    X = np.hstack([np.cos(phases), np.sin(phases)]) @ coefficients
    return X + offset * y[:, None] + rng.normal(0, 0.01, X.shape), y


def hyperplane_parity(rng, n, planes):
    """The parity of the sides of some planes in three dimensions, seen through ten features."""
    points = rng.normal(size=(4 * n, 3))
    y = (points @ rng.uniform(size=(3, planes)) > rng.uniform(size=planes)).sum(axis=1) % 2
    rarity = 1 / np.bincount(y)[y]
    kept = rng.permutation(rng.choice(4 * n, n, replace=False, p=rarity / rarity.sum()))
    return points[kept] @ rng.uniform(size=(3, 10)), y[kept]


def bars_and_stripes(rng, n, side):
    """Noisy images whose rows, or whose columns, are each of one colour."""
    images = np.repeat(rng.choice([-1.0, 1.0], (n, side, 1)), side, axis=2)
    y = rng.random(n) < 0.5
    images[y] = images[y].mT
    return images.reshape(n, -1) + rng.normal(0, 0.5, (n, side**2)), y


def spirals(rng, n, turns, noise):
    radius, y = np.sqrt(rng.uniform(0.02, 1, n)), rng.integers(2, size=n)
    angle = 2 * np.pi * turns * radius + np.pi * y
    X = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return X + rng.normal(0, noise, X.shape), y


def checkerboard(rng, n, squares, features):
    X = rng.uniform(0, squares, (n, features))
    return X, X.astype(int).sum(axis=1) % 2


def parity(rng, n, bits, features):
    X = rng.integers(2, size=(n, features))
    return X.astype(float), X[:, :bits].sum(axis=1) % 2


def shells(rng, n, features, classes):
    """Nested spheres."""
    return datasets.make_gaussian_quantiles(
        n_samples=n, n_features=features, n_classes=classes, random_state=_seed(rng)
    )


def clusters(rng, n, features, informative, classes, flipped):
    return datasets.make_classification(
        n,
        features,
        n_informative=informative,
        n_classes=classes,
        flip_y=flipped,
        random_state=_seed(rng),
    )


def wide(rng, n, features):
    """Many noisy measurements of five hidden factors, two of which decide the class."""
    factors = rng.normal(size=(n, 5))
    X = factors @ rng.normal(size=(5, features)) + rng.normal(0, 6, (n, features))
    return X, factors[:, 0] + factors[:, 1] + rng.normal(0, 0.3, n) > 0


def one_hot(rng, n, columns, levels):
    """Categorical columns, whose levels each add an effect of their own to a noisy score."""
    codes, effects = rng.integers(levels, size=(n, columns)), rng.normal(size=(columns, levels))
    score = effects[np.arange(columns), codes].sum(axis=1) + rng.normal(size=n)
    return np.eye(levels)[codes].reshape(n, -1), score > np.median(score)


def friedman(rng, n, number, noise):
    make = getattr(datasets, f"make_friedman{number}")
    return make(n, noise=noise, random_state=_seed(rng))


def linear(rng, n, features, noise):
    X = rng.normal(size=(n, features))
    return X, X @ rng.normal(size=features) / np.sqrt(features) + rng.normal(0, noise, n)


def ripple(rng, n, features, frequency):
    X = rng.uniform(-1, 1, (n, features))
    return X, np.cos(frequency * np.linalg.norm(X, axis=1)) + rng.normal(0, 0.05, n)


def skewed(rng, n, features, of_logarithms):
    """Log-normal features, and a target that is linear in them or in their logarithms."""
    X = rng.lognormal(0, 1.2, (n, features))
    y = (np.log(X) if of_logarithms else X) @ rng.uniform(0.5, 2, features)
    return X, y + rng.normal(0, 0.3, n)


def _seed(rng):
    return int(rng.integers(2**31))
