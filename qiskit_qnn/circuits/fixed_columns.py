"""Angles as plain sums of products, over columns that are computed once for all of training."""

from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.circuits.angles import AngleMap

# The most numbers that are computed for all rows at once.
_MOST_NUMBERS = 1 << 23


class Products(NamedTuple):
    """Product k adds ``coefficients[k]`` × a column × a weight to a slot's angle."""

    #: (rows, columns): the features, and then any nonlinear functions of them.
    columns: Floats
    #: Each product's slot, column and weight, in the order of the slots. An absent factor is -1.
    places: Ints
    coefficients: Floats


def as_products(angle_map: AngleMap, features: Floats) -> Products | None:
    """Write the angles of these rows as sums of products.

    The result is None if an angle is nonlinear in a weight, or the columns would take much memory.
    """
    if angle_map.affine_terms is not None:
        return Products(features, *angle_map.affine_terms)
    constants = angle_map._constants
    if angle_map._weights_on_tape or len(features) * sum(constants.shape) > _MOST_NUMBERS:
        return None
    columns, slots = np.nonzero(constants)
    unweighted = np.column_stack([slots, columns - 1, np.full_like(slots, -1)])
    weighted = np.column_stack([angle_map._slot, angle_map._column - 1, angle_map._weight])
    places = np.concatenate([unweighted, weighted])
    coefficients = np.concatenate([constants[columns, slots], angle_map._coefficient])
    order = np.argsort(places[:, 0], kind="stable")
    trace = angle_map(features, np.zeros(angle_map.n_weights))
    return Products(trace.columns[:, 1:], places[order], coefficients[order])
