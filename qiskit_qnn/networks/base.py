"""What ``QNN`` and ``ProbabilityQNN`` share: running a circuit on rows, and the chain rule."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.neural_networks import NeuralNetwork

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.noise import lowered_for
from qiskit_qnn.backends.protocol import (
    DEFAULT_SHOTS,
    Backend,
    Evaluation,
    Evaluator,
    Request,
    Shortcut,
    Usage,
)
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.circuits.amplitudes import as_rows
from qiskit_qnn.circuits.angles import Trace
from qiskit_qnn.circuits.lowering import Lowered, lower
from qiskit_qnn.circuits.outputs import Probabilities
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run

if TYPE_CHECKING:
    from qiskit_qnn.backends.native.cuda.card import Card
    from qiskit_qnn.backends.native.cuda.circuit import CardCircuit

#: An array of (rows, outputs, parameters) to fill, and the chain rule from angles to parameters.
GradientTarget = tuple[Floats, Callable[[Trace, Floats], Floats]]
#: A loss's derivatives by the inputs and by the weights. Those that weren't asked for are None.
Gradients = tuple[Floats | None, Floats | None]

_NOTHING = np.zeros(0)


class By(NamedTuple):
    """What a call differentiates by. Where shots are taken, each of the two costs shifts."""

    inputs: bool
    weights: bool
    #: Whether the rows are complex, for which a state takes more gates.
    is_complex: bool = False

    def for_rows(self, features: Floats) -> "By":
        if features.dtype.kind != "c":
            return self
        return self._replace(is_complex=self.inputs or any(row.imag.any() for row in features))


_BY_WEIGHTS = By(inputs=False, weights=True)


class NetworkOutputs(NamedTuple):
    """A circuit without measurements, what is read from it, and the shape of one row's outputs."""

    unitary: QuantumCircuit
    reading: Sequence[SparsePauliOp] | Probabilities
    shape: tuple[int, ...]


