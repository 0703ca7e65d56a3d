"""Results as lines for a person, or as one JSON object for a program."""

import json
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from qiskit_qnn.backends.protocol import Usage


class Output:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._fields: dict[str, Any] = {}

    def add(self, *lines: str, **fields: Any) -> None:
        """One thing, said both ways. Lines are printed at once."""
        self._fields.update(fields)
        if lines and not self._as_json:
            click.echo("\n".join(lines))

    def finish(self) -> None:
        if self._as_json:
            click.echo(json.dumps(self._fields, default=_plain, allow_nan=False))


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def usage_words(usage: "Usage") -> str:
    """What work takes, in the units that mean something on its backend."""
    if not usage.shots:
        return f"{usage.circuits:,} exactly simulated circuits"
    words = f"{usage.circuits:,} circuits and {usage.shots:,} shots"
    words += f" in {usage.jobs:,} job{'s' * (usage.jobs != 1)}"
    if not usage.qpu_seconds:
        return words
    parts = f"{usage.overhead_seconds:,.1f} of overhead, {usage.execution_seconds:,.1f} of shots"
    return f"{words}, {usage.qpu_seconds:,.1f} QPU seconds ({parts})"


def table_lines(rows: Sequence[Sequence[object]], text_columns: int) -> list[str]:
    """The first ``text_columns`` are set to the left, and the others to the right."""
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
