"""Ordering a program's operations so that the state stays small, and cutting them into passes.

An operation moves amplitude along one direction, its ``flips``. The state is zero outside the span
of the directions used so far, so each new direction doubles the cost of all that follows.
Directions are vectors over GF(2), held as the bits of an integer. Nothing here knows the processor.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from qiskit_qnn.arrays import Ints
from qiskit_qnn.backends.native.frame import GATE, TERM, Operation, Pauli, fuse, parity
from qiskit_qnn.circuits.outputs import powers_of_two
from qiskit_qnn.circuits.program import Program, state_columns

# Operations are reordered within windows of this many, which keeps planning linear in them.
_WINDOW = 512
_CYCLES_PER_TURN = 10


@dataclass(frozen=True, eq=False)
class Readout:
    """How a state's amplitudes are summed into the probabilities of outcomes, or of their bins."""

    #: Bit k of an amplitude's outcome is the parity of its index under mask k. Only the outcomes
    #: that can occur have numbers.
    masks: Sequence[int]
    #: Term k is the parity of an outcome under mask k.
    term_masks: Ints
    #: The column to which each outcome's probability is added, if that isn't its own number.
    bins: Ints | None


@dataclass(frozen=True, eq=False)
class Schedule:
    """A program as any kernel runs it: operations on a state that begins as amplitude 0 alone.

    The operations' masks apply to an amplitude's index. Its bits are numbered as they are first
    flipped, so the amplitudes in use are always the first ones. A ``TERM`` may stand anywhere.

    With ``loaded``, the state begins as its first 2**loaded amplitudes instead. Their real and
    imaginary parts are the last columns of each row of angles.
    """

    #: The operations in order. The flips of one pass span at most a block's bits.
    passes: Sequence[Sequence[Operation]]
    #: The state that the last pass leaves has 2**n_bits amplitudes.
    n_bits: int
    #: What is read from that state, if the values are probabilities. There is then no ``TERM``.
    readout: Readout | None
    #: How many values a row gives.
    n_values: int
    #: The slots whose derivatives are needed.
    trainable: frozenset[int]
    #: The work of one row's values, roughly in the cycles of one CPU core.
    cycles: int
    loaded: int = 0
    #: Whether the derivatives by those columns are needed. They are twice the undone adjoint.
    differentiates_state: bool = False


def make_schedule(program: Program, block_bits: int, *, outcomes: bool = False) -> Schedule:
    """Schedule a program's values, in passes that each mix at most 2**block_bits amplitudes.

    With ``outcomes``, the terms hold only I and Z, and the values are the probabilities of their
    joint results. A program with bins always gives the bins' probabilities.
    """
    gates, terms = fuse(program)
    is_read_out = outcomes or program.bins is not None
    operations = _reorder(gates if is_read_out else gates + terms, block_bits, program.loaded)
    state = _span_of(operations, program.loaded)
    operations = [_in_basis(operation, state) for operation in operations]

    readout, n_values, bits, cycles = None, program.n_values, program.loaded, 0
    for operation in operations:
        bits = max(bits, operation.pauli.flips.bit_length())
        cycles += 1 << bits >> (operation.kind != GATE)
        cycles += _CYCLES_PER_TURN * len(operation.turns)
    if is_read_out:
        readout = _readout(program, [restrict(term.pauli.signs, state.basis) for term in terms])
        n_values = n_values if program.bins else 1 << len(readout.masks)
        cycles += 1 << bits
    return Schedule(
        _cut(operations, block_bits),
        bits,
        readout,
        n_values,
        frozenset(program.trainable),
        cycles + state_columns(program.loaded),
        program.loaded,
        program.differentiates_state,
    )


@lru_cache(maxsize=256)
def state_bits(program: Program) -> int:
    """The base-2 logarithm of how many amplitudes the simulator holds. The rest are always 0."""
    gates, terms = fuse(program)
    return len(_span_of(gates + terms, program.loaded))


class Span:
    """A growing subspace. ``basis`` holds the independent vectors in the order they came."""

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        self._by_top_bit: dict[int, tuple[int, int]] = {}
        for vector in vectors:
            self.add(vector)

    def __len__(self) -> int:
        return len(self.basis)

    def __contains__(self, vector: int) -> bool:
        return not self._reduce(vector)[0]

    def add(self, vector: int) -> None:
        rest, coordinates = self._reduce(vector)
        if rest:
            self._by_top_bit[rest.bit_length()] = rest, coordinates | 1 << len(self.basis)
            self.basis.append(vector)

    def coordinates(self, member: int) -> int:
        """The basis vectors whose XOR is ``member``, as bits."""
        return self._reduce(member)[1]

    def echelon(self) -> list[int]:
        """An ascending basis in which no vector holds another's top bit."""
        reduced: list[int] = []
        for _, (vector, _) in sorted(self._by_top_bit.items()):
            for lower in reduced:
                vector = min(vector, vector ^ lower)
            reduced.append(vector)
        return reduced

    def _reduce(self, vector: int) -> tuple[int, int]:
        coordinates = 0
        while row := self._by_top_bit.get(vector.bit_length()):
            vector ^= row[0]
            coordinates ^= row[1]
        return vector, coordinates


