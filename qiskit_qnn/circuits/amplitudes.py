"""Preparing a state from its amplitudes: by ordinary gates, or by handing it to a simulator.

A preparation is Qiskit's ``initialize``, or the instruction in Qiskit Machine Learning's
``raw_feature_vector``, whose amplitudes are parameters. Either resets its qubits first, which
changes nothing while they are still in |0⟩.

A real vector is prepared by a tree of uniformly controlled RY gates (Möttönen et al., 2005). Level
k of the tree turns the k-th highest qubit, by one angle for each value of the k qubits above it.
That takes 2ᵏ plain RY gates with a CX after each, whose controls follow a Gray code. So n qubits
take 2ⁿ - 1 rotations, and the gates are the same for every vector. A complex vector takes that tree
for its magnitudes, and then one of RZ gates for its phases.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Instruction, Operation, ParameterVector
from qiskit.circuit.library import Initialize, RYGate, RZGate, StatePreparation
from qiskit.quantum_info import Statevector
from scipy.linalg import hadamard
from scipy.sparse import issparse

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.circuits.dynamic import as_unitary, subcircuit
from qiskit_qnn.errors import CircuitError, DataError

# Known by its name, because a model file holds it as a plain ``Instruction``.
_AMPLITUDES = "ParameterizedInitialize"
_MOST_QUBITS_OF_CONSTANT_GATES, _MOST_QUBITS_BESIDE_A_STATE = 4, 8


class Loaded(NamedTuple):
    """A state that a simulator loads. The first of its qubits is an index's lowest bit."""

    amplitudes: list[Any]
    qubits: list[int]


class Tree:
    """The gates that prepare amplitudes which hold parameters, and those gates' own parameters.

    Probes are gates before the tree, which leave |0…0⟩ alone while their angles are 0. Each tilts
    it towards one basis state, and so measures a derivative by the vector. The tree's own angles
    can't: where a vector has two zeros side by side, no small change of one reaches the second.
    """

    def __init__(self, amplitudes: Sequence[Any], number: int, phases: bool, probes: bool) -> None:
        self.amplitudes = list(amplitudes)
        self._has_phases = phases or any(isinstance(a, complex) and a.imag for a in amplitudes)
        self._size = len(amplitudes) - 1
        n_angles = self._size * (1 + self._has_phases)
        self.angles = list(ParameterVector(f"_tree{number}", n_angles))
        self.probes = list(ParameterVector(f"_probe{number}", n_angles * probes))

    def append_to(self, circuit: QuantumCircuit, qubits: Sequence[int]) -> None:
        if self.probes:
            # The first RY of each level is a quarter turn, which makes the uniform superposition.
            firsts = {2**level - 1 for level in range(len(qubits))}
            turns = [p + np.pi / 2 if gate in firsts else p for gate, p in enumerate(self.probes)]
            append_tree(circuit, qubits, turns)
            circuit.h(qubits)
        append_tree(circuit, qubits, self.angles)

    def angles_of(self, vectors: NDArray[Any]) -> Floats:
        """Give the values of ``angles`` that prepare each of (…, 2ⁿ) vectors."""
        require_nonzero(vectors)
        return tree_angles(self._typed(vectors))

    def gradient(self, vectors: NDArray[Any], d_probes: Floats) -> NDArray[Any]:
        """Take the derivatives by the probes to those by the vectors' entries."""
        vectors, slopes, phases = self._typed(vectors), d_probes, 1.0
        if self._has_phases:
            slopes = d_probes[..., : self._size] + 1j * d_probes[..., self._size :]
            vectors, phases = np.abs(vectors), np.exp(1j * np.angle(vectors))
        levels, norms = _branch_angles(vectors)
        gradient = np.zeros((*slopes.shape[:-1], self._size + 1), slopes.dtype)
        # A probe of δ adds -δ/2 of its basis state, or -iδ/2 if it is an RZ. The tree then carries
        # that to the vector's space.
        gradient[..., _probed_states(len(levels))] = -2 * slopes / norms
        for level, angles in enumerate(levels):
            halves = gradient.reshape(*gradient.shape[:-1], 2**level, 2, -1)
            low, high = halves[..., 0, :], halves[..., 1, :]
            cos, sin = np.cos(angles / 2)[..., None], np.sin(angles / 2)[..., None]
            turned = np.stack([cos * low - sin * high, sin * low + cos * high], axis=-2)
            gradient = turned.reshape(gradient.shape)
        return gradient * phases

    def _typed(self, vectors: NDArray[Any]) -> NDArray[Any]:
        # Adding 0 turns -0.0 into 0.0, whose angle differs by a whole turn.
        if self._has_phases:
            return np.asarray(vectors + 0j)
        if vectors.imag.any():
            raise ValueError("These gates prepare only real vectors.")
        return np.asarray(vectors.real + 0.0)


