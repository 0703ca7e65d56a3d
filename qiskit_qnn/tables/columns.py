"""A column of text cells: whether it is a feature, and how it becomes numbers or categories."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qiskit_qnn.arrays import Floats
from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import (
    MAX_CATEGORIES,
    MISSING_NUMBERS,
    MISSING_WORDS,
    NUMBER_PATTERNS,
    TEXT,
    THOUSANDS_MARKS,
    as_number,
    as_text,
    bare_letters,
    category_key,
    check_limit,
    is_number,
    name_key,
    quoted,
)

_MISSING = pa.array(sorted(MISSING_NUMBERS))


def text_cells(values: pd.Series) -> pd.Series:
    """Convert values of any type to text, as a clean CSV file would spell them."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf":
        numbers = pa.array(values.astype(float) if values.dtype.kind == "f" else values)
        return pd.Series(numbers.cast(pa.string()).fill_null(""), values.index, TEXT)
    # In a column of objects, True and 1 would count as one value.
    codes, distinct = (values.map(as_text) if values.dtype == object else values).factorize()
    return pd.Series(pd.array([*map(as_text, distinct), ""], TEXT)[codes], values.index)


def read_numbers(cells: pd.Series, mark: str) -> Floats:
    """Parse the cells with ``mark`` as the decimal mark. A cell that is no number becomes NaN."""
    text = plain = pa.array(cells)
    if mark == ",":  # Swapping the marks in the bytes is several times quicker than in each cell.
        whole = pa.chunked_array(text).combine_chunks()
        _, offsets, data = whole.buffers()
        swapped = pa.py_buffer(bytes(data or b"").translate(bytes.maketrans(b",.", b".,")))
        plain = pa.LargeStringArray.from_buffers(len(whole), offsets, swapped, offset=whole.offset)
    with suppress(pa.ArrowInvalid):
        plain[:100].cast(pa.float64())  # A cast that fails is slow, so try a few cells first.
        return np.asarray(plain.cast(pa.float64()))
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
        text = pc.replace_substring(text, "∞", "inf")
    # Before pyarrow 24, `if_else` would garble a slice of an array (apache/arrow#49443).
    fits = pc.match_substring_regex(text, NUMBER_PATTERNS[mark])
    text, numbers = text.filter(fits), np.full(len(cells), np.nan)
    for thousands in THOUSANDS_MARKS[mark]:
        text = pc.replace_substring(text, thousands, "")
    numbers[np.asarray(fits)] = pc.replace_substring(text, mark, ".").cast(pa.float64())
    return numbers


def read_categories(cells: pd.Series, known: Collection[str]) -> pd.Series:
    """Read the cells as text, spelt as in ``known`` where they match, and NaN where missing."""
    by_key = {category_key(name): name for name in sorted(known)}
    codes, distinct = cells.factorize()
    others = {cell: by_key.get(category_key(cell), cell) for cell in distinct}
    spellings = others | dict.fromkeys(MISSING_WORDS) | {name: name for name in known}
    return pd.Series(distinct.map(spellings).astype(TEXT).array[codes])


def _readings(values: pd.Series) -> dict[str, Floats]:
    """Parse the values with each decimal mark that makes numbers of them all."""
    start = pa.array(values)[:20].to_pylist()
    marks = [m for m in ".," if all(as_number(cell, m) is not None for cell in start)]
    if len(marks) == 2 and pc.all(pc.ascii_is_decimal(pa.array(values))).as_py():
        return dict.fromkeys(marks, read_numbers(values, "."))
    readings = {mark: read_numbers(values, mark) for mark in marks}
    return {mark: floats for mark, floats in readings.items() if not np.isnan(floats).any()}


def _words(values: pd.Series) -> pd.Series:
    """Select the values that are no numbers."""
    # Most words show at once, by a letter that no number has.
    is_word = np.array(values.str.contains("[a-dghj-mo-su-xz]", case=False))
    rest = values[~is_word]
    is_word[~is_word] = np.isnan(read_numbers(rest, ".")) & np.isnan(read_numbers(rest, ","))
    return values if is_word.all() else values[is_word]


