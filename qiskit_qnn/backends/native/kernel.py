"""What a processor must add to run the simulator: a kernel, which applies a schedule to states.

Everything above it is shared: the frame, the schedule, light cones, bins, terms and shots.
See ``cpu/`` and ``cuda/``, and the plain one in ``tests/backends/native/test_kernel.py``.
"""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.memory import AMPLITUDE_BYTES, Room, host_room
from qiskit_qnn.backends.native.schedule import Schedule, make_schedule, state_bits
from qiskit_qnn.backends.protocol import Shortcut
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.program import Program

#: So few qubits are always simulated whole.
NARROW_QUBITS = 8
#: Forward states wait for the pullback up to this size. Other rows are run again.
KEPT_BYTES = 32 << 20
#: A call of a kernel can't be interrupted, so callers give it about a second's work at most.
CALL_CYCLES = 1 << 30


class Kernel(ABC):
    """Runs one schedule on rows of angles. A subclass writes ``forward`` and ``backward``.

    States are the kernel's own affair: no caller sees their layout, or where they are held.
    A kernel must not change after it is made, because fits and threads share it.
    """

    amplitude_bytes = AMPLITUDE_BYTES
    #: Roughly how many CPU cores the processor is worth, if it isn't the CPU. Calls grow with it.
    cores = 1
    #: What each call of the kernel adds to a row's work, in the units of ``Schedule.cycles``.
    call_cycles = 0

    def __init__(self, schedule: Schedule, threads: int | None = None) -> None:
        self.schedule, self.threads = schedule, threads

    @classmethod
    def of(cls, program: Program, threads: int | None = None, *, outcomes: bool = False) -> Self:
        """Schedule a program for this kind of kernel. ``outcomes`` is as in ``make_schedule``."""
        block_bits = cls.block_bits(state_bits(program))
        return cls(make_schedule(program, block_bits, outcomes=outcomes), threads)

    @classmethod
    def block_bits(cls, n_bits: int) -> int:
        """Say how many of a state's bits one pass may mix. By default all, in a single pass."""
        return n_bits

    @classmethod
    def room(cls) -> Room:
        """Give the memory that one row may take."""
        return host_room()

    @abstractmethod
    def forward(self, angles: Floats, kept_rows: int = 0) -> tuple[Floats, Any]:
        """Run C-contiguous (rows, slots) angles, and give the (rows, values) in a new array.

        The second result is whatever ``backward`` can reuse for the first ``kept_rows``, or None.
        """

    @abstractmethod
    def backward(self, angles: Floats, cotangents: Floats, kept: Any = None) -> Floats:
        """Take (rows, values) derivatives by the values to (rows, slots) ones by the angles.

        Only the trainable columns need be right, and a loaded state's if it is differentiated, but
        all must be finite. ``kept`` comes from a ``forward`` that began with the same rows. It may
        be given again, so it must stay intact.
        """

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        """Give a faster path from features and weights for very small calls, if there is one."""
        return None


def fits(bits: int, vectors: int, kernel_type: type[Kernel] = Kernel) -> bool:
    """Whether so many vectors of 2**bits amplitudes fit in that kernel's memory."""
    return vectors * kernel_type.amplitude_bytes << bits <= kernel_type.room().n_bytes


def checked(array: Floats, rows: int, columns: int) -> Floats:
    """Give the array as contiguous doubles. Kernels read raw memory, so a wrong shape raises."""
    if array.shape != (rows, columns):
        raise ValueError(f"Expected an array of shape {(rows, columns)}, not {array.shape}.")
    return np.ascontiguousarray(array, np.float64)
