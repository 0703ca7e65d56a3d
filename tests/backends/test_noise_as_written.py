"""Under noise a circuit is run as it was written, on Aer and on our simulator alike."""

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import RXGate, SwapGate, UnitaryGate, XGate
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Kraus, random_quantum_channel, random_unitary
from qiskit_aer import AerSimulator
from qiskit_aer.noise import (
    NoiseModel,
    QuantumError,
    ReadoutError,
    amplitude_damping_error,
    coherent_unitary_error,
    depolarizing_error,
)
from qiskit_ibm_runtime.fake_provider import FakeFez, FakeManilaV2

from qiskit_qnn.backends.noise import lowered_for
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.decomposition import flatten
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import CircuitError, ConfigError
from qiskit_qnn.runs.run import Run
from tests.support.reference import Case

SHOTS = 40_000
#: Five standard deviations of the difference between two means.
TOLERANCE = 5 * np.sqrt(2 / SHOTS)
_LISTED_ERRORS = {"device": "fake_fez", "noise": "calibration", "max_copies": 1}
SIMULATORS = {"aer": {"kind": "aer"}, "native": {"kind": "native", "sampling": True}}
on_both = pytest.mark.parametrize("simulator", SIMULATORS.values(), ids=list(SIMULATORS))
WIDTHS = {"id": 1, "u": 1, "rz": 1, "h": 1, "ry": 1, "rzz": 2, "ecr": 2, "cz": 2, "cx": 2}


def ours(backend, circuit, terms, weights=(), gradient=False):
    backend = resolve_backend(backend)
    lowered = lowered_for(backend, lower(circuit, [], circuit.parameters, as_operators(terms)))
    trace = lowered.angles(np.zeros((1, 0)), np.array(weights, float))
    evaluation = backend.compile(lowered.program, Run()).evaluate(
        trace.angles, Request(1, int(gradient), SHOTS, SHOTS), np.random.default_rng(0)
    )
    if gradient:
        return lowered.weight_gradient(trace, evaluation.pullback, np.ones((1, len(terms))))
    return lowered.observables.outputs(evaluation.values)[0]


def aers(circuit, terms, noise, weights=()):
    """From Aer's own shots of the circuit, with no code of ours between."""
    measured = circuit.assign_parameters(list(weights))
    measured.measure_all()
    simulator = AerSimulator(method="density_matrix", noise_model=noise, seed_simulator=0)
    counts = simulator.run(measured, shots=SHOTS).result().get_counts().int_outcomes()
    masks = [int(term.replace("I", "0").replace("Z", "1"), 2) for term in terms]
    signs = (-1.0) ** np.bitwise_count(np.bitwise_and.outer(masks, list(counts)))
    return signs @ list(counts.values()) / SHOTS


def any_error(rng, width, rate=0.25):
    size = 2**width
    channel = Kraus(random_quantum_channel(size, rank=2, seed=int(rng.integers(2**31))))
    operators = [np.sqrt(1 - rate) * np.eye(size), *(np.sqrt(rate) * k for k in channel.data)]
    return QuantumError(Kraus(operators))


def random_model_and_circuit(rng):
    noise, circuit = NoiseModel(basis_gates=list(WIDTHS)), QuantumCircuit(3)
    for name, width in WIDTHS.items():
        if rng.random() < 0.5:
            noise.add_all_qubit_quantum_error(any_error(rng, width, 0.1), name, warnings=False)
        place = rng.permutation(3)[:width].tolist()
        noise.add_quantum_error(any_error(rng, width), name, place, warnings=False)
    noise.add_quantum_error(any_error(rng, 1), "measure", [0])
    noise.add_readout_error(ReadoutError([[0.95, 0.05], [0.15, 0.85]]), [1])
    angles = (Parameter(f"w{k:02}") for k in range(99))
    for name in [*rng.permutation(list(WIDTHS)).tolist(), "rz"]:
        count = {"u": 3, "rz": 1, "ry": 1, "rzz": 1}.get(name, 0)
        own = [next(angles) if rng.random() < 0.7 else 0.0 for _ in range(count)]
        getattr(circuit, name)(*own, *rng.permutation(3)[: WIDTHS[name]].tolist())
    return noise, circuit, rng.uniform(-3, 3, circuit.num_parameters)


@pytest.mark.parametrize("seed", range(5))
def test_a_noise_model_gives_aers_values(seed):
    noise, circuit, weights = random_model_and_circuit(np.random.default_rng(seed))
    terms = ["IIZ", "IZI", "ZII", "IZZ", "ZZZ"]
    expected = aers(circuit, terms, noise, weights)
    for simulator in SIMULATORS.values():
        actual = ours({**simulator, "noise_model": noise}, circuit, terms, weights)
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


