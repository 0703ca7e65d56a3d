"""Splitting the rows, and fitting a pipeline's earlier steps on each fold's training rows."""

import warnings
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.model_selection import (
    BaseCrossValidator,
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from qiskit_qnn.arrays import as_reals
from qiskit_qnn.circuits.amplitudes import as_rows
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.classifier import plain_labels
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.identity import describe
from qiskit_qnn.tables.cells import listed

#: A number of folds, a splitter, or the (training, test) rows of each fold.
FoldsLike: TypeAlias = int | BaseCrossValidator | Iterable[tuple[Any, Any]]
_Places = tuple[NDArray[np.intp], NDArray[np.intp]]


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold's training and test rows, after any earlier steps of a pipeline."""

    X_train: Any
    y_train: NDArray[Any]
    X_test: Any
    y_test: NDArray[Any]

    @cached_property
    def digest(self) -> str:
        train, test = (np.asarray(as_reals(rows), float) for rows in (self.X_train, self.X_test))
        return digest(train, describe(self.y_train), test, describe(self.y_test))


@dataclass(frozen=True, eq=False)
class GridData:
    """The data as it was given, and how it is to be split."""

    X: Any
    y: NDArray[Any]
    #: It is 0 if there is a ``splitter``.
    n_folds: int
    stratified: bool
    splitter: Any = None
    groups: NDArray[Any] | None = None

    def digest(self) -> str:
        # Not joblib.hash, which tells equal tables apart by their layout in memory.
        frame = self.X if self.X.ndim == 2 else self.X.reshape(len(self.X), -1)
        hashes = pd.util.hash_pandas_object(pd.DataFrame(frame), index=False).to_numpy()
        folds = self._places(seed=0) if self.splitter else self.n_folds
        return digest(hashes.view(np.uint32), describe(self.y), folds, self.stratified)

    def split(self, before: Pipeline | None, seed: int, repeats: int = 1) -> list[Fold]:
        """The folds of each repeat, one after another. Each repeat shuffles the rows anew."""
        return [
            self._fold(train, test, before, each)
            for each in repeat_seeds(seed, repeats)
            for train, test in self._places(each)
        ]

    def _places(self, seed: int) -> list[_Places]:
        """The numbers of each fold's training rows and test rows."""
        if self.splitter is None:
            kind = StratifiedKFold if self.stratified else KFold
            splitter = kind(self.n_folds, shuffle=True, random_state=seed % 2**32)
            # read_rows has told of classes with fewer rows than folds, and by name.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return list(splitter.split(self.X, self.y))
        # A copy, which gets our seed if it has none, so that a resumed grid has the same folds.
        splitter, rows = deepcopy(self.splitter), np.arange(len(self.y))
        if getattr(splitter, "random_state", 0) is None:
            splitter.random_state = seed % 2**32
        try:
            pairs = splitter.split(self.X, self.y, self.groups)
            places = [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in pairs]
        except (IndexError, TypeError, ValueError) as error:
            raise DataError(f"These folds can't split the rows: {error}") from error
        if not places or not all(len(train) and len(test) for train, test in places):
            raise DataError("There must be at least one fold, each with training and test rows.")
        return places

    def _fold(
        self, train: NDArray[np.intp], test: NDArray[np.intp], before: Pipeline | None, seed: int
    ) -> Fold:
        X_train, X_test = _safe_indexing(self.X, train), _safe_indexing(self.X, test)
        if before is not None:
            steps = seeded(clone(before), seed)
            X_train, X_test = steps.fit_transform(X_train, self.y[train]), steps.transform(X_test)
        try:
            for rows in (X_train, X_test):
                check_array(as_reals(rows), dtype=float, input_name="X")
        except (TypeError, ValueError) as error:
            raise DataError(f"The model can't take these features: {error}") from error
        return Fold(X_train, self.y[train], X_test, self.y[test])


def repeat_seeds(seed: int, repeats: int) -> list[int]:
    """A seed for each repeat. The first is ``seed``, so more repeats only add to a result."""
    if isinstance(repeats, bool) or not isinstance(repeats, Integral) or not 0 < repeats <= 1000:
        raise ConfigError(f"repeats must be an integer from 1 to 1,000, not {repeats!r}.")
    return [seed, *np.random.SeedSequence([seed, 1]).generate_state(int(repeats) - 1).tolist()]


def read_rows(X: Any, y: Any, folds: Any, stratified: bool, groups: Any = None) -> GridData:
    """Check ``crossval``'s data, and that it has enough rows for the folds."""
    splitter = _read_splitter(folds, stratified, groups is not None)
    features = X if isinstance(X, pd.DataFrame) else np.asarray(as_rows(X))
    if not features.ndim:
        raise DataError(f"X must be a dense array or a DataFrame, not {type(X).__name__}.")
    try:
        y = plain_labels(y) if stratified else y
        targets = check_array(
            y, ensure_2d=False, dtype=None if stratified else float, input_name="y"
        )
        if stratified:
            check_classification_targets(targets := column_or_1d(targets))
    except (TypeError, ValueError) as error:
        raise DataError(f"The model can't take these targets: {error}") from error
    if len(features) != len(targets):
        raise DataError(f"X has {len(features)} rows, but y has {len(targets)}.")
    if groups is not None and np.shape(groups := np.asarray(groups)) != (len(targets),):
        raise DataError(f"groups must have one value for each of the {len(targets)} rows.")
    if splitter:
        return GridData(features, targets, 0, stratified, splitter, groups)
    # R² needs two rows in each fold.
    values, counts = np.unique(targets, return_counts=True)
    most = counts.max() if stratified else len(targets) // 2
    if folds > most:
        raise DataError(f"{len(targets)} rows are too few for {folds} folds: they fill {most}.")
    if stratified and len(rare := values[counts < folds]):
        notify(f"Some folds test no row of {listed(rare)}: there are fewer than {folds} of each.")
    return GridData(features, targets, int(folds), stratified)


def _read_splitter(folds: Any, stratified: bool, has_groups: bool) -> Any:
    """Check ``folds``, and give its splitter, or None for a number of our usual folds."""
    if isinstance(folds, Integral) and int(folds) >= 2:
        kind = StratifiedGroupKFold if stratified else GroupKFold
        return kind(int(folds), shuffle=True) if has_groups else None
    if isinstance(folds, str | type) or not (hasattr(folds, "split") or np.iterable(folds)):
        raise ConfigError(
            "folds must be an integer of 2 or more, a splitter, or (training, test) pairs of rows, "
            f"not {folds!r}."
        )
    return check_cv(folds)


def seeded(steps: Any, seed: int) -> Any:
    """Seed an estimator and its parts, so that a resumed grid gets the same results from it."""
    unseeded = [
        name
        for name, value in steps.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return steps.set_params(**dict.fromkeys(unseeded, seed % 2**32))
