import numpy as np
import pytest
from qiskit.quantum_info import Statevector

from qiskit_qnn.backends.hardware.template import DeviceTemplate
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
    template, (circuit, _) = DeviceTemplate(program), program.to_circuit()
    # Multiples of π/2 reach the poles, where Euler angles are not unique.
    poles = rng.integers(-4, 5, (2, program.n_slots)) * np.pi / 2
    angles = np.vstack([random_angles(program, 2, seed), poles])
    for row, values in zip(angles, template.values(angles), strict=True):
        expected = Statevector(circuit.assign_parameters(row)).probabilities(template.measured)
        np.testing.assert_allclose(outcome_chances(template, values), expected, atol=1e-10)
        assert np.abs(values).max() <= np.pi
    assert outcome_chances(template, template.prepared[0])[0] == pytest.approx(1)
    assert outcome_chances(template, template.prepared[1])[-1] == pytest.approx(1)


def test_a_layer_takes_two_pulses_and_at_most_two_values_a_qubit():
    template = DeviceTemplate(layered(4, layers=2))
    assert template.circuit.count_ops() == {"sx": 16, "rz": 12, "cz": 3, "measure": 4}
    assert template.n_values == 12