@on_both
def test_gradients_see_noise_inside_a_run_and_after_a_rotation_that_looks_idle(simulator):
    w, circuit, noise = ParameterVector("w", 4), QuantumCircuit(1), NoiseModel(["ry", "rz"])
    for name, angle in zip(["rz", "ry", "rz", "rz"], w, strict=True):
        getattr(circuit, name)(angle, 0)
    damping = amplitude_damping_error(0.2).compose(coherent_unitary_error(RXGate(0.9).to_matrix()))
    noise.add_all_qubit_quantum_error(damping, "rz")
    weights = np.array([0.3, 1.1, -0.8, 0.5])
    shifted = [
        [aers(circuit, ["Z"], noise, weights + sign * shift)[0] for sign in (1, -1)]
        for shift in np.pi / 2 * np.eye(4)
    ]
    expected = np.array(shifted) @ [0.5, -0.5]
    assert abs(expected[2:]).min() > 2 * TOLERANCE
    actual = ours({**simulator, "noise_model": noise}, circuit, ["Z"], weights, gradient=True)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


@on_both
def test_gradients_see_an_angle_that_only_noise_carries_to_the_term(simulator):
    circuit, noise = QuantumCircuit(2), NoiseModel(["ry", "cz"])
    circuit.ry(Parameter("w"), 1)
    circuit.cz(0, 1)
    noise.add_all_qubit_quantum_error(coherent_unitary_error(SwapGate().to_matrix()), "cz")
    actual = ours({**simulator, "noise_model": noise}, circuit, ["IZ"], [1.0], gradient=True)
    assert actual == pytest.approx([-np.sin(1)], abs=TOLERANCE)


@on_both
def test_a_network_keeps_the_angle_of_a_last_rz(simulator):
    w, circuit, noise = Parameter("w"), QuantumCircuit(1), NoiseModel(["h", "rz"])
    circuit.h(0)
    circuit.rz(w, 0)
    noise.add_all_qubit_quantum_error(coherent_unitary_error(RXGate(np.pi / 2).to_matrix()), "rz")
    qnn = Case(circuit, [], [w], ["Z"]).qnn(
        {**simulator, "noise_model": noise}, shots=SHOTS, seed=0
    )
    assert qnn.forward(np.zeros((1, 0)), [1.0]).item() == pytest.approx(np.sin(1), abs=TOLERANCE)


@on_both
def test_errors_go_by_label_and_fall_on_delays(simulator):
    circuit, noise = QuantumCircuit(2), NoiseModel(["x", "unitary"])
    circuit.append(XGate(label="special"), [0])
    circuit.x(1)
    circuit.delay(5, 1)
    circuit.barrier()
    circuit.append(UnitaryGate(random_unitary(4, 0), label="block"), [1, 0])
    rng = np.random.default_rng(0)
    for key, width in ("special", 1), ("x", 1), ("delay", 1), ("block", 2):
        noise.add_all_qubit_quantum_error(any_error(rng, width, 0.4), key)
    actual = ours({**simulator, "noise_model": noise}, circuit, terms := ["IZ", "ZI", "ZZ"])
    np.testing.assert_allclose(actual, aers(circuit, terms, noise), atol=TOLERANCE)


@on_both
@pytest.mark.parametrize("coupler", [[0, 1], [1, 0]])
def test_a_translated_gate_follows_its_couplers_direction(simulator, coupler):
    w, circuit, noise = Parameter("w"), QuantumCircuit(2), NoiseModel(["ecr", "rz", "sx", "x"])
    circuit.ry(w, 0)
    circuit.cx(0, 1)
    noise.add_quantum_error(depolarizing_error(0.4, 2), "ecr", coupler)
    actual = ours({**simulator, "noise_model": noise}, circuit, ["ZI"], [0.5])
    assert actual == pytest.approx([0.6 * np.cos(0.5)], abs=TOLERANCE)


@on_both
def test_a_devices_model_is_met_in_its_basis_gates_and_on_delays(simulator):
    noise = NoiseModel.from_backend(FakeManilaV2())
    w, circuit = ParameterVector("w", 2), QuantumCircuit(3)
    circuit.u(w[0], 0.4, w[1], 1)
    circuit.crx(w[1], 1, 2)
    circuit.delay(80, 1, "us")
    translated = transpile(circuit, basis_gates=["rz", "sx", "cx", "delay"], optimization_level=0)
    terms, weights = ["IZI", "ZII", "ZZI"], [2.5, 2.0]
    actual = ours({**simulator, "noise_model": noise}, circuit, terms, weights)
    np.testing.assert_allclose(actual, aers(translated, terms, noise, weights), atol=TOLERANCE)


