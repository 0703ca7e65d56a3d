"""Which live program each paid run belongs to, and what becomes of its runs when it ends.

A finished run without a seed stays on disk, claimed by its program, so that the same work in a loop
starts anew. If the program fails, its claims become void, and running it again resumes those runs
in order. Only if it is known to have ended well are they set aside, where nothing resumes them.

A claim is the empty file ``claims/HOLDER/STATE.RUN`` in the state folder. It is changed by
renaming, which works even on a full disk.
"""

import atexit
import dis
import multiprocessing
import os
import platform
import shutil
import signal
import sys
import threading
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self, cast

import psutil

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import explained, locked, state_folder

#: The name of a process, after its parent's if it is a worker of multiprocessing or joblib.
Lineage = tuple[str, ...]

#: The folder, beside the runs, that holds the finished runs of programs that ended well.
ENDED = "ended"

# The system works out start times from its clock, which may have been corrected meanwhile.
_CLOCK_TOLERANCE_MS = 2000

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
            alive = [_is_alive(process) for process in holder]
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
        with explained("write", path):
            path.parent.mkdir(exist_ok=True)
            if run in self.by_run:
                self._path(self.by_run[run]).replace(path)
            else:
                path.touch()
        self.by_run[run] = claim

    def keep_finished(self, run: str) -> None:
        """Pass a pool worker's claim on a finished run to its parent, which outlives the worker."""
        # A worker of ``multiprocessing.Pool`` is killed even on success.
        if "PoolWorker" in multiprocessing.current_process().name and self.is_bound(run):
            self.set(run, "held", own_lineage()[:1])

    def drop(self, run: str) -> None:
        """Remove any claim on this run."""
        if claim := self.by_run.pop(run, None):
            self._path(claim).unlink(missing_ok=True)

    def _path(self, claim: Claim) -> Path:
        return self._folder / "+".join(claim.holder) / f"{claim.state}.{claim.run}"


@dataclass
class _ProcessState:
    """What this process remembers about its paid work, beyond its claims."""

    #: The state folders that it has made claims in.
    homes: set[Path] = field(default_factory=set)
    #: Whether its latest paid work was stopped before it began, and so left no claim.
    was_refused: bool = False
    #: Whether its latest ``sys.exit`` or notebook cell was a success. Paid work resets it to None.
    has_succeeded: bool | None = None
    #: The latest uncaught error that has been acted on.
    known_error: object = None
    #: The worker process, if any, that has arranged to hand over its claims as it exits.
    prepared_worker: int | None = None


_process = _ProcessState(known_error=getattr(sys, "last_value", None))


def own_lineage() -> Lineage:
    """Name this process, preceded by its parent if it is a worker."""
    return _lineage_of(os.getpid())


def ended_cleanly() -> None:
    """Record that the program ended well, and set aside its finished runs that have no seed.

    If some of its paid work failed and was not resumed, all the runs stay to be resumed instead.
    """
    for home, _, own in _own_claims():
        # Imported here, so that a command that only prints its help doesn't wait for it.
        from qiskit_qnn.runs.folders import is_finished, set_aside

        folders = [home / "runs" / claim.run for claim in own]
        has_failed = _process.was_refused or not all(claim.is_binding for claim in own)
        if not has_failed and all(map(is_finished, folders)):
            set_aside(folders, home / ENDED)
    was_cut_short()


def was_cut_short() -> None:
    """Drop the program's claims as if it had died, so that repeating it resumes every run."""
    for _, claims, own in _own_claims():
        for claim in own:
            claims.drop(claim.run)
    _process.homes.clear()
    _process.was_refused = False


def notice_uncaught_error() -> None:
    """Release the current runs if an error has reached Python's prompt since the last check."""
    if _has_new_uncaught_error():
        release_current_work()


def before_paid_work() -> None:
    """Prepare to make a claim, and to pass it on when this process ends."""
    notice_uncaught_error()
    _watch_cells()
    _process.has_succeeded = None  # Any earlier ``sys.exit`` was caught.
    _process.homes.add(state_folder())
    if len(own_lineage()) > 1 and _process.prepared_worker != os.getpid():
        _process.prepared_worker = os.getpid()
        # A forked worker doesn't run atexit's functions.
        Finalize(None, _hand_over_to_parent, exitpriority=0)


def note_refusal(was_refused: bool = True) -> None:
    """Record whether the latest paid work was stopped before it began, as by the budget."""
    _process.was_refused = was_refused


def discard_call(folder: Path) -> None:
    """Remove an unfinished call's folder, unless a process is waiting on it. A fit's stays."""
    from qiskit_qnn.runs.folders import is_finished, remove_if_idle

    if folder.name.startswith("call-") and not is_finished(folder):
        with Claims.editing(state_folder()) as claims:
            if remove_if_idle(folder):
                claims.drop(folder.name)


