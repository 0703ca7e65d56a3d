import base64
import json
import os
import pickle
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from qiskit import QuantumCircuit, qpy
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.errors import StorageError
from qiskit_qnn.storage import archive
from qiskit_qnn.storage.archive import read_archive, write_archive

PATH = Path("m.qnn")
VERSION_1 = Path(__file__).parents[1] / "data" / "models" / "format-1"
ARRAYS = {
    "floats": np.array([[0.1, -0.0], [np.nan, np.inf]]),
    "single": np.float32([0.1, 2]),
    "strided": np.arange(24).reshape(2, 3, 4).T[::2],
    "big-endian": np.array([1, 256], ">i4"),
    "unsigned": np.uint64([2**64 - 1]),
    "flags": np.array([True, False]),
    "complex": np.array([1 + 2j]),
    "dates": np.array(["2020-02-29"], "datetime64[D]"),
    "scalar": np.array(2.5),
    "empty": np.zeros((3, 0)),
    "text": np.array(["gull", "アジサシ"]),
    "objects": np.array(["gull", 3, None], dtype=object),
}


def read(path=PATH):
    with read_archive(path) as document:
        return document


def rewrite(change=len, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(PATH) as file:
        document, arrays = json.loads(file.read("model.json")), file.read("arrays.bin")
    change(document)
    with zipfile.ZipFile(PATH, "w", compression) as file:
        file.writestr("model.json", json.dumps(document))
        file.writestr("arrays.bin", arrays)


def circuit():
    made = QuantumCircuit(1)
    made.ry(2 * Parameter("turn"), 0)
    return made


def test_every_kind_of_value_comes_back():
    others = {"observable": SparsePauliOp(["XZ"], [0.5]), "circuit": circuit(), "n": np.int8(3)}
    write_archive(PATH, {"nested": [ARRAYS, others, ARRAYS]})
    document = read()
    first, back, last = document["nested"]
    assert (document["format_version"], back) == (3, others)
    for name, array in ARRAYS.items():
        for found in (first[name], last[name]):
            np.testing.assert_array_equal(found, array)
            assert (found.dtype, found.shape) == (array.dtype.newbyteorder("="), array.shape)
            assert found.flags.writeable


@pytest.mark.parametrize("path", sorted(VERSION_1.glob("*.qnn")), ids=lambda path: path.stem)
def test_a_version_1_file_gives_its_numbers_exactly(path):
    document, expected = read(path), json.loads(path.with_suffix(".json").read_text())
    assert document["format_version"] == 1
    assert document["fitted"]["weights"].ravel().tolist() == np.ravel(expected["weights"]).tolist()


def test_the_limit_stops_nothing_that_we_write_but_what_is_compressed(monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 10_000)
    for content in (np.zeros(10_000), [0.0] * 10_000):
        write_archive(PATH, {"values": content})
        np.testing.assert_array_equal(read()["values"], content)
        rewrite(compression=zipfile.ZIP_DEFLATED)
        assert PATH.stat().st_size < 10_000
        with pytest.raises(StorageError, match="too large"):
            read()


def test_text_that_would_be_padded_past_the_limit_is_refused():
    padded = {"@array": ["x" * 10**5] + [""] * 10**4, "kind": "U", "shape": [-1]}
    write_archive(PATH, {"labels": padded})
    with pytest.raises(StorageError, match="too large"):
        read()


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["a"].update(shape=[10**9]),
        lambda d: d["a"].update(shape=[-1]),
        lambda d: d["a"].update(shape=[999]),
        lambda d: d["a"].update({"@binary": "O"}),
        lambda d: d.update(copies=[d["a"]] * 1000),
    ],
    ids=["too long", "negative", "too short", "pointers", "named again"],
)
def test_arrays_that_differ_from_their_bytes_are_refused_with_little_memory(change):
    write_archive(PATH, {"a": np.zeros(1000)})
    rewrite(change)
    tracemalloc.start()
    try:
        with pytest.raises(StorageError, match="damaged"):
            read()
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_any_cut_or_flipped_byte_is_refused_or_harmless():
    weights = np.linspace(0, 1, 9)
    write_archive(PATH, {"weights": weights, "step": 3})
    whole = PATH.read_bytes()
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]
        for content in (whole[:place], flipped):
            PATH.write_bytes(content)
            try:
                document = read()
            except StorageError as error:
                assert "m.qnn" in str(error)
            else:
                assert (document["weights"].tolist(), document["step"]) == (weights.tolist(), 3)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_pickle_is_refused_unrun():
    PATH.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(StorageError, match="not a saved model"):
        read()
    assert not Path("sprung").exists()


def test_a_newer_format_is_named_as_such():
    write_archive(PATH, {"format_version": 99, "fitted": {"@array": 0}})
    with pytest.raises(StorageError, match="newer release"):
        read()


def test_the_qpy_version_does_not_follow_qiskits_default(monkeypatch):
    monkeypatch.setattr(qpy, "dump", partial(qpy.dump, version=17))
    write_archive(PATH, {"circuit": circuit()})
    with zipfile.ZipFile(PATH) as file:
        stored = json.loads(file.read("model.json"))["circuit"]["@qpy"]
    assert base64.b64decode(stored).startswith(b"QISKIT" + bytes([18]))


@pytest.mark.parametrize(
    ("version", "message"),
    [(qpy.QPY_VERSION + 1, r"^m\.qnn was saved with a newer Qiskit"), (12, "isn't safe")],
)
def test_a_qpy_version_that_cannot_be_read_is_named(version, message):
    def change(document):
        stored = bytearray(base64.b64decode(document["circuit"]["@qpy"]))
        stored[6] = version
        document["circuit"]["@qpy"] = base64.b64encode(stored).decode()

    write_archive(PATH, {"circuit": circuit()})
    rewrite(change)
    with pytest.raises(StorageError, match=message):
        read()


def test_an_archive_passes_through_a_fifo():
    os.mkfifo(PATH)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        write_archive(PATH, {"a": np.arange(50_000)})
    np.testing.assert_array_equal(reading.result()["a"], np.arange(50_000))