class BaseNetwork(NeuralNetwork):
    """A circuit's outputs as a differentiable function.

    Private methods keep a row's outputs flat, whatever ``output_shape`` is.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        outputs: NetworkOutputs,
        *,
        input_params: Sequence[Parameter] | None,
        weight_params: Sequence[Parameter] | None,
        backend: BackendLike,
        shots: int | None,
        seed: int | np.random.Generator | None,
        input_gradients: bool,
        sparse: bool = False,
    ) -> None:
        if shots is not None and not (isinstance(shots, int | np.integer) and shots > 0):
            raise ConfigError(f"shots must be a positive integer, not {shots!r}.")
        self.circuit = circuit.copy()
        self.input_params = [] if input_params is None else list(input_params)
        self.weight_params = [] if weight_params is None else list(weight_params)
        self.backend = resolve_backend(backend)
        self.shots = int(shots or self.backend.shots or DEFAULT_SHOTS)
        self._usage, self._shortcut_calls, self._shortcut_rows = Usage(), 0, 0
        self._rng = np.random.default_rng(seed)
        super().__init__(
            num_inputs=len(self.input_params),
            num_weights=len(self.weight_params),
            sparse=sparse,
            output_shape=outputs.shape,
            input_gradients=input_gradients,
        )
        self._set_outputs(outputs)

    def _set_outputs(self, outputs: NetworkOutputs) -> None:
        """Lower the circuit for these outputs, and forget what was compiled for earlier ones."""
        self._lowered = lower(
            outputs.unitary, self.input_params, self.weight_params, outputs.reading
        )
        self._reading, self._output_shape = outputs.reading, outputs.shape
        self._n_outputs = math.prod(outputs.shape)
        self._evaluators: dict[By, Evaluator] = {}
        self._card_circuits: dict[By, CardCircuit] = {}
        self._shortcut: Shortcut | None = None
        if not self.backend.is_device:  # A device is reached only when there is work for it.
            self._evaluator()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_evaluators": {}, "_card_circuits": {}, "_shortcut": None}

    @property
    def usage(self) -> Usage:
        """The jobs, circuits, shots and QPU seconds of all calls so far, as a ``Usage``."""
        return self._usage + Usage(self._shortcut_calls, self._shortcut_rows)

    def estimate(self, rows: int, gradient: bool = False, *, inputs: bool | None = None) -> Usage:
        """Work out what the next call on so many rows would spend. Nothing runs.

        Parameters
        ----------
        rows : int
            How many rows of inputs, or of weights, the call has.
        gradient : bool, default=False
            Whether the call is a ``vjp`` with one use of its pullback, and not a ``forward``.
        inputs : bool, optional
            Whether that ``vjp`` also differentiates by the inputs. By default, as the network's
            ``input_gradients`` says.

        Returns
        -------
        Usage
            The jobs, circuits, shots and QPU seconds.

        Examples
        --------
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qiskit_qnn import QNN
        >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
        >>> _ = circuit.rx(w * x, 0)
        >>> qnn = QNN(circuit=circuit, input_params=[x], weight_params=[w], backend="sampled")
        >>> step = qnn.estimate(10, gradient=True)  # each row's output, and its two shifts
        >>> step.jobs, step.circuits
        (1, 30)
        """
        if not (isinstance(rows, int | np.integer) and rows >= 0):
            raise ValueError(f"rows must be a number of rows, such as len(X), not {rows!r}.")
        by_inputs = self.input_gradients if inputs is None else inputs
        return self._estimate(int(rows), By(gradient and by_inputs, gradient))

    @overload
    def vjp(
        self, input_data: ArrayLike | None, weights: ArrayLike | None, inputs: Literal[False] = ...
    ) -> tuple[Floats, Callable[[ArrayLike], Floats]]: ...

    @overload
    def vjp(
        self, input_data: ArrayLike | None, weights: ArrayLike | None, inputs: Literal[True]
    ) -> tuple[Floats, Callable[[ArrayLike], tuple[Floats, Floats]]]: ...

    def vjp(
        self, input_data: ArrayLike | None, weights: ArrayLike | None, inputs: bool = False
    ) -> tuple[Floats, Callable[[ArrayLike], Any]]:
        """Compute the outputs, and a function that turns a loss's derivatives into its gradient.

        That function is the vector-Jacobian product. The outputs and all shifted circuits take one
        backend call. If there are more rows than one call holds, they are differentiated when the
        function is called, a chunk at a time.

        Its work doesn't grow with the number of outputs, as that of ``backward`` does. The arrays
        are dense, whatever ``sparse`` says.

        Parameters
        ----------
        input_data : array-like of shape (rows, num_inputs), or None
            The features. None is for a circuit without any.
        weights : array-like of shape (num_weights,) or (rows, num_weights), or None
            One vector that all rows share, or a row of weights for each. A single row of features
            goes with every row of weights.
        inputs : bool, default=False
            Whether to differentiate by the features too.

        Returns
        -------
        outputs : ndarray of shape (rows, *output_shape)
            The expectation values, or the probabilities.
        pullback : callable
            Takes a loss's derivatives by the outputs, in their shape, and returns its derivatives
            by the weights, summed over the rows that share them. With ``inputs``, it returns a
            pair: the derivatives by each row's features, and those by the weights.

        Examples
        --------
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qiskit_qnn import QNN
        >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
        >>> _ = circuit.rx(w * x, 0)
        >>> qnn = QNN(circuit=circuit, input_params=[x], weight_params=[w], backend="exact")
        >>> outputs, pullback = qnn.vjp([[2.0]], [0.5])
        >>> pullback(2 * outputs).round(4)  # the derivative of cos²(wx) by w
        array([-1.8186])
        """
        outputs, pullback = self._vjp(input_data, weights, By(inputs, True))
        return outputs, pullback if inputs else lambda d_outputs: pullback(d_outputs)[1]

    def _vjp(
        self, input_data: ArrayLike | None, weights: ArrayLike | None, by: By
    ) -> tuple[Floats, Callable[[ArrayLike], Gradients]]:
        """Do the work of ``vjp``, for any choice of derivatives."""
        features, weights = self._checked(input_data, weights)
        rows, observables = len(features), self._lowered.observables
        shortcut = self._shortcut if by == _BY_WEIGHTS and weights.ndim == 1 else None
        # Only a state that is loaded is the same for complex rows as for real ones.
        if features.dtype.kind == "c" and not self._lowered.program.loaded:
            shortcut = None
        if shortcut and (taken := shortcut(features, weights)):
            values, to_weights = taken
            self._shortcut_calls += 1
            self._shortcut_rows += rows
            return self._unflattened(observables.outputs(values)), lambda d_outputs: (
                None,
                to_weights(observables.pullback(self._as_cotangent(d_outputs, rows))),
            )
        by = by.for_rows(features)
        evaluator = self._evaluator(by)
        requests = self._step_requests(evaluator, rows)
        evaluator.admit(evaluator.estimate(requests))
        if len(requests) != 1:
            # Copies, because the caller may change its arrays before it calls the pullback.
            return self._vjp_in_chunks(features.copy(), weights.copy(), by)
        trace, evaluation = self._run(features, weights, by, *requests)

        def pullback(d_outputs: ArrayLike) -> Gradients:
            return self._chain_rule(trace, evaluation, self._as_cotangent(d_outputs, rows), by)

        return self._unflattened(observables.outputs(evaluation.values)), pullback

    def _vjp_on_card(
        self, backend: Backend, card: "Card", features: Any, weights: Any, by: By
    ) -> tuple[Any, Callable[[Any], Gradients]]:
        """The same for CuPy's arrays, on a CUDA backend. Shapes are trusted, and outputs flat."""
        if by not in self._card_circuits:
            from qiskit_qnn.backends.native.cuda.circuit import card_circuit  # It imports Numba.

            lowered = self._lowering(by)
            program = lowered.differentiated(by_features=by.inputs, by_weights=by.weights)
            self._card_circuits[by] = card_circuit(backend.compile(program, Run()), lowered)
        self._usage += Usage(1, len(features))
        circuit = self._card_circuits[by]
        return circuit.vjp(card, features, weights, inputs=by.inputs, weights=by.weights)

    def _vjp_in_chunks(
        self, features: Floats, weights: Floats, by: By
    ) -> tuple[Floats, Callable[[ArrayLike], Gradients]]:
        def pullback(d_outputs: ArrayLike) -> Gradients:
            cotangent = self._as_cotangent(d_outputs, len(features))
            dtype = complex if by.is_complex else float
            d_features = np.empty(features.shape, dtype) if by.inputs else None
            d_weights = np.zeros(weights.shape) if by.weights else None
            for rows, trace, evaluation in self._chunks(features, weights, by, gradients=True):
                by_features, by_weights = self._chain_rule(trace, evaluation, cotangent[rows], by)
                if d_features is not None:
                    d_features[rows] = by_features
                if d_weights is not None and by_weights is not None:
                    _weights_of(rows, d_weights)[:] += by_weights
            return d_features, d_weights

        return self._unflattened(self._flat_outputs(features, weights, by)), pullback

    def _chain_rule(
        self, trace: Trace, evaluation: Evaluation, cotangent: Floats, by: By
    ) -> Gradients:
        """Carry the derivatives by one call's outputs back to its features and weights."""
        lowered = self._lowering(by)
        d_angles = evaluation.pullback(lowered.observables.pullback(cotangent))
        return (
            lowered.angles.feature_gradient_by_row(trace, d_angles) if by.inputs else None,
            lowered.angles.weight_gradient(trace, d_angles) if by.weights else None,
        )

    def _unflattened(self, flat: Floats) -> Floats:
        """Reshape (rows, outputs, ...) to (rows, *output_shape, ...)."""
        shape = self._output_shape
        return flat if len(shape) == 1 else flat.reshape(len(flat), *shape, *flat.shape[2:])

    def _validate_input(self, input_data: Any) -> tuple[Floats | None, tuple[int, ...] | None]:
        # The base class would copy the input, and drop its imaginary parts.
        features, shape = None if input_data is None else _as_array(input_data), None
        if features is not None and features.shape[1:] != (self.num_inputs,):
            table, shape = super()._validate_input(features.real)
            assert table is not None
            features = features.reshape(table.shape)
        # Only more axes than a table's are restored: one row may meet many rows of weights.
        shape = shape if shape and len(shape) > 2 else None
        has_inner_axes = len(self._output_shape) > 1 or (shape and math.prod(shape[1:-1]) > 1)
        if has_inner_axes and self.input_gradients:
            _refuse_torch_connector()
        return features, shape

    def _validate_weights(self, weights: Any) -> Any:
        # The base class would fail in NumPy's reshape, before ``_checked`` can name the cause.
        return weights

    def _forward(self, input_data: Floats | None, weights: Floats | None) -> Floats:
        features, weights = self._checked(input_data, weights)
        return self._flat_outputs(features, weights, _BY_WEIGHTS.for_rows(features))

    def _flat_outputs(self, features: Floats, weights: Floats, by: By) -> Floats:
        outputs = np.empty((len(features), self._n_outputs))
        for rows, _, evaluation in self._chunks(features, weights, by, gradients=False):
            outputs[rows] = self._lowered.observables.outputs(evaluation.values)
        return outputs

    def _backward(
        self, input_data: Floats | None, weights: Floats | None
    ) -> tuple[Floats | None, Floats]:
        features, weights = self._checked(input_data, weights)
        by = By(self.input_gradients, True).for_rows(features)
        angles, shape = self._lowering(by).angles, (len(features), self._n_outputs)
        dtype = complex if by.is_complex else float
        by_inputs = np.empty((*shape, self.num_inputs), dtype) if self.input_gradients else None
        by_weights = np.empty((*shape, self.num_weights))
        for rows, trace, evaluation in self._chunks(features, weights, by, gradients=True):
            targets: list[GradientTarget] = [(by_weights[rows], angles.weight_gradient_by_row)]
            if by_inputs is not None:
                targets.append((by_inputs[rows], angles.feature_gradient_by_row))
            self._write_gradients(targets, trace, evaluation)
        return by_inputs, by_weights

    def _write_gradients(
        self, targets: Sequence[GradientTarget], trace: Trace, evaluation: Evaluation
    ) -> None:
        """Fill in one chunk's derivatives, with a pullback for each output."""
        for output, unit in enumerate(np.eye(self._n_outputs)):
            d_terms = self._lowered.observables.pullback(np.tile(unit, (len(trace.angles), 1)))
            d_angles = evaluation.pullback(d_terms)
            for gradients, chain_rule in targets:
                gradients[:, output] = chain_rule(trace, d_angles)

    def _lowering(self, by: By) -> Lowered:
        """Return the form of the circuit that the backend runs for such a call."""
        return lowered_for(
            self.backend, self._lowered, is_complex=by.is_complex, by_features=by.inputs
        )

    def _evaluator(self, by: By = _BY_WEIGHTS) -> Evaluator:
        """Return the backend's compiled form of the circuit, and compile it on first use."""
        if by not in self._evaluators:
            lowered = self._lowering(by)
            program = lowered.differentiated(by_features=by.inputs, by_weights=by.weights)
            self._evaluators[by] = self.backend.compile(program, Run())
            if by.weights and not by.inputs and lowered is self._lowering(_BY_WEIGHTS):
                self._shortcut = self._evaluators[by].shortcut(lowered.angles)
        return self._evaluators[by]

    def _estimate(self, rows: int, by: By) -> Usage:
        """Price a ``vjp`` with these derivatives, or without any a ``forward``."""
        if by.inputs or by.weights:
            evaluator = self._evaluator(by)
            return evaluator.estimate(self._step_requests(evaluator, rows))
        evaluator = self._evaluator(by._replace(weights=True))
        return evaluator.estimate(self._requests(evaluator, rows, gradients=False))

    def _step_requests(self, evaluator: Evaluator, rows: int) -> list[Request]:
        """List the calls of a ``vjp``: one for everything, or else the outputs' and the shifts'."""
        if 0 < rows <= evaluator.gradient_chunk_rows:
            return [Request(rows, rows, self.shots, self.shots)]
        return [*self._requests(evaluator, rows, False), *self._requests(evaluator, rows, True)]

    def _requests(self, evaluator: Evaluator, rows: int, gradients: bool) -> list[Request]:
        """List the calls that give the outputs, or the gradients, of so many rows."""
        size = evaluator.gradient_chunk_rows if gradients else evaluator.chunk_rows
        return [
            Request(n, n, self.shots, 0) if gradients else Request(n, 0, 0, self.shots)
            for n in (min(size, rows - start) for start in range(0, rows, size))
        ]

    def _chunks(
        self, features: Floats, weights: Floats, by: By, *, gradients: bool
    ) -> Iterator[tuple[slice, Trace, Evaluation]]:
        """Evaluate the outputs or the gradients of all rows, one backend call at a time."""
        evaluator, rows = self._evaluator(by), slice(0, 0)
        requests = self._requests(evaluator, len(features), gradients)
        evaluator.admit(evaluator.estimate(requests))
        for request in requests:
            rows = slice(rows.stop, rows.stop + request.rows)
            yield rows, *self._run(features[rows], _weights_of(rows, weights), by, request)

    def _run(
        self, features: Floats, weights: Floats, by: By, request: Request
    ) -> tuple[Trace, Evaluation]:
        """Make one backend call, and add what it spent to ``usage``."""
        evaluator, trace = self._evaluator(by), self._lowering(by).angles(features, weights)
        try:
            evaluation = evaluator.evaluate(trace.angles, request, self._rng)
        finally:
            evaluator.close()  # A session left open between calls would go on billing.
        self._usage += evaluation.usage
        return trace, evaluation

    def _checked(self, input_data: Any, weights: Any) -> tuple[Floats, Floats]:
        """Check the shapes, and return (rows, features), with weights as (n,) or (rows, n)."""
        features = _NOTHING[None] if input_data is None else _as_array(input_data)
        if features.ndim < 2:
            features = features.reshape(1, -1)
        if features.shape[1:] != (self._num_inputs,):
            raise ValueError(
                f"The inputs must have the shape (rows, {self.num_inputs}), not {features.shape}."
            )
        weights = _NOTHING if weights is None else np.asarray(weights)
        if weights.dtype.kind == "c" and weights.imag.any():
            raise ValueError("The weights are angles, so they can't be complex.")
        weights = weights.real.astype(float, copy=False)
        if weights.ndim == 2 and weights.shape[1] == self._num_weights:
            if len(features) in (1, len(weights)):
                return np.broadcast_to(features, (len(weights), self._num_inputs)), weights
            if len(weights) != 1:
                raise ValueError(
                    f"There are {len(weights)} rows of weights for {len(features)} rows of inputs. "
                    "Give one vector of weights, or a row of them for each input."
                )
        if weights.size != self._num_weights:
            raise ValueError(
                f"The circuit takes {self.num_weights} weights, not {weights.size}."
                + (
                    f" Rows of weights are a table, not {weights.shape}."
                    if weights.ndim > 2
                    else ""
                )
            )
        return features, weights.ravel()

    def _as_cotangent(self, d_outputs: ArrayLike, rows: int) -> Floats:
        """Check the derivatives that a pullback is given, and return them as (rows, outputs)."""
        cotangent = np.ascontiguousarray(d_outputs, dtype=float)
        shape = (rows, self._n_outputs)
        if cotangent.shape == shape:
            return cotangent
        wanted = (rows, *self._output_shape)
        is_one_line = cotangent.ndim == 1 and 1 in shape and cotangent.size == rows * shape[1]
        if cotangent.shape == wanted or is_one_line:
            return cotangent.reshape(shape)
        raise ValueError(f"pullback takes the outputs' shape {wanted}, not {cotangent.shape}.")


