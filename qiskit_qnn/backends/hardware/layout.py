"""Laying copies of a circuit out on a chip, as one packed circuit in the device's gates.

A tile is the place of one copy. Tiles are chosen for their low errors, with an idle qubit between
any two.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Self
from uuid import NAMESPACE_OID, uuid5

import numpy as np
import rustworkx as rx
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.transpiler import CouplingMap, Target, TranspilerError

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.hardware.chip import Chip, with_qubits
from qiskit_qnn.backends.hardware.template import DeviceTemplate
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import CircuitError, TooWideError

#: The physical qubit of each wire.
Tile = tuple[int, ...]

# How many partial tiles are grown from each starting qubit.
_BEAM = 24
# A tile is good if it expects at most this many errors a shot: factor × the best tile's + margin.
_GOOD_FACTOR, _GOOD_MARGIN = 1.5, 0.07


@dataclass(frozen=True)
class Layout:
    """A program's copies on a chip, and the packed circuit that runs them all.

    ``circuit`` takes the template's values and fills the template's clbits, tile by tile. ``copy``
    is what runs on each tile: the template's circuit, routed if it had to be.
    """

    template: DeviceTemplate
    tiles: tuple[Tile, ...]
    circuit: QuantumCircuit
    copy: QuantumCircuit


@lru_cache(maxsize=16)
def lay_out(program: Program, chip: Chip, most: int | None, device: str) -> Layout:
    """Place up to ``most`` copies of a program on a chip.

    The same arguments give the same layout in every process. The result is cached, so don't change
    it.
    """
    if program.n_qubits > chip.n_qubits:
        raise TooWideError(
            f"The circuit has {program.n_qubits} qubits, and {device} has {chip.n_qubits}. "
            "Use fewer qubits or a larger device."
        )
    template = DeviceTemplate(program)
    copy = template.circuit
    try:
        places = _find_places(_CircuitShape.of(copy), chip)
        if not places:
            copy, routed_on = _route(copy, chip, device)
            places = _find_places(_CircuitShape.of(copy), chip) or {routed_on: 0.0}
        tiles = _choose_tiles(places, chip, most)
        circuit = on_tiles(copy, tiles, chip)
    except TranspilerError as error:
        raise CircuitError(f"The circuit can't be put in {device}'s gates: {error}") from error
    assert circuit.num_parameters == len(tiles) * template.n_values
    return Layout(template, tiles, circuit, copy)


def on_tiles(copy: QuantumCircuit, tiles: tuple[Tile, ...], chip: Chip) -> QuantumCircuit:
    """Build one circuit in the chip's gates, with the copy on each tile."""
    return in_device_gates(_side_by_side(copy, tiles, chip), chip)


def reading_only(like: QuantumCircuit, chip: Chip) -> QuantumCircuit:
    """Build a circuit that reads the same qubits, in 0 if its one parameter is π and in 1 if 0."""
    circuit, tilt = like.copy_empty_like(), Parameter("p", uuid=uuid5(NAMESPACE_OID, "p"))
    for step in like.data:
        if step.name == "measure":
            circuit.sx(step.qubits)
            circuit.rz(tilt, step.qubits)
            circuit.sx(step.qubits)
            circuit.append(step)
    return in_device_gates(circuit, chip)


def in_device_gates(circuit: QuantumCircuit, chip: Chip) -> QuantumCircuit:
    """Translate a circuit as wide as the chip into its gates, leaving every qubit in place."""
    circuit = transpile(
        circuit,
        target=chip.working_target(),
        initial_layout=list(range(chip.n_qubits)),
        routing_method="none",
        optimization_level=1,
        seed_transpiler=0,
    )
    circuit.global_phase = 0
    return circuit


def require_isa(circuit: QuantumCircuit, target: Target, device: str) -> None:
    """Raise ``CircuitError`` if the circuit has an instruction that the device lacks.

    IBM's client would send such a circuit, and the failed job would be billed.
    """
    for step, qubits in with_qubits(circuit):
        if step.name != "barrier" and not target.instruction_supported(step.name, qubits):
            raise CircuitError(
                f"{device} has no {step.name!r} on qubits {qubits}, so nothing was sent."
            )