def amplitude_encoding(amplitudes: Sequence[Any]) -> Instruction:
    """The instruction that prepares these amplitudes, padded with zeros and normalised."""
    from qiskit_machine_learning.circuit.library.raw_feature_vector import ParameterizedInitialize

    padding = 2 ** qubits_for(len(amplitudes)) - len(amplitudes)
    return ParameterizedInitialize([*amplitudes, *[0.0] * padding])  # type: ignore[no-untyped-call]


def qubits_for(n_amplitudes: int) -> int:
    """How many qubits hold that many amplitudes."""
    return max(1, (n_amplitudes - 1).bit_length())


def is_amplitude_encoding(operation: Operation | CircuitInstruction) -> bool:
    return bool(operation.name == _AMPLITUDES)


def is_preparation(operation: Operation) -> bool:
    return isinstance(operation, Initialize) or is_amplitude_encoding(operation)


def storable(preparation: Instruction) -> Instruction:
    """Give a form that QPY can write. It fails on amplitudes that are still parameters."""
    if not is_amplitude_encoding(preparation):
        return preparation
    return Instruction(_AMPLITUDES, preparation.num_qubits, 0, preparation.params)


def preparations_in(circuit: QuantumCircuit) -> Iterator[Instruction]:
    """The circuit's preparations, those inside other instructions too."""
    for instruction in circuit.data:
        if not instruction.is_standard_gate():
            if is_preparation(operation := instruction.operation):
                yield operation
            for inner in getattr(operation, "blocks", [subcircuit(instruction)]):
                yield from () if inner is None else preparations_in(inner)


def with_preparations_as_gates(
    circuit: QuantumCircuit, *, phases: bool = False, probes: bool = False
) -> tuple[QuantumCircuit, list[Tree]]:
    """The unitary circuit with gates in place of its preparations, and those gates' parameters.

    ``phases`` is for complex features, and ``probes`` for derivatives by the amplitudes.
    """
    trees: list[Tree] = []

    def append(result: QuantumCircuit, preparation: Instruction, qubits: list[int]) -> None:
        if isinstance(preparation, Initialize):
            result.append(preparation.definition.data[-1].operation, qubits)
        elif preparation.is_parameterized():
            trees.append(Tree(preparation.params, len(trees), phases, probes))
            trees[-1].append_to(result, qubits)
        else:
            _append_constant(result, qubits, [complex(value) for value in preparation.params])

    return _replace_preparations(as_unitary(circuit), append), trees


def without_preparation(circuit: QuantumCircuit) -> tuple[QuantumCircuit, Loaded] | None:
    """Take out the one preparation of a unitary circuit, if a simulator had better load its state.

    A loaded state has to be simulated whole, with no light cones. So a small one in a wide circuit
    stays gates, as do several states, and a constant one that takes few gates.
    """
    found: list[Loaded] = []
    rest = _replace_preparations(circuit, lambda _, it, on: found.append(Loaded(it.params, on)))
    if len(found) != 1:
        return None
    amplitudes, qubits = found[0]
    is_vector = len(amplitudes) == 2 ** len(qubits)  # ``initialize`` also takes labels.
    is_worth_it = len(qubits) > _MOST_QUBITS_OF_CONSTANT_GATES or _holds_parameters(amplitudes)
    is_most = circuit.num_qubits - len(qubits) <= _MOST_QUBITS_BESIDE_A_STATE
    return (rest, found[0]) if is_vector and is_worth_it and is_most else None


def as_rows(X: Any) -> Any:
    """Make one ``Statevector``, or several, into an array. Anything else stays as it is."""
    is_listed = isinstance(X, list | tuple) or getattr(X, "dtype", None) == np.dtype(object)
    if isinstance(X, Statevector) or (is_listed and any(isinstance(row, Statevector) for row in X)):
        states = [X] if isinstance(X, Statevector) else list(X)
        if len({len(state) for state in states}) > 1:
            raise DataError("The states must all have the same number of qubits.")
        return np.array(states, dtype=complex)[0 if isinstance(X, Statevector) else ...]
    return X


