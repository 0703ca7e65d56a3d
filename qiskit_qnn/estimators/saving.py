"""Saving and loading models, alone or behind the step that prepares a raw table."""

from os import PathLike
from pathlib import Path
from typing import Any

from sklearn.pipeline import Pipeline

from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.errors import ConfigError, StorageError
from qiskit_qnn.estimators import QNNClassifier, QNNRegressor
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.notices import notify
from qiskit_qnn.storage.model_file import Saved, read_saved, write_saved
from qiskit_qnn.tables import TablePreprocessor, dump_preprocessor, load_preprocessor


def save(model: BaseQNN | Pipeline, path: str | PathLike[str]) -> None:
    """Write a fitted estimator, or a pipeline that ``load`` or the command made, to one file."""
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    *before, estimator = steps
    if not isinstance(estimator, BaseQNN) or [type(s) for s in before] not in (
        [],
        [TablePreprocessor],
    ):
        raise StorageError(
            "Only a QNN estimator, alone or after a TablePreprocessor, can be saved without "
            "pickle. Use joblib.dump for other pipelines."
        )
    table = dump_preprocessor(before[0]) if before else None
    write_saved(Path(path), estimator.to_saved(table))


def load(path: str | PathLike[str], backend: BackendLike = None) -> Any:
    """The fitted estimator in a file, or the ``Pipeline`` if it was trained on a raw table.

    It runs on ``backend`` if one is given, else on the one it was saved with. Where that one
    costs money, or isn't set up here, it runs on ``exact``. No code in the file is run.
    """
    return from_saved(read_saved(Path(path)), backend)


def from_saved(saved: Saved, backend: BackendLike = None) -> BaseQNN | Pipeline:
    if backend is None:
        backend = _free_backend(saved.keywords["backend"])
    else:
        resolve_backend(backend)  # A misspelt name fails here, not at the first prediction.
    kind = QNNRegressor if saved.fitted.setup.classes is None else QNNClassifier
    estimator = kind(**{**saved.keywords, "backend": backend})
    estimator.adopt(saved.fitted)
    if saved.table is None:
        return estimator
    return with_preprocessor(load_preprocessor(saved.table), estimator)


def with_preprocessor(prepare: TablePreprocessor, estimator: BaseQNN) -> Pipeline:
    """The pipeline for raw tables. Column names pass through it, for the estimator's messages."""
    named = hasattr(estimator, "feature_names_in_") or not hasattr(estimator, "weights_")
    prepare.set_output(transform="pandas" if named else "default")
    return Pipeline([("prepare", prepare), ("model", estimator)])


def _free_backend(stored: Any) -> BackendLike:
    try:
        backend = resolve_backend(stored)
    except ConfigError:
        reason = "isn't set up here"
    else:
        if not backend.is_paid:
            # By name, so that a later change of the default can't make it a paid one.
            return backend.name if stored is None else stored
        reason = "costs money"
    notify(f"The saved model's backend {reason}, so it runs on 'exact' unless you name another.")
    return {"kind": "native"} if resolve_backend("exact").is_paid else "exact"
