"""A call's shots, kept on request, and the counts and standard errors that follow from them.

A sampler gives a ``Tally`` for each circuit. Where its values are plain means over the shots, that
is all it takes. A sampler that corrects its values also says how they vary, as a ``Spread``.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints, matvec
from qiskit_qnn.circuits.outputs import PauliSums, Probabilities, powers_of_two
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.shifts import Bases

_FEWEST_DRAWS = 32


class Tally(NamedTuple):
    """One circuit's distinct (outcomes, bits) on the measured qubits, and how often each came."""

    outcomes: Bools
    counts: Ints

    @classmethod
    def of(cls, bits: Bools) -> Self:
        """Count (shots, bits) outcomes."""
        numbers = bits @ powers_of_two(bits.shape[1])
        _, first, counts = np.unique(numbers, return_index=True, return_counts=True)
        return cls(bits[first], counts)


class Spread(NamedTuple):
    """How some circuits' values would vary if all their shots were taken again.

    ``own`` (..., values, values) is the covariance from each circuit's own shots. ``shared`` (...,
    causes, values) is how far each of some independent causes, at one standard deviation, moves all
    the circuits together. Those are the errors of a readout calibration.
    """

    own: Floats
    shared: Floats

    @property
    def std(self) -> Floats:
        """Each value's standard error."""
        variances = np.einsum("...ii->...i", self.own) + (self.shared**2).sum(axis=-2)
        return np.asarray(np.sqrt(variances.clip(min=0)))

    def times(self, matrix: Floats) -> "Spread":
        """Give the spread of ``values @ matrix``."""
        return Spread(matrix.mT @ self.own @ matrix, self.shared @ matrix)

    def std_of(self, function: Callable[[Floats], Floats], values: Floats) -> Floats:
        """Give the standard error of a function of (models, rows, values) that keeps rows apart.

        It is the function's spread over made-up errors that have exactly this covariance. That is
        exact for a linear function, and unlike a derivative it sees a vote that could change.
        """
        centre = function(values)
        total, squares, count = np.zeros_like(centre), np.zeros_like(centre), 0
        for error in self._errors():
            for change in (function(values + error) - centre, function(values - error) - centre):
                total, squares, count = total + change, squares + change**2, count + 1
        return np.asarray(np.sqrt((squares / count - (total / count) ** 2).clip(min=0)))

    def _errors(self) -> Iterator[Floats]:
        """Draw (models, rows, values) errors, the same ones every time, that are about normal."""
        (n_models, _, size, _), n_shared = self.own.shape, self.shared.shape[-2]
        # Cholesky's method needs a margin where values are tied, as probabilities are.
        margin = 1e-10 * np.einsum("...ii->...", np.abs(self.own)) + 1e-300
        roots = np.linalg.cholesky(self.own + margin[..., None, None] * np.eye(size))
        n_causes = n_shared + n_models * size
        normal = np.random.default_rng(0).normal(size=(max(n_causes, _FEWEST_DRAWS), n_causes))
        # Over orthogonal draws, each cause has a variance of exactly 1, and no two are correlated.
        for draw in np.linalg.qr(normal).Q * np.sqrt(len(normal)):
            own = draw[n_shared:].reshape(n_models, 1, size)
            yield draw[:n_shared] @ self.shared + matvec(roots, own)


class Counts(dict[str, int]):
    """How often one circuit gave each bitstring, in which the lowest qubit comes last.

    Attributes
    ----------
    basis : str
        The letter that each qubit was read in, in the same order. A qubit marked ``I`` wasn't read,
        and has no bit in the bitstrings.
    """

    def __init__(self, counts: Iterable[tuple[str, int]], basis: str) -> None:
        super().__init__(counts)
        self.basis = basis


@dataclass(frozen=True)
class Shots:
    """The shots behind a program's values, with a tally for each row in each basis in turn."""

    program: Program
    bases: Bases
    tallies: Sequence[Tally]
    #: None where the values are plain means over the tallies.
    corrected: Spread | None = None

    def spread(self, observables: PauliSums | Probabilities) -> Spread:
        """Work out how each row's outputs vary. The terms of one basis share their shots."""
        bases, n_bases = self.bases, len(self.bases.angles)
        if isinstance(observables, Probabilities):
            matrices = np.eye(observables.bins.count)[None]
        else:
            matrices = np.zeros((n_bases, bases.program.n_values, len(observables.offsets)))
            matrices[bases.basis_of_term, bases.parity_of_term] = observables.coefficients
        by_basis = [self._spread_in(basis, matrix) for basis, matrix in enumerate(matrices)]
        return Spread(*(np.sum(parts, axis=0) for parts in zip(*by_basis, strict=True)))

    def _spread_in(self, basis: int, matrix: Floats) -> Spread:
        """Give the spread of one basis's share of the outputs, which is its values @ ``matrix``."""
        in_z, rows = self.bases.program, slice(basis, None, len(self.bases.angles))
        if self.corrected:
            return Spread(*(part[rows] for part in self.corrected)).times(matrix)
        reads = np.array([[term[q] != "I" for term in in_z.terms] for q in in_z.measured], float)
        signs = np.array([1.0, -1.0])
        own = []
        for outcomes, counts in self.tallies[rows]:
            if in_z.bins:
                outputs = matrix[in_z.bins.of_bits(outcomes[:, in_z.bit_order])]
            else:
                outputs = signs[(outcomes @ reads).astype(int) & 1] @ matrix
            shots = float(counts.sum())
            deviations = outputs - counts @ outputs / shots
            own.append(deviations.T * counts @ deviations / (shots * (shots - 1)))
        return Spread(np.array(own), np.empty((len(own), 0, matrix.shape[1])))

    def counts(self, n_qubits: int) -> list[Counts]:
        """Write each tally as Qiskit would, for the circuit of ``n_qubits`` that was lowered."""
        wires, measured = np.array(self.program.wires), list(self.program.measured)
        letters = np.full((len(self.bases.angles), n_qubits), "I")
        letters[:, wires[measured]] = "Z"
        for term, basis in zip(self.program.terms, self.bases.basis_of_term, strict=True):
            own = np.array(list(term))
            letters[basis, wires[own != "I"]] = own[own != "I"]
        labels, order = ["".join(own[::-1]) for own in letters], np.argsort(-wires[measured])
        written = []
        for place, (outcomes, counts) in enumerate(self.tallies):
            digits = np.ascontiguousarray(np.where(outcomes[:, order], "1", "0"))
            words = digits.view(f"U{len(order)}").ravel() if len(order) else np.array([""])
            ranks = words.argsort()
            pairs = zip(words[ranks].tolist(), counts[ranks].tolist(), strict=True)
            written.append(Counts(pairs, labels[place % len(labels)]))
        return written
