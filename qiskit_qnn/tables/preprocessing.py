"""The step that finds a model's columns in a raw table, and turns them into floats."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from qiskit_qnn.arrays import Floats
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import DataError, StorageError
from qiskit_qnn.pickling import PickledByName
from qiskit_qnn.tables.cells import (
    MAX_CATEGORIES,
    MAX_COLUMNS,
    MISSING_WORDS,
    as_text,
    counted,
    listed,
    name_key,
    quoted,
)
from qiskit_qnn.tables.columns import Column, NumberStyle, read_categories, text_cells

_SOURCE = "The table"


class _Stored(BaseModel, extra="forbid", frozen=True, revalidate_instances="always"):
    """A stored part. Objects are checked like plain data, because a pickle may hold either."""


class _Numeric(_Stored, frozen=True):
    """A column of numbers, and the value that fills its gaps."""

    name: str
    fill: Annotated[FiniteFloat, Field(strict=True)]


class _Categorical(_Stored, frozen=True):
    """A column of categories, and the one that fills its gaps."""

    name: str
    fill: str
    categories: Annotated[list[str], Field(max_length=MAX_CATEGORIES)]


class _Learnt(_Stored, frozen=True):
    """What fitting learns, as a model file stores it."""

    format_version: Literal[1]
    layout: Annotated[list[str], Field(max_length=MAX_COLUMNS)]
    label: str | None
    numeric: list[_Numeric]
    categorical: list[_Categorical]
    #: The training file's separator, and the decimal mark of each column for which it showed one.
    separator: str = ""
    decimal_marks: dict[str, Literal[".", ","]] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [column.name for column in self.numeric] + [c.name for c in self.categorical]
        if not names or len({name_key(name) for name in names}) < len(names):
            raise ValueError("there must be features, each with a name of its own")
        if not set(names) <= set(self.layout) - {self.label}:
            raise ValueError("every feature must be in the layout, and none can be the label")
        for column in self.categorical:
            distinct = set(column.categories)
            if column.fill not in distinct or len(distinct) < len(column.categories):
                raise ValueError("categories must be distinct, and include the fill value")
        return self


@stored_as("tables.preprocessing.TablePreprocessor", "numeric categorical layout label")
class TablePreprocessor(PickledByName, TransformerMixin, BaseEstimator):
    """Turn a raw table into the array of floats that a model takes.

    It picks columns by name, fills in missing values and one-hot encodes categories. A missing
    number becomes the training median, and a missing category the commonest one. A category that
    training never saw is encoded as all zeros.

    Parameters
    ----------
    numeric, categorical : sequence of str
        The names of the columns that hold numbers, and of those that hold categories.
    layout : sequence of str, optional
        All the training table's columns, in order. They place the features in a table that has
        no header. The default is ``numeric``, then ``categorical``.
    label : str, optional
        The label's name in ``layout``. A table with no header may have that column or lack it.

    Attributes
    ----------
    categories_ : dict of str to list of str
        Each categorical column's categories, in the order of their output columns.
    feature_names_in_ : ndarray of str
        The columns that are used, in the order of ``layout``.
    n_features_in_ : int
        How many those are.

    Examples
    --------
    >>> import pandas as pd
    >>> birds = pd.DataFrame({"mass": [3.0, None, 5.0], "site": ["north", "south", None]})
    >>> TablePreprocessor(numeric=["mass"], categorical=["site"]).fit_transform(birds)
    array([[3., 1., 0.],
           [4., 0., 1.],
           [5., 1., 0.]])
    """

    _public_name = "qiskit_qnn.tables:TablePreprocessor"
    learnt_: _Learnt
    # How the training file wrote numbers. As parameters, these would change stored grids' ids.
    _separator = ""
    _decimal_marks: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        numeric: Sequence[str] = (),
        categorical: Sequence[str] = (),
        layout: Sequence[str] = (),
        label: str | None = None,
    ) -> None:
        self.numeric = numeric
        self.categorical = categorical
        self.layout = layout
        self.label = label

    def fit(self, X: Any, y: object = None) -> Self:
        """Learn the fill values and the categories from these rows."""
        frame = self._select(X)
        medians = self._numbers(frame).median().fillna(0)
        learnt = _Learnt(
            format_version=1,
            layout=self._layout,
            label=self.label,
            numeric=[_Numeric(name=name, fill=float(medians[name])) for name in self.numeric],
            categorical=[_learn_categories(_column(frame, name)) for name in self.categorical],
            separator=self._separator,
            decimal_marks=dict(self._decimal_marks),
        )
        return self._adopt(learnt)

    def transform(self, X: Any) -> Floats:
        """Return the numeric columns, then a column of 0 and 1 for each category."""
        check_is_fitted(self)
        frame = self._select(X)
        numbers = self._numbers(frame).to_numpy(float)
        blocks = [np.where(np.isnan(numbers), [c.fill for c in self.learnt_.numeric], numbers)]
        for column in self.learnt_.categorical:
            values = read_categories(text_cells(frame[column.name]), column.categories)
            codes = pd.Index(column.categories).get_indexer(values.fillna(column.fill))
            blocks.append(codes[:, None] == np.arange(len(column.categories)))
        return np.hstack(blocks, dtype=float)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return the names of the columns that ``transform`` gives."""
        check_is_fitted(self)
        names = dict.fromkeys(self.numeric)
        for column, categories in self.categories_.items():
            for name in (f"{column}_{category}" for category in categories):
                while name in names:  # red in the column color, beside a column color_red
                    name += "_"
                names[name] = None
        return np.array(list(names), dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        learnt = {"learnt_": dump_preprocessor(self)} if hasattr(self, "learnt_") else {}
        return {**super().__getstate__(), **learnt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "learnt_" in state:
            self.learnt_ = load_preprocessor(state["learnt_"]).learnt_

    @property
    def _layout(self) -> list[str]:
        return list(self.layout) or [*self.numeric, *self.categorical]

    def _adopt(self, learnt: _Learnt) -> Self:
        """Set the fitted attributes from what was learnt or loaded."""
        self.learnt_ = learnt
        self._separator, self._decimal_marks = learnt.separator, learnt.decimal_marks
        self.categories_ = {column.name: column.categories for column in learnt.categorical}
        features = {*self.numeric, *self.categorical}
        self.feature_names_in_ = np.array([n for n in learnt.layout if n in features], dtype=object)
        self.n_features_in_ = len(features)
        return self

    def _select(self, X: Any) -> pd.DataFrame:
        """Pick the feature columns of a raw table, under the names that they had in training."""
        frame = pd.DataFrame(X)
        if not len(frame):
            raise DataError(f"{_SOURCE} has no rows.")
        wanted, layout = [*self.numeric, *self.categorical], self._layout
        names = [as_text(name) for name in frame.columns]
        if not pd.api.types.is_integer_dtype(frame.columns) or set(wanted) <= set(names):
            places = match_by_name(_SOURCE, names, wanted)
        elif sorted(frame.columns) == list(range(frame.shape[1])):
            frame = frame.sort_index(axis="columns")
            filled = frame.notna().any().tolist()
            places = match_by_position(_SOURCE, filled, wanted, layout, self.label)
        else:
            # Read with header=None, then cut down: the numbers left are places in the file.
            by_place = dict(enumerate(layout))
            places = match_by_name(_SOURCE, [by_place.get(n, "") for n in frame.columns], wanted)
        return frame.iloc[:, places].set_axis(wanted, axis="columns")

    def _numbers(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Read the numeric columns as floats. Any without finite numbers are parsed as text."""
        numbers: dict[str, Any] = {}
        for name in self.numeric:
            values = frame[name]
            typed = values.dropna().infer_objects() if values.dtype == object else values
            if typed.dtype.kind in "biuf":
                floats = values.to_numpy(float, na_value=np.nan)
                numbers |= {} if np.isinf(floats).any() else {name: floats}
        spelt = [_column(frame, name) for name in self.numeric if name not in numbers]
        # Text may be as the training file had it, but floats among it are spelt with points.
        is_text = all(infer_dtype(frame[column.name]) == "string" for column in spelt)
        style = self._number_style(spelt, None if is_text else "")
        numbers |= {column.name: column.numbers(style) for column in spelt}
        return pd.DataFrame({name: numbers[name] for name in self.numeric}, range(len(frame)))

    def _number_style(self, columns: Sequence[Column], separator: str | None) -> NumberStyle:
        """Combine what these columns show of their numbers with what the training file showed."""
        style = NumberStyle.of(columns, separator)
        return replace(style, trained_separator=self._separator, trained_marks=self._decimal_marks)


def _column(frame: pd.DataFrame, name: str) -> Column:
    return Column(_SOURCE, name, text_cells(frame[name]))


def _learn_categories(column: Column) -> _Categorical:
    """List the column's categories, and choose the one that fills its gaps."""
    names = sorted(column.category_names()) or ["missing"]
    # pandas reads the categories None and NA as missing, so that is where missing values go.
    hidden = [name for name in names if name == "None" or name in MISSING_WORDS]
    fill = max(hidden or names, key=lambda name: column.counts.get(name, 0))
    return _Categorical(name=column.name, fill=fill, categories=names)


def dump_preprocessor(fitted: TablePreprocessor) -> dict[str, Any]:
    """Describe a fitted preprocessor as plain JSON data."""
    check_is_fitted(fitted)
    return fitted.learnt_.model_dump(mode="json")


def load_preprocessor(data: Mapping[str, Any]) -> TablePreprocessor:
    """Rebuild the fitted preprocessor that ``dump_preprocessor`` described."""
    try:
        learnt = _Learnt.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        where = f" at {field!r}" if field else ""
        raise StorageError(f"The saved preprocessing is invalid{where}: {first['msg']}.") from error
    return TablePreprocessor(
        tuple(column.name for column in learnt.numeric),
        tuple(column.name for column in learnt.categorical),
        tuple(learnt.layout),
        learnt.label,
    )._adopt(learnt)


def match_by_name(source: str, names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Find each wanted column among ``names``, whatever its case or spacing."""
    keys = [name_key(name) for name in names]
    places: dict[str, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    # ``np.savetxt`` puts a # before the first name, which some readers keep and others don't.
    for key in set(map(name_key, wanted)) - places.keys():
        if keys and key.lstrip("# ") == keys[0].lstrip("# "):
            places[key] = [0]
    if absent := [quoted(name) for name in wanted if name_key(name) not in places]:
        raise DataError(
            f"{source} has no column {listed(absent)}. Add or rename one: "
            f"its columns are {listed(filter(None, names))}."
        )
    for name in wanted:
        if len(found := places[name_key(name)]) > 1:
            raise DataError(
                f"{source}: columns {found[0] + 1} and {found[1] + 1} are both named "
                f"{quoted(name)}, case and spacing aside. Rename one."
            )
    return [places[name_key(name)][0] for name in wanted]


def match_by_position(
    source: str,
    filled: Sequence[bool],
    wanted: Sequence[str],
    layout: Sequence[str],
    label: str | None,
) -> list[int]:
    """Find each wanted column in a table with no header.

    The table may follow the training file's ``layout``, with or without the label, or hold the
    features alone. ``filled`` says which of its columns hold anything: an empty one may be a
    feature with no values, or only padding.
    """
    features = set(wanted)
    layouts = [layout, [n for n in layout if n != label], [n for n in layout if n in features]]
    everywhere = list(range(len(filled)))
    used = [place for place in everywhere if filled[place]]
    start, end = min(used, default=0), max(used, default=-1) + 1

    def fitting(*choices: list[int]) -> set[tuple[int, ...]]:
        fits = [(n, places) for places in choices for n in layouts if len(n) == len(places)]
        maps = [dict(zip(names, places, strict=True)) for names, places in fits]
        return {tuple(place_of[name] for name in wanted) for place_of in maps}

    # Padding is usual at the edges. A gap between columns is padding only if nothing else fits.
    readings = fitting(everywhere, everywhere[:end], everywhere[start:end]) or fitting(used)
    if len(readings) == 1:
        return list(readings.pop())
    if readings:
        raise DataError(
            f"{source} has no header, and its empty columns leave it unclear which column is "
            f"which. Add a header row that names {listed(wanted)}."
        )
    raise DataError(
        f"{source} has no header and {counted(len(filled), 'column')}, but the model was trained "
        f"on a table of {len(layout)}. Give the same columns, with or without the label, "
        f"or add a header row that names {listed(wanted)}."
    )
