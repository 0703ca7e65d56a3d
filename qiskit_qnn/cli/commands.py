"""The commands that work on data: ``train``, ``predict``, ``crossval`` and ``estimate``."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from qiskit_qnn.cli.options import (
    Destination,
    json_option,
    model_options,
    refuse_overwriting,
    run_options,
    test_size_option,
)
from qiskit_qnn.cli.output import Output, usage_words


@click.command()
@model_options
@test_size_option
@click.option("--out", type=Destination(), help="Save the model to this file.")
@run_options
def train(
    test_size: float, out: Path | None, report: Path | None, as_json: bool, **options: Any
) -> None:
    """Train a model, and score it on held-out rows.

    DATA is a table with one row for each example: text (CSV, TSV, or columns separated by
    spaces), Excel, Parquet, JSON, ARFF, libsvm, IDX, .npy or .npz, which may be compressed. It
    can also be iris, wine, breast_cancer or digits. The last column is the label, unless --target
    names another or --labels names a file.

    Settings that you leave out are chosen to suit the data and the backend.
    """
    refuse_overwriting(options["data"], options["labels"], out, report)
    from qiskit_qnn.cli.inputs import read_inputs
    from qiskit_qnn.cli.training import train_and_score

    train_and_score(read_inputs(options), test_size, out, report, Output(as_json))


@click.command()
@click.argument("model", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("data")
@click.option("--backend", help="Where to run. [default: the model's own, unless it is paid for]")
@click.option("--predict-shots", type=int, help="Per row.")
@click.option("--out", type=Destination(), help="A .csv, .tsv, .xlsx or .parquet file to write.")
@json_option
def predict(
    model: Path,
    data: str,
    backend: str | None,
    predict_shots: int | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Predict a file's rows with a saved MODEL.

    Columns are matched by name. Without --out, CSV goes to standard output.
    """
    refuse_overwriting(model, data, out)
    from qiskit_qnn.cli.inputs import predict_once, read_model_and_rows
    from qiskit_qnn.notices import notify
    from qiskit_qnn.tables import check_destination, write_predictions

    estimator, rows, label = read_model_and_rows(model, data, backend, predict_shots)
    classes = getattr(estimator, "classes_", None)
    usage = estimator.estimate(rows)
    if usage.qpu_seconds:
        notify(f"Predicting takes {usage_words(usage)}.")
    if out:  # A name that can't be written should fail before anything is spent.
        check_destination(out, len(rows))
    predictions, probabilities = predict_once(estimator, rows)
    if out or not as_json:
        write_predictions(out or sys.stdout, label, predictions, probabilities, classes)
    output = Output(as_json)
    output.add(predictions=predictions, classes=classes, probabilities=probabilities, usage=usage)
    output.finish()


