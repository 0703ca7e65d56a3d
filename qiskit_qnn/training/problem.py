"""From a call's keywords, rows and backend to a problem in which every setting is resolved."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.data import Data, RowTally
from qiskit_qnn.model.multiclass import class_codes
from qiskit_qnn.planning import schedule as defaults
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.schedule import Chooser, Stage
from qiskit_qnn.training.batches import Batcher, Task, hold_out
from qiskit_qnn.training.fitted import Fitted, Setup
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import State


@dataclass(frozen=True)
class Problem:
    """A setup, with the rows to train on and the backend to measure them with."""

    setup: Setup
    data: Data
    backend: Backend
    #: Decides which rows validate, and the order of the others.
    seed: int

    @cached_property
    def batcher(self) -> Batcher:
        """The scaled rows, split into training batches and validation rows for each model."""
        setup, data, n_rows = self.setup, self.data, len(self.data.X)
        if setup.target_scale is None:
            labels, (codes, trains_on) = data.y, class_codes(setup.architecture)
            strata, members = labels, trains_on[:, labels]
        else:
            labels, codes = np.arange(n_rows), setup.target_scale(data.y).reshape(1, n_rows, -1)
            strata, members = np.zeros(n_rows, int), np.ones((1, n_rows), bool)
        rng = generator(self.seed, Stream.VALIDATION)
        held_out = hold_out(strata, setup.settings.validation_fraction, rng)
        task = Task(
            features=setup.scaler.for_training()(data.X),
            labels=labels,
            codes=codes,
            row_weights=data.weights,
            training_rows=[np.flatnonzero(rows & ~held_out) for rows in members],
            validation_rows=[np.flatnonzero(rows & held_out) for rows in members],
            streams=[(self.seed, model) for model in range(len(codes))],
        )
        settings = setup.settings
        return Batcher(task, settings.batch_size, settings.batch_rule, settings.feature_noise)

    @property
    def steps(self) -> Ints:
        """How many steps each model is to take."""
        settings, per_epoch = self.setup.settings, self.batcher.per_epoch
        limits = [per_epoch * settings.epochs] if settings.epochs else []
        limits += [np.full_like(per_epoch, settings.max_steps)] if settings.max_steps else []
        steps: Ints = np.min(limits, axis=0) * (self.batcher.n_training > 0)
        return steps

    @property
    def penalty(self) -> Floats:
        """The L2 penalty on each weight, (models, weights). The loss gains ½·Σ penalty·weight²."""
        architecture = self.setup.architecture
        strength = self.setup.settings.alpha / self.setup.rows_seen.count
        return np.tile(strength * architecture.penalty_factors(), (architecture.n_models, 1))

    @property
    def layout(self) -> tuple[object, ...]:
        """A key that is equal for problems that can train together, each ending as if alone."""
        setup, batcher = self.setup, self.batcher
        return setup.architecture, setup.settings, batcher.width, int(batcher.n_validation.max())

    def fitted(self, state: State) -> Fitted:
        """The fitted model at this state, which holds none of the rows."""
        return Fitted(self.setup, state, int(self.batcher.per_epoch.max()))


def prepare(
    keywords: Keywords,
    data: Data,
    backend: Backend,
    seed: int,
    previous: Setup | None = None,
    stage: Stage = "first",
    choose: Chooser = defaults.choose,
) -> Problem:
    """Resolve every setting into a problem. A model that trains on keeps those of ``previous``."""
    if previous and stage == "partial":
        rows_seen = previous.rows_seen.including(data)
    else:
        rows_seen = RowTally.of(data)
    choice = choose(keywords, data, backend, stage, previous)
    settings, size = choice.settings, (choice.n_qubits, choice.n_layers)
    architecture = Architecture.of(keywords, data.shape, choice.recipe, *size)
    if previous:
        _require_same_meaning(architecture, previous.architecture)
    setup = Setup(
        architecture=architecture,
        settings=settings,
        initial_slopes=choice.initial_slopes,
        feature_names=previous.feature_names if previous else data.feature_names,
        scaler=choice.scaler,
        classes=data.classes,
        target_scale=choice.target_scale,
        rows_seen=rows_seen,
        backend_digest=digest(backend.identity()),
        task_digest=digest(data.digest, settings.batch_size, settings.validation_fraction),
        trial=choice.trial,
        label_form=data.label_form,
    )
    return Problem(setup, data, backend, seed)


def _require_same_meaning(now: Architecture, before: Architecture) -> None:
    """Refuse to train on if the keywords no longer describe the fitted model."""
    if now.recipe.name == before.recipe.name:  # Only label_smoothing can differ, and it may.
        now = replace(now, recipe=before.recipe)
    if changed := now.differences(before):
        named = " and ".join(changed).replace("recipe", "protocol").replace("head_kind", "head")
        raise ConfigError(
            f"Training can't go on from the fitted model, because {named} changed. "
            "Change it back, or start anew with warm_start=False and fit."
        )