def ones(bits: int) -> Iterator[int]:
    """The positions of the set bits, lowest first."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def restrict(mask: int, basis: Sequence[int]) -> int:
    """The mask that gives the same parities on coordinates in ``basis``."""
    return sum(parity(mask & vector) << index for index, vector in enumerate(basis))


def split_even(basis: Sequence[int], mask: int) -> tuple[list[int], int]:
    """A basis of the vectors with even parity under the mask, and an odd vector or else 0."""
    odd = next((vector for vector in basis if parity(vector & mask)), 0)
    return [vector ^ odd * parity(vector & mask) for vector in basis if vector != odd], odd


def _span_of(operations: Iterable[Operation], loaded: int) -> Span:
    """The directions of the state: the loaded qubits' own, and then the operations'."""
    return Span([*(1 << q for q in range(loaded)), *(each.pauli.flips for each in operations)])


def _readout(program: Program, parities: Sequence[int]) -> Readout:
    """Number the outcomes of terms that are these parities of an index, and find their bins."""
    independent = Span(parities)
    term_masks = np.array([independent.coordinates(mask) for mask in parities], dtype=np.int64)
    if program.bins is None:
        return Readout(independent.basis, term_masks, None)
    # The bins number an outcome by its terms. Each bit of our number flips some bits of theirs.
    powers = powers_of_two(len(parities))
    numbers = np.zeros(1, powers.dtype)
    for bit in range(len(independent)):
        flipped = powers[term_masks >> bit & 1 == 1].sum()
        numbers = np.concatenate([numbers, numbers ^ flipped])
    return Readout(independent.basis, term_masks, program.bins.of_numbers(numbers))


def _in_basis(operation: Operation, state: Span) -> Operation:
    """Rewrite an operation's masks in the coordinates of the state's basis."""
    flips, signs, power = operation.pauli
    pauli = Pauli(state.coordinates(flips), restrict(signs, state.basis), power)
    return replace(operation, pauli=pauli, z=restrict(operation.z, state.basis))


def _reorder(operations: Sequence[Operation], block_bits: int, loaded: int) -> list[Operation]:
    """Reorder commuting operations so that the state grows late, and the passes are few."""
    ordered: list[Operation] = []
    state, block = _span_of([], loaded), Span()
    for start in range(0, len(operations), _WINDOW):
        window = operations[start : start + _WINDOW]
        flips = [operation.pauli.flips for operation in window]
        ancestors = list(_ancestors(window))
        waiting = (1 << len(window)) - 1
        while waiting:
            blockers = {index: ancestors[index] & waiting for index in ones(waiting)}
            ready = [index for index, blocking in blockers.items() if not blocking]
            if free := [index for index in ready if flips[index] in block]:
                # Sorting by kind brings phases together, where they can share a sweep.
                ordered += sorted((window[index] for index in free), key=lambda op: op.kind)
                waiting -= sum(1 << index for index in free)
                continue
            choices = [index for index in ready if flips[index] in state] or ready
            direction = flips[_most_wanted(choices, blockers)]
            if len(block) == block_bits:
                block = Span()
            block.add(direction)
            state.add(direction)
    return ordered


def _cut(operations: Sequence[Operation], block_bits: int) -> list[list[Operation]]:
    """Cut the operations into passes whose directions fit in a block.

    They are filled from the back, since whatever the last pass adds to the state is never stored.
    """
    passes: list[list[Operation]] = [[]]
    block = Span()
    for operation in reversed(operations):
        if len(block) == block_bits and operation.pauli.flips not in block:
            passes.append([])
            block = Span()
        block.add(operation.pauli.flips)
        passes[-1].append(operation)
    return [members[::-1] for members in reversed(passes)]


def _ancestors(operations: Sequence[Operation]) -> Iterator[int]:
    """For each operation, the set of earlier ones that must run before it, as bits."""
    # Three bits per operation, one for each generator that has X (or Z) on the qubit.
    with_x: dict[int, int] = defaultdict(int)
    with_z: dict[int, int] = defaultdict(int)
    found: list[int] = []
    for index, operation in enumerate(operations):
        generators = operation.generators()
        clashes = 0
        for generator in generators:
            anticommuting = 0
            for qubit in ones(generator.flips):
                anticommuting ^= with_z[qubit]
            for qubit in ones(generator.signs):
                anticommuting ^= with_x[qubit]
            clashes |= anticommuting
        ancestors = 0
        while clashes:
            parent = (clashes.bit_length() - 1) // 3
            ancestors |= found[parent] | 1 << parent
            clashes &= (1 << 3 * parent) - 1
        found.append(ancestors)
        yield ancestors
        if operation.kind != TERM:
            for bit, generator in enumerate(generators, 3 * index):
                for qubit in ones(generator.flips):
                    with_x[qubit] |= 1 << bit
                for qubit in ones(generator.signs):
                    with_z[qubit] |= 1 << bit


def _most_wanted(choices: Sequence[int], blockers: dict[int, int]) -> int:
    """The choice that holds up the operation that is nearest to being ready."""
    chosen = sum(1 << index for index in choices)
    held_up = (blocking for blocking in blockers.values() if blocking & chosen)
    return next(ones(min(held_up, key=int.bit_count, default=chosen) & chosen))
