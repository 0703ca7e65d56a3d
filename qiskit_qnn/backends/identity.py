"""Describing a backend for a run's identity, by all that can change results and nothing else.

A simulator is known by its whole configuration, noise included. A provider's device is known by
what stays the same while its calibration drifts, or a paid run would start anew and pay twice.
"""

import inspect
import re
from collections.abc import Mapping
from io import IOBase
from logging import Logger
from typing import Any
from weakref import WeakKeyDictionary

from qiskit.providers import BackendV2
from qiskit.transpiler import Target

from qiskit_qnn.backends.config import Entry
from qiskit_qnn.runs.identity import (
    describe,
    full_name,
    hashed,
    is_from_library,
    is_unidentified,
    unidentified,
)

#: Entry keys that say who pays, how much or how fast. Every other key counts.
KEYS_THAT_DONT_COUNT = frozenset(
    {"account", "instance", "max_qpu_seconds", "max_shots", "mode", "threads"}
)
# Options that each job sets anew, or that only spread the work or log it.
_IDLE_OPTIONS = re.compile(
    "shots|memory|seed_simulator|executor|fusion_verbose|mps_log_data|.*(parallel|threads).*"
)
# Names of things that say how a device is reached. They may be secret, and are never stored.
_ACCESS = re.compile(
    "account|api_?key|auth|client|connection|credential|password|provider|secret|service|session"
    "|timeout|token",
    re.IGNORECASE,
)
# These count in another way, or not at all.
_OF_EVERY_BACKEND = {"name", "description", "online_date", "backend_version", "options", "target"}
_WITHOUT_EFFECT = (type(None), Logger, IOBase)
_FIRST_SEEN: WeakKeyDictionary[BackendV2, dict[str, Any]] = WeakKeyDictionary()


def identify(entry: Entry, device_object: BackendV2 | None = None) -> dict[str, Any]:
    """Give the settings of a backend that can change results, as plain data.

    Keys at their default are left out, so that a release that adds a key finds its old runs. An
    object that can't be identified gets a new token from each call, so keep the result.

    Parameters
    ----------
    entry
        The backend's entry.
    device_object
        The fake or IBM backend that the user passed, if the entry was made from one.
    """
    identity: dict[str, Any] = {"kind": entry.kind}
    for key, field in type(entry).model_fields.items():
        value = getattr(entry, key)
        if key == "options":
            value = _counted(value)
        if isinstance(value, BackendV2):
            device_object = value
        elif key not in KEYS_THAT_DONT_COUNT and value != field.get_default(
            call_default_factory=True
        ):
            identity[key] = describe(value)
    # An IBM device's name, which the entry holds, says which machine it is.
    if device_object is not None and entry.kind != "ibm":
        identity["device"] = device_object.name
        identity.update({f"device.{key}": item for key, item in _device(device_object).items()})
    return identity


def _device(device: BackendV2) -> dict[str, Any]:
    """Describe a ``BackendV2`` by its class, gates, options and, if it is simulated, its noise."""
    from qiskit.providers.fake_provider import GenericBackendV2
    from qiskit_aer import AerSimulator
    from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

    is_simulator = isinstance(device, AerSimulator | GenericBackendV2 | FakeBackendV2)
    target = device.target
    # A snapshot's noise comes from its target alone, and its first job overwrites its options.
    options = {} if isinstance(device, FakeBackendV2) else _changed_options(device)
    parts: dict[str, Any] = {"class": full_name(type(device)), "gates": _gates(target)}
    if is_simulator:
        parts["calibration"] = _calibration(target)
    else:
        # A token would make a paid run start anew each time.
        options = {key: _or_its_class(value) for key, value in options.items()}
    if isinstance(device, GenericBackendV2) and _has_noise_of_its_target(device):
        options.pop("noise_model", None)
    if isinstance(device, AerSimulator) and type(device) is not AerSimulator:
        # Its code may do anything, and to repeat its work costs no money.
        parts["code"] = unidentified(device)
    parts["options"] = describe(options)
    parts["attributes"] = _attributes(device)
    return {key: part for key, part in parts.items() if part}


