"""Running a plan over rows: the buffers, and how the work is divided among threads."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.compiled import kernels
from qiskit_qnn.backends.native.kernel import scratch_doubles
from qiskit_qnn.backends.native.plan import KernelPlan
from qiskit_qnn.backends.native.tables import LANES
from qiskit_qnn.backends.native.threads import Counters, share

#: Forward states wait for the pullback up to this size. Other rows are run again.
KEPT_BYTES = 32 << 20
#: A row with this many blocks in a pass is itself divided among threads, as is any row with a few
#: blocks in a call of a few rows. The shares don't depend on the threads, so the sums don't either.
SLICED_BLOCKS = 32
_FEW, _SLICES = 4, 64
# The most that threads may hold together in states of their own.
_THREAD_BYTES = 256 << 20
# Less work than this for each thread is done sooner than handed over.
CYCLES_PER_THREAD = 40_000
# Threads that took less at a time would fight over the counter and over cache lines of results.
CYCLES_PER_BATCH = 20_000
# Undoing a gate on two vectors and taking its overlaps, against applying it.
BACKWARD_COST = 3

_NOTHING = np.empty((0, 0))
_NO_STATE = np.empty(0)
# Counts the kernel's calls, which tells a waiting helper that there may be work.
_CALLS = np.zeros(1, np.int64)


class _Scratch(threading.local):
    """Each thread reuses its blocks, which are then in its cache and take no page faults."""

    doubles = np.empty(0)

    def take(self, size: int) -> Floats:
        if len(self.doubles) < size:
            self.doubles = np.empty(size)
        return self.doubles


_scratch = _Scratch()


class Simulator:
    """Runs a plan on rows of angles. It holds no state between calls, so threads may share it."""

    def __init__(self, plan: KernelPlan, threads: int | None) -> None:
        self.plan, self.threads = plan, threads
        self.tables = plan.passes, plan.operations, plan.turns, plan.outcome_masks
        self._scratch_size = scratch_doubles(len(plan.operations), len(plan.turns))
        self._n_passes = n_passes = len(plan.passes)
        undone = plan.passes["first_undone"] < plan.passes["end"]
        self.end_leg = n_passes + int(undone.sum())
        blocks: list[int] = plan.passes["blocks"].tolist()
        self._blocks_by_leg = blocks + blocks[::-1]
        self._divisible_blocks = max(blocks) if plan.is_divisible else 0
        self._rows_per_task = LANES if n_passes == 1 else 1
        self._batch = 1 + CYCLES_PER_BATCH // (self._rows_per_task * (plan.cycles + 1))
        self._state_size = 2 * plan.stored if n_passes > 1 else 0
        # A block is kept as it is, with room to align it.
        self._kept_size = self._state_size or LANES * (int(plan.passes["size"][0]) + 2)
        #: Up to this many rows are done on one thread about as soon as they are handed over.
        self.most_serial_rows = 0
        if n_passes == 1:
            by_work = 2 * CYCLES_PER_THREAD // (plan.cycles + 1)
            self.most_serial_rows = min(by_work, KEPT_BYTES // (8 * self._kept_size))

    def memory_for(self, rows: int) -> tuple[Floats, Floats, Floats]:
        """Allocate this thread's ``kept``, ``stored`` and ``scratch`` for a gradient."""
        kept = np.empty((-(-rows // self._rows_per_task), self._kept_size))
        return kept, np.empty(2 * self._state_size), _scratch.take(self._scratch_size)

    def run_serially(self, angles: Floats, width: int) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Give the values and their pullback on one thread, for up to ``most_serial_rows``."""
        out = np.zeros((len(angles), width))
        kept = np.empty((-(-len(angles) // LANES), self._kept_size))
        job = angles, _NOTHING, out, kept, 0, 1, 0, len(kept)
        self._call(job, np.zeros(2, np.int64), False, _NO_STATE)

        def backward(cotangents: Floats) -> Floats:
            out = np.zeros(angles.shape)
            job = angles, cotangents, out, kept, 0, self.end_leg, 0, len(kept)
            self._call(job, np.zeros(2, np.int64), False, _NO_STATE)
            return out

        return out, backward

    def forward(self, angles: Floats, width: int, kept_rows: int = 0) -> tuple[Floats, Floats]:
        """Give the (rows, width) results, and the states that ``backward`` can start from."""
        out, kept = np.zeros((len(angles), width)), _NOTHING
        if kept_rows:
            tasks = min(-(-kept_rows // self._rows_per_task), KEPT_BYTES // (8 * self._kept_size))
            kept = np.empty((tasks, self._kept_size))
        self._run(angles, _NOTHING, out, kept, self._n_passes, 1)
        return out, kept

    def backward(self, angles: Floats, cotangents: Floats, kept: Floats) -> Floats:
        """Take derivatives by the results back to derivatives by the angles."""
        out = np.zeros(angles.shape)
        if self.end_leg > self._n_passes:
            self._run(angles, cotangents, out, kept, self.end_leg, BACKWARD_COST)
        return out

    def _run(
        self, angles: Floats, cotangents: Floats, out: Floats, kept: Floats, end_leg: int, cost: int
    ) -> None:
        stored_size = self._state_size * (2 if len(cotangents) else 1)
        if self._divisible_blocks >= (_FEW if len(angles) < _FEW else SLICED_BLOCKS):
            self._run_sliced(angles, cotangents, out, kept, end_leg, np.empty(stored_size))
            return

        job = angles, cotangents, out, kept, 0, end_leg, 0, self._batch

        def work(counters: Counters, is_helper: bool) -> None:
            stored = np.empty(stored_size) if stored_size else _NO_STATE
            self._call(job, counters, is_helper, stored)

        wanted = len(angles) * cost * self.plan.cycles // CYCLES_PER_THREAD
        wanted = min(wanted, _THREAD_BYTES // (8 * stored_size + 1))
        share(work, -(-len(angles) // self._rows_per_task), wanted, self.threads)

    def _run_sliced(
        self,
        angles: Floats,
        cotangents: Floats,
        out: Floats,
        kept: Floats,
        end_leg: int,
        stored: Floats,
    ) -> None:
        """Run the rows one at a time, with each row's blocks divided among threads."""
        for row in range(len(angles)):
            sums = np.zeros((_SLICES, out.shape[1]))
            arrays = angles[row : row + 1], cotangents[row : row + 1], sums, kept[row : row + 1]
            for leg in range(end_leg):
                slices = min(self._blocks_by_leg[leg], _SLICES)
                work = partial(self._call, (*arrays, leg, leg + 1, slices, 1), stored=stored)
                share(work, slices, slices, self.threads)
            out[row] = sums.sum(axis=0)

    def _call(
        self, job: tuple[object, ...], counters: Counters, is_helper: bool, stored: Floats
    ) -> None:
        scratch = _scratch.take(self._scratch_size)
        kernels().simulate(*self.tables, *job, counters, _CALLS, is_helper, stored, scratch)
