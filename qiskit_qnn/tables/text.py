"""Reading a text file: its encoding, its separator, its cells, and the lines above its table.

Arrow splits the text into cells. A row of the wrong length is a title or a comment, or is refused.
"""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.arrays import is_libsvm, read_libsvm
from qiskit_qnn.tables.cells import (
    PADDING,
    TEXT,
    as_text,
    category_key,
    check_shape,
    counted,
    is_number,
    is_word,
    quoted,
)
from qiskit_qnn.tables.grid import Grid, extent, joined, mostly_numbers, starts_with_header
from qiskit_qnn.tables.json_tables import is_json, read_json

_SEPARATORS = ",;\t|"
# Unicode shows itself. A table has too few words to tell older encodings apart, so there is just
# one: that of Excel's plain CSV in Western languages.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Excel's sep= line, then any comments, blank lines and Markdown fences.
_PREAMBLE = re.compile(rb'(?i:"?sep=([!#-~\t ])"?\s*\n)?((?: *(?:#+(?: .*)?|```.*)?\n)*+)')
_ARFF = re.compile(rb"(?:\s*%.*\n)*+\s*@relation\b(?s:(.*?)\n[ \t]*@data\b).*\n", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""(?im)^[ \t]*@attribute\s+(?:'(.*?)'|"(.*?)"|([^\s{]+))\s*(\{?)""")
_OUTPUT = re.compile(r"(?im)^@outputs?\s+(.*\S)")  # KEEL names its label
#: How each kind of text that is no table begins, and what most of its lines would hold.
_OTHER_TEXT = {
    "HTML or XML": (r"<(\?xml|!doctype|(html|table|svg)\b)", r"^</?[a-z].*(</\w+>|/>)$"),
    "a formatted document": (r"%PDF|\{\\rtf|\\(begin|documentclass)\b", r" & .*\\\\$"),
    "a Matrix Market matrix": (r"%%MatrixMarket", r"^%%MatrixMarket"),
    "SQL": (r"(create|drop) table \S+ ?[(;]", r"(?i)^insert into "),
    "only a pointer from Git LFS": (r"version https://git-lfs", r"^oid sha256:"),
}
# A word such as a=1 or a:1, and one such as a: whose value follows after a space.
_PAIR = re.compile(r"""(?!\d\d?:\d\d\b(?!\.))[\w'".-]{1,40}[:=][^\s/\\=]""")  # but not 10:30
_NAME = re.compile(r"""[\w'"-]*[:=]$""")
_SAVE_AS_TABLE = "Save the data as CSV, with one row for each example and one value in each cell."


def read_text(source: str, suffix: str, content: bytes, lone_cells: Collection[str] | None) -> Grid:
    """Read JSON, libsvm, ARFF, or columns that commas, semicolons, tabs, bars or spaces part."""
    text, notes = _decode(source, content)
    text = text.removeprefix(codecs.BOM_UTF8)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    text = text if text.endswith(b"\n") else text + b"\n"
    if text.startswith(b"```"):  # copied from Markdown
        text = re.sub(rb"(?m)^```\w*$", b"", text)
    head = _first_lines(text)
    if is_json(suffix, text):
        grid = read_json(source, suffix, text)
    elif arff := _ARFF.match(text):
        grid = _read_arff(source, text, arff)
    elif is_libsvm(head):
        grid = read_libsvm(source, text)
    else:
        _refuse_other_text(source, head)
        grid = _read_delimited(source, text, lone_cells)
        _refuse_fragments(grid)
    return replace(grid, notes=notes + grid.notes)


def _refuse_other_text(source: str, head: list[str]) -> None:
    """Refuse the kinds of text that are taken for data files, but whose lines aren't rows."""
    lines = [line[:2000].strip() for line in head]
    for kind, (opening, usual_line) in _OTHER_TEXT.items():
        fitting = sum(bool(re.search(usual_line, line)) for line in lines)
        if lines and (re.match(opening, lines[0], re.IGNORECASE) or 2 * fitting > len(lines)):
            raise DataError(f"{source} holds {kind}, not a table. {_SAVE_AS_TABLE}")


def _refuse_fragments(grid: Grid) -> None:
    """Refuse rows whose cells are pieces of some other syntax, and would pass for categories."""

    def is_cut_up(row: list[str]) -> bool:
        depths = [sum(map(c.count, "([{")) - sum(map(c.count, ")]}")) for c in row]
        return min(depths) < 0 < max(depths)

    def names_its_values(row: list[str]) -> bool:
        words = " ".join(row).split()
        pairs, names = (sum(bool(p.match(word)) for word in words) for p in (_PAIR, _NAME))
        return len(row) > 1 and (2 * pairs > len(words) or 3 * names >= len(words) > 0)

    rows = grid.top[:30]
    for test, problem in (
        (is_cut_up, "lists or code in brackets"),
        (names_its_values, "pairs of names and values"),
    ):
        # A header shows that the cells are meant as they are.
        if 2 * sum(map(test, rows)) > len(rows) and (test is is_cut_up or test(rows[0])):
            sample = quoted(joined(next(row for row in rows if test(row)), grid.separator))
            raise DataError(f"{grid.source} holds {problem}, as in {sample}. {_SAVE_AS_TABLE}")


def _decode(source: str, content: bytes) -> tuple[bytes, tuple[str, ...]]:
    """Convert the text to UTF-8, with a note if its encoding is a guess."""
    import chardet

    is_utf8 = False
    with suppress(pa.ArrowInvalid):  # Arrow checks the bytes without making a copy.
        offsets = pa.py_buffer(np.array([0, len(content)]))
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(content)).validate(full=True)
        is_utf8 = True
    # A byte that isn't UTF-8 can come anywhere. A file with none shows what it is in its start.
    evidence = content[:100_000] if is_utf8 else content
    found = chardet.detect(evidence, max_bytes=len(evidence) + 1, include_encodings=_ENCODINGS)
    encoding = found["encoding"] or "unknown"
    if is_utf8 and encoding.lower() in ("utf-8", "windows-1252"):
        # No character below U+0300, which starts with the byte CC, is changed by composing.
        if np.frombuffer(content, np.uint8).max(initial=0) < 0xCC:
            return content, ()
        encoding = "utf-8"
    try:
        text = unicodedata.normalize("NFC", content.decode(encoding))
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{source} isn't text in a known encoding. Save it as CSV in UTF-8, or end its name "
            "in its format's suffix, such as .xlsx, .parquet, .npy or .gz."
        ) from error
    if encoding.lower().startswith("utf") or text.isascii():
        return text.encode(), ()
    words = (match[0] for match in re.finditer(r"[^ \t\r\n,;|]+", text))
    sample = quoted(next(word for word in words if not word.isascii()))
    fix = f"If {sample} looks wrong, save it as UTF-8"
    return text.encode(), (f"The file isn't UTF-8, so it is read as {encoding}. {fix}.",)


def _read_delimited(source: str, text: bytes, lone_cells: Collection[str] | None) -> Grid:
    """Read a table whose separator has to be found, below any comments and titles."""
    preamble = _PREAMBLE.match(text)
    assert preamble  # It matches an empty text too.
    hint, above = preamble.groups()
    first_line, text = preamble[0].count(b"\n") + 1, text[preamble.end() :]
    head = _first_lines(text)
    if not head:
        raise DataError(f"{source} is empty.")
    known = set(map(category_key, lone_cells or ()))
    whole_rows = [line for line in head if known and line.count('"') % 2 == 0]
    is_one_column = any(category_key(line.strip('" ')) in known for line in whole_rows)
    separator = hint.decode() if hint else _sniff_separator(head)
    # For a model of one feature, 1 234 is one number.
    is_one_number = bool(known) and all(map(is_number, head))
    # In a file of labels, a line such as Iris setosa is one label if it comes again.
    has_phrases = lone_cells is None and len(set(head)) < len(head) and is_word(head[-1].split()[0])
    if not (hint or is_one_column or is_one_number or has_phrases) and _is_spaced(head, separator):
        separator = " "
        text = re.sub(rb"\n# .*", b"\n", text) if b"#" in text else text
        text = _squeezed(text, b" ")
    elif separator == "\t" and _is_lined_up_by_tabs(head):
        text = _squeezed(text, b"\t")

    rows = _first_rows(_first_lines(text), separator)
    # Titles, which have one cell, count towards the usual width only if the last row is as short.
    widths = [len(row) for row in rows if len(row) > 1 or len(rows[-1]) == 1]
    width = mode(widths) if widths and not is_one_column else 1
    comments = above.decode().split("\n")[:-1]
    # The first rows of data may only look like comments, by a first cell such as "# 1".
    data = [place for place, line in enumerate(comments) if _is_data(line, separator, width)]
    table = [row for row in rows if len(row) == width]
    if data and table and not starts_with_header(table):
        comments, lines = comments[: data[0]], comments[data[0] :]
        first_line, text = first_line - len(lines), "\n".join([*lines, ""]).encode() + text
    grid = _skip_titles(*_split_rows(source, text, first_line, width, separator))
    comments = [line for line in comments if line.strip("# ")]
    names = _names_in(comments[-1], grid) if comments and not grid.skipped else None
    return replace(grid, skipped=(*comments, *grid.skipped), commented_names=names)


def _first_lines(text: bytes) -> list[str]:
    """Return the first lines that aren't blank."""
    lines = (line.decode().rstrip("\n") for line in io.BytesIO(text) if line.strip())
    return list(islice(lines, 60))


def _squeezed(text: bytes, mark: bytes) -> bytes:
    """Cut each run of tabs and marks to one mark, and remove those at the ends of lines."""
    text = text.replace(b"\t", mark)
    for pair, kept in ((mark * 2, mark), (b"\n" + mark, b"\n"), (mark + b"\n", b"\n")):
        while has_pair(text, pair):
            text = text.replace(pair, kept)
    return text.removeprefix(mark)


def _sniff_separator(head: list[str]) -> str:
    """Choose among commas, semicolons, tabs and bars."""
    import clevercsv

    # The sniffer's time grows with the square of a word's length.
    sample = re.sub(r"[\w.-]{30,}", "x", "\n".join(head)[:30_000])
    # Apostrophes, tildes and backslashes are text here, not the quoting that the sniffer allows.
    sample = sample.translate(str.maketrans("", "", "'~\\\0"))
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    if dialect and dialect.delimiter:
        return dialect.delimiter
    return max(_SEPARATORS, key=lambda mark: sum(mark in line for line in sample.splitlines()))


def _is_spaced(head: list[str], separator: str) -> bool:
    """Whether runs of spaces split the lines into columns better than the separator does."""
    # Quoted text could hold anything, and the first half of the lines could be titles.
    lines = re.sub(r'"[^"]*"', "text", "\n".join(head)).split("\n")
    lines = [line[:2000] for line in lines[len(lines) // 2 :]]
    if not any(separator in line for line in lines):
        return mode(len(line.split()) for line in lines) > 1
    words = [cell for line in lines for cell in line.split() if is_word(cell)]
    others = [cell for line in lines for cell in line.split(separator) if is_word(cell.strip())]
    if separator == "\t" or any(separator in word for word in words):
        return separator == "\t" and len(words) < len(others)
    # Every comma stands inside a number, as a decimal mark does.
    return bool(others) and all(len(line.split()) > 2 and ", " not in line for line in lines)


def _is_lined_up_by_tabs(head: list[str]) -> bool:
    """Whether doubled tabs only line up the columns, and don't stand for empty cells."""
    lines = [line for line in head if "\t" in line.strip()]
    rows = [re.split("\t+", line.strip()) for line in lines]
    if len(rows) < 3 or len(set(map(len, rows))) > 1:
        return False
    # Every line has as many values. Empty cells would give every line as many tabs, too.
    doubled = ["\t\t" in line.strip() for line in lines]
    is_ragged = any(doubled) and len({line.count("\t") for line in lines}) > 1
    return is_ragged or (doubled[0] and starts_with_header(rows))


def _first_rows(head: list[str], separator: str) -> list[list[str]]:
    """Split the first lines into cells, so that the table's width can be told."""
    rows = []
    with suppress(csv.Error):  # `_split_rows` reports it, with the row's number.
        for row in csv.reader(head, delimiter=separator, skipinitialspace=True):
            rows.append([as_text(cell) for cell in row])
    return [row for row in rows if any(row) and not row[0].startswith("```")]


def _is_data(comment: str, separator: str, width: int) -> bool:
    """Whether a line that starts with # has a cell for each column, and numbers among them."""
    cells = [cell.strip() for cell in comment.split(separator)]
    return separator != " " and len(cells) == width and any(map(is_number, cells))


def _names_in(comment: str, grid: Grid) -> list[str] | None:
    """Split a comment into names, however they are separated, if it has one for each column."""
    # In "# of rooms", the sign is part of the name.
    line = comment if comment.lower().startswith("# of ") else comment.lstrip("# ")
    width = grid.cells.shape[1]
    mark = next((m for m in grid.separator.strip(" ") + _SEPARATORS if m in line), " ")
    [names] = _first_rows([line[:100_000]], mark) or [[]]
    fits = extent(names) == extent(grid.filled_columns) and not mostly_numbers(names)
    return (names + [""] * width)[:width] if fits and grid.header is None else None


def _read_arff(source: str, text: bytes, preamble: re.Match[bytes]) -> Grid:
    """Read Weka's, OpenML's and KEEL's form. SciPy's reader refuses strings and accents."""
    head = preamble[1].decode()
    attributes = _ATTRIBUTE.findall(head)
    names = [as_text("".join(parts[:3])) for parts in attributes]
    data = re.sub(rb"\n[ \t]*%.*", b"\n", text[preamble.end() - 1 :]).replace(b"<null>", b"?")
    if not names or re.match(rb"\s*\{", data):
        raise DataError(f"{source} is sparse ARFF, or has no @attribute lines. Save it in full.")
    quote = '"' if b'"' in data and not re.search(rb"[\n,] *'", data) else "'"
    separator = "," if b"," in data or len(names) == 1 else " "
    data = data if separator == "," else _squeezed(data, b" ")
    line = preamble[0].count(b"\n")
    grid, misfits = _split_rows(source, data, line, len(names), separator, quote)
    _refuse_misfits(grid, misfits)
    categorical = [name for name, parts in zip(names, attributes, strict=True) if parts[3]]
    label = next((name for name in _OUTPUT.findall(head) if name in names), None)
    return replace(grid, header=names, categorical=categorical, label=label)


_OPEN_QUOTE = "Look for a quotation mark that is never closed."

Misfits = dict[int, list[str]]  # the rows of the wrong length, by their numbers in the file


def _split_rows(
    source: str, text: bytes, first_line: int, width: int, separator: str, quote: str = '"'
) -> tuple[Grid, Misfits]:
    """Split the text into a grid of ``width`` columns, and the rows that don't fit in it."""
    check_shape(source, n_lines := text.count(b"\n"), width)
    lines = cache(partial(text.splitlines, keepends=True))  # A regular file never needs them.
    escape = "\\" if quote == "'" else None  # as in ARFF
    style: dict[str, Any] = {"delimiter": separator, "quotechar": quote, "escapechar": escape}
    set_aside: dict[int, str] = {}

    def skip(row: Any) -> str:
        set_aside[row.number - 1] = row.text
        return "skip"

    def parse(place: int, strict: bool = False) -> list[str]:
        row = map(bytes.decode, lines()[starts[place] : starts[place] + spans[place]])
        try:
            reader = csv.reader(row, skipinitialspace=True, strict=strict, **style)
            return [as_text(cell) for cell in next(reader)]
        except csv.Error as error:
            first, last = (first_line + starts[place] + n for n in (0, spans[place] - 1))
            cause = f"a quoted cell runs on to row {last}" if last > first else error
            problem = f"row {first} can't be read ({cause})"
            raise DataError(f"{source}: {problem}. {_OPEN_QUOTE}") from error

    names = [str(place) for place in range(width)]
    parsing = ParseOptions(
        delimiter=separator,
        quote_char=quote,
        escape_char=escape or False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=skip,
    )
    try:
        table = read_csv(
            pa.BufferReader(_without_spaces_before_quotes(text, separator, quote)),
            # With threads, Arrow wouldn't know a row's number.
            ReadOptions(column_names=names, use_threads=False, block_size=1 << 22),
            parsing,
            ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        raise DataError(f"{source} has a row of more than 4 MB. {_OPEN_QUOTE}") from error

    spans = np.ones(len(table) + len(set_aside), dtype=int)  # how many lines each row takes
    fits = np.delete(np.arange(len(spans)), list(set_aside))
    if len(spans) < n_lines:  # Some quoted cells hold line breaks.
        spans[fits] += sum(np.asarray(pc.count_substring(cells, "\n")) for cells in table.columns)
        spans[list(set_aside)] = [1 + row.count("\n") for row in set_aside.values()]
    starts = spans.cumsum() - spans
    for place in np.flatnonzero(spans > 1).tolist():
        parse(place, strict=True)  # An open quote would swallow the rows below it.
        spanned = lines()[starts[place] : starts[place] + spans[place]]
        if _are_rows([line.decode().split(separator) for line in spanned], width, quote):
            first, last = (first_line + starts[place] + n for n in (0, spans[place] - 1))
            raise DataError(
                f"{source}: rows {first} and {last} each have a stray {quote}, which would join "
                "them and the rows between into one cell. Delete the marks, or quote their cells."
            )

    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        trimmed = threads.map(partial(pc.utf8_trim, characters=PADDING), table.columns)
    columns = (pd.array(cells, TEXT) for cells in trimmed)
    cells = pd.DataFrame(dict(enumerate(columns)), first_line + starts[fits])
    misfits = {first_line + int(starts[place]): parse(place) for place in set_aside}
    cells, misfits = _add_padded_rows(cells, misfits, separator)
    grid = Grid.from_text(source, cells, separator=separator)
    # A blank line is no row, but a line of separators or an empty quoted cell is.
    blank = PADDING.replace(separator, "")
    empty_rows = [n for n in grid.empty_rows if lines()[n - first_line].decode().strip(blank)]
    return replace(grid, empty_rows=empty_rows), misfits


def _are_rows(lines: list[list[str]], width: int, quote: str) -> bool:
    """Whether the lines of one quoted row look like so many rows, and not like broken text."""
    rows = [[cell.strip() for cell in line] for line in lines if len(line) == width]
    if len(rows) < max(2, 0.8 * sum(len(line) > 1 for line in lines)) or width == 1:
        return False
    alike = unlike = 0
    for cells in zip(*rows, strict=True):
        plain = [cell for cell in cells if quote not in cell]
        has_numbers, has_words = any(map(is_number, plain)), any(map(is_word, plain))
        if has_numbers and has_words:
            unlike += 1
        else:
            alike += has_numbers or len(set(cells)) < len(cells)
    return alike > unlike


def has_pair(text: bytes, pair: bytes) -> bool:
    """Whether the two bytes occur in a row. On common bytes, ``in`` takes ten times as long."""
    views = (np.frombuffer(text, "<u2", (len(text) - skip) // 2, skip) for skip in (0, 1))
    return len(text) > 1 and any(int.from_bytes(pair, "little") in view for view in views)


def _skip_titles(grid: Grid, misfits: Misfits) -> Grid:
    """Skip the rows of the wrong length that are titles or comments, and refuse any others."""
    above = [number for number in misfits if grid.top and number < grid.cells.index[0]]
    has_header = bool(above) and starts_with_header(grid.top)
    header = None
    if above and not has_header and _lacks_row_names(misfits[above[-1]], grid):
        header = ["", *misfits.pop(above.pop())]
    titles = [n for n in above if has_header or header or _is_prose(misfits[n], grid.separator)]
    skipped = tuple(joined(misfits.pop(n), " " if grid.separator == " " else ", ") for n in titles)
    _refuse_misfits(grid, misfits)
    return replace(grid, header=header, skipped=skipped)


def _refuse_misfits(grid: Grid, misfits: Misfits) -> None:
    """Refuse the first row of the wrong length, unless it is a comment."""
    for number, row in misfits.items():
        if not re.match(r"#+( |$)|```" if len(row) > 1 else r"#|```", row[0]):
            raise DataError(
                f"{grid.source}: row {number} ({quoted(joined(row))}) has "
                f"{counted(len(row), 'field')} where other rows have {grid.cells.shape[1]}. "
                "Give each row one field per column, and quote any that holds the separator."
            )


def _without_spaces_before_quotes(text: bytes, separator: str, quote: str) -> bytes:
    """Remove spaces before quoted cells, since Arrow would keep their quotation marks."""
    cell = f"{quote}(?:[^{quote}]|{quote}[\n{re.escape(separator)}])"
    if separator != " " and quote.encode() in text and has_pair(text, f" {quote}".encode()):
        for mark in (separator, "\n"):
            text = re.sub(f"{re.escape(mark)} +(?={cell})".encode(), mark.encode(), text)
    return text.lstrip(b" ")


def _add_padded_rows(
    cells: pd.DataFrame, misfits: Misfits, separator: str
) -> tuple[pd.DataFrame, Misfits]:
    """Move to the table the rows that differ from its own only by extra separators."""
    padded, width, filled = {}, cells.shape[1], list(cells.ne("").any()) if misfits else []
    for number, row in misfits.items():
        values = [cell for cell in row if cell]
        if not values or (len(row) >= extent(filled) and extent(row) <= width):
            padded[number] = (row + [""] * width)[:width]
        elif separator == "\t" and len(values) == sum(filled):  # lined up with extra tabs
            padded[number] = [values.pop(0) if is_filled else "" for is_filled in filled]
    if padded:
        cells = pd.concat([cells, pd.DataFrame.from_dict(padded, "index", TEXT)]).sort_index()
    return cells, {number: row for number, row in misfits.items() if number not in padded}


def _lacks_row_names(names: list[str], grid: Grid) -> bool:
    """Whether this is a header as R's write.table gives it, with no name over the rows' names."""
    cells = [row[0] for row in grid.top]
    fits = len(names) == grid.cells.shape[1] - 1 > 1 and all(map(is_word, names))
    return fits and len(set(cells)) == len(cells) and all(c.isdigit() or is_word(c) for c in cells)


def _is_prose(row: list[str], separator: str) -> bool:
    """Whether a row of the wrong length can't be a damaged header or a damaged row of data."""
    is_text = 2 * sum(map(is_number, row)) < len(row)
    return is_text and (separator == " " or extent(row) == 1 or row[0].startswith("#"))
