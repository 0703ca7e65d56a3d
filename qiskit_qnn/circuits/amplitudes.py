"""Preparing a state from its amplitudes, with ordinary gates.

A preparation is Qiskit's ``initialize``, or the instruction in Qiskit Machine Learning's
``raw_feature_vector``, whose amplitudes are parameters. Either resets its qubits first, which
changes nothing while they are still in |0⟩.

A real vector is prepared by a tree of uniformly controlled RY gates (Möttönen et al., 2005). Level
k of the tree turns the k-th highest qubit, by one angle for each value of the k qubits above it.
That takes 2ᵏ plain RY gates with a CX after each, whose controls follow a Gray code. So n qubits
take 2ⁿ - 1 rotations, and the gates are the same for every vector.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qiskit import QuantumCircuit
from qiskit.circuit import (
    CircuitInstruction,
    Instruction,
    Operation,
    Parameter,
    ParameterExpression,
    ParameterVector,
)
from qiskit.circuit.library import Initialize, StatePreparation
from scipy.linalg import hadamard

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.circuits.angles import AngleMap, Trace
from qiskit_qnn.circuits.expressions import Terms
from qiskit_qnn.errors import CircuitError, DataError

# Known by its name, because a model file holds it as a plain ``Instruction``.
_AMPLITUDES = "ParameterizedInitialize"


class Loading(NamedTuple):
    """Amplitudes that hold parameters, and the new parameters of the gates that prepare them."""

    amplitudes: list[Any]
    angles: list[Parameter]
    #: Empty unless derivatives by the amplitudes are wanted. See ``_append_probes``.
    probes: list[Parameter]


def amplitude_encoding(amplitudes: Sequence[Any]) -> Instruction:
    """The instruction that prepares these amplitudes, padded with zeros and normalised."""
    from qiskit_machine_learning.circuit.library.raw_feature_vector import ParameterizedInitialize

    padding = 2 ** qubits_for(len(amplitudes)) - len(amplitudes)
    return ParameterizedInitialize([*amplitudes, *[0.0] * padding])  # type: ignore[no-untyped-call]


def qubits_for(n_amplitudes: int) -> int:
    """How many qubits hold that many amplitudes."""
    return max(1, (n_amplitudes - 1).bit_length())


def is_amplitude_encoding(operation: Operation) -> bool:
    return bool(operation.name == _AMPLITUDES)


def is_preparation(operation: Operation) -> bool:
    return isinstance(operation, Initialize) or is_amplitude_encoding(operation)


def storable(preparation: Instruction) -> Instruction:
    """The preparation in a form that QPY can write: it asks an instruction for its definition."""
    if not is_amplitude_encoding(preparation):
        return preparation
    return Instruction(_AMPLITUDES, preparation.num_qubits, 0, preparation.params)


def preparations_in(circuit: QuantumCircuit) -> Iterator[Instruction]:
    """The circuit's preparations, those inside other instructions too."""
    for instruction in circuit.data:
        if not instruction.is_standard_gate():
            if is_preparation(instruction.operation):
                yield instruction.operation
            elif (inner := _subcircuit(instruction)) is not None:
                yield from preparations_in(inner)


def with_preparations_as_gates(
    circuit: QuantumCircuit, probes: bool = False
) -> tuple[QuantumCircuit, list[Loading]]:
    """The circuit with gates in place of its preparations, and what those gates' angles mean."""
    if next(preparations_in(circuit), None) is None:
        return circuit, []
    result = QuantumCircuit(circuit.qubits, circuit.clbits, name=circuit.name)
    loadings: list[Loading] = []
    touched: set[int] = set()
    for operation, qubits, clbits in _opened(circuit):
        if not is_preparation(operation):
            result.append(operation, qubits, clbits)
        elif touched.intersection(qubits):
            raise CircuitError(
                f"The circuit must be unitary, but holds {operation.name!r} after other gates on "
                "the same qubits, which it would reset. A state can be prepared only at the start."
            )
        elif isinstance(operation, Initialize):
            result.append(operation.definition.data[-1].operation, qubits)
        elif any(getattr(amplitude, "parameters", None) for amplitude in operation.params):
            loadings.append(_append_loading(result, qubits, operation, len(loadings), probes))
        else:
            _append_constant(result, qubits, [complex(value) for value in operation.params])
        if operation.name not in ("barrier", "delay"):
            touched.update(qubits)
    return result, loadings


def require_nonzero(vectors: NDArray[Any]) -> None:
    """Refuse (…, rows, amplitudes) if a row holds only zeros."""
    if len(empty := np.argwhere(~np.any(vectors, axis=-1))):
        raise DataError(
            f"Row {empty[0, -1]} holds only zeros, and amplitude encoding can't "
            "normalise that to a state. Drop the row, or add a constant column to the features."
        )


