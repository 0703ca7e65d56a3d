"""Turning what an analysis is given into a circuit and a distribution of its parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.config import NativeEntry
from qiskit_qnn.backends.native import NativeBackend
from qiskit_qnn.backends.protocol import Evaluator
from qiskit_qnn.circuits.angles import Trace
from qiskit_qnn.circuits.dynamic import split_measurements
from qiskit_qnn.circuits.lowering import Lowered, lower
from qiskit_qnn.circuits.outputs import Probabilities, users_qubits
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN, split_pipeline
from qiskit_qnn.networks.base import BaseNetwork
from qiskit_qnn.planning.keywords import CODE_KEYWORDS
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.fitted import Setup

Subject: TypeAlias = QuantumCircuit | BaseNetwork | BaseQNN | Pipeline
Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None
Outputs: TypeAlias = Sequence[SparsePauliOp] | Probabilities

# The depth of a model that has not chosen its own yet.
_UNFITTED_LAYERS = 3
_MADE_UP_ROWS = 32


@dataclass(frozen=True)
class Ensemble:
    """A circuit with random parameters: features uniform within ``bounds``, weights on [0, 2π).

    ``qubits`` are those of the circuit before any transpiling. ``outputs`` is what a model reads
    from them, and None for a bare circuit.
    """

    circuit: QuantumCircuit
    qubits: list[int]
    features: Sequence[Parameter]
    weights: Sequence[Parameter]
    bounds: tuple[Floats | float, Floats | float] = (0.0, 2 * np.pi)
    outputs: Outputs | None = None

    def lower(self, outputs: Outputs) -> Lowered:
        """Lower the circuit. The weights count as inputs, because each sample has its own."""
        return lower(self.circuit, [*self.features, *self.weights], [], outputs)

    def draws(
        self, lowered: Lowered, samples: int, at_a_time: int, rng: np.random.Generator
    ) -> Iterator[Trace]:
        """Draw random parameters, and yield their gate angles, ``at_a_time`` rows at a time."""
        if not isinstance(samples, int | np.integer) or samples < 2:
            raise ConfigError(f"samples must be an integer of 2 or more, not {samples!r}.")
        (low, high), n_features = self.bounds, len(self.features)
        for done in range(0, samples, at_a_time):
            uniform = rng.random((min(at_a_time, samples - done), n_features + len(self.weights)))
            features, weights = np.hsplit(uniform, [n_features])
            values = np.hstack([low + (high - low) * features, 2 * np.pi * weights])
            yield lowered.angles(values, np.zeros(0))


def simulator_of(program: Program) -> Evaluator:
    """Compile for the built-in exact simulator, whatever ``backends.toml`` calls ``exact``."""
    return NativeBackend("exact", NativeEntry()).compile(program, Run())


def ensemble_of(subject: Subject) -> Ensemble:
    """Make the ensemble of a circuit, a network or a fitted model."""
    if isinstance(subject, QuantumCircuit):
        unitary = split_measurements(subject).circuit
        return Ensemble(unitary, users_qubits(subject), [], list(subject.parameters))
    if isinstance(subject, BaseNetwork):
        bare = ensemble_of(subject.circuit)
        parameters: tuple[Any, Any] = subject.input_params, subject.weight_params
        return Ensemble(bare.circuit, bare.qubits, *parameters, outputs=subject._reading)
    estimator = _estimator_of(subject)
    check_is_fitted(estimator)
    return _of_setup(estimator._fitted.setup)


def ensemble_at_width(model: BaseQNN | Pipeline, width: int) -> Ensemble:
    """Make the ensemble of the model as it would be on that many qubits, at its own depth."""
    estimator = _estimator_of(model)
    if any(isinstance(part, QuantumCircuit) for part in (estimator.encoding, estimator.ansatz)):
        raise ConfigError(
            "This model's own circuits have a fixed width. In its place, give a function from a "
            "width to a circuit or to a fitted model."
        )
    n_features = {"angle": width, "amplitude": 2**width}.get(estimator.encoding)
    n_features = n_features or getattr(estimator, "n_features_in_", width)
    n_layers = getattr(estimator, "n_layers_", estimator.n_layers or _UNFITTED_LAYERS)
    # With these settled, nothing is left for trial fits to choose.
    settled = {"n_qubits": width, "n_layers": n_layers, "alpha": 0.0, "initial_slopes": None}
    plain = dict.fromkeys(["initial_weights", "observables", "budget_seconds", "budget_shots"])
    plain |= dict.fromkeys(["frozen", *CODE_KEYWORDS])
    resized = clone(estimator).set_params(**settled, **plain, backend={"kind": "native"})
    if estimator.encoding == "reuploading":
        resized.set_params(initial_slopes=1.0)
    if is_classifier(resized):  # The made-up rows below have other labels.
        resized.set_params(class_weight=None)

    n_classes = len(getattr(estimator, "classes_", "ab"))
    rows = _MADE_UP_ROWS * n_classes
    X = np.random.default_rng(0).uniform(-1, 1, (rows, n_features))
    y = np.arange(rows) % n_classes if is_classifier(resized) else X[:, 0]
    return _of_setup(resized._plan_fit(X, y).begin(seed=0)[0].setup)


def _estimator_of(model: object) -> BaseQNN:
    if not isinstance(model, BaseQNN | Pipeline):
        raise ConfigError(
            "An analysis takes a QuantumCircuit, a QNN, a QNNClassifier, a QNNRegressor or a "
            f"Pipeline that ends in one, not {type(model).__name__}."
        )
    return split_pipeline(model)[1]


def _of_setup(setup: Setup) -> Ensemble:
    """Make a model's ensemble. Features are drawn from their scaled range, if that is bounded."""
    architecture, scaler = setup.architecture, setup.scaler
    circuit, n_qubits = architecture.circuit(), architecture.n_qubits
    features = [p for p in circuit.parameters if p.vector.name == "x"]
    weights = [p for p in circuit.parameters if p.vector.name != "x"]
    columns = [feature.index for feature in features]
    low, high = scaler.low[columns], scaler.high[columns]
    is_bounded = np.isfinite(low) & np.isfinite(high)
    bounds = np.where(is_bounded, low, 0.0), np.where(is_bounded, high, 2 * np.pi)

    reading = architecture.model.lowered.observables
    outputs = reading if isinstance(reading, Probabilities) else architecture.read_observables()
    return Ensemble(circuit, list(range(n_qubits)), features, weights, bounds, outputs)
