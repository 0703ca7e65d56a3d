"""Writing a run's checkpoint often enough to lose little, and reading it back."""

import time
from collections.abc import Callable
from pathlib import Path

from qiskit_qnn.errors import StorageError
from qiskit_qnn.runs.run import CHECKPOINT
from qiskit_qnn.storage.model_file import Saved, read_saved, write_saved
from qiskit_qnn.training.fitted import Fitted

_SECONDS_BETWEEN = 2.0
_MOST_OF_THE_TIME = 0.02


def read_checkpoint(folder: Path | None) -> Fitted | None:
    if folder is None or not (folder / CHECKPOINT).exists():
        return None
    try:
        return read_saved(folder / CHECKPOINT).fitted
    except StorageError as error:
        raise StorageError(
            f"{error} The run was not restarted: restore the file, or delete {folder} to begin "
            "again."
        ) from error


class Checkpoints:
    """Without a folder, nothing is written."""

    def __init__(
        self, folder: Path | None, to_saved: Callable[[Fitted], Saved], every_step: bool
    ) -> None:
        self._folder, self._to_saved, self._every_step = folder, to_saved, every_step
        self._due = 0.0

    def write(self, fitted: Fitted) -> None:
        if self._folder:
            started = time.monotonic()
            write_saved(self._folder / CHECKPOINT, self._to_saved(fitted))
            took = time.monotonic() - started
            self._due = started + max(_SECONDS_BETWEEN, took / _MOST_OF_THE_TIME)

    def write_if_due(self, so_far: Callable[[], Fitted]) -> None:
        if self._folder and (self._every_step or time.monotonic() >= self._due):
            self.write(so_far())
