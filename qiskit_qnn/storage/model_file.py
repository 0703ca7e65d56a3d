"""What a model file holds. A checkpoint is the same file, written while training goes on.

The file's keys are the estimator's keywords and the fields of ``Fitted`` and its parts. To add one,
give it a default that means "as before", and raise ``FORMAT_VERSION`` if that version is released.
Older files then open as they are. Any other change also needs a step in ``migrations``.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from qiskit_qnn.circuits.aer_noise import as_plain
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import StorageError
from qiskit_qnn.planning.keywords import CODE_KEYWORDS, KEYWORDS, check_keywords, without_code
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage.archive import pack_archive, read_archive, write_archive
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.state import State, StepRecord

#: Converts a file's content from any format version to the current one. See ``migrations``.
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

_COUNTS = ("step", "shots")
# Checkpoints come at least this far apart, and take at most this share of a fit's time.
_SECONDS_BETWEEN, _MOST_OF_THE_TIME = 2.0, 0.02
#: What errors call the model file inside a pickle.
_IN_PICKLE = Path("<pickled model>")


class Saved(BaseModel):
    """A model file's content: the keywords, the fitted model and any preparation of raw tables."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    keywords: dict[str, Any]
    fitted: Fitted
    table: dict[str, Any] | None = None
    #: In a checkpoint, whether a callback stopped the fit at this step.
    was_stopped: bool = False


def write_saved(path: Path, saved: Saved) -> None:
    """Write a model file or a checkpoint."""
    write_archive(path, _content(saved))


def pack_saved(saved: Saved) -> bytes:
    """Give the bytes of a model file, for a pickle."""
    return pack_archive(_IN_PICKLE, _content(saved))


def read_saved(path: Path, upgrade: Upgrade) -> Saved:
    """Read a model file or a checkpoint of any format version, and check what it holds."""
    with read_archive(path) as stored:
        document = upgrade(stored)
        keywords = document["keywords"]
        if keywords["feature_range"] is not None:
            keywords["feature_range"] = tuple(keywords["feature_range"])
        if isinstance(keywords.get("class_weight"), list):
            keywords["class_weight"] = dict(keywords["class_weight"])
        # A file doesn't get to say where a later fit writes.
        keywords["checkpoint"] = None
        check_keywords(keywords)
        if unknown := keywords.keys() - KEYWORDS.keys():
            raise ValueError(f"unknown keyword {unknown.pop()!r}")
        return as_saved(document)


def unpack_fitted(packed: bytes, upgrade: Upgrade) -> Fitted:
    """Read the model in the bytes that ``pack_saved`` gave, in this release or an earlier one."""
    with read_archive(_IN_PICKLE, packed) as stored:
        return as_saved(upgrade(stored)).fitted


def as_saved(document: dict[str, Any]) -> Saved:
    """Build the model from a file's content in the current format, and check it."""
    state = document["fitted"]["state"]
    state["history"] = _records(state["history"])
    saved = Saved.model_validate(document)
    saved.fitted.check()
    return saved


def read_checkpoint(run: Run, upgrade: Upgrade) -> Saved | None:
    """Read the run's checkpoint, or give None if it has none yet."""
    if run.checkpoint is None or not run.checkpoint.exists():
        return None
    try:
        return read_saved(run.checkpoint, upgrade)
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

    def note(self, provenance: dict[str, Any]) -> None:
        """Put this record of the fit into the checkpoints from now on."""
        fitted = replace(self._saved.fitted, provenance=provenance)
        self._saved = self._saved.model_copy(update={"fitted": fitted})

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


def _content(saved: Saved) -> dict[str, Any]:
    state = saved.fitted.state
    by_name = state._asdict() | {"best": state.best._asdict(), "history": _columns(state.records)}
    return {
        "keywords": _storable(saved.keywords, state.seed),
        "fitted": {**vars(saved.fitted), "state": by_name},
        "table": saved.table,
        "was_stopped": saved.was_stopped,
    }


def _columns(records: list[StepRecord]) -> dict[str, Any]:
    """Turn a history into an array for each field. NaN stands for what wasn't measured."""
    rows: list[Any] = records
    columns: dict[str, Any] = {
        name: np.array([row[name] for row in rows], dtype=int if name in _COUNTS else float)
        for name in StepRecord.__annotations__
        if name != "job_id"
    }
    jobs = {str(place): row["job_id"] for place, row in enumerate(rows) if row["job_id"]}
    return {**columns, "job_id": jobs}


def _records(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Undo ``_columns``."""
    jobs = columns.pop("job_id")
    values = [
        [None if math.isnan(n) else n for n in column.tolist()] for column in columns.values()
    ]
    return [
        dict(zip(columns, row, strict=True), job_id=jobs.get(str(place)))
        for place, row in enumerate(zip(*values, strict=True))
    ]


def _storable(keywords: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Convert the keywords to forms that a file can hold. A generator becomes the fit's seed."""
    stored = {**keywords, "checkpoint": None, "backend": _storable_backend(keywords["backend"])}
    if isinstance(keywords["random_state"], np.random.RandomState | np.random.Generator):
        stored["random_state"] = seed
    if isinstance(keywords.get("class_weight"), Mapping):
        stored["class_weight"] = list(keywords["class_weight"].items())  # Keys needn't be text.
    if keywords["observables"] is not None:
        stored["observables"] = as_operators(keywords["observables"])
    checked = check_keywords(keywords)
    for name in keywords.keys() & {"input_params", "frozen", *CODE_KEYWORDS}:
        stored[name] = without_code(getattr(checked, name))
    if keywords["initial_weights"] is not None:
        stored["initial_weights"] = np.asarray(keywords["initial_weights"], dtype=float)
    return stored


def _storable_backend(backend: object) -> object:
    """Reduce the backend to a name or a simulator's settings, so that no account is written."""
    if backend is None or isinstance(backend, str):
        return backend
    try:
        return _simulator_settings(backend)
    except TypeError:  # It is no simulator, or its noise can't be stored.
        if isinstance(backend, Mapping):
            is_simulator = backend.get("kind") in ("aer", "native")
            return "a simulator with noise" if is_simulator else backend.get("kind")
        return getattr(backend, "name", "unnamed")


def _simulator_settings(value: Any) -> Any:
    """Convert a simulator or its dict, with its noise, to what a file holds. Else ``TypeError``."""
    if value is None or isinstance(value, str | int | float | np.generic):
        return value
    if isinstance(value, list | tuple | set | range | np.ndarray):
        return [_simulator_settings(item) for item in value]
    if isinstance(value, Mapping) and value.get("kind") != "ibm":
        return {key: _simulator_settings(item) for key, item in value.items()}
    from qiskit_aer import AerSimulator
    from qiskit_aer.noise import NoiseModel

    if isinstance(value, NoiseModel):
        return {"@noise": as_plain(value)}
    # One that has a device's couplers is more than its options.
    if type(value) is AerSimulator and value.options.noise_model and not value.coupling_map:
        noise = _simulator_settings(value.options.noise_model)
        return {"@simulator": value.options.method, "noise_model": noise}
    raise TypeError
