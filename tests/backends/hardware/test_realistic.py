"""The rehearsal's default noise, against Aer and against what each of its effects should do."""

from functools import partial, reduce
from itertools import pairwise

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import UnitaryGate
from qiskit.quantum_info import Pauli
from qiskit_aer import AerSimulator
from qiskit_aer.noise import depolarizing_error, thermal_relaxation_error
from qiskit_aer.noise.device import basic_device_gate_errors
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from scipy.linalg import expm

from qiskit_qnn import QNN
from qiskit_qnn.backends.aer.runner import AerEngine
from qiskit_qnn.backends.hardware import realistic
from qiskit_qnn.backends.hardware.noise import read_operations
from qiskit_qnn.backends.hardware.realistic import RealisticNoise
from qiskit_qnn.backends.native.noisy.backend import fastest_engine
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run
from tests.backends.hardware.support import exact, fez, layered, random_angles

OURS = partial(fastest_engine, name="test", threads=1)
ON_AER = partial(AerEngine, name="test", options={})


def rehearsal(device="fake_manila", **keys):
    return {"kind": "native", "sampling": True, "device": device, **keys}


def chances(circuit, noise, engine_for=OURS, job=0, shots=200_000):
    engine = noise.engines(read_operations(circuit)[0], engine_for)(job)
    bits = engine.sample(np.zeros((1, 0)), shots, np.random.default_rng(0))[0]
    width = circuit.num_clbits
    return np.bincount(bits @ 2 ** np.arange(width), minlength=2**width) / shots


def distance(one, other):
    return np.abs(one - other).sum() / 2


def waiting_circuit():
    """Three qubits in a row, of which each waits beside the others, ready for Fez."""
    circuit, rng = QuantumCircuit(3, 3), np.random.default_rng(0)
    for pair in [(0, 1), (1, 2), (1, 2), (0, 1)]:
        for qubit in pair:
            circuit.sx(qubit)
            circuit.rz(rng.uniform(0, 6), qubit)
        circuit.delay(400, pair[0], "ns")
        circuit.cz(*pair)
    circuit.x(0)
    circuit.sx(range(3))
    circuit.measure(range(3), range(3))
    return circuit


def slowly_on_aer(circuit, noise):
    """Qiskit's schedule and Aer's channels, with detuning and ZZ between every two events."""
    target, noisy = noise.target, QuantumCircuit(3)
    padded = transpile(circuit, target=target, optimization_level=0, scheduling_method="alap")
    flaws, events = [noise.qubit(qubit) for qubit in range(3)], []
    for step, start in zip(padded.data, padded.op_start_times, strict=True):
        qubits = tuple(padded.find_bit(qubit).index for qubit in step.qubits)
        if max(qubits) < 3 and step.name != "measure":
            seconds = target[step.name][qubits].duration if step.name in ("sx", "x") else 0
            events.append((start * target.dt + seconds / 2, step.operation, qubits))
    events.sort(key=lambda event: event[0])
    listed = {(name, on): e for name, on, e in basic_device_gate_errors(target=small(target))}
    for (before, *_), (now, gate, qubits) in pairwise([events[0], *events]):
        for qubit in range(3):
            noisy.p(flaws[qubit].detuning * (now - before), qubit)
        for pair in [(0, 1), (1, 2)]:
            noisy.cp(noise.coupler(pair).zz * (now - before), *pair)
        if gate.name == "delay":
            own, seconds = target.qubit_properties[qubits[0]], gate.duration * target.dt
            t2 = min(own.t2, 2 * own.t1)
            noisy.append(thermal_relaxation_error(own.t1, t2, noise.scale * seconds), qubits)
            continue
        noisy.append(gate, qubits)
        if gate.name == "cz":
            coupler = noise.coupler(qubits)
            noisy.cp(coupler.conditional_phase, *qubits)
            for phase, qubit in zip(coupler.phases, qubits, strict=True):
                noisy.p(phase, qubit)
            noisy.append(depolarizing_error(coupler.depolarizing_rate, 2), qubits)
        elif gate.name != "rz":
            vector = flaws[qubits[0]].pulse_error * (2 if gate.name == "x" else 1)
            axis = sum(v * Pauli(p).to_matrix() for v, p in zip(vector, "XYZ", strict=True))
            noisy.append(UnitaryGate(expm(-0.5j * axis)), qubits)
        if error := listed.get((gate.name, qubits)):
            noisy.append(error, qubits)
    noisy.save_probabilities()
    true = AerSimulator(method="density_matrix").run(noisy).result().data()["probabilities"]
    misreads = [own.misreads + own.stuck for own in flaws]
    return reduce(np.kron, [[[1 - a, b], [a, 1 - b]] for a, b in misreads[::-1]]) @ true


def small(target):
    """The target's first three qubits, for which Aer builds errors quickly."""
    cut = type(target)(num_qubits=target.num_qubits, qubit_properties=target.qubit_properties)
    for name in ("sx", "x", "cz"):
        places = {on: known for on, known in target[name].items() if max(on) < 3}
        cut.add_instruction(target.operation_from_name(name), places)
    return cut


@pytest.fixture
def steady(monkeypatch):
    for name in ("_READOUT_DRIFT", "_PHASE_DRIFT", "_BAD_SHARE"):
        monkeypatch.setattr(realistic, name, 0.0)


