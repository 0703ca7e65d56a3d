"""The record of how a model was trained and used, as plain data for a paper's appendix.

It names no account, instance or folder, so it can be published as it is.
"""

import copy
import json
import platform
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from typing import Any

from qiskit.providers import BackendV2

from qiskit_qnn.backends.identity import KEYS_THAT_DONT_COUNT
from qiskit_qnn.backends.protocol import Backend, Evaluator, Usage
from qiskit_qnn.errors import StorageError
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.training.fitted import Fitted, Predictor

_PACKAGES = "qiskit-qnn qiskit qiskit-aer qiskit-ibm-runtime numpy scipy scikit-learn numba"
# These are recorded in another form, or say nothing of the model.
_LEFT_OUT = {"backend", "checkpoint", "random_state", "verbose", "warm_start"}
_OF_THE_MODEL = "encoding ansatz n_features n_qubits n_layers head_kind multiclass feature_range"
_LONGEST_LIST = 256


@cache
def versions() -> dict[str, str]:
    """Give the versions of Python and of the packages that a result depends on."""
    return {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES.split()}


def record_fit(
    keywords: Keywords, backend: Backend, evaluator: Evaluator, previous: Fitted | None
) -> dict[str, Any]:
    """Record what only the fit knows, on top of the record of the model that it began with."""
    given = {k: v for k, v in keywords.as_dict().items() if k not in _LEFT_OUT and v is not None}
    spent = evaluator.provenance()
    setting = {
        "versions": versions(),
        "keywords": {name: _plain(value) for name, value in given.items()},
        "backend": _described(backend),
        "device": spent.get("device"),
    }
    record = setting | {"jobs": spent.get("jobs", [])}
    if previous is None:
        return record
    before = previous.provenance or {}
    if _agree(before, setting):  # A long series of partial fits has one record.
        return before | {"jobs": before["jobs"] + record["jobs"]}
    before = provenance_of(previous)
    return record | {"earlier_fits": [*before.pop("earlier_fits"), before]}


def with_prediction(fitted: Fitted, predictor: Predictor, n_rows: int) -> Fitted:
    """Add a prediction that has run on a device to the model's record. Like ones are summed."""
    record = fitted.provenance or {}
    setting = {
        "versions": versions(),
        "backend": _described(predictor.backend),
        "device": predictor.evaluator.provenance()["device"],
        "shots": predictor.shots,
    }
    others = [each for each in record.get("predictions", ()) if not _agree(each, setting)]
    so_far: dict[str, Any] = next(
        (each for each in record.get("predictions", ()) if _agree(each, setting)),
        {"rows": 0, "usage": {}, "jobs": []},
    )
    summed = {
        "rows": so_far["rows"] + n_rows,
        "usage": asdict(Usage(**so_far["usage"]) + predictor.usage),
        "jobs": so_far["jobs"] + [{"id": job} for job in predictor.job_ids],
    }
    return replace(fitted, provenance=record | {"predictions": [*others, setting | summed]})


def with_late_bills(fitted: Fitted) -> Fitted:
    """Fill in the bills that have reached this machine's ledger since their jobs were recorded."""
    if not fitted.provenance or not _parts_with_jobs(fitted.provenance):
        return fitted
    record = copy.deepcopy(fitted.provenance)
    for part in _parts_with_jobs(record):
        if waiting := {job["id"]: job for job in part["jobs"] if job.get("billed") is None}:
            with suppress(StorageError):
                for charge in Ledger(part["backend"]["name"]).of_jobs(list(waiting)):
                    waiting[charge.remote_id].update(device=charge.device, billed=charge.bill)
    return replace(fitted, provenance=record)


def provenance_of(fitted: Fitted) -> dict[str, Any]:
    """Put together a model's whole record. What an earlier release didn't store is None."""
    setup, state = fitted.setup, fitted.state
    architecture = setup.architecture
    model = {name: _plain(getattr(architecture, name)) for name in _OF_THE_MODEL.split()}
    record = {
        **dict.fromkeys(["versions", "keywords", "backend", "device"]),
        "seed": state.seed,
        "model": model | {"protocol": architecture.recipe.name, "n_weights": state.weights.size},
        "settings": asdict(setup.settings) | {"initial_slopes": setup.initial_slopes},
        "steps": state.step,
        "usage": asdict(state.usage),
        **{name: [] for name in ("jobs", "predictions", "earlier_fits")},
        **(fitted.provenance or {}),
    }
    # A fit that hasn't ended has its latest jobs' ids only in its history.
    steps = state.records[state.step - state.steps_taken :]
    known = {job["id"] for job in record["jobs"]}
    sent = (job for step in steps for job in (step["job_id"] or "").split())
    record["jobs"] = record["jobs"] + [{"id": job} for job in sent if job not in known]
    # By way of text, which makes a copy and turns NumPy's numbers into Python's.
    return dict(json.loads(json.dumps(record, default=lambda number: number.item())))


def _parts_with_jobs(record: dict[str, Any]) -> list[dict[str, Any]]:
    """List the fits and the predictions in a record that sent jobs to IBM."""
    fits = [record, *record.get("earlier_fits", ())]
    parts = [part for fit in fits for part in (fit, *fit.get("predictions", ()))]
    return [p for p in parts if p.get("jobs") and (p["backend"] or {}).get("kind") == "ibm"]


def _agree(record: dict[str, Any], setting: dict[str, Any]) -> bool:
    return all(record.get(name) == value for name, value in setting.items())


def _described(backend: Backend) -> dict[str, Any]:
    """Give a backend's name and kind, and those keys of its entry that can change a result."""
    entry = backend.entry
    given = sorted(entry.model_fields_set - KEYS_THAT_DONT_COUNT)
    keys = {key: _plain(getattr(entry, key)) for key in given}
    return {"name": backend.name, "kind": entry.kind} | keys


def _plain(value: Any) -> Any:
    """Keep a number, a text or a short list of them, and name anything else.

    A dict becomes a list of pairs, since its keys may be a user's labels, of any type.
    """
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [_plain(item) for item in value]
    if getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BackendV2):
        return value.name
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
