"""Results as lines for a person, or as one JSON object for a program."""

import json
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from qiskit_qnn.backends.protocol import Usage


class Output:
    """Prints a command's results, as lines or as one JSON object."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._fields: dict[str, Any] = {}

    def add(self, *lines: str, **fields: Any) -> None:
        """Add a result in both forms. The lines are printed now, and the fields by ``finish``."""
        self._fields.update(fields)
        if lines and not self._as_json:
            click.echo("\n".join(lines))

    def finish(self) -> None:
        """Print the JSON object, if one was asked for."""
        if self._as_json:
            click.echo(json.dumps(self._fields, default=_plain, allow_nan=False))


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def usage_words(usage: "Usage") -> str:
    """Put a usage into words. Shots, jobs and seconds are named only where there are any."""
    if not usage.shots:
        return f"{usage.circuits:,} exactly simulated circuits"
    words = f"{usage.circuits:,} circuits and {usage.shots:,} shots"
    words += f" in {usage.jobs:,} job{'s' * (usage.jobs != 1)}"
    if not usage.qpu_seconds:
        return words
    parts = f"{usage.overhead_seconds:,.1f} of overhead, {usage.execution_seconds:,.1f} of shots"
    return f"{words}, {usage.qpu_seconds:,.1f} QPU seconds ({parts})"
