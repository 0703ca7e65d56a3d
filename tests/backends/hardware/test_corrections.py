"""What each correction undoes, and how the hardware path meets faults that no calibration lists."""

from dataclasses import replace

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error

from qiskit_qnn import QNN
from qiskit_qnn.backends.hardware.chip import with_qubits
from qiskit_qnn.backends.protocol import Group, Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import TooWideError
from qiskit_qnn.runs.run import Run
from tests.backends.hardware.support import exact, fez, layered, line, packed, random_angles

PROGRAM = layered(3)


def error_of(sampler, rows=12, shots=20_000):
    angles = random_angles(PROGRAM, rows)
    samples = sampler.sample(angles, [Group(rows, shots)], np.random.default_rng(0))
    return np.sqrt(np.mean((samples.means - exact(PROGRAM, angles)) ** 2))


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({}, 0.7 * 0.8),
        ({"readout_correction": True, "gate_correction": False}, 0.7),
        ({"readout_correction": True, "gate_correction": False, "zne": [1, 3]}, 0.8785),
        ({"readout_correction": True}, 1.0),
        ({"gate_correction": True}, 1.0),
    ],
    ids=str,
)
def test_a_simulator_object_is_corrected_only_as_asked(keys, kept):
    noise = NoiseModel(["rz", "sx", "x", "cz"])
    noise.add_all_qubit_quantum_error(depolarizing_error(0.3, 2), "cz")
    noise.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]))
    circuit, x = QuantumCircuit(2), Parameter("x")
    circuit.ry(x, [0, 1])
    circuit.cz(0, 1)
    circuit.ry(0.3, 0)
    simulator = AerSimulator(noise_model=noise)
    backend = {"kind": "provider", "device": simulator, **keys} if keys else simulator
    noisy, ideal = (
        QNN(circuit=circuit, input_params=[x], observables="IZ", backend=b, shots=20_000, seed=0)
        for b in (backend, "exact")
    )
    # The calibration's 1,000 shots leave about 0.02.
    assert noisy.forward([0.4], None) == pytest.approx(kept * ideal.forward([0.4], None), abs=0.06)


@pytest.mark.parametrize("limits", [{}, {"max_executions": 1500, "max_shots": 300}])
def test_readout_alone_is_calibrated_in_the_same_jobs_and_by_no_entangler(limits):
    alone, both = (
        packed(PROGRAM, line(7), (0.03, 0.2), limits, gate_correction=on) for on in (False, True)
    )
    assert alone.estimate([[Group(4, 3000)]]) == both.estimate([[Group(4, 3000)]])
    error_of(alone, 4, 3000)
    memory = alone.remember()
    ones = memory["calibration_ones"].sum(axis=0) / memory["calibration_shots"].sum()
    np.testing.assert_allclose(ones.mean(axis=(1, 2)), [0.03, 0.8], atol=0.02)
    assert alone.device.jobs[-1].circuit.num_nonlocal_gates() == 0


def test_only_the_listed_qubits_are_used():
    allowed = [*range(20, 27), *range(140, 144)]
    for program in (PROGRAM, layered(4, "ring", entangler="cx")):
        sampler = packed(program, fez(), qubits=np.array(allowed))
        assert {q for _, on in with_qubits(sampler.circuit) for q in on} <= set(allowed)
    with pytest.raises(TooWideError, match="'qubits' allows have at most 2"):
        packed(PROGRAM, fez(), qubits=[0, 1, 9])


class Stuck:
    """Wraps a simulator, so that one physical qubit reads 0 with this chance, whatever it holds."""

    def __init__(self, simulator, qubit, chance):
        self.simulator, self.qubit, self.chance = simulator, qubit, chance

    def run(self, job, rng):
        bits = self.simulator.run(job, rng)
        for step, on in with_qubits(job.circuit):
            if step.name == "measure" and on == (self.qubit,):
                bit = job.circuit.find_bit(step.clbits[0]).index
                bits[..., bit] &= rng.random(bits.shape[:2]) >= self.chance
        return bits


def with_stuck_qubit(width, chance):
    sampler = packed(PROGRAM, line(width, np.linspace(0.01, 0.02, width)), max_copies=1)
    sampler.device.simulator = Stuck(sampler.device.simulator, 1, chance)
    return sampler


def test_a_lone_tile_leaves_a_bad_qubit_at_no_cost_and_a_resumed_run_stays_away(caplog):
    sampler, resumed = with_stuck_qubit(7, 1.0), with_stuck_qubit(7, 1.0)
    calls = [[Group(12, 20_000)]] * 2
    later_shots = sampler.estimate(calls).shots - sampler.estimate(calls[:1]).shots
    assert error_of(sampler) > 0.2
    assert "can leave out qubit 1" in caplog.text
    assert "qubit 1 read far worse" in caplog.text
    resumed.recall(sampler.remember())
    for each in (sampler, resumed):
        assert each.estimate(calls[:1]).shots == later_shots
        assert error_of(each) < 0.02
    assert sampler.tiles == resumed.tiles
    assert 1 not in sampler.tiles[0]
    record = sampler.provenance()["device"]
    assert 1 not in record["qubits"][0] and 1 in record["earlier_qubits"][0][0]


def test_a_very_bad_qubit_that_cannot_be_left_is_corrected():
    sampler = with_stuck_qubit(3, 0.85)
    assert error_of(sampler) < 0.06
    assert sorted(sampler.tiles[0]) == [0, 1, 2]


class Detuned:
    """Wraps a simulator, with an error of phase on the first tile that calibration can't see."""

    def __init__(self, simulator, n_values):
        self.simulator, self.n_values = simulator, n_values

    def run(self, job, rng):
        values = job.values.copy()
        own = values[:, : self.n_values]
        own += 0.6 * (np.abs(np.sin(own)) > 1e-9)
        return self.simulator.run(replace(job, values=values), rng)


def test_a_tile_that_disagrees_with_the_others_counts_for_less():
    sampler = packed(PROGRAM, line(23))
    sampler.device.simulator = Detuned(sampler.device.simulator, sampler._template.n_values)
    # Shot noise is 0.013. An even mean over the six tiles would be off by 0.07.
    assert error_of(sampler, rows=40, shots=4096) < 0.03


@pytest.mark.slow
def test_grouped_shifts_agree_with_single_ones_under_crosstalk():
    entry = {"kind": "native", "sampling": True, "device": "fake_fez", "max_copies": 1}
    backend, program = resolve_backend(entry), layered(6)
    program = replace(program, trainable=tuple(range(program.n_slots)))
    angles, request = random_angles(program, 2), Request(2, 2, 20_000, 0)
    grouped, single = (
        backend.compile(replace(program, groups_shifts=groups), Run())
        .evaluate(angles, request, np.random.default_rng(0))
        .pullback(np.ones((2, 6)))
        for groups in (True, False)
    )
    assert np.std(grouped - single) < 0.05 * np.std(single)
