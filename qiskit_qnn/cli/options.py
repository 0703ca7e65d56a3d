"""The options that ``train``, ``crossval`` and ``estimate`` share."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from qiskit_qnn.errors import StorageError
from qiskit_qnn.training.optimizers import OPTIMIZERS

Decorator = Callable[[Any], Any]


class CommaSeparated(click.ParamType):  # type: ignore[type-arg]  # Older releases aren't generic.
    """Values with commas between them, as a list."""

    def __init__(self, each: click.ParamType[Any]) -> None:
        self.each, self.name = each, each.name

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str | None:
        return self.each.get_metavar(param, ctx)

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return [self.each.convert(item.strip(), param, ctx) for item in value.split(",")]


class Destination(click.Path):
    """A file to write, checked before any time or money is spent."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from qiskit_qnn.files import check_writable, with_home

        path = with_home(Path(os.fsdecode(super().convert(value, param, ctx))))
        try:
            check_writable(path)
        except StorageError as error:
            self.fail(str(error), param, ctx)
        return path


def refuse_overwriting(*paths: str | Path | None) -> None:
    """Refuse a command that names one file twice, unless that is a device such as /dev/null."""
    places = [Path(os.path.realpath(path)) for path in paths if path is not None]
    for place in places:
        if places.count(place) > 1 and not place.is_char_device():
            raise click.UsageError(f"{place} is named twice, and would be overwritten.")


def _choice(*names: str) -> click.ParamType[str]:
    return click.Choice(names)


#: By estimator keyword: the type of one value, and the help.
KEYWORDS: dict[str, tuple[click.ParamType[Any], str]] = {
    "backend": (click.STRING, "An entry of backends.toml: aer, exact, sampled, fake_fez, ibm…"),
    "encoding": (_choice("reuploading", "angle", "amplitude"), "How features enter the circuit."),
    "ansatz": (_choice("linear", "strongly_entangling", "separable", "qcnn"), "A layer's gates."),
    "n_qubits": (click.INT, "The circuit's width."),
    "n_layers": (click.INT, "The circuit's depth."),
    "head": (_choice("linear", "bitstrings"), "A trained linear map, or outcomes as classes."),
    "multiclass": (_choice("softmax", "ovr", "ovo"), "One circuit, or several binary models."),
    "frozen": (_choice("circuit", "head"), "Leave this part's weights as they start."),
    "loss": (_choice("log_loss", "hinge", "squared_error", "huber"), "What training minimises."),
    "optimizer": (_choice(*OPTIMIZERS), "The update rule."),
    "learning_rate": (click.FLOAT, "A constant rate, in place of one that decays."),
    "momentum": (click.FLOAT, "Nesterov's m, or Adam's first beta."),
    "batch_size": (click.INT, "Rows per step."),
    "epochs": (click.INT, "Passes over the rows."),
    "max_steps": (click.INT, "The most steps to take."),
    "shots": (click.INT, "Per shifted circuit."),
    "predict_shots": (click.INT, "Per predicted row."),
    "validation_fraction": (click.FLOAT, "The share of training rows that picks the best step."),
    "patience": (click.INT, "Stop after this many epochs without progress."),
    "alpha": (click.FLOAT, "The L2 penalty."),
    "feature_noise": (click.FLOAT, "Noise on the scaled features while training."),
    "label_smoothing": (click.FLOAT, "The part of each target that goes to all classes alike."),
    "initial_slopes": (click.FLOAT, "The spread of the features' starting weights."),
    "budget_seconds": (click.FLOAT, "Plan a fit to spend at most so many QPU seconds."),
    "budget_shots": (click.INT, "Plan a fit to spend at most so many shots."),
    "class_weight": (_choice("balanced"), "Weigh rare classes as much as common ones."),
}


def _together(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, which applies them as if they were stacked in this order."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


model_options = _together(
    click.argument("data"),
    click.option(
        "--target", help="The label column: a name, or a position from 1. [default: last]"
    ),
    click.option(
        "--labels", metavar="FILE", help="The labels, if they are in a file of their own."
    ),
    click.option("--features", multiple=True, help="Use only these columns: a,b,c"),
    click.option("--drop", multiple=True, help="Leave these columns out: a,b,c"),
    click.option(
        "--task",
        type=_choice("classification", "regression"),
        default="classification",
        show_default=True,
    ),
    click.option("--preset", type=_choice("textbook"), help="Start from the textbook's settings."),
    *(
        click.option(f"--{name.replace('_', '-')}", type=CommaSeparated(each), help=words)
        for name, (each, words) in KEYWORDS.items()
    ),
    click.option(
        "--feature-range",
        type=(float, float),
        metavar="LOW HIGH",
        help="What the angle encoding scales features to.",
    ),
    click.option("--seed", type=click.IntRange(min=0), help="Repeat a run, splits and shots too."),
)
test_size_option = click.option(
    "--test-size",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.2,
    show_default=True,
    help="The share of rows held out for scoring.",
)
checkpoint_option = click.option(
    "--checkpoint",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder of runs to resume from and write to.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
run_options = _together(
    checkpoint_option,
    click.option("--report", type=Destination(), help="Write an HTML page with pictures."),
    click.option(
        "--verbose/--quiet", default=None, help="Show progress. [default: on a terminal only]"
    ),
    json_option,
)
