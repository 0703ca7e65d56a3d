"""Turning a program into the tables that the kernel runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.backends.native import tables
from qiskit_qnn.backends.native.bits import Span, ones, parity, restrict, strides
from qiskit_qnn.backends.native.frame import Operation, Pauli, fuse
from qiskit_qnn.backends.native.schedule import cut, reorder
from qiskit_qnn.backends.native.tables import BLOCK_BITS, GATE, OUTCOMES, PHASE, TERM
from qiskit_qnn.circuits.program import Program

_LANE_BITS = tables.LANES.bit_length() - 1
# From this many phases in a row, one table of their sums is cheaper than a sweep for each.
_SHORTEST_RUN = 12

Record = dict[str, Any]


@dataclass(frozen=True)
class KernelPlan:
    """A program as the kernel's tables. ``tables.py`` describes their records.

    With one pass, the lanes hold different rows. With more, they hold different blocks of one row.
    """

    passes: NDArray[np.void]
    operations: NDArray[np.void]
    turns: NDArray[np.void]
    #: Bit k of an outcome is the parity of a state index under mask k. In a plan that ends in
    #: ``BINS``, the masks are followed by each outcome's bin.
    outcome_masks: NDArray[np.int64]
    #: Term k is the parity of an outcome under mask k.
    term_masks: NDArray[np.int64]
    #: The amplitudes of one row that lie in memory between passes.
    stored: int
    #: Roughly the processor cycles of one row, forward.
    cycles: int
    #: Whether threads may share a row. Each needs its own copy of the row's results.
    is_divisible: bool


@lru_cache(maxsize=256)
def make_plan(
    program: Program, *, outcomes: bool = False, block_bits: int = BLOCK_BITS
) -> KernelPlan:
    """Plan the terms' values, or with ``outcomes`` the probabilities of their joint results."""
    gates, terms = fuse(program)
    operations = gates if outcomes else gates + terms
    width = len(Span(operation.pauli.flips for operation in operations))
    if width > block_bits:
        block_bits = max(1, min(block_bits, width - _LANE_BITS))
    operations = reorder(operations, block_bits)

    # Number the directions as they appear, so that the state is always its first amplitudes.
    state = Span(operation.pauli.flips for operation in operations)
    operations = [_in_basis(operation, state) for operation in operations]
    parities = [restrict(term.pauli.signs, state.basis) for term in terms] if outcomes else []
    readout = Span(parities)

    builder = _Builder(frozenset(program.trainable))
    for members in cut(operations, block_bits):
        builder.add_pass(members)
    if outcomes:
        builder.add_outcomes(readout.basis)
    return KernelPlan(
        _table(builder.passes, tables.PASS),
        _table(builder.operations, tables.OPERATION),
        np.array(builder.turns, dtype=tables.TURN),
        np.array(readout.basis, dtype=np.int64),
        np.array([readout.coordinates(mask) for mask in parities], dtype=np.int64),
        stored=1 << builder.old_bits,
        cycles=builder.cycles + 10 * len(builder.turns),
        is_divisible=not outcomes,
    )


def _in_basis(operation: Operation, state: Span) -> Operation:
    """Rewrite an operation's masks in the coordinates of the state's basis."""
    flips, signs, power = operation.pauli
    pauli = Pauli(state.coordinates(flips), restrict(signs, state.basis), power)
    return replace(operation, pauli=pauli, z=restrict(operation.z, state.basis))


class _Builder:
    """Collects a plan's records pass by pass, and adds up its cost."""

    def __init__(self, trainable: frozenset[int]) -> None:
        self.passes: list[Record] = []
        self.operations: list[Record] = []
        self.turns: list[tuple[int, int, int, int, float]] = []
        self.old_bits = self.bits = self.cycles = 0
        self._block = Span()
        self._trainable = trainable
        self._first_trainable: int | None = None

    def add_pass(self, members: Sequence[Operation]) -> None:
        self.old_bits = old_bits = self.bits
        old_mask = (1 << old_bits) - 1
        # Low directions come first and go to the lanes, so that cache lines are used whole.
        old = Span(operation.pauli.flips & old_mask for operation in members).echelon()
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
                "strides": strides(self._block.basis),
            }
        )

    def add_outcomes(self, masks: Sequence[int]) -> None:
        steps = strides(restrict(vector, masks) for vector in self._block.basis)
        size = 2 << len(self._block)
        self.operations.append(
            {"kind": OUTCOMES, "size": size, "count": len(masks), "run": 1, "strides": steps}
        )
        self.passes[-1]["end"] += 1
        self.cycles += 1 << self.bits

    def _add(self, operation: Operation) -> None:
        flips, signs, power = operation.pauli
        block = self._block
        block.add(flips)
        self.bits = max(self.bits, flips.bit_length())
        self.cycles += 1 << self.bits >> (operation.kind != GATE)
        if self._first_trainable is None and self._trainable & {t.slot for t in operation.turns}:
            self._first_trainable = len(self.operations)

        # A gate walks the positions where its Z is +1, and finds each one's partner by XOR.
        walked = [2 << bit for bit in range(len(block))]
        if operation.kind == GATE:
            walked, _ = _split(walked, 2 * restrict(operation.z, block.basis))
        local_signs = restrict(signs, block.basis)
        walked, odd = _split(walked, 2 * local_signs)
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
                "strides": strides(walked),
            }
        )
        for axis, slot, angle in operation.turns:
            self.turns.append((axis, (axis + 1) % 3, (axis + 2) % 3, slot, angle))


def _split(basis: Sequence[int], mask: int) -> tuple[list[int], int]:
    """A basis of the vectors with even parity under the mask, and an odd vector or else 0."""
    odd = next((vector for vector in basis if parity(vector & mask)), 0)
    return [vector ^ odd * parity(vector & mask) for vector in basis if vector != odd], odd


def _join_phases(operations: Sequence[Record]) -> None:
    """Mark each long run of phases, so that the kernel applies it in one sweep."""
    for kind, group in groupby(operations, key=lambda record: record["kind"]):
        run = list(group)
        if kind == PHASE and len(run) >= _SHORTEST_RUN:
            for record in run:
                record["run"] = len(run)


def _table(records: Sequence[Record], dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """Pack records into a structured array. A missing field is 0."""
    table = np.zeros(len(records), dtype)
    for name in dtype.names or ():
        if name != "strides":
            table[name] = [record.get(name, 0) for record in records]
    for row, record in zip(table["strides"], records, strict=True):
        row[: len(record["strides"])] = record["strides"]
    return table
