"""A calibration's noise, as ``AerSimulator.from_backend`` models it, for one gate at a time.

Aer builds the same channels by composing circuits, which takes seconds for a device.
"""

import math

import numpy as np
from qiskit.providers import QubitProperties
from qiskit.quantum_info import SuperOp
from qiskit.transpiler import InstructionProperties, Target


def gate_noise(name: str, qubits: tuple[int, ...], target: Target) -> SuperOp:
    """What follows a gate: depolarising, then relaxation, which together make its error."""
    known = target[name].get(qubits) or InstructionProperties()
    lifetimes = target.qubit_properties
    relaxation, *others = (
        _relaxation(lifetimes[qubit] if lifetimes else None, known.duration or 0.0)
        for qubit in qubits
    )
    for other in others:
        relaxation = relaxation.expand(other)

    size = 2 ** len(qubits)
    fidelity = (relaxation.data.trace().real / size + 1) / (size + 1)
    unexplained = min(known.error or 0.0, size / (size + 1)) - (1 - fidelity)
    rate = size * unexplained / (size * fidelity - 1) if unexplained > 0 else 0.0
    rate = min(rate, size**2 / (size**2 - 1))
    identity = np.eye(size).ravel()
    depolarising = (1 - rate) * np.eye(size**2) + rate * np.outer(identity, identity) / size
    return SuperOp(relaxation.data @ depolarising)


def is_noiseless(name: str, qubits: tuple[int, ...], target: Target) -> bool:
    known = target[name].get(qubits)
    return not (known and (known.error or known.duration))


def misread_rate(qubit: int, target: Target) -> float:
    """A target has one figure for both ways of misreading."""
    known = target["measure"].get((qubit,))
    return float((known and known.error) or 0.0)


def _relaxation(lifetimes: QubitProperties | None, seconds: float) -> SuperOp:
    t1 = (lifetimes and lifetimes.t1) or math.inf
    t2 = min((lifetimes and lifetimes.t2) or math.inf, 2 * t1)
    excited, coherent = math.exp(-seconds / t1), math.exp(-seconds / t2)
    channel = np.diag([1, coherent, coherent, excited])
    channel[0, 3] = 1 - excited
    return SuperOp(channel)
