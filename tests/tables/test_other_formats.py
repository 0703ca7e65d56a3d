"""libsvm, JSON and IDX, and the kinds of text that are no table."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_iris

from qiskit_qnn.tables import cells as limits
from qiskit_qnn.tables import read_dataset, read_for_bare_model, read_for_prediction
from tests.tables.samples import (
    BIRDS,
    FEATURES,
    KINDS,
    assert_is_birds,
    fitted_on,
    idx,
    refusal,
    saved,
)

X, Y = load_iris(return_X_y=True)
TABLE = FEATURES.assign(kind=KINDS)
RECORDS = json.loads(TABLE.to_json(orient="records"))
ROWS = [[*row, f"c{label}"] for row, label in zip(X[::5].tolist(), Y[::5], strict=True)]


def assert_is_iris(path):
    dataset = read_dataset(path)
    assert_array_equal(dataset.X, X)
    assert_array_equal(dataset.y, Y)
    assert_array_equal(read_for_prediction(path, fitted_on(path))[0], X)


@pytest.mark.parametrize(
    "options", [{}, {"zero_based": False}, {"comment": "Iris, 1936", "query_id": Y}]
)
def test_libsvm_comes_back(options):
    dump_svmlight_file(X, Y, "iris.txt", **options)
    for frame, _ in (
        read_for_bare_model("iris.txt", None, 4),
        read_for_prediction("iris.txt", fitted_on("iris")),
    ):
        np.testing.assert_allclose(frame, X, rtol=1e-15)
    assert read_dataset("iris.txt").y.tolist() == Y.tolist()


def test_libsvm_leaves_zeros_out():
    path = saved("+1 1:2 4:1.125 \r\n-1\r\n-1 2:3 # odd\r\n", "a1a")
    assert read_dataset(path).X.to_numpy().tolist() == [[2, 0, 0, 1.125], [0] * 4, [0, 3, 0, 0]]
    for text in ("0 2:5\n", "2:5\n", "1 2:5 9:1\n"):
        frame, _ = read_for_prediction(saved(text), fitted_on(path))
        assert frame.to_numpy().tolist() == [[0, 5, 0, 0]]


@pytest.mark.parametrize(
    ("training", "new"),
    [
        ("0 0:1 1:2\n1 1:3\n", "0 1:1 2:2\n"),
        ("0 1:1 2:2\n1 2:3\n", "0 0:1 1:2\n"),
        ("a,b,y\n1,2,0\n3,4,1\n", "0 1:1\n"),
    ],
)
def test_libsvm_that_may_count_from_another_number_is_refused(training, new):
    fitted = fitted_on(saved(training))
    assert "Count from 0 or 1" in refusal(read_for_prediction, saved(new), fitted)


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_each_of_pandas_json_layouts_comes_back(orient):
    TABLE.to_json("b.json", orient=orient, index=False if orient == "table" else None)
    assert_is_birds("b.json")
    pd.DataFrame(X).assign(y=Y).to_json("i.json.gz", orient=orient, indent=2)
    assert_is_iris("i.json.gz")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TABLE.to_json(orient="records", lines=True), "b.jsonl"),
        (TABLE.to_json(orient="records", lines=True).encode("utf-16"), "b.txt"),
        ("\r\n".join(json.dumps(record, indent=1) for record in RECORDS), "b.json"),
        (
            json.dumps([{k: v for k, v in r.items() if v} for r in RECORDS]).replace(
                "[", "// May\n["
            ),
            "b.json",
        ),
        (f"```json\n{json.dumps(RECORDS, indent=2)}\n```", "b.txt"),
        (json.dumps({"count": 6, "results": RECORDS}), "b.json"),
        (json.dumps({"ok": True, "result": {"count": 6, "records": RECORDS}}), "b.json"),
        (json.dumps({"columns": list(TABLE), "rows": TABLE.to_numpy().tolist()}), "b.json"),
        (json.dumps(TABLE.to_dict("list")), "b.json"),
        (json.dumps([list(TABLE), *TABLE.to_numpy().tolist()]), "b.json"),
    ],
    ids=range(10),
)
def test_other_json_reads_as_the_clean_file(text, name):
    assert_is_birds(saved(text, name))


@pytest.mark.parametrize(
    "value",
    [
        {"target": Y.tolist(), "data": X.tolist(), "feature_names": list("abcd"), "DESCR": ""},
        [{"label": int(label), "x": row} for row, label in zip(X.tolist(), Y, strict=True)],
        [{"a": {"b": r[0], "c": {"d": r[1:4]}}, "y": r[4]} for r in np.c_[X, Y].tolist()],
        np.c_[X, Y].tolist(),
        [{"x": r[:4], "label": r[4:]} for r in np.c_[X, np.eye(3)[Y]].tolist()],
    ],
    ids=range(5),
)
def test_lists_and_objects_inside_json_become_columns(value):
    assert_is_iris(saved(json.dumps(value), "t.json"))


def test_one_object_is_one_row_to_predict():
    frame, _ = read_for_prediction(saved(json.dumps(RECORDS[0])), fitted_on(saved(BIRDS, "b.csv")))
    assert frame.to_dict("records") == FEATURES.head(1).to_dict("records")


@pytest.mark.parametrize("kind", ["u1", ">i4", ">f8"])
def test_idx_images_are_read_with_their_labels(kind):
    images, labels = np.arange(96).reshape(8, 3, 4) * 5 % 7, np.arange(8) % 3
    path = saved(gzip.compress(idx(images, kind)), "train-images-idx3-ubyte.gz")
    answers = saved(idx(labels), "train-labels-idx1-ubyte.gz")  # as a browser unpacks it
    dataset = read_dataset(path, labels=answers)
    assert_array_equal(dataset.X, images.reshape(8, 12))
    assert_array_equal(dataset.y, labels)
    assert_array_equal(read_for_prediction(path, fitted_on(path, labels=answers))[0], dataset.X)
    assert "with --labels" in refusal(read_dataset, path)
    assert "cut short" in refusal(read_dataset, saved(idx(images, kind)[:-8]), labels=answers)


def test_all_of_mnist_is_within_the_limits():
    limits.check_shape("mnist", 70_000, 28 * 28 + 1)
    huge = idx(np.zeros((1, 28, 28)))
    assert "more cells" in refusal(read_dataset, saved(huge[:4] + b"\xff" + huge[5:]))


def lines(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


NO_TABLES = {
    "HTML or XML": [TABLE.to_html(), lines("<row><a>{0}</a> <b>{1}</b> <y>{4}</y></row>")],
    "formatted document": [lines(r"{0} & {1} & {4} \\"), "{\\rtf1\\ansi\n" + BIRDS],
    "SQL": [lines("INSERT INTO iris VALUES ({0}, {1}, '{4}');")],
    "Git LFS": ["version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n"],
    "in brackets": [lines("({0}, {1}, '{4}')"), lines("[{0} {1}] {4}"), lines("f({0}, {1}),{4}")],
    "names and values": [
        lines("a={0} b={1} y={4}"),
        lines("a: {0}\ny: {4}"),
        lines("{4} | a:{0} b:{1} c:{2}"),
        lines("{4},1:{0},2:{1}"),
    ],
    "isn't valid JSON": [
        lines("{{'a': {0}, 'y': '{4}'}}"),
        lines("[{0}, {1}, '{4}']"),
        str(X),
        json.dumps(RECORDS)[:-20],
    ],
    "libsvm's format": [lines("{4} 1:{0} 2:{1}"), lines("1 2:{0} 1:{1}")],
    "several labels": [lines("1,2 1:{0} 2:{1}")],
    "more columns": ["1 1:2 999999999:1\n0 1:3\n"],
    "several tables: a, b": [json.dumps({"a": RECORDS, "b": RECORDS})],
    "in row 2, 'x' has lists": [json.dumps([{"x": [1, 2], "y": 0}, {"x": [1], "y": 1}])],
    "several values in 'label'": [json.dumps([{"x": 1, "label": [1, 1]}] * 2)],
    "last value is no label": [json.dumps([{"y": n % 2, "x": [n, n % 3]} for n in range(9)])],
    "Matrix Market": ["%%MatrixMarket matrix coordinate integer general\n2 2 2\n1 1 1\n2 2 3\n"],
    "too deeply": ["[" * 200_000],
}


@pytest.mark.parametrize(
    ("expected", "text"),
    [(expected, text) for expected, texts in NO_TABLES.items() for text in texts],
    ids=lambda text: text[:20],
)
def test_text_that_is_no_table_is_never_read_as_words(expected, text):
    assert expected in refusal(read_dataset, saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "[mm],[g],y\n1,2,a\n3,4,b\n",
        "[0-10),1,a\n[10-20),2,b\n",
        "<OPEN>,<LOW>,y\n1,2,a\n3,4,b\n",
        "ratio,dose,y\n16:9,d=1,0\n4:3,d=2,1\n",
        "start,stop,end,n,y\n9:30,10:30,11:00,1,0\n9:45,10:15,11:30,2,1\n",
    ],
)
def test_tables_that_only_resemble_other_text_are_read(text):
    assert len(read_dataset(saved(text)).y) == 2
