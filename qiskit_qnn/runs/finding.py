"""Finding the stored run that some work should resume, or explaining why there is none."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from qiskit_qnn.files import runs_folder, state_folder
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.claims import Claims
from qiskit_qnn.runs.folders import (
    RunRecord,
    busy_error,
    family_name,
    folder_name,
    is_finished,
    names_under,
    readable_record,
)
from qiskit_qnn.runs.identity import Description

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
