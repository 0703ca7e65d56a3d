"""Ordering operations so that the state stays small for long, and cutting them into passes.

An operation moves amplitude along one direction, its ``flips``. The state is zero outside the span
of the directions used so far, so each new direction doubles the cost of all that follows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from qiskit_qnn.backends.native.bits import Span, ones
from qiskit_qnn.backends.native.frame import Operation
from qiskit_qnn.backends.native.tables import TERM

# Operations are reordered within windows of this many, which keeps planning linear in them.
_WINDOW = 512


def reorder(operations: Sequence[Operation], block_bits: int) -> list[Operation]:
    """Reorder commuting operations so that the state grows late, and the passes are few."""
    ordered: list[Operation] = []
    state, block = Span(), Span()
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


def cut(operations: Sequence[Operation], block_bits: int) -> list[list[Operation]]:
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
