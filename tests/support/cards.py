"""Stand-ins for a GPU. Only CuPy is replaced, so all of our own code runs as it does on one."""

import importlib.util
import sys
import threading
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest

from qiskit_qnn.backends.native import backend
from qiskit_qnn.backends.native.cuda import card
from qiskit_qnn.backends.native.cuda.tables import Shape
from qiskit_qnn.errors import ConfigError

#: Four threads, in two warps, hold a block of five bits.
TINY = Shape(block_bits=5, warp_bits=1, low_bits=1, bank_bits=2)


@cache
def has_gpu():
    try:
        card.current_card()
    except ConfigError:
        return False
    return True


needs_the_extra = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="`make gpu` installs numba-cuda"
)
needs_a_gpu = pytest.mark.skipif(not has_gpu(), reason="There is no GPU.")


@pytest.fixture
def any_card(monkeypatch):
    """Use the GPU if there is one, and otherwise simulate one and give its ``FakeCupy``."""
    pytest.importorskip("numba_cuda")
    with nullcontext() if has_gpu() else simulated_card(monkeypatch) as cupy:
        yield cupy


class CardArray(np.lib.mixins.NDArrayOperatorsMixin):
    """As strict as CuPy's array: it neither turns into one of NumPy's nor mixes with one."""

    def __init__(self, array):
        self.held = array

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *given, **keywords):
        return on_card(getattr(ufunc, method), *given, **keywords)

    def __array_function__(self, function, types, given, keywords):
        assert function in (np.where, np.concatenate), function
        return on_card(function, *given, **keywords)

    def __getattr__(self, name):
        if name in ("shape", "size", "ndim", "dtype"):
            return getattr(self.held, name)
        if name in ("all", "astype", "copy", "repeat", "reshape", "sum", "take", "view"):
            return partial(on_card, getattr(self.held, name))
        raise AttributeError(name)

    def __getitem__(self, key):
        return on_card(self.held.__getitem__, key)

    def __setitem__(self, key, value):
        on_card(self.held.__setitem__, key, value)

    def __len__(self):
        return len(self.held)

    def __bool__(self):
        return bool(self.held)

    def __dlpack__(self, **keywords):
        return self.held.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.held.__dlpack_device__()


def on_card(function, *given, **keywords):
    def held(value):
        assert not isinstance(value, np.ndarray), "An array was left on the host."
        if isinstance(value, list | tuple):
            return type(value)(map(held, value))
        return value.held if isinstance(value, CardArray) else value

    result = function(*held(given), **{key: held(value) for key, value in keywords.items()})
    return None if result is None else CardArray(np.asarray(result))


class FakeCupy:
    """The part of CuPy that we use. ``run`` takes a launch, and ``copied`` counts the numbers."""

    def __init__(self, run, n_bytes):
        self.run, self.copied, self.launches = run, 0, 0
        device = nullcontext()
        device.compute_capability, device.mem_info = "90", (n_bytes, n_bytes)
        self.cuda = SimpleNamespace(
            Device=lambda number=None: device, runtime=SimpleNamespace(getDevice=lambda: 0)
        )
        self.zeros, self.concatenate = partial(on_card, np.zeros), partial(on_card, np.concatenate)

    def empty(self, shape, dtype=float):
        return CardArray(np.full(shape, np.nan, dtype))  # Reading it unwritten spoils a result.

    def asarray(self, array, order, blocking):
        self.copied += array.size
        return CardArray(np.array(array, order=order))

    def asnumpy(self, array):
        self.copied += array.size
        return array.held.copy()

    def from_dlpack(self, tensor):
        return CardArray(np.from_dlpack(tensor))

    def RawModule(self, path):
        return SimpleNamespace(get_function=lambda name: partial(self._launch, path))

    def _launch(self, path, grid, block, arguments):
        assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
        self.launches += 1
        given = [int(a) if type(a) is np.int64 else Pointer(a.held) for a in arguments]
        self.run(path, grid, block, given)


class Pointer:
    """An array as a kernel sees it: flat, and with no negative indices."""

    def __init__(self, array):
        assert array.flags.c_contiguous
        self.flat = array.reshape(-1)

    def __getitem__(self, index):
        assert index >= 0
        return self.flat[index]

    def __setitem__(self, index, value):
        assert index >= 0
        self.flat[index] = value


@contextmanager
def fake_card(monkeypatch, run, n_bytes=80 << 30):
    has_gpu()  # It remembers the true answer.
    cupy = FakeCupy(run, n_bytes)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    # Evaluators are shared, and their tables are made for one shape of block.
    caches = card._card, backend._compile_exact
    for cached in caches:
        cached.cache_clear()
    try:
        yield cupy
    finally:
        for cached in caches:
            cached.cache_clear()


@contextmanager
def simulated_card(monkeypatch, n_bytes=80 << 30):
    """Run the kernels in Numba's CUDA simulator, which has a Python thread for each of CUDA's."""
    from numba.cuda.simulator.kernel import FakeCUDAKernel
    from numba.cuda.simulator.kernelapi import FakeCUDAModule

    from qiskit_qnn.backends.native.cuda import sweeps
    from qiskit_qnn.backends.native.cuda.kernel import CudaKernel, SingleCudaKernel

    for name, function in vars(sweeps).items():
        if hasattr(function, "py_func"):
            monkeypatch.setattr(sweeps, name, function.py_func)
    monkeypatch.setattr(FakeCUDAModule, "shfl_xor_sync", _shuffle, raising=False)
    monkeypatch.setattr(CudaKernel, "shape", TINY)
    monkeypatch.setattr(SingleCudaKernel, "shape", TINY._replace(low_bits=2))
    monkeypatch.setattr(card, "_THREADS", 3)
    monkeypatch.setattr(card, "_cached_cubin", lambda kernel, *_: kernel)

    def run(kernel, grid, block, arguments):
        FakeCUDAKernel(kernel, device=False)[grid, block](*arguments)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # The simulator spins at every barrier until its turn ends.
    try:
        with fake_card(monkeypatch, run, n_bytes) as cupy:
            yield cupy
    finally:
        sys.setswitchinterval(interval)


def _shuffle(self, mask, value, gap):
    """The simulator lacks shuffles. This one needs all threads to take part, as ours do."""
    me, offered = threading.current_thread().thread_id, vars(self).setdefault("offered", {})
    assert gap < 1 << TINY.warp_bits
    offered[me] = value
    self.syncthreads()
    taken = offered[me ^ gap]
    self.syncthreads()
    return taken
