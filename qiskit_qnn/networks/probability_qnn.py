"""``ProbabilityQNN``: the probabilities of a circuit's outcomes as a differentiable function.

Its ``interpret`` and ``output_shape``, which are ``SamplerQNN``'s, become bins of outcomes.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit_machine_learning.exceptions import QiskitMachineLearningError
from qiskit_machine_learning.optionals import HAS_SPARSE

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.memory import usable_bytes
from qiskit_qnn.backends.protocol import Evaluation
from qiskit_qnn.backends.resolve import BackendLike
from qiskit_qnn.circuits.angles import Trace
from qiskit_qnn.circuits.dynamic import split_measurements
from qiskit_qnn.circuits.outputs import (
    Probabilities,
    probabilities_of,
    users_qubits,
)
from qiskit_qnn.errors import ConfigError, TooWideError
from qiskit_qnn.networks.base import BaseNetwork, GradientTarget, NetworkOutputs
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.identity import unidentified

Interpret = Callable[[int], int | tuple[int, ...]]
Shape = int | tuple[int, ...]

# Up to this many bits, every outcome is interpreted once. Past it, each is when it occurs.
_MOST_TABULATED_BITS = 20
# What each output takes while a few rows are worked on.
_BYTES_PER_OUTPUT = 64


class InterpretError(ConfigError, QiskitMachineLearningError):
    """``interpret`` and ``output_shape`` don't agree.

    It is also a ``QiskitMachineLearningError``, which is what ``SamplerQNN`` raises for this.
    """

    __str__ = ValueError.__str__


class ProbabilityQNN(BaseNetwork):
    """Outcome probabilities of a parameterized circuit, and their gradients, on any backend.

    It stands in for Qiskit Machine Learning's ``SamplerQNN``, with the same ``forward`` and
    ``backward``, so it works in ``NeuralNetworkClassifier`` and ``TorchConnector``. On a device,
    the outputs are corrected for readout error.

    Parameters
    ----------
    circuit : QuantumCircuit
        It may end in measurements, and bit k of an outcome's number is then clbit k. Without
        any, it is qubit k. Each of its parameters must be in one of the next two lists.
    input_params : sequence of Parameter, optional
        The features: column j of the inputs binds to ``input_params[j]``.
    weight_params : sequence of Parameter, optional
        The weights: weight k binds to ``weight_params[k]``.
    interpret : callable, optional
        Maps an outcome's number to the index of the output that its probability is added to: an
        integer, or a tuple of them. By default, each of the 2ⁿ outcomes is an output.
    output_shape : int or tuple of int, optional
        The shape of one row's outputs. It is needed with ``interpret``, and ignored without it.
    sparse : bool, default=False
        Whether ``forward`` and ``backward`` return arrays of the ``sparse`` package.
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
    num_virtual_qubits : int
        The circuit's width before any transpiling.
    num_inputs, num_weights : int
        How many features a row has, and how many weights the circuit takes.
    output_shape : tuple of int
        The shape of one row's outputs.
    usage : Usage
        The jobs, circuits, shots and QPU seconds of all calls so far.

    See Also
    --------
    QNN : The same, for expectation values.

    Examples
    --------
    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> from qiskit_qnn import ProbabilityQNN
    >>> w, circuit = Parameter("w"), QuantumCircuit(2)
    >>> _ = circuit.ry(w, 1)
    >>> qnn = ProbabilityQNN(circuit=circuit, weight_params=[w], backend="exact")
    >>> qnn.forward(None, [1.0]).round(4)  # the outcomes 00, 01, 10 and 11
    array([[0.7702, 0.    , 0.2298, 0.    ]])
    """

    def __init__(
        self,
        *,
        circuit: QuantumCircuit,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None,
        interpret: Interpret | None = None,
        output_shape: Shape | None = None,
        sparse: bool = False,
        backend: BackendLike = None,
        shots: int | None = None,
        seed: int | np.random.Generator | None = None,
        input_gradients: bool = False,
    ) -> None:
        if sparse:
            HAS_SPARSE.require_now("sparse=True")
        super().__init__(
            circuit,
            _outputs(circuit, interpret, output_shape),
            input_params=input_params,
            weight_params=weight_params,
            backend=backend,
            shots=shots,
            seed=seed,
            input_gradients=input_gradients,
            sparse=sparse,
        )
        self.num_virtual_qubits = len(users_qubits(circuit))
        self._interpret = interpret

    @property
    def interpret(self) -> Interpret:
        """The function from an outcome's number to its output."""
        return int if self._interpret is None else self._interpret

    def set_interpret(
        self, interpret: Interpret | None = None, output_shape: Shape | None = None
    ) -> None:
        """Change which output each outcome counts towards, and the outputs' shape.

        Parameters
        ----------
        interpret : callable, optional
            Maps an outcome's number to the index of an output. By default, each outcome is one.
        output_shape : int or tuple of int, optional
            The shape of one row's outputs. It is needed with ``interpret``.

        Examples
        --------
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qiskit_qnn import ProbabilityQNN
        >>> w, circuit = Parameter("w"), QuantumCircuit(2)
        >>> _ = circuit.ry(w, 1)
        >>> qnn = ProbabilityQNN(circuit=circuit, weight_params=[w], backend="exact")
        >>> qnn.set_interpret(lambda outcome: outcome.bit_count() % 2, 2)
        >>> qnn.forward(None, [1.0]).round(4)  # an even and an odd number of ones
        array([[0.7702, 0.2298]])
        """
        self._set_outputs(_outputs(self.circuit, interpret, output_shape))
        self._interpret = interpret

    def _forward(self, input_data: Floats | None, weights: Floats | None) -> Any:
        return self._shaped(super()._forward(input_data, weights))

    def _backward(self, input_data: Floats | None, weights: Floats | None) -> tuple[Any, Any]:
        by_inputs, by_weights = super()._backward(input_data, weights)
        return None if by_inputs is None else self._shaped(by_inputs), self._shaped(by_weights)

    def _write_gradients(
        self, targets: Sequence[GradientTarget], trace: Trace, evaluation: Evaluation
    ) -> None:
        # A pullback for each output, unless there are so many that shifting each gate is faster.
        if 2 * self._n_outputs <= self._lowered.program.n_slots:
            super()._write_gradients(targets, trace, evaluation)
            return
        assert evaluation.jacobian is not None
        jacobian = evaluation.jacobian()
        for gradients, chain_rule in targets:
            _chain(gradients, jacobian, trace, chain_rule)

    def _shaped(self, flat: Floats) -> Any:
        """Reshape (rows, outputs, ...) to ``output_shape``, and make it sparse if asked to."""
        array = self._unflattened(flat)
        # The package is an extra of Qiskit Machine Learning's, which the constructor asked for.
        return import_module("sparse").COO.from_numpy(array) if self._sparse else array


