"""The folders of runs: their names, and the ``run.json`` that says what each one is.

A folder is called ``KIND-ROWS-ID``, so that runs are found without reading any file. Work that may
be repeated gets ``-1``, ``-2`` and so on after that.
"""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import NonNegativeInt

from qiskit_qnn.errors import RunBusyError, StorageError
from qiskit_qnn.files import explained, locked
from qiskit_qnn.runs.documents import Document, missing
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.journal import DAMAGE_ADVICE

CHECKPOINT = "checkpoint.qnn"
#: How long a paid result is kept after the program that bought it has ended well.
DAYS_KEPT = 30
_RECORD = "run.json"
_LOCK = "run.lock"


class RunRecord(Document):
    """The content of ``run.json``."""

    FORMAT = "qiskit-qnn run"

    kind: str
    rows: str
    settings: dict[str, Any]
    seed: NonNegativeInt
    finished: bool = False
    #: The paid devices that the run, or the runs inside it, have sent jobs to.
    devices: tuple[str, ...] = ()

    @classmethod
    def of(cls, description: Description, seed: int) -> Self:
        """Make the record of a run that has yet to begin."""
        settings = dict(description.settings)
        return cls(kind=description.kind, rows=description.rows, settings=settings, seed=seed)

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Read the folder's record, or give None if it has none."""
        return cls.read(folder / _RECORD, DAMAGE_ADVICE)

    @property
    def description(self) -> Description:
        return Description(self.kind, self.rows, self.settings)

    def save(self, folder: Path) -> None:
        self.write(folder / _RECORD)


class ListedRun(NamedTuple):
    """A run that was found on disk.

    ``changed`` is in seconds since the epoch. ``finished`` is None if the folder has no readable
    ``run.json``, in which case only its checkpoint can tell.
    """

    folder: Path
    kind: str
    finished: bool | None
    changed: float


def list_runs(root: Path) -> list[ListedRun]:
    """List the runs under ``root``, from the least to the most recently changed."""
    found = []
    for name in names_under(root):
        folder = root / name
        # A run may be removed while we look.
        with suppress(FileNotFoundError, NotADirectoryError):
            files = {path.name: path.stat().st_mtime for path in folder.glob("[!.]*")}
            if files.keys() & {_RECORD, CHECKPOINT, "journal.json"}:
                files.pop(_LOCK, None)
                record = readable_record(folder)
                kind = record.kind if record else "call" if name.startswith("call-") else "fit"
                finished = record.finished if record else None
                found.append(ListedRun(folder, kind, finished, max(files.values())))
    return sorted(found, key=lambda run: run.changed)


def family_name(description: Description) -> str:
    """Give the prefix that the folder names of all runs of this kind on these rows share."""
    return f"{description.kind}-{hashlib.sha256(description.rows.encode()).hexdigest()[:6]}-"


def folder_name(description: Description) -> str:
    """Give the name of a run's folder, without the number that a repeated run gets."""
    return family_name(description) + description.id


def names_under(root: Path, prefix: str = "") -> list[str]:
    """List the names in ``root`` that have this prefix, with numbered ones in numerical order."""
    names = []
    with explained("read", root), suppress(FileNotFoundError):
        names = os.listdir(root)  # noqa: PTH208 (strings are much faster than paths here)
    chosen = [name for name in names if name.startswith(prefix) and not name.startswith(".")]
    return sorted(chosen, key=lambda name: (len(name), name))


def next_numbered(root: Path, description: Description) -> Path:
    """Choose an unused numbered folder for one more run of this description."""
    prefix = f"{folder_name(description)}-"
    suffixes = (name.removeprefix(prefix) for name in names_under(root, prefix))
    return root / f"{prefix}{max(map(int, filter(str.isdigit, suffixes)), default=0) + 1}"


def readable_record(folder: Path) -> RunRecord | None:
    """Read another run's record. Give None if it is damaged, since that needn't stop our run."""
    with suppress(StorageError):
        return RunRecord.in_folder(folder)
    return None


def is_finished(folder: Path) -> bool:
    """Whether the folder's record says that its run has finished."""
    record = readable_record(folder)
    return record is not None and record.finished


def work_in(folder: Path) -> list[Path]:
    """List all that a run's folder holds besides the record and the lock."""
    return [folder / name for name in names_under(folder) if name not in (_RECORD, _LOCK)]


def require_record(folder: Path) -> None:
    """Raise ``StorageError`` if a folder holds work but has lost the record with its seed."""
    if work_in(folder) and not (folder / _RECORD).exists():
        raise missing(folder / _RECORD, DAMAGE_ADVICE)


def busy_error(folder: Path) -> RunBusyError:
    """Make the error for a run that another process has locked."""
    return RunBusyError(f"Another process is using the run in {folder}. Wait for it, or stop it.")


@contextmanager
def locked_run(folder: Path) -> Iterator[None]:
    """Lock a run's folder against every other process and thread, or raise ``RunBusyError``."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / _LOCK, wait=False))
        except RunBusyError:
            raise busy_error(folder) from None
        yield


def remove(folder: Path) -> None:
    """Remove a run that we have locked. It is renamed first, so a crash leaves no partial run."""
    with suppress(OSError):
        folder = folder.rename(folder.with_name(f".{uuid.uuid4().hex}.tmp"))
    shutil.rmtree(folder, ignore_errors=True)


def set_aside(runs: list[Path], root: Path) -> None:
    """Move finished runs to ``root`` under unique names, and remove those past ``DAYS_KEPT``."""
    for folder in runs:
        # A run that can't be moved stays where it is, and is reused.
        with suppress(OSError):
            root.mkdir(exist_ok=True)
            os.utime(folder)
            folder.rename(root / f"{folder.name}-{uuid.uuid4().hex[:6]}")
    for name in names_under(root):
        with suppress(OSError):
            if time.time() - (root / name).stat().st_mtime > DAYS_KEPT * 86_400:
                remove(root / name)


def remove_if_idle(folder: Path) -> bool:
    """Remove a run unless a process has locked it, and say whether it was removed."""
    with suppress(RunBusyError), locked_run(folder):
        remove(folder)
        return True
    return False
