"""Standard errors from shots, and the counts behind them."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, Statevector
from scipy.stats import norm

from qiskit_qnn import QNNClassifier, QNNRegressor, load, save
from qiskit_qnn.backends.paid import calls
from qiskit_qnn.backends.shots import Spread
from qiskit_qnn.errors import ConfigError, StorageError
from qiskit_qnn.estimators.saving import with_preprocessor
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.repeats import was_cut_short
from qiskit_qnn.tables import TablePreprocessor

X = np.random.default_rng(0).normal(size=(12, 3))
y = np.arange(12) % 3
SIZE = {"n_qubits": 3, "n_layers": 2, "max_steps": 5, "backend": "exact", "random_state": 0}
NOISY = {"kind": "native", "sampling": True, "readout_error": 1e-6}
SIMULATORS = ["sampled", "aer", NOISY]


def ghz(n, observables):
    """A regressor whose qubits all agree."""
    x, circuit = ParameterVector("x", 1), QuantumCircuit(n)
    circuit.ry(x[0], 0)
    for qubit in range(1, n):
        circuit.cx(qubit - 1, qubit)
    keywords = {"encoding": circuit, "ansatz": None, "feature_range": (1, 2), "n_layers": 1}
    model = QNNRegressor(observables=observables, **SIZE | keywords | {"n_qubits": n})
    return model.fit(X[:, :1], X[:, 1])


@pytest.mark.parametrize("backend", SIMULATORS)
def test_terms_that_share_shots_are_correlated_and_bases_are_not(backend):
    sums = [SparsePauliOp(["IZ", "ZI"], [1, sign]) for sign in (1, -1)]
    model = ghz(2, [*sums, SparsePauliOp(["IZ", "XX"], [1, 2])])
    z = model.expectation_values(X[:, :1])[:, 0] / 2
    model.set_params(backend=backend, predict_shots=20_000)
    values, std = model.expectation_values(X[:, :1], return_std=True)
    variances = np.column_stack([4 * (1 - z**2), 0 * z, (1 - z**2) + 4 * z**2])
    assert std == approx(np.sqrt(variances / 20_000), rel=0.03, abs=1e-4)
    assert np.array_equal(values, model.expectation_values(X[:, :1]))
    assert sorted(own.basis for own in model.counts(X[:1, :1])[0]) == ["XX", "ZZ"]


def test_streamed_shots_of_a_wide_circuit():
    model = QNNRegressor(encoding="angle", **SIZE | {"n_qubits": 40, "n_layers": 1, "max_steps": 1})
    rows = np.random.default_rng(0).normal(size=(4, 40))
    model.fit(rows, rows[:, 0]).set_params(backend="sampled", predict_shots=50)
    values, std = model.expectation_values(rows, return_std=True)
    assert std == approx(np.sqrt((1 - values**2) / 49))
    assert np.array_equal(values, model.expectation_values(rows))


@pytest.mark.parametrize("backend", SIMULATORS)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"head": "bitstrings"},
        {"observables": ["ZZI", "IZZ", "ZIZ"]},
        {"encoding": "amplitude"},
    ],
)
def test_counts_are_the_circuits_and_give_its_values(backend, keywords):
    model = QNNClassifier(**SIZE | keywords).fit(X, y)
    for shots in (20, 5000):
        model.set_params(backend=backend, predict_shots=shots)
        counts = [[own.get(f"{k:03b}", 0) for k in range(8)] for own in model.counts(X)]
        shares, observables = np.array(counts) / shots, model.head_.observables
        by_outcome = np.eye(3)[np.arange(8) % 3]
        if observables:
            by_outcome = np.array([each.to_matrix().diagonal().real for each in observables]).T
        assert shares @ by_outcome == approx(model.expectation_values(X))
    chances = [Statevector(model.bound_circuit(row)).probabilities() for row in X]
    assert shares == approx(np.array(chances), abs=0.03)


@pytest.mark.parametrize(
    "keywords", [{}, {"multiclass": "ovr"}, {"multiclass": "ovo"}, {"head": "bitstrings"}]
)
def test_errors_match_the_spread_of_probabilities(keywords):
    model = QNNClassifier(**SIZE | keywords).fit(X, y)
    assert not model.predict_proba(X, return_std=True)[1].any()
    assert not model.expectation_values(X, return_std=True)[1].any()
    model.set_params(backend="sampled")
    repeated = model.predict_proba(np.tile(X, (400, 1))).reshape(400, 12, 3)
    std = model.predict_proba(np.tile(X, (10, 1)), return_std=True)[1]
    assert np.sqrt((std**2).mean() / repeated.var(axis=0).mean()) == approx(1, abs=0.1)


@pytest.mark.parametrize("n_causes", [0, 1, 40])
def test_a_votes_error_does_not_depend_on_how_many_causes_share_its_margins(n_causes):
    margins = np.linspace(-5, 5, 501)[None, :, None]
    shared = np.full((1, 501, n_causes, 1), np.sqrt(0.5 / max(1, n_causes)))
    spread = Spread(1 - shared.mT @ shared, shared)
    assert spread.std_of(lambda values: 3 * values, margins) == approx(3)
    chances = norm.cdf(margins)
    stated = spread.std_of(lambda values: 1.0 * (values > 0), margins)
    assert np.sqrt((stated**2).sum() / (chances * (1 - chances)).sum()) == approx(1, abs=0.03)


def test_a_regressors_errors_are_in_its_targets_units():
    model = QNNRegressor(observables=["IIZ"], **SIZE).fit(X, X[:, :2] * [1, 1000])
    std = model.set_params(backend="sampled").expectation_values(X, return_std=True)[1]
    slopes = np.abs(model.head_.coef[:, 0] * model.target_scaler_.deviation)
    assert model.predict(X, return_std=True)[1] == approx(std * slopes)


def test_what_has_no_counts_or_no_spread_is_refused():
    model = QNNClassifier(**SIZE).fit(X, y)
    with pytest.raises(ConfigError, match="takes no shots"):
        model.counts(X)
    model.set_params(backend="sampled", predict_shots=1)
    assert [sum(own.values()) for own in model.counts(X)] == [1] * 12
    with pytest.raises(ConfigError, match="2 or more"):
        model.decision_function(X, return_std=True)


def test_errors_can_be_asked_of_a_run_that_is_reused():
    model = QNNClassifier(**SIZE).fit(X, y).set_params(backend="sampled")
    with model.reusing_predictions():
        scores, inside = model.decision_function(X), model.decision_function(X, return_std=True)
    assert np.array_equal(scores, inside[0])
    assert np.array_equal(inside, model.decision_function(X, return_std=True))


@pytest.mark.parametrize("was_stored_with_shots", [True, False])
def test_a_paid_result_gives_its_errors_and_counts_with_no_new_job(
    was_stored_with_shots, monkeypatch
):
    device = GenericBackendV2(3, seed=0)
    model = QNNClassifier(predict_shots=64, **SIZE).fit(X, y).set_params(backend=device)
    if not was_stored_with_shots:
        monkeypatch.setattr(calls, "_packed_shots", lambda samples: None)
    first, spent = model.predict_proba(X), Ledger(device.name).spent()
    was_cut_short()
    with model.reusing_predictions():
        assert np.array_equal(first, model.predict_proba(X))
        if was_stored_with_shots:
            assert (model.predict_proba(X, return_std=True)[1] > 0).all()
            assert [sum(own.values()) for own in model.counts(X)] == [64] * 12
        else:
            with pytest.raises(StorageError, match="without its shots"):
                model.predict_proba(X, return_std=True)
    assert Ledger(device.name).spent() == spent > 0


def test_a_loaded_pipeline_gives_errors_for_a_raw_table(tmp_path):
    table = pd.DataFrame(X, columns=list("abc"))
    fitted = with_preprocessor(TablePreprocessor(list("abc")), QNNClassifier(**SIZE)).fit(table, y)
    save(fitted, tmp_path / "m")
    pipeline = load(tmp_path / "m", backend="sampled")
    prepared = pipeline[:-1].transform(table)
    both = pipeline.predict_proba(table, return_std=True)
    assert np.array_equal(both, pipeline[-1].predict_proba(prepared, return_std=True))
    assert (both[1] > 0).all()
