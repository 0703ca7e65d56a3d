"""Recording which live program each paid run belongs to.

A claim is the empty file ``claims/HOLDER/STATE.RUN`` in the state folder. It is void once its
holder has died. It is changed by renaming, which works even on a full disk.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Self, cast

from qiskit_qnn.errors import StorageError
from qiskit_qnn.runs.locks import locked
from qiskit_qnn.runs.processes import Lineage, is_alive, own_lineage

#: A run is ``held`` from when it is opened, and ``settled`` once its notebook cell has ended well.
#: It may be resumed if it has ``failed`` by itself, or was ``released`` with the rest of the
#: work that an interruption cut short.
State = Literal["held", "settled", "failed", "released"]


class Claim(NamedTuple):
    """A program's claim on a run.

    ``run`` is the name of the run's folder. ``is_alive`` says whether all the processes in
    ``holder`` are still running.
    """

    run: str
    state: State
    holder: Lineage
    is_alive: bool

    @property
    def is_binding(self) -> bool:
        """Whether the claim keeps all other work from resuming the run."""
        return self.is_alive and self.state in ("held", "settled")

    @property
    def is_ours(self) -> bool:
        """Whether the holder is this process, its parent, or a worker of either."""
        return not set(self.holder).isdisjoint(own_lineage())


class Claims:
    """All the claims in one state folder, by the name of the run."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "claims"
        self.by_run: dict[str, Claim] = {}
        self._abandoned: list[Path] = []
        for entry in self._folder.glob("[0-9]*"):
            holder = tuple(entry.name.split("+"))
            alive = [is_alive(process) for process in holder]
            if not any(alive):
                self._abandoned.append(entry)
                continue
            for name in _names_in(entry):
                state, _, run = name.partition(".")
                self.by_run[run] = Claim(run, cast(State, state), holder, all(alive))

    @classmethod
    @contextmanager
    def editing(cls, home: Path) -> Iterator[Self]:
        """Lock and read the claims, and remove those whose holders have all died."""
        with locked(home / "claims" / "claims.lock"):
            claims = cls(home)
            for entry in claims._abandoned:
                shutil.rmtree(entry, ignore_errors=True)
            yield claims

    def is_bound(self, run: str) -> bool:
        """Whether a live program holds this run."""
        return run in self.by_run and self.by_run[run].is_binding

    def set(self, run: str, state: State, holder: Lineage) -> None:
        """Make a claim, in place of any that there is on this run."""
        claim = Claim(run, state, holder, is_alive=True)
        path = self._path(claim)
        try:
            path.parent.mkdir(exist_ok=True)
            if run in self.by_run:
                self._path(self.by_run[run]).replace(path)
            else:
                path.touch()
        except OSError as error:
            raise StorageError(f"Can't write {path}: {error.strerror or error}.") from error
        self.by_run[run] = claim

    def drop(self, run: str) -> None:
        """Remove any claim on this run."""
        if claim := self.by_run.pop(run, None):
            self._path(claim).unlink(missing_ok=True)

    def _path(self, claim: Claim) -> Path:
        return self._folder / "+".join(claim.holder) / f"{claim.state}.{claim.run}"


def _names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except FileNotFoundError:
        return []
