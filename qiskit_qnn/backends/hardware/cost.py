"""IBM's formula for a job's QPU time."""

from collections import defaultdict

from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.backends.protocol import Usage

#: Loading a job into the control electronics takes about this long, whatever its size.
JOB_SECONDS = 2.0


def scheduled_seconds(circuit: QuantumCircuit, target: Target) -> float:
    """The circuit's longest path in time. An operation with no stated duration takes none."""
    busy_until: dict[int, float] = defaultdict(float)
    for instruction in circuit.data:
        qubits = tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits)
        known = target[instruction.name].get(qubits)
        end = max(busy_until[qubit] for qubit in qubits) + ((known and known.duration) or 0.0)
        busy_until.update(dict.fromkeys(qubits, end))
    return max(busy_until.values(), default=0.0)


def job_usage(rows: int, shots: int, execution_seconds: float) -> Usage:
    """``execution_seconds`` is the device's ``rep_delay`` plus the circuit's duration."""
    seconds = JOB_SECONDS + rows * shots * execution_seconds
    return Usage(1, rows, rows * shots, seconds, JOB_SECONDS)
