"""``Run``, which owns a piece of work's folder, lock, seed, checkpoint and journal.

A run with a seed or a ``checkpoint`` has one permanent folder. Paid work with neither is
*repeatable*: each repetition has a numbered folder, which is removed when the program ends well.

Finding the stored run that some work should resume, or explaining why there is none.
"""

import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qiskit_qnn.files import runs_folder, state_folder
from qiskit_qnn.notices import notify
from qiskit_qnn.runs import folders
from qiskit_qnn.runs import repeats as lifecycle
from qiskit_qnn.runs.adoption import adopt, with_seed
from qiskit_qnn.runs.folders import (
    CHECKPOINT,
    RunRecord,
    busy_error,
    family_name,
    folder_name,
    is_finished,
    list_runs,
    names_under,
    readable_record,
)
from qiskit_qnn.runs.identity import Description, is_unidentified
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.repeats import Claims, own_lineage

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
            folder = unclaimed_folder(self.root, self.description, Claims(state_folder()))
        else:
            folder = permanent_folder(self.root, self.description)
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
            folder = permanent_folder(self.root, self.description)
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
                tell_of_unfinished_siblings(folder, self.description, claims)
            lock.enter_context(folders.locked_run(folder))
            claims.set(folder.name, "held", own_lineage())
        return folder

    def _choose(self, claims: Claims) -> Path:
        if not self.is_repeatable:
            return permanent_folder(self.root, self.description)
        # Two programs may well ask for the same prediction at once.
        if self.description.kind != "call":
            refuse_if_running_elsewhere(self.root, self.description, claims)
        found = unclaimed_folder(self.root, self.description, claims)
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


_DEVICE = "backend.device"


def permanent_folder(root: Path, description: Description) -> Path:
    """Give the folder of a run with a seed or a checkpoint. It may not exist yet."""
    own = root / folder_name(description)
    if not own.exists():
        for wider in _under_least_busy(description):
            if _ran_on_named_device(root / folder_name(wider), description):
                return root / folder_name(wider)
    return own


def unclaimed_folder(root: Path, description: Description, claims: Claims) -> Path | None:
    """Find the oldest numbered run of this description that no live program has claimed."""
    names = [n for n in names_under(root, family_name(description)) if not claims.is_bound(n)]
    for wider in _under_least_busy(description):
        for name in _numbered(names, wider):
            if _ran_on_named_device(root / name, description):
                return root / name
    return next((root / name for name in _numbered(names, description)), None)


def refuse_if_running_elsewhere(root: Path, description: Description, claims: Claims) -> None:
    """Raise ``RunBusyError`` if another program is in the middle of a run of this description."""
    for name in _numbered(list(claims.by_run), description):
        claim = claims.by_run[name]
        if claim.is_binding and not claim.is_ours and not is_finished(root / name):
            raise busy_error(root / name)


def unclaimed_calls(settings: dict[str, Any], ignoring: Collection[str]) -> Iterator[Path]:
    """Find the unclaimed calls, on any rows, whose settings are these apart from ``ignoring``."""
    root, claims, own = runs_folder(), Claims(state_folder()), Description("call", "", settings)
    wanted = [own, *_under_least_busy(own)]
    for name in names_under(root, "call-"):
        if not claims.is_bound(name) and (record := readable_record(root / name)):
            shared = {key: value for key, value in record.settings.items() if key not in ignoring}
            if Description("call", "", shared) in wanted:
                yield root / name


def tell_of_unfinished_siblings(folder: Path, description: Description, claims: Claims) -> None:
    """Say how a run that starts anew differs from the nearest unfinished one on its rows."""
    siblings = []
    for root in {folder.parent, runs_folder()}:
        for name in names_under(root, family_name(description)):
            claim = claims.by_run.get(name)
            # This program knows of the runs that it has open, and of those that it saw fail.
            if claim and claim.is_alive and claim.state != "released" and claim.is_ours:
                continue
            record = readable_record(root / name)
            if record and not record.finished and record.rows == description.rows:
                differences = description.differences(record.description)
                if root != folder.parent:
                    differences.append(f"checkpoint is {folder.parent} here and not set there")
                if differences:
                    siblings.append((len(differences), root / name, differences))
    if siblings:
        _, nearest, differences = min(siblings)
        notify(
            f"This {description.kind} starts anew, and is paid for anew. The unfinished one in "
            f"{nearest} has the same rows, but {'; '.join(differences)}. To resume that one, "
            "repeat it with its own settings."
        )


def _numbered(names: list[str], description: Description) -> list[str]:
    prefix = f"{folder_name(description)}-"
    return [name for name in names if name.startswith(prefix)]


def _under_least_busy(description: Description) -> list[Description]:
    """If the work names an IBM device, describe it again with ``least_busy`` in its place."""
    settings = dict(description.settings)
    if settings.get("backend.kind") != "ibm" or settings.pop(_DEVICE, None) is None:
        return []
    return [replace(description, settings=settings)]


def _ran_on_named_device(folder: Path, description: Description) -> bool:
    """Whether the stored run used the device that the description names, or none yet."""
    record = RunRecord.in_folder(folder)
    if record is None:
        return False
    return not record.devices or description.settings[_DEVICE] in record.devices
