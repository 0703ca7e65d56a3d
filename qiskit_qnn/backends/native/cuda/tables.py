"""A schedule as the tables of integers that the GPU reads, so one compilation runs any circuit.

A pass works a block at a time: a set of amplitudes that its operations mix only with each other.
A team of threads holds one block in shared memory. For each operation, a thread starts at a
position of its own, and XORs it with each of a few steps. No step changes the operation's signs,
so the thread works those out once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.native.frame import GATE, Operation, parity
from qiskit_qnn.backends.native.schedule import Schedule, Span, restrict, split_even

#: A thread visits at most 2**STEP_BITS amplitudes in an operation.
STEP_BITS = 3

#: The columns of an operation's record. Its steps come last.
KIND, PARTNER, POWER, SIGN_MASK, Z_MASK, COLUMN, FIRST_TURN, END_TURN, N_STEPS, STEPS = range(10)
RECORD = STEPS + (1 << STEP_BITS)
#: A thread's start is its position × 4, plus these where the operation's X or Z is negative there.
ODD_X, ODD_Z = 1, 2
#: The start of a thread that an operation doesn't need.
IDLE = -1


class Shape(NamedTuple):
    """The sizes that the tables and the kernels are made for. Tests use smaller ones."""

    #: A thread block holds 2**block_bits amplitudes: 32 KiB in double precision, with the adjoint.
    block_bits: int = 10
    #: A warp's 2**warp_bits threads can add up their numbers without memory.
    warp_bits: int = 5
    #: So many of the lowest index bits join every block, so that memory is read 32 bytes at a time.
    low_bits: int = 1
    #: Shared memory serves 2**bank_bits threads at once, if their positions differ in those bits.
    bank_bits: int = 4

    @property
    def threads(self) -> int:
        """The threads of a thread block. Small states share one, with a team for each."""
        return 1 << self.block_bits - STEP_BITS


class Pass(NamedTuple):
    """Some operations, and how the state is divided into blocks for them."""

    first: int
    end: int
    #: A block's amplitudes that are in use before the pass.
    old_size: int
    #: The bits of a state's index that number the blocks.
    outside: int
    #: What each position in a block adds to that index, by XOR.
    places: Ints


class Tables(NamedTuple):
    """All that the kernels read of a schedule."""

    passes: Sequence[Pass]
    #: (operations, RECORD)
    operations: Ints
    #: (operations, the threads of a team)
    starts: NDArray[np.int32]
    #: Each turn's axis and slot, and its angle if that is a constant.
    turns: Ints
    constants: Floats


def write_tables(schedule: Schedule, shape: Shape) -> Tables:
    """Write a schedule's tables."""
    team_bits = max(1, min(schedule.n_bits, shape.block_bits) - STEP_BITS)
    passes, bits = [], schedule.loaded
    records: list[list[int]] = []
    starts: list[Ints] = []
    turns: list[tuple[int, int, float]] = []
    for members in schedule.passes:
        block, outside = _old_directions(members, bits, shape.block_bits)
        first, old_size = len(records), 1 << len(block)
        for operation in members:
            flips, signs, power = operation.pauli
            if flips >> bits:
                block.add(1 << bits)
                bits += 1
            own_starts, steps = _walk(operation, block, team_bits, shape.bank_bits)
            record = [operation.kind, block.coordinates(flips), power, signs, operation.z]
            record += [operation.column, len(turns), len(turns) + len(operation.turns), len(steps)]
            records.append([*record, *np.resize(steps, 1 << STEP_BITS)])
            starts.append(own_starts)
            turns += operation.turns
        passes.append(Pass(first, len(records), old_size, outside, _combinations(block.basis)))
    return Tables(
        passes,
        np.array(records, np.int64).reshape(-1, RECORD),
        np.array(starts, np.int32).reshape(-1, 1 << team_bits),
        np.array([turn[:2] for turn in turns], np.int64).reshape(-1, 2),
        np.array([turn[2] for turn in turns], np.float64),
    )


def _old_directions(members: Sequence[Operation], bits: int, block_bits: int) -> tuple[Span, int]:
    """Choose a pass's block within a state of so many bits. Also give the bits left outside it.

    Spare room goes to the lowest bits, so that neighbours in a block are neighbours in memory.
    """
    flips = [operation.pauli.flips for operation in members]
    new_bits = max([bits, *map(int.bit_length, flips)]) - bits
    old = Span(vector & (1 << bits) - 1 for vector in flips)
    for bit in range(bits):
        if len(old) + new_bits < block_bits:
            old.add(1 << bit)
    basis = old.echelon()
    return Span(basis), (1 << bits) - 1 - sum(1 << vector.bit_length() - 1 for vector in basis)


def _walk(operation: Operation, block: Span, team_bits: int, bank_bits: int) -> tuple[Ints, Ints]:
    """Divide a block among a team: give each thread's start, and the steps that all of them take.

    Together they reach every position once, or for a gate one position of every pair.
    """
    signs, z = (restrict(mask, block.basis) for mask in (operation.pauli.signs, operation.z))
    units = [1 << bit for bit in range(len(block))]
    partners = [block.coordinates(operation.pauli.flips)] if operation.kind == GATE else []
    n_steps = max(0, len(block) - len(partners) - team_bits)
    even, _ = split_even(units, signs)
    even, _ = split_even(even, z)
    steps = Span(even).echelon()[::-1][:n_steps]

    taken = [1 << vector.bit_length() - 1 for vector in Span(steps + partners).echelon()]
    by_thread = [unit for unit in units if unit not in taken]
    # A low bit that no thread sets would leave half of the banks unused.
    unused = [unit for unit in taken if unit < 1 << bank_bits]
    for index, unit in zip(range(bank_bits - len(unused), len(by_thread)), unused, strict=False):
        by_thread[index] ^= unit

    marked = [4 * v + ODD_X * parity(v & signs) + ODD_Z * parity(v & z) for v in by_thread]
    starts = np.full(1 << team_bits, IDLE)
    starts[: 1 << len(marked)] = _combinations(marked)
    return starts, _combinations(steps)


def _combinations(vectors: Sequence[int]) -> Ints:
    """Entry k is the XOR of the vectors that the bits of k select."""
    table = np.zeros(1, np.int64)
    for vector in vectors:
        table = np.concatenate([table, table ^ vector])
    return table
