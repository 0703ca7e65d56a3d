"""Building the circuit that a program's jobs run: a copy on each tile, in the device's gates."""

from dataclasses import dataclass
from functools import lru_cache
from uuid import NAMESPACE_OID, uuid5

import rustworkx as rx
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.transpiler import CouplingMap, Target, TranspilerError

from qiskit_qnn.backends.hardware.chip import Chip
from qiskit_qnn.backends.hardware.template import DeviceTemplate
from qiskit_qnn.backends.hardware.tiles import CircuitShape, Tile, choose_tiles, find_places
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import CircuitError, TooWideError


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
        places = find_places(CircuitShape.of(copy), chip)
        if not places:
            copy, routed_on = _route(copy, chip, device)
            places = find_places(CircuitShape.of(copy), chip) or {routed_on: 0.0}
        tiles = choose_tiles(places, chip, most)
        circuit = on_tiles(copy, tiles, chip)
    except TranspilerError as error:
        raise CircuitError(f"The circuit can't be put in {device}'s gates: {error}") from error
    assert circuit.num_parameters == len(tiles) * template.n_values
    return Layout(template, tiles, circuit, copy)


def on_tiles(copy: QuantumCircuit, tiles: tuple[Tile, ...], chip: Chip) -> QuantumCircuit:
    """Build one circuit in the chip's gates, with the copy on each tile."""
    return in_device_gates(_side_by_side(copy, tiles, chip), chip)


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
    for instruction in circuit.data:
        if instruction.name == "barrier":
            continue
        qubits = tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits)
        if not target.instruction_supported(instruction.name, qubits):
            raise CircuitError(
                f"{device} has no {instruction.name!r} on qubits {qubits}, so nothing was sent."
            )


def _route(circuit: QuantumCircuit, chip: Chip, device: str) -> tuple[QuantumCircuit, Tile]:
    """Add swaps so that the circuit fits the chip. Return it with one tile that it fits on."""
    graph = rx.PyGraph()
    graph.add_nodes_from(range(chip.n_qubits))
    couplers = chip.coupler_errors
    graph.add_edges_from_no_data([(a, b) for a in couplers for b in couplers[a]])
    region = sorted(max(rx.connected_components(graph), key=len) & couplers.keys())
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
    used = sorted({routed.find_bit(qubit).index for step in routed.data for qubit in step.qubits})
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
    for instruction in circuit.data:
        backward = tuple(tile[circuit.find_bit(q).index] for q in reversed(instruction.qubits))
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
