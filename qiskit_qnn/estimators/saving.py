"""Saving and loading models, alone or behind the step that prepares a raw table."""

from os import PathLike
from pathlib import Path
from typing import Any

from sklearn.pipeline import Pipeline

from qiskit_qnn.backends.resolve import BackendLike, resolve_backend
from qiskit_qnn.errors import ConfigError, StorageError
from qiskit_qnn.estimators import QNNClassifier, QNNRegressor
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.migrations import read_saved
from qiskit_qnn.notices import notify
from qiskit_qnn.storage.model_file import Saved, write_saved
from qiskit_qnn.tables import TablePreprocessor, dump_preprocessor, load_preprocessor


def save(model: BaseQNN | Pipeline, path: str | PathLike[str]) -> None:
    """Write a fitted model and its training state to one file, for ``load``.

    Parameters
    ----------
    model : QNNClassifier, QNNRegressor or Pipeline
        A fitted estimator, or a pipeline for raw tables that ``load`` returned. Use
        ``joblib.dump`` for any other pipeline.
    path : str or path-like
        The file, by custom ending in ``.qnn``. An existing one is replaced.

    Raises
    ------
    StorageError
        If the model is of another kind, or the file can't be written.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from qiskit_qnn import QNNClassifier, save
    >>> model = QNNClassifier(backend="exact").fit([[0.0], [1.0]], [0, 1])
    >>> with TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.qnn")
    """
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
    write_saved(Path(path), estimator._to_saved(table))


def load(path: str | PathLike[str], backend: BackendLike = None) -> Any:
    """Read a fitted model from a file. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        A file from ``save``, an estimator's ``save`` method, or ``qiskit-qnn train --out``.
    backend : str, dict or BackendV2, optional
        Where the model is to run. By default, on the backend that it was saved with. If that one
        costs money, or isn't set up here, it runs on "exact".

    Returns
    -------
    QNNClassifier, QNNRegressor or Pipeline
        The fitted estimator. A model that the command trained comes as a pipeline, which takes
        the raw table.

    Raises
    ------
    StorageError
        If the file can't be read, is damaged, or is from a newer release.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from qiskit_qnn import QNNClassifier, load
    >>> model = QNNClassifier(backend="exact", random_state=0).fit([[0.0], [1.0]], [0, 1])
    >>> with TemporaryDirectory() as folder:
    ...     model.save(f"{folder}/model.qnn")
    ...     loaded = load(f"{folder}/model.qnn", backend="sampled")
    >>> loaded.predict([[1.0]])
    array([1])
    """
    return from_saved(read_saved(Path(path)), backend)


def from_saved(saved: Saved, backend: BackendLike = None) -> BaseQNN | Pipeline:
    """Build the estimator, or the pipeline, that a model file describes."""
    if backend is None:
        backend = _free_backend(saved.keywords.get("backend"))
    else:
        resolve_backend(backend)  # A misspelt name fails here, not at the first prediction.
    kind = QNNRegressor if saved.fitted.setup.classes is None else QNNClassifier
    estimator = kind(**{**saved.keywords, "backend": backend})
    estimator._adopt(saved.fitted)
    if saved.table is None:
        return estimator
    return with_preprocessor(load_preprocessor(saved.table), estimator)


def with_preprocessor(prepare: TablePreprocessor, estimator: BaseQNN) -> Pipeline:
    """Put the step that prepares a raw table in front of an estimator, as a pipeline.

    Column names pass through it, so that the estimator's messages can use them.
    """
    named = hasattr(estimator, "feature_names_in_") or not hasattr(estimator, "weights_")
    prepare.set_output(transform="pandas" if named else "default")
    return Pipeline([("prepare", prepare), ("model", estimator)])


def _free_backend(stored: Any) -> BackendLike:
    """Return the saved backend if it is free and set up here, and otherwise ``exact``."""
    try:
        backend = resolve_backend(stored)
    except (ConfigError, StorageError):  # A paid backend needs its state folder.
        reason = "isn't set up here"
    else:
        if not backend.is_paid:
            # By name, so that a later change of the default can't make it a paid one.
            return backend.name if stored is None else stored
        reason = "costs money"
    notify(f"The saved model's backend {reason}, so it runs on 'exact' unless you name another.")
    return {"kind": "native"} if resolve_backend("exact").is_paid else "exact"
