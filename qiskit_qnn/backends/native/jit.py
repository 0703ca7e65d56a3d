"""How the kernels are compiled: once per machine, whatever the circuit."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# llvmlite's IRBuilder and the values that it makes, which have no type information.
Builder = Any
Value = Any

_njit: Any = partial(cast(Any, numba.njit), error_model="numpy", no_cfunc_wrapper=True)


def instruction(signature: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Make a function that writes LLVM code with its ``builder`` callable from compiled code.

    ``signature`` is Numba's, or a function from the arguments' types to one.
    """

    def define(write: Callable[..., Value]) -> Callable[..., Any]:
        def lower(context: Any, builder: Builder, _: Any, arguments: Sequence[Value]) -> Value:
            return write(builder, *arguments)

        @wraps(write)
        def resolve(context: Any, *given: Any) -> tuple[Any, Any]:
            return signature if isinstance(signature, Signature) else signature(*given), lower

        return cast(Callable[..., Any], intrinsic(resolve))

    return define


def inner(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, _njit(no_cpython_wrapper=True)(function))


def entry_point(function: Function, *argument_types: Any) -> Function:
    """Compile a function for these types alone, or load it from Numba's cache on disk."""
    # Numba watches only the function's own file. A digest in its name covers the others.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(sources).hexdigest()[:12]}"
    try:
        return cast(Function, _njit([argument_types], cache=True, nogil=True)(function))
    except (RuntimeError, OSError):  # No folder takes the cache: not the package's, nor the user's.
        return cast(Function, _njit([argument_types], nogil=True)(function))
