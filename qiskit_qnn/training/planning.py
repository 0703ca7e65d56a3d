"""Setting a fit up: the model to start from, and the trainer that takes it on."""

from dataclasses import replace

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage
from qiskit_qnn.circuits.observables import as_operators
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.training import defaults
from qiskit_qnn.training.architecture import Architecture
from qiskit_qnn.training.batches import Batcher, Task, hold_out
from qiskit_qnn.training.defaults import Settings, Stage
from qiskit_qnn.training.fitted import Data, Fitted, TargetScale
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.loop import Schedule, Trainer
from qiskit_qnn.training.multiclass import class_codes
from qiskit_qnn.training.optimizers import OPTIMIZERS
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.scaling import Scaler, mean_and_deviation, range_scaler, standardiser
from qiskit_qnn.training.state import Best, State


def begin(
    keywords: Keywords,
    data: Data,
    backend: Backend,
    seed: int,
    previous: Fitted | None,
    stage: Stage,
) -> Fitted:
    """The model before its first step: a new one, or ``previous`` made ready to go on."""
    architecture = _architecture(keywords, data, backend, previous)
    settings = defaults.choose_settings(keywords, data.shape, backend, stage)
    backend_digest = digest(backend.identity())
    task_digest = digest(data.digest(), settings.batch_size, settings.validation_fraction)
    if previous is None:
        scaler = _scaler(architecture, data, more_to_come=stage == "partial")
        target_scale = _target_scale(data) if data.classes is None else None
        state = State.fresh(seed, _initial_weights(keywords, architecture, seed))
    else:
        scaler, target_scale, state = previous.scaler, previous.target_scale, previous.state

    batcher = _batcher(architecture, data, scaler, target_scale, settings, state.seed)
    if previous is not None:
        if backend_digest != previous.backend_digest:
            state = State.fresh(state.seed, previous.weights, state.step)
        elif task_digest != previous.task_digest:
            # Scores on other rows don't compare, and new rows are read from an epoch's start.
            state = state._replace(
                weights=previous.weights,
                positions=state.step * batcher.per_epoch,
                unscored=np.zeros_like(state.unscored),
                best=Best.unset(previous.weights, state.updates),
            )
        if settings.optimizer != previous.settings.optimizer:
            fresh = State.fresh(state.seed, state.weights)
            best = state.best._replace(progress_at=fresh.updates)
            state = state._replace(moments=fresh.moments, updates=fresh.updates, best=best)
        if settings.patience:  # A model that ran out of it would stop again at once.
            since = state.best.progress_at
            spent = state.updates - since > settings.patience * batcher.per_epoch
            best = state.best._replace(progress_at=np.where(spent, state.updates, since))
            state = state._replace(best=best)

    rows_seen = len(data.X)
    if previous and stage == "partial":
        rows_seen = previous.rows_seen + rows_seen * (task_digest != previous.task_digest)
    limits = [batcher.per_epoch * settings.epochs] if settings.epochs else []
    limits += [np.full_like(batcher.per_epoch, settings.max_steps)] if settings.max_steps else []
    steps = np.min(limits, axis=0) * (batcher.n_training > 0)
    return Fitted(
        architecture=architecture,
        feature_names=previous.feature_names if previous else data.feature_names,
        scaler=scaler,
        classes=data.classes,
        target_scale=target_scale,
        settings=settings,
        state=state._replace(planned=steps, remaining=steps),
        weights=previous.weights if previous else state.weights,
        history=list(previous.history) if previous else [],
        usage=Usage(),
        memory={},
        finished=False,
        rows_seen=rows_seen,
        batches_per_epoch=int(batcher.per_epoch.max()),
        backend_digest=backend_digest,
        task_digest=task_digest,
    )


