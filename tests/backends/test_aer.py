import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import Pauli, Statevector, SuperOp
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error, reset_error

from qiskit_qnn.backends.aer import runner
from qiskit_qnn.backends.aer.templates import AerTemplate
from qiskit_qnn.backends.noise import NoisyCircuit, QubitReadout
from qiskit_qnn.backends.noise_models import ModelNoise
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.program import Channel, Rotation
from qiskit_qnn.errors import ConfigError
from tests.backends.test_contract import assert_drawn_from
from tests.support.reference import Case, random_case, textbook_case


@pytest.mark.parametrize("as_written", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_templates_are_the_program(as_written, seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng, 3, ["rx", "cu", "h", "rzz", "ry", "cz", "t", "r"])
    program = lower(*case).unpruned.program
    steps = (ModelNoise(NoiseModel()).written_into(program) if as_written else program).steps
    built = AerTemplate.of(steps, program.n_qubits, "statevector")
    circuit, slots = program.to_circuit()
    angles = rng.uniform(-7, 7, (1, program.n_slots))
    values = dict(zip(built.parameters, built.values(angles)[:, 0], strict=True))
    expected = Statevector(circuit.assign_parameters({slots: angles[0]}))
    assert Statevector(built.circuit.assign_parameters(values)).equiv(expected)


def entangled_pair():
    """On qubits 1 and 2, so that leaving out the idle qubit 0 would move them."""
    w, circuit = Parameter("w"), QuantumCircuit(3)
    circuit.ry(w, 1)
    circuit.cx(1, 2)
    return Case(circuit, [], [w], ["ZII"])


def own_noise():
    noise = NoiseModel()
    noise.add_quantum_error(depolarizing_error(0.3, 2), "cx", [1, 2])
    noise.add_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]), [2])
    return noise


@pytest.mark.parametrize("method", ["automatic", "statevector", "density_matrix", "native"])
@pytest.mark.parametrize("source", ["rates", "noise model"])
def test_statistics_stay_right_under_noise(method, source):
    entry = {"kind": "aer", "options": {"method": method}}
    if method == "native":
        entry = {"kind": "native", "sampling": True}
    if source == "rates":
        entry.update(depolarizing_error=0.3, readout_error=0.1)
    else:
        entry["noise_model"] = own_noise()
    qnn = entangled_pair().qnn(entry, shots=30, seed=0)
    calls = np.hstack([qnn.forward(np.zeros((200, 0)), [0.5]) for _ in range(2)])
    mean = np.cos(0.5) * 0.7 * 0.8 * (0.97 if source == "rates" else 1)
    assert_drawn_from(calls, mean, (1 - mean**2) / 30)


@pytest.mark.parametrize("method", ["density_matrix", "statevector", "matrix_product_state"])
def test_the_engine_keeps_rows_bits_and_a_channels_qubits_in_order(method):
    flip_first, reset = SuperOp(Pauli("IX")).data, SuperOp(reset_error(1)).data
    steps = [Rotation("x", qubit, slot) for qubit, slot in [(9, 0), (4, 1), (2, 0), (6, 1)]]
    steps += [Channel((9, 4), flip_first), Channel((6,), reset)]
    misreads = {4: (0, 0), 6: (0, 0), 2: (1, 0), 9: (0, 0)}
    readouts = {qubit: QubitReadout(bit, misreads[qubit]) for bit, qubit in enumerate([9, 2, 4, 6])}
    engine = runner.AerEngine(NoisyCircuit(tuple(steps), readouts), "test", {"method": method})
    turns = np.array([[1, 0], [0, 1], [1, 0], [0, 0], [1, 1]])
    bits = engine.sample(np.pi * turns, 3, np.random.default_rng(0))
    expected = [[[not first, True, second, False]] * 3 for first, second in turns]
    np.testing.assert_array_equal(bits, expected)


@pytest.mark.parametrize("kind", ["aer", "native"])
def test_a_circuit_that_reads_no_qubit_runs(kind):
    entry = {"kind": kind, "depolarizing_error": 0.1} | (
        {} if kind == "aer" else {"sampling": True}
    )
    qnn = entangled_pair()._replace(observables=["III"]).qnn(entry, shots=5)
    assert qnn.forward(np.zeros((2, 0)), [0.5]).tolist() == [[1], [1]]


def with_noise(case, noise):
    return case.qnn({"kind": "aer", "options": {"noise_model": noise}}, shots=30, seed=0)


