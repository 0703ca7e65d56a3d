"""From a Qiskit circuit to a program, and the maps on either side of it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.circuits.amplitudes import Loaded, with_preparations_as_gates, without_preparation
from qiskit_qnn.circuits.angles import AngleMap, Trace
from qiskit_qnn.circuits.cones import in_light_cone, live_gates
from qiskit_qnn.circuits.decomposition import decompose
from qiskit_qnn.circuits.dynamic import as_unitary
from qiskit_qnn.circuits.expressions import Terms
from qiskit_qnn.circuits.loading import StateMap, TreeMap
from qiskit_qnn.circuits.outputs import PauliSums, Probabilities, pauli_sums
from qiskit_qnn.circuits.program import Program, Rotation, Source, qubits_of, renumber
from qiskit_qnn.errors import CircuitError


@dataclass(frozen=True)
class Lowered:
    """A circuit in three stages: features and weights → angles → program → observables."""

    angles: AngleMap
    program: Program
    observables: PauliSums | Probabilities
    _lower_again: Callable[..., "Lowered"] = field(compare=False, repr=False)
    _as_gates: dict[tuple[bool, bool], "Lowered"] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @cached_property
    def unpruned(self) -> "Lowered":
        """The same, but keeping every gate in the outputs' light cone."""
        return self._lower_again(prunes=False)

    @cached_property
    def whole(self) -> "Lowered":
        """The circuit with every gate that changes its state: it reads X, Y and Z on all qubits."""
        assert self.program.source is not None
        circuit = self.program.source.circuit
        used = {circuit.find_bit(qubit).index for gate in circuit.data for qubit in gate.qubits}
        terms = [(axis, [qubit], 1) for qubit in used.union(self.program.wires) for axis in "XYZ"]
        return self._lower_again(
            observables=[SparsePauliOp.from_sparse_list(terms, circuit.num_qubits)]
        )

    def prepared(self, *, loads: bool, phases: bool = False, probes: bool = False) -> "Lowered":
        """Lower the circuit again with these arguments of ``lower``, if they change anything."""
        is_other = not loads if self.program.loaded else phases or probes
        if not (is_other and isinstance(self.angles, StateMap | TreeMap)):
            return self
        if (phases, probes) not in self._as_gates:
            self._as_gates[phases, probes] = self._lower_again(
                loads=False, phases=phases, probes=probes
            )
        return self._as_gates[phases, probes]

    def differentiated(self, *, by_features: bool, by_weights: bool = True) -> Program:
        """Give the program that takes the derivatives by the features, the weights or both.

        Where gates prepare the features as a state, lower with ``probes`` to differentiate by them.
        """
        slots = self.angles.weight_slots if by_weights else set()
        return replace(
            self.program,
            trainable=tuple(sorted(slots | self.angles.feature_slots if by_features else slots)),
            differentiates_state=by_features and self.program.loaded > 0,
        )

    def weight_gradient(
        self,
        trace: Trace,
        pullback: Callable[[Floats], Floats],
        d_outputs: Floats,
        measured: Bools | None = None,
    ) -> Floats:
        """The chain rule, from a loss's derivatives by the outputs to those by the weights.

        ``pullback`` is the backend's, for the angles in ``trace``. If it ran only some of those
        rows, ``measured`` marks them, and ``d_outputs`` has a row for each that it marks.
        """
        d_measured = pullback(self.observables.pullback(d_outputs))
        if measured is None:
            return self.angles.weight_gradient(trace, d_measured)
        d_angles = np.zeros(trace.angles.shape)
        d_angles[measured] = d_measured
        return self.angles.weight_gradient(trace, d_angles)


def lower(
    circuit: QuantumCircuit,
    inputs: Sequence[Parameter],
    weights: Sequence[Parameter],
    observables: Sequence[SparsePauliOp] | Probabilities,
    shorthands: Mapping[Parameter, Terms] | None = None,
    *,
    prunes: bool = True,
    loads: bool = True,
    phases: bool = False,
    probes: bool = False,
) -> Lowered:
    """Lower a circuit exactly, leaving out gates and qubits that no output can see.

    The outputs are the observables' expectation values, or the probabilities of bins of outcomes.

    The circuit may begin by preparing a state. With ``loads``, a simulator is handed that state
    where this pays. Otherwise gates prepare it, which need ``phases`` for complex features, and
    ``probes`` for derivatives by the amplitudes.
    """
    if not circuit.num_qubits:
        raise CircuitError("The circuit has no qubits.")
    circuit = as_unitary(circuit).copy()  # It is kept, and the caller may change theirs.
    _check_declared(circuit, [*inputs, *weights, *(shorthands or ())])
    reading: PauliSums | Probabilities
    if isinstance(observables, Probabilities):
        reading, terms, bins = observables, observables.terms(circuit.num_qubits), observables.bins
    else:
        reading = pauli_sums(observables, circuit.num_qubits)
        terms, bins = reading.terms, None
    rest, loaded = (loads and without_preparation(circuit)) or (circuit, Loaded([], []))
    unitary, trees = with_preparations_as_gates(rest, phases=phases, probes=probes)
    decomposition = decompose(unitary)
    all_gates = decomposition.gates
    read = {qubit for term in terms for qubit, letter in enumerate(term) if letter != "I"}
    if prunes:
        gates = live_gates(circuit.num_qubits, all_gates, terms, loaded.qubits)
    else:
        gates = in_light_cone(all_gates, read)

    wires = (*loaded.qubits, *sorted(read.union(*map(qubits_of, gates)).difference(loaded.qubits)))
    kept = [gate for gate in gates if isinstance(gate, Rotation)]
    mapped = [decomposition.expressions[gate.slot] for gate in kept], inputs, weights
    angles: AngleMap
    if loaded.qubits:
        angles = StateMap(*mapped, loaded.amplitudes)
    else:
        angles = TreeMap(*mapped, trees) if trees else AngleMap(*mapped, shorthands)
    angles.gate_names = [f"The r{gate.axis} on qubit {gate.qubit}" for gate in kept]
    slot_of = {gate.slot: new for new, gate in enumerate(kept)}
    source = Source(
        unitary,
        slots=tuple(map(slot_of.get, range(len(decomposition.expressions)))),
        has_pauses=len(decomposition.steps) > len(all_gates),
    )
    program = Program(
        n_qubits=len(wires),
        gates=tuple(renumber(gates, wires)),
        terms=tuple("".join(term[wire] for wire in wires) for term in terms),
        trainable=tuple(sorted(angles.weight_slots)),
        wires=wires,
        source=source,
        bins=bins,
        loaded=len(loaded.qubits),
    )
    options = {"prunes": prunes, "loads": loads, "phases": phases, "probes": probes}
    again = partial(
        lower, circuit, inputs, weights, observables=observables, shorthands=shorthands, **options
    )
    return Lowered(angles, program, reading, again)


def _check_declared(circuit: QuantumCircuit, declared: list[Parameter]) -> None:
    for parameter, times in Counter(declared).items():
        if not isinstance(parameter, Parameter):
            raise CircuitError(f"Inputs and weights must be Parameters, not {parameter!r}.")
        if times > 1:
            raise CircuitError(f"The parameter {parameter.name!r} is declared more than once.")
    if missing := sorted(p.name for p in set(circuit.parameters).difference(declared)):
        namesake = any(parameter.name == missing[0] for parameter in declared)
        raise CircuitError(
            f"The circuit's parameter {missing[0]!r} is in neither input_params nor weight_params"
            + (f", nor are {len(missing) - 1} more." if missing[1:] else ".")
            + (" A declared one has that name, but is another object." if namesake else "")
        )
