"""The estimators' keywords, checked once at the start of a call."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.model.roles import amplitude_loadings, tied_weights
from qiskit_qnn.training.optimizers import OPTIMIZERS


def _plain_number(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _array(value: Any) -> Any:
    try:
        return None if value is None else np.array(value, dtype=float)
    except TypeError as error:
        raise ValueError("not numbers") from error


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if not pair[0] < pair[1]:
        raise ValueError("not ascending")
    return pair


def _parameter_names(value: Any) -> Any:
    """Turn ``input_params`` into a list of distinct names."""
    if value is None:
        return None
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    if isinstance(value, set | frozenset):
        raise ValueError("in no order")
    names = [p.name if isinstance(p, Parameter) else p for p in (value if is_several else [value])]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("not distinct parameters")
    return names


def _known_optimizer(name: str) -> str:
    if name not in OPTIMIZERS:
        raise ValueError("not an optimizer")
    return name


_Count = Annotated[int, Field(gt=0, le=10**12, strict=True), BeforeValidator(_plain_number)]
_Number = Annotated[float, Field(ge=0, strict=True), BeforeValidator(_plain_number)]
_Share = Annotated[_Number, Field(lt=1)]
Count = Annotated[_Count | None, Field(description="a positive integer up to 10¹², or None")]
Amount = Annotated[_Number | None, Field(description="a number of 0 or more, or None")]
Share = Annotated[_Share | None, Field(description="a number in [0, 1), or None")]
Encoding: TypeAlias = Literal["reuploading", "angle", "amplitude"] | QuantumCircuit
Ansatz: TypeAlias = Literal["linear", "strongly_entangling", "separable"] | QuantumCircuit | None
InputParams: TypeAlias = Iterable[Parameter | str] | Parameter | None
HeadKind = Literal["linear", "bitstrings"]
Multiclass = Literal["softmax", "ovr", "ovo"]
Protocol = Literal["default", "textbook"]
Seed = Annotated[int, Field(ge=0)] | np.random.RandomState | np.random.Generator | None

#: The keywords that always count in a run's id. Never add to them: see ``stored_as``.
STORED_KEYWORDS = (
    "encoding ansatz input_params tied_weights feature_range n_qubits n_layers observables "
    "initial_weights head multiclass protocol class_weight optimizer learning_rate momentum "
    "batch_size epochs max_steps shots predict_shots validation_fraction patience alpha "
    "feature_noise label_smoothing initial_slopes budget_seconds budget_shots warm_start verbose "
    "random_state backend checkpoint"
)


@stored_as("Keywords", STORED_KEYWORDS)
class Keywords(BaseModel):
    """An estimator's keywords, once checked.

    A field's description says what it accepts, and goes into the error message. Fields have a
    default where an estimator or a stored model may lack them.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, allow_inf_nan=False)

    encoding: Encoding = Field(
        description="'reuploading', 'angle', 'amplitude' or a QuantumCircuit"
    )
    ansatz: Ansatz = Field(
        description="'linear', 'strongly_entangling', 'separable', a QuantumCircuit or None"
    )
    input_params: Annotated[tuple[str, ...] | None, BeforeValidator(_parameter_names)] = Field(
        None, description="a list of distinct Parameters or of their names, or None"
    )
    #: Not a keyword: the weights that both circuits share, which neither circuit shows alone.
    tied_weights: tuple[str, ...] = Field(
        default_factory=lambda given: tied_weights(
            given.get("encoding"), given.get("ansatz"), given.get("input_params")
        )
    )
    feature_range: Annotated[tuple[float, float], AfterValidator(_ascending)] | None = Field(
        description="a pair (low, high) with low < high, or None"
    )
    n_qubits: Count
    n_layers: Count
    observables: Any
    initial_weights: Annotated[Any, AfterValidator(_array)] = Field(
        description="an array of numbers, or None"
    )
    head: HeadKind = Field("linear", description="'linear' or 'bitstrings'")
    multiclass: Multiclass = Field("softmax", description="'softmax', 'ovr' or 'ovo'")
    protocol: Protocol = Field("default", description="'default' or 'textbook'")
    class_weight: Literal["balanced"] | dict[Any, _Number] | None = Field(
        None, description="None, 'balanced' or a dict from class to a weight of 0 or more"
    )
    optimizer: Annotated[str, AfterValidator(_known_optimizer)] | None = Field(
        description=f"{', '.join(map(repr, OPTIMIZERS))} or None"
    )
    learning_rate: Annotated[_Number, Field(gt=0)] | None = Field(
        description="a positive number, or None"
    )
    momentum: Share
    batch_size: Count
    epochs: Count
    max_steps: Count
    shots: Count
    predict_shots: Count
    validation_fraction: Share
    patience: Count
    alpha: Amount
    feature_noise: Amount = None
    label_smoothing: Share = None
    initial_slopes: Amount = None
    budget_seconds: Annotated[_Number, Field(gt=0)] | None = Field(
        None, description="a positive number, or None"
    )
    budget_shots: Count = None
    warm_start: bool = Field(description="True or False")
    verbose: int = Field(description="True, False or an integer")
    random_state: Seed = Field(description="None, an integer of 0 or more, or a NumPy generator")
    backend: Any
    checkpoint: Path | None = Field(description="a folder's path, or None")

    def as_dict(self) -> dict[str, Any]:
        """The estimator's own keywords, by name."""
        return {name: value for name, value in self if name in self.model_fields_set}

    @property
    def loads_amplitudes(self) -> bool:
        """Whether a row is made into a state's amplitudes."""
        return self.encoding == "amplitude" or bool(amplitude_loadings(self.encoding, self.ansatz))

    def seed(self) -> int | None:
        """The seed from ``random_state``. A generator isn't advanced, so a rerun finds its run."""
        return _draw_seed(deepcopy(self.random_state))

    def use_up_seed(self) -> None:
        """Move a generator on, so that the next fit differs, as in scikit-learn."""
        _draw_seed(self.random_state)


def _draw_seed(state: Seed) -> int | None:
    return state if state is None or isinstance(state, int) else int.from_bytes(state.bytes(4))


def check_keywords(given: Mapping[str, Any]) -> Keywords:
    """Check an estimator's keywords, and raise a ``ConfigError`` that names the first bad one."""
    try:
        keywords = Keywords.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        accepted = Keywords.model_fields[name].description
        raise ConfigError(f"{name} must be {accepted}, not {given[name]!r}.") from None
    if keywords.patience and keywords.validation_fraction == 0:
        raise ConfigError(
            "patience watches the validation rows, so validation_fraction can't be 0."
        )
    if keywords.ansatz is None and keywords.encoding == "reuploading":
        raise ConfigError(
            "ansatz=None makes the encoding the whole model, but 'reuploading' needs an ansatz "
            "between its uploads. Pass your own circuit as encoding, or use ansatz='separable'."
        )
    if keywords.head == "bitstrings" and keywords.observables is not None:
        raise ConfigError("head='bitstrings' reads all the qubits, so it takes no observables.")
    return keywords