def _outputs(
    circuit: QuantumCircuit, interpret: Interpret | None, output_shape: Shape | None
) -> NetworkOutputs:
    """Work out which bins of outcomes the network reads, and their shape."""
    unitary, qubit_of_bit = split_measurements(circuit)
    if interpret is not None:
        shape, bins = _interpreted(qubit_of_bit, interpret, output_shape)
    else:
        shape, bins = _uninterpreted(qubit_of_bit, len(users_qubits(circuit)))
        if output_shape not in (None, shape, *shape):
            notify(f"Without interpret, output_shape is ignored: the shape is {shape}.")
    return NetworkOutputs(unitary, bins, shape)


def _uninterpreted(
    qubit_of_bit: dict[int, int], n_qubits: int
) -> tuple[tuple[int, ...], Probabilities]:
    """Return the outputs' shape and bins for a network in which each outcome is an output."""
    n_bits = max(n_qubits, max(qubit_of_bit, default=0) + 1)
    if _BYTES_PER_OUTPUT << n_bits > usable_bytes():
        raise TooWideError(
            f"The probabilities of all 2^{n_bits} outcomes don't fit in memory. "
            "Give interpret and output_shape, to add them up into fewer outputs."
        )
    worth = _worth_of_qubits(qubit_of_bit)
    is_in_order = list(worth.values()) == [1 << bit for bit in range(len(worth))]
    table = None if is_in_order else _numbers(list(worth.values()))
    return (1 << n_bits,), probabilities_of(list(worth), 1 << n_bits, table)


