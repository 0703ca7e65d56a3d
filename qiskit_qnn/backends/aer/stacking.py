"""Running several rows in one of Aer's experiments, one after another.

On a few qubits, Aer takes longer to set an experiment up and report it than to simulate it.
"""

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.aer.templates import AerTemplate

# Aer reads the whole stacked circuit in Python at every call, so that must stay short.
_MOST_ROWS, _MOST_OPERATIONS = 16, 1024
# On a larger state, the gates take most of the time.
_MOST_AMPLITUDES = 1024


def stack_height(circuit: QuantumCircuit, is_density: bool) -> int:
    """Choose how many rows of a circuit to run in one experiment."""
    if (4 if is_density else 2) ** circuit.num_qubits > _MOST_AMPLITUDES:
        return 1
    return max(1, min(_MOST_ROWS, _MOST_OPERATIONS // max(1, len(circuit))))


def stacked(
    template: AerTemplate, measured: tuple[int, ...], height: int, is_density: bool
) -> AerTemplate:
    """Repeat a circuit, each time from |0…0⟩ and with parameters of its own.

    Copy k saves its probabilities under the label ``str(k)``. The new template's ``values`` gives
    a column for every ``height`` rows, and fills the last one up by repeating rows.
    """
    circuit, parameters = QuantumCircuit(template.circuit.num_qubits), list[Parameter]()
    for copy in range(height):
        if copy:
            zero = np.eye(1, 2**circuit.num_qubits)[0]
            if is_density:
                circuit.set_density_matrix(np.diag(zero))
            else:
                circuit.set_statevector(zero)
        own = {old: Parameter(f"{old.name}_{copy}") for old in template.parameters}
        circuit.compose(template.circuit.assign_parameters(own), inplace=True)
        circuit.save_probabilities(measured, label=str(copy))
        parameters += own.values()

    def values(angles: Floats) -> Floats:
        n_stacks = -(-len(angles) // height)
        by_row = template.values(angles).T
        return np.resize(by_row, (n_stacks, len(parameters))).T

    return AerTemplate(circuit, parameters, values)
