"""Which rows each model trains and validates on, and in what order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.model.architecture import BatchRule
from qiskit_qnn.training.randomness import Stream, generators


@dataclass(frozen=True)
class Task:
    """The scaled rows of a fit, and which of them each model trains and validates on.

    Model m's target for row i is ``codes[m, labels[i]]``.
    """

    features: Floats
    labels: Ints
    codes: Floats
    row_weights: Floats
    training_rows: Sequence[Ints]
    validation_rows: Sequence[Ints]
    #: Decides the order of the rows, and their noise.
    seed: int


class PaddedRows(NamedTuple):
    """Rows for every model, (models, width, …), padded to one width.

    ``weights`` weighs each row in its model's mean, and is 0 just where ``real`` is False.
    """

    features: Floats
    targets: Floats
    weights: Floats
    real: Bools
    #: The rows' numbers in the task, or None if their features have had noise added.
    numbers: Ints | None = None


def hold_out(strata: Ints, fraction: float, rng: np.random.Generator) -> Bools:
    """Choose ``fraction`` of the rows for validation, in proportion from each stratum.

    The count is rounded up, and every stratum keeps a row to train on.
    scikit-learn's stratified split would refuse a class with one row, or more classes than rows.
    """
    names, sizes = np.unique(strata, return_counts=True)
    counts = (fraction * sizes).astype(int)
    missing = math.ceil(round(fraction * len(strata), 9)) - counts.sum()
    most_owed = np.argsort(counts - fraction * sizes, kind="stable")
    counts[most_owed[(counts < sizes - 1)[most_owed]][:missing]] += 1
    held_out = np.zeros(len(strata), dtype=bool)
    for name, count in zip(names, counts, strict=True):
        held_out[rng.choice(np.flatnonzero(strata == name), count, replace=False)] = True
    return held_out


class Batcher:
    """Splits each model's rows into near-equal batches, shuffled anew in every epoch.

    A model's *position* counts its batches, and fixes the rows of the next one.
    ``feature_noise`` is the standard deviation of the noise that a batch's features get.
    """

    def __init__(
        self, task: Task, batch_size: int, rule: BatchRule = "at most", feature_noise: float = 0.0
    ) -> None:
        self.task, self.feature_noise = task, feature_noise
        self._models = np.arange(len(task.codes))[:, None]
        self.n_training = np.array([len(rows) for rows in task.training_rows])
        self.n_validation = np.array([len(rows) for rows in task.validation_rows])
        rounding = batch_size - 1 if rule == "at most" else 0
        self.per_epoch = np.maximum(1, (self.n_training + rounding) // batch_size)
        self._size, self._larger = np.divmod(self.n_training, self.per_epoch)
        self.width = int((self._size + (self._larger > 0)).max())
        self.mean_weight = self._weight_of(task.training_rows) / np.maximum(1, self.n_training)
        self.validation_weight = self._weight_of(task.validation_rows)
        self._n_noised = task.features.shape[1] if feature_noise else 0
        #: For each model, a position and the batches from there on.
        self._dealt: list[tuple[int, Ints]] = [(0, np.empty(0, int))] * len(task.codes)

    def _weight_of(self, rows_by_model: Sequence[Ints]) -> Floats:
        """The total weight of each model's rows, or 1 if it has none."""
        totals = np.array([self.task.row_weights[rows].sum() for rows in rows_by_model])
        return np.where(totals > 0, totals, 1.0)

    def sizes(self, positions: Ints) -> Ints:
        """The number of rows in each model's batch at these positions."""
        sizes: Ints = self._size + (positions % self.per_epoch < self._larger)
        return sizes

    def batch(self, positions: Ints, active: Bools) -> PaddedRows:
        """The next batch of each active model."""
        index, noise = self.draw(positions, active.astype(int))
        # Over the batch's size, not its own weight, so that the epoch's mean is unbiased.
        rows = self._gather(index[:, 0], np.maximum(1, self.sizes(positions)) * self.mean_weight)
        if noise.size:
            return rows._replace(features=rows.features + noise[:, 0], numbers=None)
        return rows

    @property
    def numbers_per_batch(self) -> int:
        """How many numbers ``draw`` gives for one batch of one model."""
        return self.width * (1 + self._n_noised)

    def draw(self, positions: Ints, counts: Ints) -> tuple[Ints, Floats]:
        """The rows and the noise of each model's next ``counts`` batches.

        Rows are (models, batches, width), padded with -1. Noise has the features as a fourth axis,
        which is empty if there is none.
        """
        index = np.full((len(positions), max(1, counts.max()), self.width), -1)
        noise = np.zeros((*index.shape, self._n_noised))
        for model, count in enumerate(counts.tolist()):
            if count:
                batches = range(first := int(positions[model]), first + count)
                index[model, :count] = self._shuffled(model, batches)
                if self.feature_noise:
                    rngs = generators(self.task.seed, Stream.FEATURE_NOISE, model, batches)
                    for rng, out in zip(rngs, noise[model, :count], strict=True):
                        rng.standard_normal(out=out)
        noise *= self.feature_noise
        return index, noise

    def _shuffled(self, model: int, batches: range) -> Ints:
        """The rows of these batches. Whole epochs are dealt, and kept for the next call."""
        start, dealt = self._dealt[model]
        if batches.start < start or batches.stop > start + len(dealt):
            rows, count = self.task.training_rows[model], int(self.per_epoch[model])
            epochs = range(batches.start // count, (batches.stop - 1) // count + 1)
            orders = np.full((len(epochs), self.width * count), -1)
            orders[:, : len(rows)] = rows
            rngs = generators(self.task.seed, Stream.SHUFFLE, model, epochs)
            for rng, order in zip(rngs, orders[:, : len(rows)], strict=True):
                rng.shuffle(order)
            dealt = orders.reshape(-1, self.width, count).mT.reshape(-1, self.width)
            start = epochs.start * count
            self._dealt[model] = start, dealt
        return dealt[batches.start - start : batches.stop - start]

    def validation(self, start: int, stop: int) -> PaddedRows:
        """Each model's validation rows from number ``start`` up to ``stop``."""
        index = np.full((len(self._models), min(stop, self.n_validation.max()) - start), -1)
        for model, rows in enumerate(self.task.validation_rows):
            index[model, : len(rows[start:stop])] = rows[start:stop]
        return self._gather(index, self.validation_weight)

    def _gather(self, index: Ints, total_weight: Floats) -> PaddedRows:
        """Look up the rows in ``index``, where -1 is padding."""
        task, real = self.task, index >= 0
        return PaddedRows(
            task.features.take(index, axis=0),
            task.codes[self._models, task.labels.take(index)],
            task.row_weights.take(index) * real / total_weight[:, None],
            real,
            index,
        )
