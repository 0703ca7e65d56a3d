"""What becomes of a program's paid runs when it ends well, dies or is interrupted.

A finished run without a seed stays on disk, claimed by its program, so that the same work in a loop
starts anew. If the program dies, its claims become void, and running it again resumes those runs in
order. If it ends well, they are removed.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from qiskit_qnn.files import state_folder
from qiskit_qnn.runs.claims import Claim, Claims, State
from qiskit_qnn.runs.processes import is_pool_worker, own_lineage


@dataclass
class _ProcessState:
    """What this process remembers about its paid work, beyond its claims."""

    #: The state folders that it has made claims in.
    homes: set[Path] = field(default_factory=set)
    #: Whether its latest paid work was stopped before it began, and so left no claim.
    was_refused: bool = False
    #: The latest uncaught error that has been acted on.
    known_error: object = None
    #: The worker process, if any, that has arranged to hand over its claims as it exits.
    prepared_worker: int | None = None


_process = _ProcessState(known_error=getattr(sys, "last_value", None))


def ended_cleanly() -> None:
    """Record that the program ended well, and remove its finished runs that have no seed.

    If some of its paid work failed and was not resumed, all the runs are kept instead.
    """
    for home, _, own in _own_claims():
        # Imported here, so that a command that only prints its help doesn't wait for it.
        from qiskit_qnn.runs.folders import is_finished, remove_if_idle

        folders = [home / "runs" / claim.run for claim in own]
        if _nothing_is_left_undone(own) and all(map(is_finished, folders)):
            for folder in folders:
                remove_if_idle(folder)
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
    _process.homes.add(state_folder())
    if len(own_lineage()) > 1 and _process.prepared_worker != os.getpid():
        _process.prepared_worker = os.getpid()
        # A forked worker doesn't run atexit's functions.
        Finalize(None, _hand_over_to_parent, exitpriority=0)


def note_refusal(was_refused: bool = True) -> None:
    """Record whether the latest paid work was stopped before it began, as by the budget."""
    _process.was_refused = was_refused


def keep_finished(claims: Claims, run: str) -> None:
    """Pass a pool worker's claim on a finished run to its parent, which outlives the worker."""
    if is_pool_worker() and claims.is_bound(run):
        claims.set(run, "held", own_lineage()[:1])


def discard_call(folder: Path) -> None:
    """Remove a call's folder, unless a process is still waiting on it. A fit's is left alone."""
    from qiskit_qnn.runs.folders import remove_if_idle

    if folder.name.startswith("call-"):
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
    homes = {*_process.homes, state_folder()}
    return [home for home in homes if any(c.is_ours for c in Claims(home).by_run.values())]


def _own_claims() -> Iterator[tuple[Path, Claims, list[Claim]]]:
    """Lock each state folder's claims in turn, and yield those of this process and its workers."""
    for home in _homes_with_claims():
        with Claims.editing(home) as claims:
            yield home, claims, [c for c in claims.by_run.values() if own_lineage()[-1] in c.holder]


def _nothing_is_left_undone(own: list[Claim]) -> bool:
    return not _process.was_refused and all(claim.is_binding for claim in own)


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


def _at_exit() -> None:
    if len(own_lineage()) == 1 and not _has_new_uncaught_error():
        ended_cleanly()


def _after_cell(result: Any) -> None:
    _has_new_uncaught_error()
    if result is None or result.success:
        _change_ours({"held": "settled"})
    else:
        release_current_work()


def _watch_cells() -> None:
    """In a notebook, have ``_after_cell`` called after each cell. Repeating this is harmless."""
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_run_cell", _after_cell)


# On import, because a program whose paid work is all done by workers must still end it.
atexit.register(_at_exit)
_watch_cells()
