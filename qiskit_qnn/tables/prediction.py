"""Reading a table to predict on, and writing predictions that are safe to open in a spreadsheet."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from qiskit_qnn.errors import DataError
from qiskit_qnn.files import write_atomically
from qiskit_qnn.tables.arrays import with_features
from qiskit_qnn.tables.cells import (
    as_number,
    category_key,
    check_limit,
    counted,
    is_number,
    listed,
    name_key,
)
from qiskit_qnn.tables.columns import read_categories
from qiskit_qnn.tables.grid import Grid, settle_header, starts_with_header
from qiskit_qnn.tables.preprocessing import TablePreprocessor, match_by_name, match_by_position
from qiskit_qnn.tables.sources import read_grid

RowsAndNotes = tuple[pd.DataFrame, list[str]]


def read_for_prediction(path: str | Path, fitted: TablePreprocessor) -> RowsAndNotes:
    """Read the model's features, named and typed as in training, with notes for the user.

    Each row of the source gives one row, even if all its cells are empty. Only blank lines, and
    the empty rows that a spreadsheet leaves above and below a table, are no rows.
    """
    check_is_fitted(fitted)
    wanted = list(fitted.feature_names_in_)
    lone_cells = [*wanted, *fitted.categories_.get(wanted[0], [])] if len(wanted) == 1 else []
    grid = with_features(_trimmed(read_grid(path, lone_cells)), wanted)
    # A comment is the header only if it names the model's features.
    commented = {name_key(name).lstrip("# ") for name in grid.commented_names or []}
    in_comment = 2 * sum(name_key(name).lstrip("# ") in commented for name in wanted) > len(wanted)
    in_first_row = grid.header is None and _starts_with_names(grid, fitted, in_comment)
    return _read_features(settle_header(grid, in_first_row, in_comment), fitted)


def read_for_bare_model(path: str | Path, names: Sequence[str] | None, width: int) -> RowsAndNotes:
    """Read ``width`` numbers a row for a model with no preprocessor, by name if it has names."""
    if names is None:
        frame, notes = _read_first_columns(path, width)
    else:
        frame, notes = read_for_prediction(path, _picker(names))
    if (gaps := frame.isna().any()).any():
        raise DataError(
            f"{path} has missing values in {listed(frame.columns[gaps])}, and this model was "
            "saved without a way to fill them in."
        )
    return frame, notes


def _read_features(grid: Grid, fitted: TablePreprocessor) -> RowsAndNotes:
    """Find and read the model's columns, once the grid's header is settled."""
    wanted, layout, notes = list(fitted.feature_names_in_), fitted.learnt_.layout, list(grid.notes)
    if grid.header:
        places = match_by_name(grid.source, grid.header, wanted)
    else:
        filled = grid.filled_columns[:-1] if grid.label else grid.filled_columns
        places = match_by_position(grid.source, filled, wanted, layout, fitted.label)
        notes.append("No header found, so the columns are taken in the order they had in training.")
    rows = grid.cells.index.union(grid.empty_rows)
    columns = replace(grid, cells=grid.cells.reindex(rows, fill_value="")).columns(wanted, places)

    # A file of one column shows no separator.
    separator = None if grid.separator and grid.cells.shape[1] == 1 else grid.separator
    data, style = {}, fitted._number_style(columns, separator)
    for column in columns:
        known = fitted.categories_.get(column.name)
        if known is None:
            data[column.name] = column.numbers(style)
            continue
        values = data[column.name] = read_categories(column.cells, known)
        if len(unseen := values[values.notna() & ~values.isin(known)]):
            notes.append(
                f"{listed([column.name])} has categories that training never saw, in "
                f"{counted(len(unseen), 'row')}: {listed(unseen.unique())}. "
                "They count as none of the known ones."
            )
    frame = pd.DataFrame(data, copy=False)
    missing = frame.isna()
    if count := int(missing.to_numpy().sum()):
        names = listed(frame.columns[missing.any()])
        notes.append(f"Filled in {counted(count, 'missing value')} as in training, in {names}.")
    if blank := rows[missing.all(axis="columns")].tolist():
        notes.append(f"Every feature is missing in {counted(len(blank), 'row')}: {listed(blank)}.")
    return frame, notes


def _read_first_columns(path: str | Path, width: int) -> RowsAndNotes:
    """Read the first ``width`` columns, for a model that knows no names."""
    names = [f"column_{place + 1}" for place in range(width)]
    grid = _trimmed(read_grid(path, names if width == 1 else []))
    if grid.sparse_range:
        return _read_features(with_features(grid, names), _picker(names))
    grid = settle_header(grid, grid.header is None and starts_with_header(grid.top))
    if grid.header:
        names = list(filter(None, grid.header))
        if len(names) not in (width, width + 1):
            raise DataError(
                f"{grid.source} has {counted(len(names), 'named column')}, but the model "
                f"takes {width} features, and has no names to pick them by."
            )
        note = f"The model has no column names, so it takes {listed(names[:width])} in order."
        grid = replace(grid, notes=(note, *grid.notes))
    return _read_features(grid, _picker(names[:width]))


def _picker(names: Sequence[str]) -> TablePreprocessor:
    """Make a preprocessor that only picks these columns, which a label may follow."""
    label = f"label_{names[0]}"
    zeros = pd.DataFrame(0.0, index=[0], columns=list(names))
    return TablePreprocessor(names, layout=[*names, label], label=label).fit(zeros)


def _trimmed(grid: Grid) -> Grid:
    """Remove the empty rows above and below the table."""
    if grid.header is not None:
        return grid
    inside = [row for row in grid.empty_rows if grid.cells.index[0] < row < grid.cells.index[-1]]
    skipped = len(grid.empty_rows) - len(inside)
    note = f"Skipped {counted(skipped, 'empty row')} above or below the table."
    return replace(grid, empty_rows=inside, notes=(*grid.notes, note)) if skipped else grid


def _starts_with_names(grid: Grid, fitted: TablePreprocessor, in_comment: bool) -> bool:
    """Whether the first row is a header. What training saw tells, even in a file of one row."""
    first = grid.top[0]
    keys = {name_key(cell) for cell in first}
    if all(name_key(name) in keys for name in fitted.feature_names_in_):
        return True
    categories = {category_key(name) for names in fitted.categories_.values() for name in names}
    if in_comment or any(category_key(c) in categories for c in first if not is_number(c)):
        return False
    if any(name_key(name) in keys for name in fitted.learnt_.layout if not is_number(name)):
        return True
    if len(grid.cells) == 1 and any(map(is_number, first)):
        return False
    return starts_with_header(grid.top)


_EXCEL_ROWS = 1_048_576


def write_predictions(
    destination: str | Path | TextIO,
    label_name: str,
    predictions: ArrayLike,
    probabilities: ArrayLike | None = None,
    classes: ArrayLike | None = None,
) -> None:
    """Write the label, then a ``probability_CLASS`` column for each class.

    A path that ends in .tsv, .xlsx or .parquet gets that format. Other paths and streams get CSV.
    """
    frame = pd.DataFrame(np.asarray(predictions))
    frame.columns = [f"{label_name}_{k + 1}" for k in frame] if frame.shape[1] > 1 else [label_name]
    if probabilities is not None:
        shares = pd.DataFrame(np.asarray(probabilities), columns=np.asarray(classes))
        frame = pd.concat([frame, shares.add_prefix("probability_")], axis="columns")
    if not isinstance(destination, str | Path):
        destination.write(_delimited(frame, ","))
        return
    path = Path(destination)
    suffix = path.suffix.lower()
    check_destination(path, len(frame))
    if suffix == ".xlsx":
        content = _excel(frame)
    elif suffix in (".parquet", ".pq"):
        content = frame.to_parquet(index=False)
    else:
        content = _delimited(frame, "\t" if suffix == ".tsv" else ",").encode()
    write_atomically(path, content)


def check_destination(path: Path, n_rows: int) -> None:
    """Refuse a format that can't be written, or that can't hold that many rows."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsm", ".xlsb", ".ods"):
        raise DataError(f"Can't write {path}. End its name in .csv, .tsv, .xlsx or .parquet.")
    if suffix == ".xlsx":
        check_limit(str(path), n_rows + 1, _EXCEL_ROWS, "rows", "Write .csv or .parquet")


