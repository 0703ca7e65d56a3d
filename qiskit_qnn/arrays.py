"""The array types that pass between modules, and the matrix products that they share."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Floats = NDArray[np.float64]
Complexes = NDArray[np.complex128]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


# BLAS starts threads for more multiplications than this. They then spin for milliseconds, and
# halve the speed of the simulation that follows.
_SINGLE_THREADED = 2**18


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def as_reals(table: NDArray[Any]) -> NDArray[Any]:
    """Give each complex column as two, its real and its imaginary part. A real table is kept."""
    return np.ascontiguousarray(table, complex).view(float) if np.iscomplexobj(table) else table


def one_thread() -> AbstractContextManager[object]:
    """Keep BLAS on one thread, where it also rounds the same way on any number of cores."""
    limiter: AbstractContextManager[object] = _blas().limit(limits=1)
    return limiter


def matvec(matrices: Floats, vectors: Floats) -> Floats:
    """Multiply each matrix by its vector, as ``np.matvec`` does from NumPy 2.2."""
    return (matrices @ vectors[..., None])[..., 0]


def vecmat(vectors: Floats, matrices: Floats) -> Floats:
    """Multiply each vector by its matrix, as ``np.vecmat`` does from NumPy 2.2."""
    return (vectors[..., None, :] @ matrices)[..., 0, :]


def product(left: Floats, right: Floats) -> Floats:
    """``left @ right``, on one thread."""
    if left.size * right.shape[-1] <= _SINGLE_THREADED:
        return left @ right
    with one_thread():
        return left @ right
