"""Headers, column types, identifiers and labels."""

import numpy as np
import pandas as pd
import pytest

from qiskit_qnn.tables import cells as limits
from qiskit_qnn.tables import read_dataset
from tests.tables.samples import BIRDS, HEADERLESS, KINDS, refusal, saved, with_column, with_labels

SCATTERED = [(7919 * n) % 10_007 for n in range(1, 31)]


def test_describe_says_what_was_read():
    rows = [f"{n or ''},{line}" for n, line in enumerate(BIRDS.splitlines())]
    assert read_dataset(saved("\n".join(rows))).describe() == [
        "Read 6 rows from table.csv.",
        "Label: kind, with 2 classes: Crow (3), Rook (3)",
        "Numeric features (2): wing_mm, mass_g",
        "Categorical features (1): site",
        "Missing values, to be filled in: site (1), wing_mm (1), mass_g (1)",
        "Left out: column_1 (row numbers)",
    ]


def test_columns_are_chosen_by_name_or_position():
    path = saved(BIRDS)
    assert list(read_dataset(path, target="KIND", features=["Mass g", 1]).X) == ["site", "mass_g"]
    assert list(read_dataset(path, drop=["2"]).X) == ["site", "mass_g"]
    iris = read_dataset("iris", target="petal width (cm)", drop=[1], task="regression")
    assert (len(iris.numeric), iris.categorical, iris.y.dtype) == (2, ("target",), float)


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"target": "colour"}, "no column 'colour'. Choose from site, wing_mm"),
        ({"target": 0}, "position from 1 to 4"),
        ({"features": ["kind"]}, "is the label"),
        ({"drop": ["site", "wing_mm", "mass_g"]}, "no features"),
        ({"task": "ranking"}, "Choose from classification, regression"),
        ({"task": "regression"}, "'Crow' in row 2, but regression needs numbers"),
        ({"task": "regression", "target": "wing_mm"}, "'NA' in row 4, so the label is missing"),
    ],
)
def test_wrong_choices_are_explained(choices, expected):
    assert expected in refusal(read_dataset, saved(BIRDS), **choices)


@pytest.mark.parametrize("target", [None, "column_4", 4, "4"])
def test_a_file_with_no_header_keeps_its_first_row(target):
    dataset = read_dataset(saved(HEADERLESS), target=target)
    assert dataset.y.tolist() == KINDS
    assert "No header found" in dataset.describe()[1]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("0,1,2\n.5,.7,0\n.1,.2,1\n", 2),
        ("0,1,target\n.5,.7,a\n.1,.2,b\n", 2),
        ("400,402,404,class\n.5,.7,.9,0\n.1,.2,.3,1\n", 2),
        ("size,2020,class\n.5,.7,0\n.1,.2,1\n", 2),
        ("Na,K,type\n.5,.7,0\n.1,.2,1\n", 2),
        ("colour,vote\nred,y\nblue,n\nred,n\n", 3),
        ("red,y\nblue,n\nred,n\nblue,y\n", 4),
        ("0,1,2\n3,1,0\n2,2,2\n", 3),
        ("5.1,3.5,1.4,rare\n4.9,3.0,1.3,b\n4.7,3.2,1.5,b\n", 3),
        ("?,NA,a\n.5,.7,b\n.1,.2,a\n", 3),
    ],
)
def test_headers_are_told_from_data(text, rows):
    assert len(read_dataset(saved(text)).X) == rows


def test_naming_the_label_settles_a_header_of_numbers():
    path = saved("3.5,9.1,class\n.5,.7,a\n.1,.2,b\n")
    assert read_dataset(path, target="class").numeric == ("3.5", "9.1")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "tall", "2"], "'tall' in row 3, where a number belongs"),
        (["lost"] * 5 + ["1.5", "2"], "'lost' in row 2"),
        ([*SCATTERED, "#DIV/0!"], "'#DIV/0!' in row 32"),
        (["1.5", "-inf"], "'-inf' in row 3, which isn't finite"),
        (["1.5", "1e999"], "isn't finite"),
        (["1.5", "2,5"], "'1.5' in row 2 but '2,5' in row 3"),
        (["12%", "15%"], "'12%' in row 2, a number with a unit"),
        (["$5", "$6"], "a number with a unit"),
        ([f"{n / 10} mm" for n in SCATTERED], "a number with a unit"),
        (["Crow", "crow", "Crow"], "'crow' in row 3 beside 'Crow' in row 2"),
        (["Crow", "Crow.", "Crow"], "'Crow.' in row 3 beside"),
        ([*SCATTERED, "1O5", "2O7", "3O9"], "'1O5' in row 32"),
        ([*SCATTERED, "12 kg", "about 30", "<5", "17g"], "'12 kg' in row 32"),
        ([*SCATTERED, "10-12", "3-4", "20-30"], "'10-12' in row 32"),
        ([*SCATTERED, "100-200", "300-400", "250-300"], "'100-200' in row 32"),
        ([1, 2, 3] * 10 + ["two"], "'two' in row 32"),
        ([n / 10 for n in SCATTERED] + ["A1", "B2", "C3"], "'A1' in row 32"),
    ],
)
def test_ambiguous_columns_are_refused_until_dropped(cells, expected):
    path = with_column("v", cells)
    message = refusal(read_dataset, path)
    assert message.startswith("table.csv: column 'v'")
    assert expected in message
    assert list(read_dataset(path, drop=["v"]).X) == ["x"]


