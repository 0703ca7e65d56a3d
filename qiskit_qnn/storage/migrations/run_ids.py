"""The names that release 0.1 gave to runs, so that today's call finds what it left unfinished.

Frozen: any change here loses those runs. A name is None where that release couldn't have made the
call, or gave the same name to calls with different results. Under a root folder, it stored:

======================================  ===========================================
``seeds/<identity>.json``               the seed drawn for a fit, a grid or ``train``
``<fit_folder>/``                       a fit's checkpoint and journal
``<fit_folder>/<held_out_name>``        the held-out predictions of ``train``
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

from qiskit_qnn.circuits.preparations import preparations_in
from qiskit_qnn.errors import StorageError
from qiskit_qnn.storage.migrations.backend_ids import backend_identity
from qiskit_qnn.storage.migrations.digests import digest, fingerprint
from qiskit_qnn.training.roles import Roles, columns_in_ansatz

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
# The default of each later keyword whose default isn't None.
_LATER_DEFAULTS = {"head": "linear"}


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
        name: fingerprint(_as_checked(name, value))
        for name, value in {"multiclass": "softmax", "protocol": "default", **given}.items()
        if name not in _NOT_OF_THE_FIT and value is not None
    }
    rows = digest(X, y, weights, classes, feature_names)
    labels = None if classes is None else classes.tolist()
    return digest(rows, labels, settings, (identity, backend.entry.shots), stage, start)


def fit_folder(identity: str, seed: int) -> str:
    """The name of a fit's folder."""
    return digest(identity, seed)


def train_identity(identity: str, test_size: float) -> str:
    """Name a ``train`` command. ``identity`` is that of a fit on all of the prepared rows."""
    return f"train-{digest(identity, test_size)}"


def held_out_name(rows: Any, predict_shots: int | None) -> str:
    """The name of the file, in the fit's folder, of ``train``'s predictions for these rows."""
    return f"held-out-{digest(np.asarray(rows, dtype=float), predict_shots)}.json"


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
        parts.append((fingerprint(given | aside), identity))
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


class _Seed(BaseModel):
    format: Literal[1] = 1
    seed: NonNegativeInt


def read_seed(root: Path, identity: str) -> int | None:
    """The seed that was drawn for this fit, grid or command, if it is still kept."""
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
    """Today's keywords as that release held them, or None if it would have refused them."""
    given = {name: value for name, value in keywords.items() if name in _KEYWORDS}
    given["optimizer"] = given["optimizer"] or "adam"
    for name in keywords.keys() - _KEYWORDS:
        value = keywords[name]
        if value is not None and not (
            isinstance(value, str) and value == _LATER_DEFAULTS.get(name)
        ):
            return None
    for name in given.keys() & _CHOICES.keys():
        if not isinstance(given[name], QuantumCircuit) and given[name] not in _CHOICES[name]:
            return None
    circuits = [value for value in given.values() if isinstance(value, QuantumCircuit)]
    has_preparation = any(list(preparations_in(circuit)) for circuit in circuits)
    # That release trained such an ansatz's features as weights, so its run was another model's.
    is_another_model = uploads_again(given["encoding"], given["ansatz"])
    return None if given["feature_range"] is None or has_preparation or is_another_model else given


def uploads_again(encoding: object, ansatz: object) -> bool:
    """Whether the ansatz holds some of the encoding's features, which that release didn't see."""
    if not isinstance(encoding, QuantumCircuit) or not encoding.parameters:
        return False
    features = {element.name: 0 for element in getattr(encoding.parameters[0], "vector", ())}
    return bool(Roles.of(ansatz, columns_in_ansatz(ansatz, features, len(features))).features)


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
