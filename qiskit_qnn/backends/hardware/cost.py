"""How long a circuit takes on a device, and how much of its control electronics' memory."""

from collections import Counter, defaultdict

from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.backends.hardware.noise import delay_seconds

#: Loading a job into the control electronics takes about this long, whatever its size.
JOB_SECONDS = 2.0

# IBM's count of control instructions: for starting a circuit, and for each operation.
_STARTING = 50
_INSTRUCTIONS = {"barrier": 0, "rz": 1, "delay": 1, "sx": 2, "x": 2, "measure": 10}
_OTHER_GATE = 5


def scheduled_seconds(circuit: QuantumCircuit, target: Target) -> float:
    """Compute a circuit's duration. An operation with no stated duration takes no time."""
    busy_until: dict[int, float] = defaultdict(float)
    for instruction in circuit.data:
        qubits = tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits)
        end = max(busy_until[qubit] for qubit in qubits)
        if instruction.name == "delay":
            end += delay_seconds(instruction.operation, target.dt)
        elif instruction.name != "barrier":
            known = target[instruction.name].get(qubits)
            end += (known and known.duration) or 0.0
        busy_until.update(dict.fromkeys(qubits, end))
    return max(busy_until.values(), default=0.0)


def control_instructions(circuit: QuantumCircuit) -> int:
    """Count the instructions that one row of a job takes on its busiest qubit, as IBM does."""
    counts: Counter[object] = Counter()
    for instruction in circuit.data:
        for qubit in instruction.qubits:
            counts[qubit] += _INSTRUCTIONS.get(instruction.name, _OTHER_GATE)
    return _STARTING + max(counts.values(), default=0)