def _counted(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the options that can change results, and drop those that may be secret."""
    return {
        key: value
        for key, value in options.items()
        if not (_IDLE_OPTIONS.fullmatch(key) or _ACCESS.search(key))
    }


def _changed_options(device: BackendV2) -> dict[str, Any]:
    """Give the options that count, less those at their default: an upgrade may add more."""
    defaults = dict((device._default_options() or {}).items())
    return {
        key: value
        for key, value in _counted(dict((device.options or {}).items())).items()
        if key not in defaults or describe([value]) != describe([defaults[key]])
    }


def _or_its_class(value: object) -> Any:
    """Describe a value, or name its class if it can't be described."""
    plain = describe(value)
    return f"<{full_name(type(value))}>" if is_unidentified(plain) else plain


def _has_noise_of_its_target(device: Any) -> bool:
    """Whether a ``GenericBackendV2``'s noise model is just the one that its first job builds."""
    from qiskit_aer.noise import NoiseModel

    if device._sim is None:
        return True
    return bool(describe(device.options.noise_model) == describe(NoiseModel.from_backend(device)))


def _gates(target: Target) -> str:
    """Hash the target's gates, with the qubits and couplers that each is offered on."""
    # Aer lists as many qubits as this machine's memory holds, so their number mustn't count.
    is_unbounded = target.build_coupling_map() is None
    places = {
        name: [] if is_unbounded else sorted(filter(None, target[name]))
        for name in target.operation_names
    }
    return hashed("gates", describe(places))


def _calibration(target: Target) -> str:
    """Hash the target's error rates, durations and qubit properties."""
    gates = {
        name: {
            str(qubits): [measured.error, measured.duration]
            for qubits, measured in target[name].items()
            if measured is not None
        }
        for name in target.operation_names
    }
    qubits = [
        [getattr(qubit, key, None) for key in ("t1", "t2", "frequency")]
        for qubit in target.qubit_properties or ()
    ]
    return hashed("calibration", describe([gates, qubits, target.dt]))


def _attributes(device: BackendV2) -> dict[str, Any]:
    """Describe the attributes that set one instance of a class apart from another.

    They are any simulator or noise model that it holds and, if the user wrote the class, the
    constructor's arguments. The rest may be counters or caches, which change as the device is used.
    """
    from qiskit.providers.fake_provider import GenericBackendV2
    from qiskit_aer import AerSimulator
    from qiskit_aer.noise import NoiseModel
    from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

    arguments = {
        name
        for cls in type(device).__mro__
        if "__init__" in vars(cls) and not is_from_library(cls)
        for name in inspect.signature(vars(cls)["__init__"]).parameters
    } - _OF_EVERY_BACKEND
    # These two make a simulator of their own for their first job.
    caches = ("sim", "_sim") if isinstance(device, GenericBackendV2 | FakeBackendV2) else ()
    found = {}
    for name, value in vars(device).items():
        if name in caches or isinstance(value, _WITHOUT_EFFECT) or _ACCESS.search(name):
            continue
        is_argument = name.lstrip("_") in arguments
        if isinstance(value, AerSimulator | GenericBackendV2 | FakeBackendV2) or (
            is_argument and isinstance(value, BackendV2)
        ):
            found[name] = hashed("backend", [value.name, _device(value)])
        elif is_argument or isinstance(value, NoiseModel):
            found[name] = describe(value)
    if arguments - {name.lstrip("_") for name in vars(device)}:
        return _first_plain_attributes(device) | found
    return found


def _first_plain_attributes(device: BackendV2) -> dict[str, Any]:
    """Describe the device's attributes that hold plain data, as they were when first seen.

    They stand for a constructor's argument that is kept under another name. Later values aren't
    used, because some of the attributes may be counters.
    """
    if device not in _FIRST_SEEN:
        described = {
            name: describe(value)
            for name, value in vars(device).items()
            if name.lstrip("_") not in _OF_EVERY_BACKEND and not _ACCESS.search(name)
        }
        _FIRST_SEEN[device] = {k: v for k, v in described.items() if v and not is_unidentified(v)}
    return _FIRST_SEEN[device]
