"""What one cell or one column name says, apart from how it was typed."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

# Among words, only these stand for a missing value: "None", "Na" and "-" can be categories.
MISSING_WORDS = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"]
)
_MISSING_NUMBERS = frozenset(
    [*(word.casefold() for word in MISSING_WORDS), "none", "n.a.", "-nan", ".", "-", "--", "–", "—"]
)
_PADDING = re.compile(r"^[\s\0\u200b\ufeff]+|(?<![\s\0\u200b\ufeff])[\s\0\u200b\ufeff]+$")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+"
    digits = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:e[+-]?[0-9]+)?|inf|infinity)", re.IGNORECASE)


_NUMBER_STYLES = {
    ".": (_number_pattern(".", ","), str.maketrans("", "", ", '’")),
    ",": (_number_pattern(",", "."), str.maketrans(",", ".", ". '’")),
}


def as_text(value: object) -> str:
    """A cell of any type as a clean CSV file would spell it. A missing value is empty."""
    if isinstance(value, str):
        if value.isascii():
            return value.strip(" \t\r\n\f\v\0")
        return unicodedata.normalize("NFC", _PADDING.sub("", value))
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float | np.floating):
        return repr(float(value)).removesuffix(".0")
    return str(value)


def as_number(cell: str, decimal: str = ".") -> float | None:
    """The cell's value with ``decimal`` as the decimal mark, or None if it isn't a number."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("∞", "inf")
    pattern, to_python = _NUMBER_STYLES[decimal]
    return float(cell.translate(to_python)) if pattern.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return as_number(cell, ".") is not None or as_number(cell, ",") is not None


def is_missing_number(cell: str) -> bool:
    """Whether the cell, standing among numbers, says that there is no value."""
    return cell.casefold() in _MISSING_NUMBERS


def is_word(cell: str) -> bool:
    """Whether the cell could not stand in a column of numbers."""
    return not is_missing_number(cell) and not is_number(cell)


def name_key(name: str) -> str:
    """What the spellings of one name share: ``Bill Length`` is ``bill_length``."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def category_key(cell: str) -> str:
    """What the spellings of one category share: ``Male.`` is ``male``, and ``01`` is ``1.0``."""
    number = as_number(cell)
    # Long codes would collide as floats.
    if number is not None and abs(number) < 2**53:
        return repr(number)
    return name_key(cell).removesuffix(".") or cell


def respell(cells: Iterable[str], known: Iterable[str]) -> Mapping[str, str | None]:
    """For each cell: the known category that it names, None if it is missing, or else itself."""
    exact = set(known)
    by_key = {category_key(category): category for category in sorted(exact)}

    def spelling(cell: str) -> str | None:
        if cell in exact:
            return cell
        return None if cell in MISSING_WORDS else by_key.get(category_key(cell), cell)

    return {cell: spelling(cell) for cell in cells}


def quoted(text: str) -> str:
    """The user's text for a message: short, on one line, and with no control codes."""
    return repr(text if len(text) <= 40 else text[:39] + "…")


def listed(texts: Iterable[object], most: int = 12) -> str:
    """The first few of some names or values, for a message."""
    items = [str(text) for text in texts]
    shown = [t if t.isprintable() and len(t) <= 40 else quoted(t) for t in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """``1 row`` or ``2 rows``."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
