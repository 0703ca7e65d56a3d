"""The calibrations that a run's jobs were built from, so that each job can be built again."""

from collections.abc import Callable
from dataclasses import replace

from qiskit.transpiler import Target

from qiskit_qnn.backends.hardware.chip import Chip, OperationCalibration
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal

_FILE = "calibrations.json"


class _Change(Record):
    """A calibration that holds for the journal's jobs from the position ``first_job`` on."""

    first_job: int
    figures: tuple[OperationCalibration, ...]


class _Changes(Document):
    FORMAT = "qiskit-qnn calibrations"

    changes: tuple[_Change, ...]


class Calibrations:
    """Tracks a run's first calibration, and each that it moved to because a tile had gone bad.

    A change is stored before its first job is journalled. So whenever the process dies, a
    record's place in the journal says which calibration its job was built from.
    """

    def __init__(self, first: Target, journal: Journal | None, is_pinned: bool) -> None:
        self._first, self._chip = first, Chip.read(first, width=0)
        #: What new jobs are built from.
        self.current = first
        # The figures of ``current``, unless they are stored elsewhere.
        self._figures: tuple[OperationCalibration, ...] | None = None
        self._last_offered = self._chip.figures
        if changes := _stored(journal):
            self._last_offered = changes[-1].figures
            self._move_to(changes[-1].figures, self._target(changes[-1].figures))
        elif not is_pinned:
            self._figures = self._chip.figures

    def offer(self, latest: Target, moves_to: Callable[[Target], bool]) -> bool:
        """Make the latest calibration current, if it is new and ``moves_to`` accepts it."""
        read = Chip.read(latest, width=0).figures
        figures = tuple(figure for figure in read if figure.name in self._chip.operations)
        if figures == self._last_offered:
            return False
        target = self._target(figures)
        if has_moved := moves_to(target):
            self._move_to(figures, target)
        self._last_offered = figures
        return has_moved

    def store(self, journal: Journal) -> None:
        """Record that the jobs which are journalled next are built from ``current``."""
        changes, path = _stored(journal), journal.folder / _FILE
        if self._figures is None:
            # A try that died before its first job may have left one.
            path.unlink(missing_ok=True)
        elif not changes or changes[-1].figures != self._figures:
            change = _Change(first_job=len(journal.records()), figures=self._figures)
            _Changes(changes=(*changes, change)).write(path)

    def of_job(self, journal: Journal, record: JobRecord) -> Target:
        """Give the calibration that a journalled job was built from."""
        changes = _stored(journal)
        if not changes:
            return self._first
        place = [other.tag for other in journal.records()].index(record.tag)
        before = [change.figures for change in changes if change.first_job <= place]
        if not before:
            return self._first
        return self.current if before[-1] == self._figures else self._target(before[-1])

    def _move_to(self, figures: tuple[OperationCalibration, ...], target: Target) -> None:
        self._figures, self.current = figures, target

    def _target(self, figures: tuple[OperationCalibration, ...]) -> Target:
        return replace(self._chip, figures=figures).whole_target()


def _stored(journal: Journal | None) -> tuple[_Change, ...]:
    """Read the run's changes of calibration. They don't count until the run has a job."""
    if journal is None or not (journal.folder / _FILE).exists() or journal.latest() is None:
        return ()
    stored = _Changes.read(journal.folder / _FILE, DAMAGE_ADVICE)
    return stored.changes if stored else ()
