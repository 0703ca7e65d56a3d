"""The Fubini–Study metric of a circuit's state: how far a change of the weights moves that state.

    g[j, k] = Re(⟨∂ⱼψ|∂ₖψ⟩ - ⟨∂ⱼψ|ψ⟩⟨ψ|∂ₖψ⟩)

The state and its derivatives go through the gates together. The kernels can't do this, because
they drop each state's global phase.
"""

import math
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from qiskit.circuit.library import UGate
from qiskit.quantum_info import Pauli

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.memory import AMPLITUDE_BYTES, require_memory
from qiskit_qnn.backends.native.jit import DOUBLES, MATRIX, compiled_on_use
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.program import Entangler, Gate, Rotation

_NO_SLOT = -1


class Metric:
    """Computes the metric over a lowered circuit's weights, with every gate of the circuit."""

    def __init__(self, lowered: Lowered) -> None:
        self._angle_map, self._program = lowered.whole.angles, lowered.whole.program
        n_qubits, n_weights = self._program.n_qubits, self._angle_map.n_weights
        self._slots = np.array(self._program.trainable, np.intp)
        # Derivatives are taken by the weights or by the angles, whichever are fewer.
        self._n_derivatives = min(n_weights, len(self._slots))
        needed = (1 + self._n_derivatives) * AMPLITUDE_BYTES << n_qubits
        cause = "The metric needs the whole state, and its derivative by each weight."
        require_memory(needed, n_qubits, "exact", cause)
        self._places, self._matrices = _tables(self._program.gates)
        #: Roughly the processor cycles that one row takes.
        self.cycles = (len(self._places) * self._n_derivatives << n_qubits) + n_weights**2

    def __call__(self, features: Floats, weights: Floats, shares: Floats) -> Floats:
        """Average the (weights, weights) metric over the rows, each with its share."""
        n_weights, program = self._angle_map.n_weights, self._program
        units = np.zeros((len(self._slots), self._angle_map.n_slots))
        units[np.arange(len(units)), self._slots] = 1.0
        total = np.zeros((n_weights, n_weights))
        for row, share in zip(features, shares / shares.sum(), strict=True):
            trace = self._angle_map(row[None], weights)
            slopes = self._angle_map.weight_gradient_by_row(trace, units)
            by_weights = self._n_derivatives == n_weights
            directions = np.zeros((program.n_slots, self._n_derivatives))
            directions[self._slots] = slopes if by_weights else np.eye(len(slopes))
            metric = self._along(trace.angles, directions)
            total += share * (metric if by_weights else slopes.T @ metric @ slopes)
        return total

    def _along(self, angles: Floats, directions: Floats) -> Floats:
        """The metric at one row of angles, along the columns of (slots, directions)."""
        first = self._program.first_states(angles)[0]
        # An amplitude has a real and an imaginary row. Column 0 is ψ, and its derivatives follow.
        states = np.zeros((2 << self._program.n_qubits, 1 + directions.shape[1]))
        states[: 2 * len(first), 0] = np.ascontiguousarray(first).view(float)
        _apply_gates.compiled(self._places, self._matrices, angles[0].copy(), directions, states)
        phases = states[0::2, 0] @ states[1::2] - states[1::2, 0] @ states[0::2]  # Im⟨ψ|∂ψ⟩
        metric: Floats = (states.T @ states - np.outer(phases, phases))[1:, 1:]
        return metric


@lru_cache(maxsize=4)
def _tables(gates: tuple[Gate, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    entries = [_entry(gate) for gate in gates]
    places = np.array([place for place, _ in entries], np.int64).reshape(-1, 3)
    return places, np.array([matrix for _, matrix in entries], complex).reshape(-1, 4)


def _entry(gate: Gate) -> tuple[tuple[int, int, int], Any]:
    """A gate's target bit, control bit and slot, and its matrix or that of its axis."""
    if isinstance(gate, Entangler):
        pauli = Pauli(gate.name[1].upper())
        return (1 << gate.target, 1 << gate.control, _NO_SLOT), pauli.to_matrix()
    if isinstance(gate, Rotation):
        return (1 << gate.qubit, 0, gate.slot), Pauli(gate.axis.upper()).to_matrix()
    return (1 << gate.qubit, 0, _NO_SLOT), UGate(gate.theta, gate.phi, gate.lam).to_matrix()


@compiled_on_use(numba.int64[:, ::1], numba.complex128[:, ::1], DOUBLES, MATRIX, MATRIX)
def _apply_gates(
    places: NDArray[Any], matrices: NDArray[Any], angles: Floats, directions: Floats, states: Floats
) -> None:
    """Apply the gates to all the columns. A rotation about P then adds -iPψ/2 to a derivative."""
    n_live = 1  # The columns after these are still zero.
    for gate in range(len(places)):
        target, control, slot = places[gate]
        p, q, r, s = a, b, c, d = matrices[gate]
        if slot != _NO_SLOT:
            cos, sin = math.cos(angles[slot] / 2), -1j * math.sin(angles[slot] / 2)
            a, b, c, d = cos + sin * p, sin * q, sin * r, cos + sin * s
        for low in range(len(states) // 2):
            if low & target or low & control != control:
                continue
            x_re, x_im = states[2 * low], states[2 * low + 1]
            y_re, y_im = states[2 * (low + target)], states[2 * (low + target) + 1]
            for k in range(n_live):
                x, y = complex(x_re[k], x_im[k]), complex(y_re[k], y_im[k])
                x, y = a * x + b * y, c * x + d * y
                x_re[k], x_im[k], y_re[k], y_im[k] = x.real, x.imag, y.real, y.imag
        if slot == _NO_SLOT:
            continue
        for k in range(1, states.shape[1]):
            if directions[slot, k - 1] == 0:
                continue
            n_live, factor = max(n_live, k + 1), -0.5j * directions[slot, k - 1]
            for i in range(0, len(states), 2):
                j = i ^ 2 * target
                same, flipped = (p, q) if i < j else (s, r)
                turned = same * complex(states[i, 0], states[i + 1, 0])
                turned += flipped * complex(states[j, 0], states[j + 1, 0])
                states[i, k] += (factor * turned).real
                states[i + 1, k] += (factor * turned).imag
