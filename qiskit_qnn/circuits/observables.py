"""Observables as real sums of distinct Pauli terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Pauli, PauliList, SparseObservable, SparsePauliOp

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.products import product
from qiskit_qnn.errors import CircuitError

Observable: TypeAlias = SparsePauliOp | SparseObservable | Pauli | str


def z_on(qubit: int, n_qubits: int) -> SparsePauliOp:
    """Return Z on one qubit."""
    return parity_of([qubit], n_qubits)


def parity_of(qubits: Sequence[int], n_qubits: int) -> SparsePauliOp:
    """Return the product of Z on each of these qubits."""
    return SparsePauliOp.from_sparse_list([("Z" * len(qubits), qubits, 1.0)], n_qubits)


def as_operators(observables: Observable | Sequence[Observable]) -> list[SparsePauliOp]:
    """Convert one observable or several, in any of Qiskit's Pauli forms, to a list."""
    several = isinstance(observables, list | tuple | np.ndarray | PauliList)
    listed = list(observables) if several else [observables]
    if not listed:
        raise CircuitError("At least one observable is needed.")
    try:
        return [
            SparsePauliOp.from_sparse_observable(item)
            if isinstance(item, SparseObservable)
            else SparsePauliOp(item)
            for item in listed
        ]
    except (QiskitError, TypeError) as error:
        raise CircuitError(
            f"An observable must be a SparsePauliOp, a Pauli or a label such as 'IZ': {error}"
        ) from error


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
        if operator.coeffs.dtype == object or not np.isfinite(operator.coeffs).all():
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
