"""``Run``, which owns a piece of work's folder, lock, seed, checkpoint and journal.

A run with a seed or a ``checkpoint`` has one permanent folder. Paid work with neither is
*repeatable*: each repetition has a numbered folder, which is set aside if the program ends well.
"""

import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qiskit_qnn.files import runs_folder, state_folder, with_home
from qiskit_qnn.notices import notify
from qiskit_qnn.runs import folders, repeats
from qiskit_qnn.runs.folders import CHECKPOINT, RunRecord, folder_name, names_under
from qiskit_qnn.runs.identity import Description, is_unidentified
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import last_spending
from qiskit_qnn.runs.repeats import Claims, own_lineage

_DEVICE = "backend.device"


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
    parent
        The grid or the command that this run is part of.
    """

    seed: int = 0
    root: Path | None = None
    folder: Path | None = None
    show_status: Callable[[str], object] = len
    parent: "Run | None" = None
    #: What ``run.json`` holds, while the run is open.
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
        if self._record and name not in self._record.devices:
            self._save(self._record.replace(devices=(*self._record.devices, name)))
        if self.parent:
            self.parent.note_device(name)

    def _save(self, record: RunRecord) -> None:
        assert self.folder is not None
        record.save(self.folder)
        self._record, self.seed = record, record.seed

    def _has_begun(self) -> bool:
        """Whether the folder holds anything worth keeping: stored work, or a seed in use."""
        assert self.folder is not None
        holds_work = self._is_seed_in_use or bool(folders.work_in(self.folder))
        return holds_work and not self._is_discarded


def runs_root(checkpoint: Path | None, is_paid: bool) -> Path | None:
    """Give the folder in which runs are kept, or None. Paid runs are kept without a checkpoint."""
    if checkpoint is not None:
        return with_home(checkpoint).absolute()
    return runs_folder() if is_paid else None


@contextmanager
def open_run(
    description: Description | Callable[[], Description],
    *,
    seed: int | None,
    checkpoint: Path | None,
    is_paid: bool,
    parent: Run | None = None,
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
    parent
        The run from :func:`open_parent_run` that this one is part of.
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
    run = Run(_given_or_drawn(seed), runs_root(checkpoint, is_paid), parent=parent)
    if run.root is None:
        yield run
        return
    wanted = (description() if callable(description) else description).with_seed(seed)
    opener = _Opener(run, run.root, wanted, seed is not None, checkpoint is not None, is_paid)
    if dry:
        opener.look()
        yield run
    else:
        with opener.holding():
            yield run


@contextmanager
def open_parent_run(
    description: Description | Callable[[], Description],
    *,
    seed: int | None,
    checkpoint: Path | None,
    is_paid: bool,
    is_shared: bool = False,
) -> Iterator[Run]:
    """Open the run of a grid or a command, which stores the seed of the fits inside it.

    A drawn seed is dropped unless another run has begun meanwhile. A seed that was given needs no
    storing, so ``description`` isn't called. Fits that name this ``parent`` tell it their devices.
    With ``is_shared`` the run is unlocked at once, so that other programs can use its seed too.
    The other parameters are those of :func:`open_run`.
    """
    run = Run(_given_or_drawn(seed), runs_root(checkpoint, is_paid) if seed is None else None)
    with ExitStack() as held:
        if run.root is not None:
            wanted = description() if callable(description) else description
            opener = _Opener(run, run.root, wanted, False, checkpoint is not None, is_paid)
            held.enter_context(opener.holding(is_parent=True))
        if is_shared:
            held.close()
        yield run


def unclaimed_calls(settings: dict[str, Any], ignoring: Collection[str]) -> Iterator[Path]:
    """Find the unclaimed calls, on any rows, whose settings are these apart from ``ignoring``."""
    root, claims, own = runs_folder(), Claims(state_folder()), Description("call", "", settings)
    wanted = [own, *_under_least_busy(own)]
    for name in names_under(root, "call-"):
        if not claims.is_bound(name) and (record := folders.readable_record(root / name)):
            shared = {key: value for key, value in record.settings.items() if key not in ignoring}
            if Description("call", "", shared) in wanted:
                yield root / name


@dataclass
class _Opener:
    """Finds, opens and closes one run that is kept on disk."""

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
            repeats.notice_uncaught_error()
            folder = self._unclaimed_folder(Claims(state_folder()))
        else:
            folder = self._permanent_folder()
        self.run.folder = folder
        if folder and (record := RunRecord.in_folder(folder)):
            self.run.seed = record.seed

    @contextmanager
    def holding(self, is_parent: bool = False) -> Iterator[None]:
        """Lock the run for the length of the block, and record how it ended."""
        run, ended_well = self.run, False
        try:
            with ExitStack() as lock:
                run.folder = folder = self._lock(lock)
                try:
                    self._begin(folder, is_parent)
                    with self._watching_for_runs() if is_parent else nullcontext():
                        yield
                    if run._record and run._has_begun() and not run._is_left_unfinished:
                        run._save(run._record.replace(finished=True))
                    ended_well = not run._is_left_unfinished
                finally:
                    self._end(folder, lock, ended_well)
        except KeyboardInterrupt:
            if self.is_paid:
                repeats.release_current_work()
            raise

    def _lock(self, lock: ExitStack) -> Path:
        """Choose the folder, lock it and, if it is paid for, claim it."""
        if not self.is_paid:
            folder = self._permanent_folder()
            lock.enter_context(folders.locked_run(folder))
            return folder
        repeats.before_paid_work()
        if is_unidentified(self.description.settings):
            notify(
                "This paid work can't be resumed if it is cut short, because a setting holds an "
                "object that can't be compared from run to run. Its run.json says which."
            )
        with Claims.editing(state_folder()) as claims:
            folder = self._next_repeat(claims) if self.is_repeatable else self._permanent_folder()
            if not folder.exists():
                self._tell_of_unfinished_siblings(claims)
            lock.enter_context(folders.locked_run(folder))
            claims.set(folder.name, "held", own_lineage())
        return folder

    def _begin(self, folder: Path, is_parent: bool) -> None:
        """Load or create the run's record, and mark the run as unfinished."""
        run = self.run
        # Mark the run as begun first, so that a failed read doesn't delete its folder.
        run._is_seed_in_use = True
        if not self.is_seeded:
            folders.require_record(folder)
        stored = RunRecord.in_folder(folder)
        run._is_seed_in_use = is_parent and (self.has_checkpoint or stored is not None)
        if stored and stored.finished and self.is_repeatable:
            notify(
                f"This {stored.kind} was finished by work that was then cut short. Its result is "
                f"taken from {folder}, and is not paid for again. "
                "To pay for a new one, delete that folder."
            )
        run._save((stored or RunRecord.of(self.description, run.seed)).replace(finished=False))

    @contextmanager
    def _watching_for_runs(self) -> Iterator[None]:
        """Keep a parent's seed if any run is stored beside it or paid for meanwhile.

        That work may depend on the seed, and a paid fit may be stored in any other folder.
        """
        before, spending = set(names_under(self.root)), last_spending()
        try:
            yield
        finally:
            has_stored = not before.issuperset(names_under(self.root))
            self.run._is_seed_in_use |= has_stored or last_spending() != spending

    def _end(self, folder: Path, lock: ExitStack, ended_well: bool) -> None:
        """Remove the folder if it holds nothing, and update the claim on a paid run."""
        run, has_begun = self.run, self.run._has_begun()
        run._record = None
        if not self.is_paid:
            if not has_begun:
                folders.remove(folder)
            return
        repeats.note_refusal(not (ended_well or has_begun))
        with Claims.editing(state_folder()) as claims:
            if not has_begun:
                folders.remove(folder)
            lock.close()
            if not has_begun or (ended_well and not self.is_repeatable):
                claims.drop(folder.name)
            elif ended_well:
                claims.keep_finished(folder.name)
            elif claims.is_bound(folder.name):
                claims.set(folder.name, "failed", own_lineage())

    def _permanent_folder(self) -> Path:
        """Give the folder of a run with a seed or a checkpoint. It may not exist yet."""
        own = self.root / folder_name(self.description)
        wider = [] if own.exists() else _under_least_busy(self.description)
        others = (self.root / folder_name(description) for description in wider)
        return next(filter(self._ran_on_named_device, others), own)

    def _next_repeat(self, claims: Claims) -> Path:
        """Give the folder of the repetition to resume, or else an unused one."""
        # Refuse work that another program is doing, but let two programs make the same prediction.
        if self.description.kind != "call":
            for folder in self._numbered(list(claims.by_run), self.description):
                claim = claims.by_run[folder.name]
                if claim.is_binding and not claim.is_ours and not folders.is_finished(folder):
                    raise folders.busy_error(folder)
        return self._unclaimed_folder(claims) or folders.next_numbered(self.root, self.description)

    def _unclaimed_folder(self, claims: Claims) -> Path | None:
        """Find the oldest numbered run of this description that no live program has claimed."""
        family = names_under(self.root, folders.family_name(self.description))
        names = [name for name in family if not claims.is_bound(name)]
        for wider in _under_least_busy(self.description):
            for folder in self._numbered(names, wider):
                if self._ran_on_named_device(folder):
                    return folder
        return next(iter(self._numbered(names, self.description)), None)

    def _numbered(self, names: list[str], description: Description) -> list[Path]:
        prefix = f"{folder_name(description)}-"
        return [self.root / name for name in names if name.startswith(prefix)]

    def _ran_on_named_device(self, folder: Path) -> bool:
        """Whether the stored run used the device that the description names, or none yet."""
        record = RunRecord.in_folder(folder)
        if record is None:
            return False
        return not record.devices or self.description.settings[_DEVICE] in record.devices

    def _tell_of_unfinished_siblings(self, claims: Claims) -> None:
        """Say how a run that starts anew differs from the nearest unfinished one on its rows."""
        description, siblings = self.description, []
        for root in {self.root, runs_folder()}:
            for name in names_under(root, folders.family_name(description)):
                claim = claims.by_run.get(name)
                # Skip the runs that this program has open, or saw fail.
                if claim and claim.is_alive and claim.state != "released" and claim.is_ours:
                    continue
                record = folders.readable_record(root / name)
                if record and not record.finished and record.rows == description.rows:
                    differences = description.differences(record.description)
                    if root != self.root:
                        differences.append(f"checkpoint is {self.root} here and not set there")
                    if differences:
                        siblings.append((len(differences), root / name, differences))
        if siblings:
            _, nearest, differences = min(siblings)
            notify(
                f"This {description.kind} starts anew, and is paid for anew. The unfinished one in "
                f"{nearest} has the same rows, but {'; '.join(differences)}. To resume that one, "
                "repeat it with its own settings."
            )


def _given_or_drawn(seed: int | None) -> int:
    return secrets.randbits(32) if seed is None else seed


def _under_least_busy(description: Description) -> list[Description]:
    """If the work names an IBM device, describe it again with ``least_busy`` in its place."""
    settings = dict(description.settings)
    if settings.get("backend.kind") != "ibm" or settings.pop(_DEVICE, None) is None:
        return []
    return [replace(description, settings=settings)]
