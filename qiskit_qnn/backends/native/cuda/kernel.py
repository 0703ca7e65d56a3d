"""The GPU's kernel: the memory that a call needs, and the order of its launches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.memory import Room
from qiskit_qnn.backends.native.cuda import sweeps
from qiskit_qnn.backends.native.cuda.card import Card, CardArray, Table, current_card
from qiskit_qnn.backends.native.cuda.circuit import CardCircuit
from qiskit_qnn.backends.native.cuda.sums import Sums
from qiskit_qnn.backends.native.cuda.tables import END_TURN, Shape, write_tables
from qiskit_qnn.backends.native.kernel import Kernel
from qiskit_qnn.backends.native.schedule import Schedule, Span
from qiskit_qnn.backends.protocol import Shortcut
from qiskit_qnn.circuits.angles import AngleMap

# The share of the card's memory for one row's state and adjoint. It leaves room for a third state,
# because CuPy's pool can't reuse a freed one whole once it has cut a small array out of it.
_FOR_A_ROW = 0.65
# The share for a chunk of rows. It keeps the card busy, and leaves the rest to PyTorch and to the
# states that wait for their pullback.
_FOR_A_CHUNK = 1 / 16
# Each share of a row's blocks has sums of its own for every operation. These bound their number.
_MOST_SHARE_BITS, _MOST_SUM_BITS = 12, 22


class _Kept(NamedTuple):
    """What a forward run leaves: the gates, and the last state that it stored."""

    quaternions: CardArray
    state: CardArray


class CudaKernel(Kernel):
    """Runs a schedule on a GPU, in double precision."""

    real: Any = np.float64
    shape = Shape()
    # Rough figures, from the hardware's limits and the number of launches in a call.
    cores, call_cycles = 100, 100_000

    def __init__(self, schedule: Schedule, threads: int | None = None) -> None:
        super().__init__(schedule, threads)
        tables, readout = write_tables(schedule, self.shape), schedule.readout
        self._passes, self._places = tables.passes, [Table(p.places) for p in tables.passes]
        self._n_operations, team = tables.starts.shape
        self._operations = Table(tables.operations), self._n_operations
        self._teams = Table(tables.starts), team.bit_length() - 1
        self._turns = Table(tables.turns), Table(tables.constants)

        # No operation before the first trainable one need be undone.
        is_trainable = np.isin(tables.turns[:, 1], list(schedule.trainable))
        first_turn = np.append(is_trainable, True).argmax()
        first = np.searchsorted(tables.operations[:, END_TURN], first_turn, side="right")
        self._first_undone = 0 if schedule.differentiates_state else int(first)

        most_bits = min(_MOST_SHARE_BITS, _MOST_SUM_BITS - self._n_operations.bit_length())
        self._share_bits = [max(0, min(most_bits, p.outside.bit_count())) for p in self._passes]
        self._n_slices = max(1, team >> self.shape.warp_bits) << max(self._share_bits)
        # What the last pass adds to the state is stored only if probabilities are read from it.
        last = self._passes[-1]
        stored = 1 << schedule.n_bits if readout else last.old_size << last.outside.bit_count()
        self._row_size = 2 * stored
        doubles = (4 + 3 * self._n_slices) * self._n_operations
        doubles += 2 * stored if readout else self._n_slices * schedule.n_values
        self._row_bytes = 3 * self.amplitude_bytes * stored + 8 * doubles
        if readout:
            # More masks complete a basis, so that each amplitude has a place of its own.
            masks = Span([*readout.masks, *(1 << bit for bit in range(schedule.n_bits))]).basis
            self._masks, outcomes = Table(np.array(masks, np.int64)), 1 << len(readout.masks)
            numbers = np.arange(outcomes)
            bins = numbers if readout.bins is None else readout.bins
            self._to_bins = Sums(schedule.n_values, bins, numbers)
            self._from_bins = Sums(outcomes, numbers, bins)

    @classmethod
    def block_bits(cls, n_bits: int) -> int:
        most = cls.shape.block_bits
        return most if n_bits <= most else most - cls.shape.low_bits

    @classmethod
    def room(cls) -> Room:
        return Room(int(_FOR_A_ROW * current_card().n_bytes), f"{_FOR_A_ROW:.0%} of the GPU's")

    def forward(self, angles: Floats, kept_rows: int = 0) -> tuple[Floats, _Kept | None]:
        card = current_card()
        values, kept = self.forward_on(card, card.upload(angles), kept_rows > 0)
        return card.download(values), kept

    def backward(self, angles: Floats, cotangents: Floats, kept: _Kept | None = None) -> Floats:
        card = current_card()
        d_angles = self.backward_on(card, card.upload(angles), card.upload(cotangents), kept)
        return card.download(d_angles)

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        """Make the angles and take the chain rule on the card, so that neither is copied."""
        circuit = CardCircuit(self, angle_map)

        def shortcut(
            features: Floats, weights: Floats
        ) -> tuple[Floats, Callable[[Floats], Floats]] | None:
            card = current_card()
            if not 0 < 8 * len(features) * angle_map.n_slots <= _FOR_A_CHUNK * card.n_bytes:
                return None
            X = card.upload(features.astype(complex if np.iscomplexobj(features) else float))
            w = card.upload(weights)
            values, pullback = circuit.vjp(card, X, w, inputs=False, weights=True)
            return card.download(values), lambda d: card.download(pullback(card.upload(d))[1])

        return shortcut

    def forward_on(
        self, card: Card, angles: CardArray, keeps: bool
    ) -> tuple[CardArray, _Kept | None]:
        """``forward``, for arrays on the card. States are kept only if they fit in one chunk."""
        if len(angles) * self._row_bytes <= _FOR_A_CHUNK * card.n_bytes:
            values, kept = self._forward(card, angles)
            return values, kept if keeps else None
        chunks = [self._forward(card, angles[rows])[0] for rows in self._chunks(card, len(angles))]
        return card.xp.concatenate(chunks), None

    def backward_on(
        self, card: Card, angles: CardArray, cotangents: CardArray, kept: _Kept | None
    ) -> CardArray:
        """``backward``, for arrays on the card."""
        d_angles = card.xp.zeros(angles.shape)
        for rows in self._chunks(card, len(angles)):
            self._backward(card, angles[rows], cotangents[rows], kept, d_angles[rows])
        return d_angles

    def _chunks(self, card: Card, n_rows: int) -> Iterator[slice]:
        size = max(1, int(_FOR_A_CHUNK * card.n_bytes) // self._row_bytes)
        return (slice(start, start + size) for start in range(0, n_rows, size))

    def _forward(self, card: Card, angles: CardArray) -> tuple[CardArray, _Kept]:
        """Give the values of one chunk, and what its run leaves."""
        xp, rows, schedule = card.xp, len(angles), self.schedule
        sums = xp.zeros((rows, self._n_slices, 0 if schedule.readout else schedule.n_values))
        kept = self._run(card, angles, sums, len(self._passes))
        if not schedule.readout:
            return _total(sums), kept
        bits, outcome_bits = schedule.n_bits, len(schedule.readout.masks)
        chances = xp.empty((rows, 1 << bits - outcome_bits, 1 << outcome_bits))
        arguments = chances.size, kept.state, bits, self._masks, chances
        card.launch(sweeps.sort_probabilities, chances.size, *arguments)
        return self._to_bins(card, _total(chances)), kept

    def _run(self, card: Card, angles: CardArray, sums: CardArray, n_passes: int) -> _Kept:
        """Run the first passes, and add the terms that they measure to ``sums``."""
        quaternions = card.xp.empty((len(angles), self._n_operations, 4), self.real)
        self._for_each_operation(card, sweeps.multiply_turns, angles, quaternions)
        state = card.xp.empty((len(angles), self._row_size), self.real)
        if self.schedule.loaded:
            state[:, : 2 << self.schedule.loaded] = angles[:, -(2 << self.schedule.loaded) :]
        for number, pass_ in enumerate(self._passes[:n_passes]):
            loads = pass_.old_size if number or self.schedule.loaded else 0
            stores = len(pass_.places) if self._stores(number) else 0
            work = pass_.first, pass_.end, loads, stores
            # The adjoint and the cotangents aren't read, so any arrays will do.
            self._launch(card, number, False, work, quaternions, state, state, state, sums, sums)
        return _Kept(quaternions, state)

    def _backward(
        self,
        card: Card,
        angles: CardArray,
        cotangents: CardArray,
        kept: _Kept | None,
        d_angles: CardArray,
    ) -> None:
        """Fill in the derivatives of one chunk."""
        xp, rows, schedule = card.xp, len(angles), self.schedule
        if kept is None:
            unused = xp.zeros((rows, self._n_slices, 0 if schedule.readout else schedule.n_values))
            n_stored = len(self._passes) - (schedule.readout is None)
            quaternions, source = self._run(card, angles, unused, n_stored)
            state = source
        else:
            (quaternions, source), state = kept, xp.empty((rows, self._row_size), self.real)
        adjoint = xp.empty((rows, self._row_size), self.real)
        if schedule.readout:
            count, weights = rows << schedule.n_bits, self._from_bins(card, cotangents)
            reading = schedule.n_bits, self._masks, len(schedule.readout.masks)
            card.launch(sweeps.weigh_amplitudes, count, count, source, *reading, weights, adjoint)

        sums = xp.zeros((rows, self._n_slices, 3 * self._n_operations))
        for number, pass_ in reversed(list(enumerate(self._passes))):
            first = max(pass_.first, self._first_undone)
            goes_on = self._first_undone < pass_.first or schedule.differentiates_state
            stores = pass_.old_size if goes_on else 0
            if self._stores(number):
                work = pass_.end, first, len(pass_.places), stores
            else:  # The last pass is run again, and its terms start the adjoint.
                loads = pass_.old_size if number or schedule.loaded else 0
                work = pass_.first, first, loads, stores
            arrays = quaternions, source, state, adjoint, cotangents, sums
            self._launch(card, number, True, work, *arrays)
            source = state
            if not goes_on:
                break
        self._for_each_operation(card, sweeps.differentiate_turns, angles, _total(sums), d_angles)
        if schedule.differentiates_state:
            d_angles[:, -(2 << schedule.loaded) :] = 2 * adjoint[:, : 2 << schedule.loaded]

    def _stores(self, number: int) -> bool:
        """Whether a forward run stores the state that this pass makes."""
        return number < len(self._passes) - 1 or self.schedule.readout is not None

    def _for_each_operation(
        self, card: Card, kernel: Callable[..., None], angles: CardArray, *arrays: CardArray
    ) -> None:
        count, tables = len(angles) * self._n_operations, (*self._operations, *self._turns)
        card.launch(kernel, count, count, *tables, angles, angles.shape[1], *arrays)

    def _launch(
        self,
        card: Card,
        number: int,
        undoing: bool,
        work: tuple[int, int, int, int],
        *arrays: CardArray,
    ) -> None:
        """Launch a pass. ``work`` and ``arrays`` are the last arguments of ``run_pass``."""
        pass_, share_bits, rows = self._passes[number], self._share_bits[number], len(arrays[-1])
        card.launch(
            sweeps.passes(self.real, self.shape, undoing),
            rows << share_bits + self._teams[1],
            *(*self._operations, *self._teams, pass_.end, self._places[number], pass_.outside),
            *(rows, share_bits, self._n_slices, self._row_size, self.schedule.n_values),
            int(self._stores(number)),
            *work,
            *arrays,
            threads=self.shape.threads,
        )


class SingleCudaKernel(CudaKernel):
    """Holds states in single precision. Angles, and sums over more than a warp, stay double."""

    real, amplitude_bytes = np.float32, 8
    shape = Shape(low_bits=2, bank_bits=5)


def _total(slices: CardArray) -> CardArray:
    """Sum over the middle of three axes. A single slice needs no launch."""
    rows, count, columns = slices.shape
    return slices.reshape(rows, columns) if count == 1 else slices.sum(axis=1)
