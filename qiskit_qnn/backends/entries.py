"""The keys that each kind of entry in backends.toml takes."""

from numbers import Real
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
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


class _Entry(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True
    )

    shots: Count | None = None


class DeviceEntry(_Entry):
    """The keys of the hardware path."""

    max_copies: Count | None = None
    readout_correction: bool = True
    #: The noise factors to extrapolate to zero noise from.
    zne: Annotated[tuple[float, ...] | None, BeforeValidator(_noise_factors)] = None


class NativeEntry(_Entry):
    kind: Literal["native"] = "native"
    sampling: bool = False
    threads: Count | None = None

    @model_validator(mode="after")
    def _shots_need_sampling(self) -> Self:
        if self.shots is not None and not self.sampling:
            raise ValueError("'shots' needs sampling = true")
        return self


class AerEntry(DeviceEntry):
    """Plain Aer, or with ``device`` a rehearsal of the hardware path."""

    kind: Literal["aer"] = "aer"
    device: str | None = None
    depolarizing_error: Rate = 0.0
    readout_error: Rate = 0.0
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _options_suit_aer(self) -> Self:
        if self.options:
            from qiskit_qnn.backends.aer.options import check_options

            check_options(self.options)
        return self

    @model_validator(mode="after")
    def _one_source_of_noise(self) -> Self:
        rates = sorted(self.model_fields_set & {"depolarizing_error", "readout_error"})
        if rates and (self.device or "noise_model" in self.options):
            raise ValueError(f"{rates[0]!r} can't go with a device or a noise model")
        packing = sorted(self.model_fields_set & {"max_copies", "readout_correction", "zne"})
        if packing and not self.device:
            raise ValueError(f"{packing[0]!r} needs a 'device'")
        return self


class IbmEntry(DeviceEntry):
    kind: Literal["ibm"] = "ibm"
    device: str = "least_busy"
    account: str | None = None
    instance: str | None = None
    mode: Literal["job", "batch", "session"] = "job"
    twirling: bool = False
    dynamical_decoupling: bool = False
    max_qpu_seconds: Annotated[float, Field(ge=0)]


class ProviderEntry(DeviceEntry):
    """Any other ``BackendV2``. It holds an object, so it is given as a dict, not in a file."""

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
