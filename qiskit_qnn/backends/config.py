"""Reading backends.toml, and the keys that each kind of entry in it takes.

An error names the file, the entry and the accepted values.
"""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from qiskit import QuantumCircuit
from qiskit.providers import BackendV2

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.files import with_home

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the repository's file inside the package; a checkout has it one level up.
BUILT_IN = next(filter(Path.exists, (p / "backends.toml" for p in (_PACKAGE, _PACKAGE.parent))))
_SECRETS = ("token", "apikey", "password", "secret")
_AER_METHODS = (
    "automatic",
    "density_matrix",
    "matrix_product_state",
    "statevector",
    "tensor_network",
)
#: Aer's options that each call sets, with what to do instead.
_OUR_AER_OPTIONS = {
    "shots": "set 'shots' in the entry itself",
    "seed_simulator": "use random_state, since one fixed seed would repeat the noise every step",
}

Count = Annotated[int, Field(gt=0, le=10**12)]
Rate = Annotated[float, Field(ge=0, le=1)]


def _noise_factors(value: object) -> object:
    if value is None:
        return None
    listed = list(value) if isinstance(value, list | tuple | range | np.ndarray) else []
    numbers = [float(f) for f in listed if isinstance(f, Real) and not isinstance(f, bool)]
    if len(set(numbers)) < max(2, len(listed)) or not all(1 <= f <= 99 for f in numbers):
        raise ValueError("should be two or more different factors from 1 to 99, such as [1, 3, 5]")
    return tuple(sorted(numbers))


def _qubit_numbers(value: object) -> object:
    if value is None:
        return None
    listed = list(value) if isinstance(value, list | tuple | set | range | np.ndarray) else []
    if not listed or not all(np.issubdtype(type(q), np.integer) for q in listed):
        raise ValueError("should list the numbers of physical qubits, such as [0, 1, 2, 3]")
    if min(listed) < 0:
        raise ValueError("should list qubits that are numbered from 0")
    return tuple(sorted(set(map(int, listed))))


def _noise_model(value: object) -> object:
    from qiskit_aer.noise import NoiseModel

    if value is not None and not isinstance(value, NoiseModel):
        raise ValueError("should be one of Aer's NoiseModels, in a backend dict")
    return value


class _Entry(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True
    )

    shots: Count | None = None


class DeviceEntry(_Entry):
    """The keys of every entry that runs on a device, real or rehearsed."""

    max_copies: Count | None = None
    #: The physical qubits that may be used.
    qubits: Annotated[tuple[int, ...] | None, BeforeValidator(_qubit_numbers)] = None
    readout_correction: bool = True
    #: Whether the correction of readout, if it is on, also divides out the gates' damping.
    gate_correction: bool = True
    #: The noise factors to extrapolate to zero noise from.
    zne: Annotated[tuple[float, ...] | None, BeforeValidator(_noise_factors)] = None

    @model_validator(mode="after")
    def _gate_correction_needs_readout_correction(self) -> Self:
        is_asked_for = self.gate_correction and "gate_correction" in self.model_fields_set
        if is_asked_for and not self.readout_correction:
            raise ValueError("'gate_correction' needs 'readout_correction', which is off")
        return self


class _IbmDeviceEntry(DeviceEntry):
    """The keys of an IBM device, real or rehearsed."""

    twirling: bool = False
    dynamical_decoupling: bool = False


class SimulatorEntry(_IbmDeviceEntry):
    """The noise keys of both simulators. With ``device``, the entry rehearses that device."""

    device: str | None = None
    noise: Literal["realistic", "calibration"] = "realistic"
    #: The size of the errors that realistic noise adds to the listed ones, and the seed of them.
    noise_scale: Annotated[float, Field(ge=0, le=100)] = 1.0
    noise_seed: Annotated[int, Field(ge=0)] = 0
    depolarizing_error: Rate = 0.0
    readout_error: Rate = 0.0
    #: An Aer ``NoiseModel``. Naming its class here would import Aer for every backend.
    noise_model: Annotated[Any, AfterValidator(_noise_model)] = None

    @property
    def has_noise(self) -> bool:
        rates = self.depolarizing_error or self.readout_error
        return bool(rates or self.device or self.given_noise_model is not None)

    @property
    def given_noise_model(self) -> Any:
        return self.noise_model

    @model_validator(mode="after")
    def _one_source_of_noise(self) -> Self:
        rates = sorted(self.model_fields_set & {"depolarizing_error", "readout_error"})
        if rates and (self.device or self.given_noise_model is not None):
            raise ValueError(f"{rates[0]!r} can't go with a device or a noise model")
        if self.device and self.given_noise_model is not None:
            raise ValueError("a rehearsal takes its noise from its device, not 'noise_model'")
        given, of_realism = self.model_fields_set, {"noise_scale", "noise_seed"}
        of_devices = {*_IbmDeviceEntry.model_fields, "noise", *of_realism} - {"shots"}
        if given & of_devices and not self.device:
            raise ValueError(f"{min(given & of_devices)!r} needs a 'device'")
        if given & of_realism and self.noise != "realistic":
            raise ValueError(f"{min(given & of_realism)!r} needs noise = 'realistic'")
        return self


