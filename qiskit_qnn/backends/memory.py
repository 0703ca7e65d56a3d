"""Refusing a simulation that can't fit, before anything is allocated."""

import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from qiskit_qnn.errors import TooWideError

#: A complex number in double precision.
AMPLITUDE_BYTES = 16

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


@cache
def usable_bytes() -> int:
    """Give the memory that a simulation may use: half of the machine's or the container's."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # No container, or one whose limit is "max".
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return total // 2


class Room(NamedTuple):
    """The memory that a simulation may use, and the words that say whose it is."""

    n_bytes: int
    whose: str


def host_room() -> Room:
    return Room(usable_bytes(), "half of this machine's")


def require_memory(
    needed: int, n_qubits: int, backend: str, cause: str = "", room: Room | None = None
) -> None:
    """Raise ``TooWideError`` if simulating one row takes more than the room, by default the host's.

    ``cause`` is a sentence or two for the message, on why so many qubits are simulated together.
    """
    room = room or host_room()
    if needed > room.n_bytes:
        raise TooWideError(
            f"Simulating {n_qubits} qubits on {backend!r} needs {_size(needed)} of memory, and "
            f"{_size(room.n_bytes)} ({room.whose}) can be used. "
            f"{cause + ' Or use' if cause else 'Use'} fewer qubits: "
            "encoding='reuploading' takes any number of features on a few, while "
            "encoding='angle' needs fewer features, for instance from PCA."
        )


def _size(n_bytes: int) -> str:
    power = int(math.log2(n_bytes)) // 10
    if power >= len(_UNITS):
        return f"2^{math.log2(n_bytes):.0f} bytes"
    return f"{n_bytes / 1024**power:.4g} {_UNITS[power]}"
