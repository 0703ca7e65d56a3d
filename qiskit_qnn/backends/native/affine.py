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


@compiled_on_use(READ_ONLY_MATRIX, numba.float64, numba.float64, MATRIX, borrows=True)
def to_scales(vectors: Floats, least_norm: float, most_norm: float, scales: Floats) -> bool:
    """Fill a column with 1 / length² of each vector, and say whether all lengths are in range."""
    size = vectors.shape[1]
    for row in range(len(vectors)):
        vector, squares = advance(pointer_to(vectors), row * size), splat(0.0)
        for i in range(0, size, LANES):
            numbers = gather(advance(vector, i), (0, 1, 2, 3))
            squares = squares + numbers * numbers
        square = lane(squares, 0) + lane(squares, 1) + lane(squares, 2) + lane(squares, 3)
        if not least_norm < math.sqrt(square) < most_norm:
            return False
        scales[row, 0] = 1 / square
    return True
