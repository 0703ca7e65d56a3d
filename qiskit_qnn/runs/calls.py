"""The folder of a paid call outside a fit, found again by the call's content.

It exists from just before the call's first job until its result is delivered.
"""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, Journal

_FILE = "call.json"


class _Array(Record):
    shape: list[int]
    values: list[float]


class _Memory(Document):
    FORMAT = "qiskit-qnn call"

    arrays: dict[str, _Array]


def save_memory(folder: Path, memory: dict[str, Floats]) -> None:
    """Keep what the evaluator had learnt before the call, since its jobs depend on that."""
    arrays = {k: _Array(shape=list(a.shape), values=a.ravel().tolist()) for k, a in memory.items()}
    _Memory(arrays=arrays).write(folder / _FILE)


def load_memory(folder: Path) -> dict[str, Floats]:
    memory = _Memory.read(folder / _FILE, DAMAGE_ADVICE)
    if memory is None:
        raise StorageError(f"{folder / _FILE} is missing. {DAMAGE_ADVICE}")
    return {name: np.reshape(array.values, array.shape) for name, array in memory.arrays.items()}


def call_name(*contents: bytes) -> str:
    """The start of the folder name of every call whose contents begin with these."""
    return "-".join(["call", *(hashlib.sha256(part).hexdigest()[:10] for part in contents)])


def unfinished_calls(name: str) -> list[Path]:
    return sorted(path.parent for path in runs_folder().glob(f"{name}-*/{_FILE}"))


@contextmanager
def call_folder(name: str) -> Iterator[Path]:
    """The folder of the same call if one was cut short, or else a new one, locked either way.

    The same call in another live process is a call of its own, and is left alone.
    """
    for folder in [*unfinished_calls(name), runs_folder() / f"{name}-{uuid.uuid4().hex[:6]}"]:
        if lock := _try_lock(folder):
            break
    assert lock is not None
    is_spent = False
    try:
        yield folder
        is_spent = True
    except BaseException:
        is_spent = _holds_nothing(folder)
        raise
    finally:
        if is_spent:
            _remove(folder, lock)
        lock.release()


def discard_if_abandoned(folder: Path) -> None:
    """Remove a call's folder, unless a process is still waiting on it. A fit's is left alone."""
    if (folder / _FILE).exists() and (lock := _try_lock(folder)):
        _remove(folder, lock)


def _holds_nothing(folder: Path) -> bool:
    journal = Journal(folder)
    if not journal.path.exists():
        return not (folder / "device.json").exists()
    return all(record.state == "void" for record in journal.records())


def _try_lock(folder: Path) -> BaseFileLock | None:
    lock = FileLock(folder / "run.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    except OSError as error:
        raise StorageError(f"Can't write in {folder}: {error.strerror or error}.") from error
    return lock


def _remove(folder: Path, lock: BaseFileLock) -> None:
    # Calls are found by this file, so a crash half way leaves nothing that looks like one.
    (folder / _FILE).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
