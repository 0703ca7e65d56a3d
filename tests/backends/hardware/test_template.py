from dataclasses import replace

import numpy as np
import pytest
from qiskit.quantum_info import Statevector

from qiskit_qnn.backends.hardware.template import DeviceTemplate
from qiskit_qnn.circuits.program import Barrier, Delay, Entangler, Fixed, Program, Rotation
from tests.backends.hardware.support import layered, random_angles, random_program


def outcome_chances(template, values):
    circuit = template.circuit
    wires = [circuit.find_bit(i.qubits[0]).index for i in circuit.data if i.name == "measure"]
    bound = circuit.remove_final_measurements(inplace=False).assign_parameters(values)
    return Statevector(bound).probabilities(wires)


@pytest.mark.parametrize("seed", range(40))
def test_folding_keeps_the_outcomes_and_can_prepare_both_states(seed):
    rng = np.random.default_rng(seed)
    program = random_program(rng, int(rng.integers(2, 5)), int(rng.integers(0, 40)))
    assert_keeps_outcomes_and_prepares_both_states(program, rng, seed)


@pytest.mark.parametrize("seed", range(40))
def test_so_it_does_with_single_pulses_between_barriers(seed):
    rng = np.random.default_rng(seed)
    program, written = random_program(rng, 3, int(rng.integers(1, 16))), []
    for gate in program.gates:
        written.append(gate)
        for qubit in rng.integers(3, size=rng.integers(5)).tolist():
            theta = rng.choice([0.5, 0.5, 1, -0.5]) * np.pi
            pause = Barrier((0, 1, 2)) if rng.random() < 0.8 else Delay(qubit, 8, "dt")
            written += [Fixed(qubit, theta, *rng.uniform(0, 6, 2)), pause]
    gates = tuple(step for step in written if not isinstance(step, Barrier | Delay))
    program = replace(program, gates=gates, written=tuple(written))
    assert_keeps_outcomes_and_prepares_both_states(program, rng, seed)


def test_a_run_takes_one_pulse_unless_it_is_the_last_before_an_entangler_or_a_delay():
    x, sx, barrier = Fixed(0, np.pi, 0, np.pi), Fixed(0, np.pi / 2, 0, 0), Barrier((0, 1))

    def pulses(*steps):
        gates = tuple(step for step in steps if not isinstance(step, Barrier | Delay))
        counts = DeviceTemplate(Program(2, gates, ("ZI",), written=steps)).circuit.count_ops()
        return counts.get("x", 0), counts["sx"] - 2  # The measured qubit always ends in two.

    assert pulses(x, barrier, x, barrier, x, barrier) == (3, 0)
    assert pulses(sx, barrier, Rotation("z", 0, 0), sx, barrier) == (0, 2)
    assert pulses(sx, sx, barrier) == (1, 0)
    assert pulses(Rotation("x", 0, 0), barrier) == (0, 2)
    assert pulses(x, barrier, x, barrier, Entangler("cz", 0, 1)) == (1, 2)
    assert pulses(x, barrier, Delay(0, 8, "dt")) == (0, 2)


def assert_keeps_outcomes_and_prepares_both_states(program, rng, seed):
    template, (circuit, _) = DeviceTemplate(program), program.to_circuit()
    # Multiples of π/2 reach the poles, where Euler angles are not unique.
    poles = rng.integers(-4, 5, (2, program.n_slots)) * np.pi / 2
    angles = np.vstack([random_angles(program, 2, seed), poles])
    for row, values in zip(angles, template.values(angles), strict=True):
        expected = Statevector(circuit.assign_parameters(row)).probabilities(template.measured)
        np.testing.assert_allclose(outcome_chances(template, values), expected, atol=1e-10)
        assert np.abs(values).max() <= np.pi
    assert np.abs(template.prepared).max() <= np.pi
    assert outcome_chances(template, template.prepared[0])[0] == pytest.approx(1)
    assert outcome_chances(template, template.prepared[1])[-1] == pytest.approx(1)


def test_a_layer_takes_two_pulses_and_at_most_two_values_a_qubit():
    template = DeviceTemplate(layered(4, layers=2))
    assert template.circuit.count_ops() == {"sx": 16, "rz": 12, "cz": 3, "measure": 4}
    assert template.n_values == 12
