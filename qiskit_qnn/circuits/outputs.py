"""What is read from a circuit: the values of observables, or the probabilities of its outcomes.

An observable becomes a real sum of distinct Pauli terms. For probabilities, some qubits are read,
and each outcome falls in one of some bins.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from qiskit import QuantumCircuit
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import (
    DensityMatrix,
    Operator,
    Pauli,
    PauliList,
    SparseObservable,
    SparsePauliOp,
)
from scipy.sparse import issparse

from qiskit_qnn.arrays import Bools, Floats, Ints, product
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import CircuitError

Observable: TypeAlias = SparsePauliOp | SparseObservable | Pauli | str | Operator | NDArray[Any]


def z_on(qubit: int, n_qubits: int) -> SparsePauliOp:
    """Return Z on one qubit."""
    return parity_of([qubit], n_qubits)


def parity_of(qubits: Sequence[int], n_qubits: int) -> SparsePauliOp:
    """Return the product of Z on each of these qubits."""
    return SparsePauliOp.from_sparse_list([("Z" * len(qubits), qubits, 1.0)], n_qubits)


def as_operators(observables: Observable | Sequence[Observable]) -> list[SparsePauliOp]:
    """Convert one observable or several, as matrices or in Qiskit's Pauli forms, to a list.

    >>> as_operators([[0, 1], [1, 0]])[0].to_list(), len(as_operators(["XI", np.eye(4)]))
    ([('X', (1+0j))], 2)
    """
    several = isinstance(observables, list | tuple | np.ndarray | PauliList)
    listed = list(observables) if several and not _is_table(observables) else [observables]
    if not listed:
        raise CircuitError("At least one observable is needed.")
    try:
        return [_as_operator(item) for item in listed]
    except CircuitError:
        raise
    except (QiskitError, TypeError, ValueError) as error:
        raise CircuitError(
            "An observable must be a SparsePauliOp, a Pauli, a label such as 'IZ', or a Hermitian "
            f"matrix of 2ⁿ × 2ⁿ finite numbers: {error}"
        ) from error


def _is_table(value: Any) -> bool:
    """Whether an array or a list is made of rows of numbers."""
    for _ in range(2):
        if not (isinstance(value, list | tuple | np.ndarray) and len(value)):
            return False
        value = np.asarray(value)[0] if isinstance(value, np.ndarray) else value[0]
    return isinstance(value, Number)


def _as_operator(item: Any) -> SparsePauliOp:
    if isinstance(item, SparseObservable):
        return SparsePauliOp.from_sparse_observable(item)
    if isinstance(item, Operator | DensityMatrix) or issparse(item) or _is_table(item):
        matrix = np.asarray_chkfinite(item.toarray() if issparse(item) else item, dtype=complex)
        # Qiskit's own tolerance is absolute, and would drop the terms of a small matrix.
        rounding = 1e-14 * np.abs(matrix).max()
        return SparsePauliOp.from_operator(Operator(matrix), atol=rounding, rtol=rounding)
    operator = SparsePauliOp(item)
    if operator.coeffs.dtype != object:
        return operator
    if operator.parameters:
        raise CircuitError(
            f"An observable's coefficients hold the parameter {operator.parameters[0].name!r}, but "
            "must be numbers. Bind it with assign_parameters. To train it, pass each term as an "
            "observable of its own: an estimator's head then learns their coefficients."
        )
    return SparsePauliOp(operator.paulis, operator.coeffs.astype(complex))


@dataclass(frozen=True)
class PauliSums:
    """Observables as sums of Pauli terms, in whose labels qubit 0 comes first.

    outputs = values of ``terms`` @ ``coefficients`` + ``offsets``.
    """

    terms: tuple[str, ...]
    coefficients: Floats
    offsets: Floats

    @cached_property
    def _are_the_terms(self) -> bool:
        plain = np.array_equal(self.coefficients, np.eye(len(self.offsets)))
        return plain and not self.offsets.any()

    def outputs(self, values: Floats) -> Floats:
        return values if self._are_the_terms else product(values, self.coefficients) + self.offsets

    def pullback(self, d_outputs: Floats) -> Floats:
        return d_outputs if self._are_the_terms else product(d_outputs, self.coefficients.T)


def pauli_sums(operators: Sequence[SparsePauliOp], n_qubits: int) -> PauliSums:
    """Check that the operators are Hermitian and fit the circuit, and collect their terms."""
    identity = "I" * n_qubits
    rows: dict[str, Floats] = {}
    for column, operator in enumerate(operators):
        if operator.num_qubits != n_qubits:
            raise CircuitError(
                f"Observable {column} is on {operator.num_qubits} qubits, "
                f"but the circuit has {n_qubits}."
            )
        if not np.isfinite(operator.coeffs).all():
            raise CircuitError(f"Observable {column} has a coefficient that isn't a finite number.")
        scale = np.abs(operator.coeffs).max(initial=0)
        for label, coefficient in operator.simplify(atol=0, rtol=0).to_list():
            if abs(coefficient.imag) > 1e-12 * scale:
                raise CircuitError(
                    f"Observable {column} isn't Hermitian: {label} has the factor {coefficient}."
                )
            rows.setdefault(label[::-1], np.zeros(len(operators)))[column] = coefficient.real
    offsets = rows.pop(identity, np.zeros(len(operators)))
    rows = rows or {"Z" + identity[1:]: np.zeros(len(operators))}  # A program needs a term.
    return PauliSums(tuple(rows), np.array(list(rows.values())), offsets)


#: The bin of each outcome's number, as a table or as a function. None is the number modulo bins.
Rule = tuple[int, ...] | Callable[[int], int] | None

_INTEGER_BITS = 62


def powers_of_two(n_bits: int) -> NDArray[Any]:
    """1, 2, 4 and so on, as Python's integers where their sum might overflow NumPy's."""
    return np.array([1 << k for k in range(n_bits)], int if n_bits <= _INTEGER_BITS else object)


@stored_as("Bins", "count rule")
@dataclass(frozen=True)
class Bins:
    """``count`` bins, and the rule that puts each outcome in one.

    >>> Bins(3).of_numbers(np.arange(8)).tolist()
    [0, 1, 2, 0, 1, 2, 0, 1]
    >>> Bins(2, (0, 1, 1, 0)).of_bits(np.array([[True, False], [True, True]])).tolist()
    [1, 0]
    """

    count: int
    rule: Rule = None

    def of_numbers(self, numbers: NDArray[Any]) -> Ints:
        """The bin of each outcome."""
        if self.rule is None:
            return np.asarray(numbers % self.count, dtype=np.intp)
        if isinstance(self.rule, tuple):
            return np.asarray(self._table[numbers])
        distinct, which = np.unique(numbers, return_inverse=True)
        return np.array([self.rule(number) for number in distinct.tolist()], np.intp)[which]

    def of_bits(self, bits: Bools) -> Ints:
        """The bin of each outcome whose bits lie along the last axis, with the lowest first."""
        powers = powers_of_two(bits.shape[-1])
        return self.of_numbers(bits @ (self.of_numbers(powers) if self.rule is None else powers))

    def totals(self, bins: Ints, weights: Floats | None = None) -> Floats:
        """From the (rows, ...) bins of some shots to each row's (rows, count) sums of weights."""
        rows = len(bins)
        cells = bins.reshape(rows, -1) + self.count * np.arange(rows)[:, None]
        flat = None if weights is None else weights.ravel()
        return np.bincount(cells.ravel(), flat, rows * self.count).reshape(rows, -1).astype(float)

    @cached_property
    def _table(self) -> Ints:
        return np.array(self.rule, dtype=np.intp)


