import pytest

from qiskit_qnn.errors import RunBusyError, StorageError
from qiskit_qnn.files import locked


def test_a_lock_is_held_until_its_block_ends(tmp_path):
    path = tmp_path / "new" / "run.lock"
    with locked(path), pytest.raises(RunBusyError, match=r"run\.lock"), locked(path, wait=False):
        pass
    with locked(path, wait=False):
        assert path.exists()


def test_a_lock_that_cannot_be_made_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Can't lock"), locked(tmp_path / "file" / "run.lock"):
        pass
