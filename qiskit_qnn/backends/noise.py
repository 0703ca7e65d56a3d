"""A circuit with its noise written in, and the order of steps that keeps its state smallest.

Applying an entry's error rates or noise model, in the same way on both simulators.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import rustworkx as rx

from qiskit_qnn.backends.config import SimulatorEntry
from qiskit_qnn.backends.protocol import Backend, Sampler
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.program import Channel, Gate, Program, qubits_of
from qiskit_qnn.circuits.written import with_pauses

#: What acts on the state. A barrier does nothing here, and a delay has become its noise.
Action = Gate | Channel


@dataclass(frozen=True)
class QubitReadout:
    """Where a qubit's outcome goes, and the chances that a 0 and a 1 are misread."""

    bit: int
    misreads: tuple[float, float]


@dataclass(frozen=True)
class NoisyCircuit:
    """Gates and noise channels applied to |0…0⟩, and the qubits that are then read.

    Qubits may have any numbers, and rotations may share a slot.
    """

    steps: tuple[Action, ...]
    readouts: Mapping[int, QubitReadout]

    def parts(self) -> list["NoisyCircuit"]:
        """Split into circuits that no step links. Those that read no qubit are left out."""
        touched = [qubits_of(step) for step in self.steps]
        graph = rx.PyGraph(multigraph=False)
        graph.add_nodes_from(range(1 + max([0, *self.readouts, *map(max, touched)])))
        graph.add_edges_from_no_data([(first, q) for first, *rest in touched for q in rest])
        groups = [group for group in rx.connected_components(graph) if group & self.readouts.keys()]
        steps: list[list[Action]] = [[] for _ in groups]
        steps_of = {qubit: own for group, own in zip(groups, steps, strict=True) for qubit in group}
        for step, qubits in zip(self.steps, touched, strict=True):
            steps_of.get(qubits[0], []).append(step)
        return [
            NoisyCircuit(tuple(own), {q: r for q, r in self.readouts.items() if q in group})
            for group, own in zip(groups, steps, strict=True)
        ]

    def cone_by_cone(self) -> Iterator[Action | int]:
        """The steps that can reach a readout, with each qubit's number after its last step.

        Steps on one qubit keep their order. The next qubit to be finished is always the one that
        brings in the fewest others, so a shallow circuit has few qubits begun and unfinished.
        """
        touched = [qubits_of(step) for step in self.steps]
        cones = {qubit: 1 << qubit for qubit in set(self.readouts).union(*touched)}
        for qubits in touched:
            joined = 0
            for qubit in qubits:
                joined |= cones[qubit]
            cones.update(dict.fromkeys(qubits, joined))

        turn_of: dict[int, int] = {}
        waiting, begun = sorted(self.readouts), 0
        while waiting:
            added = [(cones[qubit] & ~begun).bit_count() for qubit in waiting]
            qubit = waiting.pop(added.index(min(added)))
            turn_of[qubit] = len(turn_of)
            begun |= cones[qubit]

        # Walking backward, a step takes the turn of the first readout that needs it.
        backward: list[tuple[int, Action | int]] = [(turn, q) for q, turn in turn_of.items()]
        for step, qubits in zip(self.steps[::-1], touched[::-1], strict=True):
            if turns := [turn_of[qubit] for qubit in qubits if qubit in turn_of]:
                backward += [(min(turns), qubit) for qubit in qubits if qubit not in turn_of]
                backward.append((min(turns), step))
                turn_of.update(dict.fromkeys(qubits, min(turns)))
        backward.sort(key=lambda pair: -pair[0])
        return (item for _, item in reversed(backward))


#: For each qubit that is measured, the chances that a 0 and a 1 are misread.
Misreads = Sequence[tuple[float, float]]


def lowered_for(backend: Backend, lowered: Lowered) -> Lowered:
    """Choose the pruned or the unpruned lowering of a circuit for this backend.

    Noise can make a rotation matter that no ideal output depends on. So none is pruned under a
    noise model, or on a device if the circuit has barriers or delays, during which a qubit may
    relax.
    """
    entry = getattr(backend, "entry", None)
    has_model = isinstance(entry, SimulatorEntry) and entry.given_noise_model is not None
    source = lowered.program.source
    pauses_on_device = backend.is_device and source is not None and source.has_pauses
    return lowered.unpruned if has_model or pauses_on_device else lowered


def compile_with_noise(
    program: Program, entry: SimulatorEntry, sampler: Callable[[Program, Misreads], Sampler]
) -> ShiftEvaluator:
    """Compile a program under the entry's noise.

    ``sampler`` gets the program in Z with any noise model written in, and adds depolarising itself.
    """
    if entry.given_noise_model is None:
        misreads = [(entry.readout_error, entry.readout_error)] * len(program.measured)
        program = with_pauses(program) if entry.depolarizing_error else program
        return ShiftEvaluator(program, lambda in_z: sampler(in_z, misreads))

    from qiskit_qnn.backends.noise_models import ModelNoise

    noise = ModelNoise(entry.given_noise_model)
    written = noise.written_into(program)
    return ShiftEvaluator(
        written, lambda in_z: sampler(noise.with_readout(written, in_z), noise.misreads(in_z))
    )
