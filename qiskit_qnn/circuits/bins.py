"""Outputs that are probabilities: each outcome of a measurement falls in one of some bins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import CircuitError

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
