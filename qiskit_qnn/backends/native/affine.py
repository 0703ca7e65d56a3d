"""``AngleMap`` and its chain rule as compiled loops, for maps with nothing nonlinear in them.

They serve small calls, in which NumPy would take longer than the circuit does.
"""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.instructions import LANES, advance, gather, lane, pointer_to, splat
from qiskit_qnn.backends.native.jit import DOUBLES, MATRIX, READ_ONLY_MATRIX, compiled_on_use
from qiskit_qnn.circuits.loading import LEAST_NORM, MOST_NORM

_PLACES = numba.int64[:, ::1]


@compiled_on_use(_PLACES, DOUBLES, MATRIX, DOUBLES.copy(readonly=True), MATRIX, borrows=True)
def to_angles(
    places: NDArray[Any], coefficients: Floats, features: Floats, weights: Floats, rows: Floats
) -> bool:
    """Fill (rows, slots) angles, and say whether they are all finite.

    Term k adds its coefficient × a feature × a weight to a slot. ``places[k]`` holds the slot,
    the feature and the weight, with -1 for a factor that is absent.
    """
    total = 0.0
    for k in range(len(places)):
        slot, feature, weight = places[k, 0], places[k, 1], places[k, 2]
        factor = coefficients[k] if weight < 0 else coefficients[k] * weights[weight]
        if feature < 0:
            total += 0 * factor
            for row in range(len(rows)):
                rows[row, np.uint64(slot)] += factor
        else:
            for row in range(len(rows)):
                term = factor * features[row, feature]
                total += 0 * term
                rows[row, np.uint64(slot)] += term
    return not math.isnan(total)


@compiled_on_use(_PLACES, DOUBLES, MATRIX, DOUBLES, MATRIX, borrows=True)
def to_gradient(
    places: NDArray[Any], coefficients: Floats, features: Floats, gradient: Floats, rows: Floats
) -> None:
    """Add what (rows, slots) derivatives by the angles give the weights' ``gradient``."""
    for k in range(len(places)):
        slot, feature, weight = places[k, 0], places[k, 1], places[k, 2]
        if weight >= 0:
            total = 0.0
            for row in range(len(rows)):
                total += rows[row, np.uint64(slot)] * (1 if feature < 0 else features[row, feature])
            gradient[weight] += coefficients[k] * total


def load_states(vectors: NDArray[Any], rows: Floats) -> bool:
    """End each row with its vector at unit length, and say whether all lengths were ordinary."""
    parts = np.ascontiguousarray(vectors, complex).view(float)
    return bool(_write_normalised.compiled(parts, rows, LEAST_NORM, MOST_NORM))


@compiled_on_use(READ_ONLY_MATRIX, MATRIX, numba.float64, numba.float64, borrows=True)
def _write_normalised(vectors: Floats, rows: Floats, least_norm: float, most_norm: float) -> bool:
    size = vectors.shape[1]
    for row in range(len(rows)):
        vector, squares = advance(pointer_to(vectors), row * size), splat(0.0)
        for i in range(0, size, LANES):
            numbers = gather(advance(vector, i), (0, 1, 2, 3))
            squares = squares + numbers * numbers
        norm = math.sqrt(lane(squares, 0) + lane(squares, 1) + lane(squares, 2) + lane(squares, 3))
        if not least_norm < norm < most_norm:
            return False
        state, factor = advance(pointer_to(rows), (row + 1) * rows.shape[1] - size), 1 / norm
        for i in range(size):
            state[i] = factor * vector[i]
    return True
