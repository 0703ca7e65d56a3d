"""Pickling an object under its class's public name, so that moving the class breaks no pickle."""

import pkgutil
from typing import Any, ClassVar, Self, SupportsIndex


class PickledByName:
    """Makes pickle record a class by its ``_public_name``, and not by the module that defines it.

    The name has the form ``"package:Class"``. A subclass that gives none of its own, such as a
    user's, is recorded as usual. The object's state must name no private class either.
    """

    _public_name: ClassVar[str]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if name := vars(type(self)).get("_public_name"):
            return object.__new__, (_Named(name),), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __copy__(self) -> Self:
        # By default, a copy would be made by packing the state and unpacking it again.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class _Named:
    """Unpickles as the object that has this name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._name,)
