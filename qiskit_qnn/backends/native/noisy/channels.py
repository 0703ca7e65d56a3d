"""Splitting a noise channel into what it usually does and a rare quantum jump.

A channel is written as a unitary, followed with a fixed chance by another channel: the jump.
That chance doesn't depend on the state, even for relaxation. So where a shot's jumps fall is
drawn before anything is simulated, and all the shots without one share a single evolution.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import polar
from scipy.sparse.csgraph import connected_components

from qiskit_qnn.circuits.program import Channel

Matrix = NDArray[np.complex128]

_ROUNDING = 1e-13


class Unravelled(NamedTuple):
    """A channel as its ``usual`` unitary, followed with a fixed ``chance`` by a quantum jump.

    ``usual`` is None for the identity. ``jumps`` holds Kraus operators, the likeliest first.
    """

    usual: Matrix | None
    chance: float
    jumps: Matrix


def unravel(channel: Channel) -> Unravelled:
    """Split a channel into its usual unitary and its jumps."""
    return _unravel(np.asarray(channel.superop, complex).tobytes(), 2 ** len(channel.qubits))


@lru_cache(maxsize=4096)
def _unravel(superop: bytes, size: int) -> Unravelled:
    # The Choi matrix: the sum of |K⟩⟨K| over the Kraus operators K, each flattened by rows.
    by_index = np.frombuffer(superop, complex).reshape(size, size, size, size)
    choi = by_index.transpose(1, 3, 0, 2).reshape(size**2, size**2)
    weights, operators = _spectrum(choi)

    def share_of(unitary: Matrix) -> float:
        """The most of this unitary that can be taken out of the channel, leaving a channel."""
        overlaps = operators.conj() @ unitary.ravel()
        if np.linalg.norm(overlaps @ operators - unitary.ravel()) > 1e-10:
            return 0.0
        return float(1 / (np.abs(overlaps) ** 2 / weights).sum())

    identity, nearest = np.eye(size, dtype=complex), polar(operators[0].reshape(size, size))[0]
    is_coherent = share_of(nearest) > share_of(identity) + 1e-9
    usual = nearest if is_coherent else identity
    share = share_of(usual)
    weights, operators = _spectrum(choi - share * np.outer(usual, usual.conj()))
    chance = float(weights.sum() / size)
    jumps = (np.sqrt(weights / (chance or 1))[:, None] * operators).reshape(-1, size, size)
    return Unravelled(usual if is_coherent else None, min(chance, 1.0), jumps @ usual.conj().T)


def _spectrum(choi: Matrix) -> tuple[NDArray[np.float64], Matrix]:
    """The eigenvalues that aren't zero, the largest first, and their vectors as rows."""
    # Block by block, so that the operators of common noise stay sparse where eigenvalues repeat.
    n_blocks, block_of = connected_components(np.abs(choi) > _ROUNDING / 100)
    weights, vectors = np.zeros(len(choi)), np.zeros(choi.shape, complex)
    for block in range(n_blocks):
        own = np.flatnonzero(block_of == block)
        weights[own], vectors[np.ix_(own, own)] = np.linalg.eigh(choi[np.ix_(own, own)])
    kept = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights > _ROUNDING)]
    return weights[kept], vectors.T[kept]
