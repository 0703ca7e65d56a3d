"""The names that release 0.1 gave to runs, so that today's call finds what it left unfinished.

Frozen: any change here loses those runs. A name is None where that release couldn't have made the
call, or gave the same name to calls with different results. Under a root folder, it stored:

======================================  ===========================================
``seeds/<identity>.json``               the seed drawn for a fit, a grid or ``train``
``<fit_folder>/``                       a fit's checkpoint and journal
``scores/<trial or baseline key>.json`` one fold's score in a grid
======================================  ===========================================
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, ValidationError
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterExpression
from qiskit.providers import BackendV2
from qiskit.quantum_info import SparsePauliOp
from qiskit.synthesis import OneQubitEulerDecomposer

from qiskit_qnn.backends.identity import KEYS_THAT_DONT_COUNT, identify
from qiskit_qnn.circuits.amplitudes import preparations_in
from qiskit_qnn.circuits.decomposition import flatten
from qiskit_qnn.digests import digest, without_later_defaults
from qiskit_qnn.errors import StorageError
from qiskit_qnn.model.roles import Roles, columns_in_ansatz
from qiskit_qnn.planning.keywords import Keywords

_CHOICES = {
    "encoding": ("reuploading", "angle"),
    "ansatz": ("linear", "strongly_entangling", "separable"),
    "multiclass": ("softmax", "ovr", "ovo"),
    "protocol": ("default", "textbook"),
    "optimizer": ("adam", "sgd", "nesterov", "adagrad"),
}
_COUNTS = ("n_qubits", "n_layers", "batch_size", "epochs", "max_steps", "shots", "patience")
_FLOATS = ("learning_rate", "momentum", "validation_fraction", "alpha")
_OTHERS = ("feature_range", "observables", "initial_weights", "class_weight")
_NOT_OF_THE_FIT = "backend", "checkpoint", "predict_shots", "random_state", "verbose", "warm_start"
_KEYWORDS = {*_CHOICES, *_COUNTS, *_FLOATS, *_OTHERS, *_NOT_OF_THE_FIT}
# The keys that each kind of backend entry had.
_DEVICE_KEYS = {"device", "max_copies", "readout_correction"}
_KEYS = {
    "native": {"sampling"},
    "aer": {"depolarizing_error", "readout_error", "options", *_DEVICE_KEYS},
    "ibm": _DEVICE_KEYS,
    "provider": _DEVICE_KEYS,
}
# Each gate as rotations: the axis, and the index of the gate's parameter.
_ROTATIONS = {
    "rx": [("x", 0)],
    "ry": [("y", 0)],
    **{name: [("z", 0)] for name in ("rz", "p", "u1")},
    **{name: [("z", 2), ("y", 0), ("z", 1)] for name in ("u", "u3")},
}


def fit_identity(
    keywords: Mapping[str, Any],
    X: NDArray[Any],
    y: NDArray[Any],
    weights: NDArray[Any],
    classes: NDArray[Any] | None,
    feature_names: Sequence[str] | None,
    backend: Any,
    stage: str,
    start: Any,
) -> str | None:
    """Name a fit, apart from its seed.

    Parameters
    ----------
    keywords
        The estimator's ``get_params()``.
    X, y, weights, classes, feature_names
        The checked rows of positive weight. ``y`` indexes ``classes``, or holds a regressor's
        targets in the shape they came in. ``weights`` include the class weights.
    backend
        A resolved backend.
    stage : "first", "further" or "partial"
    start
        None, or the weights and the state that the fit goes on from. The state is ``(seed, step,
        weights, moments, updates, positions, planned, remaining, unscored, best)``, and ``best``
        is ``(weights, score, loss, progress_at)``.
    """
    given, identity = _released_keywords(keywords), backend_identity(backend)
    if given is None or identity is None:
        return None
    # A regressor lacks these two keywords, but was named with their defaults.
    settings = {
        name: _fingerprint(_as_checked(name, value))
        for name, value in {"multiclass": "softmax", "protocol": "default", **given}.items()
        if name not in _NOT_OF_THE_FIT and value is not None
    }
    rows = digest(X, y, weights, classes, feature_names)
    labels = None if classes is None else classes.tolist()
    return digest(rows, labels, settings, (identity, backend.entry.shots), stage, start)


def fit_folder(identity: str, seed: int) -> str:
    """Name a fit's folder."""
    return digest(identity, seed)


