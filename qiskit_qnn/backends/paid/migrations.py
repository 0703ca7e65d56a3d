"""Resuming the calls outside a fit that earlier releases left.

Release 0.1 kept each in a folder called ``call-SETTING-CONTENT-RANDOM``. Such a folder is found
only from the call's program, so it is converted here, when the call is made. The hashes are frozen:
any change loses that release's calls.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.paid.calls import SINGLE_SHIFTS, call_settings, describe_call, used_fields
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.digests import stored_fields, stored_repr
from qiskit_qnn.errors import RunBusyError
from qiskit_qnn.files import runs_folder, state_folder, write_atomically
from qiskit_qnn.runs.adoption import adopt
from qiskit_qnn.runs.folders import family_name, names_under
from qiskit_qnn.runs.repeats import Claims

_OLD_CALL_FOLDER = re.compile("call-[0-9a-f]{10}-.*")
# What that release's ``repr`` showed, in its order.
_PROGRAM_FIELDS = ("n_qubits", "gates", "terms", "trainable", "wires")
_IBM_DEFAULTS = {
    "shots": None,
    "max_copies": None,
    "readout_correction": True,
    "kind": "ibm",
    "device": "least_busy",
}


def released_calls(backend: dict[str, Any], program: Program) -> dict[Path, dict[str, Any]]:
    """Find that release's unfinished calls of this program, each with its backend's identity."""
    root = runs_folder()
    names = list(filter(_OLD_CALL_FOLDER.fullmatch, names_under(root, "call-")))
    if not names or backend["kind"] != "ibm":
        return {}
    if backend.keys() - _IBM_DEFAULTS.keys() or used_fields(program).keys() - _PROGRAM_FIELDS:
        return {}  # That release had no such setting.
    fields = ", ".join(f"{name}={stored_repr(getattr(program, name))}" for name in _PROGRAM_FIELDS)
    # An entry that names a device may be going on with a call that began under least_busy.
    under_least_busy = {key: value for key, value in backend.items() if key != "device"}
    found = {}
    for identity in (backend, under_least_busy):
        setting = _hash(f"({_IBM_DEFAULTS | identity!r}, Program({fields}))".encode())
        for name in names:
            if name.split("-")[1] == setting and (root / name / "call.json").exists():
                found[root / name] = identity
    return found


def adopt_released_calls(
    backend: dict[str, Any], program: Program, angles: Floats, request: Request
) -> None:
    """Convert that release's folders for this very call into runs that can be resumed."""
    for folder, identity in released_calls(backend, program).items():
        sizes = tuple(map(int, stored_fields(request).values()))
        if folder.name.split("-")[2] != _hash(repr(sizes).encode() + angles.tobytes()):
            continue
        if request.gradient_rows:
            write_atomically(folder / SINGLE_SHIFTS, b"")
        run = describe_call(call_settings(identity, program), angles, request)
        with suppress(RunBusyError):  # The same call in a live process is a call of its own.
            adopt(run, folder.parent, seed=0, folder=folder, seed_was_given=False, checkpoint=None)


def is_stored_unrounded(settings: dict[str, Any], angles: Floats, request: Request) -> bool:
    """Whether a call waits under the hash of its exact angles, as releases up to 0.2 named it."""
    names = names_under(runs_folder(), family_name(describe_call(settings, angles, request)))
    return bool(names) and not all(map(Claims(state_folder()).is_bound, names))


def program_as_sent(folder: Path, program: Program) -> Program:
    """Give the program as this call's jobs hold it: release 0.1 shifted one gate at a time."""
    return replace(program, groups_shifts=False) if (folder / SINGLE_SHIFTS).exists() else program


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
