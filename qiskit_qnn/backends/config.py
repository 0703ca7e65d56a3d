"""Reading backends.toml, with errors that name the file, the entry and the accepted values."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from qiskit_qnn.backends.entries import KINDS, Entry
from qiskit_qnn.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the repository's file inside the package; a checkout has it one level up.
_BUILT_IN = next(filter(Path.exists, (p / "backends.toml" for p in (_PACKAGE, _PACKAGE.parent))))
_SECRETS = ("token", "apikey", "password", "secret")


@dataclass(frozen=True)
class Config:
    """The built-in entries, overlaid with those of ``source``."""

    default: str
    entries: Mapping[str, Entry]
    source: str

    def entry(self, name: str) -> Entry:
        """Look up an entry by its name, or raise ``ConfigError``."""
        if name not in self.entries:
            raise ConfigError(
                f"Unknown backend {name!r} (read from {self.source}). "
                f"Accepted: {_listed(self.entries)}."
            )
        return self.entries[name]


def load_config() -> Config:
    """Read the file that ``QISKIT_QNN_BACKENDS`` names, else the working folder's, if any."""
    named = os.environ.get("QISKIT_QNN_BACKENDS")
    path = Path(named or "backends.toml").expanduser().absolute()
    if not named and not path.exists():
        return _built_in()
    try:
        return _overlay(_built_in(), path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: save it as UTF-8.") from error


@lru_cache(maxsize=1)
def _built_in() -> Config:
    text = _BUILT_IN.read_text(encoding="utf-8")
    return _overlay(Config("", {}, ""), text, "the built-in backends.toml")


def _overlay(base: Config, text: str, source: str) -> Config:
    """Parse a file's text, and add its entries to those of ``base``."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{source} is not valid TOML: {error}.") from error
    _refuse_secrets(document, source)
    if unknown := sorted(document.keys() - {"backends", "default"}):
        raise ConfigError(f"{source}: unknown key {unknown[0]!r}. Accepted: 'backends', 'default'.")
    tables = document.get("backends", {})
    if not isinstance(tables, dict):
        raise ConfigError(f"{source}: 'backends' must hold tables, written [backends.NAME].")
    entries = dict(base.entries)
    for name, table in tables.items():
        entries[name] = parse_entry(table, f"{source}, entry {name!r}")
    default = document.get("default", base.default)
    if not isinstance(default, str) or default not in entries:
        raise ConfigError(
            f"{source}: default = {default!r} names no entry. Accepted: {_listed(entries)}."
        )
    return Config(default, entries, source)


def parse_entry(table: object, where: str) -> Entry:
    """Validate a table of keys as an entry. ``where`` begins any error message."""
    if not isinstance(table, Mapping):
        raise ConfigError(f"{where}: must be a table with a 'kind'. Accepted: {_listed(KINDS)}.")
    _refuse_secrets(table, where)
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        problem = "no 'kind'" if kind is None else f"unknown kind {kind!r}"
        raise ConfigError(f"{where}: {problem}. Accepted: {_listed(KINDS)}.")
    plain = {key: v.item() if isinstance(v, np.generic) else v for key, v in table.items()}
    try:
        return KINDS[kind].model_validate(plain)
    except ValidationError as error:
        problems = " ".join(_describe(problem, kind) for problem in error.errors())
        # Not chained: pydantic's own message quotes the whole entry.
        raise ConfigError(f"{where}: {problems}") from None


def _describe(problem: Mapping[str, Any], kind: str) -> str:
    """Put one of pydantic's validation errors into a sentence."""
    if not problem["loc"]:
        return f"{problem['ctx']['error']}."
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. Kind {kind!r} accepts {_listed(KINDS[kind].model_fields)}."
    if problem["type"] == "missing":
        return f"kind {kind!r} needs {key!r}."
    wanted = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{key!r} {wanted}, not {problem['input']!r}."


def _refuse_secrets(table: Mapping[str, Any], where: str) -> None:
    for key, value in table.items():
        if isinstance(value, Mapping):
            _refuse_secrets(value, f"{where}, in {key!r}" if key != "backends" else where)
        elif any(word in str(key).lower().replace("_", "") for word in _SECRETS):
            raise ConfigError(
                f"{where}: {key!r} is refused, because a token kept here gets shared. Remove it, "
                "and save it with QiskitRuntimeService.save_account(token=...) or set "
                "QISKIT_IBM_TOKEN."
            )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
