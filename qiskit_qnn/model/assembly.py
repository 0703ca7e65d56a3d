"""Putting a model's circuit together from an encoding and layers of an ansatz."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter, ParameterVector

from qiskit_qnn.arrays import Bools
from qiskit_qnn.circuits.amplitudes import amplitude_encoding, is_amplitude_encoding, qubits_for
from qiskit_qnn.circuits.decomposition import flatten
from qiskit_qnn.circuits.expressions import ONE, Terms
from qiskit_qnn.circuits.layers import append_layer, layer_size
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.roles import Roles, columns_in_ansatz, feature_columns

Encoding: TypeAlias = Literal["reuploading", "angle", "amplitude"] | QuantumCircuit
_NamedAnsatz = Literal["linear", "strongly_entangling", "separable", "qcnn"]
Ansatz: TypeAlias = _NamedAnsatz | QuantumCircuit | None


class Assembly:
    """The gates of a model, and the order of its circuit weights.

    The weights of the user's encoding come first. Then each layer has its feature mixing, if the
    encoding is "reuploading", and the weights of its ansatz. Without an ansatz, the encoding is
    what each layer holds. ``tied_weights`` are weights of the encoding that the ansatz uses too.
    """

    def __init__(
        self,
        encoding: Encoding,
        ansatz: Ansatz,
        input_params: Sequence[str] | None,
        tied_weights: Sequence[str],
        *,
        n_features: int,
        n_qubits: int,
        n_layers: int,
    ) -> None:
        self._encoding, self._ansatz = encoding, ansatz
        self._n_features, self._n_qubits, self._n_layers = n_features, n_qubits, n_layers
        self._check_widths()
        columns = feature_columns(encoding, ansatz, input_params, n_features)
        self._in_encoding = Roles.of(encoding, columns)
        if input_params is None:
            columns = columns_in_ansatz(ansatz, columns, n_features)
        self._in_ansatz = Roles.of(ansatz, columns, tied_weights)

        self._n_leading = 0 if ansatz is None else len(self._in_encoding.weights)
        self._upload_size = n_qubits * (n_features + 1) if encoding == "reuploading" else 0
        repeated = self._in_encoding if ansatz is None else self._in_ansatz
        n_angles = (
            layer_size(ansatz, n_qubits) if isinstance(ansatz, str) else len(repeated.weights)
        )
        self._layer_size = self._upload_size + n_angles
        self.n_weights = self._n_leading + n_layers * self._layer_size
        #: How many of those mix the features, classically, before a gate gets the result.
        self.n_mixing_weights = n_layers * self._upload_size

    def _check_widths(self) -> None:
        n_features, n_qubits = self._n_features, self._n_qubits
        if self._encoding == "angle" and n_qubits != n_features:
            raise ConfigError(
                f"encoding='angle' takes one qubit per feature, but there are {n_features} "
                f"features and {n_qubits} qubits. encoding='reuploading' takes any number."
            )
        if self._encoding == "amplitude" and n_qubits < qubits_for(n_features):
            raise ConfigError(
                f"encoding='amplitude' needs {qubits_for(n_features)} qubits for {n_features} "
                f"features, but the model has {n_qubits}."
            )
        for role, part in (("encoding", self._encoding), ("ansatz", self._ansatz)):
            if isinstance(part, QuantumCircuit) and part.num_qubits != n_qubits:
                raise ConfigError(
                    f"The {role} has {part.num_qubits} qubits, but the model has {n_qubits}."
                )

    def circuit(
        self, x: Sequence[Any], w: Sequence[Any], upload_angle: Callable[[Terms], Any]
    ) -> QuantumCircuit:
        """The circuit over these features and weights. ``upload_angle`` writes a mixed angle."""
        circuit, d = QuantumCircuit(self._n_qubits, name="qnn"), self._n_features
        if self._ansatz is not None:
            self._append_encoding(circuit, x, w)
        leading = {name: w[place] for name, place in self._in_encoding.weights.items()}
        for layer in range(self._n_layers):
            start = self._n_leading + layer * self._layer_size
            for qubit, first in enumerate(range(start, start + self._upload_size, d + 1)):
                # W·x/√d + c. The 1/√d lets one learning rate, and one penalty, suit any d.
                terms = {(j, first + j): 1 / math.sqrt(d) for j in range(d)}
                circuit.rx(upload_angle({**terms, (ONE, first + d): 1.0}), qubit)
            weights = w[start + self._upload_size : start + self._layer_size]
            if self._ansatz is None:
                self._append_encoding(circuit, x, weights)
            elif isinstance(self._ansatz, str):
                append_layer(circuit, self._ansatz, layer, weights)
            else:
                _append_rebound(circuit, self._ansatz, leading | self._in_ansatz.values(x, weights))
        return circuit

    def _append_encoding(self, circuit: QuantumCircuit, x: Sequence[Any], w: Sequence[Any]) -> None:
        """Append an encoding that is applied once. "reuploading" adds nothing here."""
        if isinstance(self._encoding, QuantumCircuit):
            _append_rebound(circuit, self._encoding, self._in_encoding.values(x, w))
        elif self._encoding == "amplitude":
            circuit.append(amplitude_encoding(x), range(qubits_for(len(x))))
        elif self._encoding == "angle":
            for qubit, feature in enumerate(x):
                circuit.rx(feature, qubit)

    def places_of_parameters(self) -> dict[str, list[int]]:
        """Where each weight of the user's circuits is, by its name: once, or in every layer."""
        leading, repeated = self._in_encoding.weights, self._in_ansatz.weights
        if self._ansatz is None:
            leading, repeated = {}, leading
        places = {name: [place] for name, place in leading.items()}
        for name, place in repeated.items():
            first = self._n_leading + self._upload_size + place
            places.setdefault(name, []).extend(range(first, self.n_weights, self._layer_size))
        return places

    def upload_weights(self) -> tuple[Bools, Bools]:
        """Masks of the circuit's weights: the features' slopes, and the first layer's offsets."""
        layer, index = np.divmod(np.arange(self.n_weights), max(1, self._layer_size))
        uploads = index < self._upload_size
        offsets = uploads & (index % (self._n_features + 1) == self._n_features)
        return uploads & ~offsets, offsets & (layer == 0)


