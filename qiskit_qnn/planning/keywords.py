"""The estimators' keywords. Each is stated once, with its default, its check and its help.

To add a keyword, add a field to ``SharedKeywords`` or ``ClassifierKeywords``. The estimators
inherit those fields, so it joins their signatures, ``get_params`` and ``help()``. Its default
must mean "as before", because a keyword at its default doesn't count in a run's id.
"""

# ruff: noqa: RUF009 (``_keyword`` returns a dataclass field.)

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    create_model,
)
from qiskit.circuit import Parameter

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.resolve import BackendLike
from qiskit_qnn.circuits.outputs import Observable
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.losses import Loss
from qiskit_qnn.model.architecture import HeadKind, Multiclass
from qiskit_qnn.model.assembly import Ansatz, Encoding
from qiskit_qnn.model.roles import loads_amplitudes, tied_weights
from qiskit_qnn.training.optimizers import OPTIMIZERS, optimizer_named
from qiskit_qnn.training.optimizers.protocol import Optimizer, RateFunction

InputParams: TypeAlias = Iterable[Parameter | str] | Parameter | None
Protocol = Literal["default", "textbook"]
LossName = Literal["log_loss", "hinge", "squared_error", "huber"]
Seed = Annotated[int, Field(ge=0)] | np.random.RandomState | np.random.Generator | None

#: The keywords that may be given code. A model file holds only a note of it, which begins so.
CODE_KEYWORDS, _LEFT_OUT = ("loss", "optimizer", "learning_rate"), "<your "


class _Accepts(NamedTuple):
    """The values that a keyword accepts: as a type for pydantic, and in words for an error."""

    type: Any
    words: str


def _keyword(accepts: _Accepts, help: str, default: object = None) -> Any:
    """Declare a keyword. ``help`` is its entry under "Parameters", from its type on."""
    return field(default=default, metadata={"accepts": accepts, "help": help.strip()})