def _append_loading(
    circuit: QuantumCircuit, qubits: list[int], operation: Instruction, number: int, probes: bool
) -> Loading:
    n_gates = 2 ** len(qubits) - 1
    loading = Loading(
        list(operation.params),
        list(ParameterVector(f"_tree{number}", n_gates)),
        list(ParameterVector(f"_probe{number}", n_gates * probes)),
    )
    if probes:
        _append_probes(circuit, qubits, loading.probes)
    append_tree(circuit, qubits, loading.angles)
    return loading


def _append_constant(circuit: QuantumCircuit, qubits: list[int], values: list[complex]) -> None:
    vector = np.array(values)
    require_nonzero(vector[None])
    if vector.imag.any():
        circuit.append(StatePreparation(vector, normalize=True), qubits)
    else:
        append_tree(circuit, qubits, tree_angles(vector.real).tolist())


def _opened(circuit: QuantumCircuit) -> Iterator[tuple[Any, list[int], list[int]]]:
    """Each operation with its qubits and clbits. Those that hold a preparation are opened."""
    for instruction in circuit.data:
        qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        clbits = [circuit.find_bit(clbit).index for clbit in instruction.clbits]
        inner = _subcircuit(instruction)
        if inner is None or next(preparations_in(inner), None) is None:
            yield instruction.operation, qubits, clbits
            continue
        for operation, own_qubits, own_clbits in _opened(inner):
            yield operation, [qubits[i] for i in own_qubits], [clbits[i] for i in own_clbits]


def _subcircuit(instruction: CircuitInstruction) -> QuantumCircuit | None:
    """The circuit that was appended as this instruction. A ``Gate`` can hold no preparation."""
    if instruction.is_standard_gate() or type(instruction.operation) is not Instruction:
        return None
    return instruction.operation.definition


class AmplitudeAngleMap(AngleMap):
    """Computes each loading's angles from a row, and passes them on as more features.

    The columns are the features, then every loading's angles, then every loading's probes.
    """

    def __init__(
        self,
        expressions: Sequence[ParameterExpression],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        shorthands: Mapping[Parameter, Terms] | None,
        loadings: Sequence[Loading],
    ) -> None:
        angles = [angle for loading in loadings for angle in loading.angles]
        probes = [probe for loading in loadings for probe in loading.probes]
        super().__init__(expressions, [*inputs, *angles, *probes], weights, shorthands)
        self._amplitudes = [Amplitudes(loading.amplitudes, inputs) for loading in loadings]
        self._n_inputs, self._n_probes = len(inputs), len(probes)
        self.affine_terms = None
        # The probes measure the derivatives by the amplitudes, so the trees need no shifts.
        in_trees = set(angles)
        self.feature_slots -= {s for s, e in enumerate(expressions) if e.parameters <= in_trees}

    def __call__(self, features: Floats, weights: Floats) -> Trace:
        angles = [tree_angles(amplitudes(features)) for amplitudes in self._amplitudes]
        probes = np.zeros((*features.shape[:-1], self._n_probes))
        return super().__call__(np.concatenate([features, *angles, probes], axis=-1), weights)

    def feature_gradient_by_row(self, trace: Trace, d_angles: Floats) -> Floats:
        """Return each row's derivatives by the features: NaN for loaded ones, without probes."""
        d_columns = super().feature_gradient_by_row(trace, d_angles)
        features = trace.columns[..., 1 : 1 + self._n_inputs]
        gradient, start = d_columns[..., : self._n_inputs], self.n_features - self._n_probes
        for amplitudes in self._amplitudes:
            if not self._n_probes:
                gradient[..., amplitudes.columns] = np.nan
                continue
            stop = start + amplitudes.count - 1
            d_amplitudes = _vector_gradient(amplitudes(features), d_columns[..., start:stop])
            gradient, start = gradient + amplitudes.pullback(features, d_amplitudes), stop
        return gradient


