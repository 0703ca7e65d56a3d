"""Self-contained HTML pages about a trained model, a grid or a device."""

import base64
import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from qiskit_qnn import plots
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import QNNError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.experiments.table import QUANTUM, best_rows, count_labels, text_columns, varied_keys
from qiskit_qnn.files import write_atomically
from qiskit_qnn.notices import notify
from qiskit_qnn.plots.canvas import SIZE, Model, fitted_qnn
from qiskit_qnn.plots.circuit import fit_figure
from qiskit_qnn.plots.device import MAP_SIZE
from qiskit_qnn.plots.grid import ranking_size

_DOTS_PER_INCH = 150
# On the page, an inch of a figure takes at most this many pixels.
_PIXELS_PER_INCH = 90
_MOST_TARGETS = 6
# Past this width, the boundary would take longer than the page is worth.
_MOST_BOUNDARY_QUBITS = 16


@dataclass(frozen=True)
class _Picture:
    """A picture in base 64. If it failed, ``png`` is empty and the caption says why."""

    caption: str
    png: str = ""
    width: int = 0
    is_wide: bool = False


def write_training_report(
    path: str | PathLike[str],
    model: Model,
    X_train: Any,
    y_train: ArrayLike,
    y_test: ArrayLike | None,
    predictions: ArrayLike | None,
    *,
    title: str,
    facts: Mapping[str, str],
) -> None:
    """Write the HTML page about a trained model. Nothing runs on the model's own backend.

    ``predictions`` are the model's answers for the held-out rows, whose truth is ``y_test``.
    """
    qnn = fitted_qnn(model)
    sections = {
        "Results": [*_held_out(qnn, y_test, predictions), *_boundary(model, X_train, y_train)],
        "Training": list(_learning(qnn)),
        "Circuit": [_circuit(qnn)],
        "Device": list(_device(qnn)),
    }
    record = qnn.provenance()
    if not record["usage"]["shots"]:  # An exact simulator spends nothing.
        del record["usage"]
        record["settings"] = {k: v for k, v in record["settings"].items() if "shots" not in k}
    tables = {
        "Jobs of the fit": job_rows(record.pop("jobs")),
        "Jobs of the prediction": job_rows(
            [job for prediction in record["predictions"] for job in prediction.pop("jobs")]
        ),
        "Provenance": fact_rows(record),
    }
    facts = {**facts, "Weights": str(qnn.n_weights_)}
    write_page(path, title=title, facts=facts, sections=sections, tables=tables)


def write_grid_report(
    path: str | PathLike[str], table: pd.DataFrame, *, title: str, facts: Mapping[str, str]
) -> None:
    """Write the HTML page about a table from ``crossval``."""
    draw = partial(plots.plot_grid_scores, table)
    bands = " A band is a baseline's spread." if (table["model"] != QUANTUM).any() else ""
    ranking = f"Every model was scored on the same folds.{bands}"
    sections = {
        "Ranking": [_picture(draw, ranking, ranking_size(table))],
        "By setting": [
            _picture(partial(draw, key), f"The best score for each {key.removeprefix('param_')}.")
            for key in varied_keys(table)
        ],
    }
    columns = text_columns(table)
    errors = [error if isinstance(error, str) else "" for error in table["error"]]
    rows = zip(zip(*columns.values(), strict=True), best_rows(table), errors, strict=True)
    write_page(
        path,
        title=title,
        facts=facts,
        sections=sections,
        headings=list(columns),
        rows=rows,
        n_labels=count_labels(table),
        has_shots=table["shots"].any(),
    )


