import csv
import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from qiskit_qnn.tables import write_predictions
from tests.tables.samples import refusal

SHARES = np.array([[0.75, 0.25], [0.125, 0.875]])
FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1+1", "\t=1+1", "＝1+1", "-1+1", "-inf"]


def written(*args):
    stream = io.StringIO()
    write_predictions(stream, *args)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv", pd.read_csv),
        ("out", pd.read_csv),
        ("out.tsv", pd.read_table),
        ("out.XLSX", pd.read_excel),
        ("out.parquet", pd.read_parquet),
    ],
)
def test_each_format_comes_back(name, read):
    write_predictions(name, "sign", np.array([-1, 1]), SHARES, np.array([-1, 1]))
    expected = {"sign": [-1, 1], "probability_-1": [0.75, 0.125], "probability_1": [0.25, 0.875]}
    pd.testing.assert_frame_equal(read(name), pd.DataFrame(expected))


def test_numbers_and_plain_text_are_written_bare():
    assert written("y", [-1.5, 2.0], None, None) == "y\n-1.5\n2.0\n"
    assert written("y", ["+1", "-1", "-", "Krähe"]) == "y\n+1\n-1\n-\nKrähe\n"


@pytest.mark.parametrize("text", FORMULAS)
def test_csv_holds_no_formula(text):
    assert list(csv.reader(io.StringIO(written(text, [text])))) == [[f"'{text}"]] * 2


def test_another_separator_cannot_split_off_a_formula():
    assert written("y", ["a;=1+1"]) == '"y"\n"a;=1+1"\n'


def test_excel_holds_text_as_text():
    labels = [*FORMULAS, "#N/A", "007"]
    write_predictions("out.xlsx", "=A1", labels)
    cells = [row[0] for row in openpyxl.load_workbook("out.xlsx").active]
    assert [(cell.value, cell.data_type) for cell in cells] == [(t, "s") for t in ["=A1", *labels]]


def test_a_format_that_cannot_be_written_leaves_no_file():
    assert ".xlsx" in refusal(write_predictions, "out.xls", "y", [1])
    assert not Path("out.xls").exists()