@on_both
def test_noise_that_cannot_be_applied_is_refused(simulator):
    noise, circuit = NoiseModel(), QuantumCircuit(2)
    noise.add_readout_error(ReadoutError(np.full((4, 4), 0.25)), [0, 1])
    with pytest.raises(ConfigError, match=r"joint readout error on qubits \(0, 1\)"):
        ours({**simulator, "noise_model": noise}, circuit, ["ZZ"])
    circuit.delay(Parameter("t"), 0)
    with pytest.raises(CircuitError, match="duration must be a number"):
        ours({**simulator, "depolarizing_error": 0.1}, circuit, ["ZZ"], [1])


def test_shot_branching_is_refused_with_readout_error():
    options, noise = {"shot_branching_enable": True}, NoiseModel()
    noise.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]))
    for backend in (
        {"kind": "aer", "readout_error": 0.1, "options": options},
        {"kind": "aer", "options": {**options, "noise_model": noise}},
        AerSimulator(noise_model=noise, **options),
    ):
        with pytest.raises(ConfigError, match="shot_branching_enable"):
            resolve_backend(backend)


def noise_on(name, qubits=None, basis_gates=None):
    noise, error = NoiseModel(basis_gates), depolarizing_error(0.3, WIDTHS.get(name, 1))
    if qubits:
        noise.add_quantum_error(error, name, qubits)
    else:
        noise.add_all_qubit_quantum_error(error, name)
    return noise


def circuit_with(name, *arguments):
    inner, circuit = QuantumCircuit(2), QuantumCircuit(2)
    inner.ry(0.7, 0)
    getattr(inner, name)(*arguments)
    circuit.append(inner.to_gate(), [0, 1])
    return circuit


@pytest.mark.parametrize(
    ("noise", "circuit", "named"),
    [
        (noise_on("id"), circuit_with("id", 0), "id"),
        (noise_on("u"), circuit_with("u", 0.3, 0.2, 0.1, 0), "u"),
        # The simulator's CZ is a CX between ry gates, which are not the circuit's own.
        (noise_on("ry"), circuit_with("cz", 0, 1), "ry"),
        (noise_on("rzz"), circuit_with("rzz", 0.4, 0, 1), "rzz"),
        (noise_on("ecr"), circuit_with("ecr", 0, 1), "ecr"),
        (noise_on("ecr", [1, 0], ["rz", "sx", "x"]), circuit_with("cx", 0, 1), r"ecr \(1, 0\)"),
    ],
)
def test_a_simulator_object_that_would_lose_errors_is_refused(noise, circuit, named):
    with pytest.raises(ConfigError, match=f"errors on {named} would be lost"):
        ours(AerSimulator(noise_model=noise), circuit, ["XX"])


@pytest.mark.parametrize(
    ("noise", "circuit", "factor"),
    [
        (noise_on("cx"), circuit_with("cx", 0, 1), 0.7),
        (noise_on("ecr", basis_gates=["rz", "sx", "x"]), circuit_with("cx", 0, 1), 0.7),
        # Only this gate's noise can affect the output.
        (noise_on("cz"), circuit_with("cz", 0, 1), 0.7),
    ],
)
def test_a_simulator_object_keeps_the_errors_of_the_gates_that_it_is_sent(noise, circuit, factor):
    values = ours(AerSimulator(noise_model=noise), circuit, ["ZI", "IZ"])
    assert values[1] == pytest.approx(factor * np.cos(0.7), abs=TOLERANCE)


def repeated(times, add):
    circuit = QuantumCircuit(2)
    for _ in range(times):
        add(circuit)
        circuit.barrier()
    return circuit


@on_both
def test_rates_fall_on_every_gate_between_barriers(simulator):
    backend = {**simulator, "depolarizing_error": 0.1}
    entanglers = repeated(6, lambda circuit: circuit.cz(0, 1))
    assert ours(backend, entanglers, ["IZ"]) == pytest.approx([0.9**6], abs=TOLERANCE)
    flips = flatten(repeated(40, lambda circuit: circuit.x(0)))
    assert ours(backend, flips, ["IZ"]) == pytest.approx([0.99**40], abs=TOLERANCE)


