"""The small language that every circuit is lowered to, and that every backend runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector

from qiskit_qnn.arrays import Complexes, Floats
from qiskit_qnn.circuits.outputs import Bins
from qiskit_qnn.digests import stored_as

Axis = Literal["x", "y", "z"]


@stored_as("Rotation", "axis qubit slot")
@dataclass(frozen=True)
class Rotation:
    """exp(-i·t·P/2) about a Pauli axis, with t read from column ``slot`` of a row of angles."""

    axis: Axis
    qubit: int
    slot: int


@stored_as("Fixed", "qubit theta phi lam")
@dataclass(frozen=True)
class Fixed:
    """A constant one-qubit gate: Qiskit's ``u(theta, phi, lam)``."""

    qubit: int
    theta: float
    phi: float
    lam: float


@stored_as("Entangler", "name control target")
@dataclass(frozen=True)
class Entangler:
    """A CX or a CZ."""

    name: Literal["cx", "cz"]
    control: int
    target: int


Gate = Rotation | Fixed | Entangler


@stored_as("Barrier", "qubits")
@dataclass(frozen=True)
class Barrier:
    """A barrier: no gates are cancelled or fused across it."""

    qubits: tuple[int, ...]


@stored_as("Delay", "qubit duration unit")
@dataclass(frozen=True)
class Delay:
    """A wait, in one of Qiskit's units of time."""

    qubit: int
    duration: float
    unit: str


@stored_as("Channel", "qubits superop error")
@dataclass(frozen=True, eq=False)
class Channel:
    """Noise. ``superop`` is a Qiskit ``SuperOp``'s matrix, with the first of ``qubits`` lowest."""

    qubits: tuple[int, ...]
    superop: NDArray[Any]
    #: The same noise as one of Aer's errors, if that is where it came from.
    error: Any = None


#: Only a noisy backend meets steps other than gates.
Step = Gate | Barrier | Delay | Channel
_Step = TypeVar("_Step", bound=Step)


def qubits_of(step: Step) -> tuple[int, ...]:
    """Return the qubits that a step acts on."""
    if isinstance(step, Entangler):
        return step.control, step.target
    return step.qubits if isinstance(step, Barrier | Channel) else (step.qubit,)


def moved(step: _Step, number: Mapping[int, int]) -> _Step:
    """The step with each qubit renumbered."""
    if isinstance(step, Entangler):
        return replace(step, control=number[step.control], target=number[step.target])
    if isinstance(step, Barrier | Channel):
        return replace(step, qubits=tuple(number[qubit] for qubit in step.qubits))
    return replace(step, qubit=number[qubits_of(step)[0]])


def renumber(gates: Iterable[Gate], wires: Sequence[int]) -> Iterable[Gate]:
    """The gates with each qubit numbered by its place in ``wires``, and the slots in order."""
    index, slots = {wire: index for index, wire in enumerate(wires)}, count()
    for gate in gates:
        if isinstance(gate, Entangler):
            yield Entangler(gate.name, index[gate.control], index[gate.target])
        elif isinstance(gate, Rotation):
            yield Rotation(gate.axis, index[gate.qubit], next(slots))
        else:
            yield replace(gate, qubit=index[gate.qubit])


@dataclass(frozen=True, eq=False)
class Source:
    """The circuit that a program was lowered from.

    ``slots`` has the program's slot for each rotation of the circuit's decomposition, or None if
    it was dropped. ``has_pauses`` says whether the circuit holds a barrier or a delay.
    """

    circuit: QuantumCircuit
    slots: tuple[int | None, ...]
    has_pauses: bool


