"""A small step from features and weights to the gradient, in four compiled calls.

On the usual path, Python and NumPy take three times as long as such a step's arithmetic.
"""

from collections.abc import Callable

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.compiled import kernels
from qiskit_qnn.backends.native.simulator import Simulator
from qiskit_qnn.backends.protocol import Shortcut
from qiskit_qnn.circuits.angles import AngleMap

# Past this many products, BLAS makes up for its slow start.
_MOST_PRODUCTS = 1 << 13


def make_shortcut(simulator: Simulator, angle_map: AngleMap, n_terms: int) -> Shortcut | None:
    """Build the quick path for small batches, or give None if an angle isn't affine."""
    if angle_map.affine_terms is None:
        return None
    places, coefficients = angle_map.affine_terms
    most_rows = min(simulator.most_serial_rows, _MOST_PRODUCTS // max(1, len(places)))
    n_slots, n_weights = angle_map.n_slots, angle_map.n_weights

    def shortcut(
        features: Floats, weights: Floats
    ) -> tuple[Floats, Callable[[Floats], Floats]] | None:
        if not 0 < len(features) <= most_rows:
            return None
        compiled, features = kernels(), features.astype(np.float64, order="C")
        angles = np.zeros((len(features), n_slots))
        if not compiled.to_angles(places, coefficients, features, weights, angles):
            return None  # The usual path says what is wrong.
        values, backward = simulator.run_serially(angles, n_terms)

        def pullback(cotangent: Floats) -> Floats:
            gradient = np.zeros(n_weights)
            compiled.to_gradient(places, coefficients, features, gradient, backward(cotangent))
            return gradient

        return values, pullback

    return shortcut