def make_trainer(fitted: Fitted, data: Data, evaluator: Evaluator) -> Trainer:
    architecture, settings = fitted.architecture, fitted.settings
    jitter, seen = 0.0, replace(data.shape, rows=fitted.rows_seen)
    if settings.alpha:
        jitter = defaults.choose_jitter(seen, architecture.encoding, frugal=settings.shots > 0)
    batcher = _batcher(
        architecture, data, fitted.scaler, fitted.target_scale, settings, fitted.state.seed, jitter
    )
    # Where rows are cheap and many, validating takes no more of them than training does.
    every_step = settings.shots or architecture.protocol == "textbook"
    sparingly = max(1, int(batcher.n_validation.max()) // settings.batch_size)
    schedule = Schedule(
        optimizer=OPTIMIZERS[settings.optimizer](settings.momentum),
        learning_rate=settings.learning_rate,
        final_share=settings.final_share,
        penalty=settings.alpha / fitted.rows_seen * defaults.penalty_shares(architecture),
        shots=settings.shots,
        output_shots=settings.output_shots,
        validate_every=1 if every_step else sparingly,
        patience=settings.patience,
    )
    return Trainer(architecture.model, batcher, schedule, evaluator)


def _architecture(
    keywords: Keywords, data: Data, backend: Backend, previous: Fitted | None
) -> Architecture:
    n_qubits, n_layers = defaults.choose_size(keywords, data.shape, backend)
    if previous and keywords.encoding == previous.architecture.encoding == "reuploading":
        # Sizes that we chose stay as they were, whatever this backend or these rows would get.
        n_layers = keywords.n_layers or previous.architecture.n_layers
        if not isinstance(keywords.ansatz, QuantumCircuit):
            n_qubits = keywords.n_qubits or previous.architecture.n_qubits
    encoding, ansatz = (
        part.copy() if isinstance(part, QuantumCircuit) else part
        for part in (keywords.encoding, keywords.ansatz)
    )
    architecture = Architecture(
        encoding=encoding,
        ansatz=ansatz,
        feature_range=keywords.feature_range,
        n_features=data.shape.features,
        n_qubits=n_qubits,
        n_layers=n_layers,
        observables=None if keywords.observables is None else as_operators(keywords.observables),
        multiclass=None if data.classes is None else keywords.multiclass,
        protocol=keywords.protocol,
        n_targets=data.shape.targets,
    )
    if previous and architecture != previous.architecture:
        before = previous.architecture.fingerprints
        changed = [name for name, now in architecture.fingerprints.items() if now != before[name]]
        raise ConfigError(
            f"Training can't go on from the fitted model, because {' and '.join(changed)} "
            "changed. Change it back, or start anew with warm_start=False and fit."
        )
    return architecture


def _scaler(architecture: Architecture, data: Data, more_to_come: bool) -> Scaler:
    # Nothing is learnt about a constant column, so it is ignored unless later rows may vary it.
    constant_unit = 1.0 if more_to_come else np.inf
    if architecture.encoding == "reuploading":
        return standardiser(data.X, data.weights, constant_unit)
    return range_scaler(data.X, architecture.feature_range, data.feature_names, constant_unit)


def _target_scale(data: Data) -> TargetScale:
    mean, deviation = mean_and_deviation(data.y.reshape(len(data.y), -1), data.weights)
    deviation = np.where(deviation > 0, deviation, np.where(mean, np.abs(mean), 1.0))
    return TargetScale(mean.reshape(data.y.shape[1:]), deviation.reshape(data.y.shape[1:]))


def _initial_weights(keywords: Keywords, architecture: Architecture, seed: int) -> Floats:
    weights = defaults.draw_weights(architecture, generator(seed, Stream.WEIGHTS))
    if (given := keywords.initial_weights) is None:
        return weights
    (n_models, n_all), n_circuit = weights.shape, architecture.n_circuit_weights
    for count in (1, n_models):
        for width in (n_all, n_circuit):
            if given.size == count * width and np.isfinite(given).all():
                weights[:, :width] = given.reshape(count, width)
                return weights
    raise ConfigError(
        f"initial_weights must be {n_circuit} finite numbers for the circuit, or {n_all} for the "
        f"circuit and its head, either once or for each of {n_models} models. "
        f"It has the shape {given.shape}."
    )


def _batcher(
    architecture: Architecture,
    data: Data,
    scaler: Scaler,
    target_scale: TargetScale | None,
    settings: Settings,
    seed: int,
    jitter: float = 0.0,
) -> Batcher:
    n_rows = len(data.X)
    if target_scale is None:
        labels, (codes, trains_on) = data.y, class_codes(architecture)
        strata, members = labels, trains_on[:, labels]
    else:
        codes = (data.y.reshape(1, n_rows, -1) - target_scale.mean) / target_scale.deviation
        labels, strata, members = (
            np.arange(n_rows),
            np.zeros(n_rows, int),
            np.ones((1, n_rows), bool),
        )
    held_out = hold_out(strata, settings.validation_fraction, generator(seed, Stream.VALIDATION))
    task = Task(
        features=scaler(data.X),
        labels=labels,
        codes=codes,
        row_weights=data.weights,
        training_rows=[np.flatnonzero(rows & ~held_out) for rows in members],
        validation_rows=[np.flatnonzero(rows & held_out) for rows in members],
    )
    decks = [(seed, model) for model in range(len(codes))]
    return Batcher(task, settings.batch_size, decks, jitter)
