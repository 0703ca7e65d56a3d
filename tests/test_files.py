import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import check_writable, with_home, write_atomically


@pytest.mark.parametrize("exists", [True, False])
def test_a_chain_of_links_stays_and_its_target_is_written(exists):
    Path("store").mkdir()
    if exists:
        Path("store/real").write_bytes(b"old")
    Path("store/inner").symlink_to("real")
    Path("outer").symlink_to("store/inner")
    check_writable(Path("outer"))
    assert Path("store/real").exists() == exists
    write_atomically(Path("outer"), b"new")
    assert Path("outer").is_symlink() and Path("store/inner").is_symlink()
    assert Path("store/real").read_bytes() == b"new"


def test_a_full_disk_leaves_a_links_target_as_it_was(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("store").mkdir()
    Path("store/real").write_bytes(b"old")
    Path("link").symlink_to("store/real")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="Can't write link: No space left"):
        write_atomically(Path("link"), b"new")
    assert [path.read_bytes() for path in Path("store").iterdir()] == [b"old"]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_replaced_file_keeps_its_permissions(mode):
    path = Path("file")
    path.touch()
    path.chmod(mode)
    write_atomically(path, b"new")
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_fifo_is_written_through_and_checking_it_does_not_end_its_reader():
    os.mkfifo(fifo := Path("fifo"))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fifo.read_bytes)
        check_writable(fifo)
        write_atomically(fifo, b"x" * 200_000)
    assert reading.result() == b"x" * 200_000
    assert fifo.is_fifo()


def test_a_device_is_written_through():
    screen, terminal = os.openpty()
    path = Path(os.ttyname(terminal))
    check_writable(path)
    write_atomically(path, b"new")
    assert os.read(screen, 3) == b"new"
    assert path.is_char_device()
    os.close(terminal)
    os.close(screen)


def test_a_descriptor_that_appends_to_a_file_still_appends():
    Path("log").write_bytes(b"old ")
    with Path("log").open("ab") as log:
        Path("stream").symlink_to(f"/dev/fd/{log.fileno()}")
        check_writable(Path("stream"))
        write_atomically(Path("stream"), b"new ")
        log.write(b"last")
    assert Path("log").read_bytes() == b"old new last"


@pytest.mark.parametrize("name", ["n" * 300, "dangling", "loop", "file/inside", "folder"])
def test_what_cannot_be_written_fails_the_check_too_and_nothing_is_left(name):
    Path("dangling").symlink_to("missing/target")
    Path("loop").symlink_to("loop")
    Path("file").touch()
    Path("folder").mkdir()
    before = set(Path().rglob("*"))
    for attempt in (check_writable, lambda path: write_atomically(path, b"")):
        with pytest.raises(StorageError, match=f"Can't write {name}: "):
            attempt(Path(name))
    assert set(Path().rglob("*")) == before


def test_the_longest_name_can_be_written():
    path = Path("n" * os.pathconf(".", "PC_NAME_MAX"))
    check_writable(path)
    assert not path.exists()
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


def test_only_a_home_folder_is_expanded():
    assert with_home(Path("~/m.qnn")) == Path.home() / "m.qnn"
    assert with_home(Path("~draft.qnn")) == Path("~draft.qnn")
