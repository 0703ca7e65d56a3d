"""JSON files with a format version and a checksum, so that damage is never read as data."""

import hashlib
import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import write_atomically

VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants"
    )

    def replace(self, **changes: object) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)


class Document(Record):
    """The content of one file."""

    FORMAT: ClassVar[str]

    @classmethod
    def read(cls, path: Path, advice: str) -> Self | None:
        """None if there is no such file. ``advice`` closes the message about a damaged one."""
        try:
            stored = json.loads(path.read_bytes())
            version = stored["version"]
            if (stored["format"], version) == (cls.FORMAT, VERSION):
                if stored["sha256"] != fingerprint(stored["content"]):
                    raise ValueError("The checksum differs.")
                return cls.model_validate(stored["content"])
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"Can't read {path}: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError) as error:
            raise StorageError(f"{path} is damaged. {advice}") from error
        raise StorageError(
            f"{path} is a {stored['format']!r} of format version {version!r}, but this release "
            f"reads a {cls.FORMAT!r} of version {VERSION}. Use the release that wrote it."
        )

    def write(self, path: Path) -> None:
        content = self.model_dump(mode="json")
        header = {"format": self.FORMAT, "version": VERSION, "sha256": fingerprint(content)}
        write_atomically(path, json.dumps({**header, "content": content}).encode())


def fingerprint(content: object) -> str:
    """The SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
