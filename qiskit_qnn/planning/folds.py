"""The rows that trials train and score on: a sample of the table, in folds that don't leak.

A model that has trained on one copy of a row knows the others, so a fold that held them would
reward learning by heart. Copies and near-copies therefore form a group, which stays in one fold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.model.data import Data, TableShape, effective_count

_MOST_ROWS, _LEAST_SAMPLE = 8000, 1000
# A sample is cut down until rows × features², and rows × targets, are within these.
_MOST_PRODUCTS, _MOST_SCORES = 2_500_000_000, 300_000
# It is small if the table is over this many times as informative.
_SMALL_SAMPLE = 3.0

# Near-copies of a row are at most this share of the table, within these limits. More are a cluster.
_LARGEST_SHARE, _LARGEST_GROUP = 1 / 30, (7, 24)
# Near-copies are at most this far apart, beside the next row and beside two random rows.
_NEAR_BESIDE_NEXT, _NEAR_BESIDE_ANY = 0.7, 0.35
# Their gap to the next row is one that scattered rows would show less often than the first share,
# and more than the second share of rows must show one.
_BY_CHANCE, _FEWEST_COPIED = 0.001, 0.15
# Where every row has as many, the mean gap after them is this many times the usual one, and under
# this share of them have other targets.
_WIDE_MEAN_GAP, _MOST_STRANGERS = 2.0, 0.2
# On a grid, over this share of the gaps are 0.
_TIES_OF_A_GRID = 0.1
# Their targets differ by at most this many standard deviations.
_NEAR_TARGETS = 0.5
# Fewer groups than this are the shape of the data, such as four clusters, and not copies.
_FEWEST_GROUPS = 10
# Rows repeat by chance once they hold this share of all combinations of their features' values.
_FILLED = 1 / 3
# Rows of one target are one subject's if they hold at most this share of a feature's variance.
# In fewer features than this, a target that rises in steps would look the same.
_WITHIN_SUBJECTS, _FEWEST_FEATURES_OF_SUBJECTS, _FEWEST_SUBJECTS = 0.2, 3, 5


@dataclass(frozen=True)
class Sample:
    """Rows of a table, each with the number of its group."""

    rows: Data
    groups: Ints
    #: A penalty is divided by the table's rows. This many of those weigh against it as one here.
    rows_per_row: float
    #: The table is this many times as informative.
    scale_up: float

    @classmethod
    def of(cls, table: Data, rows: Data, groups: Ints) -> Self:
        """The sample that holds these ``thinned`` rows of the table."""
        share = informative_rows(rows) / informative_rows(table)
        return cls(rows, groups, share * len(table.X) / len(rows.X), 1 / share)

    @property
    def is_small(self) -> bool:
        """Whether the whole table can pin down a much larger model than these rows can."""
        return self.scale_up > _SMALL_SAMPLE

    @cached_property
    def redundancy(self) -> float:
        """How many of these rows say as much as one row would, of equal weight and with no copy."""
        by_group = np.bincount(self.groups, self.rows.weights).astype(float)
        return len(self.groups) / effective_count(by_group)

    def folds(self, count: int, enough_rows: int) -> Iterator[Bools]:
        """Mask the rows that each of ``count`` folds holds out, until enough rows are scored.

        Groups are dealt out in the order of their class or target, so the folds are stratified.
        """
        first = np.unique(self.groups, return_index=True)[1]
        order = np.random.default_rng(0).permutation(len(first))
        targets = self.rows.y.reshape(len(self.groups), -1)[first, 0]
        order = order[np.argsort(targets[order], kind="stable")]
        count = min(count, len(first))
        fold_of_row = (np.argsort(order) % count)[self.groups]
        n_rows = min(informative_rows(self.rows), len(self.groups) / self.redundancy)
        needed = int(np.ceil(count * enough_rows / max(1.0, n_rows)))
        return (fold_of_row == fold for fold in range(min(count, needed)))


def informative_rows(data: Data) -> float:
    """The number of rows in a balanced, unweighted table that is as informative as this one."""
    if data.classes is None:
        return effective_count(data.weights)
    return min(effective_count(data.weights), 2.0 * max(1, len(data.y) - np.bincount(data.y).max()))


def thinned(data: Data) -> Data:
    """Sample a large table down by thinning its common classes, whose kept rows weigh more."""
    if len(data.X) <= (wanted := _sample_size(data.shape)):
        return data
    strata = np.zeros(len(data.X), np.intp) if data.classes is None else data.y
    sizes = np.bincount(strata)
    caps = np.arange(1, wanted + 1)
    cap = caps[np.searchsorted(sum(np.minimum(size, caps) for size in sizes), wanted)]
    chances = np.minimum(1.0, cap / sizes[strata])
    kept = np.random.default_rng(0).random(len(strata)) < chances
    return replace(data, weights=data.weights / chances).take(kept)


def groups_of_copies(rows: Data, scaled: Floats, targets: Floats) -> Ints:
    """Number the groups of these rows from 0. Their features and targets come scaled."""
    if rows.labels is None and (subjects := _subjects(scaled, targets)) is not None:
        return subjects
    groups = _copies(scaled, targets)
    if groups.max() + 1 < _FEWEST_GROUPS:
        return np.arange(len(groups))
    # A class that is one tight cluster must be trained on too.
    for label in [] if rows.labels is None else np.unique(rows.labels):
        own = np.flatnonzero(rows.labels == label)
        if np.ptp(groups[own]) == 0:
            groups[own] = groups.max() + 1 + np.arange(len(own))
    return np.unique(groups, return_inverse=True)[1]


def _sample_size(shape: TableShape) -> int:
    affordable = min(_MOST_PRODUCTS // shape.features**2, _MOST_SCORES // shape.targets)
    return min(_MOST_ROWS, max(_LEAST_SAMPLE, affordable))


def _equal_rows(X: Floats) -> tuple[Ints, Ints]:
    """The first row of each kind, and each row's kind."""
    as_bytes = np.ascontiguousarray(X + 0.0).view(f"V{X.itemsize * X.shape[1]}").ravel()
    _, first, kinds = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first, kinds


