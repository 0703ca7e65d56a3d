"""File locks, which keep threads and processes from changing the same files at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qiskit_qnn.errors import RunBusyError, StorageError


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock file ``path`` against every other thread and process.

    The file and its folder are made if need be. The lock ends when its process does, so a crash
    leaves nothing to clear. It is not reentrant.

    Raises
    ------
    RunBusyError
        If somebody else holds the lock and ``wait`` is false.
    StorageError
        If the lock file can't be made.
    """
    try:
        held = FileLock(path, blocking=wait).acquire()
    except Timeout as error:
        raise RunBusyError(f"{path} is held by another process or thread.") from error
    except OSError as error:
        raise StorageError(f"Can't lock {path}: {error.strerror or error}.") from error
    with held:
        yield
