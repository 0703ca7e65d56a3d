"""Shots of a wide, shallow program, drawn qubit by qubit from a sliding window of its state."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba import float64, int64

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native import window_kernel as kernel
from qiskit_qnn.backends.native.jit import entry_point
from qiskit_qnn.backends.native.outcomes import CALL_CYCLES, CALL_NUMBERS
from qiskit_qnn.backends.native.threads import Counters, share
from qiskit_qnn.backends.native.window_plan import Window, plan_window
from qiskit_qnn.circuits.cones import letters_of
from qiskit_qnn.circuits.program import Fixed, Program, Rotation, fold_run

# Shots are taken side by side while their amplitudes stay in the cache.
_CACHED_AMPLITUDES = 1 << 14
# The most that threads may hold together.
_THREAD_AMPLITUDES = 1 << 24
_CYCLES_PER_THREAD = 100_000
# Measured costs, in the units of ``KernelPlan.cycles``.
_CYCLES_PER_TURN, _CYCLES_PER_DRAW = 130, 20
_HALF_TURNS = {"x": (0, -1j), "y": (0, 1), "z": (-1j, 0)}


class WindowSimulator:
    """Draws shots through a sliding window, for a program whose terms hold only I and Z."""

    def __init__(self, program: Program, threads: int | None) -> None:
        window = plan_window(program)
        self._n_qubits, self._threads = program.n_qubits, threads
        self._steps = steps = np.array(list(_steps(window)), dtype=kernel.STEP)
        read = [[qubit for qubit, _ in letters_of(term)] for term in program.terms]
        self._term_starts = np.cumsum([0, *map(len, read)], dtype=np.int64)
        self._term_qubits = np.array([qubit for term in read for qubit in term], dtype=np.int64)
        self._lanes = min(max(1, _CACHED_AMPLITUDES >> window.n_qubits), kernel.MOST_LANES)
        self._amplitudes = self._lanes << window.n_qubits

        is_turn = steps["kind"] == kernel.TURN
        self._cycles_per_batch = _CYCLES_PER_TURN * int(is_turn.sum())
        sweeps = int(steps["size"][~is_turn].sum())
        self._cycles_per_shot = sweeps + _CYCLES_PER_DRAW * program.n_qubits

    def cycles(self, shots: int) -> int:
        """Roughly the processor cycles of one row."""
        return -(-shots // self._lanes) * self._cycles_per_batch + shots * self._cycles_per_shot

    def draw_into(
        self, means: Floats, angles: Floats, shots: int, rng: np.random.Generator
    ) -> None:
        """Fill in each term's ±1 outcome for each row, averaged over the shots."""
        most = max(1, min(CALL_NUMBERS // self._n_qubits, CALL_CYCLES // self._cycles_per_shot))
        rows_at_once = max(1, most // shots)
        odd_shots = np.zeros(means.shape)
        for first in range(0, len(angles), rows_at_once):
            rows = slice(first, first + rows_at_once)
            n_rows = len(angles[rows])
            for taken in range(0, shots, most):
                now = min(most, shots - taken)
                uniforms = rng.random((n_rows, now * self._n_qubits))
                work = partial(self._work, angles[rows], uniforms, odd_shots[rows])
                wanted = n_rows * self.cycles(now) // _CYCLES_PER_THREAD
                share(
                    work, n_rows, min(wanted, _THREAD_AMPLITUDES // self._amplitudes), self._threads
                )
        means[:] = 1 - 2 * odd_shots / shots
        means[~np.isfinite(angles).all(axis=1)] = np.nan

    def _work(
        self, angles: Floats, uniforms: Floats, odd_shots: Floats, counters: Counters, _: bool
    ) -> None:
        scratch = np.empty(2 * (kernel.MOST_LANES + self._amplitudes))
        outcomes = np.empty(self._n_qubits, np.int64)
        tables = self._steps, self._term_starts, self._term_qubits
        _compiled()(*tables, angles, uniforms, odd_shots, self._lanes, counters, scratch, outcomes)


@cache
def _compiled() -> Callable[..., None]:
    integers, matrix = int64[::1], float64[:, ::1]
    given: Any = matrix.copy(readonly=True)
    tables = numba.from_dtype(kernel.STEP)[::1], integers, integers
    memory = integers, float64[::1], integers
    return entry_point(
        kernel.count_odd_shots, *tables, given, given, matrix, int64, *memory, borrows=True
    )


def _steps(window: Window) -> Iterator[tuple[int, int, int, int, int, complex, complex]]:
    """Write a window's gates and measurements as records of ``kernel.STEP``."""
    held: list[int] = []
    for node in window.nodes:
        for qubit in node.qubits:
            if qubit not in held:
                yield kernel.ADD_QUBIT, 1 << len(held), 0, 0, 0, 0, 0
                held.append(qubit)
        size, bits = 1 << len(held), [1 << held.index(qubit) for qubit in node.qubits]
        if node.entangler:
            kind = kernel.CX if node.entangler.name == "cx" else kernel.CZ
            yield kind, size, bits[1], bits[0], 0, 0, 0
        elif node.run:
            yield from ((kernel.TURN, size, 0, 0, *_turn(gate)) for gate in node.run)
            yield kernel.APPLY, size, bits[0], 0, 0, 0, 0
        else:
            yield kernel.MEASURE, size, bits[0], 0, node.qubits[0], 0, 0
            held.remove(node.qubits[0])


def _turn(gate: Rotation | Fixed) -> tuple[int, complex, complex]:
    """A one-qubit gate as the ``index``, ``top`` and ``bottom`` of a step."""
    if isinstance(gate, Rotation):
        return gate.slot, *_HALF_TURNS[gate.axis]
    theta, top, bottom = (angle[0] for angle in fold_run([gate], np.empty((1, 0))))
    return -1, np.cos(theta / 2) * np.exp(1j * top), np.sin(theta / 2) * np.exp(1j * bottom)
