"""The one circuit that Aer is given for a program, with a plain parameter in every place.

Aer binds plain parameters in C++, but expressions one by one in Python.

Running several rows in one of Aer's experiments, one after another.

On a few qubits, Aer takes longer to set an experiment up and report it than to simulate it.

Which of Aer's methods suits a circuit, whether it fits in memory, and how long it takes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.memory import require_memory, usable_bytes
from qiskit_qnn.circuits.bonds import bond_bits
from qiskit_qnn.circuits.program import (
    Channel,
    Entangler,
    Fixed,
    Program,
    Rotation,
    fold_run,
    qubits_of,
)


@dataclass(frozen=True)
class AerTemplate:
    """A circuit for Aer. ``values`` takes (rows, slots) angles to its (parameters, rows)."""

    circuit: QuantumCircuit
    parameters: list[Parameter]
    values: Callable[[Floats], Floats]


def fused(program: Program) -> AerTemplate:
    """Write a program for Aer, with each run of one-qubit gates on a wire fused into one ``u``."""
    circuit = QuantumCircuit(program.n_qubits)
    parameters: list[Parameter] = []
    runs: list[list[Rotation | Fixed]] = []
    open_runs: dict[int, list[Rotation | Fixed]] = {}
    for gate in program.steps:
        if isinstance(gate, Entangler):
            getattr(circuit, gate.name)(gate.control, gate.target)
        elif isinstance(gate, Channel):
            circuit.append(gate.error.to_instruction(), gate.qubits)
        if not isinstance(gate, Rotation | Fixed):
            for qubit in qubits_of(gate):
                open_runs.pop(qubit, None)
            continue
        if gate.qubit not in open_runs:
            runs.append(open_runs.setdefault(gate.qubit, []))
            parameters += [Parameter(f"p{len(parameters) + k}") for k in range(3)]
            circuit.u(*parameters[-3:], gate.qubit)
        open_runs[gate.qubit].append(gate)

    def values(angles: Floats) -> Floats:
        folded = (fold_run(run, angles) for run in runs)
        euler = [(theta, b - a, -a - b) for theta, a, b in folded]
        return np.reshape(euler, (len(parameters), len(angles)))

    return AerTemplate(circuit, parameters, values)


# Aer reads the whole stacked circuit in Python at every call, so that must stay short.
_MOST_ROWS, _MOST_OPERATIONS = 16, 1024
# On a larger state, the gates take most of the time.
_MOST_AMPLITUDES = 1024


def stack_height(circuit: QuantumCircuit, is_density: bool) -> int:
    """Choose how many rows of a circuit to run in one experiment."""
    if (4 if is_density else 2) ** circuit.num_qubits > _MOST_AMPLITUDES:
        return 1
    return max(1, min(_MOST_ROWS, _MOST_OPERATIONS // max(1, len(circuit))))


def stacked(
    template: AerTemplate, measured: tuple[int, ...], height: int, is_density: bool
) -> AerTemplate:
    """Repeat a circuit, each time from |0…0⟩ and with parameters of its own.

    Copy k saves its probabilities under the label ``str(k)``. The new template's ``values`` gives
    a column for every ``height`` rows, and fills the last one up by repeating rows.
    """
    circuit, parameters = QuantumCircuit(template.circuit.num_qubits), list[Parameter]()
    for copy in range(height):
        if copy:
            zero = np.eye(1, 2**circuit.num_qubits)[0]
            if is_density:
                circuit.set_density_matrix(np.diag(zero))
            else:
                circuit.set_statevector(zero)
        own = {old: Parameter(f"{old.name}_{copy}") for old in template.parameters}
        circuit.compose(template.circuit.assign_parameters(own), inplace=True)
        circuit.save_probabilities(measured, label=str(copy))
        parameters += own.values()

    def values(angles: Floats) -> Floats:
        n_stacks = -(-len(angles) // height)
        by_row = template.values(angles).T
        return np.resize(by_row, (n_stacks, len(parameters))).T

    return AerTemplate(circuit, parameters, values)


MATRIX_PRODUCT = "matrix_product_state"
_TENSOR_METHODS = (MATRIX_PRODUCT, "tensor_network")
_AMPLITUDE_BYTES = 16
# A gate on a matrix product state costs about as much as this many amplitudes, times bond³.
_FIXED_PRODUCT_WORK, _PRODUCT_WORK = 8000, 16
# Gates that at most double a bond. Any other on two qubits may make it four times as large.
_CONTROLLED = frozenset({"cx", "cy", "cz", "ecr", "rxx", "ryy", "rzz", "rzx"})


@dataclass(frozen=True)
class CircuitSize:
    """What a circuit's cost on Aer depends on: its qubits, bond dimension and operations.

    ``bond`` is the most that a bond of its matrix product state can reach.
    """

    n_qubits: int
    bond: int
    n_operations: int

    @classmethod
    def of(cls, circuit: QuantumCircuit) -> Self:
        """Measure a circuit. Noise adds no entanglement beyond that of the gate before it."""
        steps = [step for step in circuit.data if step.name != "barrier"]
        places = [[circuit.find_bit(qubit).index for qubit in step.qubits] for step in steps]
        links = []
        for step, place in zip(steps, places, strict=True):
            if len(place) > 1 and step.name not in ("kraus", "quantum_channel"):
                links += [(min(place), max(place))] * (1 if step.name in _CONTROLLED else 2)
        used = sorted(set().union(*places))
        return cls(max(1, len(used)), 2 ** bond_bits(used, links), len(steps))

    def pure_method(self) -> str:
        """Choose between a state vector and a matrix product state: the cheaper one that fits."""
        methods = ["statevector", MATRIX_PRODUCT]
        fitting = [method for method in methods if self.n_bytes(method) <= usable_bytes()]
        return min(fitting, key=self._work, default="statevector")

    def n_bytes(self, method: str) -> int:
        """The memory that the method needs for this circuit."""
        if method in _TENSOR_METHODS:
            return 2 * _AMPLITUDE_BYTES * self.n_qubits * self.bond**2
        return _AMPLITUDE_BYTES << self.n_qubits * (2 if method == "density_matrix" else 1)

    def require_fit(self, method: str, backend: str, *, is_chosen: bool) -> None:
        """Raise ``TooWideError`` unless the method fits in memory.

        The bound on a bond may be far too high, so a tensor method that the user chose passes.
        """
        if not (is_chosen and method in _TENSOR_METHODS):
            require_memory(self.n_bytes(method), self.n_qubits, backend)

    def seconds(
        self, method: str, shots: float, *, has_gate_noise: bool, stack_height: int = 1
    ) -> float:
        """Roughly how long one circuit takes: well enough to tell minutes from hours.

        ``stack_height`` circuits share the fixed cost of one experiment.
        """
        evolutions = shots if has_gate_noise and method != "density_matrix" else 1
        each = self.n_operations * (2e-6 + 1e-9 * self._work(method))
        drawing = 2e-6 * self.n_qubits * self.bond if method == MATRIX_PRODUCT else 5e-7
        return float(6e-5 / stack_height + evolutions * each + shots * drawing)

    def _work(self, method: str) -> float:
        """The work of one gate, counted in amplitudes."""
        if method in _TENSOR_METHODS:
            return float(_FIXED_PRODUCT_WORK + _PRODUCT_WORK * min(self.bond, 2**100) ** 3)
        return float(np.exp2(min(self.n_qubits * (2 if method == "density_matrix" else 1), 1000)))
