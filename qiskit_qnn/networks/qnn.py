"""``QNN``: a circuit's expectation values as a differentiable function."""

from collections.abc import Sequence

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit_machine_learning.neural_networks import EstimatorQNN

from qiskit_qnn.backends.resolve import BackendLike
from qiskit_qnn.circuits.dynamic import require_readable
from qiskit_qnn.circuits.outputs import Observable, as_operators, parity_of, users_qubits
from qiskit_qnn.networks.base import BaseNetwork, NetworkOutputs


class QNN(BaseNetwork):
    """Expectation values of a parameterized circuit, and their gradients, on any backend.

    It stands in for Qiskit Machine Learning's ``EstimatorQNN``, with the same ``forward`` and
    ``backward``, so it works in ``NeuralNetworkClassifier``. In a training loop of your own,
    ``vjp`` gives the outputs and a loss's gradient from one backend call, and in PyTorch
    ``qiskit_qnn.torch.QuantumLayer`` does. The methods take one vector of weights, or a row of
    weights for each input.

    Parameters
    ----------
    circuit : QuantumCircuit
        It may begin with ``initialize`` or ``raw_feature_vector``, which also takes complex rows
        and ``Statevector``s. It may measure a qubit that it doesn't use again, for an ``if_test``.
        Each of its parameters must be in one of the next two lists.
    input_params : sequence of Parameter, optional
        The features: column j of the inputs binds to ``input_params[j]``.
    weight_params : sequence of Parameter, optional
        The weights: weight k binds to ``weight_params[k]``.
    observables : SparsePauliOp, Pauli, str, matrix or a list of them, optional
        One for each output. By default, the one output is the parity of all qubits, Z…Z.
    backend : str, dict or BackendV2, optional
        Where to run: the name of an entry in ``backends.toml``, such as "exact" or "aer", a dict
        of an entry's keys, or a Qiskit backend. By default, that file's default entry.
    shots : int, optional
        Shots for each circuit and measurement basis. By default the backend's, or else 1,024.
        "exact" ignores it.
    seed : int or Generator, optional
        Seeds a simulator's shots.
    input_gradients : bool, default=False
        Whether ``backward`` also differentiates by the inputs, as a layer inside a larger
        network needs.

    Attributes
    ----------
    observables : list of SparsePauliOp
        The observable of each output.
    num_inputs, num_weights : int
        How many features a row has, and how many weights the circuit takes.
    output_shape : tuple of int
        The shape of one row's outputs.
    usage : Usage
        The jobs, circuits, shots and QPU seconds of all calls so far.

    See Also
    --------
    ProbabilityQNN : The same, for the probabilities of outcomes.

    Examples
    --------
    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> from qiskit_qnn import QNN
    >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    >>> _ = circuit.rx(w * x, 0)
    >>> qnn = QNN(circuit=circuit, input_params=[x], weight_params=[w], backend="exact")
    >>> qnn.forward([[2.0]], [0.5]).round(4)  # cos(wx)
    array([[0.5403]])
    >>> qnn.backward([[2.0]], [0.5])[1].round(4)  # its derivative by w, -x sin(wx)
    array([[[-1.6829]]])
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
        if observables is None:
            observables = parity_of(users_qubits(circuit), circuit.num_qubits)
        self.observables = as_operators(observables)
        require_readable(circuit, self.observables)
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
