"""The simulator's compiled entry points. Each is compiled, or loaded, when it is first used."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numba
from numba import boolean, float64, int64

from qiskit_qnn.backends.native import affine, kernel, shots, tables
from qiskit_qnn.backends.native.jit import entry_point

_INTEGERS, _PLACES = int64[::1], int64[:, ::1]
_DOUBLES: Any = float64[::1]
_MATRIX: Any = float64[:, ::1]
_GIVEN = _MATRIX.copy(readonly=True)

SIMULATE_TYPES = (
    *(numba.from_dtype(table)[::1] for table in (tables.PASS, tables.OPERATION, tables.TURN)),
    *(_INTEGERS, _GIVEN, _GIVEN, _MATRIX, _MATRIX),
    *(int64, int64, int64, int64, _INTEGERS, _INTEGERS, boolean, _DOUBLES, _DOUBLES),
)


class Kernels:
    @cached_property
    def simulate(self) -> Callable[..., None]:
        return entry_point(kernel.simulate, *SIMULATE_TYPES)

    @cached_property
    def tally(self) -> Callable[..., None]:
        return entry_point(shots.tally, _MATRIX, _MATRIX, _INTEGERS, _INTEGERS, _MATRIX)

    @cached_property
    def to_angles(self) -> Callable[..., bool]:
        weights = _DOUBLES.copy(readonly=True)
        return entry_point(affine.to_angles, _PLACES, _DOUBLES, _MATRIX, weights, _MATRIX)

    @cached_property
    def to_gradient(self) -> Callable[..., None]:
        return entry_point(affine.to_gradient, _PLACES, _DOUBLES, _MATRIX, _DOUBLES, _MATRIX)


@cache
def kernels() -> Kernels:
    return Kernels()
