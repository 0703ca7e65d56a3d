"""Labels in a file of their own, and features that only repeat the label."""

import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import sparse

from qiskit_qnn.tables import read_dataset, read_for_prediction
from tests.tables.samples import fitted_on, refusal, saved

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(24, 2)).round(2), columns=["a", "b"])
CODES = pd.Series(RNG.permutation(24) % 3)
NAMES = CODES.map({0: "Red kite", 1: "Rook", 2: "Little owl"}).rename("kind")
IDS = [f"B{n}" for n in range(24)]
SAVED = {
    "named.csv": (NAMES, lambda path: NAMES.to_csv(path, index=False)),
    "indexed.csv": (NAMES, NAMES.to_csv),
    "unnamed.csv": (CODES, lambda path: CODES.to_csv(path, index=False)),
    "unnamed and indexed.csv": (CODES, CODES.to_csv),
    "phrases.txt": (NAMES, lambda path: saved("\n".join(NAMES), path)),
    "floats.txt": (CODES, lambda path: np.savetxt(path, CODES)),
    "one line.txt": (CODES, lambda path: CODES.to_numpy().tofile(path, sep=",")),
    "y.npy": (CODES, lambda path: np.save(path, CODES)),
    "one-hot.npy": (CODES, lambda path: np.save(path, np.eye(3)[CODES])),
    "one-hot.csv": (NAMES, pd.get_dummies(NAMES, dtype=int).to_csv),
    "dummies.csv": (NAMES, lambda path: pd.get_dummies(NAMES).to_csv(path, index=False)),
    "list.json": (NAMES, lambda path: saved(json.dumps(NAMES.tolist()), path)),
    "series.json": (CODES, CODES.to_json),
    "split.json": (NAMES, lambda path: NAMES.to_json(path, orient="split")),
    "y.xlsx": (NAMES, lambda path: NAMES.to_excel(path, index=False)),
    "y.parquet": (NAMES, NAMES.to_frame().to_parquet),
}


@pytest.mark.parametrize("name", SAVED)
def test_labels_come_back_from_a_file_of_their_own(name):
    expected, save = SAVED[name]
    save(name)
    X.to_csv("X.csv", index=False)
    dataset = read_dataset("X.csv", labels=name)
    assert_frame_equal(dataset.X, X)
    assert dataset.y.tolist() == expected.tolist()
    assert_frame_equal(read_for_prediction("X.csv", fitted_on("X.csv", labels=name))[0], X)


def test_one_hot_labels_beside_their_features_are_classes():
    np.savez("t.npz", x_train=X, y_train=np.eye(3)[CODES])
    assert read_dataset("t.npz").y.tolist() == CODES.tolist()


def test_a_sparse_matrix_is_read_with_its_labels():
    sparse.save_npz("X.npz", sparse.csr_matrix(X.clip(0)))
    np.save("y.npy", CODES)
    assert np.array_equal(read_dataset("X.npz", labels="y.npy").X, X.clip(0))


@pytest.mark.parametrize(("key", "header"), [("ring", True), ("", True), ("", False)])
def test_labels_are_matched_by_a_column_that_both_files_have(key, header):
    X.set_axis(IDS).to_csv("X.csv", index_label=key, header=header)
    NAMES.set_axis(IDS)[::-1].to_csv("y.csv", index_label=key, header=header)
    dataset = read_dataset("X.csv", labels="y.csv")
    assert dataset.y.tolist() == NAMES.tolist()
    assert dataset.X.shape == X.shape


NUMBERS = RNG.permutation(24)
OTHERWISE_NAMED = {
    "another name": lambda y: y.to_csv("y", index_label="bird"),
    "no name": lambda y: y.to_csv("y"),
    "no header": lambda y: y.to_csv("y", header=False),
    "JSON": lambda y: y.to_json("y"),
    "beside pandas' index": lambda y: y.rename_axis("id").reset_index().to_csv("y"),
}


@pytest.mark.parametrize("ids", [IDS, NUMBERS])
@pytest.mark.parametrize("form", OTHERWISE_NAMED)
def test_labels_are_matched_by_identifiers_under_any_name(form, ids):
    X.assign(id=ids).to_csv("X.csv")
    OTHERWISE_NAMED[form](NAMES.set_axis(ids)[::-1])
    dataset = read_dataset("X.csv", labels="y")
    assert dataset.y.tolist() == NAMES.tolist()
    assert list(dataset.X) == ["a", "b"]


