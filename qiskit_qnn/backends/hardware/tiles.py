"""Finding good, separated places on a chip for copies of a circuit."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.hardware.chip import Chip

#: The physical qubit of each wire.
Tile = tuple[int, ...]

# How many partial tiles are grown from each starting qubit.
_BEAM = 24
# A tile is good if it expects at most this many errors a shot: factor × the best tile's + margin.
_GOOD_FACTOR, _GOOD_MARGIN = 1.5, 0.07


@dataclass(frozen=True)
class CircuitShape:
    """The number of pulses, readouts and two-qubit gates on each wire of a circuit."""

    pulses: Counter[int]
    readouts: Counter[int]
    links: list[Counter[int]]

    @classmethod
    def of(cls, circuit: QuantumCircuit) -> Self:
        shape = cls(Counter(), Counter(), [Counter() for _ in circuit.qubits])
        for instruction in circuit.data:
            if instruction.name in ("barrier", "delay"):
                continue
            wires = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
            if len(wires) == 2:
                shape.links[wires[0]][wires[1]] += 1
                shape.links[wires[1]][wires[0]] += 1
            elif instruction.name != "rz":
                (shape.readouts if instruction.name == "measure" else shape.pulses)[wires[0]] += 1
        return shape


def find_places(shape: CircuitShape, chip: Chip) -> dict[Tile, float]:
    """Find tiles that the circuit fits without routing, each with its expected errors a shot."""
    width = len(shape.links)
    if chip.all_to_all:
        best = sorted(chip.readout_errors, key=chip.readout_errors.__getitem__)[:width]
        return {tuple(best): 0.0} if len(best) == width else {}
    search = _Search(shape, chip)
    cheapest: dict[frozenset[int], tuple[float, Tile]] = {}
    for start in chip.readout_errors:
        for place in search.grow_from(start):
            qubits = frozenset(place[1])
            cheapest[qubits] = min(place, cheapest.get(qubits, place))
    return {tile: errors for errors, tile in sorted(cheapest.values())}


def choose_tiles(places: dict[Tile, float], chip: Chip, most: int | None) -> tuple[Tile, ...]:
    """Choose as many good tiles as fit with an idle qubit between any two, the best first."""
    limit = _GOOD_FACTOR * min(places.values()) + _GOOD_MARGIN
    good = sorted((tile for tile in places if places[tile] <= limit), key=places.__getitem__)
    covers = np.zeros((len(good), chip.n_qubits), dtype=np.float32)
    touches = covers.copy()
    for index, tile in enumerate(good):
        covers[index, list(tile)] = 1
        touches[index, list(set(tile).union(*(chip.neighbours[qubit] for qubit in tile)))] = 1
    clashes = touches @ covers.T > 0

    def pick(crowding: int, errors: Floats) -> list[int]:
        chosen, free = [], np.ones(len(good), dtype=bool)
        blocked = clashes.sum(axis=1)
        while free.any():
            chosen.append(int(np.where(free, blocked**crowding * errors, np.inf).argmin()))
            lost = free & clashes[chosen[-1]]
            blocked -= clashes[lost].sum(axis=0)
            free &= ~lost
        return sorted(chosen)[:most]

    # Taking the best first wastes room, so also try taking those that block the fewest others.
    errors = np.array([places[tile] for tile in good])
    tries = [pick(0, errors), *(pick(1, errors + limit * slack) for slack in (0.1, 1, 10))]
    best = min(tries, key=lambda chosen: (-len(chosen), math.fsum(errors[chosen])))
    return tuple(good[index] for index in best)


class _Search:
    """A beam search that places one wire at a time, each next to those that it is linked to."""

    def __init__(self, shape: CircuitShape, chip: Chip) -> None:
        self._chip, self._shape = chip, shape
        self._order = order = _placing_order(shape)
        self._position = position = {wire: index for index, wire in enumerate(order)}
        self._links_back = [
            [(position[other], n) for other, n in shape.links[wire].items() if position[other] < at]
            for at, wire in enumerate(order)
        ]
        last_link = [max((position[o] for o in shape.links[wire]), default=0) for wire in order]
        self._still_linked = [
            [earlier for earlier in range(at + 1) if last_link[earlier] > at]
            for at in range(len(order))
        ]
        # Readout shrinks a value by 1 - 2e, which is about e when small and grows without bound.
        self._misread = {q: -math.log1p(-2 * e) / 2 for q, e in chip.readout_errors.items()}

    def grow_from(self, start: int) -> list[tuple[float, Tile]]:
        """Find the best tiles whose first wire is on this qubit, each with its errors."""
        beam: list[tuple[float, Tile]] = [(self._own_errors(0, start), (start,))]
        for at in range(1, len(self._order)):
            # Partial tiles with the same qubits and the same open ends have the same future.
            grown: dict[object, tuple[float, Tile]] = {}
            for errors, placed in beam:
                for qubit, more in self._next_qubits(at, placed):
                    longer = (errors + more + self._own_errors(at, qubit), (*placed, qubit))
                    future = frozenset(longer[1]), *(longer[1][i] for i in self._still_linked[at])
                    grown[future] = min(longer, grown.get(future, longer))
            beam = heapq.nsmallest(_BEAM, grown.values())
        wires = range(len(self._order))
        return [(errors, tuple(tile[self._position[w]] for w in wires)) for errors, tile in beam]

    def _own_errors(self, at: int, qubit: int) -> float:
        wire = self._order[at]
        pulses = self._shape.pulses[wire] * self._chip.gate_errors[qubit]
        return pulses + self._shape.readouts[wire] * self._misread[qubit]

    def _next_qubits(self, at: int, placed: Tile) -> list[tuple[int, float]]:
        couplers, links = self._chip.coupler_errors, self._links_back[at]
        if not links:
            # An unlinked wire could go anywhere, but a compact tile leaves room for others.
            free = couplers.keys() - placed
            beside = free & set().union(*(self._chip.neighbours[qubit] for qubit in placed))
            return [(qubit, 0.0) for qubit in beside or free]
        return [
            (qubit, sum(gates * couplers[qubit][placed[other]] for other, gates in links))
            for qubit in couplers[placed[links[0][0]]]
            if qubit not in placed and all(placed[other] in couplers[qubit] for other, _ in links)
        ]


def _placing_order(shape: CircuitShape) -> list[int]:
    """Order the wires so that each follows those it has most links to, to narrow the search."""
    order: list[int] = []
    placed_links = dict.fromkeys(range(len(shape.links)), 0)
    while placed_links:
        wire = min(
            placed_links,
            key=lambda w: (-placed_links[w], not shape.links[w], len(shape.links[w])),
        )
        order.append(wire)
        del placed_links[wire]
        for other in shape.links[wire].keys() & placed_links.keys():
            placed_links[other] += 1
    return order