def test_a_noiseless_backend_runs_the_same_program_with_barriers_and_delays():
    plain, paused = QuantumCircuit(2), repeated(3, lambda circuit: circuit.delay(9, 1))
    programs = []
    for circuit in (plain, paused):
        circuit.cz(0, 1)
        circuit.h(0)
        programs.append(lower(circuit, [], [], as_operators(["IX"])).program)
    assert programs[0] == programs[1]


def rehearsal(simulator):
    return {**simulator, **_LISTED_ERRORS, "readout_correction": False}


@on_both
def test_nothing_cancels_across_a_barrier_on_a_device(simulator):
    few, many = (
        ours(rehearsal(simulator), repeated(times, lambda circuit: circuit.cz(0, 1)), ["IZ"])[0]
        for times in (1, 201)
    )
    assert few > 0.9
    assert many < few - 0.15


@pytest.fixture(scope="module")
def fez_on_aer():
    device = FakeFez()
    return device, AerSimulator.from_backend(device, method="density_matrix", seed_simulator=0)


@on_both
@pytest.mark.parametrize("gate", ["x", "sx"])
def test_a_lone_pulse_between_barriers_has_the_error_that_it_has_in_qiskit(
    simulator, gate, fez_on_aer
):
    circuit, (device, aer) = QuantumCircuit(1), fez_on_aer
    for _ in range(800):
        getattr(circuit, gate)(0)
        circuit.barrier()
    program = lower(circuit, [], [], as_operators(["Z"])).program
    (tile,) = resolve_backend(rehearsal(simulator)).compile(program, Run()).sampler.tiles
    measured = circuit.measure_all(inplace=False)
    sent = transpile(measured, device, optimization_level=1, initial_layout=list(tile))
    expected = 1 - 2 * aer.run(sent, shots=SHOTS).result().get_counts()["1"] / SHOTS
    assert expected < 1 - 3 * TOLERANCE
    assert ours(rehearsal(simulator), circuit, ["Z"]) == pytest.approx([expected], abs=TOLERANCE)


def test_readout_correction_leaves_the_noise_of_gates_between_barriers():
    backend = SIMULATORS["native"] | _LISTED_ERRORS
    assert ours(backend, repeated(401, lambda circuit: circuit.cz(0, 1)), ["IZ"])[0] < 0.8


@on_both
def test_a_rotation_that_only_relaxation_gives_an_effect_runs_on_a_device(simulator):
    circuit = QuantumCircuit(1)
    circuit.h(0)
    circuit.delay(5, 0, "ms")  # From |+⟩, which rx leaves alone, to |0⟩.
    circuit.rx(Parameter("w"), 0)
    qnn = Case(circuit, [], circuit.parameters, ["Z"]).qnn(rehearsal(simulator), shots=4000, seed=0)
    assert qnn.forward(None, [np.pi]).item() < -0.9
    assert qnn.backward(None, [np.pi / 2])[1].item() < -0.9


@on_both
def test_gradients_see_an_angle_that_only_a_delay_carries_to_the_term(simulator):
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("w"), 0)
    circuit.cx(0, 1)
    circuit.delay(5, 1, "ms")  # ZZ goes from 1 to cos(w).
    assert ours(rehearsal(simulator), circuit, ["ZZ"], [np.pi / 2], gradient=True)[0] < -0.85


@on_both
def test_a_delay_takes_time_on_a_device(simulator):
    def relax(microseconds):
        circuit = QuantumCircuit(1)
        circuit.x(0)
        circuit.delay(microseconds, 0, "us")
        qnn = Case(circuit, [], [], ["Z"]).qnn(rehearsal(simulator), shots=SHOTS, seed=0)
        return qnn.forward(np.zeros((1, 0)), []).item(), qnn.usage

    (at_once, quick), (later, slow) = relax(0), relax(2000)
    assert at_once < -0.9 < 0.9 < later
    assert slow.qpu_seconds - quick.qpu_seconds == pytest.approx(2e-3 * slow.shots, rel=1e-3)


def test_a_paid_device_is_sent_barriers_and_delays():
    circuit = repeated(5, lambda circuit: circuit.cz(0, 1))
    circuit.delay(1600, 0)
    device = GenericBackendV2(2, ["cz", "rz", "sx", "x"], seed=0)
    backend = resolve_backend({"kind": "provider", "device": device, "max_shots": 10**6})
    evaluator = backend.compile(lower(circuit, [], [], as_operators(["IZ"])).program, Run())
    sent = evaluator.sampler.circuit.count_ops()
    assert (sent["cz"], sent["delay"]) == (5, 1)
