"""Old formats stay behind their gate, and the model file changes only with its version."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from qiskit_qnn import QNNClassifier, load, migrations, save
from qiskit_qnn.storage.archive import FORMAT_VERSION
from tests.support.saved_models import FOLDER


def test_conversions_are_loaded_only_for_old_folders(monkeypatch):
    for name in ("models", "names", "runs"):  # Now importing one raises an error.
        monkeypatch.setitem(sys.modules, f"qiskit_qnn.migrations.{name}", None)
        monkeypatch.delattr(migrations, name, raising=False)
    model = QNNClassifier(backend="exact", max_steps=1, random_state=0, checkpoint="kept")
    for _ in range(2):
        model.fit([[0.0], [1.0]], [0, 1])
    Path("kept/0123456789abcdef").mkdir()
    with pytest.raises(ModuleNotFoundError):
        model.fit([[0.0], [1.0]], [0, 1])


def fields_in(path):
    def walk(value, prefix):
        for key, item in value.items() if isinstance(value, dict) else ():
            yield f"{prefix}{key}"
            yield from walk(item, f"{prefix}{key}.")

    with zipfile.ZipFile(path) as archive:
        return set(walk(json.loads(archive.read("model.json")), ""))


@pytest.mark.parametrize(
    "stored", sorted(FOLDER.glob("format-[!1]/*.qnn")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_a_model_file_gains_fields_only_with_a_new_version(stored):
    save(load(stored), "again.qnn")
    before, now = fields_in(stored), fields_in("again.qnn")
    assert not before - now, "A field that is dropped or renamed needs a step in upgrade_model."
    if stored.parent.name == f"format-{FORMAT_VERSION}":
        assert not now - before, "Raise FORMAT_VERSION."