def _interpreted(
    qubit_of_bit: dict[int, int], interpret: Interpret, output_shape: Shape | None
) -> tuple[tuple[int, ...], Probabilities]:
    """Return the outputs' shape, and a bin for each output in C order, by calling ``interpret``."""
    if not callable(interpret):
        raise InterpretError(f"interpret must be a function of an outcome, not {interpret!r}.")
    sizes = np.atleast_1d(np.asarray(output_shape))
    if sizes.dtype.kind not in "iu" or sizes.ndim > 1 or (sizes < 1).any():
        raise InterpretError(
            "With interpret, output_shape must be a positive integer or a tuple of them, "
            f"not {output_shape!r}."
        )
    shape, worth = tuple(sizes.tolist()), _worth_of_qubits(qubit_of_bit)
    rule = _Rule(interpret, shape, list(worth.values()))
    if len(worth) > _MOST_TABULATED_BITS:
        return shape, probabilities_of(list(worth), math.prod(shape), rule)
    table = list(map(rule.output_of, _numbers(list(worth.values()))))
    return shape, probabilities_of(list(worth), math.prod(shape), table)


class _Rule:
    """Maps the number that the measured qubits spell to an output. Bit k is worth ``worths[k]``."""

    def __init__(self, interpret: Interpret, shape: tuple[int, ...], worths: list[int]) -> None:
        self._interpret, self._shape, self._worths = interpret, shape, worths
        self._name = unidentified(interpret)

    def __repr__(self) -> str:
        # A paid call is found by its program's text, which must never match another function's.
        return self._name

    def __call__(self, number: int) -> int:
        return self.output_of(sum(w for bit, w in enumerate(self._worths) if number >> bit & 1))

    def output_of(self, outcome: int) -> int:
        answer: Any = self._interpret(outcome)
        if type(answer) is int and len(self._shape) == 1 and 0 <= answer < self._shape[0]:
            return answer
        indices = tuple(answer) if np.iterable(answer) else (answer,)
        if len(indices) != len(self._shape) or not all(map(_is_index, indices, self._shape)):
            raise InterpretError(
                f"interpret({outcome}) gave {answer!r}, which is no index into the "
                f"output_shape {self._shape}."
            )
        return int(np.ravel_multi_index(tuple(map(int, indices)), self._shape))


def _is_index(index: Any, size: int) -> bool:
    return isinstance(index, Integral | np.bool_) and 0 <= int(index) < size


def _worth_of_qubits(qubit_of_bit: dict[int, int]) -> dict[int, int]:
    """What each qubit's 1 adds to an outcome's number. One qubit may be read into several bits."""
    worth: Counter[int] = Counter()
    for bit, qubit in qubit_of_bit.items():
        worth[qubit] += 1 << bit
    return worth


def _numbers(worths: Sequence[int]) -> list[int]:
    """The number of every outcome, with the first qubit changing fastest."""
    numbers = [0]
    for worth in worths:
        numbers += [number + worth for number in numbers]
    return numbers


def _chain(
    out: Floats, jacobian: Floats, trace: Trace, by_row: Callable[[Trace, Floats], Floats]
) -> None:
    """Take (rows, outputs, slots) derivatives by the angles to those by the parameters."""
    rows, n_outputs, n_slots = jacobian.shape
    slots = np.flatnonzero(jacobian.any(axis=(0, 1)))
    if n_outputs < len(slots):
        for output in range(n_outputs):
            out[:, output] = by_row(trace, jacobian[:, output])
        return
    of_slots = np.empty((rows, len(slots), out.shape[-1]), out.dtype)
    for place, slot in enumerate(slots.tolist()):
        of_slots[:, place] = by_row(trace, np.tile(np.eye(1, n_slots, slot), (rows, 1)))
    np.matmul(jacobian[..., slots], of_slots, out=out)
