"""Finding the gates that can't affect an output, whatever the angles.

An observable carried backward through a circuit, or the state carried forward, stays a sum of
Pauli strings from some group. A gate that commutes with the whole group does nothing.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from qiskit.circuit.library import UGate

from qiskit_qnn.circuits.program import (
    Barrier,
    Delay,
    Entangler,
    Fixed,
    Gate,
    Rotation,
    Step,
    qubits_of,
)

_Step = TypeVar("_Step", bound=Step)
_PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
_ROUNDING = 1e-14


class PauliGroup:
    """A group of Pauli strings, held as its generators up to sign.

    Bit k of ``x[q]`` and ``z[q]`` is generator k's letter on qubit q.
    """

    def __init__(self, n_qubits: int, generators: Iterable[str] = ()) -> None:
        self.x = [0] * n_qubits
        self.z = [0] * n_qubits
        self._size = 0
        for generator in generators:
            self.add(enumerate(generator))

    def add(self, letters: Iterable[tuple[int, str]]) -> None:
        for qubit, letter in letters:
            self.x[qubit] |= (letter in "XY") << self._size
            self.z[qubit] |= (letter in "ZY") << self._size
        self._size += 1

    def pass_through(self, gate: Gate, *, backward: bool) -> bool:
        """Move the group to the gate's other side, and say whether the gate acted on it."""
        if isinstance(gate, Entangler):
            return self._entangle(gate)
        if isinstance(gate, Rotation):
            return self._rotate(gate.qubit, gate.axis.upper())
        return self._turn(gate, backward)

    def _entangle(self, gate: Entangler) -> bool:
        x, z, control, target = self.x, self.z, gate.control, gate.target
        carried = z if gate.name == "cx" else x
        changed = x if gate.name == "cx" else z
        acts = bool(x[control] or carried[target])
        changed[target] ^= x[control]
        z[control] ^= carried[target]
        return acts

    def _rotate(self, qubit: int, axis: str) -> bool:
        x, z = self.x[qubit], self.z[qubit]
        anticommuting = {"X": z, "Y": x ^ z, "Z": x}[axis]
        if anticommuting:
            self.add([(qubit, axis)])
        return bool(anticommuting)

    def _turn(self, gate: Fixed, backward: bool) -> bool:
        qubit, (x, z) = gate.qubit, (self.x[gate.qubit], self.z[gate.qubit])
        turn = _bloch_rotation(gate.theta, gate.phi, gate.lam)
        turn = turn.T if backward else turn
        stays = np.abs(turn - np.eye(3)).max(axis=0) < _ROUNDING
        holders = [x & ~z, x & z, z & ~x]
        if all(stay or not holder for stay, holder in zip(stays, holders, strict=True)):
            return False
        images = np.abs(turn) > _ROUNDING
        if images.sum() == 3:  # A Clifford gate only relabels X, Y and Z.
            moved = [holders[source] for source in images.argmax(axis=1)]
            self.x[qubit], self.z[qubit] = moved[0] | moved[1], moved[1] | moved[2]
        else:
            for letter in "XYZ"[stays.argmax()] if stays.any() else "XZ":
                self.add([(qubit, letter)])
        return True


@lru_cache(maxsize=1024)
def _bloch_rotation(theta: float, phi: float, lam: float) -> np.ndarray:
    """The gate's rotation of the Bloch sphere. Column j is the image of Pauli j."""
    u = UGate(theta, phi, lam).to_matrix()
    turn: np.ndarray = np.einsum("iab,jba->ij", _PAULIS, u @ _PAULIS @ u.conj().T).real / 2
    return turn


def seen_by(terms: Iterable[str], n_qubits: int, gates: Sequence[Gate]) -> list[Gate]:
    """The gates that can change the value of some term."""
    group = PauliGroup(n_qubits, terms)
    return [gate for gate in reversed(gates) if group.pass_through(gate, backward=True)][::-1]


def live_gates(n_qubits: int, gates: Sequence[Gate], terms: Sequence[str]) -> list[Gate]:
    """The gates that both change the state and can be seen by some term."""
    state = PauliGroup(n_qubits)
    for qubit in range(n_qubits):
        state.add([(qubit, "Z")])
    acting = [gate for gate in gates if state.pass_through(gate, backward=False)]
    return seen_by(terms, n_qubits, acting)


def in_light_cone(steps: Sequence[_Step], read: Iterable[int]) -> list[_Step]:
    """The steps that a chain of steps links to these qubits' ends, and every barrier and delay.

    No other step can change their outcomes, whatever the noise.
    """
    cone, kept = set(read), list[_Step]()
    for step in reversed(steps):
        if isinstance(step, Barrier | Delay):
            kept.append(step)
        elif not cone.isdisjoint(qubits := qubits_of(step)):
            cone.update(qubits)
            kept.append(step)
    return kept[::-1]
