"""The stand-in is as strict as the service, or the other tests would prove nothing."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit_ibm_runtime import QiskitRuntimeService
from qiskit_ibm_runtime.exceptions import IBMRuntimeError
from qiskit_ibm_runtime.executor_sampler import Sampler

from tests.support.ibm_cloud import FREE


def pub(gate="x", qubits=(0,), rows=1):
    circuit = QuantumCircuit(7, 1)
    circuit.rz(Parameter("t"), 0)
    getattr(circuit, gate)(*qubits)
    circuit.measure(0, 0)
    return circuit, np.zeros((rows, 1))


@pytest.fixture
def sampler(ibm_server):
    return Sampler(QiskitRuntimeService(instance=FREE).backend("ibm_small"))


@pytest.mark.parametrize(
    ("job", "shots", "reason"),
    [
        (pub("h"), 1, "ISA"),
        (pub("cx", (0, 6)), 1, "ISA"),
        (pub(), 100_001, "Too many shots"),
        (pub(rows=101), 100_000, "10M"),
    ],
)
def test_it_rejects_what_the_service_would(sampler, job, shots, reason):
    with pytest.raises(IBMRuntimeError, match=reason):
        sampler.run([job], shots=shots)


def test_the_client_as_shipped_sends_a_job_twice(ibm_server, sampler):
    ibm_server.inject("submit", 502, after_acting=True)
    sampler.run([pub()], shots=1)
    assert len(ibm_server.jobs) == 2
