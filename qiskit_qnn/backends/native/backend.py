"""The ``native`` kind: exact values with adjoint gradients, or shots with parameter shift."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.entries import NativeEntry
from qiskit_qnn.backends.memory import require_memory
from qiskit_qnn.backends.native.compiled import kernels
from qiskit_qnn.backends.native.plan import Plan, make_plan
from qiskit_qnn.backends.native.shortcut import make_shortcut
from qiskit_qnn.backends.native.simulator import Simulator
from qiskit_qnn.backends.protocol import (
    Backend,
    Evaluation,
    Evaluator,
    Request,
    Shortcut,
    Usage,
)
from qiskit_qnn.backends.sampling import Group, Sampler, Samples
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.run import Run

_AMPLITUDE_BYTES = 16
# A chunk's angles stay in the cache between the caller's work on them and ours.
_CHUNK_NUMBERS = 1 << 15
# A call can't be interrupted, so it should take about a second at most.
_CHUNK_CYCLES = 1 << 30
# Probabilities and random numbers held at once.
_SAMPLING_NUMBERS = 1 << 20
# A binomial draw per outcome costs as much as searching for this many shots.
_SHOTS_PER_BINOMIAL = 8


class NativeBackend(Backend):
    entry: NativeEntry

    def __init__(self, name: str, entry: NativeEntry) -> None:
        self.name, self.entry = name, entry
        self.shots = entry.shots
        self.has_shot_noise = self.is_costly = entry.sampling
        self._threads = entry.threads

    def compile(self, program: Program, run: Run) -> Evaluator:
        # The second vector is the adjoint, or the probabilities.
        vectors = 2 if self.has_shot_noise or program.trainable else 1
        require_memory(vectors * _AMPLITUDE_BYTES << program.n_qubits, program.n_qubits, self.name)
        return _compile(program, self.has_shot_noise, self._threads)


@lru_cache(maxsize=128)
def _compile(program: Program, sampling: bool, threads: int | None) -> Evaluator:
    """Evaluators hold nothing that changes, so the fits of a grid share them."""
    if sampling:
        return ShiftEvaluator(program, lambda in_z: NativeSampler(in_z, threads))
    return AdjointEvaluator(program, threads)


class AdjointEvaluator(Evaluator):
    """Exact values. The pullback undoes the gates on the state and on its adjoint."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        plan = make_plan(program)
        self._simulator = Simulator(plan, threads)
        self._n_slots, self._n_terms = program.n_slots, len(program.terms)
        self.chunk_rows = _rows_per_call(plan, _CHUNK_NUMBERS // (self._n_slots + self._n_terms))

    def estimate(self, requests: Sequence[Request]) -> Usage:
        return Usage(jobs=len(requests), circuits=sum(request.rows for request in requests))

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        angles = _checked(angles, request.rows, self._n_slots)
        differentiated = angles[: request.gradient_rows].copy()
        values, kept = self._simulator.forward(angles, self._n_terms, len(differentiated))

        def pullback(cotangent: Floats) -> Floats:
            cotangent = _checked(cotangent, len(differentiated), self._n_terms)
            return self._simulator.backward(differentiated, cotangent, kept)

        return Evaluation(values, pullback, Usage(1, request.rows))

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        return make_shortcut(self._simulator, angle_map, self._n_terms)


class NativeSampler(Sampler):
    """Shots drawn from the exact joint distribution of the terms."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        plan = make_plan(program, outcomes=True)
        self._simulator = Simulator(plan, threads)
        self._n_slots, self._term_masks = program.n_slots, plan.term_masks
        self._n_outcomes = 1 << len(plan.outcome_masks)
        self._most_searched = _SHOTS_PER_BINOMIAL * self._n_outcomes
        self._most_rows = _rows_per_call(plan, _SAMPLING_NUMBERS)

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        angles = _checked(angles, sum(group.rows for group in groups), self._n_slots)
        means = np.zeros((len(angles), len(self._term_masks)))
        end = 0
        for group in groups:
            start, end = end, end + group.rows
            numbers = self._n_outcomes + min(group.shots, self._most_searched)
            size = min(max(2, _SAMPLING_NUMBERS // numbers), self._most_rows)
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                self._draw_into(means[rows], angles[rows], group.shots, rng)
        return Samples(means, self.estimate([groups]))

    def _draw_into(
        self, means: Floats, angles: Floats, shots: int, rng: np.random.Generator
    ) -> None:
        weights, _ = self._simulator.forward(angles, self._n_outcomes)
        totals = weights.sum(axis=1, keepdims=True)
        if shots <= self._most_searched:
            uniforms = rng.random((len(angles), shots))
        else:
            uniforms = np.empty((0, 0))
            weights = rng.multinomial(shots, np.nan_to_num(weights / totals)).astype(np.float64)
        drawn = np.empty(uniforms.shape[1], np.int64)
        kernels().tally(weights, uniforms, self._term_masks, drawn, means)
        means /= shots
        means[np.isnan(totals[:, 0])] = np.nan


def _rows_per_call(plan: Plan, wanted: int) -> int:
    """A usual batch stays in one call unless that would take long, and threads always get rows."""
    return max(32, min(max(wanted, 256), _CHUNK_CYCLES // (plan.cycles + 1)))


def _checked(array: Floats, rows: int, columns: int) -> Floats:
    """The kernel reads raw memory, so a wrong shape must stop here."""
    if array.shape != (rows, columns):
        raise ValueError(f"Expected an array of shape {(rows, columns)}, not {array.shape}.")
    return np.ascontiguousarray(array, np.float64)