def split_complex(X: Any, takes_states: bool) -> tuple[Any, Floats | None]:
    """Take the imaginary parts, if there are any, off rows that scikit-learn is to check."""
    X = as_rows(X)
    if not takes_states:
        if getattr(getattr(X, "dtype", None), "kind", None) == "c":
            raise DataError(
                "Complex data not supported by this encoding, whose angles must be real. "
                "encoding='amplitude' takes complex rows and Statevectors."
            )
    elif np.iscomplexobj(X) and not issparse(X):
        table = np.asarray(X)
        return X.apply(np.real) if hasattr(X, "columns") else table.real, table.imag
    return X, None


def join_complex(checked: Floats, imaginary: Floats | None) -> Floats:
    """Put the imaginary parts back. Rows without any stay real, and so take fewer gates."""
    if imaginary is None or not imaginary.any():
        return checked
    rows = checked.astype(complex, order="C")
    rows.imag = imaginary
    return rows


def require_nonzero(vectors: NDArray[Any]) -> None:
    """Refuse (…, rows, amplitudes) if a row can't be normalised."""
    if len(empty := np.argwhere(~np.any(vectors, axis=-1))):
        raise DataError(
            f"Row {empty[0, -1]} holds only zeros, and amplitude encoding can't "
            "normalise that to a state. Drop the row, or add a constant column to the features."
        )
    if len(spoilt := np.argwhere(~np.isfinite(vectors).all(axis=-1))):
        raise DataError(f"Row {spoilt[0, -1]} holds NaN or infinity, so it isn't a state.")


def _holds_parameters(amplitudes: Sequence[Any]) -> bool:
    return any(getattr(amplitude, "parameters", None) for amplitude in amplitudes)


def _replace_preparations(
    circuit: QuantumCircuit, append: Callable[[QuantumCircuit, Instruction, list[int]], None]
) -> QuantumCircuit:
    """Copy the circuit, and call ``append`` with the copy, each preparation and its qubits."""
    if next(preparations_in(circuit), None) is None:
        return circuit
    result = QuantumCircuit(circuit.qubits, circuit.clbits, name=circuit.name)
    touched: set[int] = set()
    for operation, qubits, clbits in _opened(circuit):
        if not is_preparation(operation):
            result.append(operation, qubits, clbits)
        elif touched.intersection(qubits):
            raise CircuitError(
                f"The circuit must be unitary, but holds {operation.name!r} after other gates on "
                "the same qubits, which it would reset. A state can be prepared only at the start."
            )
        else:
            append(result, operation, qubits)
        if operation.name not in ("barrier", "delay"):
            touched.update(qubits)
    return result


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
        inner = subcircuit(instruction)
        if inner is None or next(preparations_in(inner), None) is None:
            yield instruction.operation, qubits, clbits
            continue
        for operation, own_qubits, own_clbits in _opened(inner):
            yield operation, [qubits[i] for i in own_qubits], [clbits[i] for i in own_clbits]


def append_tree(circuit: QuantumCircuit, qubits: Sequence[int], angles: Sequence[Any]) -> None:
    """Append the tree of RY gates, and that of RZ gates if there are angles for it too.

    The first of ``qubits`` is the lowest bit of an entry's index.
    """
    remaining = iter(angles)
    for rotation in (RYGate, RZGate)[: len(angles) // (2 ** len(qubits) - 1)]:
        for level in range(len(qubits)):
            target, *controls = qubits[len(qubits) - 1 - level :]
            codes = _gray_codes(level)
            for changed in (codes ^ np.roll(codes, -1)).tolist():
                circuit.append(rotation(next(remaining)), [target], copy=False)
                if controls:
                    circuit.cx(controls[changed.bit_length() - 1], target)


def tree_angles(vectors: NDArray[Any]) -> Floats:
    """The angles that prepare each of (…, 2ⁿ) vectors: 2ⁿ - 1, or twice as many if complex."""
    trees = (
        [_branch_angles(vectors)[0]]
        if np.isrealobj(vectors)
        else [_branch_angles(np.abs(vectors))[0], _branch_phases(np.angle(vectors))]
    )
    by_level = [angles @ _to_gates(k) for levels in trees for k, angles in enumerate(levels)]
    return np.concatenate(by_level, axis=-1)


def _branch_phases(phases: Floats) -> list[Floats]:
    """Each level's RZ angle for each value of its controls: the phase between two branches."""
    levels: list[Floats] = []
    while phases.shape[-1] > 1:
        low, high = phases[..., 0::2], phases[..., 1::2]
        levels.insert(0, high - low)
        phases = (low + high) / 2
    return levels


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
