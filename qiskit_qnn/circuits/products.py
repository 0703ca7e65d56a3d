"""Matrix products that leave the other cores to the simulators."""

from functools import cache

from threadpoolctl import ThreadpoolController

from qiskit_qnn.arrays import Floats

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
