"""A model's architecture: its circuit, head and loss, from an encoding, an ansatz and a size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn import losses
from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.noise import lowered_for
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.circuits.amplitudes import without_preparation
from qiskit_qnn.circuits.decomposition import circuit_digest
from qiskit_qnn.circuits.dynamic import require_readable
from qiskit_qnn.circuits.expressions import ONE, Terms
from qiskit_qnn.circuits.lowering import Lowered, lower
from qiskit_qnn.circuits.outputs import probabilities_of, z_on
from qiskit_qnn.digests import digest, stored_as
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.assembly import Ansatz, Assembly, Encoding
from qiskit_qnn.model.heads import Head, NoHead
from qiskit_qnn.runs.identity import describe

HeadKind = Literal["linear", "bitstrings"]
Multiclass = Literal["softmax", "ovr", "ovo"]
#: Whether an epoch's near-equal batches hold at most ``batch_size`` rows, or at least that many.
BatchRule = Literal["at most", "at least"]

_SOFTMAX_GAIN = 2.0


@stored_as(
    "training.recipes.Recipe",
    "name binary_head label_smoothing starting_weights shot_rule batch_rule "
    "always_validates_every_step penalty_factors starts_at_class_shares",
)
@dataclass(frozen=True)
class Recipe:
    """The choices of one ``protocol``. A model stores them, so a later release can't alter them."""

    #: The value of ``protocol`` that selects it.
    name: str
    #: What a binary model's score is. "linear" is a linear map of all outputs, trained on
    #: cross-entropy. "offset" is the one output plus a bias, on the squared error against ±1.
    binary_head: Literal["linear", "offset"]
    #: The part of a target that goes to all classes alike, so that the loss stops rewarding
    #: confidence. ``predict_proba`` takes that part out again.
    label_smoothing: float
    #: "normal" is around the equator of the Bloch sphere, and "uniform" is in [0, 1).
    starting_weights: Literal["normal", "uniform"]
    #: "few" gives shifted circuits a few shots and outputs more. "equal" gives every circuit,
    #: in prediction too, the same number, and shifts one gate at a time.
    shot_rule: Literal["few", "equal"]
    batch_rule: BatchRule
    always_validates_every_step: bool
    #: How much of ``alpha`` falls on the features' slopes, the other gate angles and the head.
    penalty_factors: tuple[float, float, float]
    #: Whether a classifier's biases start at the logarithms of the classes' frequencies, or at 0.
    starts_at_class_shares: bool = False
    #: A further factor for the slopes of later layers, which make products of features.
    on_later_slopes: float = 1.0


RECIPES = {
    "default": Recipe(
        name="default",
        binary_head="linear",
        label_smoothing=0.0,
        starting_weights="normal",
        shot_rule="few",
        batch_rule="at most",
        always_validates_every_step=False,
        penalty_factors=(1.0, 0.3, 0.1),
        starts_at_class_shares=True,
    ),
    "textbook": Recipe(
        name="textbook",
        binary_head="offset",
        label_smoothing=0.1,
        starting_weights="uniform",
        shot_rule="equal",
        batch_rule="at least",
        always_validates_every_step=True,
        penalty_factors=(1.0, 0.3, 0.1),
    ),
}


@dataclass(frozen=True)
class Model:
    """All that training knows of an architecture: a lowered circuit, a head, a loss and a score.

    Weights are (models, n): each model's circuit weights, then its head's.
    """

    lowered: Lowered
    head: Head
    loss: losses.Loss
    #: What validation goes by, whatever the loss.
    score: losses.Score
    #: Marks the weights that training leaves as they are, if there are any.
    frozen: Bools | None = None

    def unless_frozen(self, new: Floats, old: Floats | float = 0.0) -> Floats:
        """Take weights or their derivatives from ``new``, but the frozen ones from ``old``."""
        return new if self.frozen is None else np.where(self.frozen, old, new)

    def on(self, backend: Backend, is_complex: bool = False) -> "Model":
        """The model as that backend runs it, for real rows or for complex ones."""
        lowered = lowered_for(backend, self.lowered, is_complex=is_complex)
        return self if lowered is self.lowered else replace(self, lowered=lowered)

    def split(self, weights: Floats) -> tuple[Floats, Floats]:
        """Split (models, n) weights into the circuit's and the head's."""
        boundary = self.lowered.angles.n_weights
        return weights[:, :boundary], weights[:, boundary:]