class Column:
    """One column's cells, indexed by their rows, so that an error can point at one."""

    def __init__(
        self, source: str, name: str, cells: pd.Series, is_declared_categorical: bool = False
    ) -> None:
        self.source, self.name, self.cells = source, name, cells
        self.is_declared_categorical = is_declared_categorical
        self._is_missing = np.asarray(pc.is_in(pa.array(cells), _MISSING))
        #: The cells that can't be taken for a missing number.
        self.values = cells[~self._is_missing] if self._is_missing.any() else cells
        #: The values as floats, for each decimal mark with which all of them are numbers.
        self.readings = _readings(self.values)
        #: The cells that are neither numbers nor missing.
        self.words = self.values.head(0) if self.readings else _words(self.values)

    @property
    def place(self) -> str:
        """The source and the column's name, for a message."""
        return f"{self.source}: column {quoted(self.name)}"

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each cell occurs, in the order of first appearance."""
        return dict(self.cells.value_counts(sort=False).items())

    def locate(self, cell: str) -> str:
        """Show the cell and the first row that holds it, for a message."""
        return f"{quoted(cell) if cell else 'nothing'} in row {self.cells.eq(cell).idxmax()}"

    def error(self, cell: str, problem: str) -> DataError:
        """Make the error that points at the cell, and ends with ``problem``."""
        return DataError(f"{self.place} has {self.locate(cell)}{problem}")

    def numbers(self, style: "NumberStyle") -> pd.Series:
        """Read the cells as floats. The file's style settles what 1,234 is."""
        if len(self.words):
            fix = "Correct it, empty the cell, or leave the column out with --drop"
            raise self.error(self.words.iloc[0], f", where a number belongs. {fix}.")
        numbers = np.full(len(self.cells), np.nan)
        numbers[~self._is_missing] = self.readings[self.decimal_mark(style) or "."]
        if (infinite := np.isinf(numbers)).any():
            cell = self.cells.iloc[infinite.argmax()]
            raise self.error(cell, ", which isn't finite. Correct it or empty the cell.")
        return pd.Series(numbers, name=self.name, copy=False)

    def decimal_mark(self, style: "NumberStyle") -> str | None:
        """Choose the decimal mark, or None if neither makes a difference.

        Refuses a column that mixes the two, or could have either.
        """
        if not self.readings:
            comma, point = (
                self.values[np.isnan(read_numbers(self.values, m))].iloc[0] for m in ".,"
            )
            raise self.error(point, f" but {self.locate(comma)}. Use one decimal mark throughout.")
        if len(self.readings) == 1:
            return min(self.readings)
        if not (differ := self.readings["."] != self.readings[","]).any():
            return None
        unclear = self.values[differ]
        if mark := style.settle(self.name, has_commas=unclear.str.contains(",").any()):
            return mark
        small, large = sorted(as_number(unclear.iloc[0], mark) or 0.0 for mark in ".,")
        raise self.error(
            unclear.iloc[0],
            f", which could be {small:g} or {large:g}. Save the file with commas between "
            "columns, decimal points and no thousands separators.",
        )

    def category_names(self) -> list[str]:
        """List the distinct categories, and refuse two spellings of what may be one."""
        names = [cell for cell in self.counts if cell not in MISSING_WORDS]
        # Among codes such as EU and AS, NA is North America or Namibia.
        if "NA" in self.counts and names and all(len(n) == 2 and n.isupper() for n in names):
            names.append("NA")
        fix = "Group the rare ones, or use other columns"
        check_limit(self.place, len(names), MAX_CATEGORIES, "different values", fix)
        spellings: dict[str, str] = {}
        words: dict[str, str] = {}
        for name in sorted(names, key=self.counts.__getitem__, reverse=True):
            usual = spellings.setdefault(category_key(name), name)
            # Punctuation can tell real categories apart, as in A and A*. It hardly does so in a
            # rare word, or where it stands on both sides.
            similar = words.setdefault(letters := bare_letters(name), name)
            is_rare = 5 * self.counts[name] <= self.counts[similar]
            if is_rare and (sum(map(str.isalpha, letters)) > 2 or similar in name[1:-1]):
                usual = similar
            if usual != name:
                fix = "Spell them alike, or give them different names if they differ"
                raise self.error(name, f" beside {self.locate(usual)}. {fix}.")
        return names


@dataclass(frozen=True)
class NumberStyle:
    """What a file shows of how it writes numbers, and what a model's training file showed."""

    #: Empty where cells have types, as in Excel, and None where it is unknown.
    separator: str | None
    #: The decimal marks of the columns that can be read in only one way.
    shown: frozenset[str]
    trained_separator: str = ""
    trained_marks: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, columns: Iterable[Column], separator: str | None) -> Self:
        """Find the style of the file that has these columns."""
        return cls(separator, frozenset(min(c.readings) for c in columns if len(c.readings) == 1))

    def settle(self, name: str, has_commas: bool) -> str | None:
        """Choose the decimal mark of a column of cells such as 1.234, or None if it is unclear."""
        trained = self.trained_marks.get(name)
        # A file that is laid out as the training file was, and doesn't contradict it, follows it.
        is_like_training = self.separator in (None, self.trained_separator)
        if trained and is_like_training and (not self.shown or trained in self.shown):
            return trained
        expects_points = self.separator in (",", "")
        # A point groups thousands only where semicolons and decimal commas are the custom.
        if not has_commas and self.separator != ";" and self.shown != {","}:
            return "." if expects_points or self.shown or trained != "," else None
        if len(self.shown) == 1 and (has_commas or not expects_points):
            return min(self.shown)
        return None


# With fewer rows, a column's values are all different by chance.
_ENOUGH_ROWS = 10
# Text is no feature if it has more than so many values, with fewer than so many rows for each.
_TOO_VARIED = ((8, 1.5), (20, 2), (30, 4), (100, 20), (MAX_CATEGORIES, np.inf))
_MOST_ONE_HOT_CELLS = 25_000_000  # from one column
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


def read_feature(column: Column, style: NumberStyle) -> pd.Series:
    """Read the column as floats or as categories."""
    if date := _usual_match(column, _DATE):
        fix = "Turn the column into numbers, such as the year, or leave it out"
        raise column.error(date, f", a date or a time. {fix}.")
    if holds_numbers(column) and not _mixes_codes(column):
        return column.numbers(style)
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
    if too_varied or mostly_missing or distinct * rows > _MOST_ONE_HOT_CELLS:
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
    words = _sample(column.words) if len(column.words) else []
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
