"""Opening a source: a bundled data set, or a local file that may be compressed.

Excel, Parquet and NumPy files are known by their suffixes, and IDX files by their first bytes. Any
other file is read as text.
"""

import bz2
import gzip
import io
import lzma
import re
import warnings
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.arrays import IDX_START, from_named_arrays, read_idx
from qiskit_qnn.tables.cells import (
    MAX_FILE_BYTES,
    MAX_UNPACKED_BYTES,
    as_text,
    check_limit,
    check_shape,
    listed,
    quoted,
)
from qiskit_qnn.tables.grid import Grid, find_table
from qiskit_qnn.tables.text import read_text

BUNDLED = ("iris", "wine", "breast_cancer", "digits")

#: By suffix: how a compressed file starts, and what opens it.
_OPENERS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    ".gz": (b"\x1f\x8b", gzip.open),
    ".bz2": (b"BZh[1-9]1AY", bz2.open),
    ".xz": (b"\xfd7zXZ", lzma.open),
}
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".tar", ".tgz", ".mat", ".h5", ".pkl")


def read_grid(source: str | Path, lone_cells: Collection[str] | None = ()) -> Grid:
    """Read a bundled data set by its name, or a local file by its suffix.

    A line of text that is one of ``lone_cells`` shows that the file has just one column. None
    stands for labels that aren't known yet.
    """
    if isinstance(source, str) and source in BUNDLED:
        from sklearn import datasets

        bunch = getattr(datasets, f"load_{source}")(as_frame=True)
        frame = bunch.data.assign(target=bunch.target_names[bunch.target])
        return Grid.from_values(source, frame, header=list(frame.columns))
    name = str(source) if str(source).isprintable() else repr(str(source))
    path = Path(source)
    try:
        if not path.is_file():
            fix = f"Give the path of a local data file, or one of {listed(BUNDLED)}"
            raise DataError(f"{name} isn't a file. {fix}.")
        check_limit(name, path.stat().st_size, MAX_FILE_BYTES, "bytes")
        # The libraries get bytes, so that none of them can take the path for a URL.
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Can't read {name}: {error.strerror or error}.") from error
    problem = f"or isn't a {path.suffix} file that opens without a password. Unpack it yourself"
    try:
        suffix, content = _unpack(name, path, content)
        if suffix in _UNREADABLE:
            raise DataError(f"{name}: {suffix} files can't be read. Save it as .xlsx or .csv.")
        if reader := _IDX if IDX_START.match(content) else _READERS.get(suffix):
            read, problem = reader
            grid = read(name, content)
    except DataError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise DataError(f"{name} is damaged, {problem}.") from error
    return find_table(grid if reader else read_text(name, suffix, content, lone_cells))


def _unpack(name: str, path: Path, content: bytes) -> tuple[str, bytes]:
    """Return the suffix and content of the file, or of the one inside it if it is compressed."""
    suffix = path.suffix.lower()
    # Browsers unpack downloads and tools pack them, often without changing the name.
    inner = path.stem if suffix in _OPENERS else path.name
    if openers := [opener for start, opener in _OPENERS.values() if re.match(start, content)]:
        stream = openers[0](io.BytesIO(content))
    elif suffix == ".zip":
        archive = zipfile.ZipFile(io.BytesIO(content))
        # Folders don't count, nor do the hidden files that macOS adds.
        files = [f for f in archive.namelist() if f[-1] != "/" and Path(f).name[0] != "."]
        if len(files) != 1:
            raise DataError(f"{name} holds {listed(files) or 'nothing'}. Zip just one file.")
        inner, stream = files[0], archive.open(files[0])
    else:
        return Path(inner).suffix.lower(), content
    with stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    check_limit(name, len(content), MAX_FILE_BYTES, "bytes once unpacked")
    return Path(inner).suffix.lower(), content


