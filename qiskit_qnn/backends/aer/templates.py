"""The one circuit that Aer is given for a program, with a plain parameter in every place.

Aer binds plain parameters in C++, but expressions one by one in Python.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Gate, Parameter, ParameterExpression
from qiskit.circuit.library import RXGate, RYGate, RZGate, UGate, get_standard_gate_name_mapping
from qiskit.quantum_info.operators.predicates import matrix_equal
from qiskit.transpiler import TranspilerError
from qiskit_aer.noise import NoiseModel

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.folding import fold_run
from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.notices import notify

_GATES = get_standard_gate_name_mapping()
_CONSTANT = "x", "y", "z", "h", "s", "sdg", "t", "tdg", "sx", "sxdg"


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
        folded = (fold_run(run, angles) for run in runs)
        euler = [(theta, b - a, -a - b) for theta, a, b in folded]
        return np.reshape(euler, (len(parameters), len(angles)))

    return Template(circuit, parameters, values, list(program.measured))


def in_noisy_gates(program: Program, noise: NoiseModel) -> Template:
    """In the gates and on the qubits that a user's noise model is written for."""
    logical, slots = program.to_circuit()
    wires = program.wires or range(program.n_qubits)
    basis, placed = _standard(noise.basis_gates), QuantumCircuit(max(wires) + 1)
    for gate, instruction in zip(program.gates, logical.data, strict=True):
        qubits = [wires[logical.find_bit(qubit).index] for qubit in instruction.qubits]
        operation = _named(gate, noise) if isinstance(gate, Fixed) else instruction.operation
        placed.append(operation, qubits)
    try:
        translated = transpile(placed, basis_gates=basis, optimization_level=0)
    except TranspilerError as error:
        raise ConfigError(
            f"The circuit can't be written in the noise model's basis gates, {noise.basis_gates}. "
            "Add the missing ones, as with noise_model.add_basis_gates(['u', 'cx'])."
        ) from error
    _tell_of_unused_noise(noise, translated)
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


def _named(gate: Fixed, noise: NoiseModel) -> Gate:
    """The standard gate that a constant one is, if any, since errors go by a gate's name."""
    general = UGate(gate.theta, gate.phi, gate.lam)
    turns = [RXGate(gate.theta), RYGate(gate.theta), RZGate(gate.phi + gate.lam)]
    candidates = [*(_GATES[name] for name in _CONSTANT), *turns, general]
    matrix = general.to_matrix()
    equal = [
        candidate
        for candidate in candidates
        if matrix_equal(candidate.to_matrix(), matrix, ignore_phase=True, rtol=0, atol=1e-12)
    ]
    return next((c for c in equal if c.name in noise.basis_gates), equal[0])


def _tell_of_unused_noise(noise: NoiseModel, circuit: QuantumCircuit) -> None:
    unused = set(noise.noise_instructions) - {"cx", "cz", *circuit.count_ops()}
    names = sorted(name for name in unused if name in _GATES and _GATES[name].num_qubits > 1)
    if names and circuit.num_nonlocal_gates():
        notify(
            f"The noise model's errors on {', '.join(names)} don't apply: gates on several qubits "
            "are first written in cx and cz, so put their errors on those."
        )


def _standard(names: list[str]) -> list[str]:
    # Aer leaves the parameters of these unbound, without a word.
    unbindable = {"crx", "cry", "crz", "cp"}
    return [name for name in names if name in _GATES.keys() - unbindable]
