"""What ``train`` does: split, price, fit, save, score and report."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix, r2_score, roc_auc_score, root_mean_squared_error
from sklearn.pipeline import Pipeline

from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.cli.inputs import CommandInputs, predict_once
from qiskit_qnn.cli.output import Output, usage_words
from qiskit_qnn.digests import digest
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fit import Fit, require_budget
from qiskit_qnn.estimators.saving import save
from qiskit_qnn.migrations import adopt_command_seed, read_checkpoint
from qiskit_qnn.notices import notify
from qiskit_qnn.planning.keywords import check_keywords
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import Run, open_parent_run, runs_root
from qiskit_qnn.tables import dump_preprocessor
from qiskit_qnn.tables.cells import counted
from qiskit_qnn.text_tables import table_lines


def train_and_score(
    inputs: CommandInputs, test_size: float, out: Path | None, report: Path | None, output: Output
) -> None:
    """Do all of ``train``, for inputs that have been read."""
    inputs.require_one_setting()
    dataset, estimator = inputs.dataset, inputs.estimator
    backend = resolve_backend(estimator.backend)
    output.add(*dataset.describe(), data=dataset.describe(), backend=backend.name)
    keywords = check_keywords(estimator.get_params())

    def describe() -> Description:
        # The training rows depend on the seed, so a fit on all the rows identifies the command.
        rows = inputs.pipeline()["prepare"].fit_transform(dataset.X)
        whole = estimator._plan_fit(rows, dataset.y)
        settings = {**whole.description.settings, "test_size": test_size}
        description = Description("train", whole.description.rows, settings)
        if root := runs_root(keywords.checkpoint, backend.is_paid):
            adopt_command_seed(whole, test_size, description, root)
        return description

    # A drawn seed is kept to the very end, so that a crash in scoring or reporting repeats no fit.
    with open_parent_run(
        describe, seed=keywords.seed(), checkpoint=keywords.checkpoint, is_paid=backend.is_paid
    ) as run:
        _train_in(run, inputs, test_size, out, report, output)


def _train_in(
    run: Run,
    inputs: CommandInputs,
    test_size: float,
    out: Path | None,
    report: Path | None,
    output: Output,
) -> None:
    """Split the rows by the run's seed, and then fit, save, score and report."""
    dataset, pipeline, estimator = inputs.dataset, inputs.pipeline(), inputs.estimator
    seed = run.seed
    estimator.set_params(random_state=seed)
    test, prepare = inputs.test_rows(test_size, seed), pipeline["prepare"]
    X, y, y_test = dataset.X[~test], dataset.y[~test], dataset.y[test]
    rows = prepare.fit_transform(X)
    fit = replace(estimator._plan_fit(rows, y), table=dump_preprocessor(prepare), parent=run)
    held_out = _HeldOut(prepare.transform(dataset.X[test]) if test.any() else [], fit)
    if fit.backend.is_paid:
        require_budget([(fit, held_out.rows_to_pay_for)])
        notify(f"The whole fit and its scoring: {usage_words(fit.estimate_usage(len(y_test)))}.")
    try:
        estimator._run_fit(fit, rows, y)
    except KeyboardInterrupt:
        if out and not fit.keywords.checkpoint:
            _save_model_so_far(fit, pipeline, out)
        raise
    facts = {"Data": dataset.source, "Backend": fit.backend.name, "Seed": str(seed)}
    facts["Model"] = _model_words(estimator)
    output.add("", f"Trained {facts['Model']} on {fit.backend.name}, with seed {seed}.", seed=seed)
    n_circuit, n_classical = estimator.n_weights_
    total = n_circuit + n_classical
    output.add(
        f"Of its {total:,} weights, {n_classical:,} ({n_classical / total:.0%}) are classical.",
        n_weights={"circuit": n_circuit, "classical": n_classical},
    )
    if out:
        save(pipeline, out)
        output.add(f"Saved the model to {out}.", out=out)
    predictions, scoring = None, Usage()
    if test.any():
        scoring = estimator.estimate(held_out.rows)
        predictions, second_class = held_out.predict(estimator)
        if dataset.task == "regression":
            score = _show_errors(y_test, predictions, output)
        else:
            score = _show_confusion(estimator, y_test, predictions, second_class, output)
        facts["Held-out score"] = score

    usage = estimator.usage_ + scoring
    facts["Usage"] = usage_words(usage)
    output.add("", f"Used {facts['Usage']}.", usage=usage)
    output.add(fit_usage=estimator.usage_, scoring_usage=scoring, steps=estimator.n_iter_)
    output.finish()
    if report:
        from qiskit_qnn.cli.report import write_training_report

        title = f"A quantum neural network for {Path(dataset.source).name}"
        write_training_report(report, pipeline, X, y, y_test, predictions, title=title, facts=facts)
        output.add(f"Wrote the report to {report}.")