@dataclass(frozen=True)
class Probabilities:
    """What ``lower`` takes in place of observables, for outputs that are the bins' probabilities.

    Bit k of an outcome's number is read from ``qubits[k]``.
    """

    qubits: tuple[int, ...]
    bins: Bins

    def outputs(self, values: Floats) -> Floats:
        return values

    def pullback(self, d_outputs: Floats) -> Floats:
        return d_outputs

    def terms(self, n_qubits: int) -> tuple[str, ...]:
        """A Z for each bit, with qubit 0 first."""
        if not set(self.qubits) <= set(range(n_qubits)):
            raise CircuitError(f"Can't read the qubits {self.qubits} of a circuit on {n_qubits}.")
        return tuple("I" * qubit + "Z" + "I" * (n_qubits - 1 - qubit) for qubit in self.qubits)


def probabilities_of(
    qubits: Sequence[int], count: int, rule: Sequence[int] | Callable[[int], int] | None = None
) -> Probabilities:
    """The probabilities of ``count`` bins, read from those of the qubits that can change a bin.

    ``rule`` gives the bin of each outcome's number, whose lowest bit is that of ``qubits[0]``.
    Without one, the bin is the number modulo ``count``.

    >>> probabilities_of(range(50), 4)
    Probabilities(qubits=(0, 1), bins=Bins(count=4, rule=None))
    >>> probabilities_of([3, 5], 2, [1, 1, 0, 0])
    Probabilities(qubits=(5,), bins=Bins(count=2, rule=(1, 0)))
    """
    qubits, count = tuple(map(int, qubits)), int(count)
    if not qubits or len(set(qubits)) < len(qubits) or count < 1:
        raise CircuitError(f"Can't read {count} bins from the qubits {qubits}.")
    if rule is None and count.bit_count() == 1:
        qubits = qubits[: max(1, count.bit_length() - 1)]
    if rule is None or callable(rule):
        return Probabilities(qubits, Bins(count, rule))

    table = np.asarray(rule, dtype=np.intp)
    if table.shape != (1 << len(qubits),) or table.min() < 0 or table.max() >= count:
        raise CircuitError(f"Each of {1 << len(qubits)} outcomes needs a bin below {count}.")
    for bit in reversed(range(len(qubits))):
        halves = table.reshape(-1, 2, 1 << bit)
        if len(qubits) > 1 and np.array_equal(halves[:, 0], halves[:, 1]):
            qubits, table = qubits[:bit] + qubits[bit + 1 :], halves[:, 0].ravel()
    return Probabilities(qubits, Bins(count, tuple(table.tolist())))


def users_qubits(circuit: QuantumCircuit) -> list[int]:
    """Return the qubits of the circuit as it was written, wherever a transpiler has put them."""
    layout = circuit.layout
    return list(layout.final_index_layout() if layout else range(circuit.num_qubits))
