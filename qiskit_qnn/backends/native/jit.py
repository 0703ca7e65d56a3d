# Numba leaves its compiler untyped.
# mypy: allow-untyped-calls
"""How the kernels are compiled: once per machine, whatever the circuit."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, cached_property, partial, wraps
from pathlib import Path
from pickle import UnpicklingError
from subprocess import DEVNULL, Popen
from typing import Any, TypeVar, cast

import numba
from numba.core import compiler, event
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typed_passes import InlineOverloads, NopythonRewrites
from numba.core.typing.templates import Signature
from numba.core.untyped_passes import InlineClosureLikes, ReconstructSSA
from numba.extending import intrinsic

from qiskit_qnn.backends.native.threads import default_threads
from qiskit_qnn.notices import COMPILING, notify

Function = TypeVar("Function", bound=Callable[..., Any])

# llvmlite's IRBuilder and the values that it makes, which have no type information.
Builder = Any
Value = Any

# Numba's types of the contiguous arrays that entry points take.
INTEGERS: Any = numba.int64[::1]
DOUBLES: Any = numba.float64[::1]
MATRIX: Any = numba.float64[:, ::1]
READ_ONLY_MATRIX = MATRIX.copy(readonly=True)

_IMPORT = re.compile(rf"^from ({__package__}[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class _Whole(JITCodeLibrary):
    """An entry point's LLVM code. It is optimized once, with all the functions that it calls."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout


class _Fragment(_Whole):
    """An inner function's LLVM code, which is left as it is until it is part of an entry point.

    Numba would optimize it and make machine code of it, and do so again within each of its callers.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiler(compiler.CompilerBase):
    """Numba's compiler, less its work for closures, array expressions and changes of type."""

    def define_pipelines(self) -> list[Any]:
        state = self.state
        kind = _Fragment if state.flags.no_compile else _Whole
        state.library = kind(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        unused = InlineClosureLikes, ReconstructSSA, InlineOverloads, NopythonRewrites
        pipeline.passes = [step for step in pipeline.passes if step[0] not in unused]
        pipeline.finalize()
        return [pipeline]


_njit: Any = partial(
    cast(Any, numba.njit), error_model="numpy", no_cfunc_wrapper=True, pipeline_class=_Compiler
)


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
    """Compile a function that only other compiled functions call, and that makes no arrays.

    It counts no references. Counting is atomic, so threads would wait for each other.
    """

    @cache
    def compiled_for(*argument_types: Any) -> Any:
        flags: Any = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt, flags.error_model = False, "numpy"
        contexts = cpu_target.typing_context, cpu_target.target_context
        return _Compiler(*contexts, None, argument_types, None, flags, {}).compile_extra(function)

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        compiled = compiled_for(*signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, arguments)

    @wraps(function)
    def resolve(context: Any, *given: Any) -> tuple[Any, Any]:
        return compiled_for(*map(numba.types.unliteral, given)).signature, lower

    # Numba takes the first parameter for the context, and the rest for those of a call.
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = inspect.signature(function).parameters.values()
    vars(resolve)["__signature__"] = inspect.Signature([context, *parameters])
    return cast(Function, intrinsic(resolve))


def entry_point(
    function: Function,
    *argument_types: Any,
    borrows: bool = False,
    alongside: "LazyEntryPoint | None" = None,
) -> Function:
    """Compile a function for these types alone, or load it from Numba's cache on disk.

    If it must be compiled, another process meanwhile puts ``alongside`` into that cache.
    """
    # Numba watches only the function's own file. A digest in its name covers those it imports.
    sources = b"".join(path.read_bytes() for path in sorted(_files_behind(function.__module__)))
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(sources).hexdigest()[:12]}"
    compile_it = partial(_njit, [argument_types], nogil=True, _nrt=not borrows)
    listener = _CompileListener(function, alongside)
    with listener.helpers, event.install_listener("numba:compile", listener):
        # These errors mean that neither the package's folder nor the user's is writable.
        with suppress(RuntimeError, OSError):
            with suppress(EOFError, UnpicklingError):  # A full disk or a crash cut the cache short.
                return cast(Function, compile_it(cache=True)(function))
            _njit(cache=True)(function).recompile()  # With no types, this just empties the cache.
            return cast(Function, compile_it(cache=True)(function))
        return cast(Function, compile_it()(function))


