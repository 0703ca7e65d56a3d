"""Encodings and ansätze: ordinary Qiskit circuits, over the vectors ``x`` and ``w``."""

from collections.abc import Callable, Sequence

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector


def angle_encoding(n_features: int) -> QuantumCircuit:
    """``rx(x[i])`` on qubit i."""
    circuit = QuantumCircuit(n_features, name="angle")
    for qubit, feature in enumerate(ParameterVector("x", n_features)):
        circuit.rx(feature, qubit)
    return circuit


def strongly_entangling(n_qubits: int, n_layers: int) -> QuantumCircuit:
    """Layers of ``rz ry rz`` on every qubit, then a ring of CX whose stride grows by layer.

    The weights are in the order of an array of shape (layers, qubits, 3).
    """
    circuit = QuantumCircuit(n_qubits, name="strongly_entangling")
    weights, size = ParameterVector("w", 3 * n_qubits * n_layers), 3 * n_qubits
    for layer in range(n_layers):
        append_layer(circuit, "strongly_entangling", layer, weights[layer * size :][:size])
    return circuit


def append_layer(
    circuit: QuantumCircuit, ansatz: str, layer: int, weights: Sequence[Parameter]
) -> None:
    """``rz ry rz`` on every qubit, from three weights a qubit, then the ansatz's entanglers."""
    for qubit in range(circuit.num_qubits):
        circuit.rz(weights[3 * qubit], qubit)
        circuit.ry(weights[3 * qubit + 1], qubit)
        circuit.rz(weights[3 * qubit + 2], qubit)
    if circuit.num_qubits > 1:
        ENTANGLERS[ansatz](circuit, layer)


def _cz_chain(circuit: QuantumCircuit, layer: int) -> None:
    # Even pairs, then odd ones: two time steps, whatever the width.
    for qubit in sorted(range(circuit.num_qubits - 1), key=lambda qubit: qubit % 2):
        circuit.cz(qubit, qubit + 1)


def _cx_ring(circuit: QuantumCircuit, layer: int) -> None:
    n_qubits = circuit.num_qubits
    stride = layer % (n_qubits - 1) + 1
    for qubit in range(n_qubits):
        circuit.cx(qubit, (qubit + stride) % n_qubits)


ENTANGLERS: dict[str, Callable[[QuantumCircuit, int], None]] = {
    "linear": _cz_chain,
    "strongly_entangling": _cx_ring,
    "separable": lambda circuit, layer: None,
}
