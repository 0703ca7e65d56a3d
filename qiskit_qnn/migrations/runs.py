"""Taking up the fits, grids and commands that release 0.1 left, under today's names.

Each function renames or converts files on disk, before the run is opened. It is safe to repeat
one, and to be killed in the middle of it.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import Field

from qiskit_qnn.backends.config import IbmEntry
from qiskit_qnn.backends.paid.service import Outcomes, outcomes_path
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.errors import RunBusyError
from qiskit_qnn.files import write_atomically
from qiskit_qnn.migrations import names
from qiskit_qnn.migrations.models import MOMENTS
from qiskit_qnn.model.data import Data
from qiskit_qnn.notices import notify
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.runs.adoption import adopt
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.folders import folder_name, locked_run, names_under, readable_record
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal
from qiskit_qnn.training.fitted import Fitted

# The release after 0.1 went on with a grid of 0.1 under the old defaults. It added this
# setting to the ids of the grid's scores and paid fits.
_OLD_DEFAULTS = {"defaults": "qiskit_qnn.storage.migrations.released_defaults"}


class Fit(Protocol):
    """One call of an estimator's ``fit``."""

    @property
    def keywords(self) -> Keywords: ...
    @property
    def data(self) -> Data: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def previous(self) -> Fitted | None: ...
    @property
    def stage(self) -> str: ...
    @property
    def description(self) -> Description: ...


def adopt_fit(fit: Fit, root: Path) -> None:
    """If release 0.1 began this fit under ``root``, make its folder this fit's run."""
    given = fit.keywords.seed()
    for call in (fit, *_under_least_busy(fit)):
        if (identity := _identity(call)) is None:
            continue
        seed = names.read_seed(root, identity) if given is None else given
        if seed is None or not (folder := root / names.fit_folder(identity, seed)).exists():
            continue
        adopt(
            call.description,
            root,
            seed=seed,
            folder=folder,
            seed_was_given=given is not None,
            checkpoint=fit.keywords.checkpoint,
        )
        if given is None:
            names.forget_seed(root, identity)


def adopt_command_seed(whole: Fit, test_size: float, run: Description, root: Path) -> None:
    """Keep the seed that was drawn for a ``train`` command. ``whole`` is its fit on all rows."""
    if identity := _identity(whole):
        name = names.train_identity(identity, test_size)
        _adopt_seed(name, run, root, whole.keywords.checkpoint)


def adopt_grid_seed(
    rows: Any, settings: Sequence[Any], run: Description, root: Path, checkpoint: Path | None
) -> None:
    """Keep the seed that was drawn for a grid."""
    parts = [] if checkpoint else [(setting.keywords, setting.backend) for setting in settings]
    if identity := names.grid_identity(rows.X, rows.y, rows.n_folds, rows.stratified, parts):
        _adopt_seed(identity, run, root, checkpoint)


def adopt_scores(settings: Iterable[Sequence[Any]], root: Path) -> None:
    """Give today's names to a grid's stored scores. Each setting is a list of its folds' fits."""
    has_old_scores = False
    for fits in settings:
        # The scores are about to be renamed, so this mark remembers where they came from.
        mark = _score_path(root, fits[0].key).with_suffix(".released")
        for fit, old_keys in zip(fits, _score_keys(fits), strict=True):
            for old in (path for key in old_keys if (path := _score_path(root, key)).exists()):
                write_atomically(mark, b"")
                old.replace(_score_path(root, fit.key))
        has_old_scores |= mark.exists()
    if has_old_scores:
        _adopt_fits_with_old_defaults(root)
        notify(
            f"Release 0.1 began this grid in {root}. The fits that it began keep its defaults, and "
            "the others get today's. To compare like with like, name another checkpoint folder."
        )


def adopt_baseline_scores(name: str, fits: Sequence[Any], root: Path) -> None:
    """Give today's names to the stored scores of a built-in baseline, such as "SVC"."""
    for fit in fits:
        if (old := _score_path(root, names.baseline_key(name, _fold_digest(fit)))).exists():
            old.replace(_score_path(root, fit.key))


class _ProviderResults(Document):
    """A provider's latest step: its outcomes by ``PART-DIGEST``, or None if never answered."""

    FORMAT = "qiskit-qnn results"

    key: str
    #: The shots of the jobs that were answered.
    shots: int = 0
    bits: dict[str, str | None] = Field(default_factory=dict)


