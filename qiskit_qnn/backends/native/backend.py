"""The ``native`` kind: exact values with adjoint gradients, or shots with parameter shift."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.config import AerEntry, NativeEntry
from qiskit_qnn.backends.native.bins import BinSimulator, plan_bins
from qiskit_qnn.backends.native.cones import ConeSimulator, state_bits
from qiskit_qnn.backends.native.outcomes import CALL_CYCLES, OutcomeSimulator
from qiskit_qnn.backends.native.plan import make_plan
from qiskit_qnn.backends.native.shortcut import make_shortcut
from qiskit_qnn.backends.native.simulator import Simulator
from qiskit_qnn.backends.native.threads import default_threads
from qiskit_qnn.backends.native.width import (
    exact_vectors,
    fits,
    needs_matrix_products,
    require_cones_fit,
    require_state_fits,
    suits_whole_state,
)
from qiskit_qnn.backends.native.window import WindowSimulator
from qiskit_qnn.backends.native.window_plan import plan_window
from qiskit_qnn.backends.protocol import (
    Backend,
    Evaluation,
    Evaluator,
    Group,
    Request,
    Sampler,
    Samples,
    Shortcut,
    Usage,
)
from qiskit_qnn.backends.shift import NUMBERS_PER_CALL, ShiftEvaluator
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.run import Run

# A chunk's angles stay in the cache between the caller's work on them and ours.
_CHUNK_NUMBERS = 1 << 15
# So few qubits are always simulated whole.
_NARROW_QUBITS = 8
# What cones must save on a row, to pay for more calls and for the loss of a compiled fit.
_CYCLES_TO_SPLIT = 6000
# A row's values and gradient, against its values alone.
_THERE_AND_BACK = 4
# The shift rule's work on each angle of each circuit.
_CYCLES_TO_SHIFT = 25
# The work that keeps one more thread busy in a call.
_CYCLES_TO_SHARE = 1_000_000
_CYCLES_PER_SECOND, _SECONDS_PER_CALL = 3e9, 1e-4

_ShotSimulator = OutcomeSimulator | WindowSimulator | BinSimulator


class NativeBackend(Backend):
    """The ``native`` kind of backend without noise, which ``exact`` and ``sampled`` are."""

    entry: NativeEntry

    def __init__(self, name: str, entry: NativeEntry) -> None:
        self.name, self.entry = name, entry
        self.shots = entry.shots
        self.has_shot_noise = self.is_costly = entry.sampling
        self._threads = entry.threads

    def compile(self, program: Program, run: Run) -> Evaluator:
        if not self.has_shot_noise:
            (require_state_fits if program.bins else require_cones_fit)(program, self.name)
            return _compile_exact(program, self._threads)
        if needs_matrix_products(program, self.name):
            from qiskit_qnn.backends.aer import AerBackend

            options = {"method": "matrix_product_state", "max_parallel_threads": self._threads or 0}
            return AerBackend(self.name, AerEntry(options=options)).compile(program, run)
        if program.bins and not suits_whole_state(program):
            from qiskit_qnn.backends.native.noisy.backend import NoisyBackend

            # Its sliding window keeps each shot's bits, where ours counts only parities.
            return NoisyBackend(self.name, self.entry).compile(program, run)
        return _compile_sampled(program, self._threads)


# Evaluators hold nothing that changes, so the fits of a grid share them.
@lru_cache(maxsize=128)
def _compile_sampled(program: Program, threads: int | None) -> Evaluator:
    return ShiftEvaluator(program, lambda in_z: NativeSampler(in_z, threads))


@lru_cache(maxsize=128)
def _compile_exact(program: Program, threads: int | None) -> Evaluator:
    """Build an evaluator of the whole circuit or of its light cones, whichever is less work."""
    # A bin depends on all of an outcome's bits together, so their cones can't be taken apart.
    if program.n_qubits <= _NARROW_QUBITS or program.bins:
        return AdjointEvaluator(program, threads)
    cones, bits = ConeEvaluator(program, threads), state_bits(program)
    most_cycles = cones.cycles + _CYCLES_TO_SPLIT
    may_be_cheaper = 1 << bits <= most_cycles and fits(bits, exact_vectors(program))
    if may_be_cheaper and make_plan(program).cycles <= most_cycles:
        return AdjointEvaluator(program, threads)
    return cones


class _ExactEvaluator(Evaluator):
    """Base of the exact evaluators. ``cycles`` is roughly the work of one row's values."""

    def __init__(self, program: Program, cycles: int, threads: int | None) -> None:
        self.cycles, self._threads = cycles, threads
        self._n_slots, self._n_terms = program.n_slots, program.n_values
        self.chunk_rows = _rows_per_call(cycles, _CHUNK_NUMBERS // (self._n_slots + self._n_terms))
        if program.bins:
            self.chunk_rows = max(1, min(self.chunk_rows, NUMBERS_PER_CALL // self._n_terms))

    def estimate(self, requests: Sequence[Request]) -> Usage:
        return Usage(jobs=len(requests), circuits=sum(request.rows for request in requests))

    def simulation_seconds(self, usage: Usage) -> float:
        return _seconds(usage, _THERE_AND_BACK * self.cycles, self._threads)


class AdjointEvaluator(_ExactEvaluator):
    """Exact values from the whole state, with gradients by the adjoint method."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        plan = plan_bins(program) if program.bins else make_plan(program)
        super().__init__(program, plan.cycles, threads)
        self.simulator, self._trainable = Simulator(plan, threads), program.trainable

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        angles = _checked(angles, request.rows, self._n_slots)
        differentiated = angles[: request.gradient_rows].copy()
        values, kept = self.simulator.forward(angles, self._n_terms, len(differentiated))

        def pullback(cotangent: Floats) -> Floats:
            cotangent = _checked(cotangent, len(differentiated), self._n_terms)
            return self.simulator.backward(differentiated, cotangent, kept)

        jacobian = partial(self._jacobian, differentiated)
        return Evaluation(values, pullback, Usage(1, request.rows), jacobian=jacobian)

    def _jacobian(self, angles: Floats) -> Floats:
        """The Jacobian by parameter shift. Pullbacks would take a pass for each of many values."""
        jacobian = np.zeros((len(angles), self._n_terms, self._n_slots))
        for slot in self._trainable:
            shift = np.pi / 2 * (np.arange(self._n_slots) == slot)
            both = np.concatenate([angles + shift, angles - shift])
            up, down = np.split(self.simulator.forward(both, self._n_terms)[0], 2)
            jacobian[..., slot] = (up - down) / 2
        return jacobian

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        return make_shortcut(self.simulator, angle_map, self._n_terms)


class ConeEvaluator(_ExactEvaluator):
    """Exact values and adjoint gradients from the terms' light cones, each simulated apart."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        self._simulator = ConeSimulator(program, threads)
        super().__init__(program, self._simulator.cycles, threads)

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        rows = request.gradient_rows
        values, backward = self._simulator.run(_checked(angles, request.rows, self._n_slots), rows)

        def pullback(cotangent: Floats) -> Floats:
            return backward(_checked(cotangent, rows, self._n_terms))

        return Evaluation(values, pullback, Usage(1, request.rows))

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        return self._simulator.shortcut(angle_map, self.chunk_rows)


class NativeSampler(Sampler):
    """Draws shots from the exact joint distribution of the terms.

    The whole state is simulated once for all of a row's shots, and a sliding window once for each.
    Each group of rows takes whichever is less work.
    """

    def __init__(self, program: Program, threads: int | None = None) -> None:
        self._n_slots, self._n_terms, self._threads = program.n_slots, program.n_values, threads
        self._simulators: list[_ShotSimulator] = []
        if program.bins:
            self._simulators.append(BinSimulator(program, threads))
            return
        if program.n_qubits > _NARROW_QUBITS and fits(plan_window(program).n_qubits, 1):
            self._simulators.append(WindowSimulator(program, threads))
        if not self._simulators or fits(state_bits(program), 2):
            self._simulators.append(OutcomeSimulator(program, threads))

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        angles = _checked(angles, sum(group.rows for group in groups), self._n_slots)
        means = np.zeros((len(angles), self._n_terms))
        end = 0
        for shots, alike in groupby(groups, key=lambda group: group.shots):
            start, end = end, end + sum(group.rows for group in alike)
            self._cheapest(shots).draw_into(means[start:end], angles[start:end], shots, rng)
        return Samples(means, self.estimate([groups]))

    def simulation_seconds(self, usage: Usage) -> float:
        shots = usage.shots // max(1, usage.circuits)
        cycles = self._cheapest(shots).cycles(shots) + _CYCLES_TO_SHIFT * self._n_slots
        return _seconds(usage, cycles, self._threads)

    def _cheapest(self, shots: int) -> _ShotSimulator:
        return min(self._simulators, key=lambda simulator: simulator.cycles(shots))


def _rows_per_call(cycles: int, wanted: int) -> int:
    """How many rows a call takes: ``wanted`` or a usual batch, or fewer if they would be slow."""
    return max(32, min(max(wanted, 256), CALL_CYCLES // (cycles + 1)))


def _seconds(usage: Usage, cycles_per_circuit: int, threads: int | None) -> float:
    """Roughly how long that work takes, on the threads that it can keep busy."""
    cycles = usage.circuits * cycles_per_circuit
    busy_threads = min(threads or default_threads(), cycles / max(1, usage.jobs) / _CYCLES_TO_SHARE)
    return usage.jobs * _SECONDS_PER_CALL + cycles / max(1, busy_threads) / _CYCLES_PER_SECOND


def _checked(array: Floats, rows: int, columns: int) -> Floats:
    """The array as contiguous doubles. The kernel reads raw memory, so a wrong shape raises."""
    if array.shape != (rows, columns):
        raise ValueError(f"Expected an array of shape {(rows, columns)}, not {array.shape}.")
    return np.ascontiguousarray(array, np.float64)
