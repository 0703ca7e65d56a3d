"""Writing a run's checkpoint often enough to lose little, and reading it back."""

import time
from dataclasses import replace

from qiskit_qnn.errors import StorageError
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.model_file import Saved, read_saved, write_saved
from qiskit_qnn.training.state import State

_SECONDS_BETWEEN = 2.0
_MOST_OF_THE_TIME = 0.02


def read_checkpoint(run: Run) -> Saved | None:
    """The run's checkpoint, or None if it has none yet."""
    if run.checkpoint is None or not run.checkpoint.exists():
        return None
    try:
        return read_saved(run.checkpoint)
    except StorageError as error:
        raise StorageError(
            f"{error} The run was not restarted: restore the file, or delete {run.folder} to "
            "begin again."
        ) from error


class CheckpointWriter:
    """Writes ``saved``, with the latest state, as a run's checkpoint, if the run is kept."""

    def __init__(self, run: Run, saved: Saved, every_step: bool) -> None:
        self._path, self._saved, self._every_step = run.checkpoint, saved, every_step
        self._due = 0.0

    def write(self, state: State, was_stopped: bool = False) -> None:
        if self._path:
            started = time.monotonic()
            fitted = replace(self._saved.fitted, state=state)
            changes = {"fitted": fitted, "was_stopped": was_stopped}
            write_saved(self._path, self._saved.model_copy(update=changes))
            took = time.monotonic() - started
            self._due = started + max(_SECONDS_BETWEEN, took / _MOST_OF_THE_TIME)

    def write_if_due(self, state: State) -> None:
        """Write the checkpoint if every step is kept, or if enough time has passed."""
        if self._every_step or time.monotonic() >= self._due:
            self.write(state)