class NativeEntry(SimulatorEntry):
    """An entry for this package's own simulator."""

    kind: Literal["native"] = "native"
    sampling: bool = False
    threads: Count | None = None
    processor: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["double", "single"] = "double"

    @model_validator(mode="after")
    def _shots_and_noise_need_sampling(self) -> Self:
        for key in ("shots", "device", "depolarizing_error", "readout_error", "noise_model"):
            if getattr(self, key) and not self.sampling:
                raise ValueError(f"{key!r} needs sampling = true")
        return self

    @model_validator(mode="after")
    def _cuda_is_exact(self) -> Self:
        if self.processor == "cuda" and self.sampling:
            raise ValueError("processor = 'cuda' is exact, so it can't go with sampling = true")
        if self.precision == "single" and self.processor != "cuda":
            raise ValueError("precision = 'single' needs processor = 'cuda'")
        return self


class AerEntry(SimulatorEntry):
    """An entry for Qiskit Aer. ``options`` go to ``AerSimulator``, and may hold a noise model."""

    kind: Literal["aer"] = "aer"
    options: dict[str, Any] = {}

    @property
    def given_noise_model(self) -> Any:
        return self.options.get("noise_model", self.noise_model)

    @model_validator(mode="after")
    def _options_suit_aer(self) -> Self:
        if self.noise_model is not None and "noise_model" in self.options:
            raise ValueError("'noise_model' is given twice: as a key, and among the options")
        if self.options:
            _check_aer_options(self.options)
            refuse_shot_branching(self.options, self.given_noise_model, self.readout_error)
        return self


class IbmEntry(_IbmDeviceEntry):
    """An entry for IBM's devices."""

    kind: Literal["ibm"] = "ibm"
    device: str = "least_busy"
    account: str | None = None
    instance: str | None = None
    mode: Literal["job", "batch", "session"] = "job"
    max_qpu_seconds: Annotated[float, Field(ge=0)]


class ProviderEntry(DeviceEntry):
    """An entry for any other ``BackendV2``. It holds an object, so it is given as a dict."""

    kind: Literal["provider"] = "provider"
    device: BackendV2
    max_shots: Count | None = None


Entry = NativeEntry | AerEntry | IbmEntry | ProviderEntry

KINDS: dict[str, type[Entry]] = {
    "aer": AerEntry,
    "ibm": IbmEntry,
    "native": NativeEntry,
    "provider": ProviderEntry,
}


@dataclass(frozen=True)
class Config:
    """The built-in entries, overlaid with those of ``source``."""

    default: str
    entries: Mapping[str, Entry]
    source: str

    def entry(self, name: str) -> Entry:
        """Look up an entry by its name, or raise ``ConfigError``."""
        if name not in self.entries:
            raise ConfigError(
                f"Unknown backend {name!r} (read from {self.source}). "
                f"Accepted: {_listed(self.entries)}."
            )
        return self.entries[name]


