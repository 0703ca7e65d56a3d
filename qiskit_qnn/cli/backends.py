"""``qiskit-qnn backends``"""

from typing import Any

import click

from qiskit_qnn.cli.options import json_option
from qiskit_qnn.cli.output import Output, table_lines
from qiskit_qnn.errors import StorageError


@click.command()
@click.option("--reset", metavar="NAME", help="Start this entry's ledger again from nothing spent.")
@json_option
def backends(reset: str | None, as_json: bool) -> None:
    """List the backends, with the budget spent and left."""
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
                spent = Ledger(name).spent()
            except StorageError as error:
                damage, budget = error, "unknown"
            else:
                left = max(0.0, cap - spent)
                listed[name].update(spent_qpu_seconds=spent, left_qpu_seconds=left)
                budget = f"{spent:,.1f} of {cap:,g} QPU seconds spent, {left:,.1f} left"
        title = f"{name} (default)" if name == config.default else name
        rows.append([title, entry.kind, ", ".join(f"{k}={v}" for k, v in settings.items()), budget])
    output.add(*table_lines(rows, text_columns=4), "", f"From {config.source}.")
    output.add(default=config.default, source=config.source, backends=listed)
    output.finish()
    if damage:
        raise damage
