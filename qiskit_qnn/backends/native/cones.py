"""Simulating a wide program as the light cones of its terms.

Cones with the same gates, as along a chain, differ only in their angles. So they are more rows of
one small program, and a call takes a few trips to the kernel however wide the circuit is.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native import simulator
from qiskit_qnn.backends.native.bits import Span
from qiskit_qnn.backends.native.frame import fuse
from qiskit_qnn.backends.native.plan import make_plan
from qiskit_qnn.circuits.cones import Part, split_by_cones
from qiskit_qnn.circuits.program import Program

AMPLITUDE_BYTES = 16
# Up to this width, sharing the sines and cosines of two cones pays for their larger state.
_MERGED_QUBITS = 6
# Copying an angle to a cone and its derivative back, in the units of ``Plan.cycles``.
_CYCLES_PER_ANGLE = 3


@lru_cache(maxsize=256)
def state_bits(program: Program) -> int:
    """The simulator holds 2 to this power of the program's amplitudes. The rest are always 0."""
    gates, terms = fuse(program)
    return len(Span(operation.pauli.flips for operation in gates + terms))


@lru_cache(maxsize=16)
def cone_programs(program: Program) -> dict[Program, list[Part]]:
    """The distinct programs of the cones, each with the parts that it stands for."""
    alike = defaultdict(list)
    for part in split_by_cones(program, _MERGED_QUBITS):
        alike[part.program].append(part)
    return dict(alike)


class _AlikeCones:
    """Cones with one program. ``slots`` and ``terms`` list those of one cone after another."""

    def __init__(self, parts: Sequence[Part], threads: int | None, kept_bytes: int) -> None:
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
        """Fill in these terms' values. The function returned gives derivatives by ``slots``."""
        n_terms, differentiated = len(self._program.terms), gradient_rows * self._count
        own = angles.take(self.slots, axis=1)
        own = own.reshape(len(angles) * self._count, self._program.n_slots)
        results, kept = self._simulator.forward(own, n_terms, min(differentiated, self._most_kept))
        values[:, self.terms] = results.reshape(len(angles), len(self.terms))

        def pullback(cotangent: Floats) -> Floats:
            own_cotangent = cotangent.take(self.terms, axis=1).reshape(differentiated, n_terms)
            d_own = self._simulator.backward(own[:differentiated], own_cotangent, kept)
            return d_own.reshape(gradient_rows, len(self.slots))

        return pullback


class ConeSimulator:
    """Values and adjoint gradients, cone by cone. ``cycles`` is as in ``Plan``."""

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
        pullbacks = [cones.run_into(values, angles, gradient_rows) for cones in self._cones]

        def pullback(cotangent: Floats) -> Floats:
            by_cone = np.concatenate([own(cotangent).T for own in pullbacks])
            return np.ascontiguousarray((self._sums @ by_cone).T)

        return values, pullback