def train_identity(identity: str, test_size: float) -> str:
    """Name a ``train`` command. ``identity`` is that of a fit on all of the prepared rows."""
    return f"train-{digest(identity, test_size)}"


def grid_identity(
    X: Any,
    y: NDArray[Any],
    n_folds: int,
    stratified: bool,
    settings: Sequence[tuple[Mapping[str, Any], Any]],
) -> str | None:
    """Name a grid, apart from its seed.

    ``X`` is the array or DataFrame before any pipeline step, and ``y`` the checked labels or float
    targets. A setting is all its keywords and its resolved backend. Under a ``checkpoint``, the
    settings didn't count: pass none.
    """
    import pandas as pd

    parts = []
    for keywords, backend in settings:
        given, identity = _released_keywords(keywords), backend_identity(backend)
        if given is None or identity is None:
            return None
        aside = dict.fromkeys(["backend", "verbose", "random_state"])
        parts.append((_fingerprint(given | aside), identity))
    frame = pd.DataFrame(X if X.ndim == 2 else X.reshape(len(X), -1))
    hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    return f"grid-{digest(digest(hashes.view(np.uint32), y, n_folds, stratified), parts)}"


def fold_digest(X_train: Any, y_train: NDArray[Any], X_test: Any, y_test: NDArray[Any]) -> str:
    """Name a fold by its rows, as the pipeline's earlier steps have prepared them."""
    train, test = (np.asarray(rows, dtype=float) for rows in (X_train, X_test))
    return digest(train, y_train, test, y_test)


def trial_key(
    first_fit: str, predict_shots: int | None, class_name: str, seed: int, fold: str
) -> str:
    """Name one setting's score on one fold.

    ``first_fit`` is the setting's ``fit_identity`` on the grid's *first* fold, whichever fold this
    is. ``seed`` is this fold's fit's, and ``fold`` is from ``fold_digest``.
    """
    return digest(digest(first_fit, predict_shots, class_name), seed, fold)


def baseline_key(name: str, fold: str) -> str:
    """Name a built-in baseline's score, such as that of "SVC", on one fold."""
    return digest(name, fold)


def backend_identity(backend: Any) -> dict[str, Any] | None:
    """Give what a resolved backend's ``identity()`` gave in that release.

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


def uploads_again(encoding: object, ansatz: object) -> bool:
    """Whether the ansatz holds some of the encoding's features, which that release didn't see."""
    if not isinstance(encoding, QuantumCircuit) or not encoding.parameters:
        return False
    features = {element.name: 0 for element in getattr(encoding.parameters[0], "vector", ())}
    return bool(Roles.of(ansatz, columns_in_ansatz(ansatz, features, len(features))).features)


class _Seed(BaseModel):
    format: Literal[1] = 1
    seed: NonNegativeInt


def read_seed(root: Path, identity: str) -> int | None:
    """Read the seed that was drawn for this fit, grid or command, if it is still kept."""
    path = _seed_path(root, identity)
    try:
        return _Seed.model_validate_json(path.read_bytes()).seed
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError) as error:
        raise StorageError(
            f"{path}, which holds the seed of an unfinished run, is damaged or from a newer "
            "release. Restore it, or delete it to start that run anew."
        ) from error


def forget_seed(root: Path, identity: str) -> None:
    """Delete the kept seed, so that the same unseeded work starts anew."""
    _seed_path(root, identity).unlink(missing_ok=True)


def _seed_path(root: Path, identity: str) -> Path:
    return root / "seeds" / f"{identity}.json"


def _released_keywords(keywords: Mapping[str, Any]) -> dict[str, Any] | None:
    """Give today's keywords as that release held them, or None if it would have refused them."""
    given = {name: value for name, value in keywords.items() if name in _KEYWORDS}
    given["optimizer"] = given["optimizer"] or "adam"
    for name, value in without_later_defaults(Keywords, keywords).items():
        # Of the keywords that ids always hold, only ``head`` is later and doesn't default to None.
        if name not in _KEYWORDS and value is not None and (name != "head" or value != "linear"):
            return None
    for name in given.keys() & _CHOICES.keys():
        if not isinstance(given[name], QuantumCircuit) and given[name] not in _CHOICES[name]:
            return None
    if callable(given["learning_rate"]):
        return None
    circuits = [value for value in given.values() if isinstance(value, QuantumCircuit)]
    has_preparation = any(list(preparations_in(circuit)) for circuit in circuits)
    # That release trained such an ansatz's features as weights, so its run was another model's.
    is_another_model = uploads_again(given["encoding"], given["ansatz"])
    return None if given["feature_range"] is None or has_preparation or is_another_model else given


