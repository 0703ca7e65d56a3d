"""A schedule as the records that the compiled code walks, so one function runs any circuit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from operator import xor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.backends.native.frame import GATE, PHASE, TERM, Operation, Pauli, parity
from qiskit_qnn.backends.native.schedule import Readout, Schedule, Span, ones, restrict, split_even
from qiskit_qnn.circuits.program import state_columns

#: A block holds at most 2**BLOCK_BITS amplitudes per lane: 256 KiB with its adjoint.
BLOCK_BITS = 11
#: A readout is one more operation, of one of these kinds.
OUTCOMES, BINS = TERM + 1, TERM + 2
# From this many phases in a row, one table of their sums is cheaper than a sweep for each.
_SHORTEST_RUN = 12

#: A turn is one rotation. The axes X, Y and Z are 0, 1 and 2, and the other two follow the turn's
#: own in cyclic order.
TURN = np.dtype(
    [("axis", "i8"), ("second_axis", "i8"), ("third_axis", "i8"), ("slot", "i8"), ("angle", "f8")]
)

# What `instructions.stride` reads. It must be a record's first field.
_STRIDES = "strides", "i8", (BLOCK_BITS + 1,)

#: Positions in a block count vectors: amplitude j is at 2j (real) and 2j + 1 (imaginary).
OPERATION = np.dtype(
    [
        _STRIDES,
        ("kind", "i8"),
        ("size", "i8"),  # the vectors in use from this operation on
        # The walk: `count` positions from 0, then as many from `odd` with the opposite sign.
        ("count", "i8"),
        ("halves", "i8"),
        ("odd", "i8"),
        ("partner", "i8"),  # XORed with a position, it gives the other one of the pair
        ("sign", "f8"),
        # Parities of a lane's origin that flip that sign, and the sign of a gate's Z.
        ("sign_mask", "i8"),
        ("z_mask", "i8"),
        ("first_turn", "i8"),
        ("end_turn", "i8"),
        ("column", "i8"),  # a term's in the output, or a phase's in the table of its run
        ("run", "i8"),  # how many phases in a row, this one among them, share one sweep
        ("is_undone", "i8"),  # whether earlier derivatives need this gate to be undone
    ]
)

#: A pass applies some operations to the whole state, a block at a time.
PASS = np.dtype(
    [
        _STRIDES,
        ("first", "i8"),
        ("end", "i8"),
        ("first_undone", "i8"),  # nothing before this operation is trainable
        ("old_size", "i8"),  # a block's vectors before and after the pass
        ("size", "i8"),
        ("blocks", "i8"),
        ("block_mask", "i8"),  # the bits of a state index that number the blocks
        ("low_lane", "i8"),  # the two that number the lanes, or 0 where lanes are spare
        ("high_lane", "i8"),
        # In the first pass: how many of a row's last columns hold a state to load, and whether
        # their derivatives are wanted.
        ("loaded_columns", "i8"),
        ("differentiates_state", "i8"),
    ]
)

_Fields = dict[str, Any]


class Tables(NamedTuple):
    """The first four arguments of ``simulate``.

    With one pass, the lanes hold different rows. With more, they hold different blocks of one row.
    """

    passes: NDArray[np.void]
    operations: NDArray[np.void]
    turns: NDArray[np.void]
    #: The readout's masks, followed by each outcome's bin if it has bins.
    readout: NDArray[np.int64]


def write_tables(schedule: Schedule) -> tuple[Tables, int]:
    """Write a schedule's tables, and count a row's amplitudes that are stored between passes."""
    writer, numbers = _Writer(schedule), np.zeros(0, np.int64)
    first, *later = schedule.passes
    if not later and schedule.n_bits > BLOCK_BITS:
        # A lone pass holds each row in one block. This loaded state is too large for that.
        first, later = [Operation(PHASE, Pauli())], [first]
    # With more passes, the lanes need two of the loaded bits.
    most_bits = min(BLOCK_BITS, schedule.loaded - 2) if later else BLOCK_BITS
    writer.add_pass(first, _filling(first, schedule.loaded, most_bits))
    writer.passes[0]["loaded_columns"] = state_columns(schedule.loaded)
    writer.passes[0]["differentiates_state"] = schedule.differentiates_state
    for members in later:
        writer.add_pass(members)
    is_undone = _which_to_undo(chain(first, *later), schedule)
    for record, truth in zip(writer.operations, is_undone, strict=True):
        record["is_undone"] = truth
    if readout := schedule.readout:
        writer.add_readout(readout)
        numbers = np.array(readout.masks, np.int64)
        if readout.bins is not None:
            numbers = np.concatenate([numbers, readout.bins])
    passes, operations = _table(writer.passes, PASS), _table(writer.operations, OPERATION)
    return Tables(passes, operations, np.array(writer.turns, TURN), numbers), 1 << writer.old_bits


def _filling(members: Sequence[Operation], loaded: int, most_bits: int) -> list[int]:
    """Choose loaded bits that fill a pass's block up, whether or not an operation flips them."""
    block, chosen = Span(operation.pauli.flips for operation in members), []
    for bit in reversed(range(loaded)):
        if len(block) < most_bits:
            block.add(1 << bit)
            chosen.append(1 << bit)
    return chosen


