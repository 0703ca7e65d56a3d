"""Turning a folder or a seed that a migration has found into a run that can be resumed."""

from pathlib import Path

from qiskit_qnn.files import explained, state_folder
from qiskit_qnn.runs.folders import (
    RunRecord,
    folder_name,
    is_finished,
    locked_run,
    names_under,
    next_numbered,
    readable_record,
)
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.repeats import Claims


def adopt(
    description: Description,
    root: Path,
    *,
    seed: int,
    folder: Path | None,
    seed_was_given: bool,
    checkpoint: Path | None,
) -> None:
    """Make ``folder``, or only ``seed``, the run of this description under ``root``.

    The folder is renamed. It is safe to repeat this, and to be killed in the middle of it. A run
    that already has its permanent folder keeps that, and ``folder`` then stays as it is.

    Raises
    ------
    RunBusyError
        If a process has locked ``folder``.
    """
    description = description.with_seed(seed if seed_was_given else None)
    record = RunRecord.of(description, seed)
    with Claims.editing(state_folder()):
        if seed_was_given or checkpoint is not None:
            target = root / folder_name(description)
            if readable_record(target):
                return
        else:
            target = next_numbered(root, description)
        if folder is not None and folder.exists():
            _move(folder, target, record)
        elif not _has_run_with_seed(root, description, seed):
            record.save(target)


def _move(folder: Path, target: Path, record: RunRecord) -> None:
    with locked_run(folder):
        devices = tuple(sorted({job.device for job in Journal(folder).records()}))
        record.replace(devices=devices, finished=is_finished(folder)).save(folder)
    with explained("rename", folder):
        folder.rename(target)


def _has_run_with_seed(root: Path, description: Description, seed: int) -> bool:
    records = (readable_record(root / name) for name in names_under(root, folder_name(description)))
    return any(record and record.seed == seed for record in records)
