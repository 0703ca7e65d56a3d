"""Where lasting state lives, how it is locked, and how it is written so that no crash tears it."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from qiskit_qnn.errors import RunBusyError, StorageError


def state_folder() -> Path:
    """Return the folder that holds the ledgers, the caps and the paid runs."""
    named = os.environ.get("QISKIT_QNN_HOME")
    with suppress(RuntimeError):
        # Older releases of platformdirs leave the ~ of an unknown home folder in the path.
        return (Path(named) if named else user_state_path("qiskit-qnn")).expanduser()
    raise StorageError(
        "There is no home folder in which to keep paid runs and spending. "
        "Set QISKIT_QNN_HOME to the full path of a folder that lasts."
    )


def runs_folder() -> Path:
    """Return the folder that holds the runs which name no ``checkpoint``."""
    return state_folder() / "runs"


def with_home(path: Path) -> Path:
    """Expand a leading ``~``. A name such as ``~draft.qnn`` is left as it is."""
    # Path.expanduser raises for a name that is no user's.
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def explained(verb: str, path: Path) -> Iterator[None]:
    """Turn an ``OSError`` into a ``StorageError`` that says "Can't VERB PATH", and why."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Can't {verb} {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a crash leaves either the old content or all of the new.

    A symbolic link stays, and its target is replaced. A file that is replaced keeps its
    permissions. What can't be replaced is written through: a FIFO, a device, or an open
    descriptor such as ``/dev/stdout``.
    """
    with explained("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        old, descriptor = _status(path), _descriptor(path)
        if descriptor is not None:
            with os.fdopen(os.dup(descriptor), "wb") as file:
                file.write(content)
        elif old and not stat.S_ISREG(old.st_mode):
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content, old)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut, as syncing a file does its content."""
    # Windows can't open a folder, and some file systems can't sync one.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_writable(path: Path) -> None:
    """Raise ``StorageError`` if ``path`` can't be written, so that no work is done in vain.

    Its folder must exist. Nothing is changed, and a FIFO isn't opened, which would end its reader.
    """
    with explained("write", path):
        old = _status(path)
        if old is None:
            # Only the file system knows which names it takes.
            _try_creating(path.resolve() if path.is_symlink() else path)
        elif _descriptor(path) is not None:
            return
        elif stat.S_ISDIR(old.st_mode) or stat.S_ISSOCK(old.st_mode):
            raise OSError("It is a folder or a socket")
        elif not os.access(path, os.W_OK):
            raise OSError(os.strerror(errno.EACCES))
        if old is None or stat.S_ISREG(old.st_mode):
            _try_creating(_draft_beside(path.resolve()))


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
    with explained("lock", path):
        try:
            held = FileLock(path).acquire(blocking=wait)
        except Timeout as error:
            raise RunBusyError(f"{path} is held by another process or thread.") from error
        except NotImplementedError as error:  # Some clusters' shared disks have no locks.
            raise OSError("its file system has no locks. Choose a folder on another") from error
    with held:
        yield


def _replace(target: Path, content: bytes, old: os.stat_result | None) -> None:
    """Write a draft beside the target, and then rename it to the target."""
    draft = _draft_beside(target)
    try:
        with draft.open("wb") as file:
            # Before the content, which may be private. Some file systems keep no permissions,
            # and only root may give a file to another user.
            if old and os.name == "posix":
                with suppress(OSError):
                    os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                with suppress(OSError):
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        sync_folder(target.parent)
    finally:
        draft.unlink(missing_ok=True)


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".{uuid.uuid4().hex}.tmp")


def _try_creating(path: Path) -> None:
    if not path.parent.is_dir():
        raise OSError(f"{str(path.parent)!r} is not a folder")
    path.touch(exist_ok=False)
    path.unlink()


def _status(path: Path) -> os.stat_result | None:
    """The status of what ``path`` leads to, or None if nothing is there."""
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _descriptor(path: Path) -> int | None:
    """The open descriptor that ``path`` stands for, if any.

    Where a shell has pointed it at a file, replacing that file would undo a ``>>``.
    """
    while not (path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve()):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)