def release_current_work() -> None:
    """Let the runs of this program, or of the current notebook cell, be resumed."""
    _change_ours({"held": "released", "failed": "released"})


def _change_ours(changes: dict[State, State]) -> None:
    for home in _homes_with_claims():
        with Claims.editing(home) as claims:
            for claim in list(claims.by_run.values()):
                if claim.is_ours and claim.state in changes:
                    claims.set(claim.run, changes[claim.state], claim.holder)


def _homes_with_claims() -> list[Path]:
    """List the state folders in which this process or its workers hold claims."""
    homes = set(_process.homes)
    with suppress(StorageError):  # Free work needs no state folder.
        if os.access(state_folder(), os.W_OK | os.X_OK):
            homes.add(state_folder())
    return [home for home in homes if any(c.is_ours for c in Claims(home).by_run.values())]


def _own_claims() -> Iterator[tuple[Path, Claims, list[Claim]]]:
    """Lock each state folder's claims in turn, and yield those of this process and its workers."""
    for home in _homes_with_claims():
        with Claims.editing(home) as claims:
            yield home, claims, [c for c in claims.by_run.values() if own_lineage()[-1] in c.holder]


def _has_new_uncaught_error() -> bool:
    known, _process.known_error = _process.known_error, getattr(sys, "last_value", None)
    return _process.known_error is not None and _process.known_error is not known


def _hand_over_to_parent() -> None:
    error = sys.exception()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        for _, claims, own in _own_claims():
            for claim in own:
                if claim.is_alive:
                    claims.set(claim.run, claim.state, own_lineage()[:1])


def _watch_the_end() -> None:
    """Have ``ended_cleanly`` called if the program reaches its last line or calls ``sys.exit(0)``.

    Python shows ``atexit`` no exit status. So this notes what ``sys.exit`` is given, even if a
    profiler or a shell then catches it, and otherwise looks at where the outermost frame stopped.
    Any other way out counts as a failure, as does leaving because of a signal.
    """
    leave, main = sys.exit, threading.main_thread()
    # Where Python is embedded, its main thread may be running none.
    *_, (outermost, _) = traceback.walk_stack(sys._current_frames().get(main.ident or 0))

    @wraps(leave)
    def noting_exit(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is main:
            _process.has_succeeded = status in (None, 0) and not _is_handling_a_signal()
        leave(status)

    def at_exit() -> None:
        has_returned = dis.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
        is_well = has_returned if _process.has_succeeded is None else _process.has_succeeded
        if is_well and not _has_new_uncaught_error() and len(own_lineage()) == 1:
            with suppress(OSError):  # Output that can't be written is a failure too.
                if not getattr(sys.stdout, "closed", True):
                    sys.stdout.flush()
                ended_cleanly()

    sys.exit = noting_exit
    atexit.register(at_exit)


def _is_handling_a_signal() -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    # ``func`` is the function inside a ``functools.partial``.
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    is_in_handler = any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))
    return is_in_handler or isinstance(sys.exception(), KeyboardInterrupt)


def _after_cell(result: Any) -> None:
    # ``%run`` shows a script's error, and leaves its cell a success.
    _process.has_succeeded = not _has_new_uncaught_error() and (result is None or result.success)
    if _process.has_succeeded:
        _change_ours({"held": "settled"})
    else:
        release_current_work()


def _watch_cells() -> None:
    """In a notebook, have ``_after_cell`` called after each cell. Repeating this is harmless."""
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_run_cell", _after_cell)


def _is_alive(name: str) -> bool:
    """Whether the named process still runs on this host. A restarted container is a new host."""
    host, pid, started = map(int, name.split("-"))
    if pid == os.getpid():
        return name == own_lineage()[-1]
    now = _start_time(pid)
    return host == _host() and now > 0 and abs(now - started) < _CLOCK_TOLERANCE_MS


@cache
def _lineage_of(pid: int) -> Lineage:
    parent = multiprocessing.parent_process()
    pids = [parent.pid, pid] if parent and parent.pid else [pid]
    return tuple(f"{_host()}-{each}-{_start_time(each)}" for each in pids)


def _host() -> int:
    return zlib.crc32(platform.node().encode())


def _start_time(pid: int) -> int:
    """Give a process's start time in milliseconds, or 0 if it has ended."""
    try:
        process = psutil.Process(pid)
        return 0 if process.status() == psutil.STATUS_ZOMBIE else int(1000 * process.create_time())
    except psutil.Error:
        return 0


def _names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except FileNotFoundError:
        return []


# On import, because a program whose paid work is all done by workers must still end it.
_watch_the_end()
_watch_cells()
