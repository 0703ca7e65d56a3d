"""Opening estimators that were pickled at format version 2, when pickles held private objects.

Such a pickle names classes in modules that are gone. While it is being read, an import hook
supplies empty stand-ins for them. The estimator then passes what they hold to ``model_document``,
which makes it the content of a model file.

Pickle finds a few of the classes under their old names: ``Fitted``, ``Setup``, ``TrialResult``,
``State``, ``Best`` and ``Usage``. They too serve only as containers, and may gain fields.
"""

import dis
import sys
import threading
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

import numpy as np

#: Every module with a class that a pickle can name. The hook supplies those that no longer exist.
_MODULES = {
    f"qiskit_qnn.{name}"
    for name in (
        "backends.protocol",
        "estimators.attributes",
        "training.architecture",
        "training.assembly",
        "training.data",
        "training.fitted",
        "training.reach",
        "training.recipes",
        "training.roles",
        "training.scaling",
        "training.settings",
        "training.state",
        "training.tails",
    )
}
#: The fields of the named tuples, which are pickled by position.
_TUPLES = {
    "Best": "weights score loss progress_at",
    "State": "seed step weights optimizer updates positions planned remaining unscored best "
    "history usage memory result",
    "WeightCounts": "circuit classical",
}
#: What an architecture had worked out from its fields.
_CACHES = ("assembly", "_digest")
#: The estimator's attributes that held private objects, and that follow from its model.
_DERIVED = ("_fitted", "n_weights_", "scaler_", "target_scaler_", "usage_", "history_")


def model_document(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take the model out of a pickled estimator's attributes, as the content of a model file."""
    _HOOK.withdraw()
    fitted = _plain(attributes["_fitted"])
    state = fitted["state"]
    state["history"] = _columns(state["history"][: state["step"]])
    for name in (*_DERIVED, "_known_scores"):
        attributes.pop(name, None)
    keywords = {k: v for k, v in attributes.items() if k == k.strip("_")}
    return {"format_version": 2, "keywords": keywords, "fitted": fitted}


def _plain(value: Any) -> Any:
    """Turn the package's objects, and their stand-ins, into dicts of their fields."""
    kind = type(value)
    if not kind.__module__.startswith("qiskit_qnn."):
        return value
    if isinstance(value, tuple):
        fields = dict(zip(_TUPLES[kind.__name__].split(), value, strict=False))
    else:
        fields = vars(value)
    return {name: _plain(field) for name, field in fields.items() if name not in _CACHES}


def _columns(history: list[dict[str, Any]]) -> dict[str, Any]:
    """Lay a history out as version 2 of the model file does."""
    counts = ("step", "shots")
    columns: dict[str, Any] = {
        name: np.array([row[name] for row in history], int if name in counts else float)
        for name in (*counts, "loss", "validation_score", "validation_loss", "gradient_norm")
    }
    jobs = {str(place): row["job_id"] for place, row in enumerate(history) if row["job_id"]}
    return {**columns, "job_id": jobs}


class _OldModules:
    """The import hook. It comes last, so Python asks it only about modules that don't exist."""

    def __init__(self) -> None:
        #: The threads that are in the middle of an old estimator.
        self._readers: set[int] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in _MODULES and _is_unpickling(sys._getframe(1)):
            self._readers.add(threading.get_ident())
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._stand_in

    def withdraw(self) -> None:
        """Remove the modules again once no thread needs them, so that importing one still fails."""
        self._readers.discard(threading.get_ident())
        for name in _MODULES:
            if not self._readers and getattr(sys.modules.get(name), "__loader__", None) is self:
                sys.modules.pop(name, None)
                package, _, module = name.rpartition(".")
                vars(sys.modules[package]).pop(module, None)

    def _stand_in(self, name: str) -> type:
        if not name[0].isupper():  # Tools that inspect every module ask for other names.
            raise AttributeError(name)
        self._readers.add(threading.get_ident())
        return type(name, (_Tuple if name in _TUPLES else object,), {"__module__": __name__})


class _Tuple(tuple[Any, ...]):
    def __new__(cls, *values: Any) -> "_Tuple":
        return super().__new__(cls, values)


def _is_unpickling(frame: FrameType) -> bool:
    """Tell pickle's import from an ordinary one, which is a statement or a call of importlib.

    Pickle can't be recognised more directly, because its C version has no frame of its own.
    """
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        frame = frame.f_back
    is_statement = frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_NAME"]
    return not is_statement and not frame.f_globals.get("__name__", "").startswith("importlib")


_HOOK = _OldModules()
sys.meta_path.append(_HOOK)
