"""Calling the compiled loop: its tables, its memory and its threads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.cpu.kernel import (
    BACKWARD_COST,
    CYCLES_PER_BATCH,
    CYCLES_PER_THREAD,
    CpuKernel,
)
from qiskit_qnn.backends.native.cpu.passes import simulate
from qiskit_qnn.backends.native.exact import AdjointEvaluator
from qiskit_qnn.backends.native.fits import steps
from qiskit_qnn.backends.native.fits.records import (
    LOG_COLUMNS,
    Batches,
    CircuitTables,
    Examples,
    Log,
    Progress,
    Schedule,
    Scoring,
    SharedArrays,
    ThreadArrays,
)
from qiskit_qnn.backends.native.instructions import LANES
from qiskit_qnn.backends.native.jit import address_of, entry_point
from qiskit_qnn.backends.native.threads import FINISHED, Counters, default_threads, share
from qiskit_qnn.backends.protocol import Evaluator
from qiskit_qnn.circuits.angles import Products
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.outputs import PauliSums

# A call can't be interrupted, so it should take about a fifth of a second.
_CYCLES_PER_CALL = 1 << 29
# Less work than this is done sooner than a sleeping thread wakes and sets up its own memory.
_CYCLES_PER_LEADER = 1 << 20
# What a row's head and loss cost, and a weight's update.
_CYCLES_PER_ROW, _CYCLES_PER_WEIGHT = 200, 20
# Wider rows are better divided among threads one by one, and Python's part in their step is small.
_MOST_AMPLITUDES = 1 << 14
# A task's forward states stay in the cache until they are undone.
_KEPT_DOUBLES, _MOST_ROWS_PER_TASK = 1 << 14, 32
# Doubles that let an array's vectors start on a cache line.
_ALIGNMENT = 8


@dataclass(frozen=True)
class StepRunner:
    """Takes the steps of one fit. ``make_runner`` builds it."""

    kernel: CpuKernel
    circuit: CircuitTables
    scoring: Scoring
    examples: Examples
    schedule: Schedule
    #: The most rows in a batch.
    width: int
    #: How many threads divide a model's rows, and how many rows each takes at a time.
    n_threads: int
    rows_per_task: int
    #: Roughly the processor cycles of one step of all models.
    step_cycles: int

    @property
    def steps_per_call(self) -> int:
        """The most steps that a call should take, so that it returns in good time."""
        return max(1, _CYCLES_PER_CALL // self.step_cycles)

    def run(
        self, progress: Progress, batches: Batches, every_step: bool
    ) -> tuple[Floats, list[Progress]]:
        """Move ``progress`` on by a step for each batch, or until no model has steps left.

        Returns the log's (models, steps, columns) records. With ``every_step``, also the progress
        after each step but the last.
        """
        (n_models, n_steps, _), n_weights = batches.rows.shape, len(self.schedule.penalty)
        for array in progress[1:]:  # The loop reads raw memory, so a wrong shape must stop here.
            if np.shape(array) not in ((n_models,), (n_models, n_weights)):
                raise ValueError(f"The training state has an array of shape {np.shape(array)}.")
        log = Log(
            records=np.zeros((n_models, n_steps, len(LOG_COLUMNS))),
            lengths=np.zeros(n_models, np.int64),
            vectors=np.empty((n_steps * every_step, 4, n_models, n_weights)),
            numbers=np.empty((n_steps * every_step, 6, n_models)),
        )
        self._call(progress, batches, log, idle_until=0)
        n_taken = int(log.lengths.max())
        if log.lengths.min() < n_taken:  # Those that ended early are validated while others go on.
            self._call(progress, batches, log, idle_until=n_taken)
        between = _progress_in(log, slice(1, n_taken), progress) if every_step else []
        return log.records[:, :n_taken], between

    def _call(self, progress: Progress, batches: Batches, log: Log, idle_until: int) -> None:
        """Run the loop once. Threads divide the rows where that pays, and otherwise the models."""
        fit = self.circuit, self.scoring, self.examples, batches, self.schedule, progress
        shared, board = self._shared(), np.zeros(len(steps.BOARD), np.int64)

        def work(counters: Counters, is_helper: bool) -> None:
            leads_too = is_helper and self.n_threads == 1
            memory = self._shared() if leads_too else shared, self._private()
            place = np.zeros_like(board) if leads_too else board, is_helper and not leads_too
            _loop(*fit, *memory, log, idle_until, counters, *place)
            if self.n_threads > 1 and not is_helper:  # The one leader has waited for its helpers.
                counters[FINISHED] = n_tasks

        n_models, n_steps, _ = log.records.shape
        n_tasks = wanted = self.n_threads
        if self.n_threads == 1:
            n_tasks, wanted = n_models, n_steps * self.step_cycles // _CYCLES_PER_LEADER
        # The first call compiles, which no helper should be left doing after Ctrl-C.
        share(work, n_tasks, wanted if _loop.is_compiled else 1, self.kernel.threads)

    def _shared(self) -> SharedArrays:
        n_groups, n_weights = -(-self.width // LANES), len(self.schedule.penalty)
        most_rows = max(self.width, len(self.examples.validation_rows))
        return SharedArrays(
            point=np.ones(n_weights + 1),
            gradient=np.empty(n_weights + 1),
            factors=np.empty(len(self.circuit.coefficients)),
            features=_vectors(n_groups * (self.examples.features.shape[1] + 1)),
            d_angles=_vectors(n_groups * (len(self.circuit.starts) - 1)),
            outputs=np.empty((self.width, len(self.circuit.offsets))),
            d_scores=np.empty((self.width, self.examples.codes.shape[2])),
            losses=np.empty(most_rows),
            scores=np.empty(most_rows),
        )

    def _private(self) -> ThreadArrays:
        n_rows, (n_terms, n_outputs) = self.rows_per_task, self.circuit.observables.shape
        angles, d_angles = np.empty((2, n_rows, len(self.circuit.starts) - 1))
        values, d_values = np.empty((2, n_rows, n_terms))
        return ThreadArrays(
            _vectors(self.examples.features.shape[1] + 1),
            angles,
            values,
            d_values,
            d_angles,
            np.empty(n_outputs),
            np.empty(self.examples.codes.shape[2]),
            *self.kernel.memory_for(n_rows),
            counters=np.zeros(3, np.int64),
        )


def make_runner(
    evaluator: Evaluator,
    lowered: Lowered,
    products: Products,
    scoring: Scoring,
    examples: Examples,
    schedule: Schedule,
    width: int,
) -> StepRunner | None:
    """Build a runner for batches of up to ``width`` rows, or None if the loop can't take the fit.

    That never depends on the number of threads, so neither does a fit's result.
    """
    if type(evaluator) is not AdjointEvaluator or not isinstance(evaluator.kernel, CpuKernel):
        return None
    kernel = evaluator.kernel
    n_models, n_weights = len(examples.codes), len(schedule.penalty)
    n_features = examples.features.shape[1]
    circuit = _circuit(kernel, lowered, products, n_weights)
    n_validation = int(np.diff(examples.validation_starts).max())
    mixing = len(circuit.coefficients) // LANES
    forward = kernel.schedule.cycles + mixing + n_features + _CYCLES_PER_ROW
    training_row = (1 + BACKWARD_COST) * kernel.schedule.cycles + forward + mixing
    training, validation = width * training_row, n_validation * forward
    if kernel.stored > _MOST_AMPLITUDES or training + validation > 4 * _CYCLES_PER_CALL:
        return None
    step = training + validation // schedule.validate_every + _CYCLES_PER_WEIGHT * n_weights

    kept_per_group = kernel.memory_for(LANES)[0].size
    n_groups, most_rows = -(-width // LANES), max(width, n_validation)
    groups_per_task = min(_KEPT_DOUBLES // kept_per_group, _MOST_ROWS_PER_TASK // LANES)
    simulated = width * (1 + BACKWARD_COST) * kernel.schedule.cycles
    n_threads = min(simulated // CYCLES_PER_THREAD, n_groups, kernel.threads or default_threads())
    if n_threads > 1:
        groups_per_task = min(groups_per_task, CYCLES_PER_BATCH * n_groups // simulated + 1)
    return StepRunner(
        kernel,
        circuit,
        scoring,
        examples,
        schedule,
        width,
        n_threads=max(1, n_threads),
        rows_per_task=LANES * max(1, min(groups_per_task, -(-most_rows // LANES))),
        step_cycles=n_models * step,
    )


def _circuit(
    kernel: CpuKernel, lowered: Lowered, products: Products, n_weights: int
) -> CircuitTables:
    slots, features, weights = products.places.T
    assert isinstance(lowered.observables, PauliSums), "The compiled loop declines probabilities."
    return CircuitTables(
        *kernel.tables,
        end_leg=kernel.end_leg,
        kernel_address=0,  # ``_Loop`` fills it in, once both are compiled.
        starts=np.searchsorted(slots, np.arange(lowered.angles.n_slots + 1)),
        feature_of=np.where(features < 0, products.columns.shape[1], features),
        weight_of=np.where(weights < 0, n_weights, weights),
        coefficients=products.coefficients,
        observables=np.array(lowered.observables.coefficients, float, order="C"),
        offsets=np.array(lowered.observables.offsets, float),
    )


def _progress_in(log: Log, steps: slice, last: Progress) -> list[Progress]:
    """The progress before each of these steps of a call."""
    fields = [*log.vectors[steps].swapaxes(0, 1), *log.numbers[steps].swapaxes(0, 1)]
    typed = [np.asarray(field, like.dtype) for field, like in zip(fields, last[2:], strict=True)]
    by_step = enumerate(zip(*typed, strict=True), last.step + steps.start)
    return [Progress(step, last.planned, *arrays) for step, arrays in by_step]


def _vectors(count: int) -> Floats:
    return np.empty(LANES * count + _ALIGNMENT)


class _Loop:
    """``take_steps``, compiled for the types of its first call, which all later calls share."""

    def __init__(self) -> None:
        self._compiled: Callable[..., None] | None = None
        self._kernel_address = 0

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def __call__(self, circuit: CircuitTables, *rest: Any) -> None:
        if self._compiled is None:
            types = map(numba.typeof, (circuit, *rest))
            compiled = entry_point(steps.take_steps, *types, borrows=True, alongside=simulate)
            self._kernel_address, self._compiled = address_of(simulate.compiled), compiled
        self._compiled(circuit._replace(kernel_address=self._kernel_address), *rest)


_loop = _Loop()
