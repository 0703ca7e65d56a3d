"""A fit with every setting decided, and the state that it starts from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.losses import Loss
from qiskit_qnn.model.architecture import Architecture, Model
from qiskit_qnn.model.data import Data
from qiskit_qnn.model.multiclass import class_codes
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.batches import Batcher, Task, hold_out
from qiskit_qnn.training.fitted import Fitted, Setup
from qiskit_qnn.training.optimizers import optimizer_named
from qiskit_qnn.training.optimizers.protocol import Optimizer, RateFunction
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import Best, NamedArrays, State, shapes


class Controls(NamedTuple):
    """What the user put into a fit, and its setup doesn't hold. None stands for the usual."""

    optimizer: Optimizer | None = None
    loss: Loss | None = None
    rate_at: RateFunction | None = None
    #: A mask over one model's weights.
    frozen: Bools | None = None
    #: The rows to validate on, in place of some of the training rows.
    validation: Data | None = None


@dataclass(frozen=True)
class Problem:
    """A setup, with the rows to train on and the backend to measure them with."""

    setup: Setup
    data: Data
    backend: Backend
    #: Decides which rows validate, and the order of the others.
    seed: int
    controls: Controls = Controls()  # noqa: RUF009 (It is a tuple.)

    @property
    def optimizer(self) -> Optimizer:
        return self.controls.optimizer or optimizer_named(self.setup.settings.optimizer)

    @cached_property
    def model(self) -> Model:
        """The circuit, head and loss, as the backend runs them."""
        model = self.setup.architecture.model.on(self.backend, np.iscomplexobj(self.data.X))
        return replace(model, loss=self.controls.loss or model.loss, frozen=self.controls.frozen)

    @cached_property
    def batcher(self) -> Batcher:
        """The scaled rows, split into training batches and validation rows for each model."""
        setup, data, own = self.setup, self.data, self.controls.validation
        features, y, weights = setup.scaler.for_training().whole_table(data.X), data.y, data.weights
        if own:  # They are scaled as in a prediction.
            features = np.concatenate([features, setup.scaler(own.X)], dtype=features.dtype)
            y, weights = np.concatenate([y, own.y]), np.concatenate([weights, own.weights])
        n_rows = len(y)
        if setup.target_scale is None:
            labels, (codes, trains_on) = y, class_codes(setup.architecture)
            strata, members = labels, trains_on[:, labels]
        else:
            labels, codes = np.arange(n_rows), setup.target_scale(y).reshape(1, n_rows, -1)
            strata, members = np.zeros(n_rows, int), np.ones((1, n_rows), bool)
        rng = generator(self.seed, Stream.VALIDATION)
        held_out = hold_out(strata, setup.settings.validation_fraction, rng)
        held_out[len(data.X) :] = True
        task = Task(
            features=features,
            labels=labels,
            codes=codes,
            row_weights=weights,
            training_rows=[np.flatnonzero(rows & ~held_out) for rows in members],
            validation_rows=[np.flatnonzero(rows & held_out) for rows in members],
            seed=self.seed,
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
        """The L2 penalty on each of a model's weights. The loss gains ½·Σ penalty·weight²."""
        strength = self.setup.settings.alpha / self.setup.rows_seen.count
        return self.model.unless_frozen(strength * self.setup.architecture.penalty_factors())

    def compile(self, run: Run) -> Evaluator:
        """Compile the model's circuit for the backend. Nothing is submitted."""
        settings, lowered, frozen = self.setup.settings, self.model.lowered, self.model.frozen
        program = replace(lowered.program, groups_shifts=settings.groups_shifts)
        if frozen is not None:  # An angle that only frozen weights reach is never shifted.
            moving = lowered.angles.slots_moved_by(~frozen[: lowered.angles.n_weights])
            program = replace(program, trainable=tuple(sorted(moving)))
        evaluator = self.backend.compile(program, run)
        evaluator.keep_within(settings.budget_seconds, settings.budget_shots)
        return evaluator

    def fitted(self, state: State) -> Fitted:
        """The fitted model at this state, which holds none of the rows."""
        return Fitted(self.setup, state, int(self.batcher.per_epoch.max()))


def start_anew(problem: Problem, initial_weights: Floats | None = None) -> State:
    """The first state of new models. Weights that ``initial_weights`` lacks are drawn at random."""
    architecture = problem.setup.architecture
    weights = _draw_weights(problem.setup, generator(problem.seed, Stream.WEIGHTS))
    n_biases = architecture.head.n_biases
    if architecture.recipe.starts_at_class_shares and architecture.multiclass and n_biases:
        weights[:, -n_biases:] = _log_class_priors(problem)
    if initial_weights is not None:
        _place(initial_weights, weights, architecture.n_circuit_weights)
    steps = problem.steps
    return _fresh(problem, weights)._replace(planned=steps, remaining=steps)


def start_from(problem: Problem, previous: Fitted) -> State:
    """The first state of a warm start. It keeps all of the previous state that still holds."""
    now, before, state = problem.setup, previous.setup, previous.state
    weights, per_epoch = state.best_weights(), problem.batcher.per_epoch
    rows_changed = now.task_digest != before.task_digest
    if n_added := now.architecture.n_weights - before.architecture.n_weights:
        # New layers come after the others. At 0, their rotations do nothing.
        weights = np.insert(weights, [before.architecture.n_circuit_weights] * n_added, 0, axis=1)
    if n_added or now.backend_digest != before.backend_digest:
        state = _fresh(problem, weights)._replace(step=state.step)
    elif rows_changed:
        # Scores on other rows don't compare, and new rows are read from an epoch's start.
        state = state._replace(
            weights=weights,
            positions=state.step * per_epoch,
            unscored=np.zeros_like(state.unscored),
            best=Best.unset(weights, state.updates),
        )
    anew = _first_arrays(problem, state.weights)
    is_same_rule = now.settings.optimizer == before.settings.optimizer
    if not is_same_rule or shapes(anew) != shapes(state.optimizer):
        state = state.restarted(anew)
    elif rows_changed or now.settings.alpha != before.settings.alpha:
        state = problem.optimizer.after_change(state)
    if now.settings.patience:  # A model that ran out of it would stop again at once.
        since = state.best.progress_at
        spent = state.updates - since > now.settings.patience * per_epoch
        best = state.best._replace(progress_at=np.where(spent, state.updates, since))
        state = state._replace(best=best)
    return state._replace(
        planned=problem.steps,
        remaining=problem.steps,
        history=previous.state.records,
        usage=Usage(),
        memory={},
        result=None,
    )


def _fresh(problem: Problem, weights: Floats) -> State:
    return State.fresh(problem.seed, weights, _first_arrays(problem, weights))


def _first_arrays(problem: Problem, weights: Floats) -> NamedArrays:
    """The optimizer's state before its first step, checked to be what a checkpoint can hold."""
    given = problem.optimizer.init(weights.copy(), problem.seed)
    arrays = {name: np.asarray(array) for name, array in given.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (len(weights),) or array.dtype.kind not in "biufc":
            raise ConfigError(
                f"{problem.optimizer.name}.init must give arrays of numbers whose first axis is "
                f"for the models, of which there are {len(weights)}. Its {name!r} has the shape "
                f"{array.shape}. For a count of steps, use state.updates."
            )
    return arrays


def _log_class_priors(problem: Problem) -> Floats:
    """The starting biases, (models, scores), that predict each class at its frequency.

    Biases that began at 0 would move so slowly that the circuit would learn to do their work.
    """
    data = problem.data
    codes, trains_on = class_codes(problem.setup.architecture)
    # One more row of each class, since partial_fit may not have met them all yet.
    counts = 1 + np.bincount(data.y, data.weights / data.weights.mean(), codes.shape[1])
    logarithms = np.log(np.einsum("mc,mcs->ms", counts * trains_on, codes))
    centred: Floats = logarithms - logarithms.mean(axis=1, keepdims=True)
    return centred


def _draw_weights(setup: Setup, rng: np.random.Generator) -> Floats:
    """Draw the random starting weights, (models, weights), as the recipe says."""
    architecture = setup.architecture
    n_models, head = architecture.n_models, architecture.head
    shape = (n_models, architecture.n_circuit_weights)
    if architecture.recipe.starting_weights == "uniform":
        circuit = rng.uniform(0, 1, shape)
    else:
        slopes, first_offsets = architecture.assembly.upload_weights()
        spread = np.where(slopes, setup.initial_slopes, _spread_of_angles(architecture))
        # On the equator, a qubit's Z responds most to its features.
        circuit = rng.normal(np.pi / 2 * first_offsets, spread, shape)
    matrix = rng.normal(0, 0.1, (n_models, head.n_weights - head.n_biases))
    return np.hstack([circuit, matrix, np.zeros((n_models, head.n_biases))])


def _spread_of_angles(architecture: Architecture) -> float:
    """The standard deviation of the starting gate angles. Most circuits start near the identity.

    There, a QCNN's last qubit would hardly see features that are angles of its far qubits.
    """
    is_qcnn = getattr(architecture.ansatz, "name", architecture.ansatz) == "qcnn"
    if is_qcnn and not architecture.assembly.n_mixing_weights:
        return 1.2 if architecture.model.lowered.angles.feature_slots else 0.3
    return 0.3


def _place(given: Floats, weights: Floats, n_circuit: int) -> None:
    """Write the user's weights over the drawn ones."""
    n_models, n_all = weights.shape
    for count in (1, n_models):
        for width in (n_all, n_circuit):
            if given.size == count * width and np.isfinite(given).all():
                weights[:, :width] = given.reshape(count, width)
                return
    raise ConfigError(
        f"initial_weights must be {n_circuit} finite numbers for the circuit, or {n_all} for the "
        f"circuit and its head, either once or for each of {n_models} models. "
        f"It has the shape {given.shape}."
    )
