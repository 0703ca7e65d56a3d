"""Reading version 1 of the ledger and of the journal, which held all records in one JSON file."""

from typing import Any


def records_of_version_1(format_name: str, content: Any) -> tuple[str | None, dict[str, Any]]:
    """Extract the unit of the amounts, and the plain records by tag, oldest first."""
    if format_name == "qiskit-qnn ledger":
        return content["unit"], {tag: _charge(c) for tag, c in dict(content["charges"]).items()}
    return None, dict(content["jobs"])


def _charge(old: Any) -> dict[str, Any]:
    """Convert a charge from version 1.

    A pending session had ended and had been timed, so its limit is lowered to that time. Otherwise
    it would reserve the whole cap.
    """
    charge = dict(old)
    if charge.get("is_session") and charge.get("stage") == "pending":
        charge["limit"] = charge["amount"]
    return charge
