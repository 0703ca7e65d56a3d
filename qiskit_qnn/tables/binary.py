"""Excel, Parquet and NumPy files. ``sources`` reports the errors that a damaged one raises."""

import io
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import as_text, listed, quoted
from qiskit_qnn.tables.grid import Grid
from qiskit_qnn.tables.limits import check_shape

PARQUET_SUFFIXES = (".parquet", ".pq")
_FEATURES_NAME = re.compile(r"(?<![a-z])(x|data|features|inputs|images)(?![a-z])")
_LABEL_NAMES = ("y", "label", "labels", "target", "targets")


def read_excel(source: str, content: bytes) -> Grid:
    """The one visible sheet that holds a table."""
    # openpyxl warns of styles and extensions, which have no bearing on the values.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        filled = [sheet for sheet in visible if any(_sheet_rows(source, sheet))]
        sheets = [sheet for sheet in filled if _holds_table(source, sheet)] or filled
        if len(sheets) > 1:
            raise DataError(
                f"{source} has data on several sheets: {listed(s.title for s in sheets)}. "
                "Save the table's sheet as a file of its own, or hide the others."
            )
        rows = dict(_sheet_rows(source, sheets[0])) if sheets else {}
    numbers = np.arange(min(rows, default=1), max(rows, default=0) + 1)
    frame = pd.DataFrame([rows.get(number, ()) for number in numbers.tolist()], dtype=object)
    notes = [f"Read the sheet {quoted(sheet.title)}; the others hold no table." for sheet in sheets]
    grid = Grid.from_frame(source, frame, None)
    return replace(grid, rows=numbers, notes=tuple(notes) if len(filled) > 1 else ())


def _holds_table(source: str, sheet: Any) -> bool:
    """Whether some row has cells side by side, which a page of notes has not."""
    records = _sheet_rows(source, sheet)
    return any(sum(value is not None for value in record) > 1 for _, record in records)


def _sheet_rows(source: str, sheet: Any) -> Iterable[tuple[int, list[object]]]:
    """The rows that hold something, without the empty cells that formatting adds."""
    sheet.reset_dimensions()  # the stored size is often wrong
    width = 1
    for number, record in enumerate(sheet.iter_rows(values_only=True), 1):
        end = max((i for i, value in enumerate(record, 1) if value is not None), default=0)
        if end:
            width = max(width, end)
            check_shape(source, number, width)
            yield number, record[:end]


def read_parquet(source: str, content: bytes) -> Grid:
    """A Parquet file's columns, with pandas' index first if it has a name."""
    schema = pq.read_schema(pa.BufferReader(content))
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        fix = "Give each of their values a column of its own"
        raise DataError(f"{source} has lists or records in {listed(nested)}. {fix}.")
    # As dictionaries, a text that many rows repeat is unpacked only once.
    file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=schema.names)
    check_shape(source, file.metadata.num_rows, len(schema))
    frame = file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    # pandas stores its index last, where it would be taken for the label.
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    places = [i for i, name in enumerate(schema.names) if not name.startswith("__index_level_")]
    frame = frame.iloc[:, sorted(places, key=lambda i: schema.names[i] not in index)]
    return Grid.from_frame(source, frame, [as_text(name) for name in frame.columns])


def read_numpy(source: str, content: bytes) -> Grid:
    """One array as a table, or several as features and label, or as named columns."""
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    arrays = {"array": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    arrays = {name: array for name, array in arrays.items() if np.ndim(array)}
    if len(arrays) == 1:
        [array] = arrays.values()
        return Grid.from_frame(source, _as_frame(source, array), list(array.dtype.names or []))
    if {array.shape for array in arrays.values()} == {(max(map(len, arrays.values()), default=0),)}:
        names = sorted(arrays, key=lambda name: name.lower() in _LABEL_NAMES)
        return Grid.from_frame(source, _as_frame(source, *(arrays[name] for name in names)), names)
    # X goes with y, and X_train with y_train. Two arrays of other names go by their shapes.
    by_key = {name.lower(): name for name in arrays}
    pairs = [
        (name, by_key[label])
        for key, name in by_key.items()
        for label in (_FEATURES_NAME.sub(word, key) for word in _LABEL_NAMES)
        if label != key and label in by_key
    ]
    if not pairs and len(arrays) == 2:
        first, second = sorted(arrays, key=lambda name: -arrays[name].size)
        pairs = [(first, second)]
    shapes = {
        (arrays[x].shape[1:], arrays[y].size - len(arrays[x]), len(arrays[y]) - len(arrays[x]))
        for x, y in pairs
    }
    if len(shapes) != 1 or min(shapes)[1:] != (0, 0) or len(dict(pairs)) < len(pairs):
        held = listed(f"{name} {array.shape}" for name, array in arrays.items())
        raise DataError(
            f"{source} holds the arrays {held}. Save the features as X, and one label for each "
            "of their rows as y."
        )
    X, y = (np.concatenate([arrays[name] for name in names]) for names in zip(*pairs, strict=True))
    note = f"Read the arrays {listed(f'{x} and {y}' for x, y in pairs)} as features and label."
    grid = Grid.from_frame(source, _as_frame(source, X, y), [])
    return replace(grid, notes=(note,), label=pairs[0][1] if len(pairs) == 1 else "y")


def _as_frame(source: str, *arrays: np.ndarray) -> pd.DataFrame:
    """The arrays side by side. Each image, or other block of numbers, is flattened into a row."""
    check_shape(source, len(arrays[0]), sum(a[:1].size * len(a.dtype.names or "a") for a in arrays))
    fields = [field for a in arrays for field in [a[n] for n in a.dtype.names or []] or [a]]
    if any(field.dtype.kind in "cV" for field in fields):
        raise DataError(f"{source} holds complex numbers or records. Save real numbers or text.")
    plain = [
        f.astype({"S": str, "b": int}.get(f.dtype.kind, f.dtype.newbyteorder("="))) for f in fields
    ]
    return pd.concat(
        [pd.DataFrame(a.reshape(len(a), math.prod(a.shape[1:]))) for a in plain], axis="columns"
    )
