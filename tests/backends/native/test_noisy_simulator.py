"""Each way of drawing noisy shots, against Aer's density matrix."""

import _thread
import threading

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Kraus, SuperOp, random_quantum_channel, random_unitary
from qiskit_aer import AerSimulator
from qiskit_aer.noise import amplitude_damping_error, depolarizing_error, thermal_relaxation_error
from scipy import stats

from qiskit_qnn.backends.native.noisy.simulator import NoisySimulator
from qiskit_qnn.backends.native.noisy.tape import Method
from qiskit_qnn.backends.noise import NoisyCircuit, QubitReadout
from qiskit_qnn.circuits.program import Channel, Entangler, Fixed, Rotation

FALSE_ALARM = 1e-6
SLOTS = 5


def random_channel(rng, width):
    size, seed, rate = 2**width, int(rng.integers(2**31)), rng.uniform(0, 0.3)
    relaxation = SuperOp(thermal_relaxation_error(1, rng.uniform(0.5, 2), rate))
    damping = SuperOp(amplitude_damping_error(rate, rng.choice([0, 0.2])))
    coherent = SuperOp(random_unitary(size, seed))
    anything = SuperOp(random_quantum_channel(size, rank=int(rng.integers(1, 4)), seed=seed))
    kinds = [
        SuperOp(depolarizing_error(rate, width)),
        relaxation if width == 1 else relaxation.tensor(damping),
        damping if width == 1 else damping.tensor(damping),
        coherent,
        coherent.compose(SuperOp(depolarizing_error(rate, width))),
        (1 - rate) * SuperOp(np.eye(size**2)) + rate * anything,
        anything,
    ]
    return kinds[rng.integers(len(kinds))].data


def random_circuit(rng, n_qubits, length=30):
    steps = []
    for kind in rng.choice(6, length, p=[0.3, 0.1, 0.25, 0.2, 0.13, 0.02]).tolist():
        a, b, c = rng.permutation(n_qubits)[:3].tolist()
        if kind == 0:
            steps.append(Rotation("xyz"[rng.integers(3)], a, int(rng.integers(SLOTS))))
        elif kind == 1:
            steps.append(Fixed(a, *rng.uniform(-3, 3, 3)))
        elif kind == 2:
            steps.append(Entangler(["cx", "cz"][rng.integers(2)], a, b))
        else:
            steps.append(Channel((a, b, c)[: kind - 2], _channel_on(rng, kind - 2)))
    read = rng.permutation(n_qubits)[: rng.integers(2, n_qubits + 1)].tolist()
    readouts = {q: QubitReadout(bit, tuple(rng.uniform(0, 0.1, 2))) for bit, q in enumerate(read)}
    return NoisyCircuit(tuple(steps), readouts)


def _channel_on(rng, width):
    return SuperOp(depolarizing_error(0.2, 3)).data if width == 3 else random_channel(rng, width)


def chances_by_aer(noisy, n_qubits, angles):
    circuit = QuantumCircuit(n_qubits)
    for step in noisy.steps:
        if isinstance(step, Rotation):
            getattr(circuit, f"r{step.axis}")(angles[step.slot], step.qubit)
        elif isinstance(step, Fixed):
            circuit.u(step.theta, step.phi, step.lam, step.qubit)
        elif isinstance(step, Entangler):
            getattr(circuit, step.name)(step.control, step.target)
        else:
            circuit.append(Kraus(SuperOp(step.superop)), step.qubits)
    circuit.save_probabilities(list(noisy.readouts))
    result = AerSimulator(method="density_matrix").run(circuit, shots=1).result()
    confusion = np.ones((1, 1))
    for readout in noisy.readouts.values():
        up, down = readout.misreads
        confusion = np.kron([[1 - up, down], [up, 1 - down]], confusion)
    return confusion @ result.data()["probabilities"]


def assert_outcomes_follow(bits, chances):
    """A χ² test of joint outcomes, with the rare ones pooled."""
    outcomes = (bits @ 2 ** np.arange(bits.shape[-1])).ravel()
    counts, expected = np.bincount(outcomes, minlength=len(chances)), chances * len(outcomes)
    is_rare = expected < 20
    excess = abs(counts[is_rare].sum() - expected[is_rare].sum())
    assert excess <= 6 * np.sqrt(expected[is_rare].sum() + 1)
    statistic = ((counts - expected)[~is_rare] ** 2 / expected[~is_rare]).sum()
    assert stats.chi2.sf(statistic, (~is_rare).sum()) > FALSE_ALARM


