"""JSON files with a format version and a checksum, so that damage is never read as data."""

import hashlib
import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import write_atomically


class Record(BaseModel):
    """An immutable value that can be stored as JSON."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants"
    )

    def replace(self, **changes: object) -> Self:
        """Make a copy with these fields changed. The new values are not validated."""
        return self.model_copy(update=changes)


class Document(Record):
    """A record that is stored as a file of its own, with a format name and a version."""

    FORMAT: ClassVar[str]
    #: A new field with a default needs no new version, since older files still open.
    VERSION: ClassVar[int] = 1

    @classmethod
    def read(cls, path: Path, advice: str) -> Self | None:
        """Read the file, or give None if there is none.

        ``advice`` ends the message of the ``StorageError`` that a damaged file raises.
        """
        stored = cls.read_any_version(path, advice)
        if stored is None:
            return None
        version, content = stored
        if version != cls.VERSION:
            raise cls._other_format(path, cls.FORMAT, version)
        try:
            return cls.model_validate(content)
        except ValueError as error:
            raise damaged(path, advice) from error

    @classmethod
    def read_required(cls, path: Path, advice: str) -> Self:
        """Read a file that must exist, or raise ``StorageError``."""
        document = cls.read(path, advice)
        if document is None:
            raise missing(path, advice)
        return document

    @classmethod
    def read_any_version(cls, path: Path, advice: str) -> tuple[int, Any] | None:
        """Read the version and the unvalidated content of a file, for a migration."""
        try:
            stored = json.loads(path.read_bytes())
            name, version = stored["format"], stored["version"]
            if name == cls.FORMAT and version in range(1, cls.VERSION + 1):
                if stored["sha256"] != fingerprint(stored["content"]):
                    raise ValueError("The checksum differs.")
                return version, stored["content"]
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"Can't read {path}: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError) as error:
            raise damaged(path, advice) from error
        raise cls._other_format(path, name, version)

    def write(self, path: Path) -> None:
        """Replace the file atomically with this document."""
        content = self.model_dump(mode="json")
        header = {"format": self.FORMAT, "version": self.VERSION, "sha256": fingerprint(content)}
        write_atomically(path, json.dumps({**header, "content": content}).encode())

    @classmethod
    def _other_format(cls, path: Path, name: object, version: object) -> StorageError:
        is_newer = name == cls.FORMAT and isinstance(version, int) and version > cls.VERSION
        advice = "A newer release wrote it: upgrade qiskit-qnn."
        return StorageError(
            f"{path} is a {name!r} of format version {version!r}, but this release reads a "
            f"{cls.FORMAT!r} of version {cls.VERSION}. "
            + (advice if is_newer else "Use the release that wrote it.")
        )


def damaged(path: Path, advice: str) -> StorageError:
    """Make the error for a file that was truncated or edited."""
    return StorageError(f"{path} is damaged. {advice}")


def missing(path: Path, advice: str) -> StorageError:
    """Make the error for a file that should exist but doesn't."""
    return StorageError(f"{path} is missing. {advice}")


def fingerprint(content: object) -> str:
    """Compute the SHA-256 hash of plain JSON data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
