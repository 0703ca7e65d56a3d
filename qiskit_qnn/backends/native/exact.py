"""Exact values and adjoint gradients, from the whole state or from the terms' light cones."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
from scipy.sparse import csr_array

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.memory import AMPLITUDE_BYTES
from qiskit_qnn.backends.native.affine import to_angles, to_gradient
from qiskit_qnn.backends.native.cpu.kernel import BACKWARD_COST, CpuKernel
from qiskit_qnn.backends.native.kernel import CALL_CYCLES, KEPT_BYTES, Kernel, checked
from qiskit_qnn.backends.native.threads import estimate_seconds
from qiskit_qnn.backends.protocol import Evaluation, Evaluator, Request, Shortcut, Usage
from qiskit_qnn.backends.shift import NUMBERS_PER_CALL
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.cones import ConeProgram, split_by_cones
from qiskit_qnn.circuits.program import Program

# A chunk's angles stay in the cache between the caller's work on them and ours.
_CHUNK_NUMBERS = 1 << 15
# Up to this width, sharing the sines and cosines of two cones pays for their larger state.
_MERGED_QUBITS = 6
# Copying an angle to a cone and its derivative back, in the units of ``Schedule.cycles``.
_CYCLES_PER_ANGLE = 3
# With more products than this in an average angle, a matrix is the faster way to make the angles.
_SPARSE_TERMS_PER_SLOT = 4


class _ExactEvaluator(Evaluator):
    """What both exact evaluators share: the size of a call, and its cost."""

    def __init__(self, program: Program, cycles: int, threads: int | None, cores: int) -> None:
        self.cycles, self._cores, self._threads = cycles, cores, threads if cores == 1 else 1
        self._n_slots, self._n_values = program.n_columns, program.n_values
        cached_rows = max(256, cores * _CHUNK_NUMBERS // (self._n_slots + self._n_values))
        self.chunk_rows = max(32, min(cached_rows, cores * CALL_CYCLES // (cycles + 1)))
        if program.bins:
            self.chunk_rows = max(1, min(self.chunk_rows, NUMBERS_PER_CALL // self._n_values))

    def estimate(self, requests: Sequence[Request]) -> Usage:
        return Usage(jobs=len(requests), circuits=sum(request.rows for request in requests))

    def simulation_seconds(self, usage: Usage) -> float:
        cycles = usage.circuits * (1 + BACKWARD_COST) * self.cycles
        return estimate_seconds(cycles / self._cores, usage.jobs, self._threads)


class AdjointEvaluator(_ExactEvaluator):
    """Simulates a program's whole state."""

    def __init__(
        self, program: Program, threads: int | None = None, kernel_type: type[Kernel] = CpuKernel
    ) -> None:
        self.kernel, self._trainable = kernel_type.of(program, threads), program.trainable
        super().__init__(program, self.kernel.schedule.cycles, threads, kernel_type.cores)

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        angles = checked(angles, request.rows, self._n_slots)
        # The pullback must outlive changes to the caller's angles, if they can be changed.
        differentiated = np.array(angles[: request.gradient_rows], copy=angles.flags.writeable)
        values, kept = self.kernel.forward(angles, len(differentiated))

        def pullback(cotangent: Floats) -> Floats:
            cotangent = checked(cotangent, len(differentiated), self._n_values)
            return self.kernel.backward(differentiated, cotangent, kept)

        jacobian = partial(self._jacobian, differentiated)
        return Evaluation(values, pullback, Usage(1, request.rows), jacobian=jacobian)

    def _jacobian(self, angles: Floats) -> Floats:
        """The Jacobian by parameter shift. Pullbacks would take a pass for each of many values."""
        jacobian = np.zeros((len(angles), self._n_values, self._n_slots))
        if self.kernel.schedule.differentiates_state:  # No shift gives those derivatives.
            for value, unit in enumerate(np.eye(self._n_values)):
                jacobian[:, value] = self.kernel.backward(angles, np.tile(unit, (len(angles), 1)))
            return jacobian
        for slot in self._trainable:
            shift = np.pi / 2 * (np.arange(self._n_slots) == slot)
            both = np.concatenate([angles + shift, angles - shift])
            up, down = np.split(self.kernel.forward(both)[0], 2)
            jacobian[..., slot] = (up - down) / 2
        return jacobian

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        return self.kernel.shortcut(angle_map)


