"""A model's noise model is saved with it."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Delay
from qiskit.circuit.library import RXGate, RZZGate
from qiskit.quantum_info import SuperOp
from qiskit_aer import AerSimulator, noise
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

from qiskit_qnn import QNNClassifier, load
from qiskit_qnn.circuits.aer_noise import NoiseTables, as_plain, from_plain

X, Y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12) % 2


def of_every_kind():
    model = noise.NoiseModel(["rz", "sx", "x", "cz"])
    model.add_all_qubit_quantum_error(noise.depolarizing_error(0.3, 2), "cz")
    model.add_all_qubit_quantum_error(noise.amplitude_damping_error(0.1), "sx")
    model.add_quantum_error(noise.coherent_unitary_error(RXGate(0.2).to_matrix()), "sx", [1])
    model.add_quantum_error(noise.reset_error(0.1, 0.05), "measure", [0])
    model.add_quantum_error(noise.QuantumError(RZZGate(0.1)), "mine", [1, 0])
    model.add_all_qubit_readout_error([[0.9, 0.1], [0.2, 0.8]])
    model.add_readout_error([[1, 0], [0.3, 0.7]], [1], warnings=False)
    return model


BACKENDS = {
    "native": lambda m: {"kind": "native", "sampling": True, "noise_model": m},
    "aer's options": lambda m: {"kind": "aer", "options": {"noise_model": m}},
    "object": lambda m: AerSimulator(noise_model=m),
    "arrays": lambda _: {"kind": "aer", "device": "fake_manila", "qubits": np.arange(3)},
}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_loaded_model_predicts_under_the_same_noise(name):
    model = QNNClassifier(backend="exact", n_qubits=2, n_layers=2, max_steps=3, alpha=1)
    model.fit(X, Y).set_params(backend=BACKENDS[name](of_every_kind())).save("model.qnn")
    np.testing.assert_allclose(load("model.qnn").predict_proba(X), model.predict_proba(X))


def test_a_devices_model_keeps_its_errors_and_the_noise_of_its_delays():
    model = noise.NoiseModel.from_backend(FakeManilaV2())
    before, after = NoiseTables(model), NoiseTables(from_plain(as_plain(model)))
    assert SuperOp(after.error("cx", (1, 2))) == SuperOp(before.error("cx", (1, 2)))
    assert after.misreads(3) == before.misreads(3)
    (waited,), (expected,) = (each.relaxations(Delay(9000), 2) for each in (after, before))
    assert SuperOp(waited) == SuperOp(expected)


def test_an_error_with_a_gate_of_the_users_own_is_kept_as_its_channel():
    own, model = QuantumCircuit(1), noise.NoiseModel()
    own.sx(0)
    error = noise.QuantumError([(own.to_gate(), 0.25), (RXGate(0.1), 0.75)])
    model.add_all_qubit_quantum_error(error, "sx")
    assert SuperOp(NoiseTables(from_plain(as_plain(model))).error("sx", (0,))) == SuperOp(error)