class Amplitudes:
    """The amplitudes of one loading, before they are normalised, as a function of the features."""

    def __init__(self, amplitudes: Sequence[object], inputs: Sequence[Parameter]) -> None:
        self.count, known = len(amplitudes), set(inputs)
        self._constants, varying = np.zeros(self.count), dict[int, ParameterExpression]()
        for place, amplitude in enumerate(amplitudes):
            if isinstance(amplitude, ParameterExpression) and amplitude.parameters:
                if not amplitude.parameters <= known:
                    raise CircuitError(
                        f"The amplitude {amplitude} holds a weight. Amplitudes may depend only "
                        "on features, so list its parameters in input_params."
                    )
                varying[place] = amplitude
            elif (number := complex(amplitude)).imag:  # type: ignore[call-overload]
                raise CircuitError(f"Amplitudes that hold features must be real, not {number}.")
            else:
                self._constants[place] = number.real
        used = {parameter for amplitude in varying.values() for parameter in amplitude.parameters}
        #: Those of the features that the amplitudes depend on.
        self.columns = [column for column, feature in enumerate(inputs) if feature in used]
        self._places, self._map = list(varying), AngleMap(list(varying.values()), inputs, [])

    def __call__(self, features: Floats) -> Floats:
        vectors = np.tile(self._constants, (*features.shape[:-1], 1))
        vectors[..., self._places] = self._map(features, np.zeros(0)).angles
        require_nonzero(vectors)
        return vectors

    def pullback(self, features: Floats, d_amplitudes: Floats) -> Floats:
        """From each row's derivatives by the amplitudes to those by the features."""
        trace = self._map(features, np.zeros(0))
        return self._map.feature_gradient_by_row(trace, d_amplitudes[..., self._places])


def append_tree(circuit: QuantumCircuit, qubits: Sequence[int], angles: Sequence[Any]) -> None:
    """Append the tree's gates. The first of ``qubits`` is the lowest bit of an entry's index."""
    remaining = iter(angles)
    for level in range(len(qubits)):
        target, *controls = qubits[len(qubits) - 1 - level :]
        codes = _gray_codes(level)
        for changed in (codes ^ np.roll(codes, -1)).tolist():
            circuit.ry(next(remaining), target)
            if controls:
                circuit.cx(controls[changed.bit_length() - 1], target)


def tree_angles(vectors: Floats) -> Floats:
    """The gate angles, (…, 2ⁿ - 1), that prepare each of (…, 2ⁿ) vectors, normalised."""
    levels, _ = _branch_angles(vectors)
    return np.concatenate([angles @ _to_gates(k) for k, angles in enumerate(levels)], axis=-1)


def _append_probes(circuit: QuantumCircuit, qubits: Sequence[int], probes: Sequence[Any]) -> None:
    """Gates that leave |0…0⟩ alone while the probes are 0. Each probe tilts it to one basis state.

    They go before the tree, to differentiate by the vector. The tree's own angles can't do that:
    where a vector has two zeros side by side, no small change of an angle reaches the second.
    """
    # The first gate of each level is a quarter turn, which makes the uniform superposition.
    firsts = {2**level - 1 for level in range(len(qubits))}
    angles = [probe + np.pi / 2 if gate in firsts else probe for gate, probe in enumerate(probes)]
    append_tree(circuit, qubits, angles)
    circuit.h(qubits)


def _vector_gradient(vectors: Floats, d_probes: Floats) -> Floats:
    """The derivatives by the vectors' entries, from those by the probes."""
    levels, norms = _branch_angles(vectors)
    gradient = np.zeros(vectors.shape)
    # A probe of δ adds -δ/2 of its basis state, which the tree then carries to the vector's space.
    gradient[..., _probed_states(len(levels))] = -2 * d_probes / norms
    for level, angles in enumerate(levels):
        halves = gradient.reshape(*vectors.shape[:-1], 2**level, 2, -1)
        low, high = halves[..., 0, :], halves[..., 1, :]
        cos, sin = np.cos(angles / 2)[..., None], np.sin(angles / 2)[..., None]
        turned = np.stack([cos * low - sin * high, sin * low + cos * high], axis=-2)
        gradient = turned.reshape(vectors.shape)
    return gradient


def _branch_angles(vectors: Floats) -> tuple[list[Floats], Floats]:
    """Each level's angle for each value of its controls, and the vectors' norms.

    The last level sees the entries themselves, so it also gives them their signs.
    """
    levels: list[Floats] = []
    while vectors.shape[-1] > 1:
        low, high = vectors[..., 0::2], vectors[..., 1::2]
        levels.insert(0, 2 * np.arctan2(high, low))
        vectors = np.hypot(low, high)
    return levels, vectors


def _gray_codes(n_bits: int) -> Ints:
    numbers = np.arange(2**n_bits)
    codes: Ints = numbers ^ (numbers >> 1)
    return codes


@cache
def _to_gates(level: int) -> Floats:
    """The matrix from a level's angles by control value to those of its plain RY gates."""
    matrix: Floats = hadamard(2**level)[:, _gray_codes(level)] / 2**level
    return matrix


def _probed_states(n_qubits: int) -> Ints:
    """The basis state of each probe: its gate's target, and the controls that have flipped it."""
    return np.concatenate(
        [(2 * _gray_codes(level) + 1) << (n_qubits - 1 - level) for level in range(n_qubits)]
    )