def _append_rebound(circuit: QuantumCircuit, part: QuantumCircuit, values: dict[str, Any]) -> None:
    """Append a user's circuit, with each parameter replaced by the value for its name."""
    if any(instruction.clbits for instruction in part.data):
        part = flatten(part)  # A nested circuit may hold idle clbits, and the model has none.
    part, states = _without_plain_amplitudes(part, values)
    ordered = [values[parameter.name] for parameter in part.parameters]
    # By way of other names, since the user's parameters may be called x or w too.
    interim = ParameterVector("_interim", len(ordered))
    rebound = part.assign_parameters(list(interim)).assign_parameters(ordered)
    wires = dict(zip(part.qubits, circuit.qubits, strict=True))
    # Not compose, which would want the part's idle clbits.
    for place, instruction in enumerate(rebound.data):
        operation = instruction.operation
        if is_amplitude_encoding(operation):  # One from a model file has lost its definition.
            operation = amplitude_encoding(states.get(place, operation.params))
        circuit.append(operation, [wires[qubit] for qubit in instruction.qubits])


def _without_plain_amplitudes(
    part: QuantumCircuit, values: dict[str, Any]
) -> tuple[QuantumCircuit, dict[int, list[Any]]]:
    """Empty each amplitude encoding of plain parameters, and give its values by its place.

    Qiskit's time to assign one instruction's parameters grows with the square of their number.
    """
    states = {
        place: [values[amplitude.name] for amplitude in step.params]
        for place, step in enumerate(part.data)
        if is_amplitude_encoding(step) and all(isinstance(a, Parameter) for a in step.params)
    }
    if not states:
        return part, states
    rest = part.copy_empty_like()
    for place, step in enumerate(part.data):
        empty = Instruction(step.name, len(step.qubits), 0, [])
        rest.append(step.replace(operation=empty) if place in states else step)
    return rest, states