def _subjects(X: Floats, y: Floats) -> Ints | None:
    """Number the rows by their regression targets, if rows of one target measure the same subject.

    Such rows are alike in most features, however many they are and however they overlap.
    """
    first, subjects = _equal_rows(y)
    if len(first) < _FEWEST_SUBJECTS or len(X) - len(first) < _FEWEST_COPIED * len(X):
        return None
    sizes, n_alike, n_measured = np.bincount(subjects), 0, 0
    # A category may well decide the target, and new rows will have the same categories.
    for column in (each for each in X.T if len(np.unique(each)) >= len(first)):
        offsets = column - (np.bincount(subjects, column) / sizes)[subjects]
        n_alike += offsets @ offsets / (len(X) - len(first)) < _WITHIN_SUBJECTS * column.var()
        n_measured += 1
    return subjects if n_alike >= max(_FEWEST_FEATURES_OF_SUBJECTS, n_measured / 2) else None


def _copies(X: Floats, y: Floats) -> Ints:
    """Number the rows, so that copies and near-copies share a number."""
    first, same = _equal_rows(X)
    distinct = X[first]
    if len(distinct) < _FEWEST_GROUPS:
        return same
    largest = int(np.clip(_LARGEST_SHARE * len(distinct), *_LARGEST_GROUP))
    search = NearestNeighbors(n_neighbors=min(2 * largest, len(distinct) - 1))
    distances, neighbours = search.fit(distinct).kneighbors()
    disagrees = np.bincount(same, (y != y[first][same]).any(axis=1))[np.bincount(same) > 1] > 0
    if len(disagrees) and _repeats_by_chance(distinct, neighbours[:, 0], disagrees):
        return np.arange(len(X))
    typical = np.sqrt(2 * distinct.var(axis=0).sum())
    near = _are_near_copies(distances / typical)
    # Rows that are close but differ in their targets are a cluster, which new rows will join.
    differs = np.zeros(distances.shape, bool)
    for target in y[first].T:
        differs |= np.abs(target[:, None] - target[neighbours]) > _NEAR_TARGETS
    near &= ~(near & differs).any(axis=1, keepdims=True)
    if near.any():  # Where groups overlap there is no gap, but the others show how near copies lie.
        near |= ~differs & (distances < np.median(distances[near]))
    near |= _are_copied_throughout(distances / typical, neighbours, differs)
    rows, ranks = np.nonzero(near)
    links = coo_array((np.ones(len(rows)), (rows, neighbours[rows, ranks])), (len(distinct),) * 2)
    groups: Ints = connected_components(links, directed=False)[1].astype(np.intp)[same]
    return groups


