"""``qiskit-qnn estimate``"""

from pathlib import Path
from typing import Any

import click

from qiskit_qnn.cli.options import json_option, model_options, test_size_option
from qiskit_qnn.cli.output import Output, usage_words
from qiskit_qnn.cli.predict import read_model_and_rows


@click.command()
@model_options
@test_size_option
@click.option("--folds", type=int, help="Price crossval with this many folds, instead of train.")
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
    from qiskit_qnn.cli.inputs import read_inputs
    from qiskit_qnn.experiments import estimate_grid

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
        if folds is not None or inputs.varied or repeats != 1:
            folds = 5 if folds is None else folds
            what = f"The grid, on {folds} folds,"
            usage = estimate_grid(pipeline, X, y, inputs.grid or None, folds=folds, repeats=repeats)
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
