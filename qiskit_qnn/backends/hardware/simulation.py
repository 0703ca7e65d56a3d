"""Running a packed job on Aer, one independent part of the circuit at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import rustworkx as rx
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction
from qiskit.quantum_info import Kraus, SuperOp
from qiskit.result import Result
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.hardware.noise import gate_noise, is_noiseless, misread_rate
from qiskit_qnn.backends.memory import require_memory, usable_bytes
from qiskit_qnn.errors import ConfigError

_AMPLITUDE_BYTES = 16
# For each row of a run we hold its shots, its outcomes' chances and Aer's own few kilobytes.
_NUMBERS_PER_RUN, _NUMBERS_PER_RESULT = 1 << 21, 1024


@dataclass(frozen=True)
class _Part:
    """Qubits that no gate links to the rest. ``columns`` are its parameters' among the job's."""

    circuit: QuantumCircuit
    columns: list[int]
    clbits: list[int]
    misread_rates: Floats


class TileSimulator:
    """Aer with a target's gate, relaxation and readout noise. ``options`` go to AerSimulator."""

    def __init__(self, name: str, target: Target, options: Mapping[str, Any]) -> None:
        if "noise_model" in options:
            raise ConfigError(
                f"Backend {name!r} takes its noise from its device, not 'noise_model'."
            )
        self._aer = AerSimulator(**{"runtime_parameter_bind_enable": True, **options})
        self._name, self._target = name, target
        self._method: str = options.get("method", "automatic")
        self._circuit: QuantumCircuit | None = None
        self._groups: list[list[int]] = []
        self._parts: dict[tuple[int, bool], _Part] = {}

    def require_fit(self, width: int) -> None:
        """Raise ``TooWideError`` unless this many linked qubits fit in memory."""
        if self._method != "matrix_product_state":
            base = 4 if self._method == "density_matrix" else 2
            require_memory(_AMPLITUDE_BYTES * base**width, width, self._name)

    def run(self, job: Job, rng: np.random.Generator) -> Bools:
        """The job's (rows, shots, clbits) outcomes."""
        if job.circuit is not self._circuit:
            self._groups = linked_qubits(job.circuit)
            self._circuit, self._parts = job.circuit, {}
        self.require_fit(max(map(len, self._groups)))
        bits = np.zeros((len(job.values), job.shots, job.circuit.num_clbits), dtype=bool)
        for index, qubits in enumerate(self._groups):
            is_exact = self._suits_density_matrix(len(qubits), job.shots)
            if (index, is_exact) not in self._parts:
                self._parts[index, is_exact] = self._cut(job.circuit, qubits, is_exact)
            part = self._parts[index, is_exact]
            if not part.clbits:
                continue
            draw = self._from_probabilities if is_exact else self._from_trajectories
            per_row = max(job.shots, 2 ** len(part.clbits), _NUMBERS_PER_RESULT)
            step = max(1, _NUMBERS_PER_RUN // per_row)
            for start in range(0, len(bits), step):
                rows = slice(start, start + step)
                true = draw(part, job.values[rows, part.columns], job.shots, rng)
                bits[rows, :, part.clbits] = true ^ (rng.random(true.shape) < part.misread_rates)
        return bits

    def _suits_density_matrix(self, width: int, shots: int) -> bool:
        """A density matrix is 2^width states' worth of work, and a noisy shot is a few."""
        if self._method != "automatic":
            return self._method == "density_matrix"
        fits = _AMPLITUDE_BYTES * 4**width <= usable_bytes()
        return bool(fits and 2**width <= max(256, 8 * shots))

    def _from_probabilities(
        self, part: _Part, values: Floats, shots: int, rng: np.random.Generator
    ) -> Bools:
        """Draws from a density matrix's diagonal have exactly the distribution of Aer's shots."""
        distinct, which = np.unique(values, axis=0, return_inverse=True)
        result = self._execute(part, distinct, rng, method="density_matrix", shots=1)
        chances = np.array([row.data.probabilities for row in result.results]).clip(min=0)
        counts = rng.multinomial(shots, (chances / chances.sum(axis=1, keepdims=True))[which])
        outcomes = np.tile(np.arange(counts.shape[1]), len(counts)).repeat(counts.ravel())
        outcomes = rng.permuted(outcomes.reshape(-1, shots), axis=1)
        return np.asarray(outcomes[:, :, None] >> np.arange(len(part.clbits)) & 1, dtype=bool)

    def _from_trajectories(
        self, part: _Part, values: Floats, shots: int, rng: np.random.Generator
    ) -> Bools:
        """One run a row, since the rows of a run get nearby seeds, and those share samples."""
        method = "statevector" if self._method == "automatic" else self._method
        options = {"method": method, "shots": shots, "memory": True}
        words = [self._execute(part, row[None], rng, **options).get_memory(0) for row in values]
        return np.array([[[bit == "1" for bit in reversed(word)] for word in row] for row in words])

    def _execute(
        self, part: _Part, values: Floats, rng: np.random.Generator, **options: Any
    ) -> Result:
        binds = [dict(zip(part.circuit.parameters, values.T.tolist(), strict=True))]
        seed = int(rng.integers(2**62))
        result = self._aer.run(part.circuit, binds, seed_simulator=seed, **options).result()
        if not result.success:
            raise ConfigError(f"Aer can't run {self._name!r} with its options: {result.status}")
        return result

    def _cut(self, packed: QuantumCircuit, qubits: list[int], is_exact: bool) -> _Part:
        """Noise is written into the circuit, each gate and its error as one channel."""
        wire = {packed.qubits[qubit]: index for index, qubit in enumerate(qubits)}
        circuit = QuantumCircuit(len(qubits))
        read, clbits = [], []
        for instruction in packed.data:
            if instruction.qubits[0] not in wire:
                continue
            gate, wires = instruction.operation, [wire[qubit] for qubit in instruction.qubits]
            physical = tuple(qubits[index] for index in wires)
            if gate.name == "measure":
                read.append(wires[0])
                clbits.append(packed.find_bit(instruction.clbits[0]).index)
            elif is_noiseless(gate.name, physical, self._target):
                circuit.append(gate, wires)
            else:
                channel = gate_noise(gate.name, physical, self._target)
                if gate.is_parameterized():
                    circuit.append(gate, wires)
                else:
                    channel = SuperOp(channel.data @ SuperOp(gate).data)
                circuit.append(_for_aer(channel, is_exact), wires)
        if is_exact and read:
            circuit.save_probabilities(read)
        elif read:
            measured = QuantumCircuit(len(qubits), len(read)).compose(circuit)
            measured.measure(read, measured.clbits)
            circuit = measured
        column = {parameter: index for index, parameter in enumerate(packed.parameters)}
        rates = np.array([misread_rate(qubits[index], self._target) for index in read])
        return _Part(circuit, [column[p] for p in circuit.parameters], clbits, rates)


def linked_qubits(circuit: QuantumCircuit) -> list[list[int]]:
    """The qubits in use, grouped so that no gate joins two groups."""
    graph = rx.PyGraph(multigraph=False)
    graph.add_nodes_from(circuit.qubits)
    used = set()
    for instruction in circuit.data:
        first, *others = (circuit.find_bit(qubit).index for qubit in instruction.qubits)
        graph.add_edges_from_no_data([(first, other) for other in others])
        used.add(first)
    return sorted(sorted(group) for group in rx.connected_components(graph) if group & used)


def _for_aer(channel: SuperOp, is_exact: bool) -> Instruction:
    if is_exact:
        return Instruction("superop", channel.num_qubits, 0, [channel.data])
    # Aer tries the operators in order, so the likeliest goes first.
    return Kraus(sorted(Kraus(channel).data, key=lambda k: -np.linalg.norm(k))).to_instruction()
