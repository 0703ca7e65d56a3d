"""Opening a source: a bundled data set, or a local file that may be compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import datasets

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.binary import PARQUET_SUFFIXES, read_excel, read_numpy, read_parquet
from qiskit_qnn.tables.cells import listed
from qiskit_qnn.tables.grid import Grid
from qiskit_qnn.tables.layout import find_table
from qiskit_qnn.tables.limits import MAX_FILE_BYTES, MAX_UNPACKED_BYTES, SMALLER, check_limit
from qiskit_qnn.tables.text import read_text

BUNDLED = ("iris", "wine", "breast_cancer", "digits")

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_EXCEL = read_excel, "locked with a password, or not an Excel file. Save it again as .xlsx or .csv"
_PARQUET = read_parquet, "or not a Parquet file. Save it again"
_NUMPY = read_numpy, "or holds Python objects, which need pickle. Save arrays of numbers or text"
_READERS = {".xlsx": _EXCEL, ".xlsm": _EXCEL, ".npy": _NUMPY, ".npz": _NUMPY}
_READERS |= dict.fromkeys(PARQUET_SUFFIXES, _PARQUET)
# What the libraries raise for a damaged file. RuntimeError is zipfile's for a password.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException, ParseError)
_ERRORS = (
    *_DAMAGE,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def read_grid(source: str | Path, lone_cells: Collection[str] = ()) -> Grid:
    """Read a bundled data set by its name, or a local file by its suffix.

    A line of text that is one of ``lone_cells`` shows that the file has just one column.
    """
    if isinstance(source, str) and source in BUNDLED:
        bunch = getattr(datasets, f"load_{source}")(as_frame=True)
        frame = bunch.data.assign(target=bunch.target_names[bunch.target])
        return Grid.from_frame(source, frame, list(frame.columns))
    name = str(source) if str(source).isprintable() else repr(str(source))
    path = Path(source)
    try:
        if not path.is_file():
            fix = f"Give the path of a local data file, or one of {listed(BUNDLED)}"
            raise DataError(f"{name} isn't a file. {fix}.")
        check_limit(name, path.stat().st_size, MAX_FILE_BYTES, "bytes", SMALLER)
        # The libraries get bytes, so that none of them can take the path for a URL.
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Can't read {name}: {error.strerror or error}.") from error
    problem = f"or isn't a {path.suffix} file that opens without a password. Unpack it yourself"
    try:
        suffix, content = _unpack(name, path, content)
        if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".tar", ".tgz", ".mat", ".h5", ".pkl"):
            raise DataError(f"{name}: {suffix} files can't be read. Save it as .xlsx or .csv.")
        if suffix in _READERS:
            read, problem = _READERS[suffix]
            size = _unpacked_size(suffix, content)
            check_limit(name, size, MAX_UNPACKED_BYTES, "bytes once unpacked", SMALLER)
            grid = read(name, content)
    except DataError:
        raise
    except _ERRORS as error:
        raise DataError(f"{name} is damaged, {problem}.") from error
    return find_table(grid if suffix in _READERS else read_text(name, content, lone_cells))


def _unpack(name: str, path: Path, content: bytes) -> tuple[str, bytes]:
    """The suffix and content of the file inside a compressed one, or else of the file itself."""
    suffix = path.suffix.lower()
    if suffix in _OPENERS:
        inner, stream = path.stem, _OPENERS[suffix](io.BytesIO(content))
    elif suffix == ".zip":
        archive = zipfile.ZipFile(io.BytesIO(content))
        files = [f.filename for f in archive.infolist() if not f.is_dir()]
        # macOS adds hidden files of its own.
        files = [file for file in files if not Path(file).name.startswith(".")]
        if len(files) != 1:
            raise DataError(
                f"{name} must hold one file, but holds {listed(files) or 'none'}. Unpack it."
            )
        inner, stream = files[0], archive.open(files[0])
    else:
        return suffix, content
    with stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    check_limit(name, len(content), MAX_FILE_BYTES, "bytes once unpacked", SMALLER)
    return Path(inner).suffix.lower(), content


def _unpacked_size(suffix: str, content: bytes) -> int:
    if suffix in PARQUET_SUFFIXES:
        facts = pq.read_metadata(pa.BufferReader(content))
        return sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups))
    if content.startswith(b"PK"):
        return sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
    return len(content)
