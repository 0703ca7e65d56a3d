"""Reading JSON and JSON Lines, in each of the layouts that pandas writes and APIs return."""

import json
import re
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.arrays import from_named_arrays, is_one_hot
from qiskit_qnn.tables.cells import as_text, check_shape, listed, quoted
from qiskit_qnn.tables.grid import Grid

_LINE_SUFFIXES = (".jsonl", ".ndjson")
_LABEL_NAMES = ("label", "target", "class")
# An object, a list of objects or lists, or a whole line that is a list. [mm],[g] is a header.
_START = re.compile(
    rb"""(?:\s|//.*|#.*)*+(\{\s*["'}]|\[\s*[\[{\n]|\[[^\[\]\n]*,[^\[\]\n]*\][ \t]*\n)"""
)
_SPACE = re.compile(r"(?:\s|//.*|#.*)*+")  # People add comments, though JSON has none.


def is_json(suffix: str, text: bytes) -> bool:
    """Whether the text is meant to be JSON, by its start and its file's suffix."""
    is_named = suffix in (".json", *_LINE_SUFFIXES) and re.match(rb'\s*[\[{"]', text)
    return bool(is_named or _START.match(text))


def read_json(source: str, suffix: str, text: bytes) -> Grid:
    """Read a table from one JSON value, or from a value for each row."""
    try:
        values = _parse(text.decode())
        is_lines = len(values) > 1 or (suffix in _LINE_SUFFIXES and not _is_rows(values[0]))
        return _from_value(source, values if is_lines else values[0])
    except json.JSONDecodeError as error:
        raise DataError(
            f"{source} isn't valid JSON, at {quoted(error.doc[error.pos : error.pos + 20])} in "
            f"line {error.lineno} ({error.msg}). Correct it, or save the table as CSV."
        ) from error
    except RecursionError as error:
        raise DataError(f"{source} is nested too deeply to be a table.") from error


def _parse(text: str) -> list[Any]:
    """Parse every value in the text. pandas' own parser would round numbers, and guess dates."""
    decoder, values, end = json.JSONDecoder(), [], 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = decoder.raw_decode(text, start)
        values.append(value)
    return values


def _from_value(source: str, value: Any) -> Grid:
    """Tell the layout of a parsed file, and read it."""
    if not isinstance(value, dict):
        return _from_rows(source, value if isinstance(value, list) else [value])
    names = value.get("columns")
    rows: Any = value.get("data", value.get("rows"))
    if isinstance(rows, list) and value.keys() == {"name", "index", "data"}:  # a split Series
        names, rows = [value["name"]], [[item] for item in rows]
    if isinstance(names, list) and _is_rows(rows) and isinstance(rows[0], list):
        if any(not isinstance(row, list) or len(row) != len(names) for row in rows):
            raise DataError(f"{source}: not every row has a value for each of {listed(names)}.")
        return _from_frame(source, pd.DataFrame(rows, columns=map(as_text, names), dtype=object))
    tables = _lists_of_objects(value) or _lists_of_objects(_flattened(value))
    if len(tables) > 1:
        raise DataError(f"{source} holds several tables: {listed(tables)}. Save just one of them.")
    if tables:
        return _from_rows(source, *tables.values())
    if value and all(isinstance(item, dict) for item in value.values()):
        return _from_frame(source, _by_rows_or_columns(source, value))
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    is_flat = not any(map(_is_rows, lists.values()))
    if is_flat and len(lists) == len(value) and len(set(map(len, lists.values()))) == 1:
        return _from_frame(source, pd.DataFrame(lists, dtype=object))
    # Beside a single list of values, the other fields make it one row.
    if len(lists) > 1 or not is_flat:
        return from_named_arrays(source, {k: _array(source, k, item) for k, item in lists.items()})
    return _from_rows(source, [value])


def _lists_of_objects(fields: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: item for key, item in fields.items() if _is_rows(item) and type(item[0]) is dict}


