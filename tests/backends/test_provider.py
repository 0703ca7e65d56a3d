import pickle

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.providers import BackendV2, Options
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.executor_sampler import Sampler

from qiskit_qnn import QNNClassifier
from qiskit_qnn.backends.ibm import cancel_jobs
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.files import state_folder
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.run import Run
from tests.support.fits import X, y
from tests.support.paid import EXPECTED, PROGRAM, RUN, angles, call, estimate, predict, train


class Vendor(BackendV2):
    """Another company's device, which counts the shots that it is asked for."""

    max_circuits = 100

    def __init__(self):
        super().__init__(name="vendor")
        line = [[a, b] for a in range(5) for b in range(5) if abs(a - b) == 1]
        self._target = GenericBackendV2(5, coupling_map=line, seed=0).target
        self.options.set_validator("shots", (1, 500))
        self.shots, self.fault = 0, None

    @property
    def target(self):
        return self._target

    @classmethod
    def _default_options(cls):
        return Options(shots=100)

    def run(self, circuits, shots, **options):
        assert len(circuits) <= self.max_circuits
        assert shots <= 500
        self.shots += len(circuits) * shots
        if self.fault:
            raise self.fault
        return AerSimulator().run(circuits, shots=shots, memory=True)


def provider(device, **entry):
    return resolve_backend({"kind": "provider", "device": device, "max_shots": 10**6, **entry})


def test_the_device_runs_what_was_estimated_and_the_ledger_counts_it(caplog):
    device = Vendor()
    backend = pickle.loads(pickle.dumps(provider(device)))
    planned = estimate(backend, 2)
    assert not state_folder().exists()
    train(backend, range(2))
    assert backend.entry.device.shots == planned.shots == Ledger("vendor").spent()
    assert "new spending ledger for 'vendor'" in caplog.text


def test_ibms_sampler_would_never_reach_the_device():
    device = Vendor()
    circuit = QuantumCircuit(1)
    circuit.measure_all()
    (result,) = Sampler(device).run([circuit], shots=8).result()
    assert (result.data.meas.num_shots, device.shots) == (8, 0)


def test_shots_are_capped_across_calls_until_the_cap_is_raised():
    device = Vendor()
    cap = estimate(provider(device)).shots + 1
    predict(provider(device, max_shots=cap))
    with pytest.raises(BudgetError, match=r"'vendor' has 1 left.*max_shots"):
        predict(provider(device, max_shots=cap))
    assert device.shots == cap - 1
    predict(provider(device, max_shots=2 * cap))


def test_nothing_is_sent_until_a_cap_is_stated_and_the_error_says_how():
    device = Vendor()
    planned = estimate(resolve_backend(device), 2)
    assert planned.qpu_seconds == planned.overhead_seconds == 0
    figures = f"{planned.circuits:,} circuits and {planned.shots:,} shots"
    with pytest.raises(BudgetError, match=f'{figures}.*"max_shots": {planned.shots:_}}}'):
        train(resolve_backend(device), range(2))
    evaluator = resolve_backend(device).compile(PROGRAM, Run())
    with pytest.raises(BudgetError, match="until you state a cap"):
        evaluator.evaluate(np.zeros((30, 2)), Request(30, 0, 0, 10), np.random.default_rng(0))
    assert device.shots == 0
    train(provider(device, max_shots=planned.shots), range(2))


def test_an_estimate_without_a_cap_says_what_the_work_needs(caplog):
    model = QNNClassifier(backend=Vendor(), n_qubits=2, n_layers=1, max_steps=2)
    planned = model.estimate(X, y)
    assert f"needs {planned.circuits:,} circuits and {planned.shots:,} shots" in caplog.text


def test_a_local_simulator_needs_no_cap():
    for device in (BasicSimulator(), GenericBackendV2(2, seed=0)):
        evaluator = resolve_backend(device).compile(PROGRAM, Run())
        evaluation = evaluator.evaluate(angles(0), Request(4, 0, 0, 500), np.random.default_rng(0))
        assert evaluation.values == pytest.approx(EXPECTED, abs=0.1)


def test_a_result_that_missed_its_checkpoint_is_not_paid_for_again():
    device = Vendor()
    backend = provider(device, max_shots=estimate(provider(device)).shots)
    train(backend, [0])
    train(backend, [0])
    assert device.shots == Ledger("vendor").spent() == backend.entry.max_shots


def test_a_job_that_was_cut_short_stays_counted(caplog):
    device = Vendor()
    device.fault = ConnectionError()
    with pytest.raises(ConnectionError):
        train(provider(device), [0])
    device.fault, lost = None, Ledger("vendor").spent()
    assert lost >= device.shots > 0
    train(provider(device), [0])
    assert "both count against max_shots" in caplog.text
    assert Ledger("vendor").spent() == lost + estimate(provider(device)).shots


def test_cancelling_closes_the_record_of_a_job_that_was_cut_short():
    device = Vendor()
    device.fault = ConnectionError()
    with pytest.raises(ConnectionError):
        train(provider(device), [0])
    assert len(Journal(RUN).open_records()) == 1
    assert cancel_jobs(RUN) == Journal(RUN).open_records() == []
    assert Ledger("vendor").spent() >= device.shots > 0


def test_cancelling_keeps_a_result_that_was_stored_but_not_yet_journalled():
    device = Vendor()
    train(provider(device), [0])
    journal, paid = Journal(RUN), device.shots
    journal.write(journal.latest().replace(state="open"))
    cancel_jobs(RUN)
    train(provider(device), [0])
    assert device.shots == paid


def test_a_stopped_fit_goes_on_or_closes_again_without_paying_twice():
    device = Vendor()
    backend = provider(device, readout_correction=False)
    memory = {}
    for keys in (["step-1", "closing-1"], ["closing-1"], ["step-2"], ["closing-1", "step-2"]):
        evaluator = backend.compile(PROGRAM, Run(folder=RUN))
        evaluator.recall(memory)
        for key in keys:
            call(evaluator, len(key) + int(key[-1]), key)
        memory = evaluator.remember()
    assert device.shots == Ledger("vendor").spent() == estimate(backend, 3).shots


def test_a_simulator_is_free_and_seeded_afresh_for_each_call():
    def two_calls(seed):
        evaluator, rng = backend.compile(PROGRAM, Run()), np.random.default_rng(seed)
        angles, request = np.ones((8, 2)), Request(8, 0, 0, 64)
        return [evaluator.evaluate(angles, request, rng).values.tolist() for _ in range(2)]

    backend = provider(AerSimulator(), readout_correction=False)
    first, second = two_calls(0)
    assert first != second
    assert [first, second] == two_calls(0) != two_calls(1)
    assert not backend.is_paid
    assert not state_folder().exists()
