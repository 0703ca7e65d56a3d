"""The textbook's grid on Iris in PennyLane with JAX, as a program that prints its result in JSON.

It compiles a whole fit, with its binary models under ``vmap``. Batches are padded and the optimizer
is an argument, so that six compilations serve all 180 fits. It imports nothing of ours.
"""

import json
import time
from itertools import combinations, product

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from sklearn.datasets import load_iris
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import MinMaxScaler

jax.config.update("jax_enable_x64", True)

QUBITS, FOLDS, SEED, RATE, EPOCHS = 4, 5, 0, 0.01, 20
GRID = {
    "n_layers": [1, 2, 3],
    "batch_size": [5, 20],
    "optimizer": ["nesterov", "adam", "adagrad"],
    "multiclass": ["ovr", "ovo"],
}
OPTIMIZERS = GRID["optimizer"]
# Each binary model's target for each class. It doesn't train on a class whose target is 0.
SIDES = {
    "ovr": 2 * np.eye(3) - 1,
    "ovo": np.array([np.eye(3)[b] - np.eye(3)[a] for a, b in combinations(range(3), 2)]),
}


@qml.qnode(qml.device("default.qubit", wires=QUBITS), interface="jax", diff_method="backprop")
def circuit(x, w):
    qml.AngleEmbedding(x, range(QUBITS))
    qml.StronglyEntanglingLayers(w, range(QUBITS))
    return qml.expval(qml.Z(0))


def output(theta, x):
    return circuit(x, theta[:-1].reshape(-1, QUBITS, 3)) + theta[-1]


def loss(theta, x, targets, shares):
    return jnp.sum(shares * (output(theta, x) - targets) ** 2)


def train(theta, optimizer, n_steps, X, targets, batches, shares, held, held_shares):
    """One binary model's best weights."""

    def step(t, state):
        theta, m, v, best, best_score, best_loss = state
        point = jnp.where(optimizer == 0, theta - 0.9 * m, theta)
        g = jax.grad(loss)(point, X[batches[t]], targets[batches[t]], shares[t])
        m = 0.9 * m + jnp.where(optimizer == 0, RATE, 0.1) * g
        v = jnp.where(optimizer == 1, 0.99 * v + 0.01 * g**2, v + g**2)
        adam = jnp.sqrt(1 - 0.99 ** (t + 1)) / (1 - 0.9 ** (t + 1)) * m / (jnp.sqrt(v) + 1e-8)
        theta -= jnp.stack([m, RATE * adam, RATE * g / jnp.sqrt(v + 1e-8)])[optimizer]
        f = output(theta, X[held])
        score = jnp.sum(held_shares * (f * targets[held] > 0)).round(12)
        error = jnp.sum(held_shares * (f - targets[held]) ** 2)
        better = (score > best_score) | (score == best_score) & (error < best_loss)
        new, old = (theta, score, error), (best, best_score, best_loss)
        return theta, m, v, *(jnp.where(better, a, b) for a, b in zip(new, old, strict=True))

    zeros = jnp.zeros_like(theta)
    return jax.lax.fori_loop(0, n_steps, step, (theta, zeros, zeros, theta, -1.0, jnp.inf))[3]


train_all = jax.jit(jax.vmap(train, (0, None, None, None, 0, 0, 0, 0, 0)))
predict_all = jax.jit(jax.vmap(output, (0, None)))


def padded(groups, length, width):
    """The groups' rows as one array, and each row's share of its group's mean."""
    rows, shares = np.zeros((length, width), int), np.zeros((length, width))
    for place, group in enumerate(groups):
        rows[place, : len(group)], shares[place, : len(group)] = group, 1 / len(group)
    return rows, shares


def peer_score(X, y, train_rows, test_rows, setting, epochs):
    n_layers, batch_size, optimizer, multiclass = setting
    rng, sides = np.random.default_rng([SEED, *test_rows]), SIDES[multiclass]
    X = MinMaxScaler((0, 2 * np.pi), clip=True).fit(X[train_rows]).transform(X)
    fit_rows, held = train_test_split(
        train_rows, test_size=0.2, stratify=y[train_rows], random_state=SEED
    )
    most_batches = len(fit_rows) // batch_size
    batches, validation = [], []
    for side in sides:
        own = fit_rows[side[y[fit_rows]] != 0]
        shuffles = (rng.permutation(own) for _ in range(epochs))
        groups = [g for rows in shuffles for g in np.array_split(rows, len(own) // batch_size)]
        batches.append(padded(groups, epochs * most_batches, -(-len(fit_rows) // most_batches)))
        validation.append([a[0] for a in padded([held[side[y[held]] != 0]], 1, len(held))])
    theta = np.pad(rng.random((len(sides), n_layers * QUBITS * 3)), ((0, 0), (0, 1)))
    arrays = map(np.stack, (*zip(*batches, strict=True), *zip(*validation, strict=True)))
    best = train_all(theta, OPTIMIZERS.index(optimizer), len(groups), X, sides[:, y], *arrays)
    f = np.asarray(predict_all(best, X[test_rows])).T
    if multiclass == "ovo":
        votes = 1.0 * (f > 0) @ (sides > 0) + 1.0 * (f <= 0) @ (sides < 0)
        f = votes + np.tanh(f @ sides) / 3
    return np.mean(f.argmax(axis=1) == y[test_rows])


def peer_grid(X, y, epochs):
    folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=SEED).split(X, y))
    return [
        np.mean([peer_score(X, y, *fold, setting, epochs) for fold in folds])
        for setting in product(*GRID.values())
    ]


def main():
    X, y = load_iris(return_X_y=True)
    jnp.zeros(1).block_until_ready()  # JAX's own start counts for the command alone.
    started = time.perf_counter()
    means = peer_grid(X, y, EPOCHS)
    print(json.dumps({"seconds": time.perf_counter() - started, "means": means}))


if __name__ == "__main__":
    main()