def _from_rows(source: str, rows: list[Any]) -> Grid:
    """Read a list of objects, of lists or of single values."""
    is_object = [isinstance(row, dict) for row in rows]
    if not any(is_object):
        grid = from_named_arrays(source, {"array": _array(source, "the table", rows)})
        return replace(grid, header=None)  # The first list may hold the names.
    if not all(is_object):
        row = is_object.index(False) + 1
        raise DataError(f"{source}: row {row} isn't an object, as other rows are. Delete it.")
    rows = [_flattened(row) for row in rows]
    # The fullest row gives the order, since others may leave out their missing values.
    names = list(dict.fromkeys(chain(max(rows, key=len), *rows)))
    check_shape(source, len(rows), len(names))
    return _from_frame(source, pd.DataFrame(rows, columns=names, dtype=object))


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name the fields of nested objects as ``size.wing``, and keep their order."""
    flat: dict[str, Any] = {}
    for key, item in record.items():
        flat |= (
            _flattened(item, f"{prefix}{key}.") if isinstance(item, dict) else {prefix + key: item}
        )
    return flat


def _by_rows_or_columns(source: str, objects: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """Read an object of objects, which are columns unless they look more like rows."""
    check_shape(source, *sorted([len(objects), len(set().union(*objects.values()))], reverse=True))
    frame = pd.DataFrame(objects, dtype=object)

    def likeness(table: pd.DataFrame) -> tuple[bool, ...]:
        kinds = [set(map(type, cells.dropna())) for _, cells in table.iloc[:200, :200].items()]
        keeps_text_apart = all(len(kind) == 1 or str not in kind for kind in kinds)
        is_numbered = all(key.isdecimal() for key in table.index)
        return keeps_text_apart, is_numbered, all(len(kind) < 2 for kind in kinds)

    frame = max(frame, frame.T, key=likeness)
    # Any other keys than 0, 1, 2 and so on may be what matches the rows to their labels.
    is_counted = list(frame.index) == list(map(str, range(len(frame))))
    return frame if is_counted else frame.rename_axis("").reset_index(allow_duplicates=True)


def _from_frame(source: str, frame: pd.DataFrame) -> Grid:
    """Spread each field that holds lists over columns of its own, and spell the cells as text."""
    names, blocks = [], []
    for name, values in frame.items():
        block = _array(source, quoted(str(name)), values.tolist())
        block = block.reshape(len(frame), block[:1].size)
        if str(name).lower() in _LABEL_NAMES and block.shape[1] > 1:
            if not is_one_hot(block):
                raise DataError(f"{source} has several values in {name!r}. Give each row one.")
            block = block.argmax(axis=1)[:, None]
        numbers = range(1, block.shape[1] + 1)
        names += [as_text(name)] if len(numbers) == 1 else [f"{name}_{n}" for n in numbers]
        blocks.append(block)
    check_shape(source, len(frame), len(names))
    table = pd.DataFrame(np.hstack(blocks) if blocks else None)
    # Writers often sort an object's fields, so the label needn't come last.
    label = next((name for name in names[::-1] if name.lower() in _LABEL_NAMES), None)
    ends_in_list = not label and bool(blocks) and blocks[-1].shape[1] > 1
    details = {"header": names, "label": label, "holds_blocks": ends_in_list}
    return Grid.from_values(source, table.infer_objects(), **details)


def _array(source: str, name: str, items: list[Any]) -> np.ndarray:
    """Make an array of single values, and refuse lists of several lengths."""
    array = np.array(items, dtype=object)
    if not {list, dict}.isdisjoint(map(type, array.flat)):
        shapes = [np.array(item, dtype=object).shape for item in items]
        row = next((n for n, shape in enumerate(shapes, 1) if shape != shapes[0]), 1)
        raise DataError(
            f"{source}: in row {row}, {name} has lists or objects that don't fit into columns. "
            "Give every row the same number of single values."
        )
    return array


def _is_rows(value: Any) -> bool:
    """Whether this is a list that starts with an object or a list."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)