def _plain_number(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _array(value: Any) -> Any:
    if np.iscomplexobj(value):
        raise ValueError("not real")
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
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    if isinstance(value, set | frozenset):
        raise ValueError("in no order")
    names = [p.name if isinstance(p, Parameter) else p for p in (value if is_several else [value])]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("not distinct parameters")
    return names


def _frozen(value: Any) -> Any:
    """Turn ``frozen`` into a mask over one model's weights, a list of names, or None."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_several else [] if value is None else [value]
    if all(isinstance(item, Parameter | str) for item in items):
        return tuple(sorted({getattr(item, "name", item) for item in items})) or None
    rows = np.atleast_2d(_array(items))
    if not is_several or rows.ndim > 2 or not np.isin(rows, (0, 1)).all() or np.ptp(rows, 0).any():
        raise ValueError("not one mask")
    return rows[0] == 1


def _optimizer(value: object) -> object:
    """Check an optimizer. A built-in one with its default settings becomes its name."""
    if not isinstance(value, Optimizer):
        if not (isinstance(value, str) and value in OPTIMIZERS):
            raise ValueError("not an optimizer")
    elif value.name in OPTIMIZERS:
        built_in = optimizer_named(value.name)
        if type(value) is not type(built_in):
            raise ValueError("has a built-in optimizer's name")
        return value.name if vars(value) == vars(built_in) else value
    return value


def as_rate(value: object) -> object:
    """Wrap a ``learning_rate`` that is a function, so that a run can be identified by its code."""
    return value if isinstance(value, RateFunction) or not callable(value) else RateFunction(value)


def without_code(value: object) -> object:
    """Replace a checked loss, optimizer or rate that is code by a note, which a file can hold."""
    if isinstance(value, RateFunction):
        return f"{_LEFT_OUT}function>"
    return f"{_LEFT_OUT}{type(value).__name__}>" if isinstance(value, Loss | Optimizer) else value


def is_left_out(value: object) -> bool:
    """Whether a keyword's value is such a note."""
    return isinstance(value, str) and value.startswith(_LEFT_OUT)


_Integer = Annotated[int, Field(strict=True), BeforeValidator(_plain_number)]
_Number = Annotated[float, Field(ge=0, strict=True), BeforeValidator(_plain_number)]
_Range = Annotated[tuple[float, float], AfterValidator(_ascending)]
_ParameterNames = Annotated[tuple[str, ...], BeforeValidator(_parameter_names)]
_Positive = Annotated[_Number, Field(gt=0)]
_LeftOut = Annotated[str, Field(pattern=f"^{_LEFT_OUT}")]

_COUNT = _Accepts(
    Annotated[_Integer, Field(gt=0, le=10**12)] | None, "a positive integer up to 10¹², or None"
)
_AMOUNT = _Accepts(_Number | None, "a number of 0 or more, or None")
_POSITIVE = _Accepts(_Positive | None, "a positive number, or None")
_SHARE = _Accepts(Annotated[_Number, Field(lt=1)] | None, "a number in [0, 1), or None")
_OPTIMIZER_NAMES = ", ".join(map(repr, OPTIMIZERS))
_CHECKED_LATER = _Accepts(Any, "checked by the code that reads it")


@dataclass(kw_only=True, eq=False, repr=False, match_args=False)
class SharedKeywords:
    """The keywords of both estimators, as the user gave them."""

    encoding: Encoding = _keyword(
        _Accepts(Encoding, "'reuploading', 'angle', 'amplitude' or a QuantumCircuit"),
        """{"reuploading", "angle", "amplitude"} or QuantumCircuit, default="reuploading"
        How features enter the circuit. "reuploading" gives each qubit, in each layer, an angle
        that is a trained sum of all the features. "angle" is one ``rx`` for each feature, on a
        qubit of its own. "amplitude" pads and normalises a row, which may be complex or a
        ``Statevector``, and makes it the state.""",
        default="reuploading",
    )
    ansatz: Ansatz = _keyword(
        _Accepts(
            Ansatz, "'linear', 'strongly_entangling', 'separable', 'qcnn', a QuantumCircuit or None"
        ),
        """{"linear", "strongly_entangling", "separable", "qcnn"}, QuantumCircuit or None
        One trainable layer, which is repeated ``n_layers`` times. The first three are ``rz ry rz``
        on every qubit, followed by a chain of CZ (the default), a ring of CX, or nothing. "qcnn"
        is convolution and pooling with shared weights, down to qubit 0. Your own circuit may
        upload the features again. With None, the encoding is the whole model.""",
        default="linear",
    )
    input_params: InputParams = _keyword(
        _Accepts(
            _ParameterNames | None, "a list of distinct Parameters or of their names, or None"
        ),
        """list of Parameter or str, optional
        The parameters of your circuits that are features, in column order. All others are
        weights. By default they are all of the encoding's, by the numbers in their names.""",
    )
    feature_range: tuple[float, float] | None = _keyword(
        _Accepts(_Range | None, "a pair (low, high) with low < high, or None"),
        """(float, float) or None, default=(0, π)
        The range that "angle" and your own encoding scale the features to. None leaves them as
        they are.""",
        default=(0.0, math.pi),
    )
    n_qubits: int | None = _keyword(
        _COUNT,
        """int, optional
        The circuit's width. Your own circuits and "angle" fix it.""",
    )
    n_layers: int | None = _keyword(
        _COUNT,
        """int, optional
        The number of layers. For a QCNN or your own ansatz after a single encoding, it is 1.""",
    )
    observables: Observable | Sequence[Observable] | None = _keyword(
        _CHECKED_LATER,
        """SparsePauliOp, matrix or a list of them, optional
        What is measured and passed to the head. By default, Z on each qubit.""",
    )
    initial_weights: ArrayLike | None = _keyword(
        _Accepts(Annotated[Any, AfterValidator(_array)], "an array of numbers, or None"),
        """array-like, optional
        Where training starts: the circuit's weights, or a whole row of ``weights_``, or all its
        rows. By default they are random.""",
    )
    frozen: ArrayLike | InputParams | str = _keyword(
        _Accepts(
            Annotated[Any, AfterValidator(_frozen)],
            "a mask of True and False over the weights, Parameters, 'circuit', 'head' or None",
        ),
        """array-like of bool, list of Parameter, "circuit" or "head", optional
        Weights that keep their starting values, and take no shots: a mask over a row of
        ``weights_`` or over the circuit's part of it, or parameters of your own circuits.""",
    )
    loss: LossName | Loss | None = _keyword(
        _Accepts(
            LossName | InstanceOf[Loss] | _LeftOut | None,
            "'log_loss', 'hinge', 'squared_error', 'huber', an instance of a Loss, or None",
        ),
        """{"log_loss", "hinge", "squared_error", "huber"} or Loss, optional
        What training minimises. By default it is "log_loss" for classes, and "squared_error" for
        values and the textbook's binary models. See ``qiskit_qnn.losses`` for your own.""",
    )
    optimizer: str | Optimizer | None = _keyword(
        _Accepts(
            _LeftOut | Annotated[Any, AfterValidator(_optimizer)] | None,
            f"{_OPTIMIZER_NAMES}, an instance of an Optimizer with a name of its own, or None",
        ),
        f"""str or Optimizer, optional
        {_OPTIMIZER_NAMES},
        or your own from ``qiskit_qnn.optimizers``. With shots, the default needs few jobs: it is
        "surrogate" for a shallow model of a large or wide table, and else "gauss_newton". It is
        "adam" on "exact", or if you give ``learning_rate``, ``momentum`` or a ``batch_size``
        under 4.""",
    )
    learning_rate: float | Callable[[int], float] | None = _keyword(
        _Accepts(
            _Positive | Annotated[Callable[..., Any], AfterValidator(as_rate)] | _LeftOut | None,
            "a positive number, a function of the step's number, or None",
        ),
        """float or callable, optional
        The step size, or a function that gives it from the number of steps taken so far. A number
        that you give stays constant, and a chosen one decays.""",
    )
    momentum: float | None = _keyword(
        _SHARE,
        """float, optional
        Nesterov's momentum, or Adam's β₁.""",
    )
    batch_size: int | None = _keyword(
        _COUNT,
        """int, optional
        The most rows in one step.""",
    )
    epochs: int | None = _keyword(
        _COUNT,
        """int, optional
        The number of passes over the training rows.""",
    )
    max_steps: int | None = _keyword(
        _COUNT,
        """int, optional
        The most steps to take. With ``epochs`` too, training ends at whichever comes first.""",
    )
    shots: int | None = _keyword(
        _COUNT,
        """int, optional
        Shots for each shifted circuit in training, in each measurement basis.""",
    )
    predict_shots: int | None = _keyword(
        _COUNT,
        """int, optional
        Shots for each row in prediction, in each measurement basis. By default, 1,024.""",
    )
    validation_fraction: float | None = _keyword(
        _SHARE,
        """float, optional
        The fraction of rows that is held out. The model keeps the weights that score best on them.
        """,
    )
    patience: int | None = _keyword(
        _COUNT,
        """int, optional
        Stop after this many epochs without progress on the validation rows.""",
    )
    alpha: float | None = _keyword(
        _AMOUNT,
        """float, optional
        The strength of the L2 penalty on the weights. It is divided by the number of rows.""",
    )
    feature_noise: float | None = _keyword(
        _AMOUNT,
        """float, optional
        The standard deviation of noise that is added to the scaled features in training. By
        default, 0.""",
    )
    initial_slopes: float | None = _keyword(
        _AMOUNT,
        """float, optional
        With "reuploading", the standard deviation of the features' starting weights. Larger
        values find wavier shapes.""",
    )
    budget_seconds: float | None = _keyword(
        _POSITIVE,
        """float, optional
        Plan the fit to spend at most this many QPU seconds, on an IBM device or its rehearsal.
        The spending cap in ``backends.toml`` still holds.""",
    )
    budget_shots: int | None = _keyword(
        _COUNT,
        """int, optional
        Plan the fit to spend at most this many shots.""",
    )
    warm_start: bool = _keyword(
        _Accepts(bool, "True or False"),
        """bool, default=False
        Whether ``fit`` goes on from the last fit's weights, which may be from another backend.
        A larger ``n_layers`` then adds layers.""",
        default=False,
    )
    verbose: int = _keyword(
        _Accepts(int, "True, False or an integer"),
        """bool, default=False
        Whether to show a progress bar.""",
        default=False,
    )
    random_state: Seed = _keyword(
        _Accepts(Seed, "None, an integer of 0 or more, or a NumPy generator"),
        """int, RandomState or Generator, optional
        Seeds the starting weights, the batches and a simulator's shots, so that a fit repeats.""",
    )
    backend: BackendLike = _keyword(
        _CHECKED_LATER,
        """str, dict or BackendV2, optional
        Where to run: the name of an entry in ``backends.toml``, such as "exact", "aer", "fake_fez"
        or "ibm", a dict of an entry's keys, or a Qiskit backend. By default, that file's default
        entry.""",
    )
    checkpoint: str | PathLike[str] | None = _keyword(
        _Accepts(Path | None, "a folder's path, or None"),
        """str or path-like, optional
        A folder to save progress in, so that repeating an interrupted fit resumes it. Paid
        backends always have one.""",
    )


@dataclass(kw_only=True, eq=False, repr=False, match_args=False)
class ClassifierKeywords(SharedKeywords):
    """The classifier's keywords, as the user gave them."""

    head: HeadKind = _keyword(
        _Accepts(HeadKind, "'linear' or 'bitstrings'"),
        """{"linear", "bitstrings"}, default="linear"
        How the circuit's outputs become classes. "bitstrings" is ``VQC``'s model, and has no
        classical weights: class k's probability is that of the outcomes whose number, modulo the
        number of classes, is k.""",
        default="linear",
    )
    multiclass: Multiclass = _keyword(
        _Accepts(Multiclass, "'softmax', 'ovr' or 'ovo'"),
        """{"softmax", "ovr", "ovo"}, default="softmax"
        One circuit for all classes, a binary model for each class, or one for each pair.""",
        default="softmax",
    )
    protocol: Protocol = _keyword(
        _Accepts(Protocol, "'default' or 'textbook'"),
        """{"default", "textbook"}, default="default"
        The head, the loss and the starting weights. ``textbook_classifier`` describes the second.
        """,
        default="default",
    )
    class_weight: Literal["balanced"] | dict[Any, float] | None = _keyword(
        _Accepts(
            Literal["balanced"] | dict[Any, _Number] | None,
            "None, 'balanced' or a dict from class to a weight of 0 or more",
        ),
        """ "balanced" or dict, optional
        How much the rows of each class count. "balanced" makes all classes count alike.""",
    )
    label_smoothing: float | None = _keyword(
        _SHARE,
        """float, optional
        The part of each target that goes to all classes alike. By default, 0.""",
    )


#: What each keyword accepts, by its name.
KEYWORDS: dict[str, _Accepts] = {
    each.name: each.metadata["accepts"] for each in fields(ClassifierKeywords)
}


def parameters_help(keywords: type[SharedKeywords]) -> str:
    """Write the "Parameters" section for these keywords, indented for a class's docstring."""
    return "\n    ".join(f"{each.name} : {each.metadata['help']}" for each in fields(keywords))


#: The keywords that always count in a run's id. Never add to them: see ``stored_as``.
STORED_KEYWORDS = (
    "encoding ansatz input_params tied_weights feature_range n_qubits n_layers observables "
    "initial_weights head multiclass protocol class_weight optimizer learning_rate momentum "
    "batch_size epochs max_steps shots predict_shots validation_fraction patience alpha "
    "feature_noise label_smoothing initial_slopes budget_seconds budget_shots warm_start verbose "
    "random_state backend checkpoint"
)


@stored_as("Keywords", STORED_KEYWORDS)
@dataclass(kw_only=True, eq=False)
class Keywords(ClassifierKeywords):
    """An estimator's keywords, once checked. A regressor has the defaults of those it lacks."""

    # The checks give these one form.
    input_params: tuple[str, ...] | None = None
    initial_weights: Floats | None = None
    frozen: Bools | tuple[str, ...] | None = None
    checkpoint: Path | None = None

    #: The names of the keywords that the estimator has.
    own_names: tuple[str, ...] = field(default=(), compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the estimator's own keywords, by name."""
        return {name: getattr(self, name) for name in self.own_names}

    @property
    def tied_weights(self) -> tuple[str, ...]:
        """The names of the weights that the encoding and the ansatz share."""
        return tied_weights(self.encoding, self.ansatz, self.input_params)

    @property
    def loads_amplitudes(self) -> bool:
        """Whether a row is made into a state's amplitudes."""
        return loads_amplitudes(self.encoding, self.ansatz)

    def seed(self) -> int | None:
        """Give the seed of ``random_state``. A generator doesn't move, so a rerun finds its run."""
        return _draw_seed(deepcopy(self.random_state))

    def use_up_seed(self) -> None:
        """Move a generator on, so that the next fit differs, as in scikit-learn."""
        _draw_seed(self.random_state)


def _draw_seed(state: Seed) -> int | None:
    return state if state is None or isinstance(state, int) else int.from_bytes(state.bytes(4))


_TYPES: dict[str, Any] = {name: (accepts.type, None) for name, accepts in KEYWORDS.items()}
_Checked = create_model(
    "_Checked", __config__=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False), **_TYPES
)


def check_keywords(given: Mapping[str, Any]) -> Keywords:
    """Check keywords, and raise a ``ConfigError`` that names the first bad one.

    Those that are missing get their defaults. Any that a subclass has added are passed over.
    """
    try:
        checked = vars(_Checked.model_validate(given))
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise ConfigError(f"{name} must be {KEYWORDS[name].words}, not {given[name]!r}.") from None
    own = {name: value for name, value in checked.items() if name in given}
    keywords = Keywords(**own, own_names=tuple(own))
    if keywords.ansatz is None and keywords.encoding == "reuploading":
        raise ConfigError(
            "ansatz=None makes the encoding the whole model, but 'reuploading' needs an ansatz "
            "between its uploads. Pass your own circuit as encoding, or use ansatz='separable'."
        )
    if keywords.head == "bitstrings" and keywords.observables is not None:
        raise ConfigError("head='bitstrings' reads all the qubits, so it takes no observables.")
    return keywords
