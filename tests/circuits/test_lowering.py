import numpy as np
import pytest
from qiskit import transpile
from qiskit.circuit import Gate, Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit import library as lib
from qiskit.quantum_info import SparsePauliOp, random_clifford, random_unitary

from qiskit_qnn import QNN
from qiskit_qnn.errors import CircuitError
from tests.support.reference import GATES, Case, random_case, random_observable, textbook_case

X, W = ParameterVector("x", 2), ParameterVector("w", 3)


def around(operation, rng):
    """The operation between rotations, on a state that is no eigenstate of it."""
    circuit = QuantumCircuit(3)
    for qubit in range(3):
        circuit.ry(W[qubit] + X[qubit % 2], qubit)
        circuit.rz(0.3 + qubit, qubit)
    circuit.append(operation, range(operation.num_qubits))
    circuit.rx(W[0], range(3))
    return Case(circuit, list(X), list(W), [random_observable(rng, 3, 8)])


def nested(*operations, name="block"):
    circuit = QuantumCircuit(2, name=name, global_phase=0.4)
    for operation in operations:
        circuit.append(operation, range(operation.num_qubits))
    return circuit.to_gate()


@pytest.mark.parametrize("name", GATES)
def test_every_standard_gate(name):
    rng = np.random.default_rng(list(name.encode()))
    random_case(rng, max(2, GATES[name].num_qubits), [name] * 3).assert_exact(rng)


@pytest.mark.parametrize("seed", range(25))
def test_random_circuits(seed):
    rng = np.random.default_rng(seed)
    n_qubits = int(rng.integers(1, 7))
    fitting = [name for name, gate in GATES.items() if gate.num_qubits <= n_qubits]
    random_case(rng, n_qubits, rng.choice(fitting, 12), scramble=seed % 2).assert_exact(rng)


