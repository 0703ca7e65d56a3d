"""The container of saved models and checkpoints: a zip of a JSON document and its arrays.

``model.json`` is the document. Where it has an array of numbers it gives the type and the shape,
and ``arrays.bin`` holds the bytes of all such arrays, in the order in which they are named. Other
arrays, observables and noise models are written out in the JSON, and circuits as QPY.

Nothing is pickled or compressed. So a model of any size can be saved, while the memory that loading
takes stays in proportion to the file.
"""

import base64
import dataclasses
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from qiskit import QuantumCircuit, qpy
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.circuits.aer_noise import from_plain
from qiskit_qnn.circuits.decomposition import circuit_digest, flatten
from qiskit_qnn.errors import QNNError, StorageError
from qiskit_qnn.files import explained, with_home, write_atomically

FORMAT_VERSION = 3
#: The most that anything which is packed in a file may take once it is unpacked.
MAX_BYTES = 256 * 2**20
_DOCUMENT, _ARRAYS = "model.json", "arrays.bin"
_KIND = "qiskit-qnn model"
# By NumPy's letter for each kind of array. The binary kinds hold no pointers.
_BINARY_KINDS = "biufcmM"
_JSON_DTYPES = {"b": bool, "i": np.int64, "u": np.uint64, "f": float, "U": str, "O": object}
# Fixed, so that a file saved under a later Qiskit opens under the oldest that we support.
_QPY_VERSION = 18
# Older QPY holds expressions as text that has to be evaluated.
_OLDEST_QPY = 13


def write_archive(path: Path, content: dict[str, Any]) -> None:
    """Save plain data, arrays, dataclasses, observables and circuits, as one atomic write."""
    path = with_home(path)
    write_atomically(path, pack_archive(path, content))


def pack_archive(path: Path, content: dict[str, Any]) -> bytes:
    """Give the bytes that ``write_archive`` would write. ``path`` only names them in errors."""
    document = {"kind": _KIND, "format_version": FORMAT_VERSION, **content}
    arrays: list[NDArray[Any]] = []
    try:
        text = json.dumps(document, default=partial(_encode, arrays)).encode()
    except (TypeError, qpy.QpyError) as error:
        raise StorageError(f"Can't save {path}: {error}") from error
    packed, entry = io.BytesIO(), zipfile.ZipInfo(_ARRAYS)
    # From this, zipfile knows whether it needs its headers for more than 2 GiB.
    entry.file_size = sum(array.nbytes for array in arrays)
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
        with archive.open(entry, "w") as member:
            for array in arrays:
                member.write(array.tobytes())
    return packed.getvalue()


@contextmanager
def read_archive(path: Path, packed: bytes | None = None) -> Iterator[dict[str, Any]]:
    """Read the document in a file or, if they are given, in its bytes.

    Any error inside the ``with`` block is reported as a damaged file.
    """
    path = with_home(path)
    with explained("read", path):
        file = path.open("rb") if packed is None else io.BytesIO(packed)
    try:
        with file:
            document = _read_document(path, file)
        yield document
    except MemoryError as error:
        raise StorageError(f"There isn't enough memory to load {path}.") from error
    except Exception as error:
        if isinstance(error, QNNError) and str(path) in str(error):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise StorageError(
            f"{path} is damaged, or is not a saved model ({type(error).__name__}: {reason})."
        ) from error


def _read_document(path: Path, file: BinaryIO) -> dict[str, Any]:
    # Checked first, so that an endless stream of something else is never read.
    if (start := file.read(2)) != b"PK":
        raise ValueError("it is not a zip file")
    if not file.seekable():
        file = io.BytesIO(start + file.read())
    file_size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        read = partial(_read_member, path, archive, file_size)
        text = read(_DOCUMENT)
        # The version comes first, because a newer file may hold what can't be decoded here.
        _check_version(path, json.loads(text))
        arrays = io.BytesIO(read(_ARRAYS) if _ARRAYS in archive.namelist() else b"")
    document: dict[str, Any] = json.loads(text, object_hook=partial(_decode, path, arrays))
    if arrays.read(1):
        raise ValueError("it holds more array data than it names")
    return document


def _read_member(path: Path, archive: zipfile.ZipFile, file_size: int, name: str) -> bytes:
    """Read one entry of the zip, unless it claims a size that can't be right or is too large."""
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        _check_unpacked_size(path, entry.file_size)
    elif entry.file_size > file_size:
        raise ValueError(f"{name} is said to be larger than the file")
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def _check_unpacked_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise StorageError(
            f"{path} is too large: a part of it takes {n_bytes / 2**20:,.0f} MiB unpacked, "
            f"where the limit is {MAX_BYTES // 2**20} MiB."
        )


