"""Running a noisy circuit on Aer for many rows of angles.

There are two ways, with the same statistics. Drawing the counts from probabilities that Aer saves
is many times faster, but is exact only without gate noise or on a density matrix. Otherwise Aer
would save the probabilities of one random trajectory, so it measures each shot instead.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.backends.aer.templates import DENSITY, AerTemplate, CircuitSize
from qiskit_qnn.backends.noise import NoisyCircuit
from qiskit_qnn.circuits.bonds import best_order
from qiskit_qnn.circuits.program import Entangler, moved, qubits_of
from qiskit_qnn.errors import JobError

# Past these, real shots cost less than all the probabilities, or than a density matrix.
_MOST_SAVED_BITS, _MOST_DENSITY_QUBITS = 10, 8
# So few qubits are never a matrix product state unless asked, and their order doesn't matter.
_MOST_NARROW_QUBITS = 12
# Aer seeds row k with seed + 2113k, and its trajectory j with that + j. Rows with more shots
# than the gap would share trajectories.
_SEED_GAP, _MOST_SHOTS_PER_ROW = 2113, 2048
# Aer holds some 20 kB for each experiment of a run, and slows down as they pile up.
_EXPERIMENTS_PER_RUN, _MOST_HELD_PROBABILITIES = 512, 1 << 22
# On a small state, Aer takes longer to set an experiment up than to simulate it. So in a call of
# many rows, several are stacked in each experiment.
_MOST_STACKED_AMPLITUDES, _FEWEST_STACKED_ROWS = 1024, 512
# Aer reads the whole stacked circuit in Python at every call, so that must stay short.
_MOST_STACK_HEIGHT, _MOST_STACKED_OPERATIONS = 16, 1024


class Counts(NamedTuple):
    """How often some consecutive rows gave each outcome.

    ``outcomes`` is (outcomes, bits), with a column for each of the runner's ``bits``, and
    ``counts`` is (rows, outcomes).
    """

    outcomes: Bools
    counts: Ints


class AerRunner:
    """Counts a noisy circuit's outcomes on Aer, or raises ``TooWideError`` as it is made.

    ``options`` go to ``AerSimulator``, and ``name`` is the backend's. ``bits`` lists the bits that
    the circuit reads, in rising order. The first ``loaded`` qubits start in a given state.
    """

    def __init__(
        self,
        circuit: NoisyCircuit,
        name: str,
        options: Mapping[str, Any],
        most_density_qubits: int = _MOST_DENSITY_QUBITS,
        loaded: int = 0,
    ) -> None:
        wire_of = _wires(circuit, loaded)
        self._steps = [moved(step, wire_of) for step in circuit.steps]
        self._size = size = CircuitSize.of(self._steps, max(1, len(wire_of)))
        asked = "statevector" if loaded else options.get("method", "automatic")
        self.method = size.method(asked, most_density_qubits, name)
        self._options = options

        readouts = {w: circuit.readouts[q] for q, w in wire_of.items() if q in circuit.readouts}
        self._misreads = {wire: readout.misreads for wire, readout in readouts.items()}
        bits = [readout.bit for readout in readouts.values()]
        self.bits, self._by_bit = sorted(bits), np.argsort(bits)
        is_ideal_vector = self.method == "statevector" and not size.has_gate_noise
        is_few = len(bits) <= _MOST_SAVED_BITS or loaded > 0
        self._saves = (self.method == DENSITY or is_ideal_vector) and is_few
        self._templates: dict[int, AerTemplate] = {}

    def run(self, angles: Floats, shots: Ints, rng: np.random.Generator) -> Iterator[Counts]:
        """Run (rows, slots) angles, and yield the rows' counts in order.

        Each row takes at least its number of ``shots``.
        """
        seed = int(rng.integers(2**62))
        if self._saves:
            return self._from_probabilities(angles, shots, rng, seed)
        return self._from_measurements(angles, shots, seed)

    def run_from(
        self, states: Floats, owners: Ints, angles: Floats, shots: Ints, rng: np.random.Generator
    ) -> Iterator[Counts]:
        """Do as ``run`` does, where row k starts in ``states[owners[k]]``. ``owners`` is sorted.

        Aer can't bind a state as it does angles, so each state has a circuit of its own.
        """
        template, n_bits = self._template(1), len(self.bits)
        outcomes = self._unpack(range(2**n_bits))
        size = max(1, min(_EXPERIMENTS_PER_RUN, _MOST_HELD_PROBABILITIES >> n_bits))
        for rows in (slice(start, start + size) for start in range(0, len(angles), size)):
            distinct, firsts = np.unique(owners[rows], return_index=True)
            circuits, binds = [], []
            for state, own in zip(
                states[distinct], np.split(angles[rows], firsts[1:]), strict=True
            ):
                circuit, bound = template.starting_in(state.view(complex)), template.binds(own)
                circuits += [circuit] * (1 if bound else len(own))
                binds += [bound] if bound else []
            chances = np.array([getattr(data, "0") for data in self._submit(circuits, binds, 1, 0)])
            yield Counts(outcomes, rng.multinomial(shots[rows], _misread(chances, [])))

    def seconds(self, rows: int, shots: float, calls: int = 1) -> float:
        """Estimate how long that many rows take, if they are spread over so many calls."""
        height = self._stack_height(rows // max(1, calls))
        return rows * self._size.seconds(self.method, shots if height == 1 else 0, height)

    def _from_probabilities(
        self, angles: Floats, shots: Ints, rng: np.random.Generator, seed: int
    ) -> Iterator[Counts]:
        height, outcomes = self._stack_height(len(angles)), self._unpack(range(2 ** len(self.bits)))
        for start in range(0, len(angles), size := height * _EXPERIMENTS_PER_RUN):
            rows = slice(start, start + size)
            results = self._execute(angles[rows], height, 1, seed)
            saved = [getattr(data, str(copy)) for data in results for copy in range(height)]
            chances = _misread(np.array(saved[: len(shots[rows])]), [*self._misreads.values()])
            yield Counts(outcomes, rng.multinomial(shots[rows], chances))

    def _from_measurements(self, angles: Floats, shots: Ints, seed: int) -> Iterator[Counts]:
        # A run has one shot count, so a row that needs more is repeated.
        each = math.ceil(shots.min() / math.ceil(shots.min() / _MOST_SHOTS_PER_ROW))
        repeats = -(-shots // each)
        rows = np.arange(len(angles)).repeat(repeats)
        experiments = (
            data.counts
            for start in range(0, len(rows), _EXPERIMENTS_PER_RUN)
            for data in self._execute(
                angles[rows[start : start + _EXPERIMENTS_PER_RUN]],
                1,
                each,
                seed + _SEED_GAP * start,
            )
        )
        for n_experiments in repeats:
            counts = Counter[str]()
            for more in islice(experiments, n_experiments):
                counts.update(more)
            outcomes = self._unpack([int(word, 16) for word in counts])
            yield Counts(outcomes, np.array([list(counts.values())]))

    def _unpack(self, numbers: Sequence[int]) -> Bools:
        """Convert the numbers by which Aer names outcomes to (outcomes, bits)."""
        size = len(self.bits) // 8 + 1
        packed = np.frombuffer(b"".join(n.to_bytes(size, "little") for n in numbers), np.uint8)
        bits = np.unpackbits(packed.reshape(-1, size), axis=1, bitorder="little")
        return bits[:, self._by_bit].astype(bool)

    def _stack_height(self, rows: int) -> int:
        """Choose how many rows to run in each experiment, in a call of this size."""
        is_small = self._size.amplitudes(self.method) <= _MOST_STACKED_AMPLITUDES
        if not (self._saves and is_small and rows >= _FEWEST_STACKED_ROWS):
            return 1
        fitting = _MOST_STACKED_OPERATIONS // max(1, self._size.n_operations)
        return max(1, min(_MOST_STACK_HEIGHT, fitting))

    def _execute(self, angles: Floats, height: int, shots: int, seed: int) -> list[Any]:
        """Run these rows in one call to Aer, and give each experiment's result data."""
        template = self._template(height)
        if binds := template.binds(angles):
            return self._submit([template.circuit], [binds], shots, seed)
        return self._submit([template.circuit] * -(-len(angles) // height), [], shots, seed)

    def _submit(self, circuits: list[Any], binds: list[Any], shots: int, seed: int) -> list[Any]:
        result = self._simulator.run(
            circuits, parameter_binds=binds or None, shots=shots, seed_simulator=seed
        ).result()
        if not result.success:
            raise JobError(f"Aer failed: {result.status}")
        return [experiment.data for experiment in result.results]

    def _template(self, height: int) -> AerTemplate:
        if height not in self._templates:
            bare = AerTemplate.of(self._steps, self._size.n_qubits, self.method)
            read = list(self._misreads)
            self._templates[height] = (
                bare.stacked(read, height, self.method) if self._saves else bare.measuring(read)
            )
        return self._templates[height]

    @cached_property
    def _simulator(self) -> AerSimulator:
        # All other noise is written in the circuit.
        noise = NoiseModel(basis_gates=["u", "cx", "cz"])
        for wire, (up, down) in () if self._saves else self._misreads.items():
            noise.add_readout_error(ReadoutError([[1 - up, up], [down, 1 - down]]), [wire])
        ours = {
            "method": self.method,
            "noise_model": None if noise.is_ideal() else noise,
            "runtime_parameter_bind_enable": self._saves,
        }
        return AerSimulator(**{**self._options, **ours})


class AerEngine:
    """Draws a noisy circuit's shots on Aer, each independent part on its own.

    It raises ``TooWideError`` as it is made, if a part can't fit.
    """

    def __init__(self, circuit: NoisyCircuit, name: str, options: Mapping[str, Any]) -> None:
        self._n_bits = len(circuit.readouts)
        self._parts = [cache(partial(AerRunner, part, name, options)) for part in circuit.parts()]
        self._runners(shots=1)

    def sample(self, angles: Floats, shots: int, rng: np.random.Generator) -> Bools:
        # Equal rows, such as a job's calibration rows, are run once, with the shots of them all.
        distinct, which, times = np.unique(angles, axis=0, return_inverse=True, return_counts=True)
        bits = np.empty((len(angles) * shots, self._n_bits), dtype=bool)
        for runner in self._runners(shots):
            batches = runner.run(distinct, times * shots, rng)
            drawn = (rng.permutation(b.outcomes.repeat(n, 0)) for b in batches for n in b.counts)
            kept = [own[:n] for own, n in zip(drawn, times * shots, strict=True)]
            bits[:, runner.bits] = np.concatenate(kept)
        return bits.reshape(len(angles), shots, -1)[which.argsort().argsort()]

    def seconds(self, rows: int, shots: float) -> float:
        return sum(runner.seconds(rows, shots) for runner in self._runners(shots))

    def _runners(self, shots: float) -> list[AerRunner]:
        # A density matrix costs as much as 2^width states, and a noisy shot as much as about 8.
        most_density_qubits = max(_MOST_DENSITY_QUBITS, int(8 * shots).bit_length() - 1)
        return [runner_of(most_density_qubits) for runner_of in self._parts]


def _wires(circuit: NoisyCircuit, loaded: int) -> dict[int, int]:
    """Number a circuit's qubits from 0, in an order that keeps a matrix product state small."""
    qubits = sorted(set(circuit.readouts).union(range(loaded), *map(qubits_of, circuit.steps)))
    if len(qubits) > _MOST_NARROW_QUBITS and not loaded:
        place = {qubit: index for index, qubit in enumerate(qubits)}
        entanglers = (step for step in circuit.steps if isinstance(step, Entangler))
        links = [(place[gate.control], place[gate.target]) for gate in entanglers]
        qubits = [qubits[index] for index in best_order(len(qubits), links)]
    return {qubit: wire for wire, qubit in enumerate(qubits)}


def _misread(chances: Floats, misreads: Sequence[tuple[float, float]]) -> Floats:
    """Apply each bit's readout error to the (rows, outcomes) chances."""
    for bit, (up, down) in enumerate(misreads):
        if up or down:
            halves = chances.reshape(len(chances), -1, 2, 2**bit)
            raised = up * halves[:, :, 0] - down * halves[:, :, 1]
            halves[:, :, 0] -= raised
            halves[:, :, 1] += raised
    chances = chances.clip(0)
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))
