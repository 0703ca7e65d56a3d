"""The circuits that Aer is given, and what they cost it in memory and time.

Aer binds plain parameters in C++, but expressions one by one in Python. So each run of one-qubit
gates is sent as one ``u`` gate with three plain parameters, whose values are worked out here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter
from qiskit.circuit.library import UGate
from qiskit.quantum_info import Chi, Kraus, SuperOp, pauli_basis
from qiskit_aer.noise import pauli_error

from qiskit_qnn.arrays import Complexes, Floats
from qiskit_qnn.backends.memory import AMPLITUDE_BYTES, require_memory, usable_bytes
from qiskit_qnn.backends.noise import Action
from qiskit_qnn.circuits.bonds import Link, bond_bits
from qiskit_qnn.circuits.program import Channel, Entangler, Fixed, Rotation, fold_run, qubits_of
from qiskit_qnn.circuits.written import STANDARD_GATES

DENSITY, _MATRIX_PRODUCT = "density_matrix", "matrix_product_state"
_TENSOR_METHODS = (_MATRIX_PRODUCT, "tensor_network")
# A gate on a matrix product state costs about as much as this many amplitudes, times bond³.
_FIXED_PRODUCT_WORK, _PRODUCT_WORK = 8000, 16
_ROUNDING = 1e-13

#: One of Aer's operations. A list is a run of one-qubit gates on one qubit.
_Operation = list[Rotation | Fixed] | Entangler | Channel


@dataclass(frozen=True)
class AerTemplate:
    """A circuit for Aer. ``values`` takes (rows, slots) angles to its (parameters, rows)."""

    circuit: QuantumCircuit
    parameters: list[Parameter]
    values: Callable[[Floats], Floats]

    @classmethod
    def of(cls, steps: Sequence[Action], n_qubits: int, method: str) -> Self:
        """Write the steps as a circuit, with its noise in the form that suits the method."""
        circuit, parameters = QuantumCircuit(n_qubits), list[Parameter]()
        columns: list[Callable[[Floats], Sequence[Floats]]] = []
        for operation in _fuse(_into_channels(steps) if method == DENSITY else steps):
            match operation:
                case Entangler(name, control, target):
                    getattr(circuit, name)(control, target)
                case Channel(qubits):
                    circuit.append(_noise_instruction(operation, method), qubits)
                # On a density matrix, this diagonal gate takes a fraction of the time of a u.
                case [Rotation("z", qubit, slot)] if method == DENSITY:
                    parameters.append(Parameter(f"p{len(parameters)}"))
                    circuit.rz(parameters[-1], qubit)
                    columns.append(partial(_own_angle, slot))
                case _:
                    parameters += [Parameter(f"p{len(parameters) + k}") for k in range(3)]
                    circuit.u(*parameters[-3:], operation[0].qubit)
                    columns.append(partial(_euler_angles, operation))

        def values(angles: Floats) -> Floats:
            found = [column for of_gate in columns for column in of_gate(angles)]
            return np.reshape(found, (len(parameters), len(angles)))

        return cls(circuit, parameters, values)

    def binds(self, angles: Floats) -> dict[Parameter, list[float]]:
        """Give each parameter's values for (rows, slots) angles, as Aer takes them."""
        return dict(zip(self.parameters, self.values(angles).tolist(), strict=True))

    def starting_in(self, state: Complexes) -> QuantumCircuit:
        """Give the circuit with its first qubits in this state."""
        circuit = QuantumCircuit(self.circuit.num_qubits)
        circuit.set_statevector(np.pad(state, (0, 2**circuit.num_qubits - len(state))))
        return circuit.compose(self.circuit)

    def measuring(self, qubits: Sequence[int]) -> "AerTemplate":
        """Add a measurement of each of these qubits, into the clbits in order."""
        circuit = QuantumCircuit(self.circuit.num_qubits, len(qubits)).compose(self.circuit)
        circuit.measure(qubits, circuit.clbits)
        return AerTemplate(circuit, self.parameters, self.values)

    def stacked(self, qubits: Sequence[int], height: int, method: str) -> "AerTemplate":
        """Repeat the circuit ``height`` times, each from |0…0⟩ and with parameters of its own.

        Copy k saves the probabilities of ``qubits`` under the label ``str(k)``. The new ``values``
        gives a column for every ``height`` rows, and fills the last one up by repeating rows.
        """
        circuit, parameters = QuantumCircuit(self.circuit.num_qubits), list[Parameter]()
        for copy in range(height):
            if copy:
                zero = np.eye(1, 2**circuit.num_qubits)[0]
                if method == DENSITY:
                    circuit.set_density_matrix(np.diag(zero))
                else:
                    circuit.set_statevector(zero)
            own = {old: Parameter(f"{old.name}_{copy}") for old in self.parameters}
            circuit.compose(self.circuit.assign_parameters(own), inplace=True)
            circuit.save_probabilities(qubits, label=str(copy))
            parameters += own.values()

        def values(angles: Floats) -> Floats:
            n_stacks = -(-len(angles) // height)
            return np.resize(self.values(angles).T, (n_stacks, len(parameters))).T

        return AerTemplate(circuit, parameters, values)


@dataclass(frozen=True)
class CircuitSize:
    """What a circuit's cost on Aer depends on.

    ``bond`` is the most that a bond of its matrix product state can reach.
    """

    n_qubits: int
    bond: int
    n_operations: int
    has_gate_noise: bool

    @classmethod
    def of(cls, steps: Sequence[Action], n_qubits: int) -> Self:
        """Measure a circuit. Noise on two qubits may entangle them, if no gate just has."""
        links: list[Link] = []
        for step in steps:
            if len(qubits := qubits_of(step)) == 2:
                link = min(qubits), max(qubits)
                links += [link] if isinstance(step, Entangler) or [link] != links[-1:] else []
        has_gate_noise = any(isinstance(step, Channel) for step in steps)
        bond = 2 ** bond_bits(range(n_qubits), links)
        return cls(n_qubits, bond, len(_fuse(steps)), has_gate_noise)

    def method(self, asked: str, most_density_qubits: int, backend: str) -> str:
        """Choose Aer's method, unless one was asked for. Raise ``TooWideError`` if it can't fit."""
        method = asked
        if asked == "automatic":
            pure = ("statevector", _MATRIX_PRODUCT)
            method = min(filter(self._fits, pure), key=self._work, default="statevector")
            if self.has_gate_noise and self.n_qubits <= most_density_qubits and self._fits(DENSITY):
                method = DENSITY
        # The bound on a bond may be far too high, so a tensor method that the user chose passes.
        if asked not in _TENSOR_METHODS:
            require_memory(self._bytes(method), self.n_qubits, backend)
        return method

    def amplitudes(self, method: str) -> int:
        """Count the complex numbers in the method's state."""
        if method in _TENSOR_METHODS:
            return 2 * self.n_qubits * self.bond**2
        return 1 << self.n_qubits * (2 if method == DENSITY else 1)

    def seconds(self, method: str, shots: float, stack_height: int = 1) -> float:
        """Estimate how long one circuit takes, well enough to tell minutes from hours.

        ``stack_height`` circuits share the fixed cost of one experiment.
        """
        evolutions = shots if self.has_gate_noise and method != DENSITY else 1
        each = self.n_operations * (2e-6 + 1e-9 * self._work(method))
        drawing = 2e-6 * self.n_qubits * self.bond if method == _MATRIX_PRODUCT else 5e-7
        return float(6e-5 / stack_height + evolutions * each + shots * drawing)

    def _bytes(self, method: str) -> int:
        return AMPLITUDE_BYTES * self.amplitudes(method)

    def _fits(self, method: str) -> bool:
        return self._bytes(method) <= usable_bytes()

    def _work(self, method: str) -> float:
        """Estimate the work of one gate, counted in amplitudes."""
        if method in _TENSOR_METHODS:
            return float(_FIXED_PRODUCT_WORK + _PRODUCT_WORK * min(self.bond, 2**100) ** 3)
        return float(min(self.amplitudes(method), 2**1000))


def _fuse(steps: Sequence[Action]) -> list[_Operation]:
    """Gather each run of one-qubit gates into a list, which takes its first gate's place."""
    operations: list[_Operation] = []
    open_runs: dict[int, list[Rotation | Fixed]] = {}
    for step in steps:
        if isinstance(step, Entangler | Channel):
            operations.append(step)
            for qubit in qubits_of(step):
                open_runs.pop(qubit, None)
        elif step.qubit in open_runs:
            open_runs[step.qubit].append(step)
        else:
            operations.append(open_runs.setdefault(step.qubit, [step]))
    return operations


def _into_channels(steps: Sequence[Action]) -> list[Action]:
    """Make one channel of each constant gate and the noise that follows it."""
    merged: list[Action] = []
    for step in steps:
        while isinstance(step, Channel) and merged and qubits_of(gate := merged[-1]) == step.qubits:
            if isinstance(gate, Fixed):
                matrix = UGate(gate.theta, gate.phi, gate.lam).to_matrix()
            elif isinstance(gate, Entangler):
                matrix = STANDARD_GATES[gate.name].to_matrix()
            else:
                break
            merged.pop()
            step = Channel(step.qubits, step.superop @ np.kron(matrix.conj(), matrix))
        merged.append(step)
    return merged


def _own_angle(slot: int, angles: Floats) -> Sequence[Floats]:
    return [angles[:, slot]]


def _euler_angles(run: list[Rotation | Fixed], angles: Floats) -> Sequence[Floats]:
    theta, a, b = fold_run(run, angles)
    return theta, b - a, -a - b


def _noise_instruction(channel: Channel, method: str) -> Instruction:
    if method == DENSITY:
        return Instruction("superop", len(channel.qubits), 0, [channel.superop.astype(complex)])
    if channel.error is not None:
        return channel.error.to_instruction()
    return _random_error(channel.superop.astype(complex).tobytes(), len(channel.qubits))


@lru_cache(maxsize=4096)
def _random_error(superop: bytes, n_qubits: int) -> Instruction:
    """Write a channel as an error that is drawn anew in each shot."""
    channel = SuperOp(np.frombuffer(superop, complex).reshape(4**n_qubits, -1))
    # Aer draws a Pauli error without looking at the state, which is much faster.
    chi = Chi(channel).data / 2**n_qubits
    if np.abs(chi - np.diag(chi.diagonal())).max() < _ROUNDING:
        chances = chi.diagonal().real.clip(0)
        return pauli_error(list(zip(pauli_basis(n_qubits), chances, strict=True))).to_instruction()
    # Aer tries the operators in order, so the likeliest goes first.
    return Kraus(sorted(Kraus(channel).data, key=lambda k: -np.linalg.norm(k))).to_instruction()
