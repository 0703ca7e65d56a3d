import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Operator

from qiskit_qnn.backends.hardware.packing import fold, weights_at_zero
from qiskit_qnn.backends.protocol import Group, Request
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.runs.run import Run
from tests.backends.hardware.support import exact, layered, line, packed, random_angles


@pytest.mark.parametrize(("factor", "reached"), [(1, 1), (1.4, 1.5), (2, 2), (3, 3), (5.1, 5)])
def test_folding_adds_gates_and_changes_nothing(factor, reached):
    circuit = QuantumCircuit(2)
    for gate in (circuit.cx, circuit.cz) * 2:
        circuit.ry(0.3, [0, 1])
        gate(0, 1)
    folded, own = fold(circuit, factor)
    assert own == reached == (folded.count_ops()["cx"] + folded.count_ops()["cz"]) / 4
    assert Operator(folded) == Operator(circuit)


def test_the_weights_are_those_of_a_fitted_line():
    factors, values = [1, 1.5, 4], [0.9, 0.7, 0.6]
    assert weights_at_zero(factors) @ values == pytest.approx(np.polyfit(factors, values, 1)[1])


@pytest.mark.parametrize("limits", [{}, {"max_executions": 30_000}])
def test_each_row_gets_its_own_answer_with_readout_corrected_at_every_factor(limits):
    program = layered(2)
    sampler = packed(program, line(8), (0.03, 0.12), limits, zne=[1, 3, 5])
    angles, groups = random_angles(program, 8), [Group(2, 9000), Group(6, 9000, True)]
    planned = sampler.estimate([groups])
    means, usage, *_ = sampler.sample(angles, groups, np.random.default_rng(0))
    # Shot noise is 0.015 after extrapolation, and calibration adds about as much.
    np.testing.assert_allclose(means, exact(program, angles), atol=0.07)
    assert planned == usage
    assert usage.shots == sum(len(job.values) * job.shots for job in sampler.device.jobs)
    assert (usage.jobs == 1) == (not limits)


def test_a_circuit_with_nothing_to_fold_costs_no_more_and_close_factors_are_refused():
    calls = [[Group(4, 64)]]
    plain, folded = (packed(layered(2, "none"), line(4), zne=zne) for zne in (None, [3, 5]))
    assert plain.estimate(calls) == folded.estimate(calls)
    with pytest.raises(ConfigError, match="too few two-qubit gates"):
        packed(layered(2), line(4), zne=[1, 1.2])


@pytest.mark.parametrize("corrects", [True, False])
def test_extrapolation_cuts_the_error_on_the_rehearsal(corrects):
    program = layered(3, layers=7)
    angles, request = random_angles(program, 12), Request(12, 0, 0, 60_000)

    def error(**keys):
        entry = {"kind": "aer", "device": "fake_manila", "noise": "calibration", **keys}
        entry["readout_correction"] = corrects
        evaluator = resolve_backend(entry).compile(program, Run())
        values = evaluator.evaluate(angles, request, np.random.default_rng(0)).values
        return np.sqrt(np.mean((values - exact(program, angles)) ** 2))

    assert error(zne=[1, 3, 5]) < 0.8 * error()
