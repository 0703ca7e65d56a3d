"""From an encoding, an ansatz and a size to the circuit and the head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.circuits.decomposition import circuit_digest, flatten
from qiskit_qnn.circuits.expressions import ONE, Terms
from qiskit_qnn.circuits.layers import angle_encoding, append_layer
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.observables import as_operators, z_on
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import CircuitError, ConfigError
from qiskit_qnn.runs.identity import describe
from qiskit_qnn.training.data import Shape
from qiskit_qnn.training.heads import CrossEntropy, Head, SignedSquaredError, SquaredError
from qiskit_qnn.training.keywords import Ansatz, Encoding, Keywords, Multiclass
from qiskit_qnn.training.model import Model
from qiskit_qnn.training.recipes import Recipe

_SOFTMAX_GAIN = 2.0


@dataclass(frozen=True, eq=False)
class Architecture:
    """All that fixes the meaning of the weights. ``multiclass`` is None in regression."""

    encoding: Encoding
    ansatz: Ansatz
    feature_range: tuple[float, float]
    n_features: int
    n_qubits: int
    n_layers: int
    observables: list[SparsePauliOp] | None
    multiclass: Multiclass | None
    recipe: Recipe
    #: Classes, or targets.
    n_targets: int

    @classmethod
    def of(
        cls, keywords: Keywords, shape: Shape, recipe: Recipe, n_qubits: int, n_layers: int
    ) -> Self:
        """The architecture that the keywords describe, at this size."""
        encoding, ansatz = (
            part.copy() if isinstance(part, QuantumCircuit) else part
            for part in (keywords.encoding, keywords.ansatz)
        )
        observables = keywords.observables
        return cls(
            encoding=encoding,
            ansatz=ansatz,
            feature_range=keywords.feature_range,
            n_features=shape.features,
            n_qubits=n_qubits,
            n_layers=n_layers,
            observables=None if observables is None else as_operators(observables),
            multiclass=None if shape.is_regression else keywords.multiclass,
            recipe=recipe,
            n_targets=shape.targets,
        )

    def __post_init__(self) -> None:
        if self.encoding == "angle" and self.n_qubits != self.n_features:
            raise ConfigError(
                f"encoding='angle' takes one qubit per feature, but there are {self.n_features} "
                f"features and {self.n_qubits} qubits. encoding='reuploading' takes any number."
            )
        for role, part in (("encoding", self.encoding), ("ansatz", self.ansatz)):
            if isinstance(part, QuantumCircuit) and part.num_qubits != self.n_qubits:
                raise ConfigError(
                    f"The {role} has {part.num_qubits} qubits, but the model has {self.n_qubits}."
                )
        if isinstance(self.encoding, QuantumCircuit):
            _check_encoding(self.encoding, self.n_features)
        if self.reads_one_output and len(self.observables or "Z") != 1:
            raise ConfigError("The textbook's binary models read one observable, not several.")

    @cached_property
    def _digest(self) -> str:
        return digest(describe(self))

    def differences(self, other: "Architecture") -> list[str]:
        """The fields that give the weights another meaning. How a circuit is written doesn't."""

        def meaning(value: object) -> object:
            return circuit_digest(value) if isinstance(value, QuantumCircuit) else describe(value)

        return [
            name
            for name in self.__dataclass_fields__
            if meaning(getattr(self, name)) != meaning(getattr(other, name))
        ]

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._digest == other._digest

    @property
    def reads_one_output(self) -> bool:
        return self.recipe.binary_head == "offset" and self.multiclass != "softmax"

    @property
    def n_models(self) -> int:
        if self.multiclass in (None, "softmax") or self.n_targets == 2:
            return 1
        return self.n_targets if self.multiclass == "ovr" else math.comb(self.n_targets, 2)

    @property
    def _upload_size(self) -> int:
        return self.n_qubits * (self.n_features + 1) if self.encoding == "reuploading" else 0

    @property
    def _layer_size(self) -> int:
        if isinstance(self.ansatz, QuantumCircuit):
            return self._upload_size + int(self.ansatz.num_parameters)
        return self._upload_size + 3 * self.n_qubits

    @property
    def n_circuit_weights(self) -> int:
        return self.n_layers * self._layer_size

    @property
    def n_weights(self) -> int:
        """Of one model: the circuit's, then the head's."""
        return self.n_circuit_weights + self.head.n_weights

    @property
    def head(self) -> Head:
        if self.reads_one_output:
            return Head(1, 1, bias_only=True)
        n_outputs = len(self.observables) if self.observables else self.n_qubits
        if self.multiclass is None:
            return Head(n_outputs, self.n_targets)
        n_scores = self.n_targets if self.multiclass == "softmax" else 2
        return Head(n_outputs, n_scores, _SOFTMAX_GAIN)

    @property
    def model(self) -> Model:
        return _model(self)

    def circuit(self) -> QuantumCircuit:
        """Over the vectors ``x`` and ``w``."""
        x, w = _vectors(self)
        return self.bind(list(x), list(w))

    def bind(self, x: Sequence[Any], w: Sequence[Any]) -> QuantumCircuit:
        """The circuit for scaled features and circuit weights, be they numbers or parameters."""

        def spelt_out(terms: Terms) -> Any:
            return sum(w[k] if j == ONE else c * w[k] * x[j] for (j, k), c in terms.items())

        return self._assemble(x, w, spelt_out)

    def _assemble(
        self, x: Sequence[Any], w: Sequence[Any], upload_angle: Callable[[Terms], Any]
    ) -> QuantumCircuit:
        circuit = QuantumCircuit(self.n_qubits, name="qnn")
        encoding = angle_encoding(self.n_features) if self.encoding == "angle" else self.encoding
        if isinstance(encoding, QuantumCircuit):
            _append_rebound(
                circuit, encoding, [x[element.index] for element in encoding.parameters]
            )
        d = self.n_features
        for layer in range(self.n_layers):
            start = layer * self._layer_size
            for qubit, first in enumerate(range(start, start + self._upload_size, d + 1)):
                # W·x/√d + c. The 1/√d lets one learning rate, and one penalty, suit any d.
                terms = {(j, first + j): 1 / math.sqrt(d) for j in range(d)}
                circuit.rx(upload_angle({**terms, (ONE, first + d): 1.0}), qubit)
            weights = w[start + self._upload_size : start + self._layer_size]
            if isinstance(self.ansatz, QuantumCircuit):
                _append_rebound(circuit, self.ansatz, weights)
            else:
                append_layer(circuit, self.ansatz, layer, weights)
        return circuit

    def upload_weights(self) -> tuple[Bools, Bools]:
        """Which circuit weights multiply a feature, and which are the first layer's offsets."""
        layer, index = np.divmod(np.arange(self.n_circuit_weights), max(1, self._layer_size))
        uploads = index < self._upload_size
        offsets = uploads & (index % (self.n_features + 1) == self.n_features)
        return uploads & ~offsets, offsets & (layer == 0)

    def penalty_factors(self) -> Floats:
        """How much of ``alpha`` each weight bears. Biases and the first offsets bear none."""
        on_slopes, on_angles, on_head = self.recipe.penalty_factors
        head, (slopes, first_offsets) = self.head, self.upload_weights()
        circuit = np.where(slopes, on_slopes, on_angles) * ~first_offsets
        matrix = np.full(head.n_weights - head.n_scores, on_head)
        return np.concatenate([circuit, matrix, np.zeros(head.n_scores)])