def journal_provider_results(path: Path, ledger: str) -> None:
    """Move a provider's ``results.json`` into the journal beside it, unless the run is busy."""
    with suppress(RunBusyError), locked_run(path.parent):
        if step := _ProviderResults.read(path, DAMAGE_ADVICE):
            records = [_journal_entry(step, name, path.parent, ledger) for name in step.bits]
            Journal(path.parent).write(*records)
            path.unlink()


def _journal_entry(step: _ProviderResults, name: str, folder: Path, ledger: str) -> JobRecord:
    """Store one job's outcomes, if it has any, and make its record."""
    (part, digest), bits = name.split("-"), step.bits[name]
    tag = f"qiskit-qnn-{part}-{digest[:24]}"
    if bits is not None:
        Outcomes(bits=bits).write(outcomes_path(folder, tag))
    answered = sum(each is not None for each in step.bits.values())
    return JobRecord(
        tag=tag,
        key=step.key,
        part=int(part),
        digest=digest,
        device=ledger,  # A provider's ledger is named after its device.
        estimate=0 if bits is None else step.shots / answered,
        state="open" if bits is None else "done",
        sends=1,
        ledger=ledger,
        instance="",
    )


def _identity(fit: Fit) -> str | None:
    """Give the name that release 0.1 had for this fit, apart from its seed, if it had one."""
    data, previous = fit.data, fit.previous
    if previous and previous.setup.settings.optimizer not in MOMENTS:
        return None
    rows = data.X, data.y, data.weights, data.classes, data.feature_names
    start = previous and _start(previous)
    return names.fit_identity(fit.keywords.as_dict(), *rows, fit.backend, fit.stage, start)


def _start(previous: Fitted) -> tuple[object, ...]:
    """List the weights and state that a warm start goes on from, as release 0.1 hashed them."""
    state, best = previous.state, previous.state.best
    moments = np.zeros((2, *state.weights.shape))
    for name, place in MOMENTS[previous.setup.settings.optimizer].items():
        moments[place] = state.optimizer[name]
    counters = state.updates, state.positions, state.planned, state.remaining, state.unscored
    so_far = best.weights, best.score, best.loss, best.progress_at
    return state.best_weights(), (state.seed, state.step, state.weights, moments, *counters, so_far)


def _under_least_busy(fit: Any) -> list[Fit]:
    """Copy an IBM fit with ``device="least_busy"``, under which its run may have been stored."""
    entry = fit.backend.entry
    if not isinstance(entry, IbmEntry) or entry.device == "least_busy":
        return []
    from qiskit_qnn.backends.ibm import IbmBackend

    unnamed = IbmBackend(fit.backend.name, entry.model_copy(update={"device": "least_busy"}))
    return [replace(fit, backend=unnamed)]


def _adopt_seed(identity: str, run: Description, root: Path, checkpoint: Path | None) -> None:
    if (seed := names.read_seed(root, identity)) is not None:
        adopt(run, root, seed=seed, folder=None, seed_was_given=False, checkpoint=checkpoint)
        names.forget_seed(root, identity)


def _score_keys(fits: Sequence[Any]) -> list[list[str]]:
    """List, for each fold of one setting, the names that its score may be stored under."""
    model, first = fits[0].model, _identity(fits[0].fit())
    if first is None:
        return [[] for _ in fits]
    setting = first, model.predict_shots, type(model).__name__
    return [
        [
            names.trial_key(*setting, fit.model.random_state, _fold_digest(fit)),
            Description("score", fit.fold.digest, {**fit.settings, **_OLD_DEFAULTS}).id,
        ]
        for fit in fits
    ]


def _adopt_fits_with_old_defaults(root: Path) -> None:
    """Take ``_OLD_DEFAULTS`` out of the ids of the fits under ``root``."""
    for name in names_under(root, "fit-"):
        record = readable_record(root / name)
        if record is None or "random_state" not in record.settings:
            continue
        settings = {k: v for k, v in record.settings.items() if k not in _OLD_DEFAULTS}
        # The name decides, since a kill may have come between rewriting the record and renaming.
        if name == folder_name(Description("fit", record.rows, settings | _OLD_DEFAULTS)):
            run, folder = Description("fit", record.rows, settings), root / name
            adopt(run, root, seed=record.seed, folder=folder, seed_was_given=True, checkpoint=None)


def _fold_digest(fit: Any) -> str:
    fold = fit.fold
    return names.fold_digest(fold.X_train, fold.y_train, fold.X_test, fold.y_test)


def _score_path(root: Path, key: str) -> Path:
    return root / "scores" / f"{key}.json"
