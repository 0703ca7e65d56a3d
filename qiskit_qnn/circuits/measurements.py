"""Taking the final measurements off a circuit, and noting what they read."""

from collections.abc import Iterator
from typing import NamedTuple

from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Clbit, Qubit

from qiskit_qnn.errors import CircuitError


class Measured(NamedTuple):
    """A circuit without its measurements, and the qubit that gives each bit of an outcome."""

    circuit: QuantumCircuit
    qubit_of_bit: dict[int, int]


def users_qubits(circuit: QuantumCircuit) -> list[int]:
    """Return the qubits of the circuit as it was written, wherever a transpiler has put them."""
    layout = circuit.layout
    return list(layout.final_index_layout() if layout else range(circuit.num_qubits))


def split_measurements(circuit: QuantumCircuit) -> Measured:
    """Remove the final measurements. A circuit that has none is read on all the user's qubits.

    Bits are numbered as the circuit's clbits are, without any register that is never written.

    >>> circuit = QuantumCircuit(3, 2)
    >>> _ = circuit.measure([2, 0], [0, 1])
    >>> split_measurements(circuit).qubit_of_bit
    {0: 2, 1: 0}
    """
    kept, read, finished = [], dict[Clbit, int](), set[Qubit]()
    for step in _opened(circuit):
        if step.name == "measure":
            read[step.clbits[0]] = circuit.find_bit(step.qubits[0]).index
            finished.add(step.qubits[0])
        elif step.name == "barrier" or finished.isdisjoint(step.qubits):
            kept.append(step)
        elif step.name != "delay":
            qubit = min(circuit.find_bit(q).index for q in finished.intersection(step.qubits))
            raise CircuitError(
                f"Qubit {qubit} is measured mid-circuit, before a {step.name!r} on it. "
                "A measurement must be the last thing that happens to its qubit."
            )
    # measure_all's barrier would keep a noisy backend from cancelling gates anywhere.
    while kept and kept[-1].name == "barrier":
        kept.pop()
    unitary = circuit.copy_empty_like()
    for step in kept:
        unitary.append(step, copy=False)

    unused = {bit for bits in circuit.cregs if read.keys().isdisjoint(bits) for bit in bits}
    clbits = [bit for bit in circuit.clbits if bit not in unused]
    qubit_of_bit = {place: read[bit] for place, bit in enumerate(clbits) if bit in read}
    # After transpiling, measure_all reads the device's qubits, of which the user's are wanted.
    if not read or list(qubit_of_bit.items()) == list(enumerate(range(circuit.num_qubits))):
        qubit_of_bit = dict(enumerate(users_qubits(circuit)))
    return Measured(unitary, qubit_of_bit)


def _opened(circuit: QuantumCircuit) -> Iterator[CircuitInstruction]:
    """The instructions, with those of any nested circuit that may hold measurements."""
    for step in circuit.data:
        if step.clbits and (definition := getattr(step.operation, "definition", None)):
            inner = QuantumCircuit(list(step.qubits), list(step.clbits))
            yield from _opened(inner.compose(definition))
        else:
            yield step
