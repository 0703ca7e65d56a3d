"""Every kind of source as one thing: numbered rows of text cells."""

import csv
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import chardet
import clevercsv
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import datasets

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import as_text, listed, quoted
from qiskit_qnn.tables.limits import (
    MAX_CELLS,
    MAX_FILE_BYTES,
    MAX_UNPACKED_BYTES,
    check_limit,
    check_shape,
)

BUNDLED = ("iris", "wine", "breast_cancer", "digits")
PARQUET_SUFFIXES = (".parquet", ".pq")

_SEPARATORS = ",;\t|"
_SNIFFED_LINES = 60
_SNIFFED_CHARACTERS = 30_000
# Unicode shows itself. A table has too few words to tell older encodings apart, so there is just
# one: that of Excel's plain CSV in Western languages.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SMALLER = "Save a sample of its rows, or fewer columns"


@dataclass(frozen=True)
class Grid:
    """A source's cells by row number. Blank lines are left out, rows of empty cells are not.

    ``header`` is given where the format keeps the names apart from the rows.
    """

    source: str
    rows: dict[int, list[str]]
    header: list[str] | None = None
    separator: str = ","
    notes: tuple[str, ...] = ()


def read_grid(source: str | Path) -> Grid:
    """Read a bundled data set by its name, or a local file by its suffix."""
    if isinstance(source, str) and source in BUNDLED:
        return _read_bundled(source)
    name = str(source) if str(source).isprintable() else repr(str(source))
    path = Path(source)
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise DataError(
                f"{name} isn't a file. Give the path of a local CSV, TSV, Excel or Parquet file, "
                f"or one of {listed(BUNDLED)}."
            )
        check_limit(name, path.stat().st_size, MAX_FILE_BYTES, "bytes", _SMALLER)
        # The libraries get bytes, so that none of them can take the path for a URL.
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Can't read {name}: {error.strerror or error}.") from error
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise DataError(f"{name}: {suffix} files can't be read. Save it as .xlsx or .csv.")
    if suffix in (".xlsx", ".xlsm"):
        return _read_excel(name, content)
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(name, content)
    return _read_delimited(name, content)


def _read_bundled(name: str) -> Grid:
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    return _from_frame(name, bunch.data.assign(target=bunch.target_names[bunch.target]))


def _from_frame(source: str, frame: pd.DataFrame) -> Grid:
    records = enumerate(frame.itertuples(index=False, name=None), 1)
    return Grid(source, _collect(source, records), [as_text(name) for name in frame.columns])


def _collect(source: str, records: Iterable[tuple[int, Any]]) -> dict[int, list[str]]:
    """Numbered records as text, stopping as soon as they pass a limit."""
    rows: dict[int, list[str]] = {}
    width = 0
    for number, record in records:
        width = max(width, len(record))
        check_shape(source, len(rows) + 1, width)
        rows[number] = [as_text(value) for value in record]
    return rows


def _read_delimited(source: str, content: bytes) -> Grid:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    encoding = found["encoding"]
    unreadable = DataError(
        f"{source} isn't text in a known encoding. Save it as CSV in UTF-8, or if it is an "
        "Excel or Parquet file, end its name in .xlsx or .parquet."
    )
    if encoding is None:
        raise unreadable
    try:
        text = content.decode(encoding)
    except UnicodeError as error:
        raise unreadable from error
    notes = []
    if not encoding.lower().startswith("utf") and not text.isascii():
        words = (match[0] for match in re.finditer(r"[^ \t\r\n,;|]+", text))
        sample = next(word for word in words if not word.isascii())
        notes.append(
            f"The file isn't UTF-8, so it is read as {encoding}. If {quoted(sample)} looks wrong, "
            "save it as UTF-8."
        )

    # Counting marks is quick, and comes close to counting cells.
    marks = max(map(text.count, _SEPARATORS)) + max(map(text.count, "\r\n"))
    check_limit(source, marks, MAX_CELLS, "cells", _SMALLER)
    lines = io.StringIO(text, newline=None).readlines()
    if lines and (hint := re.fullmatch(r'"?sep=([^\n"])"?\s*', lines[0], re.IGNORECASE)):
        separator, lines[0] = hint[1], "\n"
    else:
        separator = _sniff_separator(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)

    def records() -> Iterable[tuple[int, list[str]]]:
        start = 0
        try:
            for record in reader:
                if reader.line_num > start + 1:
                    # A quote that is never closed would swallow the rows below it.
                    spanned = lines[start : reader.line_num]
                    next(csv.reader(spanned, reader.dialect, strict=True))
                if len(record) > 1 or as_text(lines[start]):
                    yield start + 1, record
                start = reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{source}: row {start + 1} can't be read ({error}). "
                "Look for a quotation mark that is never closed."
            ) from error

    return Grid(source, _collect(source, records()), separator=separator, notes=tuple(notes))


