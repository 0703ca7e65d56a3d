"""However a file is saved, it reads as the clean one does, or the error says why not."""

import csv
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine

from qiskit_qnn.tables import cells as limits
from qiskit_qnn.tables import read_dataset
from qiskit_qnn.tables import sources as binary
from tests.tables.samples import (
    BIRDS,
    FEATURES,
    HEADERLESS,
    KINDS,
    assert_is_birds,
    refusal,
    saved,
)

SEMICOLONS = BIRDS.replace(",", ";")
SAME = {
    "clean": BIRDS,
    "crlf": BIRDS.replace("\n", "\r\n"),
    "cr": BIRDS.replace("\n", "\r"),
    "no final newline": BIRDS.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": BIRDS.replace(",", "\t"),
    "bars": BIRDS.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "points group thousands": SEMICOLONS.replace(".", ",").replace("3750", "3.750"),
    "with tabs too": BIRDS.replace(",", "\t").replace(".", ",").replace("3750", "3.750"),
    "commas group thousands": BIRDS.replace("3750", '"3,750"'),
    "spaces group thousands": BIRDS.replace("3750", "3\u202f750"),
    "exponent": BIRDS.replace("3750", "3.75E+03"),
    "full-width digits": BIRDS.replace("3750", "３７５０"),
    "other missing mark": BIRDS.replace("NA", "?"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "bom": BIRDS.encode("utf-8-sig"),
    "utf-16": BIRDS.encode("utf-16"),
    "spaces": BIRDS.replace(",", " , ").replace("\n", "\u00a0\n"),
    "quotes after spaces": BIRDS.replace(",Crow", ', "Crow"'),
    "blank lines": "\n" + BIRDS.replace("\n", "\n  \n"),
    "separator rows": ",,,\n" + BIRDS + ",,,\n,,,\n",
    "empty last column": BIRDS.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in BIRDS.splitlines()),
    "some rows padded": BIRDS.replace("Crow", "Crow,"),
}


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"year {number}")
        for row in rows:
            sheet.append(row)
    return book


@pytest.mark.parametrize("name", SAME)
def test_saved_differently_reads_the_same(name):
    assert_is_birds(saved(SAME[name]))


def test_excel_and_parquet_read_the_same():
    frame = FEATURES.assign(kind=KINDS)
    frame.to_excel("birds.xlsx", index=False, startrow=2, startcol=1)
    assert_is_birds(Path("birds.xlsx").rename("BIRDS.XLSX"))
    typed = frame.astype({"site": "category", "mass_g": "Int64"}).set_axis([9, 4, 7, 1, 3, 2])
    typed.to_parquet("birds.parquet")
    assert_is_birds("birds.parquet")


def test_a_named_parquet_index_is_not_the_label():
    FEATURES.assign(kind=KINDS, id=[9, 4, 7, 1, 3, 2]).set_index("id").to_parquet("b.parquet")
    assert_is_birds("b.parquet")


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_come_back_whatever_the_separator(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rng.integers(4, 30), rng.integers(1, 6))).round(2) * 8 + 0.125
    words = ["O'Neil", "a, b", "x; y", 'say "hi"', "'tis", "p|q", "back\\slash", "plain"]
    labels = np.resize(rng.choice(words, 2, replace=False), len(values))
    separator, header = ",;\t|"[seed % 4], bool(rng.integers(2))
    frame = pd.DataFrame(values).add_prefix("width, cm ").assign(y=labels)
    frame.to_csv("t.csv", sep=separator, decimal=rng.choice([".", ","]), index=False, header=header)
    dataset = read_dataset("t.csv")
    np.testing.assert_array_equal(dataset.X, values)
    assert dataset.y.tolist() == labels.tolist()


@pytest.mark.parametrize("word", ["año", "Krähe", "Größe", "São", "élevé", "ærø", "l’eau", "€"])
@pytest.mark.parametrize("repeats", [0, 20])
def test_a_western_excel_csv_is_read_and_its_encoding_named(word, repeats):
    text = (BIRDS + HEADERLESS * repeats).replace("Crow", word).replace("site", word)
    dataset = read_dataset(saved(text.encode("cp1252")), features=[1])
    assert dataset.y[0] == dataset.X.columns[0] == word
    assert f"Windows-1252. If {word!r} looks wrong" in dataset.describe()[1]


def test_another_older_encoding_is_shown_up():
    dataset = read_dataset(saved(BIRDS.replace("Crow", "ворона").encode("cp1251")))
    assert "If 'âîðîíà' looks wrong, save it as UTF-8" in dataset.describe()[1]


