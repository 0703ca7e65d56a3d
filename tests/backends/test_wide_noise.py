"""Wide, shallow circuits run under noise, qubit by qubit or as matrix product states."""

from itertools import pairwise

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit_aer.noise import NoiseModel, depolarizing_error, pauli_error

from qiskit_qnn import QNN
from qiskit_qnn.backends.aer.runner import AerRunner
from qiskit_qnn.backends.protocol import Request, Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.runs.run import Run

NATIVE = {"kind": "native", "sampling": True}
WIDTH = 40


def flips(there_and_back):
    """A 1 copied along the qubits. Going back leaves it on every other one, and none finished."""
    circuit = QuantumCircuit(WIDTH)
    circuit.x(0)
    for qubit in range(WIDTH - 1):
        circuit.cx(qubit, qubit + 1)
    for qubit in reversed(range(WIDTH - 1) if there_and_back else ()):
        circuit.cx(qubit + 1, qubit)
    terms = ["I" * (WIDTH - 1 - qubit) + "Z" + "I" * qubit for qubit in range(WIDTH)]
    signs = [1 if there_and_back and qubit % 2 == 0 else -1 for qubit in range(WIDTH)]
    return lower(circuit, [], [], as_operators(terms)).program, np.array(signs)


def faint_model():
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(1e-4, 2), "cx")
    return noise


def run(backend, program, shots):
    evaluator = resolve_backend(backend).compile(program, Run())
    request = Request(1, output_shots=shots)
    return evaluator, evaluator.evaluate(np.zeros((1, 0)), request, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("backend", "there_and_back", "on_aer"),
    [
        ("aer", False, True),
        ({"kind": "aer", "depolarizing_error": 1e-4}, False, True),
        ({**NATIVE, "depolarizing_error": 1e-4}, False, False),
        ({**NATIVE, "noise_model": faint_model()}, False, False),
        ({**NATIVE, "depolarizing_error": 1e-4}, True, True),
        ({**NATIVE, "noise_model": faint_model()}, True, True),
    ],
)
def test_a_wide_circuit_runs_where_it_fits(monkeypatch, backend, there_and_back, on_aer):
    runs, aers_run = [], AerRunner.run
    monkeypatch.setattr(AerRunner, "run", lambda *given: runs.append(given) or aers_run(*given))
    program, signs = flips(there_and_back)
    evaluator, evaluation = run(backend, program, 32)
    assert bool(runs) == on_aer
    np.testing.assert_allclose(evaluation.values[0], signs, atol=0.2)
    assert 0 < evaluator.simulation_seconds(evaluation.usage) < 60
    assert evaluator.simulation_seconds(Usage(1, 10**8, 10**10)) > 60


@pytest.mark.parametrize("simulator", [NATIVE, {"kind": "aer"}], ids=["native", "aer"])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_the_numbering_of_a_wide_circuits_qubits_does_not_matter(simulator, is_noisy):
    width = 70
    order = np.random.default_rng(0).permutation(width).tolist()
    circuit, bits = QuantumCircuit(width), np.zeros(width, bool)
    circuit.x(order[0])
    bits[order[0]] = True
    for control, target in [*pairwise(order), *pairwise(order[::-1])]:
        circuit.cx(control, target)
        bits[target] ^= bits[control]
    if is_noisy:
        noise = NoiseModel()
        noise.add_readout_error([[0, 1], [1, 0]], [3])
        noise.add_quantum_error(pauli_error([("X", 1)]), "id", [8])
        circuit.id(8)
        bits[[3, 8]] ^= True
        simulator = {**simulator, "noise_model": noise}
    terms = ["I" * (width - 1 - qubit) + "Z" + "I" * qubit for qubit in range(width)]
    qnn = QNN(circuit=circuit, observables=terms, backend=simulator, shots=2)
    np.testing.assert_array_equal(qnn.forward(None, [])[0], 1 - 2 * bits)


def test_a_circuit_too_entangled_for_aer_still_runs_qubit_by_qubit():
    circuit, bits = QuantumCircuit(WIDTH), np.zeros(WIDTH, bool)
    circuit.x(0)
    bits[0] = True
    for _ in range(15):
        for qubit in range(WIDTH - 1):
            circuit.cx(qubit, qubit + 1)
        bits = np.logical_xor.accumulate(bits)
    terms = ["I" * (WIDTH - 1 - qubit) + "Z" + "I" * qubit for qubit in range(WIDTH)]
    program = lower(circuit, [], [], as_operators(terms)).program
    with pytest.raises(TooWideError):
        run({"kind": "aer", "depolarizing_error": 1e-9}, program, 1)
    _, evaluation = run({**NATIVE, "depolarizing_error": 1e-9}, program, 1)
    np.testing.assert_array_equal(evaluation.values[0], 1 - 2 * bits)


@pytest.mark.slow
@pytest.mark.parametrize("there_and_back", [False, True])
@pytest.mark.parametrize("simulator", [NATIVE, {"kind": "aer"}], ids=["native", "aer"])
def test_a_wide_circuit_runs_on_a_rehearsal(simulator, there_and_back):
    program, signs = flips(there_and_back)
    backend = {**simulator, "device": "fake_fez", "readout_correction": False}
    if there_and_back:  # A bit is then the parity of up to 40 qubits, which realistic noise erases.
        backend["noise"] = "calibration"
    evaluator, evaluation = run(backend, program, 64)
    assert (evaluation.values[0] * signs).mean() > 0.4
    assert 0 < evaluator.simulation_seconds(evaluation.usage) < 60
