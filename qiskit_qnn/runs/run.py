"""``Run``, which owns a piece of work's folder, lock, seed, checkpoint and journal.

A run with a seed or a ``checkpoint`` has one permanent folder. Paid work with neither is
*repeatable*: each repetition has a numbered folder, which is removed when the program ends well.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from qiskit_qnn.files import runs_folder, state_folder
from qiskit_qnn.notices import notify
from qiskit_qnn.runs import finding, folders, lifecycle
from qiskit_qnn.runs.adoption import adopt, with_seed
from qiskit_qnn.runs.claims import Claims
from qiskit_qnn.runs.describing import is_unidentified
from qiskit_qnn.runs.folders import CHECKPOINT, RunRecord, list_runs
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.processes import own_lineage

__all__ = ["CHECKPOINT", "Run", "adopt", "list_runs", "open_run", "runs_root"]

# Runs of any other kind, such as a grid, only keep the seed of the runs that go on inside them.
_KINDS_WITH_JOBS = ("fit", "call")
_open_seed_keepers: list["Run"] = []


@dataclass(eq=False)
class Run:
    """One piece of work, from :func:`open_run`. ``Run()`` keeps nothing.

    Attributes
    ----------
    seed
        The seed that was given, or else the one that was drawn when the run began.
    root
        The folder that holds this run's folder and others, if anything is kept.
    folder
        The run's own folder. It is locked while the run is open, and outlives a crash.
    show_status
        Puts a few words beside the progress bar.
    """

    seed: int = 0
    root: Path | None = None
    folder: Path | None = None
    show_status: Callable[[str], object] = len
    _record: RunRecord | None = field(default=None, init=False, repr=False)
    _is_left_unfinished: bool = field(default=False, init=False, repr=False)
    _is_seed_in_use: bool = field(default=False, init=False, repr=False)
    _is_discarded: bool = field(default=False, init=False, repr=False)

    @property
    def checkpoint(self) -> Path | None:
        """The file that holds the training state, if the run has a folder."""
        return self.folder / CHECKPOINT if self.folder else None

    @property
    def journal(self) -> Journal | None:
        """The record of the jobs that the run has sent, if it has a folder."""
        return Journal(self.folder) if self.folder else None

    def leave_unfinished(self) -> None:
        """Keep the run marked as unfinished, even if its ``with`` block ends normally."""
        self._is_left_unfinished = True

    def discard(self) -> None:
        """Remove the folder when the ``with`` block ends, because nothing in it is of use."""
        self._is_discarded = True

    def note_device(self, name: str) -> None:
        """Record that jobs go to this device, so that an entry which names it finds the run."""
        for run in (self, *_open_seed_keepers):
            if run._record and name not in run._record.devices:
                run._save(run._record.replace(devices=(*run._record.devices, name)))

    def _save(self, record: RunRecord) -> None:
        assert self.folder is not None
        record.save(self.folder)
        self._record, self.seed = record, record.seed

    def _has_begun(self) -> bool:
        """Whether the folder holds anything worth keeping: stored work, or a seed in use."""
        assert self.folder is not None
        holds_work = self._is_seed_in_use or bool(folders.work_in(self.folder))
        return holds_work and not self._is_discarded


def given_or_drawn(seed: int | None) -> int:
    """Give the user's seed, or draw a new one if there is none."""
    return secrets.randbits(32) if seed is None else seed


def runs_root(checkpoint: Path | None, is_paid: bool) -> Path | None:
    """Give the folder in which runs are kept, or None. Paid runs are kept without a checkpoint."""
    if checkpoint is not None:
        return checkpoint.expanduser().absolute()
    return runs_folder() if is_paid else None


@contextmanager
def open_run(
    description: Description | Callable[[], Description],
    *,
    seed: int | None,
    checkpoint: Path | None,
    is_paid: bool,
    dry: bool = False,
) -> Iterator[Run]:
    """Resume the run of this description, or begin it. Leaving the block normally finishes it.

    Parameters
    ----------
    description
        What decides the result, or a function that gives it, called only if the run is kept.
    seed
        The seed that the user gave. Without one, a seed is drawn and kept with the run.
    checkpoint
        The folder that the user chose to keep runs in.
    is_paid
        Whether the work costs money, in which case it is kept even without a ``checkpoint``.
    dry
        Only look. Nothing is claimed, locked, created or announced, so the folder may not exist.

    Raises
    ------
    RunBusyError
        If another program is working on the run.

    Examples
    --------
    >>> with open_run(Description("fit", "", {}), seed=7, checkpoint=None, is_paid=False) as run:
    ...     run.seed, run.folder
    (7, None)
    """
    run = Run(given_or_drawn(seed), runs_root(checkpoint, is_paid))
    if run.root is None:
        yield run
        return
    wanted = with_seed(description() if callable(description) else description, seed)
    opener = _RunOpener(run, run.root, wanted, seed is not None, checkpoint is not None, is_paid)
    if dry:
        opener.look()
        yield run
        return
    try:
        with opener.holding():
            yield run
    except KeyboardInterrupt:
        if is_paid:
            lifecycle.release_current_work()
        raise


