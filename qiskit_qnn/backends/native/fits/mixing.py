"""From features and weights to angles, and the chain rule back, on vectors of four rows."""

from qiskit_qnn.backends.native.fits.records import CircuitTables, SharedArrays
from qiskit_qnn.backends.native.jit import borrowing
from qiskit_qnn.backends.native.pointers import Pointer, advance, pointer_to
from qiskit_qnn.backends.native.tables import LANES
from qiskit_qnn.backends.native.vectors import as_vectors, lane, splat


@borrowing
def weigh_products(circuit: CircuitTables, shared: SharedArrays) -> None:
    """Multiply each product's coefficient by its weight, once for all rows."""
    point = pointer_to(shared.point)
    for k in range(len(shared.factors)):
        shared.factors[k] = circuit.coefficients[k] * point[circuit.weight_of[k]]


@borrowing
def mix(
    starts: Pointer,
    feature_of: Pointer,
    factors: Pointer,
    features: Pointer,
    n_slots: int,
    angles: Pointer,
) -> None:
    """Write the (4, slots) ``angles`` of one group of rows."""
    for slot in range(n_slots):
        k, end = starts[slot], starts[slot + 1]
        total = splat(0.0)
        if k + 4 <= end:
            # Four sums take turns, so that none waits for its last addition.
            second = third = fourth = total
            while k + 4 <= end:
                total = total + factors[k] * features[feature_of[k]]
                second = second + factors[k + 1] * features[feature_of[k + 1]]
                third = third + factors[k + 2] * features[feature_of[k + 2]]
                fourth = fourth + factors[k + 3] * features[feature_of[k + 3]]
                k += 4
            total = (total + second) + (third + fourth)
        while k < end:
            total = total + factors[k] * features[feature_of[k]]
            k += 1
        for row in range(LANES):
            angles[row * n_slots + slot] = lane(total, row)


@borrowing
def add_circuit_gradient(
    circuit: CircuitTables, shared: SharedArrays, n_rows: int, n_columns: int
) -> None:
    """Add the derivatives by the circuit's weights to ``shared.gradient``.

    Rows are summed in their order, so that it doesn't matter which thread measured which.
    """
    features, d_angles = pointer_to(shared.features), pointer_to(shared.d_angles)
    gradient, no_weight = pointer_to(shared.gradient), len(shared.gradient) - 1
    n_slots, n_groups = len(circuit.starts) - 1, (n_rows + LANES - 1) // LANES
    weight_of, feature_of = pointer_to(circuit.weight_of), pointer_to(circuit.feature_of)
    coefficients = pointer_to(circuit.coefficients)
    for slot in range(n_slots):
        by_angle = advance(as_vectors(d_angles), slot)
        for k in range(circuit.starts[slot], circuit.starts[slot + 1]):
            if weight_of[k] != no_weight:
                feature, total = advance(as_vectors(features), feature_of[k]), splat(0.0)
                for group in range(n_groups):
                    total = total + by_angle[group * n_slots] * feature[group * n_columns]
                summed = (lane(total, 0) + lane(total, 1)) + (lane(total, 2) + lane(total, 3))
                gradient[weight_of[k]] += coefficients[k] * summed
