"""The ``native`` kind with error rates or a noise model."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.entries import AerEntry, NativeEntry
from qiskit_qnn.backends.native.noisy.channels import Channel
from qiskit_qnn.backends.native.noisy.circuit import NoisyCircuit, Readout, Step
from qiskit_qnn.backends.native.noisy.simulator import NoisySimulator
from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage
from qiskit_qnn.backends.sampling import Group, Sampler, Samples
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.program import Entangler, Program, qubits_of
from qiskit_qnn.runs.run import Run

# The most outcome bits held at once.
_BITS_AT_ONCE = 1 << 22


class NoisyBackend(Backend):
    """A circuit that keeps many qubits unfinished, yet entangles them little, goes to Aer."""

    entry: NativeEntry

    def __init__(self, name: str, entry: NativeEntry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    def compile(self, program: Program, run: Run) -> Evaluator:
        return ShiftEvaluator(program, self._sampler)

    def _sampler(self, program: Program) -> Sampler:
        entry = self.entry
        if entry.noise_model is not None:
            return self._on_aer(program)
        circuit = _with_rates(program, entry.depolarizing_error, entry.readout_error)
        simulator = NoisySimulator(circuit, len(program.measured), entry.threads)

        def aers_seconds(shots: int) -> float:
            return self._on_aer(program).simulation_seconds(Usage(1, 1, shots))

        if simulator.loses_to(aers_seconds):
            return self._on_aer(program)
        return NoisySampler(program, simulator)

    def _on_aer(self, program: Program) -> Sampler:
        from qiskit_qnn.backends.aer import AerBackend

        keys = ("depolarizing_error", "readout_error", "noise_model")
        noise = {key: value for key, value in self.entry if key in keys and value}
        return AerBackend(self.name, AerEntry(**noise)).sampler(program)


class NoisySampler(Sampler):
    """Each term's mean over shots that the simulator draws a batch at a time."""

    def __init__(self, program: Program, simulator: NoisySimulator) -> None:
        self._simulator, self._n_slots = simulator, program.n_slots
        self._n_bits = max(1, len(program.measured))
        self._bits_of_terms = [
            [bit for bit, qubit in enumerate(program.measured) if term[qubit] != "I"]
            for term in program.terms
        ]

    def simulation_seconds(self, usage: Usage) -> float:
        return self._simulator.seconds(usage.circuits, usage.shots / max(1, usage.circuits))

    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        shape = sum(group.rows for group in groups), self._n_slots
        if angles.shape != shape:  # The kernel reads raw memory.
            raise ValueError(f"Expected angles of shape {shape}, not {angles.shape}.")
        means = np.empty((len(angles), len(self._bits_of_terms)))
        end = 0
        for group in groups:
            start, end = end, end + group.rows
            size = max(1, _BITS_AT_ONCE // (self._n_bits * group.shots))
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                means[rows] = 1 - 2 * self._count_odd(angles[rows], group.shots, rng) / group.shots
        means[~np.isfinite(angles).all(axis=1)] = np.nan
        return Samples(means, self.estimate([groups]))

    def _count_odd(self, angles: Floats, shots: int, rng: np.random.Generator) -> Floats:
        """(rows, terms): how many of the shots give the term -1."""
        counts = np.zeros((len(angles), len(self._bits_of_terms)))
        most = _BITS_AT_ONCE // self._n_bits
        for done in range(0, shots, most):
            bits = self._simulator.sample(angles, min(most, shots - done), rng)
            for term, own_bits in enumerate(self._bits_of_terms):
                is_odd = np.zeros(bits.shape[:2], dtype=bool)
                for bit in own_bits:
                    is_odd ^= bits[:, :, bit]
                counts[:, term] += np.count_nonzero(is_odd, axis=1)
        return counts


def _with_rates(program: Program, depolarizing: float, readout: float) -> NoisyCircuit:
    """Depolarising after each entangler, and a tenth of it after each run of one-qubit gates."""
    steps: list[Step] = []
    in_a_run: set[int] = set()

    def end_runs(qubits: Sequence[int]) -> None:
        for qubit in sorted(in_a_run.intersection(qubits)):
            steps.append(Channel((qubit,), _depolarizing(depolarizing / 10, 1)))
            in_a_run.remove(qubit)

    for gate in program.gates:
        if isinstance(gate, Entangler):
            end_runs(qubits_of(gate))
            steps += [gate, Channel(qubits_of(gate), _depolarizing(depolarizing, 2))]
        else:
            steps.append(gate)
            in_a_run.add(gate.qubit)
    end_runs(list(in_a_run))
    readouts = {q: Readout(bit, (readout, readout)) for bit, q in enumerate(program.measured)}
    return NoisyCircuit(tuple(steps), readouts)


@lru_cache(maxsize=16)
def _depolarizing(rate: float, n_qubits: int) -> np.ndarray:
    identity = np.eye(2**n_qubits).ravel()
    return (1 - rate) * np.eye(4**n_qubits) + rate * np.outer(identity, identity) / 2**n_qubits
