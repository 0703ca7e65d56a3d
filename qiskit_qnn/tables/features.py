"""Whether a column is a feature, and whether it holds numbers or categories."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from qiskit_qnn.tables.cells import is_number, name_key
from qiskit_qnn.tables.columns import Column, read_categories, read_numbers
from qiskit_qnn.tables.limits import MAX_CATEGORIES, MAX_CELLS

# With fewer rows, a column's values are all different by chance.
_ENOUGH_ROWS = 10
# Text is no feature if it has more than so many values, with fewer than so many rows for each.
_TOO_VARIED = ((8, 1.5), (20, 2), (30, 4), (100, 20), (MAX_CATEGORIES, np.inf))
_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|uuid|guid)|id .*|index|idx|key|#|no|nr|row|rownames?"
    r"|(row|record|serial|sample|subject|patient|case|sl|s)( code)? (number|num|no|nr|index)"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)? ?([ap]m|z|utc|[+-]\d\d:?\d\d)?"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}|(19|20)\d\d-[01]\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ t]{_TIME})?|{_TIME}",
    re.IGNORECASE,
)
_AMOUNT = r"[+-]?\d[\d.,' ]{0,30}"
_MONEY_OR_SHARE = re.compile(rf"-?[$€£¥₹] ?{_AMOUNT}|{_AMOUNT}\s?[$€£¥₹%]")
_WITH_UNIT = re.compile(rf"{_AMOUNT}\s?(?:[^\W\d]|[°/]){{1,8}}[23]?")
_CODE = re.compile(r"[A-Z].*\d.*|[a-z]+[-_]?\d.*|\d[\d/-]*[A-Z]\w*|\d{5,}[/-]\d+|\d+-0\d+")


def read_feature(column: Column, neighbours: Sequence[Column], separator: str) -> pd.Series:
    """Read the column as floats or as categories."""
    if date := _usual_match(column, _DATE):
        fix = "Turn the column into numbers, such as the year, or leave it out"
        raise column.error(date, f", a date or a time. {fix}.")
    if holds_numbers(column) and not _mixes_codes(column):
        return column.numbers(neighbours, separator)
    _refuse_units(column)
    return read_categories(column.cells, column.category_names())


def reason_to_leave_out(column: Column, may_be_shuffled: bool, is_index: bool) -> str | None:
    """Say why the column is no feature, or return None if it is one.

    ``may_be_shuffled`` lets row numbers be in any order. ``is_index`` marks pandas' index.
    """
    present, rows = len(column.values), len(column.cells)
    if not present:
        return "no values"
    if _usual_match(column, _DATE):
        return "dates or times; add a column of numbers, such as the year, to use them"
    spaced_name = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", " ", column.name))
    named = bool(_IDENTIFIER_NAME.fullmatch(spaced_name))
    numbers = column.readings.get(".")
    whole = numbers is not None and _are_whole(numbers)
    if whole and (is_index or _counts_rows(column.readings["."], rows, named or may_be_shuffled)):
        return "row numbers"
    if named and (whole or len(column.words)) and column.values.nunique() > present / 2:
        return "an identifier"
    if holds_numbers(column):
        return "codes, of which only some are numbers" if _mixes_codes(column) else None
    _refuse_units(column)
    distinct = column.values.nunique()
    if distinct == present and (is_index or present >= (3 if rows >= _ENOUGH_ROWS else 5)):
        return "an identifier or free text, different in every row"
    too_varied = any(distinct > many and present < distinct * each for many, each in _TOO_VARIED)
    mostly_missing = distinct > 50 and 2 * present < rows
    if too_varied or mostly_missing or distinct * rows > MAX_CELLS:
        return "an identifier or free text, with too many different values"
    return None


def holds_numbers(column: Column) -> bool:
    """Whether these are numbers, counting those that a few stray words would hide."""
    if column.is_declared_categorical or len(column.words) == len(column.values) > 0:
        return False
    if not len(column.words):
        return True
    distinct, uses = column.values.nunique(), column.words.value_counts()
    # A few whole numbers and a common word are categories: 2, 4 and "more", or 1, 2 and "3+".
    common = uses.min() >= max(5, 0.05 * len(column.values))
    if distinct <= _ENOUGH_ROWS and common and _are_whole(read_numbers(column.values, ".")):
        return False
    return len(column.words) <= 0.2 * len(column.values) or distinct > 2 * len(uses)


def _mixes_codes(column: Column) -> bool:
    """Whether the words among numbers are codes, such as PC 17599, and no slips."""
    if not len(column.words):
        return False
    words = _sample(column.words.drop_duplicates())
    units = {word.lstrip("0123456789 ") for word in words}
    # 1O5 is a mistyped number, and 12K beside 15K is a number with a unit.
    codes = [w for w in words if _CODE.fullmatch(w) and not is_number(re.sub("[OoIl]", "0", w))]
    if not _are_whole(read_numbers(column.values, ".")):  # diagnoses: 250.1 beside V57.1
        return len(codes) >= 10 and 2 * len(codes) > len(words) and len(units) > 3
    common = len(column.words) >= 0.1 * len(column.values)
    if len(codes) >= (2 if common else 3) and 2 * len(codes) > len(words):
        return len(units) > 1
    return common and sum(word[0].isalpha() for word in words) >= 5


def _counts_rows(numbers: np.ndarray, rows: int, in_any_order: bool) -> bool:
    """Whether whole numbers count the rows, unlike a rank, or a run of years or ages."""
    low = numbers.min()
    if not _ENOUGH_ROWS <= rows == len(numbers) == numbers.max() - low + 1:
        return False
    in_order = set(np.diff(numbers)) in ({1}, {-1})
    if low > 1:
        return in_order and low >= 1000 and not 1500 <= low <= 2200
    return in_order or (in_any_order and len(np.unique(numbers)) == rows)


def _refuse_units(column: Column) -> None:
    """Refuse numbers that a unit or a currency sign would turn into categories."""
    amount = _usual_match(column, _MONEY_OR_SHARE)
    measures = set(filter(_WITH_UNIT.fullmatch, _sample(column.words)))
    # A few whole numbers with a suffix are categories: 1st, 2nd, 3rd, or 36 and 60 months.
    varied = len(measures) > _ENOUGH_ROWS or any(re.search(r"\d[.,]\d", word) for word in measures)
    if varied and len({word.lstrip("+-0123456789.,' ") for word in measures}) <= 3:
        amount = amount or _usual_match(column, _WITH_UNIT)
    if amount and not column.is_declared_categorical:
        fix = "Keep the number alone, or leave the column out with --drop"
        raise column.error(amount, f", a number with a unit. {fix}.")


def _usual_match(column: Column, pattern: re.Pattern[str]) -> str | None:
    """Return a word that fits the pattern, if most of the column's values are such words."""
    words = _sample(column.words)
    matches = list(filter(pattern.fullmatch, words))
    usual = 2 * len(matches) * len(column.words) > len(words) * len(column.values)
    return matches[0] if usual else None


def _sample(cells: pd.Series) -> list[str]:
    """Take about a thousand cells, evenly spread."""
    return list(cells.iloc[:: 1 + len(cells) // 1000].tolist())


def _are_whole(numbers: np.ndarray) -> bool:
    """Whether none of the numbers is negative or has a fraction."""
    parts = numbers[:100], numbers  # The first few settle most long columns.
    return not any(((part < 0) | (part > np.floor(part))).any() for part in parts)