@pytest.mark.parametrize("seed", range(12))
def test_every_method_draws_the_outcomes_of_aers_density_matrix(seed):
    rng = np.random.default_rng(seed)
    n_qubits = int(rng.integers(3, 6))
    noisy, angles = random_circuit(rng, n_qubits), rng.uniform(-7, 7, (3, SLOTS))
    chances = [chances_by_aer(noisy, n_qubits, row) for row in angles]
    simulator = NoisySimulator(noisy, len(noisy.readouts))
    for method in Method:
        # Unlike rows lie side by side, and 3 divides neither the lanes nor a block of rows.
        bits = simulator.sample(np.tile(angles, (35, 1)), 201, rng, method)
        for row, expected in enumerate(chances):
            assert_outcomes_follow(bits[row::3], expected)


def chain(n_qubits, layers, rate=0.01):
    noise, steps = SuperOp(depolarizing_error(rate, 2)).data, []
    for _ in range(layers):
        steps += [Rotation("y", q, q % SLOTS) for q in range(n_qubits)]
        for q in range(n_qubits - 1):
            steps += [Entangler("cx", q, q + 1), Channel((q, q + 1), noise)]
    return NoisyCircuit(tuple(steps), {q: QubitReadout(q, (0.01, 0.02)) for q in range(n_qubits)})


@pytest.mark.parametrize("method", Method)
def test_shots_and_rows_are_independent(method):
    simulator = NoisySimulator(chain(2, 2, rate=0.3), 2)
    bits = simulator.sample(np.ones((20_000, SLOTS)), 3, np.random.default_rng(0), method)
    streams = np.hstack([bits[::2, :, 0], bits[1::2, :, 0]]).T
    assert np.abs(np.triu(np.corrcoef(streams), 1)).max() < stats.norm.isf(FALSE_ALARM) / 100


@pytest.mark.parametrize("method", Method)
def test_a_seed_gives_the_same_shots_on_any_number_of_threads(method, monkeypatch):
    monkeypatch.setattr("qiskit_qnn.backends.native.noisy.simulator._CYCLES_PER_THREAD", 1)
    angles = np.random.default_rng(0).uniform(-3, 3, (101, SLOTS))
    first, *others = (
        NoisySimulator(chain(4, 2, 0.1), 4, n).sample(angles, 9, np.random.default_rng(1), method)
        for n in (1, 2, 7)
    )
    np.testing.assert_array_equal(others, [first, first])


def test_a_wide_chain_holds_few_qubits_and_keeps_their_correlations():
    simulator = NoisySimulator(chain(200, 2), 200)
    assert simulator.width == 3
    angles = np.random.default_rng(0).uniform(-3, 3, SLOTS)
    bits = simulator.sample(angles[None], 10_000, np.random.default_rng(0))
    # The first four qubits of two layers see only the first six.
    start = chain(6, 2)
    start = NoisyCircuit(start.steps, {q: start.readouts[q] for q in range(4)})
    assert_outcomes_follow(bits[:, :, :4], chances_by_aer(start, 6, angles))


def test_the_method_follows_the_shots():
    simulator = NoisySimulator(chain(5, 3), 5)
    methods = [simulator.methods(shots) for shots in (1, 64, 10**6)]
    assert methods == [[Method.STREAMED], [Method.SHARED], [Method.DENSITY]]


def test_ctrl_c_ends_a_call_that_would_take_hours():
    simulator = NoisySimulator(chain(16, 16, rate=0.5), 16)
    NoisySimulator(chain(2, 1), 2).sample(np.ones((1, SLOTS)), 1, np.random.default_rng(0))
    threads = threading.active_count()
    (timer := threading.Timer(0.2, _thread.interrupt_main)).start()
    with pytest.raises(KeyboardInterrupt):
        simulator.sample(np.ones((2, SLOTS)), 100_000, np.random.default_rng(0))
    timer.join()
    assert threading.active_count() <= threads
