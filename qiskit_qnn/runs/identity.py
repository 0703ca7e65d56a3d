"""The description of a run, and the id that is computed from it.

Two runs that could give different results never share an id. The same run has the same id in
every process, so that it finds its stored work.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qiskit_qnn.runs.describing import describe, is_unidentified, short_hash

__all__ = ["Description", "describe", "settings_of"]


@dataclass(frozen=True, eq=False)
class Description:
    """Everything that decides a run's result, as plain data that can be stored and printed.

    Parameters
    ----------
    kind
        What the run does, such as ``"fit"``.
    rows
        A hash of the data.
    settings
        Plain JSON data by name, from :func:`settings_of`.

    Examples
    --------
    >>> here = Description("fit", "5f1c", settings_of(alpha=1.0, shots=None))
    >>> here.differences(Description("fit", "5f1c", settings_of(alpha=2)))
    ['alpha is 1 here and 2 there']
    """

    kind: str
    rows: str
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        # A copy, so that the id stays true if the caller's dict changes.
        object.__setattr__(self, "settings", describe(self.settings))

    @cached_property
    def id(self) -> str:
        """A short hash of the kind, the rows and the settings."""
        return short_hash([self.kind, self.rows, self.settings])

    def differences(self, other: "Description") -> list[str]:
        """Say what differs from ``other``, one phrase for each setting. Empty if nothing does."""
        found = []
        if self.kind != other.kind:
            found.append(f"this is a {self.kind} and that is a {other.kind}")
        if self.rows != other.rows:
            found.append("the rows differ")
        for name in sorted({*self.settings, *other.settings}):
            # Compared as text, because Python holds that True equals 1.
            here, there = _shown(self.settings, name), _shown(other.settings, name)
            if here != there and is_unidentified(self.settings.get(name)):
                found.append(f"{name} holds an object that can't be compared from run to run")
            elif here != there:
                found.append(f"{name} is {here} here and {there} there")
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        lines = [f"  {name} = {_shown(self.settings, name)}" for name in sorted(self.settings)]
        return "\n".join([f"{self.kind} {self.id} on rows {self.rows}", *lines])


def settings_of(**named: object) -> dict[str, Any]:
    """Describe each value, as the settings of a :class:`Description`.

    None is left out, so that a release that adds a keyword still finds its old runs. A dict given
    as ``backend`` becomes one setting for each key, so that a difference is named exactly.

    Examples
    --------
    >>> settings_of(alpha=1.0, shots=None, backend={"kind": "ibm", "device": "ibm_fez"})
    {'alpha': 1, 'backend.kind': 'ibm', 'backend.device': 'ibm_fez'}
    """
    backend = named.get("backend")
    if isinstance(backend, Mapping):
        del named["backend"]
        named.update({f"backend.{key}": value for key, value in backend.items()})
    return {name: describe(value) for name, value in named.items() if value is not None}


def _shown(settings: Mapping[str, Any], name: str) -> str:
    if name not in settings:
        return "not set"
    return json.dumps(settings[name], sort_keys=True, ensure_ascii=False)
