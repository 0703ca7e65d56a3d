"""The one circuit that Aer is given for a program, with a plain parameter in every place.

Aer binds plain parameters in C++, but expressions one by one in Python.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterExpression
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit_aer.noise import NoiseModel

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation


@dataclass(frozen=True)
class Template:
    """``values`` takes (rows, slots) angles to (parameters, rows). ``measured`` is as placed."""

    circuit: QuantumCircuit
    parameters: list[Parameter]
    values: Callable[[Floats], Floats]
    measured: list[int]


def fused(program: Program) -> Template:
    """Each run of one-qubit gates on a wire as a single ``u``."""
    circuit = QuantumCircuit(program.n_qubits)
    parameters: list[Parameter] = []
    runs: list[list[Rotation | Fixed]] = []
    open_runs: dict[int, list[Rotation | Fixed]] = {}
    for gate in program.gates:
        if isinstance(gate, Entangler):
            getattr(circuit, gate.name)(gate.control, gate.target)
            open_runs.pop(gate.control, None)
            open_runs.pop(gate.target, None)
            continue
        if gate.qubit not in open_runs:
            runs.append(open_runs.setdefault(gate.qubit, []))
            parameters += [Parameter(f"p{len(parameters) + k}") for k in range(3)]
            circuit.u(*parameters[-3:], gate.qubit)
        open_runs[gate.qubit].append(gate)

    def values(angles: Floats) -> Floats:
        cosines, sines = np.cos(angles.T / 2), np.sin(angles.T / 2)
        euler = [_euler_angles(run, cosines, sines) for run in runs]
        return np.reshape(euler, (len(parameters), len(angles)))

    return Template(circuit, parameters, values, list(program.measured))


def _euler_angles(run: list[Rotation | Fixed], cosines: Floats, sines: Floats) -> list[Floats]:
    # A matrix of SU(2) is fixed by its first column: (a, b) for the run, (c, d) for a gate.
    a, b = np.ones(cosines.shape[1], dtype=complex), np.zeros(cosines.shape[1], dtype=complex)
    for gate in run:
        if isinstance(gate, Fixed):
            c = np.cos(gate.theta / 2) * np.exp(-0.5j * (gate.phi + gate.lam))
            d = np.sin(gate.theta / 2) * np.exp(0.5j * (gate.phi - gate.lam))
        elif gate.axis == "z":
            c, d = cosines[gate.slot] - 1j * sines[gate.slot], 0.0
        else:
            c, d = cosines[gate.slot], sines[gate.slot] * (1 if gate.axis == "y" else -1j)
        a, b = c * a - np.conj(d) * b, d * a + np.conj(c) * b
    phase_a, phase_b = np.angle(a), np.angle(b)
    return [2 * np.arctan2(abs(b), abs(a)), phase_b - phase_a, -phase_a - phase_b]


def in_noisy_gates(program: Program, noise: NoiseModel) -> Template:
    """In the gates and on the qubits that a user's noise model is written for."""
    logical, slots = program.to_circuit()
    wires = program.wires or range(program.n_qubits)
    placed = QuantumCircuit(max(wires) + 1).compose(logical, list(wires))
    translated = transpile(placed, basis_gates=_standard(noise.basis_gates), optimization_level=0)
    translated.global_phase = 0

    circuit = translated.copy_empty_like()
    parameters: list[Parameter] = []
    expressions: list[ParameterExpression] = []
    for instruction in translated.data:
        operation = instruction.operation
        if instruction.is_parameterized():
            operation = operation.copy()
            for index, value in enumerate(operation.params):
                if isinstance(value, ParameterExpression):
                    expressions.append(value)
                    parameters.append(Parameter(f"p{len(parameters)}"))
                    operation.params[index] = parameters[-1]
        circuit.append(operation, instruction.qubits)
    to_values = AngleMap(expressions, list(slots), [])
    return Template(
        circuit,
        parameters,
        lambda angles: to_values(angles, np.zeros(0)).angles.T,
        [wires[qubit] for qubit in program.measured],
    )


def _standard(names: list[str]) -> list[str]:
    # Aer leaves the parameters of these unbound, without a word.
    unbindable = {"crx", "cry", "crz", "cp"}
    return [name for name in names if name in get_standard_gate_name_mapping().keys() - unbindable]
