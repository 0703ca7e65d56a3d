"""The state before a fit's first step: new weights, or a fitted model's made ready to go on."""

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.multiclass import class_codes
from qiskit_qnn.training.fitted import Fitted, Setup
from qiskit_qnn.training.optimizers import optimizer_class
from qiskit_qnn.training.problem import Problem
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import Best, State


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
    if now.backend_digest != before.backend_digest:
        state = _fresh(problem, weights)._replace(step=state.step)
    elif rows_changed:
        # Scores on other rows don't compare, and new rows are read from an epoch's start.
        state = state._replace(
            weights=weights,
            positions=state.step * per_epoch,
            unscored=np.zeros_like(state.unscored),
            best=Best.unset(weights, state.updates),
        )
    loss_changed = rows_changed or now.settings.alpha != before.settings.alpha
    if now.settings.optimizer != before.settings.optimizer or (
        loss_changed and optimizer_class(now.settings.optimizer).needs_fixed_loss
    ):
        fresh = _fresh(problem, state.weights)
        best = state.best._replace(progress_at=fresh.updates)
        state = state._replace(optimizer=fresh.optimizer, updates=fresh.updates, best=best)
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
    arrays = optimizer_class(problem.setup.settings.optimizer).init(weights, problem.seed)
    return State.fresh(problem.seed, weights, arrays)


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
        spread = np.where(slopes, setup.initial_slopes, 0.3)
        # On the equator, a qubit's Z responds most to its features.
        circuit = rng.normal(np.pi / 2 * first_offsets, spread, shape)
    matrix = rng.normal(0, 0.1, (n_models, head.n_weights - head.n_biases))
    return np.hstack([circuit, matrix, np.zeros((n_models, head.n_biases))])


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