def _sniff_separator(lines: list[str]) -> str:
    sample = "".join(islice(filter(str.strip, lines), _SNIFFED_LINES))
    # The sniffer's time grows with the square of a word's length.
    sample = re.sub(r"[\w.-]{30,}", "x", sample[:_SNIFFED_CHARACTERS])
    # Apostrophes, tildes and backslashes are text here, not the quoting that the sniffer allows.
    sample = sample.translate(str.maketrans("", "", "'~\\\0"))
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    if dialect and dialect.delimiter:
        return dialect.delimiter
    return max(_SEPARATORS, key=sample.partition("\n")[0].count)


def _read_excel(source: str, content: bytes) -> Grid:
    file = io.BytesIO(content)
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_limit(source, unpacked, MAX_UNPACKED_BYTES, "bytes once unpacked", _SMALLER)
        # openpyxl warns of styles and extensions, which have no bearing on the values.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in visible if any(_sheet_records(source, sheet))]
            sheets = [sheet for sheet in filled if _holds_table(source, sheet)] or filled
            if len(sheets) > 1:
                raise DataError(
                    f"{source} has data on several sheets: {listed(s.title for s in sheets)}. "
                    "Save the table's sheet as a file of its own, or hide the others."
                )
            rows = _collect(source, _sheet_records(source, sheets[0])) if sheets else {}
    except DataError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        ParseError,
        LookupError,
        OSError,
        TypeError,
        ValueError,
    ) as error:
        raise DataError(
            f"{source} is damaged, locked with a password, or not an Excel file. "
            "Save it again as .xlsx or .csv."
        ) from error
    # A sheet stores neither empty rows nor the empty cells at the end of a row.
    width = max(map(len, rows.values()), default=0)
    numbers = range(min(rows, default=1), max(rows, default=0) + 1)
    rows = {n: [*rows.get(n, ()), *[""] * width][:width] for n in numbers}
    notes = [f"Read the sheet {quoted(sheet.title)}; the others hold no table." for sheet in sheets]
    return Grid(source, rows, notes=tuple(notes) if len(filled) > 1 else ())


def _holds_table(source: str, sheet: Any) -> bool:
    """Whether some row has cells side by side, which a page of notes has not."""
    records = _sheet_records(source, sheet)
    return any(sum(value is not None for value in record) > 1 for _, record in records)


def _sheet_records(source: str, sheet: Any) -> Iterable[tuple[int, list[object]]]:
    """The rows that hold something, without the empty cells that formatting adds."""
    sheet.reset_dimensions()  # the stored size is often wrong
    width = 1
    for number, record in enumerate(sheet.iter_rows(values_only=True), 1):
        end = max((i for i, value in enumerate(record, 1) if value is not None), default=0)
        if end:
            width = max(width, end)
            check_shape(source, number, width)
            yield number, record[:end]


def _read_parquet(source: str, content: bytes) -> Grid:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        size = file.metadata
        check_shape(source, size.num_rows, size.num_columns)
        groups = [size.row_group(index) for index in range(size.num_row_groups)]
        unpacked = sum(group.total_byte_size for group in groups)
        check_limit(source, unpacked, MAX_UNPACKED_BYTES, "bytes once unpacked", _SMALLER)
        if nested := [field.name for field in file.schema_arrow if pa.types.is_nested(field.type)]:
            raise DataError(
                f"{source} has lists or records in {listed(nested)}. "
                "Give each of their values a column of its own."
            )
        # As dictionaries, a text that many rows repeat is unpacked only once.
        file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=file.schema_arrow.names)
        table = file.read()
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{source} is damaged or not a Parquet file. Save it again.") from error
    frame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    # pandas stores its index last, where it would be taken for the label.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    frame = frame.iloc[
        :, sorted(range(frame.shape[1]), key=lambda i: frame.columns[i] not in index)
    ]
    return _from_frame(source, frame.loc[:, ~frame.columns.str.startswith("__index_level_")])
