"""The real qiskit-ionq package, where it is installed, with its client replaced in process."""

import json

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Statevector

from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.runs.run import Run
from tests.backends.hardware.support import exact, layered, random_angles
from tests.backends.test_provider import provider
from tests.support.paid import predict

ionq = pytest.importorskip("qiskit_ionq")
pytestmark = pytest.mark.filterwarnings("ignore:.*optimization_level")

N_QUBITS = 5
_GATES = {"v": "sx", "vi": "sxdg", "si": "sdg", "ti": "tdg"}


class Client:
    """IonQ's service: it runs the JSON that the package writes, and answers in IonQ's forms."""

    def __init__(self):
        self.answers, self.shots, self.jobs = {}, 0, 0
        self._rng = np.random.default_rng(0)

    def submit_job(self, job):
        body = json.loads(ionq.helpers.qiskit_to_ionq(job.circuit, job.backend(), job._passed_args))
        assert body["shots"] <= 10_000
        self.jobs += 1
        name, chances = f"job{self.jobs}", {}
        for index, sent in enumerate(body["input"].get("circuits") or [body["input"]]):
            child = f"{name}-{index}"
            probabilities = _state(sent["circuit"]).probabilities()
            shots = self._rng.choice(len(probabilities), body["shots"], p=probabilities)
            seen, counts = np.unique(shots, return_counts=True)
            chances[child] = dict(zip(map(str, seen), (counts / len(shots)).tolist(), strict=True))
            self.answers[child] = {"results": {"shots": {"url": f"{child}/shots"}}}
            self.answers[f"{child}/shots"] = list(map(str, shots))
            self.shots += len(shots)
        self.answers[f"{name}/probabilities"] = chances
        self.answers[name] = {
            "status": "completed",
            "metadata": body["metadata"],
            "child_job_ids": list(chances),
            "stats": {"qubits": N_QUBITS},
            "results": {"probabilities": {"url": f"{name}/probabilities"}},
        }
        return {"id": name}

    def retrieve_job(self, name):
        return self.answers[name]

    def get_results(self, results_url, **options):
        return self.answers[results_url]


def _state(gates):
    circuit = QuantumCircuit(N_QUBITS)
    for gate in gates:
        controls = gate.get("controls", [])
        name = "c" * len(controls) + _GATES.get(gate["gate"], gate["gate"])
        angles = [gate["rotation"]] if "rotation" in gate else []
        getattr(circuit, name)(*angles, *controls, *gate["targets"])
    return Statevector(circuit)


@pytest.fixture(params=["simulator", "qpu.forte-1"])
def device(request, monkeypatch):
    # The package would ask IonQ how wide the device is.
    monkeypatch.setattr(ionq.ionq_backend, "get_n_qubits", lambda name: N_QUBITS)
    backend = ionq.IonQProvider("not-a-key", url="http://127.0.0.1:9").get_backend(request.param)
    backend._client = Client()
    return backend


def test_nothing_is_sent_without_a_cap(device):
    with pytest.raises(BudgetError, match="until you state a cap"):
        predict(resolve_backend(device))
    assert device._client.jobs == 0


def test_values_are_right_and_cost_what_was_estimated(device):
    program = layered(4)
    angles, request = random_angles(program, 3), Request(3, 0, 0, 25_000)
    evaluator = provider(device).compile(program, Run())
    planned = evaluator.estimate([request])
    values = evaluator.evaluate(angles, request, np.random.default_rng(0)).values
    np.testing.assert_allclose(values, exact(program, angles), atol=0.05)
    assert (planned.jobs, planned.shots) == (device._client.jobs, device._client.shots)