def _repeats_by_chance(distinct: Floats, nearest: Ints, disagrees: Bools) -> bool:
    """Whether rows repeat because few are possible, as with categories. New rows will repeat too.

    Such rows fill a grid, so each has a neighbour that differs in one feature, which is two
    columns if it is one-hot. Either much of the grid is filled, or equal rows' targets differ.
    """
    if np.median(np.count_nonzero(distinct != distinct[nearest], axis=1)) > 2:
        return False
    counts = [np.unique(column, return_counts=True)[1] for column in distinct.T]
    n_lone_values = sum(np.count_nonzero(each == 1) for each in counts if len(each) > 2)
    has_few_values = 2 * n_lone_values < len(distinct)
    filled = len(distinct) * np.prod([1 / effective_count(each.astype(float)) for each in counts])
    return bool((has_few_values and filled > _FILLED) or disagrees.mean() > 0.2)


def _are_near_copies(distances: Floats) -> Bools:
    """Mask the neighbours of each row that lie before a wide gap. The nearest come first.

    Among rows scattered in D dimensions, the distance to neighbour j is less than r times that
    to the next with probability r^(jD). D is estimated from how fast distances grow past each gap,
    since a curve has fewer dimensions close up than from afar.
    """
    ranks = np.arange(1, distances.shape[1] // 2)
    inner, outer, further = (distances[:, each] for each in (ranks - 1, ranks, 2 * ranks + 1))
    growth = np.quantile(np.log2((further + 1e-300) / (outer + 1e-300)), 0.7, axis=0)
    widest = np.minimum(_NEAR_BESIDE_NEXT, _BY_CHANCE ** (growth / ranks))
    is_before_gap = (inner < widest * outer) & (inner < _NEAR_BESIDE_ANY)
    near: Bools = np.logical_or.accumulate(is_before_gap[:, ::-1], axis=1)[:, ::-1]
    near &= near[:, 0].mean() > _FEWEST_COPIED
    return np.pad(near, [(0, 0), (0, distances.shape[1] - len(ranks))])


def _are_copied_throughout(distances: Floats, neighbours: Ints, differs: Bools) -> Bools:
    """Mask each row's first j neighbours, if the whole table was copied j times with jitter.

    In few dimensions no single row's gap is wide enough to tell. But among scattered rows, j times
    the mean logarithm of the gap after neighbour j is the same for every j, so copies stand out.
    """
    logarithms = np.diff(np.log(distances + 1e-12), axis=1)
    gaps = np.arange(1, distances.shape[1]) * logarithms.mean(axis=0)
    count = 1 + int(gaps[: distances.shape[1] // 2].argmax())
    within, beyond = differs[:, :count].mean(), differs[:, count : 2 * count].mean()
    is_grid = np.mean(logarithms < 1e-9) > _TIES_OF_A_GRID
    is_gap = gaps[count - 1] > _WIDE_MEAN_GAP * np.median(gaps[count:])
    near = np.zeros(distances.shape, bool)
    if is_gap and not is_grid and within < min(_MOST_STRANGERS, beyond / 2):
        first = neighbours[:, :count]
        is_mutual = (first[first] == np.arange(len(first))[:, None, None]).any(axis=2)
        near[:, :count] = is_mutual & ~differs[:, :count]
    return near
