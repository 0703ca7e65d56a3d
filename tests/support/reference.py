"""The slow, obvious answers that fast paths are held to, and random circuits to ask about."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from qiskit.circuit import Gate, ParameterVector, QuantumCircuit
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import SparsePauliOp, Statevector

from qiskit_qnn import QNN
from qiskit_qnn.circuits.layers import angle_encoding, strongly_entangling
from qiskit_qnn.circuits.outputs import z_on

GATES = {n: g for n, g in get_standard_gate_name_mapping().items() if isinstance(g, Gate)}
TEXTBOOK = json.loads((Path(__file__).parents[1] / "data" / "textbook-values.json").read_text())


class Case(NamedTuple):
    circuit: QuantumCircuit
    inputs: list
    weights: list
    observables: list

    def qnn(self, backend="exact", **options):
        return QNN(
            circuit=self.circuit,
            input_params=self.inputs,
            weight_params=self.weights,
            observables=self.observables,
            backend=backend,
            **options,
        )

    def draw(self, rng, rows=2):
        return rng.uniform(0.2, 2, (rows, len(self.inputs))), rng.uniform(0.2, 2, len(self.weights))

    def outputs(self, X, w):
        rows = []
        for x in X:
            values = dict(zip([*self.inputs, *self.weights], [*x, *w], strict=True))
            state = Statevector(self.circuit.assign_parameters(values, strict=False))
            rows.append([state.expectation_value(o).real for o in self.observables])
        return np.array(rows)

    def jacobians(self, X, w, h=1e-6):
        """Central differences by the inputs and by the weights, each (rows, outputs, n)."""
        by_x = [self.outputs(X + d, w) - self.outputs(X - d, w) for d in h * np.eye(X.shape[1])]
        by_w = [self.outputs(X, w + d) - self.outputs(X, w - d) for d in h * np.eye(len(w))]
        return np.stack(by_x, axis=-1) / (2 * h), np.stack(by_w, axis=-1) / (2 * h)

    def assert_exact(self, rng):
        X, w = self.draw(rng)
        qnn = self.qnn(input_gradients=True)
        np.testing.assert_allclose(qnn.forward(X, w), self.outputs(X, w), atol=1e-9)
        expected = self.jacobians(X, w)
        for actual, wanted in zip(qnn.backward(X, w), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-6)
        outputs, pullback = qnn.vjp(X, w)
        cotangent = rng.normal(size=outputs.shape)
        wanted = np.einsum("ro,row->w", cotangent, expected[1])
        np.testing.assert_allclose(pullback(cotangent), wanted, atol=1e-6)


def textbook_case(n_qubits, n_layers):
    encoding, ansatz = angle_encoding(n_qubits), strongly_entangling(n_qubits, n_layers)
    return Case(
        encoding.compose(ansatz),
        list(encoding.parameters),
        list(ansatz.parameters),
        [z_on(0, n_qubits)],
    )


def random_angle(rng, x, w):
    a, b, v = x[rng.integers(len(x))], w[rng.integers(len(w))], w[rng.integers(len(w))]
    choices = [a, b, 0.7, 2 * b - v, a * b + 1, (a * b).sin(), b * v, (np.pi - a) * (1 - x[0])]
    return choices[rng.integers(len(choices))]


def random_observable(rng, n_qubits, n_terms=3):
    labels = ["".join(rng.choice(list("IIXYZ"), n_qubits)) for _ in range(n_terms)]
    return SparsePauliOp(labels, rng.normal(size=n_terms))


def random_case(rng, n_qubits, names, scramble=True):
    """The named gates on random qubits, if asked between layers that hide none of their effect."""
    x, w = ParameterVector("x", 2), ParameterVector("w", 3)
    circuit = QuantumCircuit(n_qubits)

    def scramble_all():
        for qubit in range(n_qubits if scramble else 0):
            circuit.u(*rng.uniform(0, 3, 3), qubit)

    scramble_all()
    for name in names:
        gate = GATES[name]
        gate = gate.base_class(*[random_angle(rng, x, w) for _ in gate.params])
        circuit.append(gate, rng.permutation(n_qubits)[: gate.num_qubits].tolist())
    scramble_all()
    return Case(circuit, list(x), list(w), [random_observable(rng, n_qubits) for _ in range(2)])
