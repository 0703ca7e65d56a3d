"""How large a table may be. Each limit is far past what a quantum model can train on."""

from qiskit_qnn.errors import DataError

MAX_FILE_BYTES = 100_000_000
MAX_UNPACKED_BYTES = 500_000_000  # Excel, Parquet and .npz files are compressed
MAX_COLUMNS = 5_000
MAX_CELLS = 25_000_000  # as read, and again once categories are one-hot encoded
MAX_CATEGORIES = 1_000  # in one column, the label included
_SMALLER = "Save a sample of its rows, or fewer columns"


def check_limit(source: str, count: int, limit: int, what: str, fix: str = _SMALLER) -> None:
    """Refuse ``count`` of ``what`` if that is past ``limit``."""
    if count > limit:
        raise DataError(f"{source} has more {what} than the limit of {limit:,}. {fix}.")


def check_shape(source: str, rows: int, columns: int) -> None:
    """Refuse a table that is too wide or too large."""
    check_limit(source, columns, MAX_COLUMNS, "columns", "Keep only the columns that you need")
    check_limit(source, rows * columns, MAX_CELLS, "cells")
