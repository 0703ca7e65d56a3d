import pytest


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reads or writes the user's own ledgers, runs or backends.toml."""
    monkeypatch.setenv("QISKIT_QNN_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("QISKIT_QNN_BACKENDS", raising=False)
    monkeypatch.chdir(tmp_path)
