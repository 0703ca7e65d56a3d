"""Turning what a user passes as ``backend`` into a ``Backend``.

Each kind is imported when it is asked for: Numba, Aer and IBM's client all take a while.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from qiskit.providers import BackendV2

from qiskit_qnn.backends.config import (
    AerEntry,
    DeviceEntry,
    Entry,
    IbmEntry,
    NativeEntry,
    ProviderEntry,
    load_config,
    parse_entry,
    refuse_shot_branching,
)
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.notices import notify

BackendLike: TypeAlias = str | Mapping[str, Any] | BackendV2 | Backend | None


def resolve_backend(backend: BackendLike) -> Backend:
    """Build the backend that a ``backend=`` argument stands for. Nothing connects or compiles.

    Parameters
    ----------
    backend : str, dict, BackendV2, Backend or None
        The name of an entry in backends.toml, a dict with an entry's keys, or a Qiskit backend.
        None gives the default entry, and a ``Backend`` is returned as it is.

    Returns
    -------
    Backend
        It needs no backends.toml afterwards, so it can be sent to a worker.

    Raises
    ------
    ConfigError
        If the name is unknown, or the entry has a wrong key or value.

    Examples
    --------
    >>> backend = resolve_backend({"kind": "native", "sampling": True, "shots": 256})
    >>> backend.shots, backend.has_shot_noise
    (256, True)
    """
    if isinstance(backend, Backend):
        return backend
    if backend is None or isinstance(backend, str):
        config = load_config()
        name = config.default if backend is None else backend
        return _build(name, config.entry(name))
    if isinstance(backend, BackendV2):
        return _from_object(ProviderEntry(device=backend))
    if not isinstance(backend, Mapping):
        raise ConfigError(
            "backend must be None, an entry's name, a dict with an entry's keys or a Qiskit "
            f"BackendV2, not {type(backend).__name__}."
        )
    entry = parse_entry(backend, "The backend dict")
    if isinstance(entry, IbmEntry):
        # A dict spends from the 'ibm' entry's ledger, and can lower that cap but not raise it.
        cap = _ibm_entry().max_qpu_seconds
        if entry.max_qpu_seconds > cap:
            notify(f"The cap stays at the 'ibm' entry's {cap:g} s: raise it in backends.toml.")
            entry = entry.model_copy(update={"max_qpu_seconds": cap})
        return _build("ibm", entry)
    return _build(entry.kind, entry)


def _build(name: str, entry: Entry) -> Backend:
    if isinstance(entry, NativeEntry | AerEntry) and entry.device is not None:
        from qiskit_qnn.backends.hardware.rehearsal import RehearsalBackend

        return RehearsalBackend(name, entry)
    if isinstance(entry, NativeEntry) and entry.has_noise:
        from qiskit_qnn.backends.native.noisy.backend import NoisyBackend

        return NoisyBackend(name, entry)
    if isinstance(entry, NativeEntry) and entry.processor == "cuda":
        from qiskit_qnn.backends.native.cuda.backend import CudaBackend

        return CudaBackend(name, entry)
    if isinstance(entry, NativeEntry):
        from qiskit_qnn.backends.native import NativeBackend

        return NativeBackend(name, entry)
    if isinstance(entry, AerEntry):
        from qiskit_qnn.backends.aer import AerBackend

        return AerBackend(name, entry)
    if isinstance(entry, IbmEntry):
        from qiskit_qnn.backends.ibm import IbmBackend

        return IbmBackend(name, entry)
    return _from_object(entry)


def _from_object(entry: ProviderEntry) -> Backend:
    """Build the backend for a ``BackendV2``: IBM's own, a fake one, a simulator or another's."""
    from qiskit_aer import AerSimulator
    from qiskit_ibm_runtime import IBMBackend
    from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

    device = entry.device
    given = entry.model_dump(include=set(DeviceEntry.model_fields), exclude_unset=True)
    if isinstance(device, IBMBackend):
        from qiskit_qnn.backends.ibm import IbmBackend

        if entry.max_shots is not None:
            raise ConfigError(
                f"'max_shots' can't cap {device.name}, because IBM bills by time. Remove it, and "
                "set max_qpu_seconds under [backends.ibm] in backends.toml."
            )
        ibm_entry = _ibm_entry().model_copy(update={"device": device.name, **given})
        return IbmBackend("ibm", ibm_entry, device)
    if isinstance(device, FakeBackendV2):
        from qiskit_qnn.backends.hardware.rehearsal import RehearsalBackend

        rehearsed = NativeEntry(sampling=True, device=device.name, **given)
        return RehearsalBackend(device.name, rehearsed, device)
    from qiskit_qnn.backends.providers.backend import FreeProviderBackend, PaidProviderBackend

    if not isinstance(device, AerSimulator):
        return PaidProviderBackend(device.name, entry)
    try:
        refuse_shot_branching(dict(device.options.items()), device.options.noise_model)
    except ValueError as error:
        raise ConfigError(f"Backend {device.name!r}: {error}.") from None
    if not given.get("readout_correction", given.get("gate_correction")):
        # A user who builds a simulator wants to see its noise.
        entry = entry.model_copy(update={"readout_correction": False})
    return FreeProviderBackend(device.name, entry)


def _ibm_entry() -> IbmEntry:
    """Read the entry called ``ibm``, whose cap also holds for IBM objects and dicts."""
    config = load_config()
    entry = config.entry("ibm")
    if not isinstance(entry, IbmEntry):
        raise ConfigError(
            f"{config.source}: an IBM backend given as an object or a dict is capped by the "
            "entry 'ibm', which must have kind = \"ibm\"."
        )
    return entry
