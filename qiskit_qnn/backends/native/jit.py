"""How the kernels are compiled: once per machine, whatever the circuit."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def inner(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    compiler = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return cast(Function, compiler(function))


def entry_point(function: Function, *argument_types: Any) -> Function:
    """Compile a function for these types alone, or load it from Numba's cache on disk."""
    # Numba watches only the function's own file. A digest in its name covers the others.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(sources).hexdigest()[:12]}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit([argument_types], cache=True, **options)(function))
    except (RuntimeError, OSError):  # No folder takes the cache: not the package's, nor the user's.
        return cast(Function, numba.njit([argument_types], **options)(function))
