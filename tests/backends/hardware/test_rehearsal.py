import pickle
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from qiskit.quantum_info import Pauli, SuperOp
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_aer.noise.device import basic_device_gate_errors
from qiskit_ibm_runtime import fake_provider as fakes
from scipy import stats

from qiskit_qnn.backends.aer.runner import AerEngine
from qiskit_qnn.backends.config import DeviceEntry, NativeEntry
from qiskit_qnn.backends.hardware import sampler as sampling
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.hardware.noise import CalibrationNoise, gate_noise, without_noise
from qiskit_qnn.backends.hardware.rehearsal import JobSimulator, RehearsalBackend, RehearsedDevice
from qiskit_qnn.backends.hardware.sampler import PackedSampler
from qiskit_qnn.backends.native.noisy.backend import fastest_engine
from qiskit_qnn.backends.protocol import Group, Request, Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.program import Channel
from qiskit_qnn.errors import ConfigError, TooWideError
from qiskit_qnn.runs.run import Run
from tests.backends.hardware.support import (
    exact,
    layered,
    on_aer,
    packed,
    random_angles,
    with_error,
)

FALSE_ALARM = 1e-5


def rehearsal(device="fake_fez", **keys):
    keys = {"noise": "calibration", **keys}
    return RehearsalBackend("rehearsal", NativeEntry(sampling=True, device=device, **keys))


def predict(backend, program, angles, shots=4000, seed=0):
    evaluator = backend.compile(program, Run())
    request = Request(len(angles), output_shots=shots)
    estimate = evaluator.estimate([request])
    evaluation = evaluator.evaluate(angles, request, np.random.default_rng(seed))
    assert evaluation.usage == estimate
    return evaluation.values


def job_for(program, target, shots, rows=1, **entry):
    sampler = packed(program, target, **entry)
    values = np.random.default_rng(0).uniform(-3, 3, (1, sampler.circuit.num_parameters))
    return Job(sampler.circuit, values.repeat(rows, axis=0), shots, Usage())


def ours(circuit):
    return fastest_engine(circuit, "test", None)


def simulator(target, method):
    if method == "native":
        return JobSimulator(CalibrationNoise(target), ours)
    return on_aer(target, method=method)


def assert_same_outcomes(job, ours, aer):
    """Our bits against Aer's own shots of the whole packed circuit."""
    bound = job.circuit.assign_parameters(job.values[0])
    counts = aer.run(bound, shots=200_000, seed_simulator=0).result().get_counts().int_outcomes()
    width = job.circuit.num_clbits
    table = np.zeros((2, 2**width))
    table[0] = np.bincount((ours @ 2 ** np.arange(width)).ravel(), minlength=2**width)
    table[1, list(counts)] = list(counts.values())
    assert stats.chi2_contingency(table[:, table.sum(axis=0) > 100]).pvalue > FALSE_ALARM


def test_each_gates_noise_is_aers():
    target = with_error(fakes.FakeManilaV2().target, "cx", (0, 1), 1.0)
    errors = basic_device_gate_errors(target=target)
    assert len(errors) > 20
    for name, qubits, error in errors:
        actual = gate_noise(name, qubits, target).data
        np.testing.assert_allclose(actual, SuperOp(error).data, atol=1e-8)


@pytest.fixture(scope="module")
def manila():
    snapshot = fakes.FakeManilaV2()
    return snapshot.target, AerSimulator.from_backend(snapshot, method="density_matrix")


@pytest.mark.parametrize(
    ("method", "shots"),
    [
        ("native", 100_000),
        ("automatic", 100_000),
        ("statevector", 3000),
        ("matrix_product_state", 2000),
    ],
)
def test_a_packed_job_has_the_outcomes_of_from_backend(manila, method, shots):
    target, aer = manila
    deep = layered(2, layers=15, entangler="cx")
    job = job_for(deep, target, shots)
    assert job.circuit.num_clbits == 4
    bits = simulator(target, method).run(job, np.random.default_rng(0))
    assert_same_outcomes(job, bits, aer)
    with pytest.raises(AssertionError):
        assert_same_outcomes(job, bits, AerSimulator())


@pytest.mark.slow
def test_a_routed_job_on_fez_has_the_outcomes_of_from_backend():
    snapshot = fakes.FakeFez()
    job = job_for(layered(4, "ring", 4, "cx"), snapshot.target, 200_000, max_copies=2)
    aer = AerSimulator.from_backend(snapshot, method="density_matrix")
    for method in ("native", "automatic"):
        bits = simulator(snapshot.target, method).run(job, np.random.default_rng(0))
        assert_same_outcomes(job, bits, aer)


@pytest.mark.parametrize("method", ["native", "automatic", "statevector"])
def test_equal_rows_get_independent_shots_in_random_order(manila, method):
    job = job_for(layered(1), manila[0], shots=3000, rows=2, max_copies=2)
    bits = simulator(manila[0], method).run(job, np.random.default_rng(0))
    streams = np.hstack([*bits[:, 1:], bits[0, :-1]]).T
    correlations = np.triu(np.corrcoef(streams), 1)
    assert np.abs(correlations).max() < stats.norm.isf(FALSE_ALARM) / np.sqrt(job.shots)


class FlipsInOddJobs:
    """Noise that flips, in every other job, each qubit that has a measured neighbour."""

    def engines(self, operations, engine_for):
        ideal = without_noise(operations)
        beside = [q for q in ideal.readouts if {q - 1, q + 1} & ideal.readouts.keys()]
        flips = [Channel((q,), SuperOp(Pauli("X")).data) for q in beside]
        return lambda job: engine_for(replace(ideal, steps=(*ideal.steps, *flips * (job % 2))))


