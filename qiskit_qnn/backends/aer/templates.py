"""The one circuit that Aer is given for a program, with a plain parameter in every place.

Aer binds plain parameters in C++, but expressions one by one in Python.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.folding import fold_run
from qiskit_qnn.circuits.program import Channel, Entangler, Fixed, Program, Rotation, qubits_of


@dataclass(frozen=True)
class AerTemplate:
    """A circuit for Aer. ``values`` takes (rows, slots) angles to its (parameters, rows)."""

    circuit: QuantumCircuit
    parameters: list[Parameter]
    values: Callable[[Floats], Floats]


def fused(program: Program) -> AerTemplate:
    """Write a program for Aer, with each run of one-qubit gates on a wire fused into one ``u``."""
    circuit = QuantumCircuit(program.n_qubits)
    parameters: list[Parameter] = []
    runs: list[list[Rotation | Fixed]] = []
    open_runs: dict[int, list[Rotation | Fixed]] = {}
    for gate in program.steps:
        if isinstance(gate, Entangler):
            getattr(circuit, gate.name)(gate.control, gate.target)
        elif isinstance(gate, Channel):
            circuit.append(gate.error.to_instruction(), gate.qubits)
        if not isinstance(gate, Rotation | Fixed):
            for qubit in qubits_of(gate):
                open_runs.pop(qubit, None)
            continue
        if gate.qubit not in open_runs:
            runs.append(open_runs.setdefault(gate.qubit, []))
            parameters += [Parameter(f"p{len(parameters) + k}") for k in range(3)]
            circuit.u(*parameters[-3:], gate.qubit)
        open_runs[gate.qubit].append(gate)

    def values(angles: Floats) -> Floats:
        folded = (fold_run(run, angles) for run in runs)
        euler = [(theta, b - a, -a - b) for theta, a, b in folded]
        return np.reshape(euler, (len(parameters), len(angles)))

    return AerTemplate(circuit, parameters, values)
