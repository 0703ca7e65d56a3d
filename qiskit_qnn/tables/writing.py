"""Predictions as a table that is safe to open in a spreadsheet."""

import csv
import io
import unicodedata
from pathlib import Path
from typing import TextIO

import numpy as np
import openpyxl
import pandas as pd
from numpy.typing import ArrayLike
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from qiskit_qnn.errors import DataError
from qiskit_qnn.files import write_atomically
from qiskit_qnn.tables.binary import PARQUET_SUFFIXES
from qiskit_qnn.tables.cells import as_number
from qiskit_qnn.tables.limits import check_limit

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
    predictions = np.asarray(predictions)
    if predictions.ndim > 1:
        frame = pd.DataFrame(predictions).rename(columns=lambda k: f"{label_name}_{k + 1}")
    else:
        frame = pd.DataFrame({label_name: predictions})
    if probabilities is not None:
        if classes is None:
            raise ValueError("Probabilities need the classes that they belong to.")
        names = [f"probability_{name}" for name in np.asarray(classes).tolist()]
        shares = pd.DataFrame(np.asarray(probabilities), index=frame.index, columns=names)
        frame = pd.concat([frame, shares], axis="columns")
    if not isinstance(destination, str | Path):
        destination.write(_delimited(frame, ","))
        return
    path = Path(destination)
    suffix = path.suffix.lower()
    check_destination(path, len(frame))
    if suffix == ".xlsx":
        content = _excel(frame)
    elif suffix in PARQUET_SUFFIXES:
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


def _records(frame: pd.DataFrame) -> list[tuple[object, ...]]:
    return [tuple(frame.columns), *frame.itertuples(index=False, name=None)]


def _delimited(frame: pd.DataFrame, separator: str) -> str:
    records = [[_inert(v) if isinstance(v, str) else v for v in row] for row in _records(frame)]
    # A spreadsheet that splits on another separator must not find a formula after it.
    texts = {value for row in records for value in row if isinstance(value, str)}
    splittable = any(mark in text for text in texts for mark in ",;\t\r")
    output = io.StringIO()
    csv.writer(
        output,
        delimiter=separator,
        lineterminator="\n",
        quoting=csv.QUOTE_NONNUMERIC if splittable else csv.QUOTE_MINIMAL,
    ).writerows(records)
    return output.getvalue()


def _inert(text: str) -> str:
    """The text, behind an apostrophe if a spreadsheet would take it for a formula."""
    plain = unicodedata.normalize("NFKC", text).strip()
    is_formula = len(plain) > 1 and plain[0] in "=+-@"
    is_signed_number = plain[-1:].isdigit() and as_number(plain) is not None
    return f"'{text}" if is_formula and not is_signed_number else text


def _excel(frame: pd.DataFrame) -> bytes:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        text.data_type = "s"  # openpyxl would store =… as a formula
        return text

    for record in _records(frame):
        sheet.append([cell(value) for value in record])
    output = io.BytesIO()
    book.save(output)
    return output.getvalue()
