"""Bringing a model file or a checkpoint of format version 1 up to version 2."""

from typing import Any

import numpy as np
from qiskit.circuit import ParameterVector

from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.digests import digest
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.migrations import names

#: Version 1 kept two arrays of moments for every optimizer. These are the ones that each used.
MOMENTS = {
    "sgd": {},
    "nesterov": {"velocity": 0},
    "adam": {"mean": 0, "square": 1},
    "adagrad": {"square": 1},
}
# A job's fixed cost on a device, which version 1 counted in ``qpu_seconds`` and didn't store apart.
_JOB_SECONDS = 2.0
# Version 1 stored only the protocol's name. These are the choices that it stood for.
_BOTH_RECIPES = {
    "label_smoothing": 0.1,
    "batch_rule": "at least",
    "penalty_factors": (1.0, 0.3, 0.1),
    "starts_at_class_shares": False,
}
_RECIPES: dict[str, dict[str, Any]] = {
    "default": {"binary_head": "linear", "starting_weights": "normal", "shot_rule": "few"},
    "textbook": {"binary_head": "offset", "starting_weights": "uniform", "shot_rule": "equal"},
}


def from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a version 1 file to version 2."""
    old = document["fitted"]
    old = {**old, "architecture": _with_own_weights(old["architecture"])}
    fitted = {
        "setup": _setup(old, document["keywords"]["backend"]),
        "state": _state(old),
        "batches_per_epoch": old["batches_per_epoch"],
    }
    was_stopped = bool(old["finished"] and old["state"]["remaining"].any())
    keywords = _with_own_weights(document["keywords"])
    return {**document, "keywords": keywords, "fitted": fitted, "was_stopped": was_stopped}


def _with_own_weights(parts: dict[str, Any]) -> dict[str, Any]:
    """Rename an ansatz's parameters if some are named as features, so that they stay weights.

    In version 1 all of an ansatz's parameters were weights. The new names keep their order.
    """
    encoding, ansatz = parts["encoding"], parts["ansatz"]
    if not names.uploads_again(encoding, ansatz):
        return parts
    name = f"not_{encoding.parameters[0].vector.name}"
    weights = ParameterVector(name, ansatz.num_parameters)
    return {**parts, "ansatz": ansatz.assign_parameters(list(weights))}


def _setup(old: dict[str, Any], backend: Any) -> dict[str, Any]:
    """The fields of ``Setup``, from a version 1 model."""
    architecture, settings = dict(old["architecture"]), dict(old["settings"])
    protocol, n_features = architecture.pop("protocol"), architecture["n_features"]
    is_textbook, has_shots = protocol == "textbook", settings["shots"] > 0
    architecture["recipe"] = {
        "name": protocol,
        "always_validates_every_step": is_textbook,
        **_BOTH_RECIPES,
        **_RECIPES[protocol],
    }
    settings |= {
        "final_rate_fraction": settings.pop("final_share"),
        "batch_rule": "at least",
        "validates_every_step": has_shots or is_textbook,
        "feature_noise": _feature_noise(old),
        "groups_shifts": False,
    }
    bounds = {end: np.full(n_features, float(old["scaler"][end])) for end in ("low", "high")}
    kept = ("feature_names", "classes", "target_scale", "task_digest")
    return {
        **{name: old[name] for name in kept},
        "architecture": architecture,
        "settings": settings,
        "initial_slopes": max(0.15, 1.5 / n_features**0.75),
        "scaler": old["scaler"] | bounds,
        "rows_seen": {"count": old["rows_seen"], "lowest_hashes": np.zeros(0, np.intp)},
        "backend_digest": _backend_digest(old["backend_digest"], backend),
    }


def _feature_noise(old: dict[str, Any]) -> float:
    """Work out the noise on the features, which version 1 derived and didn't store."""
    architecture, settings = old["architecture"], old["settings"]
    if settings["shots"] or not settings["alpha"] or old["classes"] is None:
        return 0.0
    noise = min(0.6, 1.2 * float((architecture["n_features"] / old["rows_seen"]) ** 0.75))
    return noise if noise > 0.05 and architecture["encoding"] == "reuploading" else 0.0


def _backend_digest(old_digest: str, stored_backend: Any) -> str:
    """Today's digest of the backend that trained the model, if it is still set up here."""
    for candidate in (stored_backend, "exact", "sampled", "aer"):
        try:
            backend = resolve_backend(candidate)
        except ConfigError:
            continue
        if digest(names.backend_identity(backend)) == old_digest:
            return digest(backend.identity())
    return old_digest


def _state(old: dict[str, Any]) -> dict[str, Any]:
    """The fields of ``State``, from a version 1 model."""
    state, history = dict(old["state"]), old["history"]
    moments, best = state.pop("moments"), state["best"]
    so_far = np.where(np.isfinite(best["loss"])[:, None], best["weights"], state["weights"])
    is_settled = old["finished"] or not np.array_equal(old["weights"], so_far)
    numbers = ("step", "loss", "validation_score", "validation_loss", "gradient_norm", "shots")
    columns = {name: np.array([record[name] for record in history], float) for name in numbers}
    jobs = {str(place): record["job_id"] for place, record in enumerate(history)}
    usage = old["usage"]
    overhead = min(usage["qpu_seconds"], _JOB_SECONDS * usage["jobs"])
    return {
        **state,
        "optimizer": {
            name: moments[place] for name, place in MOMENTS[old["settings"]["optimizer"]].items()
        },
        "history": {**columns, "job_id": jobs},
        "usage": usage | {"overhead_seconds": overhead},
        "memory": old["memory"],
        "result": old["weights"] if is_settled else None,
    }
