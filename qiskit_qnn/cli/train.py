"""``qiskit-qnn train``"""

from pathlib import Path
from typing import Any

import click

from qiskit_qnn.cli.options import (
    Destination,
    model_options,
    refuse_overwriting,
    run_options,
    test_size_option,
)
from qiskit_qnn.cli.output import Output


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
    spaces), Excel, Parquet, ARFF, .npy or .npz, which may be compressed. It can also be iris,
    wine, breast_cancer or digits. The last column is the label, unless --target names another.

    Settings that you leave out are chosen to suit the data and the backend.
    """
    refuse_overwriting(options["data"], out, report)
    from qiskit_qnn.cli.inputs import read_inputs
    from qiskit_qnn.cli.training import train_and_score

    train_and_score(read_inputs(options), test_size, out, report, Output(as_json))
