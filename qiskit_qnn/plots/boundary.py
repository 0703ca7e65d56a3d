"""What a model answers across the plane of two features, with the others at typical values."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype
from sklearn.base import is_classifier

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.amplitudes import split_complex
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.base import split_pipeline
from qiskit_qnn.estimators.classifier import plain_labels
from qiskit_qnn.plots.canvas import Model, axes, colours, fitted_qnn, name_ticks, short_label

# The mesh is as fine as this many amplitudes, and this many cells of a table, allow.
_AMPLITUDES, _CELLS = 2**24, 2**22
_COARSEST, _FINEST = 24, 200
_MOST_POINTS = 2000
_MOST_IN_LEGEND = 15
# So few whole numbers may be codes, with no meaning between them.
_MOST_CODES = 8
_MARGIN = 0.05
_COARSE_SPAN, _JITTER = 30, 0.3
_MOST_CANDIDATES = 100
_PROBES = 8
_NEARLY_ZERO = 1e-30


def plot_decision_boundary(
    model: Model,
    X: Any,
    y: ArrayLike | None = None,
    *,
    features: Sequence[Hashable] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predicted class, or a regressor's first target, across two features.

    The other features stay at their median or commonest value. The picture is computed on the
    exact simulator, whatever the model's backend.

    Parameters
    ----------
    model : QNNClassifier, QNNRegressor or Pipeline
        A fitted estimator, or a pipeline that ends in one.
    X : array-like or DataFrame of shape (rows, features)
        Rows as the model takes them. They set the range of each axis.
    y : array-like, optional
        Their labels or targets. With these, the rows are drawn on top as dots.
    features : pair of str or int, optional
        The two columns, by name or position. By default, those that move the answer most.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier, plots
    >>> X, y = make_moons(30, random_state=0)
    >>> model = QNNClassifier(n_qubits=2, n_layers=2, backend="exact", random_state=0).fit(X, y)
    >>> plots.plot_decision_boundary(model, X, y).get_title()
    "Decision boundary, computed on 'exact'"
    """
    slicer = _Slicer(model, X)
    qnn, frame = slicer.qnn, slicer.frame
    y = plain_labels(y) if is_classifier(qnn) else y
    if y is not None and len(np.asarray(y)) != len(frame):
        raise DataError(f"X has {len(frame)} rows, but y has {len(np.asarray(y))}.")
    first, second = slicer.most_influential() if features is None else slicer.find(features)
    n_cells = min(_AMPLITUDES // (len(qnn.weights_) << qnn.n_qubits_), _CELLS // frame.shape[1])
    points = min(max(math.isqrt(n_cells), _COARSEST), _FINEST)
    across, up = (_Sweep.of(frame.iloc[:, place], points) for place in (first, second))
    values = [mesh.ravel() for mesh in np.meshgrid(across.values, up.values)]
    answers = qnn.predict(slicer.rows({first: values[0], second: values[1]}))
    answers = plain_labels(answers) if is_classifier(qnn) else answers

    ax = axes(ax)
    mesh = np.meshgrid(across.places, up.places)
    rng = np.random.default_rng(0)
    shown = rng.permutation(len(frame))[: 0 if y is None else _MOST_POINTS]
    spots = np.column_stack([across.place_rows(rng), up.place_rows(rng)])[shown]
    truth = answers[:0] if y is None else np.asarray(y)[shown]
    if is_classifier(qnn):
        _draw_classes(ax, mesh, qnn.classes_, answers, spots, truth.ravel())
    else:
        _draw_values(ax, mesh, answers, spots, truth)

    for axis, sweep in ((ax.xaxis, across), (ax.yaxis, up)):
        name = sweep.column.name
        axis.set_label_text(short_label(name if isinstance(name, str) else f"Feature {name}", 48))
        if not sweep.is_continuous:
            name_ticks(axis, sweep.values.tolist())
    title = f"{'Decision boundary' if is_classifier(qnn) else 'Prediction'}, computed on 'exact'"
    if others := frame.shape[1] - 2:
        held = "feature at its typical value" if others == 1 else "features at typical values"
        title += f"\nwith {others} other {held}"
    if categories := slicer.held_categories(varied=(first, second)):
        title += f"\n{short_label(', '.join(categories), 56)}"
    ax.set_title(title, fontsize="medium" if others else None)
    return ax


def _draw_classes(
    ax: Axes,
    mesh: Sequence[Floats],
    classes: NDArray[Any],
    answers: NDArray[Any],
    spots: Floats,
    truth: NDArray[Any],
) -> None:
    palette = colours(len(classes))
    pale = [tuple(0.25 * colour + 0.75) for colour in palette]
    response = np.searchsorted(classes, answers).reshape(mesh[0].shape)
    norm = Normalize(-0.5, len(classes) - 0.5)
    ax.pcolormesh(*mesh, response, cmap=ListedColormap(pale), norm=norm, rasterized=True)
    # In one shuffled scatter, so that no class hides the others. An unseen class is black.
    fills = np.vstack([palette, [0, 0, 0, 1]])[pd.Index(classes).get_indexer(truth)]
    ax.scatter(spots[:, 0], spots[:, 1], c=fills, **_dot_style(len(spots)))
    if len(classes) <= _MOST_IN_LEGEND:
        keys = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette]
        names = [short_label(label, 20) for label in classes]
        ax.legend(
            keys, names, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1
        )


def _draw_values(
    ax: Axes, mesh: Sequence[Floats], answers: Floats, spots: Floats, truth: NDArray[Any]
) -> None:
    surface, dots = (np.asarray(v if v.ndim == 1 else v[:, 0], float) for v in (answers, truth))
    norm = Normalize()
    norm.autoscale(np.concatenate([surface, dots]))
    drawn = ax.pcolormesh(*mesh, surface.reshape(mesh[0].shape), norm=norm, rasterized=True)
    ax.scatter(spots[:, 0], spots[:, 1], c=dots, norm=norm, **_dot_style(len(spots)))
    ax.figure.colorbar(drawn, ax=ax, label="Predicted (background) and true (dots)")


def _dot_style(n_dots: int) -> dict[str, Any]:
    return {"s": 26 if n_dots <= 400 else 14, "edgecolors": "white", "linewidths": 0.5}


@dataclass(frozen=True, eq=False)
class _Sweep:
    """The values that a feature takes along an axis. Categories stand at 0, 1, 2, …."""

    column: pd.Series
    values: NDArray[Any]
    is_continuous: bool

    @classmethod
    def of(cls, column: pd.Series, points: int) -> "_Sweep":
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


class _Slicer:
    """Makes rows in which some features vary and the others are typical, for a model to answer.

    ``qnn`` is a copy of the estimator on the built-in exact simulator, whatever its own backend.
    """

    def __init__(self, model: Model, X: Any) -> None:
        self.qnn = copy.copy(fitted_qnn(model)).set_params(backend={"kind": "native"})
        self._before = split_pipeline(model)[0]
        self._loads_amplitudes = self.qnn._checked_keywords().loads_amplitudes
        X, imaginary = split_complex(X, takes_states=True)
        if imaginary is not None and imaginary.any():
            raise DataError("The rows are complex, but a decision boundary needs real axes.")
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
            sweep = _Sweep.of(self.frame.iloc[:, place], _PROBES)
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
