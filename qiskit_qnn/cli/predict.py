"""``qiskit-qnn predict``"""

import sys
from pathlib import Path
from typing import Any

import click

from qiskit_qnn.cli.options import Destination, json_option, refuse_overwriting
from qiskit_qnn.cli.output import Output, usage_words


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
    from qiskit_qnn.notices import notify
    from qiskit_qnn.tables import check_destination, write_predictions

    estimator, rows, label = read_model_and_rows(model, data, backend, predict_shots)
    classes = getattr(estimator, "classes_", None)
    usage = estimator.estimate(rows)
    if usage.qpu_seconds:
        notify(f"Predicting takes {usage_words(usage)}.")
    if out:  # A name that can't be written should fail before anything is spent.
        check_destination(out, len(rows))
    if classes is None:
        probabilities, predictions = None, estimator.predict(rows)
    else:  # One pass gives both, so that a device is paid once.
        probabilities = estimator.predict_proba(rows)
        predictions = classes[probabilities.argmax(axis=1)]
    if out or not as_json:
        write_predictions(out or sys.stdout, label, predictions, probabilities, classes)
    output = Output(as_json)
    output.add(predictions=predictions, classes=classes, probabilities=probabilities, usage=usage)
    output.finish()


def read_model_and_rows(
    model: Path, data: str, backend: str | None, predict_shots: int | None
) -> tuple[Any, Any, str]:
    """The estimator, the rows as it takes them, and the label's name."""
    from sklearn.pipeline import Pipeline

    from qiskit_qnn.estimators.saving import load
    from qiskit_qnn.notices import notify
    from qiskit_qnn.tables import read_for_bare_model, read_for_prediction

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
