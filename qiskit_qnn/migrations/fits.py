"""Taking up the runs that release 0.1 left on disk, under the names that runs have today."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qiskit_qnn.backends.config import IbmEntry
from qiskit_qnn.migrations import names as run_ids
from qiskit_qnn.migrations.models import MOMENTS
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import adopt
from qiskit_qnn.training.fitted import Fitted

if TYPE_CHECKING:
    from qiskit_qnn.estimators.fit import Fit


def released_identity(fit: "Fit") -> str | None:
    """What release 0.1 called this fit, apart from its seed. None if it has no such name."""
    data, previous = fit.data, fit.previous
    if previous and previous.setup.settings.optimizer not in MOMENTS:
        return None
    rows = data.X, data.y, data.weights, data.classes, data.feature_names
    start = previous and _released_start(previous)
    return run_ids.fit_identity(fit.keywords.as_dict(), *rows, fit.backend, fit.stage, start)


def adopt_released_fit(fit: "Fit", root: Path) -> None:
    """If release 0.1 began this fit under ``root``, make its folder this fit's run."""
    for call in (fit, *_under_least_busy(fit)):
        if (identity := released_identity(call)) is None:
            continue
        given = call.keywords.seed()
        seed = run_ids.read_seed(root, identity) if given is None else given
        if seed is None or not (folder := root / run_ids.fit_folder(identity, seed)).exists():
            continue
        adopt(
            call.description,
            root,
            seed=seed,
            folder=folder,
            seed_was_given=given is not None,
            checkpoint=call.keywords.checkpoint,
        )
        if given is None:
            run_ids.forget_seed(root, identity)


def adopt_released_seed(
    identity: str | None, description: Description, root: Path, checkpoint: Path | None
) -> None:
    """Give an unseeded grid or command the seed that release 0.1 kept under ``identity``."""
    if identity is not None and (seed := run_ids.read_seed(root, identity)) is not None:
        adopt(
            description, root, seed=seed, folder=None, seed_was_given=False, checkpoint=checkpoint
        )
        run_ids.forget_seed(root, identity)


def adopt_released_command(
    whole: "Fit", test_size: float, description: Description, root: Path
) -> None:
    """Keep the seed of an unseeded ``train`` command. ``whole`` is its fit on all the rows."""
    identity = released_identity(whole)
    name = identity and run_ids.train_identity(identity, test_size)
    adopt_released_seed(name, description, root, whole.keywords.checkpoint)


def _under_least_busy(fit: "Fit") -> list["Fit"]:
    """The same IBM fit with ``device="least_busy"``, under which its run may have been stored."""
    entry = fit.backend.entry
    if not isinstance(entry, IbmEntry) or entry.device == "least_busy":
        return []
    from qiskit_qnn.backends.ibm import IbmBackend

    unnamed = IbmBackend(fit.backend.name, entry.model_copy(update={"device": "least_busy"}))
    return [replace(fit, backend=unnamed)]


def _released_start(previous: Fitted) -> tuple[object, ...]:
    """The weights and state that a warm start goes on from, as release 0.1 hashed them."""
    state = previous.state
    moments = np.zeros((2, *state.weights.shape))
    for name, place in MOMENTS[previous.setup.settings.optimizer].items():
        moments[place] = state.optimizer[name]
    counters = state.updates, state.positions, state.planned, state.remaining, state.unscored
    old = (state.seed, state.step, state.weights, moments, *counters, tuple(state.best))
    return state.best_weights(), old
