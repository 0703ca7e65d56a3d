"""Running a packed job on Aer, one independent part of the circuit at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction
from qiskit.quantum_info import Kraus, SuperOp
from qiskit.result import Result
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator
from scipy.cluster.hierarchy import DisjointSet

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.aer.templates import CircuitSize
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.hardware.noise import CalibrationNoise
from qiskit_qnn.backends.memory import usable_bytes
from qiskit_qnn.circuits.bonds import close_order
from qiskit_qnn.errors import ConfigError

_CIRCUITS_KEPT = 16
# For each row of a run we hold its shots, its outcomes' chances and Aer's own few kilobytes.
_NUMBERS_PER_RUN, _NUMBERS_PER_RESULT = 1 << 21, 1024


@dataclass(frozen=True)
class _NoisyTile:
    """A tile's circuit with its noise, for Aer. ``columns`` index the job's parameters."""

    circuit: QuantumCircuit
    columns: list[int]
    clbits: list[int]
    misread_rates: Floats
    method: str


@dataclass(frozen=True)
class _TileCircuit:
    """The part of ``packed`` on a group of qubits that no gate links to the rest."""

    packed: QuantumCircuit
    qubits: list[int]
    circuit: QuantumCircuit
    size: CircuitSize
    parts: dict[str, _NoisyTile] = field(default_factory=dict)


class TileSimulator:
    """Simulates packed jobs on Aer, with a target's gate, relaxation and readout noise.

    ``options`` go to ``AerSimulator``.
    """

    def __init__(self, name: str, target: Target, options: Mapping[str, Any]) -> None:
        self._aer = AerSimulator(**{"runtime_parameter_bind_enable": True, **options})
        self._name, self._noise = name, CalibrationNoise(target)
        self._method: str = options.get("method", "automatic")
        self._tiles: dict[int, list[_TileCircuit]] = {}

    def require_fit(self, copy: QuantumCircuit) -> None:
        for tile in _cut_into_tiles(copy):
            self._method_for(tile.size, shots=1)

    def run(self, job: Job, rng: np.random.Generator) -> Bools:
        """Simulate a job, and give its (rows, shots, clbits) outcomes."""
        bits = np.zeros((len(job.values), job.shots, job.circuit.num_clbits), dtype=bool)
        for tile in self._tiles_of(job.circuit):
            method = self._method_for(tile.size, job.shots)
            if method not in tile.parts:
                tile.parts[method] = self._with_noise(tile, method)
            part, is_exact = tile.parts[method], method == "density_matrix"
            draw = self._from_probabilities if is_exact else self._from_trajectories
            outcomes = 2 ** len(part.clbits) if is_exact else 0
            step = max(1, _NUMBERS_PER_RUN // max(job.shots, outcomes, _NUMBERS_PER_RESULT))
            for start in range(0, len(bits), step):
                rows = slice(start, start + step)
                true = draw(part, job.values[rows, part.columns], job.shots, rng)
                bits[rows, :, part.clbits] = true ^ (rng.random(true.shape) < part.misread_rates)
        return bits

    def seconds(self, packed: QuantumCircuit, rows: int, shots: float) -> float:
        sizes = [tile.size for tile in self._tiles_of(packed)]
        each = [s.seconds(self._method_for(s, shots), shots, has_gate_noise=True) for s in sizes]
        return rows * sum(each)

    def _tiles_of(self, packed: QuantumCircuit) -> list[_TileCircuit]:
        if not (tiles := self._tiles.get(id(packed))):
            tiles = _cut_into_tiles(packed)
            self._tiles = dict([*self._tiles.items(), (id(packed), tiles)][-_CIRCUITS_KEPT:])
        return tiles

    def _method_for(self, size: CircuitSize, shots: float) -> str:
        """Choose Aer's method. A density matrix costs 2^width states, and a noisy shot a few."""
        method = self._method
        if method == "automatic":
            is_cheap = 2**size.n_qubits <= max(256, 8 * shots)
            fits = is_cheap and size.n_bytes("density_matrix") <= usable_bytes()
            method = "density_matrix" if fits else size.pure_method()
        size.require_fit(method, self._name, is_chosen=method == self._method)
        return method

    def _from_probabilities(
        self, part: _NoisyTile, values: Floats, shots: int, rng: np.random.Generator
    ) -> Bools:
        """Draw shots from the density matrix's diagonal, which is exactly their distribution."""
        distinct, which = np.unique(values, axis=0, return_inverse=True)
        result = self._execute(part, distinct, rng, method="density_matrix", shots=1)
        chances = np.array([row.data.probabilities for row in result.results]).clip(min=0)
        counts = rng.multinomial(shots, (chances / chances.sum(axis=1, keepdims=True))[which])
        outcomes = np.tile(np.arange(counts.shape[1]), len(counts)).repeat(counts.ravel())
        outcomes = rng.permuted(outcomes.reshape(-1, shots), axis=1)
        return np.asarray(outcomes[:, :, None] >> np.arange(len(part.clbits)) & 1, dtype=bool)

    def _from_trajectories(
        self, part: _NoisyTile, values: Floats, shots: int, rng: np.random.Generator
    ) -> Bools:
        """Let Aer take the shots, row by row: one run's rows get nearby seeds, and correlate."""
        options = {"method": part.method, "shots": shots, "memory": True}
        words = [self._execute(part, row[None], rng, **options).get_memory(0) for row in values]
        return np.array([[[bit == "1" for bit in reversed(word)] for word in row] for row in words])

    def _execute(
        self, part: _NoisyTile, values: Floats, rng: np.random.Generator, **options: Any
    ) -> Result:
        binds = [dict(zip(part.circuit.parameters, values.T.tolist(), strict=True))]
        seed = int(rng.integers(2**62))
        result = self._aer.run(part.circuit, binds, seed_simulator=seed, **options).result()
        if not result.success:
            raise ConfigError(f"Aer can't run {self._name!r} with its options: {result.status}")
        return result

    def _with_noise(self, tile: _TileCircuit, method: str) -> _NoisyTile:
        """Write the noise into the tile's circuit, a fixed gate and its error as one channel."""
        is_exact = method == "density_matrix"
        circuit = QuantumCircuit(len(tile.qubits))
        read, clbits = [], []
        for instruction in tile.circuit.data:
            gate = instruction.operation
            wires = [tile.circuit.find_bit(qubit).index for qubit in instruction.qubits]
            channel = self._noise.after(gate, tuple(tile.qubits[wire] for wire in wires))
            if gate.name == "measure":
                read.append(wires[0])
                clbits.append(tile.circuit.find_bit(instruction.clbits[0]).index)
            elif channel is None:
                circuit.append(gate, wires)
            else:
                if gate.is_parameterized():
                    circuit.append(gate, wires)
                elif gate.name != "delay":
                    channel = SuperOp(channel.data @ SuperOp(gate).data)
                circuit.append(_for_aer(channel, is_exact), wires)
        if is_exact:
            circuit.save_probabilities(read)
        else:
            circuit = QuantumCircuit(len(tile.qubits), len(read)).compose(circuit)
            circuit.measure(read, circuit.clbits)
        column = {parameter: index for index, parameter in enumerate(tile.packed.parameters)}
        rates = np.array([self._noise.misreads(tile.qubits[wire])[0] for wire in read])
        return _NoisyTile(circuit, [column[p] for p in circuit.parameters], clbits, rates, method)