def _as_array(rows: Any) -> Floats:
    """Make rows, or ``Statevector``s, into an array of numbers, which are complex if any was."""
    if type(rows) is np.ndarray and rows.dtype.kind in "fc":
        return rows
    array = np.asarray(as_rows(rows))
    array = np.array(array.tolist()) if array.dtype == object else array
    return array if array.dtype.kind in "fc" else array.astype(float)


def _weights_of(rows: slice, weights: Floats) -> Floats:
    """Return a view of the weights that these rows use."""
    return weights[rows] if weights.ndim == 2 else weights


def _refuse_torch_connector() -> None:
    """Raise if ``TorchConnector`` is asking for input gradients that it would get wrong.

    It sums a Jacobian over its second axis, taking that for the outputs' only one. Where the sizes
    happen to agree, nothing fails. No result of ours can make up for that, and only the call stack
    shows who is asking.
    """
    for frame, _ in traceback.walk_stack(None):
        is_connector = frame.f_code.co_qualname == "_TorchNNFunction.backward"
        if is_connector and frame.f_locals["ctx"].needs_input_grad[0]:
            raise ValueError(
                "TorchConnector gives wrong input gradients unless the inputs are (rows, features) "
                "and the outputs (rows, outputs). Use qiskit_qnn.torch.QuantumLayer in its place."
            )
