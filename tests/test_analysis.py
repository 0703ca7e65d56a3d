"""The analyses, on cases with known values and against Statevector.

Tolerances on sampled figures are about four standard errors.
"""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.quantum_info import SparsePauliOp, Statevector, partial_trace
from qiskit.transpiler import CouplingMap
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qiskit_qnn import QNN, ProbabilityQNN, QNNClassifier, QNNRegressor
from qiskit_qnn.analysis import entangling_capability, expressibility, gradient_variance
from qiskit_qnn.analysis.ensemble import ensemble_of
from qiskit_qnn.analysis.states import entanglements, fidelities
from qiskit_qnn.errors import ConfigError

ANALYSES = [entangling_capability, expressibility, gradient_variance]


def turns(n_qubits):
    return real_amplitudes(n_qubits, reps=0)


def one_qubit(axes):
    circuit = QuantumCircuit(1)
    circuit.h(0)
    for axis, angle in zip(axes, ParameterVector("t", len(axes)), strict=True):
        getattr(circuit, f"r{axis}")(angle, 0)
    return circuit


def ghz(n_qubits):
    circuit = QuantumCircuit(n_qubits)
    circuit.h(0)
    circuit.cx(range(n_qubits - 1), range(1, n_qubits))
    return circuit


@pytest.fixture(scope="module")
def model():
    X = np.random.default_rng(0).normal(size=(20, 2))
    settings = {"n_qubits": 2, "n_layers": 2, "alpha": 0.1, "initial_slopes": 1.0, "max_steps": 1}
    return make_pipeline(StandardScaler(), QNNClassifier(**settings, backend="exact")).fit(
        X, X[:, 0] > 0
    )


def test_fidelities_and_entanglements_are_those_of_statevectors():
    circuit, (a, b, c) = efficient_su2(3, reps=1), ParameterVector("u", 3)
    circuit.u(0.3, 1.1, -0.7, 0)
    circuit.crx(a * b, 0, 2)
    circuit.rzz(c, 1, 2)
    circuit.t(1)
    draws = 2 * np.pi * np.random.default_rng(5).random((2, 6, circuit.num_parameters))
    first, second = ([Statevector(circuit.assign_parameters(row)) for row in d] for d in draws)
    overlaps = [abs(one.inner(other)) ** 2 for one, other in zip(first, second, strict=True)]
    assert_allclose(fidelities(ensemble_of(circuit), 6, 5), overlaps, atol=1e-12)
    others = [1, 2], [0, 2], [0, 1]
    purities = [[partial_trace(state, rest).purity().real for rest in others] for state in first]
    expected = 2 * (1 - np.mean(purities, axis=1))
    assert_allclose(entanglements(ensemble_of(circuit), 6, 5), expected, atol=1e-12)


@pytest.mark.parametrize("n_qubits", [1, 2, 4, 10, 30])
def test_an_idle_circuit_is_the_least_expressive(n_qubits):
    value = expressibility(QuantumCircuit(n_qubits), samples=10)
    assert type(value) is float
    assert value == pytest.approx((2**n_qubits - 1) * np.log(75))


def test_one_qubit_circuits_grow_more_expressive():
    # On a great circle, F = cos²(t/2) has the arcsine distribution. Haar's is uniform.
    shares = np.diff(2 / np.pi * np.arcsin(np.sqrt(np.linspace(0, 1, 76))))
    values = [expressibility(one_qubit(a), samples=50_000, random_state=0) for a in ("z", "zx")]
    assert values[0] == pytest.approx(shares @ np.log(75 * shares), abs=0.012)

    z, x = np.random.default_rng(1).uniform(0, 2 * np.pi, (2, 2, 10**6))
    bloch = np.array([np.cos(z), np.sin(z) * np.cos(x), np.sin(z) * np.sin(x)])
    shares = np.histogram((1 + (bloch[:, 0] * bloch[:, 1]).sum(0)) / 2, 75, (0, 1))[0] / 10**6
    assert values[1] == pytest.approx(shares @ np.log(75 * shares), abs=0.004)


@pytest.mark.parametrize("n_qubits", [2, 4])
def test_a_deep_circuit_looks_haar_random(n_qubits):
    deep, size = efficient_su2(n_qubits, reps=12), 2**n_qubits
    assert 0 <= expressibility(deep, random_state=0) < 0.015
    haar = (size - 2) / (size + 1)
    assert entangling_capability(deep, samples=4000, random_state=0) == pytest.approx(
        haar, abs=0.02
    )


def test_states_of_known_entanglement():
    w_state, half = QuantumCircuit(3), QuantumCircuit(4).compose(ghz(2), [0, 2])
    w_state.prepare_state(np.array([0, 1, 1, 0, 1, 0, 0, 0]) / 3**0.5)
    cases = [(turns(1), 0), (turns(40), 0), (ghz(2), 1), (ghz(5), 1), (half, 0.5), (w_state, 8 / 9)]
    for circuit, expected in cases:
        assert entangling_capability(circuit, samples=4) == pytest.approx(expected, abs=1e-9)


def test_one_rotations_gradient_has_a_variance_of_a_half():
    value = gradient_variance(turns(1), samples=20_000, random_state=0)
    assert type(value) is float
    assert value == pytest.approx(0.5, abs=0.01)


