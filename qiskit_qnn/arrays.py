"""The array types that pass between modules, and a matrix product that stays on one core."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


# BLAS starts threads for more multiplications than this. They then spin for milliseconds, and
# halve the speed of the simulation that follows.
_SINGLE_THREADED = 2**18


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def product(left: Floats, right: Floats) -> Floats:
    """``left @ right``, on one thread."""
    if left.size * right.shape[-1] <= _SINGLE_THREADED:
        return left @ right
    with _blas().limit(limits=1):
        return left @ right
