"""The gate to what earlier releases stored.

Each function here takes a quick look for old files, and loads the code that converts them only if
it finds some. The rest of the package reads today's formats alone.

Two conversions can't be made from here, because the layers below open those files on their own:
``runs.migrations`` reads old ledgers and journals, and ``backends.paid.migrations`` finds old
calls outside a fit.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from qiskit_qnn.migrations import dumps  # At once, for its import hook.
from qiskit_qnn.runs.folders import family_name, names_under
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import Run
from qiskit_qnn.storage import model_file
from qiskit_qnn.storage.model_file import Saved
from qiskit_qnn.training.fitted import Fitted

# Release 0.1 named a fit's folder by a hash alone.
_OLD_FIT_FOLDER = re.compile("[0-9a-f]{16}")


def read_saved(path: Path) -> Saved:
    """Read a model file or a checkpoint of any format version."""
    return model_file.read_saved(path, upgrade_model)


def read_checkpoint(run: Run) -> Saved | None:
    """Read a run's checkpoint of any format version, or give None if it has none yet."""
    return model_file.read_checkpoint(run, upgrade_model)


def take_pickled_model(attributes: dict[str, Any]) -> Fitted | None:
    """Take the model out of the attributes of an estimator that any release has pickled."""
    if "_fitted" in attributes:
        return model_file.as_saved(upgrade_model(dumps.model_document(attributes))).fitted
    packed = attributes.pop("_model_file", None)
    return None if packed is None else model_file.unpack_fitted(packed, upgrade_model)


def upgrade_model(document: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a model file to the current format.

    A version that only added fields or keywords with defaults needs no step here.
    """
    if document["format_version"] == 1:
        from qiskit_qnn.migrations.models import from_version_1

        document = from_version_1(document)
    return document


def adopt_fit(fit: Any, root: Path) -> None:
    """Make what release 0.1 left of this fit under ``root`` into its run."""
    if any(map(_OLD_FIT_FOLDER.fullmatch, names_under(root))):
        from qiskit_qnn.migrations import runs

        runs.adopt_fit(fit, root)
    if fit.backend.entry.kind != "provider":
        return
    for name in names_under(root, family_name(fit.description)):
        if (results := root / name / "results.json").exists():
            from qiskit_qnn.migrations import runs

            runs.journal_provider_results(results, fit.backend.name)


def adopt_command_seed(whole: Any, test_size: float, run: Description, root: Path) -> None:
    """Give an unseeded ``train`` command the seed that release 0.1 drew for it, if it did."""
    if names_under(root / "seeds"):
        from qiskit_qnn.migrations import runs

        runs.adopt_command_seed(whole, test_size, run, root)


def adopt_grid_seed(
    rows: Any, settings: Sequence[Any], run: Description, root: Path, checkpoint: Path | None
) -> None:
    """Give an unseeded grid the seed that release 0.1 drew for it, if it did."""
    if names_under(root / "seeds"):
        from qiskit_qnn.migrations import runs

        runs.adopt_grid_seed(rows, settings, run, root, checkpoint)


def adopt_scores(settings: Iterable[Sequence[Any]], root: Path | None) -> None:
    """Take up the scores that release 0.1 stored for these settings, each a list of its fits."""
    if root and (root / "scores").exists():
        from qiskit_qnn.migrations import runs

        runs.adopt_scores(settings, root)


def adopt_baseline_scores(name: str, fits: Sequence[Any], root: Path | None) -> None:
    """Take up the scores that release 0.1 stored for a built-in baseline."""
    if root and (root / "scores").exists():
        from qiskit_qnn.migrations import runs

        runs.adopt_baseline_scores(name, fits, root)
