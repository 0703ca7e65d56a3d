"""A run of one-qubit gates as a single matrix of SU(2), for each row of angles."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.program import Fixed, Rotation

Amplitude = NDArray[np.complex128] | complex


def fold_run(
    gates: Iterable[Rotation | Fixed], angles: Floats, first_rz: Floats | None = None
) -> tuple[Floats, Floats, Floats]:
    """Multiply a run of gates, and return θ and the phases of the product's first column, (a, b).

    The product is ``u(θ, arg b - arg a, -arg a - arg b)``. ``first_rz`` comes before the gates.
    """
    a = np.exp(-0.5j * (np.zeros(len(angles)) if first_rz is None else first_rz))
    b = np.zeros_like(a)
    for gate in gates:
        c, d = _first_columns(gate, angles)
        a, b = c * a - np.conj(d) * b, d * a + np.conj(c) * b
    return 2 * np.arctan2(np.abs(b), np.abs(a)), np.angle(a), np.angle(b)


def first_column(gate: Fixed) -> tuple[complex, complex]:
    """Return the first column of the gate's matrix in SU(2), which fixes the second."""
    return (
        np.exp(-0.5j * (gate.phi + gate.lam)) * np.cos(gate.theta / 2),
        np.exp(0.5j * (gate.phi - gate.lam)) * np.sin(gate.theta / 2),
    )


def _first_columns(gate: Rotation | Fixed, angles: Floats) -> tuple[Amplitude, Amplitude]:
    if isinstance(gate, Fixed):
        return first_column(gate)
    half = angles[:, gate.slot] / 2
    if gate.axis == "z":
        return np.exp(-1j * half), 0j
    return np.cos(half) + 0j, np.sin(half) * (-1j if gate.axis == "x" else 1 + 0j)