class _Writer:
    """Collects the records pass by pass."""

    def __init__(self, schedule: Schedule) -> None:
        self.passes: list[_Fields] = []
        self.operations: list[_Fields] = []
        self.turns: list[tuple[int, int, int, int, float]] = []
        self.old_bits = self._bits = schedule.loaded
        self._block = Span()
        self._trainable = schedule.trainable
        self._first_trainable = 0 if schedule.differentiates_state else None

    def add_pass(self, members: Sequence[Operation], filling: Sequence[int] = ()) -> None:
        self.old_bits = old_bits = self._bits
        old_mask = (1 << old_bits) - 1
        # Low directions come first and go to the lanes, so that cache lines are used whole.
        old = Span([*filling, *(each.pauli.flips & old_mask for each in members)]).echelon()
        outside = old_mask - sum(1 << vector.bit_length() - 1 for vector in old)
        low_lane, high_lane, *_ = [1 << bit for bit in ones(outside)] + [0, 0]
        block_mask = outside - low_lane - high_lane

        first = len(self.operations)
        self._block = Span(old)
        for operation in members:
            self._add(operation)
        _join_phases(self.operations[first:])
        end = len(self.operations)
        undone = end if self._first_trainable is None else max(first, self._first_trainable)
        self.passes.append(
            {
                "first": first,
                "end": end,
                "first_undone": undone,
                "old_size": 2 << len(old),
                "size": 2 << len(self._block),
                "blocks": 1 << block_mask.bit_count(),
                "block_mask": block_mask,
                "low_lane": low_lane,
                "high_lane": high_lane,
                "strides": _strides(self._block.basis),
            }
        )

    def add_readout(self, readout: Readout) -> None:
        self.operations.append(
            {
                "kind": OUTCOMES if readout.bins is None else BINS,
                "size": 2 << len(self._block),
                "count": len(readout.masks),
                "run": 1,
                "strides": _strides(
                    restrict(vector, readout.masks) for vector in self._block.basis
                ),
            }
        )
        self.passes[-1]["end"] += 1

    def _add(self, operation: Operation) -> None:
        flips, signs, power = operation.pauli
        block = self._block
        block.add(flips)
        self._bits = max(self._bits, flips.bit_length())
        if self._first_trainable is None and self._trainable & {t.slot for t in operation.turns}:
            self._first_trainable = len(self.operations)

        # A gate walks the positions where its Z is +1, and finds each one's partner by XOR.
        walked = [2 << bit for bit in range(len(block))]
        if operation.kind == GATE:
            walked, _ = split_even(walked, 2 * restrict(operation.z, block.basis))
        local_signs = restrict(signs, block.basis)
        walked, odd = split_even(walked, 2 * local_signs)
        self.operations.append(
            {
                "kind": operation.kind,
                "size": 2 << len(block),
                "count": 1 << len(walked),
                "halves": 2 if odd else 1,
                "odd": odd,
                # A factor of i pairs real parts with imaginary ones.
                "partner": 2 * block.coordinates(flips) + power % 2,
                "sign": -1.0 if power >= 2 else 1.0,
                "sign_mask": signs,
                "z_mask": operation.z,
                "first_turn": len(self.turns),
                "end_turn": len(self.turns) + len(operation.turns),
                "column": operation.column if operation.kind == TERM else local_signs,
                "run": 1,
                "strides": _strides(walked),
            }
        )
        for axis, slot, angle in operation.turns:
            self.turns.append((axis, (axis + 1) % 3, (axis + 2) % 3, slot, angle))


def _which_to_undo(operations: Iterable[Operation], schedule: Schedule) -> Iterator[bool]:
    """Say of each operation whether the backward pass must undo it.

    One that commutes with all the trainable and undone operations before it changes none of their
    overlaps. A first layer of gates can so stay applied, as far as it doesn't enlarge the state.
    """
    n_bits, bits, waiting, has_begun = schedule.n_bits, schedule.loaded, Span(), False
    for operation in operations:
        if not has_begun:
            bits = max(bits, operation.pauli.flips.bit_length())
        generators = operation.generators()
        # Two strings anticommute if the flips of each meet an odd count of the other's signs.
        crossed = [each.signs << n_bits | each.flips for each in generators]
        is_undone = (
            schedule.differentiates_state
            or operation.pauli.flips >> bits > 0
            or any(parity(own & other) for own in crossed for other in waiting.basis)
        )
        is_trainable = any(turn.slot in schedule.trainable for turn in operation.turns)
        if operation.kind != TERM and (is_undone or is_trainable):
            has_begun = True
            for each in generators:
                waiting.add(each.flips << n_bits | each.signs)
        yield is_undone


def _join_phases(operations: Sequence[_Fields]) -> None:
    """Mark each long run of phases, so that the kernel applies it in one sweep."""
    for kind, group in groupby(operations, key=lambda record: record["kind"]):
        run = list(group)
        if kind == PHASE and len(run) >= _SHORTEST_RUN:
            for record in run:
                record["run"] = len(run)


def _table(records: Sequence[_Fields], dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """Pack records into a structured array. A missing field is 0."""
    table = np.zeros(len(records), dtype)
    for name in dtype.names or ():
        if name != "strides":
            table[name] = [record.get(name, 0) for record in records]
    for row, record in zip(table["strides"], records, strict=True):
        row[: len(record["strides"])] = record["strides"]
    return table


def _strides(basis: Iterable[int]) -> list[int]:
    """The strides of a Gray-code walk over the span: step k XORs stride ``trailing_zeros(k)``."""
    return list(accumulate(basis, xor))
