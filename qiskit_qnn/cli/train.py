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

    DATA is a CSV, TSV, Excel or Parquet file, or iris, wine, breast_cancer or digits.
    Settings that you leave out are chosen to suit the data and the backend.
    """
    refuse_overwriting(options["data"], out, report)
    from qiskit_qnn.cli.training import train_and_score
    from qiskit_qnn.cli.work import read_work

    train_and_score(read_work(options), test_size, out, report, Output(as_json))