def _as_checked(name: str, value: Any) -> Any:
    """Convert a keyword's value as that release did, such as 1 to 1.0 where it took a float."""
    if name in _FLOATS:
        return float(value)
    if name == "feature_range":
        return [float(end) for end in value]
    if name == "initial_weights":
        return np.array(value, dtype=float)
    if name == "class_weight" and isinstance(value, Mapping):
        return {label: float(weight) for label, weight in value.items()}
    return value


def _changed_keys(entry: Any) -> set[str]:
    """List the entry's keys whose values aren't the defaults."""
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


def _fingerprint(value: object) -> str:
    """Hash one keyword's value."""
    if isinstance(value, QuantumCircuit):
        gates: list[str] = []
        expressions: list[str] = []
        _list_gates(flatten(value), range(value.num_qubits), gates, expressions)
        return digest(value.num_qubits, gates, expressions)
    if isinstance(value, SparsePauliOp):
        return digest(value.to_list())
    if isinstance(value, list | tuple):
        return digest([_fingerprint(item) for item in value])
    if isinstance(value, dict):
        return digest(sorted(_fingerprint(item) for item in value.items()))
    return digest(value)


def _list_gates(
    circuit: QuantumCircuit, wires: Sequence[int], gates: list[str], expressions: list[str]
) -> None:
    """Spell out a circuit of standard gates as that release printed its own gates."""
    for instruction in circuit.data:
        name = instruction.name
        qubits = [wires[circuit.find_bit(qubit).index] for qubit in instruction.qubits]
        if name in ("barrier", "delay") or not qubits:
            continue
        if name in ("cx", "cz"):
            gates.append(f"Entangler(name={name!r}, control={qubits[0]}, target={qubits[1]})")
        elif name in _ROTATIONS:
            for axis, index in _ROTATIONS[name]:
                gates.append(_rotation(axis, qubits[0], instruction.params[index], expressions))
        elif len(qubits) == 1 and not instruction.is_parameterized():
            matrix = instruction.operation.to_matrix()
            gates.append(_fixed(qubits[0], *OneQubitEulerDecomposer("U").angles(matrix)))
        else:
            _list_gates(flatten(instruction.operation.definition), qubits, gates, expressions)


def _rotation(
    axis: str, qubit: int, angle: ParameterExpression | float, expressions: list[str]
) -> str:
    if isinstance(angle, ParameterExpression) and angle.parameters:
        expressions.append(str(angle))
        return f"Rotation(axis={axis!r}, qubit={qubit}, slot={len(expressions) - 1})"
    t = float(angle)
    euler = {"x": (t, -np.pi / 2, np.pi / 2), "y": (t, 0.0, 0.0), "z": (0.0, 0.0, t)}
    return _fixed(qubit, *euler[axis])


def _fixed(qubit: int, theta: float, phi: float, lam: float) -> str:
    return f"Fixed(qubit={qubit}, theta={theta!r}, phi={phi!r}, lam={lam!r})"
