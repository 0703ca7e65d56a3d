import numpy as np
import pytest

from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.runs.run import Run
from tests.support.paid import EXPECTED, PROGRAM, angles, assert_paid_once, ibm, interrupt, train

ALL = {"zne": [1, 3, 5], "twirling": True, "dynamical_decoupling": True}


@pytest.mark.parametrize(
    ("keys", "shots"),
    [
        (["zne"], 5),
        (["twirling"], 5),
        (["dynamical_decoupling"], 5),
        pytest.param(list(ALL), 400, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_call_is_one_job_with_right_values_and_the_estimated_cost(ibm_server, keys, shots):
    evaluator = ibm(**{key: ALL[key] for key in keys}).compile(PROGRAM, Run())
    request = Request(4, 0, 0, shots)
    planned = evaluator.estimate([request])
    evaluation = evaluator.evaluate(angles(0), request, np.random.default_rng(0))
    assert evaluation.values == pytest.approx(EXPECTED)

    (job,) = ibm_server.jobs.values()
    items, circuits = job.program.items, job.program.circuits.to_python()
    rows = [i.shape if "twirling" in keys else i.circuit_arguments.shape[:-1] for i in items]
    assert (planned.jobs, planned.shots) == (1, sum(map(np.prod, rows)) * job.program.shots)
    assert planned.qpu_seconds == pytest.approx(job.seconds, rel=1e-4)
    gates = [circuit.count_ops()["cx"] for circuit in circuits]
    assert [count // gates[0] for count in gates] == ([1, 3, 5] if "zne" in keys else [1])
    assert ("delay" in circuits[0].count_ops()) == ("dynamical_decoupling" in keys)


def test_a_folded_job_in_flight_is_taken_up(ibm_server):
    backend = ibm(zne=[1, 3], readout_correction=True)
    with pytest.raises(KeyboardInterrupt):
        train(backend, [0], show_status=interrupt)
    train(backend, range(2))
    assert_paid_once(ibm_server, 2)


@pytest.mark.parametrize("keys", [{}, {"twirling": True, "zne": [1, 3]}], ids=str)
def test_readout_alone_is_calibrated_within_the_job(ibm_server, keys):
    backend = ibm(readout_correction=True, gate_correction=False, **keys)
    request = Request(4, 0, 0, 500)
    evaluation = backend.compile(PROGRAM, Run()).evaluate(
        angles(0), request, np.random.default_rng(0)
    )
    assert evaluation.values == pytest.approx(EXPECTED)
    (job,) = ibm_server.jobs.values()
    entangles = ["cx" in circuit.count_ops() for circuit in job.program.circuits.to_python()]
    assert entangles == [True, False] * len(keys.get("zne", [1]))
