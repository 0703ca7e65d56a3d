"""The compiled entry points. All are made at the first use of any, so later runs make none."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
from numba import boolean, float64, int64

from qiskit_qnn.backends.native import affine, kernel, shots, tables
from qiskit_qnn.backends.native.jit import entry_point


class Kernels(NamedTuple):
    simulate: Callable[..., None]
    tally: Callable[..., None]
    to_angles: Callable[..., bool]
    to_gradient: Callable[..., None]


@cache
def kernels() -> Kernels:
    records = [numba.from_dtype(t)[::1] for t in (tables.PASS, tables.OPERATION, tables.TURN)]
    integers, doubles, matrix = int64[::1], float64[::1], float64[:, ::1]
    given: Any = matrix.copy(readonly=True)
    simulate = entry_point(
        kernel.simulate,
        *records,
        *(integers, given, given, matrix, matrix),
        *(int64, int64, int64, int64, integers, integers, boolean, doubles, doubles),
    )
    weights: Any = doubles.copy(readonly=True)
    return Kernels(
        simulate,
        entry_point(shots.tally, matrix, matrix, integers, integers, matrix),
        entry_point(affine.to_angles, int64[:, ::1], doubles, matrix, weights, matrix),
        entry_point(affine.to_gradient, int64[:, ::1], doubles, matrix, doubles, matrix),
    )
