"""Machines unlike the developer's: no home folder, a Windows share, a cut cache."""

import os
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from qiskit_qnn.cli import main
from qiskit_qnn.runs.records import _connect_to_existing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sets up POSIX machines")
TRAIN = ["train", "iris", "--backend", "exact", "--max-steps", "2", "--n-layers", "1"]


@pytest.fixture
def homeless(monkeypatch):
    """A user whom the system doesn't know, as in a container that runs under any number."""
    for name in ("HOME", "QISKIT_QNN_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)


def test_free_work_needs_no_home_folder(homeless):
    assert main(["--version"]) == main([*TRAIN, "--checkpoint", "runs"]) == main(TRAIN) == 0
    assert [path.name for path in Path().iterdir()] == ["runs"]


@pytest.mark.parametrize("named", [None, "~/state"])
def test_what_needs_a_home_folder_says_so(homeless, named, monkeypatch, capsys):
    if named:
        monkeypatch.setenv("QISKIT_QNN_HOME", named)
    assert main(["runs"]) == 1
    assert "no home folder" in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_free_work_needs_no_usable_state_folder(monkeypatch):
    monkeypatch.setenv("QISKIT_QNN_HOME", "/dev/null/state")
    assert main(["--version"]) == main(TRAIN) == 0


def test_a_disk_without_locks_is_named_as_the_cause(monkeypatch, capsys):
    def refuse(*_, **__):
        raise NotImplementedError("FileSystem does not appear to support flock")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    assert main([*TRAIN, "--checkpoint", "runs"]) == 1
    assert "its file system has no locks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path", [PureWindowsPath(r"\\server\share\ledger.sqlite"), PurePosixPath("50% #1?.sqlite")]
)
def test_sqlite_is_given_any_path_as_it_is(path):
    Path(str(path)).touch()  # Here, a share's backslashes are part of one name.
    with closing(_connect_to_existing(path)) as connection:
        assert connection.execute("PRAGMA database_list").fetchone()[2] == str(
            Path.cwd() / str(path)
        )


KERNEL = """
import numba
from qiskit_qnn.backends.native.jit import entry_point

def double(x):
    return 2 * x

kernel = entry_point(double, numba.int64)
print(kernel(21), kernel.stats.cache_misses.total())
"""


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_file_in_numbas_cache_is_compiled_again(pattern, kept, monkeypatch, capsys):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(Path("cache").absolute()))
    monkeypatch.syspath_prepend(Path.cwd())
    Path("kernel.py").write_text(KERNEL)

    def run():
        import_module("kernel")
        del sys.modules["kernel"]
        return capsys.readouterr().out

    assert run() == "42 1\n"
    [path] = Path("cache").rglob(pattern)
    os.truncate(path, int(kept * path.stat().st_size))
    assert [run(), run()] == ["42 1\n", "42 0\n"]
