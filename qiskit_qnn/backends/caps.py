"""The cap of an IBM entry, which follows the entry's ledger from folder to folder.

One ledger serves every working folder, but each folder may have its own backends.toml, or none. So
the cap that a user's file last set is stored, and no other entry of that name can pass it. It rises
when that file is changed, or when a file that was saved since gives a higher one.
"""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

from pydantic import NonNegativeFloat

from qiskit_qnn.backends.config import BUILT_IN, load_config
from qiskit_qnn.files import state_folder
from qiskit_qnn.runs.documents import Document

_ADVICE = "Delete it, and set max_qpu_seconds in backends.toml again."


class _StatedCap(Document):
    """A cap, the user's file that set it, and when that file was saved (Unix time)."""

    FORMAT = "qiskit-qnn cap"

    seconds: NonNegativeFloat
    file: str
    saved: float

    @classmethod
    def in_file(cls, file: str, name: str) -> Self | None:
        """Give the cap that a user's file sets for this entry, if it is there and sets one."""
        path = Path(file)
        with suppress(OSError, ValueError, LookupError, TypeError):
            if not path.samefile(BUILT_IN):
                entry = tomllib.loads(path.read_text(encoding="utf-8-sig"))["backends"][name]
                return cls(seconds=entry["max_qpu_seconds"], file=file, saved=path.stat().st_mtime)
        return None


def cap_in_force(name: str, seconds: float) -> tuple[float, str]:
    """Give the cap that holds for an entry whose own is ``seconds``, and the file that sets it.

    A cap that the current backends.toml has newly set is stored.
    """
    path = state_folder() / "caps" / f"{quote(name, safe='')}.json"
    stored = _StatedCap.read(path, _ADVICE)
    cap = stored and (_StatedCap.in_file(stored.file, name) or stored)
    here = _StatedCap.in_file(load_config().source, name)
    if here and (cap is None or here.seconds < cap.seconds or here.saved > cap.saved):
        cap = here
    if cap and cap != stored:
        cap.write(path)
    return (cap.seconds, cap.file) if cap and cap.seconds <= seconds else (seconds, "backends.toml")
