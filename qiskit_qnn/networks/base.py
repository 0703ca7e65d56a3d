"""What ``QNN`` and ``ProbabilityQNN`` share: running a circuit on rows, and the chain rule."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
    Evaluation,
    Evaluator,
    Request,
    Shortcut,
    Usage,
)
from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.circuits.angles import AngleMap, Trace
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import Probabilities
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run

#: An array of (rows, outputs, parameters) to fill, and the chain rule from angles to parameters.
GradientTarget = tuple[Floats, Callable[[Trace, Floats], Floats]]

_NOTHING = np.zeros(0)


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
        lowered = lower(outputs.unitary, self.input_params, self.weight_params, outputs.reading)
        self._lowered = lowered_for(self.backend, lowered)
        self._reading, self._output_shape = outputs.reading, outputs.shape
        self._n_outputs = math.prod(outputs.shape)
        self._evaluators: dict[bool, Evaluator] = {}
        self._shortcut: Shortcut | None = None
        if not self.backend.is_device:  # A device is reached only when there is work for it.
            self._evaluator()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_evaluators": {}, "_shortcut": None}

    @property
    def usage(self) -> Usage:
        """The jobs, circuits, shots and QPU seconds of all calls so far, as a ``Usage``."""
        return self._usage + Usage(self._shortcut_calls, self._shortcut_rows)

    def vjp(
        self, input_data: ArrayLike | None, weights: ArrayLike | None
    ) -> tuple[Floats, Callable[[ArrayLike], Floats]]:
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
        weights : array-like of shape (num_weights,), or None
            The weights, which all rows share.

        Returns
        -------
        outputs : ndarray of shape (rows, *output_shape)
            The expectation values, or the probabilities.
        pullback : callable
            Takes a loss's derivatives by the outputs, in their shape, and returns its derivatives
            by the weights, summed over the rows.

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
        features, weights = self._checked(input_data, weights)
        rows, observables = len(features), self._lowered.observables
        if self._shortcut and (taken := self._shortcut(features, weights)):
            values, to_weights = taken
            self._shortcut_calls += 1
            self._shortcut_rows += rows
            return self._unflattened(observables.outputs(values)), lambda d_outputs: to_weights(
                observables.pullback(self._as_cotangent(d_outputs, rows))
            )
        evaluator = self._evaluator()
        if not 0 < rows <= evaluator.gradient_chunk_rows:
            # Copies, because the caller may change its arrays before it calls the pullback.
            return self._vjp_in_chunks(features.copy(), weights.copy())
        request = Request(rows, rows, self.shots, self.shots)
        evaluator.admit(evaluator.estimate([request]))
        trace, evaluation = self._run(evaluator, features, weights, request)

        def pullback(d_outputs: ArrayLike) -> Floats:
            cotangent = self._as_cotangent(d_outputs, rows)
            return self._lowered.weight_gradient(trace, evaluation.pullback, cotangent)

        return self._unflattened(observables.outputs(evaluation.values)), pullback

    def _vjp_in_chunks(
        self, features: Floats, weights: Floats
    ) -> tuple[Floats, Callable[[ArrayLike], Floats]]:
        def pullback(d_outputs: ArrayLike) -> Floats:
            cotangent = self._as_cotangent(d_outputs, len(features))
            gradient = np.zeros(self.num_weights)
            for rows, trace, evaluation in self._chunks(self._evaluator(), features, weights, True):
                gradient += self._lowered.weight_gradient(
                    trace, evaluation.pullback, cotangent[rows]
                )
            return gradient

        return self._unflattened(self._flat_outputs(features, weights)), pullback

    def _unflattened(self, flat: Floats) -> Floats:
        """Reshape (rows, outputs, ...) to (rows, *output_shape, ...)."""
        shape = self._output_shape
        return flat if len(shape) == 1 else flat.reshape(len(flat), *shape, *flat.shape[2:])

    def _validate_input(self, input_data: Any) -> tuple[Floats | None, tuple[int, ...] | None]:
        # The base class copies its input, which would double the memory of a large table.
        if getattr(input_data, "shape", ())[1:] == (self.num_inputs,):
            return np.asarray(input_data), input_data.shape
        checked: tuple[Floats | None, tuple[int, ...] | None] = super()._validate_input(input_data)
        return checked

    def _validate_weights(self, weights: Any) -> Any:
        # The base class would fail in NumPy's reshape, before ``_checked`` can name the cause.
        return weights

    def _forward(self, input_data: Floats | None, weights: Floats | None) -> Floats:
        return self._flat_outputs(*self._checked(input_data, weights))

    def _flat_outputs(self, features: Floats, weights: Floats) -> Floats:
        outputs = np.empty((len(features), self._n_outputs))
        for rows, _, evaluation in self._chunks(self._evaluator(), features, weights, False):
            outputs[rows] = self._lowered.observables.outputs(evaluation.values)
        return outputs

    def _backward(
        self, input_data: Floats | None, weights: Floats | None
    ) -> tuple[Floats | None, Floats]:
        features, weights = self._checked(input_data, weights)
        lowered = self._lowered.for_feature_gradients if self.input_gradients else self._lowered
        angles, shape = lowered.angles, (len(features), self._n_outputs)
        by_inputs = np.empty((*shape, self.num_inputs)) if self.input_gradients else None
        by_weights = np.empty((*shape, self.num_weights))
        evaluator = self._evaluator(self.input_gradients)
        for rows, trace, evaluation in self._chunks(evaluator, features, weights, True, angles):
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

    def _evaluator(self, input_gradients: bool = False) -> Evaluator:
        """Return the backend's compiled form of the circuit, and compile it on first use."""
        if input_gradients not in self._evaluators:
            lowered = self._lowered.for_feature_gradients if input_gradients else self._lowered
            program = lowered.with_feature_gradients() if input_gradients else lowered.program
            self._evaluators[input_gradients] = self.backend.compile(program, Run())
            if not input_gradients:
                self._shortcut = self._evaluators[False].shortcut(lowered.angles)
        return self._evaluators[input_gradients]

    def _chunks(
        self,
        evaluator: Evaluator,
        features: Floats,
        weights: Floats,
        gradients: bool,
        angles: AngleMap | None = None,
    ) -> Iterator[tuple[slice, Trace, Evaluation]]:
        """Evaluate the outputs or the gradients of all rows, one backend call at a time."""
        size = evaluator.gradient_chunk_rows if gradients else evaluator.chunk_rows
        chunks = [slice(start, start + size) for start in range(0, len(features), size)]
        requests = [
            Request(n, n, self.shots, 0) if gradients else Request(n, 0, 0, self.shots)
            for n in (len(features[rows]) for rows in chunks)
        ]
        evaluator.admit(evaluator.estimate(requests))
        for rows, request in zip(chunks, requests, strict=True):
            yield rows, *self._run(evaluator, features[rows], weights, request, angles)

    def _run(
        self,
        evaluator: Evaluator,
        features: Floats,
        weights: Floats,
        request: Request,
        angles: AngleMap | None = None,
    ) -> tuple[Trace, Evaluation]:
        """Make one backend call, and add what it spent to ``usage``."""
        trace = (angles or self._lowered.angles)(features, weights)
        try:
            evaluation = evaluator.evaluate(trace.angles, request, self._rng)
        finally:
            evaluator.close()  # A session left open between calls would go on billing.
        self._usage += evaluation.usage
        return trace, evaluation

    def _checked(self, input_data: Any, weights: Any) -> tuple[Floats, Floats]:
        """Check the inputs' shapes, and return them as (rows, features) and a flat vector."""
        features = _NOTHING[None] if input_data is None else np.asarray(input_data)
        if features.ndim < 2:
            features = features.reshape(1, -1)
        if features.shape[1:] != (self._num_inputs,):
            raise ValueError(
                f"The inputs must have the shape (rows, {self.num_inputs}), not {features.shape}."
            )
        weights = _NOTHING if weights is None else np.asarray(weights, dtype=float)
        if weights.size != self._num_weights:
            is_batch = weights.ndim > 1 and weights.shape[-1] == self._num_weights
            raise ValueError(
                f"The weights are a batch of the shape {weights.shape}, but a call takes one "
                f"vector of {self.num_weights} for all its rows. Make a call for each vector."
                if is_batch
                else f"The circuit takes {self.num_weights} weights, not {weights.size}."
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
