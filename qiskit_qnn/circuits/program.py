"""The small language that every circuit is lowered to, and that every backend runs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector

Axis = Literal["x", "y", "z"]


@dataclass(frozen=True)
class Rotation:
    """exp(-i·t·P/2) about a Pauli axis, with t read from column ``slot`` of a row of angles."""

    axis: Axis
    qubit: int
    slot: int


@dataclass(frozen=True)
class Fixed:
    """A constant one-qubit gate: Qiskit's ``u(theta, phi, lam)``."""

    qubit: int
    theta: float
    phi: float
    lam: float


@dataclass(frozen=True)
class Entangler:
    """A CX or a CZ."""

    name: Literal["cx", "cz"]
    control: int
    target: int


Gate = Rotation | Fixed | Entangler


def qubits_of(gate: Gate) -> tuple[int, ...]:
    return (gate.control, gate.target) if isinstance(gate, Entangler) else (gate.qubit,)


@dataclass(frozen=True)
class Program:
    """Gates applied to |0…0⟩, and the Pauli terms whose expectation values are wanted.

    Every rotation has a slot of its own, numbered in order, so the two-term shift rule is
    exact for each. A term has one letter per qubit, with qubit 0 *first*. ``trainable`` lists
    the slots whose derivatives are needed. ``wires`` gives each qubit's index in the user's
    circuit, where idle qubits were left out.
    """

    n_qubits: int
    gates: tuple[Gate, ...]
    terms: tuple[str, ...]
    trainable: tuple[int, ...] = ()
    wires: tuple[int, ...] = ()
    #: Whether parameter shift may move several gates in one circuit, where that is exact.
    groups_shifts: bool = True

    def __post_init__(self) -> None:
        slots = [gate.slot for gate in self.gates if isinstance(gate, Rotation)]
        if slots != list(range(len(slots))):
            raise ValueError("Rotations must take the slots 0, 1, 2, … in order.")
        if not self.terms or any(len(term) != self.n_qubits for term in self.terms):
            raise ValueError("A program needs terms, each with one letter per qubit.")

    @cached_property
    def n_slots(self) -> int:
        return sum(isinstance(gate, Rotation) for gate in self.gates)

    @cached_property
    def measured(self) -> tuple[int, ...]:
        """The qubits that some term reads."""
        return tuple(q for q in range(self.n_qubits) if any(t[q] != "I" for t in self.terms))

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