def _delimited(frame: pd.DataFrame, separator: str) -> str:
    """Write CSV or TSV, with an apostrophe before any text that would run as a formula."""
    texts = set(map(str, [*frame, *frame.select_dtypes(exclude="number").to_numpy().flat]))
    # A spreadsheet that splits on another separator must not find a formula after it.
    splittable = any(mark in text for text in texts for mark in ",;\t\r")
    quoting = csv.QUOTE_NONNUMERIC if splittable else csv.QUOTE_MINIMAL
    inert = {text: f"'{text}" for text in texts if _is_formula(text)}
    frame = frame.replace(inert).rename(columns=inert)
    return str(frame.to_csv(sep=separator, index=False, lineterminator="\n", quoting=quoting))


def _is_formula(text: str) -> bool:
    """Whether a spreadsheet would run the text. A signed number is no formula."""
    plain = unicodedata.normalize("NFKC", text).strip()
    is_number = plain[-1:].isdigit() and as_number(plain) is not None
    return len(plain) > 1 and plain[0] in "=+-@" and not is_number


def _excel(frame: pd.DataFrame) -> bytes:
    """Write a workbook in which text is never a formula."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        text.data_type = "s"  # openpyxl would store =… as a formula
        return text

    for record in [frame.columns, *frame.itertuples(index=False)]:
        sheet.append([cell(value) for value in record])
    output = io.BytesIO()
    book.save(output)
    return output.getvalue()
