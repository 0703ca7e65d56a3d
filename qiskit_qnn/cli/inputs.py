"""From a command's options to what it works on: the data, the estimator and the split."""

import sys
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators

from qiskit_qnn.arrays import Bools
from qiskit_qnn.cli.options import KEYWORDS
from qiskit_qnn.estimators import QNNClassifier, QNNRegressor, textbook_classifier
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.classifier import TEXTBOOK_GRID
from qiskit_qnn.estimators.saving import load, with_preprocessor
from qiskit_qnn.notices import notify
from qiskit_qnn.tables import (
    Dataset,
    preprocessor,
    read_dataset,
    read_for_bare_model,
    read_for_prediction,
)
from qiskit_qnn.training.batches import hold_out
from qiskit_qnn.training.randomness import Stream, generator


@dataclass(frozen=True)
class CommandInputs:
    """The data and the estimator that a command's options describe.

    ``varied`` holds the keywords that were given several values.
    """

    dataset: Dataset
    estimator: BaseQNN
    varied: dict[str, list[Any]]
    #: What the preset's grid varies and the user has left open.
    preset_grid: dict[str, list[Any]]

    def pipeline(self) -> Pipeline:
        """Put the estimator behind a new step that prepares the raw table."""
        return with_preprocessor(preprocessor(self.dataset), self.estimator)

    @property
    def grid(self) -> dict[str, list[Any]]:
        return self.preset_grid | self.varied

    def require_one_setting(self) -> None:
        """Refuse an option with several values, which only ``crossval`` takes."""
        for name in self.varied:
            raise click.UsageError(f"{_flag(name)} takes one value here; crossval takes several.")

    def test_rows(self, test_size: float, seed: int) -> Bools:
        """Mark the rows that are held out for scoring, stratified by class."""
        if np.isnan(test_size):  # It passes click's check of the range.
            raise click.UsageError("--test-size must be a number in [0, 1).")
        y = self.dataset.y
        is_regression = self.dataset.task == "regression"
        strata = np.zeros(len(y), dtype=np.intp) if is_regression else pd.factorize(y, sort=True)[0]
        return hold_out(strata, test_size, generator(seed, Stream.TEST))


def read_inputs(options: dict[str, Any]) -> CommandInputs:
    """Read the data file, and make the estimator, from the shared options."""
    given = {name: options[name] for name in KEYWORDS if options[name] is not None}
    keywords = {name: values[0] for name, values in given.items() if len(values) == 1}
    if options["feature_range"]:
        keywords["feature_range"] = options["feature_range"]
    verbose = options.get("verbose")
    keywords.update(
        random_state=options["seed"],
        checkpoint=options.get("checkpoint"),
        verbose=sys.stderr.isatty() if verbose is None else verbose,
    )
    estimator: BaseQNN
    if options["task"] == "regression":
        for name in ("preset", "multiclass", "class_weight", "head", "label_smoothing"):
            if options[name] is not None:
                raise click.UsageError(f"{_flag(name)} doesn't go with --task regression.")
        estimator = QNNRegressor(**keywords)
    else:
        estimator = (textbook_classifier if options["preset"] else QNNClassifier)(**keywords)

    dataset = read_dataset(
        options["data"],
        target=options["target"],
        labels=options["labels"],
        features=listed_names(options["features"]),
        drop=listed_names(options["drop"]),
        groups=options.get("groups"),
        task=options["task"],
    )
    preset_grid = TEXTBOOK_GRID if options["preset"] else {}
    return CommandInputs(
        dataset,
        estimator,
        varied={name: values for name, values in given.items() if len(values) > 1},
        preset_grid={name: list(v) for name, v in preset_grid.items() if name not in given},
    )


def read_model_and_rows(
    model: Path, data: str, backend: str | None, predict_shots: int | None
) -> tuple[Any, Any, str]:
    """Load a model, and return its estimator, the file's rows as it takes them, and the label."""
    loaded = load(model, backend)
    if isinstance(loaded, Pipeline):
        prepare, estimator = loaded["prepare"], loaded["model"]
        frame, notes = read_for_prediction(data, prepare)
        rows, label = prepare.transform(frame), prepare.label
    else:
        estimator, names = loaded, getattr(loaded, "feature_names_in_", None)
        listed = None if names is None else names.tolist()
        frame, notes = read_for_bare_model(data, listed, estimator.n_features_in_)
        rows, label = frame.to_numpy() if names is None else frame, None
    for note in notes:
        notify(note)
    if predict_shots is not None:
        estimator.set_params(predict_shots=predict_shots)
    return estimator, rows, label or "prediction"


def predict_once(estimator: BaseQNN, rows: Any) -> tuple[NDArray[Any], Any]:
    """Return the predictions and a classifier's probabilities, and pay a device only once."""
    if not isinstance(estimator, QNNClassifier):
        return estimator.predict(rows), None
    probabilities = estimator.predict_proba(rows)
    return estimator.classes_[probabilities.argmax(axis=1)], probabilities


def named_estimators(names: list[str] | None, task: str) -> dict[str, Any]:
    """Make scikit-learn's estimators of these names, with defaults, on standardised features."""
    if not names:
        return {}
    kind = "regressor" if task == "regression" else "classifier"
    known = {
        name: estimator
        for name, estimator in all_estimators(kind)
        if all(p.default is not p.empty for p in signature(estimator).parameters.values())
    }
    for name in set(names) - known.keys():
        raise click.UsageError(f"There is no {kind} {name!r}. Accepted: {', '.join(known)}.")
    return {name: make_pipeline(StandardScaler(), known[name]()) for name in names}


def listed_names(lists: tuple[str, ...]) -> list[str] | None:
    """List the names in an option that may be repeated, and may have commas between them."""
    return [name.strip() for text in lists for name in text.split(",") if name.strip()] or None


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"
