"""The container of saved models and checkpoints: a zip that holds one JSON document.

Arrays and observables are written out as numbers, and circuits as QPY. Nothing is pickled.
"""

import base64
import dataclasses
import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, qpy
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.circuits.decomposition import circuit_digest, flatten
from qiskit_qnn.errors import QNNError, StorageError
from qiskit_qnn.files import write_atomically

FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
_MEMBER = "model.json"
_KIND = "qiskit-qnn model"
_DTYPES = {"b": bool, "i": np.int64, "u": np.uint64, "f": float, "U": str, "O": object}
# Older QPY holds expressions as text that has to be evaluated.
_OLDEST_QPY = 13


def write_archive(path: Path, content: dict[str, Any]) -> None:
    path = path.expanduser()
    document = {"kind": _KIND, "format_version": FORMAT_VERSION, **content}
    try:
        text = json.dumps(document, default=_encode).encode()
    except (TypeError, qpy.QpyError) as error:
        raise StorageError(f"Can't save {path}: {error}") from error
    _check_size(path, len(text))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MEMBER, text)
    write_atomically(path, packed.getvalue())


@contextmanager
def read_archive(path: Path) -> Iterator[dict[str, Any]]:
    """The document. Whatever goes wrong while it is made sense of counts as damage."""
    path = path.expanduser()
    try:
        with path.open("rb") as file:
            _check_size(path, path.stat().st_size)
            packed = io.BytesIO(file.read(MAX_BYTES))
    except OSError as error:
        raise StorageError(f"Can't read {path}: {error.strerror}.") from error
    try:
        with zipfile.ZipFile(packed) as archive, archive.open(_MEMBER) as member:
            size = archive.getinfo(_MEMBER).file_size
            _check_size(path, size)
            text = member.read(size)
        # The version comes first, because a newer file may hold what can't be decoded here.
        _check_version(path, json.loads(text))
        yield json.loads(text, object_hook=_decode)
    except Exception as error:
        if isinstance(error, QNNError) and str(path) in str(error):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise StorageError(
            f"{path} is damaged, or is not a saved model ({type(error).__name__}: {reason})."
        ) from error


def _check_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise StorageError(
            f"{path} is too large: {n_bytes / 2**20:,.0f} MiB unpacked, "
            f"where a model may take {MAX_BYTES // 2**20} MiB."
        )


def _check_version(path: Path, document: dict[str, Any]) -> None:
    if document["kind"] != _KIND:
        raise ValueError("it is another kind of file")
    if document["format_version"] > FORMAT_VERSION:
        raise StorageError(
            f"{path} is from a newer release: its format is version {document['format_version']}, "
            f"and this release reads up to {FORMAT_VERSION}. Upgrade qiskit-qnn."
        )


def _encode(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in _DTYPES:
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
    qpy.dump(bare, serialised)
    return serialised.getvalue()


def _survives_qpy(circuit: QuantumCircuit) -> bool:
    """QPY writes some of Qiskit's own gates so that they come back changed, or not at all."""
    try:
        back = qpy.load(io.BytesIO(_to_qpy(circuit)))[0]
        same_names = [p.name for p in back.parameters] == [p.name for p in circuit.parameters]
        return same_names and circuit_digest(back) == circuit_digest(circuit)
    except Exception:  # Reading calls each gate's constructor, which may raise anything.
        return False


def _decode(table: dict[str, Any]) -> object:
    if "@array" in table:
        return np.array(table["@array"], dtype=_DTYPES[table["kind"]]).reshape(table["shape"])
    if "@paulis" in table:
        return SparsePauliOp.from_list([(label, complex(*z)) for label, *z in table["@paulis"]])
    if "@qpy" in table:
        serialised = base64.b64decode(table["@qpy"])
        if qpy.get_qpy_version(io.BytesIO(serialised)) < _OLDEST_QPY:
            raise ValueError("a circuit is in an old form of QPY that isn't safe to read")
        return qpy.load(io.BytesIO(serialised))[0]
    return table
