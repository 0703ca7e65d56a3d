"""Zero-noise extrapolation: amplifying a circuit's two-qubit noise, and fitting it away.

The folding pass that IBM's client uses puts no barrier between the repeats, which a compiler
would cancel, and its fits take one value at a time. Hence these two short functions.
"""

from collections.abc import Sequence

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.arrays import Floats


def fold(circuit: QuantumCircuit, factor: float) -> tuple[QuantumCircuit, float]:
    """Repeat CZ and CX gates, in pairs that cancel, until there are ``factor`` times as many.

    Returns the circuit and the factor that it has, which is the nearest that whole gates allow.
    """
    places = [at for at, step in enumerate(circuit.data) if step.name in ("cz", "cx")]
    n_pairs = int((factor - 1) / 2 * len(places) + 0.5)
    if not n_pairs:
        return circuit, 1.0
    pairs = np.diff(np.linspace(0, n_pairs, len(places) + 1).round()).astype(int)
    pairs_at = dict(zip(places, pairs, strict=True))
    folded = circuit.copy_empty_like()
    for at, step in enumerate(circuit.data):
        folded.append(step)
        for _ in range(2 * pairs_at.get(at, 0)):
            folded.barrier(*step.qubits)
            folded.append(step)
    return folded, 1 + 2 * n_pairs / len(places)


def weights_at_zero(factors: Sequence[float]) -> Floats:
    """Give the weights that extrapolate values at these factors to 0, by a least-squares line.

    They don't depend on the values, so shot noise adds no bias to an output or a gradient.

    >>> weights_at_zero([1, 3]).round(6).tolist()
    [1.5, -0.5]
    """
    if len(factors) == 1:
        return np.ones(1)
    return np.asarray(np.linalg.pinv(np.vander(factors, 2))[-1], dtype=float)