@pytest.mark.parametrize("engine_for", [ours, partial(AerEngine, name="test", options={})])
def test_noise_can_follow_the_neighbours_and_the_jobs_number_across_a_resume(engine_for):
    program, memory, signs = layered(2), {}, []
    simulator = JobSimulator(FlipsInOddJobs(), engine_for)
    device = RehearsedDevice(fakes.FakeManilaV2(), lambda _: simulator, is_realistic=True)
    for _ in range(3):
        sampler = PackedSampler(program, device, DeviceEntry(readout_correction=False))
        sampler.recall(memory)
        angles, rng = np.zeros((1, program.n_slots)), np.random.default_rng(0)
        signs += sampler.sample(angles, [Group(1, 16)], rng).means.tolist()
        memory = sampler.remember()
    assert signs == [[1, 1], [-1, -1], [1, 1]]


def shrinkage(program, corrects):
    """By term, the slope of the rehearsed values against the exact ones."""
    angles = random_angles(program, 40)
    actual = predict(rehearsal(readout_correction=corrects), program, angles, 20_000)
    truth = exact(program, angles)
    return (actual * truth).sum(axis=0) / (truth**2).sum(axis=0)


def test_correction_restores_a_shallow_circuits_values():
    program = layered(4, terms=("ZIII", "IIIZ", "IZZI", "XIYI"))
    assert shrinkage(program, corrects=False).mean() < 0.97
    assert shrinkage(program, corrects=True).mean() == pytest.approx(1, abs=0.015)


@pytest.mark.slow
def test_gate_errors_in_the_calibration_rows_do_not_inflate_a_parity():
    program = layered(4, "ring", 4, "cx", terms=("ZIII", "IZZI", "ZZZZ"))
    corrected = shrinkage(program, corrects=True)
    assert (shrinkage(program, corrects=False) < corrected).all()
    assert corrected.max() < 1.02


def test_a_wide_tile_takes_real_shots():
    program = layered(10)
    angles = np.zeros((1, program.n_slots))
    angles[0, [0, 12, 36]] = np.pi
    backend = rehearsal(max_copies=1, readout_correction=False)
    np.testing.assert_allclose(
        predict(backend, program, angles, 64), exact(program, angles), atol=0.3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Properties of fake_nighthawk")
def test_every_snapshot_works_by_name():
    for snapshot in fakes.FakeProviderForBackendV2().backends():
        # By their calibrations, Armonk has one qubit and Kyoto has no working coupler.
        program = layered(1 if snapshot.name in ("fake_armonk", "fake_kyoto") else 3)
        angles = random_angles(program, 2)
        actual = predict(rehearsal(snapshot.name, max_copies=2), program, angles)
        np.testing.assert_allclose(actual, exact(program, angles), atol=0.2, err_msg=snapshot.name)


def test_the_cost_takes_the_snapshots_own_delay():
    usage = rehearsal("fake_miami").compile(layered(2), Run()).estimate([Request(9, 0, 0, 99)])
    assert (usage.qpu_seconds - 2) / usage.shots == pytest.approx(4e-3, rel=0.01)


@pytest.mark.parametrize("given", ["name", "object"])
def test_a_pickled_backend_gives_the_same_numbers_for_a_seed(given):
    backend = rehearsal("fake_manila") if given == "name" else resolve_backend(fakes.FakeManilaV2())
    program = layered(2)
    angles = random_angles(program, 3)
    first = predict(backend, program, angles)
    copy = pickle.loads(pickle.dumps(backend))
    np.testing.assert_array_equal(predict(copy, program, angles), first)
    assert not np.array_equal(predict(copy, program, angles, seed=1), first)
    assert copy.identity() == backend.identity() != rehearsal().identity()


def test_an_unknown_snapshot_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"'fake_fezz'.*fake_aachen, .*fake_fez, "):
        rehearsal("fake_fezz")


def test_a_second_source_of_noise_is_refused():
    with pytest.raises(ConfigError, match="takes its noise from its device"):
        resolve_backend({"kind": "aer", "device": "fake_fez", "noise_model": NoiseModel()})


@pytest.mark.slow
def test_only_linked_qubits_count_against_memory():
    with pytest.raises(TooWideError, match=r"Simulating 50 qubits on 'rehearsal' needs"):
        rehearsal().compile(layered(50, "ring", 30, "cx"), Run())
    with pytest.raises(TooWideError, match="200 qubits, and fake_fez has 156"):
        rehearsal().compile(layered(200), Run())
    assert predict(rehearsal(), layered(36, "none", 1), np.zeros((1, 144))).min() > 0.9


@pytest.mark.parametrize(
    ("rows", "shots", "keys"), [(300, 4096, {}), (1, 2**24, {}), (150, 4096, {"zne": [1, 3]})]
)
def test_a_large_call_is_right_and_never_holds_all_its_shots(monkeypatch, rows, shots, keys):
    monkeypatch.setattr(sampling, "_BLOCK_BITS", 1 << 17)
    monkeypatch.setattr(sampling, "_BATCH_NUMBERS", 1 << 13)
    program, rng = layered(4), np.random.default_rng(0)
    evaluator = rehearsal(max_copies=4, **keys).compile(program, Run())
    angles, request = random_angles(program, rows), Request(rows, output_shots=shots)
    evaluator.evaluate(angles[:1], Request(1, output_shots=shots // 4), rng)  # Loads the kernel.
    estimate = evaluator.estimate([request])
    tracemalloc.start()
    try:
        evaluation = evaluator.evaluate(angles, request, rng)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    bytes_of_all_shots = 4 * 4 * evaluation.usage.shots
    assert peak < bytes_of_all_shots / 2
    assert evaluation.usage == estimate
    # Shot noise and the calibration's come to about 0.02, or 0.03 after extrapolation.
    assert np.std(evaluation.values - exact(program, angles)) < 0.04