def _cut_into_tiles(packed: QuantumCircuit) -> list[_TileCircuit]:
    """Split a circuit into its measured groups of linked qubits. A barrier links nothing."""
    steps = [step for step in packed.data if step.name != "barrier"]
    places = [[packed.find_bit(qubit).index for qubit in step.qubits] for step in steps]
    links = {(place[0], other) for place in places for other in place[1:]}
    groups = DisjointSet(range(packed.num_qubits))
    for link in links:
        groups.merge(*link)
    group_of = {qubit: min(group) for group in groups.subsets() for qubit in group}
    in_line = close_order(packed.num_qubits, links)
    read = {group_of[p[0]] for step, p in zip(steps, places, strict=True) if step.name == "measure"}
    tiles = []
    for group in sorted(read):
        qubits = [qubit for qubit in in_line if group_of[qubit] == group]
        circuit = QuantumCircuit([packed.qubits[qubit] for qubit in qubits], packed.clbits)
        for step, place in zip(steps, places, strict=True):
            if group_of[place[0]] == group:
                circuit.append(step)
        tiles.append(_TileCircuit(packed, qubits, circuit, CircuitSize.of(circuit)))
    return tiles


def _for_aer(channel: SuperOp, is_exact: bool) -> Instruction:
    if is_exact:
        return Instruction("superop", channel.num_qubits, 0, [channel.data])
    # Aer tries the operators in order, so the likeliest goes first.
    return Kraus(sorted(Kraus(channel).data, key=lambda k: -np.linalg.norm(k))).to_instruction()
