"""Predictions as a table that is safe to open in a spreadsheet."""

import csv
import io
import unicodedata
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qiskit_qnn.errors import DataError
from qiskit_qnn.files import write_atomically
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
    texts = set(map(str, [*frame, *frame.select_dtypes(["str", object]).to_numpy().flat]))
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
