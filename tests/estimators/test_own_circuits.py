"""A user's circuits are taken as they are written."""

import numpy as np
import pytest
from qiskit import qasm3, transpile
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Operator, Statevector
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qiskit_qnn import QNNClassifier, QNNRegressor, load
from qiskit_qnn.errors import CircuitError, ConfigError, DataError

SHORT = {"backend": "exact", "max_steps": 2, "random_state": 0, "alpha": 0.0}
X = np.random.default_rng(0).uniform(-2, 2, (12, 12))
Y = np.arange(12) % 2


def fitted(n_features=2, **keywords):
    return QNNClassifier(**SHORT | {"feature_range": None} | keywords).fit(X[:, :n_features], Y)


def assert_is_the_circuit(model, *parts):
    """For the first row. Each part is a bound circuit, or a function of the weights to one."""
    expected = QuantumCircuit(model.n_qubits_)
    for part in parts:
        expected.compose(part, inplace=True)
    assert Operator(model.bound_circuit(X[0, : model.n_features_in_])).equiv(expected)


@pytest.mark.parametrize("is_the_same_object", [True, False])
def test_an_ansatz_uploads_the_features_again_in_every_layer(is_the_same_object):
    encoding, turns = zz_feature_map(2), real_amplitudes(2, reps=1)
    again = encoding if is_the_same_object else zz_feature_map(2)
    model = fitted(encoding=encoding, ansatz=turns.compose(again), n_layers=2)
    assert model.n_weights_.circuit == 8
    upload, weights = encoding.assign_parameters(X[0, :2]), model.weights_[0]
    first, second = turns.assign_parameters(weights[:4]), turns.assign_parameters(weights[4:8])
    assert_is_the_circuit(model, upload, first, upload, second, upload)


def test_a_vector_longer_than_a_row_holds_weights_whatever_its_name():
    ansatz = real_amplitudes(2, reps=1, parameter_prefix="x")
    assert fitted(encoding=zz_feature_map(2), ansatz=ansatz).n_weights_.circuit == 4


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_encodings_weights_come_first_and_are_tied_by_object(is_tied):
    features, turns = z_feature_map(2), real_amplitudes(2, reps=1)
    ansatz = turns if is_tied else real_amplitudes(2, reps=1)
    encoding, backwards = turns.compose(features), features.parameters[::-1]
    model = fitted(encoding=encoding, ansatz=ansatz, input_params=backwards)
    assert model.n_weights_.circuit == (4 if is_tied else 8)
    weights = model.weights_[0, : model.n_weights_.circuit]
    first, last = turns.assign_parameters(weights[:4]), turns.assign_parameters(weights[-4:])
    assert_is_the_circuit(model, first, features.assign_parameters(X[0, 1::-1]), last)
    model.save("m.qnn")
    assert load("m.qnn").set_params(warm_start=True).fit(X[:, :2], Y).n_iter_ == 4


def test_without_an_ansatz_the_encoding_is_each_layer():
    x, w, layer = Parameter("feature"), Parameter("slope"), QuantumCircuit(1)
    layer.ry(w * x, 0)
    layer.t(0)
    keywords = {"encoding": layer, "ansatz": None, "input_params": [x]}
    assert fitted(1, **keywords).n_weights_ == (1, 4)
    model = fitted(1, n_layers=3, **keywords)
    bound = [layer.assign_parameters({x: X[0, 0], w: slope}) for slope in model.weights_[0, :3]]
    assert_is_the_circuit(model, *bound)


def test_an_encoding_without_weights_trains_only_the_head():
    assert fitted(encoding=zz_feature_map(2), ansatz=None).n_weights_ == (0, 6)


@pytest.mark.parametrize("form", ["x0", "from 1", "qasm"])
def test_columns_go_by_the_numbers_in_the_names(form):
    names = {"x0": [Parameter(f"x{j}") for j in range(12)], "qasm": ParameterVector("x", 12)}
    encoding = QuantumCircuit(1)
    for j, x in enumerate(names.get(form) or [Parameter(f"in_{j}") for j in range(1, 13)]):
        (encoding.rx if j % 2 else encoding.ry)(x, 0)
    if form == "qasm":
        encoding = qasm3.loads(qasm3.dumps(encoding))
    bound = fitted(12, encoding=encoding, ansatz=None).bound_circuit(X[0])
    assert [gate.params[0] for gate in bound.data] == X[0].tolist()


