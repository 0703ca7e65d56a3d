"""Describing circuits, observables and noise models. Loaded only once Qiskit itself is."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.parametertable import ParameterView
from qiskit.quantum_info import Pauli, PauliList, SparseObservable, SparsePauliOp

from qiskit_qnn.circuits.amplitudes import with_preparations_as_gates
from qiskit_qnn.circuits.decomposition import circuit_digest
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import CircuitError
from qiskit_qnn.runs.identity import describe, full_name, hashed, short_hash, unidentified


def describe_qiskit_object(value: Any) -> Any:
    """Give plain data for one of Qiskit's objects, and a token for anything else."""
    if isinstance(value, QuantumCircuit):
        return _circuit(value)
    if isinstance(value, Parameter):
        return f"<parameter {value.name}>"
    if isinstance(value, ParameterVector | ParameterView | PauliList):
        return describe(list(value))
    if isinstance(value, Pauli | SparsePauliOp | SparseObservable):
        terms = describe(as_operators(value)[0].to_list())
        is_plain_label = len(terms) == 1 and terms[0][1] == 1
        return terms[0][0] if is_plain_label else {"<paulis>": terms}
    noise = sys.modules.get("qiskit_aer.noise")
    if noise and isinstance(value, noise.NoiseModel):
        return _noise_model(value)
    return unidentified(value)


def _circuit(circuit: QuantumCircuit) -> str:
    try:
        unitary = circuit_digest(circuit)
    except CircuitError:
        return unidentified(circuit)
    # Weights go by the parameters' order, and features by their place in a vector. A parameter
    # that no gate uses still takes up a place.
    parameters = [
        [parameter.name, len(getattr(parameter, "vector", ()))] for parameter in circuit.parameters
    ]
    instructions = list(
        _instructions(with_preparations_as_gates(circuit)[0], range(circuit.num_qubits))
    )
    return hashed("circuit", [unitary, parameters, instructions])


def _instructions(circuit: QuantumCircuit, wires: Sequence[int]) -> Iterator[list[Any]]:
    """List the gates as written, with barriers and delays: under noise, these matter too."""
    for instruction in circuit.data:
        qubits = [wires[circuit.find_bit(qubit).index] for qubit in instruction.qubits]
        operation = instruction.operation
        if instruction.is_standard_gate():
            yield [instruction.name, qubits]
        elif (definition := getattr(operation, "definition", None)) is not None:
            yield from _instructions(definition, qubits)
        elif instruction.name == "delay":
            yield ["delay", qubits, str(operation.duration), operation.unit]
        else:
            yield [instruction.name, qubits]


def _noise_model(model: Any) -> str:
    # Aer gives each error a random id, and lists them in the order in which they were added.
    errors = [describe({**error, "id": None}) for error in model.to_dict()["errors"]]
    passes = [_noise_pass(noise_pass) for noise_pass in model._custom_noise_passes]
    return hashed(
        "noise model", [sorted(errors, key=short_hash), sorted(model.basis_gates), passes]
    )


def _noise_pass(noise_pass: Any) -> Any:
    """Describe the pass in which a device's model keeps its delay noise. ``to_dict`` omits it."""
    from qiskit_aer.noise import RelaxationNoisePass

    if type(noise_pass) is not RelaxationNoisePass:
        return unidentified(noise_pass)
    gates = [full_name(gate) for gate in noise_pass._ops]
    return describe([noise_pass._t1s, noise_pass._t2s, noise_pass._p1s, noise_pass._dt, gates])