def fact_rows(record: Mapping[str, Any]) -> list[list[str]]:
    """Lay plain data out as a table with no column names. What is empty is left out."""

    def rows(name: str, value: Any) -> Iterator[list[str]]:
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            value = {str(number): item for number, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            yield [name, _written(value)]
            return
        given = {key: item for key, item in value.items() if item not in (None, [])}
        inner = [key for key, item in given.items() if isinstance(item, dict) or not name]
        if flat := [f"{key} = {_written(item)}" for key, item in given.items() if key not in inner]:
            yield [name, ", ".join(flat)]
        for key in inner:
            yield from rows(f"{name} {key}".strip(), given[key])

    return [[], *rows("", dict(record))]


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def job_rows(jobs: list[dict[str, Any]]) -> list[list[str]]:
    """Lay jobs and their bills out as a table, whose first row names the columns."""

    def words(value: Any) -> str:
        return f"{value:,.1f}" if isinstance(value, float) else "" if value is None else str(value)

    names = list(dict.fromkeys(name for job in jobs for name in job))
    return [names, *([words(job.get(name)) for name in names] for job in jobs)]


def _held_out(
    qnn: BaseQNN, y_test: ArrayLike | None, predictions: ArrayLike | None
) -> Iterator[_Picture]:
    if y_test is None or predictions is None:
        return
    if is_classifier(qnn):
        draw = partial(plots.plot_confusion_matrix, y_test, predictions)
        yield _picture(draw, "The held-out rows, by their true and their predicted class.")
        return
    n_targets = np.size(predictions) // len(np.asarray(predictions))
    for target in range(min(n_targets, _MOST_TARGETS)):
        draw = partial(plots.plot_predictions, y_test, predictions, target=target)
        yield _picture(draw, "The held-out rows. A perfect prediction lies on the dashed line.")


def _boundary(model: Model, X: Any, y: ArrayLike) -> Iterator[_Picture]:
    n_features = np.shape(X)[1]
    if n_features < 2 or fitted_qnn(model).n_qubits_ > _MOST_BOUNDARY_QUBITS:
        return
    caption = "The model's exactly simulated answers, under the training rows."
    if n_features > 2:
        caption += (
            " This is one slice, along the two features that move the answer most. A row differs"
            " in the others too, so it may be predicted well and still lie on another colour."
        )
    yield _picture(partial(plots.plot_decision_boundary, model, X, y), caption)


def _learning(qnn: BaseQNN) -> Iterator[_Picture]:
    has_shots = any(record["shots"] for record in qnn.history_)
    has_score = any(record["validation_score"] is not None for record in qnn.history_)
    curves: dict[Any, str] = {"loss": "The loss"}
    if has_score:
        curves["score"] = "The score on the validation rows"
    spans: dict[Any, str] = {"steps": "at each step"}
    if has_shots:
        spans["shots"] = "by the shots spent so far"
    for show, curve in curves.items():
        for against, span in spans.items():
            draw = partial(plots.plot_learning_curve, qnn, against=against, show=show)
            yield _picture(draw, f"{curve}, {span}.")


def _circuit(qnn: BaseQNN) -> _Picture:
    caption = "The circuit over the scaled features x and the trained weights w."
    if len(qnn.weights_) > 1:
        caption += f" Each of the {len(qnn.weights_)} binary models has weights of its own."
    return _picture(lambda ax: fit_figure(plots.plot_circuit(qnn, ax=ax)), caption)


def _device(qnn: BaseQNN) -> Iterator[_Picture]:
    backend = resolve_backend(qnn.backend)
    if backend.is_device:
        caption = "Each colour is a tile that runs one copy of the circuit. Grey qubits are idle."
        if backend.is_paid:
            caption += " The tiles follow the latest calibration, and may differ from the fit's."
        yield _picture(partial(plots.plot_device, qnn), caption, MAP_SIZE)


def _picture(
    draw: Callable[..., Axes | None], caption: str, size: tuple[float, float] = SIZE
) -> _Picture:
    """Draw one picture on a figure of its own, and encode it for the page."""
    png = io.BytesIO()
    try:
        with style.context("default"):
            figure = Figure(size, layout="constrained")
            draw(ax=figure.add_subplot())
            figure.savefig(png, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    except (QNNError, ValueError) as error:
        # The page may follow hours of training, so one picture doesn't take the others with it.
        notify(words := f"A picture is left out of the report: {error}")
        return _Picture(words)
    inches = figure.get_figwidth()
    encoded = base64.b64encode(png.getvalue()).decode()
    return _Picture(caption, encoded, round(inches * _PIXELS_PER_INCH), inches > SIZE[0])


def write_page(path: str | PathLike[str], **content: object) -> None:
    """Write a page with a ``title``, ``facts``, and any picture ``sections`` and ``tables``."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("qiskit_qnn.cli", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html.jinja").render(
        {"sections": {}, "tables": {}} | content
    )
    # A file's name in the title may hold bytes that are no text.
    write_atomically(Path(path), page.encode(errors="replace"))
