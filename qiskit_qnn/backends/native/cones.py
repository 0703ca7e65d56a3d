"""Simulating a wide program as the light cones of its terms.

Cones with the same gates, as along a chain, differ only in their angles. So they are more rows of
one small program, and a call takes a few runs of the kernel however wide the circuit is.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native import simulator
from qiskit_qnn.backends.native.bits import Span
from qiskit_qnn.backends.native.compiled import kernels
from qiskit_qnn.backends.native.frame import fuse
from qiskit_qnn.backends.native.plan import make_plan
from qiskit_qnn.backends.protocol import Shortcut
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.cones import ConeProgram, split_by_cones
from qiskit_qnn.circuits.program import Program

AMPLITUDE_BYTES = 16
# Up to this width, sharing the sines and cosines of two cones pays for their larger state.
_MERGED_QUBITS = 6
# Copying an angle to a cone and its derivative back, in the units of ``KernelPlan.cycles``.
_CYCLES_PER_ANGLE = 3
# With more products than this in an average angle, a matrix is the faster way to make the angles.
_SPARSE_TERMS_PER_SLOT = 4


@lru_cache(maxsize=256)
def state_bits(program: Program) -> int:
    """The base-2 logarithm of how many amplitudes the simulator holds. The rest are always 0."""
    gates, terms = fuse(program)
    return len(Span(operation.pauli.flips for operation in gates + terms))


@lru_cache(maxsize=16)
def cone_programs(program: Program) -> dict[Program, list[ConeProgram]]:
    """The distinct programs of the cones, each with the parts that it stands for."""
    alike = defaultdict(list)
    for part in split_by_cones(program, _MERGED_QUBITS):
        alike[part.program].append(part)
    return dict(alike)


class _AlikeCones:
    """Simulates cones that have the same program, as more rows of that program.

    ``slots`` and ``terms`` list those of one cone after another.
    """

    def __init__(self, parts: Sequence[ConeProgram], threads: int | None, kept_bytes: int) -> None:
        self._program, self._count = parts[0].program, len(parts)
        self.slots = np.array([part.slots for part in parts], dtype=np.intp).ravel()
        self.terms = np.array([part.terms for part in parts]).ravel()
        plan = make_plan(self._program)
        self.cycles = len(parts) * plan.cycles + _CYCLES_PER_ANGLE * len(self.slots)
        self._simulator = simulator.Simulator(plan, threads)
        self._most_kept = kept_bytes // (AMPLITUDE_BYTES << state_bits(self._program))

    def run_into(
        self, values: Floats, angles: Floats, gradient_rows: int
    ) -> Callable[[Floats], Floats]:
        """Fill in these terms' values, from the angles in ``slots``, which must not change later.

        The function that is returned takes derivatives by all terms to those by ``slots``.
        """
        n_terms, differentiated = len(self._program.terms), gradient_rows * self._count
        own = angles.reshape(len(angles) * self._count, self._program.n_slots)
        results, kept = self._simulator.forward(own, n_terms, min(differentiated, self._most_kept))
        values[:, self.terms] = results.reshape(len(angles), len(self.terms))

        def pullback(cotangent: Floats) -> Floats:
            own_cotangent = cotangent.take(self.terms, axis=1).reshape(differentiated, n_terms)
            matters = own_cotangent.any(axis=1)
            if 2 * np.count_nonzero(matters) >= differentiated:
                d_own = self._simulator.backward(own[:differentiated], own_cotangent, kept)
            else:  # A Jacobian asks about one output at a time, and most cones don't hold it.
                d_own, rows = np.zeros((differentiated, own.shape[1])), np.flatnonzero(matters)
                d_own[rows] = self._simulator.backward(own[rows], own_cotangent[rows], kept[:0])
            return d_own.reshape(gradient_rows, len(self.slots))

        return pullback


class ConeSimulator:
    """Values and adjoint gradients, cone by cone. ``cycles`` is as in ``KernelPlan``."""

    def __init__(self, program: Program, threads: int | None) -> None:
        alike = cone_programs(program).values()
        bytes_per_cone = simulator.KEPT_BYTES // sum(map(len, alike))
        self._cones = [_AlikeCones(parts, threads, len(parts) * bytes_per_cone) for parts in alike]
        self.cycles = sum(cones.cycles for cones in self._cones)
        self._n_terms = len(program.terms)
        slots = np.concatenate([cones.slots for cones in self._cones])
        # A slot's derivative is the sum of those in all the cones that hold it.
        places = slots, np.arange(len(slots))
        self._sums = csr_array((np.ones(len(slots)), places), (program.n_slots, len(slots)))

    def run(self, angles: Floats, gradient_rows: int) -> tuple[Floats, Callable[[Floats], Floats]]:
        """The (rows, terms) values, and the pullback of the first ``gradient_rows``."""
        values = np.empty((len(angles), self._n_terms))
        pullbacks = [
            cones.run_into(values, angles.take(cones.slots, axis=1), gradient_rows)
            for cones in self._cones
        ]

        def pullback(cotangent: Floats) -> Floats:
            by_cone = np.concatenate([own(cotangent).T for own in pullbacks])
            return np.ascontiguousarray((self._sums @ by_cone).T)

        return values, pullback

    def shortcut(self, angle_map: AngleMap, most_rows: int) -> Shortcut | None:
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
        for cones in self._cones:
            own_slots, terms = terms_of_slot[cones.slots].nonzero()
            maps.append((np.column_stack([own_slots, places[terms, 1:]]), coefficients[terms]))

        def shortcut(
            features: Floats, weights: Floats
        ) -> tuple[Floats, Callable[[Floats], Floats]] | None:
            if not 0 < len(features) <= most_rows:
                return None
            features = features.astype(np.float64, order="C")
            values, pullbacks = np.empty((len(features), self._n_terms)), []
            for cones, own_map in zip(self._cones, maps, strict=True):
                angles = np.zeros((len(features), len(cones.slots)))
                if not kernels().to_angles(*own_map, features, weights, angles):
                    return None  # The usual path says what is wrong.
                pullbacks.append(cones.run_into(values, angles, len(features)))

            def pullback(cotangent: Floats) -> Floats:
                gradient = np.zeros(angle_map.n_weights)
                for own, own_map in zip(pullbacks, maps, strict=True):
                    kernels().to_gradient(*own_map, features, gradient, own(cotangent))
                return gradient

            return values, pullback

        return shortcut
