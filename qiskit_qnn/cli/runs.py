"""``qiskit-qnn runs``"""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qiskit_qnn.cli.options import Destination, checkpoint_option, json_option
from qiskit_qnn.cli.output import Output
from qiskit_qnn.errors import StorageError
from qiskit_qnn.text_tables import table_lines

if TYPE_CHECKING:
    from qiskit_qnn.runs.folders import ListedRun


@click.command()
@checkpoint_option
@click.option("--all", "with_finished", is_flag=True, help="List finished runs too.")
@click.option("--cancel", metavar="RUN", help="Cancel this run's jobs. It can still be resumed.")
@click.option("--export", metavar="RUN", help="Save this run's best model so far to --out.")
@click.option("--out", type=Destination(), help="The file for --export.")
@json_option
def runs(
    checkpoint: Path | None,
    with_finished: bool,
    cancel: str | None,
    export: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """List unfinished runs, cancel a run's jobs, or export its model.

    To resume a run, repeat the command or the fit that began it.
    """
    if (export is None) != (out is None):
        raise click.UsageError("--export and --out go together.")
    from qiskit_qnn.files import runs_folder
    from qiskit_qnn.runs.run import CHECKPOINT, list_runs
    from qiskit_qnn.storage.model_file import read_saved, write_saved

    root, output = checkpoint or runs_folder(), Output(as_json)
    if checkpoint and not checkpoint.exists():
        raise click.UsageError(f"There is no folder {checkpoint}.")
    listed = list_runs(root)
    folders = {run.folder.name: run.folder for run in listed}
    for name in {cancel, export} - {None, *folders}:
        raise click.UsageError(f"There is no run {name!r} in {root}.")

    if cancel:
        from qiskit_qnn.backends.ibm import cancel_jobs

        jobs = cancel_jobs(folders[cancel])
        output.add(
            f"Cancelled {', '.join(jobs)}." if jobs else "No job was in flight.", cancelled=jobs
        )
    if export and out:
        if not (folders[export] / CHECKPOINT).exists():
            raise click.UsageError(f"The run {export} is no fit, and holds no model.")
        saved = read_saved(folders[export] / CHECKPOINT)
        write_saved(out, saved)
        output.add(f"Saved the model after step {saved.fitted.state.step} to {out}.", out=out)
    if not (cancel or export):
        found = [_describe(run) for run in listed if run.kind in ("fit", "call")]
        found = [run for run in found if with_finished or run["state"] != "finished"]
        rows = [[" ".join(v) if isinstance(v, list) else v for v in run.values()] for run in found]
        lines = (
            table_lines([list(found[0]), *rows], 6) if found else [f"No runs to show in {root}."]
        )
        output.add(*lines, folder=root, runs=found)
    output.finish()


def _describe(listed: "ListedRun") -> dict[str, Any]:
    """A row of the listing."""
    from qiskit_qnn.notices import notify
    from qiskit_qnn.runs.journal import Journal
    from qiskit_qnn.runs.run import CHECKPOINT
    from qiskit_qnn.storage.model_file import read_saved

    folder = listed.folder
    run: dict[str, Any] = {
        "run": folder.name,
        "state": "finished" if listed.finished else "prediction",
        "steps": "",
        "backend": "",
        "changed": f"{datetime.fromtimestamp(listed.changed):%Y-%m-%d %H:%M}",
        "in flight": [],
    }
    try:
        run["in flight"] = [f"{job.name} on {job.device}" for job in Journal(folder).open_records()]
        if (folder / CHECKPOINT).exists():
            saved = read_saved(folder / CHECKPOINT)
            state, backend = saved.fitted.state, saved.keywords["backend"]
            run["state"] = "finished" if state.is_finished else "unfinished"
            run["steps"] = f"{state.steps_taken} of {state.steps_taken + state.steps_left}"
            run["backend"] = backend["kind"] if isinstance(backend, dict) else backend or "default"
    except StorageError as error:
        notify(str(error))
        run["state"] = "damaged"
    return run
