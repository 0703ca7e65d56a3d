"""Drawing a noisy circuit's shots, each independent part by the method that is cheapest."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

import numba
import numpy as np

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.memory import usable_bytes
from qiskit_qnn.backends.native.angles import LARGE_ANGLE
from qiskit_qnn.backends.native.jit import entry_point
from qiskit_qnn.backends.native.noisy import kernel, tables
from qiskit_qnn.backends.native.noisy.tape import Method, NoisyTape, widths, write_tape
from qiskit_qnn.backends.native.tables import LANES
from qiskit_qnn.backends.native.threads import default_threads
from qiskit_qnn.backends.noise import NoisyCircuit
from qiskit_qnn.errors import TooWideError

_AMPLITUDE_BYTES = 16 * LANES
_CYCLES_PER_SECOND = 2.5e9
# Less work than this stays on the calling thread: about 4 ms.
_CYCLES_PER_THREAD = 1e7
# Up to this width, no other simulator is worth importing. Wider, they are compared at these shots.
_NARROW, _SOME_SHOTS = 12, 32


class _Subcircuit:
    """Qubits that no step links to the rest, with a tape for each method that was considered."""

    def __init__(self, circuit: NoisyCircuit) -> None:
        self.circuit, self._order = circuit, list(circuit.cone_by_cone())
        self.widths = widths(self._order)
        self._tapes: dict[Method, NoisyTape] = {}

    def tape(self, method: Method) -> NoisyTape:
        if method not in self._tapes:
            self._tapes[method] = write_tape(self.circuit, self._order, method)
        return self._tapes[method]

    def cheapest(self, shots: float, most_amplitudes: int) -> NoisyTape:
        """The tape of the method that takes these shots soonest, among those that fit in memory."""
        best = self.tape(Method.STREAMED)
        for method in (Method.SHARED, Method.DENSITY):
            size = 1 << self.widths[method]
            # Every method takes several passes over its largest state.
            if size <= most_amplitudes and 4 * size < best.cycles(shots):
                best = min(best, self.tape(method), key=lambda tape: tape.cycles(shots))
        return best


class NoisySimulator:
    """Draws a noisy circuit's shots. ``width`` is the most qubits that must be held at once."""

    def __init__(self, circuit: NoisyCircuit, n_bits: int, threads: int | None = None) -> None:
        self._parts = [_Subcircuit(part) for part in circuit.parts()]
        self._n_bits, self._threads, self._memory = n_bits, threads, usable_bytes()
        self.width = max((part.widths[Method.STREAMED] for part in self._parts), default=0)
        self.fits = _AMPLITUDE_BYTES << self.width <= self._memory

    def loses_to(self, seconds_for_a_row: Callable[[int], float]) -> bool:
        """Whether another simulator should run this circuit, because it is faster or ours can't.

        ``seconds_for_a_row`` gives its time for a number of shots, or raises ``TooWideError``.
        The answer doesn't depend on the number of threads, so neither does a seed's result.
        """
        if self.width <= _NARROW:
            return False
        if not self.fits:
            return True
        try:
            return seconds_for_a_row(_SOME_SHOTS) < self._seconds_alone(_SOME_SHOTS)
        except TooWideError:
            return False

    def seconds(self, rows: int, shots: float) -> float:
        """Roughly how long that many rows take."""
        return rows * self._seconds_alone(shots) / (self._threads or default_threads())

    def methods(self, shots: float) -> list[Method]:
        """How each part would be simulated."""
        return [tape.method for tape in self._tapes(shots)]

    def sample(
        self, angles: Floats, shots: int, rng: np.random.Generator, method: Method | None = None
    ) -> Bools:
        """Draw (rows, shots, bits) outcomes for (rows, slots) angles, by ``method`` if given."""
        bits = np.zeros((len(angles), shots, self._n_bits), dtype=bool)
        tapes = [part.tape(method) for part in self._parts] if method else self._tapes(shots)
        seeds = rng.integers(2**63, size=len(tapes)).tolist()
        self._run(tapes, seeds, angles, bits)
        return bits

    def _seconds_alone(self, shots: float) -> float:
        """Roughly how long one row takes on one thread."""
        return sum(tape.cycles(shots) for tape in self._tapes(shots)) / _CYCLES_PER_SECOND

    def _tapes(self, shots: float) -> list[NoisyTape]:
        return [part.cheapest(shots, self._memory // _AMPLITUDE_BYTES) for part in self._parts]

    def _run(self, tapes: list[NoisyTape], seeds: list[int], angles: Floats, bits: Bools) -> None:
        if not (bits.size and tapes):
            return
        if angles.size and max(angles.max(), -angles.min()) > LARGE_ANGLE:
            angles = 2 * np.arctan(np.tan(angles / 2))
        angles = np.ascontiguousarray(angles, np.float64)
        rows, shots, _ = bits.shape
        sample, stop, out = _kernel(), np.zeros(1, np.int64), bits.view(np.uint8)

        def work(start: int, end: int) -> None:
            space = _working_space(tapes)
            for tape, seed in zip(tapes, seeds, strict=True):
                kind = tape.method is Method.STREAMED, tape.method is Method.DENSITY
                sample(*tape.arrays, *kind, angles, out, seed, start, end, stop, *space)

        wanted = int(rows * sum(tape.cycles(shots) for tape in tapes) / _CYCLES_PER_THREAD)
        if wanted < 2:
            work(0, rows)
            return
        fitting = self._memory // (_AMPLITUDE_BYTES * max(tape.size for tape in tapes))
        threads = max(1, min(wanted, rows, fitting, self._threads or default_threads()))
        cuts = [rows * k // threads for k in range(threads + 1)]
        # This thread only waits, so that Ctrl-C reaches it.
        with ThreadPoolExecutor(threads) as pool:
            try:
                shares = [pool.submit(work, *span) for span in pairwise(cuts)]
                while wait(shares, timeout=0.1).not_done:  # On Windows, only a timed wait ends.
                    pass
                for share in shares:
                    share.result()
            finally:
                stop[0] = 1


def _working_space(tapes: list[NoisyTape]) -> tuple[np.ndarray, ...]:
    """Allocate one thread's scratch arrays, the last six arguments of the kernel."""
    dimension = max(tape.dimension for tape in tapes)
    return (
        _aligned(2 * LANES * max(tape.size for tape in tapes)),
        _aligned(4 * tables.BLOCK_ROWS * max(tape.n_turns for tape in tapes)),
        _aligned(2 * LANES * dimension),
        np.empty(dimension**2, complex),
        np.zeros(3 * LANES, np.int64),
        np.zeros(LANES, np.uint64),
    )


def _aligned(count: int) -> Floats:
    """Allocate doubles that begin on a cache line, so that they can be read as vectors too."""
    doubles = np.empty(count + 8)
    return doubles[-doubles.ctypes.data % 64 // 8 :]


@cache
def _kernel() -> Callable[..., None]:
    records = tables.OPERATION, tables.FACTOR, tables.SPAN, tables.SPAN, tables.ENTRY
    integers, doubles, complexes = numba.int64[::1], numba.float64[::1], numba.complex128[::1]
    matrix = numba.float64[:, ::1]
    return entry_point(
        kernel.sample,
        *(numba.from_dtype(record)[::1] for record in (*records, tables.SITE, tables.READ)),
        *(integers, complexes, doubles, numba.boolean, numba.boolean),
        *(matrix.copy(readonly=True), numba.uint8[:, :, ::1]),
        *(numba.int64, numba.int64, numba.int64, integers),
        *(doubles, doubles, doubles, complexes, integers, numba.uint64[::1]),
        borrows=True,
    )