def _read_excel(source: str, content: bytes) -> Grid:
    """Read the one visible sheet that holds a table."""
    import openpyxl

    _check_zipped_size(source, content)
    # openpyxl warns of styles and extensions, which have no bearing on the values.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = {s.title: frame for s in visible if len(frame := _read_sheet(source, s))}
    if not sheets:
        raise DataError(f"{source} is empty.")
    # A page of notes has no cells side by side.
    tables = [name for name, frame in sheets.items() if frame.count(axis="columns").max() > 1]
    name, *others = tables or sheets
    frame = sheets.pop(name)
    if others:
        raise DataError(
            f"{source} has data on several sheets: {listed([name, *others])}. "
            "Save the table's sheet as a file of its own, or hide the others."
        )
    notes = (f"Read the sheet {quoted(name)}; the others hold no table.",) if sheets else ()
    return Grid.from_values(source, frame, notes=notes)


def _read_sheet(source: str, sheet: Any) -> pd.DataFrame:
    """Read a sheet's used cells. pandas' own reader would take #DIV/0! for a missing value."""
    sheet.reset_dimensions()  # the stored size is often wrong
    rows, width = {}, 1
    for number, record in enumerate(sheet.iter_rows(values_only=True), 1):
        if end := max((i for i, value in enumerate(record, 1) if value is not None), default=0):
            rows[number - 1], width = record[:end], max(width, end)
            check_shape(source, number, width)
    numbers = range(min(rows, default=0), max(rows, default=-1) + 1)
    padded = [(*rows.get(number, ()), *[None] * width)[:width] for number in numbers]
    return pd.DataFrame(padded, numbers, dtype=object)


def _read_parquet(source: str, content: bytes) -> Grid:
    """Read a Parquet file's columns, with pandas' index first if it has a name."""
    import pyarrow.parquet as pq

    schema = pq.read_schema(pa.BufferReader(content))
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        fix = "Give each of their values a column of its own"
        raise DataError(f"{source} has lists or records in {listed(nested)}. {fix}.")
    # As dictionaries, a text that many rows repeat is unpacked only once.
    file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=schema.names)
    size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
    check_limit(source, size, MAX_UNPACKED_BYTES, "bytes once unpacked")
    check_shape(source, file.metadata.num_rows, len(schema))
    frame = file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    # pandas stores its index last, where it would be taken for the label.
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    places = [i for i, name in enumerate(schema.names) if not name.startswith("__index_level_")]
    frame = frame.iloc[:, sorted(places, key=lambda i: schema.names[i] not in index)]
    return Grid.from_values(source, frame, header=[as_text(name) for name in frame.columns])


def _read_numpy(source: str, content: bytes) -> Grid:
    """Read the array of a .npy file, or the arrays or SciPy's sparse matrix in a .npz file."""
    _check_zipped_size(source, content)
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    arrays = {"array": loaded} if isinstance(loaded, np.ndarray) else loaded
    if {"format", "shape", "data"} <= set(arrays):
        from scipy.sparse import load_npz

        check_shape(source, *arrays["shape"].tolist())
        arrays = {"array": load_npz(io.BytesIO(content)).toarray()}
    return from_named_arrays(source, arrays)


def _check_zipped_size(source: str, content: bytes) -> None:
    """Refuse a zip file, as .xlsx and .npz files are, that would unpack past the limit."""
    if content.startswith(b"PK"):
        size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
        check_limit(source, size, MAX_UNPACKED_BYTES, "bytes once unpacked")


_EXCEL = _read_excel, "locked with a password, or not an Excel file. Save it again as .xlsx or .csv"
_PARQUET = _read_parquet, "or not a Parquet file. Save it again"
_NUMPY = _read_numpy, "or holds Python objects, which need pickle. Save arrays of numbers or text"
_IDX = read_idx, "or was cut short: it isn't as long as its IDX header says. Download it again"
#: By suffix: the reader, and what else may be wrong with a file that seems damaged.
_READERS = {".xlsx": _EXCEL, ".xlsm": _EXCEL, ".parquet": _PARQUET, ".pq": _PARQUET}
_READERS |= {".npy": _NUMPY, ".npz": _NUMPY}