@pytest.mark.parametrize("text", ["v;y\n1.234;a\n950;b\n", 'v,y\n"1,234",a\n950,b\n'])
def test_a_mark_that_could_be_either_is_refused(text):
    assert "could be 1.234 or 1234" in refusal(read_dataset, saved(text))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["None", "mild", "NA", "?"], ["None", "mild", None, None]),
        (["EU", "NA", "AS", ""], ["EU", "NA", "AS", None]),
        (["Na", "K", "-", "+"], ["Na", "K", "-", "+"]),
        (["1st", "2nd", "3rd", "1st"], ["1st", "2nd", "3rd", "1st"]),
        (["2", "4", "more"] * 5, ["2", "4", "more"] * 5),
        (["A", "B", "01", "A"], ["A", "B", "01", "A"]),
        (["\u00e9", "e\u0301"], ["é", "é"]),
    ],
)
def test_categories_are_kept_as_spelt(cells, expected):
    assert (
        read_dataset(with_column("v", cells)).X["v"].equals(pd.Series(expected, dtype=limits.TEXT))
    )


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("n", range(1, 31), "row numbers"),
        ("n", range(5001, 5031), "row numbers"),
        ("", SCATTERED, "row numbers"),
        ("Unnamed: 0", [0, 1, 2] * 10, "row numbers"),
        ("PassengerId", SCATTERED, "an identifier"),
        ("Sample code number", [*SCATTERED, SCATTERED[0]], "an identifier"),
        ("ring", [f"N{n}" for n in SCATTERED], "different in every row"),
        ("remark", [f"seen at pond {n % 25}" for n in range(30)], "free text"),
        ("ticket", [*SCATTERED, "PC 17599", "A/5 21171", "W./C. 6608"], "codes"),
        ("ticket", ["PC 17599", "113803", "A/5 21171", "373450", "330877"], "codes"),
        ("zip", [*SCATTERED, "10001-1000", "20002-4312", "30303-0001"], "codes"),
        ("icd", [n / 10 for n in SCATTERED] + [f"V{n}.1" for n in range(10)], "codes"),
        ("name", ["Ann", "Bo", "Cy", "Di", "Ed"], "different in every row"),
        ("boat", [*range(1, 17)] * 2 + ["A", "B", "C", "D", "C D", "13 15"], "codes"),
        ("cabin", ["C85", "E46", "G6"] + [""] * 12, "different in every row"),
        ("cabin", [f"C{n % 12}" for n in range(14)] + [""] * 40, "too many different values"),
        ("cabin", ([f"C{n}" for n in range(60)] + [""] * 90) * 9, "too many different values"),
        ("who", [f"Braund, Mr. {name}" for name in "ABCDE"], "free text"),
        ("surname", [f"S{n}" for n in range(40)] * 3, "too many different values"),
        ("surname", [f"S{n}" for n in range(200)] * 10, "too many different values"),
        ("id", np.random.default_rng(0).permutation(30), "row numbers"),
        ("v", [""] * 30, "no values"),
    ],
)
def test_identifiers_are_left_out_unless_asked_for(name, cells, reason):
    path = with_column(name, cells)
    dataset = read_dataset(path)
    assert list(dataset.X) == ["x"]
    assert reason in dataset.describe()[-1]
    assert read_dataset(path, features=[1, "x"]).X.shape[1] == 2


def test_more_categories_than_the_limit_are_left_out_and_cannot_be_asked_for():
    path = with_column("v", [f"c{n}" for n in range(limits.MAX_CATEGORIES + 1)] * 3)
    assert "too many different values" in read_dataset(path).left_out["v"]
    assert "than the limit of 1,000" in refusal(read_dataset, path, features=["v"])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("year", range(1990, 2020)),
        ("age", range(18, 48)),
        ("rank", np.random.default_rng(0).permutation(30) + 1),
        ("price", SCATTERED),
        ("acid", SCATTERED),
        ("body mass index", SCATTERED),
        ("index", [n / 100 for n in SCATTERED]),
        ("site_id", [1, 2, 3] * 10),
    ],
)
def test_real_features_are_not_taken_for_identifiers(name, cells):
    assert read_dataset(with_column(name, cells)).X[name].tolist() == list(cells)


