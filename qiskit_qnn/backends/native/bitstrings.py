"""Whole bitstrings for the shots of a state, of which only parities or bins were drawn."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.native.kernel import Kernel
from qiskit_qnn.backends.shots import Tally
from qiskit_qnn.circuits.program import Program

# Probabilities held at once.
_CALL_NUMBERS = 1 << 20


class Bitstrings:
    """Turns the counts that ``kernel`` leads to into tallies of the measured qubits' bits.

    Only as much of a shot is drawn as the values need, such as a parity or a bin. The rest is drawn
    here, given that, so the tallies agree with the values and have the right distribution.
    """

    def __init__(
        self, program: Program, kernel: Kernel, kernel_of: Callable[[Program], Kernel]
    ) -> None:
        self._program, self._drawn, self._kernel_of = program, kernel.schedule.readout, kernel_of

    @cached_property
    def _kernel(self) -> Kernel:
        """The kernel whose terms are single bits, in the order of the bins' if there are any."""
        program = self._program
        if program.bins:
            return self._kernel_of(replace(program, bins=None))
        bits = ("I" * q + "Z" + "I" * (program.n_qubits - 1 - q) for q in program.measured)
        return self._kernel_of(replace(program, terms=tuple(bits)))

    @cached_property
    def _masks(self) -> Ints:
        """Each measured qubit's bit is the parity of a whole outcome's number under its mask."""
        assert self._kernel.schedule.readout is not None
        masks = self._kernel.schedule.readout.term_masks
        return masks[np.argsort(self._program.bit_order)] if self._program.bins else masks

    @cached_property
    def _members(self) -> Ints | list[Ints]:
        """For each thing that is drawn, the whole outcomes that it stands for."""
        program, drawn = self._program, self._drawn
        assert drawn is not None
        if drawn.bins is not None:
            return np.split(drawn.bins.argsort(), np.bincount(drawn.bins).cumsum())
        whole = np.arange(self._kernel.schedule.n_values)
        numbers = np.zeros_like(whole)
        for bit in range(len(drawn.masks)):
            term = program.terms[drawn.term_masks.tolist().index(1 << bit)]
            mask = np.bitwise_xor.reduce(self._masks[[term[q] != "I" for q in program.measured]])
            numbers[np.bitwise_count(whole & mask) % 2 == 1] += 1 << bit
        return numbers.argsort().reshape(1 << len(drawn.masks), -1)

    def tallies(self, angles: Floats, counts: Ints, rng: np.random.Generator) -> list[Tally]:
        """Give the rows' tallies from their counts of what was drawn. ``rng`` stays as it is."""
        aside = np.random.Generator(rng.bit_generator.jumped())  # type: ignore[attr-defined]
        members, tallies = self._members, []
        is_whole = isinstance(members, np.ndarray) and members.shape[1] == 1
        size = max(1, _CALL_NUMBERS // self._kernel.schedule.n_values)
        for first in range(0, len(angles), size):
            own = counts[first : first + size]
            if is_whole:
                whole = own[:, np.argsort(np.ravel(members))]
            else:
                chances, _ = self._kernel.forward(angles[first : first + size])
                whole = np.zeros(chances.shape, int)
                for drawn in np.flatnonzero(own.any(axis=0)):
                    shares = chances[:, members[drawn]] + 1e-300
                    shares /= shares.sum(axis=1, keepdims=True)
                    whole[:, members[drawn]] = aside.multinomial(own[:, drawn], shares)
            seen = np.flatnonzero(whole.any(axis=0))
            bits = np.bitwise_count(seen[:, None] & self._masks) % 2 == 1
            tallies += [Tally(bits[row > 0], row[row > 0]) for row in whole[:, seen]]
        return tallies