def test_an_accent_far_into_the_file_is_utf8():
    dataset = read_dataset(saved(BIRDS + HEADERLESS * 2000 + "north,1,2,Krähe\n"))
    assert dataset.y.iloc[-1] == "Krähe"


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer, load_digits])
def test_bundled_sets_equal_scikit_learns(load):
    bunch, dataset = load(), read_dataset(load.__name__.removeprefix("load_"))
    np.testing.assert_array_equal(dataset.X, bunch.data)
    assert dataset.y.tolist() == bunch.target_names[bunch.target].tolist()


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ("", "t.csv", "t.csv is empty"),
        ("a,b\n", "t.csv", "no rows of data"),
        ("a\n1\n3\n", "t.csv", "only one column"),
        (bytes(range(256)) * 9, "t.csv", "isn't text"),
        (BIRDS, "t.xlsx", "not an Excel file"),
        (BIRDS, "t.parquet", "not a Parquet file"),
        (BIRDS, "t.xls", "Save it as .xlsx"),
        (BIRDS.replace("3800,", '3800,"'), "t.csv", "row 3 can't be read"),
        (BIRDS.replace("40.25,", ""), "t.csv", "row 3 ('south, 3800, Rook') has 3 fields"),
        (BIRDS.replace("40.25", "40,25"), "t.csv", "has 5 fields where other rows have 4"),
        (BIRDS.replace("kind\n", "kind\n,mm,g,\n"), "t.csv", "row 2 ('mm, g') both stand above"),
        (BIRDS + "Total,195.55,17900,\n", "t.csv", "row 8 ('Total, 195.55, 17900') sums up"),
        (BIRDS.replace("mass_g", "Wing mm"), "t.csv", "columns 2 and 3 are both named"),
        ("a,b,\n1,x,\n2,y,note\n", "t.csv", "'note' in row 3, past the last name"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unreadable_files_name_the_cause(content, name, expected):
    message = refusal(read_dataset, saved(content, name))
    assert message.startswith(name)
    assert expected in message


@pytest.mark.parametrize("source", ["absent.csv", ".", "file:///absent.csv"])
def test_only_local_files_are_read(source):
    assert "isn't a file" in refusal(read_dataset, source)


def test_a_file_url_is_not_followed():
    assert "isn't a file" in refusal(read_dataset, saved(BIRDS).resolve().as_uri())


def test_several_sheets_are_refused_unless_hidden():
    book = workbook(csv.reader(io.StringIO(BIRDS)), [["a", "b"], [1, 2]])
    book.save("b.xlsx")
    assert "several sheets: year 0, year 1" in refusal(read_dataset, "b.xlsx")
    book["year 1"].sheet_state = "hidden"
    book.save("b.xlsx")
    assert_is_birds("b.xlsx")


def test_a_sheet_of_notes_is_passed_over():
    workbook([["Read me"], ["Counted in May"]], csv.reader(io.StringIO(BIRDS))).save("b.xlsx")
    assert_is_birds("b.xlsx")
    assert "Read the sheet 'year 1'" in read_dataset("b.xlsx").describe()[1]


def test_a_category_called_average_is_no_summary():
    assert len(read_dataset(saved(BIRDS + "average,39,3700,Crow\n")).X) == 7


def test_a_zip_that_is_no_workbook_is_refused():
    with zipfile.ZipFile("b.xlsx", "w") as archive:
        archive.writestr("birds.csv", BIRDS)
    assert "not an Excel file" in refusal(read_dataset, "b.xlsx")


def test_nested_parquet_columns_are_refused():
    pd.DataFrame({"v": [[1], [2]], "y": [0, 1]}).to_parquet("b.parquet")
    assert "lists or records in v" in refusal(read_dataset, "b.parquet")


def test_a_file_past_the_size_limit_is_refused():
    with saved("").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    assert "more bytes than the limit" in refusal(read_dataset, "table.csv")


def test_a_file_past_the_column_limit_is_refused():
    row = ",".join(["1"] * (limits.MAX_COLUMNS + 1))
    assert "more columns than the limit" in refusal(read_dataset, saved(f"{row}\n{row}\n"))


def test_a_far_off_cell_is_refused_before_the_sheet_is_filled_in():
    book = workbook([["x", "y"], [1, 2]])
    book["year 0"].cell(row=30_000, column=4_000, value=1)
    book.save("b.xlsx")
    assert "more cells than the limit" in refusal(read_dataset, "b.xlsx")


def test_the_unpacked_size_is_limited(monkeypatch):
    monkeypatch.setattr(binary, "MAX_UNPACKED_BYTES", 100)
    FEATURES.to_excel("b.xlsx")
    FEATURES.to_parquet("b.parquet")
    for name in ("b.xlsx", "b.parquet"):
        assert "once unpacked" in refusal(read_dataset, name)


@pytest.mark.filterwarnings("error")
def test_a_sheet_with_rows_of_several_lengths_reads_without_a_warning():
    workbook([["Birds of 2024"], [], *csv.reader(io.StringIO(BIRDS))]).save("b.xlsx")
    assert_is_birds("b.xlsx")


def test_a_parquet_file_with_no_columns_is_empty():
    pd.DataFrame(index=["a", "b"]).to_parquet("b.parquet")
    assert refusal(read_dataset, "b.parquet") == "b.parquet is empty."


@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_of_wide_characters_is_utf8(shift):
    crow, rook = "烏" * 400, "鴉" * 400
    dataset = read_dataset(saved("x" * shift + "x,y\n" + f"1,{crow}\n2,{rook}\n" * 60))
    assert (dataset.y.tolist(), dataset.notes) == ([crow, rook] * 60, ())


@pytest.mark.parametrize("row", ["{n}.5,{note},{kind}", "{note};x;{kind}", "{n}\t{kind}\t{note}"])
@pytest.mark.parametrize("marks", [('"', '"'), ('"big', '5"'), ('"big', '"small')])
@pytest.mark.parametrize("second", [11, 30])
def test_two_stray_quotes_swallow_no_rows(row, marks, second):
    notes = dict(zip((10, second), marks, strict=True))
    rows = [row.format(n=n, note=notes.get(n, "ok"), kind="ab"[n % 2]) for n in range(1, 61)]
    message = refusal(read_dataset, saved("\n".join(rows)))
    assert re.findall(r"\d+", message) == ["10", str(second)]


@pytest.mark.parametrize("text", ["Main St, 4\nLeeds, UK", "a, b\nc, d, e\nf, g", "1\n2\n3"])
def test_quoted_lines_that_hold_the_separator_are_one_cell(text):
    pd.DataFrame({"n": [5, 7], "text": text, "y": [0, 1]}).to_csv("t.csv", index=False)
    assert read_dataset("t.csv").X.text.tolist() == [text, text]
