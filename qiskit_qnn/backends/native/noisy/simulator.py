"""Drawing a noisy circuit's shots, each independent part by the method that is cheapest."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise

import numpy as np

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.memory import AMPLITUDE_BYTES, usable_bytes
from qiskit_qnn.backends.native.instructions import LANES, LARGE_ANGLE
from qiskit_qnn.backends.native.noisy import kernel
from qiskit_qnn.backends.native.noisy.tape import Method, NoisyTape, widths, write_tape
from qiskit_qnn.backends.native.threads import default_threads
from qiskit_qnn.backends.noise import Action, NoisyCircuit
from qiskit_qnn.circuits.program import Entangler, Fixed, Rotation, qubits_of
from qiskit_qnn.errors import TooWideError

# An amplitude in every lane.
_VECTOR_BYTES = AMPLITUDE_BYTES * LANES
_TAPE_CYCLES_PER_SECOND = 2.5e9
# Less work than this stays on the calling thread: about 4 ms.
_CYCLES_PER_THREAD = 1e7
# Up to this width, no other simulator is worth importing. Wider, they are compared at these shots.
_NARROW, _SOME_SHOTS = 12, 32


class NoisySimulator:
    """Draws a noisy circuit's shots. ``width`` is the most qubits that must be held at once.

    A circuit that ``is_ideal`` has no noise, and is reordered more freely to hold fewer qubits.
    """

    def __init__(
        self, circuit: NoisyCircuit, n_bits: int, threads: int | None = None, is_ideal: bool = False
    ) -> None:
        self._parts = [_Subcircuit(part, is_ideal) for part in circuit.parts()]
        self._n_bits, self._threads, self._memory = n_bits, threads, usable_bytes()
        self.width = max((part.widths[Method.STREAMED] for part in self._parts), default=0)
        self.needed_bytes = _VECTOR_BYTES << self.width
        self.fits = self.needed_bytes <= self._memory

    def loses_to(self, seconds_for_a_row: Callable[[int], float]) -> bool:
        """Whether another simulator should run this circuit, because it is faster or ours can't.

        ``seconds_for_a_row`` gives its time for a number of shots, or raises ``TooWideError``.
        The answer doesn't depend on the number of threads, so neither does a seed's result.
        """
        if self.width <= _NARROW:
            return False
        if not self.fits:
            return True
        try:
            return seconds_for_a_row(_SOME_SHOTS) < self.core_seconds(_SOME_SHOTS)
        except TooWideError:
            return False

    def seconds(self, rows: int, shots: float) -> float:
        """Estimate how long that many rows take."""
        return rows * self.core_seconds(shots) / (self._threads or default_threads())

    def methods(self, shots: float) -> list[Method]:
        """How each part would be simulated."""
        return [tape.method for tape in self._tapes(shots)]

    def sample(
        self, angles: Floats, shots: int, rng: np.random.Generator, method: Method | None = None
    ) -> Bools:
        """Draw (rows, shots, bits) outcomes for (rows, slots) angles, by ``method`` if given."""
        bits = np.zeros((len(angles), shots, self._n_bits), dtype=bool)
        tapes = [part.tape(method) for part in self._parts] if method else self._tapes(shots)
        seeds = rng.integers(2**63, size=len(tapes)).tolist()
        self._run(tapes, seeds, angles, bits)
        return bits

    def core_seconds(self, shots: float) -> float:
        """Estimate how long one row takes on one thread."""
        return sum(tape.cycles(shots) for tape in self._tapes(shots)) / _TAPE_CYCLES_PER_SECOND

    def _tapes(self, shots: float) -> list[NoisyTape]:
        return [part.cheapest(shots, self._memory // _VECTOR_BYTES) for part in self._parts]

    def _run(self, tapes: list[NoisyTape], seeds: list[int], angles: Floats, bits: Bools) -> None:
        if not (bits.size and tapes):
            return
        if angles.size and max(angles.max(), -angles.min()) > LARGE_ANGLE:
            angles = 2 * np.arctan(np.tan(angles / 2))
        angles = np.ascontiguousarray(angles, np.float64)
        rows, shots, _ = bits.shape
        sample, stop, out = kernel.sample.compiled, np.zeros(1, np.int64), bits.view(np.uint8)
        size, n_turns = max(t.size for t in tapes), max(t.n_turns for t in tapes)
        dimension = max(t.dimension for t in tapes)

        def work(start: int, end: int) -> None:
            space = kernel.working_space(size, n_turns, dimension)
            for tape, seed in zip(tapes, seeds, strict=True):
                kind = tape.method is Method.STREAMED, tape.method is Method.DENSITY
                sample(*tape.arrays, *kind, angles, out, seed, start, end, stop, *space)

        wanted = int(rows * sum(tape.cycles(shots) for tape in tapes) / _CYCLES_PER_THREAD)
        if wanted < 2:
            work(0, rows)
            return
        fitting = self._memory // (_VECTOR_BYTES * size)
        threads = max(1, min(wanted, rows, fitting, self._threads or default_threads()))
        cuts = [rows * k // threads for k in range(threads + 1)]
        # This thread only waits, so that Ctrl-C reaches it.
        with ThreadPoolExecutor(threads) as pool:
            try:
                shares = [pool.submit(work, *span) for span in pairwise(cuts)]
                while wait(shares, timeout=0.1).not_done:  # On Windows, only a timed wait ends.
                    pass
                for share in shares:
                    share.result()
            finally:
                stop[0] = 1


class _Subcircuit:
    """Qubits that no step links to the rest, with a tape for each method that was considered."""

    def __init__(self, circuit: NoisyCircuit, is_ideal: bool) -> None:
        self._circuit, self._order = circuit, _narrow_order(circuit, is_ideal)
        self.widths = widths(self._order)
        self._tapes: dict[Method, NoisyTape] = {}

    def tape(self, method: Method) -> NoisyTape:
        if method not in self._tapes:
            self._tapes[method] = write_tape(self._circuit, self._order, method)
        return self._tapes[method]

    def cheapest(self, shots: float, most_amplitudes: int) -> NoisyTape:
        """The tape of the method that takes these shots soonest, among those that fit in memory."""
        best = self.tape(Method.STREAMED)
        for method in (Method.SHARED, Method.DENSITY):
            size = 1 << self.widths[method]
            # Every method takes several passes over its largest state.
            if size <= most_amplitudes and 4 * size < best.cycles(shots):
                best = min(best, self.tape(method), key=lambda tape: tape.cycles(shots))
        return best


def _narrow_order(circuit: NoisyCircuit, is_ideal: bool) -> list[Action | int]:
    """Order the steps that can reach a readout, with each qubit's number after its last step.

    The next qubit to be finished is always the one that brings in the fewest others, so a shallow
    circuit has few qubits begun and unfinished. In an ideal circuit, gates that commute may change
    places, so that a chain of CZ holds only one qubit for each layer.
    """
    steps, groups = circuit.steps, _commuting_groups(circuit.steps, is_ideal)
    # The qubits, as bits, that a qubit's steps so far depend on: all, and before its latest group.
    cones = {qubit: 1 << qubit for qubit in set(circuit.readouts).union(*groups)}
    cones_before, group_of = dict(cones), dict[int, int]()
    for own_groups in groups:
        joined = 0
        for qubit, group in own_groups.items():
            if group != group_of.get(qubit):
                group_of[qubit], cones_before[qubit] = group, cones[qubit]
            joined |= cones_before[qubit]
        for qubit in own_groups:
            cones[qubit] |= joined

    # An ideal circuit was pruned, so all its qubits matter, and even an unread one gets a turn.
    finished = set(cones if is_ideal else circuit.readouts)
    turn_of: dict[int, int] = {}
    waiting, begun = sorted(finished), 0
    while waiting:
        added = [(cones[qubit] & ~begun).bit_count() for qubit in waiting]
        qubit = waiting.pop(added.index(min(added)))
        turn_of[qubit] = len(turn_of)
        begun |= cones[qubit]

    # Walking backward, a step takes the turn of the first qubit that needs it.
    never = len(turn_of)
    backward: list[tuple[int, Action | int]] = [(turn, qubit) for qubit, turn in turn_of.items()]
    turn_of = dict.fromkeys(cones, never) | turn_of
    turn_after, group_of = dict(turn_of), {}
    for step, own_groups in zip(steps[::-1], groups[::-1], strict=True):
        for qubit, group in own_groups.items():
            if group != group_of.get(qubit):
                group_of[qubit], turn_after[qubit] = group, turn_of[qubit]
        # Only an entangler gains by waiting. Other gates stay with their runs, to be fused.
        needed_at = turn_after if isinstance(step, Entangler) else turn_of
        if (turn := min(needed_at[qubit] for qubit in own_groups)) < never:
            backward.append((turn, step))
            turn_of.update({qubit: min(turn_of[qubit], turn) for qubit in own_groups})

    order: list[Action | int] = []
    for _, item in sorted(backward, key=lambda pair: -pair[0]):
        if not isinstance(item, int):  # A qubit with no turn is finished by its last step.
            order += [qubit for qubit in qubits_of(item) if qubit not in finished]
            finished.update(qubits_of(item))
        order.append(item)
    return order[::-1]


def _commuting_groups(steps: Sequence[Action], is_ideal: bool) -> list[dict[int, int]]:
    """Give each step a number on each of its qubits, which it shares with those it may pass there.

    Those are neighbours on the qubit that all commute with its Z, or all with its X.
    """
    groups: list[dict[int, int]] = []
    latest: dict[int, tuple[int, str | None]] = {}
    for index, step in enumerate(steps):
        groups.append({})
        for qubit in qubits_of(step):
            axis = _axis(step, qubit) if is_ideal else None
            if axis is None or qubit not in latest or latest[qubit][1] != axis:
                latest[qubit] = index, axis
            groups[-1][qubit] = latest[qubit][0]
    return groups


def _axis(step: Action, qubit: int) -> str | None:
    """The Pauli operator on this qubit that commutes with the step, if one is known to."""
    if isinstance(step, Entangler):
        return "x" if step.name == "cx" and qubit == step.target else "z"
    if isinstance(step, Fixed):
        return None if step.theta else "z"
    return step.axis if isinstance(step, Rotation) else None
