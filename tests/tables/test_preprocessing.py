import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline

from qiskit_qnn.tables import dump_preprocessor, load_preprocessor, preprocessor, read_dataset
from tests.tables.samples import BIRDS, FEATURES, HEADERLESS, fitted_on, refusal, saved, with_column

PREPARED = [
    [39.1, 3750, 1, 0],
    [40.25, 3800, 0, 1],
    [39.1, 3250, 1, 0],
    [36.7, 3450, 1, 0],
    [41.5, 3650, 1, 0],
    [38, 3650, 0, 1],
]
RAW = {
    "as read": lambda frame: frame,
    "reordered": lambda frame: frame.iloc[:, ::-1].assign(other=1),
    "header case": lambda frame: frame.rename(columns=lambda name: f" {name.upper()} "),
    "value case": lambda frame: frame.assign(site=frame.site.str.title() + " "),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda frame: frame.astype("category"),
    "None": lambda frame: frame.astype(object).where(frame.notna(), None),
    "text": lambda frame: frame.astype("str").replace(r"\.", ",", regex=True),
    "repeated index": lambda frame: frame.set_axis([0] * 6),
    "array": lambda frame: frame.to_numpy(),
}


@pytest.fixture
def fitted():
    return fitted_on(saved(BIRDS))


@pytest.mark.parametrize("name", RAW)
def test_raw_frames_give_the_same_floats(fitted, name):
    prepared = fitted.transform(RAW[name](pd.read_csv("table.csv")))
    assert prepared.dtype == float
    assert_array_equal(prepared, PREPARED)


def test_names_follow_the_output(fitted):
    names = ["wing_mm", "mass_g", "site_north", "site_south"]
    assert fitted.get_feature_names_out().tolist() == names
    assert list(fitted.set_output(transform="pandas").transform(FEATURES)) == names


def test_a_category_may_spell_another_columns_name():
    fitted = fitted_on(saved("color,color_red,y\nred,0.5,a\nblue,1.5,b\n"))
    prepared = fitted.set_output(transform="pandas").transform(pd.read_csv("table.csv"))
    assert prepared.iloc[0].to_dict() == {"color_red": 0.5, "color_blue": 0, "color_red_": 1}


def test_frames_with_no_header_are_read_by_position():
    fitted = fitted_on(
        saved("".join(f"{'ab'[n % 2]},{n * 1.5},{n + 5}\n" for n in range(4))), target=1
    )
    raw = pd.read_csv("table.csv", header=None)
    for frame in (raw, raw.drop(columns=0), raw[[2, 0, 1]], raw.to_numpy()[:, 1:]):
        assert_array_equal(fitted.transform(frame), raw[[1, 2]])
    assert "no column 'column_2'" in refusal(fitted.transform, raw.drop(columns=1))


def test_only_training_rows_are_learnt_from():
    dataset = read_dataset(saved(BIRDS))
    fitted = preprocessor(dataset).fit(dataset.X.iloc[[0, 2, 3]])
    assert_array_equal(
        fitted.transform(dataset.X.iloc[[1, 4]]), [[40.25, 3800, 0], [41.5, 3450, 1]]
    )


def test_columns_with_no_training_values_are_kept():
    dataset = read_dataset(saved(BIRDS))
    fitted = preprocessor(dataset).fit(dataset.X.assign(site=None, mass_g=np.nan))
    assert_array_equal(fitted.transform(dataset.X.iloc[[4]]), [[41.5, 0, 0]])


@pytest.mark.parametrize(
    "cells",
    [["mild", "mild", "None"], ["EU", "EU", "NA"], ["TRUE", "FALSE", ""], ["01", "A", "B"]],
)
def test_categories_that_pandas_retypes_still_match(cells):
    path = with_column("v", cells)
    fitted, expected = fitted_on(path), read_dataset(path).X
    for rows in (1, 3):
        raw = pd.read_csv(path, nrows=rows)
        assert_array_equal(fitted.transform(raw), fitted.transform(expected[:rows]))


def test_booleans_count_as_zero_and_one():
    fitted = fitted_on(with_column("v", [1, 1, 0]))
    for dtype in ("boolean", object):
        frame = pd.DataFrame({"v": pd.array([False, True, None], dtype=dtype), "x": 0})
        assert fitted.transform(frame)[:, 0].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (FEATURES.drop(columns="mass_g"), "no column 'mass_g'"),
        (FEATURES.assign(SITE="x"), "both named 'site'"),
        (FEATURES.assign(mass_g="heavy"), "'heavy' in row 0"),
        (FEATURES.assign(mass_g=np.inf), "isn't finite"),
        (FEATURES[:0], "no rows"),
        (np.zeros((2, 7)), "no header and 7 columns"),
    ],
)
def test_unfit_frames_are_explained(fitted, frame, expected):
    assert expected in refusal(fitted.transform, frame)


def test_it_works_in_a_cross_validated_pipeline():
    iris = read_dataset("iris")
    model = LogisticRegression(max_iter=500)
    pipeline = Pipeline([("prepare", preprocessor(iris)), ("model", model)])
    scores = [cross_val_score(each, iris.X, iris.y, cv=3) for each in (pipeline, model)]
    assert_array_equal(*scores)


def test_a_dump_comes_back_through_json(fitted):
    loaded = load_preprocessor(json.loads(json.dumps(dump_preprocessor(fitted))))
    assert_array_equal(loaded.transform(pd.read_csv(saved(HEADERLESS), header=None)), PREPARED)
    assert_array_equal(clone(loaded).fit_transform(FEATURES), PREPARED)
    assert dump_preprocessor(loaded.fit(FEATURES)) == dump_preprocessor(fitted)


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": 2},
        {"surprise": 1},
        {"layout": ["site"]},
        {"label": "site"},
        {"numeric": [], "categorical": []},
        {"numeric": [{"name": "site", "fill": 1.0}]},
        {"numeric": [{"name": "mass_g", "fill": float("nan")}]},
        {"categorical": [{"name": "site", "fill": "x", "categories": ["y"]}]},
        {"categorical": [{"name": "site", "fill": "x", "categories": ["x", "x"]}]},
    ],
)
def test_a_damaged_dump_is_refused(fitted, change):
    with pytest.raises(ValueError, match="saved preprocessing is invalid"):
        load_preprocessor(dump_preprocessor(fitted) | change)
