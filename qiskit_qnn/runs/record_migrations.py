"""What version 1 of the ledger and of the journal held: every record, in one JSON document."""

from typing import Any


def records_of_version_1(format_name: str, content: Any) -> tuple[str | None, dict[str, Any]]:
    """The unit of the records' amounts, and the plain records by tag, oldest first."""
    if format_name == "qiskit-qnn ledger":
        return content["unit"], dict(content["charges"])
    return None, dict(content["jobs"])
