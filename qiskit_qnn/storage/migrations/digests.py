"""How release 0.1 hashed values. Frozen: any change here loses that release's stored runs."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterExpression
from qiskit.quantum_info import SparsePauliOp
from qiskit.synthesis import OneQubitEulerDecomposer

from qiskit_qnn.circuits.decomposition import flatten

# Each gate as rotations: the axis, and the index of the gate's parameter.
_ROTATIONS = {
    "rx": [("x", 0)],
    "ry": [("y", 0)],
    **{name: [("z", 0)] for name in ("rz", "p", "u1")},
    **{name: [("z", 2), ("y", 0), ("z", 1)] for name in ("u", "u3")},
}


def digest(*parts: object) -> str:
    """A short hash of plain data and arrays. Other objects are hashed by their ``repr``."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fingerprint(value: object) -> str:
    """The hash of one keyword's value."""
    if isinstance(value, QuantumCircuit):
        gates: list[str] = []
        expressions: list[str] = []
        _list_gates(flatten(value), range(value.num_qubits), gates, expressions)
        return digest(value.num_qubits, gates, expressions)
    if isinstance(value, SparsePauliOp):
        return digest(value.to_list())
    if isinstance(value, list | tuple):
        return digest([fingerprint(item) for item in value])
    if isinstance(value, dict):
        return digest(sorted(fingerprint(item) for item in value.items()))
    return digest(value)


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        numbers = np.ascontiguousarray(value, dtype=float)
        return [value.shape, hashlib.sha256(numbers.data).hexdigest()]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


def _list_gates(
    circuit: QuantumCircuit, wires: Sequence[int], gates: list[str], expressions: list[str]
) -> None:
    """Spell out a circuit of standard gates as that release printed its own gates."""
    for instruction in circuit.data:
        name = instruction.name
        qubits = [wires[circuit.find_bit(qubit).index] for qubit in instruction.qubits]
        if name in ("barrier", "delay") or not qubits:
            continue
        if name in ("cx", "cz"):
            gates.append(f"Entangler(name={name!r}, control={qubits[0]}, target={qubits[1]})")
        elif name in _ROTATIONS:
            for axis, index in _ROTATIONS[name]:
                gates.append(_rotation(axis, qubits[0], instruction.params[index], expressions))
        elif len(qubits) == 1 and not instruction.is_parameterized():
            matrix = instruction.operation.to_matrix()
            gates.append(_fixed(qubits[0], *OneQubitEulerDecomposer("U").angles(matrix)))
        else:
            _list_gates(flatten(instruction.operation.definition), qubits, gates, expressions)


def _rotation(
    axis: str, qubit: int, angle: ParameterExpression | float, expressions: list[str]
) -> str:
    if isinstance(angle, ParameterExpression) and angle.parameters:
        expressions.append(str(angle))
        return f"Rotation(axis={axis!r}, qubit={qubit}, slot={len(expressions) - 1})"
    t = float(angle)
    euler = {"x": (t, -np.pi / 2, np.pi / 2), "y": (t, 0.0, 0.0), "z": (0.0, 0.0, t)}
    return _fixed(qubit, *euler[axis])


def _fixed(qubit: int, theta: float, phi: float, lam: float) -> str:
    return f"Fixed(qubit={qubit}, theta={theta!r}, phi={phi!r}, lam={lam!r})"
