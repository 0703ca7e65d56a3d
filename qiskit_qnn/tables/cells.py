"""Single cells and column names: how they are parsed and quoted, and how many a table may hold."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import pandas as pd

from qiskit_qnn.errors import DataError

#: The type of cells, which pandas 3 calls "str": text in Arrow's arrays, with NaN where missing.
TEXT = (
    pd.StringDtype("pyarrow_numpy")
    if pd.__version__.startswith("2.2.")
    else pd.StringDtype("pyarrow", na_value=np.nan)
)

MAX_FILE_BYTES = 200_000_000
MAX_UNPACKED_BYTES = 500_000_000  # Excel, Parquet and .npz files are compressed
MAX_COLUMNS = 5_000
MAX_CELLS = 60_000_000  # as read, and again once one-hot encoded. All of MNIST has 55 million.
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


# Among words, only these stand for a missing value: "None", "Na" and "-" can be categories.
MISSING_WORDS = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"]
)
MISSING_NUMBERS = frozenset(
    spelling
    for word in [*MISSING_WORDS, "none", "n.a.", "-NaN", ".", "-", "--", "–", "—"]
    for spelling in (word, word.lower(), word.upper(), word.capitalize())
)
PADDING = "\0\u200b\ufeff" + "".join(filter(str.isspace, map(chr, range(0x3001))))
THOUSANDS_MARKS = {".": ", '’", ",": ". '’"}  # by decimal mark
NUMBER_PATTERNS = {
    mark: rf"(?i)^[+-]?((([0-9]+|[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+)([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
    for mark, thousands in THOUSANDS_MARKS.items()
}
_NUMBERS = {mark: re.compile(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
_TO_PLAIN = {mark: str.maketrans(mark, ".", others) for mark, others in THOUSANDS_MARKS.items()}


def as_text(value: object) -> str:
    """Spell a cell of any type as a clean CSV file would. A missing value is empty."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip(PADDING))
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float | np.floating):
        return repr(float(value)).removesuffix(".0")
    return str(value)


def as_number(cell: str, mark: str = ".") -> float | None:
    """Parse a cell with ``mark`` as the decimal mark, or return None if it is no number."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("∞", "inf")
    return float(cell.translate(_TO_PLAIN[mark])) if _NUMBERS[mark].fullmatch(cell) else None


@lru_cache(maxsize=1 << 14)  # The first rows are looked over several times.
def is_number(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return as_number(cell, ".") is not None or as_number(cell, ",") is not None


def is_word(cell: str) -> bool:
    """Whether the cell could not stand in a column of numbers."""
    return cell not in MISSING_NUMBERS and not is_number(cell)


def name_key(name: str) -> str:
    """Normalise a column's name, so that ``Bill Length`` equals ``bill_length``."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


# Quotation marks, Markdown or HTML around a whole cell.
_WRAPPED = re.compile(r"""(?:[*_`'"‘“„«]+|<\w+>)(.*?\w.*?)(?:[*_`'"’”“»]+|</\w+>)""")
_DECORATION = re.compile(
    r"""
    \x1b\[[\d;]*m | \\[a-z]+\{ | \\[nrt]$  # a terminal's colours, LaTeX, a printed line break
    | &\#?\w+; | <[a-z]+>(?!$) | </[a-z]+> | <br/?>  # HTML
    | ^b(?=['"]) | ^[-=><]\ ?(?=[a-z]) | (?<=[a-z])>$  # printed bytes, bullets, angle brackets
    | [\s*?!,;:()\[\]{}`'"‘’“”~#\\†‡•✓] | (?<!\d)[./] | \b-\b  # punctuation, but no sign
    | [\u0300-\u036f\u00ad\u200b-\u200f]  # accents and invisible marks
    """,
    re.VERBOSE,
)


def category_key(cell: str) -> str:
    """Normalise a category, so that ``Male.`` and ``'male'`` are equal, as are ``01`` and ``1``."""
    if len(cell) < 200 and (wrapped := _WRAPPED.fullmatch(cell)):
        cell = wrapped[1]
    number = as_number(cell)
    # Long codes would collide as floats.
    if number is not None and abs(number) < 2**53:
        return repr(number)
    return name_key(cell).removesuffix(".") or cell


def bare_letters(cell: str) -> str:
    """Drop a category's accents, spaces and punctuation, so that ``Adélie*`` becomes ``adelie``."""
    return _DECORATION.sub("", unicodedata.normalize("NFKD", category_key(cell)))


def quoted(text: str) -> str:
    """Quote the user's text for a message: short, on one line, and with no control codes."""
    return repr(text if len(text) <= 40 else text[:39] + "…")


def listed(texts: Iterable[object], most: int = 12) -> str:
    """List the first few of some names or values, for a message."""
    items = [str(text) for text in texts]
    shown = [t if t.isprintable() and len(t) <= 40 else quoted(t) for t in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(count: int, noun: str) -> str:
    """Write a count with its noun: ``1 row`` or ``2 rows``."""
    return f"{count:,} {noun if count == 1 else noun + 's'}"