@click.command()
@model_options
@click.option("--folds", type=int, default=5, show_default=True)
@click.option("--groups", metavar="COLUMN", help="Keep rows that share its value in one fold.")
@click.option("--repeats", type=int, default=1, help="Do it all this often, with other seeds.")
@click.option("--scoring", multiple=True, help="scikit-learn's scorers, as in roc_auc,f1_macro")
@click.option("--baselines/--no-baselines", default=True, help="Score classical models too.")
@click.option(
    "--baseline",
    multiple=True,
    metavar="CLASS",
    help="Compare with this scikit-learn estimator instead, such as RandomForestClassifier.",
)
@click.option("--n-jobs", type=int, default=-1, help="The most processes. [default: all cores]")
@click.option("--scheduler", metavar="ADDRESS", help="Run the fits on this Dask cluster.")
@run_options
def crossval(
    folds: int,
    repeats: int,
    scoring: tuple[str, ...],
    baselines: bool,
    baseline: tuple[str, ...],
    n_jobs: int,
    scheduler: str | None,
    report: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Cross-validate a grid of settings beside classical models.

    Give an option several values to vary it: --n-layers 1,2,3 --optimizer adam,sgd.
    --preset textbook runs the textbook's 36 settings, less what you fix yourself.
    """
    refuse_overwriting(options["data"], options["labels"], report)
    from qiskit_qnn import experiments
    from qiskit_qnn.cli.inputs import listed_names, named_estimators, read_inputs

    inputs, output = read_inputs(options), Output(as_json)
    dataset, verbose = inputs.dataset, bool(inputs.estimator.verbose)
    output.add(*dataset.describe(), data=dataset.describe())
    table = experiments.crossval(
        inputs.pipeline().set_params(model__verbose=False),
        dataset.X,
        dataset.y,
        inputs.grid or None,
        folds=folds,
        groups=dataset.groups,
        repeats=repeats,
        scoring=listed_names(scoring),
        baselines=named_estimators(listed_names(baseline), dataset.task) or baselines,
        n_jobs=n_jobs,
        scheduler=scheduler,
        verbose=verbose,
    )
    times = f", {repeats} times over" if repeats > 1 else ""
    results = json.loads(table.to_json(orient="records", double_precision=15))
    output.add("", experiments.format_table(table), results=results, **table.attrs)
    output.add("", f"On {folds} folds{times}, with seed {table.attrs['seed']}.")
    output.finish()
    if report:
        from qiskit_qnn.cli.report import write_grid_report

        facts = {
            "Data": dataset.source,
            "Folds": f"{folds}{times}",
            "Seed": str(table.attrs["seed"]),
        }
        title = f"Cross-validation on {Path(dataset.source).name}"
        write_grid_report(report, table, title=title, facts=facts)
        output.add(f"Wrote the report to {report}.")
    errors = table["error"][table["model"] == experiments.table.QUANTUM]
    if errors.notna().all():
        raise click.ClickException(f"Every setting failed: {errors.iloc[0]}")


@click.command()
@model_options
@test_size_option
@click.option("--folds", type=int, help="Price crossval with this many folds, instead of train.")
@click.option("--groups", metavar="COLUMN", help="As for crossval.")
@click.option("--repeats", type=int, default=1, help="As for crossval.")
@click.option(
    "--model",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Price predict with this saved model, instead of train.",
)
@json_option
def estimate(
    test_size: float,
    folds: int | None,
    repeats: int,
    model: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Say what train, crossval or predict would spend. Nothing is submitted."""
    from qiskit_qnn.cli.inputs import read_inputs, read_model_and_rows

    output = Output(as_json)
    if model and folds is not None:
        raise click.UsageError("--model prices predict and --folds prices crossval: give one.")
    if model:
        backend, shots = (_one(options, name) for name in ("backend", "predict_shots"))
        estimator, rows, _ = read_model_and_rows(model, options["data"], backend, shots)
        what, usage = f"Predicting {len(rows):,} rows", estimator.estimate(rows)
    else:
        inputs = read_inputs(options)
        X, y, pipeline = inputs.dataset.X, inputs.dataset.y, inputs.pipeline()
        output.add(*inputs.dataset.describe(), "", data=inputs.dataset.describe())
        if folds is not None or inputs.varied or repeats != 1 or options["groups"]:
            from qiskit_qnn.experiments import estimate_grid

            folds = 5 if folds is None else folds
            what = f"The grid, on {folds} folds,"
            grid, groups = inputs.grid or None, inputs.dataset.groups
            usage = estimate_grid(pipeline, X, y, grid, folds=folds, groups=groups, repeats=repeats)
        else:
            test = inputs.test_rows(test_size, options["seed"] or 0)
            what = f"Training, and scoring {test.sum():,} held-out rows,"
            rows = pipeline["prepare"].fit_transform(X[~test])
            usage = inputs.estimator.estimate(rows, y[~test], predict_rows=int(test.sum()))
    output.add(f"{what} would take {usage_words(usage)}.", usage=usage)
    output.finish()


def _one(options: dict[str, Any], name: str) -> Any:
    first, *others = options[name] or [None]
    if others:
        raise click.UsageError(f"With --model, --{name.replace('_', '-')} takes one value.")
    return first