@stored_as(
    "training.architecture.Architecture",
    "encoding ansatz feature_range n_features n_qubits n_layers observables multiclass recipe "
    "n_targets input_params tied_weights head_kind",
)
@dataclass(frozen=True, eq=False)
class Architecture:
    """The structure of a model, which gives its weights their meaning.

    ``multiclass`` is None in regression. Two architectures are equal if their contents are.
    """

    encoding: Encoding
    ansatz: Ansatz
    feature_range: tuple[float, float] | None
    n_features: int
    n_qubits: int
    n_layers: int
    observables: list[SparsePauliOp] | None
    multiclass: Multiclass | None
    recipe: Recipe
    #: The number of classes, or of targets in regression.
    n_targets: int
    #: The names of the circuits' features, and of the weights that both circuits share.
    input_params: tuple[str, ...] | None = None
    tied_weights: tuple[str, ...] = ()
    head_kind: HeadKind = "linear"

    def __post_init__(self) -> None:
        if not self.n_weights:  # Counting them also checks that the circuits fit together.
            raise ConfigError(
                "The model has no weights to train. Give it an ansatz, or say with input_params "
                "which of the encoding's parameters are features: the others are then weights."
            )
        if self.reads_one_output and len(self.observables or "Z") != 1:
            raise ConfigError("The textbook's binary models read one observable, not several.")
        if self.head_kind == "bitstrings" and self.head.n_scores > 2**self.n_qubits:
            raise ConfigError(
                f"head='bitstrings' needs an outcome for each of {self.head.n_scores} classes, but "
                f"{self.n_qubits} qubits have only {2**self.n_qubits}. Use more qubits, or "
                "multiclass='ovr'."
            )

    @cached_property
    def assembly(self) -> Assembly:
        return Assembly(
            self.encoding,
            self.ansatz,
            self.input_params,
            self.tied_weights,
            n_features=self.n_features,
            n_qubits=self.n_qubits,
            n_layers=self.n_layers,
        )

    @cached_property
    def _digest(self) -> str:
        """A hash for use in memory. A run's id spells a state out as gates, which is slow."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        if isinstance(self.encoding, QuantumCircuit) and (
            split := without_preparation(self.encoding)
        ):
            fields["encoding"] = split[0], str(split[1])
        return digest(describe(fields))

    def differences(self, other: "Architecture") -> list[str]:
        """The names of the fields that differ. Circuits are compared by their gates."""

        def meaning(value: object) -> object:
            return circuit_digest(value) if isinstance(value, QuantumCircuit) else describe(value)

        return [
            name
            for name in self.__dataclass_fields__
            if meaning(getattr(self, name)) != meaning(getattr(other, name))
        ]

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._digest == other._digest

    @property
    def reads_one_output(self) -> bool:
        """Whether a score is one observable plus a bias, as in the textbook's binary models."""
        is_binary = self.multiclass != "softmax"
        return self.recipe.binary_head == "offset" and is_binary and self.head_kind == "linear"

    @property
    def n_models(self) -> int:
        """How many models train side by side: one, or one for each class or pair of classes."""
        if self.multiclass in (None, "softmax") or self.n_targets == 2:
            return 1
        return self.n_targets if self.multiclass == "ovr" else math.comb(self.n_targets, 2)

    @property
    def n_circuit_weights(self) -> int:
        return self.assembly.n_weights

    @property
    def n_weights(self) -> int:
        """The number of weights in one model, the circuit's and the head's together."""
        return self.n_circuit_weights + self.head.n_weights

    @property
    def head(self) -> Head:
        if self.reads_one_output:
            return Head(1, 1, bias_only=True)
        n_outputs = len(self.observables) if self.observables else self.n_qubits
        if self.multiclass is None:
            return Head(n_outputs, self.n_targets)
        n_scores = self.n_targets if self.multiclass == "softmax" else 2
        if self.head_kind == "bitstrings":
            return NoHead(n_scores, n_scores)
        return Head(n_outputs, n_scores, _SOFTMAX_GAIN)

    @property
    def loss(self) -> losses.Loss:
        """The loss of a fit that is given none."""
        if self.head_kind == "bitstrings" and self.multiclass:
            return losses.ProbabilityCrossEntropy()
        is_squared = self.multiclass is None or self.reads_one_output
        return losses.SquaredError() if is_squared else losses.CrossEntropy()

    @property
    def score(self) -> losses.Score:
        if self.multiclass is None:
            return losses.r_squared
        return losses.sign_accuracy if self.reads_one_output else losses.accuracy

    def read_observables(self) -> list[SparsePauliOp] | None:
        """The observables that the head reads, or None if it reads probabilities."""
        if self.head_kind == "bitstrings":
            return None
        return self.observables or [z_on(q, self.n_qubits) for q in range(self.head.n_outputs)]

    @property
    def model(self) -> Model:
        """The lowered circuit with its head and loss. Equal architectures lower only once."""
        return Model(_lowered(self), self.head, self.loss, self.score)

    def circuit(self) -> QuantumCircuit:
        """The Qiskit circuit, over the vectors ``x`` of features and ``w`` of weights."""
        x, w = _vectors(self)
        return self.bind(list(x), list(w))

    def bind(self, x: Sequence[Any], w: Sequence[Any]) -> QuantumCircuit:
        """The circuit for scaled features and circuit weights, be they numbers or parameters."""

        def spelt_out(terms: Terms) -> Any:
            return sum(w[k] if j == ONE else c * w[k] * x[j] for (j, k), c in terms.items())

        return self.assembly.circuit(x, w, spelt_out)

    def penalty_factors(self) -> Floats:
        """Each weight's multiple of ``alpha``. It is 0 for biases and the first layer's offsets."""
        on_slopes, on_angles, on_head = self.recipe.penalty_factors
        head, (slopes, first_offsets) = self.head, self.assembly.upload_weights()
        circuit = np.where(slopes, on_slopes, on_angles) * ~first_offsets
        is_later = first_offsets.cumsum() == first_offsets.sum()
        circuit[slopes & is_later] *= self.recipe.on_later_slopes
        matrix = np.full(head.n_weights - head.n_biases, on_head)
        return np.concatenate([circuit, matrix, np.zeros(head.n_biases)])


@lru_cache(maxsize=32)
def _vectors(architecture: Architecture) -> tuple[ParameterVector, ParameterVector]:
    """The vectors ``x`` and ``w``, cached so that equal models' circuits share their parameters."""
    return (
        ParameterVector("x", architecture.n_features),
        ParameterVector("w", architecture.n_circuit_weights),
    )


@lru_cache(maxsize=32)
def _lowered(architecture: Architecture) -> Lowered:
    """Lower the circuit. One parameter stands for each mixed angle, which is far quicker."""
    x, w = map(list, _vectors(architecture))
    shorthands: dict[Parameter, Terms] = {}

    def shorthand(terms: Terms) -> Parameter:
        parameter = Parameter(f"upload{len(shorthands)}")
        shorthands[parameter] = terms
        return parameter

    circuit, head = architecture.assembly.circuit(x, w, shorthand), architecture.head
    require_readable(circuit, architecture.observables or [])
    outputs = architecture.read_observables() or probabilities_of(
        range(architecture.n_qubits), head.n_outputs
    )
    return lower(circuit, x, w, outputs, shorthands)