@pytest.mark.usefixtures("steady")
def test_both_engines_agree_with_a_slow_model_on_aer():
    circuit, noise = waiting_circuit(), RealisticNoise(fez(), scale=3, seed=1)
    expected = slowly_on_aer(circuit, noise)
    # Shot noise alone gives about 0.003.
    for engine_for in (OURS, ON_AER):
        assert distance(chances(circuit, noise, engine_for), expected) < 0.008
    assert distance(chances(circuit, noise.listed), expected) > 0.03


def test_a_scale_of_zero_leaves_the_listed_errors():
    circuit, noise = waiting_circuit(), RealisticNoise(fez(), scale=0)
    for each in (circuit, ramsey(30, phase=0)):
        assert distance(chances(each, noise), chances(each, noise.listed)) < 0.008


def ramsey(microseconds, phase=np.pi / 2):
    """A qubit that waits on the equator, and by default ends there unless it has precessed."""
    circuit = QuantumCircuit(1, 1)
    circuit.sx(0)
    circuit.rz(phase, 0)
    circuit.delay(microseconds, 0, "us")
    circuit.sx(0)
    circuit.measure(0, 0)
    return circuit


@pytest.mark.usefixtures("steady")
def test_decoupling_and_twirling_each_remove_the_bias_of_detuning():
    def bias(**keys):
        noises = [RealisticNoise(fez(), seed=seed, **keys) for seed in range(4)]
        return np.mean([abs(np.diff(chances(ramsey(8), n, shots=20_000))) for n in noises])

    assert bias() > 0.3
    assert bias(decouples=True) < 0.08
    assert bias(twirls=True) < 0.08


@pytest.mark.usefixtures("steady")
@pytest.mark.parametrize("key", ["twirls", "decouples"])
def test_neither_changes_what_a_circuit_computes(key):
    circuit, noise = waiting_circuit(), RealisticNoise(fez(), scale=0, **{key: True})
    assert distance(chances(circuit, noise), chances(circuit, noise.listed)) < 0.015


def test_twirling_evens_out_readout():
    def misreads(twirls):
        noise = RealisticNoise(fez(), twirls=twirls)
        return noise.engines(read_operations(waiting_circuit())[0], OURS)(0).misreads

    assert (misreads(False)[1] > misreads(False)[0]).all()
    np.testing.assert_allclose(misreads(True), [misreads(False).mean(axis=0)] * 2)


def test_flaws_belong_to_qubits_and_to_the_seed_and_a_few_qubits_are_bad():
    one, again, other = (RealisticNoise(fez(), seed=seed) for seed in (0, 0, 1))
    assert one.qubit(7).detuning == again.qubit(7).detuning != one.qubit(8).detuning
    assert one.qubit(7).detuning != other.qubit(7).detuning
    assert RealisticNoise(fez(), scale=2).qubit(7).detuning == 2 * one.qubit(7).detuning
    assert 1 <= sum(one.qubit(qubit).stuck.any() for qubit in range(156)) <= 18


def test_the_device_drifts_from_job_to_job_and_a_job_repeats():
    circuit, noise = waiting_circuit(), RealisticNoise(fez(), scale=5)
    first, again, second = (chances(circuit, noise, job=job) for job in (0, 0, 1))
    assert distance(first, again) == 0
    assert distance(first, second) > 0.015


def values(backend, memory=None):
    program = layered(3, entangler="cx")
    evaluator = resolve_backend(backend).compile(program, Run())
    evaluator.recall(memory or {})
    angles, request = random_angles(program, 20), Request(20, output_shots=4096)
    evaluation = evaluator.evaluate(angles, request, np.random.default_rng(0))
    return evaluation.values - exact(program, angles), evaluator.remember()


def test_the_keys_reach_the_noise():
    def error(**keys):
        return values(rehearsal(max_copies=1, **keys))[0]

    assert error(noise="calibration").std() < error().std() < error(noise_scale=3).std()
    assert not np.array_equal(error(), error(noise_seed=1))
    assert np.array_equal(
        error(), values({"kind": "provider", "device": FakeManilaV2(), "max_copies": 1})[0]
    )
    for key in ("twirling", "dynamical_decoupling"):
        assert not np.array_equal(error(), error(**{key: True}))


def test_a_fit_that_began_under_the_listed_errors_goes_on_under_them():
    _, began = values(rehearsal(noise="calibration"))
    resumed, later = values(rehearsal(), began)
    np.testing.assert_array_equal(resumed, values(rehearsal(noise="calibration"), began)[0])
    assert later.keys() == began.keys() != values(rehearsal())[1].keys()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (rehearsal(noise="harsh"), "'realistic' or 'calibration'"),
        (rehearsal(noise_scale=-1), "'noise_scale' should be greater than or equal to 0"),
        (rehearsal(noise="calibration", noise_seed=1), "'noise_seed' needs noise = 'realistic'"),
        ({"kind": "aer", "twirling": True}, "'twirling' needs a 'device'"),
        (rehearsal(readout_correction=False, gate_correction=True), "needs 'readout_correction'"),
        (rehearsal(qubits=[]), "'qubits' should list"),
        (rehearsal(qubits=[0, 5]), "names qubit 5, and fake_manila has 0 to 4"),
    ],
)
def test_a_wrong_key_is_named(entry, message):
    with pytest.raises(ConfigError, match=message):
        QNN(circuit=QuantumCircuit(1), backend=entry).forward(None, None)
