"""Random programs, and what Qiskit's Statevector says about them."""

import numpy as np
from qiskit.quantum_info import Pauli, Statevector

from qiskit_qnn.backends.native.cpu.kernel import CpuKernel
from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation


def build(n_qubits, steps, terms, trainable=None):
    """A program from gates and (axis, qubit) pairs, which take the slots in order."""
    gates, slots = [], 0
    for step in steps:
        if isinstance(step, tuple):
            step, slots = Rotation(*step, slots), slots + 1
        gates.append(step)
    trainable = range(slots) if trainable is None else [s for s in trainable if s < slots]
    return Program(n_qubits, tuple(gates), tuple(terms), tuple(trainable))


def random_steps(rng, n_qubits, n_gates, kinds=("x", "y", "z", "u", "p", "cx", "cz")):
    steps = []
    for kind in map(str, rng.choice(kinds, n_gates)):
        qubit, *others = map(int, rng.permutation(n_qubits))
        theta, phi, lam = map(float, rng.uniform(-4, 4, 3))
        if kind in ("x", "y", "z"):
            steps.append((kind, qubit))
        elif kind in ("u", "p"):
            steps.append(Fixed(qubit, theta if kind == "u" else 0.0, phi, lam))
        elif others:
            steps.append(Entangler(kind, qubit, others[0]))
    return steps


def random_terms(rng, n_qubits, n_terms, letters="IIXYZ"):
    return ["".join(rng.choice(list(letters), n_qubits)) for _ in range(n_terms)]


def random_program(rng, n_qubits, n_gates, letters="IIXYZ"):
    steps = random_steps(rng, n_qubits, n_gates)
    return build(n_qubits, steps, random_terms(rng, n_qubits, 4, letters))


def layered(n_qubits, n_layers, terms=None):
    """Rotations on every qubit and then a ring of CX, with Z on each qubit by default."""
    layer = [(axis, qubit) for qubit in range(n_qubits) for axis in "yz"]
    layer += [Entangler("cx", qubit, (qubit + 1) % n_qubits) for qubit in range(n_qubits)]
    singles = ["I" * qubit + "Z" + "I" * (n_qubits - qubit - 1) for qubit in range(n_qubits)]
    return build(n_qubits, layer * n_layers, terms or singles)


def chain(n_qubits, n_layers, axes="xzyz"):
    """Rotations on every qubit and a chain of CZ between the layers, with Z on each qubit."""
    rotations = [(axis, qubit) for qubit in range(n_qubits) for axis in axes]
    links = [Entangler("cz", q, q + 1) for q in sorted(range(n_qubits - 1), key=lambda q: q % 2)]
    singles = ["I" * qubit + "Z" + "I" * (n_qubits - qubit - 1) for qubit in range(n_qubits)]
    return build(n_qubits, (rotations + links) * (n_layers - 1) + rotations, singles)


def cpu_kernel(program, threads=1, block_bits=CpuKernel.most_block_bits, outcomes=False):
    """The CPU's kernel, with blocks so small that a few qubits can take many passes."""
    small = type("Small", (CpuKernel,), {"most_block_bits": block_bits})
    return small.of(program, threads, outcomes=outcomes)


def reference_values(program, angles):
    circuit, parameters = program.to_circuit()
    paulis = [Pauli(term[::-1]) for term in program.terms]
    states = (
        Statevector(circuit.assign_parameters(dict(zip(parameters, row, strict=True))))
        for row in angles
    )
    return np.array([[state.expectation_value(p).real for p in paulis] for state in states])


def reference_gradient(program, row, cotangent, slots):
    """By the shift rule, which is exact."""
    shifts = np.eye(program.n_slots)[list(slots)] * np.pi / 2
    if not len(shifts):
        return np.empty(0)
    slopes = reference_values(program, row + shifts) - reference_values(program, row - shifts)
    return slopes @ cotangent / 2
