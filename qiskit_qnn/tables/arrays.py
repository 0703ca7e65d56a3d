"""Tables that come as arrays: NumPy's, MNIST's IDX files and libsvm's sparse rows."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import TEXT, check_shape, listed
from qiskit_qnn.tables.grid import Grid

_FEATURES_NAME = re.compile(r"(?<![a-z])(x|data|features|inputs|images)(?![a-z])|^x(?=t|val)")
_LABEL_NAMES = ("y", "label", "labels", "target", "targets")
#: An IDX file starts with two zeros, the code of its numbers' type, and its number of dimensions.
IDX_START = re.compile(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_LIBSVM_ROW = re.compile(r"([\w.+-]+(,\d+)*)?( qid:\d+)?((^| )\d+:[^ :,;]+)+")


def from_named_arrays(source: str, named: Mapping[str, np.ndarray]) -> Grid:
    """Read one array as a table, or several as named columns, or as features and label."""
    arrays = {name: array for name, array in named.items() if np.ndim(array)}
    if len(arrays) == 1:
        [array] = arrays.values()
        header = list(array.dtype.names or [])
        return _from_arrays(source, [array], header=header, holds_blocks=array.ndim > 2)
    if {array.shape for array in arrays.values()} == {(max(map(len, arrays.values()), default=0),)}:
        names = sorted(arrays, key=lambda name: name.lower() in _LABEL_NAMES)
        return _from_arrays(source, [arrays[name] for name in names], header=names)
    for name, array in arrays.items():
        is_label = not set(re.split("[^a-z]", name.lower())).isdisjoint(_LABEL_NAMES)
        if is_label and is_one_hot(array):
            arrays[name] = array.argmax(axis=1)
    pairs = _pair_arrays(source, arrays)
    X, y = (np.concatenate([arrays[name] for name in names]) for names in zip(*pairs, strict=True))
    note = f"Read the arrays {listed(f'{x} and {y}' for x, y in pairs)} as features and label."
    label = pairs[0][1] if len(pairs) == 1 else "y"
    return _from_arrays(source, [X, y], header=[], notes=(note,), label=label)


def is_one_hot(rows: np.ndarray) -> bool:
    """Whether each row has one 1 among its zeros, which marks its class."""
    is_table = rows.ndim == 2 and rows.shape[1] > 1
    return bool(is_table and ((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())


def _pair_arrays(source: str, arrays: dict[str, np.ndarray]) -> list[tuple[str, str]]:
    """Pair X with y, and X_train with y_train. Of two other names, the smaller is the label."""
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
    one_label_a_row = all(len(arrays[x]) == len(arrays[y]) == arrays[y].size for x, y in pairs)
    row_shapes = {arrays[x].shape[1:] for x, _ in pairs}
    if not one_label_a_row or len(row_shapes) != 1 or len(dict(pairs)) < len(pairs):
        held = listed(f"{name} {array.shape}" for name, array in arrays.items())
        raise DataError(
            f"{source} holds the arrays {held}. Save the features as X, and one label for each "
            "of their rows as y."
        )
    return pairs


def _from_arrays(source: str, arrays: list[np.ndarray], **details: Any) -> Grid:
    """Put the arrays side by side. Each image or other block is flattened into a row."""
    # A structured array gives one array for each of its fields.
    fields = [field for a in arrays for field in [a[n] for n in a.dtype.names or []] or [a]]
    check_shape(source, len(fields[0]), sum(field[:1].size for field in fields))
    if any(field.dtype.kind in "cV" for field in fields):
        raise DataError(f"{source} holds complex numbers or records. Save real numbers or text.")
    kinds: dict[str, type] = {"S": str, "b": int}
    plain: list[np.ndarray] = [f.astype(kinds.get(f.dtype.kind, f.dtype.type)) for f in fields]
    blocks = [pd.DataFrame(a.reshape(len(a), math.prod(a.shape[1:]))) for a in plain]
    return Grid.from_values(source, pd.concat(blocks, axis="columns"), **details)


def read_idx(source: str, content: bytes) -> Grid:
    """Read an IDX file: a start, the size of each dimension, and then the array."""
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    check_shape(source, shape[0], math.prod(shape[1:]))
    array = np.frombuffer(content, _IDX_TYPES[content[2]], offset=4 + 4 * len(shape))
    return _from_arrays(source, [array.reshape(shape)], header=[], holds_blocks=len(shape) > 1)


def is_libsvm(head: list[str]) -> bool:
    """Whether a text's first lines are mostly like ``1 3:0.5 7:2``. A row of zeros has no pairs."""
    starts = [" ".join(line.partition("#")[0].split(maxsplit=20)[:20]) for line in head]
    rows = [start for start in starts if " " in start or ":" in start]
    return 2 * sum(bool(_LIBSVM_ROW.fullmatch(row)) for row in rows) > len(rows)


def read_libsvm(source: str, text: bytes) -> Grid:
    """Read libsvm's format. The features are named by their numbers in the file."""
    from sklearn.datasets import load_svmlight_file

    try:
        # Only as "multilabel" may a row lack its label.
        X, labels = load_svmlight_file(io.BytesIO(text), zero_based=True, multilabel=True)
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"{source} is in libsvm's format, but can't be read ({str(error)[:100]}). Each row "
            "needs a number as its label, and then pairs such as 3:0.5, in rising order."
        ) from error
    if several := [row for row, label in enumerate(labels, 1) if len(label) > 1]:
        raise DataError(f"{source}: row {several[0]} has several labels. Give each row one.")
    first, last = int(0 not in X.indices), X.shape[1] - 1
    check_shape(source, X.shape[0], X.shape[1])
    y = np.array([label[0] if label else np.nan for label in labels])
    header = [*(f"feature_{number}" for number in range(first, last + 1)), "label"]
    details = {"header": header, "label": "label", "sparse_range": (first, last)}
    return _from_arrays(source, [X[:, first:].toarray(), y], **details)


def with_features(grid: Grid, features: Sequence[str]) -> Grid:
    """Give a sparse table just a model's features, with zeros for those that it never mentions."""
    if not grid.sparse_range:
        return grid
    first, last = grid.sparse_range
    numbers = [int(name[8:]) for name in features if re.fullmatch("feature_[0-9]+", name)]
    # Some writers count from 0 and others from 1, and a file shows which only by its ends.
    if len(numbers) == len(features):
        ends = min(numbers), max(numbers)
        is_clear = not (first < ends[0] == 1 and last < ends[1])
        is_clear &= not (first > ends[0] and last == ends[1] + 1)
    else:
        numbers = list(range(first, first + len(features)))
        is_clear = last <= numbers[-1] if first == 0 else last == numbers[-1]
    if not is_clear:
        raise DataError(
            f"{grid.source} numbers its features up to {last}, which doesn't show how they match "
            f"the model's {len(features)}. Count from 0 or 1 as in training, or save it as CSV."
        )
    zeros = pd.Series("0", grid.cells.index, TEXT)
    columns = [grid.cells[n - first] if first <= n <= last else zeros for n in numbers]
    cells = pd.DataFrame(dict(enumerate(columns)))
    return replace(grid, cells=cells, header=list(features), label=None)