X_PLUS_Z = SparsePauliOp(["X", "Z"])
OPERATIONS = {
    "nested": nested(nested(lib.RXXGate(W[0] * X[1])), lib.CRYGate(W[1])),
    "nested and controlled": nested(lib.RZGate(W[1]), lib.PhaseGate(W[2])).control(annotated=False),
    "named like a standard gate": nested(lib.RYGate(W[1]), name="rx"),
    "open control": lib.CRXGate(W[1], ctrl_state=0),
    "open cx": lib.CXGate(ctrl_state=0),
    "two controls": lib.RYGate(W[2]).control(2, annotated=True),
    "annotated inverse": lib.RZXGate(W[1]).inverse(annotated=True),
    "annotated power": nested(lib.RZXGate(W[1]), lib.HGate()).power(-2, annotated=True),
    "commuting evolution": lib.PauliEvolutionGate(SparsePauliOp(["XX", "YY"], [1, 0.3]), W[1]),
    "constant evolution": lib.PauliEvolutionGate(X_PLUS_Z, 0.8),
    "matrix": lib.UnitaryGate(random_unitary(8, seed=1)),
    "clifford": random_clifford(3, seed=1),
    "permutation": lib.PermutationGate([2, 0, 1]),
    "fourier": lib.QFTGate(3),
    "state preparation": lib.StatePreparation([0.6, 0, 0, 0.8]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_compound_operations(name):
    rng = np.random.default_rng(0)
    around(OPERATIONS[name], rng).assert_exact(rng)


A, B = X[0], W[1]
EXPRESSIONS = [
    *(2 - A, 2 / B, 2**B, B**2, A**B, B / A, B - (A + 1), 3 / (A * B + 1), -B, B - B + A),
    *((A + 1) * (B - 2), (A * B) * (B + W[2]), (A - B).abs(), (A - B).sign() * B, B.conjugate()),
    *((B / 3).arcsin(), (A / 3).arccos(), (A * B).arctan(), (B / 2).tan(), B.cos().exp(), B.log()),
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=str)
def test_expressions(expression):
    rng = np.random.default_rng(1)
    around(lib.RXGate(expression), rng).assert_exact(rng)


@pytest.mark.parametrize("ansatz", [lib.real_amplitudes, lib.efficient_su2])
def test_library_circuits(ansatz):
    rng = np.random.default_rng(2)
    encoding, layers = lib.zz_feature_map(3), ansatz(3, reps=1)
    observables = [random_observable(rng, 3), SparsePauliOp("III", 2.0)]
    Case(
        encoding.compose(layers), list(encoding.parameters), list(layers.parameters), observables
    ).assert_exact(rng)


def test_parameters_bind_by_identity_not_by_name():
    z, a, m = Parameter("z"), Parameter("a"), Parameter("m")
    circuit = QuantumCircuit(1)
    circuit.rx(z + 2 * a + 4 * m, 0)
    qnn = QNN(circuit=circuit, input_params=[z], weight_params=[m, a], backend="exact")
    assert qnn.forward([[0.1]], [0.2, 0.3]) == pytest.approx(np.cos(0.1 + 0.6 + 0.8))


def test_the_default_observable_follows_a_layout():
    case = textbook_case(3, 2)._replace(observables=[SparsePauliOp("ZZZ")])
    line = [[i, i + 1] for i in range(59)]
    routed = transpile(
        case.circuit, coupling_map=line, basis_gates=["rz", "sx", "cx"], initial_layout=[9, 5, 7]
    )
    data = case.draw(np.random.default_rng(0))
    actual = case._replace(circuit=routed, observables=None).qnn().forward(*data)
    np.testing.assert_allclose(actual, case.outputs(*data), atol=1e-9)


TROTTER = lib.PauliEvolutionGate(X_PLUS_Z, W[0])
REFUSED = {
    "'measure'": lambda c: c.measure(0, 0),
    "'reset' after gates on qubit 1": lambda c: (c.h(1), c.reset(1)),
    "'initialize'": lambda c: (c.h(0), c.initialize([0, 1], 0)),
    "'while_loop'": lambda c: c.while_loop((c.clbits[0], 1), QuantumCircuit(1), [0], []),
    "'stray'": lambda c: c.rx(Parameter("stray"), 0),
    "another object": lambda c: c.rx(Parameter("w[2]"), 0),
    "'mystery'": lambda c: c.append(Gate("mystery", 1, [W[0]]), [0]),
    "'hamiltonian'": lambda c: c.append(lib.HamiltonianGate(X_PLUS_Z.to_matrix(), W[0]), [0]),
    "'PauliEvolution'": lambda c: c.append(TROTTER, [0]),
    r"X \+ Z": lambda c: c.append(nested(TROTTER), [0, 1]),
    "don't commute": lambda c: c.append(nested(TROTTER).control(annotated=False), [0, 1, 2]),
    "no exact": lambda c: c.append(nested(TROTTER).control(annotated=True), [0, 1, 2]),
    "complex": lambda c: c.rx(1j * W[0], 0),
}


@pytest.mark.parametrize("named", REFUSED)
def test_what_cannot_run_exactly_is_named(named):
    circuit = QuantumCircuit(3, 1)
    REFUSED[named](circuit)
    with pytest.raises(CircuitError, match=named):
        QNN(circuit=circuit, weight_params=W, backend="exact")


@pytest.mark.parametrize(
    ("observables", "cause"),
    [
        ("ZZZ", "on 3 qubits"),
        (SparsePauliOp("ZZ", 1j), "Hermitian"),
        (SparsePauliOp("ZZ", np.array([W[0]])), "parameter 'w.0.'.*assign_parameters"),
        ([], "At least one"),
        (["ZQ"], "must be a SparsePauliOp"),
    ],
)
def test_bad_observables(observables, cause):
    with pytest.raises(CircuitError, match=cause):
        QNN(circuit=QuantumCircuit(2), observables=observables, backend="exact")


def test_a_parameter_is_declared_once():
    with pytest.raises(CircuitError, match="more than once"):
        QNN(circuit=QuantumCircuit(1), input_params=W, weight_params=W, backend="exact")