@stored_as("Program", "n_qubits gates terms trainable wires groups_shifts written bins")
@dataclass(frozen=True)
class Program:
    """Gates applied to |0…0⟩, and the Pauli terms whose expectation values are wanted.

    Every rotation has a slot of its own, numbered in order, so the two-term shift rule is
    exact for each. A term has one letter per qubit, with qubit 0 *first*. ``trainable`` lists
    the slots whose derivatives are needed. ``wires`` gives each qubit's index in the user's
    circuit, where idle qubits were left out.

    With ``bins``, the values wanted are the bins' probabilities instead. Term k is then a Z on the
    qubit that gives bit k of an outcome's number.

    The first ``loaded`` qubits don't start in |0⟩, but in a state that comes with each row of
    angles. It follows the slots, as each amplitude's real and imaginary parts. Only a backend
    that ``loads_states`` can run such a program.
    """

    n_qubits: int
    gates: tuple[Gate, ...]
    terms: tuple[str, ...]
    trainable: tuple[int, ...] = ()
    wires: tuple[int, ...] = ()
    #: Whether parameter shift may move several gates in one circuit, where that is exact.
    groups_shifts: bool = True
    source: Source | None = field(default=None, compare=False, repr=False)
    #: What a noisy backend runs in place of ``gates``, once it has set this: see written.py.
    written: tuple[Step, ...] | None = field(default=None, repr=False)
    bins: Bins | None = None
    loaded: int = 0
    #: Whether the derivatives by the loaded state's columns are needed too.
    differentiates_state: bool = False

    def __post_init__(self) -> None:
        slots = [gate.slot for gate in self.gates if isinstance(gate, Rotation)]
        if slots != list(range(len(slots))):
            raise ValueError("Rotations must take the slots 0, 1, 2, … in order.")
        if not self.terms or any(len(term) != self.n_qubits for term in self.terms):
            raise ValueError("A program needs terms, each with one letter per qubit.")

    @property
    def steps(self) -> tuple[Step, ...]:
        """What is to be run."""
        return self.gates if self.written is None else self.written

    @cached_property
    def n_slots(self) -> int:
        return sum(isinstance(gate, Rotation) for gate in self.gates)

    @property
    def n_columns(self) -> int:
        """The length of a row of angles: the slots, and then any loaded state."""
        return self.n_slots + state_columns(self.loaded)

    def first_states(self, angles: Floats) -> Complexes:
        """Give the (rows, 2**loaded) amplitudes in which the loaded qubits start."""
        if not self.loaded:
            return np.ones((len(angles), 1), complex)
        return angles[:, self.n_slots :].view(complex)

    @property
    def n_values(self) -> int:
        """How many values a row gives: one for each bin, or else for each term."""
        return self.bins.count if self.bins else len(self.terms)

    @cached_property
    def measured(self) -> tuple[int, ...]:
        """The qubits that some term reads."""
        return tuple(q for q in range(self.n_qubits) if any(t[q] != "I" for t in self.terms))

    @cached_property
    def bit_order(self) -> list[int]:
        """With ``bins``: for each bit of an outcome's number, its qubit's place in ``measured``."""
        return [self.measured.index(term.index("Z")) for term in self.terms]

    def to_circuit(self) -> tuple[QuantumCircuit, ParameterVector]:
        """The gates as a Qiskit circuit, and its parameters in slot order."""
        angles = ParameterVector("t", self.n_slots)
        circuit = QuantumCircuit(self.n_qubits)
        for gate in self.gates:
            if isinstance(gate, Rotation):
                getattr(circuit, f"r{gate.axis}")(angles[gate.slot], gate.qubit)
            elif isinstance(gate, Fixed):
                circuit.u(gate.theta, gate.phi, gate.lam, gate.qubit)
            else:
                getattr(circuit, gate.name)(gate.control, gate.target)
        return circuit, angles


def state_columns(loaded: int) -> int:
    """Count the columns that the state of so many loaded qubits takes in a row of angles."""
    return 2 << loaded if loaded else 0


Amplitude = Complexes | complex


def fold_run(
    gates: Iterable[Rotation | Fixed], angles: Floats, first_rz: Floats | None = None
) -> tuple[Floats, Floats, Floats]:
    """Multiply a run of gates, and return θ and the phases of the product's first column, (a, b).

    The product is ``u(θ, arg b - arg a, -arg a - arg b)``. ``first_rz`` comes before the gates.
    """
    a = np.exp(-0.5j * (np.zeros(len(angles)) if first_rz is None else first_rz))
    b = np.zeros_like(a)
    for gate in gates:
        c, d = _first_columns(gate, angles)
        a, b = c * a - np.conj(d) * b, d * a + np.conj(c) * b
    return 2 * np.arctan2(np.abs(b), np.abs(a)), np.angle(a), np.angle(b)


def first_column(gate: Fixed) -> tuple[complex, complex]:
    """Return the first column of the gate's matrix in SU(2), which fixes the second."""
    return (
        np.exp(-0.5j * (gate.phi + gate.lam)) * np.cos(gate.theta / 2),
        np.exp(0.5j * (gate.phi - gate.lam)) * np.sin(gate.theta / 2),
    )


def _first_columns(gate: Rotation | Fixed, angles: Floats) -> tuple[Amplitude, Amplitude]:
    if isinstance(gate, Fixed):
        return first_column(gate)
    half = angles[:, gate.slot] / 2
    if gate.axis == "z":
        return np.exp(-1j * half), 0j
    return np.cos(half) + 0j, np.sin(half) * (-1j if gate.axis == "x" else 1 + 0j)