@pytest.mark.parametrize("date", ["2024-03-0{}", "0{}/03/24", "{}.3.2024 10:30", "{} March 2024"])
def test_dates_are_neither_numbers_nor_categories(date):
    path = with_column("day", [date.format(day) for day in (1, 2, 1, 2)])
    assert "dates" in read_dataset(path).left_out["day"]
    assert "a date or a time" in refusal(read_dataset, path, features=["day"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["-1", "1"], [-1, 1]),
        (["0.0", "1.0"], [0, 1]),
        (["-1", "+1"], ["-1", "+1"]),
        (["007", "010"], ["007", "010"]),
        (["TRUE", "FALSE"], ["TRUE", "FALSE"]),
        (["None", "mild"], ["None", "mild"]),
        (["NA", "EU"], ["NA", "EU"]),
        (["1", "2", "many"], ["1", "2", "many"]),
    ],
)
def test_labels_stay_as_spelt(cells, expected):
    y = read_dataset(with_labels(cells * 2)).y
    assert y.tolist() == expected * 2
    assert (y.dtype == np.int64) == isinstance(expected[0], int)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a", "b", ""], "nothing in row 4, so the label is missing"),
        (["a", "b", "NA"], "If that is a class, give it another name"),
        (["1", "2", "?"], "'?' in row 4, so the label is missing"),
        (["", ""], "the label is missing (2 rows in all)"),
        (["Crow", "Rook", "crow"], "'crow' in row 4 beside 'Crow' in row 2"),
        (["1", "+1", "2"], "'+1' in row 3 beside '1'"),
        (["1", "2.5"], "'2.5' in row 3, so the label holds measurements"),
        (SCATTERED, "30 different numbers in 30 rows"),
        (["1", "2"] * 10 + ["l"], "'l' in row 22, but the other labels are numbers"),
        ([f"N{n}" for n in SCATTERED], "as an identifier does"),
        (["a", "a"], "only one class"),
    ],
)
def test_doubtful_labels_are_refused(cells, expected):
    assert expected in refusal(read_dataset, with_labels(cells))


def test_regression_labels_follow_the_files_decimal_mark():
    dataset = read_dataset(saved("x;y\n0,5;1,234\n1,5;2\n"), task="regression")
    assert dataset.y.tolist() == [1.234, 2.0]


@pytest.mark.parametrize(("written", "name"), [("# of rooms", "# of rooms"), ("# rooms", "rooms")])
def test_a_first_name_with_a_hash_can_be_given_as_written(tmp_path, written, name):
    rows = "".join(f"{n % 5},{n / 7},{'ab'[n % 2]}\n" for n in range(20))
    (path := tmp_path / "flats.csv").write_text(f"{written},area,kind\n{rows}")
    assert read_dataset(path).numeric == (name, "area")
    assert read_dataset(path, drop=[written]).numeric == ("area",)


@pytest.mark.parametrize(
    "odd",
    [
        *["**Adelie**", "'Adelie'", "<b>adelie</b>", "'Adelie", "Adelie*", "Adélie", "(Adelie)"],
        *["b'Adelie'", "~~Adelie~~", "- Adelie", "#Adelie", "Adelie/", "{Adelie}", "<Adelie>"],
        *["<b>Adelie</b>&nbsp;", r"\textbf{Adelie}", r"Adelie\n", "Adelie†", "Adelie…"],
    ],
)
def test_a_decorated_label_is_no_class_of_its_own(odd):
    message = refusal(read_dataset, with_labels(["Adelie", "Gentoo"] * 9 + [odd]))
    assert f"{odd!r} in row 20 beside 'Adelie'" in message


def test_a_short_label_in_brackets_is_no_class_of_its_own():
    assert "'[no]' in row 20" in refusal(read_dataset, with_labels(["yes", "no"] * 9 + ["[no]"]))


@pytest.mark.parametrize(
    "pair",
    [("A", "A*"), ("AAA", "AAA-"), ("<=50K", ">50K"), ("C", "C++"), ("dose 15", "dose 1.5")],
)
def test_a_rare_class_may_differ_by_a_sign(pair):
    assert read_dataset(with_labels([pair[0]] * 20 + [pair[1]])).y.nunique() == 2


@pytest.mark.parametrize(
    ("first", "row", "rows"),
    [
        ("2019,2020,2021", "{0}.5,{0},{1}", 30),
        ("2020,2010,1995,class", "{0}00,{0}11,{0}22,{1}", 30),
        ("2019,2020,kind", "{0},{0}.5,c{1}", 30),
        ("440,532,650,kind", "0.{0},1.{0},{0},c{1}", 30),
        ("400.5,410.2,431.7,kind", "0.{0},1.{0},{0},c{1}", 30),
        ("1,2,5,kind", "0.{0},1.{0},{0},c{1}", 30),
        ("first,1,2,5,0", "name{0},0.{0},1.{0},{0},{1}", 31),
        ("1990,1995,rare", "19{0:02},20{0:02},c{1}", 31),
        ("1990,1995,c1", "{0},{0}.5,c{1}", 31),
    ],
)
def test_years_and_wavelengths_above_other_numbers_are_a_header(first, row, rows):
    text = "\n".join([first, *(row.format(n * 7 % 31, n % 2) for n in range(30))])
    assert len(read_dataset(saved(text)).X) == rows