@lru_cache(maxsize=32)
def _vectors(architecture: Architecture) -> tuple[ParameterVector, ParameterVector]:
    """Kept, so that one ``circuit_`` can be bound with the parameters of another."""
    return (
        ParameterVector("x", architecture.n_features),
        ParameterVector("w", architecture.n_circuit_weights),
    )


@lru_cache(maxsize=32)
def _model(architecture: Architecture) -> Model:
    x, w = map(list, _vectors(architecture))
    shorthands: dict[Parameter, Terms] = {}

    def shorthand(terms: Terms) -> Parameter:
        parameter = Parameter(f"upload{len(shorthands)}")
        shorthands[parameter] = terms
        return parameter

    circuit, n_qubits = architecture._assemble(x, w, shorthand), architecture.n_qubits
    head = architecture.head
    observables = architecture.observables or [z_on(q, n_qubits) for q in range(head.n_outputs)]
    loss = SignedSquaredError() if head.bias_only else CrossEntropy()
    lowered = lower(circuit, x, w, observables, shorthands)
    return Model(lowered, head, loss if architecture.multiclass else SquaredError())


def _append_rebound(circuit: QuantumCircuit, part: QuantumCircuit, values: Sequence[Any]) -> None:
    if any(instruction.clbits for instruction in part.data):
        part = flatten(part)  # A nested circuit may hold idle clbits, and the model has none.
    # By way of other names, since the user's parameters may be called x or w too.
    interim = ParameterVector("_interim", len(values))
    rebound = part.assign_parameters(list(interim)).assign_parameters(list(values))
    wires = dict(zip(part.qubits, circuit.qubits, strict=True))
    for instruction in rebound.data:  # Not compose, which would want the part's idle clbits.
        circuit.append(instruction.operation, [wires[qubit] for qubit in instruction.qubits])


def _check_encoding(encoding: QuantumCircuit, n_features: int) -> None:
    vectors: list[Any] = [getattr(parameter, "vector", None) for parameter in encoding.parameters]
    if not vectors or any(vector is None or vector.name != vectors[0].name for vector in vectors):
        names = ", ".join(parameter.name for parameter in encoding.parameters[:8]) or "none"
        raise CircuitError(
            "An encoding's parameters must all come from one ParameterVector, whose index is the "
            f"feature's. This one has: {names}."
        )
    if len(vectors[0]) != n_features:
        raise ConfigError(
            f"The encoding takes {len(vectors[0])} features, but the data has {n_features}."
        )
