"""Expanding a grid into its settings. Their backends are resolved here, for workers to use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from math import prod
from typing import Any, Literal

from sklearn.model_selection import ParameterGrid

from qiskit_qnn.backends.entries import ProviderEntry
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN

GridLike = Literal["textbook"] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

TEXTBOOK_GRID: dict[str, list[Any]] = {
    "n_layers": [1, 2, 3],
    "batch_size": [5, 20],
    "optimizer": ["nesterov", "adam", "adagrad"],
    "multiclass": ["ovr", "ovo"],
}
MAX_SETTINGS = 100_000


@dataclass(frozen=True)
class Setting:
    """One point of a grid."""

    #: A value for every key of the grid, as the user gave it.
    values: dict[str, Any]
    #: All the estimator's keywords.
    keywords: dict[str, Any]
    backend: Backend


def expand(estimator: BaseQNN, grid: GridLike) -> list[Setting]:
    """List a grid's settings in its own order, with its last key changing fastest."""
    own = estimator.get_params(deep=False)
    parts = _parts(grid)
    keys = list(dict.fromkeys(key for part in parts for key in part))
    for key in keys:
        if key not in own:
            close = get_close_matches(str(key).rpartition("__")[2], own, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(own)}."
            raise ConfigError(f"{type(estimator).__name__} has no keyword {key!r}. {hint}")
    if "checkpoint" in keys:
        raise ConfigError("checkpoint is no setting to compare: pass it to crossval itself.")

    backends: dict[int, Backend] = {}
    settings = []
    for part in parts:
        for values in product(*part.values()):
            keywords = own | dict(zip(part, values, strict=True))
            given = keywords["backend"]
            if id(given) not in backends:
                backends[id(given)] = _resolve_apart(given, backends.values())
            shown = {key: keywords[key] for key in keys}
            settings.append(Setting(shown, keywords, backends[id(given)]))
    return settings


def _resolve_apart(given: BackendLike, others: Iterable[Backend]) -> Backend:
    """Resolve a backend, and give a provider's device an identity that no other setting's has.

    Two such devices may differ in ways that we can't see, so they must never share scores.
    """
    backend = resolve_backend(given)
    if isinstance(entry := backend.entry, ProviderEntry):
        devices = {
            id(other.entry.device)
            for other in others
            if isinstance(other.entry, ProviderEntry)
            and other.identity().items() >= backend.identity().items()
        }
        if devices and id(entry.device) not in devices:
            backend.set_apart(len(devices))
    return backend


def _parts(grid: GridLike) -> list[dict[str, list[Any]]]:
    """Check a grid, and return it as a list of dicts of lists."""
    if isinstance(grid, str):
        if grid != "textbook":
            raise ConfigError(f"The only grid with a name is 'textbook', not {grid!r}.")
        return [TEXTBOOK_GRID]
    try:
        checked = ParameterGrid({} if grid is None else grid)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"grid must map keywords to lists of values. {error}") from None
    size = sum(prod(map(len, part.values())) for part in checked.param_grid)
    if not 0 < size <= MAX_SETTINGS:
        raise ConfigError(f"A grid must have 1 to {MAX_SETTINGS:,} settings, not {size:,}.")
    return [{key: list(values) for key, values in part.items()} for part in checked.param_grid]