def _save_model_so_far(fit: Fit, pipeline: Pipeline, out: Path) -> None:
    """Save what a fit that Ctrl-C stopped has learnt, if it took a step."""
    with fit.open_run(dry=True) as run:
        if stored := read_checkpoint(run):  # A paid fit keeps its model there.
            pipeline["model"]._adopt(stored.fitted)
    if steps := getattr(pipeline["model"], "n_iter_", 0):
        save(pipeline, out)
        notify(f"Saved the model so far, after {counted(steps, 'step')}, to {out}.")


def _model_words(estimator: BaseQNN) -> str:
    models = f"{len(estimator.weights_)} models of " if len(estimator.weights_) > 1 else ""
    size = f"{counted(estimator.n_qubits_, 'qubit')} and {counted(estimator.n_layers_, 'layer')}"
    return f"{models}{size} for {counted(estimator.n_iter_, 'step')}"


def _show_confusion(
    estimator: BaseQNN, y: Any, predictions: Any, second_class: list[float] | None, output: Output
) -> str:
    """Print a classifier's held-out scores and confusion matrix, and return the scores in words."""
    classes = estimator.classes_.tolist()
    matrix = confusion_matrix(y, predictions, labels=classes)
    accuracy = matrix.trace() / len(y)
    present = matrix.sum(axis=1) > 0
    balanced = (matrix.diagonal()[present] / matrix.sum(axis=1)[present]).mean()
    auc = roc_auc_score(y == classes[1], second_class) if second_class and present.all() else None
    others = f"balanced accuracy {balanced:.3f}" + ("" if auc is None else f", AUC {auc:.3f}")
    words = f"Accuracy {accuracy:.3f} on {len(y):,} held-out rows ({others})"
    rows = [[name, *counts] for name, counts in zip(classes, matrix, strict=True)]
    output.add(
        "",
        f"{words}. Confusion matrix:",
        *table_lines([["true \\ predicted", *classes], *rows], text_columns=1),
        accuracy=accuracy,
        balanced_accuracy=balanced,
        auc=auc,
        classes=classes,
        confusion_matrix=matrix,
    )
    return words


def _show_errors(y: Any, predictions: Any, output: Output) -> str:
    """Print a regressor's held-out scores, and return them in words."""
    r2 = r2_score(y, predictions) if len(y) > 1 else math.nan
    rmse = root_mean_squared_error(y, predictions)
    words = f"R² {r2:.3f} and root mean squared error {rmse:.4g} on {len(y):,} held-out rows"
    output.add("", f"{words}.", r2=None if math.isnan(r2) else r2, rmse=rmse)
    return words


class _Predictions(Document):
    FORMAT = "qiskit-qnn predictions"

    values: list[Any]
    #: Each row's probability of the second class, where there are two.
    second_class: list[float] | None = None


@dataclass(frozen=True)
class _HeldOut:
    """The rows that score a fit. Their predictions are stored with its run, and paid for once."""

    rows: Any
    fit: Fit

    @property
    def rows_to_pay_for(self) -> int:
        """The number of rows that must still be predicted: none, if their answers are stored."""
        path = self._path()
        return 0 if path and path.exists() else len(self.rows)

    def predict(self, estimator: BaseQNN) -> tuple[NDArray[Any], list[float] | None]:
        """Return the predictions and, for two classes, the probabilities of the second."""
        path = self._path()
        kept = _Predictions.read(path, "Restore it, or delete it to score again.") if path else None
        if kept is None:
            if len(getattr(estimator, "classes_", ())) == 2:
                values, both = predict_once(estimator, self.rows)
                second = both[:, 1].tolist()
            else:
                values, second = estimator.predict(self.rows), None
            kept = _Predictions(values=values.tolist(), second_class=second)
            if path:
                kept.write(path)
        return np.array(kept.values), kept.second_class

    def _path(self) -> Path | None:
        name = digest(np.asarray(self.rows, dtype=float), self.fit.keywords.predict_shots)
        with self.fit.open_run(dry=True) as run:
            return run.folder / f"held-out-{name}.json" if run.folder else None
