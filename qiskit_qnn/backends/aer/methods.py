"""Which of Aer's methods suits a circuit, whether it fits in memory, and how long it takes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.backends.memory import require_memory, usable_bytes
from qiskit_qnn.circuits.bonds import bond_bits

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
