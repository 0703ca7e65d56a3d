"""A small made-up table, and ways to save it."""

from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables import preprocessor, read_dataset, read_for_prediction
from qiskit_qnn.tables.cells import TEXT

BIRDS = """\
site,wing_mm,mass_g,kind
north,39.1,3750,Crow
south,40.25,3800,Rook
north,NA,3250,Crow
,36.7,3450,Rook
north,41.5,,Crow
south,38,3650,Rook
"""
FEATURES = pd.DataFrame(
    {
        "site": pd.Series(["north", "south", "north", None, "north", "south"], dtype=TEXT),
        "wing_mm": [39.1, 40.25, None, 36.7, 41.5, 38.0],
        "mass_g": [3750.0, 3800.0, 3250.0, 3450.0, None, 3650.0],
    }
)
KINDS = ["Crow", "Rook"] * 3
HEADERLESS = BIRDS.partition("\n")[2]


def saved(content, name="table.csv"):
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def with_column(name, cells):
    """A file with this column, one ordinary feature and a label."""
    rows = [f'"{cell}",{row % 7 / 4},{"ab"[row % 2]}' for row, cell in enumerate(cells)]
    return saved("\n".join([f"{name},x,y", *rows]))


def with_labels(cells):
    rows = [f"{row % 7 / 4},{cell}" for row, cell in enumerate(cells)]
    return saved("\n".join(["x,y", *rows]))


def fitted_on(path, **choices):
    dataset = read_dataset(path, **choices)
    return preprocessor(dataset).fit(dataset.X)


def assert_is_birds(path):
    dataset = read_dataset(path)
    assert_frame_equal(dataset.X, FEATURES)
    assert dataset.y.tolist() == KINDS
    frame, _ = read_for_prediction(path, fitted_on(saved(BIRDS, "clean.csv")))
    assert_frame_equal(frame, FEATURES)


def refusal(read, *args, **choices):
    """The message of the error that reading raises, which must be one line."""
    with pytest.raises(DataError) as caught:
        read(*args, **choices)
    assert str(caught.value).isprintable()
    return str(caught.value)


def idx(array, kind="u1"):
    """The bytes of an IDX file, as MNIST's page describes them."""
    start = bytes([0, 0, {"u1": 8, ">i4": 12, ">f8": 14}[kind], array.ndim])
    return start + b"".join(n.to_bytes(4) for n in array.shape) + array.astype(kind).tobytes()