class LazyEntryPoint:
    """An entry point that is compiled, or loaded, when ``compiled`` is first read."""

    def __init__(self, function: Callable[..., Any], *argument_types: Any, borrows: bool) -> None:
        self._compile = partial(entry_point, function, *argument_types, borrows=borrows)
        self._module, self._name = function.__module__, function.__name__

    def compile_apart(self) -> AbstractContextManager[object]:
        """Have a spare core fill the cache. Leaving the context waits for it.

        Numba compiles on one thread, so this takes a process. If that fails, nothing is lost.
        """
        if "compiled" in vars(self) or default_threads() < 2 or hasattr(sys, "frozen"):
            return nullcontext()
        code = f"import sys; sys.path[:] = sys.argv[1:]; import {self._module} as module"
        command = [sys.executable, "-c", f"{code}; module.{self._name}.compiled", *sys.path]
        with suppress(OSError, TypeError):  # An embedded Python may have no executable.
            return Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        return nullcontext()

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return self._compile()


def compiled_on_use(
    *argument_types: Any, borrows: bool = False
) -> Callable[[Callable[..., Any]], LazyEntryPoint]:
    """Make a function a ``LazyEntryPoint``, so that importing its module compiles nothing."""
    return lambda function: LazyEntryPoint(function, *argument_types, borrows=borrows)


class _CompileListener(event.Listener):
    """Tells the user when Numba begins to compile a function. A load from the cache is no event."""

    def __init__(self, function: Callable[..., Any], alongside: LazyEntryPoint | None) -> None:
        self._function, self._alongside, self.helpers = function, alongside, ExitStack()

    def on_start(self, compiling: event.Event) -> None:
        # Events come from every thread, and so from other libraries too.
        if compiling.data["dispatcher"].py_func is self._function:
            _tell_of_compiling()
            if self._alongside:
                self.helpers.enter_context(self._alongside.compile_apart())

    def on_end(self, compiling: event.Event) -> None:
        pass


@cache
def _tell_of_compiling() -> None:
    """Give the notice, once in a process."""
    notify(COMPILING)


def address_of(compiled: Any) -> int:
    """Where an entry point is in this process's memory, for ``caller``."""
    (result,) = compiled.overloads.values()
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def caller(argument_types: Sequence[Any]) -> Callable[..., None]:
    """Make ``call(address, arguments)``, by which compiled code runs an entry point with no result.

    A call by name would have the entry point compiled again, into every function above it.
    """

    def lower(context: Any, builder: Builder, signature: Any, given: Sequence[Value]) -> Value:
        form = context.call_conv.get_function_type(numba.void, argument_types)
        function = builder.inttoptr(given[0], form.as_pointer())
        types = enumerate(zip(signature.args[1], argument_types, strict=True))
        values = [context.cast(builder, builder.extract_value(given[1], i), *t) for i, t in types]
        context.call_conv.call_function(builder, function, numba.void, argument_types, values)
        return context.get_dummy_value()

    def resolve(context: Any, address: Any, arguments: Any) -> tuple[Any, Any]:
        return numba.void(numba.int64, arguments), lower

    return cast(Callable[..., None], intrinsic(resolve))


def _files_behind(module: str) -> set[Path]:
    """A module's file, and those in this package that it imports, directly or not."""
    found: set[Path] = set()
    waiting = [module]
    while waiting:
        path = Path(sys.modules[waiting.pop()].__file__ or "")
        if path not in found and path.name != "__init__.py":
            found.add(path)
            for source, names in _IMPORT.findall(path.read_text("utf-8")):
                imported = [source, *(f"{source}.{name}" for name in re.findall(r"\w+", names))]
                waiting += [name for name in imported if name in sys.modules]
    return found
