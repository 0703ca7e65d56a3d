"""``qiskit-qnn crossval``"""

import json
from inspect import signature
from pathlib import Path
from typing import Any

import click

from qiskit_qnn.cli.options import model_options, refuse_overwriting, run_options
from qiskit_qnn.cli.output import Output


@click.command()
@model_options
@click.option("--folds", type=int, default=5, show_default=True)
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
    refuse_overwriting(options["data"], report)
    from qiskit_qnn import experiments
    from qiskit_qnn.cli.inputs import listed_names, read_inputs

    inputs, output = read_inputs(options), Output(as_json)
    dataset, verbose = inputs.dataset, bool(inputs.estimator.verbose)
    output.add(*dataset.describe(), data=dataset.describe())
    table = experiments.crossval(
        inputs.pipeline().set_params(model__verbose=False),
        dataset.X,
        dataset.y,
        inputs.grid or None,
        folds=folds,
        repeats=repeats,
        scoring=listed_names(scoring),
        baselines=_named_estimators(listed_names(baseline), dataset.task) or baselines,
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
        from qiskit_qnn.report import write_grid_report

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


def _named_estimators(names: list[str] | None, task: str) -> dict[str, Any]:
    """scikit-learn's estimators of these names, at their defaults, on standardised features."""
    if not names:
        return {}
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils import all_estimators

    kind = "regressor" if task == "regression" else "classifier"
    known = {
        name: estimator
        for name, estimator in all_estimators(kind)
        if all(p.default is not p.empty for p in signature(estimator).parameters.values())
    }
    for name in set(names) - known.keys():
        raise click.UsageError(f"There is no {kind} {name!r}. Accepted: {', '.join(known)}.")
    return {name: make_pipeline(StandardScaler(), known[name]()) for name in names}
