"""The slow, obvious way to find the slots in each term's light cone."""

import numpy as np

from qiskit_qnn.circuits.cones import seen_by
from qiskit_qnn.circuits.program import Rotation


def reach(program):
    """(slots, terms): False where the derivative of the term by the slot is always zero."""
    reaches = np.zeros((program.n_slots, len(program.terms)), dtype=bool)
    for column, term in enumerate(program.terms):
        seen = seen_by([term], program.n_qubits, program.gates)
        reaches[[gate.slot for gate in seen if isinstance(gate, Rotation)], column] = True
    return reaches