@dataclass(frozen=True)
class _CircuitShape:
    """The number of pulses, readouts and two-qubit gates on each wire of a circuit."""

    pulses: Counter[int]
    readouts: Counter[int]
    links: list[Counter[int]]

    @classmethod
    def of(cls, circuit: QuantumCircuit) -> Self:
        shape = cls(Counter(), Counter(), [Counter() for _ in circuit.qubits])
        for instruction, wires in with_qubits(circuit):
            if instruction.name in ("barrier", "delay"):
                continue
            if len(wires) == 2:
                shape.links[wires[0]][wires[1]] += 1
                shape.links[wires[1]][wires[0]] += 1
            elif instruction.name != "rz":
                (shape.readouts if instruction.name == "measure" else shape.pulses)[wires[0]] += 1
        return shape


def _find_places(shape: _CircuitShape, chip: Chip) -> dict[Tile, float]:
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


def _choose_tiles(places: dict[Tile, float], chip: Chip, most: int | None) -> tuple[Tile, ...]:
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

    def __init__(self, shape: _CircuitShape, chip: Chip) -> None:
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
            # Keep only the best of the partial tiles that have the same qubits and open ends.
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


def _placing_order(shape: _CircuitShape) -> list[int]:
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


def _route(circuit: QuantumCircuit, chip: Chip, device: str) -> tuple[QuantumCircuit, Tile]:
    """Add swaps so that the circuit fits the chip. Return it with one tile that it fits on."""
    graph = rx.PyGraph()
    graph.add_nodes_from(range(chip.n_qubits))
    couplers = chip.coupler_errors
    graph.add_edges_from_no_data([(a, b) for a in couplers for b in couplers[a]])
    region = sorted(max(rx.connected_components(graph), key=len) & couplers.keys())
    if circuit.num_qubits > len(region) and chip.barred:
        raise TooWideError(
            f"The circuit needs {circuit.num_qubits} connected qubits, and those of {device} that "
            f"'qubits' allows have at most {len(region)} that work. Allow more."
        )
    if circuit.num_qubits > len(region):
        raise TooWideError(
            f"The circuit needs {circuit.num_qubits} connected qubits, and by its calibration "
            f"{device} has at most {len(region)} that work. Use fewer qubits or another device."
        )
    index = {qubit: at for at, qubit in enumerate(region)}
    routed = transpile(
        circuit,
        coupling_map=CouplingMap([(index[a], index[b]) for a in region for b in couplers[a]]),
        basis_gates=["rz", "sx", "x", "cz"],
        dt=chip.dt,
        optimization_level=2,
        seed_transpiler=0,
    )
    used = sorted({qubit for _, qubits in with_qubits(routed) for qubit in qubits})
    narrow = QuantumCircuit([routed.qubits[at] for at in used], routed.clbits)
    for instruction in routed.data:
        narrow.append(instruction)
    return narrow, tuple(region[at] for at in used)


def _side_by_side(copy: QuantumCircuit, tiles: tuple[Tile, ...], chip: Chip) -> QuantumCircuit:
    n_values, n_clbits = copy.num_parameters, copy.num_clbits
    # Padded names sort in order, and fixed ids make the circuit serialise alike in every process.
    digits = len(str(len(tiles) * n_values))
    names = [f"p{index:0{digits}}" for index in range(len(tiles) * n_values)]
    parameters = [Parameter(name, uuid=uuid5(NAMESPACE_OID, name)) for name in names]
    packed = QuantumCircuit(chip.n_qubits, len(tiles) * n_clbits, name="qnn")
    for index, tile in enumerate(tiles):
        own = copy.assign_parameters(parameters[index * n_values : (index + 1) * n_values])
        own = _along_couplers(own, tile, chip)
        packed.compose(own, tile, range(index * n_clbits, (index + 1) * n_clbits), inplace=True)
    return packed


def _along_couplers(circuit: QuantumCircuit, tile: Tile, chip: Chip) -> QuantumCircuit:
    """Reverse each two-qubit gate that runs against its coupler's direction.

    Qiskit can't do this on a device whose couplers have different gates.
    """
    turned = circuit.copy_empty_like()
    for instruction, wires in with_qubits(circuit):
        backward = tuple(tile[wire] for wire in reversed(wires))
        is_backward = backward in chip.directions and backward[::-1] not in chip.directions
        if instruction.name == "barrier" or not is_backward:
            turned.append(instruction)
            continue
        control, target = instruction.qubits
        if instruction.name == "cz":
            turned.cz(target, control)
        else:
            turned.h([control, target])
            turned.cx(target, control)
            turned.h([control, target])
    return turned
