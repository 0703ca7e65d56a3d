"""Columns that would mislead a model if they were taken as they stand."""

import re
from collections.abc import Iterable

from qiskit_qnn.tables.cells import name_key
from qiskit_qnn.tables.columns import Column

# With fewer rows, a column's values are all different by chance.
_ENOUGH_ROWS = 10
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


def holds_dates(column: Column) -> bool:
    """Whether the column holds dates or times, which are neither numbers nor categories."""
    return _mostly(column, filter(_DATE.fullmatch, column.words))


def refuse_units(column: Column) -> None:
    """Refuse numbers that a unit or a currency sign would turn into categories."""
    amounts = [word for word in column.words if _MONEY_OR_SHARE.fullmatch(word)]
    measures = [word for word in column.words if _WITH_UNIT.fullmatch(word)]
    # A few whole numbers with a suffix are categories: 1st, 2nd, 3rd, or 36 and 60 months.
    if len(measures) > _ENOUGH_ROWS or any(re.search(r"\d[.,]\d", word) for word in measures):
        units = {word.lstrip("+-0123456789.,' ") for word in measures}
        amounts += measures if len(units) <= 3 else []
    if _mostly(column, amounts):
        fix = "Keep the number alone, or leave the column out with --drop"
        raise column.error(amounts[0], f", a number with a unit. {fix}.")


def reason_to_leave_out(column: Column, is_index: bool) -> str | None:
    """Why the column is no feature, if it isn't. ``is_index`` marks where pandas writes one."""
    values, present = column.values, column.count(column.values)
    if not values:
        return "no values"
    if holds_dates(column):
        return "dates or times; add a column of numbers, such as the year, to use them"
    whole = all(re.fullmatch(r"[0-9]{1,30}(\.0*)?", cell) for cell in values)
    if whole and (is_index or (len(values) == len(column.cells) and _numbers_rows(values))):
        return "row numbers"
    spaced_name = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", " ", column.name))
    named = _IDENTIFIER_NAME.fullmatch(spaced_name)
    if named and (whole or column.words) and len(values) > present / 2:
        return "an identifier"
    if column.holds_numbers():
        return None
    refuse_units(column)
    if len(values) == present and (is_index or present >= _ENOUGH_ROWS):
        return "an identifier or free text, different in every row"
    if len(values) > max(2 * _ENOUGH_ROWS, present / 2):
        return "an identifier or free text, different in most rows"
    return None


def _numbers_rows(cells: list[str]) -> bool:
    """Whether distinct whole numbers count the rows, unlike a run of years or ages."""
    numbers = [int(cell.partition(".")[0]) for cell in cells]
    low = min(numbers)
    if len(numbers) < _ENOUGH_ROWS or max(numbers) - low + 1 != len(numbers):
        return False
    return low <= 1 or (low >= 1000 and not 1500 <= low <= 2200 and numbers == sorted(numbers))


def _mostly(column: Column, cells: Iterable[str]) -> bool:
    return 2 * column.count(cells) > column.count(column.values)
