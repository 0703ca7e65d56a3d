"""Which rows each model trains and validates on, and in what order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.training.randomness import Stream, generator


@dataclass(frozen=True)
class Task:
    """The data of a fit. Model m's target for row i is ``codes[m, labels[i]]``."""

    features: Floats
    labels: Ints
    codes: Floats
    row_weights: Floats
    training_rows: Sequence[Ints]
    validation_rows: Sequence[Ints]


class Rows(NamedTuple):
    """Rows for every model, (models, width, …), padded to one width.

    ``shares`` weighs each row in its model's mean, and is 0 just where ``real`` is False.
    """

    features: Floats
    targets: Floats
    shares: Floats
    real: Bools


def hold_out(strata: Ints, fraction: float, rng: np.random.Generator) -> Bools:
    """That share of the rows, rounded up, from each stratum in proportion but never all of one.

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
    """Each epoch shuffles a model's rows into ``max(1, rows // batch_size)`` near-equal batches.

    A model's *position* counts its batches, and fixes the rows of the next one. ``decks`` gives
    each model's seed, and its number among the models of that seed. ``jitter`` is the standard
    deviation of the noise that a batch's features get, afresh each time.
    """

    def __init__(
        self, task: Task, batch_size: int, decks: Sequence[tuple[int, int]], jitter: float = 0.0
    ) -> None:
        self.task, self.decks, self.jitter = task, decks, jitter
        self._models = np.arange(len(task.codes))[:, None]
        self.n_training = np.array([len(rows) for rows in task.training_rows])
        self.n_validation = np.array([len(rows) for rows in task.validation_rows])
        self.per_epoch = np.maximum(1, self.n_training // batch_size)
        self._size, self._larger = np.divmod(self.n_training, self.per_epoch)
        self.width = int((self._size + (self._larger > 0)).max())
        self._mean_weight = self._weight_of(task.training_rows) / np.maximum(1, self.n_training)
        self._validation_weight = self._weight_of(task.validation_rows)
        self._epochs: list[tuple[int, Ints]] = [(-1, self._size)] * len(task.codes)

    def _weight_of(self, rows_by_model: Sequence[Ints]) -> Floats:
        totals = np.array([self.task.row_weights[rows].sum() for rows in rows_by_model])
        return np.where(totals > 0, totals, 1.0)

    def sizes(self, positions: Ints) -> Ints:
        sizes: Ints = self._size + (positions % self.per_epoch < self._larger)
        return sizes

    def batch(self, positions: Ints, active: Bools) -> Rows:
        index = np.full((len(positions), self.width), -1)
        for model, (position, count) in enumerate(
            zip(positions.tolist(), self.per_epoch.tolist(), strict=True)
        ):
            if active[model]:
                epoch, number = divmod(position, count)
                index[model] = self._shuffled(model, epoch)[number]
        # Over the batch's size, not its own weight, so that the epoch's mean is unbiased.
        rows = self._gather(index, np.maximum(1, self.sizes(positions)) * self._mean_weight)
        for model in np.flatnonzero(active).tolist() if self.jitter else ():
            seed, number = self.decks[model]
            rng = generator(seed, Stream.JITTER, number, int(positions[model]))
            rows.features[model] += rng.normal(0, self.jitter, rows.features.shape[1:])
        return rows

    def _shuffled(self, model: int, epoch: int) -> Ints:
        """(batches, width), padded with -1."""
        if self._epochs[model][0] != epoch:
            seed, number = self.decks[model]
            rng = generator(seed, Stream.SHUFFLE, number, epoch)
            rows, count = rng.permutation(self.task.training_rows[model]), self.per_epoch[model]
            dealt = np.full(self.width * count, -1)
            dealt[: len(rows)] = rows
            self._epochs[model] = epoch, dealt.reshape(self.width, count).T
        return self._epochs[model][1]

    def validation(self, start: int, stop: int) -> Rows:
        """That stretch of each model's validation rows."""
        index = np.full((len(self._models), min(stop, self.n_validation.max()) - start), -1)
        for model, rows in enumerate(self.task.validation_rows):
            index[model, : len(rows[start:stop])] = rows[start:stop]
        return self._gather(index, self._validation_weight)

    def _gather(self, index: Ints, total_weight: Floats) -> Rows:
        task, real = self.task, index >= 0
        return Rows(
            task.features.take(index, axis=0),
            task.codes[self._models, task.labels.take(index)],
            task.row_weights.take(index) * real / total_weight[:, None],
            real,
        )
