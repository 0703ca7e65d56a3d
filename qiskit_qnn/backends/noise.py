"""A circuit with its noise written in, which either engine can run: our simulator or Aer.

The noise comes from an entry's error rates or noise model here, and from a device in
``hardware/noise.py``.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import rustworkx as rx

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.config import SimulatorEntry
from qiskit_qnn.backends.protocol import Backend, Sampler
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.program import (
    Channel,
    Entangler,
    Fixed,
    Gate,
    Program,
    Rotation,
    Step,
    qubits_of,
)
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


class Engine(Protocol):
    """Draws the shots of one noisy circuit."""

    def sample(self, angles: Floats, shots: int, rng: np.random.Generator) -> Bools:
        """Draw (rows, shots, bits) outcomes for (rows, slots) angles. All are independent."""

    def seconds(self, rows: int, shots: float) -> float:
        """Estimate how long that many rows take."""


def lowered_for(
    backend: Backend, lowered: Lowered, *, is_complex: bool = False, by_features: bool = False
) -> Lowered:
    """Choose the lowering of a circuit for this backend, for complex rows or their derivatives.

    A state is loaded where it can be. But shots measure its derivatives only through gates.

    Noise can make a rotation matter that no ideal output depends on. So none is pruned under a
    noise model, or on a device if the circuit has barriers or delays, during which a qubit may
    relax.
    """
    loads = backend.loads_states and not (by_features and backend.has_shot_noise)
    lowered = lowered.prepared(loads=loads, phases=is_complex, probes=by_features)
    entry = getattr(backend, "entry", None)
    has_model = isinstance(entry, SimulatorEntry) and entry.given_noise_model is not None
    source = lowered.program.source
    pauses_on_device = backend.is_device and source is not None and source.has_pauses
    return lowered.unpruned if has_model or pauses_on_device else lowered


def compile_with_noise(
    program: Program, entry: SimulatorEntry, sampler: Callable[[Program, NoisyCircuit], Sampler]
) -> ShiftEvaluator:
    """Compile a program under the entry's noise, if it has any.

    ``sampler`` gets the program measured in Z, and the noisy circuit that reads its qubits.
    """
    rate, model = entry.depolarizing_error, None
    if entry.given_noise_model is not None:
        from qiskit_qnn.backends.noise_models import ModelNoise

        model = ModelNoise(entry.given_noise_model)
        program = model.written_into(program)
    elif rate:
        program = with_pauses(program)

    def compile_sampler(in_z: Program) -> Sampler:
        if model:
            steps, misreads = model.with_readout(program), model.misreads(in_z)
        else:
            steps = _with_depolarizing(in_z.steps, rate) if rate else in_z.steps
            misreads = [(entry.readout_error, entry.readout_error)] * len(in_z.measured)
        readouts = {q: QubitReadout(bit, misreads[bit]) for bit, q in enumerate(in_z.measured)}
        actions = tuple(step for step in steps if isinstance(step, Action))
        return sampler(in_z, NoisyCircuit(actions, readouts))

    return ShiftEvaluator(program, compile_sampler)


def depolarizing(rate: float, n_qubits: int) -> Floats:
    """Build the superoperator of depolarising noise."""
    identity = np.eye(2**n_qubits).ravel()
    mixing: Floats = np.outer(identity, identity) / 2**n_qubits
    return (1 - rate) * np.eye(len(identity)) + rate * mixing


def _with_depolarizing(steps: Sequence[Step], rate: float) -> list[Step]:
    """Add depolarising after each entangler, and a tenth after each run of one-qubit gates."""
    after_run, after_entangler = depolarizing(rate / 10, 1), depolarizing(rate, 2)
    noisy: list[Step] = []
    in_a_run: set[int] = set()

    def end_runs(qubits: Iterable[int]) -> None:
        for qubit in sorted(in_a_run.intersection(qubits)):
            in_a_run.remove(qubit)
            noisy.append(Channel((qubit,), after_run))

    for step in steps:
        if isinstance(step, Rotation | Fixed):
            in_a_run.add(step.qubit)
        else:
            end_runs(qubits_of(step))
        noisy.append(step)
        if isinstance(step, Entangler):
            noisy.append(Channel(qubits_of(step), after_entangler))
    end_runs(in_a_run)
    return noisy