class ConeEvaluator(_ExactEvaluator):
    """Simulates each light cone of a program's terms apart.

    Cones with the same gates, as along a chain, differ only in their angles. So they are more rows
    of one small program, and a call takes a few runs of the kernel however wide the circuit is.
    """

    def __init__(
        self, program: Program, threads: int | None = None, kernel_type: type[Kernel] = CpuKernel
    ) -> None:
        alike = cone_programs(program)
        kept_bytes = KEPT_BYTES // sum(map(len, alike.values()))
        self.cones = [
            AlikeCones(parts, kernel_type.of(cone, threads), kept_bytes)
            for cone, parts in alike.items()
        ]
        cycles = sum(cones.cycles for cones in self.cones)
        super().__init__(program, cycles, threads, kernel_type.cores)
        slots = np.concatenate([cones.slots for cones in self.cones])
        # A slot's derivative is the sum of those in all the cones that hold it.
        places = slots, np.arange(len(slots))
        self._sums = csr_array((np.ones(len(slots)), places), (program.n_slots, len(slots)))

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        angles, rows = checked(angles, request.rows, self._n_slots), request.gradient_rows
        values = np.empty((len(angles), self._n_values))
        pullbacks = [
            cones.run_into(values, angles.take(cones.slots, axis=1), rows) for cones in self.cones
        ]

        def pullback(cotangent: Floats) -> Floats:
            cotangent = checked(cotangent, rows, self._n_values)
            by_cone = np.concatenate([own(cotangent).T for own in pullbacks])
            return np.ascontiguousarray((self._sums @ by_cone).T)

        return Evaluation(values, pullback, Usage(1, request.rows))

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        """Make each cone's angles straight from the features and weights that they hold.

        ``AngleMap`` multiplies by a matrix of features × slots, which grows with the square of
        the width even where each angle holds one feature.
        """
        if angle_map.affine_terms is None:
            return None
        places, coefficients = angle_map.affine_terms
        if len(places) > _SPARSE_TERMS_PER_SLOT * angle_map.n_slots:
            return None
        indices = places[:, 0], np.arange(len(places))
        terms_of_slot = csr_array((np.ones(len(places)), indices), (angle_map.n_slots, len(places)))
        maps = []
        for cones in self.cones:
            own_slots, terms = terms_of_slot[cones.slots].nonzero()
            maps.append((np.column_stack([own_slots, places[terms, 1:]]), coefficients[terms]))

        def shortcut(
            features: Floats, weights: Floats
        ) -> tuple[Floats, Callable[[Floats], Floats]] | None:
            if not 0 < len(features) <= self.chunk_rows:
                return None
            features = features.astype(np.float64, order="C")
            values, pullbacks = np.empty((len(features), self._n_values)), []
            for cones, own_map in zip(self.cones, maps, strict=True):
                angles = np.zeros((len(features), len(cones.slots)))
                if not to_angles.compiled(*own_map, features, weights, angles):
                    return None  # The usual path says what is wrong.
                pullbacks.append(cones.run_into(values, angles, len(features)))

            def pullback(cotangent: Floats) -> Floats:
                gradient = np.zeros(angle_map.n_weights)
                for own, own_map in zip(pullbacks, maps, strict=True):
                    to_gradient.compiled(*own_map, features, gradient, own(cotangent))
                return gradient

            return values, pullback

        return shortcut


@lru_cache(maxsize=16)
def cone_programs(program: Program) -> dict[Program, list[ConeProgram]]:
    """The distinct programs of the cones, each with the parts that it stands for."""
    alike = defaultdict(list)
    for part in split_by_cones(program, _MERGED_QUBITS):
        alike[part.program].append(part)
    return dict(alike)


class AlikeCones:
    """Simulates cones that have the same program, as more rows of that program.

    ``slots`` and ``terms`` list those of one cone after another. ``kept_bytes`` is for each cone.
    """

    def __init__(self, parts: Sequence[ConeProgram], kernel: Kernel, kept_bytes: int) -> None:
        self._program, self.count, self.kernel = parts[0].program, len(parts), kernel
        self.slots = np.array([part.slots for part in parts], dtype=np.intp).ravel()
        self.terms = np.array([part.terms for part in parts]).ravel()
        self.cycles = len(parts) * kernel.schedule.cycles + _CYCLES_PER_ANGLE * len(self.slots)
        self._most_kept = len(parts) * kept_bytes // (AMPLITUDE_BYTES << kernel.schedule.n_bits)

    def run_into(
        self, values: Floats, angles: Floats, gradient_rows: int
    ) -> Callable[[Floats], Floats]:
        """Fill in these terms' values, from the angles in ``slots``, which must not change later.

        The function that is returned takes derivatives by all terms to those by ``slots``.
        """
        n_terms, differentiated = len(self._program.terms), gradient_rows * self.count
        own = angles.reshape(len(angles) * self.count, self._program.n_slots)
        results, kept = self.kernel.forward(own, min(differentiated, self._most_kept))
        values[:, self.terms] = results.reshape(len(angles), len(self.terms))

        def pullback(cotangent: Floats) -> Floats:
            own_cotangent = cotangent.take(self.terms, axis=1).reshape(differentiated, n_terms)
            matters = own_cotangent.any(axis=1)
            if 2 * np.count_nonzero(matters) >= differentiated:
                d_own = self.kernel.backward(own[:differentiated], own_cotangent, kept)
            else:  # A Jacobian asks about one output at a time, and most cones don't hold it.
                d_own, rows = np.zeros((differentiated, own.shape[1])), np.flatnonzero(matters)
                d_own[rows] = self.kernel.backward(own[rows], own_cotangent[rows])
            return d_own.reshape(gradient_rows, len(self.slots))

        return pullback
