"""The CPU's kernel: the memory that the compiled code needs, and its division among threads."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.affine import to_angles, to_gradient, to_scales
from qiskit_qnn.backends.native.cpu.passes import scratch_doubles, simulate
from qiskit_qnn.backends.native.cpu.tables import BLOCK_BITS, write_tables
from qiskit_qnn.backends.native.frame import GATE
from qiskit_qnn.backends.native.instructions import LANES
from qiskit_qnn.backends.native.kernel import CALL_CYCLES, KEPT_BYTES, Kernel
from qiskit_qnn.backends.native.schedule import Schedule
from qiskit_qnn.backends.native.threads import Counters, share
from qiskit_qnn.backends.protocol import Shortcut
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.loading import LEAST_NORM, MOST_NORM, StateMap
from qiskit_qnn.circuits.program import state_columns

#: Less work than this for each thread is done sooner than handed over.
CYCLES_PER_THREAD = 40_000
#: Threads that took less at a time would fight over the counter and over cache lines of results.
CYCLES_PER_BATCH = 20_000
#: Undoing a gate on two vectors and taking its overlaps, against applying it.
BACKWARD_COST = 3

# A row with this many blocks in a pass is itself divided among threads, as is any row with a few
# blocks in a call of a few rows. The shares don't depend on the threads, so the sums don't either.
_SLICED_BLOCKS, _FEW, _SLICES = 32, 4, 64
# Each share of a row has sums of its own, so a row with more bins stays on one thread.
_MOST_SLICED_BINS = 1 << 12
# The most that threads may hold together in states of their own.
_THREAD_BYTES = 256 << 20
# Past this many products of features and weights, BLAS makes up for its slow start.
_MOST_PRODUCTS = 1 << 13
_LANE_BITS = LANES.bit_length() - 1

#: The angles, the states and the cotangents, as ``simulate`` takes them.
_Inputs = tuple[Floats, Floats, Floats]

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


class CpuKernel(Kernel):
    """Runs a schedule in code that Numba compiles once for all circuits."""

    most_block_bits = BLOCK_BITS

    def __init__(self, schedule: Schedule, threads: int | None = None) -> None:
        super().__init__(schedule, threads)
        #: ``stored`` counts the amplitudes of one row that lie in memory between passes.
        self.tables, self.stored = write_tables(schedule)
        passes, readout = self.tables.passes, schedule.readout
        self._scratch_size = scratch_doubles(len(self.tables.operations), len(self.tables.turns))
        self._n_passes = len(passes)
        self.end_leg = len(passes) + int((passes["first_undone"] < passes["end"]).sum())
        blocks: list[int] = passes["blocks"].tolist()
        self._blocks_by_leg = blocks + blocks[::-1]
        has_few_sums = readout is None or (
            readout.bins is not None and schedule.n_values <= _MOST_SLICED_BINS
        )
        self._divisible_blocks = max(blocks) if has_few_sums else 0
        self._rows_per_task = LANES if len(passes) == 1 else 1
        self._batch = 1 + CYCLES_PER_BATCH // (self._rows_per_task * (schedule.cycles + 1))
        self._state_size = 2 * self.stored if len(passes) > 1 else 0
        # A block is kept as it is, with room to align it.
        self._kept_size = self._state_size or LANES * (int(passes["size"][0]) + 2)

    @classmethod
    def block_bits(cls, n_bits: int) -> int:
        if n_bits <= cls.most_block_bits:
            return cls.most_block_bits
        # The lanes then hold blocks of one row, so there must be enough blocks to fill them.
        return max(1, min(cls.most_block_bits, n_bits - _LANE_BITS))

    def forward(
        self, angles: Floats, kept_rows: int = 0, states: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Run the rows. States to load may come apart from the angles, if all rows are kept."""
        out, kept = np.zeros((len(angles), self.schedule.n_values)), _NOTHING
        if kept_rows:
            tasks = min(-(-kept_rows // self._rows_per_task), KEPT_BYTES // (8 * self._kept_size))
            kept = np.empty((tasks, self._kept_size))
        states = angles if states is None else states
        self._run((angles, states, _NOTHING), out, kept, self._n_passes, 1)
        return out, kept

    def backward(self, angles: Floats, cotangents: Floats, kept: Floats = _NOTHING) -> Floats:
        out = np.zeros(angles.shape)
        if self.end_leg > self._n_passes:
            self._run((angles, angles, cotangents), out, kept, self.end_leg, BACKWARD_COST)
        if self.schedule.differentiates_state:
            # Undoing a gate also negates the adjoint.
            n_gates = np.count_nonzero(self.tables.operations["kind"] == GATE)
            out[:, -state_columns(self.schedule.loaded) :] *= 2 * (-1) ** int(n_gates)
        return out

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        """Make a step's angles, and take its chain rule, in compiled code.

        On the usual path, Python and NumPy take up to three times as long as a small circuit.
        """
        terms, is_loaded = angle_map.affine_terms, False
        if isinstance(angle_map, StateMap):
            terms, is_loaded = angle_map.weight_terms, True
        if terms is None:
            return None
        most_rows = min(
            CALL_CYCLES // (self.schedule.cycles + 1),
            KEPT_BYTES // (8 * (self._kept_size + self.schedule.n_values)),
            _MOST_PRODUCTS // max(1, len(terms[0])),
        )
        n_angles = angle_map.n_slots - state_columns(self.schedule.loaded)

        def run(
            features: Floats, weights: Floats, states: Floats | None = None
        ) -> tuple[Floats, Callable[[Floats], Floats]] | None:
            if not 0 < len(features) <= most_rows:
                return None
            angles = np.zeros((len(features), n_angles))
            features = features.astype(np.float64, order="C")
            if not to_angles.compiled(*terms, features, weights, angles):
                return None  # The usual path says what is wrong.
            values, kept = self.forward(angles, len(angles), states)

            def pullback(cotangents: Floats) -> Floats:
                gradient, d_angles = np.zeros(len(weights)), self.backward(angles, cotangents, kept)
                to_gradient.compiled(*terms, features, gradient, d_angles)
                return gradient

            return values, pullback

        def run_states(
            vectors: Floats, weights: Floats
        ) -> tuple[Floats, Callable[[Floats], Floats]] | None:
            """Values grow with a vector's squared length, so it needs no normalised copy."""
            if len(vectors) > most_rows:
                return None
            states = np.ascontiguousarray(vectors, complex).view(float)
            scales = np.empty((len(states), 1))
            is_ordinary = to_scales.compiled(states, LEAST_NORM, MOST_NORM, scales)
            if not (is_ordinary and (taken := run(states[:, :0], weights, states))):
                return None
            values, pullback = taken
            return scales * values, lambda cotangents: pullback(scales * cotangents)

        return run_states if is_loaded else run

    def memory_for(self, rows: int) -> tuple[Floats, Floats, Floats]:
        """Allocate this thread's ``kept``, ``stored`` and ``scratch`` for a gradient."""
        kept = np.empty((-(-rows // self._rows_per_task), self._kept_size))
        return kept, np.empty(2 * self._state_size), _scratch.take(self._scratch_size)

    def _run(self, inputs: _Inputs, out: Floats, kept: Floats, end_leg: int, cost: int) -> None:
        angles, _, cotangents = inputs
        stored_size = self._state_size * (2 if len(cotangents) else 1)
        if self._divisible_blocks >= (_FEW if len(angles) < _FEW else _SLICED_BLOCKS):
            self._run_sliced(inputs, out, kept, end_leg, np.empty(stored_size))
            return

        job = *inputs, out, kept, 0, end_leg, 0, self._batch
        # A backward pass alone isn't worth waking the helpers, if its forward pass let them sleep.
        if (shares := len(angles) * self.schedule.cycles // CYCLES_PER_THREAD) < 2:
            self._call(job, stored_size, np.zeros(2, np.int64), False)
            return
        wanted = min(cost * shares, _THREAD_BYTES // (8 * stored_size + 1))
        tasks = -(-len(angles) // self._rows_per_task)
        share(partial(self._call, job, stored_size), tasks, wanted, self.threads)

    def _run_sliced(
        self, inputs: _Inputs, out: Floats, kept: Floats, end_leg: int, stored: Floats
    ) -> None:
        """Run the rows one at a time, with each row's blocks divided among threads."""
        written = out.shape[1]
        if end_leg > self._n_passes and not self.schedule.differentiates_state:
            written = self.tables.turns["slot"].max() + 1
        for row in range(len(out)):
            sums = np.zeros((_SLICES, out.shape[1]))
            arrays = *(each[row : row + 1] for each in inputs), sums, kept[row : row + 1]
            for leg in range(end_leg):
                slices = min(self._blocks_by_leg[leg], _SLICES)
                work = partial(self._call, (*arrays, leg, leg + 1, slices, 1), stored)
                share(work, slices, slices, self.threads)
            out[row, :written] = sums[:, :written].sum(axis=0)

    def _call(
        self, job: tuple[object, ...], stored: Floats | int, counters: Counters, is_helper: bool
    ) -> None:
        """Work on a job, with a stored state that threads share, or with one's own of that size."""
        if isinstance(stored, int):
            stored = np.empty(stored) if stored else _NO_STATE
        scratch = _scratch.take(self._scratch_size)
        simulate.compiled(*self.tables, *job, counters, _CALLS, is_helper, stored, scratch)