def test_a_sine_is_fitted_exactly_when_features_are_left_alone():
    encoding, ansatz = QuantumCircuit(1), QuantumCircuit(1)
    encoding.ry(Parameter("x"), 0)
    ansatz.ry(Parameter("w"), 0)
    x = np.linspace(-np.pi, np.pi, 60)
    model = QNNRegressor(encoding=encoding, ansatz=ansatz, feature_range=None, backend="exact")
    assert model.fit(x[:, None], np.sin(x)).score(x[:, None], np.sin(x)) > 0.999


@pytest.mark.parametrize("encoding", ["reuploading", "angle"])
def test_no_encoding_scales_without_a_range(encoding):
    model = fitted(encoding=encoding, n_layers=1)
    np.testing.assert_array_equal(model.scaler_.transform(100 * X[:, :2]), 100 * X[:, :2])


@pytest.mark.parametrize(
    ("n_features", "keywords", "n_qubits"),
    [
        (1, {"encoding": "amplitude"}, 1),
        (5, {"encoding": "amplitude"}, 3),
        (3, {"encoding": "amplitude", "n_qubits": 3}, 3),
        (4, {"encoding": raw_feature_vector(4)}, 2),
    ],
)
def test_the_state_is_the_row_padded_and_normalised(n_features, keywords, n_qubits):
    model, row = (
        fitted(n_features, ansatz=None, feature_range=(0, 1), **keywords),
        X[0, :n_features],
    )
    expected = np.pad(row / np.linalg.norm(row), (0, 2**n_qubits - n_features))
    assert Statevector(model.bound_circuit(row)).equiv(expected)
    assert Statevector(model.circuit_.assign_parameters(row)).equiv(expected)


@pytest.mark.parametrize("encoding", ["amplitude", raw_feature_vector(4)])
def test_a_row_of_zeros_is_named(encoding):
    model, rows = fitted(4, encoding=encoding), X[:, :4] * (np.arange(12) != 7)[:, None]
    for call in (lambda: model.fit(rows, Y), lambda: model.predict(rows)):
        with pytest.raises(DataError, match="Row 7 holds only zeros"):
            call()
    model.fit(rows, Y, sample_weight=rows.any(axis=1))


def test_an_encoding_may_begin_with_initialize():
    encoding = QuantumCircuit(2)
    encoding.initialize([0.6, 0, 0, 0.8j])
    encoding.compose(z_feature_map(2), inplace=True)
    model = fitted(encoding=encoding, ansatz=None, checkpoint="runs")
    model.save("m.qnn")
    bound = load("m.qnn").bound_circuit(X[0, :2])
    assert Statevector(bound).equiv(encoding.assign_parameters(X[0, :2]))


def over(*names):
    circuit = QuantumCircuit(1)
    for name in names:
        circuit.rx(Parameter(name), 0)
    return circuit


def on_a_device(circuit):
    return transpile(circuit, GenericBackendV2(30, seed=0), seed_transpiler=0)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (lambda: {"encoding": over("age", "mass")}, CircuitError, "age, mass.* input_params"),
        (lambda: {"encoding": over("x0", "w0")}, CircuitError, "input_params"),
        (lambda: {"encoding": over("x")}, ConfigError, "takes 1 features.* input_params"),
        (lambda: {"encoding": over("a"), "input_params": ["a"]}, ConfigError, "data has 2"),
        (lambda: {"encoding": over("a", "b"), "input_params": "ab"}, ConfigError, "data has 2"),
        (lambda: {"encoding": over("a", "b"), "input_params": ["a", "c"]}, ConfigError, "'c'"),
        (lambda: {"input_params": ["a", "a"]}, ConfigError, "distinct Parameters"),
        (lambda: {"ansatz": None}, ConfigError, "needs an ansatz"),
        (lambda: {"input_params": [0, 1]}, ConfigError, "distinct Parameters"),
        (lambda: {"encoding": "angle", "ansatz": None, "head": "bitstrings"}, ConfigError, "no we"),
        (lambda: {"head": "bitstrings", "observables": "ZZ"}, ConfigError, "no observables"),
        (
            lambda: {"encoding": on_a_device(zz_feature_map(2))},
            CircuitError,
            "transpiled for a device of 30 qubits",
        ),
    ],
)
def test_a_mistake_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        fitted(**keywords())
