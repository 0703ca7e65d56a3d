"""Encodings and ansätze: ordinary Qiskit circuits, over the vectors ``x`` and ``w``."""

from collections.abc import Callable, Sequence

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector


def angle_encoding(n_features: int) -> QuantumCircuit:
    """Build the circuit that encodes feature i as ``rx(x[i])`` on qubit i.

    Parameters
    ----------
    n_features : int
        The number of features, and so of qubits.

    Returns
    -------
    QuantumCircuit
        The circuit, over the parameter vector ``x``.

    Examples
    --------
    >>> from qiskit_qnn.circuits.layers import angle_encoding
    >>> dict(angle_encoding(3).count_ops())
    {'rx': 3}
    """
    circuit = QuantumCircuit(n_features, name="angle")
    for qubit, feature in enumerate(ParameterVector("x", n_features)):
        circuit.rx(feature, qubit)
    return circuit


def strongly_entangling(n_qubits: int, n_layers: int) -> QuantumCircuit:
    """Build layers of ``rz ry rz`` on every qubit, each followed by a ring of CX gates.

    The ring joins each qubit to the next in the first layer, to the next but one in the second,
    and so on.

    Parameters
    ----------
    n_qubits : int
        The circuit's width.
    n_layers : int
        The number of layers.

    Returns
    -------
    QuantumCircuit
        The circuit, over the parameter vector ``w``. The weights are in the order of an array of
        shape (layers, qubits, 3).

    Examples
    --------
    >>> from qiskit_qnn.circuits.layers import strongly_entangling
    >>> strongly_entangling(4, 2).num_parameters
    24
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