def load_config() -> Config:
    """Read the file that ``QISKIT_QNN_BACKENDS`` names, else the working folder's, if any."""
    named = os.environ.get("QISKIT_QNN_BACKENDS")
    path = with_home(Path(named or "backends.toml")).absolute()
    if not named and not path.exists():
        return _built_in()
    try:
        return _over_built_in(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: save it as UTF-8.") from error


def parse_entry(table: object, where: str) -> Entry:
    """Validate a table of keys as an entry. ``where`` begins any error message."""
    if not isinstance(table, Mapping):
        raise ConfigError(f"{where}: must be a table with a 'kind'. Accepted: {_listed(KINDS)}.")
    _refuse_secrets(table, where)
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        problem = "no 'kind'" if kind is None else f"unknown kind {kind!r}"
        raise ConfigError(f"{where}: {problem}. Accepted: {_listed(KINDS)}.")
    plain = {key: v.item() if isinstance(v, np.generic) else v for key, v in table.items()}
    try:
        return KINDS[kind].model_validate(plain)
    except ValidationError as error:
        problems = " ".join(_describe(problem, kind) for problem in error.errors())
        # Not chained: pydantic's own message quotes the whole entry.
        raise ConfigError(f"{where}: {problems}") from None


def refuse_shot_branching(
    options: Mapping[str, Any], noise_model: Any, readout_error: float = 0.0
) -> None:
    """Raise a ``ValueError`` for a mix of options and noise that Aer gets wrong."""
    misreads = readout_error or (noise_model and "measure" in noise_model.noise_instructions)
    if misreads and options.get("shot_branching_enable"):
        raise ValueError(
            "the option 'shot_branching_enable' is refused with readout error, because Aer then "
            "gives wrong counts"
        )


@lru_cache(maxsize=1)
def _built_in() -> Config:
    text = BUILT_IN.read_text(encoding="utf-8")
    return _overlay(Config("", {}, ""), text, "the built-in backends.toml")


@lru_cache(maxsize=1)  # Every prediction reads the file, which has rarely changed.
def _over_built_in(text: str, source: str) -> Config:
    return _overlay(_built_in(), text, source)


def _overlay(base: Config, text: str, source: str) -> Config:
    """Parse a file's text, and add its entries to those of ``base``."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{source} is not valid TOML: {error}.") from error
    _refuse_secrets(document, source)
    if unknown := sorted(document.keys() - {"backends", "default"}):
        raise ConfigError(f"{source}: unknown key {unknown[0]!r}. Accepted: 'backends', 'default'.")
    tables = document.get("backends", {})
    if not isinstance(tables, dict):
        raise ConfigError(f"{source}: 'backends' must hold tables, written [backends.NAME].")
    entries = dict(base.entries)
    for name, table in tables.items():
        entries[name] = parse_entry(table, f"{source}, entry {name!r}")
    default = document.get("default", base.default)
    if not isinstance(default, str) or default not in entries:
        raise ConfigError(
            f"{source}: default = {default!r} names no entry. Accepted: {_listed(entries)}."
        )
    return Config(default, entries, source)


def _describe(problem: Mapping[str, Any], kind: str) -> str:
    """Put one of pydantic's validation errors into a sentence."""
    if not problem["loc"]:
        return f"{problem['ctx']['error']}."
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. Kind {kind!r} accepts {_listed(KINDS[kind].model_fields)}."
    if problem["type"] == "missing":
        return f"kind {kind!r} needs {key!r}."
    wanted = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{key!r} {wanted}, not {problem['input']!r}."


def _refuse_secrets(table: Mapping[str, Any], where: str) -> None:
    for key, value in table.items():
        if isinstance(value, Mapping):
            _refuse_secrets(value, f"{where}, in {key!r}" if key != "backends" else where)
        elif any(word in str(key).lower().replace("_", "") for word in _SECRETS):
            raise ConfigError(
                f"{where}: {key!r} is refused, because a token kept here gets shared. Remove it, "
                "and save it with QiskitRuntimeService.save_account(token=...) or set "
                "QISKIT_IBM_TOKEN."
            )


def _check_aer_options(options: Mapping[str, Any]) -> None:
    """Raise a ``ValueError`` that names the option at fault and what is accepted."""
    from qiskit_aer import AerError, AerSimulator
    from qiskit_aer.noise import NoiseModel

    accepted = sorted(set(AerSimulator().options) - set(_OUR_AER_OPTIONS))
    for key, value in options.items():
        if key in _OUR_AER_OPTIONS:
            raise ValueError(f"the option {key!r} is refused: {_OUR_AER_OPTIONS[key]}")
        if key not in accepted:
            raise ValueError(f"unknown option {key!r}. Accepted: {', '.join(accepted)}")
        if key == "method" and value not in _AER_METHODS:
            methods = ", ".join(_AER_METHODS)
            raise ValueError(f"the option method = {value!r} must be one of {methods}")
        if key == "noise_model" and not isinstance(value, NoiseModel):
            raise ValueError("the option 'noise_model' must be a NoiseModel, in a backend dict")
    probe = QuantumCircuit(1)
    probe.measure_all()
    plain = {key: value for key, value in options.items() if key != "noise_model"}
    try:
        result = AerSimulator(**plain).run(probe, shots=1).result()
    except (AerError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"Aer refuses the options {plain}: {reason}") from error
    if not result.success:
        raise ValueError(f"Aer refuses the options {plain}: {result.status}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
