import math

import numpy as np
import pytest

from qiskit_qnn.training.batches import Batcher, Task, hold_out


def batcher(sizes, batch_size, weights=None, rule="at most"):
    n = max(sizes)
    task = Task(
        features=np.arange(n, dtype=float)[:, None],
        labels=np.zeros(n, dtype=int),
        codes=np.zeros((len(sizes), 1, 1)),
        row_weights=np.ones(n) if weights is None else weights,
        training_rows=[np.arange(size) for size in sizes],
        validation_rows=[np.arange(0)] * len(sizes),
        seed=0,
    )
    return Batcher(task, batch_size, rule)


@pytest.mark.parametrize(("rows", "batch_size"), [(96, 5), (64, 20), (3, 5), (40, 8), (150, 76)])
@pytest.mark.parametrize(("rule", "rounded"), [("at most", math.ceil), ("at least", math.floor)])
def test_each_epoch_deals_every_row_once_in_near_equal_batches(rows, batch_size, rule, rounded):
    dealer, count = batcher([rows, 100], batch_size, rule=rule), max(1, rounded(rows / batch_size))
    dealt = [dealer.batch(np.array([p, p]), np.array([True, False])) for p in range(2 * count)]
    batches = [batch.features[batch.real][:, 0] for batch in dealt]
    sizes = [len(part) for part in np.array_split(np.arange(rows), count)] * 2
    assert [len(batch) for batch in batches] == sizes
    assert [dealer.sizes(np.array([p, p]))[0] for p in range(2 * count)] == sizes
    first, second = np.split(np.concatenate(batches), 2)
    assert sorted(first) == sorted(second) == list(range(rows))
    assert rows < 9 or list(first) != list(second)


def test_feature_noise_is_fresh_for_each_model_and_position_and_leaves_the_rows_alone():
    plain = batcher([2000, 2000], 2000)
    noisy, both = Batcher(plain.task, 2000, feature_noise=0.3), np.array([True, True])

    def noise(position):
        positions = np.array([position, position])
        return (noisy.batch(positions, both).features - plain.batch(positions, both).features)[
            ..., 0
        ]

    draws = np.vstack([noise(0), noise(1)])
    np.testing.assert_allclose(np.cov(draws), 0.09 * np.eye(4), atol=0.015)
    np.testing.assert_array_equal(noise(0), draws[:2])
    np.testing.assert_array_equal(plain.task.features[:, 0], np.arange(2000))


def test_an_epochs_shares_are_the_rows_weights():
    weights = np.arange(1.0, 13)
    dealer, shares = batcher([12], 4, weights), np.zeros(12)
    for position in range(3):
        batch = dealer.batch(np.array([position]), np.array([True]))
        shares[batch.features[0, :, 0].astype(int)] = batch.weights[0] / 3
    np.testing.assert_allclose(shares, weights / weights.sum())


@pytest.mark.parametrize(
    ("sizes", "fraction", "expected"),
    [
        ([40, 40, 40], 0.2, [8, 8, 8]),
        ([211, 357], 0.2, [42, 72]),
        ([1, 2, 50], 0.5, [0, 1, 26]),
        ([1, 1], 0.9, [0, 0]),
        ([5, 5], 0.0, [0, 0]),
    ],
)
def test_hold_out_is_stratified_and_leaves_every_class_a_row(sizes, fraction, expected):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    held = hold_out(strata, fraction, np.random.default_rng(0))
    assert np.bincount(strata[held], minlength=len(sizes)).tolist() == expected
