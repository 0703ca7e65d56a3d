"""Identifying a user's own code, so that a run never resumes under code that has changed.

Code counts by its compiled instructions, because a notebook's has no file, and a file may have been
edited since it was imported. So comments, docstrings and line numbers don't count. All that the
code refers to does count: settings, base classes, closures, constants and the user's other
functions. A library's functions and classes count by their names.
"""

import copyreg
import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from qiskit_qnn.runs.identity import (
    describe,
    full_name,
    hashed,
    is_from_library,
    is_unidentified,
    unidentified,
)

_OURS = "qiskit_qnn"
_NEVER_THE_USERS = {_OURS, "abc", "builtins", "functools", "numpy", "scipy"}
# What a class holds besides its behaviour.
_BOOKKEEPING = {"__repr__", "_abc_impl"}


class IdentifiedByCode:
    """The base of what a user may write for a fit. Its code and its settings identify it."""

    def _described(self) -> str:
        """Give the form that ``describe`` uses: the name, and a hash of the code and settings."""
        return identify_code(self, type(self).__name__)

    def __repr__(self) -> str:
        settings = (f"{k}={v!r}" for k, v in vars(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(settings)})"


def identify_code(value: object, label: str) -> str:
    """Hash an object or a function, with all the user's code and values that it can reach."""
    definitions = [value] if inspect.isfunction(value) else type(value).__mro__
    # The user's own package may be installed, and then it looks like a library.
    packages = {_package(each) for each in definitions} - _NEVER_THE_USERS
    try:
        return hashed(label, _Reader(packages).read(value))
    except Exception:  # It holds something like an open file, whose ``__reduce__`` refuses.
        return unidentified(value)


class _Reader:
    """Turns values into plain data, and follows the code of the user's ``packages``."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        #: Each object that has been read, with its number. Code often refers back to itself.
        self._seen: dict[tuple[int, tuple[str, ...]], tuple[int, object]] = {}

    def read(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """Describe a value. Of a user's module, only the attributes with these names count."""
        if isinstance(value, int | float | complex | str | bytes | frozenset | None):
            return describe(value)
        if isinstance(value, tuple):
            return [self.read(item) for item in value]
        if isinstance(value, CodeType):
            return self._instructions(value)
        key = id(value), names if isinstance(value, ModuleType) else ()
        if key in self._seen:
            return f"<again {self._seen[key][0]}>"
        self._seen[key] = len(self._seen), value
        return self._object(value, names)

    def _object(self, value: Any, names: tuple[str, ...]) -> Any:
        match value:
            case list():
                return self.read(tuple(value))
            case Mapping():
                return self.read(tuple(value.items()))
            case ModuleType():
                return self._named(vars(value), names) if self._is_users(value) else value.__name__
            case type():
                return self._class(value) if self._is_users(value) else _library_name(value)
            case FunctionType():  # A library's closure, such as a schedule, holds its settings.
                is_read = self._is_users(value) or "<locals>" in value.__qualname__
                return self._function(value) if is_read else _library_name(value)
            case MethodType():
                return self.read((value.__func__, value.__self__))
            case property():
                return self.read(value.fget)
            case cached_property():
                return self.read(value.func)
        if hasattr(value, "__wrapped__"):  # A static method, or a cached or compiled function.
            return self.read(value.__wrapped__)
        is_librarys = not self._is_users(type(value)) and _package(type(value)) != _OURS
        if is_librarys and not is_unidentified(plain := describe(value)):
            return plain
        # Any other object is what pickle would build it from.
        reduce = copyreg.dispatch_table.get(type(value))
        return self.read(reduce(value) if reduce else value.__reduce_ex__(4))

    def _class(self, kind: type) -> Any:
        behaviour = tuple(
            name
            for name, member in vars(kind).items()
            if name not in _BOOKKEEPING and (inspect.isfunction(member) or name[:2] != "__")
        )
        return [kind.__name__, self.read(kind.__bases__), self._named(vars(kind), behaviour)]

    def _function(self, function: FunctionType) -> Any:
        code, outside = function.__code__, {}
        steps = list(_steps(code))
        for step in steps:
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                outside[step.argval] = function.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError):
                    outside[step.argval] = import_module(step.argval)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            outside[name] = cell.cell_contents
        names = (*code.co_freevars, *(step.argval for step in steps if step.opcode in dis.hasname))
        defaults = function.__defaults__, function.__kwdefaults__
        return [self._instructions(code), self.read(defaults), self._named(outside, names)]

    def _instructions(self, code: CodeType) -> Any:
        steps = tuple((step.opname, step.argval) for step in dis.get_instructions(code))
        # In Python 3.11, only the constants say which keywords a call passes.
        keywords = tuple(each for each in code.co_consts if isinstance(each, tuple))
        return self.read((code.co_varnames, steps, keywords))

    def _named(self, namespace: Mapping[str, Any], names: tuple[str, ...]) -> Any:
        return {
            name: self.read(namespace[name], names) for name in sorted(namespace.keys() & names)
        }

    def _is_users(self, definition: Any) -> bool:
        package = _package(definition)
        if package in ("abc", "builtins") and isinstance(definition, type):
            # A class from ``exec`` claims to be in one of these, but its name doesn't lead to it.
            is_there = hasattr(sys.modules[package], definition.__name__)
            return "__module__" in vars(definition) and not is_there
        if isinstance(definition, ModuleType):
            definition = SimpleNamespace(__module__=definition.__name__)
        return package in self._packages or not (package == _OURS or is_from_library(definition))


def _package(definition: Any) -> str:
    is_module = isinstance(definition, ModuleType)
    return (definition.__name__ if is_module else definition.__module__ or "").partition(".")[0]


def _library_name(definition: Any) -> str:
    """Name a library's class or function. Ours go without their module, which may change."""
    is_ours = _package(definition) == _OURS
    return f"<{_OURS}.{definition.__qualname__}>" if is_ours else f"<{full_name(definition)}>"


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, and those of the lambdas and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)
