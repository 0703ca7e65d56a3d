"""Calls whose names, as release 0.1.0 gave them, are recorded in data/released-ids.json."""

import numpy as np
import pandas as pd
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.providers import BackendV2, Options
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Pauli, SparsePauliOp
from qiskit_aer.noise import NoiseModel, ReadoutError, pauli_error
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

X = np.arange(24).reshape(12, 2) % 7 / 4
LABELS = np.array(["no", "yes"] * 6)
TARGETS = np.arange(12) / 8
FRAME = pd.DataFrame(X, columns=["width", "height"])
SEED = 7


class Vendor(BackendV2):
    max_circuits = None
    target = GenericBackendV2(3, seed=0).target

    def __init__(self):
        super().__init__(name="vendor")

    @classmethod
    def _default_options(cls):
        return Options(shots=100)

    def run(self, circuits, **options):
        raise AssertionError("Naming a run sends no job.")


def _every_kind_of_gate():
    w = ParameterVector("w", 4)
    circuit = QuantumCircuit(2, global_phase=w[3])
    circuit.h(0)
    circuit.rx(0.25, 1)
    circuit.u(w[0], 0.5, 2 * w[1], 0)
    circuit.barrier()
    circuit.delay(8, 0)
    circuit.rzz(w[2], 0, 1)
    circuit.cry(w[0], 1, 0)
    circuit.r(w[1], 0.5, 1)
    circuit.ecr(1, 0)
    circuit.cz(1, 0)
    circuit.append(real_amplitudes(2, reps=1).to_gate(), [1, 0])
    return circuit


def _noise():
    model = NoiseModel()
    model.add_all_qubit_quantum_error(pauli_error([("XX", 0.25), ("II", 0.75)]), ["cx"])
    model.add_all_qubit_readout_error(ReadoutError([[0.75, 0.25], [0.5, 0.5]]))
    return model


KEYWORDS = {
    "defaults": {},
    "integers for floats": {"alpha": 0, "learning_rate": 1, "feature_range": [0, 3]},
    "NumPy numbers": {"n_layers": np.int64(2), "momentum": np.float32(0.5)},
    "schedule": {"optimizer": "nesterov", "batch_size": 4, "epochs": 2, "max_steps": 5},
    "validation": {"validation_fraction": 0.25, "patience": 2, "shots": 9, "n_qubits": 2},
    "textbook": {"protocol": "textbook", "multiclass": "ovr", "encoding": "angle"},
    "library circuits": {"encoding": zz_feature_map(2), "ansatz": efficient_su2(2)},
    "own circuit": {"ansatz": _every_kind_of_gate()},
    "observables": {"observables": ["ZI", Pauli("XX"), SparsePauliOp(["ZZ", "IY"], [1, 0.5])]},
    "initial weights": {"initial_weights": [1, 2, 3]},
    "class weights": {"class_weight": {"yes": 1, "no": 1.0}},
    "idle": {"verbose": True, "predict_shots": 5, "warm_start": True, "random_state": 3},
}
BACKENDS = {
    **{name: name for name in ("exact", "sampled", "aer", "fake_fez", "ibm")},
    "native shots": {"kind": "native", "sampling": True, "shots": 50, "threads": 1},
    "aer rates": {"kind": "aer", "depolarizing_error": 0.25, "readout_error": 0, "shots": 50},
    "aer noise": {"kind": "aer", "options": {"noise_model": _noise(), "max_parallel_threads": 1}},
    "rehearsal": {
        "kind": "aer",
        "device": "fake_manila",
        "max_copies": 2,
        "shots": 50,
        "options": {"method": "statevector", "max_parallel_threads": 1},
    },
    "snapshot": FakeManilaV2(),
    "ibm device": {"kind": "ibm", "device": "ibm_fez", "max_qpu_seconds": 9, "mode": "batch"},
    "vendor": Vendor(),
    "vendor entry": {"kind": "provider", "device": Vendor(), "readout_correction": False},
}
