"""Resuming the paid calls that release 0.1 left unfinished. Nothing else knows its layout.

It kept an IBM call in ``call-SETTING-CONTENT-RANDOM``, and a provider's latest step in
``results.json``. The hashes here are frozen: any change loses that release's calls.
"""

import hashlib
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import Field

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.paid.calls import call_settings, describe_call, mark_single_shifts
from qiskit_qnn.backends.paid.service import Outcomes, outcomes_path
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.digests import STORED_FORMS
from qiskit_qnn.errors import RunBusyError
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.adoption import adopt
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.folders import names_under
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal

# What that release's ``repr`` showed, in its order.
_IBM_DEFAULTS = {
    "shots": None,
    "max_copies": None,
    "readout_correction": True,
    "kind": "ibm",
    "device": "least_busy",
}
_FIELDS = {
    "Program": ("n_qubits", "gates", "terms", "trainable", "wires"),
    "Rotation": ("axis", "qubit", "slot"),
    "Fixed": ("qubit", "theta", "phi", "lam"),
    "Entangler": ("name", "control", "target"),
    "Request": ("rows", "gradient_rows", "shots", "output_shots"),
}


def released_calls(backend: dict[str, Any], program: Program) -> dict[Path, dict[str, Any]]:
    """Find that release's unfinished calls of this program, each with its backend's identity."""
    if backend["kind"] != "ibm" or backend.keys() - _IBM_DEFAULTS.keys():
        return {}
    found, root = {}, runs_folder()
    # An entry that names a device may be going on with a call that began under least_busy.
    under_least_busy = {key: value for key, value in backend.items() if key != "device"}
    with suppress(_NotReleasedError):
        program_text = _released_repr(program)
        for identity in (backend, under_least_busy):
            setting = f"({_IBM_DEFAULTS | identity!r}, {program_text})"
            for name in names_under(root, f"call-{_hash(setting.encode())}-"):
                if (root / name / "call.json").exists():
                    found[root / name] = identity
    return found


def adopt_released_calls(
    backend: dict[str, Any], program: Program, angles: Floats, request: Request
) -> None:
    """Convert that release's folders for this very call into runs that can be resumed."""
    for folder, identity in released_calls(backend, program).items():
        sizes = tuple(int(getattr(request, name)) for name in _FIELDS["Request"])
        if folder.name.split("-")[2] == _hash(repr(sizes).encode() + angles.tobytes()):
            description = describe_call(call_settings(identity, program), angles, request)
            if request.gradient_rows:
                mark_single_shifts(folder)  # That release shifted one gate in each circuit.
            # The same call in a live process is a call of its own.
            with suppress(RunBusyError):
                adopt(
                    description,
                    folder.parent,
                    seed=0,
                    folder=folder,
                    seed_was_given=False,
                    checkpoint=None,
                )


class _LatestCall(Document):
    """A step's outcomes by ``PART-DIGEST``. A job that was sent and not answered has none."""

    FORMAT = "qiskit-qnn results"

    key: str
    #: The shots of the jobs that were answered.
    shots: int = 0
    bits: dict[str, str | None] = Field(default_factory=dict)


def released_shots(folder: Path) -> int:
    """Count the shots in a provider's ``results.json``, which are already paid for."""
    call = _LatestCall.read(folder / "results.json", DAMAGE_ADVICE)
    return call.shots if call else 0


def journal_released_results(journal: Journal, device: str, ledger: str) -> None:
    """Move a provider's ``results.json`` into the journal. It is safe to be killed meanwhile."""
    path = journal.folder / "results.json"
    call = _LatestCall.read(path, DAMAGE_ADVICE)
    if call is None:
        return
    answered = sum(bits is not None for bits in call.bits.values())
    records = []
    for name, bits in call.bits.items():
        part, digest = name.split("-")
        record = JobRecord(
            tag=f"qiskit-qnn-{part}-{digest[:24]}",
            key=call.key,
            part=int(part),
            digest=digest,
            device=device,
            estimate=0 if bits is None else call.shots / answered,
            state="open" if bits is None else "done",
            sends=1,
            ledger=ledger,
            instance="",
        )
        if bits is not None:
            Outcomes(bits=bits).write(outcomes_path(journal.folder, record.tag))
        records.append(record)
    journal.write(*records)
    path.unlink()


class _NotReleasedError(Exception):
    """The value uses something that release didn't have."""


def _released_repr(value: Any) -> str:
    """Rebuild the ``repr`` that a value had in that release."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_released_repr, value))}{',' * (len(value) == 1)})"
    if type(value) not in STORED_FORMS:
        return repr(value)
    kind = str(STORED_FORMS[type(value)].name)
    known = _FIELDS.get(kind, ())
    if not known or any(
        f.compare and f.name not in known and getattr(value, f.name) != f.default
        for f in fields(value)
    ):
        raise _NotReleasedError
    return f"{kind}({', '.join(f'{n}={_released_repr(getattr(value, n))}' for n in known)})"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
