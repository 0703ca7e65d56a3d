"""The folders of runs that can be resumed, and the seeds drawn for them."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, NonNegativeInt, ValidationError

from qiskit_qnn.errors import RunBusyError, StorageError
from qiskit_qnn.files import runs_folder, write_atomically

CHECKPOINT = "checkpoint.qnn"


class _Seed(BaseModel):
    format: Literal[1] = 1
    seed: NonNegativeInt


def runs_root(checkpoint: Path | None, is_paid: bool) -> Path | None:
    """Where runs are kept, if they are: paid ones always."""
    if checkpoint is not None:
        return checkpoint.expanduser().absolute()
    return runs_folder() if is_paid else None


@contextmanager
def kept_seed(
    seed: int | None, identity: str, checkpoint: Path | None, is_paid: bool
) -> Iterator[int]:
    """The given seed, or else a drawn one that the same work gets again until it has finished.

    Under a ``checkpoint`` it is kept for good, so that repeating the work finds its result.
    """
    root = runs_root(checkpoint, is_paid)
    if seed is not None or root is None:
        yield secrets.randbits(32) if seed is None else seed
        return
    path = root / "seeds" / f"{identity}.json"
    with _locked(root / "seeds" / "seeds.lock", timeout=-1):
        if not path.exists():
            write_atomically(path, _Seed(seed=secrets.randbits(32)).model_dump_json().encode())
        seed = _read_seed(path)
    yield seed
    if checkpoint is None:
        path.unlink(missing_ok=True)


def _read_seed(path: Path) -> int:
    try:
        return _Seed.model_validate_json(path.read_bytes()).seed
    except (OSError, ValidationError) as error:
        raise StorageError(
            f"{path}, which holds the seed of an unfinished run, is damaged or from a newer "
            "release. Restore it, or delete it to start that run anew."
        ) from error


@contextmanager
def drive(folder: Path) -> Iterator[Path]:
    """Hold a run's folder against other processes. One that never began leaves nothing."""
    is_new = not folder.exists()
    with _locked(folder / "run.lock", timeout=0):
        try:
            yield folder
        finally:
            if is_new and not (folder / CHECKPOINT).exists():
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(path: Path, timeout: float) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=timeout))
        except Timeout:
            raise RunBusyError(
                f"Another process is driving the run in {path.parent}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise StorageError(f"Can't write in {path.parent}: {error.strerror}.") from error
        yield
