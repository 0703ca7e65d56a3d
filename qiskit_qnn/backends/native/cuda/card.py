"""The only code that touches a GPU: finding it, copying arrays, compiling and launching.

All work goes to CuPy's current device and stream. Numba only compiles, which needs no GPU.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.files import write_atomically

#: One of CuPy's arrays.
CardArray = Any

_ENTRY = "kernel"
_THREADS = 128
# The most threads in a thread block, and how many blocks fit in a multiprocessor's shared memory.
# The compiler limits each thread's registers so that those blocks can all run at once.
_BOUNDS = _THREADS, 6
_OR_THE_CPU = "Or simulate on the CPU, with backend={'kind': 'native', 'processor': 'cpu'}."


class Table:
    """An array that never changes. It is copied to a card when a kernel first reads it there."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self._copies = array, dict[Card, CardArray]()

    def on(self, card: "Card") -> CardArray:
        if card not in self._copies:
            self._copies[card] = card.upload(self._array)
        return self._copies[card]


class Card:
    """One GPU. ``xp`` is CuPy."""

    def __init__(self, xp: Any) -> None:
        self.xp, device = xp, xp.cuda.Device()
        self.capability = divmod(int(device.compute_capability), 10)
        #: All of its memory. Chunks sized by the free memory would differ from run to run.
        self.n_bytes = int(device.mem_info[1])
        self._loaded: dict[tuple[object, ...], Callable[..., None]] = {}

    def upload(self, array: NDArray[Any]) -> CardArray:
        return self.xp.asarray(array, order="C", blocking=True)

    def download(self, array: CardArray) -> NDArray[Any]:
        return self.xp.asnumpy(array)  # type: ignore[no-any-return]

    def launch(
        self, kernel: Callable[..., None], count: int, *arguments: Any, threads: int = _THREADS
    ) -> None:
        """Start at least ``count`` threads, on integers, tables and C-contiguous arrays."""
        if not count:
            return
        given = [a.on(self) if isinstance(a, Table) else a for a in arguments]
        # CuPy passes an array as its address, and a NumPy number as it is.
        given = [np.int64(a) if isinstance(a, int | np.integer) else a for a in given]
        dtypes = tuple(None if isinstance(a, np.int64) else a.dtype for a in given)
        if (kernel, dtypes) not in self._loaded:
            module = self.xp.RawModule(path=_cached_cubin(kernel, dtypes, self.capability))
            self._loaded[kernel, dtypes] = module.get_function(_ENTRY)
        self._loaded[kernel, dtypes]((-(-count // threads),), (threads,), tuple(given))


def current_card() -> Card:
    """Give the GPU in use, or raise a ``ConfigError`` that says what is missing."""
    try:
        import cupy
        import numba_cuda  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            "Simulating on a GPU needs the extra 'gpu': pip install 'qiskit-qnn[gpu]'. "
            + _OR_THE_CPU
        ) from error
    try:
        return _card(cupy.cuda.runtime.getDevice())
    except RuntimeError as error:
        raise ConfigError(
            f"CUDA finds no GPU that it can use ({error}). It needs one of NVIDIA's from Turing "
            f"on, and you must install a driver for CUDA 13, which is 580 or later. {_OR_THE_CPU}"
        ) from error


@contextmanager
def using_card(number: int) -> Iterator[Card]:
    """Make that GPU the current one for a while."""
    with current_card().xp.cuda.Device(number):
        yield current_card()


@cache
def _card(number: int) -> Card:
    import cupy

    return Card(cupy)


def compile_kernel(
    kernel: Callable[..., None], dtypes: Sequence[Any], capability: tuple[int, int]
) -> tuple[str, bytes]:
    """Compile a kernel to PTX, and that to machine code. A dtype of None stands for an integer.

    The driver could take the second step, but only if it is as new as the compiler.
    """
    from cuda.bindings import nvjitlink
    from numba import cuda, from_dtype, types

    pointer_to: Any = types.CPointer
    signature = tuple(types.int64 if d is None else pointer_to(from_dtype(d)) for d in dtypes)
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=_BOUNDS)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = ptx.replace(mangled, _ENTRY)
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), _ENTRY)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return ptx, bytes(cubin)


def _cached_cubin(
    kernel: Callable[..., None], dtypes: Sequence[Any], capability: tuple[int, int]
) -> str:
    """Give the path of a kernel's machine code, and compile it if no earlier process has."""
    known = inspect.getclosurevars(kernel).nonlocals
    constants = {name: value for name, value in kernel.__globals__.items() if name.isupper()}
    source = inspect.getsource(inspect.getmodule(kernel))  # type: ignore[arg-type]
    facts = source, constants, _BOUNDS, known, dtypes, capability, metadata.version("numba-cuda")
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    path = user_cache_path("qiskit-qnn") / f"{kernel.__name__}-{digest}.cubin"
    if not path.exists():
        write_atomically(path, compile_kernel(kernel, dtypes, capability)[1])
    return str(path)
