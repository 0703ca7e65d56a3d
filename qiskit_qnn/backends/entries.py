"""The keys that each kind of entry in backends.toml takes."""

from numbers import Real
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from qiskit.providers import BackendV2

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
    readout_correction: bool = True
    #: The noise factors to extrapolate to zero noise from.
    zne: Annotated[tuple[float, ...] | None, BeforeValidator(_noise_factors)] = None


class SimulatorEntry(DeviceEntry):
    """The noise keys of both simulators. With ``device``, the entry rehearses that device."""

    device: str | None = None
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
        packing = sorted(self.model_fields_set & {"max_copies", "readout_correction", "zne"})
        if packing and not self.device:
            raise ValueError(f"{packing[0]!r} needs a 'device'")
        return self


class NativeEntry(SimulatorEntry):
    """An entry for this package's own simulator."""

    kind: Literal["native"] = "native"
    sampling: bool = False
    threads: Count | None = None

    @model_validator(mode="after")
    def _shots_and_noise_need_sampling(self) -> Self:
        for key in ("shots", "device", "depolarizing_error", "readout_error", "noise_model"):
            if getattr(self, key) and not self.sampling:
                raise ValueError(f"{key!r} needs sampling = true")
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
            from qiskit_qnn.backends.aer.options import check_options, refuse_shot_branching

            check_options(self.options)
            refuse_shot_branching(self.options, self.given_noise_model, self.readout_error)
        return self


class IbmEntry(DeviceEntry):
    """An entry for IBM's devices."""

    kind: Literal["ibm"] = "ibm"
    device: str = "least_busy"
    account: str | None = None
    instance: str | None = None
    mode: Literal["job", "batch", "session"] = "job"
    twirling: bool = False
    dynamical_decoupling: bool = False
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