def test_a_global_parity_halves_with_each_qubit_and_a_local_one_does_not():
    keywords = {"widths": range(1, 6), "samples": 20_000, "random_state": 0}
    by_width = gradient_variance(turns, **keywords)
    assert by_width.index.tolist() == [1, 2, 3, 4, 5]
    assert_allclose(by_width, 0.5**by_width.index, rtol=0.08)
    assert_allclose(
        gradient_variance(turns, observable="local", parameter=0, **keywords), 0.5, 0.02
    )

    del keywords["widths"]
    listed = gradient_variance([turns(n) for n in range(1, 6)], **keywords)
    pd.testing.assert_series_equal(listed, by_width)


def test_the_choice_of_observable_and_parameter():
    def variance(**keywords):
        return gradient_variance(turns(2), samples=50, random_state=0, **keywords)

    first = variance(observable="local", parameter=0)
    assert variance(observable="IZ", parameter="θ[0]") == first
    assert variance(observable="IZ", parameter=-1) == 0
    assert variance(observable=SparsePauliOp("IZ", 2)) == pytest.approx(4 * first / 2)
    assert variance(observable=["IZ", "ZI"], parameter=0) == pytest.approx(first / 2)
    assert variance(observable=lambda n: "Z" * n) == variance(observable="global") == variance()


def test_a_network_is_differentiated_by_its_weights_and_for_its_outputs():
    circuit = turns(2)
    parts = {"input_params": circuit.parameters[:1], "weight_params": circuit.parameters[1:]}
    keywords = {"samples": 50, "random_state": 0}
    expected = gradient_variance(circuit, observable="ZI", parameter=1, **keywords)
    qnn = QNN(circuit=circuit, observables="ZI", **parts)
    bit = ProbabilityQNN(circuit=circuit, interpret=lambda k: k >> 1, output_shape=2, **parts)
    assert gradient_variance(qnn, **keywords) == pytest.approx(expected)
    assert gradient_variance(bit, **keywords) == pytest.approx(expected / 4)


@pytest.mark.parametrize("analysis", ANALYSES)
def test_measuring_and_transpiling_change_nothing(analysis):
    circuit = real_amplitudes(3, reps=1)
    chip = {"coupling_map": CouplingMap.from_line(6), "basis_gates": ["rz", "sx", "cz"]}
    placed = transpile(circuit.measure_all(inplace=False), initial_layout=[4, 2, 3], **chip)
    keywords = {"samples": 100, "random_state": 0}
    assert analysis(placed, **keywords) == pytest.approx(analysis(circuit, **keywords))


@pytest.mark.parametrize("analysis", ANALYSES)
def test_a_model_is_analysed_without_its_backend(analysis, model):
    value = analysis(model, samples=200, random_state=0)
    assert 0 < value < 1
    on_device = copy.copy(model[-1]).set_params(backend="no such backend")
    assert analysis(on_device, samples=200, random_state=0) == value
    assert analysis(model, samples=200, random_state=1) != value
    with pytest.raises(NotFittedError):
        analysis(QNNClassifier())


def test_a_model_against_width(model):
    keywords = {"samples": 2000, "random_state": 0, "observable": "global"}
    fitted = gradient_variance(model, widths=[2, 6], **keywords)
    assert fitted[2] == pytest.approx(gradient_variance(model, **keywords), rel=0.25)
    assert fitted[6] < fitted[2] / 4
    for unfitted in (QNNClassifier(backend="ibm"), QNNRegressor(encoding="angle", n_layers=1)):
        assert gradient_variance(unfitted, widths=[2, 5], **keywords).is_monotonic_decreasing
        assert not hasattr(unfitted, "weights_")


def test_class_weights_do_not_change_a_model_against_width():
    plain, weighted = (
        gradient_variance(QNNClassifier(class_weight=given), widths=[2], samples=9, random_state=0)
        for given in (None, {"rare": 5.0})
    )
    assert weighted[2] == plain[2]


@pytest.mark.parametrize(
    "settings", [{"encoding": "amplitude"}, {"encoding": "angle", "head": "bitstrings"}], ids=str
)
def test_other_kinds_of_model(settings):
    X, keywords = np.random.default_rng(0).normal(size=(12, 3)), {"samples": 300, "random_state": 0}
    fitted = QNNClassifier(**settings, n_layers=2, alpha=0.1, max_steps=1).fit(X, np.arange(12) % 3)
    assert all(0 < analysis(fitted, **keywords) < 1 for analysis in ANALYSES)
    assert gradient_variance(fitted, widths=[2, 5], **keywords).is_monotonic_decreasing


@pytest.mark.parametrize(
    ("subject", "keywords", "words"),
    [
        (turns(2), {"samples": 1}, "samples"),
        (turns(2), {"widths": [2]}, "fixed width"),
        (turns(2), {"parameter": 2}, "parameter"),
        (turns, {}, "needs widths"),
        (turns, {"widths": 3}, "widths must"),
        (ghz(2), {}, "no weights"),
        ("circuit", {}, "not str"),
        (QNNClassifier(ansatz=turns(2)), {"widths": [2, 3]}, "fixed width"),
        (QNNClassifier(observables="ZZ"), {"widths": [2, 3]}, "observables have a fixed width"),
    ],
)
def test_bad_input_is_named(subject, keywords, words):
    with pytest.raises(ConfigError, match=words):
        gradient_variance(subject, **keywords)
