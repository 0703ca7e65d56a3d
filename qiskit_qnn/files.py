"""Where lasting state lives, and how it is written so that a crash can't tear it."""

import os
import uuid
from pathlib import Path

from platformdirs import user_state_path

from qiskit_qnn.errors import StorageError


def state_folder() -> Path:
    """The home of the ledgers, and of runs that name no ``checkpoint``."""
    home = os.environ.get("QISKIT_QNN_HOME")
    return Path(home).expanduser() if home else user_state_path("qiskit-qnn")


def runs_folder() -> Path:
    """The default parent of the runs' own folders."""
    return state_folder() / "runs"


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, whatever happens meanwhile."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Can't write {path}: {error.strerror or error}.") from error
