"""Training the folds of one setting side by side, as more models of a single run.

A small circuit's step costs little but Python's own overhead, which the folds then share. Only
fits of one shape are stacked, so each ends with the very weights that it would reach alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Evaluator, Workspace
from qiskit_qnn.estimators.fitting import Fit
from qiskit_qnn.training.batches import Batcher, Task
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.loop import Schedule, Trainer
from qiskit_qnn.training.planning import make_trainer
from qiskit_qnn.training.state import State

# Beyond these, a fit is better off on a core of its own, and kept as soon as it is done.
_MOST_QUBITS, _MOST_STEPS, _MOST_ROWS = 6, 5000, 10_000


class _Member(NamedTuple):
    start: Fitted
    batcher: Batcher
    schedule: Schedule


def is_small(fit: Fit) -> bool:
    """With shots, a step draws from its run's own generator, and so can't be shared."""
    if fit.backend.has_shot_noise or len(fit.data.X) > _MOST_ROWS:
        return False
    start = fit.begin(seed=0)
    return start.architecture.n_qubits <= _MOST_QUBITS and start.state.steps_left <= _MOST_STEPS


def train_together(fits: Sequence[Fit]) -> list[Fitted]:
    """Seeded fits of one setting, as models that can predict. They have no history."""
    stacks: dict[tuple[object, ...], dict[int, _Member]] = defaultdict(dict)
    evaluators: dict[tuple[object, ...], Evaluator] = {}
    for place, fit in enumerate(fits):
        start = fit.begin(fit.keywords.seed() or 0)
        evaluator = fit.backend.compile(start.architecture.model.lowered.program, Workspace())
        trainer = make_trainer(start, fit.data, evaluator)
        batcher, schedule = trainer.batcher, trainer.schedule
        validation = int(batcher.n_validation.max())
        # Validation that had to be split over calls would be summed in another order.
        together = max(1, evaluator.chunk_rows // max(1, validation * len(start.weights)))
        shape = (start.architecture, start.settings, schedule.validate_every, batcher.jitter)
        key: tuple[object, ...] = (*shape, batcher.width, validation, place // together)
        stacks[key][place], evaluators[key] = _Member(start, batcher, schedule), evaluator
    trained = {}
    for key, members in stacks.items():
        weights = np.split(_train([*members.values()], evaluators[key]), len(members))
        for (place, member), own in zip(members.items(), weights, strict=True):
            trained[place] = replace(member.start, weights=own)
    return [trained[place] for place in range(len(fits))]


def _train(members: Sequence[_Member], evaluator: Evaluator) -> Floats:
    first, states = members[0], [member.start.state for member in members]
    steps = np.concatenate([state.planned for state in states])
    state = State.fresh(first.start.state.seed, np.concatenate([s.weights for s in states]))
    state = state._replace(planned=steps, remaining=steps)
    penalties = np.repeat([m.schedule.penalty for m in members], len(first.start.weights), axis=0)
    trainer = Trainer(
        first.start.architecture.model,
        _joined([member.batcher for member in members], first.start.settings.batch_size),
        replace(first.schedule, penalty=penalties),
        evaluator,
    )
    while state.remaining.any():
        state, _ = trainer.step(state)
    return trainer.close(state)[0]


def _joined(parts: Sequence[Batcher], batch_size: int) -> Batcher:
    """The members' rows end to end. Each model still deals its own as it would alone."""
    tasks = [part.task for part in parts]
    starts = np.cumsum([0, *(len(task.features) for task in tasks[:-1])])
    placed = list(zip(tasks, starts, strict=True))
    longest = max(task.codes.shape[1] for task in tasks)
    codes = [np.pad(t.codes, [(0, 0), (0, longest - t.codes.shape[1]), (0, 0)]) for t in tasks]
    whole = Task(
        features=np.concatenate([task.features for task in tasks]),
        labels=np.concatenate([task.labels for task in tasks]),
        codes=np.concatenate(codes),
        row_weights=np.concatenate([task.row_weights for task in tasks]),
        training_rows=[rows + at for task, at in placed for rows in task.training_rows],
        validation_rows=[rows + at for task, at in placed for rows in task.validation_rows],
    )
    decks = [deck for part in parts for deck in part.decks]
    return Batcher(whole, batch_size, decks, parts[0].jitter)
