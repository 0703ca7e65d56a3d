"""What a paid call outside a fit keeps in its run's folder.

Until it has finished, that is the readout calibration from before it, which its jobs depend on.
After that it is only the result.
"""

import base64
import hashlib
import io
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Request, Samples, Usage
from qiskit_qnn.backends.shots import Spread, Tally
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.digests import stored_fields, stored_repr
from qiskit_qnn.errors import StorageError
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.folders import work_in
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, Journal

_MEMORY = "call.json"
_RESULT = "result.json"
#: An empty file that marks a call whose jobs shift one gate in each circuit.
SINGLE_SHIFTS = "single-shifts"
# A program's fields are left out of its hash while they have these values.
_UNUSED = {"trainable": (), "wires": (), "groups_shifts": True, "written": None, "bins": None}


def call_settings(backend: dict[str, Any], program: Program) -> dict[str, Any]:
    """Describe the settings that all the calls of one program on one backend share."""
    circuit = stored_repr(list(used_fields(program).items()))
    return settings_of(backend=backend, circuit=_hash(circuit.encode()))


def used_fields(program: Program) -> dict[str, Any]:
    """Give the fields that identify a program, without those that it leaves unused."""
    return dict(field for field in stored_fields(program).items() if field not in _UNUSED.items())


def describe_call(settings: dict[str, Any], angles: Floats, request: Request) -> Description:
    """Describe a call by its content: the shared settings, its angles and its shots."""
    sizes = {name: int(size) for name, size in stored_fields(request).items()}
    return Description("call", _hash(angles.tobytes()), settings | sizes)


def rounded(angles: Floats) -> Floats:
    """Drop the digits that another processor may round differently, and the sign of a zero."""
    return angles.round(6) + 0.0


class _Array(Record):
    shape: list[int]
    values: list[float]


class _StoredMemory(Document):
    """The arrays that an evaluator's ``remember`` gave, as a document."""

    FORMAT = "qiskit-qnn call"

    arrays: dict[str, _Array]

    @classmethod
    def of(cls, memory: dict[str, Floats]) -> Self:
        arrays = {
            k: _Array(shape=list(a.shape), values=a.ravel().tolist()) for k, a in memory.items()
        }
        return cls(arrays=arrays)

    def unpacked(self) -> dict[str, Floats]:
        return {name: np.reshape(array.values, array.shape) for name, array in self.arrays.items()}


def save_memory(folder: Path, memory: dict[str, Floats]) -> None:
    """Store the evaluator's state from before the call."""
    _StoredMemory.of(memory).write(folder / _MEMORY)


def load_memory(folder: Path) -> dict[str, Floats]:
    """Read the state that ``save_memory`` stored."""
    return _StoredMemory.read_required(folder / _MEMORY, DAMAGE_ADVICE).unpacked()


class CallResult(Document):
    """A finished call's samples, and the state of the evaluator on ``device`` after it."""

    FORMAT = "qiskit-qnn call result"

    rows: int
    #: Little-endian doubles, in base 64.
    means: str
    usage: Usage
    job_ids: tuple[str, ...]
    device: str
    memory: _StoredMemory
    #: The tallies and the spread, if the call kept its shots: NumPy's npz, in base 64.
    shots: str | None = None

    @classmethod
    def of(cls, samples: Samples, device: str, memory: dict[str, Floats]) -> Self:
        return cls(
            rows=len(samples.means),
            means=base64.b64encode(samples.means.astype("<f8").tobytes()).decode(),
            usage=Usage(**{k: np.asarray(v).item() for k, v in asdict(samples.usage).items()}),
            job_ids=samples.job_ids,
            device=device,
            memory=_StoredMemory.of(memory),
            shots=_packed_shots(samples),
        )

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        return cls.read(folder / _RESULT, DAMAGE_ADVICE)

    @property
    def samples(self) -> Samples:
        means = np.frombuffer(base64.b64decode(self.means), "<f8").reshape(self.rows, -1)
        kept = _unpacked_shots(self.shots) if self.shots else ((), None)
        return Samples(means.astype(float), self.usage, self.job_ids, *kept)

    def save(self, folder: Path) -> None:
        """Store the result, and remove the journal and the snapshot, which are now needless."""
        self.write(folder / _RESULT)
        for path in work_in(folder):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (_RESULT, SINGLE_SHIFTS):
                path.unlink(missing_ok=True)


def _packed_shots(samples: Samples) -> str | None:
    if samples.spread is None:
        return None
    outcomes, counts = zip(*samples.tallies, strict=True)
    np.savez_compressed(
        file := io.BytesIO(),
        ends=np.cumsum(list(map(len, counts))),
        outcomes=np.concatenate(outcomes),
        counts=np.concatenate(counts),
        **samples.spread._asdict(),
    )
    return base64.b64encode(file.getvalue()).decode()


def _unpacked_shots(text: str) -> tuple[list[Tally], Spread]:
    with np.load(io.BytesIO(base64.b64decode(text))) as arrays:
        by_row = (np.split(arrays[name], arrays["ends"][:-1]) for name in Tally._fields)
        return list(map(Tally, *by_row)), Spread(arrays["own"], arrays["shared"])


def holds_nothing(folder: Path) -> bool:
    """Whether a call that failed leaves neither a job nor a result to come back for."""
    journal = Journal(folder)
    if not journal.path.exists():
        return {path.name for path in work_in(folder)} <= {_MEMORY, SINGLE_SHIFTS}
    try:
        return all(record.state == "void" for record in journal.records())
    except StorageError:
        return False


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
