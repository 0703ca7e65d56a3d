"""The commands that show what is kept on this machine: ``backends`` and ``runs``."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qiskit_qnn.cli.options import Destination, checkpoint_option, json_option
from qiskit_qnn.cli.output import Output
from qiskit_qnn.errors import StorageError
from qiskit_qnn.notices import notify
from qiskit_qnn.text_tables import table_lines

if TYPE_CHECKING:
    from qiskit_qnn.runs.folders import ListedRun
    from qiskit_qnn.runs.ledger import Charge

_LATEST_RESULTS = 10


@click.command()
@click.option("--reset", metavar="NAME", help="Start this entry's ledger again from nothing spent.")
@json_option
def backends(reset: str | None, as_json: bool) -> None:
    """List the backends, with the budget spent and left."""
    from qiskit_qnn.backends.caps import cap_in_force
    from qiskit_qnn.backends.config import load_config
    from qiskit_qnn.runs.ledger import Ledger

    config, output = load_config(), Output(as_json)
    if reset is not None:
        ledger = Ledger(reset)
        if not ledger.exists() and config.entry(reset).kind != "ibm":
            raise click.UsageError(f"The entry {reset!r} is free, so it has no ledger to reset.")
        ledger.reset()
        output.add(f"Reset the ledger of {reset!r}.", "", reset=reset)

    listed: dict[str, dict[str, Any]] = {}
    rows = [["name", "kind", "settings", "budget"]]
    damage = None
    for name, entry in config.entries.items():
        listed[name] = entry.model_dump(exclude_unset=True)
        settings = {k: v for k, v in listed[name].items() if k not in ("kind", "max_qpu_seconds")}
        budget = "free"
        if (cap := listed[name].get("max_qpu_seconds")) is not None:
            try:
                listed[name]["max_qpu_seconds"] = cap = cap_in_force(name, cap)[0]
                charges = list(Ledger(name).charges().values())
            except StorageError as error:
                damage, budget = error, "unknown"
            else:
                budget, figures = _spending(charges, cap)
                listed[name].update(figures)
        title = f"{name} (default)" if name == config.default else name
        rows.append([title, entry.kind, ", ".join(f"{k}={v}" for k, v in settings.items()), budget])
    output.add(*table_lines(rows, text_columns=4), "", f"From {config.source}.")
    output.add(default=config.default, source=config.source, backends=listed)
    output.finish()
    if damage:
        raise damage


def _spending(charges: list["Charge"], cap: float) -> tuple[str, dict[str, float]]:
    """Give what an entry has spent, in words and as figures. Unbilled work is at its limit."""
    # A job that IBM has never listed has most likely not been taken.
    charges = [charge for charge in charges if charge.unseen_since is None]
    spent = sum(charge.held for charge in charges)
    unbilled = sum(charge.held for charge in charges if charge.stage != "billed")
    units = sum(charge.resource_units or 0.0 for charge in charges)
    left = max(0.0, cap - spent)
    words = f"{spent:,.1f} of {cap:g} QPU seconds spent, {left:,.1f} left"
    if unbilled:
        words += f"; {unbilled:,.1f} of those spent are time limits, until the bills are final"
    if units:
        words += f"; {units:,.3f} resource units billed"
    return words, {
        "spent_qpu_seconds": spent,
        "left_qpu_seconds": left,
        "unbilled_qpu_seconds": unbilled,
        "billed_resource_units": units,
    }


@click.command()
@checkpoint_option
@click.option("--all", "with_finished", is_flag=True, help="List every finished run too.")
@click.option("--cancel", metavar="RUN", help="Cancel this run's jobs. It can still be resumed.")
@click.option("--export", metavar="RUN", help="Save this run's model, or its values, to --out.")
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
    """List unfinished runs and paid results, cancel a run's jobs, or export its result.

    To resume a run, repeat the command or the fit that began it.
    """
    if (export is None) != (out is None):
        raise click.UsageError("--export and --out go together.")
    from qiskit_qnn.files import runs_folder
    from qiskit_qnn.runs.folders import list_runs
    from qiskit_qnn.runs.repeats import ENDED

    root, output = checkpoint or runs_folder(), Output(as_json)
    if checkpoint and not checkpoint.exists():
        raise click.UsageError(f"There is no folder {checkpoint}.")
    listed = list_runs(root) + ([] if checkpoint else list_runs(root.with_name(ENDED)))
    listed.sort(key=lambda run: run.changed)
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
        output.add(f"Saved {_export(folders[export], out)} to {out}.", out=out)
    if not (cancel or export):
        found = [_describe(run) for run in listed if run.kind in ("fit", "call", "check")]
        finished = [run for run in found if run["state"] == "finished"]
        found = [run for run in found if with_finished or run["state"] != "finished"]
        output.add(*_table(found) or [f"No runs to show in {root}."], folder=root, runs=found)
        if finished and not (with_finished or checkpoint):
            latest = finished[-_LATEST_RESULTS:]
            title = f"The latest paid results, of {len(finished):,} that --all lists:"
            output.add("", title, *_table(latest), results=latest)
    output.finish()


def _table(found: list[dict[str, Any]]) -> list[str]:
    rows = [[" ".join(v) if isinstance(v, list) else v for v in run.values()] for run in found]
    return table_lines([list(found[0]), *rows], 6) if found else []


def _export(folder: Path, out: Path) -> str:
    """Write a fit's best model so far, or a finished call's values as CSV, and say which it was."""
    from qiskit_qnn.backends.paid.calls import CallResult
    from qiskit_qnn.files import write_atomically
    from qiskit_qnn.migrations import read_saved
    from qiskit_qnn.runs.folders import CHECKPOINT
    from qiskit_qnn.storage.model_file import write_saved

    if (folder / CHECKPOINT).exists():
        saved = read_saved(folder / CHECKPOINT)
        write_saved(out, saved)
        return f"the model after step {saved.fitted.state.step}"
    if result := CallResult.in_folder(folder):
        lines = (",".join(map(repr, row)) + "\n" for row in result.samples.means.tolist())
        write_atomically(out, "".join(lines).encode())
        return f"the measured values of {result.rows:,} circuits"
    raise click.UsageError(f"The run {folder.name} holds no model and no result.")


def _describe(listed: "ListedRun") -> dict[str, Any]:
    """Make a run's row of the listing."""
    from qiskit_qnn.migrations import read_saved
    from qiskit_qnn.runs.folders import CHECKPOINT
    from qiskit_qnn.runs.journal import Journal

    folder = listed.folder
    under_way = "prediction" if listed.kind == "call" else "unfinished"
    run: dict[str, Any] = {
        "run": folder.name,
        "state": "finished" if listed.finished else under_way,
        "steps": "",
        "backend": "",
        "changed": f"{datetime.fromtimestamp(listed.changed):%Y-%m-%d %H:%M}",
        "in flight": [],
    }
    try:
        run["in flight"] = [f"{job.name} on {job.device}" for job in Journal(folder).open_records()]
        if (folder / CHECKPOINT).exists():
            saved = read_saved(folder / CHECKPOINT)
            state, backend = saved.fitted.state, saved.keywords.get("backend")
            run["state"] = "finished" if state.is_finished else "unfinished"
            run["steps"] = f"{state.steps_taken} of {state.steps_taken + state.steps_left}"
            run["backend"] = backend["kind"] if isinstance(backend, dict) else backend or "default"
    except StorageError as error:
        notify(str(error))
        run["state"] = "damaged"
    return run
