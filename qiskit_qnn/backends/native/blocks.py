"""Taking one block through a pass: loading it, applying the operations, and storing it.

A block is a set of amplitudes that a pass's operations mix only with each other. Stored amplitudes
are complex numbers. In a block they are split into real and imaginary vectors.
"""

from typing import NamedTuple

from qiskit_qnn.backends.native import sweeps
from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.pointers import (
    Pointer,
    Record,
    advance,
    bit_count,
    record_at,
    stride,
)
from qiskit_qnn.backends.native.tables import BINS, CELL, GATE, PHASE, TERM
from qiskit_qnn.backends.native.vectors import (
    Places,
    Vector,
    gather,
    gather_complex,
    prefetch_complex,
    scatter_add,
    scatter_complex,
    splat,
)

# A block's amplitudes are too scattered for the processor to see the next ones coming.
_LOOKAHEAD = 16


class Workspace(NamedTuple):
    """A thread's scratch memory, and the operations that work on it."""

    operations: Pointer
    cells: Pointer
    state: Pointer
    adjoint: Pointer
    phase_table: Pointer


@inner
def origins_of(pass_: Record, block: int) -> Places:
    """The index in the stored state of each lane's first amplitude."""
    origin, mask = 0, pass_.block_mask
    while block:
        origin |= (mask & -mask) * (block & 1)
        mask &= mask - 1
        block >>= 1
    low, high = pass_.low_lane, pass_.high_lane
    return origin, origin | low, origin | high, origin | low | high


@inner
def load(pass_: Record, stored: Pointer, origins: Places, block: Pointer, size: int) -> None:
    """Copy a block out of the stored state, splitting it into real and imaginary vectors."""
    offset = ahead = 0
    for count in range(1, _LOOKAHEAD + 1):
        ahead ^= stride(pass_, count)
    for i in range(size // 2):
        prefetch_complex(stored, origins, ahead)
        block[2 * i], block[2 * i + 1] = gather_complex(stored, origins, offset)
        offset ^= stride(pass_, i + 1)
        ahead ^= stride(pass_, i + 1 + _LOOKAHEAD)


@inner
def store(pass_: Record, stored: Pointer, origins: Places, block: Pointer, size: int) -> None:
    """Copy a block back into the stored state."""
    offset = ahead = 0
    for count in range(1, _LOOKAHEAD + 1):
        ahead ^= stride(pass_, count)
    for i in range(size // 2):
        prefetch_complex(stored, origins, ahead)
        scatter_complex(stored, origins, offset, block[2 * i], block[2 * i + 1])
        offset ^= stride(pass_, i + 1)
        ahead ^= stride(pass_, i + 1 + _LOOKAHEAD)


@inner
def copy(source: Pointer, target: Pointer, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@inner
def clear(block: Pointer, size: int) -> None:
    for i in range(size):
        block[i] = splat(0.0)


@inner
def run(space: Workspace, pass_: Record, origins: Places, measuring: bool) -> None:
    """Apply a pass to the state block, which grows as it goes."""
    state, size, k = space.state, pass_.old_size, pass_.first
    while k < pass_.end:
        operation, cell = record_at(space.operations, k), advance(space.cells, CELL * k)
        clear(advance(state, size), operation.size - size)
        size = operation.size
        if operation.kind == GATE:
            sweeps.apply_gate(operation, cell, origins, state)
        elif operation.run > 1:
            phases, table = advance(space.operations, k), space.phase_table
            sweeps.sweep_phase_run(phases, cell, origins, state, space.adjoint, table, 1.0)
        elif operation.kind == PHASE:
            sweeps.apply_phase(operation, cell, origins, state)
        elif measuring and operation.kind == TERM:
            sweeps.measure_term(operation, cell, origins, state)
        k += operation.run


@inner
def undo(
    space: Workspace, pass_: Record, origins: Places, cotangents: Pointer, rows: Places
) -> None:
    """Undo a pass on the state and its adjoint, and leave the overlaps in the cells."""
    state, adjoint, k = space.state, space.adjoint, pass_.end
    while k > pass_.first_undone:
        k -= record_at(space.operations, k - 1).run
        operation, cell = record_at(space.operations, k), advance(space.cells, CELL * k)
        if operation.kind == GATE:
            sweeps.undo_gate(operation, cell, origins, state, adjoint)
        elif operation.run > 1:
            phases, table = advance(space.operations, k), space.phase_table
            sweeps.sweep_phase_run(phases, cell, origins, state, adjoint, table, -1.0)
        elif operation.kind == PHASE:
            sweeps.undo_phase(operation, cell, origins, state, adjoint)
        elif operation.kind == TERM:
            weight = gather(advance(cotangents, operation.column), rows)
            sweeps.add_term(operation, weight, origins, state, adjoint)


@inner
def _outcomes_at(origins: Places, readout: Record, masks: Pointer) -> Places:
    """The outcome of each lane's first amplitude."""
    a = b = c = d = 0
    for bit in range(readout.count):
        a |= (bit_count(origins[0] & masks[bit]) & 1) << bit
        b |= (bit_count(origins[1] & masks[bit]) & 1) << bit
        c |= (bit_count(origins[2] & masks[bit]) & 1) << bit
        d |= (bit_count(origins[3] & masks[bit]) & 1) << bit
    return a, b, c, d


@inner
def _places_of_bins(bins: Pointer, first: Places, offset: int, rows: Places) -> Places:
    a, b, c, d = first
    return (
        rows[0] + bins[a ^ offset],
        rows[1] + bins[b ^ offset],
        rows[2] + bins[c ^ offset],
        rows[3] + bins[d ^ offset],
    )


@inner
def add_probabilities(
    readout: Record,
    masks: Pointer,
    origins: Places,
    state: Pointer,
    out: Pointer,
    rows: Places,
    live: Vector,
) -> None:
    """Add each amplitude's probability to its outcome's column, or to its bin's."""
    first, bins = _outcomes_at(origins, readout, masks), advance(masks, readout.count)
    places = rows[0] | first[0], rows[1] | first[1], rows[2] | first[2], rows[3] | first[3]
    is_binned, outcome = readout.kind == BINS, 0
    for i in range(readout.size // 2):
        real, imaginary = state[2 * i], state[2 * i + 1]
        probability = live * (real * real + imaginary * imaginary)
        if is_binned:
            scatter_add(out, _places_of_bins(bins, first, outcome, rows), 0, probability)
        else:
            scatter_add(out, places, outcome, probability)
        outcome ^= stride(readout, i + 1)


@inner
def weigh_by_bins(
    space: Workspace,
    readout: Record,
    masks: Pointer,
    origins: Places,
    cotangents: Pointer,
    rows: Places,
) -> None:
    """Start the adjoint: the bins' cotangents are a diagonal observable, applied to the state."""
    first, bins = _outcomes_at(origins, readout, masks), advance(masks, readout.count)
    state, adjoint, outcome = space.state, space.adjoint, 0
    for i in range(readout.size // 2):
        weight = gather(cotangents, _places_of_bins(bins, first, outcome, rows))
        adjoint[2 * i], adjoint[2 * i + 1] = weight * state[2 * i], weight * state[2 * i + 1]
        outcome ^= stride(readout, i + 1)
