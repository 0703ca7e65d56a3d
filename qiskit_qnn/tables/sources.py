"""Opening a source: a bundled data set, or a local file that may be compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.binary import READERS
from qiskit_qnn.tables.cells import listed
from qiskit_qnn.tables.grid import Grid, find_table
from qiskit_qnn.tables.limits import MAX_FILE_BYTES, check_limit
from qiskit_qnn.tables.text import read_text

BUNDLED = ("iris", "wine", "breast_cancer", "digits")

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".tar", ".tgz", ".mat", ".h5", ".pkl")


def read_grid(source: str | Path, lone_cells: Collection[str] = ()) -> Grid:
    """Read a bundled data set by its name, or a local file by its suffix.

    A line of text that is one of ``lone_cells`` shows that the file has just one column.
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
        if suffix in READERS:
            read, problem = READERS[suffix]
            grid = read(name, content)
    except DataError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise DataError(f"{name} is damaged, {problem}.") from error
    return find_table(grid if suffix in READERS else read_text(name, content, lone_cells))


def _unpack(name: str, path: Path, content: bytes) -> tuple[str, bytes]:
    """Return the suffix and content of the file, or of the one inside it if it is compressed."""
    suffix = path.suffix.lower()
    if suffix in _OPENERS:
        inner, stream = path.stem, _OPENERS[suffix](io.BytesIO(content))
    elif suffix == ".zip":
        archive = zipfile.ZipFile(io.BytesIO(content))
        # Folders don't count, nor do the hidden files that macOS adds.
        files = [f for f in archive.namelist() if f[-1] != "/" and Path(f).name[0] != "."]
        if len(files) != 1:
            raise DataError(f"{name} holds {listed(files) or 'nothing'}. Zip just one file.")
        inner, stream = files[0], archive.open(files[0])
    else:
        return suffix, content
    with stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    check_limit(name, len(content), MAX_FILE_BYTES, "bytes once unpacked")
    return Path(inner).suffix.lower(), content
