import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from qiskit_qnn.tables import (
    dump_preprocessor,
    load_preprocessor,
    read_dataset,
    read_for_prediction,
)
from qiskit_qnn.tables.cells import TEXT
from tests.tables.samples import BIRDS, FEATURES, HEADERLESS, fitted_on, refusal, saved, with_column


@pytest.fixture
def fitted():
    return fitted_on(saved(BIRDS, "train.csv"))


def test_columns_match_in_any_order_and_case(fitted):
    FEATURES.iloc[:, ::-1].rename(columns=str.upper).assign(note="?").to_csv("new.csv")
    assert_frame_equal(read_for_prediction("new.csv", fitted)[0], FEATURES)


@pytest.mark.parametrize("training", [BIRDS, HEADERLESS])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5], [0], [2], [4]])
def test_a_file_with_no_header_is_read_by_position(training, labelled, rows):
    fitted = fitted_on(saved(training))
    new = FEATURES.iloc[rows].reset_index(drop=True)
    (new.assign(kind="Crow") if labelled else new).to_csv("new.csv", header=False, index=False)
    frame, notes = read_for_prediction("new.csv", fitted)
    assert_frame_equal(frame.set_axis(new.columns, axis="columns"), new)
    assert "No header found" in notes[0]


def test_an_empty_column_that_could_shift_the_others_is_refused():
    fitted = fitted_on(saved("1,.5,.6\n2,.7,.8\n"), target=1)
    assert "unclear which column" in refusal(read_for_prediction, saved("1,2,\n3,5,\n"), fitted)


def test_every_row_gives_a_row(fitted):
    text = "site,wing_mm,mass_g\n,,\n\nnorth,1,2\nNA,NA,NA\n,,\n"
    frame, notes = read_for_prediction(saved(text), fitted)
    assert frame.isna().all(axis="columns").tolist() == [True, False, True]
    assert "Skipped 1 empty row" in notes[0]
    assert notes[-1] == "Every feature is missing in 2 rows: 2, 5."


def test_unseen_categories_are_reported(fitted):
    text = "site,wing_mm,mass_g\neast,1,2\nNorth,1,2\neast,1,2\n"
    frame, [note] = read_for_prediction(saved(text), fitted)
    assert frame.site.tolist() == ["east", "north", "east"]
    assert "site has categories that training never saw, in 2 rows: east" in note


@pytest.mark.parametrize("cells", [["01", "A", "B"], ["NA", "EU", "AS"]])
def test_one_row_is_typed_as_in_training(cells):
    fitted = fitted_on(with_column("v", cells))
    frame, notes = read_for_prediction(saved(f"x,v\n1,{cells[0]}\n"), fitted)
    assert_frame_equal(frame, pd.DataFrame({"v": pd.array(cells[:1], TEXT), "x": [1.0]}))
    assert notes == []


def test_a_single_column_is_enough():
    fitted = fitted_on(saved(BIRDS), features=["wing_mm"])
    for text in ("wing_mm\n1.5\n2\n", "1.5\n2\n", 'wing_mm\n"1,5"\n2\n'):
        assert read_for_prediction(saved(text), fitted)[0].wing_mm.tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("site,wing_mm\nnorth,1\n", "no column 'mass_g'"),
        ("a,b,c\nnorth,1,2\n", "no column 'site', 'wing_mm', 'mass_g'"),
        ("north,1\nsouth,2\n", "no header and 2 columns"),
        ("site,wing_mm,mass_g\nnorth,long,2\n", "'wing_mm' has 'long' in row 2"),
        ("site,wing_mm,mass_g\n", "no rows of data"),
    ],
)
def test_unfit_files_are_explained(fitted, text, expected):
    assert expected in refusal(read_for_prediction, saved(text), fitted)


def test_bundled_names_work():
    frame, notes = read_for_prediction("iris", fitted_on("iris"))
    assert_frame_equal(frame, read_dataset("iris").X)
    assert notes == []


def test_a_name_that_ends_in_a_line_break_is_not_a_single_column():
    fitted = fitted_on(saved(BIRDS), features=["wing_mm"])
    frame, _ = read_for_prediction(saved('"wing_mm\n",kind\n1.5,Crow\n2,Rook\n'), fitted)
    assert frame.wing_mm.tolist() == [1.5, 2]


GERMAN = "price\trooms\ty\n380.000\t2,5\ta\n95.000\t3\tb\n"
ENGLISH = 'price,rooms,y\n"380,000",2.5,a\n"95,000",3,b\n'


@pytest.mark.parametrize(
    ("training", "new", "price"),
    [
        (GERMAN, "price\trooms\n380.000\t3\n", 380_000),
        (GERMAN, "price\trooms\n380,125\t3\n", 380.125),
        (GERMAN.replace(".", ""), "price\trooms\n380.000\t3\n", 380_000),
        (GERMAN.replace("\t", ";"), "380.000;3\n", 380_000),
        (ENGLISH, 'price,rooms\n"380,000",3\n', 380_000),
        # These files show a style of their own.
        (GERMAN, "price\trooms\n380.125\t2.5\n", 380.125),
        (GERMAN, "price,rooms\n380.125,3\n", 380.125),
        (GERMAN, '{"price": 380.125, "rooms": 3}', 380.125),
        (ENGLISH, "price;rooms\n380.000;2,5\n", 380_000),
    ],
)
def test_a_model_remembers_how_its_file_wrote_numbers(training, new, price):
    fitted = load_preprocessor(dump_preprocessor(fitted_on(saved(training))))
    assert read_for_prediction(saved(new), fitted)[0].price.tolist() == [price]


def test_one_column_and_a_frame_of_text_are_read_as_in_training():
    fitted = fitted_on(saved(GERMAN), features=["price"])
    assert read_for_prediction(saved("price\n380.000\n"), fitted)[0].price.tolist() == [380_000]
    assert fitted.transform(pd.DataFrame({"price": ["380.000"]}))[0] == 380_000
    assert fitted.transform(pd.DataFrame({"price": [380.125, "?"]}))[0] == 380.125


@pytest.mark.parametrize(
    ("training", "new"),
    [(GERMAN.replace("\t", ";"), "price\trooms\n380.000\t3\n"), (ENGLISH, "380,000;3\n")],
)
def test_an_unclear_number_in_another_kind_of_file_is_refused(training, new):
    fitted = fitted_on(saved(training))
    assert "could be 380 or 380000" in refusal(read_for_prediction, saved(new), fitted)
