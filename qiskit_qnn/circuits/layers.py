"""Encodings and ansätze: ordinary Qiskit circuits, over the vectors ``x`` and ``w``."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import pi

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector

# A QCNN's weights: those of each stage's convolution and pooling, and those of the last qubit.
_CONVOLUTION, _POOLING, _LAST_QUBIT = 9, 5, 2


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


def qcnn(n_qubits: int) -> QuantumCircuit:
    """Build a quantum convolutional neural network (Cong, Choi and Lukin, 2019).

    Each stage halves the qubits in use, until only qubit 0 is left. Its convolution applies one
    two-qubit gate, with 9 weights, to every pair of neighbours. Its pooling, with 5, lets every
    second qubit control a rotation of the one before it, and then leaves that control alone. Two
    last weights choose the basis in which qubit 0 is read.

    Parameters
    ----------
    n_qubits : int
        The circuit's width, which needn't be a power of two.

    Returns
    -------
    QuantumCircuit
        The circuit, over the parameter vector ``w``, with 14·⌈log₂ n⌉ + 2 weights. It is the
        identity if they are all 0.

    Examples
    --------
    >>> from qiskit_qnn.circuits.layers import qcnn
    >>> qcnn(8).num_parameters, qcnn(16).num_parameters
    (44, 58)
    """
    circuit = QuantumCircuit(n_qubits, name="qcnn")
    _append_qcnn(circuit, ParameterVector("w", layer_size("qcnn", n_qubits)))
    return circuit


def layer_size(ansatz: str, n_qubits: int) -> int:
    """Count the weights in one layer of a named ansatz."""
    if ansatz == "qcnn":
        return (_CONVOLUTION + _POOLING) * (int(n_qubits) - 1).bit_length() + _LAST_QUBIT
    return 3 * n_qubits


def append_layer(
    circuit: QuantumCircuit, ansatz: str, layer: int, weights: Sequence[Parameter]
) -> None:
    """Append a whole QCNN, or else ``rz ry rz`` on every qubit and the ansatz's entanglers."""
    if ansatz == "qcnn":
        _append_qcnn(circuit, weights)
        return
    for qubit in range(circuit.num_qubits):
        circuit.rz(weights[3 * qubit], qubit)
        circuit.ry(weights[3 * qubit + 1], qubit)
        circuit.rz(weights[3 * qubit + 2], qubit)
    if circuit.num_qubits > 1:
        ENTANGLERS[ansatz](circuit, layer)


def _append_qcnn(circuit: QuantumCircuit, weights: Sequence[Parameter]) -> None:
    in_use = range(circuit.num_qubits)
    while len(in_use) > 1:
        neighbours = list(pairwise(in_use))
        for pair in neighbours[::2] + neighbours[1::2]:
            _convolve(circuit, *pair, weights[:_CONVOLUTION])
        for pair in neighbours[::2]:
            _pool(circuit, *pair, weights[_CONVOLUTION:][:_POOLING])
        in_use, weights = in_use[::2], weights[_CONVOLUTION + _POOLING :]
    circuit.rx(weights[0], 0)
    circuit.ry(weights[1], 0)


def _convolve(circuit: QuantumCircuit, low: int, high: int, w: Sequence[Parameter]) -> None:
    """Turn each qubit freely, then both about ZZ, XX and YY in 3 CX (Vatan and Williams, 2004)."""
    for qubit, first in ((low, 0), (high, 3)):
        circuit.rx(w[first], qubit)
        circuit.ry(w[first + 1], qubit)
    circuit.rz(w[2], low)
    circuit.rz(w[5] + pi / 2, high)
    circuit.cx(high, low)
    circuit.rz(w[6] + pi / 2, low)
    circuit.ry(w[7] + pi / 2, high)
    circuit.cx(low, high)
    circuit.ry(-w[8] - pi / 2, high)
    circuit.cx(high, low)
    circuit.rz(-pi / 2, low)


def _pool(circuit: QuantumCircuit, kept: int, dropped: int, w: Sequence[Parameter]) -> None:
    """Choose an axis on each qubit. The dropped one's outcome then turns the kept one."""
    for qubit, first in ((dropped, 0), (kept, 2)):
        circuit.rx(w[first], qubit)
        circuit.ry(w[first + 1], qubit)
    circuit.cry(w[4], dropped, kept)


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
