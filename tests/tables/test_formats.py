"""The forms in which tables are published, read for training and for prediction."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from qiskit_qnn.tables import (
    load_preprocessor,
    read_dataset,
    read_for_bare_model,
    read_for_prediction,
    sources,
)
from tests.tables.samples import (
    BIRDS,
    FEATURES,
    HEADERLESS,
    KINDS,
    assert_is_birds,
    fitted_on,
    refusal,
    saved,
)

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.arange(12) % 2
TABLE = np.column_stack([X, Y])
SPACED = BIRDS.replace("\n,", "\nNA,").replace(",,", ",NA,").replace(",", " ")
ARFF = """\
% Counted in May
@RELATION birds

@ATTRIBUTE site {north, south}
@ATTRIBUTE 'wing_mm' REAL
@attribute mass_g\tinteger
@attribute kind{Crow,Rook}
@DATA
% the first day
""" + SPACED.partition("\n")[2].replace("NA", "?").replace(" ", ",")
PUBLISHED = {
    "spaces": SPACED,
    "aligned": " " + SPACED.replace(" ", "   ").replace("\n", " \n  ").replace("3800", "\t3800"),
    "spaces and decimal commas": SPACED.replace(".", ","),
    "extra tabs": SPACED.replace(" ", "\t").replace("\t3250", "\t\t\t3250"),
    "extra tabs in the header": SPACED.replace(" ", "\t")
    .replace("site", "site\t")
    .replace("\tCrow", "\t\tCrow")
    .replace("\tRook", "\t\tRook"),
    "extra tabs in most rows": SPACED.replace(" ", "\t")
    .replace("north", "north\t")
    .replace("\t3450", "\t\t3450"),
    "extra tabs beside empty cells": BIRDS.replace(",", "\t").replace("\t3800", "\t\t3800"),
    "comment with no space": BIRDS.replace("Rook\n", "Rook\n#checked\n"),
    "title": "Birds of 2024\n\n" + BIRDS,
    "titles with commas": "Birds, 2024\nCounted by Ann, Bo, Cy, Di and Ed, in May\n" + BIRDS,
    "padded titles": "Birds of 2024,,,\nRows:,6,,\n,,,\n" + BIRDS,
    "title over spaces": "Birds that we saw in 2024\n" + SPACED,
    "title of as many words": "Birds that we saw\n\n" + SPACED,
    "comments": '# a, b, c, d\n#\n#5" long\n' + BIRDS + "# the end\n",
    "comments among spaces": SPACED.replace("Rook\n", "Rook\n# one more day\n"),
    "commented header": "# Counted in May\n# " + BIRDS,
    "commented header over spaces": "# " + SPACED,
    "commented commas over spaces": "# site,wing_mm,mass_g,kind\n" + SPACED.partition("\n")[2],
    "fenced": f"```csv\n{BIRDS}```\n",
    "arff": ARFF,
    "arff with quotes": ARFF.replace(",Crow", ", 'Crow'"),
    "arff with tabs": ARFF.replace(",", "\t").replace("% the", "  % the"),
    "keel": ARFF.replace("REAL", "real [36.7, 41.5]")
    .replace("@DATA", "@inputs site, wing_mm, mass_g\n@outputs kind\n@data")
    .replace("?", "<null>")
    .replace(",", ", "),
}


def assert_is_table(path):
    dataset = read_dataset(path)
    assert_array_equal(dataset.X, X)
    assert_array_equal(dataset.y, Y)
    assert_array_equal(read_for_prediction(path, fitted_on(path))[0], X)
    assert_array_equal(read_for_bare_model(path, None, 3)[0], X)
    return dataset


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_forms_read_as_the_clean_file(name):
    assert_is_birds(saved(PUBLISHED[name]))


@pytest.mark.parametrize("title", ["Birds of 2024", "Birds of 2024,,,", "# Birds of 2024"])
@pytest.mark.parametrize("table", [BIRDS, HEADERLESS])
def test_a_skipped_title_is_noted(title, table):
    dataset = read_dataset(saved(f"{title}\n{table}"))
    assert dataset.y.tolist() == KINDS
    assert "Skipped 1 line" in dataset.notes[0]
    assert "Birds of 2024'" in dataset.notes[0]


@pytest.mark.parametrize("header", ["", "# ring,wing_mm,kind\n"])
def test_first_rows_that_start_with_the_comment_mark_are_kept(header):
    dataset = read_dataset(saved(header + "# 1,39.5,a\n\n# 1,40.5,b\nnone,41.5,a\nnone,3,b\n"))
    assert dataset.X.iloc[:, 1].tolist() == [39.5, 40.5, 41.5, 3]


def test_a_title_of_two_cells_above_one_column_of_numbers_is_skipped():
    assert list(read_dataset(saved("By:,Ann,\nx,c,y\n.5,u,a\n.7,v,b\n.9,u,a\n")).X) == ["x", "c"]


def test_a_title_above_a_table_of_words_is_skipped():
    assert list(read_dataset(saved("Votes,,\na,b,c\ny,n,y\nn,y,n\n")).X) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEADERLESS.replace("39.1,", "", 1), "row 1 ('north, 3750, Crow') has 3 fields"),
        ("1 2\n1 2 3\n4 5 6\n", "row 1 ('1, 2') has 2 fields"),
        ("a,b\n.5,.7,0\n.1,.2,1\n", "row 1 ('a, b') has 2 fields"),
        ("# note\n\n" + SPACED.replace("3800", "38oo"), "'38oo' in row 5"),
        ('a,b,y\n"two\n\nlines",1,u\n\nc,2,v\nc,2.5x,v\nc,3,u\n', "'2.5x' in row 7"),
        (ARFF.replace("3800", "38oo"), "'38oo' in row 11"),
        (ARFF.replace("3800,", ""), "row 11 ('south, 40.25, Rook') has 3 fields"),
        (ARFF.partition("% the")[0] + "{0 north, 3 Crow}\n", "sparse ARFF"),
    ],
)
def test_a_damaged_row_is_named_by_its_line(text, expected):
    assert expected in refusal(read_dataset, saved(text))


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["", "a b c y", "Made up\na,b,c,y"])
def test_savetxt_comes_back(delimiter, header):
    np.savetxt("t.txt", TABLE, delimiter=delimiter, header=header, footer="that is all")
    assert assert_is_table("t.txt").layout[0] == ("a" if header else "column_1")


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_rs_row_names_are_left_out(separator):
    rows = [["name", "mass", "y"], *([n + 1, f"Bird, no. {n % 2}", n / 4, n % 2] for n in range(8))]
    lines = [separator.join(f'"{cell}"' for cell in row) for row in rows]
    dataset = read_dataset(saved("\n".join(lines)))
    assert dataset.X.iloc[1].to_dict() == {"name": "Bird, no. 1", "mass": 0.25}
    assert dataset.left_out == {"column_1": "row numbers"}


def test_spaces_with_a_tab_before_quoted_text():
    text = "".join(f'{n}.5   8   307.0\t"ford mk {n % 2}"\n' for n in range(6))
    assert read_dataset(saved(text)).X.iloc[2].tolist() == [2.5, 8, 307]


def test_arff_says_which_numbers_are_categories_and_may_hold_strings():
    head = "@relation r\n@attribute g {1,2}\n@attribute s string\n@attribute y {a,ä}\n@data\n"
    dataset = read_dataset(saved(head + "1,'O\\'Neil, J',a\n2,Li,ä\n", "t.arff"))
    assert dataset.X.to_dict("list") == {"g": ["1", "2"], "s": ["O'Neil, J", "Li"]}
    assert dataset.y.tolist() == ["a", "ä"]


def test_keel_names_its_label():
    path = saved(ARFF.replace("@DATA", "@outputs mass_g\n@data").replace("?,Crow", "1,Crow"))
    assert read_dataset(path, task="regression").y.name == "mass_g"


def test_an_empty_column_between_tabs_shifts_nothing():
    FEATURES.assign(wing_mm=None, site="x", mass_g=1.5, kind=KINDS).to_csv("t.tsv", sep="\t")
    assert read_dataset("t.tsv").left_out == {"column_1": "row numbers", "wing_mm": "no values"}


def test_a_first_name_is_found_without_savetxts_mark():
    np.savetxt("t.txt", TABLE[:, ::-1], header="y a b c", comments="#")
    assert_array_equal(read_dataset("t.txt", target="y").y, Y)


def test_only_the_first_unnamed_column_can_be_shuffled_row_numbers():
    order = np.random.default_rng(0).permutation(12) + 1
    np.save("t.npy", np.column_stack([order, order[::-1], Y]))
    dataset = read_dataset("t.npy")
    assert dataset.left_out == {"column_1": "row numbers"}
    assert_array_equal(dataset.X["column_2"], order[::-1])


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_text_is_unpacked_up_to_the_limit(suffix, module, monkeypatch):
    assert_is_birds(saved(module.compress(ARFF.encode()), f"b.arff.{suffix}"))
    cut = saved(module.compress(BIRDS.encode())[:-9], f"b.csv.{suffix}")
    assert "is damaged" in refusal(read_dataset, cut)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    large = saved(module.compress(BIRDS.encode() * 50), f"b.csv.{suffix}")
    assert "more bytes once unpacked" in refusal(read_dataset, large)


def test_a_zip_must_hold_one_file():
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.writestr("data/birds.csv", BIRDS)
        archive.writestr("__MACOSX/data/._birds.csv", "")
    assert_is_birds("b.zip")
    with zipfile.ZipFile("b.zip", "a") as archive:
        archive.writestr("more.csv", BIRDS)
    assert "holds data/birds.csv, more.csv" in refusal(read_dataset, "b.zip")


@pytest.mark.parametrize(
    "array",
    [TABLE, TABLE.astype(">f8"), TABLE.astype("S"), np.rec.fromarrays(TABLE.T, names="a,b,c,y")],
)
def test_an_array_is_a_table(array):
    np.save("t.npy", array)
    assert_is_table("t.npy")


@pytest.mark.parametrize(
    "arrays",
    [
        {"table": TABLE},
        {"y": Y, "X": X, "seed": 0},
        {"arr_0": Y[:, None] == 1, "arr_1": X.reshape(12, 3, 1)},
        {"data": X, "target": Y, "feature_names": ["a", "b", "c"]},
        {"x_train": X[:8], "y_train": Y[:8], "x_test": X[8:], "y_test": Y[8:]},
        {"Xtrain": X[:8], "ytrain": Y[:8], "Xtest": X[8:], "ytest": Y[8:]},
        {"label": Y, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]},
    ],
)
def test_several_arrays_are_features_and_label(arrays):
    np.savez("t.npz", **arrays)
    assert_is_table("t.npz")


def test_a_label_array_is_never_taken_for_a_feature():
    np.savetxt("t.txt", np.column_stack([Y, X]))
    np.savez("t.npz", X=X, y=Y)
    assert_array_equal(read_for_prediction("t.npz", fitted_on("t.txt", target=1))[0], X)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"X": X, "y": Y[:5]}, "the arrays X (12, 3), y (5,)"),
        ({"a": X, "b": X, "c": Y}, "Save the features as X"),
        ({"X": X * 1j}, "complex numbers"),
        ({"X": X[:0]}, "no rows"),
        ({"X": X.astype(object)}, "pickle"),
    ],
)
def test_unclear_arrays_are_refused(arrays, expected):
    np.savez("t.npz", **arrays)
    assert expected in refusal(read_dataset, "t.npz")


def test_a_model_that_kept_savetxts_mark_in_a_name_still_predicts():
    numeric = [{"name": "# a", "fill": 0.0}, {"name": "b", "fill": 0.0}]
    stored = {"format_version": 1, "layout": ["# a", "b", "y"], "label": "y", "categorical": []}
    fitted = load_preprocessor(stored | {"numeric": numeric})
    frame, _ = read_for_prediction(saved("# a,b,y\n1,2,0\n"), fitted)
    assert fitted.transform(frame).tolist() == [[1, 2]]


def test_a_frame_that_kept_savetxts_mark_is_matched():
    path = saved("# " + BIRDS)
    fitted = fitted_on(path)
    assert_array_equal(fitted.transform(pd.read_csv(path)), fitted.transform(FEATURES))


@pytest.mark.parametrize("header", ["", "home town\n"])
def test_one_column_of_phrases_is_not_split(header):
    fitted = fitted_on(saved("home town,y\nNew York,a\nSan Diego,b\n"))
    frame, _ = read_for_prediction(saved(header + "New York\nLos Angeles\n"), fitted)
    assert frame["home town"].tolist() == ["New York", "Los Angeles"]
