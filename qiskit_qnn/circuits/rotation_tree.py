"""Preparing a real vector as a state, by uniformly controlled RY gates (Möttönen et al., 2005).

Level k of the tree turns the k-th highest qubit, by one angle for each value of the k qubits above
it. That takes 2ᵏ plain RY gates with a CX after each, whose controls follow a Gray code. So n
qubits take 2ⁿ - 1 rotations, and the gates are the same for every vector.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from scipy.linalg import hadamard

from qiskit_qnn.arrays import Floats, Ints


def append_tree(circuit: QuantumCircuit, qubits: Sequence[int], angles: Sequence[Any]) -> None:
    """Append the tree's gates. The first of ``qubits`` is the lowest bit of an entry's index."""
    remaining = iter(angles)
    for level in range(len(qubits)):
        target, *controls = qubits[len(qubits) - 1 - level :]
        codes = _gray_codes(level)
        for changed in (codes ^ np.roll(codes, -1)).tolist():
            circuit.ry(next(remaining), target)
            if controls:
                circuit.cx(controls[changed.bit_length() - 1], target)


def tree_angles(vectors: Floats) -> Floats:
    """The gate angles, (…, 2ⁿ - 1), that prepare each of (…, 2ⁿ) vectors, normalised."""
    levels, _ = _branch_angles(vectors)
    return np.concatenate([angles @ _to_gates(k) for k, angles in enumerate(levels)], axis=-1)


def append_probes(circuit: QuantumCircuit, qubits: Sequence[int], probes: Sequence[Any]) -> None:
    """Gates that leave |0…0⟩ alone while the probes are 0. Each probe tilts it to one basis state.

    They go before the tree, to differentiate by the vector. The tree's own angles can't do that:
    where a vector has two zeros side by side, no small change of an angle reaches the second.
    """
    # The first gate of each level is a quarter turn, which makes the uniform superposition.
    firsts = {2**level - 1 for level in range(len(qubits))}
    angles = [probe + np.pi / 2 if gate in firsts else probe for gate, probe in enumerate(probes)]
    append_tree(circuit, qubits, angles)
    circuit.h(qubits)


def vector_gradient(vectors: Floats, d_probes: Floats) -> Floats:
    """The derivatives by the vectors' entries, from those by the probes."""
    levels, norms = _branch_angles(vectors)
    gradient = np.zeros(vectors.shape)
    # A probe of δ adds -δ/2 of its basis state, which the tree then carries to the vector's space.
    gradient[..., _probed_states(len(levels))] = -2 * d_probes / norms
    for level, angles in enumerate(levels):
        halves = gradient.reshape(*vectors.shape[:-1], 2**level, 2, -1)
        low, high = halves[..., 0, :], halves[..., 1, :]
        cos, sin = np.cos(angles / 2)[..., None], np.sin(angles / 2)[..., None]
        turned = np.stack([cos * low - sin * high, sin * low + cos * high], axis=-2)
        gradient = turned.reshape(vectors.shape)
    return gradient


def _branch_angles(vectors: Floats) -> tuple[list[Floats], Floats]:
    """Each level's angle for each value of its controls, and the vectors' norms.

    The last level sees the entries themselves, so it also gives them their signs.
    """
    levels: list[Floats] = []
    while vectors.shape[-1] > 1:
        low, high = vectors[..., 0::2], vectors[..., 1::2]
        levels.insert(0, 2 * np.arctan2(high, low))
        vectors = np.hypot(low, high)
    return levels, vectors


def _gray_codes(n_bits: int) -> Ints:
    numbers = np.arange(2**n_bits)
    codes: Ints = numbers ^ (numbers >> 1)
    return codes


@cache
def _to_gates(level: int) -> Floats:
    """The matrix from a level's angles by control value to those of its plain RY gates."""
    matrix: Floats = hadamard(2**level)[:, _gray_codes(level)] / 2**level
    return matrix


def _probed_states(n_qubits: int) -> Ints:
    """The basis state of each probe: its gate's target, and the controls that have flipped it."""
    return np.concatenate(
        [(2 * _gray_codes(level) + 1) << (n_qubits - 1 - level) for level in range(n_qubits)]
    )