@dataclass
class _RunOpener:
    """Opens and closes one run that is kept on disk."""

    run: Run
    root: Path
    description: Description
    is_seeded: bool
    has_checkpoint: bool
    is_paid: bool

    @property
    def is_repeatable(self) -> bool:
        return not (self.is_seeded or self.has_checkpoint)

    def look(self) -> None:
        """Give the run its stored folder and seed, without locking or changing anything."""
        if self.is_repeatable:
            lifecycle.notice_uncaught_error()
            folder = finding.unclaimed_folder(self.root, self.description, Claims(state_folder()))
        else:
            folder = finding.permanent_folder(self.root, self.description)
        self.run.folder = folder
        if folder and (record := RunRecord.in_folder(folder)):
            self.run.seed = record.seed

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Lock the run for the length of the block, and record how it ended."""
        run, home = self.run, state_folder()
        with ExitStack() as lock:
            folder = self._lock(lock, home)
            ended_well = False
            try:
                self._begin(folder)
                yield
                if run._record and run._has_begun() and not run._is_left_unfinished:
                    run._save(run._record.replace(finished=True))
                ended_well = not run._is_left_unfinished
            finally:
                self._end(folder, lock, home, ended_well)

    def _lock(self, lock: ExitStack, home: Path) -> Path:
        """Choose the folder, lock it and, if it is paid for, claim it."""
        if not self.is_paid:
            folder = finding.permanent_folder(self.root, self.description)
            lock.enter_context(folders.locked_run(folder))
            return folder
        lifecycle.before_paid_work()
        if is_unidentified(self.description.settings):
            notify(
                "This paid work can't be resumed if it is cut short, because a setting holds an "
                "object that can't be compared from run to run. Its run.json says which."
            )
        with Claims.editing(home) as claims:
            folder = self._choose(claims)
            if not folder.exists():
                finding.tell_of_unfinished_siblings(folder, self.description, claims)
            lock.enter_context(folders.locked_run(folder))
            claims.set(folder.name, "held", own_lineage())
        return folder

    def _choose(self, claims: Claims) -> Path:
        if not self.is_repeatable:
            return finding.permanent_folder(self.root, self.description)
        # Two programs may well ask for the same prediction at once.
        if self.description.kind != "call":
            finding.refuse_if_running_elsewhere(self.root, self.description, claims)
        found = finding.unclaimed_folder(self.root, self.description, claims)
        return found or folders.next_numbered(self.root, self.description)

    def _begin(self, folder: Path) -> None:
        """Load or create the run's record, and mark the run as unfinished."""
        run, kind = self.run, self.description.kind
        run.folder = folder
        keeps_seed = kind not in _KINDS_WITH_JOBS and not self.is_seeded
        # Until the record has been read, it must not be mistaken for that of a run never begun.
        run._is_seed_in_use = True
        if not self.is_seeded:
            folders.require_record(folder)
        stored = RunRecord.in_folder(folder)
        run._is_seed_in_use = keeps_seed and (self.has_checkpoint or stored is not None)
        if stored and stored.finished and self.is_repeatable:
            notify(
                f"This {kind} was finished by work that was then cut short. Its result is taken "
                f"from {folder}, and is not paid for again."
            )
        run._save((stored or RunRecord.of(self.description, run.seed)).replace(finished=False))
        if keeps_seed:
            _open_seed_keepers.append(run)

    def _end(self, folder: Path, lock: ExitStack, home: Path, ended_well: bool) -> None:
        """Remove the folder if it holds nothing, and update the claim on a paid run."""
        run = self.run
        if run in _open_seed_keepers:
            _open_seed_keepers.remove(run)
        has_begun = run._has_begun()
        for keeper in _open_seed_keepers:
            keeper._is_seed_in_use |= has_begun
        if not self.is_paid:
            if not has_begun:
                folders.remove(folder)
            return
        lifecycle.note_refusal(not (ended_well or has_begun))
        with Claims.editing(home) as claims:
            if not has_begun:
                folders.remove(folder)
            lock.close()
            if not has_begun or (ended_well and not self.is_repeatable):
                claims.drop(folder.name)
            elif ended_well:
                lifecycle.keep_finished(claims, folder.name)
            elif claims.is_bound(folder.name):
                claims.set(folder.name, "failed", own_lineage())
