"""A model's answers as some features vary, with the others held at typical values."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.pipelines import split_pipeline
from qiskit_qnn.plots.canvas import Model, fitted_qnn
from qiskit_qnn.training.keywords import check_keywords

# So few whole numbers may be codes, with no meaning between them.
_MOST_CODES = 8
_MARGIN = 0.05
_COARSE_SPAN, _JITTER = 30, 0.3
_MOST_CANDIDATES = 100
_PROBES = 8
_NEARLY_ZERO = 1e-30


@dataclass(frozen=True, eq=False)
class Sweep:
    """The values that a feature takes along an axis. Categories stand at 0, 1, 2, …."""

    column: pd.Series
    values: NDArray[Any]
    is_continuous: bool

    @classmethod
    def of(cls, column: pd.Series, points: int) -> "Sweep":
        known = column.dropna()
        if not _is_continuous(column):
            return cls(column, np.asarray(sorted(known.unique(), key=_order), dtype=object), False)
        low, high = float(known.min()), float(known.max())
        margin = _MARGIN * (high - low or 1)
        return cls(column, np.linspace(low - margin, high + margin, points), True)

    @property
    def places(self) -> Floats:
        return self.values if self.is_continuous else np.arange(len(self.values), dtype=float)

    def place_rows(self, rng: np.random.Generator) -> Floats:
        """Return each row's position on the axis, or NaN. Rows on few values get some jitter."""
        if self.is_continuous:
            numbers: Floats = self.column.to_numpy(float, na_value=np.nan)
            known = np.unique(self.column.dropna())
            is_coarse = bool((known % 1 == 0).all() and np.ptp(known) <= _COARSE_SPAN)
            return numbers + is_coarse * rng.uniform(-_JITTER, _JITTER, len(numbers))
        codes = pd.Index(self.values).get_indexer(self.column.astype(object))
        return np.where(codes < 0, np.nan, codes + rng.uniform(-_JITTER, _JITTER, len(codes)))


class Slicer:
    """Makes rows in which some features vary and the others are typical, for a model to answer.

    ``qnn`` is a copy of the estimator on the built-in exact simulator, whatever its own backend.
    """

    def __init__(self, model: Model, X: Any) -> None:
        self.qnn = copy.copy(fitted_qnn(model)).set_params(backend={"kind": "native"})
        self._before = split_pipeline(model)[0]
        self._loads_amplitudes = check_keywords(self.qnn.get_params(deep=False)).loads_amplitudes
        self._is_frame = isinstance(X, pd.DataFrame)
        self.frame = pd.DataFrame(X).infer_objects().reset_index(drop=True)
        self._typical = pd.concat([_typical(column) for _, column in self.frame.items()], axis=1)

    def rows(self, varied: Mapping[int, NDArray[Any]]) -> Any:
        """Build rows for the estimator. ``varied`` holds the values by their column's position."""
        n_rows = len(next(iter(varied.values())))
        frame = self._typical.iloc[np.zeros(n_rows, int)].reset_index(drop=True)
        for place, values in varied.items():
            kept = self.frame.dtypes.iloc[place] if values.dtype == object else float
            frame.isetitem(place, pd.Series(values, dtype=kept))
        rows = frame if self._is_frame else frame.to_numpy()
        rows = rows if self._before is None else self._before.transform(rows)
        # A mesh may pass through the origin, which is no state.
        return rows + _NEARLY_ZERO if self._loads_amplitudes else rows

    def held_categories(self, varied: Sequence[int]) -> list[str]:
        """Name the category that each other text column is held at, for the picture's title."""
        return [
            f"{name}: {column.iloc[0]}"
            for place, (name, column) in enumerate(self._typical.items())
            if place not in varied and not is_numeric_dtype(column)
        ]

    def find(self, features: Sequence[Hashable]) -> list[int]:
        """The places of two columns, given by name or by place."""
        names = self.frame.columns.tolist()
        lookup = {
            key: place for keys in (range(len(names)), names) for place, key in enumerate(keys)
        }
        found = [lookup[feature] for feature in features if feature in lookup]
        if not len(features) == len(set(found)) == 2:
            raise ConfigError(
                f"features must be two different columns of X, by name or place, not {features!r}."
            )
        if empty := [names[place] for place in found if self.frame.iloc[:, place].isna().all()]:
            raise DataError(f"The column {empty[0]!r} holds no values.")
        return found

    def most_influential(self) -> list[int]:
        """The two columns that move the answer most, numbers before categories."""
        varying = np.flatnonzero(self.frame.nunique() > 1)[:_MOST_CANDIDATES].tolist()
        if len(varying) < 2:
            raise DataError("A decision boundary needs two features that vary.")
        answer = getattr(self.qnn, "predict_proba", self.qnn.predict)

        def influence(place: int) -> tuple[bool, float]:
            sweep = Sweep.of(self.frame.iloc[:, place], _PROBES)
            moved = np.ptp(answer(self.rows({place: sweep.values[:_PROBES]})), axis=0).sum()
            return bool(moved) and sweep.is_continuous, float(moved)

        return sorted(sorted(varying, key=influence, reverse=True)[:2])


def _is_continuous(column: pd.Series) -> bool:
    if is_integer_dtype(column):
        return bool(column.nunique() > _MOST_CODES)
    return is_numeric_dtype(column) and not is_bool_dtype(column)


def _order(value: object) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | np.number) else (True, str(value))


def _typical(column: pd.Series) -> pd.Series:
    """A middle number or the commonest category, as a column of one row and the same type."""
    known = column.dropna()
    if known.empty:
        typical = column
    elif _is_continuous(column):
        typical = known.sort_values().iloc[len(known) // 2 :]
    else:
        typical = known[known == known.value_counts().index[0]]
    return typical.head(1).reset_index(drop=True)