@pytest.mark.parametrize(
    ("name", "angles"), [("x", ()), ("h", ()), ("sx", ()), ("ry", (-0.2,)), ("rx", (0.3,))]
)
def test_a_constant_gate_meets_its_own_noise_once(name, angles):
    circuit, noise = QuantumCircuit(1), NoiseModel()
    getattr(circuit, name)(*angles, 0)
    noise.add_all_qubit_quantum_error(depolarizing_error(0.3, 1), name)
    term = {"h": "X", "sx": "Y"}.get(name, "Z")
    noise.add_basis_gates(["rx", "ry"])  # So that the turn to the term's basis has no noise.
    mean = 0.7 * Statevector(circuit).expectation_value(Pauli(term)).real
    outputs = with_noise(Case(circuit, [], [], [term]), noise).forward(np.zeros((200, 0)), [])
    assert_drawn_from(outputs, mean, (1 - mean**2) / 30)


def test_a_noise_model_that_cannot_apply_says_so(caplog):
    with pytest.raises(ConfigError, match="basis gates"):
        with_noise(entangled_pair(), NoiseModel(basis_gates=["h"]))
    with_noise(entangled_pair(), own_noise())
    assert "don't apply" not in caplog.text
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.3, 2), "rzz")
    with_noise(entangled_pair(), noise)
    assert "errors on rzz don't apply" in caplog.text


@pytest.mark.slow
def test_rows_share_no_trajectories_at_high_shot_counts():
    entry = {"kind": "aer", "depolarizing_error": 0.3, "options": {"method": "statevector"}}
    shots = 20_000
    outputs = entangled_pair().qnn(entry, shots=shots, seed=0).forward(np.zeros((12, 0)), [0.5])
    # Neighbours that shared 89% of their trajectories would differ by a third as much.
    expected = np.sqrt(2 * (1 - outputs.mean() ** 2) / shots)
    assert np.sqrt(np.mean(np.diff(outputs[:, 0]) ** 2)) > 0.5 * expected


def test_a_step_is_one_call_of_one_circuit(monkeypatch):
    calls = []
    run = AerSimulator.run

    def record(self, circuits, *args, **options):
        (circuit,) = circuits
        calls.append(circuit)
        return run(self, circuits, *args, **options)

    monkeypatch.setattr(AerSimulator, "run", record)
    case = textbook_case(4, 3)
    qnn = case.qnn("aer", seed=0)
    for step in range(2):
        outputs, pullback = qnn.vjp(*case.draw(np.random.default_rng(step), rows=5))
        pullback(outputs)
    assert len(calls) == 2
    assert calls[0] is calls[1]
    assert qnn.usage.circuits == 2 * 5 * (1 + 2 * 24)
    assert qnn.usage.shots == 1024 * qnn.usage.circuits


@pytest.mark.parametrize(
    ("keys", "most_rows"),
    [
        ({}, 16 * 5),
        ({"depolarizing_error": 0.2, "readout_error": 0.1}, 16 * 5),
        ({"noise_model": own_noise()}, 16 * 5),
        ({"depolarizing_error": 0.2, "options": {"method": "statevector"}}, 5),
    ],
)
@pytest.mark.parametrize("has_input", [True, False])
def test_stacking_rows_and_splitting_runs_change_no_value(monkeypatch, keys, most_rows, has_input):
    x, circuit, rows = Parameter("x"), QuantumCircuit(3), 101
    circuit.ry(x if has_input else 1.0, 1)
    circuit.cx(1, 2)
    case = Case(circuit, list(circuit.parameters), [], ["ZII", "IXI", "ZZZ"])
    features = np.linspace(0, 3, rows)[:, None][:, :has_input]

    def forward():
        return case.qnn({"kind": "aer", **keys}, shots=50, seed=0).forward(features, [])

    in_one_run, experiments, run = forward(), [], runner.AerRunner._execute

    def counting(*arguments):
        results = run(*arguments)
        experiments.append(len(results))
        return results

    monkeypatch.setattr(runner.AerRunner, "_execute", counting)
    monkeypatch.setattr(runner, "_FEWEST_STACKED_ROWS", 1)
    monkeypatch.setattr(runner, "_EXPERIMENTS_PER_RUN", 5)
    np.testing.assert_array_equal(forward(), in_one_run)
    assert max(experiments) == 5
    assert len(experiments) == -(-2 * rows // most_rows)  # The terms take two bases.