@pytest.mark.parametrize("name", ["id", "bird"])
def test_identifiers_match_however_their_numbers_are_spelt(name):
    X.assign(id=[f"{n:03}" for n in NUMBERS]).to_csv("X.csv", index=False)
    NAMES.set_axis(NUMBERS * 1.0).sort_index().to_csv("y.csv", index_label=name)
    assert read_dataset("X.csv", labels="y.csv").y.tolist() == NAMES.tolist()


@pytest.mark.parametrize(("name", "label_key"), [("id", ""), ("rank", "id")])
def test_numbers_that_only_count_rows_or_rank_them_match_no_labels(name, label_key):
    X.assign(**{name: NUMBERS}).to_csv("X.csv", index=False)
    NAMES.to_csv("y.csv", index_label=label_key)
    assert read_dataset("X.csv", labels="y.csv").y.tolist() == NAMES.tolist()


def test_groups_in_the_last_column_are_not_the_label():
    X.assign(kind=NAMES, nest=[*"AB" * 10, "a", "b", "1", "01"]).to_csv("t.csv", index=False)
    dataset = read_dataset("t.csv", groups="nest")
    assert (list(dataset.X), dataset.y.tolist()) == (["a", "b"], NAMES.tolist())
    assert dataset.groups.tolist() == [*"AB" * 11, "1", "1"]
    assert "is the label" in refusal(read_dataset, "t.csv", groups="kind", target="kind")
    X.assign(kind=NAMES, nest=["NA", *IDS[1:]]).to_csv("t.csv", index=False)
    assert "'NA' in row 2, but every row" in refusal(read_dataset, "t.csv", groups="nest")


def test_target_picks_among_the_labels_columns_and_replaces_the_features_own():
    X.to_csv("X.csv", index=False)
    pd.DataFrame({"kind": NAMES, "mass": X.a * X.b}).to_csv("y.csv", index=False)
    assert "Name one with --target" in refusal(read_dataset, "X.csv", labels="y.csv")
    assert read_dataset("X.csv", labels="y.csv", target=2, task="regression").y.equals(X.a * X.b)
    X.assign(kind="old").to_csv("X.csv", index=False)
    dataset = read_dataset("X.csv", labels="y.csv", target="Kind")
    assert (list(dataset.X), dataset.y.tolist()) == (["a", "b"], NAMES.tolist())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n".join(NAMES[1:]), "24 rows, but y.csv has 23 labels"),
        ("\n".join(["kind", *NAMES[1:]]), "has 23 labels"),
        ("\n".join(["Rook", *NAMES]), "has 25 labels"),
        ("\n".join(["kind", *NAMES[1:], "rook"]), "y.csv: column 'kind' has 'rook' in row 25"),
        (NAMES.set_axis(IDS)[:-1].to_csv(index_label="id"), "'B23' in row 25, which y.csv has no"),
        (NAMES.set_axis([*IDS[::-1][:-1], "B1"]).to_csv(index_label="id"), "'B1' in row 24"),
        (NAMES.set_axis([*IDS[:-1], "B32"]).to_csv(index_label="bird"), "'B23' in row 25"),
    ],
    ids=range(7),
)
def test_labels_that_do_not_match_the_rows_are_refused(text, expected):
    X.set_axis(IDS).to_csv("X.csv", index_label="id")
    assert expected in refusal(read_dataset, "X.csv", labels=saved(text, "y.csv"))


@pytest.mark.parametrize(
    ("copy", "label"),
    [(CODES, NAMES), (10 - CODES / 2, CODES), (NAMES, CODES), (CODES.where(X.a < 1), NAMES)],
)
def test_a_column_that_recodes_the_label_is_left_out_unless_asked_for(copy, label):
    X.assign(copy=copy, y=label).to_csv("t.csv", index=False)
    dataset = read_dataset("t.csv")
    assert list(dataset.X) == ["a", "b"]
    assert "Left out: copy (it only repeats the label" in dataset.describe()[-1]
    assert list(read_dataset("t.csv", features=["a", "copy"]).X) == ["a", "copy"]


@pytest.mark.parametrize("feature", [CODES == 1, CODES + X.a / 99, CODES.mask(X.index == 23, 7)])
def test_a_column_that_merely_predicts_the_label_well_is_kept(feature):
    X.assign(c=feature, y=NAMES).to_csv("t.csv", index=False)
    assert list(read_dataset("t.csv").X) == ["a", "b", "c"]


def test_a_regression_leaves_out_only_a_copy():
    X.assign(twice=2 * X.b, y=X.b).to_csv("t.csv", index=False)
    assert list(read_dataset("t.csv", task="regression").X) == ["a", "twice"]
