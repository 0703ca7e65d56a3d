"""``QNN``: a circuit's expectation values as a differentiable function."""

from collections.abc import Sequence

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.neural_networks import EstimatorQNN

from qiskit_qnn.backends.resolve import BackendLike
from qiskit_qnn.circuits.measurements import users_qubits
from qiskit_qnn.circuits.observables import Observable, as_operators
from qiskit_qnn.network_base import BaseNetwork, NetworkOutputs


class QNN(BaseNetwork):
    """Expectation values of a parameterized circuit, and their gradients, on any backend.

    It stands in for Qiskit Machine Learning's ``EstimatorQNN``. Column j of the inputs binds to
    ``input_params[j]``, and weight k to ``weight_params[k]``. Without ``observables``, the one
    output is the parity of all qubits. ``shots`` counts per circuit and measurement basis.

    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    >>> _ = circuit.rx(w * x, 0)
    >>> qnn = QNN(circuit=circuit, input_params=[x], weight_params=[w], backend="exact")
    >>> outputs, pullback = qnn.vjp([[2.0]], [0.5])  # cos(wx), and -x sin(wx)
    >>> outputs.round(4), pullback([[1.0]]).round(4)
    (array([[0.5403]]), array([-1.6829]))
    """

    def __init__(
        self,
        *,
        circuit: QuantumCircuit,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None,
        observables: Observable | Sequence[Observable] | None = None,
        backend: BackendLike = None,
        shots: int | None = None,
        seed: int | np.random.Generator | None = None,
        input_gradients: bool = False,
    ) -> None:
        self.observables = as_operators(_parity(circuit) if observables is None else observables)
        super().__init__(
            circuit,
            NetworkOutputs(circuit, self.observables, (len(self.observables),)),
            input_params=input_params,
            weight_params=weight_params,
            backend=backend,
            shots=shots,
            seed=seed,
            input_gradients=input_gradients,
        )


# EffectiveDimension takes the outputs of any network but an EstimatorQNN for probabilities.
EstimatorQNN.register(QNN)


def _parity(circuit: QuantumCircuit) -> SparsePauliOp:
    """Return Z on all the user's qubits, wherever a transpiler has put them."""
    qubits = users_qubits(circuit)
    return SparsePauliOp.from_sparse_list([("Z" * len(qubits), qubits, 1.0)], circuit.num_qubits)
