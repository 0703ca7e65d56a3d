"""What a command prints: lines for a person, or one JSON object for a program.

Standard output and error may close at any time, as under ``| head``. That stops no work.
"""

import errno
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any, TextIO

import click

from qiskit_qnn.errors import StorageError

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


class OutputClosedError(Exception):
    """The reader of standard output left before the end, which is no fault of the command's."""


class _LastingStream:
    """A text stream that drops what it can't write, and remembers why in ``failure``."""

    def __init__(self, stream: TextIO | None) -> None:
        # Python gives None for a stream that was closed before it started.
        self._stream = stream or open(os.devnull, "w")  # noqa: PTH123, SIM115
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.failure = error
            # What is still buffered would fail again when Python exits.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def lasting_streams() -> Iterator[None]:
    """Inside this block, no write to standard output or standard error fails."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As in the files that we write. A locale's own encoding may lack a label's letters.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    output, errors = _LastingStream(sys.stdout), _LastingStream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            output.flush()
            errors.flush()


def require_output_written() -> None:
    """Raise if some of standard output was dropped, so that a paid result counts as undelivered."""
    sys.stdout.flush()
    if not isinstance(sys.stdout, _LastingStream) or (failure := sys.stdout.failure) is None:
        return
    if failure.errno == errno.EPIPE:
        raise OutputClosedError from failure
    raise StorageError(f"Can't write to standard output: {failure.strerror}.") from failure
