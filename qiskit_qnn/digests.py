"""Short names for contents, the same in every process and in every release.

Stored work is found again by a hash of what produced it. So a hash must not change when a class
moves, is renamed or gains a field: each class that is hashed declares its form with `stored_as`.
"""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

_Definition = TypeVar("_Definition")
_SCALARS = (int, float, str)
# A later field's default is None or of one of these types, so that it is safe to compare.
_PLAIN = (*_SCALARS, tuple)


class StoredForm(NamedTuple):
    """What `stored_as` declared for a class."""

    name: str | None
    fields: tuple[str, ...]


STORED_FORMS: dict[Any, StoredForm] = {}


def stored_as(name: str | None, fields: str = "") -> Callable[[_Definition], _Definition]:
    """Fix the name and the fields by which a class is hashed. Never edit a released declaration.

    Parameters
    ----------
    name
        Any text that no other class uses. It need not say where the class is now. With None, an
        instance is hashed as a plain list of its values.
    fields
        The attributes that always count, separated by spaces. Any other argument of the
        constructor counts only when it differs from its default. So a field that is added later,
        with a default that means "as before", changes no hash.

    Examples
    --------
    >>> @stored_as("Point", "x y")
    ... @dataclasses.dataclass
    ... class Place:
    ...     x: int
    ...     y: int
    ...     z: int = 0
    >>> stored_repr([Place(1, 2), Place(1, 2, 3)])
    '[Point(x=1, y=2), Point(x=1, y=2, z=3)]'
    """

    def declare(definition: _Definition) -> _Definition:
        STORED_FORMS[definition] = StoredForm(name, tuple(fields.split()))
        return definition

    return declare


def stored_fields(value: Any) -> dict[str, Any]:
    """Give the fields that count, by name, of an instance of a class declared with `stored_as`."""
    kind: Any = type(value)
    fields = {name: getattr(value, name) for name in STORED_FORMS[kind].fields}
    for name, default in _later_defaults(kind).items():
        if not _is_default(field := getattr(value, name), default):
            fields[name] = field
    return fields


def without_later_defaults(kind: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keywords that `stored_as` doesn't list for a class or its base, if at default."""
    declared: Any = next((base for base in kind.__mro__ if base in STORED_FORMS), None)
    later = _later_defaults(declared) if declared else {}
    return {k: v for k, v in keywords.items() if k not in later or not _is_default(v, later[k])}


def stored_repr(value: object) -> str:
    """Write a value as ``repr`` does, but with declared classes in their stored form."""
    if form := STORED_FORMS.get(type(value)):
        fields = [
            f"{name}={field!r}" if type(field) in _SCALARS else f"{name}={stored_repr(field)}"
            for name, field in stored_fields(value).items()
        ]
        return f"{form.name}({', '.join(fields)})"
    if type(value) is list:
        return f"[{', '.join(map(stored_repr, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(stored_repr, value))}{',' * (len(value) == 1)})"
    return repr(value)


def digest(*parts: object) -> str:
    """Return a short hash of plain data and arrays. Other objects count by `stored_repr`."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: object) -> object:
    if type(value) in STORED_FORMS:
        return stored_repr(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        numbers = np.ascontiguousarray(value, dtype=complex if value.dtype.kind == "c" else float)
        return [value.shape, hashlib.sha256(numbers.data).hexdigest()]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


@cache
def _later_defaults(kind: Any) -> dict[str, Any]:
    """Give the default of each argument that isn't listed, unless ``==`` ignores it too."""
    skipped = set(STORED_FORMS[kind].fields)
    if dataclasses.is_dataclass(kind):
        skipped |= {field.name for field in dataclasses.fields(kind) if not field.compare}
    arguments = inspect.signature(kind).parameters.values()
    later = {each.name: each.default for each in arguments if each.name not in skipped}
    for name, default in later.items():
        if not (default is None or isinstance(default, _PLAIN)):
            raise TypeError(f"{kind.__name__}.{name} needs a plain default, or stored ids change.")
    return later


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, _PLAIN) and bool(value == default))
