"""Splitting the rows, and fitting a pipeline's earlier steps on each fold's training rows."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.classifier import plain_labels
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.identity import describe
from qiskit_qnn.tables.cells import listed


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold's training and test rows, after any earlier steps of a pipeline."""

    X_train: Any
    y_train: NDArray[Any]
    X_test: Any
    y_test: NDArray[Any]

    @cached_property
    def digest(self) -> str:
        train, test = (np.asarray(rows, dtype=float) for rows in (self.X_train, self.X_test))
        return digest(train, describe(self.y_train), test, describe(self.y_test))


@dataclass(frozen=True, eq=False)
class GridData:
    """The data as it was given, and how it is to be split."""

    X: Any
    y: NDArray[Any]
    n_folds: int
    stratified: bool

    def digest(self) -> str:
        # Not joblib.hash, which tells equal tables apart by their layout in memory.
        frame = self.X if self.X.ndim == 2 else self.X.reshape(len(self.X), -1)
        hashes = pd.util.hash_pandas_object(pd.DataFrame(frame), index=False).to_numpy()
        return digest(hashes.view(np.uint32), describe(self.y), self.n_folds, self.stratified)

    def split(self, before: Pipeline | None, seed: int, repeats: int = 1) -> list[Fold]:
        """The folds of each repeat, one after another. Each repeat shuffles the rows anew."""
        return [fold for each in repeat_seeds(seed, repeats) for fold in self._split(before, each)]

    def _split(self, before: Pipeline | None, seed: int) -> list[Fold]:
        kind = StratifiedKFold if self.stratified else KFold
        splitter = kind(self.n_folds, shuffle=True, random_state=seed % 2**32)
        # read_rows has told of classes with fewer rows than folds, and by name.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            places = list(splitter.split(self.X, self.y))
        return [self._fold(train, test, before, seed) for train, test in places]

    def _fold(
        self, train: NDArray[np.intp], test: NDArray[np.intp], before: Pipeline | None, seed: int
    ) -> Fold:
        X_train, X_test = _safe_indexing(self.X, train), _safe_indexing(self.X, test)
        if before is not None:
            steps = seeded(clone(before), seed)
            X_train, X_test = steps.fit_transform(X_train, self.y[train]), steps.transform(X_test)
        try:
            for rows in (X_train, X_test):
                check_array(rows, dtype=float, input_name="X")
        except (TypeError, ValueError) as error:
            raise DataError(f"The model can't take these features: {error}") from error
        return Fold(X_train, self.y[train], X_test, self.y[test])


def repeat_seeds(seed: int, repeats: int) -> list[int]:
    """A seed for each repeat. The first is ``seed``, so more repeats only add to a result."""
    if isinstance(repeats, bool) or not isinstance(repeats, Integral) or not 0 < repeats <= 1000:
        raise ConfigError(f"repeats must be an integer from 1 to 1,000, not {repeats!r}.")
    return [seed, *np.random.SeedSequence([seed, 1]).generate_state(int(repeats) - 1).tolist()]


def read_rows(X: Any, y: Any, folds: int, stratified: bool) -> GridData:
    """Check ``crossval``'s data, and that it has enough rows for the folds."""
    if not isinstance(folds, Integral) or folds < 2:
        raise ConfigError(f"folds must be an integer of 2 or more, not {folds!r}.")
    features = X if isinstance(X, pd.DataFrame) else np.asarray(X)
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
    # R² needs two rows in each fold.
    values, counts = np.unique(targets, return_counts=True)
    most = counts.max() if stratified else len(targets) // 2
    if folds > most:
        raise DataError(f"{len(targets)} rows are too few for {folds} folds: they fill {most}.")
    if stratified and len(rare := values[counts < folds]):
        notify(f"Some folds test no row of {listed(rare)}: there are fewer than {folds} of each.")
    return GridData(features, targets, int(folds), stratified)


def seeded(steps: Any, seed: int) -> Any:
    """Seed an estimator and its parts, so that a resumed grid gets the same results from it."""
    unseeded = [
        name
        for name, value in steps.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return steps.set_params(**dict.fromkeys(unseeded, seed % 2**32))