def _check_version(path: Path, document: dict[str, Any]) -> None:
    if document["kind"] != _KIND:
        raise ValueError("it is another kind of file")
    if document["format_version"] > FORMAT_VERSION:
        raise StorageError(
            f"{path} is from a newer release: its format is version {document['format_version']}, "
            f"and this release reads up to {FORMAT_VERSION}. Upgrade qiskit-qnn."
        )


def _encode(arrays: list[NDArray[Any]], value: object) -> object:
    """Encode a value that JSON has no type for. Arrays of numbers are added to ``arrays``."""
    if isinstance(value, np.ndarray) and value.dtype.kind in _BINARY_KINDS:
        arrays.append(value.astype(value.dtype.newbyteorder("<"), copy=False))
        return {"@binary": arrays[-1].dtype.str, "shape": value.shape}
    if isinstance(value, np.ndarray) and value.dtype.kind in _JSON_DTYPES:
        return {"@array": value.ravel().tolist(), "kind": value.dtype.kind, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, SparsePauliOp):
        return {"@paulis": [[label, factor.real, factor.imag] for label, factor in value.to_list()]}
    if isinstance(value, QuantumCircuit):
        serialised = _to_qpy(value if _survives_qpy(value) else flatten(value))
        return {"@qpy": base64.b64encode(serialised).decode()}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a value of type {type(value).__name__} can't be stored.")


def _to_qpy(circuit: QuantumCircuit) -> bytes:
    bare, serialised = circuit.copy(), io.BytesIO()
    bare.metadata = {}
    qpy.dump(bare, serialised, version=_QPY_VERSION)
    return serialised.getvalue()


def _survives_qpy(circuit: QuantumCircuit) -> bool:
    """Whether QPY gives the circuit back unchanged. It spoils some of Qiskit's own gates."""
    try:
        back = qpy.load(io.BytesIO(_to_qpy(circuit)))[0]
        same_names = [p.name for p in back.parameters] == [p.name for p in circuit.parameters]
        return same_names and circuit_digest(back) == circuit_digest(circuit)
    except Exception:  # Reading calls each gate's constructor, which may raise anything.
        return False


def _decode(path: Path, arrays: io.BytesIO, table: dict[str, Any]) -> object:
    """Undo ``_encode`` for one JSON object."""
    if "@binary" in table:
        return _next_array(arrays, np.dtype(table["@binary"]), table["shape"])
    if "@array" in table:
        items = table["@array"]
        if table["kind"] == "U":
            # NumPy pads every text to the length of the longest, at four bytes a letter.
            _check_unpacked_size(path, 4 * len(items) * max(map(len, items), default=0))
        return np.array(items, dtype=_JSON_DTYPES[table["kind"]]).reshape(table["shape"])
    if "@paulis" in table:
        return SparsePauliOp.from_list([(label, complex(*z)) for label, *z in table["@paulis"]])
    if "@noise" in table:
        return from_plain(table["@noise"])
    if "@simulator" in table:
        from qiskit_aer import AerSimulator

        return AerSimulator(method=table["@simulator"], noise_model=table["noise_model"])
    if "@qpy" in table:
        return _from_qpy(path, base64.b64decode(table["@qpy"]))
    return table


def _next_array(arrays: io.BytesIO, dtype: np.dtype[Any], shape: list[int]) -> NDArray[Any]:
    """Read the next array from the bytes of ``arrays.bin``."""
    if dtype.kind not in _BINARY_KINDS or min(shape, default=0) < 0:
        raise ValueError(f"no array is stored with the type {dtype} and the shape {shape}")
    # This reads no more than is there, whatever the shape claims.
    content = arrays.read(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _from_qpy(path: Path, serialised: bytes) -> QuantumCircuit:
    if not serialised.startswith(b"QISKIT"):
        raise ValueError("a circuit is not in QPY")
    version = qpy.get_qpy_version(io.BytesIO(serialised))
    if version < _OLDEST_QPY:
        raise ValueError("a circuit is in an old form of QPY that isn't safe to read")
    if version > qpy.QPY_VERSION:
        raise StorageError(
            f"{path} was saved with a newer Qiskit: its circuits are in QPY version {version}, "
            f"and the installed Qiskit reads up to {qpy.QPY_VERSION}. Upgrade Qiskit."
        )
    return qpy.load(io.BytesIO(serialised))[0]
