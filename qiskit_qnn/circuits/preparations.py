"""Turning the state preparations at the start of a circuit into ordinary gates.

A preparation is Qiskit's ``initialize``, or the instruction in Qiskit Machine Learning's
``raw_feature_vector``, whose amplitudes are parameters. Either resets its qubits first, which
changes nothing while they are still in |0⟩.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Instruction, Operation, Parameter, ParameterVector
from qiskit.circuit.library import Initialize, StatePreparation

from qiskit_qnn.circuits.rotation_tree import append_probes, append_tree, tree_angles
from qiskit_qnn.errors import CircuitError, DataError

# Known by its name, because a model file holds it as a plain ``Instruction``.
_AMPLITUDES = "ParameterizedInitialize"


class Loading(NamedTuple):
    """Amplitudes that hold parameters, and the new parameters of the gates that prepare them."""

    amplitudes: list[Any]
    angles: list[Parameter]
    #: Empty unless derivatives by the amplitudes are wanted. See ``append_probes``.
    probes: list[Parameter]


def amplitude_encoding(amplitudes: Sequence[Any]) -> Instruction:
    """The instruction that prepares these amplitudes, padded with zeros and normalised."""
    from qiskit_machine_learning.circuit.library.raw_feature_vector import ParameterizedInitialize

    padding = 2 ** qubits_for(len(amplitudes)) - len(amplitudes)
    return ParameterizedInitialize([*amplitudes, *[0.0] * padding])  # type: ignore[no-untyped-call]


def qubits_for(n_amplitudes: int) -> int:
    """How many qubits hold that many amplitudes."""
    return max(1, (n_amplitudes - 1).bit_length())


def is_amplitude_encoding(operation: Operation) -> bool:
    return bool(operation.name == _AMPLITUDES)


def is_preparation(operation: Operation) -> bool:
    return isinstance(operation, Initialize) or is_amplitude_encoding(operation)


def storable(preparation: Instruction) -> Instruction:
    """The preparation in a form that QPY can write: it asks an instruction for its definition."""
    if not is_amplitude_encoding(preparation):
        return preparation
    return Instruction(_AMPLITUDES, preparation.num_qubits, 0, preparation.params)


def preparations_in(circuit: QuantumCircuit) -> Iterator[Instruction]:
    """The circuit's preparations, those inside other instructions too."""
    for instruction in circuit.data:
        if not instruction.is_standard_gate():
            if is_preparation(instruction.operation):
                yield instruction.operation
            elif (inner := _subcircuit(instruction)) is not None:
                yield from preparations_in(inner)


def with_preparations_as_gates(
    circuit: QuantumCircuit, probes: bool = False
) -> tuple[QuantumCircuit, list[Loading]]:
    """The circuit with gates in place of its preparations, and what those gates' angles mean."""
    if next(preparations_in(circuit), None) is None:
        return circuit, []
    result = QuantumCircuit(circuit.qubits, circuit.clbits, name=circuit.name)
    loadings: list[Loading] = []
    touched: set[int] = set()
    for operation, qubits, clbits in _opened(circuit):
        if not is_preparation(operation):
            result.append(operation, qubits, clbits)
        elif touched.intersection(qubits):
            raise CircuitError(
                f"The circuit must be unitary, but holds {operation.name!r} after other gates on "
                "the same qubits, which it would reset. A state can be prepared only at the start."
            )
        elif isinstance(operation, Initialize):
            result.append(operation.definition.data[-1].operation, qubits)
        elif any(getattr(amplitude, "parameters", None) for amplitude in operation.params):
            loadings.append(_append_loading(result, qubits, operation, len(loadings), probes))
        else:
            _append_constant(result, qubits, [complex(value) for value in operation.params])
        if operation.name not in ("barrier", "delay"):
            touched.update(qubits)
    return result, loadings


def require_nonzero(vectors: NDArray[Any]) -> None:
    """Refuse (…, rows, amplitudes) if a row holds only zeros."""
    if len(empty := np.argwhere(~np.any(vectors, axis=-1))):
        raise DataError(
            f"Row {empty[0, -1]} holds only zeros, and amplitude encoding can't "
            "normalise that to a state. Drop the row, or add a constant column to the features."
        )


def _append_loading(
    circuit: QuantumCircuit, qubits: list[int], operation: Instruction, number: int, probes: bool
) -> Loading:
    n_gates = 2 ** len(qubits) - 1
    loading = Loading(
        list(operation.params),
        list(ParameterVector(f"_tree{number}", n_gates)),
        list(ParameterVector(f"_probe{number}", n_gates * probes)),
    )
    if probes:
        append_probes(circuit, qubits, loading.probes)
    append_tree(circuit, qubits, loading.angles)
    return loading


def _append_constant(circuit: QuantumCircuit, qubits: list[int], values: list[complex]) -> None:
    vector = np.array(values)
    require_nonzero(vector[None])
    if vector.imag.any():
        circuit.append(StatePreparation(vector, normalize=True), qubits)
    else:
        append_tree(circuit, qubits, tree_angles(vector.real).tolist())


def _opened(circuit: QuantumCircuit) -> Iterator[tuple[Any, list[int], list[int]]]:
    """Each operation with its qubits and clbits. Those that hold a preparation are opened."""
    for instruction in circuit.data:
        qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        clbits = [circuit.find_bit(clbit).index for clbit in instruction.clbits]
        inner = _subcircuit(instruction)
        if inner is None or next(preparations_in(inner), None) is None:
            yield instruction.operation, qubits, clbits
            continue
        for operation, own_qubits, own_clbits in _opened(inner):
            yield operation, [qubits[i] for i in own_qubits], [clbits[i] for i in own_clbits]


def _subcircuit(instruction: CircuitInstruction) -> QuantumCircuit | None:
    """The circuit that was appended as this instruction. A ``Gate`` can hold no preparation."""
    if instruction.is_standard_gate() or type(instruction.operation) is not Instruction:
        return None
    return instruction.operation.definition
