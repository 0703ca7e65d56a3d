"""How release 0.1 identified a backend. Frozen: any change here loses its stored runs."""

from typing import Any

from qiskit.providers import BackendV2

from qiskit_qnn.backends.identity import KEYS_THAT_DONT_COUNT, identify

_DEVICE_KEYS = {"device", "max_copies", "readout_correction"}
_KEYS = {
    "native": {"sampling"},
    "aer": {"depolarizing_error", "readout_error", "options", *_DEVICE_KEYS},
    "ibm": _DEVICE_KEYS,
    "provider": _DEVICE_KEYS,
}


def backend_identity(backend: Any) -> dict[str, Any] | None:
    """What a resolved backend's ``identity()`` gave in that release.

    None if the backend couldn't have been given then, or if others had the same identity.
    """
    entry = backend.entry
    kind, device = entry.kind, getattr(entry, "device", None)
    # The built-in ``fake_fez`` was an Aer entry, whichever simulator runs it now.
    is_rehearsal = kind in ("aer", "native") and device is not None
    known = {"kind", "shots", *KEYS_THAT_DONT_COUNT, *_KEYS.get(kind, ())}
    if kind not in _KEYS or _changed_keys(entry) - known - (
        _DEVICE_KEYS if is_rehearsal else set()
    ):
        return None
    packing = {
        "max_copies": getattr(entry, "max_copies", None),
        "readout_correction": getattr(entry, "readout_correction", True),
    }
    if is_rehearsal:
        options = identify(entry).get("options", {})
        if options.keys() - {"method", "precision"} or _has_edited_snapshot(backend):
            return None
        return {"kind": "aer", "device": device, **packing, **options}
    if kind == "native":
        return {"kind": kind, "sampling": entry.sampling, "shots": entry.shots}
    if kind == "aer":
        rates = {key: getattr(entry, key) for key in ("depolarizing_error", "readout_error")}
        return {"kind": kind, **rates, "options": _aer_options(entry.options)}
    if kind == "provider" and _is_simulator(entry.device):
        return None
    name = entry.device.name if kind == "provider" else device
    return {"kind": kind, "device": name, "shots": entry.shots, **packing}


def _changed_keys(entry: Any) -> set[str]:
    """The entry's keys whose values aren't the defaults."""
    fields = type(entry).model_fields
    return {
        key for key, value in entry if value != fields[key].get_default(call_default_factory=True)
    }


def _aer_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in given.items() if "parallel" not in key}
    if noise := options.get("noise_model"):
        errors = noise.to_dict(serializable=True)["errors"]
        options["noise_model"] = [{k: v for k, v in e.items() if k != "id"} for e in errors]
        options["basis_gates"] = noise.basis_gates
    return options


def _is_simulator(device: BackendV2) -> bool:
    """Whether the device is a simulator, whose name in that release didn't tell its noise."""
    from qiskit.providers.fake_provider import GenericBackendV2
    from qiskit_aer import AerSimulator

    return isinstance(device, AerSimulator | GenericBackendV2)


def _has_edited_snapshot(backend: Any) -> bool:
    """Whether the backend was made from an object that differs from the snapshot of its name."""
    given = [value for value in vars(backend).values() if isinstance(value, BackendV2)]
    if not given:
        return False
    from qiskit_ibm_runtime import fake_provider

    kind = type(given[0])
    is_stock = getattr(fake_provider, kind.__name__, None) is kind
    return not is_stock or identify(backend.entry, given[0]) != identify(backend.entry, kind())
