"""Other starts for a fit on ``exact`` that has learnt nothing.

Some losses are flat, or hold a poor minimum, around the usual small starting weights: parity's
does, and so does that of a weight that is a frequency. Starts that lie further apart escape both.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from qiskit_qnn.backends.protocol import Evaluator
from qiskit_qnn.training.loop import train
from qiskit_qnn.training.problem import Problem, start_anew
from qiskit_qnn.training.randomness import Stream, generator
from qiskit_qnn.training.state import State

#: For each further start, the standard deviation of what is added to the circuit's weights.
_SPREADS = (0.0, 1.0, 2.0, 2.0, 3.0, 3.0)
# A tiny circuit with trainable frequencies has a minimum at each harmonic, and costs next to
# nothing. So it gets more starts, until its loss has fallen by this share.
_FREQUENCY_SPREADS, _FULL_FALL, _TINY = (2.0, 3.0, 4.0, 6.0) * 6, 0.9, 4
# A fit has learnt something once its loss has fallen by this share, and can't be judged before
# this many steps.
_LEAST_FALL, _FEWEST_STEPS = 0.2, 100
# Another start must end with at most this multiple of the best loss so far, with the penalty.
_CLEARLY_LESS = 0.9


def best_of_starts(problem: Problem, ended: State, evaluator: Evaluator) -> State:
    """The finished state of a new model's fit, or that of a better start if it learnt nothing.

    The history is that of the start that is kept, and the usage is that of them all.
    """
    if ended.planned.max() < _FEWEST_STEPS or not ended.step:
        return ended
    fall, spreads = _LEAST_FALL, list(_SPREADS)
    if _has_few_frequencies(problem):
        fall, spreads = _FULL_FALL, [*spreads, *_FREQUENCY_SPREADS]
    enough = (1 - fall) * _loss_of_a_constant(problem)
    trial, architecture = problem.setup.trial, problem.setup.architecture
    if trial and architecture.encoding == "reuploading":  # Its race has tried many other starts.
        enough = max(enough, trial.loss)
    best, usage = ended, ended.usage
    for number, spread in enumerate(spreads, 1):
        if _last_loss(best) <= enough:
            break
        rng = generator(problem.seed, Stream.WEIGHTS, number)
        weights = start_anew(replace(problem, seed=int(rng.integers(2**32)))).weights
        circuit = problem.model.split(weights)[0]
        circuit += rng.normal(0, spread, circuit.shape)
        weights = problem.model.unless_frozen(weights, ended.weights)
        (other,) = deque(train(problem, start_anew(problem, weights), evaluator), maxlen=1)
        usage += other.usage
        if _penalised_loss(problem, other) < _CLEARLY_LESS * _penalised_loss(problem, best):
            best = other
    return best._replace(usage=usage)


def _has_few_frequencies(problem: Problem) -> bool:
    """Whether it is a tiny circuit of the user's, in which a few weights multiply features."""
    architecture, (places, _) = problem.setup.architecture, problem.model.lowered.angles.terms
    frequencies = np.unique(places[(places[:, 1:] >= 0).all(axis=1), 2])
    is_tiny = max(architecture.n_qubits, len(frequencies)) <= _TINY
    return architecture.encoding != "reuploading" and len(frequencies) > 0 and is_tiny


def _loss_of_a_constant(problem: Problem) -> float:
    """The loss of a model that ignores the features, and gives the targets' mean or shares."""
    task, loss, totals = problem.batcher.task, problem.model.loss, []
    for codes, rows in zip(task.codes, task.training_rows, strict=True):
        targets, weights = codes[task.labels[rows]], task.row_weights[rows]
        mean = np.average(targets, axis=0, weights=weights) if len(rows) else codes[0]
        # Which of the two the loss expects, values or their logarithms, shows in its result.
        guesses = (mean, np.log(np.maximum(mean, 1e-12)))
        losses = (loss.with_gradient(0 * targets[None] + g, targets[None])[0][0] for g in guesses)
        totals.append(min(each @ weights for each in losses) / (weights.sum() or math.inf))
    return float(np.mean(totals))


def _last_loss(state: State) -> float:
    """The mean loss of the last tenth of the batches."""
    return float(np.mean([record["loss"] for record in state.records[-1 - state.step // 10 :]]))


def _penalised_loss(problem: Problem, state: State) -> float:
    return _last_loss(state) + float(np.mean(np.square(state.weights) @ problem.penalty)) / 2
