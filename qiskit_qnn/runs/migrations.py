"""What version 1 of the ledger and of the journal held: every record, in one JSON document."""

from typing import Any


def records_of_version_1(format_name: str, content: Any) -> tuple[str | None, dict[str, Any]]:
    """The unit of the records' amounts, and the plain records by tag, oldest first."""
    if format_name == "qiskit-qnn ledger":
        return content["unit"], {tag: _charge(c) for tag, c in dict(content["charges"]).items()}
    return None, dict(content["jobs"])


def _charge(old: Any) -> dict[str, Any]:
    """A pending session had ended and had been timed. At its limit it would hold the whole cap."""
    charge = dict(old)
    if charge.get("is_session") and charge.get("stage") == "pending":
        charge["limit"] = charge["amount"]
    return charge
